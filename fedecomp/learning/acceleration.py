"""Leaps beyond the plain EM step. A leap is kept only if its E-step finds a lower objective.

`QuasiNewton` treats the objective as a function of the parameters, which it is if Q is exact. Otherwise Q lags behind
the parameters, and `Momentum` carries both on together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.execution.kernels import PyTree
from fedecomp.families import support_of
from fedecomp.inference.extrapolation import extrapolated
from fedecomp.learning.m_step.step import MStep
from fedecomp.learning.m_step.update import LogJoint, Result, Updated, with_values
from fedecomp.tensors import Array, Tensor

# The steps that `QuasiNewton` remembers, and the most parameters for which that is cheap beside an M-step.
_MEMORY = 16
_MOST_PARAMETERS = 2**16
# A leap may expect this many times the gain of the last step. After a rejected one, it may expect this share of that.
_GROWTH = 8.0
_SHRINKAGE = 0.25


class Point(NamedTuple):
    """Parameters, and the statistics of an E-step under them."""

    learned: Updated
    statistics: Sequence[Tensor]


class Proposal(NamedTuple):
    """What the next pass is to try.

    Attributes:
        pace: What the acceleration remembers.
        is_leap: Whether it lies beyond a plain step.
        momentum: With which the pass extrapolates Q before it sweeps.
        repeats: If these are the present parameters again, the number of passes that they get.
    """

    learned: Updated
    pace: PyTree
    is_leap: Array = np.array(False)
    momentum: Array = np.zeros(())
    repeats: Array = np.zeros((), np.int64)


class Work(Protocol):
    """How the work between two passes is run: as compiled pieces that Python calls, or inside a compiled loop.

    Where a factor is nonseparable, it goes back to the data, with Q as the last pass left it.
    """

    def maximise(self, point: Point) -> Updated:
        """The M-step."""

    def measure(self, point: Point, probe: Callable[..., Result], *arguments: object) -> Result:
        """`Objective.measure`, for E[log P] as a function of all free parameters."""

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`Objective.compute`."""

    def choose(self, index: Array, branches: Sequence[Callable[[], Result]]) -> Result:
        """`branches[index]()`."""


class Acceleration(Protocol):
    def first_pace(self) -> PyTree: ...

    def ahead(
        self, work: Work, point: Point, before: Point, pace: PyTree, gain: Array, noise: Array, leaps: Array
    ) -> Proposal:
        """After the pass at `point` has been accepted, `gain` nats below the one `before` it.

        Gains under `noise` cannot be measured. Unless it `leaps`, the proposal is the M-step's.
        """

    def back(self, work: Work, point: Point, rejected: Proposal) -> Proposal:
        """After a leap from `point` has been rejected."""


def acceleration_for(m_step: MStep) -> Acceleration:
    plan = m_step.plan
    size = sum(plan.graph[name].size for name in m_step.free)
    has_posteriors = any(plan.rule_of[name].posterior for name in m_step.free)
    if m_step.network.iterative or has_posteriors or not 0 < size <= _MOST_PARAMETERS:
        return Momentum()
    return QuasiNewton(m_step)


class Momentum:
    """Nesterov's method with restarts, on the statistics and on what Q carries.

    After n accepted steps in a row, both move on by n / (n + 2) of their last change before they are used. The M-step
    makes valid parameters and posteriors of any such statistics. The pace is n.
    """

    def first_pace(self) -> Array:
        return np.zeros(())

    def ahead(
        self, work: Work, point: Point, before: Point, pace: Array, gain: Array, noise: Array, leaps: Array
    ) -> Proposal:
        momentum = leaps * pace / (pace + 2)
        statistics = work.choose(
            momentum > 0,
            [
                lambda: point.statistics,
                lambda: work.compute(_carried_on, point.statistics, before.statistics, momentum),
            ],
        )
        return Proposal(
            work.maximise(point._replace(statistics=statistics)), leaps * (pace + 1), momentum > 0, momentum
        )

    def back(self, work: Work, point: Point, rejected: Proposal) -> Proposal:
        """The rejected pass has replaced the Q that an M-step may need, so the one at `point` is repeated."""
        return Proposal(point.learned, self.first_pace(), repeats=np.ones((), np.int64))


