"""Gradients through `lax.while_loop`, which JAX can only differentiate forwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from fedecomp.tensors import Array

Function = Callable[..., Sequence[Array]]


def _is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_explicit_jacobian(function: Function) -> Function:
    """The same function, with a derivative rule that reverse mode can use.

    The rule finds the Jacobian J in forward mode and gives the tangent J @ t, a product that JAX can transpose.
    """

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        moving = [i for i, t in enumerate(tangents) if _is_real(primals[i]) and not isinstance(t, SymbolicZero)]

        def real_results(changed: dict[int, Array]) -> tuple[dict[int, Array], Sequence[Array]]:
            results = function(*(changed.get(i, x) for i, x in enumerate(primals)))
            return {j: y for j, y in enumerate(results) if _is_real(y)}, results

        # jacobians[j][i] is the derivative of result j in argument i.
        jacobians, results = jax.jacfwd(real_results, has_aux=True)({i: primals[i] for i in moving})
        changes: list[Array] = [np.zeros(y.shape, jax.dtypes.float0) for y in results]
        for j, by_argument in jacobians.items():
            change = sum(jnp.tensordot(by_argument[i], tangents[i], tangents[i].ndim) for i in moving)
            changes[j] = jnp.asarray(change).astype(results[j].dtype)
        return list(results), changes

    wrapped = jax.custom_jvp(lambda *arguments: list(function(*arguments)))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
