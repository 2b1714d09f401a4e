"""From a declaration to its graph."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.distributions import constraints

from fedecomp.errors import DeclarationError
from fedecomp.graph import givens
from fedecomp.graph.bounds import may_overflow
from fedecomp.graph.checks import check_graph
from fedecomp.graph.elements import without_unused
from fedecomp.graph.messages import in_users_terms
from fedecomp.graph.program import Interval, Link, Program
from fedecomp.graph.recording import KEY, SAME_RUNS, Discovery, LateGiven, NotConstant, Recording, Sizes, dtype_of
from fedecomp.graph.references import lagged
from fedecomp.graph.structure import Factor, Graph, Variable, index_ranges
from fedecomp.language import Declaration, listening
from fedecomp.settings import engine_settings
from fedecomp.tensors import plate_dim

__all__ = ["KEY", "Sizes", "parameter_shapes", "trace"]

_GROWING = {"mul", "dot_general", "square", "integer_pow", "pow", "shift_left"}
_TRACING = threading.RLock()


@contextmanager
def _tracing() -> Iterator[None]:
    """NumPyro validates arguments eagerly, which compiles operations for every shape. The fit checks them instead.

    NumPyro's switch is one for all threads, hence the lock.
    """
    with engine_settings(), _TRACING, numpyro.validation_enabled(False):
        yield


def trace(declaration: Declaration, sizes: Sizes, sampling: bool = False) -> Graph:
    """Run the body under JAX and check the result. With `sampling`, also trace a draw of each variable."""
    found = Discovery(declaration, sizes)

    def run() -> Graph:
        while True:
            _discover(found)
            with suppress(LateGiven):
                return _record(found, sampling)

    with _tracing(), in_users_terms(declaration, found.variables):
        graph = givens.first_that_runs(found, run)
        graph = givens.with_fewest_integers(found, graph, run)
        if givens.settle_types(found, graph):
            graph = _record(found, sampling)
        if _is_too_narrow(graph.program):
            found.wide = True
            with suppress(TypeError, ValueError):  # The body asks for int32, as lax.div(z, jnp.int32(2)) does.
                graph = _record(found, sampling)
    check_graph(graph, declaration)
    return graph


def _is_too_narrow(program: Program) -> bool:
    """Whether int32 inputs lose digits: a product may overflow, and JAX computes z / 3 or sqrt(z) in float32."""
    for op in program.ops:
        if not op.inputs or program.dtypes[op.inputs[0]] != np.int32:
            continue
        dtype = program.dtypes[op.outputs[0]]
        if dtype == np.float32 or (dtype == np.int32 and op.name in _GROWING and may_overflow(program, op.outputs[0])):
            return True
    return False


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
    with _tracing(), suppress(Exception):
        givens.first_that_runs(found, lambda: _discover(found))
    return {name: variable.shape for name, variable in found.variables.items() if variable.role == "param"}


def _is_nonnegative(support: Any) -> bool:
    return support is constraints.simplex or bool(np.all(getattr(support, "lower_bound", -1) >= 0))


def _limits(variables: Sequence[Variable], plates: dict[str, int | None]) -> dict[str, Interval]:
    """What the declaration says of each input's least and greatest value."""
    nonnegative = [step for v in variables if _is_nonnegative(v.support) for step in (v.name, lagged(v.name))]
    limits: dict[str, Interval] = dict.fromkeys(nonnegative, (0, math.inf))
    limits |= dict.fromkeys(map(plate_dim, plates), (0, np.iinfo(np.int32).max))
    return limits | index_ranges(variables, plates)


def _record(found: Discovery, sampling: bool) -> Graph:
    declaration = found.declaration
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
    if absent := [name for name in found.variables if name not in runs[0].declared]:
        raise DeclarationError(f"{absent[0]!r} was not declared when the body ran again. {SAME_RUNS}")
    plates = {plate: length or found.sizes.get(plate) for plate, length in found.plates.items()}
    program = Program(closed, list(inputs), _limits(copies, plates))
    separable = {name for v in copies if v.copy for name in (v.name, lagged(v.name))}
    links = [without_unused(Link(program, node, program.names([node])), separable) for node in program.outputs]
    traced, draws = jax.tree.unflatten(jax.tree.structure(shapes), links)
    factors = tuple(
        Factor(r.variable, r.step, r.distribution, r.family, arguments, log_density, r.constraints, r.event_dims)
        for r, (arguments, log_density) in zip(runs[0].readings, traced, strict=True)
    )
    return Graph(declaration.name, program, dict(found.variables), factors, plates, dict(found.sizes), draws)
