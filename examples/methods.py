"""The classifiers that the experiments compare. Rows of features and distances are in the order of `Split.both`."""

from functools import partial
from typing import Any

import numpy as np
from protocol import Rows, Split, draw
from scipy.linalg import cho_factor, cho_solve
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import LabelBinarizer, StandardScaler, normalize
from sklearn.svm import SVC

import fedecomp as fd
from fedecomp.api import Model

RIDGE = 0.03
SVM_COST = 10.0


def root(features: np.ndarray) -> np.ndarray:
    """The signed square root, which keeps a few large terms from drowning the rest."""
    magnitude = np.abs(features, dtype=np.float32)
    return np.copysign(np.sqrt(magnitude, out=magnitude), features, out=magnitude)


def standardised(features: np.ndarray, split: Split) -> np.ndarray:
    """Columns with mean 0 and variance 1 over the training samples."""
    return StandardScaler().fit(features[: len(split.train)]).transform(features)


def distances(features: np.ndarray, split: Split) -> np.ndarray:
    """Squared distances to the training samples, scaled to a mean of 1 among those, so that they can be added."""
    count = len(split.train)
    norms = np.einsum("ij,ij->i", features, features)
    squared = norms[:, None] + norms[:count] - 2 * (features @ features[:count].T)
    return squared / squared[:count].mean()


def root_distances(features: np.ndarray, split: Split) -> np.ndarray:
    """`distances` after the signed square root and scaling each row to unit norm."""
    return distances(normalize(root(features), copy=False), split)


def kernel_ridge(squared: np.ndarray, split: Split) -> np.ndarray:
    """Decision values of an RBF kernel ridge on labels of ±1, from `distances`."""
    count = len(split.train)
    kernel = np.exp(-squared / squared[:count].mean())
    targets = LabelBinarizer(neg_label=-1).fit_transform(split.y).squeeze().astype(kernel.dtype)
    factor = cho_factor(kernel[:count] + RIDGE * np.eye(count, dtype=kernel.dtype))
    return kernel[count:] @ cho_solve(factor, targets - targets.mean(axis=0)) + targets.mean(axis=0)


def svm(features: np.ndarray, split: Split, kernel: str = "rbf") -> np.ndarray:
    """Decision values of an "rbf" or "linear" SVM on standardised features."""
    count = len(split.train)
    features = standardised(features, split)
    train = features[:count]
    gram = rbf_kernel(features, train) if kernel == "rbf" else features @ train.T / features.shape[1]
    return SVC(C=SVM_COST, kernel="precomputed").fit(gram[:count], split.y).decision_function(gram[count:])


def hold_back(split: Split, share: float) -> tuple[np.ndarray, Split]:
    """The paper's division of the training set: the `share` that fits the models, and the split that is left."""
    generative, rest = draw(split.labels, split.train, share, split.seed)
    return generative, Split(split.labels, rest, split.test, split.seed, split.auc)


def plain(features: np.ndarray, name: str, split: Split) -> Rows:
    """A baseline with no model: the kernel ridge on the input itself."""
    flat = features[split.both].reshape(len(split.both), -1).astype(np.float32)
    yield f"Baseline: {name}", kernel_ridge(distances(flat, split), split)


def default(model: Model, X: Any, split: Split, **options: Any) -> Rows:
    """The generative rule, and `FreeEnergyClassifier` with its default classifier on the same class models.

    The score weights the classes equally, so the generative rule does too.
    """
    for name, estimator in (
        ("Generative rule", partial(fd.GenerativeClassifier, priors="equal")),
        ("Default classifier", fd.FreeEnergyClassifier),
    ):
        fitted = estimator(model, random_state=split.seed, **options).fit(X[split.train], split.y)
        yield name, fitted.decision_function(X[split.test])


def recipe(model: Model, X: Any, split: Split, **options: Any) -> Rows:
    """The paper's recipe: class models on half of the training set, and an RBF SVM on the other half's terms."""
    generative, rest = hold_back(split, 0.5)
    features = fd.FreeEnergyFeatures(model, random_state=split.seed, **options)
    features.fit(X[generative], split.labels[generative])
    yield "Paper's recipe", svm(features.transform(X[rest.both]), rest)


def reading(name: str, features: fd.FreeEnergyFeatures, X: Any, split: Split, share: float | None = None) -> Rows:
    """One reading of a recipe, under each scaling and kernel. Without a `share`, both stages see all the training."""
    generative, rest = (split.train, split) if share is None else hold_back(split, share)
    terms = features.fit(X[generative], split.labels[generative]).transform(X[rest.both])
    yield f"{name}: linear SVM", svm(terms, rest, "linear")
    yield f"{name}: RBF SVM", svm(terms, rest)
    yield f"{name}: root, RBF SVM", svm(root(terms), rest)
    yield f"{name}: root, RBF ridge", kernel_ridge(distances(standardised(root(terms), rest), rest), rest)


def terms_and_scores(model: Model, X: Any, split: Split, granularity: Any, per_class: bool, **options: Any) -> Rows:
    """The kernel ridge on the roots of a model's terms, and on its Fisher scores."""
    options |= {"per_class": per_class, "random_state": split.seed}
    for name, features in (
        ("Best model's terms", fd.FreeEnergyFeatures(model, granularity, power=0.5, **options)),
        ("Its Fisher scores", fd.FisherFeatures(model, **options)),
    ):
        values = features.fit(X[split.train], split.y).transform(X[split.both])
        yield name, kernel_ridge(distances(values, split), split)
