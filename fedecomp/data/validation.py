"""Checking an input's values against what a fit expects. An error names the first bad value and its place."""

import math
import warnings
from typing import NoReturn

import numpy as np

from fedecomp.data.inputs import ELEMENTS_MISSING, PARTLY_MISSING, Input, ValueCheck
from fedecomp.data.labels import number_of, show
from fedecomp.data.slabs import Rows, pick_each, sample_shape
from fedecomp.data.stores import Store
from fedecomp.data.translation import refuses_codes
from fedecomp.data.values import Values
from fedecomp.errors import DataError

LARGEST_CODE = np.iinfo(np.int32).max - 1


def checked_values(spec: Input, store: Store, support: ValueCheck | None = None) -> Values:
    """The values in `store`, after one pass that checks them and finds their range and how much is missing."""
    values = Values(spec, store, support)
    scan = _Scan(values)
    for rows in values.slabs():
        scan.check(rows)
    if values.low <= values.high:
        _check_digits(spec, store.dtype)
    if scan.unknown:
        scan.report_unknown()
    return values


def check_present(values: Values) -> None:
    """Refuse a missing value if the input must have all of its values."""
    if values.spec.optional or not values.missing:
        return
    for rows in values.slabs():
        absent = values.absent(values.numbers(rows))
        if absent.any():
            fix = "Other variables depend on it, so it cannot be missing: fill it in, or drop the sample."
            _refuse(values, rows, absent, "a value", fix)


class _Scan:
    """One pass over the values. It sets their `low`, `high` and `missing`.

    Attributes:
        known: The number of cells so far that hold a value.
        unknown: The number that hold a category which the fit did not see.
        example: The first of those and its place.
    """

    def __init__(self, values: Values) -> None:
        self.values = values
        self.spec = values.spec
        self.known = 0
        self.unknown = 0
        self.example = ""

    def check(self, rows: Rows) -> None:
        """Most checks need only the slab's least and greatest number, so valid data is read few times."""
        values = self.values
        numbers = values.numbers(rows)
        if not numbers.size:
            return
        low, high = float(numbers.min()), float(numbers.max())
        has_gaps = math.isnan(low)
        if has_gaps:
            low = float(np.fmin.reduce(numbers, axis=None))
            high = float(np.fmax.reduce(numbers, axis=None))
        values.low = min(values.low, low)
        values.high = max(values.high, high)

        if math.isinf(low) or math.isinf(high):
            self._refuse_infinite(rows, numbers)
        if self.spec.kind != "real":
            self._check_whole(rows, numbers, low, high)
        if self.spec.kind == "category" and high >= self.spec.size:
            self._note_unknown(rows, numbers >= self.spec.size)
            has_gaps = True

        self.known += numbers.size
        absent = None
        if has_gaps:
            absent = values.absent(numbers)
            self._note_gaps(absent)
        if values.support is not None:
            self._check_support(rows, numbers, absent, values.support)

    def _refuse_infinite(self, rows: Rows, numbers: np.ndarray) -> NoReturn:
        holds_codes = self.spec.kind == "category" and self.spec.labels is None
        expected = "a code, that is a whole number from 0" if holds_codes else "a finite number"
        _refuse(self.values, rows, np.isinf(numbers), expected, "Correct it, or mark it as missing with NaN.")

    def _check_whole(self, rows: Rows, numbers: np.ndarray, low: float, high: float) -> None:
        """Refuse what cannot be a code or an index."""
        values, spec = self.values, self.spec
        came_as_numbers = values.store.labels is None and not math.isnan(low)
        if came_as_numbers and refuses_codes(spec):
            fix = (
                "The fit sorted the labels that it found, and your codes may follow another order. Pass labels, or "
                "declare their order in categories= and fit again."
            )
            _refuse(values, rows, ~np.isnan(numbers), f"one of {show(spec.labels or ())}", fix)
        fix = _fix_for_code(spec)
        if numbers.dtype.kind not in "biu":
            fractional = np.floor(numbers) < numbers
            if fractional.any():
                _refuse(values, rows, fractional, "a whole number", fix)
        if spec.kind == "integer" and max(-low, high) > LARGEST_CODE:
            _refuse(values, rows, np.abs(numbers) > LARGEST_CODE, f"a whole number up to {LARGEST_CODE}", fix)
        if spec.kind == "category" and low < 0:
            _refuse(values, rows, numbers < 0, "a code from 0", fix)

    def _note_unknown(self, rows: Rows, is_new: np.ndarray) -> None:
        """Count the categories that the fit did not see, or refuse them if they cannot count as missing."""
        values, spec = self.values, self.spec
        if not (spec.inferred and spec.optional):
            expected = f"a code from 0 to {spec.size - 1}" if spec.labels is None else f"one of {show(spec.labels)}"
            fix = f"{_case_hint(values)} {_fix_for_code(spec)}".lstrip()
            _refuse(values, rows, is_new, expected, fix)
        self.unknown += int(is_new.sum())
        if not self.example:
            self.example = _describe(values, rows, is_new)

    def _note_gaps(self, absent: np.ndarray) -> None:
        self.known -= int(np.count_nonzero(absent))
        if self.values.missing != PARTLY_MISSING:
            cells = absent.reshape(len(absent), -1)
            some_element_is_mixed = (cells != cells[:, :1]).any()
            self.values.missing = PARTLY_MISSING if some_element_is_mixed else ELEMENTS_MISSING

    def _check_support(self, rows: Rows, numbers: np.ndarray, absent: np.ndarray | None, support: ValueCheck) -> None:
        values = self.values
        holds, description = support
        with np.errstate(all="ignore"):
            filled = numbers if absent is None else np.where(absent, values.fill, numbers)
            valid = np.asarray(holds(filled.astype(values.dtype, copy=False)))
        if valid.all():
            return
        if absent is not None:
            # A vector with a missing cell cannot be judged.
            valid = valid | absent.any(axis=tuple(range(valid.ndim, absent.ndim)))
        if not valid.all():
            fix = "Correct it, mark it as missing with NaN, or choose a distribution that allows it."
            _refuse(values, rows, ~valid, description, fix)

    def report_unknown(self) -> None:
        """A few new categories count as missing, with a warning. If most are new, the data is spelt in another way."""
        spec, count = self.spec, self.unknown
        has = f"the codes 0 to {spec.size - 1}" if spec.labels is None else show(spec.labels)
        found = f"that the fit did not see, such as {self.example}. The fit has {has}.{_case_hint(self.values)}"
        if count > max(1, self.known):
            raise DataError(
                f"Most of input {spec.name!r} is unknown: {count} of its {count + self.known} values are ones {found} "
                "Spell the values as the training data did, mark them as missing, or list them in categories= and "
                "fit again."
            )
        warnings.warn(
            f"Input {spec.name!r} holds {count} value(s) {found} The new values count as missing. To model them, list "
            "them in categories=.",
            stacklevel=3,
        )


