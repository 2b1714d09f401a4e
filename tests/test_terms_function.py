"""`terms_function` gives what `decompose` gives, and its gradient agrees with finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import released
from numpy.testing import assert_allclose
from numpyro.distributions import Normal, Poisson
from released import FITS, Fit

import fedecomp as fd
from fedecomp import models


@fd.model(data={"x": "word"})
def lognormal_counts():
    level = fd.param("level", (fd.size("word"),))
    fd.observe("x", Poisson(jnp.exp(level + fd.latent("h", Normal(0.0, 0.5)))))


CASES = {
    "hmm with gaps": FITS["gaussian_hmm"],
    "kalman chain": FITS["linear_dynamical_system"],
    "lda": Fit(models.lda(2), released.COUNTS),
    "pim": FITS["pim"],
    "variational bayes": FITS["bayesian_gaussian_mixture"],
    "quadrature": Fit(lognormal_counts(), released.COUNTS),
}


def assert_gradient_is_the_slope(terms, params, size, rtol):
    """Along a random direction for each parameter, which keeps a matrix symmetric, and of a random sum of the terms."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=terms(params).shape)
    gradient = jax.jit(jax.grad(lambda params: (terms(params) * weights).sum()))(params)
    for name, value in params.items():
        shares = rng.normal(size=value.shape)
        if value.ndim > 1 and value.shape[-1] == value.shape[-2]:
            shares = shares + shares.swapaxes(-1, -2)
        step = size * value * shares
        rise = ((terms(params | {name: value + step}) - terms(params | {name: value - step})) * weights).sum()
        slope = (np.asarray(gradient[name]) * step).sum() / size
        assert_allclose(slope, rise / (2 * size), rtol=rtol, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    fitted, X = CASES[name].make(), CASES[name].X
    terms, expected = fitted.terms_function(X), fitted.decompose(X)
    assert list(terms.columns) == list(expected.columns)
    assert_allclose(terms(fitted.params), expected.values, rtol=1e-7, atol=1e-7)
    # Steps that compare free energies place Q to about 1e-8, which a short difference would magnify.
    size, rtol = (1e-3, 1e-3) if name == "quadrature" else (1e-6, 1e-5)
    with jax.enable_x64(True):
        assert_gradient_is_the_slope(terms, fitted.params, size, rtol)


def test_other_parameters_and_splits_without_float64():
    """The gradient of a mixture's F in a mean is the responsibility times (mean - x) / variance."""
    X, granularity = released.POINTS, {"x": ("z", "channel")}
    fitted = models.gaussian_mixture(2).fit(X, max_iter=2, tol=0, random_state=0)
    terms, mean = fitted.terms_function(X, granularity), fitted.params["mean"] + 0.5
    moved = fitted.model.with_params(fitted.params | {"mean": mean})
    assert_allclose(terms({"mean": mean}), moved.decompose(X, granularity).values, rtol=1e-10, atol=1e-12)
    both = jax.jit(jax.vmap(lambda mean: terms({"mean": mean})))(np.stack([mean, fitted.params["mean"]]))
    assert_allclose(both, [terms({"mean": mean}), terms({})], rtol=1e-4, atol=1e-5)
    gradient = jax.grad(lambda mean: terms({"mean": mean}).sum())(jnp.asarray(mean))
    pulls = moved.posterior(X)["z"][..., None] * (mean - X[:, None]) / fitted.params["scale"] ** 2
    assert_allclose(gradient, pulls.sum(0), rtol=1e-4)
    assert not jax.config.jax_enable_x64


def test_narrow_components_far_apart_keep_their_digits():
    mean = np.array([[-1e6], [1e6]])
    X = mean[np.arange(6) % 2] + np.random.default_rng(0).normal(0, 1e-3, (6, 1))
    params = {"weight": [0.5, 0.5], "mean": mean, "scale": np.full((2, 1), 1e-3)}
    terms = models.gaussian_mixture(2).with_params(params).terms_function(X, "total")
    residuals = (X - mean[np.arange(6) % 2]) / 1e-3
    assert_allclose(terms(params), residuals**2 / 2 + np.log(2e-3 * np.sqrt(2 * np.pi)), rtol=1e-9)


def test_mistakes_are_named():
    terms = models.gaussian_mixture(2).with_params(released.BLOBS).terms_function(released.POINTS)
    with pytest.raises(fd.DeclarationError, match="'means' is not a shared parameter"):
        terms({"means": np.zeros((2, 3))})
    with pytest.raises(fd.DeclarationError, match=r"'mean' must have the shape \(2, 3\)"):
        terms({"mean": np.zeros(3)})
    with pytest.raises(TypeError, match="dict of parameters"):
        terms(np.zeros(3))


def test_an_empty_document_leaves_the_gradient_as_it_is():
    counts = np.array([[3, 1, 0, 2], [0, 2, 4, 1], [0, 0, 0, 0]])
    fitted = models.plsa(2).fit(counts, max_iter=3, tol=0, random_state=0)
    terms = fitted.terms_function(counts)
    with jax.enable_x64(True):
        assert_gradient_is_the_slope(terms, fitted.params, 1e-6, 1e-5)


def test_a_posterior_over_a_scale_is_rescaled():
    """With s ten times as large, E[log s] gains log 10, and E[1 / s^2] is a hundredth of what it was."""
    fitted = models.gaussian_mixture(1).with_q(fd.posterior("scale")).fit(released.POINTS[:, :1], random_state=0)
    at_mean, far = fitted.free_energy(fitted.params["mean"] + [[0], [100]])
    terms = fitted.terms_function(fitted.params["mean"] + 100, "total")
    assert_allclose(terms({"scale": 10 * fitted.params["scale"]}), at_mean + np.log(10) + (far - at_mean) / 100)


def test_an_impossible_sample_has_an_infinite_term():
    known = models.latent_class(1).with_params({"weight": [1.0], "answers": [[[0.25, 0.75, 0.0]]]})
    assert_allclose(known.terms_function([[0], [1], [2]], "total")({})[:, 0], [np.log(4), np.log(4 / 3), np.inf])
