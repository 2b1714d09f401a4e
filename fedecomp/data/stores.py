"""One input's cells, left where the user keeps them and read a few samples at a time.

An `ArrayStore` reads one array with the samples along its first axis, and a `ListStore` reads a list of arrays.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedecomp.data.compressed import Compressed, Entries
from fedecomp.data.inputs import Label
from fedecomp.data.slabs import Length, Rows, inside, pick, sample_shape

Sample = np.ndarray | Compressed | None
"""One sample of a list. A sparse one has the shape (1, ...), and one that was left out is None."""


def unmask(array: np.ndarray) -> np.ndarray:
    """A plain array, with NaN or None where `array` is masked."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    missing = np.nan if array.dtype.kind in "biuf" else np.array(None)
    return np.where(np.ma.getmaskarray(array), missing, array.data)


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
    def sample(self, row: int) -> np.ndarray:
        """The cells of one sample, as a view where possible."""

    @abstractmethod
    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        """The cells of these samples in one dimension. Each sample is first transposed to `order`."""

    @abstractmethod
    def entries(self, rows: Rows) -> Entries:
        """The non-zero cells of these samples."""

    @abstractmethod
    def completed(self, lengths: Sequence[Length]) -> Store:
        """The store in which each sample that was left out has these lengths, and only missing cells."""

    @abstractmethod
    def trimmed(self, lengths: Sequence[Length]) -> Store:
        """The store in which each sample ends at these lengths."""

    def cut(self, rows: np.ndarray, axis: int, starts: np.ndarray, lengths: np.ndarray) -> Store:
        """A store whose sample i is `lengths[i]` steps of sample `rows[i]` along `axis`, from `starts[i]`.

        The other axes must not be ragged.
        """
        sample = functools.lru_cache(1)(self.sample)  # Neighbouring stretches are mostly of one sample.
        earlier_axes = (slice(None),) * axis
        stretches = zip(rows.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        return ListStore(
            count=len(rows),
            lengths=(*self.lengths[:axis], lengths, *self.lengths[axis + 1 :]),
            dtype=self.dtype,
            labels=self.labels,
            samples=[sample(row)[*earlier_axes, start:end] for row, start, end in stretches],
        )

    def cells(self) -> Length:
        """Each sample's number of cells."""
        return math.prod(self.lengths)

    def stored(self) -> Length:
        """How many numbers are kept for each sample. A sparse sample keeps fewer than it has cells."""
        return self.cells()

    def spell(self, cell: np.generic) -> str:
        """A cell as the user wrote it, for a message."""
        if self.labels is None:
            return str(cell).removesuffix(".0")
        code = cell.item()
        return repr(self.labels[code] if code >= 0 else None)


@dataclass(frozen=True, kw_only=True)
class ArrayStore(Store):
    """Samples of one shape, in one array, memory map or sparse matrix."""

    array: np.ndarray | Compressed

    def _dense(self, rows: Rows) -> np.ndarray:
        if isinstance(self.array, Compressed):
            return self.array.dense(rows)
        return unmask(pick(self.array, rows))

    def _transposed(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        return self._dense(rows).transpose(0, *(axis + 1 for axis in order))

    def sample(self, row: int) -> np.ndarray:
        return self._dense(range(row, row + 1))[0]

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        return self._transposed(rows, order).reshape(-1)

    def entries(self, rows: Rows) -> Entries:
        if isinstance(self.array, Compressed):
            return self.array.entries(rows)
        return Entries.of_table(self._dense(rows).reshape(len(rows), math.prod(self.array.shape[1:])))

    def completed(self, lengths: Sequence[Length]) -> Store:
        return self

    def trimmed(self, lengths: Sequence[Length]) -> Store:
        return replace(TrimmedArrayStore(**vars(self)), lengths=tuple(lengths))

    def stored(self) -> Length:
        return np.diff(self.array.starts) if isinstance(self.array, Compressed) else self.cells()


@dataclass(frozen=True, kw_only=True)
class TrimmedArrayStore(ArrayStore):
    """Samples in one array, each of which fills it only up to its own `lengths`."""

    def _dense(self, rows: Rows) -> np.ndarray:
        used = tuple(slice(np.max(pick(length, rows), initial=0)) for length in self.lengths)
        if isinstance(self.array, Compressed):
            return self.array.dense(rows)[:, *used]
        return unmask(pick(self.array[:, *used], rows))

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        dense = self._transposed(rows, order)
        # The mask needs to reach only as far as the last ragged axis.
        lengths = [self.lengths[axis] for axis in order]
        while lengths and isinstance(lengths[-1], int):
            lengths.pop()
        if lengths:
            dense = dense[inside(rows, lengths, dense.shape[1 : len(lengths) + 1])]
        return dense.reshape(-1)


@dataclass(frozen=True, kw_only=True)
class ListStore(Store):
    """Samples in a list. If some were left out, only the store that `completed` gives can be read."""

    samples: Sequence[Sample]

    def sample(self, row: int) -> np.ndarray:
        sample = self.samples[row]
        assert sample is not None
        return sample.dense(range(1))[0] if isinstance(sample, Compressed) else sample

    def flat(self, rows: Rows, order: tuple[int, ...]) -> np.ndarray:
        arrays = list(map(self.sample, rows))
        if not arrays:
            return np.empty(0, self.dtype)
        if order != tuple(sorted(order)):
            arrays = [array.transpose(order) for array in arrays]
        return np.concatenate(arrays, axis=None, dtype=self.dtype, casting="unsafe")

    def entries(self, rows: Rows) -> Entries:
        if not len(rows):
            return Entries.of_table(np.empty((0, 0)))
        fields = zip(*map(self._entries_of, rows), strict=True)
        return Entries(*map(np.concatenate, fields))

    def _entries_of(self, row: int) -> Entries:
        sample = self.samples[row]
        if isinstance(sample, Compressed):
            return sample.entries(range(1))
        return Entries.of_table(self.sample(row).reshape(1, -1))

    def completed(self, lengths: Sequence[Length]) -> Store:
        left_out = [row for row, sample in enumerate(self.samples) if sample is None]
        if not left_out:
            return self
        if self.labels is not None:
            missing = np.array(-1, self.dtype)
        else:
            missing = np.array(np.nan, self.dtype if self.dtype.kind == "f" else float)
        samples = list(self.samples)
        for row in left_out:
            samples[row] = np.broadcast_to(missing, sample_shape(lengths, row))
        return replace(self, samples=samples, lengths=tuple(lengths), dtype=missing.dtype)

    def trimmed(self, lengths: Sequence[Length]) -> Store:
        by_axis = [np.broadcast_to(length, self.count).tolist() for length in lengths]
        shapes = zip(*by_axis, strict=True)
        samples = [self.sample(row)[*map(slice, shape)] for row, shape in enumerate(shapes)]
        return replace(self, samples=samples, lengths=tuple(lengths))

    def stored(self) -> Length:
        arrays = (sample.values if isinstance(sample, Compressed) else sample for sample in self.samples)
        return np.array([0 if array is None else array.size for array in arrays])
