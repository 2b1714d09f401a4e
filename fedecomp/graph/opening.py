"""A program with its branches, loops and calls opened, so that the indexing inside them can be checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from fedecomp.graph.program import Program, primitives_in
from fedecomp.graph.reads import is_indexing

# The most steps of a scan that are written out.
MAX_UNROLLED = 128
_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "checkpoint": "jaxpr", "remat2": "jaxpr"}


class _Opened(Program):
    """It computes the same values. Its gradients may differ, so the engine never runs it."""

    def _call(self, function: Callable[..., Any], nodes: Sequence[int]) -> list[int]:
        avals = [jax.ShapeDtypeStruct(self.shapes[node], self.dtypes[node]) for node in nodes]
        return self._open(jax.make_jaxpr(function)(*avals), nodes)

    def _record(self, eqn: Any, inputs: Sequence[int]) -> Sequence[int]:
        name = eqn.primitive.name
        if name in _CALLS:
            inner = eqn.params[_CALLS[name]]
            return self._open(inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ()), inputs)
        if name == "cond" and not eqn.params.get("branches_platforms"):
            branches = [self._open(branch, inputs[1:]) for branch in eqn.params["branches"]]
            return [self._call(lax.select_n, [inputs[0], *cases])[0] for cases in zip(*branches, strict=True)]
        is_short = name == "scan" and 0 < eqn.params["length"] <= MAX_UNROLLED
        if is_short and any(map(is_indexing, primitives_in(eqn.params))):
            return self._unroll(eqn.params, inputs)
        return super()._record(eqn, inputs)

    def _unroll(self, params: Any, inputs: Sequence[int]) -> list[int]:
        if "ft_in" in params:  # Newer versions of JAX describe the three kinds of operand as one tree.
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        constants, carry = inputs[:fixed], inputs[fixed : fixed + carried]
        rows = [self._call(list, [node]) for node in inputs[fixed + carried :]]
        steps, outputs = range(params["length"]), {}
        for step in reversed(steps) if params["reverse"] else steps:
            results = self._open(params["jaxpr"], [*constants, *carry, *(row[step] for row in rows)])
            carry, outputs[step] = results[:carried], results[carried:]
        columns = zip(*(outputs[step] for step in steps), strict=True)
        return [*carry, *(self._call(lambda *items: jnp.stack(items), column)[0] for column in columns)]


def opened(program: Program) -> Program:
    """The program itself if nothing indexes inside a call. A `cond` becomes a `select_n` of all its branches."""
    if not any(is_indexing(name) for op in program.ops for name in op.inner):
        return program
    return _Opened(program.closed, list(program.inputs.values()), program.limits)
