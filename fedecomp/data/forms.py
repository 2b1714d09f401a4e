"""The forms that `X` can take: telling them apart, counting their samples and taking some."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from fedecomp.data.tables import as_column, as_table
from fedecomp.errors import DataError


def is_named(X: object) -> bool:
    """Whether `X` is a dict from names to values. SciPy's DOK matrices are dicts too, but of their cells."""
    return isinstance(X, Mapping) and not sparse.issparse(X)


def is_list(value: object) -> bool:
    """Whether `value` is a sequence other than text."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_records(X: Any) -> Sequence[Mapping] | None:
    """`X` as one dict for each sample, or None if it is something else."""
    if (column := as_column(X)) is not None:
        if column.dtype == nw.Struct:
            return [record or {} for record in column.to_list()]
        if column.dtype != nw.Object:
            return None
        X = column.to_numpy()
    if not (is_list(X) or isinstance(X, np.ndarray)):
        return None
    if not is_named(next(iter(X), None)):
        return None
    for row, record in enumerate(X):
        if not isinstance(record, dict | Mapping):
            raise DataError(f"Sample 0 is a dict, but sample {row} is not. Give every sample as a dict.")
    return X


def count_samples(X: Any) -> int:
    """The number of samples in `X`, in any of its forms."""
    if is_named(X):
        return _count_named(X)
    if is_list(X):
        return len(X)
    if (column := as_column(X)) is not None:
        return len(column)
    if shape := getattr(X, "shape", ()):
        return int(shape[0])
    raise DataError(
        f"Expected an array, list, sparse matrix, dict or DataFrame whose first axis is the sample, but found "
        f"{type(X).__name__} {X!r:.60}. Put the samples in a list; for one sample, pass [sample]."
    )


def _count_named(X: Mapping) -> int:
    counts = {}
    for name, value in X.items():
        try:
            counts[name] = count_samples(value)
        except DataError as error:
            raise DataError(f"Input {name!r}: {error}") from None
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise DataError(f"The inputs differ in their number of samples: {found}. Give each one entry per sample.")
    return next(iter(counts.values()), 0)


def take_samples(X: Any, indices: Sequence[int] | np.ndarray | slice) -> Any:
    """The samples of `X` at `indices` (positions, a mask or a slice), in the form of `X`."""
    if is_named(X):
        return {name: take_samples(value, indices) for name, value in X.items()}
    rows = np.arange(count_samples(X))[indices]
    if is_list(X):
        taken = [X[row] for row in rows.tolist()]
        return tuple(taken) if isinstance(X, tuple) else taken
    if sparse.issparse(X):
        taken = X.reshape(X.shape[0], -1).tocsr()[rows].reshape(len(rows), *X.shape[1:])
        # Rows that are picked out of a banded matrix have no bands.
        return taken.asformat("csr" if X.format == "dia" else X.format)
    if (table := as_table(X)) is not None:
        return table.take(rows)
    if (column := as_column(X)) is not None:
        return column[rows].to_native()
    return X[rows]
