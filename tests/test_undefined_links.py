"""A link may be undefined where its factor does not hold, and its gradient where the link is smooth."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions import Normal, StudentT
from numpyro.distributions.constraints import positive
from scipy import optimize, stats

import fedecomp as fd


@fd.model(data={"y": "time", "dt": "time"})
def ornstein_uhlenbeck():
    rate = fd.param("rate", (), positive)
    with fd.plate("time"):
        kept = jnp.exp(-rate * fd.given("dt"))
        h = fd.latent("h", Normal(0.0, 1.0), then=lambda last: Normal(kept * last.h, jnp.sqrt(1 - kept**2)))
        fd.observe("y", Normal(h, 0.5))


def test_irregular_times_start_with_a_difference_of_zero():
    rng = np.random.default_rng(0)
    times = [np.cumsum(rng.uniform(0.2, 2, n)) for n in (1, 9, 30, 4)]

    def marginal(t, rate):
        return stats.multivariate_normal(0 * t, np.exp(-rate * np.abs(t - t[:, None])) + 0.25 * np.eye(len(t)))

    ys = [np.atleast_1d(marginal(t, 0.3).rvs(random_state=rng)) for t in times]
    X = {"y": ys, "dt": [np.diff(t, prepend=t[0]) for t in times]}
    fitted = fit(ornstein_uhlenbeck(), X, tol=1e-9, max_iter=200, smoothing=0)

    def exact(rate):
        return np.array([-marginal(t, rate).logpdf(y) for t, y in zip(times, ys, strict=True)])

    rate = fitted.params["rate"]
    assert_allclose(fitted.free_energy(X), exact(rate), rtol=1e-10)
    assert exact(rate).sum() < min(exact(0.98 * rate).sum(), exact(1.02 * rate).sum())
    assert_allclose(fitted.free_energy({name: x[:1] for name, x in X.items()}), exact(rate)[:1], rtol=1e-10)


@fd.model()
def measurements(family):
    fd.observe("y", family(fd.param("mean"), fd.given("error")))


@pytest.mark.parametrize(
    ("family", "reference"), [(Normal, stats.norm), (lambda *x: StudentT(4.0, *x), lambda *x: stats.t(4, *x))]
)
def test_a_missing_measurement_may_have_an_error_of_zero(family, reference):
    X = {"y": [np.nan, 1.0, 3.0], "error": [0.0, 0.5, 2.0]}
    fitted = fit(measurements(family), X)
    expected = -reference(fitted.params["mean"], [0.5, 2.0]).logpdf([1.0, 3.0])
    assert_allclose(fitted.free_energy(X), [0, *expected], atol=1e-6)


@fd.model(data={"y": "time"})
def settling():
    with fd.plate("time") as t:
        fd.observe("y", Normal(0.0, 1.0), then=lambda last: Normal(last.y, 1 / jnp.sqrt(t)))


def test_then_may_divide_by_the_step():
    y = np.random.default_rng(0).normal(size=(2, 5))
    expected = -stats.norm.logpdf(y[:, 0]) - stats.norm.logpdf(np.diff(y), 0, np.arange(1, 5) ** -0.5).sum(1)
    assert_allclose(settling().with_params({}).free_energy(y), expected, rtol=1e-10)


@fd.model()
def hill_curve():
    half, steepness = fd.param("half", (), positive), fd.param("steepness", (), positive)
    fd.observe("y", Normal(5 / (1 + (half / fd.given("dose")) ** steepness), 0.2))


def test_a_gradient_that_is_not_a_number_does_not_freeze_the_fit():
    dose = np.repeat([0, 0.5, 1, 2, 4, 8], 8)

    def curve(dose, half, steepness):
        return 5 * dose**steepness / (half**steepness + dose**steepness)

    y = np.random.default_rng(0).normal(curve(dose, 2, 2), 0.2)
    fitted = fit(hill_curve(), {"dose": dose, "y": y}, smoothing=0)
    expected = optimize.curve_fit(curve, dose, y)[0]
    assert_allclose([fitted.params["half"], fitted.params["steepness"]], expected, rtol=1e-4)
