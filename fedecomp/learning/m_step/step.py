"""The whole M-step: each rule of the plan in turn maximises L = E[log P] over its own parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.bounded import BoundedUpdate, bounding
from fedecomp.learning.m_step.conjugate import ConjugateUpdate, expected_statistics
from fedecomp.learning.m_step.gradient import GradientUpdate
from fedecomp.learning.m_step.limits import check_matrices, is_solved_exactly
from fedecomp.learning.m_step.objective import SeparableObjective, log_prior, nonseparable
from fedecomp.learning.m_step.packed import Joining
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.regression import RegressionUpdate
from fedecomp.learning.m_step.regression_blocks import Jit, find_blocks, uncompiled
from fedecomp.learning.m_step.update import Memory, Uncertainty, Update, Updated
from fedecomp.plan import Plan, Rule
from fedecomp.tensors import Array, Tensor


class Maximised(NamedTuple):
    """What follows from the parameters that an M-step gave.

    Attributes:
        tables: The new parameters' tables, for the next E-step.
        energy: The parameters' own part of the free energy, E[log q] - E[log prior].
        finite: For each of `MStep.variables`, whether its value is finite.
    """

    tables: Tables
    energy: Array
    finite: Array


class MStep:
    """The updates of all parameters that are not `fixed`.

    It holds structure only. Its methods are pure functions of their arguments, and can be traced. They take and
    give parameters in which `joining` has joined each pack's. `variables` are the `free` ones in that form.

    Args:
        far: Whether some regressor lies far from zero, so that a regression's Hessian loses digits.
        by_differences: See `GradientUpdate`.
        expanded: If `network` is in residual form, its twin with expanded squares.
        jit: Compiles the one function that is evaluated here, to find a regression's blocks.
    """

    def __init__(
        self,
        network: Network,
        fixed: Collection[str] = (),
        *,
        far: bool = False,
        by_differences: bool = False,
        expanded: Network | None = None,
        jit: Jit = uncompiled,
    ) -> None:
        self.network, self.plan = network, network.plan
        self.far, self.by_differences, self.expanded = far, by_differences, expanded
        check_matrices(self.plan, fixed)
        self.joining = Joining(network.packs, fixed)
        self.updates: list[Update] = []
        for rule in self.plan.rules:
            if names := tuple(name for name in rule.names if name not in fixed and not self.joining.is_led(name)):
                self.updates.append(self._update_for(rule, names, jit))
        moved = [name for update in self.updates for name in update.names]
        self.variables = [self.joining.variable(self.plan.graph[name]) for name in moved]
        self.free = [*moved, *filter(self.joining.is_led, self.joining.leader_of)]
        self.is_separable = not nonseparable(network, self.free)

    def _update_for(self, rule: Rule, names: tuple[str, ...], jit: Jit) -> Update:
        if rule.method == "conjugate":
            return ConjugateUpdate(self.plan, names[0], rule.posterior)
        if rule.method == "regression":
            members = find_blocks(self.network, names, jit)
            if is_solved_exactly(self.plan, names, *members.shape):
                twice = self.far and not self.has_hessian_of_counts(names)
                return RegressionUpdate(self.network, names, members, rule.posterior, twice)
        kind = BoundedUpdate if bounding(self.network, names) else GradientUpdate
        return kind(self.network, names, self.by_differences)

    def has_hessian_of_counts(self, names: Sequence[str]) -> bool:
        """In residual form: whether states only select these parameters, and no regressor multiplies them.

        Their Hessian then holds counts and no squares, so that the `expanded` network's statistics give it exactly.
        """
        if self.expanded is None or nonseparable(self.expanded, names):
            return False
        factors = [density.factor for density in self.network.touching(names)]
        return not any(self.plan.regressors(factor) for factor in factors if factor.gaussian)

    def first_memory(self) -> Memory:
        """What the first M-step of a run remembers. Every later one has the same keys, shapes and types."""
        return {key: value for update in self.updates for key, value in update.first_memory().items()}

    def no_posteriors(self, params: Parameters) -> dict[str, Uncertainty]:
        """Zeros, in the shapes of the posteriors that an M-step gives."""
        posteriors = {}
        for name in self.free:
            if name in params.moments:
                shapes = [moment.shape for moment in params.moments[name]]
            elif name in params.deviations:
                shape = self.plan.graph[name].shape or (1,)
                shapes = [(*shape, shape[-1])]
            else:
                continue
            posteriors[name] = Uncertainty(np.zeros(()), tuple(map(np.zeros, shapes)))
        return posteriors

    def update(self, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, memory: Memory) -> Updated:
        """The M-step, if it `is_separable`. `statistics` has one tensor for each of `network.counted`."""
        if not self.is_separable:
            raise ValueError("This M-step has a nonseparable factor, so the statistics alone do not determine it.")
        return self.in_turn(lambda update, *state: self.apply(update, statistics, smoothing, *state), params, memory)

    def in_turn(
        self, apply: Callable[[Update, Parameters, Memory], Updated], params: Parameters, memory: Memory
    ) -> Updated:
        """All updates, each from where the last one ended."""
        posteriors: dict[str, Uncertainty] = {}
        for update in self.updates:
            found = apply(update, params, memory)
            params, posteriors, memory = found.params, posteriors | found.posteriors, {**memory, **found.memory}
        return Updated(params, posteriors, memory)

    def apply(
        self, update: Update, statistics: Sequence[Tensor], smoothing: Smoothing, params: Parameters, memory: Memory
    ) -> Updated:
        """One update whose parameters stand in no nonseparable factor."""
        return update.advance(SeparableObjective(self.network, update.names, statistics, smoothing), params, memory)

    def finish(self, updated: Updated, smoothing: Smoothing) -> Maximised:
        """All that follows from the updated parameters."""
        params, posteriors, _ = updated
        expected_log_q = sum(posterior.expected_log_q for posterior in posteriors.values())
        energy = expected_log_q - log_prior(self.network, self.free, smoothing, params)
        finite = jnp.array([jnp.isfinite(params.values[variable.name]).all() for variable in self.variables], bool)
        return Maximised(self.network.tables(params), energy, finite)

    def start_at(
        self,
        values: Mapping[str, Array],
        locations: dict[str, Array],
        scales: dict[str, Array],
        floors: Mapping[str, Array],
    ) -> tuple[Parameters, Tables]:
        """Parameters at these values, in the shapes that an M-step returns, and their tables."""
        regressions = [update for update in self.updates if isinstance(update, RegressionUpdate)]
        widths = {self.plan.rule_of[update.names[0]]: update.width for update in regressions}
        params = at_points(self.plan, values, locations, scales, floors, widths)
        return params, self.network.tables(params)


def at_points(
    plan: Plan,
    values: Mapping[str, Array],
    locations: dict[str, Array],
    scales: dict[str, Array],
    floors: Mapping[str, Array],
    widths: Mapping[Rule, int] | None = None,
) -> Parameters:
    """Parameters whose posteriors are points at these values. `widths` holds the width of each regression's blocks."""
    params = Parameters(dict(values), {}, {}, locations, scales, floors)
    moments = {}
    deviations: dict[str, Array] = {}
    for name, rule in plan.rule_of.items():
        if not rule.posterior or name not in values:
            continue
        if name in plan.conjugates:
            moments[name] = expected_statistics(plan, params, name)
        else:
            deviations[name] = jnp.zeros((*values[name].shape, (widths or {}).get(rule, 1)))
    return params._replace(moments=moments, deviations=deviations)
