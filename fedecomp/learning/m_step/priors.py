"""Default priors: weak, on the data's scale, and strong enough to keep probabilities and variances off zero.

A parameter that was declared without a prior gets the one that keeps its rule's closed form:

    conjugate     pseudo-observations at its location
    regression    a ridge on slopes, or for a posterior a wide Normal
    gradient      its support's `log_prior`

A parameter is "guarded" if maximum likelihood would collapse it (see `Plan.guarded`). Its prior grows with the data.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.scope import Scope
from fedecomp.families import NORMAL, Conjugate, support_of
from fedecomp.families.supports import Penalty
from fedecomp.graph import Graph, Link, Variable, form_of, interacts
from fedecomp.plan import spread_of
from fedecomp.tensors import Array, is_plate

# A spread's pseudo-observations have this share of the data's variance ...
_SPREAD_SHARE = 1e-2
# ... and at least this share is added in the end, however many observations there are, or squares would cancel.
_SPREAD_FLOOR = 1e-7
# The smoothing at which the floor has that size. It is proportional to the smoothing.
_DEFAULT_SMOOTHING = 1e-2
# The share of `smoothing` that each sample adds to the prior of a guarded parameter without a closed form. That prior
# is steep, so it is slight near the location and firm some 30 times above or below it.
_GUARD = 0.3
# The standard deviation of a posterior's Normal prior, in multiples of the parameter's scale.
_WIDE = 10.0


class Smoothing(NamedTuple):
    """The pseudo-count of the default priors, and the weighted numbers of samples and elements in the data."""

    count: Array  # type: ignore[assignment]
    samples: Array
    elements: Array

    @classmethod
    def of(cls, count: float | Array, extent: tuple[float, float]) -> Smoothing:
        return cls(*(np.asarray(number, np.float64) for number in (count, *extent)))


def default_log_prior(scope: Scope, name: str, smoothing: Smoothing) -> Array | float:
    """E[log prior] of a shared parameter; 0 if it has a declared prior."""
    variable, rule = scope.graph[name], scope.plan.rule_of[name]
    if any(factor.variable is variable for factor in scope.graph.touching[name]):
        return 0.0
    if rule.method == "gradient":
        return _penalty(scope, variable, smoothing)
    if rule.method == "regression" and not rule.posterior:
        return _ridge(scope, name, smoothing)
    family = scope.plan.conjugates.get(name)
    if family is None or family is NORMAL:
        return _wide_normal(scope, name) if rule.posterior else 0.0
    return _conjugate_prior(scope, variable, family, smoothing)


def _conjugate_prior(scope: Scope, variable: Variable, family: Conjugate, smoothing: Smoothing) -> Array | float:
    """natural . E[T(x)], with the natural parameters of some pseudo-observations. A posterior's prior is normalised."""
    proper = scope.plan.rule_of[variable.name].posterior
    location, count = _pseudo_observations(scope, variable, family, smoothing)
    natural = family.weak_prior(location, count, proper)
    total: Array | float = 0.0
    for coefficient, statistic in zip(natural, family.statistics, strict=True):
        moment = scope.moment(variable.name, statistic).data
        if not proper and family.event_dims != 1:
            # Measured from its value at the location, a prior over a point does not depend on the data's units.
            moment = moment - statistic.apply(location)
        if (is_free := scope.free_entries(variable.name)) is not None:
            moment = jnp.where(is_free, moment, 0)
        total += (coefficient * moment).sum()
    return total - family.log_normalizer(natural).sum() if proper else total


def _pseudo_observations(
    scope: Scope, variable: Variable, family: Conjugate, smoothing: Smoothing
) -> tuple[Array, Array | float]:
    """Where they lie, and the `count` for `Conjugate.weak_prior`. A Gaussian observation counts a half."""
    name = variable.name
    proper = scope.plan.rule_of[name].posterior
    is_spread = any(factor.gaussian and name in spread_of(factor).link.inputs for factor in scope.graph.touching[name])
    is_probability = family.event_dims == 1 or support_of(variable.support).is_probability
    count: Array | float = smoothing.count
    if proper and (is_spread or not is_probability):
        count = 0.5
    elif is_spread:
        count = count / 2

    location = scope.params.locations[name]
    if name in scope.plan.guarded and not proper:
        return location, count * smoothing.samples
    if is_spread:
        floor = _SPREAD_FLOOR * smoothing.elements * smoothing.count / _DEFAULT_SMOOTHING
        share = _SPREAD_SHARE + floor / jnp.where(count > 0, 2 * count, 1)
        # The first statistic is the precision, location ** exponent, so this multiplies the variance by `share`.
        location = location * share ** (-1 / family.statistics[0].exponent)
    return location, count


def _wide_normal(scope: Scope, name: str) -> Array:
    """A posterior needs a proper prior: Normal, and wide beside the data's spread and the offset that it may carry."""
    params = scope.params
    if scope.plan.is_conjugate(name):
        mean, variance = (scope.moment(name, statistic).data for statistic in NORMAL.statistics)
    else:
        mean, variance = params.values[name], (params.deviations[name] ** 2).sum(-1)
    location = params.locations[name]
    children = [factor.variable.name for factor in scope.graph.children(name)]
    squared_offset = sum((params.locations[child] ** 2).mean() for child in children) * (location == 0)
    prior_variance = _WIDE**2 * (params.scales[name] ** 2 + squared_offset)
    expected_square = (mean - location) ** 2 + variance
    return -0.5 * (expected_square / prior_variance + jnp.log(2 * np.pi * prior_variance)).sum()


def _ridge(scope: Scope, name: str, smoothing: Smoothing) -> Array | float:
    """Slopes that too few samples determine would grow until the squares of their products cancel."""
    if not all(_is_slope(scope.graph, factor.arguments["loc"], name) for factor in scope.graph.children(name)):
        return 0.0
    return -0.5 * smoothing.count * ((scope.params.values[name] / scope.params.scales[name]) ** 2).sum()


def _is_slope(graph: Graph, loc: Link, name: str) -> bool:
    """Whether a parameter multiplies real data alone, beside an offset. Only then is its scale known."""
    continuous = [other for other in loc.inputs if not is_plate(other) and not graph[other].states]

    def multiplied_by(parameter: str) -> list[str]:
        return [other for other in continuous if other != parameter and interacts(loc, parameter, other)]

    def is_regressor(other: str) -> bool:
        if not graph[other].is_data or graph[other].integer:
            return False
        form = form_of(loc, other)
        return form is not None and form.affine

    regressors = multiplied_by(name)
    has_offset = any(graph[other].shared and not multiplied_by(other) for other in continuous)
    return has_offset and bool(regressors) and all(map(is_regressor, regressors))


def _penalty(scope: Scope, variable: Variable, smoothing: Smoothing) -> Array | float:
    """For a parameter without a closed form. Masked entries are replaced by constants, on which no prior acts."""
    name, params = variable.name, scope.params
    value, location = params.values[name], params.locations[name]
    if variable.mask is not None:
        value = jnp.where(variable.mask, value, jnp.where(location == 0, 1, location))
    if name in scope.plan.guarded:
        weight, power = smoothing.count * (_GUARD * smoothing.samples), 2
    else:
        weight, power = smoothing.count * _SPREAD_SHARE, 1
    penalty = Penalty(location, params.scales[name], weight, smoothing.count, power)
    return support_of(variable.support).log_prior(value, penalty)
