"""Whether a pass of EM is accepted, and when EM stops.

EM has converged when the gain that is left is under `tol` nats. Let G be the gain of the last w steps, and r its ratio
to that of the w steps before. If gains go on shrinking so, they add up to

    G + G r + G r² + ... = G / (1 - r).

On a plateau and near a saddle they do not shrink, so there is no end in sight however small they are. A slow fit is
judged over more steps: w is an eighth of those so far.

The same functions run on NumPy's arrays between passes, and on JAX's inside a compiled loop.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fedecomp.density.network import Network, Tables
from fedecomp.tensors import LOG_ZERO, Array, Tensor

StopReason = Literal[
    "converged", "negligible gain", "max_iter", "objective rose", "unfinished", "partial_fit", "with_params"
]

# The entries of the history that the rule looks at.
RECENT = 64
_SHORTEST_WINDOW = 3
# A gain under this share of the objective's size is no gain.
NOISE = 1e-14
# By itemsize, the relative rise of the objective that ordinary rounding explains.
_ROUNDING = {8: 1e-8, 4: 1e-5}
# With a variance at its floor, squares cancel and rounding may be this many times larger without doing harm.
_AT_THE_FLOOR = 30
# The roundings that go into each product of a table with its statistic.
_OPERATIONS = 8
# A leap that a fast form of the E-step cannot take is only rejected, until that has happened this often.
MOST_DOUBTS = 2


class Limits(NamedTuple):
    """Where a run of EM pauses.

    Attributes:
        steps: The most steps in all.
        tol: The gain that may be left, in nats. With 0, all steps are plain ones.
        patience, negligible: From `patience` steps on, it is enough that a step gains less than `negligible`.
        elements: The data's weighted number of elements. With the objective's magnitude, it sets the size of rounding.
        slack: The share of that size by which a plain step may raise the objective and be accepted.
    """

    steps: Array
    tol: Array
    patience: Array
    negligible: Array
    elements: Array
    slack: Array

    @classmethod
    def of(
        cls, steps: int, tol: float, extent: tuple[float, float], patience: float = np.inf, negligible: float = 0
    ) -> Limits:
        numbers = (tol, patience, negligible, max(extent), 0)
        return cls(np.array(steps, np.int64), *(np.array(number, np.float64) for number in numbers))


class Outcome(enum.IntEnum):
    """What became of a pass. The last three halt EM, and leave it to the caller."""

    ACCEPTED = 0
    REJECTED = 1
    REPEATED = 2
    ROSE = 3
    DOUBTFUL = 4
    NOT_FINITE = 5


class Record(NamedTuple):
    """What the rule knows of a run.

    Attributes:
        objective: That of the last accepted pass. It is infinite before the first step.
        recent: The end of the history, with NaN before its first step.
        left, rate: The gain that is left, and that of a recent step.
        gain: How far the last pass lay below the objective before it.
        doubts: The number of leaps that were rejected because a check failed.
    """

    objective: Array
    recent: Array
    steps: Array
    passes: Array
    left: Array
    rate: Array
    gain: Array
    doubts: Array
    outcome: Array

    @classmethod
    def of(cls, history: Sequence[float] | np.ndarray) -> Record:
        recent = np.concatenate([np.full(RECENT, np.nan), history[-RECENT:]])[-RECENT:]
        steps, zero = np.int64(len(history)), np.int64(0)
        objective = np.float64(history[-1] if len(history) else np.inf)
        with np.errstate(all="ignore"):
            left, rate = _gain_left(recent, np.asarray(steps))
        return cls(*map(np.asarray, (objective, recent, steps, zero, left, rate, np.float64(0), zero, zero)))

    def size(self, limits: Limits) -> Array:
        """The objective's magnitude, or the data's number of elements if that is greater."""
        xp = self.recent.__array_namespace__()
        return xp.maximum(xp.where(self.steps > 0, abs(self.objective), 0), limits.elements)

    def is_converged(self, limits: Limits) -> Array:
        return self.left < limits.tol

    def is_negligible(self, limits: Limits) -> Array:
        return (self.steps >= limits.patience) & (self.rate < limits.negligible)

    def goes_on(self, limits: Limits) -> Array:
        has_ended = self.is_converged(limits) | self.is_negligible(limits)
        return (self.outcome < Outcome.ROSE) & (self.steps < limits.steps) & ~has_ended

    def stop_reason(self, limits: Limits) -> StopReason:
        """Of a run that does not go on."""
        if self.is_converged(limits):
            return "converged"
        return "negligible gain" if self.is_negligible(limits) else "max_iter"

    def keeps_q(self) -> Array:
        """Whether the next pass starts from the Q that the last one found."""
        return (self.outcome == Outcome.ACCEPTED) | (self.outcome == Outcome.REPEATED)


def _gain_left(recent: Array, steps: Array) -> tuple[Array, Array]:
    """G / (1 - r), and the gain for each step, G / w. Each is infinite where the history does not tell."""
    xp = recent.__array_namespace__()
    window = xp.clip(steps // 8, _SHORTEST_WINDOW, RECENT // 2 - 1)
    last, middle, first = (recent[RECENT - 1 - k * window] for k in range(3))
    gain, earlier_gain = middle - last, first - middle
    left = xp.where((gain >= 0) & (gain < earlier_gain), gain / (1 - gain / earlier_gain), np.inf)
    return left, xp.where(gain >= 0, gain / window, np.inf)


def judge(
    record: Record, limits: Limits, objective: Array, is_doubtful: Array, is_leap: Array, repeats: Array
) -> Record:
    """The record after a pass that gave this objective.

    Args:
        is_doubtful: A check of the pass's fast forms failed.
        is_leap: Its parameters lay beyond those of a plain EM step, so it was no surprise if it failed.
        repeats: If it was no step but a pass at the present parameters, how many such passes were still to come.
    """
    xp = record.recent.__array_namespace__()
    size = record.size(limits)
    gain: Array = record.objective - objective
    is_finite = xp.abs(objective) < abs(LOG_ZERO) * 1e-6
    is_lower = (repeats > 0) | (gain >= xp.where(is_leap, 0, -limits.slack * size))

    outcome = xp.where(repeats > 1, int(Outcome.REPEATED), int(Outcome.ACCEPTED))
    outcome = xp.where(is_lower, outcome, int(Outcome.ROSE))
    outcome = xp.where(is_finite, outcome, int(Outcome.NOT_FINITE))
    outcome = xp.where(is_doubtful, int(Outcome.DOUBTFUL), outcome)
    may_fail = is_leap & ~(is_doubtful & (record.doubts >= MOST_DOUBTS))
    outcome = xp.where(may_fail & (outcome >= Outcome.ROSE), int(Outcome.REJECTED), outcome)

    is_accepted = outcome == Outcome.ACCEPTED
    is_step = is_accepted & (repeats == 0)
    steps = record.steps + is_step
    recent = xp.where(is_step, xp.concat([record.recent[1:], xp.reshape(objective, (1,))]), record.recent)
    left, rate = _gain_left(recent, steps)
    return Record(
        objective=xp.where(is_accepted & (steps > 0), objective, record.objective),
        recent=recent,
        steps=steps,
        passes=record.passes + 1,
        left=xp.where(is_step, xp.where(gain <= NOISE * size, 0, left), record.left),
        rate=rate,
        gain=xp.where((repeats == 0) & (record.steps > 0), gain, 0),
        doubts=record.doubts + (is_leap & is_doubtful),
        outcome=outcome.astype(np.int64),
    )


def ordinary_rounding(dtype: np.dtype) -> float:
    """As a share of the objective's size."""
    return _ROUNDING[dtype.itemsize]


