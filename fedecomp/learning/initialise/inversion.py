"""Inverting a link roughly: the moments of its parameters and latents at which it gives a target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.scope import Scope
from fedecomp.families import support_of
from fedecomp.graph import Form, Graph, Link, Variable, current, form_of, interacts, selection
from fedecomp.plan import Plan
from fedecomp.tensors import Array, Tensor, is_plate

# A link is averaged over its discrete inputs up to this many joint states. A sum of selections can have far more.
_MOST_STATES = 2**12
_FIRST_STATE = Tensor(np.zeros((), np.int32))


class Moments(NamedTuple):
    """Of each element of a variable."""

    mean: Array
    variance: Array


def is_real(variable: Variable) -> bool:
    return support_of(variable.support).is_real


def neutral_value(variable: Variable) -> Array:
    if variable.support is None or variable.is_data:
        return np.zeros(variable.shape)
    return support_of(variable.support).neutral(variable.shape, variable.mask)


def _unknowns(graph: Graph, link: Link) -> list[tuple[Variable, Form]]:
    """The link's continuous parameters and latents that it has a `Form` in, shared ones first."""
    variables = [graph[name] for name in graph.ordered(link.inputs.intersection(graph.variables))]
    hidden = [variable for variable in variables if not variable.is_data and not variable.states]
    hidden.sort(key=lambda variable: not variable.shared)
    return [(variable, form) for variable in hidden if (form := form_of(link, variable.name))]


def exponent_of(graph: Graph, link: Link) -> Link | None:
    """The u of a link exp(u), unless u only rescales one variable, which `_invert_mean` would not undo."""
    op = link.program.producers.get(link.node)
    if op is None or op.name != "exp":
        return None
    exponent = Link(link.program, op.inputs[0], link.inputs)
    unknowns = _unknowns(graph, exponent)
    return exponent if len(unknowns) > 1 or all(form.plain for _, form in unknowns) else None


def invert_mean(scope: Scope, link: Link, target: Moments, found: dict[str, Moments]) -> None:
    """Put the real variables of a mean on its scale. A latent that a parameter multiplies keeps the scale 1."""
    unknowns = _unknowns(scope.graph, link)
    shared = [variable for variable, _ in unknowns if variable.shared]
    offset = _find_offset(scope.plan, link, shared)
    for variable, form in unknowns:
        name = variable.name
        if name in found or not is_real(variable):
            continue
        if form.plain:
            found[name] = Moments(*averages(scope, link, variable, target))
            continue
        if not variable.shared and any(interacts(link, name, other.name) for other in shared):
            continue
        mean, variance = _coefficient_moments(scope, link, variable, target, found)
        if not variable.shared and form.affine and link.inputs == {name}:
            mean = _preimage(scope, link, variable, target.mean)
        elif variable is not offset:
            mean = np.zeros(variable.shape)
        found[name] = Moments(mean, variance)


def _find_offset(plan: Plan, link: Link, parameters: Sequence[Variable]) -> Variable | None:
    """The first of a mean's point estimates that multiplies nothing continuous.

    It carries the data's mean, so that a state which no data reaches still predicts something near the data.
    """
    continuous = {name for name in link.inputs if not is_plate(name) and not plan.graph[name].states}
    for variable in parameters:
        rule = plan.rule_of[variable.name]
        multiplies = any(interacts(link, variable.name, other) for other in continuous - {variable.name})
        if rule.method != "conjugate" and not rule.posterior and not multiplies:
            return variable
    return None


def invert_powers(scope: Scope, link: Link, target: Array, is_matrix: bool, found: dict[str, Moments]) -> None:
    """In a product of powers, give the first variable that is not real the value that makes the product `target`."""
    powers = [(v, form.exponent) for v, form in _unknowns(scope.graph, link) if form.exponent and not is_real(v)]
    if not powers:
        return
    variable, exponent = powers[0]
    if variable.name in found:
        return
    if variable.shared:
        target = target / multiplier_of(scope, link, variable, is_matrix, found)
    if is_matrix and variable.support.event_dim == 2:
        (value,) = averages(scope, link, variable, [target])
    elif variable.support.event_dim:
        value = neutral_value(variable)
    else:
        if is_matrix:
            # Positive numbers in a matrix are taken to scale its diagonal.
            target = jnp.broadcast_to(jnp.diagonal(target, 0, -2, -1)[..., None], target.shape)
        (average,) = averages(scope, link, variable, [target])
        value = average ** (1 / exponent)
        is_valid = jnp.isfinite(value) & (value > 0) & variable.support(value)
        value = jnp.where(is_valid, value, neutral_value(variable))
    found[variable.name] = Moments(value, value**2)


