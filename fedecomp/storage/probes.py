"""Checksums of what a body computes, which hold in any version of JAX and for any way of writing the body.

Each factor's arguments are evaluated under the fitted parameters at many *probes*. A probe is a value for each of the
factor's discrete inputs, together with a *setting* of the continuous ones. The settings lie around the inputs'
locations, and on both sides of each threshold that the body compares with.

The checksums are part of the file format, so nothing that enters them may change.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import constraints

from fedecomp.density.state import Parameters
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.graph import Factor, Graph, Variable, current
from fedecomp.plan import Plan
from fedecomp.storage.archive import Arrays, Record
from fedecomp.tensors import Array, is_plate, plate_dim

# Part of the format: the number of random settings, and a setting's relative distance from a threshold.
_RANDOM_SETTINGS = 32
_BESIDE = 1e-6
# These only guide the choice of probes, which a file stores.
_USUAL_PROBES = 2**12
_MOST_PROBES = 2**22
_USUAL_CELLS = 2**24
_FEW_CELLS = 256
_LEAST_RANGE = 64
_MOST_THRESHOLDS = 32
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The relative difference that other hardware and other versions of JAX may make.
_TOLERANCE = 1e-9


class _Probes(NamedTuple):
    """How one factor is probed: how many times, and the number of values of each discrete input."""

    number: int
    ranges: tuple[tuple[str, int], ...]


def encode_checksums(plan: Plan, params: Parameters, arrays: Arrays) -> Record:
    """Choose probes for each factor, and record them with their checksums."""
    thresholds = _thresholds(plan.graph)
    probes = [_choose_probes(plan.graph, factor, _count_settings(thresholds)) for factor in plan.graph.factors]
    return {
        "thresholds": thresholds,
        "probes": [[each.number, dict(each.ranges)] for each in probes],
        "checksums": arrays.add(_checksums(plan, params, probes, thresholds)),
    }


def factor_with_unprobed_plate(record: Record, graph: Graph) -> Factor | None:
    """The first factor that reads a plate's index to which the stored probes give no value."""
    for factor, (_, ranges) in zip(graph.factors, record["probes"], strict=True):
        if any(is_plate(name) and name not in ranges for name in _varying_inputs(graph, factor)):
            return factor
    return None


def agreeing_factors(record: Record, arrays: Arrays, plan: Plan, params: Parameters) -> np.ndarray:
    """(factors,): whether each factor gives its stored checksums at the stored probes."""
    probes = [_Probes(number, tuple(ranges.items())) for number, ranges in record["probes"]]
    stored_sums, magnitudes = np.moveaxis(arrays[record["checksums"]], -1, 0)
    sums = _checksums(plan, params, probes, record["thresholds"])[..., 0]
    return (np.abs(sums - stored_sums) <= _TOLERANCE * magnitudes).all(1)


def _random(name: str) -> np.random.RandomState:
    """The legacy generator's streams are the same in every version of NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def _varying_inputs(graph: Graph, factor: Factor) -> list[str]:
    """The inputs of a factor's arguments that are not shared parameters."""
    names = set().union(*(link.inputs for link in factor.links))
    return sorted(name for name in names if is_plate(name) or not graph[name].shared)


def _cells(factor: Factor) -> int:
    return sum(math.prod(link.shape) for link in factor.links)


def _compared_constants(graph: Graph, factor: Factor, kind: str) -> list[np.ndarray]:
    """The constants, of this kind of dtype, that the factor's arguments compare something with."""
    constants = graph.program.constants
    comparisons = [op for link in factor.links for op in link.ops if op.name in _COMPARISONS]
    compared = [constants[node] for op in comparisons for node in op.inputs if node in constants]
    return [constant for constant in compared if constant.dtype.kind == kind]


def _thresholds(graph: Graph) -> list[float]:
    compared = [np.ravel(constant) for factor in graph.factors for constant in _compared_constants(graph, factor, "f")]
    values = np.unique(np.concatenate([np.zeros(0), *compared]))
    return values[np.isfinite(values)][:_MOST_THRESHOLDS].tolist()


