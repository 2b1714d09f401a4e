"""The search for parameters without a closed form: where it ends, and how many evaluations it takes."""

import functools

import jax
import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions import Bernoulli, Categorical, Normal, Pareto, TruncatedNormal, Uniform
from numpyro.distributions.constraints import positive
from scipy import optimize, stats
from scipy.special import expit, log_expit, log_softmax

import fedecomp as fd
from fedecomp.execution.compiler import Effort, options
from fedecomp.execution.executables import Compiled
from fedecomp.learning.m_step.quasi_newton import COARSE, QuasiNewton
from fedecomp.learning.m_step.walks import Walk
from fedecomp.settings import engine_settings
from fedecomp.tensors import LOG_ZERO

ADVANCE_WALK = Compiled(Walk.advance, options(Effort.LEAST))


@functools.cache
def rule_for(size):
    rule = QuasiNewton(size, np.dtype(float), COARSE)
    return rule, Compiled(rule.advance, options(Effort.LEAST))


def searches(losses, position):
    """One search on each loss, from where the last ended. It gives the last position, and each one's evaluations."""
    rule, advance = rule_for(len(position))
    memory, counts = rule.first_memory(), []
    with engine_settings(), np.errstate(all="ignore"):
        for loss in losses:
            search = rule.start(memory)
            counts.append(0)
            while search.goes_on:
                search = jax.device_get(advance(search, *loss(position + search.best.position + search.step)))
                counts[-1] += 1
            assert loss(position + search.best.position)[0] <= loss(position)[0] * (1 + 1e-14)
            position, memory = position + search.best.position, rule.memory(search)
    return position, counts


def logistic(u, y):
    def loss(w):
        logits = u @ w
        return -(y * log_expit(logits) + (1 - y) * log_expit(-logits)).sum(), u.T @ (expit(logits) - y)

    return loss


def least(loss, size):
    return optimize.minimize(loss, np.zeros(size), jac=True, method="L-BFGS-B", options={"ftol": 1e-14}).fun


def regressors(rng, size):
    """Correlated, after a column of ones."""
    u = rng.normal(size=(1500, size)) + 0.7 * rng.normal(size=(1500, 1))
    u[:, 0] = 1
    return u


@pytest.mark.parametrize(("size", "noise"), [(32, 0), (32, 0.3), (33, 0), (256, 0), (257, 0)])
def test_the_regressors_units_do_not_matter(size, noise):
    """With noise in the start, the logits are in the thousands."""
    rng = np.random.default_rng(0)
    u = regressors(rng, size)
    y = rng.random(len(u)) < expit(u @ rng.normal(size=size) / size**0.5 + u[:, 1])
    scaled = u * np.resize([1, 5, 1e4, 1e-3], size)
    if size <= 256:
        scaled[:, 1] += 2000
    position, _ = searches([logistic(scaled, y)] * 60, noise * rng.normal(size=size))
    assert logistic(scaled, y)(position)[0] < least(logistic(u, y), size) + 0.01


@pytest.mark.parametrize("size", [32, 33, 257])
def test_two_evaluations_follow_a_loss_that_drifts(size):
    rng = np.random.default_rng(1)
    u, first, last = regressors(rng, size), *rng.normal(size=(2, size)) / size**0.5
    losses = [logistic(u, expit(u @ (last + 0.3 * 0.8**step * first))) for step in range(30)]
    position, counts = searches(losses, np.zeros(size))
    survey, *others = sorted(counts[1:], reverse=True)
    assert survey < size + 15 and np.mean(others) < 2.3
    assert losses[-1](position)[0] < least(losses[-1], size) + 0.01


def test_no_step_drifts_along_a_direction_that_changes_nothing():
    rng = np.random.default_rng(2)
    u = regressors(rng, 8)
    y = np.exp(log_softmax(u @ rng.normal(size=(8, 4)), 1))

    def loss(w):
        log = log_softmax(u @ w.reshape(8, 4), 1)
        return -(y * log).sum(), (u.T @ (np.exp(log) - y)).ravel()

    position, _ = searches([loss] * 10, np.zeros(32))
    assert loss(position)[0] < -(y * np.log(y)).sum() + 1e-4
    assert np.abs(position.reshape(8, 4).mean(1)).max() < 3


