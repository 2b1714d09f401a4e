"""Default priors: they keep probabilities and variances off zero, and leave the rest to the data.

A parameter that was declared without a prior gets the one that keeps its rule's closed form:

    conjugate     pseudo-observations at its location; for a Gaussian's spread, a barrier at its floor
    regression    a ridge on slopes, or for a posterior a wide Normal
    gradient      its support's `log_prior`; for a spread, a barrier at the floor of the variable

A pull toward a location is *tempered*: it grows only with the logarithm of the distance, so that a location which the
data's summary has misjudged costs next to nothing. The closed forms maximise its tangent, which lies below it.

A parameter is "guarded" if maximum likelihood would collapse it (see `Plan.guarded`). Its prior grows with the data.

Parameters without `floors` come from `with_params` or from a file that has none. Their priors hold variances off zero
by pseudo-observations, and are not tempered.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import NORMAL, Conjugate, support_of
from fedecomp.families.conjugates import Arrays, Gamma
from fedecomp.families.supports import Penalty
from fedecomp.graph import Factor, Graph, Link, Variable, form_of, interacts
from fedecomp.learning.m_step.barriers import floored_mode, matrix_barrier, scalar_barrier
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Array, is_plate
from fedecomp.tensors.linear import MATRIX

_DEFAULT_SMOOTHING = 1e-2
# At the default smoothing, a barrier is worth this many observations for each one that the data has.
_BARRIER = 30
# A spread's pseudo-observations have this share of the data's variance.
_SPREAD_SHARE = 1e-2
# Without floors, this share is added in the end at the default smoothing, however many observations there are.
_ADDED_SHARE = 1e-7
# The share of a rate's pull that is not tempered, so that a rate stays finite on waiting times of zero.
_UNTEMPERED = 1e-8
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
    if _has_declared_prior(scope.graph, name):
        return 0.0
    if rule.method == "gradient":
        return _without_closed_form(scope, variable, smoothing)
    if rule.method == "regression" and not rule.posterior:
        return _ridge(scope, name, smoothing)
    family = scope.plan.conjugates.get(name)
    if family is None or family is NORMAL:
        return _wide_normal(scope, name) if rule.posterior else 0.0
    total = _conjugate_prior(scope, variable, family, smoothing)
    if not _has_barrier(scope.plan, scope.params, name):
        return total
    # Taken from the value and not from the moments, so it is no part of the natural parameters: see `conjugate_mode`.
    precision = family.statistics[0].apply(scope.params.values[name])
    if variable.mask is not None:
        precision = jnp.where(variable.mask, precision, 0)
    barrier = matrix_barrier if family.event_dims else scalar_barrier
    return total - _barrier_weight(scope.graph, name, smoothing) * barrier(precision, scope.params.floors[name])


def conjugate_mode(plan: Plan, params: Parameters, name: str, natural: Arrays, smoothing: Smoothing) -> Array:
    """The best value of a conjugate parameter. `natural` holds all that the objective says of it but its barrier."""
    family, old = plan.conjugates[name], params.values[name]
    if not _has_barrier(plan, params, name):
        return family.mode(natural, old)
    return floored_mode(family, natural, old, params.floors[name], _barrier_weight(plan.graph, name, smoothing))


def spread_link(factor: Factor) -> Link | None:
    """A Gaussian's spread, or the scale of another distribution that has a location."""
    if factor.gaussian:
        return spread_of(factor).link
    return factor.arguments.get("scale") if support_of(factor.variable.support).is_real else None


def _has_declared_prior(graph: Graph, name: str) -> bool:
    return any(factor.variable is graph[name] for factor in graph.touching[name])


def _spread_by(graph: Graph, name: str) -> list[Factor]:
    """The factors whose spread this parameter stands in."""
    return [factor for factor in graph.children(name) if (link := spread_link(factor)) and name in link.inputs]


def _has_barrier(plan: Plan, params: Parameters, name: str) -> bool:
    is_exempt = plan.rule_of[name].posterior or name in plan.guarded or _has_declared_prior(plan.graph, name)
    return name in params.floors and not is_exempt


