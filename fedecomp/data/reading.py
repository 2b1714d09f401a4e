"""Reading one input, in whatever form the user holds it, into a store."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from fedecomp.data.compressed import Compressed
from fedecomp.data.forms import is_list
from fedecomp.data.inputs import Axes, Label
from fedecomp.data.labels import Coded, factorize, plain, show
from fedecomp.data.shapes import declared_shape, shape_of_each, shape_of_one, uneven_rows
from fedecomp.data.slabs import UNKNOWN, Length
from fedecomp.data.stores import ArrayStore, ListStore, Sample, Store, unmask
from fedecomp.data.tables import Table, as_column, as_table, categories_of, cells_of, holds_numbers, row_labels
from fedecomp.errors import DataError


def read_input(
    name: str, axes: Axes, value: Any, columns: tuple[str, ...] | None, labels: Iterable[Label] | None
) -> Store:
    """The cells of one input. Numbers stay where they are, and text becomes codes.

    Args:
        value: The input, with the samples along its first axis.
        columns: The order in which a table's columns are wanted, if there is one.
        labels: The labels that are expected, if they are known.
    """
    return _Reader(name, axes, columns, labels).read(value)


class _Reader:
    """Reads one input, and remembers what its tables have in common.

    Attributes:
        columns: The order of the columns, once a table has been read.
        stated: The categories that the tables state, in their order, as the keys of a dict.
    """

    def __init__(self, name: str, axes: Axes, columns: tuple[str, ...] | None, labels: Iterable[Label] | None) -> None:
        self.name = name
        self.axes = axes
        self.rank = len(axes.names)
        self.wanted_columns = columns
        self.expected_labels = None if labels is None else frozenset(labels)
        self.columns: tuple[str, ...] | None = None
        self.stated: dict[object, None] | None = None
        self._last_table: Table | None = None

    def read(self, value: Any) -> Store:
        if sparse.issparse(value):
            shape = (value.shape[0], *shape_of_each(self.name, self.axes, value.shape))
            return self._array_store(Compressed.of(value, shape), None)
        if self.rank and is_list(value):
            return self._read_list(value)
        if not self.rank and (column := as_column(value)) is not None and _holds_labels(column):
            self._note_categories(categories_of(column))
            return self._array_store(*self._factorize(column))
        array = self._as_array(value, None)
        is_numeric = _is_numeric(array.dtype)
        if not is_numeric:
            array = unmask(array)
            if _cells_hold_an_axis(array, self.rank):
                return self._read_list(list(array))
        array = array.reshape(len(array), *shape_of_each(self.name, self.axes, array.shape))
        if is_numeric:
            return self._array_store(array, None)
        return self._array_store(*self._factorize(array))

    def _array_store(self, array: np.ndarray | Compressed, labels: tuple[Label, ...] | None) -> Store:
        return ArrayStore(
            array=array,
            count=array.shape[0],
            lengths=array.shape[1:],
            dtype=array.dtype,
            labels=labels,
            columns=self.columns,
            stated=self.stated is not None,
        )

    def _read_list(self, values: Sequence[Any]) -> Store:
        samples, shapes = zip(*(self._sample(value, row) for row, value in enumerate(values)), strict=True)
        dtypes = {sample.dtype for sample in samples if sample is not None and math.prod(sample.shape)}
        labels = None
        if self.stated is not None or not all(map(_is_numeric, dtypes)):
            coded = self._factorize(_concatenated(samples, dtypes))
            samples, labels = _split_like(samples, coded.codes), coded.labels
            dtypes = {np.dtype(float if labels is None else np.int32)}
        by_axis = zip(*shapes, strict=True)
        return ListStore(
            samples=samples,
            count=len(samples),
            lengths=tuple(map(_as_length, by_axis)),
            dtype=np.result_type(*dtypes) if dtypes else np.dtype(float),
            labels=labels,
            columns=self.columns,
            stated=self.stated is not None,
        )

    def _sample(self, value: Any, row: int) -> tuple[Sample, tuple[int, ...]]:
        """One sample of a list, and its shape. One that is missing or just `[]` is None, with unknown lengths."""
        if type(value) is np.ndarray and value.ndim == self.rank and value.dtype.kind in "biuf":
            return value, value.shape
        if sparse.issparse(value):
            is_vector = self.rank == 1 and value.shape[0] == 1
            shape = shape_of_one(self.name, self.axes, value.shape[-1:] if is_vector else value.shape, row)
            return Compressed.of(value, (1, *shape)), shape
        array = unmask(self._as_array(value, row))
        if array.ndim < self.rank:
            if array.ndim == 0 and plain(array.item()) is None:
                return None, (UNKNOWN,) * self.rank
            array = self._characters(array, row)
        if array.size == 0 and array.ndim < self.rank:
            return None, array.shape + (UNKNOWN,) * (self.rank - array.ndim)
        shape = shape_of_one(self.name, self.axes, array.shape, row)
        return array.reshape(shape), shape

    def _characters(self, array: np.ndarray, row: int) -> np.ndarray:
        """Give an array of strings one more axis, along their characters. Other arrays stay as they are."""
        if _is_numeric(array.dtype) or not array.size:
            return array
        texts = [cell.decode("latin-1") if isinstance(cell, bytes) else cell for cell in array.ravel().tolist()]
        if not all(isinstance(text, str) for text in texts):
            return array
        texts = [text if text.isascii() else self._composed(text) for text in texts]
        if len(set(map(len, texts))) > 1:
            raise uneven_rows(self.name, self.axes, row)
        characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<U1")
        return characters.reshape(*array.shape, len(texts[0]))

    def _composed(self, text: str) -> str:
        """Join each letter and its accent into one character, unless the expected labels have them apart."""
        composed = unicodedata.normalize("NFC", text)
        expected = self.expected_labels
        if expected is not None and set(text) <= expected and not set(composed) <= expected:
            return text
        return composed

    def _as_array(self, value: Any, row: int | None) -> np.ndarray:
        """One sample as an array, or all samples if `row` is None."""
        if isinstance(value, np.ma.MaskedArray):
            return value
        # Wrapping each of many small tables would take longer than reading it.
        if self._last_table and (numbers := self._last_table.numbers_like(value)) is not None:
            return self._in_column_order(numbers, self._last_table.names)
        if (column := as_column(value)) is not None:
            self._note_categories(categories_of(column))
            value = cells_of(column)
            if row is not None and (names := self._names_of_row(column, value)):
                return self._in_column_order(value[None], names)[0]
        elif (table := as_table(value)) is not None:
            return self._from_table(table)
        if row is not None and _holds_rows(value):
            value = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in value]
        try:
            return _plain_array(value)
        except ValueError:
            raise uneven_rows(self.name, self.axes, row) from None

    def _names_of_row(self, column: nw.Series, cells: np.ndarray) -> tuple[str, ...]:
        """If a sample is a row taken from a table with the wanted columns, the names by which to match its cells."""
        if self.wanted_columns is None or not cells.ndim == self.rank == 1:
            return ()
        names = row_labels(column)
        return () if set(names).isdisjoint(self.wanted_columns) else names

    def _note_categories(self, categories: list | None) -> None:
        if categories is not None:
            self.stated = (self.stated or {}) | dict.fromkeys(categories)

    def _from_table(self, table: Table) -> np.ndarray:
        if not table.names:
            raise DataError(f"The table for input {self.name!r} has no columns.")
        cells, categories = table.cells()
        self._note_categories(categories)
        self._last_table = table
        return self._in_column_order(cells, table.names)

    def _in_column_order(self, cells: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
        """A table's cells with the columns in the wanted order, or else in that of the first table read."""
        if not self.rank:
            return cells
        self.columns = self.columns or self.wanted_columns or names
        if names == self.columns:
            return cells
        if problem := _mismatch(names, self.columns):
            raise DataError(
                f"The table for input {self.name!r} {problem}. Give it exactly the columns {show(self.columns)}."
            )
        position = {name: index for index, name in enumerate(names)}
        return cells[:, [position[name] for name in self.columns]]

    def _factorize(self, cells: np.ndarray | nw.Series) -> Coded:
        try:
            return factorize(cells, None if self.stated is None else list(self.stated))
        except TypeError:
            raise DataError(
                f"Input {self.name!r} holds arrays, lists or dicts where single values were expected: the model "
                f"declares it as {declared_shape(self.axes)}. Name every axis in fd.model(data=...), or pass single "
                "values."
            ) from None


