"""The estimators against what their fits give directly, and inside scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from fedecomp.models import gaussian_hmm, gaussian_mixture, plsa
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import positive, simplex
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from tasks import blobs, sequences

import fedecomp as fd
from fedecomp.api import Model
from fedecomp.errors import DataError, DeclarationError
from fedecomp.estimators.folds import hold_out

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MIXTURE, GAUSSIAN, HMM = gaussian_mixture(2), gaussian_mixture(1), gaussian_hmm(2)


def stock(classifier=None):
    return make_pipeline(StandardScaler(), classifier or LogisticRegression())


def test_features_are_each_class_models_terms_per_step():
    X, y = sequences(24)
    features = fd.FreeEnergyFeatures(HMM, random_state=0).fit(X, y)
    terms = [fit.decompose(X, "state") for fit in features.models_]
    raw = np.hstack([part.values for part in terms])
    per_step = raw / [[len(x)] for x in X]
    np.testing.assert_allclose(features.transform(X), per_step)
    names = [f"{label}: {column}" for label in ("calm", "jumpy") for column in terms[0].columns]
    assert list(features.get_feature_names_out()) == names
    assert np.trace(features.models_[0].params["transition"]) > 1.6 > np.trace(features.models_[1].params["transition"])

    root = np.sign(per_step) * np.sqrt(np.abs(per_step))
    np.testing.assert_allclose(features.set_params(power=0.5).transform(X), root)
    unit = root / np.linalg.norm(root, axis=1, keepdims=True)
    np.testing.assert_allclose(features.set_params(l2=True).transform(X), unit)
    np.testing.assert_allclose(features.set_params(normalize=False, power=1, l2=False).transform(X), raw)


def test_one_shared_model_needs_no_labels():
    X, _ = blobs(60)
    features = fd.FreeEnergyFeatures(MIXTURE, "total", per_class=False, normalize=False, random_state=0)
    np.testing.assert_allclose(features.fit_transform(X)[:, 0], MIXTURE.fit(X, random_state=0).free_energy(X))


def test_the_generative_rule_with_one_gaussian_is_naive_bayes():
    X, y = blobs(60)
    weight = np.random.default_rng(0).integers(0, 4, 60)
    ours = fd.GenerativeClassifier(GAUSSIAN, smoothing=0).fit(X, y, weight)
    peer = GaussianNB(var_smoothing=0).fit(X, y, weight)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-7)
    np.testing.assert_array_equal(ours.predict(X), peer.predict(X))


def test_fisher_scores_of_a_gaussian_and_their_normalisation():
    X, _ = blobs(60)
    raw = fd.FisherFeatures(GAUSSIAN, normalize=False, whiten=False, power=1, l2=False).fit(X)
    means = [column.factor == "mean" for column in raw.columns_]
    mean, scale = raw.models_[0].params["mean"], raw.models_[0].params["scale"]
    scores = raw.transform(X)
    np.testing.assert_allclose(scores[:, means], (X - mean) / scale**2, atol=1e-9)

    information = np.mean(scores**2, axis=0)
    white = scores / np.sqrt(np.where(information > 0, information, 1))
    root = np.sign(white) * np.sqrt(np.abs(white))
    improved = fd.FisherFeatures(GAUSSIAN)
    np.testing.assert_allclose(improved.fit_transform(X), root / np.linalg.norm(root, axis=1, keepdims=True))
    assert np.abs(improved.set_params(power=1, l2=False).transform(X + 1e3)).max() == pytest.approx(np.sqrt(60))


@pytest.mark.parametrize("classes", [2, 3])
def test_top_features_are_the_log_odds_and_their_gradient(classes):
    X, y = blobs(60, classes=classes)
    y[:6] = "ant"
    top = fd.TOPFeatures(GAUSSIAN, normalize=False, whiten=False, power=1, l2=False, smoothing=0)
    frame = top.set_output(transform="pandas").fit_transform(X, y)

    def log_odds(shift):
        peer = GaussianNB(var_smoothing=0).fit(X, y)
        peer.theta_[0, 0] += shift
        joint = np.exp(peer.predict_joint_log_proba(X))
        own = 1 if classes == 2 else 0
        return np.log(joint[:, own] / np.delete(joint, own, axis=1).sum(axis=1))

    first_mean = next(column for column in top.columns_ if column.factor == "mean")
    np.testing.assert_allclose(frame.iloc[:, 0], log_odds(0), atol=1e-6)
    np.testing.assert_allclose(frame[f"ant: {first_mean}"], (log_odds(1e-5) - log_odds(-1e-5)) / 2e-5, atol=1e-5)


def test_pooled_scores_and_terms_side_by_side_on_ragged_lists():
    (X, y), (X_test, y_test) = sequences(24), sequences(24, seed=1)
    terms = fd.FreeEnergyFeatures(HMM, random_state=0)
    fisher = fd.FisherFeatures(HMM, keep={"time": 2}, random_state=0)
    pipeline = make_pipeline(make_union(terms, fisher), fd.StackedRidgeClassifier(random_state=0))
    assert pipeline.set_output(transform="pandas").fit(X, y).score(X_test, y_test) > 0.9
    frame = pipeline[0].transform(X_test)
    assert frame.columns.is_unique
    assert {column.at.get("time") for column in fisher.columns_ if column.factor == "mean"} == {0, 1}


@pytest.mark.parametrize("seed", range(6))
def test_the_default_is_within_a_point_of_a_generative_model_that_is_right(seed):
    (X, y), (X_test, y_test) = blobs(60, seed), blobs(1500, seed)
    generative = fd.GenerativeClassifier(MIXTURE, random_state=0).fit(X, y)
    default = fd.FreeEnergyClassifier(MIXTURE, random_state=0).fit(X, y)
    assert default.score(X_test, y_test) >= generative.score(X_test, y_test) - 0.01
    assert log_loss(y_test, default.predict_proba(X_test)) < log_loss(y_test, generative.predict_proba(X_test)) + 0.1


def test_the_default_matches_stock_classifiers_where_the_model_is_wrong():
    def task(samples):  # Equal means; the classes differ in the tails, which one Gaussian cannot tell.
        random = np.random.default_rng(samples)
        y = np.arange(samples) % 2
        return np.where(y[:, None], random.choice([-1, 1], (samples, 3)), 0) + random.normal(
            size=(samples, 3)
        ) * np.where(y[:, None], 0.3, 1.04), y

    def accuracy(estimator):
        return estimator.set_params(random_state=0).fit(*task(300)).score(*task(1500))

    options = {"granularity": "factor", "keep": ("channel",)}
    rivals = [accuracy(fd.FreeEnergyClassifier(GAUSSIAN, stock(c), **options)) for c in (None, SVC())]
    assert accuracy(fd.GenerativeClassifier(GAUSSIAN)) < 0.7
    assert accuracy(fd.FreeEnergyClassifier(GAUSSIAN, **options)) >= max(*rivals, 0.8) - 0.01


def test_held_out_terms_come_from_models_without_their_fold():
    X, y = blobs(60)
    X[7] += 30  # A model that has seen this sample explains it far better than one that has not.
    features = fd.FreeEnergyFeatures(GAUSSIAN, "total", normalize=False).fit(X, y)
    held = hold_out(features, X, np.arange(60) % 3, np.ones(60), np.random.default_rng(0).permutation(60))
    assert sorted(held.rows) == list(range(60))
    np.testing.assert_allclose(held.features, held.energies.free_energy)
    assert held.features[held.rows == 7, 1] > 5 * features.transform(X)[7, 1]


def test_another_classifier_gets_the_features_and_the_weights():
    X, y = blobs(60)
    weight = np.random.default_rng(0).uniform(0.2, 3, 60)
    ours = fd.FreeEnergyClassifier(MIXTURE, stock(), random_state=0).fit(X, y, weight)
    features = fd.FreeEnergyFeatures(MIXTURE, random_state=0).fit_transform(X, y, sample_weight=weight)
    by_hand = stock().fit(features, y, logisticregression__sample_weight=weight)
    np.testing.assert_allclose(ours.predict_proba(X), by_hand.predict_proba(features))
    assert not hasattr(fd.FreeEnergyClassifier(MIXTURE, SVC()), "predict_proba")


def test_generative_size_gives_the_models_and_the_classifier_different_samples():
    X, y = blobs(60)
    split = fd.FreeEnergyClassifier(GAUSSIAN, KNeighborsClassifier(1), 0.25, smoothing=0, random_state=0).fit(X, y)
    unseen = split.classifier_.kneighbors(split.features_.transform(X))[0][:, 0] > 1e-5
    for label, fit in zip(split.classes_, split.models_, strict=True):
        assert np.sum(unseen & (y == label)) == 5
        np.testing.assert_allclose(fit.params["mean"][0], X[unseen & (y == label)].mean(axis=0))
    assert split.set_params(classifier=None, generative_size=0.5).fit(X, y).score(X, y) > 0.6


def test_a_class_with_one_sample():
    X, y = blobs(60)
    X[0], y[0] = 25, "one"
    probabilities = fd.FreeEnergyClassifier(MIXTURE, random_state=0).fit(X, y).predict_proba(X)
    assert probabilities[0].argmax() == 3
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_sparse_counts_with_an_empty_document():
    random = np.random.default_rng(0)
    y = np.arange(40) % 2
    counts = random.poisson(3 * random.dirichlet(np.ones(12), 2)[y] * 12)
    counts[5] = 0
    classifier = fd.FreeEnergyClassifier(plsa(2), max_iter=20, random_state=0).fit(sparse.csr_array(counts), y)
    features = classifier.features_.transform(sparse.csr_array(counts))
    assert not features[5].any()
    per_word = classifier.models_[0].free_energy(sparse.csr_array(counts)) / np.maximum(counts.sum(axis=1), 1)
    np.testing.assert_allclose(features[:, : features.shape[1] // 2].sum(axis=1), per_word)
    assert classifier.score(sparse.csr_array(counts), y) > 0.9


@fd.model()
def survey():
    colour = fd.observe("colour", Categorical(fd.param("share", (fd.size("colour"),), simplex)))
    mean = fd.param("mean", (fd.size("colour"),))
    fd.observe("height", Normal(mean[colour], fd.param("scale", (), positive)))


def test_dicts_records_and_frames_agree_and_classes_share_categories():
    y = np.arange(30) % 2
    colours = np.where(np.arange(30) % 3 == 0, "red", np.where(y, "blue", "green"))
    frame = pd.DataFrame({"colour": colours, "height": y + np.random.default_rng(0).normal(size=30)})
    classifier = fd.FreeEnergyClassifier(survey(), random_state=0)
    expected = classifier.fit(frame, y).predict_proba(frame[["height", "colour"]])
    assert list(classifier.feature_names_in_) == ["colour", "height"]
    assert np.all(expected.argmax(axis=1)[colours != "red"] == y[colours != "red"])
    for X in (frame.to_dict("list"), frame.to_dict("records")):
        np.testing.assert_allclose(classifier.fit(X, y).predict_proba(X), expected, atol=1e-6)


def test_nested_parameters_replace_the_model():
    original = fd.FreeEnergyClassifier(HMM, LogisticRegression())
    changed = clone(original).set_params(model__states=5, classifier__C=3)
    assert (changed.model, changed.classifier.C) == (gaussian_hmm(5), 3)
    assert (original.get_params()["model__states"], HMM.arguments["states"]) == (2, 2)
    assert changed.set_params(model__components=4, model=MIXTURE).model == gaussian_mixture(4)
    with pytest.raises((TypeError, ValueError), match="colours"):
        changed.set_params(model__colours=3)


def test_memory_fits_each_model_once(tmp_path, monkeypatch):
    calls, fit_groups = [], Model.fit_groups
    monkeypatch.setattr(Model, "fit_groups", lambda *a, **k: calls.append(a[0]) or fit_groups(*a, **k))
    classifier = fd.FreeEnergyClassifier(MIXTURE, stock(), random_state=0, memory=str(tmp_path))
    grid = {"model__components": [1, 2], "granularity": ["total", "state"]}
    GridSearchCV(classifier, grid, cv=2, error_score="raise").fit(*blobs(120))
    assert sorted(model.arguments["components"] for model in calls[:4]) == [1, 1, 2, 2]
    assert len(calls) == 5  # The last is the refit.


def test_memory_tells_apart_local_models_of_one_name_and_source(tmp_path, monkeypatch):
    def with_scale(scale):
        @fd.model()
        def local():
            fd.observe("x", Normal(fd.param("mean", ()), scale))

        return fd.FreeEnergyFeatures(local(), "total", per_class=False, memory=str(tmp_path))

    X = np.array([-1.0, 1.0])
    narrow, wide = with_scale(1.0), with_scale(2.0)
    first = narrow.fit_transform(X)
    np.testing.assert_allclose(wide.fit_transform(X) - first, np.log(2) - 3 / 8)
    monkeypatch.delattr(Model, "fit_groups")
    np.testing.assert_allclose(narrow.fit_transform(X), first)


def test_a_search_in_two_processes_finds_the_states_and_pickles():
    X, y = sequences(48)
    search = GridSearchCV(fd.GenerativeClassifier(HMM, random_state=0), {"model__states": [1, 2]}, cv=2, n_jobs=2)
    scores = search.fit(X, y).cv_results_["mean_test_score"]
    assert scores[0] < 0.8 < 0.9 < scores[1]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict_proba(X), search.predict_proba(X))


@pytest.mark.parametrize(
    ("parameters", "arguments", "error", "message"),
    [
        ({"model": gaussian_mixture}, {}, DeclarationError, "Call the function"),
        ({}, {"y": None}, DataError, "each sample's class"),
        ({}, {"y": ["a", "b"]}, DataError, "60 samples but y has 2"),
        ({}, {"y": np.array(["a", None] * 30)}, DataError, r"None \(sample 1\)"),
        ({}, {"sample_weight": np.r_[1, -1, np.ones(58)]}, DataError, "-1.0 for sample 1"),
        ({}, {"sample_weight": np.arange(60) % 3}, DataError, "class 'ant' has weight 0"),
        ({"classifier": KNeighborsClassifier()}, {"sample_weight": np.ones(60)}, ValueError, "takes no sample_weight"),
        ({"generative_size": 1}, {}, ValueError, "between 0 and 1"),
        ({"generative_size": 0.5}, {"y": ["a"] + ["b"] * 59}, DataError, "Class 'a' has 1 sample"),
        ({"power": 0}, {}, ValueError, "power must be"),
        ({"normalize": "l2"}, {}, ValueError, "l2=True"),
    ],
)
def test_mistakes_are_named(parameters, arguments, error, message):
    X, y = blobs(60)
    with pytest.raises(error, match=message):
        fd.FreeEnergyClassifier(MIXTURE).set_params(**parameters).fit(X, **{"y": y} | arguments)
