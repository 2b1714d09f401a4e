"""A search along single axes, for parameters that bound the support of the data, such as a Pareto's scale.

Their optimum is often on the bound, where the loss falls right up to a cliff. Every quasi-Newton step would go over
that, and so hold up the other parameters too. Here each *suspect* coordinate in turn goes downhill, in steps that grow
until one fails and then halve. If that ends at a cliff, the coordinate is *pinned*.

While some data is impossible, the gradient does not show the way back. Steps then grow in both directions by turns.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.learning.m_step.quasi_newton import (
    COARSE,
    SWAMPED,
    Point,
    leaves_support,
    magnitude,
    measured_gain,
    select,
)
from fedecomp.tensors import Array

_FIRST_STEP = 0.1
_GROWTH = 3.0
_LONGEST_STEP = 1e9
# A first guess keeps this far from a cliff, in coordinates and in nats.
_MARGIN = 0.1
_MARGIN_NATS = 20.0


class Walk(NamedTuple):
    """The state of the loop, which works on the first of the `suspects` until none is left.

    Attributes:
        best: The lowest point so far.
        first_loss: That of the origin; NaN until it has been evaluated.
        pinned: (n,) the gradient of each pinned coordinate, and 0 for the others.
        step: The next evaluation is at `best.position + step`. It moves one coordinate.
        has_cliff: Whether a step of that coordinate has gone over a cliff.
    """

    best: Point
    first_loss: Array
    suspects: Array
    pinned: Array
    step: Array
    has_cliff: Array

    @classmethod
    def start(cls, suspects: Array, pinned: Array) -> Walk:
        """A state whose first evaluation is at the origin."""
        origin = np.zeros(len(suspects))
        return cls(Point(origin, np.array(np.inf), origin), np.array(np.nan), suspects, pinned, origin, np.array(False))

    def advance(self, loss: jax.Array, gradient: jax.Array, resolution: float) -> Walk:
        """Learn from the evaluation after `step`, and choose the next. Rounding hides `resolution` of the loss."""
        point = Point(self.best.position + self.step, loss, gradient)
        at_origin = self._replace(best=point, first_loss=jnp.nan_to_num(loss, nan=np.inf))
        on_axis = select(self.best.loss > SWAMPED, self._outside(point), self._inside(point, resolution))
        walk = select(jnp.isnan(self.first_loss), at_origin, on_axis)
        return select(jnp.any(walk.step), walk, walk._on_next_axis())

    def _outside(self, point: Point) -> Walk:
        """Only a step that makes more data possible is kept."""
        is_better = point.loss < self.best.loss * (1 - 1e-6)
        step = self.step * jnp.where(is_better, 2, -_GROWTH)
        step = jnp.where(point.loss <= SWAMPED, -jnp.sign(point.gradient) * jnp.abs(self.step), step)
        return self._replace(best=select(is_better, point, self.best))._going_on(step, np.array(False))

    def _inside(self, point: Point, resolution: float) -> Walk:
        is_better = measured_gain(self.best, point, self.step, resolution) > 0
        still_falls = point.gradient @ self.step < 0
        is_cliff = ~is_better & (still_falls | leaves_support(self.best.loss, point.loss))
        has_cliff, best = self.has_cliff | is_cliff, select(is_better, point, self.best)

        has_passed_optimum = ~is_cliff & ~still_falls
        step = self.step * jnp.where(has_cliff, 0.5, _GROWTH)
        is_at_cliff = has_cliff & ~has_passed_optimum & (-best.gradient @ step < _tolerance(best.loss))
        step = jnp.where(has_passed_optimum | is_at_cliff, 0, step)
        return self._replace(best=best, has_cliff=has_cliff)._going_on(step, is_at_cliff)

    def _going_on(self, step: jax.Array, is_at_cliff: Array) -> Walk:
        """A step of zero, or one out of all proportion, ends the work on this coordinate."""
        goes_on = step.any() & (jnp.abs(step) < _LONGEST_STEP).all()
        ends = (self.step != 0) & ~goes_on
        return self._replace(
            suspects=self.suspects & ~ends,
            pinned=jnp.where(ends, jnp.where(is_at_cliff, self.best.gradient, 0), self.pinned),
            step=jnp.where(goes_on, step, 0),
        )

    def _on_next_axis(self) -> Walk:
        """For a coordinate that was pinned, one evaluation shows that it is still at its cliff."""
        axis = jnp.arange(len(self.suspects)) == jnp.argmax(self.suspects)
        least = jnp.fmin(1.9 * _tolerance(self.best.loss) / jnp.abs(self.best.gradient), _FIRST_STEP)
        length = jnp.where((self.pinned != 0) & (self.best.loss <= SWAMPED) & (least > 0), least, _FIRST_STEP)
        step = jnp.where(axis, jnp.where(self.best.gradient > 0, -length, length), 0)
        return self._replace(step=step, has_cliff=np.array(False))

    def with_margin(self) -> Array:
        """The position, with the pinned coordinates set back from their cliffs, but not behind a possible origin."""
        travelled = jnp.abs(self.best.position)
        room = jnp.where(self.first_loss > SWAMPED, jnp.maximum(travelled, _MARGIN), travelled)
        margin = jnp.minimum(jnp.maximum(_MARGIN, _MARGIN_NATS / jnp.abs(self.pinned)), room)
        return self.best.position + jnp.sign(self.pinned) * margin


def _tolerance(loss: Array) -> jax.Array:
    """The gain that is left at a cliff."""
    return COARSE.of_loss * jnp.maximum(magnitude(loss), 1)
