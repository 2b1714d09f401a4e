"""The M-step: each rule in turn maximises E[log P] over its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.cancellation import in_residual_form
from fedecomp.density.energy import batch_ones, expected_log_density
from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import Kernel, inline_jit, parameter_jit
from fedecomp.learning.m_step.gradient import GradientUpdate
from fedecomp.learning.m_step.limits import check_matrices, is_solved_exactly
from fedecomp.learning.m_step.priors import Smoothing, default_log_prior
from fedecomp.learning.m_step.regression import RegressionUpdate
from fedecomp.learning.m_step.regression_blocks import find_blocks
from fedecomp.learning.m_step.updates import ConjugateUpdate, Objective, Uncertainty, Updated
from fedecomp.plan import Plan, Rule
from fedecomp.tensors import SAMPLE, Tensor, contract

# Evaluations in each M-step of a parameter without a closed form: on statistics, and in passes over the data.
_TRIES, _PASSES = 30, 10

# Called with a kernel and its common arguments, sums it over all chunks with Q as the last E-step left it.
Revisit = Callable[..., Any]


class Maximised(NamedTuple):
    """New parameters, their tables, and their own part of the objective: priors, and their posteriors' entropy."""

    params: Parameters
    tables: Tables
    posteriors: dict[str, Uncertainty]
    energy: Any
    finite: Any


def at_points(
    plan: Plan,
    values: Mapping[str, Any],
    typical: dict[str, Any],
    units: dict[str, Any],
    widths: Mapping[Rule, int] | None = None,
) -> Parameters:
    """Parameters at these values. A posterior is a point, with room for a regression's blocks of these `widths`."""
    params = Parameters(dict(values), {}, {}, typical, units)
    scope, moments, deviations = Scope(plan, params), {}, {}
    for name, rule in (item for item in plan.rule_of.items() if item[1].posterior):
        if name in plan.conjugates:
            moments[name] = tuple(scope.moment(name, statistic).data for statistic in plan.conjugates[name].statistics)
        else:
            deviations[name] = jnp.zeros((*values[name].shape, (widths or {}).get(rule, 1)))
    return params._replace(moments=moments, deviations=deviations)


