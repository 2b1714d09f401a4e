"""Running the M-step: compiling it, going back to the data where it must, and trying again where a gradient is NaN.

A separable M-step is one compiled call. Otherwise Python goes through the updates. Each one that has a nonseparable
factor runs in Python too, and calls compiled pieces with passes over the data between them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fedecomp.density.network import Network
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.execution.cache import cached
from fedecomp.execution.executor import in_residual_form
from fedecomp.execution.kernels import Kernel, inline_jit, parameter_jit
from fedecomp.execution.passes import Expectation
from fedecomp.learning.m_step.gradient import GradientUpdate
from fedecomp.learning.m_step.objective import SeparableObjective, log_joint_of_chunk, nonseparable
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.step import Maximised, MStep
from fedecomp.learning.m_step.update import Result, State, Uncertainty
from fedecomp.tensors import Array, Tensor


class Maximiser:
    """An `MStep` with its compiled code. It takes the same arguments.

    Attributes:
        start_at, finish: `MStep`'s methods of these names, compiled.
    """

    def __init__(
        self,
        network: Network,
        fixed: frozenset[str],
        far: bool,
        by_differences: bool = False,
        expanded: Network | None = None,
    ) -> None:
        self.network, self.fixed = network, fixed
        jit = functools.partial(parameter_jit, network.plan)
        self.m_step = m_step = MStep(network, fixed, far=far, by_differences=by_differences, expanded=expanded, jit=jit)
        self.start_at = jit(m_step.start_at)
        self.finish = inline_jit(m_step.finish)
        self._whole = jit(m_step.__call__)
        self._separable_updates = {
            update: jit(functools.partial(m_step.apply, update))
            for update in m_step.updates
            if not nonseparable(network, update.names)
        }
        self._may_retry = not by_differences and any(isinstance(update, GradientUpdate) for update in m_step.updates)
        self._pieces: dict[Hashable, Any] = {}

    @functools.cached_property
    def in_residual_form(self) -> Maximiser:
        """The same rules, for after an E-step whose expanded squares cancelled."""
        return Maximiser(in_residual_form(self.network), self.fixed, far=True, expanded=self.network)

    @functools.cached_property
    def with_differences(self) -> Maximiser:
        """The same rules, for where a gradient is not a number."""
        return Maximiser(self.network, self.fixed, self.m_step.far, by_differences=True, expanded=self.m_step.expanded)

    def step(
        self, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, expectation: Expectation
    ) -> Maximised:
        """One M-step. `expectation` holds the data, and Q as its last pass left it."""
        if self.m_step.is_separable:
            found = self._whole(params, statistics, smoothing)
        else:
            found = self._step_with_data(params, statistics, smoothing, expectation)
        if self._may_retry and not np.asarray(found.finite).all():
            return self.with_differences.step(params, statistics, smoothing, expectation)
        return found

    def _step_with_data(
        self, before: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, expectation: Expectation
    ) -> Maximised:
        params = before
        posteriors: dict[str, Uncertainty] = {}
        for update in self.m_step.updates:
            if update in self._separable_updates:
                params, found = self._separable_updates[update](params, statistics, smoothing)
            else:
                separable = SeparableObjective(self.network, update.names, statistics, smoothing)
                params, found = update(_DataObjective(self, separable, before, expectation), params)
            posteriors |= found
        return self.finish(params, posteriors, smoothing)

    def piece(self, build: Callable[..., Result], *arguments: Hashable) -> Result:
        """`build(*arguments)`, which compiles a piece of an update. It is kept as long as this maximiser is."""
        key = (build, *arguments)
        if key not in self._pieces:
            self._pieces.setdefault(key, build(*arguments))
        return self._pieces[key]


@cached
def maximiser_for(network: Network, fixed: frozenset[str], far: bool) -> Maximiser:
    return Maximiser(network, fixed, far)


@dataclass(frozen=True)
class _DataObjective:
    """The `Objective` of an update that runs in Python: the `separable` part, plus a sum over the chunks of data.

    Attributes:
        before: The parameters that Q was inferred under.
        expectation: The data and Q. With None, only the separable part is measured.
    """

    maximiser: Maximiser
    separable: SeparableObjective
    before: Parameters
    expectation: Expectation | None

    def measure(self, probe: Callable[..., Result], *arguments: object) -> Result:
        network, names, statistics, smoothing = self.separable
        on_statistics = self.maximiser.piece(_on_statistics, network, names, probe)
        separable_part = on_statistics(statistics, smoothing, *arguments)
        if self.expectation is None:
            return separable_part
        on_chunks = self.maximiser.piece(_on_chunks, network, names, probe)
        data_part = self.expectation.revisit(on_chunks, self.before, *arguments)
        return jax.tree.map(lambda a, b: np.asarray(a) + b, separable_part, data_part)

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return self.maximiser.piece(inline_jit, function)(*arguments)

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        while proceed(jax.device_get(state)):
            state = body(state)
        return state

    def for_hessian(self) -> _DataObjective:
        m_step = self.maximiser.m_step
        if m_step.expanded is None or not m_step.has_hessian_of_counts(self.separable.names):
            return self
        return replace(self, separable=self.separable._replace(network=m_step.expanded), expectation=None)


def _on_statistics(network: Network, names: tuple[str, ...], probe: Callable[..., Result]) -> Callable[..., Result]:
    def measure(statistics: Sequence[Tensor], smoothing: Smoothing, *arguments: object) -> Result:
        return SeparableObjective(network, names, statistics, smoothing).measure(probe, *arguments)

    return inline_jit(measure)


def _on_chunks(network: Network, names: tuple[str, ...], probe: Callable[..., Result]) -> Kernel:
    def measure(chunk: Batch, posterior: Posterior, before: Parameters, *arguments: object) -> tuple[Result, None]:
        log_joint = functools.partial(log_joint_of_chunk, network, names, chunk, posterior, before)
        return probe(log_joint, *arguments), None

    return Kernel(measure)
