"""Telling whether a body is the one that was fitted, by what it computes.

The text of a traced program changes with JAX's version, and with edits that change nothing. So each factor's arguments
are evaluated instead, under the fitted parameters, at many *probes*: every joint value of the discrete inputs, with the
continuous ones spread around their typical values and on both sides of each threshold that they are compared with.
"""

from __future__ import annotations

import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
from fedecomp.storage.archive import Arrays
from fedecomp.tensors import is_plate, plate_dim

# These are part of the format: the random settings of the continuous inputs, and a probe's distance from a threshold.
_DRAWS, _BESIDE = 32, 1e-6
# These only guide the choice of probes, which a file stores.
_USUAL_PROBES, _USUAL_CELLS, _MOST_PROBES = 2**12, 2**24, 2**22
_LEAST_RANGE, _MOST_THRESHOLDS, _FEW_CELLS = 64, 32, 256
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The relative difference that other hardware and other versions of JAX may make.
_TOLERANCE = 1e-9


class _Probes(NamedTuple):
    """How one factor is probed: how many times, and the number of values of each whole-numbered input."""

    number: int
    ranges: tuple[tuple[str, int], ...]


def signature(graph: Graph) -> dict[str, Any]:
    """What a model must agree with, variable by variable, for stored parameters to be its own."""
    found: dict[str, Any] = {}
    for name, v in graph.declared.items():
        described = {"role": v.role, "shape": list(v.shape), "plates": list(v.plates), "states": v.states}
        found[name] = described | {"per_sample": v.per_sample, "factors": []}
    for factor in graph.factors:
        found[factor.variable.source]["factors"].append([factor.distribution, sorted(factor.parents)])
    return found


def _restrictions(parameter: Variable) -> str:
    """A digest of a parameter's mask and of its support's bounds."""
    support = parameter.support
    digest = hashlib.sha256(bytes([support.event_dim]))
    mask = np.broadcast_to(True if parameter.mask is None else parameter.mask, parameter.shape)
    digest.update(np.packbits(mask != 0).tobytes())
    support = getattr(support, "base_constraint", support)
    for name, default in (("lower_bound", -np.inf), ("upper_bound", np.inf)):
        digest.update(np.asarray(getattr(support, name, default), "<f8").tobytes())
    return digest.hexdigest()[:16]


