"""scikit-learn's conventions for an `X` that is a plain table. Other forms of data go to the model as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from fedecomp.data.tables import as_column, as_table
from fedecomp.errors import DataError


def as_data(X: Any) -> Any:
    """`X` in a form that a model reads."""
    if hasattr(X, "__array__") and not hasattr(X, "shape") and as_column(X) is None:
        X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2:
        check_array(X, dtype=None, ensure_all_finite=False)
        if X.dtype == object and any(isinstance(value, Mapping) for value in X.flat):
            raise TypeError("Each cell of the X argument must be a string or a number; found a dict.")
    return X


def record_table(estimator: BaseEstimator, X: Any) -> None:
    """Set `n_features_in_` and `feature_names_in_`, which only a table has."""
    vars(estimator).pop("n_features_in_", None)
    vars(estimator).pop("feature_names_in_", None)
    shape = _shape(X)
    if len(shape) == 2:
        estimator.n_features_in_ = shape[1]
    table = as_table(X)
    if table is not None and table.keys and all(isinstance(key, str) for key in table.keys):
        estimator.feature_names_in_ = np.array(table.names, dtype=object)


def check_input_features(estimator: BaseEstimator, input_features: Iterable[str] | None) -> None:
    """Raise unless `input_features` is None or could name the columns of the training table."""
    if input_features is None:
        return
    given = list(input_features)
    names = getattr(estimator, "feature_names_in_", None)
    if names is not None and given != list(names):
        raise ValueError(f"input_features is not equal to feature_names_in_: expected {list(names)}, got {given}.")
    width = getattr(estimator, "n_features_in_", len(given))
    if len(given) != width:
        raise ValueError(f"input_features should have length equal to the {width} columns of X; got {len(given)}.")


def _shape(X: Any) -> list[int]:
    """The shape of an array, a data frame, or a table written as a list of rows. Otherwise empty."""
    table = as_table(X)
    if table is not None:
        return [len(table.frame), len(table.names)]
    if not isinstance(X, list | tuple):
        return list(getattr(X, "shape", ()))
    if not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in X):
        return []
    widths = {len(row) for row in X}
    if len(widths) != 1 or any(np.ndim(cell) for cell in X[0]):
        return []
    return [len(X), *widths]


@contextmanager
def shape_hints(estimator: BaseEstimator, X: Any) -> Iterator[None]:
    """If the model refuses `X`, add how its shape differs from the training table's.

    The shape cannot be checked beforehand: a table's width may be a length, which is free to differ.
    """
    try:
        yield
    except DataError as error:
        shape, expected = _shape(X), getattr(estimator, "n_features_in_", None)
        if expected is not None and shape == [expected]:
            hint = "Reshape your data with X[None] if it is one sample."
        elif expected is not None and len(shape) == 2 and shape[1] != expected:
            hint = (
                f"X has {shape[1]} features, but {type(estimator).__name__} is expecting {expected} features as input."
            )
        else:
            raise
        raise DataError(f"{error} {hint}") from None