def _mismatch(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Why a table's columns cannot be put in the wanted order, or None if they can."""
    found = Counter(names)
    if lacking := list(Counter(wanted) - found):
        return f"lacks the column {lacking[0]!r}"
    if unexpected := list(found - Counter(wanted)):
        return f"has the unexpected column {unexpected[0]!r}"
    if repeated := [name for name, count in found.items() if count > 1]:
        return f"repeats the column {repeated[0]!r}"
    return None


def _plain_array(value: Any) -> np.ndarray:
    """`np.asarray`, except that text stays in Python strings. Raises ValueError for rows of different lengths."""
    if isinstance(value, str | bytes):
        return np.array(value, dtype=object)
    array = np.asarray(value)
    if not is_list(value):
        return array
    if array.dtype.kind in "SU":
        # NumPy would spell the NaN of ["a", NaN] as text.
        array = np.array(value, dtype=object)
    if array.dtype == object and np.ndarray in set(map(type, array.flat)):
        array = np.frompyfunc(_single_value, 1, 1)(array)
    return array


def _single_value(cell: Any) -> Any:
    """The value inside an array of no axes. Any other cell stays as it is."""
    return cell[()] if isinstance(cell, np.ndarray) else cell


def _concatenated(samples: Sequence[np.ndarray | None], dtypes: set[np.dtype]) -> np.ndarray:
    """The cells of all samples in one dimension."""
    arrays = [sample for sample in samples if sample is not None]
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else np.dtype(object)
    return np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe")


def _split_like(samples: Sequence[np.ndarray | None], cells: np.ndarray) -> tuple[Sample, ...]:
    """The inverse of `_concatenated`: views of `cells` in the shapes of the samples."""
    pieces: list[Sample] = []
    start = 0
    for sample in samples:
        if sample is None:
            pieces.append(None)
        else:
            pieces.append(cells[start : start + sample.size].reshape(sample.shape))
            start += sample.size
    return tuple(pieces)


def _as_length(lengths: tuple[int, ...]) -> Length:
    if lengths[0] != UNKNOWN and len(set(lengths)) == 1:
        return lengths[0]
    return np.array(lengths, np.int64)


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or np.can_cast(dtype, float)


def _holds_labels(column: nw.Series) -> bool:
    return not (holds_numbers(column) or column.dtype.is_nested() or column.dtype == nw.Unknown)


def _holds_rows(value: Any) -> bool:
    """Whether this is an array of arrays, which is how a table gives a cell that is a list of lists."""
    if not isinstance(value, np.ndarray) or value.dtype != object or value.ndim != 1:
        return False
    return isinstance(next(iter(value), None), np.ndarray | list)


def _cells_hold_an_axis(array: np.ndarray, rank: int) -> bool:
    """Whether an array of strings or objects lacks a declared axis that then runs inside its cells."""
    if array.ndim == 1:
        return rank > 0
    if array.ndim != rank:
        return False
    # A table of single characters could also be one sample, so it is left to be refused as ambiguous.
    return rank > 2 or any(isinstance(cell, str) and len(cell) > 1 for cell in array[:1].flat)
