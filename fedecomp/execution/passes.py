"""The E-step as a job: a pass over a corpus that updates Q and adds up sufficient statistics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.cancellation import cancels
from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried, StackedQ
from fedecomp.execution.compiler import Effort
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.executor import Attempt, Checks, Form, Job, Placed, Totals, execute, fall_back
from fedecomp.execution.kernels import Kernel, PyTree, Stack, sweep_effort
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.stacks import Stacks, add_trees
from fedecomp.execution.windows import read_seams
from fedecomp.inference.block import Mode
from fedecomp.inference.e_step import e_step
from fedecomp.inference.extrapolation import extrapolated_q
from fedecomp.inference.sweep import carried, start
from fedecomp.tensors import Array

# A stack whose scaled probabilities left their range stays on logarithms for this many passes.
_PASSES_ON_LOGARITHMS = 8


class Trail(NamedTuple):
    """What a stack's factorised Q carries into the next pass, and what it carried into the last."""

    now: Posterior
    before: Posterior


class _Stepped(NamedTuple):
    """What an E-step gives for each chunk. See `_PartState` for the two parts of Q."""

    checks: Checks
    carried: Posterior | None
    held: Posterior | None


class _Kernels:
    """The compiled functions of one network. `begin` runs too seldom to repay optimising."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.begin = Kernel(self._begin, Effort.LOW)
        self.step = Kernel(self._step, sweep_effort(network))

    def _begin(self, chunk: Batch, _: None, params: Parameters, tables: Tables) -> tuple[None, Posterior]:
        scope = start(self.network, self.network.scope(params, tables, chunk))
        return None, carried(self.network, scope)

    def _step(
        self,
        chunk: Batch,
        trail: Trail | None,
        params: Parameters,
        tables: Tables,
        momentum: jax.Array,
        sweeps: jax.Array | None,
        mode: Mode,
    ) -> tuple[Totals, _Stepped]:
        network = self.network
        posterior = None if trail is None else extrapolated_q(network, *trail, momentum)
        found = e_step(network, network.scope(params, tables, chunk), posterior, mode, sweeps)
        scope, diagnostics = found.scope, found.diagnostics
        # As NaN, the failed check reaches the other processes in the sum that they exchange anyway.
        energy = jnp.where(cancels(network, scope, diagnostics.inflations), np.nan, found.energy)
        checks = Checks(~diagnostics.in_range, read_seams(scope, diagnostics.messages))
        onward = None if posterior is None else carried(network, scope)
        return Totals(found.statistics, energy), _Stepped(checks, onward, self._held(scope))

    def _held(self, scope: Scope) -> Posterior | None:
        return scope.posterior.marginals() if self.network.nonseparable else None


_kernels = cached(_Kernels)


class Passed(NamedTuple):
    """The result of `inline_pass`. The lists are by stack."""

    totals: Totals
    out_of_range: Array
    trails: list[Trail | None]
    held: list[Posterior | None]


def inline_pass(
    network: Network,
    stacks: Sequence[Stack],
    trails: Sequence[Trail | None],
    params: Parameters,
    tables: Tables,
    momentum: Array,
    sweeps: Array | None,
    mode: Mode,
) -> Passed:
    """An E-step inside other compiled code. It cuts no windows, and leaves its checks to the caller."""
    totals, stepped = None, []
    for stack, trail in zip(stacks, trails, strict=True):
        totals, own = _kernels(network).step.loop(stack, trail, totals, params, tables, momentum, sweeps, mode=mode)
        stepped.append(own)
    assert totals is not None
    return Passed(
        totals=totals,
        out_of_range=jnp.concatenate([own.checks.out_of_range for own in stepped]).any(),
        trails=[trail and Trail(own.carried, trail.now) for own, trail in zip(stepped, trails, strict=True)],
        held=[own.held for own in stepped],
    )


def _first_q(network: Network, placed: Placed) -> StackedQ:
    """What a stack's first E-step starts from."""
    posterior = _kernels(network).begin(placed.stack, None, None, placed.params, placed.tables).by_chunk
    return StackedQ.of(placed.stacks.slots[placed.i].samples, placed.stack.chunks.weights, posterior)


