"""A location and a scale for every continuous variable, found from the profiles of the data.

They centre the Gaussian factors, scale the default priors and seed the start. So a fit of shifted or rescaled data is
the shifted or rescaled fit.

They are passed up the graph, from each variable to its parents. If x has the mean m and the variance v, its family
says which arguments would produce those: loc = m and scale = √v for a Normal, rate = m for a Poisson. These are the
*targets*. Each argument's link is then inverted roughly. In x ~ Normal(mean[z], spread[z]), every element of `mean`
gets the location m and the scale √v, and every element of `spread` the location √v.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.data.profiles import Profile
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import support_of
from fedecomp.graph import Factor, Form, Graph, Link, Variable, current, form_of, interacts, selection
from fedecomp.learning.initialise.floors import least_variance, prior_variance
from fedecomp.learning.m_step.priors import spread_link
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Array, Tensor, is_plate

# A link is averaged over its discrete inputs up to this many joint states. A sum of selections can have far more.
_MOST_STATES = 2**12
_FIRST_STATE = Tensor(np.zeros((), np.int32))


class Scaling(NamedTuple):
    """`Parameters.locations`, `scales` and `floors`, by variable."""

    locations: dict[str, Array]
    scales: dict[str, Array]
    floors: Mapping[str, Array] = {}


class Moments(NamedTuple):
    """Of each element of a variable."""

    mean: Array
    variance: Array


def neutral_scaling(graph: Graph) -> Scaling:
    """What holds where the data says nothing: neutral values, and the scale 1."""
    scaling = Scaling({}, {})
    for name, variable in graph.variables.items():
        if variable.states:
            continue
        start = _own_start(variable)
        scaling.locations[name] = _neutral(variable) if start is None else start
        scaling.scales[name] = np.ones(variable.shape)
    return scaling


def from_data(plan: Plan, profiles: Mapping[str, Profile]) -> Scaling:
    """From the profile of each real input. It holds only the variables that those reach."""
    graph = plan.graph
    # A posterior's prior is not tempered, so it has to cover the wild values too.
    is_whole = any(rule.posterior for rule in plan.rules)
    found = {
        name: Moments(profile.whole_mean, profile.whole_variance)
        if is_whole
        else Moments(profile.mean, profile.variance)
        for name, profile in profiles.items()
    }
    scope = Scope(plan, Parameters({}, {}, {}, {}, {}))
    factors = [factor for factor in reversed(graph.factors) if not factor.variable.shared]
    for factor in factors:
        if factor.variable.name in found:
            _pass_up(scope, factor, found)
        elif (logits := factor.arguments.get("logits")) and not logits.inputs.isdisjoint(profiles):
            _invert_mean(scope, logits, Moments(np.zeros(logits.shape), np.ones(logits.shape)), found)

    # A Gaussian latent that no observation gives a scale has the scale 1, and its slopes are measured against that.
    unscaled = [factor for factor in factors if factor.gaussian and factor.variable.name not in found]
    for factor in unscaled:
        shape = factor.variable.shape
        found.setdefault(factor.variable.name, Moments(np.zeros(shape), np.ones(shape)))
        _pass_up(scope, factor, found)

    scaling = Scaling({}, {}, _floors(scope, factors, profiles, found))
    for name, (mean, variance) in found.items():
        if _own_start(graph[name]) is None:
            scaling.locations[name], scaling.scales[name] = mean, variance**0.5
    return scaling


def from_parameters(plan: Plan, values: Mapping[str, Array]) -> Scaling:
    """Without data: each Gaussian variable is located at its mean, averaged over the states of its parents."""
    graph = plan.graph
    locations, scales, _ = neutral_scaling(graph)
    for name in scales:
        if not _is_real(graph[name]):
            scales[name] = np.zeros(graph[name].shape)
    locations |= {name: value for name, value in values.items() if _is_real(graph[name])}

    for factor in graph.factors:
        variable = factor.variable
        if not factor.gaussian or factor.step == "rest" or variable.shared:
            continue
        scope = Scope(plan, Parameters(dict(values), {}, {}, dict(locations), scales))
        loc = factor.arguments["loc"]
        local = filter(plan.is_local, loc.inputs)
        replace = {name: Tensor(locations[name], graph[name].dims) if name in locations else None for name in local}
        means = scope.evaluate(loc, variable.dims, replace=replace | pinned_states(graph, loc)).data
        average = jnp.broadcast_to(means.mean(tuple(range(len(loc.shape), means.ndim))), variable.shape)
        locations[variable.name] = jnp.where(jnp.isfinite(average), average, 0)
    return Scaling(locations, scales)


def _is_real(variable: Variable) -> bool:
    return support_of(variable.support).is_real


def _neutral(variable: Variable) -> Array:
    if variable.support is None or variable.is_data:
        return np.zeros(variable.shape)
    return support_of(variable.support).neutral(variable.shape, variable.mask)


def _own_start(variable: Variable) -> np.ndarray | None:
    """A per-sample parameter starts at its location, so a declared start takes the place of that."""
    return variable.init if variable.per_sample else None


def _pass_up(scope: Scope, factor: Factor, found: dict[str, Moments]) -> None:
    """Add to `found` the moments of the factor's parents that have none yet."""
    moments = found[factor.variable.name]
    for argument, target in targets_of(factor, moments).items():
        link = factor.arguments.get(argument)
        if link is None:
            continue
        if argument == "loc":
            _invert_mean(scope, link, Moments(target, moments.variance), found)
        elif exponent := _exponent_of(scope.graph, link):
            logs = jnp.log(jnp.where(target > 0, target, 1))
            _invert_mean(scope, exponent, Moments(logs, np.ones(logs.shape)), found)
        else:
            _invert_powers(scope, link, target, factor.gaussian and factor.event_dims > 0, found)


