"""Running the M-step: compiling it, going back to the data where it must, and trying again where a gradient is NaN.

A separable M-step is one compiled call. Otherwise Python goes through the updates. Each one that has a nonseparable
factor runs in Python too, and calls compiled pieces with passes over the data between them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Parameters
from fedecomp.errors import NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.executor import in_residual_form
from fedecomp.execution.kernels import Kernel, parameter_jit
from fedecomp.execution.passes import Expectation
from fedecomp.learning.acceleration import acceleration_for
from fedecomp.learning.m_step.gradient import GradientUpdate
from fedecomp.learning.m_step.objective import SeparableObjective, nonseparable
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.revisiting import DataObjective, on_chunk
from fedecomp.learning.m_step.step import Maximised, MStep
from fedecomp.learning.m_step.update import Memory, Result, State, Update, Updated
from fedecomp.tensors import Array, Tensor


class Maximiser:
    """An `MStep` with its compiled code. It takes the same arguments.

    Attributes:
        may_retry: Whether `with_differences` may succeed where this gives parameters that are not finite.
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
        self.acceleration = acceleration_for(m_step)
        self._start_at = jit(m_step.start_at)
        self._finish = jit(m_step.finish)
        self._whole = jit(functools.partial(_changes, m_step))
        self._separable_updates = {
            update: jit(functools.partial(m_step.apply, update))
            for update in m_step.updates
            if not nonseparable(network, update.names)
        }
        self.may_retry = not by_differences and any(isinstance(update, GradientUpdate) for update in m_step.updates)
        self._pieces: dict[Hashable, Any] = {}

    @functools.cached_property
    def in_residual_form(self) -> Maximiser:
        """The same rules, for after an E-step whose expanded squares cancelled."""
        return Maximiser(in_residual_form(self.network), self.fixed, far=True, expanded=self.network)

    @functools.cached_property
    def with_differences(self) -> Maximiser:
        """The same rules, for where a gradient is not a number."""
        return Maximiser(self.network, self.fixed, self.m_step.far, by_differences=True, expanded=self.m_step.expanded)

    def start_at(self, values: Mapping[str, Array], *scaling: Mapping[str, Array]) -> tuple[Parameters, Tables]:
        """`MStep.start_at`, with all parameters by name."""
        joining = self.m_step.joining
        params, tables = self._start_at(*map(joining.join_arrays, (values, *scaling)))
        return joining.split(Updated(params, {})).params, tables

    def finish(self, updated: Updated, smoothing: Smoothing) -> Maximised:
        """`MStep.finish`. The parameters may be joined or by name."""
        return self._finish(self.m_step.joining.join(updated), smoothing)

    def update(
        self,
        params: Parameters,
        statistics: Sequence[Tensor],
        smoothing: Smoothing,
        expectation: Expectation,
        memory: Memory,
    ) -> Updated:
        """One M-step. `expectation` holds the data, and Q as its last pass left it."""
        if self.m_step.is_separable:
            return self._whole(params, statistics, smoothing, memory).with_constants(params)

        def apply(update: Update, so_far: Parameters, memory: Memory) -> Updated:
            if update in self._separable_updates:
                return self._separable_updates[update](statistics, smoothing, so_far, memory)
            objective = self.objective(update.names, params, statistics, smoothing, expectation)
            return update.advance(objective, so_far, memory)

        return self.m_step.in_turn(apply, params, memory)

    def step(
        self, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, expectation: Expectation
    ) -> Updated:
        """An M-step on its own, with no memory of others and with all parameters by name."""
        joining = self.m_step.joining
        joined = joining.join(Updated(params, {})).params
        found = joining.split(self.update(joined, statistics, smoothing, expectation, self.m_step.first_memory()))
        if self.may_retry and not all(np.isfinite(np.asarray(value)).all() for value in found.params.values.values()):
            return self.with_differences.step(params, statistics, smoothing, expectation)
        return found

    def objective(
        self,
        names: tuple[str, ...],
        before: Parameters,
        statistics: Sequence[Tensor],
        smoothing: Smoothing,
        expectation: Expectation,
    ) -> DataObjective:
        """L as a function of these parameters, for Python to measure. Q was inferred under `before`."""
        separable = SeparableObjective(self.network, names, statistics, smoothing)
        needs_data = bool(nonseparable(self.network, names))
        return DataObjective(self.m_step, separable, before if needs_data else None, _Pieces(self, expectation))

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`, compiled."""
        return self.piece(parameter_jit, self.network.plan, function)(*arguments)

    def piece(self, build: Callable[..., Result], *arguments: Hashable) -> Result:
        """`build(*arguments)`, which compiles a piece of an update. It is kept as long as this maximiser is."""
        key = (build, *arguments)
        if key not in self._pieces:
            self._pieces.setdefault(key, build(*arguments))
        return self._pieces[key]


def _changes(
    m_step: MStep, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, memory: Memory
) -> Updated:
    """The M-step's result without the constants, which compiled code would copy."""
    return m_step.update(params, statistics, smoothing, memory).with_constants(Parameters({}, {}, {}, {}, {}))


@cached
def maximiser_for(network: Network, fixed: frozenset[str], far: bool) -> Maximiser:
    return Maximiser(network, fixed, far)


def check_finite(maximiser: Maximiser, found: Maximised, iteration: int) -> None:
    """Raise if a parameter, or its prior, is not finite."""
    free, graph = maximiser.m_step.free, maximiser.network.graph
    is_finite = zip(maximiser.m_step.variables, np.asarray(found.finite), strict=True)
    leaders = {variable.name for variable, finite in is_finite if not finite}
    broken = [name for name in free if maximiser.m_step.joining.leader_of.get(name, name) in leaders]
    if not broken and np.isfinite(np.asarray(found.energy)):
        return
    names = broken or free
    factors = sorted({factor.name for name in names for factor in graph.touching[name]})
    raise NumericalError(
        f"The parameters {names} of the factors {factors}, or their priors, stopped being finite at iteration "
        f"{iteration}. The samples do not determine them: use a smoothing above 0, a prior, or fewer states. "
        "Or a link has no finite gradient at some of the data, as a power or a root has none at 0."
    )


@dataclass(frozen=True)
class _Pieces:
    """The `Means` of an update that runs in Python."""

    maximiser: Maximiser
    expectation: Expectation

    def on_statistics(self, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object) -> Result:
        network, names, statistics, smoothing = separable
        return self.maximiser.piece(_on_statistics, network, names, probe)(statistics, smoothing, *arguments)

    def with_data(
        self, total: Result, separable: SeparableObjective, probe: Callable[..., Result], *arguments: object
    ) -> Result:
        kernel = self.maximiser.piece(_on_chunks, separable.network, separable.names, probe)
        return jax.tree.map(lambda a, b: np.asarray(a) + b, total, self.expectation.revisit(kernel, *arguments))

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return self.maximiser.compute(function, *arguments)

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        while proceed(jax.device_get(state)):
            state = body(state)
        return state


def _on_statistics(network: Network, names: tuple[str, ...], probe: Callable[..., Result]) -> Callable[..., Result]:
    def measure(statistics: Sequence[Tensor], smoothing: Smoothing, *arguments: object) -> Result:
        return SeparableObjective(network, names, statistics, smoothing).measure(probe, *arguments)

    return parameter_jit(network.plan, measure)


def _on_chunks(network: Network, names: tuple[str, ...], probe: Callable[..., Result]) -> Kernel:
    return Kernel(on_chunk(network, names, probe))
