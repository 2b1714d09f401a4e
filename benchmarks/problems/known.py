"""Textbook problems: real data with a published optimum, and simulations whose truth is plain to see."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive, simplex, unit_interval
from scipy import optimize, stats
from sklearn.datasets import load_breast_cancer

import fedecomp as fd
from benchmarks.problems import chains, continuous, mixtures
from benchmarks.problems.draws import Draw, Params
from fedecomp import models


@dataclass(frozen=True)
class Known:
    """A declaration and data, with the right answer.

    Attributes:
        params: The published or true parameters.
        right: The greatest log likelihood, if it is known.
        truth: What a fit should find, in words. `recovers` tests it.
        shown: The parameters to print.
        judged: The samples whose log likelihood counts, if not all.
        init: What the user passes as `init`.
    """

    model: Any
    X: Any
    params: Params | None = None
    right: float | None = None
    truth: str = ""
    recovers: Callable[[Params], Any] = lambda params: True
    shown: tuple[str, ...] = ()
    judged: Any = None
    init: Params | None = None


def _two_states(stay_first: float, stay_second: float) -> np.ndarray:
    return np.array([[stay_first, 1 - stay_first], [1 - stay_second, stay_second]])


@fd.model(data={"y": "time", "lags": "time lag"})
def hamilton() -> None:
    """An AR(4) around a mean that switches. `s0` is the regime, and `s1` to `s4` are copies of the four before it."""
    transition, mean = fd.param("transition", (2, 2), simplex), fd.param("mean", (2,))
    ar, scale = fd.param("ar", (4,)), fd.param("scale", (), positive)

    def regime(lag: int, first: Any) -> Any:
        table, parent = (jnp.eye(2), f"s{lag - 1}") if lag else (transition, "s0")
        return fd.latent(f"s{lag}", dist.Categorical(first), then=lambda last: dist.Categorical(table[last[parent]]))

    with fd.plate("time"):
        s = {4: regime(4, chains.stationary(transition))}
        for lag in (3, 2, 1, 0):
            s[lag] = regime(lag, transition[s[lag + 1]])
        lags = fd.given("lags")
        memory = sum(ar[lag - 1] * (lags[lag - 1] - mean[s[lag]]) for lag in (1, 2, 3, 4))
        fd.observe("y", dist.Normal(mean[s[0]] + memory, scale))


def gnp(path: Path) -> Known:
    """The likelihood conditions on the first four quarters."""
    y = np.loadtxt(path)
    X = {"y": y[None, 4:], "lags": np.stack([y[4 - lag : -lag] for lag in (1, 2, 3, 4)], axis=1)[None]}
    params = {"transition": _two_states(0.7547, 0.9041), "mean": [-0.3588, 1.1635], "scale": 0.5914**0.5}
    return Known(hamilton(), X, params | {"ar": [0.0135, -0.0575, -0.2470, -0.2129]}, -181.263, shown=("mean",))


def gss82(classes: int, right: float, path: Path) -> Known:
    with path.open(newline="") as file:
        answers = np.array(list(csv.reader(file))[1:])
    return Known(models.latent_class(classes), answers, right=right, shown=("weight",))


def nile(path: Path) -> Known:
    """The first level has a variance of 1e7."""
    params = {"scale": 15099**0.5, "drift": 1469**0.5}
    return Known(continuous.local_level(1e7**0.5), np.loadtxt(path)[None], params, -641.586, shown=tuple(params))


def sleepstudy(path: Path) -> Known:
    reaction, days, _ = np.loadtxt(path, delimiter=",", skiprows=1).T.reshape(3, 18, 10)
    params = {"beta": [251.405, 10.467], "covariance": [[565.51, 11.06], [11.06, 32.68]], "scale": 25.592}
    return Known(continuous.random_slopes(), {"y": reaction, "x": days}, params, -1751.939 / 2, shown=("beta",))


def breast_cancer() -> Known:
    """The parameters are the closed form: the leading eigenvectors, with the mean of the other eigenvalues as noise."""
    X = load_breast_cancer().data
    values, vectors = np.linalg.eigh(np.cov(X.T, bias=True))
    noise = values[:-3].mean()
    params = {"loading": vectors[:, -3:] * (values[-3:] - noise) ** 0.5, "mean": X.mean(0), "scale": noise**0.5}
    return Known(models.ppca(3), X, params, -42361.2, shown=("scale",))


def faithful(path: Path) -> Known:
    X = np.loadtxt(path, delimiter=",", skiprows=1)
    covariance = [[[0.0692, 0.435], [0.435, 33.70]], [[0.170, 0.941], [0.941, 36.05]]]
    params = {"weight": [0.356, 0.644], "mean": [[2.036, 54.479], [4.290, 79.968]], "covariance": covariance}
    return Known(models.gaussian_mixture(2, "full"), X, params, -1130.264, shown=("weight",))


def earthquakes(path: Path) -> Known:
    transition = [[0.9393, 0.0321, 0.0286], [0.0404, 0.9064, 0.0532], [0.0, 0.1903, 0.8097]]
    params = {"start": [1.0, 0.0, 0.0], "transition": transition, "rate": [13.134, 19.713, 29.710]}
    return Known(chains.poisson_hmm(3), np.loadtxt(path)[None], params, -328.53, shown=("rate",))


def fedfunds(path: Path) -> Known:
    y = np.loadtxt(path)[None]
    params = {"transition": _two_states(0.6378, 0.8694), "offset": [0.7245, -0.0989], "slope": [0.7631, 1.0612]}
    X = {"y": y[:, 1:], "x": y[:, :-1]}
    return Known(chains.switching_regression(), X, params | {"scale": 0.4783**0.5}, -264.71, shown=("slope",))


def _near(values: Any, truth: Any, tolerance: float) -> bool:
    """Whether every true value has one of `values` within the tolerance."""
    return bool((np.abs(np.subtract.outer(np.ravel(values), truth)).min(0) < tolerance).all())


def dice(draw: Draw) -> Known:
    emission = np.array([[1 / 6] * 6, [0.1] * 5 + [0.5]])
    params = {"start": np.array([2, 1]) / 3, "transition": _two_states(0.95, 0.90), "emission": emission}
    return Known(
        models.categorical_hmm(2),
        draw.choose(emission[draw.paths(params, 1, 30_000)]),
        params,
        truth="P(6) of 1/6 and 1/2",
        recovers=lambda found: _near(found["emission"][:, 5], [1 / 6, 0.5], 0.05),
        shown=("transition",),
    )


def three_groups(draw: Draw) -> Known:
    params = {"weight": np.full(3, 1 / 3), "mean": np.array([[0.0, 0], [10, 0], [20, 0]]), "scale": np.ones((3, 2))}
    return Known(
        models.gaussian_mixture(3),
        draw.rng.normal(params["mean"].repeat(100, axis=0)),
        params,
        truth="Means 0, 10, 20 beside a channel of noise",
        recovers=lambda found: _near(found["mean"][:, 0], [0, 10, 20], 0.5),
    )


def left_to_right(draw: Draw, masked: bool) -> Known:
    """The forbidden moves are a `mask` of the declaration, or zeros in `init`."""
    transition, z = chains.ordered_paths(draw, 5, cyclic=False, samples=20)
    mean, allowed = np.arange(10.0, 51, 10)[:, None], chains.moves(5, cyclic=False)
    params = {"transition": transition, "mean": mean, "scale": np.ones((5, 1))}
    init = {"start": np.eye(5)[0], "transition": allowed / allowed.sum(1, keepdims=True)}
    return Known(
        chains.ordered_hmm(5, cyclic=False) if masked else models.gaussian_hmm(5),
        draw.rng.normal(mean[z]),
        params if masked else init | params,
        truth="Means 10 to 50 in order; zeros stay",
        recovers=lambda found: np.allclose(found["mean"], mean, atol=0.5) and not found["transition"][~allowed].any(),
        shown=("mean",),
        init=None if masked else init,
    )


def blocks(draw: Draw) -> Known:
    block = draw.rng.permutation(np.arange(36) % 2)
    problem = mixtures.planted_blocks(draw, block, 0.8, 0.03)
    return Known(
        problem.model,
        problem.X,
        problem.truth,
        truth="Every node's block",
        recovers=lambda found: len(set(found["mix"].argmax(1) == block)) == 1,
        shown=("chance",),
    )


@fd.model(data={"link": "sender receiver"}, q=fd.mean_field(fd.joint("speaks", "listens")))
def dirichlet_block_model(blocks: int) -> None:
    """The block model in which each node's `mix` is a latent."""
    nodes, chance = fd.size("sender"), fd.param("chance", (blocks, blocks), unit_interval)
    mix = fd.latent("mix", dist.Dirichlet(jnp.full((nodes, blocks), 0.1)))
    with fd.plate("sender") as i, fd.plate("receiver", size=nodes) as j:
        speaks = fd.latent("speaks", dist.Categorical(mix[i]))
        listens = fd.latent("listens", dist.Categorical(mix[j]))
        fd.observe("link", dist.Bernoulli(chance[speaks, listens]))


