"""The parameters that EM starts from.

1. Each parameter is put at its location, with some noise.
2. On a subsample of the data, the latents are guessed (`seeds`).
3. With those guesses held, a few M-steps fit the parameters. Noise after each breaks what symmetry is left, and keeps
   off zero whatever the subsample happened to lack.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.layout import Layout
from fedecomp.execution.passes import Expectation
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks
from fedecomp.execution.windows import Windows, divisible_plate
from fedecomp.families import support_of
from fedecomp.graph import Variable, interacts
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.seeds import make_seeds
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.maximiser import Maximiser
from fedecomp.plan import Plan
from fedecomp.tensors import Array

# The subsample has about this many elements, and at least this many samples for each state of a latent.
_ELEMENTS = 20_000
_SAMPLES_PER_STATE = 40
# Long chains are cut into excerpts of this length, of which it has at least this many for each state.
_EXCERPT = 256
_EXCERPTS_PER_STATE = 8
_SEEDED_STEPS = 2
# The noise in a real parameter's first value, as a share of its scale.
_REAL_NOISE = 0.3


def find_start(
    maximiser: Maximiser,
    corpus: Corpus,
    scaling: Scaling,
    given: Mapping[str, np.ndarray],
    smoothing: Smoothing,
    rng: np.random.Generator,
) -> tuple[Parameters, Tables]:
    """`given` holds the starts that the user chose. Of several processes, all take the first one's start."""
    plan = corpus.network.plan
    free = [variable for variable in plan.graph.variables.values() if variable.shared and variable.name not in given]
    values = {variable.name: _first_value(plan, variable, scaling, rng) for variable in free}
    params, tables = maximiser.start_at({**values, **given}, *scaling)
    if not free:
        return params, tables

    subsample = _subsample(corpus, rng)
    seeds = make_seeds(subsample, params, given, rng)
    expectation = Expectation(subsample)
    smoothing = Smoothing.of(smoothing.count, subsample.extent)
    for step in range(1, _SEEDED_STEPS + 1):
        statistics = expectation.run_seeded(params, tables, seeds)
        fitted = maximiser.step(params, statistics, smoothing, expectation).params.values
        values = {variable.name: _perturbed(variable, fitted[variable.name], scaling, rng) for variable in free}
        if step == _SEEDED_STEPS:
            values = corpus.team.from_first(values)
        params, tables = maximiser.start_at({**values, **given}, *scaling)
    return params, tables


def _first_value(plan: Plan, variable: Variable, scaling: Scaling, rng: np.random.Generator) -> np.ndarray:
    """A regression's slopes on data get no noise: the data may lie far from zero, and determines them at once."""
    name = variable.name
    value = np.asarray(scaling.locations[name], np.float64)
    if support_of(variable.support).is_real and not _is_slope_on_data(plan, name):
        value = value + _REAL_NOISE * np.asarray(scaling.scales[name]) * rng.standard_normal(variable.shape)
    return value if variable.mask is None else value * variable.mask


def _is_slope_on_data(plan: Plan, name: str) -> bool:
    if not plan.is_regression(name):
        return False
    return any(
        plan.graph[regressor].is_data and interacts(factor.arguments["loc"], name, regressor)
        for factor in plan.graph.children(name)
        if factor.gaussian
        for regressor in plan.regressors(factor)
    )


def _perturbed(variable: Variable, value: Array, scaling: Scaling, rng: np.random.Generator) -> np.ndarray:
    noise = rng.exponential(size=variable.shape)
    if variable.mask is not None:
        noise = noise * variable.mask
    location = np.asarray(scaling.locations[variable.name])
    return support_of(variable.support).perturbed(np.asarray(value), location, noise)


def _subsample(corpus: Corpus, rng: np.random.Generator) -> Corpus:
    """Random samples of this process, in memory."""
    variables = corpus.network.graph.variables.values()
    states = max((variable.states for variable in variables if variable.role == "latent"), default=0)
    elements = max(_ELEMENTS, *(variable.size for variable in variables))
    wanted = max(int(elements / max(corpus.length, 1)), _SAMPLES_PER_STATE * states, 1)
    chosen = rng.choice(corpus.count, min(wanted, corpus.count), replace=False)
    parts = corpus.pick(np.sort(chosen))
    plate = divisible_plate(corpus.network)
    if plate and any(part.data.lengths[plate][part.samples].max() > _EXCERPT for part in parts):
        parts = _excerpts(parts, plate, _EXCERPTS_PER_STATE * states, rng)
    return Corpus.in_memory(parts, Team())


def _excerpts(parts: Sequence[Stacks], plate: str, least: int, rng: np.random.Generator) -> list[Stacks]:
    """Random stretches of the samples. The choice does not depend on how the samples are divided into parts."""
    lengths = np.concatenate([part.data.lengths[plate][part.samples] for part in parts])
    windows = Windows.of(lengths, _EXCERPT, 0)
    wanted = max(int(_ELEMENTS / windows.lengths.mean()), least)
    chosen = np.sort(rng.choice(len(windows.owners), min(wanted, len(windows.owners)), replace=False))
    excerpts = []
    earlier_samples = 0
    for part in parts:
        owners = windows.owners[chosen] - earlier_samples
        is_here = (owners >= 0) & (owners < len(part.samples))
        earlier_samples += len(part.samples)
        if not is_here.any():
            continue
        samples, here = part.samples[owners[is_here]], chosen[is_here]
        data = part.data.cut(samples, windows.starts[here], windows.lengths[here])
        weights = None if part.weights is None else part.weights[samples]
        excerpts.append(Stacks(Layout(part.network, data), weights, True))
    return excerpts
