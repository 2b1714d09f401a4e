"""Drawing samples from the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.api.held import axes_of, read_held
from fedecomp.api.schema import Schema
from fedecomp.api.state import FitState
from fedecomp.data import Input
from fedecomp.density.links import evaluate
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import inline_jit
from fedecomp.families import support_of
from fedecomp.graph import KEY, Fingerprint, Graph, Variable, is_lagged, lagged, trace
from fedecomp.tensors import SAMPLE, Tensor, plate_dim, plate_dims

Values = dict[str, Tensor]


def _with_copies(variable: Variable, tensor: Tensor) -> Values:
    copies = variable.copies()
    if copies[0] is variable:
        return {variable.name: tensor}
    return {variable.name: tensor} | {
        copy.name: Tensor(tensor.data[copy.copy], tensor.dims[len(copy.copy) :]) for copy in copies
    }


def _draw(graph: Graph, variable: Variable, step: str, values: Values, key: Any, sizes: Mapping[str, int]) -> Tensor:
    """One variable for all samples, and for all elements of the plates in `sizes`."""
    named = {dim: sizes[dim] for dim in plate_dims(variable.plates) if dim in sizes}
    link = graph.draws.get((variable.name, step)) or graph.draws.get((variable.name, ""))
    if link is None:
        weights = jax.random.exponential(key, (*named.values(), *variable.shape)) * (
            1 if variable.mask is None else variable.mask
        )
        drawn = Tensor(weights / weights.sum(-1, keepdims=True), (*named, *variable.dims))
    else:
        keys = jax.random.key_data(jax.random.split(key, tuple(named.values())))
        inputs = {name: values[name] for name in link.inputs - {KEY}} | {KEY: Tensor(keys, (*named, "%key"))}
        drawn = evaluate(link, inputs, {}, variable.dims, (), lambda run: run())
    return drawn.expand(dict(zip(variable.dims, variable.shape, strict=True)) | named).astype(
        np.dtype(np.int32 if variable.states else np.float64)
    )


def _forward(
    graph: Graph,
    variables: Sequence[Variable],
    values: Values,
    key: Any,
    sizes: Mapping[str, int],
    steps: Mapping[str, str],
) -> Values:
    """Draw in the order of declaration, stepping along each chain's plate with all the variables that stand in it."""
    time = next((v.time for v in variables if (v.name, "rest") in graph.draws and v.time in sizes), None)
    keys = iter(jax.random.split(key, len(variables) + 3))
    drawn: Values = {}
    if time is None:
        for variable in variables:
            step = steps.get(variable.time, "") if variable.plates else ""
            drawn |= _with_copies(variable, _draw(graph, variable, step, values | drawn, next(keys), sizes))
        return drawn
    inside = [variable for variable in variables if time[1:] in variable.plates]
    drawn = _forward(graph, [v for v in variables if v not in inside], values, next(keys), sizes, steps)
    known, rest = values | drawn, {dim: n for dim, n in sizes.items() if dim != time}

    def at(t: Any, step: str, last: Values, key: Any) -> Values:
        before = {
            lagged(name): tensor.at(time, t - 1)
            for name, tensor in known.items()
            if time in tensor.dims and not is_lagged(name)
        }
        now = (
            {name: tensor.at(time, t) for name, tensor in known.items()}
            | before
            | {lagged(n): x for n, x in last.items()}
        )
        return _forward(graph, inside, now, key, rest, {**steps, time: step})

    first = at(0, "first", {}, next(keys))
    others = lax.scan(
        lambda last, x: (at(x[0], "rest", last, x[1]),) * 2,
        first,
        (jnp.arange(1, sizes[time]), jax.random.split(next(keys), sizes[time] - 1)),
    )[1]
    for name, tensor in first.items():
        whole = Tensor(jnp.concatenate([tensor.data[None], others[name].data]), (time, *tensor.dims))
        drawn[name] = whole.expand(tensor.sizes | whole.sizes)
    return drawn


