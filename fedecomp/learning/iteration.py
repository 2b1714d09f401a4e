"""What EM does between two passes over the data: it judges the last one, and proposes the next.

This is written once for both ways to run it, which are the two kinds of `Work`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedecomp.execution.executor import Totals
from fedecomp.learning.acceleration import Acceleration, Point, Proposal, Work
from fedecomp.learning.m_step.step import Maximised
from fedecomp.learning.stopping import NOISE, Limits, Outcome, Record, judge
from fedecomp.tensors import Array, Tensor


class State(NamedTuple):
    """EM between two passes. `best` is the last accepted point."""

    best: Point
    proposal: Proposal
    record: Record

    def needs_pass(self, limits: Limits) -> Array:
        """Even a run of no steps needs the statistics of its start."""
        is_due = (self.proposal.repeats > 0) & (self.record.outcome < Outcome.ROSE)
        return is_due | self.record.goes_on(limits)


class Pass(NamedTuple):
    """The result of an E-step at a proposal.

    Attributes:
        objective: The samples' free energy, plus that of the parameters.
        is_doubtful: A check of a fast form has failed.
    """

    statistics: list[Tensor]
    objective: Array
    is_doubtful: Array

    @classmethod
    def of(cls, state: State, trial: Maximised, totals: Totals, is_doubtful: Array) -> Pass:
        """Parameters that are not finite explain any check that fails. A start has no energy of its own."""
        xp = state.record.recent.__array_namespace__()
        is_start = (state.proposal.repeats > 0) & (state.record.steps == 0)
        energy = xp.where(is_start, 0, xp.where(trial.finite.all(), trial.energy, np.nan))
        return cls(totals.statistics, xp.asarray(totals.energy) + energy, is_doubtful & xp.isfinite(energy))


def after_pass(work: Work, acceleration: Acceleration, state: State, found: Pass, limits: Limits) -> State:
    """If the pass halts EM, the proposal stays, so that it can be tried again in another way."""
    best, proposal = state.best, state.proposal
    record = judge(state.record, limits, found.objective, found.is_doubtful, proposal.is_leap, proposal.repeats)

    def accepted() -> tuple[Point, Proposal]:
        point, noise = Point(proposal.learned, found.statistics), NOISE * record.size(limits)
        return point, acceleration.ahead(work, point, best, proposal.pace, record.gain, noise, limits.tol > 0)

    def rejected() -> tuple[Point, Proposal]:
        return best, acceleration.back(work, best, proposal)

    def unchanged() -> tuple[Point, Proposal]:
        return best, proposal._replace(repeats=proposal.repeats - 1 * (record.outcome == Outcome.REPEATED))

    new_best, new_proposal = work.choose(record.outcome.clip(max=2), [accepted, rejected, unchanged])
    # Taking the constants from before spares a compiled loop from copying them through its branches.
    return State(
        new_best._replace(learned=new_best.learned.with_constants(best.learned.params)),
        new_proposal._replace(learned=new_proposal.learned.with_constants(proposal.learned.params)),
        record,
    )
