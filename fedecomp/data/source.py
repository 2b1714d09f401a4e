"""The user's `X`: what it says about sizes and categories, and its encoding for a fit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedecomp.data.categories import Categories, Seen, warn_of_case
from fedecomp.data.dataset import Dataset
from fedecomp.data.encoding import checked_dataset
from fedecomp.data.forms import count_samples
from fedecomp.data.inputs import SCALAR, Axes, Input, ValueCheck
from fedecomp.data.labels import declared_labels, keeps_blanks, show
from fedecomp.data.lengths import common_length
from fedecomp.data.parts import Parts
from fedecomp.data.reading import read_input
from fedecomp.data.slabs import without_unknown
from fedecomp.data.stores import Store
from fedecomp.data.validation import LARGEST_CODE, checked_values
from fedecomp.errors import DataError, DeclarationError


class Source:
    """`X` in any of its forms. Each input is read when it is first asked about.

    Args:
        declared: The axes of the inputs. Those that it lacks are scalars.
        categories: The labels that the model declares, by input.
        varies: Tells whether the model lets an axis differ in length between samples.

    Attributes:
        decided: The categories that were chosen with the model's help. In any other input, numbers are codes.
    """

    def __init__(
        self,
        X: Any,
        declared: Mapping[str, Axes],
        categories: Mapping[str, Sequence],
        varies: Callable[[str], bool] = lambda axis: True,
    ) -> None:
        self._count = count_samples(X)
        if not self._count:
            raise DataError("X has no samples. Pass at least one.")
        self._parts = Parts(X, declared, varies)
        self._declared = declared
        self._categories = categories
        self._stores: dict[str, Store] = {}
        self._seen: dict[str, Seen] = {}
        self.decided: Mapping[str, Categories] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def names(self) -> list[str] | None:
        """The inputs that `X` names, or None if it is itself an input."""
        keys = self._parts.keys
        return None if keys is None else list(keys)

    def has(self, name: str) -> bool:
        """Whether `X` holds this input."""
        keys = self._parts.keys
        return keys is None or name in keys

    def no_such_input(self, name: str) -> DataError:
        """The error for an input that `X` lacks."""
        return self._parts.no_such_input(name)

    def _axes(self, name: str) -> Axes:
        return self._declared.get(name, SCALAR)

    def _store(self, name: str, spec: Input | None = None) -> Store:
        """The input's cells. They are read again if `spec` wants a table's columns in another order."""
        store = self._stores.get(name)
        columns = spec.columns if spec else None
        if store is None or (columns and store.columns and columns != store.columns):
            labels = spec.labels if spec else self._categories.get(name)
            store = read_input(name, self._axes(name), self._parts.get(name), columns, labels)
            self._stores[name] = store
        return store

    def _present_cells(self, name: str) -> Store:
        """The input's cells, with the samples that were left out as empty ones."""
        store = self._store(name)
        return store.completed([without_unknown(length) for length in store.lengths])

    def seen(self, name: str) -> Seen:
        """The distinct values of an input."""
        if name not in self._seen:
            store = self._present_cells(name)
            self._seen[name] = Seen.of(store, keeps_blanks(self._axes(name).names, store.columns))
        return self._seen[name]

    def _categories_of(self, name: str) -> Categories:
        if name in self._categories:
            labels = declared_labels(name, self._categories[name])
            return Categories(len(labels), labels, declared=True)
        if self._axes(name).counts:
            return Categories(common_length(name, "categories", self._store(name).lengths[-1]))
        return self.decided.get(name) or self.seen(name).as_codes()

    def is_labelled(self, name: str) -> bool:
        """Whether the input holds text or a table's categories, or has declared categories."""
        return name in self._categories or self._store(name).labels is not None

    def has_labels(self, name: str) -> bool:
        """Whether the input's categories, if it is discrete, are labels and not codes."""
        return self._categories_of(name).labels is not None

    def size(self, name: str) -> int:
        """The length of a data axis, or else the number of categories of an input. KeyError if it is neither."""
        if owners := self._inputs_along(name):
            return self._axis_size(name, owners)
        if not self._is_input(name):
            raise KeyError(name)
        return self._category_size(name)

    def shows_categories(self, name: str) -> bool:
        """Whether `size(name)` is a number of categories that has to be found among the input's values."""
        if not self._is_input(name) or self._inputs_along(name):
            return False
        return name not in self._categories and not self._axes(name).counts

    def _inputs_along(self, axis: str) -> list[str]:
        return [name for name, axes in self._declared.items() if axis in axes.names]

    def _is_input(self, name: str) -> bool:
        if name in self._categories or name in self._declared:
            return True
        if self._parts.keys is None:
            # X is the only input, and may go by any name unless the model declares one.
            return not self._declared
        return name in self._parts.keys

    def _axis_length(self, name: str, axis: str) -> int:
        """The length of an input along an axis that must not vary."""
        position = self._axes(name).names.index(axis)
        return common_length(name, axis, self._store(name).lengths[position])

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
            length = self._axis_length(owner, axis)
            if length > 0:
                return length
        raise _no_length(owners[0], axis)

    def _category_size(self, name: str) -> int:
        size, axes = self._categories_of(name).size, self._axes(name)
        if not 0 < size <= LARGEST_CODE + 1 and not axes.counts:
            # If a value is fractional or too large, this raises the error that names it.
            checked_values(Input(name, axes.names, plates=axes.names, kind="integer"), self._present_cells(name))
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
        own_lengths = {axis: self._axis_length(name, axis) for axis in axes.names if axis not in plates}
        for axis, length in own_lengths.items():
            if length < 1:
                raise _no_length(name, axis)
        spec = Input(
            name,
            axes=axes.names,
            counts=axes.counts,
            plates=plates,
            shape=tuple(own_lengths.values()),
            kind=kind,
            optional=optional,
            columns=columns,
            skips_gaps=True,
        )
        if kind == "category" or axes.counts:
            return self._with_categories(spec, int(size), sized_by_data)
        return spec

    def _with_categories(self, spec: Input, size: int, sized_by_data: bool) -> Input:
        name, columns = spec.name, spec.columns
        categories = self._categories_of(name)
        labels = categories.labels
        size = size or self._category_size(name)
        if labels is not None and len(labels) > size:
            raise DataError(
                f"Input {name!r} has {len(labels)} categories, {show(labels)}, but the model's table has {size}. "
                f"Size the table with fd.size({name!r}), or correct the labels."
            )
        if spec.counts and labels and columns and set(map(str, labels)) == set(columns):
            # The columns of counts are named after the categories, so they are read in the categories' order.
            columns = tuple(map(str, labels))
        inferred = not categories.declared and (sized_by_data or labels is not None)
        if inferred and labels:
            warn_of_case(name, labels)
        return replace(spec, size=size, labels=labels, inferred=inferred, columns=columns)

    def encode(
        self,
        inputs: Sequence[Input],
        fixed: Mapping[str, int],
        supports: Mapping[str, ValueCheck],
        covariates: Collection[str] = (),
        padded: Collection[str] = (),
    ) -> Dataset:
        """Check the data against what a fit expects.

        Args:
            fixed: The plates that must have a given length.
            supports: By input, what its values must satisfy.
            covariates: The inputs that are given, not observed.
            padded: The plates along which the steps after a sample's last observation are cut off.
        """
        if len(inputs) == 1 and not self._stores:
            self._parts.read_table_as_the_fit_did(inputs[0])
        self._parts.check_holds([spec.name for spec in inputs])
        stores = [self._store(spec.name, spec) for spec in inputs]
        return checked_dataset(self._count, inputs, stores, fixed, supports, covariates).trimmed(padded)


def _no_length(name: str, axis: str) -> DataError:
    return DataError(
        f"Input {name!r} is empty along {axis!r} in every sample. Pass data that shows this axis's length."
    )
