"""Accelerated EM reaches optima that plain EM crawls toward, along one path however it is run."""

import jax
import numpy as np
import pytest
from cases import CASES
from checks import assert_same_params, covariances, fit, simplex
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Normal, constraints
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer
from stepping import count_steps, on_executor

import fedecomp as fd
from fedecomp import models
from fedecomp.families import support_of
from fedecomp.learning import acceleration
from fedecomp.settings import engine_settings

rng = np.random.default_rng(0)
ONE_START = {"n_init": 1, "smoothing": 0}


@fd.model(data={"y": "visit"})
def random_intercepts():
    level = fd.param("level", ())
    own = fd.latent("own", Normal(0.0, fd.param("between", (), constraints.positive)))
    within = fd.param("within", (), constraints.positive)
    with fd.plate("visit"):
        fd.observe("y", Normal(level + own, within))


@fd.model(data={"x": "time"}, q=fd.mean_field(fd.chain("h")))
def local_level():
    step, noise = fd.param("step", (), constraints.positive), fd.param("noise", (), constraints.positive)
    with fd.plate("time"):
        h = fd.latent("h", Normal(0.0, 10.0), then=lambda last: Normal(last.h, step))
        fd.observe("x", Normal(h, noise))


def test_factors_far_above_the_noise_reach_the_closed_form():
    X = load_breast_cancer().data
    variances = np.linalg.eigvalsh(np.cov(X.T, bias=True))[::-1]
    logs = np.log(variances[:3]).sum() + 27 * np.log(variances[3:].mean())
    best = len(X) / 2 * (logs + 30 * np.log(2 * np.pi * np.e))
    start = {"loading": X.std(0)[:, None] * rng.normal(size=(30, 3)), "mean": X.mean(0), "scale": 10.0}
    fitted = fit(models.ppca(3), X, init=start, **ONE_START)
    assert fitted.converged and abs(fitted.history[-1] - best) < 0.1
    assert fit(models.ppca(3), X, init=start, tol=0, max_iter=2 * fitted.n_iter, **ONE_START).history[-1] > best + 20


def test_random_intercepts_reach_the_analysis_of_variance():
    y = 250 + 30 * rng.normal(size=(20, 1)) + rng.normal(size=(20, 8))
    within = y.var(1, ddof=1).mean()
    fitted = fit(random_intercepts(), y, init={"level": 200.0, "between": 60.0, "within": 2.0}, tol=1e-6, **ONE_START)
    expected = {"level": y.mean(), "within": within**0.5, "between": (y.mean(1).var() - within / 8) ** 0.5}
    assert fitted.converged and fitted.n_iter < 100
    assert_same_params(fitted.params, expected, rtol=1e-3)


def test_a_faint_level_reaches_the_dense_likelihoods_optimum():
    x, steps = np.cumsum(0.05 * rng.normal(size=100)) + rng.normal(size=100), np.arange(100)

    def energy(logs):
        step, noise = np.exp(2 * logs)
        return -multivariate_normal.logpdf(x, cov=100 + step * np.minimum.outer(steps, steps) + noise * np.eye(100))

    fitted = fit(local_level(), x[None], **ONE_START)
    assert fitted.converged and fitted.n_iter < 50
    assert_allclose(fitted.history[-1], minimize(energy, [-3.0, 0.0]).fun, atol=0.005)


def test_a_plateau_is_not_taken_for_the_end():
    """Two equal components are a saddle. Beside it, a plain step gains under a millionth of a nat for each sample."""
    case = CASES["gaussian_mixture"]
    X = case.train["x"]
    start = {"weight": np.full(3, 1 / 3), "scale": np.tile(X.std(0), (3, 1))}
    start["mean"] = X.mean(0) + 1e-4 * rng.normal(size=(3, 2))
    plain, fitted = fit(case.model, X, init=start, tol=0, max_iter=4), fit(case.model, X, init=start)
    assert plain.history[0] - plain.history[-1] < 1e-6 * len(X)
    assert fitted.converged and fitted.history[-1] < plain.history[-1] - 100


def test_a_start_exactly_on_a_saddle_is_left():
    case = CASES["gaussian_mixture"]
    X = case.train["x"]
    start = {"weight": np.full(3, 1 / 3), "scale": np.tile(X.std(0), (3, 1)), "mean": np.tile(X.mean(0), (3, 1))}
    plain, fitted = fit(case.model, X, init=start, tol=0, max_iter=4), fit(case.model, X, init=start)
    assert fitted.converged and fitted.history[-1] < plain.history[-1] - 100


def test_a_knot_is_found_among_calendar_years():
    @fd.model()
    def hinge():
        level, slope, knot = (fd.param(name, ()) for name in ("level", "slope", "knot"))
        fd.observe("y", Normal(level + slope * jax.numpy.maximum(fd.given("year") - knot, 0), 1.0))

    year = np.arange(1900.0, 2000.0)
    y = 3 + 0.5 * np.maximum(year - 1970, 0) + rng.normal(size=100)
    assert abs(fit(hinge(), {"year": year, "y": y}, n_init=1).params["knot"] - 1970) < 3


