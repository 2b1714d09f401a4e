"""Problems for the shipped models of sequences."""

from functools import partial

import numpy as np
from scipy.special import softmax

from benchmarks.problems import peers
from benchmarks.problems.draws import Draw, Params, Problem
from fedecomp import models


def gaussian_hmm(draw: Draw, samples: int = 10, sizes: tuple[int, ...] = (3, 4, 5)) -> Problem:
    """The sequences differ in length."""
    states, channels = draw.size(*sizes), draw.size(1, 2, 4)
    chain, (mean, scale) = draw.chain(states), draw.gaussians(states, channels)
    z = draw.paths(chain, draw.count(samples), 120)
    X = [x[: draw.rng.integers(70, 121)] for x in draw.measured(mean[z], scale[z])]
    rivals = {"hmmlearn": partial(peers.gaussian_hmm, X, states)}
    return Problem(models.gaussian_hmm(states), X, {**chain, "mean": mean, "scale": scale}, rivals)


def full_hmm(draw: Draw) -> Problem:
    states, channels = draw.size(3, 4), draw.size(2, 3)
    chain, (mean, scale) = draw.chain(states), draw.gaussians(states, channels)
    covariance, z = draw.covariances(scale), draw.paths(chain, 1, draw.count(1500))
    X = mean[z] + draw.correlated(covariance[z])
    rivals = {"hmmlearn": partial(peers.gaussian_hmm, X, states, "full")}
    return Problem(models.gaussian_hmm(states, "full"), X, {**chain, "mean": mean, "covariance": covariance}, rivals)


def categorical_hmm(draw: Draw, samples: int = 20, with_deeptime: bool = True) -> Problem:
    states, symbols = draw.size(3, 4), draw.size(4, 6, 10)
    chain, emission = draw.chain(states), draw.tables(states, symbols)
    X = draw.choose(emission[draw.paths(chain, draw.count(samples), 100)])
    rivals = {"hmmlearn": partial(peers.categorical_hmm, X, states, symbols)}
    if with_deeptime:
        rivals["deeptime"] = partial(peers.deeptime_hmm, X, states, symbols)
    return Problem(models.categorical_hmm(states, range(symbols)), X, {**chain, "emission": emission}, rivals)


def mixture_hmm(draw: Draw) -> Problem:
    states, channels = draw.size(2, 3), draw.size(2, 3)
    chain, weight = draw.chain(states), draw.rng.dirichlet([8, 8], states)
    mean, scale = (array.reshape(states, 2, channels) for array in draw.gaussians(2 * states, channels))
    z = draw.paths(chain, draw.count(12), 100)
    component = draw.choose(weight[z])
    X = draw.measured(mean[z, component], scale[z, component])
    truth = {**chain, "weight": weight, "mean": mean, "scale": scale}
    return Problem(models.mixture_hmm(states, 2), X, truth, {"hmmlearn": partial(peers.mixture_hmm, X, states, 2)})


def _stable(draw: Draw, dimensions: int) -> np.ndarray:
    """A rotation that shrinks."""
    rotation, _ = np.linalg.qr(draw.rng.normal(size=(dimensions, dimensions)) + 2 * np.eye(dimensions))
    return rotation * np.sign(np.diag(rotation)) * draw.rng.uniform(0.6, 0.97)


def _recursion(dynamics: np.ndarray, z: np.ndarray, shocks: np.ndarray) -> np.ndarray:
    """x[t] = dynamics[z[t]] @ x[t - 1] + shocks[t], for shocks of (samples, steps, dimensions)."""
    x = shocks.copy()
    for step in range(1, x.shape[1]):
        x[:, step] += np.einsum("nij,nj->ni", dynamics[z[:, step]], x[:, step - 1])
    return x


def autoregressive_hmm(draw: Draw) -> Problem:
    states, channels, unit = draw.size(2, 3), draw.size(2, 3), draw["unit"]
    chain, dynamics = draw.chain(states), np.stack([_stable(draw, channels) for _ in range(states)])
    offset, scale = draw.centres(states, channels) * unit / 3, draw.rng.uniform(0.6, 1.4, (states, channels)) * unit
    z = draw.paths(chain, draw.count(12), 100)
    shocks = draw.measured(offset[z], scale[z])
    shocks[:, 0] = draw.rng.normal(0, unit, shocks[:, 0].shape)
    first = {"first_mean": np.zeros(channels), "first_scale": np.full(channels, unit)}
    truth = {**chain, **first, "dynamics": dynamics, "offset": offset, "scale": scale}
    return Problem(models.autoregressive_hmm(states), _recursion(dynamics, z, shocks), truth)


