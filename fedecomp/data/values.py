"""An input that holds a value for each element of its plates: reading it as numbers, and padding it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping

import numpy as np

from fedecomp.data.coverage import Coverage
from fedecomp.data.inputs import ELEMENTS_MISSING, NONE_MISSING, PARTLY_MISSING, Input, PaddedArrays, ValueCheck
from fedecomp.data.slabs import Length, Rows, inside, one_if_equal, slabs
from fedecomp.data.stores import Store
from fedecomp.data.translation import translator


class Values:
    """The values of one input. `validation.checked_values` makes one.

    An element is the cells of the input's own axes at one index of every plate.

    Attributes:
        order: The data's axes, with the plates first and in nesting order.
        lengths: The length of each plate.
        elements: Each sample's number of elements.
        dtype: The type in which the engine gets the values.
        missing: NONE_MISSING, ELEMENTS_MISSING or PARTLY_MISSING.
        low, high: The least and the greatest value. If there is no value, low > high.
    """

    def __init__(self, spec: Input, store: Store, support: ValueCheck | None = None) -> None:
        self.spec = spec
        self.store = store
        self.support = support
        self.order = tuple(map(spec.axes.index, (*spec.plates, *spec.own_axes)))
        self.lengths = self._plate_lengths()
        self.elements: Length = math.prod(self.lengths)
        self.dtype = _engine_dtype(spec, store)
        self.missing = NONE_MISSING
        self.low = math.inf
        self.high = -math.inf
        self._translate = translator(spec, store.labels)
        self._fill: np.ndarray | None = None
        self._coverage: Coverage | None = None

    def _plate_lengths(self) -> list[Length]:
        return [self.store.lengths[axis] for axis in self.order[: len(self.spec.plates)]]

    def slabs(self) -> Iterator[Rows]:
        """All samples, a few at a time."""
        return slabs(range(self.store.count), self.store.cells())

    def numbers(self, rows: Rows) -> np.ndarray:
        """These samples as (elements, *own axes), with labels turned into codes by `translator`."""
        return self._translate(self.store.flat(rows, self.order)).reshape(-1, *self.spec.shape)

    def absent(self, numbers: np.ndarray) -> np.ndarray:
        """Which of the numbers are missing: NaN, or a category that the fit did not see."""
        if self.spec.kind == "category":
            return ~(numbers < self.spec.size)
        return np.isnan(numbers)

    def _tables(self) -> Iterator[tuple[Rows, np.ndarray]]:
        """Each slab that has elements, with its numbers as (elements, cells of one element)."""
        for rows in self.slabs():
            numbers = self.numbers(rows)
            if numbers.size:
                yield rows, numbers.reshape(len(numbers), -1)

    @property
    def coverage(self) -> Coverage:
        """Which elements are observed."""
        if self._coverage is None:
            coverage = Coverage.complete(self.lengths, self.store.count)
            if self.missing:
                for rows, table in self._tables():
                    absent = self.absent(table)
                    if absent.any():
                        coverage.note_gaps(rows, self.lengths, absent)
            self._coverage = coverage
        return self._coverage

    def sample_lengths(self) -> Length:
        """Each sample's number of observed elements."""
        return self.coverage.observed if self.missing and self.spec.skips_gaps else self.elements

    @property
    def fill(self) -> np.ndarray:
        """A valid element, which stands in for padding and for missing cells so that their densities are finite."""
        if self._fill is None:
            fill = np.zeros(self.spec.shape) if self.spec.kind == "category" else self._find_fill()
            self._fill = fill.astype(self.dtype)
        return self._fill

    def _find_fill(self) -> np.ndarray:
        """The first complete element, or else one pieced together from the first value of each cell."""
        pieces = np.full(math.prod(self.spec.shape), np.nan)
        for _, table in self._tables():
            complete = ~np.isnan(table).any(axis=1)
            if complete.any():
                return table[complete.argmax()].reshape(self.spec.shape)
            pieces = first_known(pieces, table)
        pieces = pieces.reshape(self.spec.shape)
        return np.where(np.isnan(pieces), self._guess_inside_support(), pieces)

    def _guess_inside_support(self) -> np.ndarray:
        """An element for data that offers none, away from the support's boundary if possible."""
        shape = self.spec.shape
        if self.support is None or self.spec.kind != "real":
            return np.zeros(shape)
        holds, _ = self.support
        last = shape[-1] if shape else 1
        guesses = [np.full(shape, value) for value in (0.5, 1.0, 1 / last)]
        if shape[-2:] == (last, last):
            guesses.append(np.broadcast_to(np.eye(last), shape))
        for guess in guesses:
            if np.all(holds(guess[None])):
                return guess
        return np.zeros(shape)

    def cut(self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Values:
        """Stretches of these samples along the only plate, each as a sample of its own."""
        other = copy.copy(self)
        other.store = self.store.cut(rows, self.order[0], starts, lengths)
        other.elements = one_if_equal(lengths)
        other.lengths = [other.elements]
        other._coverage = None
        return other

    def trimmed(self, ends: Mapping[str, Length]) -> Values:
        """The values with each sample ending at `ends` along those plates."""
        if ends.keys().isdisjoint(self.spec.plates):
            return self
        lengths = [ends.get(axis, length) for axis, length in zip(self.spec.axes, self.store.lengths, strict=True)]
        other = copy.copy(self)
        other.store = self.store.trimmed(lengths)
        other.lengths = other._plate_lengths()
        other.elements = math.prod(other.lengths)
        # A covariate is cut where the observations end, which may be before its own values do.
        loses_values = any((end > length).any() for end, length in zip(self.coverage.ends, other.lengths, strict=True))
        if loses_values:
            other._coverage = None
        coverage = other.coverage
        if coverage.partly.any():
            other.missing = PARTLY_MISSING
        elif (coverage.observed < other.elements).any():
            other.missing = ELEMENTS_MISSING
        else:
            other.missing = NONE_MISSING
        return other

    def write(self, arrays: PaddedArrays, rows: Rows, lengths: Mapping[str, int]) -> None:
        """Add these samples to `arrays`, with the plates padded to `lengths`."""
        numbers = self.numbers(rows)
        padded = tuple(lengths[plate] for plate in self.spec.plates)
        if self.missing:
            absent = self.absent(numbers)
            numbers = np.where(absent, self.fill, numbers)
            arrays.present[self.spec.name] = self._lay_out(~absent, rows, padded, bool)
        arrays.values[self.spec.name] = self._lay_out(numbers, rows, padded, self.dtype)

    def _lay_out(self, elements: np.ndarray, rows: Rows, padded: tuple[int, ...], dtype: type) -> np.ndarray:
        """Turn (elements, *own axes) into (*own axes, *padded plates, samples). Without padding, this is a view."""
        own = self.spec.shape
        is_rectangular = isinstance(self.elements, int)
        if is_rectangular and tuple(self.lengths) == padded:
            by_sample: np.ndarray = elements.reshape(len(rows), *padded, *own).astype(dtype, copy=False)
            plate_axes = range(1, len(padded) + 1)
            own_axes = range(len(padded) + 1, by_sample.ndim)
            return by_sample.transpose(*own_axes, *plate_axes, 0)

        result: np.ndarray = np.empty((*own, *padded, len(rows)), dtype)
        if len(elements) < len(rows) * math.prod(padded):
            result[...] = False if dtype is bool else self.fill.reshape(own + (1,) * (len(padded) + 1))
        own_axes = range(len(own))
        plate_axes = range(len(own), result.ndim - 1)
        by_sample = result.transpose(-1, *plate_axes, *own_axes)
        if is_rectangular:
            by_sample[:, *map(slice, self.lengths)] = elements.reshape(len(rows), *self.lengths, *own)
        else:
            by_sample[inside(rows, self.lengths, padded)] = elements
        return result


def _engine_dtype(spec: Input, store: Store) -> type:
    if spec.kind != "real":
        return np.int32
    return np.float32 if store.dtype == np.float32 else np.float64


def first_known(known: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`known`, with each NaN replaced by the first number in that column of `table`."""
    if not np.isnan(known).any():
        return known
    first = table[np.isnan(table).argmin(axis=0), np.arange(table.shape[1])]
    return np.where(np.isnan(known), first, known)