@dataclass(frozen=True)
class _PartState:
    """What a pass over one part of the corpus leaves behind. The mappings are by stack.

    Attributes:
        level: The level of windows at which the seams agreed.
        carried: What the next E-step starts from, if Q is iterative.
        earlier: What the last one started from.
        held: All of Q, if the M-step goes back to the data.
        on_logarithms: How many more passes a stack stays on logarithms.
    """

    level: int = 0
    carried: Mapping[int, StackedQ] = field(default_factory=dict)
    earlier: Mapping[int, StackedQ] = field(default_factory=dict)
    held: Mapping[int, Posterior | None] = field(default_factory=dict)
    on_logarithms: Mapping[int, int] = field(default_factory=dict)

    def trail(self, i: int, q: StackedQ) -> Trail:
        """Stack i's, which now carries `q`. Going over to residual form changes Q's tensors, and so cuts the trail."""
        earlier = self.earlier.get(i, q).posterior
        is_alike = len({jax.tree.structure(earlier), jax.tree.structure(q.posterior)}) == 1
        return Trail(q.posterior, earlier if is_alike else q.posterior)


class _NewQ(NamedTuple):
    """One stack's entries in the next `_PartState`."""

    carried: StackedQ | None
    held: Posterior | None


def zero_totals(network: Network, tables: Tables) -> Totals:
    """Each statistic has the shape of its term's table."""
    table_of = dict(zip(network.terms, tables.logs, strict=True))
    return Totals([table_of[term].map(lambda x: np.zeros(x.shape, x.dtype)) for term in network.counted], np.zeros(()))


@dataclass(eq=False)
class _EStepJob(Job[_NewQ]):
    """One pass over one part of the corpus."""

    before: _PartState
    momentum: Array
    sweeps: Array | None
    residual: bool

    def passes_on_logarithms(self, level: int, i: int) -> int:
        """At another level, stack i holds other samples."""
        return self.before.on_logarithms.get(i, 0) if level == self.before.level else 0

    def first_form(self, level: int, i: int) -> Form:
        return Form("log" if self.passes_on_logarithms(level, i) else "scaled", self.residual, level)

    def attempt(self, placed: Placed, form: Form, totals: Totals | None) -> Attempt[_NewQ]:
        network = form.network(placed.stacks.network)
        q = None
        if network.iterative:
            q = self.before.carried.get(placed.i) or _first_q(network, placed)
        trail = None if q is None else self.before.trail(placed.i, q)
        totals, stepped = _kernels(network).step(
            placed.stack, trail, totals, placed.params, placed.tables, self.momentum, self.sweeps, mode=form.mode
        )
        if q is not None:
            q = q._replace(posterior=stepped.carried)
        return Attempt(stepped.checks, _NewQ(q, stepped.held), totals)


