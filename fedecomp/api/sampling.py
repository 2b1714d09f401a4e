"""Drawing samples from the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.api.held import axes_of, read_held
from fedecomp.api.schema import Schema, network_for
from fedecomp.api.state import FitState
from fedecomp.data import Input
from fedecomp.density.links import evaluate
from fedecomp.density.packs import Picked
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import inline_jit
from fedecomp.families import support_of
from fedecomp.graph import KEY, Fingerprint, Graph, Variable, is_lagged, lagged, trace
from fedecomp.tensors import SAMPLE, Array, Tensor, plate_dim, plate_dims

Values = dict[str, Tensor]


def draw_samples(
    state: FitState, count: int, sizes: Mapping[str, int], given: Any, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Every variable of `count` samples. Those that `given` names are held at its values."""
    schema = state.schema
    held = read_held(schema, given, count)
    dims = {plate_dim(plate): length for plate, length in _lengths(schema, sizes, held.lengths).items()}
    inputs = (*held.inputs, *schema.inputs)
    if tables := _all_tables(schema, held.values):
        drawn = _draw_from_tables(tables, state.run.params.values, held.values, count, rng)
        local = {name: variable for name, variable in schema.plan.graph.declared.items() if not variable.shared}
        return {name: _for_user(schema, inputs, variable, drawn[name]) for name, variable in local.items()}

    graph = trace(schema.declaration, schema.sizes, sampling=True)
    local = {name: variable for name, variable in graph.declared.items() if not variable.shared}
    to_draw = tuple(name for name in local if name not in held.values)
    for name in to_draw:
        has_flat_prior = local[name].per_sample and (name, "") not in graph.draws
        if has_flat_prior and not support_of(local[name].support).is_simplex:
            raise DeclarationError(
                f"The per-sample {name!r} has a flat prior, which cannot be drawn from. "
                "Give it prior=, or pass its values in given=."
            )

    values = {name: Tensor(value, graph[name].dims) for name, value in state.run.params.values.items()}
    values |= {dim: Tensor(np.arange(length), (dim,)) for dim, length in dims.items()}
    for name, tensor in held.values.items():
        values |= _with_copies(local[name], tensor)
    sampler = _sampler(Fingerprint(graph), to_draw, (*dims.items(), (SAMPLE, count)))
    values |= jax.device_get(sampler(values, rng.integers(2**63)))
    return {name: _for_user(schema, inputs, variable, values[name]) for name, variable in local.items()}


def _all_tables(schema: Schema, held: Collection[str]) -> list[tuple[str, Picked]]:
    """If every variable that is not held has a packed table: these in their order, with their parameters."""
    graph, packs = schema.plan.graph, network_for(schema.plan, {}, np.float64).packs
    members = [member for pack in packs for member in pack.members.items()]
    by_variable = {table.factor.variable.name: (name, table) for name, member in members for table in member.tables}
    local = [variable for variable in graph.declared.values() if not variable.shared]
    to_draw = [variable.name for variable in local if variable.name not in held]
    if any(variable.shape for variable in local) or not by_variable.keys() >= set(to_draw):
        return []
    return [by_variable[name] for name in to_draw]


def _draw_from_tables(
    tables: Sequence[tuple[str, Picked]],
    params: Mapping[str, Array],
    held: Values,
    count: int,
    rng: np.random.Generator,
) -> Values:
    """Ancestral sampling on the host, which spares a large discrete network its compiling."""
    drawn = dict(held)
    for parameter, table in tables:
        *parents, name = table.sizes
        probabilities = np.ravel(params[parameter])[table.positions].reshape(*table.sizes.values())
        if table.factor.distribution == "Bernoulli":
            probabilities[..., 0] = 1 - probabilities[..., 0]
        rows = probabilities[tuple(np.asarray(drawn[parent].data, int) for parent in parents)]
        cumulative = np.cumsum(rows, -1)
        states = (cumulative[..., :-1] <= rng.random((count, 1)) * cumulative[..., -1:]).sum(-1, np.int32)
        drawn[name] = Tensor(states, (SAMPLE,))
    return drawn


def _lengths(schema: Schema, sizes: Mapping[str, int], held: Mapping[str, int]) -> dict[str, int]:
    """Each plate's length: its fixed one, or else that in `given`, in `sizes`, or in all samples of the fit."""
    graph = schema.plan.graph
    for name, size in sizes.items():
        exists = name in graph.plates or name in graph.sizes
        required = graph.plates.get(name) or graph.sizes.get(name, size)
        if not exists or size < 1 or size != required:
            raise DeclarationError(
                f"sizes gives {name!r} the length {size}, but the plates and their fixed lengths are {graph.plates}."
            )
        if held.get(name, size) != size:
            raise DataError(f"sizes gives {name!r} the length {size}, but given= has {held[name]}. Make them agree.")
    # In the data, a bag's plate runs over its non-zeros, and not over the tokens that are drawn.
    bags = {variable.plates[-1] for variable in graph.declared.values() if variable.counts}
    fitted = {plate: length for plate, length in (schema.lengths or {}).items() if plate not in bags}
    fixed = {plate: length for plate, length in graph.plates.items() if length}
    lengths = {**fitted, **sizes, **held, **fixed}
    for plate in graph.plates:
        if plate not in lengths:
            raise DeclarationError(
                f'The length of the plate {plate!r} is not known. Give it, as in sizes={{"{plate}": 100}}.'
            )
    return {plate: int(lengths[plate]) for plate in graph.plates}


