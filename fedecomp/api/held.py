"""The values that `sample(given=)` holds variables at.

Drawing in the order of declaration gives the exact conditional distribution if whatever a held variable depends on is
held too. Anything else needs inference, and is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.reading import settle_input
from fedecomp.api.schema import Schema
from fedecomp.data import Axes, Input, Source
from fedecomp.errors import DataError
from fedecomp.graph import Graph, Variable
from fedecomp.tensors import Tensor, plate_dims


class Held(NamedTuple):
    """By variable its values for all samples, how each was read, and the lengths of the plates that they stand in."""

    values: dict[str, Tensor]
    inputs: tuple[Input, ...]
    lengths: dict[str, int]


def axes_of(schema: Schema, variable: Variable) -> Axes:
    """The axes of a variable as the user passes and gets it, without the sample axis."""
    return schema.declaration.axes(variable.name) if variable.is_data else Axes((*variable.plates, *variable.axes))


def read_held(schema: Schema, given: Any, count: int) -> Held:
    """`given` is None, or `count` samples in any form that `fit` takes."""
    graph, declaration = schema.plan.graph, schema.declaration
    required = [name for name, variable in graph.declared.items() if variable.role == "given"]
    names = _names(schema, given, required)
    if not set(required) <= set(names):
        raise DataError(f"To draw {count} samples, pass given= with {required} for each of them.")
    if not names:
        return Held({}, (), {})
    _check_held(graph, names)

    variables = [graph.declared[name] for name in names]
    axes = {variable.name: axes_of(schema, variable) for variable in variables}
    source = Source(given, axes, declaration.categories)
    if len(source) != count:
        raise DataError(f"To draw {count} samples, pass given= with {names} for each of them; it has {len(source)}.")
    # The held variables are read as if they were the model's data.
    inputs = tuple(_input(schema, source, variable) for variable in variables)
    data = replace(schema, declaration=replace(declaration, data=axes), inputs=inputs).encode(given)
    lengths = {plate: _one_length(plate, by_sample) for plate, by_sample in data.lengths.items()}
    arrays = data.padded(np.arange(count), lengths).values
    values = {v.name: Tensor(arrays[v.name], (*v.dims, *plate_dims(v.plates))) for v in variables}
    return Held(values, inputs, lengths)


def _names(schema: Schema, given: Any, required: Sequence[str]) -> list[str]:
    """The variables that `given` names. A bare array stands for the model's `fd.given`."""
    if given is None or (isinstance(given, dict) and not given):
        return []
    axes = {name: found for name, found in schema.declaration.data.items() if name in required}
    names = Source(given, axes, {}).names
    if names is None and len(required) != 1:
        raise DataError("given= does not say which variable it holds. Pass a dict from names to values.")
    return list(required if names is None else names)


def _check_held(graph: Graph, names: Sequence[str]) -> None:
    local = [name for name, variable in graph.declared.items() if not variable.shared]
    unknown = [name for name in names if name not in local]
    if unknown:
        raise DataError(
            f"given= names {unknown}, but the variables of a sample are {local}. Leave the others out; "
            "shared parameters are set by with_params."
        )
    for factor in graph.factors:
        name = factor.variable.source
        if name not in names:
            continue
        if factor.variable.counts:
            raise DataError(
                f"given= cannot hold {name!r}, because counts do not say which token is which. Leave it out."
            )
        parents = {graph[parent].source for parent in factor.parents if not graph[parent].shared}
        drawn = sorted(parents.difference(names))
        if drawn:
            raise DataError(
                f"given= holds {name!r} but not {drawn}, on which it depends, and sample cannot draw a cause given its "
                f"effect. Hold those too, or leave {name!r} out; posterior(X) gives the latents' distribution."
            )


def _input(schema: Schema, source: Source, variable: Variable) -> Input:
    """How to read a variable: as the fit did, if it saw it. No value may be missing or new."""
    name = variable.name
    spec = next((spec for spec in schema.inputs if spec.name == name), None)
    if spec is None:
        spec = settle_input(schema.plan.graph, source, variable)
        if spec.shape != variable.shape:
            raise DataError(f"given= has values of shape {spec.shape} for {name!r}, which has shape {variable.shape}.")
        shows_all_labels = variable.is_data and len(spec.labels or ()) == spec.size
        is_ordered = name in schema.declaration.categories or shows_all_labels
        if spec.labels is not None and not is_ordered:
            raise DataError(
                f"given= has labels for {name!r}, whose order is unknown. Pass codes from 0 to {spec.size - 1}, or "
                "for an input list its labels in fd.model(categories=...)."
            )
    return replace(spec, optional=False)


def _one_length(plate: str, lengths: np.ndarray) -> int:
    if lengths.min() != lengths.max():
        raise DataError(
            f"given= has several lengths along {plate!r}. Draw the samples of each length in their own call."
        )
    return int(lengths[0])
