"""EM from one start: it can be advanced, paused, and advanced again along the same path.

Each pass is an E-step at a proposal, and `after_pass` does all else. A small job takes many passes in one compiled call
(`loop.py`). Any other takes them one at a time on the executor. Either way, a pass that cannot stand halts EM, and
`Descent._recover` goes over to a more exact form, or ends the run.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.errors import NumericalError
from fedecomp.execution.carried import Carried
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.executor import Form, fall_back
from fedecomp.execution.passes import Expectation, zero_totals
from fedecomp.execution.queries import run_query
from fedecomp.execution.threads import raise_if_stopped
from fedecomp.inference.infer import Accuracy
from fedecomp.learning.acceleration import Point, Proposal
from fedecomp.learning.iteration import Pass, State, after_pass
from fedecomp.learning.loop import Looped, loop_for
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.update import Result, Updated
from fedecomp.learning.maximiser import Maximiser, check_finite
from fedecomp.learning.run import Run
from fedecomp.learning.stopping import (
    MOST_DOUBTS,
    RECENT,
    Limits,
    Outcome,
    Record,
    Rise,
    StopReason,
    cancellation,
    ordinary_rounding,
)
from fedecomp.tensors import Array

# Passes that let the blocks of a factorised Q agree before the first M-step trusts them.
_WARM_UP = 5
# Convergence takes EM down to the noise in its objective. On data far from zero, that can reach this many nats.
_HARMLESS_RISE = 1e-3


class Snapshot(NamedTuple):
    """What a descent needs, beside its `Run`, to go on as if it had not stopped.

    Attributes:
        beliefs, earlier_beliefs: What a factorised Q carries into the next pass, and what it carried into the last.
        residual: Whether Gaussian densities are in residual form, whose Q has further tensors.
        arrays: The leaves of its `State`. Without them, the run's last pass is taken again, from the `beliefs`.
    """

    beliefs: Carried = ()
    earlier_beliefs: Carried = ()
    residual: bool = False
    arrays: Sequence[Array] = ()


@dataclass(frozen=True)
class _InPieces:
    """The `Work` that Python runs, one compiled piece at a time."""

    maximiser: Maximiser
    smoothing: Smoothing
    expectation: Expectation

    def maximise(self, point: Point) -> Updated:
        params, _, memory = point.learned
        return self.maximiser.update(params, point.statistics, self.smoothing, self.expectation, memory)

    def measure(self, point: Point, probe: Callable[..., Result], *arguments: object) -> Result:
        names, params = tuple(self.maximiser.m_step.free), point.learned.params
        objective = self.maximiser.objective(names, params, point.statistics, self.smoothing, self.expectation)
        return objective.measure(probe, *arguments)

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return self.maximiser.compute(function, *arguments)

    def choose(self, index: Array, branches: Sequence[Callable[[], Result]]) -> Result:
        return branches[int(index)]()


class Descent:
    """It starts from `run`'s parameters and history.

    Attributes:
        history: The objective after each step.
    """

    def __init__(
        self,
        corpus: Corpus,
        maximiser: Maximiser,
        smoothing: Smoothing,
        sweeps: int,
        run: Run,
        tables: Tables,
        snapshot: Snapshot,
    ) -> None:
        """`tables` need only have the right shapes, unless the `snapshot` lacks the beliefs of a factorised Q."""
        self.corpus, self.network, self.smoothing = corpus, corpus.network, smoothing
        self.history = list(run.history)
        self._first_run, self._first_tables = run, tables
        self._expanded, self._by_differences = maximiser, False
        self._expectation = Expectation(corpus, sweeps, snapshot.residual)
        self._expectation.restore(snapshot.beliefs, snapshot.earlier_beliefs)
        self._form = Form(residual=snapshot.residual)
        self._state = self._first_state(run, tables, snapshot.arrays)
        self._stop_reason: StopReason = "unfinished"
        self._out_of_range, self._warns = False, True

    def _first_state(self, run: Run, tables: Tables, arrays: Sequence[Array]) -> State:
        network, maximiser = self.network, self._expanded
        posteriors = run.posteriors or maximiser.m_step.no_posteriors(run.params)
        learned = Updated(run.params, jax.tree.map(np.asarray, posteriors), maximiser.m_step.first_memory())
        learned = maximiser.m_step.joining.join(learned)
        is_coupled = network.iterative and sum(map(network.plan.has_entropy, network.hidden)) > 1
        repeats = np.array(_WARM_UP if is_coupled and not run.history else 1, np.int64)
        proposal = Proposal(learned, maximiser.acceleration.first_pace(), repeats=repeats)
        state = State(Point(learned, zero_totals(network, tables).statistics), proposal, Record.of(run.history))
        leaves, structure = jax.tree.flatten(state)
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != [(array.shape, array.dtype) for array in arrays]:
            return state
        return jax.tree.unflatten(structure, arrays)

    @property
    def objective(self) -> float:
        """Infinite before the first step."""
        return self.history[-1] if self.history else np.inf

    @property
    def passes(self) -> int:
        """The E-steps so far, rejected ones included."""
        return int(self._state.record.passes)

    @property
    def gain_left(self) -> float:
        """An estimate in nats; infinite while the gains do not shrink."""
        return 0.0 if self._stop_reason == "converged" else float(self._state.record.left)

    @property
    def run(self) -> Run:
        learned, statistics = self._state.best
        params, posteriors, _ = self._expanded.m_step.joining.split(learned)
        return replace(
            self._first_run,
            params=params,
            posteriors=posteriors if self.history else {},
            history=tuple(self.history),
            stop_reason=self._stop_reason,
            statistics=statistics,
        )

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(*self._expectation.carried(), self._form.residual, jax.tree.leaves(self._state))

    def first_objective(self) -> float:
        """That of the parameters which a resumed run has, after its last pass is taken again."""
        self.advance(0, 0)
        return float(self._state.record.objective)

    def follow(self, history: Sequence[float]) -> None:
        """Become the sequel to a run with this history. Own steps that lie no lower than its end are left out."""
        self.history = [*history, *(objective for objective in self.history if objective < history[-1])]
        self._state = self._state._replace(record=Record.of(self.history)._replace(left=np.array(np.inf)))

    def advance(self, steps: int, tol: float) -> None:
        """Go on until there are `steps` steps in all, or less than `tol` nats are left to gain. It gives no warning."""
        self._warns = False
        self.advance_to(Limits.of(steps, tol, self.corpus.extent))
        self._warns = True

    def advance_to(self, limits: Limits, report: Callable[[], None] | None = None, stride: int = RECENT) -> None:
        """`report` is called after each `stride` steps or sooner, and at the end."""
        if not limits.tol:
            limits = limits._replace(slack=np.array(ordinary_rounding(self.network.dtype)))
        self._go_on()
        self._stop_reason = "unfinished"
        while self._stop_reason == "unfinished":
            raise_if_stopped()
            if self._state.needs_pass(limits):
                pause = np.array(min(int(limits.steps), len(self.history) + stride), np.int64)
                self._take_passes(limits._replace(steps=pause))
            if self._state.record.outcome >= Outcome.ROSE:
                limits = self._recover(limits)
            elif not self._state.needs_pass(limits):
                self._stop_reason = self._state.record.stop_reason(limits)
            if report is not None and self.history:
                report()

    @property
    def _maximiser(self) -> Maximiser:
        maximiser = self._expanded.in_residual_form if self._form.residual else self._expanded
        return maximiser.with_differences if self._by_differences else maximiser

    def _take_passes(self, limits: Limits) -> None:
        # In residual form, a factorised Q changes its tensors after one pass, and a loop cannot carry that.
        is_looped = self.corpus.small_job is not None and not (self._form.residual and self.network.iterative)
        state = self._in_loop(limits) if is_looped else self._on_executor(limits)
        new_steps = int(state.record.steps) - len(self.history)
        # `needs_pass` computes with it, and each operation on a JAX array would be compiled.
        self._state = state._replace(proposal=state.proposal._replace(repeats=np.asarray(state.proposal.repeats)))
        self.history += state.record.recent[RECENT - new_steps :].tolist()

    def _in_loop(self, limits: Limits) -> State:
        stacks, expectation = self.corpus.small_job, self._expectation
        assert stacks is not None
        trails = expectation.trails(stacks, self._first_run.params, self._first_tables)
        state, trails, out_of_range = loop_for(self._maximiser)(
            Looped(self._state, trails, np.array(False)),
            [stacks.stack(i) for i in range(len(stacks.slots))],
            self.smoothing,
            limits,
            expectation.repeated_sweeps,
            mode=self._form.mode,
        )
        expectation.set_trails(trails)
        self._out_of_range = bool(out_of_range)
        return state._replace(record=Record(*map(np.asarray, state.record)))

    def _on_executor(self, limits: Limits) -> State:
        """One pass. The executor goes over to exact forms by itself, but not for a leap that can be rejected."""
        state, expectation = self._state, self._expectation
        is_leap = np.asarray(state.proposal.is_leap)
        proposal = state.proposal._replace(is_leap=is_leap, repeats=np.asarray(state.proposal.repeats))
        state = state._replace(proposal=proposal)
        trial = self._maximiser.finish(proposal.learned, self.smoothing)
        trial = trial._replace(energy=np.asarray(trial.energy), finite=np.asarray(trial.finite))

        before = expectation.carried()
        is_tentative = bool(is_leap) and int(state.record.doubts) < MOST_DOUBTS
        if trial.finite.all():
            totals = expectation.run(proposal.learned.params, trial.tables, np.asarray(proposal.momentum), is_tentative)
        else:
            totals = zero_totals(self.network, trial.tables)
        self._form = self._form._replace(residual=expectation.residual)

        found = Pass.of(state, trial, totals, np.isnan(totals.energy) & is_tentative)
        work = _InPieces(self._maximiser, self.smoothing, expectation)
        with np.errstate(all="ignore"):
            state = after_pass(work, self._expanded.acceleration, state, found, limits)
        if not state.record.keeps_q():
            expectation.restore(*before)
        return state

    def _go_on(self, proposal: Proposal | None = None) -> None:
        """Lift a halt. The next pass is at this proposal, or else at the same."""
        record = self._state.record._replace(outcome=np.array(Outcome.REJECTED, np.int64))
        self._state = State(self._state.best, proposal or self._state.proposal, record)

    def _recover(self, limits: Limits) -> Limits:
        """Deal with a pass that has halted EM. It raises, ends the run, or gives the limits to go on under."""
        outcome = self._state.record.outcome
        if outcome == Outcome.ROSE:
            return self._after_rise(limits)
        if outcome == Outcome.DOUBTFUL:
            self._form = fall_back(self._form, cancelled=not self._out_of_range, out_of_range=self._out_of_range)
            self._expectation.residual = self._form.residual
            self._go_on()
            return limits

        best, proposal, _ = self._state
        trial = self._maximiser.finish(proposal.learned, self.smoothing)
        if not np.asarray(trial.finite).all() and self._maximiser.may_retry:
            self._by_differences = True
            self._go_on(Proposal(best.learned, proposal.pace, repeats=np.ones((), np.int64)))
            return limits
        iteration = len(self.history) + (not proposal.repeats)
        if iteration:
            check_finite(self._maximiser, trial, iteration)
        by_name = self._expanded.m_step.joining.split(proposal.learned)
        explain_free_energy(self.corpus, by_name.params, trial.tables, iteration)

    def _after_rise(self, limits: Limits) -> Limits:
        """A plain step that raises the objective is undone and ends the run, unless that is rounding and `tol` is 0."""
        best, _, record = self._state
        nats, size = -float(record.gain), float(record.size(limits))
        rise = Rise(nats, size, self.network.dtype, 0.0)
        if limits.tol > 0 and nats < _HARMLESS_RISE:
            self._stop_reason = "converged"
            return limits
        if not rise.is_rounding and not self._form.residual:
            tables = self._expanded.finish(best.learned, self.smoothing).tables
            rise = rise._replace(cancellation=cancellation(self.network, tables, best.statistics))
        if not rise.is_rounding:
            if self._warns:
                warnings.warn(rise.describe(self.network.graph.name, len(self.history)), RuntimeWarning, stacklevel=9)
            self._stop_reason = "objective rose"
        elif limits.tol > 0:
            self._stop_reason = "converged"
        else:
            self._go_on()
            return limits._replace(slack=np.array(1.01 * nats / size))
        return limits


def explain_free_energy(corpus: Corpus, params: Parameters, tables: Tables, iteration: int) -> NoReturn:
    """Raise for a free energy that is not finite. A query names the sample and the factor, if it can find them."""
    during = f", at iteration {iteration}"
    with corpus.team.sharing_errors():
        for part in corpus.parts():
            run_query(part, [(params, tables)], Accuracy(), None, lambda *_: None, during)
    raise NumericalError(f"The free energy is not finite{during}. Use a smoothing above 0, or another start.")