@cached
def _sampler(
    fingerprint: Fingerprint, names: tuple[str, ...], sizes: tuple[tuple[str, int], ...]
) -> Callable[[Values, np.int64], Values]:
    """The compiled draw of these variables, from the values of all others and a seed."""
    graph = fingerprint.graph
    variables = [graph.declared[name] for name in names]

    def run(values: Values, seed: jax.Array) -> Values:
        return _draw_all(graph, variables, values, jax.random.key(seed), dict(sizes), {})

    return inline_jit(run)


def _draw_all(
    graph: Graph,
    variables: Sequence[Variable],
    values: Values,
    key: jax.Array,
    sizes: Mapping[str, int],
    steps: Mapping[str, str],
) -> Values:
    """Draw the variables in the order of declaration, stepping along each chain's plate with all that stand in it.

    Args:
        values: All that they depend on, besides one another.
        sizes: The plate dimensions whose elements are all drawn in this call.
        steps: For each plate dimension that is being stepped along, whether this is its "first" step or the "rest".
    """
    chained = [variable for variable in variables if (variable.name, "rest") in graph.draws and variable.time in sizes]
    keys = iter(jax.random.split(key, len(variables) + 3))
    if not chained:
        drawn: Values = {}
        for variable in variables:
            step = steps.get(variable.time, "") if variable.plates else ""
            drawn |= _with_copies(variable, _draw(graph, variable, step, values | drawn, next(keys), sizes))
        return drawn

    time = chained[0].time
    inside = [variable for variable in variables if time in plate_dims(variable.plates)]
    outside = [variable for variable in variables if variable not in inside]
    drawn = _draw_all(graph, outside, values, next(keys), sizes, steps)
    known = values | drawn
    other_sizes = {dim: length for dim, length in sizes.items() if dim != time}

    def draw_step(t: int | jax.Array, step: str, last: Values, key: jax.Array) -> Values:
        return _draw_all(graph, inside, _at_step(known, last, time, t), key, other_sizes, {**steps, time: step})

    def advance(last: Values, t_and_key: tuple[jax.Array, jax.Array]) -> tuple[Values, Values]:
        t, key = t_and_key
        now = draw_step(t, "rest", last, key)
        return now, now

    first = draw_step(0, "first", {}, next(keys))
    _, rest = lax.scan(advance, first, (jnp.arange(1, sizes[time]), jax.random.split(next(keys), sizes[time] - 1)))
    for name, tensor in first.items():
        whole = Tensor(jnp.concatenate([tensor.data[None], rest[name].data]), (time, *tensor.dims))
        drawn[name] = whole.expand(tensor.sizes | whole.sizes)
    return drawn


def _at_step(known: Values, last: Values, time: str, t: int | jax.Array) -> Values:
    """What step `t` of a chain can read: the `known` values at it and at the step before, and the `last` draws."""
    values = {name: tensor.at(time, t) for name, tensor in known.items()}
    for name, tensor in known.items():
        if time in tensor.dims and not is_lagged(name):
            values[lagged(name)] = tensor.at(time, t - 1)
    return values | {lagged(name): tensor for name, tensor in last.items()}


def _draw(
    graph: Graph, variable: Variable, step: str, values: Values, key: jax.Array, sizes: Mapping[str, int]
) -> Tensor:
    """One variable, for all samples and for all elements of the plates in `sizes`."""
    plates = {dim: sizes[dim] for dim in plate_dims(variable.plates) if dim in sizes}
    link = graph.draws.get((variable.name, step)) or graph.draws.get((variable.name, ""))
    if link is None:
        # Per-sample probabilities with a flat prior. Normalised exponentials are uniform on the simplex.
        weights = jax.random.exponential(key, (*plates.values(), *variable.shape))
        if variable.mask is not None:
            weights = weights * variable.mask
        drawn = Tensor(weights / weights.sum(-1, keepdims=True), (*plates, *variable.dims))
    else:
        keys = jax.random.key_data(jax.random.split(key, tuple(plates.values())))
        inputs = {name: values[name] for name in link.inputs - {KEY}}
        inputs[KEY] = Tensor(keys, (*plates, "%key"))
        drawn = evaluate(link, inputs, {}, variable.dims, (), lambda run: run())
    own_axes = dict(zip(variable.dims, variable.shape, strict=True))
    return drawn.expand(own_axes | plates).astype(np.dtype(np.int32 if variable.states else np.float64))


def _with_copies(variable: Variable, tensor: Tensor) -> Values:
    """A variable's values by its name, and by the name of each of its copies if it has any."""
    values = {variable.name: tensor}
    for copy in variable.copies():
        if copy is not variable:
            values[copy.name] = Tensor(tensor.data[copy.copy], tensor.dims[len(copy.copy) :])
    return values


def _for_user(schema: Schema, inputs: Sequence[Input], variable: Variable, tensor: Tensor) -> np.ndarray:
    """In the form that `fit` takes: the data's order of axes, labels for codes, and counts for a bag."""
    dims = [plate_dim(axis) if axis in variable.plates else "#" + axis for axis in axes_of(schema, variable).names]
    array = np.transpose(tensor.data, [tensor.dims.index(dim) for dim in (SAMPLE, *dims)]).copy()
    if variable.counts:
        return _counted(array, variable.states)
    declared = schema.declaration.categories.get(variable.name)
    labels = next((spec.labels for spec in inputs if spec.name == variable.name), declared)
    if not labels:
        return array
    unlabelled = [None] * (variable.states - len(labels))
    return np.array([*labels, *unlabelled])[array]


def _counted(tokens: np.ndarray, categories: int) -> np.ndarray:
    """From codes (..., tokens) to counts (..., categories)."""
    bags = tokens.shape[:-1]
    offsets = np.arange(math.prod(bags)).reshape(*bags, 1) * categories
    return np.bincount((offsets + tokens).ravel(), minlength=offsets.size * categories).reshape(*bags, categories)
