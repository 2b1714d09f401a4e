"""A program with its branches, loops and calls inlined, so that the indexing inside them can be checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from fedecomp.graph.operations import primitives_in
from fedecomp.graph.program import Program
from fedecomp.graph.reads import is_indexing

# The most steps of a scan that are written out.
MAX_UNROLLED = 128
# By primitive, the parameter that holds the function which it calls.
_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "checkpoint": "jaxpr", "remat2": "jaxpr"}


class _Opened(Program):
    """A program with the same values as the original. Its gradients may differ, so the engine never runs it."""

    def _add_call(self, function: Callable[..., object], nodes: Sequence[int]) -> list[int]:
        """Trace a function on these nodes, and return the nodes of its results."""
        avals = [jax.ShapeDtypeStruct(self.shapes[node], self.dtypes[node]) for node in nodes]
        return self._inline(jax.make_jaxpr(function)(*avals), nodes)

    def _add_equation(self, eqn: core.JaxprEqn, inputs: Sequence[int]) -> Sequence[int]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            inner = params[_CALLS[name]]
            return self._inline(inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ()), inputs)
        if name == "cond" and not params.get("branches_platforms"):
            which, *operands = inputs
            results = [self._inline(branch, operands) for branch in params["branches"]]
            return [self._add_call(lax.select_n, [which, *cases])[0] for cases in zip(*results, strict=True)]
        is_short_scan = name == "scan" and 0 < params["length"] <= MAX_UNROLLED
        if is_short_scan and any(map(is_indexing, primitives_in(params))):
            return self._unroll(params, inputs)
        return super()._add_equation(eqn, inputs)

    def _unroll(self, params: Mapping[str, Any], inputs: Sequence[int]) -> list[int]:
        """Write out a scan. Its operands are constants, then the carry, then the arrays that it steps through."""
        if "ft_in" in params:  # Newer versions of JAX describe the three kinds of operand as one tree.
            n_constants, n_carry, _ = map(len, params["ft_in"].unpack())
        else:
            n_constants, n_carry = params["num_consts"], params["num_carry"]
        constants = inputs[:n_constants]
        carry = inputs[n_constants : n_constants + n_carry]
        rows_of_each = [self._add_call(list, [node]) for node in inputs[n_constants + n_carry :]]

        steps = range(params["length"])
        order = steps[::-1] if params["reverse"] else steps
        outputs = {}
        for step in order:
            rows = [rows[step] for rows in rows_of_each]
            results = self._inline(params["jaxpr"], [*constants, *carry, *rows])
            carry, outputs[step] = results[:n_carry], results[n_carry:]
        by_output = zip(*(outputs[step] for step in steps), strict=True)
        stacked = [self._add_call(lambda *items: jnp.stack(items), nodes)[0] for nodes in by_output]
        return [*carry, *stacked]


def opened(program: Program) -> Program:
    """The program itself if nothing indexes inside a call. A `cond` becomes a `select_n` of all its branches."""
    if not any(is_indexing(name) for op in program.ops for name in op.inner):
        return program
    return _Opened(program.closed, list(program.inputs.values()), program.limits)