def latent_blocks(draw: Draw) -> Known:
    """Its Q has local optima that the parameters do not settle, so only the table is judged."""
    problem = mixtures.planted_blocks(draw, draw.rng.permutation(np.arange(36) % 2), 0.8, 0.03)
    return Known(
        dirichlet_block_model(2),
        problem.X,
        truth="Chances 0.8 within and 0.03 between",
        recovers=lambda found: np.allclose(found["chance"], problem.truth["chance"], atol=0.1),
        shown=("chance",),
    )


def three_blobs(draw: Draw) -> Known:
    return Known(
        models.bayesian_gaussian_mixture(10),
        draw.rng.normal(np.array([[0.0, 0], [8, 0], [4, 7]]).repeat(200, axis=0)),
        truth="3 of 10 weights above 1%",
        recovers=lambda found: (found["weight"] > 0.01).sum() == 3,
        shown=("weight",),
    )


def outlier(draw: Draw) -> Known:
    """The outlier's own likelihood is unbounded, and set by any library's least variance. So the others' counts."""
    mean = np.array([[0.0], [5], [99_999]])
    X = np.vstack([draw.rng.normal(mean[:2].repeat(200, axis=0)), mean[2]])
    return Known(
        models.gaussian_mixture(3),
        X,
        {"weight": np.array([200, 200, 1]) / 401, "mean": mean, "scale": np.ones((3, 1))},
        truth="Means 0 and 5 beside one value of 99999",
        recovers=lambda found: _near(found["mean"], [0, 5], 0.35),
        shown=("mean", "scale"),
        judged=X[:-1],
    )


