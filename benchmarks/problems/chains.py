"""Hidden Markov models that are not shipped: each declaration, and then its problem."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive, simplex

import fedecomp as fd
from benchmarks.problems import peers
from benchmarks.problems.draws import Draw, Problem


def _tables(states: int):
    return fd.param("start", (states,), simplex), fd.param("transition", (states, states), simplex)


def _state(start, transition):
    return fd.latent("z", dist.Categorical(start), then=lambda last: dist.Categorical(transition[last.z]))


def stationary(transition):
    """The stationary distribution of a chain with two states."""
    arrivals = jnp.array([transition[1, 0], transition[0, 1]])
    return arrivals / arrivals.sum()


@fd.model(data={"x": "time"})
def poisson_hmm(states: int) -> None:
    tables, rate = _tables(states), fd.param("rate", (states,), positive)
    with fd.plate("time"):
        fd.observe("x", dist.Poisson(rate[_state(*tables)]))


def event_counts(draw: Draw) -> Problem:
    states = draw.size(3, 4)
    chain, rate = draw.chain(states), (1 + draw.levels(states) / 3) ** 2
    X = draw.rng.poisson(rate[draw.paths(chain, 1, draw.count(1000))])
    rivals = {"hmmlearn": partial(peers.poisson_hmm, X, states)}
    return Problem(poisson_hmm(states), X, {**chain, "rate": rate}, rivals)


@fd.model(data={"step": "time", "turn": "time"})
def movement_hmm(states: int) -> None:
    """An animal's step lengths and turning angles."""
    tables = _tables(states)
    shape, rate, concentration = (fd.param(name, (states,), positive) for name in ("shape", "rate", "concentration"))
    direction = fd.param("direction", (states,))
    with fd.plate("time"):
        z = _state(*tables)
        fd.observe("step", dist.Gamma(shape[z], rate[z]))
        fd.observe("turn", dist.VonMises(direction[z], concentration[z]))


def tracks(draw: Draw) -> Problem:
    states = draw.size(2, 3)
    chain, shape = draw.chain(states), draw.rng.uniform(1.5, 4, states)
    rate = shape / (np.exp(draw.levels(states) / 3) * draw["unit"])
    direction, concentration = np.r_[3.0, np.zeros(states - 1)], np.geomspace(0.7, 6, states)
    z = draw.paths(chain, draw.count(10), 100)
    X = {"step": draw.rng.gamma(shape[z], 1 / rate[z]), "turn": draw.rng.vonmises(direction[z], concentration[z])}
    truth = {**chain, "shape": shape, "rate": rate, "direction": direction, "concentration": concentration}
    return Problem(movement_hmm(states), X, truth)


def moves(states: int, cyclic: bool) -> np.ndarray:
    """Which moves are allowed: to stay, or to go on to the next state."""
    onward = np.roll(np.eye(states), 1, axis=1) if cyclic else np.eye(states, k=1)
    return np.eye(states) + onward > 0


@fd.model(data={"x": "time channel"})
def ordered_hmm(states: int, cyclic: bool) -> None:
    """A chain that starts in its first state and passes through the others in order, once or round and round."""
    transition = fd.param("transition", (states, states), simplex, mask=moves(states, cyclic))
    shape = (states, fd.size("channel"))
    mean, scale = fd.param("mean", shape), fd.param("scale", shape, positive)
    with fd.plate("time"):
        z = _state(np.eye(states)[0], transition)
        fd.observe("x", dist.Normal(mean[z], scale[z]))


