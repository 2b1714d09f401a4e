"""scikit-learn's conventions for an `X` that is a plain table. Other forms of data go to the model as they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.utils import check_array

from fedecomp.errors import DataError


def as_data(X: Any) -> Any:
    """`X` in a form that a model reads."""
    if hasattr(X, "__array__") and not hasattr(X, "shape"):
        X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2:
        check_array(X, dtype=None, ensure_all_finite=False)
        if X.dtype == object and any(isinstance(value, Mapping) for value in X.flat):
            raise TypeError("Each cell of the X argument must be a string or a number; found a dict.")
    return X


def record_table(estimator: Any, X: Any) -> None:
    """Set `n_features_in_` and `feature_names_in_`, which only a table has."""
    vars(estimator).pop("n_features_in_", None)
    vars(estimator).pop("feature_names_in_", None)
    if len(shape := list(getattr(X, "shape", ()))) == 2:
        estimator.n_features_in_ = shape[1]
    names = list(getattr(X, "columns", ()))
    if names and all(isinstance(name, str) for name in names):
        estimator.feature_names_in_ = np.array(names, dtype=object)


@contextmanager
def shape_hints(estimator: Any, X: Any) -> Iterator[None]:
    """If the model refuses `X`, add how its shape differs from the training table's.

    The shape cannot be checked beforehand: a table's width may be a length, which is free to differ.
    """
    try:
        yield
    except DataError as error:
        shape, expected = list(getattr(X, "shape", ())), getattr(estimator, "n_features_in_", None)
        if expected is not None and shape == [expected]:
            hint = "Reshape your data with X[None] if it is one sample."
        elif expected is not None and len(shape) == 2 and shape[1] != expected:
            hint = (
                f"X has {shape[1]} features, but {type(estimator).__name__} is expecting {expected} features as input."
            )
        else:
            raise
        raise DataError(f"{error} {hint}") from None
