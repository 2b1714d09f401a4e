"""Models with continuous latents that are not shipped: each declaration, and then its problem."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive, positive_definite
from scipy.special import expit

import fedecomp as fd
from benchmarks.problems import peers
from benchmarks.problems.draws import Draw, Problem

CONSTANT_VELOCITY = np.array([[1.0, 1.0], [0.0, 1.0]])


@fd.model(data={"y": "visit", "x": "visit"})
def random_slopes() -> None:
    """A line for each subject: the population's `beta`, plus its own `b`."""
    beta, scale = fd.param("beta", (2,)), fd.param("scale", (), positive)
    b = fd.latent("b", dist.MultivariateNormal(jnp.zeros(2), fd.param("covariance", (2, 2), positive_definite)))
    with fd.plate("visit"):
        line = beta + b
        fd.observe("y", dist.Normal(line[0] + line[1] * fd.given("x"), scale))


def subjects(draw: Draw) -> Problem:
    visits, count, unit = draw.size(6, 10), draw.count(40), draw["unit"]
    beta, covariance = np.array([10, 0.4]) * unit, draw.covariances(np.array([0.5, 0.1]) * draw["separation"] * unit)
    line = beta + draw.correlated(np.tile(covariance, (count, 1, 1)))
    x = np.tile(np.arange(visits, dtype=float), (count, 1))
    y = draw.measured(line[:, :1] + line[:, 1:] * x, unit)
    truth = {"beta": beta, "covariance": covariance, "scale": unit}
    return Problem(random_slopes(), {"y": y, "x": x}, truth, {"statsmodels": partial(peers.random_slopes, y, x)})


@fd.model(data={"y": "time"})
def local_level(first_scale: float) -> None:
    """A random walk seen through noise."""
    drift, scale = fd.param("drift", (), positive), fd.param("scale", (), positive)
    with fd.plate("time"):
        level = fd.latent("level", dist.Normal(0.0, first_scale), then=lambda last: dist.Normal(last.level, drift))
        fd.observe("y", dist.Normal(level, scale))


def noisy_walk(draw: Draw) -> Problem:
    unit = draw["unit"]
    drift = unit / draw["separation"]
    y = draw.measured(10 * unit + draw.rng.normal(0, drift, draw.count(300)).cumsum(), unit)
    rivals = {"statsmodels": partial(peers.local_level, y)}
    return Problem(local_level(1e5), y[None], {"drift": drift, "scale": unit}, rivals)


@fd.model(data={"y": "time"}, q=fd.mean_field(fd.chain("h")))
def local_trend(first_scale: float, tied: bool = False) -> None:
    """`h` is a position and a velocity. Each drifts, by one standard deviation for both if `tied`."""
    drift, scale = fd.param("drift", () if tied else (2,), positive), fd.param("scale", (), positive)
    with fd.plate("time"):
        first = dist.Normal(jnp.zeros(2), first_scale)
        h = fd.latent("h", first, then=lambda last: dist.Normal(CONSTANT_VELOCITY @ last.h, drift))
        fd.observe("y", dist.Normal(h[0], scale))


def positions(draw: Draw, steps: int, speed: float, drift: np.ndarray) -> np.ndarray:
    """The hidden positions of `local_trend`."""
    shocks = draw.rng.normal(0, drift, (steps, 2))
    velocity = speed + shocks[:, 1].cumsum()
    return (np.r_[0, velocity[:-1]] + shocks[:, 0]).cumsum()


def trend(draw: Draw) -> Problem:
    unit = draw["unit"]
    drift = np.array([1.5, 0.1]) * unit / draw["separation"]
    y = draw.measured(positions(draw, draw.count(300), unit, drift), unit)
    rivals = {"statsmodels": partial(peers.local_trend, y)}
    return Problem(local_trend(1e4), y[None], {"drift": drift, "scale": unit}, rivals)


@fd.model(data={"x": "channel"})
def factor_analysis(factors: int, simple: bool) -> None:
    """If `simple`, each channel loads on one factor alone, and the factors are correlated."""
    channels = fd.size("channel")
    loading = fd.param("loading", (channels, factors), mask=_pattern(channels, factors) if simple else None)
    mean, scale = fd.param("mean", (channels,)), fd.param("scale", (channels,), positive)
    covariance = fd.param("covariance", (factors, factors), positive_definite) if simple else jnp.eye(factors)
    h = fd.latent("h", dist.MultivariateNormal(jnp.zeros(factors), covariance))
    fd.observe("x", dist.Normal(loading @ h + mean, scale))


def _pattern(channels: int, factors: int) -> np.ndarray:
    return np.eye(factors, dtype=bool)[np.arange(channels) % factors]


def questionnaire(draw: Draw, simple: bool) -> Problem:
    factors, channels = draw.size(2, 3), draw.size(9, 12)
    mean, scale = (array[0] for array in draw.gaussians(2, channels))
    loading = draw.rng.normal(size=(channels, factors)) * scale[:, None] * draw["separation"] / 3
    truth = {"loading": loading, "mean": mean, "scale": scale}
    h = draw.rng.normal(size=(draw.count(400), factors))
    if simple:
        truth |= {"loading": loading * _pattern(channels, factors), "covariance": draw.covariances(np.ones(factors))}
        h = h @ np.linalg.cholesky(truth["covariance"]).T
    X = draw.measured(h @ truth["loading"].T + mean, scale)
    rivals = {} if simple else {"scikit-learn": partial(peers.factor_analysis, X, factors)}
    return Problem(factor_analysis(factors, simple), X, truth, rivals)


@fd.model(data={"x": "item"})
def item_response() -> None:
    """The two-parameter logistic model."""
    slope, easiness = fd.param("slope", (fd.size("item"),)), fd.param("easiness", (fd.size("item"),))
    ability = fd.latent("ability", dist.Normal(0.0, 1.0))
    fd.observe("x", dist.Bernoulli(logits=slope * ability + easiness))


def exam(draw: Draw) -> Problem:
    items = draw.size(8, 12)
    slope, easiness = draw.rng.uniform(0.4, 0.8, items) * draw["separation"] ** 0.5, draw.rng.normal(size=items)
    X = draw.rng.binomial(1, expit(slope * draw.rng.normal(size=(draw.count(120), 1)) + easiness))
    return Problem(item_response(), X, {"slope": slope, "easiness": easiness}, q="factorised")


@fd.model(data={"y": "visit"})
def gamma_poisson() -> None:
    """Each subject has a rate of its own."""
    rate = fd.latent("own_rate", dist.Gamma(fd.param("shape", (), positive), fd.param("rate", (), positive)))
    with fd.plate("visit"):
        fd.observe("y", dist.Poisson(rate))


def frailties(draw: Draw) -> Problem:
    shape, rate = 10 / draw["separation"], 10 ** draw.rng.uniform(-2, 0.5)
    own = draw.rng.gamma(shape, 1 / rate, (draw.count(200), 1))
    return Problem(gamma_poisson(), draw.rng.poisson(own, (len(own), draw.size(2, 5))), {"shape": shape, "rate": rate})


PROBLEMS = {
    "random_slopes": subjects,
    "local_level": noisy_walk,
    "local_trend": trend,
    "factor_analysis": partial(questionnaire, simple=False),
    "confirmatory_factors": partial(questionnaire, simple=True),
    "item_response": exam,
    "gamma_poisson": frailties,
}
