"""What the estimators make of y: class priors, and targets that are no classes."""

import numpy as np
import pandas as pd
import pytest
from fedecomp.models import gaussian_mixture
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import fedecomp as fd
from fedecomp.estimators.labels import refuse_quantities

GAUSSIAN = gaussian_mixture(1)


def rare_class(samples):
    """One class in 3% of the samples, which overlaps the other."""
    y = np.arange(samples) % 100 < 3
    return np.random.default_rng(samples).normal(size=(samples, 3)) + 0.8 * y[:, None], y


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("ours", "theirs"), [(None, None), ("equal", [0.5, 0.5]), ([0.2, 0.8], [0.2, 0.8])])
def test_class_priors_are_those_of_naive_bayes(ours, theirs, weighted):
    X, y = rare_class(600)
    weight = np.random.default_rng(0).uniform(0, 2, 600) * (1 + 4 * y) if weighted else None
    classifier = clone(fd.GenerativeClassifier(GAUSSIAN, priors=ours, smoothing=0)).fit(X, y, weight)
    peer = GaussianNB(priors=theirs, var_smoothing=0).fit(X, y, weight)
    np.testing.assert_allclose(classifier.class_prior_, peer.class_prior_)
    np.testing.assert_allclose(classifier.predict_proba(X), peer.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("kind", [fd.GenerativeClassifier, fd.FreeEnergyClassifier])
def test_a_rare_class_is_predicted_rarely(kind):
    classifier, (X, y) = kind(GAUSSIAN, random_state=0).fit(*rare_class(600)), rare_class(3000)
    assert classifier.score(X, y) > 0.96
    assert classifier.predict_proba(X)[:, 1].mean() == pytest.approx(0.03, abs=0.01)


def test_a_class_with_prior_zero_is_never_predicted():
    X, y = rare_class(600)
    assert fd.GenerativeClassifier(GAUSSIAN, priors=[0, 1]).fit(X, y).predict(X).all()


@pytest.mark.parametrize("priors", ["uniform", [1.0], [0.5, 0.6], [-0.5, 1.5], [np.nan, 1], {False: 0.5, True: 0.5}])
def test_priors_that_are_none_are_refused(priors):
    with pytest.raises(ValueError, match="2 probabilities that sum to 1"):
        fd.GenerativeClassifier(GAUSSIAN, priors=priors).fit(*rare_class(600))


def test_the_generative_row_of_a_comparison_has_the_class_prior():
    X, y = rare_class(600)
    folds = StratifiedKFold(2)
    table = fd.compare_granularities(GAUSSIAN, X, y, ["total"], classifier=GaussianNB(), cv=folds, smoothing=0)
    np.testing.assert_allclose(table[0].folds, cross_val_score(GaussianNB(var_smoothing=0), X, y, cv=folds))


QUANTITIES = {
    "all distinct": lambda random: random.permutation(150),
    "each twice": lambda random: np.arange(300) % 150,
    "uniform": lambda random: random.integers(0, 150, 400),
    "diabetes": lambda random: load_diabetes().target,
    "counts": lambda random: random.poisson(400, 20_000),
    "waiting times": lambda random: random.geometric(0.04, 20_000),
    "rounded": lambda random: np.round(random.normal(0, 25, 3000)),
    "fractions": lambda random: random.normal(size=10),
    "two outputs": lambda random: random.integers(0, 5, (10, 2)),
}
CLASSES = {
    "101 of 30": lambda random: np.arange(3030) % 101,
    "101 of 3": lambda random: np.arange(303) % 101 + 1.0,
    "101 drawn at random": lambda random: random.integers(0, 101, 700),
    "101 with long tails": lambda random: np.repeat(random.permutation(101), 200 // np.arange(1, 102) + 1),
    "101 in order of size": lambda random: np.repeat(np.arange(101), 250 // np.arange(1, 102)),
    "ids with gaps": lambda random: np.repeat(random.choice(10**5, 101, replace=False), random.integers(2, 30, 101)),
    "few and single": lambda random: np.arange(20),
    "text": lambda random: np.arange(150).astype(str),
    "categorical": lambda random: pd.Series(np.arange(150), dtype="category"),
}


@pytest.mark.parametrize("name", QUANTITIES)
@pytest.mark.parametrize("seed", range(3))
def test_a_quantity_gets_no_model_for_each_value(name, seed):
    y = QUANTITIES[name](np.random.default_rng(seed))
    transformers = (
        fd.FreeEnergyFeatures(GAUSSIAN),
        fd.FisherFeatures(GAUSSIAN, per_class=True),
        fd.TOPFeatures(GAUSSIAN),
    )
    for transformer in transformers:
        with pytest.raises(fd.DataError, match="per_class=False"):
            transformer.fit_transform(np.zeros((len(y), 3)), y)


def test_many_classes_are_no_quantity():
    def is_refused(y):
        try:
            refuse_quantities(y, "")
        except fd.DataError:
            return True
        return False

    refused = [name for name in CLASSES for seed in range(20) if is_refused(CLASSES[name](np.random.default_rng(seed)))]
    assert refused == []


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_a_classifier_takes_any_whole_numbers_for_classes():
    y = np.arange(60) % 30
    X = 10 * y[:, None] + np.random.default_rng(0).normal(size=(60, 3))
    assert fd.FreeEnergyClassifier(GAUSSIAN, GaussianNB(), max_iter=2, tol=0).fit(X, y).classes_.tolist() == [
        *range(30)
    ]


def test_one_shared_model_serves_a_regression():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = np.round(40 * X[:, 0] ** 2)
    pipeline = make_pipeline(fd.FreeEnergyFeatures(GAUSSIAN, keep="channel", per_class=False), Ridge())
    assert pipeline.fit(X, y).score(X, y) > 0.95
