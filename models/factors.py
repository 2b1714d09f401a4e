"""Linear-Gaussian models: a hidden vector `h` explains the channels through a matrix `loading`."""

import jax.numpy as jnp
from numpyro.distributions import Categorical, MultivariateNormal, Normal
from numpyro.distributions.constraints import positive, positive_definite, simplex

import fedecomp as fd


@fd.model(data={"x": "channel"})
def ppca(factors: int) -> None:
    """Probabilistic PCA: `x` is a linear map of a standard Gaussian `h`, plus noise of one deviation in all channels.

    Data: an array of (samples, channels).
    """
    channels = fd.size("channel")
    loading = fd.param("loading", (channels, factors))
    mean = fd.param("mean", (channels,))
    scale = fd.param("scale", (), positive)
    h = fd.latent("h", MultivariateNormal(jnp.zeros(factors), jnp.eye(factors)))
    fd.observe("x", Normal(loading @ h + mean, scale))


@fd.model(data={"x": "channel"}, q=fd.mean_field(fd.joint("z", "h")))
def factor_analyser_mixture(components: int, factors: int) -> None:
    """A component `z` picks the linear map that takes a standard Gaussian `h` to `x`; each channel has its own noise.

    With one component this is factor analysis. Data: an array of (samples, channels).
    """
    channels = fd.size("channel")
    weight = fd.param("weight", (components,), simplex)
    loading = fd.param("loading", (components, channels, factors))
    mean = fd.param("mean", (components, channels))
    scale = fd.param("scale", (channels,), positive)
    z = fd.latent("z", Categorical(weight))
    h = fd.latent("h", MultivariateNormal(jnp.zeros(factors), jnp.eye(factors)))
    fd.observe("x", Normal(loading[z] @ h + mean[z], scale))


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("h")))
def linear_dynamical_system(dimensions: int) -> None:
    """The hidden vector `h` moves by the matrix `dynamics` plus Gaussian `noise`; `x` is a noisy linear view of it.

    Data: an array of (samples, time, channels), or a list of (time, channels) arrays of any lengths.
    """
    channels, square = fd.size("channel"), (dimensions, dimensions)
    first = MultivariateNormal(
        fd.param("first_mean", (dimensions,)), fd.param("first_noise", square, positive_definite)
    )
    dynamics = fd.param("dynamics", square)
    noise = fd.param("noise", square, positive_definite)
    loading = fd.param("loading", (channels, dimensions))
    mean = fd.param("mean", (channels,))
    scale = fd.param("scale", (channels,), positive)
    with fd.plate("time"):
        h = fd.latent("h", first, then=lambda last: MultivariateNormal(dynamics @ last.h, noise))
        fd.observe("x", Normal(loading @ h + mean, scale))


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("z"), fd.chain("h")))
def switching_dynamical_system(states: int, dimensions: int) -> None:
    """A linear dynamical system in which a Markov chain `z` picks each step's `dynamics`, `drift` and `noise`.

    Q has one block for each of the two chains.
    Data: an array of (samples, time, channels), or a list of (time, channels) arrays of any lengths.
    """
    channels, square = fd.size("channel"), (dimensions, dimensions)
    start = fd.param("start", (states,), simplex)
    transition = fd.param("transition", (states, states), simplex)
    first = MultivariateNormal(
        fd.param("first_mean", (dimensions,)), fd.param("first_noise", square, positive_definite)
    )
    dynamics, drift = fd.param("dynamics", (states, *square)), fd.param("drift", (states, dimensions))
    noise = fd.param("noise", (states, *square), positive_definite)
    loading, mean = fd.param("loading", (channels, dimensions)), fd.param("mean", (channels,))
    scale = fd.param("scale", (channels,), positive)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        h = fd.latent("h", first, then=lambda last: MultivariateNormal(dynamics[z] @ last.h + drift[z], noise[z]))
        fd.observe("x", Normal(loading @ h + mean, scale))
