"""The default priors keep a fit finite, and otherwise leave it where maximum likelihood puts it."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions.constraints import positive, simplex
from scipy import stats

import fedecomp as fd
from fedecomp import models

COUNT = 400
GRID_FLOOR = 1 / 12


def log_likelihood(fitted, X):
    return -fitted.free_energy(X).sum()


def of_labelled_groups(x, labels):
    """The log likelihood of one Normal for each label. A lone point gets scikit-learn's variance."""
    groups = [x[labels == label] for label in np.unique(labels)]
    densities = [len(g) / len(x) * stats.norm.pdf(x, g.mean(), max(g.std(), 1e-3)) for g in groups]
    return np.log(np.sum(densities, 0)).sum()


@pytest.mark.parametrize(
    ("centres", "counts"),
    [([0, 5, 99999], [200, 199, 1]), ([0, 1e3, 2e3], [200, 100, 100]), ([0, 10, 1e6], [150, 150, 100])],
)
def test_outliers_and_far_clusters_set_no_variance(centres, counts):
    labels = np.repeat(np.arange(3), counts)
    x = np.random.default_rng(0).normal(np.array(centres)[labels])
    init = {"mean": np.array(centres, float)[:, None], "scale": 1.0}
    assert log_likelihood(fit(models.gaussian_mixture(3), x[:, None], init=init), x[:, None]) > (
        of_labelled_groups(x, labels) - 1
    )


def test_a_floor_on_a_grid_raises_only_the_eigenvalues_below_it():
    rng = np.random.default_rng(0)
    first, second = rng.integers(30, size=(2, COUNT))
    steps = np.array([1, 0.1, 5, 1])
    X = np.column_stack([first, first, second, np.full(COUNT, 3)]) * steps
    steps[3] = np.median(steps[:3])
    covariance = fit(models.gaussian_mixture(1, "full"), X).params["covariance"][0]
    found, plain = (np.linalg.eigvalsh(c / np.outer(steps, steps)) for c in (covariance, np.cov(X.T, bias=True)))
    assert_allclose(found[:2], GRID_FLOOR, rtol=0.04)
    assert_allclose(found[2:], plain[2:], rtol=1e-9)


def test_rounding_does_not_move_a_variance_above_its_floor():
    X = np.random.default_rng(0).normal(0, [0.5, 1, 3, 100], (COUNT, 4)).round()
    covariance = fit(models.gaussian_mixture(1, "full"), X).params["covariance"][0]
    assert_allclose(covariance, np.cov(X.T, bias=True), rtol=1e-9)


@fd.model(data={"u": "input"})
def regression():
    mean = fd.param("slope", (fd.size("input"),)) @ fd.given("u") + fd.param("offset", ())
    fd.observe("y", dist.Normal(mean, fd.param("scale", (), positive)))


@pytest.mark.parametrize("kind", ["a steep trend", "a wild row", "nearly collinear"])
def test_a_regression_is_least_squares(kind):
    rng = np.random.default_rng(0)
    u, slope = rng.normal(size=(COUNT, 2)), np.array([2.0, -1.0])
    if kind == "a steep trend":
        u[:, 0] = 100 * rng.permutation(COUNT)
    elif kind == "a wild row":
        u[0, 0] = 1e5
    else:
        u[:, 1], slope = u[:, 0] + 1e-3 * u[:, 1], np.array([1e3, -1e3])
    X = {"u": u, "y": rng.normal(u @ slope + 7, 0.1)}
    _, (squares,), *_ = np.linalg.lstsq(np.column_stack([u, np.ones(COUNT)]), X["y"])
    best = -COUNT / 2 * np.log(2 * np.pi * np.e * squares / COUNT)
    assert log_likelihood(fit(regression(), X), X) > best - 0.01


@fd.model()
def waits():
    z = fd.latent("z", dist.Categorical(fd.param("weight", (2,), simplex)))
    fd.observe("wait", dist.Exponential(fd.param("rate", (2,), positive)[z]))


def test_rates_far_apart():
    rates = np.array([1.0, 1e-7])
    x = np.random.default_rng(0).exponential(1 / rates, (COUNT // 2, 2))
    assert_allclose(fit(waits(), x.ravel(), init={"rate": rates}).params["rate"], 1 / x.mean(0), rtol=1e-3)


@fd.model()
def by_log_scale():
    z = fd.latent("z", dist.Categorical(fd.param("weight", (2,), simplex)))
    fd.observe("x", dist.Normal(fd.param("mean", (2,))[z], jnp.exp(fd.param("log_scale", (2,))[z])))


def test_a_spread_without_a_closed_form_has_the_same_floor():
    """Half of the values lie at one end of a long grid, so the floor is a whole step."""
    x = np.r_[np.zeros(COUNT // 2), np.random.default_rng(0).normal(50, 5, COUNT // 2).round()]
    fitted = fit(by_log_scale(), x, init={"mean": [1.0, 40.0]})
    assert_allclose(np.exp(2 * fitted.params["log_scale"]), [1, x[COUNT // 2 :].var()], rtol=0.03)


@fd.model()
def truncated():
    fd.observe("x", dist.TruncatedNormal(fd.param("location", ()), fd.param("scale", (), positive), low=0.0))


def test_a_distribution_without_a_family_follows_the_units():
    x = stats.truncnorm.rvs(-1.5, np.inf, 1.5, 1, COUNT, random_state=0)
    plain = log_likelihood(fit(truncated(), x), x)
    assert plain > stats.truncnorm.logpdf(x, -1.5, np.inf, 1.5, 1).sum()
    for unit in (1e-6, 100, 1e8):
        assert_allclose(log_likelihood(fit(truncated(), unit * x), unit * x) + COUNT * np.log(unit), plain, atol=0.01)


@fd.model()
def between():
    fd.observe("x", dist.Uniform(fd.param("low", ()), fd.param("high", ())))


@pytest.mark.parametrize(("low", "high"), [(-3e4, -1e4), (-0.01, 0.02), (1e6, 1e6 + 1)])
def test_learned_bounds_need_no_start(low, high):
    x = np.random.default_rng(0).uniform(low, high, COUNT)
    assert log_likelihood(fit(between(), x), x) > -COUNT * np.log(np.ptp(x)) - 0.01
