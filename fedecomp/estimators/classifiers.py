"""Classifying by the lowest free energy, and by its terms (Eq. 8)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fedecomp.api import free_energy_all
from fedecomp.api.results import Granularity, Keep
from fedecomp.data import count_samples, take_samples
from fedecomp.errors import DataError
from fedecomp.estimators.base import ModelEstimator
from fedecomp.estimators.features import features_with
from fedecomp.estimators.folds import hold_out
from fedecomp.estimators.labels import LogitClassifier, check_labels, check_weights, class_prior
from fedecomp.estimators.metadata import at_rows, fit_arguments, router_to
from fedecomp.estimators.stacking import JUDGED, HeldOut, StackedRidgeClassifier
from fedecomp.estimators.tables import as_data, record_table
from fedecomp.learning.options import generator
from fedecomp.storage.migrations import upgrade_generative_classifier


@dataclass(eq=False, repr=False)
class GenerativeClassifier(LogitClassifier, ModelEstimator):
    """Fit one model per class, and classify by Bayes' rule: P(class | x) = softmax(log prior - F).

    Parameters
    ----------
    model : the declared model. Its arguments are the nested parameters `model__NAME`.
    priors : the classes' probabilities. By default, their shares of the training samples, weighted by `sample_weight`.
        With "equal" the lowest free energy wins. An array gives them in the order of `classes_`.

    The other parameters are `Model.fit`'s options and `memory`, as in `FreeEnergyFeatures`.

    Attributes
    ----------
    models_ : the fits, in the order of `classes_`.
    class_prior_ : the probability of each class.
    """

    _: KW_ONLY
    priors: ArrayLike | None = None

    def fit(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the class models and the class prior."""
        X = as_data(X)
        weight = check_weights(sample_weight, count_samples(X))
        classes, codes = check_labels(y, weight)
        prior = class_prior(codes, weight, self.priors)
        self._fit_models(X, classes[codes], weight, per_class=True)
        self.class_prior_ = prior
        return self

    def logits(self, X: Any) -> np.ndarray:
        """log(prior / largest prior) - F, for each sample under each class's model: (samples, classes)."""
        with self._reading(X) as X:
            free_energy = free_energy_all(self.models_, X)
        with np.errstate(divide="ignore"):
            log_prior = np.log(self.class_prior_ / self.class_prior_.max(), dtype=free_energy.dtype)
        return log_prior - free_energy

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_generative_classifier(state))


def _classifier_has(method: str) -> Callable[[Callable[..., np.ndarray]], Callable[..., np.ndarray]]:
    def check(self: FreeEnergyClassifier) -> bool:
        classifier = getattr(self, "classifier_", self.classifier)  # A search knows its methods once it is fitted.
        return classifier is None or hasattr(classifier, method)

    return available_if(check)


@dataclass(eq=False, repr=False)
class FreeEnergyClassifier(ClassifierMixin, ModelEstimator):
    """Free-energy features, then a classifier.

    Parameters
    ----------
    model : the declared model. Its arguments are the nested parameters `model__NAME`.
    classifier : any scikit-learn classifier, which gets the features as they are. The default, a
        `StackedRidgeClassifier`, starts from the generative rule and leaves it as far as held-out samples support.
    generative_size : the share of each class that fits the models; the rest fits the classifier. By default all the
        samples fit both.

    The other parameters are those of `FreeEnergyFeatures`.

    Attributes
    ----------
    features_ : the fitted `FreeEnergyFeatures`.
    classifier_ : the fitted classifier.
    models_ : the fits, in the order of `classes_`.
    """

    classifier: BaseEstimator | None = None
    generative_size: float | None = None
    _: KW_ONLY
    granularity: Granularity = "state"
    keep: Keep = ()
    per_class: bool = True
    normalize: bool = True
    power: float = 1.0
    l2: bool = False

    def fit(self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None = None, **metadata: Any) -> Self:
        """Fit the models, then the classifier on their terms.

        Both get `sample_weight`. Under scikit-learn's metadata routing the classifier gets what it requests, of the
        weights and of other `metadata`, such as the `groups` of a search.
        """
        X = as_data(X)
        weight = check_weights(sample_weight, count_samples(X))
        self.classes_, codes = check_labels(y, weight)
        random = generator(self.random_state)
        generative, rows = self._split(codes, weight, random)
        classifier = self._new_classifier()
        options = fit_arguments(classifier, type(self).__name__, None if sample_weight is None else weight, metadata)
        options = at_rows(options, rows, len(codes))

        self.features_ = features_with(self.get_params(deep=False)).set_output(transform="default")
        self.features_._fit(X, self.classes_[codes], sample_weight, generative)
        self.models_, self.n_iter_ = self.features_.models_, self.features_.n_iter_
        record_table(self, X)

        features, energies = self.features_._describe(X if len(rows) == len(codes) else take_samples(X, rows))
        # The default classifier also takes the free energies, and samples that the models have not seen.
        self._stacked = self.per_class and isinstance(classifier, StackedRidgeClassifier)
        if self._stacked and self.generative_size is None:
            held_out = hold_out(self.features_, X, codes, weight, random.permutation(rows)[:JUDGED])
            options["held_out"] = held_out._replace(rows=np.searchsorted(rows, held_out.rows))
        elif self._stacked:
            options["held_out"] = HeldOut(np.arange(len(rows)), features, energies)
        self.classifier_ = classifier.fit(features, self.classes_[codes[rows]], **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The class of each sample."""
        return self._apply("predict", X)

    @_classifier_has("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Class probabilities: (samples, classes)."""
        return self._apply("predict_proba", X)

    @_classifier_has("predict_log_proba")
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Log class probabilities: (samples, classes)."""
        return self._apply("predict_log_proba", X)

    @_classifier_has("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """The classifier's confidence in each class; for two classes, in the second."""
        return self._apply("decision_function", X)

    def get_metadata_routing(self) -> MetadataRouter:
        """This estimator's own requests for metadata, and its classifier's."""
        return router_to(self._new_classifier(), type(self).__name__).add_self_request(self)

    def _new_classifier(self) -> BaseEstimator:
        if self.classifier is None:
            return StackedRidgeClassifier(random_state=self.random_state)
        return clone(self.classifier)

    def _apply(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self, "classifier_")
        features, energies = self.features_._describe(X)
        apply = getattr(self.classifier_, method)
        return apply(features, energies=energies) if self._stacked else apply(features)

    def _split(
        self, codes: np.ndarray, weight: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the samples that fit the models, and the indices of those that fit the classifier."""
        size = self.generative_size
        if size is None:
            return weight > 0, np.flatnonzero(weight)
        if not isinstance(size, Real) or not 0 < float(size) < 1:
            raise ValueError(f"generative_size must be None or a share between 0 and 1, such as 0.5; got {size!r}.")
        generative = np.zeros(len(codes), dtype=bool)
        for code, label in enumerate(self.classes_.tolist()):
            members = random.permutation(np.flatnonzero((codes == code) & (weight > 0)))
            if len(members) < 2:
                raise DataError(f"Class {label!r} has 1 sample, too few to split; leave generative_size as None.")
            count = np.clip(round(size * len(members)), 1, len(members) - 1)
            generative[members[:count]] = True
        return generative, np.flatnonzero(~generative & (weight > 0))
