"""Default priors: weak, on the data's scale, and strong enough to keep probabilities and variances off zero."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from fedecomp.density.scope import Scope
from fedecomp.families import NORMAL, Conjugate
from fedecomp.graph import Graph, Link, Variable, form_of, interacts
from fedecomp.plan import spread_of
from fedecomp.tensors import few_at_a_time, is_plate

# A spread's pseudo-observations have this share of the data's variance ...
_SPREAD_SHARE = 1e-2
# ... and at least this share is added in the end, however many observations there are, or squares would cancel.
_SPREAD_FLOOR = 1e-7
_DEFAULT_SMOOTHING = 1e-2
# The share of `smoothing` that each sample adds to the prior of a guarded parameter without a closed form. That prior
# is steep, so it is slight near the typical value and firm some 30 times above or below it.
_GUARD = 0.3
_WIDE = 10.0


class Smoothing(NamedTuple):
    """The pseudo-count of the default priors, and the weighted size of the data."""

    count: Any
    samples: Any
    elements: Any


def _conjugate(scope: Scope, variable: Variable, conjugate: Conjugate, smoothing: Smoothing) -> Any:
    plan, name = scope.plan, variable.name
    typical, count, proper = scope.params.locations[name], smoothing.count, plan.rule_of[name].posterior
    is_spread = any(factor.gaussian and name in spread_of(factor)[0].inputs for factor in scope.graph.touching[name])
    if is_spread or (proper and variable.support.event_dim != 1 and variable.support is not constraints.unit_interval):
        count = 0.5 if proper else count / 2
    if name in plan.guarded and not proper:
        count = count * smoothing.samples
    elif is_spread:
        floor = (
            _SPREAD_FLOOR
            * smoothing.elements
            * smoothing.count
            / _DEFAULT_SMOOTHING
            / jnp.where(count > 0, 2 * count, 1)
        )
        typical = typical * (_SPREAD_SHARE + floor) ** (-1 / conjugate.statistics[0].exponent)
    natural, total = conjugate.weak_prior(typical, count, proper), 0.0
    for eta, statistic in zip(natural, conjugate.statistics, strict=True):
        moment = scope.moment(name, statistic).data
        # Measured from its value at `typical`, a prior over a point does not depend on the data's units.
        change = moment if proper or conjugate.event_dims == 1 else moment - statistic.apply(typical)
        total += (eta * (change if variable.mask is None else jnp.where(variable.mask, change, 0))).sum()
    return total - conjugate.log_normalizer(natural).sum() if proper else total


def _wide_normal(scope: Scope, name: str) -> Any:
    """A posterior needs a proper prior: Normal, and wide beside the data's spread and the offset that it may carry."""
    params = scope.params
    if scope.plan.is_conjugate(name):
        mean, variance = (scope.moment(name, statistic).data for statistic in NORMAL.statistics)
    else:
        mean, variance = params.values[name], (params.deviations[name] ** 2).sum(-1)
    children = [factor.variable.name for factor in scope.graph.children(name)]
    offset = sum((params.locations[child] ** 2).mean() for child in children) * (params.locations[name] == 0)
    width = _WIDE**2 * (params.scales[name] ** 2 + offset)
    return -0.5 * (((mean - params.locations[name]) ** 2 + variance) / width + jnp.log(2 * np.pi * width)).sum()


def _is_slope(graph: Graph, loc: Link, name: str) -> bool:
    """Whether a parameter multiplies real data alone, beside an offset. Only then is its size in `units` known."""
    real = [n for n in loc.inputs if not is_plate(n) and not graph[n].states]
    partners = {a: [b for b in real if b != a and interacts(loc, a, b)] for a in real if graph[a].shared}
    forms = [form_of(loc, n) if graph[n].is_data and not graph[n].integer else None for n in partners[name]]
    return bool(forms) and all(form and form.affine for form in forms) and not all(partners.values())


def _ridge(scope: Scope, name: str, smoothing: Smoothing) -> Any:
    """Slopes that too few samples determine would grow until the squares of their products cancel."""
    if not all(_is_slope(scope.graph, factor.arguments["loc"], name) for factor in scope.graph.children(name)):
        return 0.0
    return -0.5 * smoothing.count * ((scope.params.values[name] / scope.params.scales[name]) ** 2).sum()


def _penalty(scope: Scope, variable: Variable, smoothing: Smoothing) -> Any:
    """For a parameter without a closed form: zero at its typical value, and unbounded toward each edge."""
    value, typical = scope.params.values[variable.name], scope.params.locations[variable.name]
    guarded = variable.name in scope.plan.guarded
    count = smoothing.count * (_GUARD * smoothing.samples if guarded else _SPREAD_SHARE)
    support = variable.support
    if variable.mask is not None:
        value = jnp.where(variable.mask, value, jnp.where(typical == 0, 1, typical))
    if support in (constraints.positive, constraints.nonnegative, constraints.simplex, constraints.unit_interval):
        # An entry that starts on the edge stays there, and is no part of the penalty.
        on_edge = (value == 0) | ((value == 1) & (support is constraints.unit_interval))
        value = jnp.where(on_edge, jnp.where(typical == 0, 1, typical), value)
    if support is constraints.real:
        return -count * (((value - typical) / scope.params.scales[variable.name]) ** 2).sum()
    if support is constraints.positive or support is constraints.nonnegative:
        ratio = (value / typical) ** (1 + guarded)
        return -count * (ratio + 1 / ratio - 2).sum()
    if support is constraints.simplex or support is constraints.unit_interval:
        return smoothing.count * (jnp.log(value).sum() + (0 if support.event_dim else jnp.log1p(-value).sum()))
    if support is constraints.positive_definite or support is constraints.lower_cholesky:
        both = (few_at_a_time(jnp.linalg.solve, a, b) for a, b in ((typical, value), (value, typical)))
        return -count * jnp.trace(sum(both) - 2 * np.eye(value.shape[-1]), 0, -2, -1).sum()
    return 0.0


def default_log_prior(scope: Scope, name: str, smoothing: Smoothing) -> Any:
    """E[log prior] of a shared parameter that was declared without one."""
    plan, variable = scope.plan, scope.graph[name]
    rule, conjugate = plan.rule_of[name], plan.conjugates.get(name)
    if any(factor.variable is variable for factor in scope.graph.touching[name]):
        return 0.0
    if rule.method == "gradient":
        return _penalty(scope, variable, smoothing)
    if rule.method == "regression" and not rule.posterior:
        return _ridge(scope, name, smoothing)
    if conjugate is None or conjugate is NORMAL:
        return _wide_normal(scope, name) if rule.posterior else 0.0
    return _conjugate(scope, variable, conjugate, smoothing)
