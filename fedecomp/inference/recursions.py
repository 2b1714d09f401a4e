"""Forward-backward on scaled probabilities. S counts the states, T the steps and B the chains that run side by side.

    alpha_t = emission_t * (alpha_t-1 @ transition) / total_t,   where total_t makes it sum to 1
    beta_t-1 = transition @ (emission_t * beta_t) / total_t

The posterior is alpha * beta, and log Z is the sum of log total. A transition is (S, S), (S, S, B) or (T, S, S, B),
indexed [previous, next]; the first step's is ignored. Where floats cannot hold these, `log_recursions` takes over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors import Array, materialised, unfused
from fedecomp.tensors.loops import fused_scan, sum_of_rows


class _Range(NamedTuple):
    """Within these limits, the paths that the floor adds and those that underflow loses weigh less than rounding."""

    transition_floor: float
    least_total: float
    greatest_beta: float


# By itemsize.
_RANGES = {8: _Range(1e-210, 1e-90, 1e100), 4: _Range(1e-27, 1e-10, 1e10)}

# Few long chains are cut into segments of at least this length, until this many run side by side.
_SEGMENT = 512
_LANES = {"cpu": 64, "other": 16384}
_FEWEST_SEGMENTS = 4
# The steps of its neighbour from which a segment's start is first guessed.
_BURN_IN = 64
# Up to this many states, a step's sums are written out, so that the whole pass is one kernel.
_WRITTEN_OUT = 16
# On a CPU, segments cannot beat such a kernel whose steps have this few numbers.
_TINY = 6

_Results = TypeVar("_Results")


class ForwardBackward(NamedTuple):
    """The result of both passes.

    Attributes:
        alpha, beta: (S, T, B).
        total: (T, B), each step's normaliser.
        in_range: Whether everything stayed in range, so that the result is exact.
    """

    alpha: Array
    beta: Array
    total: Array
    in_range: Array


class _Filtered(NamedTuple):
    """The result of the forward pass."""

    alpha: Array
    total: Array


def scaled(emission: Array, transition: Array, valid: Array | None) -> ForwardBackward:
    """Both passes.

    Args:
        emission: (S, T, B), at most 1, and 1 in padding.
        valid: (T, B), false in padding.
    """
    limits = _RANGES[emission.dtype.itemsize]
    transition = transition + limits.transition_floor
    segments = _count_segments(emission, transition)
    if segments > 1:
        alpha, beta, total = _in_segments(emission, transition, valid, segments)
    else:
        ones = jnp.ones_like(emission[:, 0])
        _, (alpha, total) = _forward(transition, emission, ones)
        _, beta = _backward(transition, emission, total, valid, ones)
    # A sum, because XLA's min and max may lose a NaN, and with it the value that caused it.
    excess = _sum_states(beta) * (1 / limits.greatest_beta) + (1 / total) * limits.least_total
    in_range = unfused(excess).sum() < 1
    return ForwardBackward(alpha, beta, total, in_range)


def at_step(array: Array, t: Array, axis: int = -2) -> jax.Array:
    """The slice of one step. By default the array ends in (T, B)."""
    return lax.dynamic_index_in_dim(array, t, axis % array.ndim, keepdims=False, allow_negative_indices=False)


def transition_at(transition: Array, t: Array) -> Array:
    """One step's transition, whether or not all steps share it."""
    return at_step(transition, t, 0) if transition.ndim == 4 else transition


def _sum_states(array: Array) -> Array:
    return array.sum(0) if len(array) > _WRITTEN_OUT else sum_of_rows(array)


def _times(matrix: Array, vector: Array) -> Array:
    """(S, S) or (S, S, B), times (S, B)."""
    states = len(vector)
    if states > _WRITTEN_OUT:
        return (matrix * vector).sum(1) if matrix.ndim > 2 else lax.dot(matrix, vector, precision="highest")
    matrix = matrix.reshape(states, states, -1)
    products = (lax.index_in_dim(matrix, i, 1, keepdims=False) * lax.index_in_dim(vector, i) for i in range(states))
    return functools.reduce(lax.add, products)


