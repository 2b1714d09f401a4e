"""Class labels and sample weights on the way in; predictions from class scores on the way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from fedecomp.api.corpora import checked_weights
from fedecomp.data.tables import as_column
from fedecomp.errors import DataError

FEW_CLASSES = 20  # Up to this many whole numbers are always taken for classes.
RARE = 2  # A value with at most this many samples is rare.
RARE_SHARE = 0.2  # Classes are not rare more often than this.


def check_weights(sample_weight: ArrayLike | None, samples: int) -> np.ndarray:
    """One non-negative weight per sample; ones by default."""
    weight = checked_weights(sample_weight, samples)
    return np.ones(samples) if weight is None else weight


def check_labels(y: ArrayLike | None, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each sample's index among them."""
    if y is None:
        raise DataError(
            "Fitting per class requires y to be passed, but the target y is None. Give each sample's class."
        )
    labels = column_or_1d(y, warn=True)
    if len(labels) != len(weight):
        raise DataError(f"X has {len(weight)} samples but y has {len(labels)} labels; give one label per sample.")
    if labels.dtype == object:
        strings = np.array([isinstance(label, str) for label in labels])
        if strings.any() and not strings.all():
            sample = np.argmin(strings)
            raise DataError(f"y mixes strings with {labels[sample]!r} (sample {sample}); give every sample a class.")
    check_classification_targets(check_array(labels, ensure_2d=False, dtype=None, input_name="y"))
    classes, codes = np.unique(labels, return_inverse=True)
    empty = classes[np.bincount(codes, weight) == 0].tolist()
    if empty:
        raise DataError(f"Every sample of class {empty[0]!r} has weight 0; drop those samples or give them weight.")
    return classes, codes


def class_prior(codes: np.ndarray, weight: np.ndarray, priors: ArrayLike | None = None) -> np.ndarray:
    """The classes' probabilities, (classes,): their shares of the weight, unless `priors` is "equal" or lists them."""
    shares = np.bincount(codes, weight) / weight.sum()
    if priors is None:
        return shares
    if isinstance(priors, str) and priors == "equal":
        return np.full(len(shares), 1 / len(shares))
    given = np.array(priors)
    has_one_number_each = given.dtype.kind in "iuf" and given.shape == shares.shape
    if not has_one_number_each or given.min() < 0 or not np.isclose(given.sum(), 1):
        raise ValueError(
            f'priors must be None, "equal", or {len(shares)} probabilities that sum to 1, one for each class in '
            f"sorted order; got {priors!r}."
        )
    return given.astype(float)


def refuse_quantities(y: ArrayLike | None, remedy: str) -> None:
    """Raise if `y` looks like the target of a regression, which a transformer in a pipeline is handed as well.

    Text and categorical series are classes. Whole numbers are, unless `_is_quantity`.
    """
    column = as_column(y)
    if column is not None and column.dtype in (nw.Categorical, nw.Enum):
        return
    values = np.asarray(y)
    if values.dtype.kind not in "iuf" or not values.ndim or not np.isfinite(values).all():
        return
    kind = type_of_target(values, input_name="y")
    if kind not in ("binary", "multiclass"):
        raise DataError(f"Unknown label type: {kind}. A model for each class needs one label per sample. {remedy}")
    distinct, counts = np.unique(values, return_counts=True)
    if _is_quantity(distinct, counts):
        raise DataError(
            f"y has {len(distinct)} distinct numbers, {np.sum(counts <= RARE)} of them in at most {RARE} samples. It "
            f"looks like a quantity, yet each number would get a model of its own. {remedy} If the numbers do name "
            "classes, pass them as text: y.astype(str)."
        )


def _is_quantity(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether sorted whole numbers with these frequencies measure something, and do not name classes.

    Their number does not tell: a hundred classes are common. But classes have samples enough to learn from, and a
    class's size says nothing about the next one's. A quantity leaves many values rare. Or, where samples abound, it
    has a histogram: neighbours are about as frequent, and the tails thin out into rare values with gaps between them.
    """
    rare_share = np.mean(counts <= RARE)
    if len(distinct) <= FEW_CLASSES or rare_share == 0:
        return False
    if rare_share > RARE_SHARE:
        return True
    sizes = np.log(counts) - np.log(counts).mean()
    autocorrelation = sizes[1:] @ sizes[:-1] / (sizes @ sizes)
    has_gaps = np.diff(distinct).max() > 1
    return bool(has_gaps and autocorrelation > 0.5)


class LogitClassifier(ClassifierMixin):
    """scikit-learn's four ways to predict, from a method `logits`: log probabilities up to a constant per sample.

    Each passes its `context` on to `logits`, whose own keyword arguments those are.
    """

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
