"""Picking samples, and walking through them in slabs: runs of samples that are small enough to stay in the cache."""

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

Rows = range | np.ndarray
"""The positions of some samples. A range is picked as a view, without a copy."""

Length = int | np.ndarray
"""The length of an axis: one for all samples, or one for each, with UNKNOWN for a sample that was left out."""

UNKNOWN = -1
SLAB_CELLS = 1 << 17


@overload
def pick(values: np.ndarray, rows: Rows) -> np.ndarray: ...
@overload
def pick(values: Length, rows: Rows) -> Length: ...
def pick(values: Length, rows: Rows) -> Length:
    """`values[rows]`, as a view where possible. A single number holds for all rows."""
    if isinstance(values, int):
        return values
    if isinstance(rows, range):
        return values[rows.start : rows.stop]
    return values[rows]


def pick_each(length: Length, rows: Rows) -> np.ndarray:
    """The length of each of these samples, as a read-only array of shape (rows,)."""
    return np.broadcast_to(pick(length, rows), len(rows))


def sample_shape(lengths: Sequence[Length], row: int) -> list[int]:
    """The lengths that one sample has."""
    return [length if isinstance(length, int) else length[row] for length in lengths]


def without_unknown(length: Length) -> Length:
    """The length, with 0 for each sample that was left out."""
    return length if isinstance(length, int) else np.maximum(length, 0)


def one_if_equal(lengths: np.ndarray) -> Length:
    """A single number if all samples have the same length, since samples of one shape are read faster."""
    return int(lengths[0]) if (lengths == lengths[0]).all() else lengths


def slabs(rows: Rows, cells: Length) -> Iterator[Rows]:
    """Split `rows` into runs of about SLAB_CELLS cells, given each sample's number of cells."""
    if isinstance(cells, int):
        step = max(1, SLAB_CELLS // max(1, cells))
        for start in range(0, len(rows), step):
            yield rows[start : start + step]
        return
    ends = np.cumsum(pick(cells, rows))
    start = 0
    while start < len(rows):
        stop = int(ends.searchsorted(ends[start] + SLAB_CELLS, "right"))
        yield rows[start:stop]
        start = stop


def owners(sizes: np.ndarray) -> np.ndarray:
    """The run that each item is in, for consecutive runs of these sizes: [2, 3] gives [0, 0, 1, 1, 1]."""
    return np.arange(len(sizes)).repeat(sizes)


def ranks(sizes: np.ndarray) -> np.ndarray:
    """Each item's position in its run, for consecutive runs of these sizes: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = sizes.cumsum() - sizes
    return np.arange(sizes.sum()) - starts.repeat(sizes)


def inside(rows: Rows, lengths: Sequence[Length], padded: Sequence[int]) -> np.ndarray:
    """A mask of shape (rows, *padded) that is true within each sample's own `lengths`."""
    mask = np.ones((len(rows), *padded), bool)
    by_sample = (-1,) + (1,) * len(padded)
    for grid, length in zip(np.indices(padded, sparse=True), lengths, strict=True):
        mask &= grid < np.reshape(pick(length, rows), by_sample)
    return mask