class Maximiser:
    """The rules for the parameters that are not `fixed`.

    `far` says that some regressor lies far from zero. In residual form, `expanded` has the rules for expanded squares.
    """

    def __init__(
        self,
        network: Network,
        fixed: Collection[str],
        far: bool,
        by_differences: bool = False,
        expanded: Maximiser | None = None,
    ) -> None:
        self.far, self.by_differences, self.expanded = far, by_differences, expanded
        self.network, self.plan, self.fixed = network, network.plan, frozenset(fixed)
        check_matrices(self.plan, fixed)
        free = ((rule, tuple(name for name in rule.names if name not in fixed)) for rule in self.plan.rules)
        self.updates = {names: self._update(rule, names, far) for rule, names in free if names}
        self.free = [name for names in self.updates for name in names]
        self.at = parameter_jit(self.plan, self._at)
        self._fused, self._close = parameter_jit(self.plan, self._step), inline_jit(self._finish)
        self._probes: dict[Any, Callable[..., Any]] = {}

    @functools.cached_property
    def in_residual_form(self) -> Maximiser:
        """The same rules, for after an E-step whose expanded squares cancelled."""
        return Maximiser(in_residual_form(self.network), self.fixed, far=True, expanded=self)

    @functools.cached_property
    def with_differences(self) -> Maximiser:
        """The same rules, for where a gradient is not a number."""
        return Maximiser(self.network, self.fixed, self.far, by_differences=True, expanded=self.expanded)

    def nonseparable(self, names: Sequence[str]) -> list[Any]:
        return [density for density in self.network.touching(names) if density in self.network.nonseparable]

    def has_summarised_hessian(self, names: Sequence[str]) -> bool:
        """In residual form: whether these are only selected by states. Their Hessian then holds counts, not squares."""
        if self.expanded is None or self.expanded.nonseparable(names):
            return False
        return not any(self.plan.regressors(d.factor) for d in self.network.touching(names) if d.factor.gaussian)

    def _update(self, rule: Rule, names: tuple[str, ...], far: bool) -> Callable[[Objective, Parameters], Updated]:
        if rule.method == "conjugate":
            return ConjugateUpdate(self.plan, names[0], rule.posterior)
        if rule.method == "regression":
            members = find_blocks(self.network, names)
            if is_solved_exactly(self.plan, names, *members.shape):
                twice = far and not self.has_summarised_hessian(names)
                return RegressionUpdate(self.network, names, members, rule.posterior, twice)
        tries = _PASSES if self.nonseparable(names) else _TRIES
        return GradientUpdate(self.plan.graph, names, tries, self.network.dtype, self.by_differences)

    def _at(
        self, values: Mapping[str, Any], typical: dict[str, Any], units: dict[str, Any]
    ) -> tuple[Parameters, Tables]:
        regressions = [update for update in self.updates.values() if isinstance(update, RegressionUpdate)]
        params = at_points(
            self.plan, values, typical, units, {self.plan.rule_of[u.names[0]]: u.width for u in regressions}
        )
        return params, self.network.tables(params)

    def _priors(self, names: Sequence[str], smoothing: Smoothing, params: Parameters) -> Any:
        scope = Scope(self.plan, params)
        terms = [
            term for density in self.network.touching(names) if density.factor.variable.shared for term in density.terms
        ]
        declared = sum(contract([term.table(scope), *batch_ones(term.factor)]).data for term in terms)
        return declared + sum(default_log_prior(scope, name, smoothing) for name in names) + np.float64(0)

    def summarised(
        self, names: Sequence[str], statistics: Sequence[Tensor], smoothing: Smoothing, params: Parameters
    ) -> Any:
        """The part of E[log P] that involves these parameters and needs no data."""
        scope, nonseparable = Scope(self.plan, params), {density.factor for density in self.network.nonseparable}
        pairs = [
            (term, total)
            for term, total in zip(self.network.counted, statistics, strict=True)
            if term.table_inputs.intersection(names) and term.factor not in nonseparable
        ]
        products = ((term.table(scope).array(total.dims) * total.data).sum() for term, total in pairs)
        return sum(products) + self._priors(names, smoothing, params)

    def _revisited(
        self, names: Sequence[str], chunk: Batch, beliefs: Posterior, before: Parameters, params: Parameters
    ) -> Any:
        scope = self.network.held(params, before, chunk, beliefs)
        terms = [term for density in self.nonseparable(names) for term in density.learning]
        return expected_log_density(scope, terms, (), extra=scope.weights([SAMPLE])).data.astype(np.float64)

    def on_statistics(self, probe: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
        def run(statistics: Sequence[Tensor], smoothing: Smoothing, *arguments: Any) -> Any:
            return probe(functools.partial(self.summarised, names, statistics, smoothing), *arguments)

        return self._compiled(("statistics", probe), lambda: inline_jit(run))

    def on_data(self, probe: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
        def run(chunk: Batch, beliefs: Posterior, before: Parameters, *arguments: Any) -> Any:
            return probe(functools.partial(self._revisited, names, chunk, beliefs, before), *arguments), None

        return self._compiled(("data", probe), lambda: Kernel(run))

    def _compiled(self, key: Any, build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        return self._probes.get(key) or self._probes.setdefault(key, build())

    def _finish(self, params: Parameters, posteriors: dict[str, Uncertainty], smoothing: Smoothing) -> Maximised:
        energy = sum(posterior.expected_log_q for posterior in posteriors.values()) - self._priors(
            self.free, smoothing, params
        )
        finite = jnp.array([jnp.isfinite(params.values[name]).all() for name in self.free], bool)
        return Maximised(params, self.network.tables(params), posteriors, energy, finite)

    def own_energy(self, params: Parameters, posteriors: dict[str, Uncertainty], smoothing: Smoothing) -> float:
        """The parameters' own part of the objective, without an M-step."""
        return float(self._close(params, posteriors, smoothing).energy)

    def _step(
        self, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, revisit: Revisit | None = None
    ) -> Maximised:
        before, posteriors = params, dict[str, Uncertainty]()
        for names, update in self.updates.items():
            objective = _Objective(
                self, names, statistics, smoothing, before, revisit if self.nonseparable(names) else None
            )
            params, found = (
                update(objective, params)
                if revisit is None or objective.revisit
                else self._alone(names)(params, statistics, smoothing)
            )
            posteriors |= found
        return self._close(params, posteriors, smoothing)

    def _alone(self, names: tuple[str, ...]) -> Callable[..., Updated]:
        """One rule that needs no data, compiled by itself."""

        def run(params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing) -> Updated:
            return self.updates[names](_Objective(self, names, statistics, smoothing, params, None), params)

        return self._compiled(names, lambda: parameter_jit(self.plan, run))

    def step(
        self, params: Parameters, statistics: Sequence[Tensor], smoothing: Smoothing, revisit: Revisit
    ) -> Maximised:
        """One compiled call, unless some rule has to go back to the data."""
        if self.nonseparable(self.free):
            found = self._step(params, statistics, smoothing, revisit)
        else:
            found = self._fused(params, statistics, smoothing)
        searches = any(isinstance(update, GradientUpdate) for update in self.updates.values())
        if searches and not self.by_differences and not np.asarray(found.finite).all():
            return self.with_differences.step(params, statistics, smoothing, revisit)
        return found


class _Objective(NamedTuple):
    maximiser: Maximiser
    names: Sequence[str]
    statistics: Sequence[Tensor]
    smoothing: Smoothing
    before: Parameters
    revisit: Revisit | None

    def measure(self, probe: Callable[..., Any], *arguments: Any) -> Any:
        total = self.maximiser.on_statistics(probe, self.names)(self.statistics, self.smoothing, *arguments)
        if self.revisit is None:
            return total
        rest = self.revisit(self.maximiser.on_data(probe, self.names), self.before, *arguments)
        return jax.tree.map(lambda a, b: np.asarray(a) + b, total, rest)

    def for_hessian(self) -> _Objective:
        expanded = self.maximiser.expanded
        if expanded is None or not self.maximiser.has_summarised_hessian(self.names):
            return self
        return self._replace(maximiser=expanded, revisit=None)

    def loop(self, proceed: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
        if self.revisit is None:
            return lax.while_loop(proceed, body, state)
        while proceed(jax.device_get(state)):
            state = body(state)
        return state


@cached
def maximiser_for(network: Network, fixed: frozenset[str], far: bool) -> Maximiser:
    return Maximiser(network, fixed, far)
