"""The estimators under scikit-learn's conventions: metadata routing, feature names, and tables of any library."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fedecomp.models import gaussian_mixture
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from tasks import blobs

import fedecomp as fd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
GAUSSIAN = gaussian_mixture(1)
TRANSFORMERS = [fd.FreeEnergyFeatures, fd.FisherFeatures, fd.TOPFeatures]
CLASSIFIERS = [fd.GenerativeClassifier, fd.FreeEnergyClassifier]
X, Y = blobs(60)
WEIGHT = np.random.default_rng(0).uniform(0.1, 4, 60)
COLUMNS = dict(zip("abc", X.T, strict=True))
GRID = {"C": [0.01, 1]}


@pytest.fixture
def routing():
    with config_context(enable_metadata_routing=True):
        yield


def weighted_features():
    return fd.FreeEnergyFeatures(GAUSSIAN).fit(X, Y, WEIGHT).transform(X)


def output(estimator, X):
    return estimator.predict_proba(X) if hasattr(estimator, "predict_proba") else estimator.transform(X)


@pytest.mark.parametrize(
    ("classifier", "keyword"),
    [
        (GridSearchCV(LogisticRegression(), GRID, cv=2), "sample_weight"),
        (RFE(LogisticRegression()), "sample_weight"),
        (VotingClassifier([("one", LogisticRegression())], voting="soft"), "sample_weight"),
        (
            GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {"logisticregression__C": [1]}, cv=2),
            "logisticregression__sample_weight",
        ),
        (
            make_pipeline(StandardScaler(), GridSearchCV(LogisticRegression(), GRID, cv=2)),
            "gridsearchcv__sample_weight",
        ),
        (
            GridSearchCV(
                Pipeline([("last", "passthrough")]), {"last": [LogisticRegression()]}, cv=2, scoring="accuracy"
            ),
            "last__sample_weight",
        ),
    ],
)
def test_weights_reach_a_wrapped_classifier(classifier, keyword):
    ours = fd.FreeEnergyClassifier(GAUSSIAN, classifier).fit(X, Y, WEIGHT)
    features = weighted_features()
    by_hand = clone(classifier).fit(features, Y, **{keyword: WEIGHT})
    np.testing.assert_allclose(ours.predict_proba(X), by_hand.predict_proba(features))


@pytest.mark.parametrize("scaler_is_weighted", [False, True])
def test_a_pipeline_as_classifier_gets_the_weights_that_it_requests(routing, scaler_is_weighted):
    scaler = StandardScaler().set_fit_request(sample_weight=scaler_is_weighted)
    pipeline = make_pipeline(scaler, LogisticRegression().set_fit_request(sample_weight=True))
    ours = fd.FreeEnergyClassifier(GAUSSIAN, pipeline).fit(X, Y, WEIGHT)
    features = weighted_features()
    by_hand = clone(pipeline).fit(features, Y, sample_weight=WEIGHT)
    np.testing.assert_allclose(ours.predict_proba(X), by_hand.predict_proba(features))
    undecided = StandardScaler().set_fit_request(sample_weight=None)
    with pytest.raises(UnsetMetadataPassedError, match="StandardScaler"):
        ours.set_params(classifier__standardscaler=undecided).fit(X, Y, WEIGHT)


@pytest.mark.parametrize(("request_", "weight"), [(None, WEIGHT), (True, WEIGHT), (False, None)])
def test_a_plain_classifier_gets_the_weights_unless_it_refuses_them(routing, request_, weight):
    classifier = GaussianNB().set_fit_request(sample_weight=request_)
    ours = fd.FreeEnergyClassifier(GAUSSIAN, classifier).fit(X, Y, WEIGHT)
    features = weighted_features()
    by_hand = GaussianNB().fit(features, Y, weight)
    np.testing.assert_allclose(ours.predict_proba(X), by_hand.predict_proba(features))
    assert ours.classifier_.get_metadata_routing().fit.requests["sample_weight"] is request_


def test_groups_reach_a_search_through_a_pipeline_and_lose_the_rows_of_weight_zero(routing):
    inner = LogisticRegression().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
    search = GridSearchCV(inner, GRID, cv=GroupKFold(2))
    groups, weight = np.arange(60) // 7, np.where(np.arange(60) < 5, 0, WEIGHT)
    ours = fd.FreeEnergyClassifier(GAUSSIAN, search).set_fit_request(sample_weight=True)
    make_pipeline(ours).fit(X, Y, sample_weight=weight, groups=groups)
    by_hand = clone(search).fit(ours.features_.transform(X[5:]), Y[5:], sample_weight=weight[5:], groups=groups[5:])
    np.testing.assert_allclose(ours.classifier_.cv_results_["mean_test_score"], by_hand.cv_results_["mean_test_score"])
    with pytest.raises(TypeError, match="grops"):
        ours.fit(X, Y, grops=groups)


def test_other_metadata_needs_routing():
    with pytest.raises(TypeError, match="enable_metadata_routing"):
        fd.FreeEnergyClassifier(GAUSSIAN).fit(X, Y, groups=np.arange(60))


@pytest.mark.parametrize("kind", [*TRANSFORMERS, *CLASSIFIERS])
@pytest.mark.parametrize(("request_", "weight"), [(True, WEIGHT), (False, None)])
def test_a_step_of_a_weighted_search_gets_the_weights_that_it_requests(routing, kind, request_, weight):
    step = kind(GAUSSIAN, random_state=0).set_fit_request(sample_weight=request_)
    last = step if kind in CLASSIFIERS else LogisticRegression().set_fit_request(sample_weight=True)
    steps = [last] if last is step else [step, last]
    last.set_score_request(sample_weight=True)
    search = GridSearchCV(make_pipeline(*steps), {}, cv=[(np.arange(60), np.arange(60))], error_score="raise")
    fitted = search.fit(X, Y, sample_weight=WEIGHT).best_estimator_[0]
    np.testing.assert_allclose(output(fitted, X), output(kind(GAUSSIAN, random_state=0).fit(X, Y, weight), X))


@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize(
    "check",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
    ],
)
def test_scikit_learn_check_of_names_and_outputs(kind, check):
    getattr(estimator_checks, check)(kind.__name__, kind(GAUSSIAN))


def test_a_table_written_as_a_list_of_rows_has_a_width():
    features = fd.FreeEnergyFeatures(GAUSSIAN).fit(X.tolist(), Y)
    assert features.n_features_in_ == 3
    with pytest.raises(ValueError, match="should have length equal"):
        features.get_feature_names_out(["a", "b"])


@pytest.mark.parametrize("kind", [*TRANSFORMERS, *CLASSIFIERS])
@pytest.mark.parametrize(
    ("table", "column"), [(pd.DataFrame, pd.Series), (pl.DataFrame, pl.Series), (pa.table, pa.array)]
)
def test_tables_targets_and_weights_of_any_library(kind, table, column):
    expected = output(kind(GAUSSIAN, random_state=0).fit(X, Y, WEIGHT), X)
    estimator = kind(GAUSSIAN, random_state=0).fit(table(COLUMNS), column(Y), column(WEIGHT))
    assert (list(estimator.feature_names_in_), estimator.n_features_in_) == (["a", "b", "c"], 3)
    np.testing.assert_allclose(output(estimator, table({name: COLUMNS[name] for name in "cab"})), expected)
    with pytest.raises(fd.DataError, match="'c'"):
        output(estimator, table(dict(zip("abd", X.T, strict=True))))
    if hasattr(estimator, "classes_"):
        with pytest.raises(fd.DataError, match="sample 1"):
            estimator.fit(table(COLUMNS), column(["ant", None] * 30))
    assert not hasattr(estimator.fit(X, Y), "feature_names_in_")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_global_output_setting_leaves_predictions_as_they_are(library):
    classifier = fd.FreeEnergyClassifier(GAUSSIAN, random_state=0)
    expected = classifier.fit(X, Y).predict_proba(X)
    with config_context(transform_output=library):
        np.testing.assert_allclose(classifier.fit(X, Y).predict_proba(X), expected)
