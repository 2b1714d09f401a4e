"""Forward-backward and Viterbi on logarithms, exact at any range. The arrays are laid out as in `recursions`.

The way back comes first. With i the state of the step before, and j that of the step,

    ahead_t[j] = emission_t[j] + beta_t[j],    beta_t-1[i] = log sum_j exp(transition[i, j] + ahead_t[j]) - log_z_t.

That leaves q(z_t | z_t-1), so the way forward only multiplies probabilities. Viterbi has a maximum in place of the sum.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.inference.recursions import at_step, transition_at
from fedecomp.tensors import Array, materialised, unfused

# The weights of up to this many pairs of states are kept. More are computed again on each use.
_KEPT_PAIRS = 2**22


class Logarithmic(NamedTuple):
    """Arrays of (S, T, B), by which q(z_t = j | z_t-1 = i) = exp(transition[i, j] + ahead[j] - top[i]) / total[i].

    Attributes:
        posterior: q(z_t).
        ahead: For each state of a step, the log weight of that step's emission and of all that follows.
        top, total: For each state of the step before, the normaliser in two parts, as in a stable softmax.
        log_z: (T, B), each step's share of log Z.
        weights: (T, next, previous, B), the exponential above; None where that would be large.
    """

    posterior: Array
    ahead: Array
    top: Array
    total: Array
    log_z: Array
    weights: Array | None


class BestPath(NamedTuple):
    """The states of the most probable path, and each step's share of its log weight; both (T, B)."""

    states: Array
    log_z: Array


class Probabilities(NamedTuple):
    """Normalised weights, and the logarithm of what they were divided by."""

    values: Array
    log_z: Array


class _Softmax(NamedTuple):
    """q(z_t | z_t-1), in the parts that `Logarithmic` names."""

    top: Array
    total: Array
    weights: Array | None


class _Backward(NamedTuple):
    """What the way back leaves at one step, or at all steps along a first axis. Viterbi needs no `softmax`."""

    ahead: Array
    softmax: _Softmax | None
    log_z: jax.Array


def normalise(log: Array, axis: int, best: bool) -> Probabilities:
    """Probabilities and log normaliser along an axis; with `best`, the first maximum's indicator and value."""
    top = log.max(axis)
    if best:
        return Probabilities(jax.nn.one_hot(log.argmax(axis), log.shape[axis], axis=axis, dtype=log.dtype), top)
    weights = jnp.exp(log - jnp.expand_dims(top, axis))
    total = weights.sum(axis)
    return Probabilities(weights / jnp.expand_dims(total, axis), top + jnp.log(total))


def _flipped(transition: Array) -> Callable[[Array], Array]:
    """From a step to its transition as (next, previous, B or 1). Reducing over a leading axis vectorises."""
    if transition.ndim == 4:
        return lambda t: at_step(transition, t, 0).swapaxes(0, 1)
    shared = materialised(jnp.atleast_3d(transition).swapaxes(0, 1))
    return lambda _: shared


def _backward(emission: Array, transition: Array, valid: Array | None, best: bool) -> _Backward:
    """With `best`, maxima replace the sums."""
    states, steps, _ = emission.shape
    flipped_at, keeps_weights = _flipped(transition), emission.size * states <= _KEPT_PAIRS

    def step(beta: jax.Array, inputs: tuple[Array, Array, Array | None]) -> tuple[jax.Array, _Backward]:
        t, emitted, is_valid = inputs
        ahead = emitted + beta
        scores = flipped_at(t) + ahead[:, None]
        top = scores.max(0)
        if best:
            softmax, earlier = None, top
        else:
            weights = jnp.exp(scores - top)
            softmax = _Softmax(top, unfused(weights).sum(0), weights if keeps_weights else None)
            earlier = top + jnp.log(softmax.total)
        log_z = jnp.max(earlier, 0)
        beta = earlier - log_z
        if is_valid is not None:
            beta = jnp.where(is_valid, beta, 0)
        return beta, _Backward(ahead, softmax, log_z)

    inputs = np.arange(steps, dtype=np.int32), emission.swapaxes(0, 1), valid
    _, found = lax.scan(step, jnp.zeros_like(emission[:, 0]), inputs, reverse=True)
    # The first step has no transition.
    first = normalise(found.ahead[0], 0, best)
    return found._replace(log_z=found.log_z.at[0].set(first.log_z))


def logarithmic(emission: Array, transition: Array, valid: Array | None) -> Logarithmic:
    """Forward-backward. `emission` is 0 in padding."""
    ahead, softmax, log_z = _backward(emission, transition, valid, best=False)
    assert softmax is not None
    flipped_at = _flipped(transition)

    def step(earlier: Array, inputs: tuple[Array, Array, _Softmax]) -> tuple[Array, Array]:
        t, ahead, (top, total, weights) = inputs
        if weights is None:
            weights = jnp.exp(flipped_at(t) + ahead[:, None] - top)
        posterior = jnp.where(t == 0, earlier, unfused(weights * (earlier / total)).sum(1))
        return posterior, posterior

    first = normalise(ahead[0], 0, best=False).values
    _, posterior = lax.scan(step, first, (np.arange(len(ahead), dtype=np.int32), ahead, softmax))
    return Logarithmic(
        posterior=posterior.swapaxes(0, 1),
        ahead=ahead.swapaxes(0, 1),
        top=softmax.top.swapaxes(0, 1),
        total=softmax.total.swapaxes(0, 1),
        log_z=log_z,
        weights=softmax.weights,
    )


def viterbi(emission: Array, transition: Array, valid: Array | None) -> BestPath:
    """Ties go to the lowest state.

    No back-pointers are stored: the way forward works out the one that it follows, from one row of the transition.
    """
    found = _backward(emission, transition, valid, best=True)
    _, steps, chains = emission.shape
    transition = jnp.atleast_3d(transition)

    def step(earlier: jax.Array, inputs: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
        t, ahead = inputs
        row = jnp.take_along_axis(transition_at(transition, t), earlier[None, None], 0, mode="promise_in_bounds")[0]
        state = lax.argmax(jnp.where(t == 0, ahead, row + ahead), 0, np.int32)
        return state, state

    _, states = lax.scan(step, jnp.zeros(chains, np.int32), (np.arange(steps, dtype=np.int32), found.ahead))
    return BestPath(states, found.log_z)
