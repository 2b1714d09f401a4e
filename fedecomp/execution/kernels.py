"""The three ways to compile: a function of the parameters, one that may be inlined, and a loop over chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.state import Batch
from fedecomp.execution import compiler
from fedecomp.execution.compiler import Effort
from fedecomp.execution.executables import Compiled
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, Array, sharing

Result = TypeVar("Result")
# Arrays in any nest of tuples, lists, dicts and registered classes.
PyTree = Any

# The cells of a model's tables up to which the least effort pays, and low effort.
_TINY_TABLES = 2**11
_SMALL_TABLES = 2**17


def parameter_jit(plan: Plan, function: Callable[..., Result]) -> Callable[..., Result]:
    """For work on the parameters alone. It cannot be called inside another jit."""
    cells = sum(plan.cells(factor) for factor in plan.graph.factors)
    cells += sum(variable.size for variable in plan.graph.variables.values() if variable.shared)
    if cells <= _TINY_TABLES:
        effort = Effort.LEAST
    elif cells <= _SMALL_TABLES:
        effort = Effort.LOW
    else:
        effort = Effort.FULL
    return Compiled(function, compiler.options(effort))


def sweep_effort(network: Network) -> Effort:
    """For a kernel that sweeps. Where all tables are packed it only gathers rows, which no effort makes faster."""
    is_all_packed = network.packs and len(network.terms) == len(network.packs)
    return Effort.LOW if is_all_packed else Effort.FULL


def inline_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is called both by itself and inside compiled code, of which it then becomes a part."""
    alone = Compiled(function)

    def call(*arguments: PyTree) -> PyTree:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return function(*arguments)
        return alone(*arguments)

    return call


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """Chunks of one shape along a new first axis.

    Attributes:
        count: How many of them hold samples. It is no part of the shape, so any number runs in the same code.
        small_job: Compiling for this stack's job takes longer than running it.
    """

    chunks: Batch
    count: Array
    small_job: bool = field(metadata={"static": True})

    @property
    def depth(self) -> int:
        """The number of chunks that there is room for."""
        return len(self.chunks.weights[SAMPLE].data)


class KernelResult(NamedTuple):
    """What a kernel's function gives, first summed over the chunks, and then stacked like them."""

    total: PyTree
    by_chunk: PyTree


class Kernel:
    """Runs `summed, each = function(chunk, own, *common, **static)` for every chunk of a stack, in one call.

    A chunk stays in the cache, while a stack pays for dispatch and scratch memory once.

    Args:
        effort: For a large job. A small job's is always low.
    """

    def __init__(self, function: Callable[..., tuple[PyTree, PyTree]], effort: Effort = Effort.FULL) -> None:
        self.loop = functools.partial(over_chunks, function)
        self._compiled = {
            (small_job, one_thread): Compiled(
                self.loop, compiler.options(Effort.LOW if small_job else effort, one_thread), donated=[2]
            )
            for small_job in (False, True)
            for one_thread in (False, True)
        }

    def __call__(self, stack: Stack, own: PyTree, total: PyTree, *common: PyTree, **static: Hashable) -> KernelResult:
        """Start the loop, and return without waiting for it.

        Args:
            own: Arrays that are stacked like the chunks.
            total: What the sums are added to, or None for zero. Its buffers are reused, so it cannot be read again.
            common: Arrays that all chunks get whole.
            static: Values that the loop is compiled for.
        """
        # A chunk that fills a stack by itself is large enough to be split between cores.
        one_thread = stack.depth > 1
        return self._compiled[stack.small_job, one_thread](stack, own, total, *common, **static)


def over_chunks(
    function: Callable[..., tuple[PyTree, PyTree]],
    stack: Stack,
    own: PyTree,
    total: PyTree,
    *common: PyTree,
    **static: Hashable,
) -> KernelResult:
    """A `Kernel`'s loop, for use inside other compiled code."""
    # Jitted so that it is traced once, both for the shapes of its results and for the loop.
    traced = jax.jit(sharing()(functools.partial(function, **static)))

    def run_chunk(i: jax.Array | int) -> tuple[PyTree, PyTree]:
        chunk, chunks_own = jax.tree.map(lambda rows: compiler.get_row(rows, i), (stack.chunks, own))
        return traced(chunk, chunks_own, *common)

    def add_chunk(i: jax.Array | int, so_far: KernelResult) -> KernelResult:
        summed, each = run_chunk(i)
        return KernelResult(
            jax.tree.map(lax.add, so_far.total, summed),
            jax.tree.map(lambda rows, row: compiler.set_row(rows, i, row), so_far.by_chunk, each),
        )

    summed, each = jax.eval_shape(run_chunk, 0)
    if total is None:
        total = jax.tree.map(jnp.zeros_like, summed)
    start = KernelResult(total, jax.tree.map(lambda row: jnp.zeros((stack.depth, *row.shape), row.dtype), each))
    if stack.depth == 1:
        return add_chunk(0, start)
    return lax.fori_loop(0, stack.count, add_chunk, start)
