"""Elementary functions with the conventions that the engine relies on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

# On the host, on a device, or being traced. Docstrings give the shapes.
Array = jax.Array | np.ndarray

# Stands for log 0. It is finite, so 0 log 0 is 0 in any product, and exp of it is exactly 0.
LOG_ZERO = -1e30

_SQRT_HALF_BITS = np.float64(math.sqrt(0.5)).view(np.int64)
_VECTOR_SIZE = 256
# Before 0.12, XLA takes float64 logarithms on a CPU one at a time.
_SCALAR_LOG = jax.__version_info__ < (0, 12)
# log 2 in two parts. The first ends in zeros, so that its product with an exponent is exact.
_LOG_2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG_2_LOW = 1.9082149292705877e-10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


@jax.custom_jvp
def _vector_log(x: Array) -> jax.Array:
    """log of positive, finite float64s, right to rounding, in arithmetic that vectorises.

    With x = m 2^e and m within a factor sqrt(2) of 1: log x = e log 2 + 2 atanh((m - 1) / (m + 1)).
    """
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = lax.shift_right_arithmetic(bits - _SQRT_HALF_BITS, np.int64(52))
    mantissa = lax.bitcast_convert_type(bits - lax.shift_left(exponent, np.int64(52)), np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent.astype(np.float64) * math.log(2) + s * _polynomial([2 / odd for odd in range(1, 21, 2)], s * s)


_vector_log.defjvps(lambda tangent, _, x: tangent * reciprocal(x))


def _is_slow_in_xla(x: Array) -> bool:
    return _SCALAR_LOG and x.dtype == np.float64 and x.size >= _VECTOR_SIZE


def log_above(x: Array, least: float) -> jax.Array:
    """log x where x is above `least`, and LOG_ZERO elsewhere, also at NaN. It is a little faster than `safe_log`."""
    if _is_slow_in_xla(x):
        return stored(jnp.where(x > least, _vector_log(x), LOG_ZERO))
    return jnp.where(x > least, lax.log(x), LOG_ZERO)


@jax.custom_jvp
def _vector_exp(x: Array) -> jax.Array:
    """exp of float64s up to 0, right to rounding, in half of XLA's time.

    With x = n log 2 + r and |r| at most log 2 / 2: exp x = 2^n exp r. At n = -1023, the bits of 2^n are those of 0.
    """
    x = lax.max(x, -1023 * math.log(2))
    n = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = x - n * _LOG_2_HIGH - n * _LOG_2_LOW
    # Beside 2^52, a whole number stands in the lowest bits of a float.
    exponent = lax.bitcast_convert_type(n + (2.0**52 + 1023), np.int64)
    power = lax.bitcast_convert_type(lax.shift_left(exponent, np.int64(52)), np.float64)
    return stored(power * _polynomial([1 / math.factorial(k) for k in range(14)], r))


_vector_exp.defjvps(lambda tangent, result, _: tangent * result)


def exp_of_negative(x: Array) -> jax.Array:
    """exp x, for x up to 0."""
    is_slow = x.dtype == np.float64 and x.size >= _VECTOR_SIZE and jax.default_backend() == "cpu"
    return _vector_exp(x) if is_slow else lax.exp(x)


def _polynomial(coefficients: Sequence[float], x: Array) -> jax.Array:
    """The sum of coefficients[k] x^k, by Estrin's scheme, whose products do not wait for one another."""
    terms = [x.dtype.type(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        paired = [lax.add(low, lax.mul(high, x)) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        unpaired = terms[2 * len(paired) :]
        terms = paired + unpaired
        x = lax.mul(x, x)
    return terms[0]


def safe_log(x: Array) -> jax.Array:
    """log x, with LOG_ZERO and no gradient at 0."""
    if _is_slow_in_xla(x):
        # x - x turns an infinite x, for which `_vector_log` would give a finite number, into NaN.
        return jnp.where(x > 0, _vector_log(x) + (x - x), jnp.where(x == 0, LOG_ZERO, np.nan))
    zero = lax.eq(x, x.dtype.type(0))
    return lax.select(zero, lax.full_like(x, LOG_ZERO), lax.log(lax.select(zero, lax.full_like(x, 1), x)))


class _Shifted(NamedTuple):
    """Gamma(x) = Gamma(y) / product, where y is large enough for asymptotic series.

    Attributes:
        y: x + 10 where x is under 10, and else x.
        product: x (x + 1) ... (y - 1).
        slope: The product's derivative in x.
    """

    y: jax.Array
    product: jax.Array
    slope: jax.Array


def _shifted(x: Array) -> _Shifted:
    small = jnp.minimum(x, 10.0)
    pairs = small * (small + 9)  # (x + i)(x + 9 - i) = pairs + i (9 - i)
    product = np.polynomial.Polynomial.fromroots([-i * (9 - i) for i in range(5)])
    value, slope = (_polynomial(p.coef.astype(float).tolist(), pairs) for p in (product, product.deriv()))
    return _Shifted(
        y=jnp.where(x < 10, x + 10, x),
        product=jnp.where(x < 10, value, 1),
        slope=jnp.where(x < 10, slope * (2 * small + 9), 0),
    )


@jax.jit
def digamma(x: Array) -> jax.Array:
    """For x > 0. JAX's also covers negative x, at ten times the cost."""
    y, product, slope = _shifted(x)
    series = _polynomial([0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))], y**-2)
    return safe_log(y) - 0.5 / y - series - slope / product


@jax.custom_jvp
@jax.jit
def log_gamma(x: Array) -> jax.Array:
    """For x > 0, by Stirling's series."""
    y, product, _ = _shifted(x)
    series = _polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], y**-2) / y
    return (y - 0.5) * safe_log(y) - y + 0.5 * math.log(2 * math.pi) + series - safe_log(product)


log_gamma.defjvps(lambda tangent, _, x: tangent * digamma(x))


@jax.custom_jvp
def materialised(x: Array) -> jax.Array:
    """x, computed once.

    XLA copies cheap arithmetic into every loop that reads its result, also where that is broadcast, and folds a
    transpose into a slower matrix product. It does neither across a division, here by a 1 that it cannot foresee.
    An optimisation barrier would not do: it is gone before loops are fused.
    """
    one = x.dtype.type(1)
    return lax.div(x, lax.max(lax.min(x, one), one))


materialised.defjvps(lambda tangent, *_: tangent)


_unchanged = jax.jit(lax.optimization_barrier)


def stored(x: Array) -> jax.Array:
    """x, written to memory by a loop of its own shape. Unlike `materialised`, it is not fused into any that reads it.

    It passes through a call that XLA may not inline. That costs a little time, so it suits large arrays.
    """
    if jax.default_backend() != "cpu":
        return jnp.asarray(x)
    # The extra axis keeps the loop from writing over an operand, which would stop it from being vectorised.
    return lax.squeeze(set_xla_metadata(_unchanged(lax.expand_dims(x, [0])), inlineable="false"), [0])


def unfused(x: Array) -> jax.Array:
    """x, kept out of a sum that follows. XLA would fuse it into the reduction, which is several times slower.

    A selection is the one operation that it does not take in.
    """
    return jnp.where(x == 0, 0, x)


def reciprocal(x: Array) -> jax.Array:
    """1 / x, and 0 at 0: an impossible state has no weight."""
    return lax.select(lax.eq(x, x.dtype.type(0)), x, lax.div(x.dtype.type(1), x))
