"""The objective of an update whose parameters stand in a nonseparable factor, so that it goes back to the data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from fedecomp.density.network import Network
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.learning.m_step.objective import SeparableObjective, log_joint_of_chunk
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.step import MStep
from fedecomp.learning.m_step.update import Result, State
from fedecomp.tensors import Array


class Means(Protocol):
    """How its parts are run. They hold the data, and Q as the last pass left it."""

    def on_statistics(self, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object) -> Result:
        """`separable.measure(probe, *arguments)`."""

    def with_data(
        self, total: Result, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object
    ) -> Result:
        """`total`, plus the sum over all chunks of what `on_chunk` gives for these `arguments`."""

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result: ...

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State: ...


@dataclass(frozen=True)
class DataObjective:
    """The `separable` part of L, plus a sum over the chunks of data.

    Attributes:
        before: The parameters that Q was inferred under. With None, only the separable part is measured.
    """

    m_step: MStep
    separable: SeparableObjective
    before: Parameters | None
    means: Means

    @property
    def smoothing(self) -> Smoothing:
        return self.separable.smoothing

    def measure(self, probe: Callable[..., Result], *arguments: object) -> Result:
        total = self.means.on_statistics(self.separable, probe, *arguments)
        if self.before is None:
            return total
        return self.means.with_data(total, self.separable, probe, self.before, *arguments)

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return self.means.compute(function, *arguments)

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        return self.means.loop(proceed, body, state)

    def for_hessian(self) -> DataObjective:
        expanded = self.m_step.expanded
        if expanded is None or not self.m_step.has_hessian_of_counts(self.separable.names):
            return self
        return replace(self, separable=self.separable._replace(network=expanded), before=None)


def on_chunk(
    network: Network, names: tuple[str, ...], probe: Callable[..., Result]
) -> Callable[..., tuple[Result, None]]:
    """The body of a kernel that probes each chunk's share of L."""

    def measure(chunk: Batch, posterior: Posterior, before: Parameters, *arguments: object) -> tuple[Result, None]:
        log_joint = functools.partial(log_joint_of_chunk, network, names, chunk, posterior, before)
        return probe(log_joint, *arguments), None

    return measure
