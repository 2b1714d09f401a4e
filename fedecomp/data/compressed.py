"""Sparse arrays of any shape, with one compressed row for each sample."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fedecomp.data.slabs import Rows, owners, pick, ranks


class Entries(NamedTuple):
    """The non-zero cells of some samples, one sample after another.

    Attributes:
        sizes: How many each sample has, (samples,).
        positions: Where each is in its flattened sample, (entries,). They rise within a sample.
        values: What each holds, (entries,).
    """

    sizes: np.ndarray
    positions: np.ndarray
    values: np.ndarray

    @staticmethod
    def of_table(table: np.ndarray) -> Entries:
        """The entries of a dense (samples, cells) table."""
        used = table != 0
        flat = np.flatnonzero(used)
        return Entries(used.sum(axis=1), flat % max(1, table.shape[1]), table.take(flat))

    def positive(self) -> Entries:
        """The entries without stored zeros and NaN."""
        keep = self.values > 0
        if keep.all():
            return self
        sizes = np.bincount(owners(self.sizes)[keep], minlength=len(self.sizes))
        return Entries(sizes, self.positions[keep], self.values[keep])


@dataclass(frozen=True)
class Compressed:
    """A sparse array of shape (samples, ...), as the three arrays of a CSR matrix of shape (samples, cells).

    SciPy's own class would copy the user's arrays whenever rows are picked.
    """

    starts: np.ndarray
    positions: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @staticmethod
    def of(matrix: sparse.sparray | sparse.spmatrix, shape: tuple[int, ...]) -> Compressed:
        """`matrix` in this shape. A canonical CSR matrix is used in place, and no matrix is changed."""
        count = shape[0]
        if matrix.format == "csr" and matrix.ndim == 2 and matrix.has_canonical_format:
            if count == matrix.shape[0]:
                return Compressed(matrix.indptr, matrix.indices, matrix.data, shape)
            # The whole matrix is one sample.
            row_offsets = np.arange(matrix.shape[0]) * matrix.shape[1]
            positions = matrix.indices + row_offsets.repeat(np.diff(matrix.indptr))
            return Compressed(matrix.indptr[[0, -1]], positions, matrix.data, shape)
        cells = matrix.tocoo()
        # Duplicates are summed as floats, where small integer types would overflow.
        values = cells.data if cells.dtype.kind == "f" else cells.data.astype(float)
        width = math.prod(matrix.shape) // count
        coordinates = np.divmod(np.ravel_multi_index(cells.coords, cells.shape), max(1, width))
        table = sparse.csr_array((values, coordinates), shape=(count, width))
        return Compressed(table.indptr, table.indices, table.data, shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def entries(self, rows: Rows) -> Entries:
        """The stored cells of these samples."""
        starts = pick(self.starts[:-1], rows)
        sizes = pick(self.starts[1:], rows) - starts
        cells: slice | np.ndarray
        if isinstance(rows, range):
            cells = slice(self.starts[rows.start], self.starts[rows.stop])
        else:
            cells = starts.repeat(sizes) + ranks(sizes)
        return Entries(sizes, self.positions[cells], self.values[cells])

    def dense(self, rows: Rows) -> np.ndarray:
        """These samples as an array of shape (rows, ...)."""
        entries = self.entries(rows)
        table = np.zeros((len(rows), math.prod(self.shape[1:])), self.dtype)
        table[owners(entries.sizes), entries.positions] = entries.values
        return table.reshape(len(rows), *self.shape[1:])
