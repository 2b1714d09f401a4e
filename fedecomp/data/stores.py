"""One input's cells, left where the user keeps them and read a few samples at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedecomp.data.inputs import Label

Rows = range | np.ndarray
Length = int | np.ndarray
"""The length of an axis: one for all samples, or one for each, with UNKNOWN for a sample that was left out."""

UNKNOWN = -1
SLAB_CELLS = 1 << 17


def pick(values: Any, rows: Rows) -> Any:
    """`values[rows]`, as a view where possible. A single number holds for all rows."""
    if isinstance(values, int):
        return values
    return values[rows.start : rows.stop] if isinstance(rows, range) else values[rows]


def slabs(rows: Rows, cells: Length) -> Iterator[Rows]:
    """Split `rows` into runs of about SLAB_CELLS cells, given each sample's number of cells."""
    if isinstance(cells, int):
        step = max(1, SLAB_CELLS // max(1, cells))
        yield from (rows[start : start + step] for start in range(0, len(rows), step))
        return
    ends, start = np.cumsum(pick(cells, rows)), 0
    while start < len(rows):
        stop = int(ends.searchsorted(ends[start] + SLAB_CELLS, "right"))
        yield rows[start:stop]
        start = stop


def ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ... within each of consecutive runs of these sizes."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def inside(rows: Rows, lengths: Sequence[Length], padded: Sequence[int]) -> np.ndarray:
    """Which places of (these samples, *padded) lie within the sample's own `lengths`."""
    mask = np.ones((len(rows), *padded), bool)
    for grid, length in zip(np.indices(padded, sparse=True), lengths, strict=True):
        mask &= grid < np.reshape(pick(length, rows), (-1,) + (1,) * len(padded))
    return mask


def unmask(array: np.ndarray) -> np.ndarray:
    """A plain array, with NaN or None where `array` is masked."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    missing: Any = np.nan if array.dtype.kind in "biuf" else None
    return np.where(np.ma.getmaskarray(array), missing, array.data)


class Entries(NamedTuple):
    """The non-zero cells of some samples: how many each has, their sorted flat positions in it, and their values."""

    sizes: np.ndarray
    positions: np.ndarray
    values: np.ndarray

    @staticmethod
    def of_table(table: np.ndarray) -> "Entries":
        """Those of a dense (samples, cells) table."""
        used = table != 0
        flat = np.flatnonzero(used)
        return Entries(used.sum(axis=1), flat % max(1, table.shape[1]), table.take(flat))


@dataclass(frozen=True)
class Compressed:
    """A sparse array of any shape as compressed rows, with sorted and distinct positions in each row."""

    starts: np.ndarray
    positions: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def entries(self, rows: Rows) -> Entries:
        starts = pick(self.starts[:-1], rows)
        sizes = pick(self.starts[1:], rows) - starts
        if isinstance(rows, range):
            cells: Any = slice(self.starts[rows.start], self.starts[rows.stop])
        else:
            cells = starts.repeat(sizes) + ranks(sizes)
        return Entries(sizes, self.positions[cells], self.values[cells])

    def dense(self, rows: Rows) -> np.ndarray:
        sizes, positions, values = self.entries(rows)
        table = np.zeros((len(rows), math.prod(self.shape[1:])), self.dtype)
        table[np.arange(len(rows)).repeat(sizes), positions] = values
        return table.reshape(len(rows), *self.shape[1:])


@dataclass(frozen=True, kw_only=True)
class Store(ABC):
    """The cells of one input.

    Attributes:
        count: The number of samples.
        lengths: The length of each axis after the sample axis.
        labels: If given, the cells are indices into these, and -1 is missing. Otherwise NaN is missing.
        columns: The names along the last axis, if that was a table's columns.
        stated: Whether the labels are in an order that the table stated. Otherwise they are sorted.
    """

    count: int
    lengths: tuple[Length, ...]
    dtype: np.dtype
    labels: tuple[Label, ...] | None = None
    columns: tuple[str, ...] | None = None
    stated: bool = False

    @abstractmethod
    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        """The cells of these samples in one dimension, each sample with its axes in `order`."""

    @abstractmethod
    def entries(self, rows: Rows) -> Entries:
        """The non-zero cells of these samples."""

    @abstractmethod
    def completed(self, lengths: Sequence[Length]) -> "Store":
        """The store in which samples that were left out have these lengths, and only missing cells."""

    @abstractmethod
    def sample(self, row: int) -> np.ndarray:
        """The cells of one sample, as a view where possible."""

    @abstractmethod
    def trimmed(self, lengths: Sequence[Length]) -> "Store":
        """The store in which each sample ends at these lengths."""

    def cut(self, rows: np.ndarray, axis: int, starts: np.ndarray, lengths: np.ndarray) -> "Store":
        """Stretches along one axis of these samples, each as a sample of its own. The other axes are not ragged."""
        sample, before = functools.lru_cache(1)(self.sample), (slice(None),) * axis
        stretches = zip(rows.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        return Ragged(
            count=len(rows),
            lengths=(*self.lengths[:axis], lengths, *self.lengths[axis + 1 :]),
            dtype=self.dtype,
            labels=self.labels,
            samples=[sample(row)[*before, start:end] for row, start, end in stretches],
        )

    def cells(self) -> Length:
        """Each sample's number of cells."""
        return math.prod(self.lengths)

    def stored(self) -> Length:
        """How many numbers are kept for each sample."""
        return self.cells()

    def spell(self, cell: np.generic) -> str:
        """A cell as the user wrote it."""
        if self.labels is not None:
            return repr(self.labels[cell.item()] if cell.item() >= 0 else None)
        return str(cell).removesuffix(".0")


@dataclass(frozen=True, kw_only=True)
class Stack(Store):
    """Samples of one shape, in one array, memory map or sparse matrix."""

    array: np.ndarray | Compressed

    def _dense(self, rows: Rows) -> np.ndarray:
        return self.array.dense(rows) if isinstance(self.array, Compressed) else unmask(pick(self.array, rows))

    def sample(self, row: int) -> np.ndarray:
        return self._dense(range(row, row + 1))[0]

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        return self._dense(rows).transpose(0, *(axis + 1 for axis in order)).reshape(-1)

    def entries(self, rows: Rows) -> Entries:
        if isinstance(self.array, Compressed):
            return self.array.entries(rows)
        return Entries.of_table(self._dense(rows).reshape(len(rows), math.prod(self.array.shape[1:])))

    def completed(self, lengths: Sequence[Length]) -> Store:
        return self

    def trimmed(self, lengths: Sequence[Length]) -> Store:
        return replace(Padded(**vars(self)), lengths=tuple(lengths))

    def stored(self) -> Length:
        return np.diff(self.array.starts) if isinstance(self.array, Compressed) else self.cells()


@dataclass(frozen=True, kw_only=True)
class Padded(Stack):
    """Samples in one array, which fill it only up to their `lengths`."""

    def _dense(self, rows: Rows) -> np.ndarray:
        corner = tuple(slice(np.max(pick(length, rows), initial=0)) for length in self.lengths)
        if isinstance(self.array, Compressed):
            return self.array.dense(rows)[:, *corner]
        return unmask(pick(self.array[:, *corner], rows))

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        dense = self._dense(rows).transpose(0, *(axis + 1 for axis in order))
        lengths = [self.lengths[axis] for axis in order]
        while lengths and isinstance(lengths[-1], int):
            lengths.pop()
        if lengths:
            dense = dense[inside(rows, lengths, dense.shape[1 : len(lengths) + 1])]
        return dense.reshape(-1)


@dataclass(frozen=True, kw_only=True)
class Ragged(Store):
    """Samples in a list. A sparse one is a single compressed row, and one that was left out is None."""

    samples: list[Any]

    def sample(self, row: int) -> np.ndarray:
        sample = self.samples[row]
        return sample.dense(range(1))[0] if isinstance(sample, Compressed) else sample

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        arrays: list[Any] = list(map(self.sample, rows))
        if order != tuple(sorted(order)):
            arrays = [array.transpose(order) for array in arrays]
        return np.concatenate(arrays or [[]], axis=None, dtype=self.dtype, casting="unsafe")

    def entries(self, rows: Rows) -> Entries:
        parts = [
            sample.entries(range(1)) if isinstance(sample, Compressed) else Entries.of_table(sample.reshape(1, -1))
            for sample in (self.samples[row] for row in rows)
        ]
        return Entries(*map(np.concatenate, zip(*parts or [Entries.of_table(np.empty((0, 0)))], strict=True)))

    def completed(self, lengths: Sequence[Length]) -> Store:
        absent = [row for row, sample in enumerate(self.samples) if sample is None]
        if not absent:
            return self
        samples, dtype = list(self.samples), self.dtype
        if self.labels is None:
            dtype = dtype if dtype.kind == "f" else np.dtype(float)
        missing = np.array(np.nan if self.labels is None else -1, dtype)
        for row in absent:
            samples[row] = np.broadcast_to(missing, [n if isinstance(n, int) else n[row] for n in lengths])
        return replace(self, samples=samples, lengths=tuple(lengths), dtype=dtype)

    def trimmed(self, lengths: Sequence[Length]) -> Store:
        shapes = zip(*(np.broadcast_to(length, self.count).tolist() for length in lengths), strict=True)
        samples = [self.sample(row)[*map(slice, shape)] for row, shape in enumerate(shapes)]
        return replace(self, samples=samples, lengths=tuple(lengths))

    def stored(self) -> Length:
        return np.array([len(one.values) if isinstance(one, Compressed) else one.size for one in self.samples])
