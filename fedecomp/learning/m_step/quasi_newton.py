"""A quasi-Newton search that takes two evaluations where it already knows the curvature.

It minimises a loss of n coordinates from the origin. With the gradient g and an estimate B of the inverse Hessian
(`curvature`), it tries the step -Bg, shortened to a trust radius. A trial is accepted only if it lowers the loss.
Accepted or not, its gradient corrects B, so no line search is needed.

B is handed from one search to the next, since EM changes the loss only a little between them. Such a *warm* search
evaluates the origin and one trial, and goes on only while much is left to gain. A *cold* one has no B. It measures one
by a survey, and runs until little is left. A survey is also taken in these cases:

- Each trial uses up to one unit of *patience*, by how badly B foretold its gradient, and none is left. Patience starts
  at the cost of a survey and doubles with each, so surveys soon cost little also if the curvature never settles.
- The search seems to have converged, after a trial that more than halved the loss. The curvature may have fallen with
  it, and left B too small to show what there is to gain.
- Only the diagonal has been measured so far, and a cold search drags on, or EM has nearly stopped. Nearly collinear
  regressors, such as years and an offset, may hide a large gain from a diagonal.

All of this is one loop with a single evaluation in each turn, so that the loss is compiled once.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.learning.m_step.curvature import RANDOM_PROBES, Inverse, Survey, form_for
from fedecomp.tensors import LOG_ZERO, Array

Tree = TypeVar("Tree")

_ARMIJO = 1e-4
# The most that a first trial moves any coordinate, and the factor by which that radius grows or shrinks.
_FIRST_RADIUS = 5.0
_RADIUS_FACTOR = 4.0
# One trial divides B's curvature along its step by at most this, or multiplies it by at most that.
_MOST_FLATTENING = 10.0
_MOST_STIFFENING = 30.0
_WARM_TRIALS = 12
_COLD_TRIALS = 60
# The share of the loss that is little beside it.
_LITTLE = 1e-4
# Up to this many coordinates, the first survey measures the whole Hessian. For more, only its diagonal.
_FEW = 32
# EM has nearly stopped if a warm search begins with a promise of fewer nats than these.
_NEARLY_STOPPED = 0.01
# A loss above this holds some weight times log 0.
SWAMPED = -LOG_ZERO * 1e-12


class Tolerance(NamedTuple):
    """When a search ends, by the gain that it still expects.

    Attributes:
        of_loss: Any search has converged when that is this share of the loss.
        of_gain: A warm search ends also when that is this multiple of what it has gained.
        nats: A cold search ends also below these, if they are little beside the loss. Past that it would mostly push
            the logits of what its Q never saw toward minus infinity, from where EM is slow to bring them back.
    """

    of_loss: float
    of_gain: float
    nats: float


# For evaluations that pass over the data, and for those that read only statistics.
COARSE = Tolerance(1e-8, 3.0, 0.3)
FINE = Tolerance(1e-13, 1e-3, 0.0)


class Point(NamedTuple):
    position: Array
    loss: Array
    gradient: Array


class Schedule(NamedTuple):
    """What decides when to survey: the patience that is left, the surveys so far, and whether B needs a check."""

    patience: Array
    surveys: Array
    needs_check: Array


class Search(NamedTuple):
    """The state of the loop.

    Attributes:
        best: The lowest point so far.
        step: The next evaluation is at `best.position + step`. It is a probe of the survey, or else -length * Bg.
        radius: The most that a trial may move any coordinate.
        trials: The number of evaluations that were no probes, counting that of the origin.
        gained: How far the loss has fallen.
        left_support: Whether some step made data impossible.
    """

    best: Point
    step: Array
    length: Array
    radius: Array
    inverse: Inverse
    survey: Survey
    schedule: Schedule
    is_cold: Array
    trials: Array
    gained: Array
    left_support: Array
    goes_on: Array


class QuasiNewton:
    """The rule of the loop: `while search.goes_on: search = advance(search, loss and gradient after search.step)`.

    `dtype` is the precision that the loss is computed in.
    """

    def __init__(self, size: int, dtype: np.dtype, tolerance: Tolerance) -> None:
        self.size, self.tolerance = size, tolerance
        precision = float(np.finfo(dtype).eps)
        self.form = form_for(size, precision)
        self.probes = RANDOM_PROBES + self.form.axis_probes
        # The relative change in the loss that rounding can hide, and the least that its gradient still shows.
        self.resolution = 10 * precision
        self.least_gain = max(self.resolution**1.5, 10 * np.finfo(np.float64).eps)

    def first_memory(self) -> dict[str, Array]:
        return {**self.form.empty(), **Schedule(np.zeros(()), np.zeros(()), np.array(False))._asdict()}

    def memory(self, search: Search) -> dict[str, Array]:
        """What the next search starts from."""
        return {**search.inverse, **search.schedule._asdict()}

    def start(self, memory: Mapping[str, Array]) -> Search:
        """A state whose first evaluation is at the origin."""
        origin, zero, count = np.zeros(self.size), np.zeros(()), np.zeros((), np.int32)
        return Search(
            best=Point(origin, np.array(np.inf), origin),
            step=origin,
            length=zero,
            radius=np.array(_FIRST_RADIUS),
            inverse={name: memory[name] for name in self.form.empty()},
            survey=Survey(count, count, np.ones(self.size), np.zeros((self.form.axis_probes, self.size))),
            schedule=Schedule(*(memory[name] for name in Schedule._fields)),
            is_cold=np.array(False),
            trials=count,
            gained=zero,
            left_support=np.array(False),
            goes_on=np.array(True),
        )

    def advance(self, search: Search, loss: jax.Array, gradient: jax.Array) -> Search:
        """Learn from the evaluation after `search.step`, and choose the next step."""
        point = Point(search.best.position + search.step, loss, gradient)
        is_outside = leaves_support(search.best.loss, loss)
        change = jnp.where(is_outside, np.nan, gradient - search.best.gradient)
        kind = jnp.where(search.trials == 0, 0, jnp.where(search.survey.is_running, 1, 2))
        search = lax.switch(kind, [_after_origin, self._after_probe, self._after_trial], search, point, change)
        return self._with_next_step(search._replace(left_support=search.left_support | is_outside))

    def _after_probe(self, search: Search, _: Point, change: jax.Array) -> Search:
        gradient = search.best.gradient
        survey = search.survey.after(change, gradient)
        inverse = lax.cond(
            survey.is_running, lambda: search.inverse, lambda: self.form.surveyed(search.inverse, survey, gradient)
        )
        return search._replace(survey=survey, inverse=inverse)

    def _after_trial(self, search: Search, point: Point, change: jax.Array) -> Search:
        best, step = search.best, search.step
        gain = measured_gain(best, point, step, self.resolution)
        is_better = jnp.isfinite(point.gradient).all() & (gain > -_ARMIJO * (best.gradient @ step))

        foretold = -search.length * best.gradient
        change = _tempered(change, foretold, step, search.length, is_better)
        error = change - foretold
        misfit = error @ self.form.times(search.inverse, error) / (foretold @ step)

        taken, gain = jnp.abs(step).max(), jnp.where(is_better, gain, 0)
        schedule = search.schedule._replace(
            patience=search.schedule.patience - jnp.clip(misfit, 0, 1),
            needs_check=search.schedule.needs_check | (gain > magnitude(point.loss)),
        )
        return search._replace(
            best=select(is_better, point, best),
            radius=jnp.where(is_better, jnp.maximum(search.radius, taken * _RADIUS_FACTOR), taken / _RADIUS_FACTOR),
            inverse=self.form.corrected(search.inverse, step, change),
            schedule=schedule,
            trials=search.trials + 1,
            gained=search.gained + gain,
        )

    def _with_next_step(self, search: Search) -> Search:
        best = search.best
        newton = -self.form.times(search.inverse, best.gradient)
        slope = -best.gradient @ newton
        newton = _without_idle_leaps(newton, best.gradient, slope)
        length = jnp.minimum(1, search.radius / jnp.abs(newton).max())

        # B promises the gain slope / 2. A warm search takes its first trial however small that is.
        size = magnitude(best.loss)
        has_converged = slope / 2 <= self.tolerance.of_loss * size
        little = jnp.minimum(self.tolerance.nats, _LITTLE * size)
        has_enough = slope / 2 <= jnp.where(search.is_cold, little, self.tolerance.of_gain * search.gained)
        is_measurable = length * slope > self.least_gain * size
        wants_trial = is_measurable & ((search.trials == 1) | ~(has_converged | has_enough))

        search = self._with_survey_if_due(search, slope / 2, wants_trial, has_converged)
        has_trials = search.trials <= jnp.where(search.is_cold, _COLD_TRIALS, _WARM_TRIALS)
        is_sound = jnp.isfinite(best.loss) & jnp.isfinite(best.gradient).all()
        return search._replace(
            step=jnp.where(search.survey.is_running, search.survey.probe(), length * newton),
            length=length,
            goes_on=is_sound & (search.survey.is_running | (wants_trial & has_trials)),
        )

    def _with_survey_if_due(self, search: Search, promise: Array, wants_trial: Array, has_converged: Array) -> Search:
        """A `promise` of a gain that is negative shows that rounding has left B indefinite."""
        survey, schedule = search.survey, search.schedule
        is_idle, is_first = ~survey.is_running, schedule.surveys == 0
        is_worn = wants_trial & (schedule.patience <= 0)
        is_lost = ~(promise >= 0) & (survey.wanted == 0)
        lacks_axes = (schedule.surveys == 1) & (self.form.axis_probes > _FEW)
        has_stopped = (search.trials == 1) & (promise < _NEARLY_STOPPED)
        has_stalled = jnp.where(search.is_cold, search.trials > _COLD_TRIALS * 2 // 3, has_stopped)
        renews = is_idle & (is_first | is_worn | is_lost | (lacks_axes & has_stalled))
        checks = is_idle & ~renews & has_converged & schedule.needs_check
        is_short = checks | (is_first & (self.size > _FEW))

        begins = renews | checks
        wanted = jnp.where(is_short, RANDOM_PROBES, self.probes).astype(np.int32)
        return search._replace(
            survey=survey._replace(
                done=jnp.where(begins, 0, survey.done), wanted=jnp.where(begins, wanted, survey.wanted)
            ),
            schedule=Schedule(
                patience=jnp.where(renews, self.probes * 2**schedule.surveys, schedule.patience),
                surveys=schedule.surveys + renews,
                needs_check=schedule.needs_check & ~begins,
            ),
        )


def _after_origin(search: Search, point: Point, _: jax.Array) -> Search:
    return search._replace(best=point, trials=search.trials + 1, is_cold=search.schedule.surveys == 0)


def _without_idle_leaps(step: Array, gradient: Array, slope: Array) -> jax.Array:
    """Long moves that make next to none of the `slope` are cut to a length of 1.

    On a flat tail, as of a very low logit, B is huge. Such a coordinate would use up the radius, and hold up the rest.
    """
    is_idle = jnp.abs(gradient * step) < 0.1 * slope / len(step)
    return jnp.where(is_idle & (jnp.abs(step) > _FIRST_RADIUS), jnp.sign(step), step)


def _tempered(change: jax.Array, foretold: Array, step: Array, length: Array, is_better: jax.Array) -> jax.Array:
    """A change in the gradient that is fit to correct B with: the measured one, mixed with what B had foretold.

    The curvature along the step stays positive, as in Powell's damping. Nor does one wild trial make it so large that
    the search never moves that way again. After a rejected trial it always rises, so that the next is shorter.
    """
    ratio = (change @ step) / (foretold @ step)
    bounded = jnp.clip(ratio, 1 / _MOST_FLATTENING, _MOST_STIFFENING / length)
    weight = jnp.where(bounded == ratio, 1, (bounded - 1) / (ratio - 1))
    is_telling = jnp.isfinite(ratio) & (is_better | (ratio > 1.5))
    return jnp.where(is_telling, foretold + weight * (change - foretold), _RADIUS_FACTOR * foretold)


def measured_gain(start: Point, end: Point, step: Array, resolution: float) -> jax.Array:
    """How far a step lowered the loss. Where rounding hides that, the slopes at both ends give it, as a trapezoid.

    Rounding hides every gain if seeds put weight on what no parameters make possible, since that adds a huge constant.
    """
    is_hidden = jnp.isfinite(end.loss) & (jnp.abs(end.loss - start.loss) <= resolution * jnp.abs(end.loss))
    return jnp.where(is_hidden, -(start.gradient + end.gradient) @ step / 2, start.loss - end.loss)


def leaves_support(before: Array, after: Array) -> Array:
    """Whether a step between these two losses made some more data impossible."""
    return ~(after <= jnp.maximum(SWAMPED, before * (1 + 1e-6)))


def magnitude(loss: Array) -> jax.Array:
    """What a gain is small beside."""
    return jnp.where(loss > SWAMPED, 1, jnp.abs(loss))


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
