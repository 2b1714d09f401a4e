"""Loops with short steps, each compiled as one piece of machine code.

On a CPU, XLA runs a loop's body as a list of separate kernels. That costs about a microsecond in every step, which is
ten times the arithmetic of a step of a small chain. XLA compiles a whole loop as one kernel only if it is tiny, and
marks it for that with an attribute. Here larger loops get the same attribute. Such a kernel cannot call a library, as
matrix products, reductions and scatters may, so a loop that has any of those runs in the usual way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from fedecomp.tensors.numerics import Array

Carry = TypeVar("Carry")
Outputs = TypeVar("Outputs")

# The primitives that XLA always turns into plain loops, and those that only hold others.
_ARITHMETIC = "add sub mul div neg abs sqrt rsqrt exp log max min eq ne lt le gt ge and or not select_n"
_MOVES = "broadcast_in_dim concatenate convert_element_type dynamic_slice iota reshape slice squeeze transpose"
_CONTAINERS = "custom_jvp_call jit scan"
_PLAIN = frozenset(f"{_ARITHMETIC} {_MOVES} {_CONTAINERS}".split())


def fused_scan(
    step: Callable[[Carry, Any], tuple[Carry, Outputs]], start: Carry, inputs: Any, reverse: bool = False
) -> tuple[Carry, Outputs]:
    """`lax.scan`, as one kernel if the step has only elementwise arithmetic and slices."""
    loop, shapes = jax.make_jaxpr(lambda: lax.scan(step, start, inputs, reverse=reverse), return_shape=True)()

    def run(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(loop.jaxpr, operands)

    is_fusible = jax.default_backend() == "cpu" and _is_plain(loop.jaxpr)
    results = _as_one_kernel(run, *loop.consts) if is_fusible else run(*loop.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_plain(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in _PLAIN and all(map(_is_plain, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _as_one_kernel(run: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """XLA aborts if such a kernel does not use one of its operands, as may happen once it has simplified the loop.

    So the kernel also returns them all. The two barriers keep JAX from dropping those results.
    """

    @jax.jit
    def kernel(operands: Sequence[Array]) -> tuple[list[Array], Sequence[Array]]:
        operands = lax.optimization_barrier(operands)
        return run(*operands), operands

    marked = set_xla_metadata(kernel(operands), xla_cpu_small_call="true", inlineable="false")
    results, _ = lax.optimization_barrier(marked)
    return results


# A derivative may need a library.
_as_one_kernel.defjvp(jax.jvp)


def sum_of_rows(array: Array) -> Array:
    """`array.sum(0)`, written out."""
    return functools.reduce(lax.add, [lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))])
