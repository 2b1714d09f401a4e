"""Which part of `X` holds each of a model's inputs."""

import difflib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from fedecomp.data.forms import as_records, is_named
from fedecomp.data.inputs import SCALAR, Axes, Input
from fedecomp.data.labels import show
from fedecomp.data.sequences import is_the_input
from fedecomp.data.tables import as_table
from fedecomp.errors import DataError


class Parts:
    """`X` as a dict, a list of dicts or a table that names its inputs, or else as the model's only input.

    Args:
        declared: The axes of the inputs that are not scalars.
        varies: Tells whether the model lets an axis differ in length between samples.
    """

    def __init__(self, X: Any, declared: Mapping[str, Axes], varies: Callable[[str], bool]) -> None:
        self._X = X
        self._declared = declared
        self._varies = varies
        self._table = as_table(X)
        self._records = None if self._table else as_records(X)

    @cached_property
    def keys(self) -> dict[str, Hashable] | None:
        """The key in `X` of each input that it names, or None if `X` is itself an input."""
        if is_named(self._X):
            return {str(key): key for key in self._X}
        if self._records is not None:
            distinct = dict.fromkeys(key for record in self._records for key in record)
            return {str(key): key for key in distinct}
        if self._table is None:
            return None
        if len(self._declared) == 1:
            [(name, axes)] = self._declared.items()
            if len(axes.names) == 1 and is_the_input(self._table, name, lambda: self._varies(axes.names[0])):
                return None
        return {name: name for name in self._table.names}

    def read_table_as_the_fit_did(self, spec: Input) -> None:
        """Decide from a fit's only input whether a table is that input, since a few new rows may not show it."""
        table = self._table
        if table is None or len(spec.axes) != 1:
            return
        has_its_column = spec.name in table.names
        fit_read_whole_table = spec.columns is not None and (spec.name in spec.columns or not has_its_column)
        has_other_width = spec.shape not in ((), (len(table.names),))
        if fit_read_whole_table:
            self.keys = None
        elif has_its_column and has_other_width and not table.is_numeric:
            self.keys = {name: name for name in table.names}

    def get(self, name: str) -> Any:
        """The part of `X` that holds this input, with the samples along its first axis."""
        if self.keys is None:
            self.check_holds([name, *self._declared])
            return self._X
        if name not in self.keys:
            raise self.no_such_input(name)
        if self._table is not None:
            return self._table.column(name)
        key = self.keys[name]
        if self._records is not None:
            return [record.get(key) for record in self._records]
        return self._X[key]

    def check_holds(self, names: Sequence[str]) -> None:
        """Refuse an `X` that is one input, if the model reads several."""
        distinct = sorted(set(names))
        if self.keys is not None or len(distinct) < 2:
            return
        if self._table is not None:
            [wide] = self._declared
            raise DataError(
                f"The model reads the inputs {show(distinct)}, of which {wide!r} has several values in each sample, "
                f"but each column of X, {show(self._table.names)}, has one. Pass a dict with a key for each input, as "
                f"in {{{wide!r}: X[its_columns], ...}}."
            )
        raise DataError(
            f"The model reads the inputs {show(distinct)}, but X holds only one. Pass a dict with these keys, a "
            "list of such dicts, or a DataFrame with these columns."
        )

    def no_such_input(self, name: str) -> DataError:
        """The error for an input that `X` lacks."""
        names = list(self.keys or ())
        by_spelling = {other.strip().casefold(): other for other in names if other not in self._declared}
        if close := difflib.get_close_matches(str(name).casefold(), by_spelling, 1):
            fix = f"If {by_spelling[close[0]]!r} is meant, give it the name {name!r}, or correct the model."
        else:
            fix = "Add it to X, or give that name to the part of X that holds it."
        if self._table is not None and len(self._declared.get(name, SCALAR).names) > 1:
            fix += " If the table is one sample, such as a sequence with a row for each step, pass [X]."
        return DataError(f"The model reads input {name!r}, but X has only {show(names)}. {fix}")
