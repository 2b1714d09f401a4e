"""What every estimator shares: fit's options, nested `model__` parameters, and fitting one model per class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from joblib.func_inspect import get_func_code
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, check_memory

from fedecomp.api import Fitted, Model
from fedecomp.data import count_samples
from fedecomp.errors import DataError, DeclarationError
from fedecomp.estimators.labels import check_labels, check_weights

FIT_OPTIONS = ("max_iter", "tol", "n_init", "init", "fixed", "smoothing", "sweeps", "infer_sweeps", "infer_tol", "dtype")
NESTED = "model__"


def _fit_groups(model: Model, X: Any, groups: list[np.ndarray], options: dict, progress: bool | None, source: str) -> list[Fitted]:
    """What `memory` caches. A model is hashed by its name, so `source` tells an edited body from the old one."""
    return model.fit_groups(X, groups, progress=progress, **options)


@dataclass(eq=False, repr=False)
class ModelEstimator(BaseEstimator):
    """An estimator built on fits of `model`, which it keeps in `models_`.

    The keyword parameters are `Model.fit`'s options, and `memory`: a folder or `joblib.Memory` that caches the fits.
    """

    model: Model
    _: KW_ONLY
    max_iter: int = 100
    tol: float = 1e-4
    n_init: int = 1
    random_state: Any = None
    init: Any = None
    fixed: Sequence[str] = ()
    smoothing: float = 0.01
    sweeps: int = 1
    infer_sweeps: int = 200
    infer_tol: float = 1e-8
    dtype: str = "float64"
    progress: bool | None = None
    memory: Any = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters; if `deep`, the model's arguments too, as `model__NAME`."""
        params = super().get_params(deep)
        if deep and isinstance(self.model, Model):
            params |= {NESTED + name: value for name, value in self.model.arguments.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A model is immutable, so `model__NAME` replaces it with one that has that argument."""
        super().set_params(**{key: value for key, value in params.items() if not key.startswith(NESTED)})
        arguments = {key.removeprefix(NESTED): value for key, value in params.items() if key.startswith(NESTED)}
        if arguments:
            current = self._checked_model().arguments
            if any(name not in current or current[name] is not value for name, value in arguments.items()):
                self.model = self.model.with_arguments(**arguments)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checked_model(self) -> Model:
        if not isinstance(self.model, Model):
            raise DeclarationError(
                f"model must be a Model; got {self.model!r}. Call the function that @fd.model decorates with its "
                "arguments, as in gaussian_hmm(states=4)."
            )
        return self.model

    def _fit_models(self, X: Any, y: Any, sample_weight: Any, per_class: bool, among: np.ndarray | None = None) -> None:
        """Set `models_`, and `classes_` if `per_class`. The mask `among` limits the samples fitted."""
        weight = check_weights(sample_weight, count_samples(X))
        used = weight > 0 if among is None else among & (weight > 0)
        if per_class:
            self.classes_, codes = check_labels(y, weight)
            groups = [np.flatnonzero(used & (codes == code)) for code in range(len(self.classes_))]
        else:
            vars(self).pop("classes_", None)
            groups = [np.flatnonzero(used)]
        self.models_ = self._fit_groups(X, groups, weight)
        self.n_iter_ = np.array([fit.n_iter for fit in self.models_])
        self._record_table(X)

    def _fit_groups(self, X: Any, groups: list[np.ndarray], weight: np.ndarray, **changes: Any) -> list[Fitted]:
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = int(seed.randint(2**31 - 1))
        options = {name: getattr(self, name) for name in FIT_OPTIONS} | changes
        options |= {"random_state": seed, "sample_weight": weight}
        fit = check_memory(self.memory).cache(_fit_groups, ignore=["progress"])
        model = self._checked_model()
        return fit(model, X, groups, options, self.progress, get_func_code(model.declaration.body)[0])

    def _record_table(self, X: Any) -> None:
        """Set scikit-learn's `n_features_in_` and `feature_names_in_`, which only a table has."""
        vars(self).pop("n_features_in_", None)
        vars(self).pop("feature_names_in_", None)
        if (width := _width(X)) is not None:
            self.n_features_in_ = width
        names = list(getattr(X, "columns", ()))
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, dtype=object)

    @contextmanager
    def _reading(self, X: Any) -> Iterator[None]:
        """Apply the fits to `X` in here. Only the model knows whether a table's width matters: it may be a length."""
        check_is_fitted(self, "models_")
        try:
            yield
        except DataError as error:
            width, expected = _width(X), getattr(self, "n_features_in_", None)
            if None in (width, expected) or width == expected:
                raise
            hint = f"X has {width} features, but {type(self).__name__} is expecting {expected} features as input."
            raise DataError(f"{hint} {error}") from None


def _width(X: Any) -> int | None:
    shape = getattr(X, "shape", ())
    return shape[1] if len(shape) == 2 else None
