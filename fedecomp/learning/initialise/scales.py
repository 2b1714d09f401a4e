"""A location and a scale for every continuous variable, found from the profiles of the data.

They centre the Gaussian factors, scale the default priors and seed the start. So a fit of shifted or rescaled data is
the shifted or rescaled fit.

They are passed up the graph, from each variable to its parents. If x has the mean m and the variance v, its family
says which arguments would produce those: loc = m and scale = √v for a Normal, rate = m for a Poisson. These are the
*targets*. Each argument's link is then inverted roughly. In x ~ Normal(mean[z], spread[z]), every element of `mean`
gets the location m and the scale √v, and every element of `spread` the location √v.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.data.profiles import Profile
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.graph import Factor, Graph, Variable, current, is_compared
from fedecomp.learning.initialise.floors import find_floors
from fedecomp.learning.initialise.inversion import (
    Moments,
    exponent_of,
    invert_mean,
    invert_powers,
    is_real,
    neutral_value,
    pinned_states,
)
from fedecomp.plan import Plan
from fedecomp.tensors import Array, Tensor


class Scaling(NamedTuple):
    """`Parameters.locations`, `scales` and `floors`, by variable."""

    locations: dict[str, Array]
    scales: dict[str, Array]
    floors: Mapping[str, Array] = {}


def neutral_scaling(graph: Graph) -> Scaling:
    """What holds where the data says nothing: neutral values, and the scale 1."""
    scaling = Scaling({}, {})
    for name, variable in graph.variables.items():
        if variable.states:
            continue
        start = _own_start(variable)
        scaling.locations[name] = neutral_value(variable) if start is None else start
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
        found |= _positions(plan, factor, {name: found[name] for name in profiles})
    for factor in factors:
        if factor.variable.name in found:
            _pass_up(scope, factor, found)
        elif (logits := factor.arguments.get("logits")) and not logits.inputs.isdisjoint(profiles):
            invert_mean(scope, logits, Moments(np.zeros(logits.shape), np.ones(logits.shape)), found)

    # A Gaussian latent that no observation gives a scale has the scale 1, and its slopes are measured against that.
    unscaled = [factor for factor in factors if factor.gaussian and factor.variable.name not in found]
    for factor in unscaled:
        shape = factor.variable.shape
        found.setdefault(factor.variable.name, Moments(np.zeros(shape), np.ones(shape)))
        _pass_up(scope, factor, found)

    scaling = Scaling({}, {}, find_floors(scope, factors, profiles, found))
    for name, (mean, variance) in found.items():
        if _own_start(graph[name]) is None:
            scaling.locations[name], scaling.scales[name] = mean, variance**0.5
    return scaling


def from_parameters(plan: Plan, values: Mapping[str, Array]) -> Scaling:
    """Without data: each Gaussian variable is located at its mean, averaged over the states of its parents."""
    graph = plan.graph
    locations, scales, _ = neutral_scaling(graph)
    for name in scales:
        if not is_real(graph[name]):
            scales[name] = np.zeros(graph[name].shape)
    locations |= {name: value for name, value in values.items() if is_real(graph[name])}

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


def _own_start(variable: Variable) -> np.ndarray | None:
    """A per-sample parameter starts at its location, so a declared start takes the place of that."""
    return variable.init if variable.per_sample else None


def _positions(plan: Plan, factor: Factor, of_inputs: Mapping[str, Moments]) -> dict[str, Moments]:
    """A knot or a threshold, such as c in max(t - c, 0), lies among the values of t. Elsewhere it has no gradient."""
    graph, found = plan.graph, {}
    for link in factor.arguments.values():
        inputs = [name for name in link.inputs if current(name) in of_inputs]
        searched = [name for name in link.inputs if name in plan.rule_of and plan.rule_of[name].method == "gradient"]
        for name, other in itertools.product(sorted(searched), sorted(inputs)):
            if is_real(graph[name]) and is_compared(link, name, other):
                shape, moments = graph[name].shape, of_inputs[current(other)]
                fits = np.shape(moments.mean) == shape[len(shape) - np.ndim(moments.mean) :]
                found[name] = Moments(*(jnp.broadcast_to(x if fits else x.mean(), shape) for x in moments))
    return found


def _pass_up(scope: Scope, factor: Factor, found: dict[str, Moments]) -> None:
    """Add to `found` the moments of the factor's parents that have none yet."""
    moments = found[factor.variable.name]
    for argument, target in targets_of(factor, moments).items():
        link = factor.arguments.get(argument)
        if link is None:
            continue
        if argument == "loc":
            invert_mean(scope, link, Moments(target, moments.variance), found)
        elif exponent := exponent_of(scope.graph, link):
            logs = jnp.log(jnp.where(target > 0, target, 1))
            invert_mean(scope, exponent, Moments(logs, np.ones(logs.shape)), found)
        else:
            invert_powers(scope, link, target, factor.gaussian and factor.event_dims > 0, found)


def targets_of(factor: Factor, moments: Moments) -> Mapping[str, Array]:
    """The arguments that would give the factor's variable these moments."""
    if factor.family is not None:
        return factor.family.typical(*moments) if factor.family.typical else {}
    if is_real(factor.variable):
        return {"loc": moments.mean, "scale": moments.variance**0.5}
    return {}
