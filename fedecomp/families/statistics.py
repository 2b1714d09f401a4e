"""Statistics: the functions of one variable that a log density is linear in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp

from fedecomp.tensors import Array, inverse_logdet, safe_log


@dataclass(frozen=True)
class Statistic:
    """A function of a value. Two are the same statistic if their name and exponent agree.

    Attributes:
        exponent: The power of the value that it takes; 0 if it is no power.
        reduces: How many trailing axes it sums out. Otherwise the result has the value's shape.
    """

    name: str
    exponent: float
    apply: Callable[..., Array] = field(compare=False, repr=False)
    reduces: int = 0


def function(name: str, apply: Callable[..., Array], reduces: int = 0) -> Statistic:
    """Array other statistic, of one argument or of several."""
    return Statistic(name, 0.0, apply, reduces)


def power(exponent: float) -> Statistic:
    """x ** exponent. It passes through products and powers, so `scale ** -2` finds a precision or a variance."""
    exponent = round(float(exponent), 12)
    whole = int(exponent) if exponent.is_integer() else exponent
    return Statistic("power", exponent, lambda x: x if whole == 1 else x**whole)


IDENTITY = power(1)
LOG = function("log", safe_log)
LOG1M = function("log(1 - x)", lambda x: safe_log(1 - x))
VARIANCE = function("variance", jnp.zeros_like)  # E[x^2] - E[x]^2, which does not cancel far from the origin


def _precision(matrix: Array, exponent: float) -> tuple[Array, Array]:
    """The precision matrix, and its log determinant."""
    if exponent == 1:
        return matrix, inverse_logdet(matrix)[1]
    inverse, logdet = inverse_logdet(matrix if exponent == -1 else matrix @ matrix.mT)
    return inverse, -logdet


def precision_matrix(exponent: float) -> Statistic:
    """The precision of a matrix that is a precision (exponent 1), a covariance (-1) or its Cholesky factor (-2)."""
    return Statistic("precision", exponent, lambda x: _precision(x, exponent)[0])


def log_determinant(exponent: float) -> Statistic:
    """The log determinant of `precision_matrix(exponent)`."""
    return Statistic("logdet", exponent, lambda x: _precision(x, exponent)[1], reduces=2)
