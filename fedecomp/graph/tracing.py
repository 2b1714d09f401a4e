"""From a declaration to its graph."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import errors

from fedecomp.errors import DeclarationError
from fedecomp.graph.checks import check_graph
from fedecomp.graph.elements import without_unused
from fedecomp.graph.indexing import indexing_ops
from fedecomp.graph.program import Link, Program
from fedecomp.graph.recording import KEY, Discovery, NotConstant, Recording, Sizes, dtype_of
from fedecomp.graph.structure import Factor, Graph, Variable, current, lagged
from fedecomp.language import Declaration, listening
from fedecomp.settings import engine_settings
from fedecomp.tensors import plate_dim

__all__ = ["KEY", "Sizes", "parameter_shapes", "trace"]

_FIXES = {
    errors.TracerBoolConversionError: "Python's `if` cannot branch on it. Index a table with it, or use jnp.where.",
    errors.TracerArrayConversionError: "NumPy cannot take it. Use jax.numpy, as in jnp.asarray(table)[z].",
    errors.TracerIntegerConversionError: "a list cannot take it. Index a JAX array, as in jnp.stack(items)[z].",
    errors.ConcretizationTypeError: "it cannot become a Python number. Keep to jax.numpy.",
}


def trace(declaration: Declaration, sizes: Sizes, sampling: bool = False) -> Graph:
    """Run the body under JAX and check the result. With `sampling`, also trace a draw of each variable."""
    found = Discovery(declaration, sizes)
    with engine_settings(), _in_users_terms(declaration, found.variables):
        _discover(found)
        graph = _record(declaration, found, sampling)
        indices = {current(name) for op in indexing_ops(graph.program) for name in graph.program.names(op.inputs[1:])}
        integers = {name for name, variable in found.variables.items() if variable.integer}
        found.variables.update({name: _settle_given(graph, graph[name], name in indices) for name in integers})
        if integers:
            graph = _record(declaration, found, sampling)
    check_graph(graph, declaration)
    return graph


def _discover(found: Discovery) -> None:
    """Under tracing even `jnp.eye(3)` is a tracer. If an option or a range needs its value, the body is run again
    with constants worked out eagerly, which compiles each of their operations."""

    def discover(zero: Any, eagerly: bool) -> None:
        found.start(zero)
        with listening(found), jax.ensure_compile_time_eval() if eagerly else nullcontext():
            found.declaration.body(**found.declaration.arguments)

    with suppress(NotConstant):
        jax.make_jaxpr(discover, static_argnums=1)(np.zeros(()), False)
        if all(v.support is not None or v.role != "latent" for v in found.variables.values()):
            return
    jax.make_jaxpr(discover, static_argnums=1)(np.zeros(()), True)


def parameter_shapes(declaration: Declaration, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shapes of the parameters that the body declares before it ends or fails, for sizes that may be guesses."""
    found = Discovery(declaration, sizes)
    with engine_settings(), suppress(Exception):
        _discover(found)
    return {name: variable.shape for name, variable in found.variables.items() if variable.role == "param"}


def _settle_given(graph: Graph, given: Variable, is_index: bool) -> Variable:
    """A whole-numbered `given` is a category if it has a size, an integer if it indexes, and otherwise real."""
    program = graph.program
    reads = [op for op in indexing_ops(program) if given.name in map(current, program.names(op.inputs[1:]))]
    tables = [
        min(
            (
                program.shapes[op.inputs[0]][axis]
                for axis, name in program.lookup(op).items()
                if current(name) == given.name
            ),
            default=0,
        )
        for op in reads
    ]
    states = graph.sizes.get(given.name) or min((size for size in tables if size), default=0)
    return replace(given, states=states, integer=is_index and not states)


def _record(declaration: Declaration, found: Discovery, sampling: bool) -> Graph:
    copies = [copy for variable in found.variables.values() for copy in variable.copies()]
    inputs = {v.name: jax.ShapeDtypeStruct(v.shape, dtype_of(v)) for v in copies}
    inputs |= {lagged(v.name): inputs[v.name] for v in copies if v.plates}
    inputs |= {plate_dim(plate): jax.ShapeDtypeStruct((), np.int32) for plate in found.plates}
    if sampling:
        inputs[KEY] = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    runs: list[Recording] = []

    def record(*values: Any) -> Any:
        runs.append(Recording(found, dict(zip(inputs, values, strict=True))))
        with listening(runs[0]):
            declaration.body(**declaration.arguments)
        return [(r.arguments, r.log_density) for r in runs[0].readings], runs[0].draws

    closed, shapes = jax.make_jaxpr(record, return_shape=True)(*inputs.values())
    program = Program(closed, list(inputs))
    separable = {name for v in copies if v.copy for name in (v.name, lagged(v.name))}
    links = [without_unused(Link(program, node, program.names([node])), separable) for node in program.outputs]
    traced, draws = jax.tree.unflatten(jax.tree.structure(shapes), links)
    factors = tuple(
        Factor(r.variable, r.step, r.distribution, r.family, arguments, log_density, r.constraints, r.event_dims)
        for r, (arguments, log_density) in zip(runs[0].readings, traced, strict=True)
    )
    plates = {plate: length or found.sizes.get(plate) for plate, length in found.plates.items()}
    return Graph(declaration.name, program, dict(found.variables), factors, plates, dict(found.sizes), draws)


@contextmanager
def _in_users_terms(declaration: Declaration, variables: Mapping[str, Variable]) -> Iterator[None]:
    """Reword JAX's complaints about tracers, with the line of the body that caused them."""
    try:
        yield
    except tuple(_FIXES) as error:
        file = declaration.body.__code__.co_filename
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f"line {frames[-1].lineno} of {declaration.name}: `{frames[-1].line}`" if frames else declaration.name
        names = [name for name, variable in variables.items() if variable.role != "param"] or list(variables)
        fix = next(fix for kind, fix in _FIXES.items() if isinstance(error, kind))
        raise DeclarationError(
            f"In {where}, a variable ({', '.join(map(repr, names[-8:]))}) is used as a concrete value. "
            f"A variable stands for all of its values at once, so {fix}"
        ) from error
