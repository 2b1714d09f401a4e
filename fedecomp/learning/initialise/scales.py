"""Values on the data's scale for every continuous variable, passed up the graph from the observations.

They centre the Gaussian factors, scale the default priors and seed the start, which makes a fit of shifted or
rescaled data the shifted or rescaled fit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import support_of
from fedecomp.graph import Factor, Form, Graph, Link, Variable, current, form_of, interacts, selection
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, is_plate

Moments = Mapping[str, tuple[Any, Any]]

# A link is averaged over its discrete inputs up to this many joint states. A sum of selections can have far more.
_MOST_STATES = 2**12


def neutral(variable: Variable) -> Any:
    """A value that assumes nothing."""
    support, shape = variable.support, variable.shape
    if support is None or support is constraints.real or variable.is_data:
        return np.zeros(shape)
    if support is constraints.simplex:
        allowed = np.ones(shape) if variable.mask is None else variable.mask
        return allowed / allowed.sum(-1, keepdims=True)
    if support is constraints.positive or support is constraints.nonnegative:
        return np.ones(shape)
    if support is constraints.positive_definite or support is constraints.lower_cholesky:
        return np.broadcast_to(np.eye(shape[-1]), shape)
    return biject_to(support)(np.zeros(support_of(variable.support).unconstrained_shape(variable.shape)))


def neutral_values(graph: Graph) -> tuple[dict[str, Any], dict[str, Any]]:
    continuous = [variable for variable in graph.variables.values() if not variable.states]
    typical = {v.name: v.init if v.per_sample and v.init is not None else neutral(v) for v in continuous}
    return typical, {v.name: np.ones(v.shape) for v in continuous}


def usable_moments(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A constant channel has no scale of its own, so it borrows the others'."""
    varying = variance > 0
    return mean, np.where(varying, variance, np.median(variance[varying]) if varying.any() else 1.0)


def _pinned_states(graph: Graph, link: Link) -> dict[str, Tensor]:
    """The link's discrete inputs in their first states, if they have too many joint states to average over."""
    names = graph.states(link.inputs)
    if math.prod(graph[name].states for name in names) <= _MOST_STATES:
        return {}
    return dict.fromkeys(names, Tensor(np.zeros((), np.int32)))


def _pull(scope: Scope, link: Link, variable: Variable, targets: list[Any]) -> list[Any]:
    """Average each target over the places that each of the variable's elements is selected into."""
    short, run = selection(link, variable.name)
    if any(map(scope.plan.is_local, short.inputs - {variable.name})) or _pinned_states(scope.graph, short):
        return [
            jnp.broadcast_to(t.mean(tuple(range(t.ndim - variable.support.event_dim))), variable.shape) for t in targets
        ]
    shape = targets[0].shape

    def select(x: Any) -> Any:
        own = [f"%{axis}" for axis in range(len(shape))]
        replace = {variable.name: Tensor(x, variable.dims)}
        result = scope.evaluate(short, own, (), lambda run: jnp.broadcast_to(run(), shape), replace=replace, run=run)
        return result.sum(set(result.dims) - set(own)).data

    # Not jax.linear_transpose, which ignores the custom derivatives that tensors rely on.
    _, back = jax.vjp(select, np.zeros(variable.shape))
    (count,) = back(np.ones(shape))
    return [jnp.where(count > 0, back(target)[0] / count, target.mean()) for target in targets]


def _targets(factor: Factor, mean: Any, variance: Any) -> Mapping[str, Any]:
    if factor.family is None:
        return {"loc": mean, "scale": variance**0.5} if factor.variable.support is constraints.real else {}
    return factor.family.typical(mean, variance) if factor.family.typical else {}


def _unknowns(graph: Graph, link: Link) -> list[tuple[Variable, Form]]:
    """The link's continuous variables that it has a form in, shared ones first."""
    variables = [graph[name] for name in graph.ordered(link.inputs.intersection(graph.variables))]
    hidden = sorted((v for v in variables if not v.is_data and not v.states), key=lambda v: not v.shared)
    return [(variable, form) for variable in hidden if (form := form_of(link, variable.name))]


def _coefficient(scope: Scope, link: Link, variable: Variable, mean: Any, variance: Any, found: Moments) -> Any:
    """For each element: the mean of the entries that it feeds, and their variance over its regressor's."""
    graph, own = scope.graph, [f"%{axis}" for axis in range(variance.ndim)]
    short = selection(link, variable.name)[0]
    selectors = {name for name in short.inputs if not scope.plan.is_local(name)}.difference(
        _pinned_states(graph, short)
    )
    ones, spreads = {}, {}
    for name in link.inputs - selectors - {variable.name}:
        if is_plate(name) or graph[name].enumerated:
            ones[name] = Tensor(np.zeros((), np.int32))
            continue
        other, form = graph[name], form_of(link, name)
        ones[name] = Tensor(np.ones(other.shape, np.int32 if other.states or other.integer else float), other.dims)
        if other.is_data and current(name) in found and form and form.affine:
            spreads[name] = Tensor(found[current(name)][1], other.dims)

    def back(weights: Any, others: dict[str, Tensor]) -> Any:
        def total(x: Any) -> Any:
            replace = others | {variable.name: Tensor(x, variable.dims)}
            return scope.evaluate(link, own, (), lambda run: run() * weights, replace=replace).data.sum()

        return jax.grad(total)(np.zeros(variable.shape))

    ratio = back(variance, ones) / back(np.ones(variance.shape), ones | spreads)
    centre = back(mean, ones) / back(np.ones(variance.shape), ones)
    return jnp.where(jnp.isfinite(centre), centre, 0), jnp.where(
        jnp.isfinite(ratio) & (ratio > 0), ratio, variance.mean()
    )


