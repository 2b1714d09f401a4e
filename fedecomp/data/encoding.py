"""From the stores of all inputs to a checked data set."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedecomp.data.bags import Bags
from fedecomp.data.dataset import Checked, Dataset
from fedecomp.data.inputs import Input, ValueCheck
from fedecomp.data.lengths import agreed_lengths, common_length
from fedecomp.data.slabs import UNKNOWN, Length
from fedecomp.data.stores import Store
from fedecomp.data.validation import checked_values
from fedecomp.data.values import Values
from fedecomp.errors import DataError


def checked_dataset(
    count: int,
    inputs: Sequence[Input],
    stores: Sequence[Store],
    fixed: Mapping[str, int],
    supports: Mapping[str, ValueCheck],
    covariates: Collection[str],
) -> Dataset:
    """Check `count` samples of each input. `Source.encode` describes the arguments."""
    for spec, store in zip(inputs, stores, strict=True):
        _check_not_lists_as_text(spec, store)
    lengths = agreed_lengths(inputs, stores, fixed)
    checked: dict[str, Checked] = {}
    extent = {}
    for spec, store in zip(inputs, stores, strict=True):
        if spec.counts:
            checked[spec.name] = bags = _checked_bags(spec, store, lengths)
            lengths[spec.axes[-1]] = bags.largest
            continue
        completed = store.completed([lengths[axis] for axis in spec.axes])
        checked[spec.name] = values = checked_values(spec, completed, supports.get(spec.name))
        if spec.kind == "integer":
            extent[spec.name] = _extent(values)
    plates = [*(plate for spec in inputs for plate in spec.plates), *fixed]
    by_plate = {plate: _per_sample(lengths[plate], count) for plate in dict.fromkeys(plates)}
    missing = {name: one.missing for name, one in checked.items()}
    return Dataset(by_plate, missing, extent, checked, range(count), covariates)


def _check_not_lists_as_text(spec: Input, store: Store) -> None:
    if spec.kind == "real" and {"[", "]"} <= set(store.labels or ()):
        raise DataError(
            f"Input {spec.name!r} holds lists that are written as text, as a CSV file stores them. Parse them, "
            "as with column.map(json.loads), or save the table as Parquet."
        )


def _checked_bags(spec: Input, store: Store, lengths: Mapping[str, Length]) -> Bags:
    expected = spec.size if spec.labels is None else len(spec.labels)
    width = common_length(spec.name, "categories", store.lengths[-1])
    if width == UNKNOWN:
        width = expected
    needs_every_column = spec.inferred or spec.labels
    if width > expected or (width < expected and needs_every_column):
        raise DataError(
            f"Input {spec.name!r} has {width} columns of counts, but the model has {expected} categories. Count "
            "with the vocabulary of the fit, one column per category."
        )
    outer = [lengths[axis] for axis in spec.axes[:-1]]
    return Bags(spec, store.completed([*outer, width]), width)


def _extent(values: Values) -> tuple[int, int]:
    """The least and the greatest value, or zeros if there is none."""
    if values.low > values.high:
        return 0, 0
    return int(values.low), int(values.high)


def _per_sample(length: Length, count: int) -> np.ndarray:
    return np.full(count, length, np.int64) if isinstance(length, int) else length
