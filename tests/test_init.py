"""What `init` holds beside plain parameters: zeros, which stay, and the values of latents."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Categorical, Dirichlet, Gamma, Poisson
from numpyro.distributions.constraints import positive, simplex, unit_interval

import fedecomp as fd


@fd.model()
def counts_and_flags(declared):
    weight = fd.param("weight", (3,), simplex, prior=Dirichlet(np.full(3, 2.0)) if declared else None)
    rate = fd.param("rate", (3,), positive, prior=Gamma(np.full(3, 2.0), 0.01) if declared else None)
    chance = fd.param("chance", (3,), unit_interval)
    z = fd.latent("z", Categorical(weight))
    fd.observe("count", Poisson(rate[z]))
    fd.observe("flag", Bernoulli(chance[z]))


@pytest.mark.parametrize("declared", [False, True])
def test_zeros_stay_under_any_prior(declared):
    """The flag tells the state, so the optimum is a matter of counting."""
    rng = np.random.default_rng(0)
    flag = np.arange(200) < 50
    X = {"count": flag * rng.poisson(4, 200), "flag": flag}
    init = {"weight": [0.5, 0.5, 0], "rate": [0, 1, 1], "chance": [0, 1, 0.5]}
    fitted = counts_and_flags(declared).fit(X, init=init)
    params = fitted.params
    assert_array_equal([params["weight"][2], params["rate"][0], *params["chance"][:2]], [0, 0, 0, 1])
    assert_allclose(params["weight"], np.array([150 + declared, 50 + declared, 0]) / (200 + 2 * declared), atol=1e-4)
    assert_allclose(params["rate"][1], (X["count"].sum() + declared) / 50, rtol=1e-3)
    assert abs(fitted.history[-1] - fitted.free_energy(X).sum()) < 30