@cached
def _sampler(
    fingerprint: Fingerprint, names: tuple[str, ...], sizes: tuple[tuple[str, int], ...]
) -> Callable[..., Values]:
    """The compiled draw of these variables, from the values of all others and a seed."""
    graph = fingerprint.graph
    variables = [graph.declared[name] for name in names]

    def run(values: Values, seed: Any) -> Values:
        return _forward(graph, variables, values, jax.random.key(seed), dict(sizes), {})

    return inline_jit(run)


def _for_user(schema: Schema, inputs: Sequence[Input], variable: Variable, tensor: Tensor) -> np.ndarray:
    """In the form that `fit` takes: the data's order of axes, labels for codes, and counts for a bag."""
    dims = [plate_dim(axis) if axis in variable.plates else "#" + axis for axis in axes_of(schema, variable).names]
    array = np.transpose(tensor.data, [tensor.dims.index(dim) for dim in (SAMPLE, *dims)]).copy()
    if variable.counts:
        bags = np.arange(math.prod(array.shape[:-1])).reshape(*array.shape[:-1], 1) * variable.states
        return np.bincount((bags + array).ravel(), minlength=bags.size * variable.states).reshape(*array.shape[:-1], -1)
    declared = schema.declaration.categories.get(variable.name)
    labels = next((spec.labels for spec in inputs if spec.name == variable.name), declared)
    return np.array([*labels, *[None] * (variable.states - len(labels))])[array] if labels else array


def _lengths(schema: Schema, sizes: Mapping[str, int], held: Mapping[str, int]) -> dict[str, int]:
    """Each plate's length: its fixed one, or that in `given`, in `sizes`, or in all samples of the fit."""
    graph = schema.plan.graph
    for name, size in sizes.items():
        is_known = name in graph.plates or name in graph.sizes
        if not is_known or size < 1 or (graph.plates.get(name) or graph.sizes.get(name, size)) != size:
            raise DeclarationError(
                f"sizes gives {name!r} the length {size}, but the plates and their fixed lengths are {graph.plates}."
            )
        if held.get(name, size) != size:
            raise DataError(f"sizes gives {name!r} the length {size}, but given= has {held[name]}. Make them agree.")
    bags = {variable.plates[-1] for variable in graph.declared.values() if variable.counts}
    fitted = {plate: n for plate, n in (schema.lengths or {}).items() if plate not in bags}
    lengths = {**fitted, **sizes, **held, **{plate: n for plate, n in graph.plates.items() if n}}
    if unknown := [plate for plate in graph.plates if plate not in lengths]:
        raise DeclarationError(
            f'The length of the plate {unknown[0]!r} is not known. Give it, as in sizes={{"{unknown[0]}": 100}}.'
        )
    return {plate: int(lengths[plate]) for plate in graph.plates}


def draw_samples(
    state: FitState, count: int, sizes: Mapping[str, int], given: Any, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Every variable of `count` samples. Those that `given` names are held at its values."""
    schema = state.schema
    held = read_held(schema, given, count)
    dims = {plate_dim(plate): n for plate, n in _lengths(schema, sizes, held.lengths).items()}
    graph = trace(schema.declaration, schema.sizes, sampling=True)
    local = {name: variable for name, variable in graph.declared.items() if not variable.shared}
    drawn = tuple(name for name in local if name not in held.values)
    for name in drawn:
        if local[name].per_sample and (name, "") not in graph.draws and not support_of(local[name].support).is_simplex:
            raise DeclarationError(
                f"The per-sample {name!r} has a flat prior, which cannot be drawn from. "
                "Give it prior=, or pass its values in given=."
            )
    values = {name: Tensor(value, graph[name].dims) for name, value in state.run.params.values.items()}
    values |= {dim: Tensor(np.arange(n), (dim,)) for dim, n in dims.items()}
    for name, tensor in held.values.items():
        values |= _with_copies(local[name], tensor)
    sampler = _sampler(Fingerprint(graph), drawn, (*dims.items(), (SAMPLE, count)))
    values |= jax.device_get(sampler(values, rng.integers(2**63)))
    inputs = (*held.inputs, *schema.inputs)
    return {name: _for_user(schema, inputs, variable, values[name]) for name, variable in local.items()}