def _check_digits(spec: Input, dtype: np.dtype) -> None:
    """Refuse long ids that came as floats, since neighbouring ids are then rounded to one label."""
    if dtype.kind != "f" or not spec.inferred or not spec.labels:
        return
    longest = max(spec.labels[0], spec.labels[-1], key=lambda label: abs(number_of(label)))
    exact_below = 2 ** (np.finfo(dtype).nmant + 1)
    if exact_below <= abs(number_of(longest)) < math.inf:
        raise DataError(
            f"Input {spec.name!r} has labels such as {longest}, with more digits than {dtype} holds. It came as "
            "floats, as whole numbers do beside a missing value or a column of floats. Read it as text."
        )


def _fix_for_code(spec: Input) -> str:
    mend = "Correct it, mark it as missing with NaN," if spec.optional else "Correct it,"
    return f"{mend} or list the input's labels in fd.model(categories=...)."


def _case_hint(values: Values) -> str:
    """A sentence on the first new label that differs from a known one only in case, or an empty string."""
    labels = values.spec.labels or ()
    known = set(labels)
    by_folded_case = {label.casefold(): label for label in labels if isinstance(label, str)}
    for label in values.store.labels or ():
        if not isinstance(label, str) or label.strip() in known:
            continue
        if match := by_folded_case.get(label.strip().casefold()):
            return f" {label!r} and {match!r} differ only in case."
    return ""


def _refuse(values: Values, rows: Rows, bad: np.ndarray, expected: str, fix: str) -> NoReturn:
    found = _describe(values, rows, bad)
    raise DataError(f"Input {values.spec.name!r} holds {found}, but expected {expected}. {fix}")


def _describe(values: Values, rows: Rows, bad: np.ndarray) -> str:
    """The first bad value and its place. `bad` is (elements, *own axes), perhaps without the last own axes."""
    store = values.store
    element, *own_index = np.unravel_index(bad.argmax(), bad.shape)
    cells = store.flat(rows, values.order).reshape(-1, *values.spec.shape)[element, *own_index]
    value = f"[{', '.join(map(store.spell, cells.flat[:12]))}]" if cells.ndim else store.spell(cells)

    stops = pick_each(values.elements, rows).cumsum()
    sample = stops.searchsorted(element, "right")
    plate_lengths = sample_shape(values.lengths, rows[sample])
    first_of_sample = stops[sample] - math.prod(plate_lengths)
    index = (*np.unravel_index(element - first_of_sample, plate_lengths), *own_index)
    places = [_place(values, axis, int(at)) for axis, at in zip(values.order, index, strict=False)]
    if not places:
        return f"{value} in sample {rows[sample]}"
    return f"{value} in sample {rows[sample]} ({', '.join(places)})"


def _place(values: Values, axis: int, index: int) -> str:
    """A position along one of the data's axes, by its column's name if it has one."""
    columns = values.store.columns or ()
    if axis == len(values.spec.axes) - 1 and index < len(columns):
        return f"column {columns[index]!r}"
    return f"{values.spec.axes[axis]} {index}"
