"""The default classifier on plain features and hand-made free energies, without a model."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from fedecomp.estimators import StackedRidgeClassifier, ridge, stacking
from fedecomp.estimators.ridge import Kernel, Problem, Scaling, fit_ridge
from fedecomp.estimators.stacking import Energies, HeldOut


def test_kernels_equal_scikit_learns_on_standardised_columns(monkeypatch):
    monkeypatch.setattr(ridge, "BLOCK", 2)
    X = np.random.default_rng(0).normal(size=(20, 5)) * [1, 10, 1e-6, 1e6, 0] + 3
    scaled = StandardScaler().fit_transform(X) / 2  # Four columns vary, so this has a mean square norm of 1.
    scaling = Scaling.fit(X, 1.0, standardize=True)
    np.testing.assert_allclose(Kernel(scaling, None)(X[:7], X), 1 + scaled[:7] @ scaled.T, atol=1e-8)
    np.testing.assert_allclose(Kernel(scaling, 0.3)(X, X), 1 + rbf_kernel(scaled, gamma=0.3), atol=1e-8)


@pytest.mark.parametrize("gamma", [None, 0.5])
@pytest.mark.parametrize("columns", [4, 60])
def test_leave_one_out_equals_refitting(gamma, columns, monkeypatch):
    monkeypatch.setattr(ridge, "BLOCK", 7)
    random = np.random.default_rng(1)
    X, weight, rows = random.normal(size=(25, columns)), random.uniform(0.5, 2, 25), np.array([20, 3, 11, 7])
    targets = X[:, :2] + 0.5 * random.normal(size=(25, 2))
    probes = X[rows] + 0.2 * random.normal(size=(4, columns))
    kernel = Kernel(Scaling.fit(X, 0.5, standardize=False), gamma)
    trial = fit_ridge(Problem(X, targets, weight, X.copy(), rows, probes), kernel)
    for row, probe, found in zip(rows, probes, trial.predictions, strict=True):
        rest = np.delete(np.arange(25), row)
        refit = KernelRidge(alpha=trial.ridge.penalty, kernel="precomputed")
        refit.fit(kernel(X[rest], X[rest]), targets[rest], weight[rest])
        np.testing.assert_allclose(found, refit.predict(kernel(probe[None], X[rest]))[0], atol=1e-5)


@pytest.mark.parametrize("clusters", [1, 3])
def test_matches_stock_classifiers_when_screening_kernels_of_low_rank(clusters, monkeypatch):
    monkeypatch.setattr(stacking, "SCREENED", 250)
    X, y = make_classification(2600, 10, n_informative=6, n_classes=3, n_clusters_per_class=clusters, random_state=0)
    stock = [make_pipeline(StandardScaler(), c).fit(X[:600], y[:600]) for c in (LogisticRegression(), SVC())]
    ours = StackedRidgeClassifier(landmarks=300, random_state=0).fit(X[:600], y[:600])
    assert len(ours.landmarks_) == 300
    assert ours.score(X[600:], y[600:]) >= max(c.score(X[600:], y[600:]) for c in stock) - 0.01
    assert log_loss(y[600:], ours.predict_proba(X[600:])) < log_loss(y[600:], stock[0].predict_proba(X[600:]))


def test_finds_nothing_in_noise_with_more_columns_than_samples():
    random = np.random.default_rng(0)
    fitted = StackedRidgeClassifier(random_state=0).fit(random.normal(size=(60, 400)), np.arange(60) % 3)
    assert fitted.loss_ > 0.9 * 60 * np.log(3)


def gaussian_terms(samples, means, random):
    """Samples of unit Gaussians, and each channel's negative log density under each."""
    y = np.arange(samples) % len(means)
    terms = 0.5 * (means[y, None] + random.normal(size=(samples, 1, means.shape[1])) - means) ** 2
    return terms.reshape(samples, -1), Energies(terms.sum(axis=2), np.ones(samples)), y


@pytest.mark.parametrize("seed", range(5))
def test_keeps_the_generative_rule_where_it_is_the_bayes_rule(seed):
    random = np.random.default_rng(seed)
    means = 0.5 * random.normal(size=(3, 10))
    X, energies, y = gaussian_terms(90, means, random)
    fitted = StackedRidgeClassifier(random_state=0).fit(X, y, held_out=HeldOut(np.arange(90), X, energies))
    X, energies, y = gaussian_terms(2000, means, random)
    np.testing.assert_array_equal(fitted.predict(X, energies=energies), energies.free_energy.argmin(axis=1))
    assert np.abs(fitted.predict_proba(X, energies=energies) - softmax(-energies.free_energy, axis=1)).mean() < 0.06
    with pytest.raises(ValueError, match="fitted beside free energies"):
        fitted.predict(X)


def test_weights_shift_the_boundary_and_a_weight_of_zero_hides_a_label():
    random = np.random.default_rng(0)
    y = np.arange(200) % 2
    X = y[:, None] + random.normal(size=(200, 2))
    heavy = StackedRidgeClassifier(random_state=0).fit(X, y, np.where(y == 1, 9.0, 1.0))
    assert heavy.predict(X).mean() > 0.75
    weight = np.arange(200) >= 50
    first, second = (StackedRidgeClassifier(random_state=0).fit(X, t, weight) for t in (y, np.where(weight, y, 0)))
    np.testing.assert_allclose(first.predict_proba(X), second.predict_proba(X))
