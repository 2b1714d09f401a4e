"""What every estimator shares: fit's options, nested `model__` parameters, and fitting one model per class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeVar

import numpy as np
from joblib import Memory, wrap_non_picklable_objects
from joblib.func_inspect import get_func_code
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, check_memory

from fedecomp.api import Fitted, Model
from fedecomp.api.saving import save_fits
from fedecomp.data import count_samples
from fedecomp.data.labels import plain
from fedecomp.errors import DeclarationError
from fedecomp.estimators.labels import check_labels, check_weights
from fedecomp.estimators.tables import as_data, record_table, shape_hints
from fedecomp.learning.options import Options, ParameterValues, Seed
from fedecomp.storage import FilePath

FIT_OPTIONS = (
    "max_iter",
    "tol",
    "n_init",
    "random_state",
    "init",
    "fixed",
    "smoothing",
    "sweeps",
    "infer_sweeps",
    "infer_tol",
    "dtype",
)
NESTED = "model__"

Value = TypeVar("Value")


def _fit_groups(
    model: Model, X: Any, groups: list[np.ndarray], options: dict[str, Any], progress: bool | None, key: object
) -> list[Fitted]:
    """What `memory` caches. The model enters the hash through `key`."""
    return _portable(model.fit_groups(X, groups, progress=progress, **options))


def _portable(value: Value) -> Value:
    """Pickles a model by value where its name cannot be imported, as for one from a script in a worker process."""
    return wrap_non_picklable_objects(value, keep_wrapper=False)


@dataclass(eq=False, repr=False)
class ModelEstimator(BaseEstimator):
    """An estimator built on fits of `model`, which it keeps in `models_`.

    The keyword parameters are `Model.fit`'s options, and `memory`: a folder or `joblib.Memory` that caches the fits.
    """

    model: Model
    _: KW_ONLY
    max_iter: int | None = Options.max_iter
    tol: float = Options.tol
    n_init: int | None = Options.n_init
    random_state: Seed = None
    init: ParameterValues | Sequence[ParameterValues] | None = None
    fixed: Sequence[str] = ()
    smoothing: float = Options.smoothing
    sweeps: int = Options.sweeps
    infer_sweeps: int = Options.infer_sweeps
    infer_tol: float = Options.infer_tol
    dtype: DTypeLike = Options.dtype
    progress: bool | None = None
    memory: str | Memory | None = None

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

    def save(self, path: FilePath) -> None:
        """Write the fitted models to one file. `fd.load` gives them back by class. To store all, use joblib."""
        check_is_fitted(self, "models_")
        by_class = hasattr(self, "classes_") and getattr(self, "per_class", True)
        classes = list(map(plain, self.classes_)) if by_class else None
        save_fits(path, [fit.state() for fit in self.models_], classes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _checked_model(self) -> Model:
        if not isinstance(self.model, Model):
            raise DeclarationError(
                f"model must be a Model; got {self.model!r}. Call the function that @fd.model decorates with its "
                "arguments, as in gaussian_hmm(states=4)."
            )
        return self.model

    def _fit_models(
        self,
        X: Any,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        per_class: bool,
        among: np.ndarray | None = None,
    ) -> None:
        """Set `models_`, and `classes_` if `per_class`. The mask `among` limits the samples fitted."""
        X = as_data(X)
        weight = check_weights(sample_weight, count_samples(X))
        used = weight > 0 if among is None else among & (weight > 0)
        if per_class:
            self.classes_, codes = check_labels(y, weight)
            groups = [np.flatnonzero(used & (codes == code)) for code in range(len(self.classes_))]
        else:
            self.__dict__.pop("classes_", None)
            groups = [np.flatnonzero(used)]
        self.models_ = self._fit_groups(X, groups, weight)
        self.n_iter_ = max(fit.n_iter for fit in self.models_)
        record_table(self, X)

    def _fit_groups(self, X: Any, groups: list[np.ndarray], weight: np.ndarray, **changes: Any) -> list[Fitted]:
        """`Model.fit_groups` under this estimator's options with some `changes`, through `memory`."""
        options = {name: getattr(self, name) for name in FIT_OPTIONS} | {"sample_weight": weight} | changes
        fit = check_memory(self.memory).cache(_fit_groups, ignore=["model", "progress"])
        model = self._checked_model()
        # A model is hashed by its function's name, so only the source tells an edited body.
        source = get_func_code(model.declaration.body)[0]
        return fit(model, X, groups, options, self.progress, (_portable(model), source)).copy()

    @contextmanager
    def _reading(self, X: Any) -> Iterator[Any]:
        """Yield `X` in a form that the fits read. An error inside the block gains a hint about the shape of `X`."""
        check_is_fitted(self, "models_")
        X = as_data(X)
        with shape_hints(self, X):
            yield X