class Expectation:
    """The E-steps of one run of EM, and the Q that they hand on.

    Attributes:
        residual: Whether Gaussian densities are in residual form. That changes Q's tensors and the M-step, so it holds
            for all samples in all processes, and for all later passes.
        repeated_sweeps: The number of sweeps in each pass; None for one.
    """

    def __init__(self, corpus: Corpus, sweeps: int = 1, residual: bool = False) -> None:
        self.corpus = corpus
        self.network = corpus.network
        self.repeated_sweeps = np.array(sweeps, np.int64) if self.network.iterative and sweeps > 1 else None
        self.residual = residual
        self._states: dict[int, _PartState] = {}

    def run(self, params: Parameters, tables: Tables, momentum: Array | float = 0, tentative: bool = False) -> Totals:
        """An E-step: the totals over the samples of all processes.

        Args:
            momentum: With which a factorised Q is extrapolated before it is swept.
            tentative: If squares cancel, the energy is NaN, and they are not given up for residuals.
        """
        while True:
            totals, states = self._run_parts(params, tables, np.asarray(momentum, np.float64))
            form = Form(residual=self.residual)
            needed = fall_back(form, cancelled=bool(np.isnan(totals.energy)))
            if needed == form or tentative:
                self._states = states
                return totals
            self.residual = needed.residual
            self._states = {part: replace(old, held={}, on_logarithms={}) for part, old in self._states.items()}

    def _run_parts(self, params: Parameters, tables: Tables, momentum: Array) -> tuple[Totals, dict[int, _PartState]]:
        totals, states = None, {}
        for part, stacks in enumerate(self.corpus.parts()):
            own, states[part] = self._run_part(stacks, self._states.get(part, _PartState()), params, tables, momentum)
            totals = _added(totals, own)
        return self.corpus.team.sum(totals), states

    def _run_part(
        self, stacks: Stacks, before: _PartState, params: Parameters, tables: Tables, momentum: Array
    ) -> tuple[Totals | None, _PartState]:
        zeros = zero_totals(self.network, tables)
        job = _EStepJob(params, tables, before, momentum, self.repeated_sweeps, self.residual, zeros=zeros)
        (outcome,) = execute(stacks, [job], before.level)
        on_logarithms = {
            i: (job.passes_on_logarithms(outcome.level, i) or _PASSES_ON_LOGARITHMS) - 1
            for i, form in outcome.forms.items()
            if form.mode == "log"
        }
        onward = {i: new.carried for i, new in outcome.results.items() if new.carried is not None}
        held = {i: new.held for i, new in outcome.results.items()}
        return outcome.totals, _PartState(outcome.level, onward, before.carried, held, on_logarithms)

    def hold(self, part: int, held: Mapping[int, Posterior | None]) -> None:
        """Take this Q of each whole stack for what the last pass left."""
        self._states[part] = _PartState(WHOLE, held=held)

    def revisit(self, kernel: Kernel, *common: PyTree) -> PyTree:
        """Sum a function of each chunk and its Q, as the last pass left it."""
        total = None
        for part, stacks in enumerate(self.corpus.parts()):
            state = self._states[part]
            total = _added(total, stacks.in_windows(state.level).run(kernel, state.held, *common).total)
        return self.corpus.team.sum(total)

    def begin(self, params: Parameters, tables: Tables) -> Carried:
        """What a first pass starts from."""
        if not self.network.iterative:
            return []
        network = Form(residual=self.residual).network(self.network)
        return [
            [_first_q(network, Placed(stacks, i, stacks.stack(i), params, tables)) for i in range(len(stacks.slots))]
            for stacks in self.corpus.parts()
        ]

    def carried(self) -> tuple[Carried, Carried]:
        """What the next pass starts from, and what the last one did."""
        states = [state for _, state in sorted(self._states.items()) if state.carried]
        by_stack = [[(q, state.trail(i, q)) for i, q in sorted(state.carried.items())] for state in states]
        now = [[q for q, _ in stacks] for stacks in by_stack]
        return now, [[q._replace(posterior=trail.before) for q, trail in stacks] for stacks in by_stack]

    def restore(self, carried: Carried, earlier: Carried = ()) -> None:
        """Undo `carried`."""
        for part, (now, before) in enumerate(zip(carried, earlier or carried, strict=True)):
            state = self._states.get(part, _PartState())
            self._states[part] = replace(state, carried=dict(enumerate(now)), earlier=dict(enumerate(before)))

    def trails(self, stacks: Stacks, params: Parameters, tables: Tables) -> Sequence[Trail | None]:
        """For `inline_pass`, on a corpus that is just these stacks. The parameters serve only a first pass."""
        if not self.network.iterative:
            return [None] * len(stacks.slots)
        if not self._states:
            self.restore(self.begin(params, tables))
        return [self._states[0].trail(i, q) for i, q in sorted(self._states[0].carried.items())]

    def set_trails(self, trails: Sequence[Trail | None]) -> None:
        """Take over from `inline_pass`."""
        if self.network.iterative:
            by_stack = [(self._states[0].carried[i], trail) for i, trail in enumerate(trails) if trail is not None]
            now = [q._replace(posterior=trail.now) for q, trail in by_stack]
            self.restore([now], [[q._replace(posterior=trail.before) for q, trail in by_stack]])


def _added(total: PyTree, more: PyTree) -> PyTree:
    return more if total is None else add_trees([total, more])
