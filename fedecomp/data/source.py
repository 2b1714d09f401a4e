"""The user's `X`: what it says about sizes and categories, and its encoding for a fit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedecomp.data.bags import Bags
from fedecomp.data.dataset import Dataset
from fedecomp.data.forms import as_records, count_samples, is_named
from fedecomp.data.inputs import Axes, Input, Label, Support
from fedecomp.data.labels import declared_labels, show
from fedecomp.data.lengths import agree, common_length
from fedecomp.data.reading import Reader
from fedecomp.data.stores import UNKNOWN, Length, Store, slabs
from fedecomp.data.tables import as_table
from fedecomp.data.values import LARGEST_CODE, Values
from fedecomp.errors import DataError, DeclarationError

_SCALAR = Axes(())


class Source:
    """`X` in any of its forms. Each input is read when it is first asked about.

    Inputs that are not in `declared` are scalars. An `X` that does not name its inputs is the model's only input.
    """

    def __init__(self, X: Any, declared: Mapping[str, Axes], categories: Mapping[str, Sequence]) -> None:
        self._X, self._declared, self._categories = X, declared, categories
        self._count = count_samples(X)
        if not self._count:
            raise DataError("X has no samples. Pass at least one.")
        self._table = as_table(X)
        self._records = None if self._table else as_records(X)
        self._keys = self._find_keys()
        self._stores: dict[str, Store] = {}
        self._code_sizes: dict[str, int] = {}

    def __len__(self) -> int:
        return self._count

    def _find_keys(self) -> dict[str, Any] | None:
        """The key in `X` of each input that it names, or None if `X` is itself an input."""
        if is_named(self._X):
            return {str(key): key for key in self._X}
        if self._records is not None:
            return {str(key): key for key in dict.fromkeys(key for record in self._records for key in record)}
        if self._table is None:
            return None
        keys = {name: name for name in self._table.names}
        if len(self._declared) == 1:
            # A table of single numbers is the input itself, even if one of its columns has that input's name.
            ((name, axes),) = self._declared.items()
            if len(axes.names) == 1 and (name not in keys or self._table.is_numeric()):
                return None
        return keys

    def _value(self, name: str) -> Any:
        """The part of `X` that holds this input."""
        if self._keys is None:
            self._check_single([name, *self._declared])
            return self._X
        if name not in self._keys:
            raise DataError(f"The model reads input {name!r}, but X has only {show(list(self._keys))}. Add it to X.")
        key = self._keys[name]
        if self._records is not None:
            return [record.get(key) for record in self._records]
        return self._X[key] if self._table is None else self._table.column(key)

    def _check_single(self, names: Sequence[str]) -> None:
        if self._keys is None and len(distinct := sorted(set(names))) > 1:
            raise DataError(
                f"The model reads the inputs {show(distinct)}, but X holds only one. Pass a dict with these keys, a "
                "list of such dicts, or a DataFrame with these columns."
            )

    def _axes(self, name: str) -> Axes:
        return self._declared.get(name, _SCALAR)

    def _store(self, name: str, columns: tuple[str, ...] | None = None) -> Store:
        store = self._stores.get(name)
        if store is None or (columns and store.columns and columns != store.columns):
            store = self._stores[name] = Reader(name, self._axes(name), columns).read(self._value(name))
        return store

    def _labels(self, name: str) -> tuple[Label, ...] | None:
        if name in self._categories:
            return declared_labels(name, self._categories[name])
        return self._store(name).labels

    def _length(self, name: str, axis: int) -> int:
        """The length of an axis that must not vary."""
        axes = self._axes(name)
        label = "categories" if axes.counts and axis == len(axes.names) - 1 else axes.names[axis]
        return common_length(name, label, self._store(name).lengths[axis])

    def has(self, name: str) -> bool:
        """Whether `X` holds this input."""
        return self._keys is None or name in self._keys

    def is_labelled(self, name: str) -> bool:
        """Whether the input holds text or pandas categories, or has declared categories."""
        return name in self._categories or self._store(name).labels is not None

    def is_whole(self, name: str) -> bool:
        """Whether the input holds labels, booleans or whole numbers. Counts stand for their categories, so they do."""
        if self.is_labelled(name) or self._axes(name).counts or self._store(name).dtype.kind in "biu":
            return True
        store = _without_absent(self._store(name))
        order = tuple(range(len(store.lengths)))
        parts = (store.flat(rows, order) for rows in slabs(range(store.count), store.cells()))
        return not any((np.floor(cells) < cells).any() for cells in parts)

    def size(self, name: str) -> int:
        """The length of a data axis, or else the number of categories of an input. KeyError if it is neither."""
        owners = [owner for owner, axes in self._declared.items() if name in axes.names]
        if owners:
            return self._axis_size(name, owners)
        if name in self._categories or name in self._declared:
            return self._category_size(name)
        if self.has(name) and (self._keys is not None or not self._declared):
            return self._category_size(name)
        raise KeyError(name)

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
        axes = self._axes(name)
        if axes.counts and name not in self._categories:
            size = self._length(name, len(axes.names) - 1)
        elif (labels := self._labels(name)) is not None:
            size = len(labels)
        elif self._store(name).dtype == bool:
            size = 2
        else:
            if name not in self._code_sizes:
                spec = Input(name, axes.names, plates=axes.names, kind="category", size=LARGEST_CODE + 1)
                self._code_sizes[name] = int(max(Values(spec, _without_absent(self._store(name))).high, -1)) + 1
            size = self._code_sizes[name]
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
        spec = Input(name, axes.names, axes.counts, plates, tuple(shape.values()), kind, optional=optional)
        if kind != "category" and not axes.counts:
            return replace(spec, columns=columns)
        labels, size = self._labels(name), int(size) or self._category_size(name)
        if labels is not None and len(labels) > size:
            raise DataError(
                f"Input {name!r} has {len(labels)} categories, {show(labels)}, but the model's table has {size}. "
                f"Size the table with fd.size({name!r}), or correct the labels."
            )
        if axes.counts and labels and columns and set(map(str, labels)) == set(columns):
            columns = tuple(map(str, labels))
        inferred = name not in self._categories and (sized_by_data or labels is not None)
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
        self._check_single([spec.name for spec in inputs])
        stores = [self._store(spec.name, spec.columns) for spec in inputs]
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
