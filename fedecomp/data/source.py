"""The user's `X`: what it says about sizes and categories, and its encoding for a fit."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedecomp.data.bags import Bags
from fedecomp.data.categories import Categories, Seen, warn_of_case
from fedecomp.data.dataset import Dataset
from fedecomp.data.forms import as_records, count_samples, is_named
from fedecomp.data.inputs import Axes, Input, Support
from fedecomp.data.labels import declared_labels, keeps_blanks, show
from fedecomp.data.lengths import agree, common_length
from fedecomp.data.reading import Reader
from fedecomp.data.sequences import is_the_input
from fedecomp.data.stores import UNKNOWN, Length, Store
from fedecomp.data.tables import as_table
from fedecomp.data.values import LARGEST_CODE, Values
from fedecomp.errors import DataError, DeclarationError

_SCALAR = Axes(())


class Source:
    """`X` in any of its forms. Each input is read when it is first asked about.

    Inputs that are not in `declared` are scalars. An `X` that does not name its inputs is the model's only input.

    Attributes:
        decided: The categories of inputs for which the model has a say. Others' numbers are codes.
    """

    def __init__(
        self,
        X: Any,
        declared: Mapping[str, Axes],
        categories: Mapping[str, Sequence],
        varies: Callable[[str], bool] = lambda axis: True,
    ) -> None:
        """`varies` tells whether the model lets an axis differ in length between samples."""
        self._X, self._declared, self._categories, self._varies = X, declared, categories, varies
        self._count = count_samples(X)
        if not self._count:
            raise DataError("X has no samples. Pass at least one.")
        self._table = as_table(X)
        self._records = None if self._table else as_records(X)
        self._stores: dict[str, Store] = {}
        self._seen: dict[str, Seen] = {}
        self.decided: Mapping[str, Categories] = {}

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _keys(self) -> dict[str, Any] | None:
        """The key in `X` of each input that it names, or None if `X` is itself an input."""
        if is_named(self._X):
            return {str(key): key for key in self._X}
        if self._records is not None:
            return {str(key): key for key in dict.fromkeys(key for record in self._records for key in record)}
        if self._table is None:
            return None
        if len(self._declared) == 1:
            ((name, axes),) = self._declared.items()
            if len(axes.names) == 1 and is_the_input(self._table, name, lambda: self._varies(axes.names[0])):
                return None
        return {name: name for name in self._table.names}

    def _read_table_as_the_fit_did(self, spec: Input) -> None:
        """A few new rows may not show what the table is, so the fit's reading of its own table holds."""
        table = self._table
        if table is None or len(spec.axes) != 1:
            return
        named = spec.name in table.names
        if spec.columns is not None and (spec.name in spec.columns or not named):
            self._keys = None
        elif named and spec.shape not in ((), (len(table.names),)) and not table.is_numeric:
            self._keys = {name: name for name in table.names}

    @property
    def names(self) -> list[str] | None:
        """The inputs that `X` names, or None if it is itself an input."""
        return None if self._keys is None else list(self._keys)

    def no_such_input(self, name: str) -> DataError:
        """The error for an input that `X` lacks."""
        names = self.names or []
        by_spelling = {other.strip().casefold(): other for other in names if other not in self._declared}
        if close := difflib.get_close_matches(str(name).casefold(), by_spelling, 1):
            fix = f"If {by_spelling[close[0]]!r} is meant, give it the name {name!r}, or correct the model."
        else:
            fix = "Add it to X, or give that name to the part of X that holds it."
        if self._table is not None and len(self._axes(name).names) > 1:
            fix += " If the table is one sample, such as a sequence with a row for each step, pass [X]."
        return DataError(f"The model reads input {name!r}, but X has only {show(names)}. {fix}")

    def _value(self, name: str) -> Any:
        """The part of `X` that holds this input."""
        if self._keys is None:
            self._check_single([name, *self._declared])
            return self._X
        if name not in self._keys:
            raise self.no_such_input(name)
        key = self._keys[name]
        if self._records is not None:
            return [record.get(key) for record in self._records]
        return self._X[key] if self._table is None else self._table.column(key)

    def _check_single(self, names: Sequence[str]) -> None:
        if self._keys is not None or len(distinct := sorted(set(names))) < 2:
            return
        if self._table is not None:
            (wide,) = self._declared
            raise DataError(
                f"The model reads the inputs {show(distinct)}, of which {wide!r} has several values in each sample, "
                f"but each column of X, {show(self._table.names)}, has one. Pass a dict with a key for each input, as "
                f"in {{{wide!r}: X[its_columns], ...}}."
            )
        raise DataError(
            f"The model reads the inputs {show(distinct)}, but X holds only one. Pass a dict with these keys, a "
            "list of such dicts, or a DataFrame with these columns."
        )

    def _axes(self, name: str) -> Axes:
        return self._declared.get(name, _SCALAR)

    def _store(self, name: str, spec: Input | None = None) -> Store:
        store, columns = self._stores.get(name), spec.columns if spec else None
        if store is None or (columns and store.columns and columns != store.columns):
            labels = spec.labels if spec else self._categories.get(name)
            store = self._stores[name] = Reader(name, self._axes(name), columns, labels).read(self._value(name))
        return store

    def seen(self, name: str) -> Seen:
        """The distinct values of an input."""
        if name not in self._seen:
            store = _without_absent(self._store(name))
            self._seen[name] = Seen.of(store, keeps_blanks(self._axes(name).names, store.columns))
        return self._seen[name]

    def _categories_of(self, name: str) -> Categories:
        axes = self._axes(name)
        if name in self._categories:
            labels = declared_labels(name, self._categories[name])
            return Categories(len(labels), labels, declared=True)
        if axes.counts:
            return Categories(self._length(name, len(axes.names) - 1))
        return self.decided.get(name) or self.seen(name).as_codes()

    def _length(self, name: str, axis: int) -> int:
        """The length of an axis that must not vary."""
        axes = self._axes(name)
        label = "categories" if axes.counts and axis == len(axes.names) - 1 else axes.names[axis]
        return common_length(name, label, self._store(name).lengths[axis])

    def has(self, name: str) -> bool:
        """Whether `X` holds this input."""
        return self._keys is None or name in self._keys

    def is_labelled(self, name: str) -> bool:
        """Whether the input holds text or a table's categories, or has declared categories."""
        return name in self._categories or self._store(name).labels is not None

    def has_labels(self, name: str) -> bool:
        """Whether the input's categories, if it is discrete, are labels and not codes."""
        return self._categories_of(name).labels is not None

    def size(self, name: str) -> int:
        """The length of a data axis, or else the number of categories of an input. KeyError if it is neither."""
        owners = [owner for owner, axes in self._declared.items() if name in axes.names]
        if owners:
            return self._axis_size(name, owners)
        if not self._is_input(name):
            raise KeyError(name)
        return self._category_size(name)

    def _is_input(self, name: str) -> bool:
        if name in self._categories or name in self._declared:
            return True
        return self.has(name) and (self._keys is not None or not self._declared)

    def shows_categories(self, name: str) -> bool:
        """Whether `size(name)` is a number of categories that has to be found among the input's values."""
        is_axis = any(name in axes.names for axes in self._declared.values())
        return self._is_input(name) and not (is_axis or name in self._categories or self._axes(name).counts)

    def _axis_size(self, axis: str, owners: list[str]) -> int:
        for owner in owners:
            axes = self._axes(owner)
            if axes.counts and axis == axes.names[-1]:
                if axis in self._declared:
                    return self._category_size(axis)
                raise DeclarationError(
                    f"The plate {axis!r} runs over a bag of counts and has no size. For the number of categories, "
                    f"ask for fd.size({owner!r})."
                )
            if (length := self._length(owner, axes.names.index(axis))) > 0:
                return length
        raise _no_length(owners[0], axis)

    def _category_size(self, name: str) -> int:
        size = self._categories_of(name).size
        if not 0 < size <= LARGEST_CODE + 1 and not self._axes(name).counts:
            # If a value is fractional or too large, this raises the error that names it.
            names = self._axes(name).names
            Values(Input(name, names, plates=names, kind="integer"), _without_absent(self._store(name)))
        if size < 1:
            raise DataError(
                f"Input {name!r} has no values, so its categories are unknown. List them in fd.model(categories=...)."
            )
        return size

    def settle(
        self,
        name: str,
        *,
        plates: tuple[str, ...],
        kind: str,
        size: int = 0,
        sized_by_data: bool = False,
        optional: bool = True,
    ) -> Input:
        """What a fit on this data will expect of an input.

        Args:
            plates: Those of its axes that are plates, in nesting order.
            kind: "real", "integer" (a whole-number covariate) or "category".
            size: The number of categories in the model's table; 0 takes it from the data.
            sized_by_data: Whether the model asked for `fd.size(name)`.
            optional: Whether a value may be missing.
        """
        axes, columns = self._axes(name), self._store(name).columns
        if axes.counts and (set(plates) != set(axes.names) or plates[-1] != axes.names[-1]):
            raise DeclarationError(
                f"Input {name!r} holds counts along {show(axes.names)}, so it must be observed inside all these "
                f"plates, with {axes.names[-1]!r} innermost, but is inside {show(plates)}."
            )
        shape = {index: self._length(name, index) for index, axis in enumerate(axes.names) if axis not in plates}
        for index, length in shape.items():
            if length < 1:
                raise _no_length(name, axes.names[index])
        spec = Input(
            name, axes.names, axes.counts, plates, tuple(shape.values()), kind, optional=optional, skips_gaps=True
        )
        if kind != "category" and not axes.counts:
            return replace(spec, columns=columns)
        categories = self._categories_of(name)
        labels, size = categories.labels, int(size) or self._category_size(name)
        if labels is not None and len(labels) > size:
            raise DataError(
                f"Input {name!r} has {len(labels)} categories, {show(labels)}, but the model's table has {size}. "
                f"Size the table with fd.size({name!r}), or correct the labels."
            )
        if axes.counts and labels and columns and set(map(str, labels)) == set(columns):
            columns = tuple(map(str, labels))
        inferred = not categories.declared and (sized_by_data or labels is not None)
        if inferred and labels:
            warn_of_case(name, labels)
        return replace(spec, size=size, labels=labels, inferred=inferred, columns=columns)

    def encode(
        self,
        inputs: Sequence[Input],
        fixed: Mapping[str, int],
        supports: Mapping[str, Support],
        covariates: Collection[str] = (),
        padded: Collection[str] = (),
    ) -> Dataset:
        """Check the data against what a fit expects.

        Args:
            fixed: The plates that must have a given length.
            supports: By input, what its values must satisfy. A predicate takes (elements, *own axes), and its
                result has that shape or lacks its last axes.
            covariates: The inputs that are given, not observed.
            padded: The plates along which the steps after a sample's last observation are cut off.
        """
        if len(inputs) == 1 and not self._stores:
            self._read_table_as_the_fit_did(inputs[0])
        self._check_single([spec.name for spec in inputs])
        stores = [self._store(spec.name, spec) for spec in inputs]
        for spec, store in zip(inputs, stores, strict=True):
            if spec.kind == "real" and {"[", "]"} <= set(store.labels or ()):
                raise DataError(
                    f"Input {spec.name!r} holds lists that are written as text, as a CSV file stores them. Parse them, "
                    "as with column.map(json.loads), or save the table as Parquet."
                )
        agreed = agree(inputs, stores, fixed)
        plates = dict.fromkeys([*(plate for spec in inputs for plate in spec.plates), *fixed])
        checked: dict[str, Values | Bags] = {}
        extent = {}
        for spec, store in zip(inputs, stores, strict=True):
            if spec.counts:
                width = self._width(spec)
                store = store.completed([*(agreed[axis] for axis in spec.axes[:-1]), width])
                checked[spec.name] = bags = Bags(spec, store, width)
                agreed[spec.axes[-1]] = bags.largest
            else:
                store = store.completed([agreed[axis] for axis in spec.axes])
                checked[spec.name] = values = Values(spec, store, supports.get(spec.name))
                if spec.kind == "integer":
                    extent[spec.name] = (int(values.low), int(values.high)) if values.low <= values.high else (0, 0)
        lengths = {plate: _per_sample(agreed[plate], self._count) for plate in plates}
        missing = {name: source.missing for name, source in checked.items()}
        return Dataset(lengths, missing, extent, checked, range(self._count), covariates).trimmed(padded)

    def _width(self, spec: Input) -> int:
        """The number of columns of a counts input."""
        width = self._length(spec.name, len(spec.axes) - 1)
        expected = spec.size if spec.labels is None else len(spec.labels)
        if width == UNKNOWN:
            return expected
        if width > expected or (width < expected and (spec.inferred or spec.labels)):
            raise DataError(
                f"Input {spec.name!r} has {width} columns of counts, but the model has {expected} categories. Count "
                "with the vocabulary of the fit, one column per category."
            )
        return width


def _per_sample(length: Length, count: int) -> np.ndarray:
    return np.full(count, length, np.int64) if isinstance(length, int) else length


def _without_absent(store: Store) -> Store:
    """The store in which samples that were left out are empty."""
    return store.completed([n if isinstance(n, int) else np.maximum(n, 0) for n in store.lengths])


def _no_length(name: str, axis: str) -> DataError:
    return DataError(
        f"Input {name!r} is empty along {axis!r} in every sample. Pass data that shows this axis's length."
    )
