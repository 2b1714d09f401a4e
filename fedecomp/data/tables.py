"""Tables and their columns, from any library that narwhals knows: pandas, polars, pyarrow and others."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow

from fedecomp.errors import DataError

# Arrow and Parquet keep a pandas table's row labels under such a name. They are not data.
_ROW_LABELS = re.compile(r"__index_level_\d+__")


class Cells(NamedTuple):
    """A table's cells as (rows, columns), and its categories if all of its columns state theirs."""

    array: np.ndarray
    categories: list | None


class Distinct(NamedTuple):
    """The distinct cells of an array, and each cell's index into them. A null may have the index -1."""

    indices: np.ndarray
    cells: list


class _Layout(NamedTuple):
    """What two tables must share to be converted in the same way."""

    kind: type
    columns: list[Hashable]
    dtypes: list[object]


@dataclass(frozen=True)
class Table:
    """A data frame of any library.

    Attributes:
        names: The names of its columns, as text. They may repeat.
        keys: The key of each of those columns in `frame`.
    """

    frame: nw.DataFrame
    names: tuple[str, ...]
    keys: tuple[str, ...]

    def column(self, name: str) -> nw.Series:
        if self.names.count(name) > 1:
            raise DataError(f"The table has several columns named {name!r}. Keep one.")
        return self.frame.get_column(self.keys[self.names.index(name)])

    def columns(self) -> list[nw.Series]:
        return [self.frame.get_column(key) for key in self.keys]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every column holds numbers or booleans."""
        return all(map(_is_number, set(self.frame.schema.values())))

    @cached_property
    def _layout(self) -> _Layout | None:
        return _layout(self.frame.to_native())

    def numbers_like(self, native: Any) -> np.ndarray | None:
        """The cells of another table, if it has the same numeric columns as this one. Otherwise None."""
        if not self.is_numeric or self._layout is None or _layout(native) != self._layout:
            return None
        return self._numbers(native)

    def _numbers(self, native: Any) -> np.ndarray | None:
        if not self.frame.implementation.is_pandas_like():
            array = np.asarray(native)
        elif self._is_one_array:
            array = native.to_numpy()
        else:
            array = native.to_numpy(float, na_value=np.nan)
        # Booleans with nulls come as objects.
        return array if array.dtype.kind in "biuf" else None

    @cached_property
    def _is_one_array(self) -> bool:
        """Whether pandas holds all columns in one type of NumPy's."""
        dtypes = set(self.frame.to_native().dtypes)
        return len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)

    def cells(self) -> Cells:
        """All cells, as a view where possible."""
        if self.is_numeric and (array := self._numbers(self.frame.to_native())) is not None:
            return Cells(array, None)
        columns = self.columns()
        arrays = [cells_of(column) for column in columns]
        for name, array in zip(self.names, arrays, strict=True):
            if array.ndim > 1:
                raise DataError(f"The column {name!r} holds arrays where single values were expected.")
        numeric = all(array.dtype.kind in "biuf" for array in arrays)
        stated = [order for order in map(categories_of, columns) if order is not None]
        cells = np.stack(arrays, dtype=None if numeric else object).T
        if len(stated) < len(columns):
            return Cells(cells, None)
        return Cells(cells, [label for order in stated for label in order])

    def take(self, rows: np.ndarray) -> Any:
        """These rows, as a table of the same library."""
        native = self.frame[rows].to_native()
        return native if len(set(self.names)) == len(self.names) else _renamed(native, list(self.names))


def as_table(value: Any) -> Table | None:
    """`value` as a table, or None if it is something else."""
    try:
        frame = _wrap(value)
    except nw.exceptions.DuplicateError:
        names = tuple(map(str, getattr(value, "column_names", value.columns)))
        keys = tuple(map(str, range(len(names))))
        return Table(_wrap(_renamed(value, list(keys))), names, keys)
    if not isinstance(frame, nw.DataFrame):
        return None
    if row_labels := [key for key in frame.columns if isinstance(key, str) and _ROW_LABELS.fullmatch(key)]:
        frame = frame.drop(row_labels)
    keys = tuple(frame.columns)
    return Table(frame, tuple(map(str, keys)), keys)