def track(draw: Draw) -> Known:
    y = draw.rng.normal(continuous.positions(draw, 1000, 1.0, np.full(2, 0.01)), 0.5)
    return Known(
        continuous.local_trend(10.0, tied=True),
        y[None],
        {"drift": 0.01, "scale": 0.5},
        truth="Deviations 0.01 and 0.5",
        recovers=lambda found: 0.005 < found["drift"] < 0.02 and abs(found["scale"] - 0.5) < 0.05,
        shown=("drift", "scale"),
    )


@fd.model()
def truncated_normal() -> None:
    fd.observe("x", dist.TruncatedNormal(fd.param("location", ()), fd.param("scale", (), positive), low=0.0))


def truncated(draw: Draw) -> Known:
    def log_likelihood(location: float, scale: float) -> float:
        return stats.truncnorm.logpdf(x, -location / scale, np.inf, location, scale).sum()

    x = 100 * stats.truncnorm.rvs(-1 / 0.7, np.inf, 1, 0.7, 1000, random_state=draw.rng)
    best = optimize.minimize(lambda point: -log_likelihood(*point), [100, 70], method="Nelder-Mead")
    return Known(truncated_normal(), x, right=-best.fun, truth="SciPy's LL", shown=("location", "scale"))


@fd.model()
def pareto() -> None:
    fd.observe("x", dist.Pareto(fd.param("least", (), positive), fd.param("alpha", (), positive)))


def power_law(draw: Draw) -> Known:
    x = stats.pareto.rvs(2.6, scale=3, size=1000, random_state=draw.rng)
    right = stats.pareto.logpdf(x, 1 / np.log(x / x.min()).mean(), scale=x.min()).sum()
    return Known(pareto(), x, right=right, truth="The closed form's LL", shown=("least", "alpha"))


# By name: the file that it reads, and the problem.
PUBLISHED: dict[str, tuple[str | None, Callable[..., Known]]] = {
    "hamilton": ("gnp.txt", gnp),
    "gss82-2": ("gss82.csv", partial(gss82, 2, -2783.27)),
    "gss82-3": ("gss82.csv", partial(gss82, 3, -2754.55)),
    "nile": ("nile.txt", nile),
    "sleepstudy": ("sleepstudy.csv", sleepstudy),
    "breast-cancer": (None, breast_cancer),
    "faithful": ("faithful.csv", faithful),
    "earthquakes": ("earthquakes.txt", earthquakes),
    "fedfunds": ("fedfunds.txt", fedfunds),
}
SIMULATED: dict[str, Callable[[Draw], Known]] = {
    "dice": dice,
    "three-groups": three_groups,
    "left-to-right": partial(left_to_right, masked=True),
    "left-to-right-init": partial(left_to_right, masked=False),
    "blocks": blocks,
    "blocks-dirichlet": latent_blocks,
    "three-blobs": three_blobs,
    "outlier": outlier,
    "track": track,
    "truncated-normal": truncated,
    "pareto": power_law,
}
