"""From a declaration to its graph."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import jax
import numpy as np
import numpyro
from jax import ShapeDtypeStruct

from fedecomp.errors import DeclarationError
from fedecomp.families import support_of
from fedecomp.graph.bounds import may_overflow
from fedecomp.graph.checks import check_graph
from fedecomp.graph.discovery import Discovery, NotConstant, Sizes, dtype_of
from fedecomp.graph.elements import without_unused
from fedecomp.graph.givens import first_that_runs, settle_types, with_fewest_integers
from fedecomp.graph.links import Link
from fedecomp.graph.messages import in_users_terms
from fedecomp.graph.program import Interval, Program
from fedecomp.graph.recording import KEY, SAME_RUNS, LateGiven, Recording
from fedecomp.graph.references import lagged, with_references
from fedecomp.graph.structure import Graph, Variable, index_ranges
from fedecomp.language import Declaration, listening
from fedecomp.settings import engine_settings
from fedecomp.tensors import plate_dim

# The operations whose result can be far larger than their operands.
_GROWING = {"mul", "dot_general", "square", "integer_pow", "pow", "shift_left"}
_TRACING = threading.RLock()


@contextmanager
def _tracing() -> Iterator[None]:
    """The settings for running a body: the engine's, with NumPyro's validation of arguments off.

    That validation would compile operations for every shape, so the fit checks the arguments instead. NumPyro has one
    switch for all threads, hence the lock.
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
        graph = first_that_runs(found, run)
        graph = with_fewest_integers(found, graph, run)
        if settle_types(found, graph):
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
        if dtype == np.float32:
            return True
        if dtype == np.int32 and op.name in _GROWING and may_overflow(program, op.outputs[0]):
            return True
    return False


def _discover(found: Discovery) -> None:
    """Make the first run of the body.

    Under tracing even `jnp.eye(3)` is a tracer. If an option or a latent's support needs such a value, the body is run
    again with its constants worked out eagerly. That is slower, because it compiles each of their operations.
    """

    def discover(zero: jax.Array, eagerly: bool) -> None:
        found.start(zero)
        evaluation = jax.ensure_compile_time_eval() if eagerly else nullcontext()
        with listening(found), evaluation:
            found.declaration.body(**found.declaration.arguments)

    with suppress(NotConstant):
        jax.make_jaxpr(discover, static_argnums=1)(np.zeros(()), False)
        if all(v.support is not None for v in found.variables.values() if v.role == "latent"):
            return
    jax.make_jaxpr(discover, static_argnums=1)(np.zeros(()), True)


def parameter_shapes(declaration: Declaration, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shapes of the parameters that the body declares before it ends or fails, for sizes that may be guesses."""
    found = Discovery(declaration, sizes)
    with _tracing(), suppress(Exception):
        first_that_runs(found, lambda: _discover(found))
    return {name: variable.shape for name, variable in found.variables.items() if variable.role == "param"}


def _limits(variables: Sequence[Variable], plates: dict[str, int | None]) -> dict[str, Interval]:
    """What the declaration says of each input's least and greatest value."""
    limits: dict[str, Interval] = {}
    for variable in variables:
        if support_of(variable.support).is_nonnegative:
            limits |= dict.fromkeys(with_references(variable.name), (0, math.inf))
    limits |= dict.fromkeys(map(plate_dim, plates), (0, np.iinfo(np.int32).max))
    return limits | index_ranges(variables, plates)


def _input_types(variables: Sequence[Variable], plates: Iterable[str], sampling: bool) -> dict[str, ShapeDtypeStruct]:
    """The inputs of the program: each variable, a reference to each that stands in a plate, and each plate's index."""
    inputs = {v.name: ShapeDtypeStruct(v.shape, dtype_of(v)) for v in variables}
    inputs |= {lagged(v.name): inputs[v.name] for v in variables if v.plates}
    inputs |= {plate_dim(plate): ShapeDtypeStruct((), np.int32) for plate in plates}
    if sampling:
        inputs[KEY] = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    return inputs


def _record(found: Discovery, sampling: bool) -> Graph:
    """Make the second run of the body, and build the graph from its jaxpr."""
    declaration = found.declaration
    variables = [copy for variable in found.variables.values() for copy in variable.copies()]
    inputs = _input_types(variables, found.plates, sampling)
    recordings: list[Recording] = []

    def record(*values: jax.Array) -> object:
        recording = Recording(found, dict(zip(inputs, values, strict=True)))
        recordings.append(recording)
        with listening(recording):
            declaration.body(**declaration.arguments)
        return [(factor.arguments, factor.log_density) for factor in recording.factors], recording.draws

    closed, returned = jax.make_jaxpr(record, return_shape=True)(*inputs.values())
    [recording] = recordings
    if absent := [name for name in found.variables if name not in recording.declared]:
        raise DeclarationError(f"{absent[0]!r} was not declared when the body ran again. {SAME_RUNS}")

    plates = {plate: length or found.sizes.get(plate) for plate, length in found.plates.items()}
    program = Program(closed, list(inputs), _limits(variables, plates))
    copies = {name for variable in variables if variable.copy for name in with_references(variable.name)}
    links = [without_unused(Link(program, node, program.names([node])), copies) for node in program.outputs]
    # What `record` returned, with a link in place of each tracer.
    links_by_factor, draws = jax.tree.unflatten(jax.tree.structure(returned), links)
    factors = tuple(traced.linked(*own) for traced, own in zip(recording.factors, links_by_factor, strict=True))
    return Graph(declaration.name, program, dict(found.variables), factors, plates, dict(found.sizes), draws)