def _forward(transition: Array, emission: Array, predicted: Array) -> tuple[Array, _Filtered]:
    """From the prediction (S, B) for the first step: that for the step after the last, and each step's results."""
    steps = emission.shape[1]
    # Indexed [next, previous], and at each step the transition that leaves it.
    if transition.ndim == 4:
        onward = jnp.roll(transition, -1, 0).swapaxes(1, 2)
    else:
        onward = materialised(transition.swapaxes(0, 1))

    def step(predicted: Array, t: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = predicted * at_step(emission, t)
        total = _sum_states(joint)
        return _times(transition_at(onward, t), joint) * (1 / total), (joint, total)

    predicted, found = fused_scan(step, predicted, lax.iota(np.int32, steps))
    joint, total = found
    return predicted, _Filtered(joint.swapaxes(0, 1) * (1 / total), total)


def _backward(
    transition: Array, emission: Array, total: Array, valid: Array | None, beta: Array
) -> tuple[Array, Array]:
    """From beta (S, B) at the last step: beta at the step before the first, and at each step."""
    steps, scale = emission.shape[1], 1 / total

    def step(beta: Array, t: Array) -> tuple[Array, Array]:
        earlier = _times(transition_at(transition, t), at_step(emission, t) * beta) * at_step(scale, t)
        if valid is not None:
            earlier = jnp.where(at_step(valid, t), earlier, 1)
        return earlier, beta

    first, betas = fused_scan(step, beta, lax.iota(np.int32, steps), reverse=True)
    return first, betas.swapaxes(0, 1)


def _count_segments(emission: Array, transition: Array) -> int:
    """Into how many segments to cut each chain; 1 where that would not pay."""
    states, steps, chains = emission.shape
    backend = jax.default_backend()
    if transition.ndim > 2 or (backend == "cpu" and states * chains <= _TINY):
        return 1
    segments = min(steps // _SEGMENT, _LANES.get(backend, _LANES["other"]) // chains)
    return segments if segments >= _FEWEST_SEGMENTS else 1


def _in_segments(emission: Array, transition: Array, valid: Array | None, segments: int) -> tuple[Array, Array, Array]:
    """alpha, beta and total, parallel in time: a long chain's segments run side by side like separate chains."""
    _, steps, chains = emission.shape
    length = -(-steps // segments)

    def cut(array: Array, padding: float) -> Array:
        """From (..., T, B) to (..., length, segments * B)."""
        leading = array.shape[:-2]
        margins = [(0, 0) for _ in leading] + [(0, segments * length - steps), (0, 0)]
        by_segment = jnp.pad(array, margins, constant_values=padding).reshape(*leading, segments, length, chains)
        return by_segment.swapaxes(-2, -3).reshape(*leading, length, -1)

    def join(array: Array) -> Array:
        """Undo `cut`."""
        leading = array.shape[:-2]
        by_segment = array.reshape(*leading, length, segments, chains).swapaxes(-2, -3)
        return by_segment.reshape(*leading, -1, chains)[..., :steps, :]

    emission = cut(emission, 1)
    valid = cut(jnp.ones((steps, chains), bool) if valid is None else valid, False)
    ones = jnp.ones_like(emission[:, 0])

    def to_next(end: Array) -> Array:
        return jnp.concatenate([ones[:, :chains], end[:, :-chains]], 1)

    guess, _ = _forward(transition, emission[:, -_BURN_IN:], ones)
    alpha, total = _settle(lambda start: _forward(transition, emission, start), to_next, to_next(guess), segments)

    def to_previous(end: Array) -> Array:
        """Rescaled so that the posterior sums to 1, since the recursion never forgets the scale of its start."""
        beta = jnp.concatenate([end[:, chains:], ones[:, :chains]], 1)
        return beta / (alpha[:, -1] * beta).sum(0)

    def backward(start: Array) -> tuple[Array, Array]:
        return _backward(transition, emission, total, valid, start)

    guess, _ = _backward(transition, emission[:, :_BURN_IN], total[:_BURN_IN], valid[:_BURN_IN], ones)
    beta = _settle(backward, to_previous, to_previous(guess), segments)
    return join(alpha), join(beta), join(total)


class _Round(NamedTuple):
    """The state of `_settle`: the rounds so far, each segment's next start, and whether any start has changed."""

    number: Array | int
    start: Array
    changed: Array | bool


def _settle(
    run: Callable[[Array], tuple[Array, _Results]], hand_on: Callable[[Array], Array], guess: Array, rounds: int
) -> _Results:
    """Run all segments until each starts from what its neighbour ends with.

    `run` takes the segments' starts, and gives their ends and their results. `hand_on` turns ends into starts. Each
    round makes one more segment exact. A chain that forgets its past within the burn-in needs a single round.
    """
    tolerance = 64 * jnp.finfo(guess.dtype).eps

    def unsettled(state: tuple[_Round, _Results]) -> Array | bool:
        last, _ = state
        return last.changed & (last.number < rounds)

    def again(state: tuple[_Round, _Results]) -> tuple[_Round, _Results]:
        last, _ = state
        end, results = run(last.start)
        start = hand_on(end)
        return _Round(last.number + 1, start, (jnp.abs(start - last.start) > tolerance * start).any()), results

    _, shapes = jax.eval_shape(run, guess)
    _, results = lax.while_loop(unsettled, again, (_Round(0, guess, True), jax.tree.map(jnp.zeros_like, shapes)))
    return results
