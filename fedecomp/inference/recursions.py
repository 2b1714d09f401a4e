"""Forward-backward on arrays. S counts the states, T the steps and B the chains that run side by side.

A transition is (S, S), (S, S, B) or (T, S, S, B), indexed [previous, next]; the first step's is ignored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors import Array, materialised

# By itemsize: what is added to each transition, the least normaliser, and the greatest backward message. Within
# these, the paths that the floor adds and those that underflow loses both weigh less than rounding.
_RANGES = {8: (1e-210, 1e-90, 1e100), 4: (1e-27, 1e-10, 1e10)}

# Few long chains are cut into segments of at least this length, until this many run side by side.
_SEGMENT = 512
_LANES = {"cpu": 64, "other": 16384}
_BURN_IN = 64
# A step over this few numbers is written out. On a CPU the whole scan is then one loop, which segments cannot beat.
_TINY = 6
# On logarithms, the weights of up to this many pairs of states are kept. More are computed again on each use.
_KEPT_PAIRS = 2**22


def _push(matrix: Any, vector: Any) -> Any:
    """(next, previous[, B]) times (previous, B)."""
    if matrix.ndim > 2:
        return (matrix * vector).sum(1)
    if vector.size <= _TINY:
        return functools.reduce(jnp.add, (matrix[:, i, None] * vector[i] for i in range(len(vector))))
    return lax.dot(matrix, vector, precision="highest")


class ForwardBackward(NamedTuple):
    """The posterior is alpha * beta.

    Attributes:
        alpha, beta: (S, T, B).
        total: (T, B), each step's normaliser.
        in_range: Whether everything stayed in range, so that the result is exact.
    """

    alpha: Array
    beta: Array
    total: Array
    in_range: Array


def scaled(emission: Array, transition: Array, valid: Array | None) -> ForwardBackward:
    """The recursion on scaled probabilities.

    Args:
        emission: (S, T, B), at most 1, and 1 in padding.
        valid: (T, B), false in padding.
    """
    floor, least, greatest = _RANGES[emission.dtype.itemsize]
    transition, (states, steps, batch) = transition + floor, emission.shape
    segments = min(steps // _SEGMENT, _LANES.get(jax.default_backend(), _LANES["other"]) // batch)
    if segments >= 4 and transition.ndim == 2 and (states * batch > _TINY or jax.default_backend() != "cpu"):
        alpha, beta, total = _in_segments(emission, transition, valid, segments)
    else:
        ones = jnp.ones_like(emission[:, 0])
        alpha, total = _forward(transition, emission, ones)[1]
        beta = _backward(transition, emission, total, valid, ones)[1]
    # Sums, because XLA's min and max may lose a NaN, and with it the value that caused it.
    return ForwardBackward(alpha, beta, total, (beta.sum() < greatest) & ((1 / total).sum() < 1 / least))


def _at(array: Any, t: Any, axis: int = -2) -> Any:
    return lax.dynamic_index_in_dim(array, t, axis % array.ndim, False, allow_negative_indices=False)


def _put(array: Any, t: Any, value: Any) -> Any:
    return lax.dynamic_update_index_in_dim(array, value, t, array.ndim - 2, allow_negative_indices=False)


def _forward(transition: Any, emission: Any, predicted: Any) -> Any:
    """Returns the prediction for the step after the last, and each step's alpha and normaliser."""
    varying = transition.ndim == 4
    flipped = jnp.roll(transition, -1, 0).swapaxes(1, 2) if varying else materialised(transition.swapaxes(0, 1))

    def step(t: Any, state: Any) -> Any:
        predicted, (alphas, totals) = state
        joint = predicted * _at(emission, t)
        total = joint.sum(0)
        alpha = joint * (1 / total)
        return _push(_at(flipped, t, 0) if varying else flipped, alpha), (
            _put(alphas, t, alpha),
            _put(totals, t, total),
        )

    return lax.fori_loop(
        0, emission.shape[1], step, (predicted, (jnp.zeros_like(emission), jnp.zeros_like(emission[0])))
    )


