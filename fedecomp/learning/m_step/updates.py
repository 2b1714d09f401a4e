"""What every M-step rule is given, and the rule for a conjugate parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.execution.kernels import inline_jit
from fedecomp.plan import Plan

Energy = Callable[[Parameters], Any]


class Objective(Protocol):
    """E[log P] as a function of the shared parameters, with Q held. It may be a sum over chunks of data."""

    def measure(self, probe: Callable[..., Any], *arguments: Any) -> Any:
        """`probe(energy, *arguments)`, which must be linear in the function `energy`."""

    def for_hessian(self) -> Objective:
        """Itself, or one that has a regression's Hessian as exactly and needs no pass over the data."""

    def loop(self, proceed: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
        """A while loop whose body may measure."""


class Uncertainty(NamedTuple):
    """A parameter's posterior: E[log q], and the arrays that define it."""

    expected_log_q: Any
    arrays: tuple[Any, ...]


Updated = tuple[Parameters, dict[str, Uncertainty]]


def with_values(params: Parameters, values: dict[str, Any]) -> Parameters:
    return params._replace(values=params.values | values)


class ConjugateUpdate:
    """The energy is linear in the parameter's moments; its gradient is the natural parameter of the posterior."""

    def __init__(self, plan: Plan, name: str, posterior: bool) -> None:
        self.plan, self.name, self.posterior, self.conjugate = plan, name, posterior, plan.conjugates[name]
        self._finish = inline_jit(self._apply)

    def _probe(self, energy: Energy, params: Parameters) -> Any:
        scope = Scope(self.plan, params)
        moments = tuple(scope.moment(self.name, statistic).data for statistic in self.conjugate.statistics)
        return jax.grad(lambda m: energy(params._replace(moments=params.moments | {self.name: m})))(moments)

    def _apply(self, params: Parameters, gradient: Any) -> Updated:
        name, conjugate, mask = self.name, self.conjugate, self.plan.graph[self.name].mask
        old = params.values[name]
        natural = conjugate.natural(gradient if mask is None else tuple(part * mask for part in gradient), old)
        if not self.posterior:
            mode = conjugate.mode(natural, old)
            return with_values(params, {name: mode if mask is None else jnp.where(mask, mode, 0)}), {}
        params = params._replace(moments=params.moments | {name: conjugate.moments(natural)})
        return with_values(params, {name: conjugate.mean(natural)}), {
            name: Uncertainty(conjugate.expected_log_q(natural).sum(), natural)
        }

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        return self._finish(params, objective.measure(self._probe, params))
