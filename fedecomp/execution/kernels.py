"""Compiling: small functions quickly, and functions of a chunk as a loop over a stack of chunks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedecomp.density.state import Batch
from fedecomp.execution.executables import Compiled
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, sharing

_FAST_CODE = {"xla_cpu_prefer_vector_width": 512}
# Stacks already keep all cores busy, and handing half of a small loop to another thread costs more than the loop.
_SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
# XLA's older CPU code generator, where it still exists, compiles in half the time and gives slower loops.
_OLDER = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# Tables of fewer cells than these take longer to optimise for than to compute.
_TINY, _SMALL = 2**11, 2**17


def _quick(level: int) -> dict[str, Any]:
    return _OLDER | {"xla_backend_optimization_level": level} if jax.default_backend() == "cpu" else {}


def parameter_jit(plan: Plan, function: Callable[..., Any]) -> Any:
    """For work on the parameters alone. It cannot be called inside another jit."""
    cells = sum(map(plan.cells, plan.graph.factors)) + sum(v.size for v in plan.graph.variables.values() if v.shared)
    return Compiled(function, _FAST_CODE if cells > _SMALL else _quick(int(cells > _TINY)))


def inline_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is called both by itself and inside compiled code, of which it then becomes a part."""
    alone = Compiled(function)

    def call(*arguments: Any) -> Any:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
        return (function if is_traced else alone)(*arguments)

    return call


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """Chunks of one shape along a new first axis. Only the first `count` hold samples.

    A `light` one belongs to a job so small that compiling takes longer than running.
    """

    chunks: Batch
    count: Any
    light: bool = field(metadata={"static": True})


class Kernel:
    """Runs `summed, each = function(chunk, own, *common, **static)` for every chunk of a stack, in one call.

    A chunk stays in the cache, while a stack pays for dispatch and scratch memory once. `own` and `each` are stacked
    like the chunks. `static` names the keyword arguments, for whose values it is compiled.
    """

    def __init__(self, function: Callable[..., Any], static: Sequence[str] = (), light: bool = False) -> None:
        loop, self._static = functools.partial(_over_chunks, function), frozenset(static)
        self._loops = {
            (small, serial): Compiled(
                loop, (_quick(1) if small or light else _FAST_CODE) | (_SERIAL if serial else {}), donated=[2]
            )
            for small, serial in itertools.product((False, True), repeat=2)
        }

    def __call__(self, stack: Stack, own: Any, total: Any, *common: Any, **static: Any) -> tuple[Any, Any]:
        """Returns `total` (which it consumes; None is zero) plus all that is summed, and each chunk's other results."""
        assert self._static.issuperset(static)
        return self._loops[stack.light, len(stack.chunks.weights[SAMPLE].data) > 1](
            stack, own, total, *common, **static
        )


def _over_chunks(
    function: Callable[..., Any], stack: Stack, own: Any, total: Any, *common: Any, **static: Any
) -> tuple[Any, Any]:
    inputs, depth = (stack.chunks, own), len(jax.tree.leaves(stack.chunks)[0])
    # Traced once, for the shapes of its results and for the loop.
    traced = jax.jit(sharing()(functools.partial(function, **static)))

    def one(i: Any) -> Any:
        row = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False), inputs)
        return traced(*row, *common)

    def add(i: Any, state: Any) -> Any:
        def put(rows: Any, row: Any) -> Any:
            return lax.dynamic_update_index_in_dim(rows, row, i, 0, allow_negative_indices=False)

        summed, each = one(i)
        return jax.tree.map(lax.add, state[0], summed), jax.tree.map(put, state[1], each)

    summed, each = jax.eval_shape(one, 0)
    total = jax.tree.map(jnp.zeros_like, summed) if total is None else total
    state = total, jax.tree.map(lambda x: jnp.zeros((depth, *x.shape), x.dtype), each)
    return add(0, state) if depth == 1 else lax.fori_loop(0, stack.count, add, state)