def _backward(transition: Any, emission: Any, total: Any, valid: Any | None, beta: Any) -> Any:
    """Returns beta for the step before the first, and each step's beta."""
    steps, scale = emission.shape[1], 1 / total

    def step(i: Any, state: Any) -> Any:
        t, (beta, betas) = steps - 1 - i, state
        earlier = _push(
            _at(transition, t, 0) if transition.ndim == 4 else transition, _at(emission, t) * beta * _at(scale, t)
        )
        return (earlier if valid is None else jnp.where(_at(valid, t), earlier, 1)), _put(betas, t, beta)

    return lax.fori_loop(0, steps, step, (beta, jnp.ones_like(emission)))


def _settle(run: Callable[[Any], Any], hand_on: Callable[[Any], Any], guess: Any, rounds: int) -> Any:
    """Run all segments until each starts from what its neighbour ends with.

    Each round makes one more segment exact. A chain that forgets its past within the burn-in needs a single round.
    """
    tolerance = 64 * jnp.finfo(guess.dtype).eps

    def again(state: Any) -> Any:
        end, results = run(state[1])
        start = hand_on(end)
        return state[0] + 1, start, (jnp.abs(start - state[1]) > tolerance * start).any(), results

    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, guess)[1])
    return lax.while_loop(lambda state: state[2] & (state[0] < rounds), again, (0, guess, True, results))[3]


def _in_segments(emission: Any, transition: Any, valid: Any | None, segments: int) -> tuple[Any, Any, Any]:
    """The same recursion, parallel in time: a long chain's segments are run side by side like separate chains."""
    _, steps, batch = emission.shape
    length = -(-steps // segments)

    def cut(x: Any, fill: Any) -> Any:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, segments * length - steps), (0, 0)], constant_values=fill)
        return x.reshape(*x.shape[:-2], segments, length, batch).swapaxes(-2, -3).reshape(*x.shape[:-2], length, -1)

    def join(x: Any) -> Any:
        joined = x.reshape(*x.shape[:-1], segments, batch).swapaxes(-2, -3).reshape(*x.shape[:-2], -1, batch)
        return joined[..., :steps, :]

    emission, valid = cut(emission, 1), cut(jnp.ones((steps, batch), bool) if valid is None else valid, False)
    ones = jnp.ones_like(emission[:, 0])

    def to_next(end: Any) -> Any:
        return jnp.concatenate([ones[:, :batch], end[:, :-batch]], 1)

    guess = to_next(_forward(transition, emission[:, -_BURN_IN:], ones)[0])
    alpha, total = _settle(lambda start: _forward(transition, emission, start), to_next, guess, segments)

    def to_previous(end: Any) -> Any:
        """Rescaled so that the posterior sums to 1, since the recursion never forgets the scale of its start."""
        beta = jnp.concatenate([end[:, batch:], ones[:, :batch]], 1)
        return beta / (alpha[:, -1] * beta).sum(0)

    guess = to_previous(_backward(transition, emission[:, :_BURN_IN], total[:_BURN_IN], valid[:_BURN_IN], ones)[0])
    beta = _settle(lambda start: _backward(transition, emission, total, valid, start), to_previous, guess, segments)
    return join(alpha), join(beta), join(total)


class Logarithmic(NamedTuple):
    """Arrays of (S, T, B), by which q(z_t = j | z_t-1 = i) = exp(transition[i, j] + ahead[j] - top[i]) / total[i].

    Attributes:
        ahead: For each state of a step, the log weight of that step's emission and of all that follows.
        top, total: For each state of the step before, the normaliser in two parts, as in a stable softmax.
        log_z: (T, B), each step's share of log Z.
        weights: (T, next, previous, B), the exponential above; None where that would be large.
    """

    posterior: Any = None
    ahead: Any = None
    top: Any = None
    total: Any = None
    log_z: Any = None
    weights: Any = None


def _by_step(transition: Any) -> Callable[[Any], Any]:
    """From a step to its transition as (next, previous, B or 1). Reducing over a leading axis vectorises."""
    if transition.ndim == 4:
        return lambda t: _at(transition, t, 0).swapaxes(0, 1)
    flipped = materialised(jnp.atleast_3d(transition).swapaxes(0, 1))
    return lambda _: flipped


