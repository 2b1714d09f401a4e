"""The Gaussian emissions that mixtures and hidden Markov models share."""

from collections.abc import Callable

from jax import Array
from numpyro.distributions import Distribution, MultivariateNormal, Normal
from numpyro.distributions.constraints import positive, positive_definite

import fedecomp as fd
from fedecomp.errors import DeclarationError


def gaussians(states: int, covariance: str) -> Callable[[Array], Distribution]:
    """Declare one Gaussian over the axis "channel" for each state, and return the map from a state to its Gaussian.

    The parameters are `mean` and either `scale` ("diag", "spherical") or `covariance` ("full", "tied").
    """
    channels = fd.size("channel")
    mean = fd.param("mean", (states, channels))
    if covariance in ("diag", "spherical"):
        scale = fd.param("scale", (states, channels) if covariance == "diag" else (states,), positive)
        return lambda z: Normal(mean[z], scale[z])
    if covariance == "full":
        matrices = fd.param("covariance", (states, channels, channels), positive_definite)
        return lambda z: MultivariateNormal(mean[z], matrices[z])
    if covariance == "tied":
        matrix = fd.param("covariance", (channels, channels), positive_definite)
        return lambda z: MultivariateNormal(mean[z], matrix)
    raise DeclarationError(f"covariance must be 'diag', 'full', 'tied' or 'spherical', but is {covariance!r}.")