def targets_of(factor: Factor, moments: Moments) -> Mapping[str, Array]:
    """The arguments that would give the factor's variable these moments."""
    if factor.family is not None:
        return factor.family.typical(*moments) if factor.family.typical else {}
    if _is_real(factor.variable):
        return {"loc": moments.mean, "scale": moments.variance**0.5}
    return {}


def _exponent_of(graph: Graph, link: Link) -> Link | None:
    """The u of a link exp(u), unless u only rescales one variable, which `_invert_mean` would not undo."""
    op = link.program.producers.get(link.node)
    if op is None or op.name != "exp":
        return None
    exponent = Link(link.program, op.inputs[0], link.inputs)
    unknowns = _unknowns(graph, exponent)
    return exponent if len(unknowns) > 1 or all(form.plain for _, form in unknowns) else None


def _floors(
    scope: Scope, factors: Sequence[Factor], profiles: Mapping[str, Profile], found: Mapping[str, Moments]
) -> dict[str, Array]:
    """`Parameters.floors`. Where several factors give one, the lowest holds."""
    graph, plan = scope.graph, scope.plan
    floors: dict[str, Array] = {}

    def lower(name: str, floor: Array) -> None:
        floors[name] = jnp.minimum(floors[name], floor) if name in floors else floor

    for factor in factors:
        name, link = factor.variable.name, spread_link(factor)
        if name not in found or (link is None and name not in profiles):
            continue
        profile, variance = profiles.get(name), found[name].variance
        least = least_variance(graph, factor, profile, variance)
        lower(name, least)
        if link is None or not factor.gaussian:
            continue
        shared = graph.ordered(link.inputs.intersection(plan.rule_of))
        if len(shared) > 1:
            # Of a product of parameters, none sets the variance alone.
            least = least_variance(graph, factor, None, variance)
        for other in filter(plan.is_conjugate, shared):
            floor = prior_variance(graph, factor, profile, variance) if plan.rule_of[other].posterior else least
            lower(other, _floor_of_parameter(scope, factor, graph[other], floor, found))
    # A given has no factor. Its entry only tells that data was measured.
    return {name: profile.step for name, profile in profiles.items()} | floors