def _total(pairs: Any, axis: int) -> Any:
    """Sum (S, S, B) over one state. The selection keeps XLA from taking an exponential into the sum, which is slow."""
    return jnp.where(pairs == 0, 0, pairs).sum(axis)


def _back_on_logs(emission: Any, transition: Any, valid: Any | None, best: bool) -> Logarithmic:
    """With the steps first, and no posterior yet. With `best`, maxima replace the sums, and only `ahead` is kept."""
    transition_at, few = _by_step(transition), emission.size * len(emission) <= _KEPT_PAIRS

    def step(beta: Any, inputs: Any) -> Any:
        t, emitted, is_valid = inputs
        ahead = emitted + beta
        scores = transition_at(t) + ahead[:, None]
        earlier = top = scores.max(0)
        found = Logarithmic(ahead=ahead)
        if not best:
            weights = jnp.exp(scores - top)
            found = found._replace(top=top, total=_total(weights, 0), weights=weights if few else None)
            earlier = top + jnp.log(found.total)
        log_z = earlier.max(0)
        beta = earlier - log_z if is_valid is None else jnp.where(is_valid, earlier - log_z, 0)
        return beta, found._replace(log_z=log_z)

    inputs = np.arange(emission.shape[1], dtype=np.int32), emission.swapaxes(0, 1), valid
    found = lax.scan(step, jnp.zeros_like(emission[:, 0]), inputs, reverse=True)[1]
    return found._replace(log_z=found.log_z.at[0].set(normalise(found.ahead[0], 0, best)[1]))


def logarithmic(emission: Any, transition: Any, valid: Any | None) -> Logarithmic:
    """The recursion on logarithms, exact at any range."""
    found, transition_at = _back_on_logs(emission, transition, valid, best=False), _by_step(transition)

    def step(posterior: Any, inputs: Any) -> Any:
        t, here = inputs
        weights = jnp.exp(transition_at(t) + here.ahead[:, None] - here.top) if here.weights is None else here.weights
        posterior = jnp.where(t == 0, posterior, _total(weights * (posterior / here.total), 1))
        return posterior, posterior

    first = normalise(found.ahead[0], 0, False)[0]
    posterior = lax.scan(step, first, (np.arange(len(found.ahead), dtype=np.int32), found))[1]
    posterior, ahead, top, total = (x.swapaxes(0, 1) for x in (posterior, found.ahead, found.top, found.total))
    return found._replace(posterior=posterior, ahead=ahead, top=top, total=total)


def viterbi(emission: Any, transition: Any, valid: Any | None) -> tuple[Any, Any]:
    """The most probable path, and each step's share of its log weight; both (T, B). Ties go to the lowest state.

    No back-pointers are stored: the way forward works out the one that it follows, from one row of the transition.
    """
    found = _back_on_logs(emission, transition, valid, best=True)
    transition = transition if transition.ndim == 4 else jnp.atleast_3d(transition)

    def step(state: Any, inputs: Any) -> Any:
        t, ahead = inputs
        matrix = _at(transition, t, 0) if transition.ndim == 4 else transition
        row = jnp.take_along_axis(matrix, state[None, None], 0, mode="promise_in_bounds")[0]
        state = lax.argmax(jnp.where(t == 0, ahead, row + ahead), 0, np.int32)
        return state, state

    start = jnp.zeros(emission.shape[2], np.int32)
    return lax.scan(step, start, (np.arange(len(found.ahead), dtype=np.int32), found.ahead))[1], found.log_z


def normalise(log: Any, axis: int, best: bool) -> tuple[Any, Any]:
    """Probabilities and log normaliser along an axis; with `best`, the first maximum's indicator and value."""
    top = log.max(axis)
    if best:
        return jax.nn.one_hot(log.argmax(axis), log.shape[axis], axis=axis, dtype=log.dtype), top
    weights = jnp.exp(log - jnp.expand_dims(top, axis))
    total = weights.sum(axis)
    return weights / jnp.expand_dims(total, axis), top + jnp.log(total)