def _barrier_weight(graph: Graph, name: str, smoothing: Smoothing) -> Array:
    """Half the number of observations. A deviation that is shared by channels sees one in each."""
    sharing = 1
    for factor in _spread_by(graph, name):
        link = spread_link(factor)
        assert link is not None
        sharing = max(sharing, factor.variable.size // math.prod(link.shape))
    return _BARRIER / 2 * sharing * smoothing.elements * smoothing.count / _DEFAULT_SMOOTHING


def _tempered(params: Parameters, distance: Array) -> Array:
    return jnp.log1p(distance) if params.floors else distance


def _conjugate_prior(scope: Scope, variable: Variable, family: Conjugate, smoothing: Smoothing) -> Array | float:
    """natural . E[T(x)], with the natural parameters of some pseudo-observations. A posterior's prior is normalised."""
    name = variable.name
    proper = scope.plan.rule_of[name].posterior
    is_rate = isinstance(family, Gamma) and name not in scope.plan.guarded and not _spread_by(scope.graph, name)
    location, count = _pseudo_observations(scope, variable, family, smoothing)
    natural = family.weak_prior(location, count, proper)
    total: Array | float = 0.0
    for coefficient, statistic in zip(natural, family.statistics, strict=True):
        moment = scope.moment(name, statistic).data
        if not proper and family.event_dims != 1:
            # Measured from its value at the location, a prior over a point does not depend on the data's units.
            at_location = statistic.apply(location)
            moment = moment - at_location
            if is_rate and statistic.exponent:
                tempered = 2 * at_location * _tempered(scope.params, moment / (2 * at_location))
                moment = tempered + _UNTEMPERED * (moment - tempered)
        if (is_free := scope.free_entries(name)) is not None:
            moment = jnp.where(is_free, moment, 0)
        total += (coefficient * moment).sum()
    return total - family.log_normalizer(natural).sum() if proper else total


def _pseudo_observations(
    scope: Scope, variable: Variable, family: Conjugate, smoothing: Smoothing
) -> tuple[Array, Array | float]:
    """Where they lie, and the `count` for `Conjugate.weak_prior`. A Gaussian observation counts a half."""
    name, params = variable.name, scope.params
    proper = scope.plan.rule_of[name].posterior
    is_spread = bool(_spread_by(scope.graph, name))
    is_probability = family.event_dims == 1 or support_of(variable.support).is_probability
    count: Array | float = smoothing.count
    if proper and (is_spread or not is_probability):
        count = 0.5
    elif is_spread:
        count = count / 2

    location = params.locations[name]
    if name in scope.plan.guarded and not proper:
        return location, count * smoothing.samples
    if not is_spread:
        return location, count
    # The first statistic is the precision, value ** exponent.
    to_value = -1 / family.statistics[0].exponent
    if name not in params.floors:
        added = _ADDED_SHARE * smoothing.elements * smoothing.count / _DEFAULT_SMOOTHING
        return location * (_SPREAD_SHARE + added / jnp.where(count > 0, 2 * count, 1)) ** to_value, count
    if proper:
        value = params.floors[name] ** to_value
        return value[..., None] * np.eye(value.shape[-1]) if family.event_dims else value, count
    return location * _SPREAD_SHARE**to_value, jnp.maximum(count - _DEFAULT_SMOOTHING / 2, 0)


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
    squares = (scope.params.values[name] / scope.params.scales[name]) ** 2
    # The tangent in the squares has the same value and gradient, and keeps the objective quadratic.
    held = lax.stop_gradient(squares)
    value, change = jax.jvp(functools.partial(_tempered, scope.params), (held,), (squares - held,))
    return -0.5 * smoothing.count * (value + change).sum()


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


def _without_closed_form(scope: Scope, variable: Variable, smoothing: Smoothing) -> Array | float:
    """A barrier for each spread that only such parameters set; otherwise a penalty."""
    name, plan = variable.name, scope.plan

    def is_set_by_gradient(factor: Factor) -> bool:
        link = spread_link(factor)
        assert link is not None
        continuous = [other for other in link.inputs if is_plate(other) or not scope.graph[other].enumerated]
        return all(other in plan.rule_of[name].names for other in continuous)

    spreads = [factor for factor in _spread_by(scope.graph, name) if factor.variable.name in scope.params.floors]
    spreads = list(filter(is_set_by_gradient, spreads))
    if name in plan.guarded or not spreads:
        return _penalty(scope, variable, smoothing)
    return -_barrier_weight(scope.graph, name, smoothing) * sum(_barrier_of_link(scope, factor) for factor in spreads)


def _barrier_of_link(scope: Scope, factor: Factor) -> Array:
    """The barrier on a factor's spread itself, summed over the states that select it."""
    link, floor = spread_link(factor), scope.params.floors[factor.variable.name]
    assert link is not None
    if factor.gaussian and factor.event_dims:
        matrices = scope.evaluate(link, (*factor.batch_dims, *MATRIX))
        others = [dim for dim in matrices.dims if dim not in (*factor.batch_dims, *MATRIX)]
        return matrix_barrier(
            spread_of(factor).precision.apply(matrices.array([*others, *factor.batch_dims, *MATRIX])), floor
        )
    # A scale that channels share has the geometric mean of their floors.
    shape = (1,) * (floor.ndim - len(link.shape)) + link.shape
    floor = jnp.exp(jnp.log(floor).mean([axis for axis, size in enumerate(shape) if size == 1], keepdims=True))
    return scope.evaluate(link, (), (), lambda run: scalar_barrier(run() ** -2.0, floor)).data.sum()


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
    temper = jnp.positive if name in scope.plan.guarded else functools.partial(_tempered, params)
    penalty = Penalty(location, params.scales[name], weight, smoothing.count, power, temper)
    return support_of(variable.support).log_prior(value, penalty)
