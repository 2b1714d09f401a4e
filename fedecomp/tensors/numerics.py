"""Elementary functions with the conventions that the engine relies on."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Stands for log 0. It is finite, so 0 log 0 is 0 in any product, and exp of it is exactly 0.
LOG_ZERO = -1e30

_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)
_VECTOR_LOG_SIZE = 4096


@jax.custom_jvp
def _vector_log(x: Any) -> Any:
    """log of positive float64s to rounding. XLA's own calls libm element by element on a CPU, five times slower.

    With x = m 2^e and m within a factor sqrt(2) of 1: log x = e log 2 + 2 atanh((m - 1) / (m + 1)).
    """
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = lax.shift_right_arithmetic(bits - _SQRT_HALF_BITS, np.int64(52))
    mantissa = lax.bitcast_convert_type(bits - lax.shift_left(exponent, np.int64(52)), np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    square, series = s * s, np.float64(2 / 19)
    for odd in range(17, 0, -2):
        series = lax.add(lax.mul(square, series), np.float64(2 / odd))
    return lax.select((x > 0) & (x < np.inf), exponent.astype(np.float64) * math.log(2) + s * series, x * np.nan)


_vector_log.defjvps(lambda tangent, _, x: tangent / x)


def safe_log(x: Any) -> Any:
    """log x, with LOG_ZERO and no gradient at 0."""
    log = _vector_log if x.dtype == np.float64 and x.size >= _VECTOR_LOG_SIZE else lax.log
    zero = lax.eq(x, x.dtype.type(0))
    return lax.select(zero, lax.full_like(x, LOG_ZERO), log(lax.select(zero, lax.full_like(x, 1), x)))


def reciprocal(x: Any) -> Any:
    """1 / x, and 0 at 0: an impossible state has no weight."""
    return lax.select(lax.eq(x, x.dtype.type(0)), x, lax.div(x.dtype.type(1), x))


def inverse_logdet(matrix: Any) -> tuple[Any, Any]:
    """The inverse and log determinant of positive definite matrices (..., d, d), whatever each row's units."""
    root = jnp.linalg.cholesky(matrix)
    eye = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    half = lax.linalg.triangular_solve(root, eye, left_side=True, lower=True)
    return half.mT @ half, 2 * jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