def multiplier_of(
    scope: Scope, link: Link, variable: Variable, is_matrix: bool, found: Mapping[str, Moments]
) -> Array | float:
    """The c of a link c * variable ** p, with data at its mean and all else neutral. Of a matrix, its mean diagonal."""
    form = form_of(link, variable.name)
    if form is None or not form.scaled:
        return 1.0
    values: dict[str, Tensor] = {}
    for name in link.inputs:
        if is_plate(name) or scope.graph[name].enumerated:
            values[name] = _FIRST_STATE
            continue
        other = scope.graph[name]
        value = found[other.name].mean if other.is_data and other.name in found else neutral_value(other)
        values[name] = Tensor(np.ones(other.shape, np.int32) if other.states or other.integer else value, other.dims)
    result = scope.evaluate(link, _axes(len(link.shape)), replace=values).data
    multiplier = (jnp.diagonal(result, 0, -2, -1) if is_matrix else result).mean()
    return jnp.where(jnp.isfinite(multiplier) & (multiplier > 0), multiplier, 1)


def pinned_states(graph: Graph, link: Link) -> dict[str, Tensor]:
    """The link's discrete inputs in their first states, if they have too many joint states to average over."""
    names = graph.states(link.inputs)
    if math.prod(graph[name].states for name in names) <= _MOST_STATES:
        return {}
    return dict.fromkeys(names, _FIRST_STATE)


def _axes(count: int) -> list[str]:
    return [f"%{axis}" for axis in range(count)]


def averages(scope: Scope, link: Link, variable: Variable, targets: Sequence[Array]) -> list[Array]:
    """For each target and each element of the variable, the target's mean over the places that select that element.

    With S the linear map that selects, that is S'target / S'1.
    """
    selector, run = selection(link, variable.name)
    depends_on_data = any(map(scope.plan.is_local, selector.inputs - {variable.name}))
    if depends_on_data or pinned_states(scope.graph, selector):
        means = [target.mean(tuple(range(target.ndim - variable.support.event_dim))) for target in targets]
        return [jnp.broadcast_to(mean, variable.shape) for mean in means]
    shape = targets[0].shape
    axes = _axes(len(shape))

    def select(value: Array) -> Array:
        replace = {variable.name: Tensor(value, variable.dims)}
        result = scope.evaluate(
            selector, axes, (), lambda run: jnp.broadcast_to(run(), shape), replace=replace, run=run
        )
        return result.sum(set(result.dims) - set(axes)).data

    # Not jax.linear_transpose, which ignores the custom derivatives that tensors rely on.
    _, transposed = jax.vjp(select, np.zeros(variable.shape))
    (count,) = transposed(np.ones(shape))
    return [jnp.where(count > 0, transposed(target)[0] / count, target.mean()) for target in targets]


def _coefficient_moments(
    scope: Scope, link: Link, variable: Variable, target: Moments, found: Mapping[str, Moments]
) -> Moments:
    """For each element of a coefficient: the mean of the entries that it feeds, and their variance over its input's.

    The gradient of (weights . link) sums the weights over the entries that an element feeds, times what it multiplies.
    """
    ones, variances = _other_inputs(scope.plan, link, variable, found)
    axes, unit_weights = _axes(target.variance.ndim), np.ones(target.variance.shape)

    def summed(weights: Array, others: dict[str, Tensor]) -> jax.Array:
        def total(value: Array) -> Array:
            replace = others | {variable.name: Tensor(value, variable.dims)}
            return scope.evaluate(link, axes, (), lambda run: run() * weights, replace=replace).data.sum()

        return jax.grad(total)(np.zeros(variable.shape))

    variance = summed(target.variance, ones) / summed(unit_weights, ones | variances)
    mean = summed(target.mean, ones) / summed(unit_weights, ones)
    return Moments(
        jnp.where(jnp.isfinite(mean), mean, 0),
        jnp.where(jnp.isfinite(variance) & (variance > 0), variance, target.variance.mean()),
    )


def _other_inputs(
    plan: Plan, link: Link, variable: Variable, found: Mapping[str, Moments]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stand-ins for the inputs that do not select the variable's elements: ones, and the regressors' variances."""
    graph = plan.graph
    selector, _ = selection(link, variable.name)
    selecting = {name for name in selector.inputs if not plan.is_local(name)} - set(pinned_states(graph, selector))
    ones, variances = {}, {}
    for name in link.inputs - selecting - {variable.name}:
        if is_plate(name) or graph[name].enumerated:
            ones[name] = _FIRST_STATE
            continue
        other, form = graph[name], form_of(link, name)
        ones[name] = Tensor(np.ones(other.shape, np.int32 if other.states or other.integer else float), other.dims)
        if other.is_data and current(name) in found and form and form.affine:
            variances[name] = Tensor(found[current(name)].variance, other.dims)
    return ones, variances


def _preimage(scope: Scope, link: Link, variable: Variable, target: Array) -> jax.Array:
    """By least squares, the value at which an affine link of this variable alone gives `target`."""

    def misfit(flat: Array) -> Array:
        replace = {variable.name: Tensor(flat.reshape(variable.shape), variable.dims)}
        return scope.evaluate(link, _axes(target.ndim), (), lambda run: run() - target, replace=replace).data.ravel()

    zero = np.zeros(variable.size)
    solution, *_ = jnp.linalg.lstsq(jax.jacfwd(misfit)(zero), misfit(zero))
    return -solution.reshape(variable.shape)
