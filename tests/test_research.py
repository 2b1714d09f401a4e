"""Comparing granularities against plain cross-validation, and choosing one where the answer is known."""

import numpy as np
import pytest
from fedecomp.models import gaussian_mixture, grid_mixture
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from tasks import blobs

import fedecomp as fd
from fedecomp.api import Model

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MIXTURE = gaussian_mixture(2)


def test_rows_equal_cross_validated_pipelines():
    X, y = blobs(120)
    table = fd.compare_granularities(
        MIXTURE, X, y, ["total", "state"], kinds=["both", "entropy"], classifier=RidgeClassifier(), cv=2, random_state=0
    )
    entropy = [c.kind == "entropy" for c in fd.FreeEnergyFeatures(MIXTURE).fit(X, y).columns_] * 3

    def pipeline(granularity, columns=slice(None)):
        features = fd.FreeEnergyFeatures(MIXTURE, granularity, random_state=0)
        return make_pipeline(features, FunctionTransformer(lambda values: values[:, columns]), RidgeClassifier())

    expected = {
        ("generative", "both", 3): fd.GenerativeClassifier(MIXTURE, random_state=0),
        ("total", "both", 3): pipeline("total"),
        ("state", "both", 18): pipeline("state"),
        ("state", "entropy", 6): pipeline("state", entropy),
    }
    assert [(row.granularity, row.kinds, row.columns) for row in table] == list(expected)
    for row, estimator in zip(table, expected.values(), strict=True):
        scores = cross_val_score(estimator, X, y, cv=StratifiedKFold(2, shuffle=True, random_state=0))
        np.testing.assert_allclose([*row.folds, row.accuracy, row.std], [*scores, scores.mean(), scores.std()])
    assert list(table.to_frame()["accuracy"]) == [row.accuracy for row in table]
    assert str(table).splitlines()[4].split()[:5] == ["default", "state", "entropy", "6", f"{table[3].accuracy:.3f}"]


def test_models_are_fitted_once_per_fold_and_q(monkeypatch):
    calls, fit_groups = [], Model.fit_groups
    monkeypatch.setattr(Model, "fit_groups", lambda *a, **k: calls.append(a[0].q) or fit_groups(*a, **k))
    qs = {"factorised": fd.mean_field(), "exact": fd.mean_field(fd.joint("z"))}
    table = fd.compare_granularities(MIXTURE, *blobs(120), {"a": "total", "b": "state"}, qs=qs, cv=2, random_state=0)
    assert calls == [qs["factorised"]] * 2 + [qs["exact"]] * 2
    assert [(row.q, row.granularity) for row in table] == [(q, g) for q in qs for g in ("generative", "a", "b")]


def bright_rows(samples, seed):
    """A class is the row in which the bright cells lie: only terms split by row can tell."""
    random = np.random.default_rng(seed)
    y = np.arange(samples) % 3
    X = random.normal(size=(samples, 3, 8, 1))
    X[np.arange(samples), y] += 3 * (random.random((samples, 8, 1)) < 0.7)
    return X, y


def test_the_chosen_granularity_splits_by_the_axis_that_matters_within_the_budget():
    X, y = bright_rows(120, 0)
    chosen = fd.choose_granularity(grid_mixture(2), X, y, budget=36, axes=("row", "column"), random_state=0)
    splits = [split for split in chosen.values() if split != "factor"]
    assert any("row" in split for split in splits)
    assert not any("column" in split for split in splits)
    classifier = fd.FreeEnergyClassifier(grid_mixture(2), granularity=chosen, random_state=0).fit(X, y)
    assert len(classifier.features_.get_feature_names_out()) <= 36
    assert classifier.score(*bright_rows(120, 1)) > 0.9


def test_mistakes_are_named():
    X, y = blobs(120)
    with pytest.raises(ValueError, match="budget of 5 is below the 9 columns"):
        fd.choose_granularity(MIXTURE, X, y, budget=5)
    with pytest.raises(ValueError, match="whole number"):
        fd.choose_granularity(MIXTURE, X, y, budget=0.1)
    with pytest.raises(ValueError, match="kinds must be among"):
        fd.compare_granularities(MIXTURE, X, y, kinds=["energy"])
    with pytest.raises(ValueError, match="needs a splitter"):
        fd.compare_granularities(MIXTURE, X, y, groups=np.arange(120) // 4)