def as_column(value: Any) -> nw.Series | None:
    """`value` as a column, or None if it is something else."""
    if len(getattr(value, "shape", ())) > 1:
        return None
    column = _wrap(value)
    return column if isinstance(column, nw.Series) else None


def _wrap(value: Any) -> Any:
    """A narwhals frame or series if `value` is a table or a column, and otherwise something else."""
    if isinstance(value, np.ndarray | list | tuple | str | dict):
        return None
    # These stand for a table or a column, but narwhals does not take them as they are.
    pandas, arrow = get_pandas(), get_pyarrow()
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    elif arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    elif arrow and isinstance(value, arrow.RecordBatch):
        value = arrow.Table.from_batches([value])
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise DataError(
            f"A {type(value).__name__} is a query whose rows have not been computed. Compute them first, as with "
            "X.collect(); if they do not fit in memory, pass them in pieces with fd.batches."
        )
    return wrapped


def _layout(native: Any) -> _Layout | None:
    """A table's layout, or None if its library does not tell it quickly."""
    dtypes = getattr(native, "dtypes", None)
    if dtypes is None or len(getattr(native, "shape", ())) != 2:
        return None
    return _Layout(type(native), list(native.columns), list(dtypes))


def _renamed(native: Any, names: list[str]) -> Any:
    """Rename the columns of a pyarrow or pandas table. narwhals refuses a table in which two share a name."""
    if hasattr(native, "column_names"):
        return native.rename_columns(names)
    return native.set_axis(names, axis=1)


def _is_number(dtype: nw.dtypes.DType) -> bool:
    return dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean


def holds_numbers(column: nw.Series) -> bool:
    return _is_number(column.dtype)


def categories_of(column: nw.Series) -> list | None:
    """The categories that a column states, in their order."""
    if column.dtype not in (nw.Enum, nw.Categorical) or _is_polars_categorical(column):
        return None
    native_dtype = getattr(column.to_native(), "dtype", None)
    if (categories := getattr(native_dtype, "categories", None)) is not None:
        return list(categories)
    array = column.to_arrow()
    labels = [label for chunk in getattr(array, "chunks", [array]) for label in chunk.dictionary.to_pylist()]
    if any(isinstance(label, dict) for label in labels):
        raise _holds_records(column)
    return labels


def _is_polars_categorical(column: nw.Series) -> bool:
    """The categories of polars' Categorical are those of the whole process, so such a column is read as text."""
    return column.dtype == nw.Categorical and column.implementation.is_polars()


def _holds_records(column: nw.Series) -> DataError:
    return DataError(
        f"The column {column.name!r} holds records with named fields. Give each field a column of its own, pass "
        "sequences of records as a list of tables, or turn labels such as intervals into text."
    )


def cells_of(column: nw.Series) -> np.ndarray:
    """A column as an array with NaN or None for nulls. Cells that are lists become arrays."""
    dtype = column.dtype
    innermost: object = dtype
    while isinstance(innermost, nw.List | nw.Array):
        innermost = innermost.inner
    if innermost == nw.Struct:
        raise _holds_records(column)
    if dtype == nw.Boolean and column.null_count():
        return column.cast(nw.Float64).to_numpy()
    if _is_number(dtype) or dtype in (nw.String, nw.List, nw.Array, nw.Object, nw.Unknown):
        return column.to_numpy()
    return np.fromiter(column.to_list(), object, len(column))


def row_labels(column: nw.Series) -> tuple[str, ...]:
    """The text in a pandas column's index. Of a row that was taken from a table, these are the table's columns."""
    index = nw.maybe_get_index(column)
    return () if index is None or index.dtype.kind != "O" else tuple(map(str, index))


def distinct_cells(column: nw.Series) -> Distinct | None:
    """The distinct cells of a column, or None if its library has no quick way to find them."""
    if column.implementation.is_pandas_like():
        indices, distinct = column.to_native().factorize()
        return Distinct(indices, distinct.tolist())
    if column.dtype not in (nw.String, nw.Enum) and not _is_polars_categorical(column):
        return None
    text = column.cast(nw.String).fill_null("")
    distinct = text.unique().to_list()
    indices = text.replace_strict(distinct, list(range(len(distinct))), return_dtype=nw.Int32)
    return Distinct(indices.to_numpy(), distinct)
