"""The barrier that holds a variance at its floor, as part of the objective and in the M-step's closed forms.

Above its floor f, a variance v has no prior. Below it, w observations of variance f are added:

    log prior = -w / 2 * (f / v - 1 - log(f / v))    for v < f.

Its value and slope are 0 at the floor, so the objective is smooth. With n observations whose squares sum to S, the best
v is S / n if that is above f, and otherwise (S + w f) / (n + w), which is just under f. For a covariance the same holds
of each eigenvalue, with the channels in units of their floors. `weight` is w / 2, since an observation counts a half.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.families.conjugates import Arrays, Conjugate, Wishart
from fedecomp.tensors import Array, few_at_a_time, inverse_logdet

# A covariance whose correlations have an eigenvalue below this cannot be inverted accurately.
_LEAST_CORRELATION = 1e-10


def _excess(ratio: Array) -> jax.Array:
    """ratio - 1 - log(ratio) above 1, and 0 below."""
    over = jnp.maximum(ratio - 1, 0)
    return over - jnp.log1p(over)


def scalar_barrier(precision: Array, floor: Array) -> jax.Array:
    """Minus the log prior of these precisions, for a weight of 1."""
    return _excess(precision * floor).sum()


def matrix_barrier(precision: Array, floor: Array) -> jax.Array:
    """The same for precision matrices (..., d, d), with the floors (..., d)."""
    ratios = precision * _outer_root(floor)
    # No eigenvalue exceeds the trace, which spares most fits the decomposition.
    may_act = (jnp.trace(ratios, 0, -2, -1) > 1).any()
    return lax.cond(may_act, lambda ratios: _matrix_excess(ratios).sum(), lambda _: jnp.zeros(()), ratios)


def _outer_root(variances: Array) -> jax.Array:
    deviations = jnp.sqrt(variances)
    return deviations[..., None] * deviations[..., None, :]


def _matrix_excess(ratios: Array) -> jax.Array:
    """`_excess`, summed over each matrix's eigenvalues."""

    def on_diagonal(matrices: jax.Array) -> jax.Array:
        return _excess(jnp.linalg.eigvalsh(matrices))[..., None] * np.eye(matrices.shape[-1])

    return few_at_a_time(on_diagonal, ratios).sum((-2, -1))


def floored_mode(family: Conjugate, natural: Arrays, old: Array, floor: Array, weight: Array) -> Array:
    """The mode of a Gaussian's spread, whose family is a Gamma or a Wishart, under the barrier."""
    if isinstance(family, Wishart):
        return family.mode(_floored_matrices(family, natural, old, floor, weight), old)
    exponent = family.statistics[0].exponent
    squares, count = -natural[0], natural[1] / exponent
    is_below = (count > 0) & (squares < count * floor) & (weight > 0)
    # Rounding can carry a sum of squares below zero.
    raised = -jnp.maximum(squares, 0) - weight * floor, (count + weight) * exponent
    return family.mode(tuple(jnp.where(is_below, new, kept) for new, kept in zip(raised, natural, strict=True)), old)


def _floored_matrices(family: Wishart, natural: Arrays, old: Array, floor: Array, weight: Array) -> Arrays:
    """Natural parameters whose plain mode is the mode under the barrier."""
    count = natural[1][..., None, None]
    covariance = -(natural[0] + natural[0].mT) / 2 / jnp.where(count > 0, count, 1)
    covariance = jnp.where(count > 0, covariance, 2 * floor[..., None] * np.eye(floor.shape[-1]))
    # A component on two wild points is so long that its floor across would be lost to rounding.
    safe_floor = jnp.maximum(floor, _LEAST_CORRELATION * jnp.diagonal(covariance, 0, -2, -1))

    def loss(precision: Array, log_determinant: Array) -> Array:
        fit = (precision * covariance).sum((-2, -1)) - log_determinant
        return natural[1] * fit + weight * _matrix_excess(precision * _outer_root(floor))

    def raised() -> Arrays:
        units = _outer_root(safe_floor)
        pull = jnp.broadcast_to(weight / (jnp.abs(count) + weight), covariance.shape)
        new = covariance + units * few_at_a_time(_shortfall, covariance / units, pull)
        is_inexact = (safe_floor > floor).any(-1)

        def is_worse() -> Array:
            precision, log_determinant = inverse_logdet(new)
            before = loss(*(statistic.apply(old) for statistic in family.statistics))
            return is_inexact & (loss(precision, -log_determinant) > before)

        # Under a floor that the objective does not have, the old matrix may be better. A count of 0 keeps it.
        keeps_old = lax.cond(is_inexact.any(), is_worse, lambda: jnp.zeros_like(is_inexact))
        return -count * new, jnp.where(keeps_old, 0, natural[1])

    margin = covariance - safe_floor[..., None] * np.eye(floor.shape[-1])
    is_above = jnp.isfinite(few_at_a_time(jnp.linalg.cholesky, margin)).all()
    return lax.cond(is_above | (weight == 0), lambda: natural, raised)


def _shortfall(covariance: jax.Array, pull: jax.Array) -> jax.Array:
    """What moves each eigenvalue below 1 by the share `pull` of its way there, from 0 if it is negative."""
    values, vectors = jnp.linalg.eigh(covariance)
    rise = pull[..., 0] * (1 - jnp.clip(values, 0, 1)) - jnp.minimum(values, 0)
    return (vectors * rise[..., None, :]) @ vectors.mT
