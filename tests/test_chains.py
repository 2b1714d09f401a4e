"""The recursions along a chain, on both sides of each of their shortcuts, against NumPy on logarithms."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from checks import assert_sums_to, fit, simplex
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, xlogy
from scipy.stats import norm

import fedecomp as fd
from fedecomp import models
from fedecomp.execution import executables
from fedecomp.inference import log_recursions, recursions
from fedecomp.settings import engine_settings


class Exact(NamedTuple):
    """log Z, the posterior (T, S), the expected transitions (S, S), and the best path with its log weight."""

    log_z: float
    posterior: np.ndarray
    pairs: np.ndarray
    path: np.ndarray
    best: float


def exact(emission, transition):
    """From log weights: the emission (T, S) includes the start, and the transition is (S, S) or (T, S, S)."""
    steps, states = emission.shape
    transition = np.broadcast_to(transition, (steps, states, states))
    alpha, beta, best, pointers = [emission[0]], [np.zeros(states)], emission[0], []
    for t in range(1, steps):
        alpha.append(np.logaddexp.reduce(alpha[-1][:, None] + transition[t]) + emission[t])
        beta.append(np.logaddexp.reduce(transition[-t] + emission[-t] + beta[-1], 1))
        pointers.append((best[:, None] + transition[t]).argmax(0))
        best = (best[:, None] + transition[t]).max(0) + emission[t]
    alpha, beta, path = np.array(alpha), np.array(beta[::-1]), [best.argmax()]
    log_z = logsumexp(alpha[-1])
    pairs = sum(np.exp(alpha[t - 1, :, None] + transition[t] + emission[t] + beta[t] - log_z) for t in range(1, steps))
    for pointer in reversed(pointers):
        path.append(pointer[path[-1]])
    return Exact(log_z, np.exp(alpha + beta - log_z), pairs, np.array(path[::-1]), best.max())


@pytest.mark.parametrize(
    ("states", "steps", "chains", "form"),
    [
        (16, 9, 2, "shared"),  # the most states for which a step is written out
        (17, 9, 1, "shared"),
        (17, 9, 2, "by step"),
        (7, 2047, 1, "shared"),  # one step short of segments
        (7, 2048, 1, "shared"),
        (4, 2050, 2, "shared"),
        (4, 9, 3, "by chain"),
        (4, 9, 3, "by step"),
        (1, 1, 2, "shared"),
    ],
)
def test_all_three_recursions_on_padded_chains(states, steps, chains, form):
    rng = np.random.default_rng(0)
    shape = {"shared": (), "by chain": (chains,), "by step": (chains, steps)}[form]
    transition, emission = np.log(simplex(rng, *shape, states, states)), -rng.exponential(size=(chains, steps, states))
    lengths = np.maximum(steps - np.arange(chains) * (steps // 3), 1)
    valid = np.arange(steps)[:, None] < lengths
    logs = np.where(valid, emission.T, 0), np.moveaxis(transition, 0, -1) if shape else transition

    def run(emission, transition):
        scaled = recursions.scaled(jax.numpy.exp(emission), jax.numpy.exp(transition), valid)
        return (
            scaled,
            log_recursions.logarithmic(emission, transition, valid),
            log_recursions.viterbi(emission, transition, valid),
        )

    with engine_settings():
        (alpha, beta, total, good), safe, (path, shares) = jax.device_get(jax.jit(run)(*logs))
    assert good
    for chain, n in enumerate(lengths):
        own = transition[chain] if shape else transition
        expected = exact(emission[chain, :n], own[:n] if form == "by step" else own)
        assert_allclose([np.log(total[:n, chain]).sum(), safe.log_z[:n, chain].sum()], expected.log_z, rtol=1e-12)
        assert_allclose((alpha * beta)[:, :n, chain].T, expected.posterior, rtol=1e-9)
        assert_allclose(safe.posterior[:, :n, chain].T, expected.posterior, rtol=1e-9)
        assert_array_equal(path[:n, chain], expected.path)
        assert_allclose(shares[:n, chain].sum(), expected.best, rtol=1e-12)


@pytest.fixture
def compiled(monkeypatch):
    """The mode and the scratch bytes of everything that is compiled."""
    found, compile_ = [], executables.Compiled._compile

    def record(self, key, arguments, static):
        entry = compile_(self, key, arguments, static)
        found.append((static.get("mode"), entry.executable.memory_analysis().temp_size_in_bytes))
        return entry

    monkeypatch.setattr(executables.Compiled, "_compile", record)
    return found


def hmm(transition, scale):
    states = len(transition)
    start, mean = np.full(states, 1 / states), np.arange(states, dtype=float)[:, None]
    return {"start": start, "transition": transition, "mean": mean, "scale": np.full((states, 1), scale)}


def exact_hmm(params, x):
    emission = norm.logpdf(x, params["mean"].T, params["scale"].T)
    emission[0] += np.log(params["start"])
    with np.errstate(divide="ignore"):
        return exact(emission, np.log(params["transition"]))


def test_sharp_emissions_of_a_single_chain_need_no_logarithms(compiled):
    rng = np.random.default_rng(0)
    params, x = hmm(simplex(rng, 11, 11), 0.02), rng.integers(11, size=(50, 1)) + 0.01
    energy = models.gaussian_hmm(11).with_params(params).free_energy([x])
    assert_allclose(energy, -exact_hmm(params, x).log_z, rtol=1e-9)
    assert {mode for mode, _ in compiled} == {None, "scaled"}


@pytest.mark.parametrize(("states", "steps"), [(5, 40), (100, 1000)])
def test_a_chain_on_logarithms_is_exact_without_a_table_of_all_pairs(states, steps, compiled):
    """A left-to-right chain whose data runs right to left. The larger one's pairs are taken in slabs."""
    assert (steps * states**2 > log_recursions._KEPT_PAIRS) == (states == 100)
    params = hmm(np.triu(np.ones((states, states))) / np.arange(states, 0, -1)[:, None], states / 200)
    x = np.linspace(states, 0, steps)[:, None] + np.random.default_rng(0).normal(size=(steps, 1))
    model, expected = models.gaussian_hmm(states), exact_hmm(params, x)
    fitted = model.with_params(params)

    terms = fitted.decompose([x], "configuration")
    assert_sums_to(terms, np.array([-expected.log_z]))
    pairs = [column.kind != "entropy" and len(column.at) == 2 and column.factor != "x" for column in terms.columns]
    assert_allclose(terms.values[0, pairs], -xlogy(expected.pairs, params["transition"]).ravel(), rtol=1e-7, atol=1e-7)
    fixed = {name: value for name, value in params.items() if name != "transition"}
    stepped = fit(model, [x], init=params, fixed=fixed, smoothing=0, max_iter=1, tol=0).params["transition"]
    visits = expected.pairs.sum(1, keepdims=True)
    assert_allclose(stepped * visits, expected.pairs, rtol=1e-7, atol=1e-7)
    assert "log" in dict(compiled)
    assert max(scratch for _, scratch in compiled) < 8 * 100**2 * 1000 / 3


@pytest.mark.parametrize("point", [False, True])
def test_a_best_path_needs_no_table_of_all_pairs(point, compiled):
    rng, states, steps = np.random.default_rng(0), 90, 1000
    params, x = hmm(simplex(rng, states, states), 2.0), rng.uniform(0, states, (steps, 1))
    model, expected = models.gaussian_hmm(states), exact_hmm(params, x)
    if point:
        fitted = model.with_q(fd.mean_field(fd.point("z"))).with_params(params)
        assert_sums_to(fitted.decompose([x]), np.array([-expected.best]))
    else:
        assert_array_equal(model.with_params(params).most_probable([x])["z"][0], expected.path)
    assert max(scratch for _, scratch in compiled) < 8 * states**2 * steps / 3