def test_a_loss_with_kinks_and_no_curvature():
    x = np.random.default_rng(3).laplace(100, size=(201, 32))
    position, _ = searches([lambda m: (np.abs(x - m).sum(), np.sign(m - x).sum(0))] * 30, np.zeros(32))
    assert np.abs(x - position).sum() < np.abs(x - np.median(x, 0)).sum() + 1


@pytest.mark.parametrize("start", [(-1e4, 1e3), (0.0, 1.0)], ids=["inside", "outside"])
def test_walks_pin_both_ends_of_a_uniform(start):
    x = np.random.default_rng(6).uniform(-30, 200, 100)

    def loss(ends):
        inside, width = (ends[0] <= x) & (x <= ends[1]), max(ends[1] - ends[0], 1e-9)
        return np.where(inside, np.log(width), -LOG_ZERO).sum(), inside.sum() * np.array([-1, 1]) / width

    position = np.array(start)
    with engine_settings():
        for _ in range(2):
            walk = Walk.start(np.ones(2, bool), np.zeros(2))
            while walk.suspects.any():
                walk = jax.device_get(ADVANCE_WALK(walk, *loss(position + walk.best.position + walk.step), 1e-15))
            position = position + walk.best.position
    assert_allclose(position, [x.min(), x.max()], atol=1e-4)
    assert walk.pinned.all()


@fd.model()
def bounded():
    fd.observe("wait", TruncatedNormal(fd.param("location"), fd.param("spread", (), positive), low=0.0))
    fd.observe("size", Pareto(fd.param("least", (), positive), fd.param("alpha", (), positive)))
    fd.observe("place", Uniform(fd.param("low"), fd.param("high")))


POOR = {"location": 0.0, "spread": 1.0, "least": 0.01, "alpha": 0.1, "low": -1e3, "high": 1e4}


@pytest.mark.parametrize("init", [{}, POOR], ids=["own start", "poor start"])
def test_parameters_get_to_a_far_optimum_and_up_to_a_bound_of_the_support(init):
    rng = np.random.default_rng(4)
    wait = 100 * stats.truncnorm.rvs(-2, np.inf, 1, 0.5, 300, random_state=rng)
    X = {"wait": wait, "size": 0.2 * stats.pareto.rvs(2.6, size=300, random_state=rng)}
    X["place"] = rng.uniform(-30, 200, 300)
    params = fit(bounded(), X, init=init, smoothing=0).params

    def energy(p):
        return -stats.truncnorm.logpdf(wait, -p[0] / p[1], np.inf, *p).sum()

    expected = optimize.minimize(energy, [100, 50], method="Nelder-Mead").x
    assert_allclose([params["location"], params["spread"]], expected, rtol=1e-2)
    assert_allclose(params["alpha"], 1 / np.log(X["size"] / X["size"].min()).mean(), rtol=1e-2)
    ends = [X["size"].min(), X["place"].min(), X["place"].max()]
    assert_allclose([params["least"], params["low"], params["high"]], ends, rtol=1e-5)


@fd.model(data={"u": "input"})
def experts():
    u = fd.given("u")
    z = fd.latent("z", Categorical(logits=fd.param("gate", (2, 2)) @ u))
    fd.observe("x", Normal(2.0 * z, 1.0))
    fd.observe("y", Bernoulli(logits=fd.param("slope", (2, 2))[z] @ u))


def test_an_iteration_reads_a_stream_for_its_e_step_and_twice_more():
    rng = np.random.default_rng(5)
    u = rng.normal(size=(200, 2))
    z = rng.random(200) < expit(u[:, 0])
    X = {"u": u, "x": rng.normal(2.0 * z), "y": 1 * (rng.random(200) < expit(u[:, 1] * (2 * z - 1)))}

    def reads(steps):
        calls = []
        fit(experts(), fd.batches(lambda: calls.append(1) or [X]), max_iter=steps, tol=0)
        return len(calls)

    assert 10 < reads(11) - reads(1) <= 30
