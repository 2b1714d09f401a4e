"""An input given as counts: its checks and blocks, from the non-zero cells alone."""

import math
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from fedecomp.data.inputs import Input, PaddedArrays
from fedecomp.data.stores import Entries, Rows, Store, pick, ranks, slabs
from fedecomp.errors import DataError


class Bags:
    """The checked counts of one input, with one bag for each element of the outer plates. A missing count is 0.

    Attributes:
        largest: Each sample's largest number of non-zeros in a bag.
        nonzeros: Each sample's number of non-zeros.
    """

    missing = 0

    def __init__(self, spec: Input, store: Store, width: int) -> None:
        self.spec, self.store, self.width = spec, store, width
        self.largest, self.nonzeros = np.zeros((2, store.count), np.int64)
        self._totals = np.zeros(store.count)
        if store.labels is not None:
            raise DataError(
                f"Input {spec.name!r} is declared as counts, but holds labels such as {store.labels[-1]!r}. Pass one "
                "column of counts per category, as scikit-learn's CountVectorizer gives them."
            )
        for rows in slabs(range(store.count), store.stored()):
            self._check(rows)

    def _check(self, rows: Rows) -> None:
        entries = self.store.entries(rows)
        if not len(entries.values):
            return
        if not (entries.values.min() > 0 and entries.values.max() < math.inf):
            bad = (entries.values < 0) | np.isinf(entries.values)
            if not self.spec.optional:
                bad |= np.isnan(entries.values)
            if bad.any():
                self._refuse(rows, entries, int(bad.argmax()))
            entries = _positive(entries)
        owners = np.arange(len(rows)).repeat(entries.sizes)
        pick(self._totals, rows)[:] = np.bincount(owners, entries.values.astype(float, copy=False), len(rows))
        pick(self.nonzeros, rows)[:] = entries.sizes
        if len(self.spec.axes) == 1:
            pick(self.largest, rows)[:] = entries.sizes
        else:
            sizes = _bag_sizes(owners, entries.positions // self.width)
            np.maximum.at(pick(self.largest, rows), owners[sizes.cumsum() - 1], sizes)

    def _refuse(self, rows: Rows, entries: Entries, at: int) -> NoReturn:
        row = rows[entries.sizes.cumsum().searchsorted(at, "right")]
        shape = [length if isinstance(length, int) else length[row] for length in self.store.lengths]
        *outer, column = np.unravel_index(entries.positions[at], shape)
        places = [f"{axis} {index}" for axis, index in zip(self.spec.axes, outer, strict=False)]
        places.append(f"column {self.store.columns[column]!r}" if self.store.columns else f"column {column}")
        raise DataError(
            f"Input {self.spec.name!r} holds {self.store.spell(entries.values[at])} in sample {row} "
            f"({', '.join(places)}), but expected a finite count from 0. Correct it, or set it to 0."
        )

    def sample_lengths(self) -> np.ndarray:
        """Each sample's total count."""
        return self._totals

    def density(self, rows: Rows) -> float:
        """The share of these samples' cells that are not zero."""
        bags = np.broadcast_to(pick(math.prod(self.store.lengths[:-1]), rows), len(rows)).sum()
        return float(pick(self.nonzeros, rows).sum() / max(1, bags * self.spec.size))

    def write(self, block: PaddedArrays, rows: np.ndarray, lengths: Mapping[str, int], dense: bool) -> None:
        """Add these samples to `block`."""
        *outer, plate = self.spec.plates
        shape = (*(lengths[name] for name in outer), self.spec.size if dense else lengths[plate], len(rows))
        entries = _positive(self.store.entries(rows))
        owners = np.arange(len(rows)).repeat(entries.sizes)
        bags, codes = np.divmod(entries.positions, self.width)
        slots = codes if dense else ranks(_bag_sizes(owners, bags) if outer else entries.sizes)
        cells = slots * np.int64(len(rows)) + owners
        for axis in reversed(range(len(outer))):
            bags, index = np.divmod(bags, pick(pick(self.store.lengths[axis], rows), owners))
            cells += index * np.int64(math.prod(shape[outer.index(self.spec.axes[axis]) + 1 :]))
        block.counts[plate] = np.zeros(shape, np.float32 if self.store.dtype == np.float32 else np.float64)
        block.counts[plate].reshape(-1)[cells] = entries.values
        if not dense:
            block.values[self.spec.name] = np.zeros(shape, np.int32)
            block.values[self.spec.name].reshape(-1)[cells] = codes


def _positive(entries: Entries) -> Entries:
    """The entries without stored zeros and NaN."""
    keep = entries.values > 0
    if keep.all():
        return entries
    owners = np.arange(len(entries.sizes)).repeat(entries.sizes)
    return Entries(
        np.bincount(owners[keep], minlength=len(entries.sizes)), entries.positions[keep], entries.values[keep]
    )


def _bag_sizes(owners: np.ndarray, bags: np.ndarray) -> np.ndarray:
    """The lengths of the runs of entries that share a sample and a bag."""
    first = np.ones(len(owners), bool)
    first[1:] = (owners[1:] != owners[:-1]) | (bags[1:] != bags[:-1])
    return np.diff(np.flatnonzero(first), append=len(owners))
