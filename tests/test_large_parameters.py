"""Regressions and covariances on both sides of the sizes at which the M-step changes its method or refuses."""

import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Normal

import fedecomp as fd
from fedecomp import models
from fedecomp.api.schema import network_for
from fedecomp.learning.m_step.regression_blocks import find_blocks
from fedecomp.settings import engine_settings


@fd.model(data={"u": "input"})
def regression():
    fd.observe("y", Normal(fd.param("slope", fd.size("input"), prior=Normal(0.0, 1.0)) @ fd.given("u"), 1.0))


@pytest.mark.parametrize("inputs", [40, 41])
def test_a_regression_reaches_the_ridge_solution_by_either_method(inputs, monkeypatch):
    monkeypatch.setattr("fedecomp.learning.m_step.limits._HESSIAN_WORK", 40**3)
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(16, inputs)), rng.normal(size=16)
    fitted = fit(regression(), {"u": u, "y": y}, max_iter=1 if inputs == 40 else 10, tol=0, init={"slope": 0.0})
    assert_allclose(fitted.params["slope"], u.T @ np.linalg.solve(u @ u.T + np.eye(16), y), atol=1e-5)


def test_a_regression_past_the_limit_is_refused():
    with pytest.raises(fd.LimitError, match=f"Hessian has {650 * 651**2:,} cells"):
        models.autoregressive_hmm(1).fit(np.random.default_rng(0).normal(size=(2, 3, 650)))


def test_covariances_past_the_limit_are_refused():
    with pytest.raises(fd.LimitError, match="'covariance', of shape"):
        models.gaussian_mixture(27, "full").fit(np.random.default_rng(0).normal(size=(4, 800)))


@fd.model(data={"x": "channel"}, q=fd.mean_field())
def two_selections(mean):
    a, b = (fd.latent(name, Categorical(np.ones(3) / 3)) for name in "ab")
    fd.observe("x", Normal(mean(fd.param("table", (3, 4)), a, b), 1.0))


@pytest.mark.parametrize(
    ("mean", "blocks"),
    [
        (lambda table, a, b: table[a] + table[b], (4, 3)),
        (lambda table, a, b: table[a].cumsum(), (3, 4)),
        (lambda table, a, b: 2 * table[a], (12, 1)),
        (lambda table, a, b: table[a] - table[b, ::-1], (1, 12)),
    ],
)
def test_a_hessian_in_blocks_gives_the_least_squares_solution(mean, blocks):
    rng = np.random.default_rng(0)
    start, X = rng.normal(size=(3, 4)), rng.normal(size=(30, 4))
    known = two_selections(mean).with_params({"table": start})
    with engine_settings():
        assert find_blocks(network_for(known.state(X).schema.plan, {}, float), ["table"]).shape == blocks
    fitted = fit(two_selections(mean), X, init={"table": start}, max_iter=300, tol=1e-12)
    q, units = fitted.posterior(X), np.eye(12).reshape(12, 3, 4)
    design = np.array([[[mean(unit, a, b) for unit in units] for b in range(3)] for a in range(3)])
    residual = X[:, None, None] - np.einsum("abuc,u->abc", design, fitted.params["table"].ravel())
    assert_allclose(np.einsum("na,nb,nabc,abuc->u", q["a"], q["b"], residual, design), 0, atol=0.02)