def _carried_on(now: Sequence[Tensor], before: Sequence[Tensor], momentum: Array) -> Sequence[Tensor]:
    return jax.tree.map(lambda a, b: extrapolated(a, b, momentum), now, before)


class _Secants(NamedTuple):
    """The pace of `QuasiNewton`. Vectors are in its coordinates, and the newest of the remembered steps is the last.

    Attributes:
        here: (3, coordinates): the position u, the gradient g and the product Pg, at the last accepted point.
        changes: (3, steps, coordinates): S, Y and Z, by how much each step changed these three.
        inverse: (steps, steps): the inverse of R, the upper triangle of SY'. It is zero where no step is remembered.
        curvatures: (steps,): the diagonal of R.
        leap: From the plain step's end to where the model of the objective is least.
        radius: The most that a leap may expect to gain, in nats to first order.
        failures: The leaps in a row that were rejected; -1 until `here` is known.
    """

    here: Array
    changes: Array
    inverse: Array
    curvatures: Array
    leap: Array
    radius: Array
    failures: Array


class QuasiNewton:
    """L-BFGS on the objective, with the EM step as its preconditioner.

    The objective's gradient g is that of -E[log P] with Q held. The M-step moves by about -Pg, where P is the inverse
    of the information that complete data would hold. EM crawls where the observed data holds far less, as along the
    scale of a factor model's loadings. L-BFGS learns those few directions from its steps, and needs P only in products
    that the M-steps have given. In the compact form of Byrd, Nocedal and Schnabel, its step is -Hg, with

        a = R⁻¹Sg,    r = Pg - Z'a,    Hg = r + S'R⁻ᵀ(diag(R) a - Yr).

    Each product pairs a position with a gradient, so none depends on the data's units.
    """

    def __init__(self, m_step: MStep) -> None:
        self.variables = m_step.variables
        self.shapes = [support_of(variable.support).coordinate_shape(variable.shape) for variable in self.variables]
        self.ends = tuple(itertools.accumulate(map(math.prod, self.shapes)))

    def first_pace(self) -> _Secants:
        size = self.ends[-1]
        steps = min(_MEMORY, size + 1)
        return _Secants(
            here=np.zeros((3, size)),
            changes=np.zeros((3, steps, size)),
            inverse=np.zeros((steps, steps)),
            curvatures=np.zeros(steps),
            leap=np.zeros(size),
            radius=np.zeros(()),
            failures=np.array(-1, np.int64),
        )

    def ahead(
        self, work: Work, point: Point, before: Point, pace: _Secants, gain: Array, noise: Array, leaps: Array
    ) -> Proposal:
        params, plain = point.learned.params, work.maximise(point)

        def leap() -> Proposal:
            gradient = work.measure(point, self._gradient, params)
            return work.compute(self._leap, params, plain, gradient, pace, gain, noise)

        return work.choose(leaps, [lambda: Proposal(plain, pace), leap])

    def back(self, work: Work, point: Point, rejected: Proposal) -> Proposal:
        return work.compute(self._shorter, point.learned.params, rejected)

    def _position(self, params: Parameters) -> jax.Array:
        parts = [support_of(variable.support).coordinates(params.values[variable.name]) for variable in self.variables]
        return jnp.concatenate([part.ravel() for part in parts])

    def _at(self, position: Array, like: Parameters) -> Parameters:
        """The parameters at a position. Entries that `like` has on the edge of their support stay there."""
        values = {}
        for variable, part, shape in zip(self.variables, jnp.split(position, self.ends[:-1]), self.shapes, strict=True):
            name = variable.name
            values[name] = support_of(variable.support).at_coordinates(part.reshape(shape), like.values[name])
        return with_values(like, values)

    def _gradient(self, log_joint: LogJoint, params: Parameters) -> jax.Array:
        return jax.grad(lambda position: -log_joint(self._at(position, params)))(self._position(params))

    def _leap(
        self, params: Parameters, plain: Updated, gradient: jax.Array, pace: _Secants, gain: Array, noise: Array
    ) -> Proposal:
        """Remember the step that led to `params`, and propose the next."""
        position = self._position(params)
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        preconditioned = position - self._position(plain.params)
        pace = _remember(pace, jnp.stack([position, gradient, preconditioned]))

        moves, gradient_changes, preconditioned_changes = pace.changes
        weights = pace.inverse @ (moves @ gradient)
        correction = weights @ preconditioned_changes
        rest = preconditioned - correction
        leap = correction - ((pace.curvatures * weights - gradient_changes @ rest) @ pace.inverse) @ moves

        expected = -gradient @ leap
        is_downhill = expected + gradient @ preconditioned > 0
        radius = jnp.maximum(_GROWTH * gain, pace.radius / 2)
        is_leap = is_downhill & (jnp.minimum(abs(expected), radius) > noise)
        pace = pace._replace(
            inverse=jnp.where(is_downhill, pace.inverse, 0),
            leap=jnp.where(is_leap, leap * jnp.minimum(1, radius / abs(expected)), 0),
            radius=radius,
            failures=np.zeros((), np.int64),
        )
        beyond = self._at(position - preconditioned + pace.leap, plain.params).values
        values = {name: jnp.where(is_leap, value, plain.params.values[name]) for name, value in beyond.items()}
        return Proposal(plain._replace(params=with_values(plain.params, values)), pace, is_leap)

    def _shorter(self, like: Parameters, rejected: Proposal) -> Proposal:
        """A shorter leap. If that fails too, the remembered steps are forgotten, and a plain one is taken."""
        pace: _Secants = rejected.pace
        position, gradient, preconditioned = pace.here
        is_leap = pace.failures == 0
        pace = pace._replace(
            inverse=jnp.where(is_leap, pace.inverse, 0),
            leap=jnp.where(is_leap, _SHRINKAGE * pace.leap, 0),
            radius=_SHRINKAGE * abs(gradient @ pace.leap),
            failures=pace.failures + 1,
        )
        params = self._at(position - preconditioned + pace.leap, like)
        return Proposal(rejected.learned._replace(params=params), pace, is_leap)