def input_output_hmm(draw: Draw) -> Problem:
    states, channels, inputs, samples, steps = draw.size(2, 3), 2, 2, draw.count(12), 80
    chain, (offset, scale) = draw.chain(states), draw.gaussians(states, channels)
    logits, push = np.log(chain["transition"]), draw.rng.normal(size=(states, inputs))
    slope = draw.rng.normal(size=(states, channels, inputs)) * scale[..., None]
    u = draw.rng.normal(size=(samples, steps, inputs))
    path = [draw.states(chain["start"], samples)]
    for step in range(1, steps):
        path.append(draw.choose(softmax(logits[path[-1]] + u[:, step] @ push.T, axis=-1)))
    z = np.stack(path, axis=1)
    x = draw.measured(np.einsum("ntci,nti->ntc", slope[z], u) + offset[z], scale[z])
    truth = {"start": chain["start"], "logits": logits, "push": push, "slope": slope, "offset": offset, "scale": scale}
    return Problem(models.input_output_hmm(states), {"x": x, "u": u}, truth)


def factorial_hmm(draw: Draw) -> Problem:
    states, channels, samples = draw.size(2, 3), draw.size(3, 5), draw.count(10)
    truth: Params = {"scale": draw.units(channels)}
    total = np.zeros((samples, 100, channels))
    for number in range(2):
        chain, mean = draw.chain(states), draw.centres(states, channels) * truth["scale"]
        total += mean[draw.paths(chain, samples, 100)]
        truth |= {f"{name}{number}": value for name, value in {**chain, "mean": mean}.items()}
    return Problem(models.factorial_hmm(2, states), draw.measured(total, truth["scale"]), truth, q="factorised")


def coupled_hmm(draw: Draw) -> Problem:
    """Each chain mostly stays, and otherwise moves by a table of both chains' states."""
    states, samples = draw.size(2, 3), draw.count(12)
    stay = np.eye(states)[:, None, :], np.eye(states)[None, :, :]
    start = [draw.shares(states) for _ in range(2)]
    transition = [0.8 * own + 0.2 * draw.tables(states, states, states) for own in stay]
    path = [tuple(draw.states(shares, samples) for shares in start)]
    for _ in range(99):
        path.append(tuple(draw.choose(table[path[-1]]) for table in transition))
    X, truth = {}, {}
    for number, z in enumerate(np.transpose(path, (1, 2, 0))):
        mean, scale = draw.gaussians(states, 2)
        X[f"x{number}"] = draw.measured(mean[z], scale[z])
        own = {"start": start[number], "transition": transition[number], "mean": mean, "scale": scale}
        truth |= {f"{name}{number}": value for name, value in own.items()}
    return Problem(models.coupled_hmm(2, states), X, truth)


def _view(draw: Draw, h: np.ndarray, channels: int) -> tuple[np.ndarray, Params]:
    """A noisy linear view of a hidden path that starts as a standard Gaussian, and its parameters."""
    dimensions, scale = h.shape[-1], draw.units(channels)
    loading = draw.rng.normal(size=(channels, dimensions)) * scale[:, None] * draw["separation"] / 4
    mean = draw.rng.normal(0, 20, channels) * scale
    first = {"first_mean": np.zeros(dimensions), "first_noise": np.eye(dimensions)}
    return draw.measured(h @ loading.T + mean, scale), {**first, "loading": loading, "mean": mean, "scale": scale}


def dynamical_system(draw: Draw) -> Problem:
    dimensions, channels, samples = draw.size(2, 3), draw.size(4, 6), draw.count(16)
    dynamics = _stable(draw, dimensions)
    h = _recursion(dynamics[None], np.zeros((samples, 60), int), draw.rng.normal(size=(samples, 60, dimensions)))
    X, view = _view(draw, h, channels)
    truth = {**view, "dynamics": dynamics, "noise": np.eye(dimensions)}
    return Problem(models.linear_dynamical_system(dimensions), X, truth)


def switching_system(draw: Draw) -> Problem:
    states, dimensions, channels = 2, 2, draw.size(4, 5)
    chain, dynamics = draw.chain(states), np.stack([_stable(draw, dimensions) for _ in range(states)])
    drift, z = draw.centres(states, dimensions) / 2, draw.paths(chain, draw.count(10), 60)
    shocks = draw.rng.normal(size=(*z.shape, dimensions))
    shocks[:, 1:] += drift[z[:, 1:]]
    X, view = _view(draw, _recursion(dynamics, z, shocks), channels)
    truth = {
        **chain,
        **view,
        "dynamics": dynamics,
        "drift": drift,
        "noise": np.tile(np.eye(dimensions), (states, 1, 1)),
    }
    return Problem(models.switching_dynamical_system(states, dimensions), X, truth, q="factorised")


PROBLEMS = {
    "gaussian_hmm": gaussian_hmm,
    "gaussian_hmm-large": partial(gaussian_hmm, samples=500, sizes=(6, 8)),
    "gaussian_hmm-full": full_hmm,
    "categorical_hmm": categorical_hmm,
    "categorical_hmm-large": partial(categorical_hmm, samples=400, with_deeptime=False),
    "mixture_hmm": mixture_hmm,
    "autoregressive_hmm": autoregressive_hmm,
    "input_output_hmm": input_output_hmm,
    "factorial_hmm": factorial_hmm,
    "coupled_hmm": coupled_hmm,
    "linear_dynamical_system": dynamical_system,
    "switching_dynamical_system": switching_system,
}