def _floor_of_parameter(
    scope: Scope, factor: Factor, parameter: Variable, floor: Array, found: Mapping[str, Moments]
) -> Array:
    """From the floor of a Gaussian's variance to that of a parameter in its spread. Channels count geometrically."""
    spread = spread_of(factor)
    is_matrix = factor.event_dims > 0
    multiplier = _multiplier(scope, spread.link, parameter, is_matrix, found)
    logs = jnp.log(floor) + spread.precision.exponent * jnp.log(multiplier)
    if is_matrix:
        logs = jnp.broadcast_to(logs[..., None], (*logs.shape, logs.shape[-1]))
    (average,) = _averages(scope, spread.link, parameter, [logs])
    return jnp.exp(jnp.diagonal(average, 0, -2, -1) if parameter.support.event_dim == 2 else average)


def _multiplier(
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
        value = found[other.name].mean if other.is_data and other.name in found else _neutral(other)
        values[name] = Tensor(np.ones(other.shape, np.int32) if other.states or other.integer else value, other.dims)
    result = scope.evaluate(link, _axes(len(link.shape)), replace=values).data
    multiplier = (jnp.diagonal(result, 0, -2, -1) if is_matrix else result).mean()
    return jnp.where(jnp.isfinite(multiplier) & (multiplier > 0), multiplier, 1)


def _unknowns(graph: Graph, link: Link) -> list[tuple[Variable, Form]]:
    """The link's continuous parameters and latents that it has a `Form` in, shared ones first."""
    variables = [graph[name] for name in graph.ordered(link.inputs.intersection(graph.variables))]
    hidden = [variable for variable in variables if not variable.is_data and not variable.states]
    hidden.sort(key=lambda variable: not variable.shared)
    return [(variable, form) for variable in hidden if (form := form_of(link, variable.name))]


def _invert_mean(scope: Scope, link: Link, target: Moments, found: dict[str, Moments]) -> None:
    """Put the real variables of a mean on its scale. A latent that a parameter multiplies keeps the scale 1."""
    unknowns = _unknowns(scope.graph, link)
    shared = [variable for variable, _ in unknowns if variable.shared]
    offset = _find_offset(scope.plan, link, shared)
    for variable, form in unknowns:
        name = variable.name
        if name in found or not _is_real(variable):
            continue
        if form.plain:
            found[name] = Moments(*_averages(scope, link, variable, target))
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


def _invert_powers(scope: Scope, link: Link, target: Array, is_matrix: bool, found: dict[str, Moments]) -> None:
    """In a product of powers, give the first variable that is not real the value that makes the product `target`."""
    powers = [(v, form.exponent) for v, form in _unknowns(scope.graph, link) if form.exponent and not _is_real(v)]
    if not powers:
        return
    variable, exponent = powers[0]
    if variable.name in found:
        return
    if variable.shared:
        target = target / _multiplier(scope, link, variable, is_matrix, found)
    if is_matrix and variable.support.event_dim == 2:
        (value,) = _averages(scope, link, variable, [target])
    elif variable.support.event_dim:
        value = _neutral(variable)
    else:
        if is_matrix:
            # Positive numbers in a matrix are taken to scale its diagonal.
            target = jnp.broadcast_to(jnp.diagonal(target, 0, -2, -1)[..., None], target.shape)
        (average,) = _averages(scope, link, variable, [target])
        value = average ** (1 / exponent)
        is_valid = jnp.isfinite(value) & (value > 0) & variable.support(value)
        value = jnp.where(is_valid, value, _neutral(variable))
    found[variable.name] = Moments(value, value**2)


def pinned_states(graph: Graph, link: Link) -> dict[str, Tensor]:
    """The link's discrete inputs in their first states, if they have too many joint states to average over."""
    names = graph.states(link.inputs)
    if math.prod(graph[name].states for name in names) <= _MOST_STATES:
        return {}
    return dict.fromkeys(names, _FIRST_STATE)


def _axes(count: int) -> list[str]:
    return [f"%{axis}" for axis in range(count)]


def _averages(scope: Scope, link: Link, variable: Variable, targets: Sequence[Array]) -> list[Array]:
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
