"""The score spaces of the Fisher and TOP kernels, for any declared model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from fedecomp.api import free_energy_all, scores_all
from fedecomp.api.results import Keep
from fedecomp.data import count_samples
from fedecomp.errors import DataError
from fedecomp.estimators.features import SHARE_ONE_MODEL, ModelFeatures, sample_lengths
from fedecomp.estimators.labels import check_labels, check_weights, class_prior, refuse_quantities
from fedecomp.estimators.tables import as_data
from fedecomp.terms import Column


@dataclass(eq=False, repr=False)
class ScoreFeatures(ModelFeatures):
    """Gradients of -F, normalised as the improved Fisher vector is: whitened, then a signed power, then L2."""

    keep: Keep = ()
    _: KW_ONLY
    normalize: bool = True
    whiten: bool = True
    power: float = 0.5
    l2: bool = True

    def fit(self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the models, and estimate the diagonal of the Fisher information from the same samples."""
        self._fit(X, y, sample_weight)
        return self

    def fit_transform(self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> np.ndarray:
        """`fit`, then `transform`, computing the scores once."""
        return self._finish(self._fit(X, y, sample_weight))

    def transform(self, X: Any) -> np.ndarray:
        """The features: (samples, features)."""
        with self._reading(X) as X:
            return self._finish(self._scores(X)[0])

    def _fit(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None) -> np.ndarray:
        """Fit, and return the training samples' scores before whitening."""
        self._check_options()
        X = as_data(X)
        self._learn(X, y, sample_weight)
        with self._reading(X) as X:
            values, self.columns_ = self._scores(X)
        weight = check_weights(sample_weight, len(values))
        self.information_ = np.einsum("i,ij,ij->j", weight / weight.sum(), values, values)
        # No sample of the training set whitens to more than this. Without the limit, one word that training never
        # showed, whose information is next to nothing, would take the whole norm of a new row.
        self.limit_ = np.sqrt(weight.sum() / min(weight[weight > 0].min(), 1.0))
        return values

    def _learn(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None) -> None:
        """Set `models_`."""
        raise NotImplementedError

    def _arrange(self, X: Any, scores: list[np.ndarray]) -> list[np.ndarray]:
        """The groups of columns that stand side by side, from each model's scores."""
        return scores

    def _scores(self, X: Any) -> tuple[np.ndarray, list[Column]]:
        scores = scores_all(self.models_, X, self.keep)
        values = np.hstack(self._arrange(X, [part.values for part in scores]))
        return self._per_length(values, sample_lengths(self.models_[0], X)), scores[0].columns

    def _finish(self, values: np.ndarray) -> np.ndarray:
        """Whiten, in place, and compress."""
        if self.whiten:
            values /= np.sqrt(np.where(self.information_ > 0, self.information_, np.inf))
            np.clip(values, -self.limit_, self.limit_, out=values)
            values[np.abs(values) < 1e-12] = 0  # Rounding error, which a root would magnify.
        return self._compress(values)


@dataclass(eq=False, repr=False)
class FisherFeatures(ScoreFeatures):
    """Fisher scores: the gradient of a sample's -F with respect to the model's unconstrained shared parameters.

    Parameters
    ----------
    model : the declared model. Its arguments are the nested parameters `model__NAME`.
    keep : plates along which the scores are not summed, or are pooled into runs, as in `Fitted.decompose`.
    per_class : fit one model per class and put their scores side by side.
    normalize : divide a row by its sample's length.
    whiten : then divide each score by the root of `information_`, its mean square over the training samples.
    power : then raise each magnitude to this power, keeping its sign.
    l2 : then scale each row to unit norm.

    The other parameters are `Model.fit`'s options and `memory`, as in `FreeEnergyFeatures`.
    """

    per_class: bool = False

    def _learn(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None) -> None:
        if self.per_class:
            refuse_quantities(y, SHARE_ONE_MODEL)
        self._fit_models(X, y, sample_weight, self.per_class)


@dataclass(eq=False, repr=False)
class TOPFeatures(ScoreFeatures):
    """Tangent vectors of the posterior log odds, with one model per class.

    For two classes the features are v = log P(second | x) - log P(first | x) and its gradient with respect to both
    models' parameters. For more they are each class's log odds against the rest, then the gradient of each of those
    with respect to its own class's parameters. The parameters are those of `FisherFeatures`, without `per_class`.
    """

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> np.ndarray:
        """The log odds' names, then the scores'."""
        scores = super().get_feature_names_out(input_features)
        labels = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        return np.array([*(f"{label}: log odds" for label in labels), *scores], dtype=object)

    def _learn(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None) -> None:
        refuse_quantities(y, "For a regression, use FisherFeatures with per_class=False.")
        self._fit_models(X, y, sample_weight, per_class=True)
        if len(self.classes_) < 2:
            raise DataError("TOPFeatures needs two classes or more for its log odds; y has 1 class.")
        weight = check_weights(sample_weight, count_samples(X))
        self.class_prior_ = class_prior(check_labels(y, weight)[1], weight)

    def _arrange(self, X: Any, scores: list[np.ndarray]) -> list[np.ndarray]:
        joint = np.log(self.class_prior_) - free_energy_all(self.models_, X)
        rest = np.column_stack([logsumexp(np.delete(joint, own, axis=1), axis=1) for own in range(len(scores))])
        odds = (joint - rest).astype(scores[0].dtype)
        if len(scores) == 2:
            return [odds[:, 1:], -scores[0], scores[1]]
        return [odds, *scores]