@pytest.mark.parametrize("name", ["plsa", "lda"])
def test_momentum_takes_topics_further_than_twice_the_plain_steps(name):
    case = CASES[name]
    start = {"words": 0.1 * case.params["words"] + 0.9 / 9}
    fitted = fit(case.model, case.train, init=start, max_iter=20)
    assert fitted.history[-1] < fit(case.model, case.train, init=start, tol=0, max_iter=40).history[-1]


def test_a_factorised_q_that_has_converged_gains_nothing_by_starting_afresh():
    rng, model = np.random.default_rng(3), CASES["plsa"].model
    counts = np.array([rng.multinomial(40, p) for p in simplex(rng, 64, 3, concentration=1) @ simplex(rng, 3, 9)])
    for seed in range(5):
        fitted = fit(model, counts, n_init=1, random_state=seed)
        further = fit(model, counts, init=fitted.params, tol=0)
        assert fitted.converged and further.history[-1] > fitted.history[-1] - 0.5


@pytest.mark.parametrize("name", ["categorical_hmm", "bayesian_gaussian_mixture", "lda", "input_output_hmm"])
def test_the_loop_and_the_executor_take_the_same_steps(name, monkeypatch):
    case = CASES[name]
    options = [{"tol": 0, "max_iter": 70}, {"tol": 1e-9, "max_iter": 7, "n_init": 1}]
    looped = [fit(case.model, case.train, **each) for each in options]
    on_executor(monkeypatch)
    for each, expected in zip(options, looped, strict=True):
        assert_allclose(fit(case.model, case.train, **each).history, expected.history, rtol=1e-7)


@pytest.mark.parametrize("name", ["linear_dynamical_system", "lda"])
def test_an_accelerated_fit_resumes_on_its_path(name, tmp_path, monkeypatch):
    case, options = CASES[name], {"max_iter": 14, "tol": 1e-9, "n_init": 1}
    whole, steps = fit(case.model, case.train, **options), count_steps(monkeypatch, interrupt_at=8)
    with pytest.raises(KeyboardInterrupt):
        fit(case.model, case.train, checkpoint=tmp_path / "fit", **options)
    resumed = fit(case.model, case.train, checkpoint=tmp_path / "fit", **options)
    assert len(steps) == 14
    assert_array_equal(resumed.history, whole.history)


def test_many_parameters_reach_the_same_optimum_by_momentum(monkeypatch):
    X = rng.normal(size=(300, 1)) + 2.5 * (np.arange(300) % 2)[:, None]
    expected = fit(models.gaussian_mixture(2), X, tol=0, max_iter=2000)
    monkeypatch.setattr(acceleration, "_MOST_PARAMETERS", 1)
    fitted = fit(models.gaussian_mixture(2), X, n_init=1, dtype="float32")
    assert fitted.converged and fitted.n_iter < 100
    assert_allclose(fitted.history[-1], expected.history[-1], atol=0.01)


def test_the_remembered_steps_give_the_inverse_of_their_triangle():
    hessian = covariances(rng, 5)
    with engine_settings():
        remember = jax.jit(acceleration._remember)
        pace = acceleration._Secants(np.zeros((3, 5)), np.zeros((3, 3, 5)), np.zeros((3, 3)), np.zeros(3), 0, 0, 0)
        for position in rng.normal(size=(7, 5)):
            pace = jax.device_get(remember(pace, np.stack([position, hessian @ position, position / 2])))
    moves = pace.changes[0]
    assert_allclose(pace.inverse, np.linalg.inv(np.triu(moves @ hessian @ moves.T)), atol=1e-12)


@pytest.mark.parametrize(
    ("constraint", "value"),
    [
        (constraints.positive, np.array([0.0, 1e-9, 3.0])),
        (constraints.unit_interval, np.array([0.0, 0.3, 1.0])),
        (constraints.simplex, np.array([[0.0, 0.3, 0.7], [0.2, 0.3, 0.5]])),
        (constraints.positive_definite, covariances(rng, 2, 3)),
        (constraints.lower_cholesky, np.linalg.cholesky(covariances(rng, 3))),
        (constraints.greater_than(2.0), np.array([2.5, 40.0])),
        (constraints.ordered_vector, np.array([-1.0, 0.0, 4.0])),
    ],
)
def test_coordinates_stay_in_the_support_and_keep_its_zeros(constraint, value):
    support, shape = support_of(constraint), support_of(constraint).coordinate_shape(value.shape)

    def there_and_back(step):
        return support.at_coordinates(support.coordinates(value) + step, value)

    with engine_settings():
        same, moved = np.asarray(jax.jit(jax.vmap(there_and_back))(np.stack([np.zeros(shape), rng.normal(size=shape)])))
        assert np.all(support.admits(moved)) and not np.allclose(moved, value)
    assert_allclose(same, value, atol=1e-14)
    assert constraint is constraints.ordered_vector or not moved[value == 0].any()