def _preimage(scope: Scope, link: Link, variable: Variable, target: Any) -> Any:
    """By least squares, the value at which an affine link of this variable alone gives `target`."""

    def misfit(x: Any) -> Any:
        own = [f"%{axis}" for axis in range(target.ndim)]
        replace = {variable.name: Tensor(x.reshape(variable.shape), variable.dims)}
        return scope.evaluate(link, own, (), lambda run: run() - target, replace=replace).data.ravel()

    zero = np.zeros(variable.size)
    return -jnp.linalg.lstsq(jax.jacfwd(misfit)(zero), misfit(zero))[0].reshape(variable.shape)


def _locate(scope: Scope, link: Link, mean: Any, variance: Any, found: dict[str, Any]) -> None:
    """Put the variables of a location on its scale. A latent that a parameter multiplies keeps the scale 1."""
    graph, unknowns = scope.graph, _unknowns(scope.graph, link)
    real = [name for name in link.inputs if not is_plate(name) and not graph[name].states]
    rules = ((v, scope.plan.rule_of[v.name]) for v, _ in unknowns if v.shared)
    solved = (v for v, rule in rules if rule.method == "regression" and not rule.posterior)
    # One offset carries the mean, so that a state which no data reaches still predicts something near the data.
    offset = next((v for v in solved if not any(interacts(link, v.name, n) for n in real if n != v.name)), None)
    for variable, form in unknowns:
        name = variable.name
        if name in found or variable.support is not constraints.real:
            continue
        if form.plain:
            found[name] = _pull(scope, link, variable, [mean, variance])
        elif variable.shared or not any(other.shared and interacts(link, name, other.name) for other, _ in unknowns):
            centre, spread = _coefficient(scope, link, variable, mean, variance, found)
            centre = centre * (variable is offset)
            if not variable.shared and form.affine and link.inputs == {name}:
                centre = _preimage(scope, link, variable, mean)
            found[name] = centre, spread


def _match(scope: Scope, link: Link, target: Any, is_matrix: bool, found: dict[str, Any]) -> None:
    """Give the first variable of a product of powers the value that makes the product `target`."""
    powers = [
        (v, form.exponent)
        for v, form in _unknowns(scope.graph, link)
        if form.exponent and v.support is not constraints.real
    ]
    if not powers or powers[0][0].name in found:
        return
    variable, exponent = powers[0]
    if variable.support.event_dim:
        value = (
            _pull(scope, link, variable, [target])[0]
            if is_matrix and variable.support.event_dim == 2
            else neutral(variable)
        )
    else:
        if is_matrix:
            target = jnp.broadcast_to(jnp.diagonal(target, 0, -2, -1)[..., None], target.shape)
        value = _pull(scope, link, variable, [target])[0] ** (1 / exponent)
        value = jnp.where(jnp.isfinite(value) & (value > 0) & variable.support(value), value, neutral(variable))
    found[variable.name] = value, value**2


def _pass_up(scope: Scope, factor: Factor, found: dict[str, Any]) -> None:
    mean, variance = found[factor.variable.name]
    for argument, target in _targets(factor, mean, variance).items():
        if argument == "loc" and argument in factor.arguments:
            _locate(scope, factor.arguments[argument], target, variance, found)
        elif argument in factor.arguments:
            _match(scope, factor.arguments[argument], target, factor.gaussian and factor.event_dims > 0, found)


def from_data(plan: Plan, moments: Moments) -> tuple[dict[str, Any], dict[str, Any]]:
    """`Parameters.locations` and `Parameters.scales`, from each real input's mean and variance."""
    graph, found = plan.graph, dict(moments)
    scope = Scope(plan, Parameters({}, {}, {}, {}, {}))
    factors = [factor for factor in reversed(graph.factors) if not factor.variable.shared]
    for factor in (factor for factor in factors if factor.variable.name in found):
        _pass_up(scope, factor, found)
    # A Gaussian latent that no observation gives a scale has the scale 1, and its slopes are measured against that.
    unscaled = [factor for factor in factors if factor.gaussian and factor.variable.name not in found]
    for factor in unscaled:
        found.setdefault(factor.variable.name, (np.zeros(factor.variable.shape), np.ones(factor.variable.shape)))
        _pass_up(scope, factor, found)
    typical, units = neutral_values(graph)
    found = {
        name: pair for name, pair in found.items() if not (graph[name].per_sample and graph[name].init is not None)
    }
    return typical | {name: mean for name, (mean, _) in found.items()}, units | {
        name: v**0.5 for name, (_, v) in found.items()
    }


def from_parameters(plan: Plan, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same without data: each Gaussian variable is centred on its average mean."""
    graph = plan.graph
    typical, units = neutral_values(graph)
    units = {name: unit * (graph[name].support is constraints.real) for name, unit in units.items()}
    typical |= {name: value for name, value in values.items() if graph[name].support is constraints.real}
    scope = Scope(plan, Parameters(dict(values), {}, {}, typical, units))
    for factor in graph.factors:
        variable = factor.variable
        if factor.gaussian and factor.step != "rest" and not variable.shared:
            loc = factor.arguments["loc"]
            local = filter(plan.is_local, loc.inputs)
            replace = {n: Tensor(typical[n], graph[n].dims) if n in typical else None for n in local}
            mean = scope.evaluate(loc, variable.dims, replace=replace | _pinned_states(graph, loc))
            centre = jnp.broadcast_to(mean.data.mean(tuple(range(len(loc.shape), mean.data.ndim))), variable.shape)
            typical[variable.name] = jnp.where(jnp.isfinite(centre), centre, 0)
    return typical, units
