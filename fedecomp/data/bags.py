"""An input given as counts. It is checked and padded from its non-zero cells alone."""

import math
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from fedecomp.data.compressed import Entries
from fedecomp.data.inputs import NONE_MISSING, Input, PaddedArrays
from fedecomp.data.slabs import Rows, owners, pick, pick_each, ranks, sample_shape, slabs
from fedecomp.data.stores import Store
from fedecomp.errors import DataError


class Bags:
    """The checked counts of one input, with one bag for each element of the outer plates. A missing count is 0.

    Attributes:
        width: The number of columns of counts in the data.
        largest: The most non-zeros in any bag of each sample, (samples,).
        nonzeros: Each sample's number of non-zeros, (samples,).
    """

    missing = NONE_MISSING

    def __init__(self, spec: Input, store: Store, width: int) -> None:
        if store.labels is not None:
            raise DataError(
                f"Input {spec.name!r} is declared as counts, but holds labels such as {store.labels[-1]!r}. Pass one "
                "column of counts per category, as scikit-learn's CountVectorizer gives them."
            )
        self.spec = spec
        self.store = store
        self.width = width
        self.largest = np.zeros(store.count, np.int64)
        self.nonzeros = np.zeros(store.count, np.int64)
        self._totals = np.zeros(store.count)
        for rows in slabs(range(store.count), store.stored()):
            entries = store.entries(rows)
            if len(entries.values):
                self._measure(rows, self._checked(rows, entries))

    def _checked(self, rows: Rows, entries: Entries) -> Entries:
        """Refuse what is no count, and return the positive entries."""
        counts = entries.values
        if counts.min() > 0 and counts.max() < math.inf:
            return entries
        bad = (counts < 0) | np.isinf(counts)
        if not self.spec.optional:
            bad |= np.isnan(counts)
        if bad.any():
            self._refuse(rows, entries, int(bad.argmax()))
        return entries.positive()

    def _refuse(self, rows: Rows, entries: Entries, at: int) -> NoReturn:
        row = rows[entries.sizes.cumsum().searchsorted(at, "right")]
        *outer, column = np.unravel_index(entries.positions[at], sample_shape(self.store.lengths, row))
        places = [f"{axis} {index}" for axis, index in zip(self.spec.axes, outer, strict=False)]
        places.append(f"column {self.store.columns[column]!r}" if self.store.columns else f"column {column}")
        raise DataError(
            f"Input {self.spec.name!r} holds {self.store.spell(entries.values[at])} in sample {row} "
            f"({', '.join(places)}), but expected a finite count from 0. Correct it, or set it to 0."
        )

    def _measure(self, rows: Rows, entries: Entries) -> None:
        """Note the total count, the number of non-zeros and the largest bag of each of these samples."""
        sample = owners(entries.sizes)
        pick(self._totals, rows)[:] = np.bincount(sample, entries.values.astype(float, copy=False), len(rows))
        pick(self.nonzeros, rows)[:] = entries.sizes
        if len(self.spec.axes) == 1:
            pick(self.largest, rows)[:] = entries.sizes
        else:
            sizes = _bag_sizes(sample, entries.positions // self.width)
            last_of_bag = sizes.cumsum() - 1
            np.maximum.at(pick(self.largest, rows), sample[last_of_bag], sizes)

    def sample_lengths(self) -> np.ndarray:
        """Each sample's total count."""
        return self._totals

    def density(self, rows: Rows) -> float:
        """The share of these samples' cells that are not zero."""
        bags = pick_each(math.prod(self.store.lengths[:-1]), rows).sum()
        return float(pick(self.nonzeros, rows).sum() / max(1, bags * self.spec.size))

    def write(self, arrays: PaddedArrays, rows: np.ndarray, lengths: Mapping[str, int], dense: bool) -> None:
        """Add these samples to `arrays`, in the shape (*outer plates, slots, samples).

        With `dense`, a bag has a slot for every category. Otherwise its non-zeros fill the first slots, and the
        input's values say which category each slot holds.
        """
        *outer_plates, plate = self.spec.plates
        slot_count = self.spec.size if dense else lengths[plate]
        shape = (*(lengths[name] for name in outer_plates), slot_count, len(rows))

        entries = self.store.entries(rows).positive()
        sample = owners(entries.sizes)
        bag, category = np.divmod(entries.positions, self.width)
        if dense:
            slot = category
        elif outer_plates:
            slot = ranks(_bag_sizes(sample, bag))
        else:
            slot = ranks(entries.sizes)

        # Each entry's flat position in the result. The data's axes may be in another order than the plates.
        position = slot * np.int64(len(rows)) + sample
        for axis in reversed(range(len(outer_plates))):
            length = pick(self.store.lengths[axis], rows)
            bag, index = np.divmod(bag, pick(length, sample))
            stride = math.prod(shape[outer_plates.index(self.spec.axes[axis]) + 1 :])
            position += index * np.int64(stride)

        dtype = np.float32 if self.store.dtype == np.float32 else np.float64
        arrays.counts[plate] = _scattered(entries.values, position, shape, dtype)
        if not dense:
            arrays.values[self.spec.name] = _scattered(category, position, shape, np.int32)


def _scattered(values: np.ndarray, positions: np.ndarray, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array of zeros that has `values` at these flat positions."""
    array: np.ndarray = np.zeros(shape, dtype)
    array.reshape(-1)[positions] = values
    return array


def _bag_sizes(sample: np.ndarray, bag: np.ndarray) -> np.ndarray:
    """The number of entries in each bag that has any, given each entry's sample and its bag in that sample."""
    starts_a_bag = np.ones(len(sample), bool)
    starts_a_bag[1:] = (sample[1:] != sample[:-1]) | (bag[1:] != bag[:-1])
    return np.diff(np.flatnonzero(starts_a_bag), append=len(sample))
