"""Groups count their samples, options are kept or refused, and results are values."""

import copy
import dataclasses
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedecomp as fd
from fedecomp import models
from fedecomp.learning.options import Options

POINTS = np.random.default_rng(0).normal(size=(60, 2)) + 3 * (np.arange(60) % 2)[:, None]
GAUSSIAN, MIXTURE = models.gaussian_mixture(1), models.gaussian_mixture(2)
BLOBS = {"weight": np.array([0.5, 0.5]), "mean": np.array([[0.0, 0.0], [3.0, 3.0]]), "scale": np.ones((2, 2))}
CHAIN = {"start": [0.6, 0.4], "transition": [[0.8, 0.2], [0.3, 0.7]], "emission": [[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]}


@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 2, 60)])
def test_a_group_is_what_it_indexes(weights):
    groups = [[0, 0, 0, 1], np.array([-1, 59, 3, -60]), np.arange(60) % 3 == 0, range(5, 9), slice(10, 20), (7, 2)]
    fits = GAUSSIAN.fit_groups(POINTS, groups, sample_weight=weights, smoothing=0, max_iter=2, tol=0)
    for group, fit in zip(groups, fits, strict=True):
        rows = np.arange(60)[list(group) if isinstance(group, tuple) else group]
        times = np.ones(len(rows)) if weights is None else weights[rows]
        mean = np.average(POINTS[rows], 0, times)
        assert_allclose(fit.params["mean"][0], mean, rtol=1e-9)
        assert_allclose(fit.params["scale"][0] ** 2, np.average((POINTS[rows] - mean) ** 2, 0, times), rtol=1e-9)
        assert_allclose(fit.history[-1], times @ fit.free_energy(POINTS[rows]), rtol=1e-9)


@pytest.mark.parametrize("group", [[60], [-61], [], [0.5], ["a"], [True, False], np.zeros(60, bool), 3, [[0, 1]], {1}])
def test_a_faulty_group_is_named(group):
    with pytest.raises(fd.DataError, match="Group 1"):
        GAUSSIAN.fit_groups(POINTS, [[0, 1], group])


def test_partial_fit_keeps_fixed_and_smoothing(tmp_path):
    options = {"init": BLOBS, "fixed": "mean", "smoothing": 5.0}
    fit = MIXTURE.fit(POINTS, max_iter=2, tol=0, **options)
    fit.save(tmp_path / "fit")
    for start in (
        fit,
        fd.load(tmp_path / "fit"),
        pickle.loads(pickle.dumps(fit)),
        MIXTURE.partial_fit(POINTS, **options),
    ):
        kept = start.partial_fit(POINTS[:20]).partial_fit(POINTS[20:])
        told = start.partial_fit(POINTS[:20], fixed="mean", smoothing=5.0)
        told = told.partial_fit(POINTS[20:], fixed="mean", smoothing=5.0)
        assert_array_equal(kept.params["mean"], BLOBS["mean"])
        assert_array_equal(kept.params["scale"], told.params["scale"])
    assert (fit.partial_fit(POINTS, fixed=()).params["mean"] != BLOBS["mean"]).all()
    assert (fit.partial_fit(POINTS, smoothing=0).params["scale"] != fit.partial_fit(POINTS).params["scale"]).all()


@pytest.mark.parametrize("option", [{"checkpoint": "path"}, {"max_iter": 3}, {"tol": 0}, {"n_init": 2}, {"typo": 1}])
def test_options_that_do_not_apply_are_refused(option):
    known = MIXTURE.with_params(BLOBS)
    for call, first in ((MIXTURE.partial_fit, POINTS), (known.partial_fit, POINTS), (MIXTURE.with_params, BLOBS)):
        with pytest.raises(TypeError, match=f"no option {next(iter(option))!r}"):
            call(first, **option)


def keyword_defaults(call):
    parameters = inspect.signature(call).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def test_signatures_show_the_options_with_their_defaults():
    defaults = dataclasses.asdict(Options())
    assert keyword_defaults(fd.Model.fit) == keyword_defaults(fd.Model.fit_groups) == defaults
    for call in (fd.Model.partial_fit, fd.Model.with_params):
        assert keyword_defaults(call).items() <= defaults.items()
    of_features = fd.FreeEnergyFeatures(MIXTURE).get_params(deep=False)
    for call, set_by_the_call in (
        (fd.compare_granularities, {"model", "granularity"}),
        (fd.choose_granularity, {"model", "granularity", "keep", "power", "l2"}),
    ):
        shown = keyword_defaults(call)
        assert all(shown[name] == of_features[name] for name in of_features.keys() - set_by_the_call)


def test_a_misspelt_option_is_answered_with_the_right_ones():
    with pytest.raises(TypeError, match=r"no option 'maxiter' in fit\. Its options are max_iter, tol, "):
        MIXTURE.fit(POINTS, maxiter=3)


def test_a_fit_that_is_dropped_takes_its_state_along():
    known = MIXTURE.with_params(BLOBS)
    known.free_energy(POINTS)
    state = weakref.ref(known.state())
    assert state() is known.state(POINTS[:3])
    del known
    gc.collect()
    assert state() is None


def test_the_first_batch_settles_known_parameters():
    known, words = models.categorical_hmm(2).with_params(CHAIN), ["abc", "cb", "c"]
    streamed = known.free_energy(fd.batches([words[:1], words[1:]]))
    assert known.categories == {"x": ("a", "b", "c")}
    assert_allclose(streamed, known.model.with_params(CHAIN).free_energy(words), rtol=1e-12)


def test_options_of_a_start_are_refused_later():
    for option in ({"dtype": "float32"}, {"init": BLOBS}, {"random_state": 0}, {"infer_tol": 1e-3}):
        with pytest.raises(TypeError, match=r"in Fitted\.partial_fit"):
            MIXTURE.with_params(BLOBS).partial_fit(POINTS, **option)
    with pytest.raises(TypeError, match="'smoothing' in with_params"):
        MIXTURE.with_params(BLOBS, smoothing=1)


def test_known_parameters_keep_their_labels_and_options_when_copied():
    known = models.categorical_hmm(2).with_params(CHAIN, dtype=np.float32)
    unused = pickle.loads(pickle.dumps(known))
    known.free_energy(["abc"])
    expected = -np.log(np.dot(CHAIN["start"], np.array(CHAIN["emission"])[:, 2]))
    for twin in (pickle.loads(pickle.dumps(known)), copy.deepcopy(known)):
        assert twin.free_energy(["c"]).dtype == np.float32
        assert_allclose(twin.free_energy(["c"]), [expected], rtol=1e-6)
    assert set(twin.sample(30, sizes={"time": 4}, random_state=0)["x"].ravel()) == set("abc")
    assert_allclose(unused.free_energy(["xyz"]), known.free_energy(["abc"]))


def test_changing_an_argument_or_a_result_changes_no_fit():
    given = copy.deepcopy(BLOBS)
    known, fit = MIXTURE.with_params(given), MIXTURE.fit(POINTS, init=given, fixed="mean", max_iter=2, tol=0)
    given["mean"] += 1
    for each in (known, fit):
        each.params["mean"][:] = 7
        each.history[:] = 7
        assert_array_equal(each.params["mean"], BLOBS["mean"])
        assert 7 not in each.history
    bayesian = MIXTURE.with_q(fd.posterior("weight")).fit(POINTS, max_iter=2, tol=0)
    first, second = (bayesian.param_posteriors["weight"].concentration for _ in range(2))
    assert not np.shares_memory(first, second)
