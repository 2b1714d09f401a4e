"""An input that holds a value for each element of its plates: its checks, moments and blocks."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NoReturn

import numpy as np

from fedecomp.data.inputs import Input, PaddedArrays, Support
from fedecomp.data.labels import number_of, refuses_codes, show, translator
from fedecomp.data.padding import Coverage
from fedecomp.data.stores import Length, Rows, Store, inside, pick, slabs
from fedecomp.errors import DataError

LARGEST_CODE = np.iinfo(np.int32).max - 1


class Values:
    """The checked values of one input. An element is the cells of its own axes at one index of every plate.

    Attributes:
        missing: 0 if no value is missing, 1 if only whole elements are, 2 otherwise.
        low, high: The range of the values, in which low > high if there is none.
    """

    def __init__(self, spec: Input, store: Store, support: Support | None = None) -> None:
        self.spec, self.store, self.support = spec, store, support
        plates = tuple(map(spec.axes.index, spec.plates))
        self.order = plates + tuple(axis for axis in range(len(spec.axes)) if axis not in plates)
        self.lengths = [store.lengths[axis] for axis in plates]
        self.elements: Length = math.prod(self.lengths)
        self.translate = translator(spec, store.labels)
        self.dtype = np.int32 if spec.kind != "real" else np.float32 if store.dtype == np.float32 else np.float64
        self.missing, self.low, self.high = 0, math.inf, -math.inf
        self._fill: np.ndarray | None = None
        self._coverage: Coverage | None = None
        self._unknown, self._known, self._example = 0, 0, ""
        for rows in slabs(range(store.count), store.cells()):
            self._check(rows)
        if self.low <= self.high:
            self._check_digits()
        if self._unknown:
            self._report_unknown()

    def _check_digits(self) -> None:
        """Long ids become floats when their column has a gap, and neighbours are then rounded to one label."""
        spec, dtype = self.spec, self.store.dtype
        if dtype.kind != "f" or not spec.inferred or not spec.labels:
            return
        longest = max(spec.labels[0], spec.labels[-1], key=lambda label: abs(number_of(label)))
        if 2 ** (np.finfo(dtype).nmant + 1) <= abs(number_of(longest)) < math.inf:
            raise DataError(
                f"Input {spec.name!r} has labels such as {longest}, with more digits than {dtype} holds. It came as "
                "floats, as whole numbers do beside a missing value or a column of floats. Read it as text."
            )

    def _report_unknown(self) -> None:
        """A few new categories count as missing. If most values are new, the data is spelt in another way."""
        spec, count = self.spec, self._unknown
        has = f"the codes 0 to {spec.size - 1}" if spec.labels is None else show(spec.labels)
        found = f"that the fit did not see, such as {self._example}. The fit has {has}.{self._case_hint()}"
        if count > max(1, self._known):
            raise DataError(
                f"Most of input {spec.name!r} is unknown: {count} of its {count + self._known} values are ones {found} "
                "Spell the values as the training data did, mark them as missing, or list them in categories= and "
                "fit again."
            )
        warnings.warn(
            f"Input {spec.name!r} holds {count} value(s) {found} The new values count as missing. To model them, list "
            "them in categories=.",
            stacklevel=3,
        )

    def _case_hint(self) -> str:
        known = set(self.spec.labels or ())
        folded = {label.casefold(): label for label in self.spec.labels or () if isinstance(label, str)}
        for label in self.store.labels or ():
            if isinstance(label, str) and label.strip() not in known and label.strip().casefold() in folded:
                return f" {label!r} and {folded[label.strip().casefold()]!r} differ only in case."
        return ""

    def _numbers(self, rows: Rows) -> np.ndarray:
        """(elements, *own axes) for these samples, as `translator` gives them."""
        return self.translate(self.store.flat(rows, self.order)).reshape(-1, *self.spec.shape)

    def _absent(self, numbers: np.ndarray) -> np.ndarray:
        return ~(numbers < self.spec.size) if self.spec.kind == "category" else np.isnan(numbers)

    def _check(self, rows: Rows) -> None:
        numbers = self._numbers(rows)
        if not numbers.size:
            return
        low, high = float(numbers.min()), float(numbers.max())
        if gaps := math.isnan(low):
            low, high = float(np.fmin.reduce(numbers, axis=None)), float(np.fmax.reduce(numbers, axis=None))
        if math.isinf(low) or math.isinf(high):
            expected = "a finite number"
            if self.spec.kind == "category" and self.spec.labels is None:
                expected = "a code, that is a whole number from 0"
            self._refuse(rows, np.isinf(numbers), expected, "Correct it, or mark it as missing with NaN.")
        if self.spec.kind != "real":
            gaps |= self._check_codes(rows, numbers, low, high)
        self.low, self.high = min(self.low, low), max(self.high, high)
        absent = self._absent(numbers) if gaps else None
        self._known += numbers.size - (0 if absent is None else int(np.count_nonzero(absent)))
        if absent is not None and self.missing < 2:
            cells = absent.reshape(len(absent), -1)
            self.missing = 2 if (cells != cells[:, :1]).any() else 1
        if self.support is not None:
            self._check_support(rows, numbers, absent, self.support)

    def _check_codes(self, rows: Rows, numbers: np.ndarray, low: float, high: float) -> bool:
        """Refuse what is no code or index, and tell whether there are new categories that count as missing."""
        spec = self.spec
        mend = "Correct it, mark it as missing with NaN," if spec.optional else "Correct it,"
        fix = f"{mend} or list the input's labels in fd.model(categories=...)."
        if self.store.labels is None and not math.isnan(low) and refuses_codes(spec):
            fix = (
                "The fit sorted the labels that it found, and your codes may follow another order. Pass labels, or "
                "declare their order in categories= and fit again."
            )
            self._refuse(rows, ~np.isnan(numbers), f"one of {show(spec.labels or ())}", fix)
        if numbers.dtype.kind not in "biu" and (fractional := np.floor(numbers) < numbers).any():
            self._refuse(rows, fractional, "a whole number", fix)
        if spec.kind == "integer":
            if max(-low, high) > LARGEST_CODE:
                self._refuse(rows, np.abs(numbers) > LARGEST_CODE, f"a whole number up to {LARGEST_CODE}", fix)
            return False
        if low < 0:
            self._refuse(rows, numbers < 0, "a code from 0", fix)
        if not high >= spec.size:
            return False
        new = numbers >= spec.size
        if not (spec.inferred and spec.optional):
            expected = f"a code from 0 to {spec.size - 1}" if spec.labels is None else f"one of {show(spec.labels)}"
            self._refuse(rows, new, expected, (self._case_hint() + " " + fix).lstrip())
        self._unknown += int(new.sum())
        self._example = self._example or self._describe(rows, new)
        return True

    def check_present(self) -> None:
        """Refuse a missing value if the input must have all of its values."""
        if self.spec.optional or not self.missing:
            return
        for rows in slabs(range(self.store.count), self.store.cells()):
            if (absent := self._absent(self._numbers(rows))).any():
                fix = "Other variables depend on it, so it cannot be missing: fill it in, or drop the sample."
                self._refuse(rows, absent, "a value", fix)

    def _check_support(self, rows: Rows, numbers: np.ndarray, absent: np.ndarray | None, support: Support) -> None:
        holds, expected = support
        with np.errstate(all="ignore"):
            filled = numbers if absent is None else np.where(absent, self.fill, numbers)
            valid = np.asarray(holds(filled.astype(self.dtype, copy=False)))
        if valid.all():
            return
        if absent is not None:
            valid = valid | absent.any(axis=tuple(range(valid.ndim, absent.ndim)))
        if not valid.all():
            fix = "Correct it, mark it as missing with NaN, or choose a distribution that allows it."
            self._refuse(rows, ~valid, expected, fix)

    def _refuse(self, rows: Rows, bad: np.ndarray, expected: str, fix: str) -> NoReturn:
        raise DataError(f"Input {self.spec.name!r} holds {self._describe(rows, bad)}, but expected {expected}. {fix}")

    def _describe(self, rows: Rows, bad: np.ndarray) -> str:
        """The first bad value and its place. `bad` is (elements, *own axes), perhaps without the last own axes."""
        element, *own = np.unravel_index(bad.argmax(), bad.shape)
        cells = self.store.flat(rows, self.order).reshape(-1, *self.spec.shape)[element, *own]
        value = f"[{', '.join(map(self.store.spell, cells.flat[:12]))}]" if cells.ndim else self.store.spell(cells)
        ends = np.broadcast_to(pick(self.elements, rows), len(rows)).cumsum()
        at = ends.searchsorted(element, "right")
        shape = [length if isinstance(length, int) else length[rows[at]] for length in self.lengths]
        index = (*np.unravel_index(element - ends[at] + math.prod(shape), shape), *own)
        places = [
            f"column {self.store.columns[i]!r}"
            if self.store.columns and axis == len(self.order) - 1 and i < len(self.store.columns)
            else f"{self.spec.axes[axis]} {i}"
            for axis, i in zip(self.order, index, strict=False)
        ]
        return f"{value} in sample {rows[at]}" + (f" ({', '.join(places)})" if places else "")

    def _tables(self, rows: Rows) -> Iterator[tuple[Rows, np.ndarray]]:
        """Slabs of these samples that have elements, as (elements, cells of one element)."""
        for slab in slabs(rows, self.store.cells()):
            if (numbers := self._numbers(slab)).size:
                yield slab, numbers.reshape(len(numbers), -1)

    @property
    def fill(self) -> np.ndarray:
        """The element that stands in for padding and for missing cells."""
        if self._fill is None:
            fill = np.zeros(self.spec.shape) if self.spec.kind == "category" else self._find_fill()
            self._fill = fill.astype(self.dtype)
        return self._fill

    def _find_fill(self) -> np.ndarray:
        """The first complete element, or else one pieced together."""
        pieces = np.full(math.prod(self.spec.shape), np.nan)
        for _, table in self._tables(range(self.store.count)):
            if (complete := ~np.isnan(table).any(axis=1)).any():
                return table[complete.argmax()].reshape(self.spec.shape)
            pieces = _first_known(pieces, table)
        pieces = pieces.reshape(self.spec.shape)
        return np.where(np.isnan(pieces), self._inside_support(), pieces)

    def _inside_support(self) -> np.ndarray:
        """An element for data that offers none, away from the support's boundary if possible."""
        shape = self.spec.shape
        if self.support is not None and self.spec.kind == "real":
            last = shape[-1] if shape else 1
            guesses = [np.full(shape, value) for value in (0.5, 1.0, 1 / last)]
            if shape[-2:] == (last, last):
                guesses.append(np.broadcast_to(np.eye(last), shape))
            for guess in guesses:
                if np.all(self.support[0](guess[None])):
                    return guess
        return np.zeros(shape)

    def cut(self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Values":
        """Stretches along the only plate of these samples, each as a sample of its own."""
        other = copy.copy(self)
        other.store = self.store.cut(rows, self.order[0], starts, lengths)
        other.elements = int(lengths[0]) if (lengths == lengths[0]).all() else lengths
        other.lengths = [other.elements]
        other._coverage = None
        return other

    def trimmed(self, ends: Mapping[str, Length]) -> "Values":
        """The values with each sample ending at `ends` along those plates."""
        if ends.keys().isdisjoint(self.spec.plates):
            return self
        other = copy.copy(self)
        other.store = self.store.trimmed(
            [ends.get(axis, length) for axis, length in zip(self.spec.axes, self.store.lengths, strict=True)]
        )
        other.lengths = [other.store.lengths[self.spec.axes.index(plate)] for plate in self.spec.plates]
        other.elements = math.prod(other.lengths)
        # A covariate is cut where the observations end, which may be before it does.
        loses_values = any((end > length).any() for end, length in zip(self.coverage.ends, other.lengths, strict=True))
        if loses_values:
            other._coverage = None
        coverage = other.coverage
        other.missing = 2 if coverage.partly.any() else int((coverage.observed < other.elements).any())
        return other

    @property
    def coverage(self) -> Coverage:
        if self._coverage is None:
            coverage = Coverage.complete(self.lengths, self.store.count)
            if self.missing:
                for rows, table in self._tables(range(self.store.count)):
                    if (absent := self._absent(table)).any():
                        coverage.note(rows, self.lengths, absent)
            self._coverage = coverage
        return self._coverage

    def sample_lengths(self) -> Length:
        """Each sample's number of observed elements."""
        return self.coverage.observed if self.missing and self.spec.skips_gaps else self.elements

    def moments(self, rows: Rows, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weighted count, mean and variance of each own cell. `weights` are positive, one for each of `rows`."""
        count, mean, scatter = np.zeros((3, math.prod(self.spec.shape)))
        # Deviations from one of the values are exact for a constant, and small for data far from zero.
        origin, done = np.full(count.shape, np.nan), 0
        for slab in slabs(rows, self.store.cells()):
            weight = np.ones(len(slab)) if weights is None else weights[done : done + len(slab)]
            weight, done = weight.repeat(pick(self.elements, slab)), done + len(slab)
            if not len(weight):
                continue
            table = self._numbers(slab).reshape(len(weight), -1)
            origin = _first_known(origin, table)
            added, centre, spread = _summarise(table - origin, weight, self.missing > 0)
            share = np.divide(added, count + added, out=np.zeros_like(count), where=added > 0)
            scatter += spread + (centre - mean) ** 2 * count * share
            mean += (centre - mean) * share
            count += added
        variance = np.divide(scatter, count, out=np.zeros_like(count), where=count > 0)
        shape = self.spec.shape
        return count.reshape(shape), (np.nan_to_num(origin) + mean).reshape(shape), variance.reshape(shape)

    def write(self, block: PaddedArrays, rows: Rows, lengths: Mapping[str, int], dense: bool) -> None:
        """Add these samples to `block`."""
        numbers = self._numbers(rows)
        padded = tuple(lengths[plate] for plate in self.spec.plates)
        if self.missing:
            absent = self._absent(numbers)
            numbers = np.where(absent, self.fill, numbers)
            block.present[self.spec.name] = self._lay_out(~absent, rows, padded, bool)
        block.values[self.spec.name] = self._lay_out(numbers, rows, padded, self.dtype)

    def _lay_out(self, elements: np.ndarray, rows: Rows, padded: tuple[int, ...], dtype: type) -> np.ndarray:
        """(elements, *own axes) as (*own axes, *padded plates, samples); a view if there is no padding."""
        shape, own = self.spec.shape, len(self.spec.shape)
        if isinstance(self.elements, int) and tuple(self.lengths) == padded:
            rectangular: np.ndarray = elements.reshape(len(rows), *padded, *shape).astype(dtype, copy=False)
            return rectangular.transpose(*range(len(padded) + 1, rectangular.ndim), *range(1, len(padded) + 1), 0)
        out: np.ndarray = np.empty((*shape, *padded, len(rows)), dtype)
        if len(elements) < len(rows) * math.prod(padded):
            out[...] = False if dtype is bool else self.fill.reshape(shape + (1,) * (out.ndim - own))
        view = out.transpose(-1, *range(own, out.ndim - 1), *range(own))
        if isinstance(self.elements, int):
            view[:, *map(slice, self.lengths)] = elements.reshape(len(rows), *self.lengths, *shape)
        else:
            view[inside(rows, self.lengths, padded)] = elements
        return out


def _first_known(known: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`known`, with each NaN replaced by the first number in that column of `table`."""
    if not np.isnan(known).any():
        return known
    first = table[np.isnan(table).argmin(axis=0), np.arange(table.shape[1])]
    return np.where(np.isnan(known), first, known)


def _summarise(table: np.ndarray, weight: np.ndarray, gaps: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weighted count, mean and sum of squared deviations of each column. Overwrites `table`."""
    count = np.full(table.shape[1], weight.sum())
    if gaps:
        absent = np.isnan(table)
        table[absent] = 0
        count = weight @ ~absent
    mean = np.divide(weight @ table, count, out=np.zeros_like(count), where=count > 0)
    table -= mean
    if gaps:
        table[absent] = 0
    return count, mean, weight @ np.square(table, out=table)
