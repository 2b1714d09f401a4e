"""The options of `fit`, and what a fit can do besides terms."""

import numpy as np
import pytest
from cases import CASES, rows
from checks import assert_same_params, fit, simplex
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Categorical, Normal, constraints
from oracles import forward_gaussian
from scipy import sparse
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from stepping import count_steps

import fedecomp as fd
from fedecomp import models
from fedecomp.api import decompose_all, free_energy_all

HMM, MIXTURE = CASES["gaussian_hmm"], CASES["gaussian_mixture"]
FORWARD = np.eye(3, dtype=bool) | np.eye(3, k=1, dtype=bool)


@fd.model(data={"x": "time"})
def left_to_right():
    start = fd.param("start", (3,), constraints.simplex, mask=FORWARD[:, 0])
    transition = fd.param("transition", (3, 3), constraints.simplex, mask=FORWARD)
    level = fd.param("level", (3,), init=np.array([-1.0, 0.0, 1.0]))
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        fd.observe("x", Normal(level[z], 0.5))


def test_a_mask_holds_entries_at_zero():
    X = np.repeat([-3.0, 0.0, 3.0], 4) + np.random.default_rng(0).normal(0, 0.3, (40, 12))
    fitted = fit(left_to_right(), X)
    assert_array_equal(fitted.params["transition"][~FORWARD], 0)
    assert_allclose(fitted.params["start"], [1, 0, 0], atol=1e-15)
    assert_allclose(fitted.params["transition"], [[0.75, 0.25, 0], [0, 0.75, 0.25], [0, 0, 1]], atol=1e-3)
    assert np.isfinite(fitted.decompose(X[:, ::-1], "configuration").values).all()


def test_fixed_parameters_keep_their_start_and_the_rest_fit_around_them():
    init = MIXTURE.params | {"mean": MIXTURE.params["mean"] + 0.3}
    fitted = fit(MIXTURE.model, MIXTURE.train, init=init, fixed=("mean",), smoothing=0, max_iter=1, tol=0)
    assert_allclose(fitted.params["mean"], init["mean"], rtol=1e-14)
    q = MIXTURE.model.with_params(init).posterior(MIXTURE.train)["z"]
    squares = np.einsum("nk,nkc->kc", q, (MIXTURE.train["x"][:, None] - init["mean"]) ** 2)
    assert_allclose(fitted.params["scale"], np.sqrt(squares / q.sum(0)[:, None]), rtol=1e-9)


def test_history_belongs_to_the_best_of_several_starts():
    X = np.random.default_rng(0).normal(size=(256, 2))
    best = fit(MIXTURE.model, X, n_init=10, smoothing=0, max_iter=10, tol=0)
    assert_allclose(best.history[-1], best.free_energy(X).sum(), rtol=1e-10)
    singles = [fit(MIXTURE.model, X, smoothing=0, max_iter=10, tol=0, random_state=s).history[-1] for s in range(9)]
    assert best.history[-1] <= np.median(singles)


def test_running_out_of_steps_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fitted = HMM.model.fit(HMM.train, max_iter=2, tol=1e-12, random_state=0)
    assert not fitted.converged
    assert fitted.n_iter == 2


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_convergence_stops_early_and_quietly():
    fitted = HMM.model.fit(HMM.train, random_state=0)
    assert fitted.converged
    assert fitted.n_iter < 100


@pytest.mark.parametrize("name", ["gaussian_hmm", "gaussian_mixture-full", "lda"])
def test_single_precision_follows_double(name):
    case = CASES[name]
    options = {"init": case.params, "max_iter": 5, "tol": 0}
    single, double = fit(case.model, case.train, dtype="float32", **options), fit(case.model, case.train, **options)
    assert_same_params(single.params, double.params, rtol=2e-3, atol=1e-4)


def test_groups_are_fitted_as_if_alone():
    groups, options = [np.arange(20), np.arange(20, 64)], {"init": HMM.params, "smoothing": 0, "max_iter": 4, "tol": 0}
    fits = HMM.model.fit_groups(HMM.train, groups, **options)
    free_energies, terms = free_energy_all(fits, HMM.test), decompose_all(fits, HMM.test, "state", ())
    for k, (fitted, group) in enumerate(zip(fits, groups, strict=True)):
        assert_same_params(fitted.params, fit(HMM.model, rows(HMM.train, group), **options).params)
        assert_allclose(free_energies[:, k], [forward_gaussian(fitted.params, x) for x in HMM.test["x"]], rtol=1e-9)
        assert_allclose(terms[k].values, fitted.decompose(HMM.test, "state").values, rtol=1e-9, atol=1e-12)


