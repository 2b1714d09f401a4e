"""Forward-backward on arrays. S counts the states, T the steps and B the chains that run side by side.

A transition is (S, S), (S, S, B) or (T, S, S, B), indexed [previous, next]; the first step's is ignored.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# By itemsize: what is added to each transition, the least normaliser, and the greatest backward message. Within
# these, the paths that the floor adds and those that underflow loses both weigh less than rounding.
_RANGES = {8: (1e-200, 1e-100, 1e180), 4: (1e-22, 1e-14, 1e14)}


def _push(matrix: Any, vector: Any) -> Any:
    """(next, previous[, B]) times (previous, B)."""
    return lax.dot(matrix, vector, precision="highest") if matrix.ndim == 2 else (matrix * vector).sum(1)


def scaled(emission: Any, transition: Any, valid: Any | None) -> tuple[Any, Any, Any, Any]:
    """The recursion on scaled probabilities.

    Args:
        emission: (T, S, B), at most 1, and 1 in padding.
        valid: (T, B), false in padding.

    Returns:
        alpha and beta, (T, S, B), whose product is the posterior; each step's normaliser, (T, B); and whether
        everything stayed in range, so that the result is exact.
    """
    floor, least, greatest = _RANGES[emission.dtype.itemsize]
    transition = transition + floor
    varying = transition if transition.ndim == 4 else None
    flipped = None if transition.ndim == 4 else transition.swapaxes(0, 1)

    def forward(predicted: Any, step: Any) -> Any:
        joint = predicted * step[0]
        total = joint.sum(0)
        alpha = joint * (1 / total)
        return _push(flipped if step[1] is None else step[1].swapaxes(0, 1), alpha), (alpha, total)

    def backward(beta: Any, step: Any) -> Any:
        earlier = _push(transition if step[1] is None else step[1], step[0] * beta * step[2])
        return (earlier if step[3] is None else jnp.where(step[3], earlier, 1)), beta

    ones = jnp.ones_like(emission[0])
    alpha, total = lax.scan(forward, ones, (emission, None if varying is None else jnp.roll(varying, -1, 0)))[1]
    beta = lax.scan(backward, ones, (emission, varying, 1 / total, valid), reverse=True)[1]
    return alpha, beta, total, ((beta.max(1) < greatest * total) & (total > least)).all()


def logarithmic(emission: Any, transition: Any, valid: Any | None, best: bool) -> tuple[Any, Any, Any]:
    """The recursion on logarithms, exact at any range. With `best`, Q is all on the most probable path (Viterbi).

    Returns the posterior (T, S, B), q(next | previous) as (T, S, S, B), and each step's share of log Z, (T, B).
    """
    steps, states, batch = emission.shape
    transition = jnp.broadcast_to(
        transition[..., None] if transition.ndim == 2 else transition, (steps, states, states, batch)
    )
    linked = (np.arange(steps) > 0)[:, None] & (True if valid is None else valid)

    def backward(beta: Any, step: Any) -> Any:
        conditional, earlier = normalise(jnp.where(step[2], step[1], 0) + step[0] + beta, 1, best)
        top = earlier.max(0)
        return earlier - top, (conditional, top)

    def forward(posterior: Any, conditional: Any) -> Any:
        return ((posterior[:, None] * conditional).sum(0),) * 2

    conditional, log_z = lax.scan(backward, jnp.zeros_like(emission[0]), (emission, transition, linked), reverse=True)[
        1
    ]
    return lax.scan(forward, jnp.full_like(emission[0], 1 / states), conditional)[1], conditional, log_z


def normalise(log: Any, axis: int, best: bool) -> tuple[Any, Any]:
    """Probabilities and log normaliser along an axis; with `best`, the first maximum's indicator and value."""
    top = log.max(axis)
    if best:
        return jax.nn.one_hot(log.argmax(axis), log.shape[axis], axis=axis, dtype=log.dtype), top
    weights = jnp.exp(log - jnp.expand_dims(top, axis))
    total = weights.sum(axis)
    return weights / jnp.expand_dims(total, axis), top + jnp.log(total)
