"""Drawing samples from the model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import constraints

from fedecomp.api.results import Bound
from fedecomp.api.schema import settle_input
from fedecomp.data import Source
from fedecomp.errors import DataError, DeclarationError
from fedecomp.graph import KEY, Graph, Variable, is_lagged, lagged, trace
from fedecomp.inference.links import evaluate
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


def _givens(graph: Graph, bound: Bound, source: Source | None, lengths: dict[str, int], count: int) -> Values:
    givens = [variable for variable in graph.declared.values() if variable.role == "given"]
    if not givens:
        return {}
    if source is None or len(source) != count:
        raise DataError(f"To draw {count} samples, pass given= with {[v.name for v in givens]} for each of them.")
    settled = {spec.name: spec for spec in bound.schema.inputs}
    data = source.encode([settled.get(v.name) or settle_input(graph, source, v) for v in givens], {}, {})
    for plate, found in data.lengths.items():
        if found.min() != found.max():
            raise DataError(
                f"given= has several lengths along {plate!r}. Draw the samples of each length in their own call."
            )
        lengths[plate] = int(found[0])
    block = data.block(np.arange(count), lengths)
    return {v.name: Tensor(block.values[v.name], (*v.dims, *plate_dims(v.plates))) for v in givens}


def _for_user(bound: Bound, variable: Variable, tensor: Tensor) -> np.ndarray:
    """In the form that `fit` takes: the data's order of axes, labels for codes, and counts for a bag."""
    declaration = bound.schema.declaration
    axes = declaration.axes(variable.name).names if variable.is_data else (*variable.plates, *variable.axes)
    array = np.array(
        tensor.array([SAMPLE, *(plate_dim(axis) if axis in variable.plates else "#" + axis for axis in axes)])
    )
    if variable.counts:
        bags = np.arange(math.prod(array.shape[:-1])).reshape(*array.shape[:-1], 1) * variable.states
        return np.bincount((bags + array).ravel(), minlength=bags.size * variable.states).reshape(*array.shape[:-1], -1)
    labels = next(
        (spec.labels for spec in bound.schema.inputs if spec.name == variable.name),
        declaration.categories.get(variable.name),
    )
    return np.array([*labels, *[None] * (variable.states - len(labels))])[array] if labels else array


def sample(
    bound: Bound, count: int, sizes: Mapping[str, int], source: Source | None, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    schema = bound.schema
    graph = trace(schema.declaration, schema.sizes, sampling=True)
    for name, size in sizes.items():
        if (
            name not in {**graph.plates, **graph.sizes}
            or (graph.plates.get(name) or graph.sizes.get(name, size)) != size
            or size < 1
        ):
            raise DeclarationError(
                f"sizes gives {name!r} the length {size}, but the plates and their fixed lengths are {graph.plates}."
            )
    bags = {v.plates[-1] for v in graph.declared.values() if v.counts}
    lengths = {plate: n for plate, n in (schema.lengths or {}).items() if plate not in bags} | dict(sizes)
    values = _givens(graph, bound, source, lengths, count)
    lengths |= {plate: n for plate, n in graph.plates.items() if n}
    for plate in set(graph.plates).difference(lengths):
        raise DeclarationError(
            f'The length of the plate {plate!r} is not known. Give it, as in sizes={{"{plate}": 100}}.'
        )
    variables = [v for v in graph.declared.values() if not v.shared and v.role != "given"]
    for variable in (
        v
        for v in variables
        if v.per_sample and (v.name, "") not in graph.draws and v.support is not constraints.simplex
    ):
        raise DeclarationError(
            f"The per-sample {variable.name!r} has a flat prior, which cannot be drawn from. Give it prior=."
        )
    values |= {name: Tensor(value, graph[name].dims) for name, value in bound.run.shared.values.items()}
    dims = {plate_dim(plate): lengths[plate] for plate in graph.plates}
    values |= {dim: Tensor(np.arange(n), (dim,)) for dim, n in dims.items()}
    forward = jax.jit(lambda values, key: _forward(graph, variables, values, key, dims | {SAMPLE: count}, {}))
    values |= jax.device_get(forward(values, jax.random.key(rng.integers(2**63))))
    return {
        name: _for_user(bound, variable, values[name])
        for name, variable in graph.declared.items()
        if not variable.shared
    }