def test_samples_follow_the_model():
    params = HMM.params | {"transition": simplex(np.random.default_rng(0), 3, 3)}
    known = HMM.model.with_params(params)
    drawn = known.sample(4000, sizes={"time": 6, "channel": 2}, random_state=0)
    z, x = drawn["z"], drawn["x"]
    assert (z.shape, x.shape) == ((4000, 6), (4000, 6, 2))
    assert_allclose(np.bincount(z[:, 0]) / 4000, params["start"], atol=0.03)
    pairs = np.bincount((3 * z[:, :-1] + z[:, 1:]).ravel()).reshape(3, 3)
    assert_allclose(pairs / pairs.sum(1, keepdims=True), params["transition"], atol=0.03)
    residuals = ((x - params["mean"][z]) / params["scale"][z]).reshape(4000, -1)
    assert_allclose(residuals.T @ residuals / 4000, np.eye(12), atol=0.08)
    assert_array_equal(known.sample(4000, sizes={"time": 6, "channel": 2}, random_state=0)["x"], x)


def test_samples_of_a_bag_are_counts():
    case = CASES["lda"]
    counts = case.truth.sample(2000, sizes=case.sizes, random_state=0)["word"]
    assert_array_equal(counts.sum(1), 40)
    assert_allclose(counts.mean(0) / 40, case.params["words"].mean(0), atol=0.01)


def test_lengths_count_the_elements_of_the_plates():
    assert_array_equal(HMM.fitted.lengths([np.zeros((length, 2)) for length in (3, 1, 7)]), [3, 1, 7])
    assert_array_equal(CASES["lda"].fitted.lengths(np.eye(9, dtype=int)[:2] * [[4], [6]]), [4, 6])
    assert_array_equal(CASES["pim"].fitted.lengths(CASES["pim"].test), 12)


def test_scores_are_the_gradient_of_the_log_likelihood():
    X = [x[:length] for x, length in zip(HMM.test["x"], (9, 1, 16), strict=False)]
    scores = HMM.truth.scores(X)
    assert {column.kind for column in scores.columns} == {"score"}
    logits = (np.log, lambda free: softmax(free, axis=-1))
    coordinates = {"start": logits, "transition": logits, "mean": (np.array, np.array), "scale": (np.log, np.exp)}
    for name, (free, constrain) in coordinates.items():
        point = free(HMM.params[name])
        steps = 1e-5 * np.eye(point.size).reshape(-1, *point.shape)
        up, down = (
            np.array([[forward_gaussian(HMM.params | {name: constrain(end)}, x) for end in ends] for x in X])
            for ends in (point + steps, point - steps)
        )
        chosen = [column.factor == name for column in scores.columns]
        assert_allclose(scores.values[:, chosen], (down - up) / 2e-5, atol=1e-6, err_msg=name)


def test_pooled_scores_are_those_of_each_run_alone():
    case = CASES["grid_mixture"]
    pooled = case.truth.scores(case.test, keep={"column": 2})
    for run, half in enumerate(np.split(case.test["x"], 2, axis=2)):
        chosen = [column.at["column"] == run for column in pooled.columns]
        assert_allclose(pooled.values[:, chosen], case.truth.scores(half).values, atol=1e-9)


def test_variational_bayes_prefers_the_true_number_of_components():
    X = CASES["bayesian_gaussian_mixture"].train
    few, right, many = (fit(models.bayesian_gaussian_mixture(k), X).history[-1] for k in (2, 3, 5))
    assert right < min(few, many)


@pytest.mark.parametrize("model", [models.plsa, models.lda])
def test_the_start_finds_the_topics_of_short_documents_over_many_words(model):
    """Two documents of one topic share a word or two, so clustering them as they are would be guesswork."""
    rng, topics = np.random.default_rng(0), np.arange(600) % 6
    words = np.where(rng.random((600, 30)) < 0.7, topics[:, None], rng.integers(6, size=(600, 30))) * 400
    cells = np.arange(600).repeat(30), (words + rng.integers(400, size=words.shape)).ravel()
    counts = sparse.coo_array((np.ones(words.size), cells), (600, 2400)).tocsr()
    shares = fit(model(6), counts, max_iter=2, tol=0).params["words"].reshape(6, 6, 400).sum(-1)
    assert sorted(shares.argmax(1)) == list(range(6)) and shares.max(1).min() > 0.6


def test_groups_that_are_fitted_side_by_side_stop_at_an_error(monkeypatch):
    X, steps = np.random.default_rng(0).normal(size=(240, 2)), count_steps(monkeypatch, interrupt_at=50)
    with pytest.raises(KeyboardInterrupt):
        models.gaussian_mixture(2).fit_groups(X, np.arange(240).reshape(12, 20), max_iter=50, tol=0)
    assert len(steps) < 300
