"""Compiling: small functions quickly, and functions of a chunk as a loop over a stack of chunks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedecomp.inference.state import Chunk

_FAST_CODE = {"xla_cpu_prefer_vector_width": 512}
# XLA's older CPU code generator, where it still exists, compiles in half the time and gives slower loops.
_FAST_COMPILING = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def light_jit(function: Callable[..., Any]) -> Any:
    """For work on the parameters, whose time goes into compiling. It cannot be called inside another jit."""
    return jax.jit(function, compiler_options=_FAST_COMPILING)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """Chunks of one shape along a new first axis. Only the first `count` hold samples.

    A `light` one belongs to a job so small that compiling takes longer than running.
    """

    chunks: Chunk
    count: Any
    light: bool = field(metadata={"static": True})


class Kernel:
    """Runs `summed, each = function(chunk, own, *common, **static)` for every chunk of a stack, in one call.

    A chunk stays in the cache, while a stack pays for dispatch and scratch memory once. `own` and `each` are stacked
    like the chunks. Threads that meet a new shape together compile it once.
    """

    def __init__(self, function: Callable[..., Any], static: Sequence[str] = (), light: bool = False) -> None:
        self._function = jax.jit(function, static_argnames=static)
        self._loops = {
            small: jax.jit(self._over_chunks, static_argnames=static, donate_argnums=2, compiler_options=options)
            for small, options in ((True, _FAST_COMPILING), (False, _FAST_COMPILING if light else _FAST_CODE))
        }
        self._locks: dict[Any, threading.Lock] = {}
        self._ready: set[Any] = set()

    def _over_chunks(self, stack: Stack, own: Any, total: Any, *common: Any, **static: Any) -> tuple[Any, Any]:
        inputs, depth = (stack.chunks, own), len(jax.tree.leaves(stack.chunks)[0])
        function = functools.partial(self._function, **static)

        def one(i: Any) -> Any:
            return function(
                *jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False), inputs),
                *common,
            )

        def add(i: Any, state: Any) -> Any:
            summed, each = one(i)
            results = jax.tree.map(
                lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, i, 0, allow_negative_indices=False),
                state[1],
                each,
            )
            return jax.tree.map(lax.add, state[0], summed), results

        summed, each = jax.eval_shape(one, 0)
        total = jax.tree.map(jnp.zeros_like, summed) if total is None else total
        state = total, jax.tree.map(lambda x: jnp.zeros((depth, *x.shape), x.dtype), each)
        return add(0, state) if depth == 1 else lax.fori_loop(0, stack.count, add, state)

    def __call__(self, stack: Stack, own: Any, total: Any, *common: Any, **static: Any) -> tuple[Any, Any]:
        """Returns `total` (which it consumes; None is zero) plus all that is summed, and each chunk's other results."""
        loop, key = self._loops[stack.light], (stack.light, stack.chunks.shape, *stack.chunks.weights, *static.values())
        if key in self._ready:
            return loop(stack, own, total, *common, **static)
        with self._locks.setdefault(key, threading.Lock()):
            result = loop(stack, own, total, *common, **static)
            self._ready.add(key)
        return result
