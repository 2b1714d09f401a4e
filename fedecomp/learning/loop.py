"""The whole EM loop of a small job as one compiled call. Returning to Python would cost more than a step does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.state import Parameters, Posterior
from fedecomp.execution import compiler
from fedecomp.execution.cache import cached
from fedecomp.execution.executables import Compiled
from fedecomp.execution.kernels import Stack, over_chunks
from fedecomp.execution.passes import Trail, inline_pass
from fedecomp.inference.block import Mode
from fedecomp.learning.acceleration import Acceleration, Point
from fedecomp.learning.iteration import Pass, State, after_pass
from fedecomp.learning.m_step.objective import SeparableObjective, nonseparable
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.revisiting import DataObjective, on_chunk
from fedecomp.learning.m_step.step import MStep
from fedecomp.learning.m_step.update import Memory, Objective, Result, Update, Updated
from fedecomp.learning.maximiser import Maximiser
from fedecomp.learning.stopping import Limits
from fedecomp.tensors import Array


class Looped(NamedTuple):
    """The state of the loop.

    Attributes:
        trails: For each stack, what a factorised Q carries.
        out_of_range: Whether scaled probabilities left their range in the last pass.
    """

    state: State
    trails: Sequence[Trail | None]
    out_of_range: Array


@dataclass(frozen=True)
class _Inline:
    """The `Work` of code that is being traced. `held` is the Q of each stack, as the last pass left it."""

    m_step: MStep
    smoothing: Smoothing
    stacks: Sequence[Stack]
    held: Sequence[Posterior | None]

    def maximise(self, point: Point) -> Updated:
        def apply(update: Update, params: Parameters, memory: Memory) -> Updated:
            return update.advance(self._objective(point, update.names), params, memory)

        return self.m_step.in_turn(apply, point.learned.params, point.learned.memory)

    def measure(self, point: Point, probe: Callable[..., Result], *arguments: object) -> Result:
        return self._objective(point, tuple(self.m_step.free)).measure(probe, *arguments)

    def _objective(self, point: Point, names: tuple[str, ...]) -> Objective:
        separable = SeparableObjective(self.m_step.network, names, point.statistics, self.smoothing)
        if not nonseparable(self.m_step.network, names):
            return separable
        return DataObjective(self.m_step, separable, point.learned.params, self)

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return function(*arguments)

    def choose(self, index: Array, branches: Sequence[Callable[[], Result]]) -> Result:
        return lax.switch(index.astype(np.int32), branches)

    # It is also the `Means` of a `DataObjective`.

    def loop(self, proceed: Callable[[Result], Array], body: Callable[[Result], Result], state: Result) -> Result:
        return lax.while_loop(proceed, body, state)

    def on_statistics(self, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object) -> Result:
        return separable.measure(probe, *arguments)

    def with_data(
        self, total: Result, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object
    ) -> Result:
        of_chunk = on_chunk(separable.network, separable.names, probe)
        for stack, held in zip(self.stacks, self.held, strict=True):
            total = jax.tree.map(jnp.add, total, over_chunks(of_chunk, stack, held, None, *arguments).total)
        return total


def _run(
    m_step: MStep,
    acceleration: Acceleration,
    looped: Looped,
    stacks: Sequence[Stack],
    smoothing: Smoothing,
    limits: Limits,
    sweeps: Array | None,
    mode: Mode,
) -> Looped:
    """Take passes until the limits are reached, or one halts EM."""
    network, is_expanded = m_step.network, m_step.expanded is None

    def one_pass(looped: Looped) -> Looped:
        proposal = looped.state.proposal
        trial = m_step.finish(proposal.learned, smoothing)
        passed = inline_pass(
            network, stacks, looped.trails, proposal.learned.params, trial.tables, proposal.momentum, sweeps, mode
        )
        cancelled = jnp.isnan(passed.totals.energy) & is_expanded
        found = Pass.of(looped.state, trial, passed.totals, cancelled | passed.out_of_range)
        state = after_pass(_Inline(m_step, smoothing, stacks, passed.held), acceleration, looped.state, found, limits)
        trails = looped.trails
        if network.iterative:
            trails = lax.cond(state.record.keeps_q(), lambda: passed.trails, lambda: looped.trails)
        return Looped(state, trails, passed.out_of_range)

    return lax.while_loop(lambda looped: looped.state.needs_pass(limits), one_pass, looped)


@cached
def loop_for(maximiser: Maximiser) -> Callable[..., Looped]:
    """`_run`, compiled. It keeps to one thread, so that other starts and groups can run beside it."""
    run = functools.partial(_run, maximiser.m_step, maximiser.acceleration)
    return Compiled(run, compiler.options(compiler.Effort.LOW, one_thread=True))
