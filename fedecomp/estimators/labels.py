"""Class labels and sample weights on the way in; predictions from class scores on the way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fedecomp.api.fitting import checked_weights
from fedecomp.errors import DataError


def check_weights(sample_weight: Any, samples: int) -> np.ndarray:
    """One non-negative weight per sample; ones by default."""
    weight = checked_weights(sample_weight, samples)
    if weight is None:
        return np.ones(samples)
    if not weight.any():
        raise DataError("Every sample_weight is zero; at least one weight must be positive.")
    return weight


def check_labels(y: Any, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each sample's index among them."""
    if y is None:
        raise DataError(
            "Fitting per class requires y to be passed, but the target y is None. Give each sample's class."
        )
    y = column_or_1d(y, warn=True)
    if len(y) != len(weight):
        raise DataError(f"X has {len(weight)} samples but y has {len(y)} labels; give one label per sample.")
    if y.dtype == object:
        strings = np.array([isinstance(label, str) for label in y])
        if strings.any() and not strings.all():
            sample = np.argmin(strings)
            raise DataError(f"y mixes strings with {y[sample]!r} (sample {sample}); give every sample a class.")
    check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
    classes, codes = np.unique(y, return_inverse=True)
    empty = classes[np.bincount(codes, weight) == 0].tolist()
    if empty:
        raise DataError(f"Every sample of class {empty[0]!r} has weight 0; drop those samples or give them weight.")
    return classes, codes


class LogitClassifier(ClassifierMixin):
    """scikit-learn's four ways to predict, from a method `logits`: log probabilities up to a constant per sample."""

    classes_: np.ndarray
    logits: Callable[..., np.ndarray]

    def predict(self, X: Any, **context: Any) -> np.ndarray:
        """The most probable class of each sample."""
        best = self.logits(X, **context).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any, **context: Any) -> np.ndarray:
        """Class probabilities: (samples, classes)."""
        return softmax(self.logits(X, **context), axis=1)

    def predict_log_proba(self, X: Any, **context: Any) -> np.ndarray:
        """Log class probabilities: (samples, classes)."""
        return log_softmax(self.logits(X, **context), axis=1)

    def decision_function(self, X: Any, **context: Any) -> np.ndarray:
        """Log class probabilities; for two classes, the log odds of the second: (samples,)."""
        log_p = log_softmax(self.logits(X, **context), axis=1)
        return log_p[:, 1] - log_p[:, 0] if log_p.shape[1] == 2 else log_p
