"""How far the variance of each variable may fall, and what that means for the parameters that set it.

A floor keeps a fit finite where maximum likelihood has no maximum, as when a component holds one point. It is so low
that it holds nothing else, except on a grid, where a smaller variance would only describe the rounding.
"""

from __future__ import annotations

import math

import jax.numpy as jnp

from fedecomp.data.profiles import Profile
from fedecomp.graph import Factor, Graph, Link
from fedecomp.tensors import Array, is_plate

# Floors, as shares of the local variance. Around a constant, the first keeps squares from cancelling.
_AROUND_A_CONSTANT = 1e-6
# In a crowded channel, the local variance overstates that of one cluster.
_IN_A_CROWD = 1e-7
# A regressor or a latent may explain nearly all of the variance, as it does in a trend.
_UNEXPLAINED = 1e-12
# A latent's variance needs a floor only to stay a number.
_OF_A_LATENT = 1e-16

# Floors, as shares of a grid's squared step. Below the first, a value's density times the step would exceed 1.
_CERTAINTY = 1 / (2 * math.pi)
# Around a mean that moves freely, it is the variance of the rounding itself.
_ROUNDING = 1 / 12
# On a clipped grid, the least deviation is a whole step if the range has this many, and in proportion if fewer.
_CLIPPED_STEPS = 16
# The least deviation as a share of the mean, which is some fifty times the spacing of floats.
_FLOAT_SPACING = 1e-14

# The variance of a proper prior's one observation, as a share of the local variance.
_PRIOR_BESIDE_LATENTS = 1e-2
_PRIOR_BESIDE_REGRESSORS = 1e-6


def least_variance(graph: Graph, factor: Factor, profile: Profile | None, variance: Array) -> Array:
    """The floor of the factor's variable, in its shape. A latent has no `profile`, only a `variance`."""
    if profile is None:
        return _OF_A_LATENT * variance
    if _moving_inputs(graph, factor.arguments.get("loc")):
        share, of_step = jnp.where(profile.is_constant, _AROUND_A_CONSTANT, _UNEXPLAINED), _ROUNDING
    else:
        share, of_step = jnp.where(profile.is_crowded, _IN_A_CROWD, _AROUND_A_CONSTANT), _CERTAINTY
    least = jnp.maximum(share * profile.local_variance, (_FLOAT_SPACING * profile.mean) ** 2)
    # A pile at the end of a range stands for values beyond it, so a component on it must admit its neighbours.
    whole_step = jnp.minimum(profile.step, (profile.high - profile.low) / _CLIPPED_STEPS)
    of_pile = jnp.where(profile.is_clipped, jnp.minimum(whole_step**2, profile.variance), 0)
    return jnp.maximum(least, jnp.maximum(of_step * profile.step**2, of_pile))


def prior_variance(graph: Graph, factor: Factor, profile: Profile | None, variance: Array) -> Array:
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