def _random(name: str) -> np.random.RandomState:
    """The legacy generator's streams are the same in every version of NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def _varying_inputs(graph: Graph, factor: Factor) -> list[str]:
    names = set().union(*(link.inputs for link in factor.links))
    return sorted(name for name in names if is_plate(name) or not graph[name].shared)


def _compared_constants(graph: Graph, factor: Factor) -> list[np.ndarray]:
    constants = graph.program.constants
    comparisons = (op for link in factor.links for op in link.ops if op.name in _COMPARISONS)
    return [constants[node] for op in comparisons for node in op.inputs if node in constants]


def _thresholds(graph: Graph) -> list[float]:
    compared = (x for factor in graph.factors for x in _compared_constants(graph, factor) if x.dtype.kind == "f")
    values = np.unique(np.concatenate([np.zeros(0), *map(np.ravel, compared)]))
    return values[np.isfinite(values)][:_MOST_THRESHOLDS].tolist()


def _choose_probes(graph: Graph, factor: Factor, settings: int) -> _Probes:
    """All joint values of the discrete inputs, unless those are far more than any constant has cells."""
    program = graph.program
    read = {node for link in factor.links for op in link.ops for node in op.inputs}
    dtypes = {name: program.dtypes[node] for node, name in program.inputs.items()}
    names = _varying_inputs(graph, factor)
    whole = [name for name in names if not np.issubdtype(dtypes[name], np.floating)]

    # An index that nothing bounds runs over the longest axis, and past every number that it is compared with.
    axes = [length for node in read for length in program.shapes[node]]
    limits = [2 * int(x.max(initial=0)) for x in _compared_constants(graph, factor) if x.dtype.kind == "i"]
    unbounded = min(max(_LEAST_RANGE, *axes, *limits, 0), _MOST_PROBES)
    bounded = {name: last + 1 for name, (_, last) in graph.ranges.items()}
    bounded |= {plate_dim(plate): length for plate, length in graph.capacities.items()}
    ranges = {name: int(bounded.get(name, unbounded)) for name in whole}

    grid = math.prod(ranges.values())
    affordable = min(_USUAL_PROBES, max(_USUAL_CELLS // max(_cells(factor), 1), _DRAWS))
    number = min(grid * (settings if len(whole) < len(names) else 1), affordable)
    largest = max((program.constants[node].size for node in read if node in program.constants), default=0)
    if grid <= min(max(_USUAL_PROBES, 4 * largest), _MOST_PROBES):
        number = max(number, grid)
    return _Probes(number, tuple(ranges.items()))


def _codes(probes: _Probes, settings: int) -> np.ndarray:
    """(probes, 1 + inputs): the setting of the continuous inputs, and the value of each discrete one."""
    sizes = [size for _, size in probes.ranges]
    grid, probe = math.prod(sizes), np.arange(probes.number)
    if grid > probes.number:
        drawn = [_random(name).randint(size, size=probes.number, dtype=np.int32) for name, size in probes.ranges]
        return np.column_stack([probe % settings, *drawn])
    lap, cell = np.divmod(probe, grid)
    return np.column_stack([(lap + cell) % settings, *(np.unravel_index(cell, sizes) if sizes else ())])


def _settings(name: str, variable: Variable, params: Parameters, thresholds: Sequence[float]) -> np.ndarray:
    """(settings, *shape): values of a continuous input, within its support if it is latent."""
    shape, support = variable.shape, variable.support
    typical, unit = (np.asarray(scale[variable.name]) for scale in (params.locations, params.scales))
    noise = _random(name).standard_normal((_DRAWS + 2 * len(thresholds), *shape))
    if support is constraints.simplex:
        odds = typical * np.exp(noise)
        return odds / odds.sum(-1, keepdims=True)
    if support is constraints.positive_definite:
        stretch = np.exp(noise[..., :1])
        return stretch * typical * stretch.swapaxes(-1, -2)
    if support is constraints.unit_interval:
        values = 1 / (1 + np.exp(2 * noise))
    elif support is constraints.positive:
        values = np.where(typical > 0, typical, 1) * np.exp(2 * noise)
    elif support is None or support is constraints.real or variable.is_data:
        values = typical + unit * np.sinh(2 * noise)
    else:
        return np.broadcast_to(typical, noise.shape)
    beside = [x + side * _BESIDE * (abs(x) or 1) for x in thresholds for side in (-1, 1)]
    values[_DRAWS:] = np.reshape(beside, (-1,) + (1,) * len(shape))
    return values


def _cells(factor: Factor) -> int:
    return sum(math.prod(link.shape) for link in factor.links)


def _arguments(
    graph: Graph, factor: Factor, probes: _Probes, code: Any, values: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[Any]:
    """A factor's arguments, flattened, at the probe with this row of `_codes`."""
    inputs = dict(values)
    inputs |= {name: settings[name][code[0]] for name in _varying_inputs(graph, factor) if name in settings}
    for column, (name, size) in enumerate(probes.ranges, 1):
        shape = () if is_plate(name) else graph[name].shape
        inputs[name] = (code[column] + _random(name).randint(size, size=shape)) % size if shape else code[column]
    return [jnp.ravel(graph.program.run(link.node, inputs, {})).astype(np.float64) for link in factor.links]