def _count_settings(thresholds: Sequence[float]) -> int:
    return _RANDOM_SETTINGS + 2 * len(thresholds)


def _choose_probes(graph: Graph, factor: Factor, settings: int) -> _Probes:
    """All joint values of the discrete inputs, unless those are far more than any constant has cells."""
    program = graph.program
    operands = {node for link in factor.links for op in link.ops for node in op.inputs}
    dtypes = {name: program.dtypes[node] for node, name in program.inputs.items()}
    names = _varying_inputs(graph, factor)
    discrete = [name for name in names if not np.issubdtype(dtypes[name], np.floating)]

    # An index that nothing bounds runs over the longest axis, and past every number that it is compared with.
    axes = [length for node in operands for length in program.shapes[node]]
    limits = [2 * int(constant.max(initial=0)) for constant in _compared_constants(graph, factor, "i")]
    unbounded = min(max([_LEAST_RANGE, *axes, *limits]), _MOST_PROBES)
    bounded = {name: last + 1 for name, (_, last) in graph.ranges.items()}
    bounded |= {plate_dim(plate): length for plate, length in graph.capacities.items()}
    ranges = {name: int(bounded.get(name, unbounded)) for name in discrete}

    joint_values = math.prod(ranges.values())
    wanted = joint_values * settings if len(discrete) < len(names) else joint_values
    affordable = min(_USUAL_PROBES, max(_USUAL_CELLS // max(_cells(factor), 1), _RANDOM_SETTINGS))
    number = min(wanted, affordable)
    largest_constant = max((program.constants[node].size for node in operands if node in program.constants), default=0)
    if joint_values <= min(max(_USUAL_PROBES, 4 * largest_constant), _MOST_PROBES):
        number = max(number, joint_values)
    return _Probes(number, tuple(ranges.items()))


def _codes(probes: _Probes, settings: int) -> np.ndarray:
    """(probes, 1 + discrete inputs): each probe's setting, and its value of each discrete input."""
    sizes = [size for _, size in probes.ranges]
    joint_values, probe = math.prod(sizes), np.arange(probes.number)
    if joint_values > probes.number:
        drawn = [_random(name).randint(size, size=probes.number, dtype=np.int32) for name, size in probes.ranges]
        return np.column_stack([probe % settings, *drawn])
    lap, joint_value = np.divmod(probe, joint_values)
    values = np.unravel_index(joint_value, sizes) if sizes else ()
    return np.column_stack([(lap + joint_value) % settings, *values])


def _settings(name: str, variable: Variable, params: Parameters, thresholds: Sequence[float]) -> np.ndarray:
    """(settings, *shape): values of a continuous input, within its support if it is latent.

    This does not use the table of supports, because a new row there must not change a stored checksum.
    """
    shape, support = variable.shape, variable.support
    location = np.asarray(params.locations[variable.name])
    scale = np.asarray(params.scales[variable.name])
    noise = _random(name).standard_normal((_count_settings(thresholds), *shape))
    if support is constraints.simplex:
        odds = location * np.exp(noise)
        return odds / odds.sum(-1, keepdims=True)
    if support is constraints.positive_definite:
        stretch = np.exp(noise[..., :1])
        return stretch * location * stretch.swapaxes(-1, -2)
    if support is constraints.unit_interval:
        values = 1 / (1 + np.exp(2 * noise))
    elif support is constraints.positive:
        values = np.where(location > 0, location, 1) * np.exp(2 * noise)
    elif support is None or support is constraints.real or variable.is_data:
        values = location + scale * np.sinh(2 * noise)
    else:
        return np.broadcast_to(location, noise.shape)
    beside = [threshold + side * _BESIDE * (abs(threshold) or 1) for threshold in thresholds for side in (-1, 1)]
    values[_RANDOM_SETTINGS:] = np.reshape(beside, (-1,) + (1,) * len(shape))
    return values


def _arguments(
    graph: Graph,
    factor: Factor,
    probes: _Probes,
    code: Sequence[jax.Array],
    values: Mapping[str, Array],
    settings: Mapping[str, Array],
) -> list[jax.Array]:
    """A factor's arguments, flattened, at the probe that has this row of `_codes`."""
    setting, *states = code
    inputs = dict(values)
    inputs |= {name: settings[name][setting] for name in _varying_inputs(graph, factor) if name in settings}
    for (name, size), state in zip(probes.ranges, states, strict=True):
        shape = () if is_plate(name) else graph[name].shape
        inputs[name] = (state + _random(name).randint(size, size=shape)) % size if shape else state
    return [jnp.ravel(graph.program.run(link.node, inputs, {})).astype(np.float64) for link in factor.links]


@cached
def _prober(plan: Plan, members: tuple[tuple[int, _Probes], ...]) -> Callable[..., jax.Array]:
    """One compiled loop over the probes of several factors, which `members` gives by their positions in the graph.

    The factors' codes lie side by side, and so do the cells x of their arguments, each with a weight w and an owner.
    The result is (probes, members, 2): Σ w y and Σ w |y|, where y = sign(x) log(1 + |x|) so that no cell drowns the
    others.
    """
    graph = plan.graph
    first_columns = np.cumsum([0, *(1 + len(probes.ranges) for _, probes in members)])

    def summaries(
        codes: Array, weights: Array, owners: Array, values: Mapping[str, Array], settings: Mapping[str, Array]
    ) -> jax.Array:
        def summary(row: jax.Array) -> jax.Array:
            cells: list[Array] = [np.zeros(0)]
            for (position, probes), first in zip(members, first_columns, strict=False):
                code = [lax.index_in_dim(row, first + j, keepdims=False) for j in range(1 + len(probes.ranges))]
                cells += _arguments(graph, graph.factors[position], probes, code, values, settings)
            x = jnp.concatenate(cells)
            y = jnp.where(jnp.isfinite(x), jnp.sign(x) * jnp.log1p(jnp.abs(x)), jnp.where(x > 0, math.e, -np.pi))
            return jax.ops.segment_sum(jnp.stack([y, jnp.abs(y)], 1) * weights[:, None], owners, len(members))

        return lax.map(summary, codes)

    return parameter_jit(plan, summaries)


def _loops(probes: Sequence[_Probes], cells: Sequence[int]) -> list[list[int]]:
    """The positions of the factors that share each loop. A loop takes long to compile, so all cheap ones share one."""
    by_length = defaultdict(list)
    for position, each in enumerate(probes):
        is_cheap = each.number <= _USUAL_PROBES and cells[position] <= _FEW_CELLS
        by_length[0 if is_cheap else each.number].append(position)
    return list(by_length.values())


def _checksums(plan: Plan, params: Parameters, probes: Sequence[_Probes], thresholds: Sequence[float]) -> np.ndarray:
    """(factors, settings, 2): a weighted sum over the probes of each setting, and the sum of its terms' magnitudes."""
    graph = plan.graph
    discrete = {name for each in probes for name, _ in each.ranges}
    others = {name for factor in graph.factors for name in _varying_inputs(graph, factor)} - discrete
    continuous = [name for name in others if not is_plate(name) and current(name) in params.locations]
    settings = {name: _settings(name, graph[name], params, thresholds) for name in continuous}
    cells = [_cells(factor) for factor in graph.factors]
    codes = [_codes(each, _count_settings(thresholds)) for each in probes]
    weights = _random("weights").uniform(1, 2, max(*cells, *map(len, codes)))

    sums = np.zeros((len(probes), _count_settings(thresholds), 2))
    for members in _loops(probes, cells):
        rows = max(len(codes[i]) for i in members)
        repeated_codes = np.hstack([np.resize(codes[i], (rows, codes[i].shape[1])) for i in members])
        cell_weights = np.concatenate([weights[: cells[i]] for i in members])
        owners = np.arange(len(members), dtype=np.int32).repeat([cells[i] for i in members])
        prober = _prober(plan, tuple((i, probes[i]) for i in members))
        summaries = np.asarray(prober(repeated_codes, cell_weights, owners, params.values, settings))
        for column, i in enumerate(members):
            number = probes[i].number
            np.add.at(sums[i], codes[i][:, 0], summaries[:number, column] * weights[:number, None])
    return sums
