"""The M-step: each rule in turn maximises E[log P] over its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.inference.cancellation import in_residual_form
from fedecomp.inference.energy import batch_ones, expected_log_density
from fedecomp.inference.kernels import KEPT_MODELS, Kernel, inline_jit, parameter_jit
from fedecomp.inference.network import Network, Tables
from fedecomp.inference.scope import Scope
from fedecomp.inference.state import Beliefs, Chunk, Shared
from fedecomp.learning.gradient import GradientUpdate
from fedecomp.learning.limits import check_matrices, is_solved_exactly
from fedecomp.learning.priors import Smoothing, default_log_prior
from fedecomp.learning.regression import RegressionUpdate
from fedecomp.learning.regression_blocks import find_blocks
from fedecomp.learning.updates import ConjugateUpdate, Objective, Uncertainty, Updated
from fedecomp.plan import Plan, Rule
from fedecomp.tensors import SAMPLE, Tensor, contract

# Evaluations in each M-step of a parameter without a closed form: on statistics, and in passes over the data.
_TRIES, _PASSES = 30, 10

# Called with a kernel and its common arguments, sums it over all chunks with Q as the last E-step left it.
Revisit = Callable[..., Any]


class Maximised(NamedTuple):
    """New parameters, their tables, and their own part of the objective: priors, and their posteriors' entropy."""

    shared: Shared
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
) -> Shared:
    """Parameters at these values. A posterior is a point, with room for a regression's blocks of these `widths`."""
    shared = Shared(dict(values), {}, {}, typical, units)
    scope, moments, deviations = Scope(plan, shared), {}, {}
    for name, rule in (item for item in plan.rule_of.items() if item[1].posterior):
        if name in plan.conjugates:
            moments[name] = tuple(scope.moment(name, statistic).data for statistic in plan.conjugates[name].statistics)
        else:
            deviations[name] = jnp.zeros((*values[name].shape, (widths or {}).get(rule, 1)))
    return shared._replace(moments=moments, deviations=deviations)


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

    def direct(self, names: Sequence[str]) -> list[Any]:
        return [density for density in self.network.touching(names) if density in self.network.direct]

    def has_summarised_hessian(self, names: Sequence[str]) -> bool:
        """In residual form: whether these are only selected by states. Their Hessian then holds counts, not squares."""
        if self.expanded is None or self.expanded.direct(names):
            return False
        return not any(self.plan.regressors(d.factor) for d in self.network.touching(names) if d.factor.gaussian)

    def _update(self, rule: Rule, names: tuple[str, ...], far: bool) -> Callable[[Objective, Shared], Updated]:
        if rule.method == "conjugate":
            return ConjugateUpdate(self.plan, names[0], rule.posterior)
        if rule.method == "regression":
            members = find_blocks(self.network, names)
            if is_solved_exactly(self.plan, names, *members.shape):
                twice = far and not self.has_summarised_hessian(names)
                return RegressionUpdate(self.network, names, members, rule.posterior, twice)
        tries = _PASSES if self.direct(names) else _TRIES
        return GradientUpdate(self.plan.graph, names, tries, self.network.dtype, self.by_differences)

    def _at(self, values: Mapping[str, Any], typical: dict[str, Any], units: dict[str, Any]) -> tuple[Shared, Tables]:
        regressions = [update for update in self.updates.values() if isinstance(update, RegressionUpdate)]
        shared = at_points(
            self.plan, values, typical, units, {self.plan.rule_of[u.names[0]]: u.width for u in regressions}
        )
        return shared, self.network.tables(shared)

    def _priors(self, names: Sequence[str], smoothing: Smoothing, shared: Shared) -> Any:
        scope = Scope(self.plan, shared)
        terms = [
            term for density in self.network.touching(names) if density.factor.variable.shared for term in density.terms
        ]
        declared = sum(contract([term.table(scope), *batch_ones(term.factor)]).data for term in terms)
        return declared + sum(default_log_prior(scope, name, smoothing) for name in names) + np.float64(0)

    def summarised(
        self, names: Sequence[str], statistics: Sequence[Tensor], smoothing: Smoothing, shared: Shared
    ) -> Any:
        """The part of E[log P] that involves these parameters and needs no data."""
        scope, direct = Scope(self.plan, shared), {density.factor for density in self.network.direct}
        pairs = [
            (term, total)
            for term, total in zip(self.network.counted, statistics, strict=True)
            if term.table_inputs.intersection(names) and term.factor not in direct
        ]
        products = ((term.table(scope).array(total.dims) * total.data).sum() for term, total in pairs)
        return sum(products) + self._priors(names, smoothing, shared)

    def _revisited(self, names: Sequence[str], chunk: Chunk, beliefs: Beliefs, before: Shared, shared: Shared) -> Any:
        scope = self.network.held(shared, before, chunk, beliefs)
        terms = [term for density in self.direct(names) for term in density.learning]
        return expected_log_density(scope, terms, (), extra=scope.weights([SAMPLE])).data.astype(np.float64)

    def on_statistics(self, probe: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
        def run(statistics: Sequence[Tensor], smoothing: Smoothing, *arguments: Any) -> Any:
            return probe(functools.partial(self.summarised, names, statistics, smoothing), *arguments)

        return self._compiled(("statistics", probe), lambda: inline_jit(run))

    def on_data(self, probe: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
        def run(chunk: Chunk, beliefs: Beliefs, before: Shared, *arguments: Any) -> Any:
            return probe(functools.partial(self._revisited, names, chunk, beliefs, before), *arguments), None

        return self._compiled(("data", probe), lambda: Kernel(run))

    def _compiled(self, key: Any, build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        return self._probes.get(key) or self._probes.setdefault(key, build())

    def _finish(self, shared: Shared, posteriors: dict[str, Uncertainty], smoothing: Smoothing) -> Maximised:
        energy = sum(posterior.entropy for posterior in posteriors.values()) - self._priors(
            self.free, smoothing, shared
        )
        finite = jnp.array([jnp.isfinite(shared.values[name]).all() for name in self.free], bool)
        return Maximised(shared, self.network.tables(shared), posteriors, energy, finite)

    def own_energy(self, shared: Shared, posteriors: dict[str, Uncertainty], smoothing: Smoothing) -> float:
        """The parameters' own part of the objective, without an M-step."""
        return float(self._close(shared, posteriors, smoothing).energy)

    def _step(
        self, shared: Shared, statistics: Sequence[Tensor], smoothing: Smoothing, revisit: Revisit | None = None
    ) -> Maximised:
        before, posteriors = shared, dict[str, Uncertainty]()
        for names, update in self.updates.items():
            objective = _Objective(self, names, statistics, smoothing, before, revisit if self.direct(names) else None)
            shared, found = (
                update(objective, shared)
                if revisit is None or objective.revisit
                else self._alone(names)(shared, statistics, smoothing)
            )
            posteriors |= found
        return self._close(shared, posteriors, smoothing)

    def _alone(self, names: tuple[str, ...]) -> Callable[..., Updated]:
        """One rule that needs no data, compiled by itself."""

        def run(shared: Shared, statistics: Sequence[Tensor], smoothing: Smoothing) -> Updated:
            return self.updates[names](_Objective(self, names, statistics, smoothing, shared, None), shared)

        return self._compiled(names, lambda: parameter_jit(self.plan, run))

    def step(self, shared: Shared, statistics: Sequence[Tensor], smoothing: Smoothing, revisit: Revisit) -> Maximised:
        """One compiled call, unless some rule has to go back to the data."""
        if self.direct(self.free):
            found = self._step(shared, statistics, smoothing, revisit)
        else:
            found = self._fused(shared, statistics, smoothing)
        searches = any(isinstance(update, GradientUpdate) for update in self.updates.values())
        if searches and not self.by_differences and not np.asarray(found.finite).all():
            return self.with_differences.step(shared, statistics, smoothing, revisit)
        return found


class _Objective(NamedTuple):
    maximiser: Maximiser
    names: Sequence[str]
    statistics: Sequence[Tensor]
    smoothing: Smoothing
    before: Shared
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


@functools.lru_cache(maxsize=KEPT_MODELS)
def maximiser_for(network: Network, fixed: frozenset[str], far: bool) -> Maximiser:
    return Maximiser(network, fixed, far)
