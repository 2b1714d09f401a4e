"""How far the variance of each variable may fall, and what that means for the parameters that set it.

A floor keeps a fit finite where maximum likelihood has no maximum, as when a component holds one point. It is so low
that it holds nothing else, except on a grid, where a smaller variance would only describe the rounding.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from fedecomp.data.profiles import Profile
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor, Graph, Link, Variable
from fedecomp.learning.initialise.inversion import (
    Moments,
    averages,
    multiplier_of,
)
from fedecomp.learning.m_step.priors import spread_link
from fedecomp.plan import spread_of
from fedecomp.tensors import Array, is_plate

# Floors, as shares of the local variance. Around a constant, the first keeps squares from cancelling.
_AROUND_A_CONSTANT = 1e-6
# In a crowded channel, the local variance overstates that of one cluster.
_IN_A_CROWD = 1e-7
# A regressor or a latent may explain nearly all of the variance, as it does in a trend.
_UNEXPLAINED = 1e-12
# A latent's variance needs a floor only to stay a number.
_OF_A_LATENT = 1e-16

# The variance of rounding to a grid, as a share of its squared step.
_ROUNDING = 1 / 12
# On a clipped grid, the least deviation is a whole step if the range has this many, and in proportion if fewer.
_CLIPPED_STEPS = 16
# The least deviation as a share of the mean, which is some fifty times the spacing of floats.
_FLOAT_SPACING = 1e-14

# The variance of a proper prior's one observation, as a share of the local variance.
_PRIOR_BESIDE_LATENTS = 1e-2
_PRIOR_BESIDE_REGRESSORS = 1e-6


def find_floors(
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
        least = _least_variance(graph, factor, profile, variance)
        lower(name, least)
        if link is None or not factor.gaussian:
            continue
        shared = graph.ordered(link.inputs.intersection(plan.rule_of))
        if len(shared) > 1:
            # Of a product of parameters, none sets the variance alone.
            least = _least_variance(graph, factor, None, variance)
        for other in filter(plan.is_conjugate, shared):
            floor = _prior_variance(graph, factor, profile, variance) if plan.rule_of[other].posterior else least
            lower(other, _floor_of_parameter(scope, factor, graph[other], floor, found))
    # A given has no factor. Its entry only tells that data was measured.
    return {name: profile.step for name, profile in profiles.items()} | floors


def _floor_of_parameter(
    scope: Scope, factor: Factor, parameter: Variable, floor: Array, found: Mapping[str, Moments]
) -> Array:
    """From the floor of a Gaussian's variance to that of a parameter in its spread. Channels count geometrically."""
    spread = spread_of(factor)
    is_matrix = factor.event_dims > 0
    multiplier = multiplier_of(scope, spread.link, parameter, is_matrix, found)
    logs = jnp.log(floor) + spread.precision.exponent * jnp.log(multiplier)
    if is_matrix:
        logs = jnp.broadcast_to(logs[..., None], (*logs.shape, logs.shape[-1]))
    (average,) = averages(scope, spread.link, parameter, [logs])
    return jnp.exp(jnp.diagonal(average, 0, -2, -1) if parameter.support.event_dim == 2 else average)


def _least_variance(graph: Graph, factor: Factor, profile: Profile | None, variance: Array) -> Array:
    """The floor of the factor's variable, in its shape. A latent has no `profile`, only a `variance`."""
    if profile is None:
        return _OF_A_LATENT * variance
    if _moving_inputs(graph, factor.arguments.get("loc")):
        share = jnp.where(profile.is_constant, _AROUND_A_CONSTANT, _UNEXPLAINED)
    else:
        share = jnp.where(profile.is_crowded, _IN_A_CROWD, _AROUND_A_CONSTANT)
    least = jnp.maximum(share * profile.local_variance, (_FLOAT_SPACING * profile.mean) ** 2)
    # A pile at the end of a range stands for values beyond it, so a component on it must admit its neighbours.
    whole_step = jnp.minimum(profile.step, (profile.high - profile.low) / _CLIPPED_STEPS)
    of_pile = jnp.where(profile.is_clipped, jnp.minimum(whole_step**2, profile.variance), 0)
    return jnp.maximum(least, jnp.maximum(_ROUNDING * profile.step**2, of_pile))


def _prior_variance(graph: Graph, factor: Factor, profile: Profile | None, variance: Array) -> Array:
    """For a spread that has a posterior, the variance of the one observation that its prior is worth.

    A mixture's components get all of the local variance. With less, a spare one would settle on a few close points.
    """
    if profile is None:
        return _PRIOR_BESIDE_LATENTS * variance
    moving = _moving_inputs(graph, factor.arguments.get("loc"))
    if not moving:
        share = 1.0
    elif all(is_plate(name) or graph[name].is_data for name in moving):
        share = _PRIOR_BESIDE_REGRESSORS
    else:
        share = _PRIOR_BESIDE_LATENTS
    return jnp.maximum(share * profile.local_variance, _ROUNDING * profile.step**2)


def _moving_inputs(graph: Graph, mean: Link | None) -> list[str]:
    """What a mean reads besides shared parameters and hidden states."""

    def moves(name: str) -> bool:
        return is_plate(name) or graph[name].is_data or not (graph[name].shared or graph[name].states)

    return [] if mean is None else list(filter(moves, mean.inputs))
