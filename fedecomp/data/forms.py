"""The forms that `X` can take: telling them apart, counting their samples and taking some."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fedecomp.errors import DataError


def is_pandas(value: Any, *classes: str) -> bool:
    """Whether `value` is of one of these classes of pandas, which nobody can hold without having imported it."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in classes))


def is_list(value: Any) -> bool:
    """Whether `value` is a sequence other than text."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_records(X: Any) -> bool:
    """Whether `X` holds one dict per sample."""
    listed = is_list(X) or isinstance(X, np.ndarray) or is_pandas(X, "Series")
    return listed and isinstance(next(iter(X), None), Mapping)


def count_samples(X: Any) -> int:
    """The number of samples in `X`, in any of its forms."""
    if isinstance(X, Mapping):
        return _count_named(X)
    if shape := getattr(X, "shape", ()):
        return int(shape[0])
    if is_list(X):
        return len(X)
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


def take_samples(X: Any, indices: Any) -> Any:
    """The samples of `X` at `indices` (positions, a mask or a slice), in the form of `X`."""
    if isinstance(X, Mapping):
        return {name: take_samples(value, indices) for name, value in X.items()}
    rows = np.arange(count_samples(X))[indices]
    if is_list(X):
        taken = [X[row] for row in rows.tolist()]
        return tuple(taken) if isinstance(X, tuple) else taken
    if is_pandas(X, "DataFrame", "Series"):
        return X.iloc[rows]
    if sparse.issparse(X):
        table = X.reshape(X.shape[0], -1).tocsr()[rows]
        return table.reshape(len(rows), *X.shape[1:]).asformat(X.format)
    return X[rows]