def ordered_paths(draw: Draw, states: int, cyclic: bool, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """A transition table for `ordered_hmm`, and (samples, 80) states."""
    transition = moves(states, cyclic) * np.where(np.eye(states), draw.rng.uniform(6, 14, (states, 1)), 1)
    transition /= transition.sum(1, keepdims=True)
    return transition, draw.paths({"start": np.eye(states)[0], "transition": transition}, samples, 80)


def stages(draw: Draw, cyclic: bool) -> Problem:
    states, channels = draw.size(4, 5, 6), draw.size(1, 2)
    transition, z = ordered_paths(draw, states, cyclic, draw.count(16))
    mean, scale = draw.gaussians(states, channels)
    truth = {"transition": transition, "mean": mean, "scale": scale}
    return Problem(ordered_hmm(states, cyclic), draw.measured(mean[z], scale[z]), truth)


@fd.model(data={"x": "time"})
def volatility_hmm(states: int) -> None:
    """The states share their mean, and differ only in spread."""
    tables, mean, scale = _tables(states), fd.param("mean", ()), fd.param("scale", (states,), positive)
    with fd.plate("time"):
        fd.observe("x", dist.Normal(mean, scale[_state(*tables)]))


def returns(draw: Draw) -> Problem:
    states, unit = draw.size(2, 3), draw["unit"]
    chain, scale = draw.chain(states), unit * (1 + draw["separation"] / 2) ** np.arange(states)
    z = draw.paths(chain, 1, draw.count(1500))
    X = draw.with_gaps(draw.rng.normal(0.1 * unit, scale[z]), 0.1)
    return Problem(volatility_hmm(states), X, {**chain, "mean": 0.1 * unit, "scale": scale})


@fd.model(data={"y": "time", "x": "time"})
def switching_regression() -> None:
    """Two regimes, each with a line. They share their noise, and the chain is stationary."""
    transition = fd.param("transition", (2, 2), simplex)
    offset, slope, scale = fd.param("offset", (2,)), fd.param("slope", (2,)), fd.param("scale", (), positive)
    with fd.plate("time"):
        z = _state(stationary(transition), transition)
        fd.observe("y", dist.Normal(offset[z] + slope[z] * fd.given("x"), scale))


def regimes(draw: Draw) -> Problem:
    chain, unit = draw.chain(2), draw["unit"]
    offset, slope = draw.centres(2, 2).T * unit / 2
    z = draw.paths(chain, 1, draw.count(500))
    x = draw.rng.normal(size=z.shape)
    y = draw.measured(offset[z] + slope[z] * x, unit)
    truth = {"transition": chain["transition"], "offset": offset, "slope": slope, "scale": unit}
    rivals = {"statsmodels": partial(peers.switching_regression, y[0], x[0])}
    return Problem(switching_regression(), {"y": y, "x": x}, truth, rivals)


@fd.model(data={"x": "time"}, categories=lambda symbols: {"x": range(symbols)})
def markov_mixture(groups: int, symbols: int) -> None:
    """Each sequence draws a group, whose table its observed symbols follow."""
    weight, start = fd.param("weight", (groups,), simplex), fd.param("start", (symbols,), simplex)
    transition = fd.param("transition", (groups, symbols, symbols), simplex)
    group = fd.latent("group", dist.Categorical(weight))
    with fd.plate("time"):
        fd.observe("x", dist.Categorical(start), then=lambda last: dist.Categorical(transition[group, last.x]))


def click_streams(draw: Draw) -> Problem:
    groups, symbols = draw.size(3, 4), draw.size(4, 6)
    weight, start = draw.shares(groups), np.full(symbols, 1 / symbols)
    transition = draw.tables(groups, symbols, symbols)
    group = draw.states(weight, draw.count(200))
    path = [draw.states(start, len(group))]
    for _ in range(14):
        path.append(draw.choose(transition[group, path[-1]]))
    truth = {"weight": weight, "start": start, "transition": transition}
    return Problem(markov_mixture(groups, symbols), np.stack(path, axis=1), truth)


PROBLEMS = {
    "poisson_hmm": event_counts,
    "movement_hmm": tracks,
    "left_to_right": partial(stages, cyclic=False),
    "cyclic": partial(stages, cyclic=True),
    "volatility_hmm": returns,
    "switching_regression": regimes,
    "markov_mixture": click_streams,
}
