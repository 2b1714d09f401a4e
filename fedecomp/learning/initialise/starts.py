"""The parameters that EM starts from: M-steps on seeded latents, with noise that breaks what symmetry is left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.layout import Layout
from fedecomp.execution.passes import Expectation
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks
from fedecomp.execution.windows import Windows, divisible_plate
from fedecomp.graph import Variable, interacts
from fedecomp.learning.initialise.seeds import make_seeds
from fedecomp.learning.m_step.maximisation import Maximiser
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.plan import Plan

_ELEMENTS = 20_000
_SAMPLES_PER_STATE = 40
_EXCERPT, _EXCERPTS_PER_STATE = 256, 8
_ROUNDS = 2
_REAL_NOISE = 0.3
_SHUFFLE = 0.1


def _subsample(corpus: Corpus, rng: np.random.Generator) -> Corpus:
    states = max((v.states for v in corpus.network.graph.variables.values() if v.role == "latent"), default=0)
    elements = max(_ELEMENTS, *(v.size for v in corpus.network.graph.variables.values()))
    count = min(max(int(elements / max(corpus.length, 1)), _SAMPLES_PER_STATE * states, 1), corpus.count)
    parts = corpus.pick(np.sort(rng.choice(corpus.count, count, replace=False)))
    plate = divisible_plate(corpus.network)
    if plate and any(part.data.lengths[plate][part.samples].max() > _EXCERPT for part in parts):
        parts = _excerpts(parts, plate, _EXCERPTS_PER_STATE * states, rng)
    return Corpus.in_memory(parts, Team())


def _excerpts(parts: Sequence[Stacks], plate: str, least: int, rng: np.random.Generator) -> list[Stacks]:
    """Random stretches of the samples. The choice does not depend on how the samples are divided into parts."""
    windows = Windows.of(np.concatenate([part.data.lengths[plate][part.samples] for part in parts]), _EXCERPT, 0)
    count = min(max(int(_ELEMENTS / windows.lengths.mean()), least), len(windows.owners))
    chosen, found, first = np.sort(rng.choice(len(windows.owners), count, replace=False)), [], 0
    for part in parts:
        mine = chosen[(first <= windows.owners[chosen]) & (windows.owners[chosen] < first + len(part.samples))]
        samples, first = part.samples[windows.owners[mine] - first], first + len(part.samples)
        if len(mine):
            data = part.data.cut(samples, windows.starts[mine], windows.lengths[mine])
            found.append(
                Stacks(Layout(part.network, data), None if part.weights is None else part.weights[samples], True)
            )
    return found


def _multiplies_data(plan: Plan, name: str) -> bool:
    pairs = (
        (f.arguments["loc"], other) for f in plan.graph.children(name) if f.gaussian for other in plan.regressors(f)
    )
    return any(plan.graph[other].is_data and interacts(loc, name, other) for loc, other in pairs)


def _noisy(plan: Plan, variable: Variable, typical: Any, unit: Any, rng: np.random.Generator) -> np.ndarray:
    """A regression's slopes on data start at zero: the data may lie far from zero, and determines them at once."""
    value = np.asarray(typical, np.float64)
    solved = plan.is_regression(variable.name) and _multiplies_data(plan, variable.name)
    if variable.support is constraints.real and not solved:
        value = value + _REAL_NOISE * np.asarray(unit) * rng.standard_normal(variable.shape)
    return value if variable.mask is None else value * variable.mask


def _shuffled(variable: Variable, value: Any, typical: Any, rng: np.random.Generator) -> np.ndarray:
    """Mix in a random value, so that nothing which the subsample happened to lack starts at zero."""
    value, noise = (
        np.asarray(value),
        rng.exponential(size=variable.shape) * (1 if variable.mask is None else variable.mask),
    )
    if variable.support is constraints.simplex:
        return (1 - _SHUFFLE) * value + _SHUFFLE * noise / noise.sum(-1, keepdims=True)
    if variable.support is constraints.unit_interval:
        return (1 - _SHUFFLE) * value + _SHUFFLE * noise / (1 + noise)
    if variable.support is constraints.positive or variable.support is constraints.nonnegative:
        return np.where(np.isfinite(value) & (value > 0), value, typical * (noise > 0)) * np.exp(
            0.1 * _SHUFFLE * (noise - 1)
        )
    return np.where(np.isfinite(value).all(), value, typical)


def find_start(
    maximiser: Maximiser,
    corpus: Corpus,
    scales: tuple[dict[str, Any], dict[str, Any]],
    given: Mapping[str, np.ndarray],
    smoothing: Smoothing,
    rng: np.random.Generator,
) -> tuple[Parameters, Tables]:
    """`scales` holds the typical values and units, and `given` the starts that the user chose.

    Of several processes, all take the first one's start.
    """
    free = [v for v in corpus.network.graph.variables.values() if v.shared and v.name not in given]
    typical, units = scales
    params, tables = maximiser.at(
        {v.name: _noisy(maximiser.plan, v, typical[v.name], units[v.name], rng) for v in free} | dict(given), *scales
    )
    if not free:
        return params, tables
    sample = _subsample(corpus, rng)
    seeds, expectation = make_seeds(sample, params, given, rng), Expectation(sample)
    smoothing = Smoothing(smoothing.count, *map(np.float64, sample.extent))
    for turn in range(_ROUNDS):
        found = maximiser.step(
            params, expectation.run_seeded(params, tables, seeds), smoothing, expectation.revisit
        ).params.values
        values = {v.name: _shuffled(v, found[v.name], np.asarray(typical[v.name]), rng) for v in free}
        values = corpus.team.from_first(values) if turn == _ROUNDS - 1 else values
        params, tables = maximiser.at(values | dict(given), *scales)
    return params, tables