def cancellation(network: Network, tables: Tables, statistics: Sequence[Tensor]) -> float:
    """E[log P] is Σ table · statistic, so its rounding error is of the order ε Σ |table · statistic|."""
    table_of = dict(zip(network.terms, tables.logs, strict=True))
    magnitude = 0.0
    for term, statistic in zip(network.counted, statistics, strict=True):
        products = np.asarray(table_of[term].data, np.float64) * np.asarray(statistic.data)
        magnitude += np.abs(products).sum()
    return _OPERATIONS * float(np.finfo(network.dtype).eps) * float(magnitude)


class Rise(NamedTuple):
    """A step that raised the objective.

    Attributes:
        nats: How far it rose.
        size: The objective's magnitude, or the data's number of elements if that is greater.
        cancellation: The error that the objective may have because large terms cancel in it. 0 in residual form.
    """

    nats: float
    size: float
    dtype: np.dtype
    cancellation: float

    @property
    def is_rounding(self) -> bool:
        ordinary = _ROUNDING[self.dtype.itemsize] * self.size
        return self.nats <= max(ordinary, min(self.cancellation, _AT_THE_FLOOR * ordinary))

    def describe(self, name: str, steps: int) -> str:
        event = f"{name} stopped after {steps} steps: in the next one the objective rose by {self.nats:.3g} nats."
        if self.nats <= self.cancellation:
            cause = (
                f"Its terms cancel so far that rounding can reach {self.cancellation:.3g} nats. The fit is nearly "
                "degenerate; more smoothing, or float64, may take it further."
            )
        else:
            cause = "An EM step should never do that, so an update is inexact for this model and data."
        return f"{event} That step was undone, and the fit has not converged. {cause}"
