"""Regressions and covariances on both sides of the sizes at which the M-step changes its method or refuses."""

import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions import Normal

import fedecomp as fd
from fedecomp import models


@fd.model(data={"u": "input"})
def regression():
    fd.observe("y", Normal(fd.param("slope", fd.size("input"), prior=Normal(0.0, 1.0)) @ fd.given("u"), 1.0))


@pytest.mark.parametrize("inputs", [40, 41])
def test_a_regression_reaches_the_ridge_solution_by_either_method(inputs, monkeypatch):
    monkeypatch.setattr("fedecomp.learning.regression._HESSIAN_CELLS", 40**2)
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(16, inputs)), rng.normal(size=16)
    fitted = fit(regression(), {"u": u, "y": y}, max_iter=1 if inputs == 40 else 10, tol=0, init={"slope": 0.0})
    assert_allclose(fitted.params["slope"], u.T @ np.linalg.solve(u @ u.T + np.eye(16), y), atol=1e-6)


def test_covariances_past_the_limit_are_refused():
    with pytest.raises(fd.LimitError, match="'covariance', of shape"):
        models.gaussian_mixture(27, "full").fit(np.random.default_rng(0).normal(size=(4, 800)))
