"""Gradients through `lax.while_loop`, which JAX can only differentiate forwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

Function = Callable[..., Sequence[Any]]


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_explicit_jacobian(function: Function) -> Function:
    """The same function, whose tangent is J @ t with J found in forward mode. That product can be transposed."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if _is_real(primals[i]) and not isinstance(t, SymbolicZero)]

        def real_results(changed: dict[int, Any]) -> tuple[dict[int, Any], Sequence[Any]]:
            results = function(*(changed.get(i, x) for i, x in enumerate(primals)))
            return {j: y for j, y in enumerate(results) if _is_real(y)}, results

        jacobians, results = jax.jacfwd(real_results, has_aux=True)({i: primals[i] for i in moving})
        changes: list[Any] = [np.zeros(y.shape, jax.dtypes.float0) for y in results]
        for j, row in jacobians.items():
            changes[j] = sum(jnp.tensordot(row[i], tangents[i], tangents[i].ndim) for i in moving)
            changes[j] = changes[j].astype(results[j].dtype)
        return list(results), changes

    wrapped = jax.custom_jvp(lambda *arguments: list(function(*arguments)))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