def _remember(pace: _Secants, here: jax.Array) -> _Secants:
    """With the step from `pace.here` in place of the oldest.

    Along a step that curves downward, as out of a saddle, the curvature's sign is turned. The next step then leads as
    far again from the saddle, and not back to it.
    """
    move, gradient_change, preconditioned_change = here - pace.here
    curvature = move @ gradient_change
    is_usable = (pace.failures >= 0) & (abs(curvature) > 1e-300) & jnp.isfinite(curvature + preconditioned_change.sum())
    sign = jnp.sign(curvature)
    newest = jnp.where(is_usable, jnp.stack([move, sign * gradient_change, sign * preconditioned_change]), 0)
    changes = jnp.concatenate([pace.changes[:, 1:], newest[:, None]], 1)

    # R loses its first row and column, and so does its inverse. A new column (c, d) of R gives (-R⁻¹c, 1) / d.
    kept = jnp.pad(pace.inverse[1:, 1:], (0, 1))
    last = np.eye(len(kept))[-1]
    column = jnp.where(is_usable, (last - kept @ (changes[0] @ newest[1])) / abs(curvature), 0)
    curvatures = jnp.append(pace.curvatures[1:], jnp.where(is_usable, abs(curvature), 0))
    return pace._replace(here=here, changes=changes, inverse=kept + column[:, None] * last, curvatures=curvatures)
