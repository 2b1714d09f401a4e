"""The M-step for a conjugate parameter: its posterior is read off a gradient.

L = E[log P] is linear in the expected statistics of such a parameter x, as in E[log x] for probabilities:

    L = natural . E[T(x)] + constant.

So natural = dL / dE[T(x)], and the best posterior is q(x) ∝ exp(natural . T(x)). The gradient collects the counts from
every factor and prior that x stands in. A point estimate is the mode of q.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families.conjugates import Arrays
from fedecomp.learning.m_step.priors import Smoothing, conjugate_mode
from fedecomp.learning.m_step.update import LogJoint, Objective, Uncertainty, Update, Updated, with_values
from fedecomp.plan import Plan


def expected_statistics(plan: Plan, params: Parameters, name: str) -> Arrays:
    """E[T(x)] for each statistic T of a conjugate parameter; T(x) itself if it is a point."""
    scope = Scope(plan, params)
    return tuple(scope.moment(name, statistic).data for statistic in plan.conjugates[name].statistics)


def _with_moments(params: Parameters, name: str, moments: Arrays) -> Parameters:
    return params._replace(moments=params.moments | {name: moments})


class ConjugateUpdate(Update):
    """With `posterior`, it finds the whole posterior, and otherwise the mode."""

    def __init__(self, plan: Plan, name: str, posterior: bool) -> None:
        self.plan, self.posterior = plan, posterior
        self.name, self.names = name, (name,)
        self.family = plan.conjugates[name]
        self.mask = plan.graph[name].mask

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        gradient = objective.measure(self._gradient, params)
        return objective.compute(self._solve, params, gradient, objective.smoothing)

    def _gradient(self, log_joint: LogJoint, params: Parameters) -> Arrays:
        """dL / dE[T(x)], one array for each statistic."""

        def of_moments(moments: Arrays) -> jax.Array:
            return log_joint(_with_moments(params, self.name, moments))

        return jax.grad(of_moments)(expected_statistics(self.plan, params, self.name))

    def _solve(self, params: Parameters, gradient: Arrays, smoothing: Smoothing) -> Updated:
        name, family = self.name, self.family
        if (is_free := Scope(self.plan, params).free_entries(name)) is not None:
            gradient = tuple(jnp.where(is_free, part, 0) for part in gradient)
        natural = family.natural(gradient, params.values[name])

        if self.posterior:
            params = _with_moments(params, name, family.moments(natural))
            params = with_values(params, {name: family.mean(natural)})
            return Updated(params, {name: Uncertainty(family.expected_log_q(natural).sum(), natural)})

        mode = conjugate_mode(self.plan, params, name, natural, smoothing)
        if self.mask is not None:
            mode = jnp.where(self.mask, mode, 0)
        return Updated(with_values(params, {name: mode}), {})
