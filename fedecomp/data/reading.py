"""Reading one input, in whatever form the user holds it, into a store."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from fedecomp.data.forms import is_list
from fedecomp.data.inputs import Axes, Label
from fedecomp.data.labels import factorize, plain, show
from fedecomp.data.stores import UNKNOWN, Compressed, Length, Ragged, Stack, Store, unmask
from fedecomp.data.tables import Table, as_column, as_table, categories_of, cells_of, holds_numbers, row_labels
from fedecomp.errors import DataError


class Reader:
    """Reads one input. `columns` is the order in which a table's columns are wanted, and `labels` those expected."""

    def __init__(
        self, name: str, axes: Axes, columns: tuple[str, ...] | None = None, labels: Iterable[Label] | None = None
    ) -> None:
        self.name, self.axes, self.rank = name, axes, len(axes.names)
        self.wanted = columns
        self.expected = None if labels is None else frozenset(labels)
        self.columns: tuple[str, ...] | None = None
        self.order: dict | None = None
        self._last_table: Table | None = None

    def read(self, value: Any) -> Store:
        """`value` has the samples along its first axis."""
        if sparse.issparse(value):
            shape = (value.shape[0], *self._stack_shape(value.shape))
            return self._stack(_compress(value, value.shape[0], shape), None)
        if is_list(value) and self.rank:
            return self._read_list(value)
        if not self.rank and (column := as_column(value)) is not None and _holds_labels(column):
            self._note_categories(categories_of(column))
            return self._stack(*self._factorize(column))
        array = self._array(value, None)
        if not _is_numeric(array.dtype):
            array = unmask(array)
            if (array.ndim == 1 and self.rank) or array.ndim == self.rank > 2 or _holds_words(array, self.rank):
                return self._read_list(list(array))
        array = array.reshape(len(array), *self._stack_shape(array.shape))
        return self._stack(array, None) if _is_numeric(array.dtype) else self._stack(*self._factorize(array))

    def _stack(self, array: np.ndarray | Compressed, labels: tuple[Label, ...] | None) -> Store:
        count, *lengths = array.shape
        return Stack(
            array=array,
            count=count,
            lengths=tuple(lengths),
            dtype=array.dtype,
            labels=labels,
            columns=self.columns,
            stated=self.order is not None,
        )

    def _read_list(self, value: Any) -> Store:
        samples, shapes = zip(*(self._sample(sample, row) for row, sample in enumerate(value)), strict=True)
        dtypes = {sample.dtype for sample in samples if sample is not None and math.prod(sample.shape)}
        labels = None
        if self.order is not None or not all(map(_is_numeric, dtypes)):
            samples, labels = self._factorize_list(samples, dtypes)
            dtypes = {np.dtype(float if labels is None else np.int32)}
        return Ragged(
            samples=list(samples),
            count=len(samples),
            lengths=tuple(map(_length, zip(*shapes, strict=True))),
            dtype=np.result_type(*dtypes or [float]),
            labels=labels,
            columns=self.columns,
            stated=self.order is not None,
        )

    def _sample(self, value: Any, row: int) -> tuple[Any, tuple[int, ...]]:
        """One sample of a list and its shape; None, with unknown lengths, for one that is missing or just `[]`."""
        if type(value) is np.ndarray and value.ndim == self.rank and value.dtype.kind in "biuf":
            return value, value.shape
        if sparse.issparse(value):
            one_row = self.rank == 1 and value.shape[0] == 1
            shape = self._sample_shape(value.shape[-1:] if one_row else value.shape, row)
            return _compress(value, 1, (1, *shape)), shape
        array = unmask(self._array(value, row))
        if array.ndim < self.rank:
            if array.ndim == 0 and plain(array.item()) is None:
                return None, (UNKNOWN,) * self.rank
            array = self._characters(array, row)
        if array.size == 0 and array.ndim < self.rank:
            return None, array.shape + (UNKNOWN,) * (self.rank - array.ndim)
        shape = self._sample_shape(array.shape, row)
        return array.reshape(shape), shape

    def _characters(self, array: np.ndarray, row: int) -> np.ndarray:
        """An array of strings with one more axis, along their characters. Other arrays stay as they are."""
        if _is_numeric(array.dtype) or not array.size:
            return array
        texts = [cell.decode("latin-1") if isinstance(cell, bytes) else cell for cell in array.ravel().tolist()]
        if not all(isinstance(text, str) for text in texts):
            return array
        texts = [text if text.isascii() else self._composed(text) for text in texts]
        if len(set(map(len, texts))) > 1:
            raise self._uneven(row)
        return np.frombuffer("".join(texts).encode("utf-32-le"), "<U1").reshape(*array.shape, len(texts[0]))

    def _composed(self, text: str) -> str:
        """A letter and its accent as one character, unless the expected labels have them apart."""
        composed = unicodedata.normalize("NFC", text)
        if self.expected is not None and set(text) <= self.expected and not set(composed) <= self.expected:
            return text
        return composed

    def _array(self, value: Any, row: int | None) -> np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            return value
        # Wrapping each of many small tables would take longer than reading it.
        if self._last_table and (numbers := self._last_table.numbers_like(value)) is not None:
            return self._arranged(numbers, self._last_table.names)
        if (column := as_column(value)) is not None:
            self._note_categories(categories_of(column))
            value = cells_of(column)
            # A table's row is matched by name, as the table would be.
            is_row = row is not None and self.wanted is not None and value.ndim == self.rank == 1
            if is_row and not set(names := row_labels(column)).isdisjoint(self.wanted or ()):
                return self._arranged(value[None], names)[0]
        elif (table := as_table(value)) is not None:
            return self._from_table(table)
        if row is not None and _holds_rows(value):
            value = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in value]
        if isinstance(value, str | bytes):
            return np.array(value, dtype=object)
        try:
            array = np.asarray(value)
        except ValueError:
            raise self._uneven(row) from None
        # NumPy would spell the NaN of ["a", NaN] as text.
        if is_list(value) and array.dtype.kind in "SU":
            array = np.array(value, dtype=object)
        if is_list(value) and array.dtype == object and np.ndarray in set(map(type, array.flat)):
            array = np.frompyfunc(_single_value, 1, 1)(array)
        return array

    def _note_categories(self, categories: list | None) -> None:
        if categories is not None:
            self.order = (self.order or {}) | dict.fromkeys(categories)

    def _from_table(self, table: Table) -> np.ndarray:
        if not table.names:
            raise DataError(f"The table for input {self.name!r} has no columns.")
        cells, categories = table.cells()
        self._note_categories(categories)
        self._last_table = table
        return self._arranged(cells, table.names)

    def _arranged(self, cells: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
        """A table's cells with the columns in the wanted order, or else in that of the first table read."""
        if not self.rank:
            return cells
        wanted = self.columns = self.columns or self.wanted or names
        if names == wanted:
            return cells
        for problem, columns in (
            ("lacks the column", Counter(wanted) - Counter(names)),
            ("has the unexpected column", Counter(names) - Counter(wanted)),
            ("repeats the column", Counter(names) - Counter(set(names))),
        ):
            if columns:
                raise DataError(
                    f"The table for input {self.name!r} {problem} {next(iter(columns))!r}. "
                    f"Give it exactly the columns {show(wanted)}."
                )
        position = {name: index for index, name in enumerate(names)}
        return cells[:, [position[name] for name in wanted]]

    def _factorize(self, cells: Any) -> tuple[np.ndarray, tuple[Label, ...] | None]:
        try:
            return factorize(cells, None if self.order is None else list(self.order))
        except TypeError:
            raise DataError(
                f"Input {self.name!r} holds arrays, lists or dicts where single values were expected: the model "
                f"declares it as {self._declared()}. Name every axis in fd.model(data=...), or pass single values."
            ) from None

    def _factorize_list(self, samples: tuple, dtypes: set[np.dtype]) -> tuple[tuple, tuple[Label, ...] | None]:
        arrays = [sample for sample in samples if sample is not None]
        dtype = next(iter(dtypes)) if len(dtypes) == 1 else object
        codes, labels = self._factorize(np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe"))
        stop, coded = 0, []
        for sample in samples:
            start, stop = stop, stop + (0 if sample is None else sample.size)
            coded.append(None if sample is None else codes[start:stop].reshape(sample.shape))
        return tuple(coded), labels

    def _stack_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one sample of an array of this shape."""
        if len(shape) == self.rank <= 2:
            raise DataError(self._ambiguous(shape))
        return self._sample_shape(shape[1:], None)

    def _sample_shape(self, shape: tuple[int, ...], row: int | None) -> tuple[int, ...]:
        """`shape` with the declared number of axes: a last one of length 1 is added or dropped."""
        if len(shape) == self.rank:
            return shape
        if shape[self.rank :] == (1,):
            return shape[:-1]
        if len(shape) == self.rank - 1 > 0 and not self.axes.counts:
            return (*shape, 1)
        which = "each sample" if row is None else f"sample {row}"
        found = f"has shape {shape}" if shape else "is a single value"
        raise DataError(
            f"Input {self.name!r} is declared as {self._declared()}, but {which} {found}. Reshape the data, or name "
            "its axes in fd.model(data=...). The first axis is the sample; for one sample, pass [sample]."
        )

    def _declared(self) -> str:
        names = (*self.axes.names[:-1], "categories") if self.axes.counts else self.axes.names
        return f"({', '.join(('samples', *names))})"

    def _ambiguous(self, shape: tuple[int, ...]) -> str:
        several = f"X[..., None] for {shape[0]} samples with one {self.axes.names[-1]!r} each"
        if self.axes.counts:
            several = f"X[:, None] for {shape[0]} samples"
        return (
            f"Input {self.name!r} is declared as {self._declared()}, so an array of shape {shape} is ambiguous. "
            f"Pass [X] or X[None] for one sample, or {several}."
        )

    def _uneven(self, row: int | None) -> DataError:
        which = "" if row is None else f" in sample {row}"
        return DataError(
            f"Input {self.name!r} has rows of different lengths{which}. It is declared as {self._declared()}, and each "
            "sample must be rectangular: pad the short rows with NaN or None, or name the axis in fd.model(data=...)."
        )


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or np.can_cast(dtype, float)


def _single_value(cell: Any) -> Any:
    return cell[()] if isinstance(cell, np.ndarray) else cell


def _holds_labels(column: nw.Series) -> bool:
    return not (holds_numbers(column) or column.dtype.is_nested() or column.dtype == nw.Unknown)


def _holds_rows(value: Any) -> bool:
    """Whether this is an array of arrays, which is how a table gives a cell that is a list of lists."""
    if not isinstance(value, np.ndarray) or value.dtype != object or value.ndim != 1:
        return False
    return isinstance(next(iter(value), None), np.ndarray | list)


def _holds_words(array: np.ndarray, rank: int) -> bool:
    """Whether a table of strings stands for samples with two axes, the last along the strings' characters."""
    return array.ndim == rank == 2 and any(isinstance(cell, str) and len(cell) > 1 for cell in array[:1].flat)


def _length(lengths: tuple[int, ...]) -> Length:
    return lengths[0] if lengths[0] != UNKNOWN and len(set(lengths)) == 1 else np.array(lengths, np.int64)


def _compress(matrix: Any, rows: int, shape: tuple[int, ...]) -> Compressed:
    """`matrix` as that many rows. A tidy CSR matrix is used in place; no matrix is changed."""
    width = math.prod(matrix.shape) // rows
    if matrix.format == "csr" and matrix.ndim == 2 and matrix.has_canonical_format:
        if rows == matrix.shape[0]:
            return Compressed(matrix.indptr, matrix.indices, matrix.data, shape)
        positions = matrix.indices + (np.arange(matrix.shape[0]) * matrix.shape[1]).repeat(np.diff(matrix.indptr))
        return Compressed(matrix.indptr[[0, -1]], positions, matrix.data, shape)
    cells = matrix.tocoo()
    # Duplicates are summed as floats, where small integer types would overflow.
    values = cells.data if cells.dtype.kind == "f" else cells.data.astype(float)
    coordinates = np.divmod(np.ravel_multi_index(cells.coords, cells.shape), max(1, width))
    table = sparse.csr_array((values, coordinates), shape=(rows, width))
    return Compressed(table.indptr, table.indices, table.data, shape)
