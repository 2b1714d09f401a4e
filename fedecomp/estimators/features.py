"""Free-energy terms as features (Eq. 5)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fedecomp.api import Fitted, decompose_all
from fedecomp.api.results import Granularity, Keep
from fedecomp.estimators.base import ModelEstimator
from fedecomp.estimators.labels import refuse_quantities
from fedecomp.estimators.ridge import signed_power
from fedecomp.estimators.stacking import Energies
from fedecomp.estimators.tables import check_input_features
from fedecomp.terms import Column

SHARE_ONE_MODEL = "For a regression, pass per_class=False, which fits one model on all samples."


def sample_lengths(fit: Fitted, X: Any) -> np.ndarray:
    """Each sample's length, to divide by. An empty sample, whose terms are zero, counts as 1."""
    lengths = np.asarray(fit.lengths(X), dtype=float)
    return np.where(lengths > 0, lengths, 1.0)


class Description(NamedTuple):
    """Samples' features, (samples, models × columns), and their free energies."""

    features: np.ndarray
    energies: Energies


class ModelFeatures(TransformerMixin, ModelEstimator):
    """A transformer whose output is the `columns_` of each of `models_`, side by side."""

    normalize: bool
    power: float
    l2: bool
    columns_: Sequence[Column]

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> np.ndarray:
        """One name per feature: the column's, after its model's class if there is a model per class.

        `input_features` is only checked against the training table.
        """
        check_is_fitted(self, "models_")
        check_input_features(self, input_features)
        owners = [f"{label}: " for label in self.classes_] if hasattr(self, "classes_") else [""]
        return np.array([f"{owner}{column}" for owner in owners for column in self.columns_], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = getattr(self, "per_class", True)
        return tags

    def _check_options(self) -> None:
        if not isinstance(self.power, Real) or not 0 < float(self.power) <= 1:
            raise ValueError(f"power must be above 0 and at most 1, such as 0.5 for a signed root; got {self.power!r}.")
        if not isinstance(self.normalize, bool | np.bool_):
            raise ValueError(
                f"normalize must be True (divide by each sample's length) or False; got {self.normalize!r}. "
                "For rows of unit norm pass l2=True."
            )

    def _per_length(self, values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self.normalize:
            values /= lengths[:, None]
        return values

    def _compress(self, values: np.ndarray) -> np.ndarray:
        """The signed power, then rows of unit norm if `l2`. A row of zeros stays."""
        values = signed_power(values, self.power)
        if self.l2:
            norms = np.sqrt(np.einsum("ij,ij->i", values, values))
            values /= np.where(norms > 0, norms, 1)[:, None]
        return values


@dataclass(eq=False, repr=False)
class FreeEnergyFeatures(ModelFeatures):
    """Fit one model per class, and describe a sample by its free-energy terms under each (Eq. 5).

    Parameters
    ----------
    model : the declared model. Its arguments are the nested parameters `model__NAME`.
    granularity, keep : how finely to split the free energy, as in `Fitted.decompose`.
    per_class : if false, fit one model on all samples and ignore `y`, as a regression needs.
    normalize : divide a row by its sample's length: the observed elements of its plates, counts included.
    power : then raise each term's magnitude to this power, keeping its sign.
    l2 : then scale each row to unit norm.
    max_iter, tol, n_init, random_state and the other options of `Model.fit` : as there.
    memory : a folder or `joblib.Memory` that caches the fits.

    Attributes
    ----------
    models_ : the fits, in the order of `classes_`.
    columns_ : the columns of one model. The features are these, model after model.
    """

    granularity: Granularity = "state"
    keep: Keep = ()
    per_class: bool = True
    normalize: bool = True
    _: KW_ONLY
    power: float = 1.0
    l2: bool = False

    def fit(self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the models."""
        if self.per_class:
            refuse_quantities(y, SHARE_ONE_MODEL)
        return self._fit(X, y, sample_weight)

    def transform(self, X: Any) -> np.ndarray:
        """The features: (samples, models × columns)."""
        return self._describe(X).features

    def _fit(
        self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None, among: np.ndarray | None = None
    ) -> Self:
        self._check_options()
        self._fit_models(X, y, sample_weight, self.per_class, among)
        self.columns_ = self.models_[0].columns(self.granularity, self.keep)
        return self

    def _describe(self, X: Any, fits: list[Fitted] | None = None) -> Description:
        """The features and the free energies, under `fits` or else `models_`."""
        with self._reading(X) as X:
            terms = decompose_all(fits or self.models_, X, self.granularity, self.keep)
            lengths = sample_lengths(self.models_[0], X)
        free_energy = np.column_stack([part.values.sum(axis=1, dtype=float) for part in terms])
        values = np.hstack([part.values for part in terms])
        return Description(self._compress(self._per_length(values, lengths)), Energies(free_energy, lengths))


def features_with(arguments: Mapping[str, Any]) -> FreeEnergyFeatures:
    """An unfitted `FreeEnergyFeatures`, with those of these arguments that are its parameters."""
    names = [field.name for field in fields(FreeEnergyFeatures)]
    return FreeEnergyFeatures(**{name: arguments[name] for name in names if name in arguments})
