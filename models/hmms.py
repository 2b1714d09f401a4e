"""Hidden Markov models: one chain of hidden states for each sequence."""

from collections.abc import Sequence

from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import positive, simplex

import fedecomp as fd

from .emissions import gaussians


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("z")))
def gaussian_hmm(states: int, covariance: str = "diag") -> None:
    """The state `z` follows a Markov chain, and each step's vector `x` is drawn from its state's Gaussian.

    `covariance` is "diag", "full", "tied" or "spherical".
    Data: an array of (samples, time, channels), or a list of (time, channels) arrays of any lengths.
    """
    start = fd.param("start", (states,), simplex)
    transition = fd.param("transition", (states, states), simplex)
    emission = gaussians(states, covariance)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        fd.observe("x", emission(z))


@fd.model(
    data={"x": "time"},
    q=fd.mean_field(fd.chain("z")),
    categories=lambda categories: None if categories is None else {"x": categories},
)
def categorical_hmm(states: int, categories: Sequence[object] | None = None) -> None:
    """The state `z` follows a Markov chain, and each step's symbol `x` is drawn from its state's row of `emission`.

    `categories` may list the symbols in order.
    Data: an array of (samples, time) of integer codes or labels, a list of such sequences, or a list of strings.
    """
    start = fd.param("start", (states,), simplex)
    transition = fd.param("transition", (states, states), simplex)
    emission = fd.param("emission", (states, fd.size("x")), simplex)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        fd.observe("x", Categorical(emission[z]))


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("z", "component")))
def mixture_hmm(states: int, components: int) -> None:
    """A hidden Markov model in which each state `z` draws a `component` of its own mixture of diagonal Gaussians.

    Data: an array of (samples, time, channels), or a list of (time, channels) arrays of any lengths.
    """
    channels = fd.size("channel")
    start = fd.param("start", (states,), simplex)
    transition = fd.param("transition", (states, states), simplex)
    weight = fd.param("weight", (states, components), simplex)
    mean = fd.param("mean", (states, components, channels))
    scale = fd.param("scale", (states, components, channels), positive)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        component = fd.latent("component", Categorical(weight[z]))
        fd.observe("x", Normal(mean[z, component], scale[z, component]))


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("z")))
def autoregressive_hmm(states: int) -> None:
    """The state `z` follows a Markov chain and picks the linear rule that predicts `x` from the step before.

    The first `x` has a Gaussian of its own. Data: an array of (samples, time, channels), or a list of
    (time, channels) arrays of any lengths. No value may be missing, because each is a parent of the next.
    """
    channels = fd.size("channel")
    start = fd.param("start", (states,), simplex)
    transition = fd.param("transition", (states, states), simplex)
    first = Normal(fd.param("first_mean", (channels,)), fd.param("first_scale", (channels,), positive))
    dynamics = fd.param("dynamics", (states, channels, channels))
    offset = fd.param("offset", (states, channels))
    scale = fd.param("scale", (states, channels), positive)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(transition[last.z]))
        fd.observe("x", first, then=lambda last: Normal(dynamics[z] @ last.x + offset[z], scale[z]))


@fd.model(data={"x": "time channel", "u": "time input"}, q=fd.mean_field(fd.chain("z")))
def input_output_hmm(states: int) -> None:
    """Known inputs `u` push the chain `z` toward some states, and each state has its own regression of `x` on `u`.

    Data: a dict with "x" of (samples, time, channels) and "u" of (samples, time, inputs), or lists of such arrays.
    """
    channels, inputs = fd.size("channel"), fd.size("input")
    start = fd.param("start", (states,), simplex)
    logits = fd.param("logits", (states, states))
    push = fd.param("push", (states, inputs))
    slope = fd.param("slope", (states, channels, inputs))
    offset = fd.param("offset", (states, channels))
    scale = fd.param("scale", (states, channels), positive)
    with fd.plate("time"):
        u = fd.given("u")
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(logits=logits[last.z] + push @ u))
        fd.observe("x", Normal(slope[z] @ u + offset[z], scale[z]))