@cached
def _prober(plan: Plan, members: tuple[tuple[int, _Probes], ...]) -> Any:
    """One loop over the probes of several factors, whose codes, and whose cells' weights, lie side by side.

    It gives (probes, factors, 2): Σ w y and Σ w |y| over the cells x of the factor's arguments. There
    y = sign(x) log(1 + |x|), so that no cell drowns the others.
    """
    graph = plan.graph
    columns = np.cumsum([0, *(1 + len(probes.ranges) for _, probes in members)])

    def summaries(codes: Any, weights: Any, owners: Any, values: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        def one(row: Any) -> Any:
            cells = [np.zeros(0)]
            for (i, probes), first in zip(members, columns, strict=False):
                code = [lax.index_in_dim(row, first + j, keepdims=False) for j in range(1 + len(probes.ranges))]
                cells += _arguments(graph, graph.factors[i], probes, code, values, settings)
            x = jnp.concatenate(cells)
            y = jnp.where(jnp.isfinite(x), jnp.sign(x) * jnp.log1p(jnp.abs(x)), jnp.where(x > 0, np.e, -np.pi))
            return jax.ops.segment_sum(jnp.stack([y, jnp.abs(y)], 1) * weights[:, None], owners, len(members))

        return lax.map(one, codes)

    return parameter_jit(plan, summaries)


def _checksums(plan: Plan, params: Parameters, probes: Sequence[_Probes], thresholds: Sequence[float]) -> np.ndarray:
    """(factors, settings, 2): a weighted sum over the probes of each setting, and the sum of its terms' sizes."""
    graph, count = plan.graph, _DRAWS + 2 * len(thresholds)
    whole = {name for each in probes for name, _ in each.ranges}
    names = {name for factor in graph.factors for name in _varying_inputs(graph, factor)} - whole
    continuous = (name for name in names if not is_plate(name) and current(name) in params.locations)
    settings = {name: _settings(name, graph[name], params, thresholds) for name in continuous}
    cells, codes = list(map(_cells, graph.factors)), [_codes(each, count) for each in probes]
    weights = _random("weights").uniform(1, 2, max(*cells, *map(len, codes)))

    # A loop takes long to compile, so all the factors that are cheap to probe share one.
    is_cheap = [each.number <= _USUAL_PROBES and size <= _FEW_CELLS for each, size in zip(probes, cells, strict=True)]
    loops = defaultdict(list)
    for i, each in enumerate(probes):
        loops[0 if is_cheap[i] else each.number].append(i)

    sums = np.zeros((len(probes), count, 2))
    for members in loops.values():
        rows = max(len(codes[i]) for i in members)
        repeated = np.hstack([np.resize(codes[i], (rows, codes[i].shape[1])) for i in members])
        owners = np.arange(len(members), dtype=np.int32).repeat([cells[i] for i in members])
        prober = _prober(plan, tuple((i, probes[i]) for i in members))
        found = prober(
            repeated, np.concatenate([weights[: cells[i]] for i in members]), owners, params.values, settings
        )
        for i, summary in zip(members, np.asarray(found).swapaxes(0, 1), strict=True):
            number = probes[i].number
            np.add.at(sums[i], codes[i][:, 0], summary[:number] * weights[:number, None])
    return sums


def fingerprint(plan: Plan, params: Parameters, arrays: Arrays) -> dict[str, Any]:
    """What tells this body from another with the same `signature`."""
    graph, thresholds = plan.graph, _thresholds(plan.graph)
    probes = [_choose_probes(graph, factor, _DRAWS + 2 * len(thresholds)) for factor in graph.factors]
    return {
        "parameters": {name: _restrictions(v) for name, v in graph.declared.items() if v.role == "param"},
        "thresholds": thresholds,
        "probes": [[each.number, dict(each.ranges)] for each in probes],
        "checksums": arrays.add(_checksums(plan, params, probes, thresholds)),
    }


def difference(record: Mapping[str, Any], arrays: Arrays, plan: Plan, params: Parameters) -> str | None:
    """In what a body with the stored `signature` departs from the stored `fingerprint`; None if in nothing."""
    graph = plan.graph
    for name, digest in record["parameters"].items():
        if _restrictions(graph.declared[name]) != digest:
            return f"gives {name!r} another mask or constraint"
    probes = [_Probes(number, tuple(ranges.items())) for number, ranges in record["probes"]]
    for factor, each in zip(graph.factors, probes, strict=True):
        plates = (name for name in _varying_inputs(graph, factor) if is_plate(name))
        if not set(plates).issubset(name for name, _ in each.ranges):
            return f"lets the arguments of {factor.name!r} depend on another plate's index"
    stored, found = arrays[record["checksums"]], _checksums(plan, params, probes, record["thresholds"])
    agree = (np.abs(found[..., 0] - stored[..., 0]) <= _TOLERANCE * stored[..., 1]).all(1)
    return None if agree.all() else f"computes the arguments of {graph.factors[agree.argmin()].name!r} in another way"
