"""Mixtures: one hidden class for each sample."""

from collections.abc import Sequence

import jax.numpy as jnp
from numpyro.distributions import Categorical, Gamma, MultivariateNormal, Normal
from numpyro.distributions.constraints import positive, positive_definite, simplex

import fedecomp as fd

from .emissions import gaussians


@fd.model(data={"x": "channel"})
def gaussian_mixture(components: int, covariance: str = "diag") -> None:
    """A component `z` is drawn by `weight`, and the vector `x` from that component's Gaussian.

    `covariance` is "diag", "full", "tied" (one matrix for all components) or "spherical" (one deviation for each).
    Data: an array of (samples, channels).
    """
    weight = fd.param("weight", (components,), simplex)
    emission = gaussians(components, covariance)
    z = fd.latent("z", Categorical(weight))
    fd.observe("x", emission(z))


@fd.model(data={"x": "channel"}, q=fd.mean_field(fd.posterior("weight", "mean", "precision")))
def bayesian_gaussian_mixture(components: int) -> None:
    """A full-covariance Gaussian mixture with a posterior over every parameter (variational Bayes).

    The priors are the weak defaults, scaled to the data. `history[-1]` bounds -log evidence, so it can compare sizes.
    Data: an array of (samples, channels).
    """
    channels = fd.size("channel")
    weight = fd.param("weight", (components,), simplex)
    mean = fd.param("mean", (components, channels))
    precision = fd.param("precision", (components, channels, channels), positive_definite)
    z = fd.latent("z", Categorical(weight))
    fd.observe("x", MultivariateNormal(mean[z], precision_matrix=precision[z]))


@fd.model(data={"x": "channel"}, q=fd.mean_field(fd.joint("z", "u")))
def student_t_mixture(components: int, degrees: float = 4.0) -> None:
    """A mixture that tolerates outliers: each sample draws a factor `u` that multiplies its component's precision.

    With `u` integrated out, a component is a multivariate Student t with `degrees` degrees of freedom and a diagonal
    scale. Data: an array of (samples, channels).
    """
    channels = fd.size("channel")
    weight = fd.param("weight", (components,), simplex)
    mean = fd.param("mean", (components, channels))
    scale = fd.param("scale", (components, channels), positive)
    z = fd.latent("z", Categorical(weight))
    u = fd.latent("u", Gamma(degrees / 2, degrees / 2))
    fd.observe("x", Normal(mean[z], scale[z] / jnp.sqrt(u)))


@fd.model(data={"x": "item"}, categories=lambda categories: None if categories is None else {"x": categories})
def latent_class(classes: int, categories: Sequence[object] | None = None) -> None:
    """A class `z` is drawn by `weight`, and then each item's answer independently, by that class's table.

    Data: an array or table of (samples, items) of integer codes or labels. All items share one set of categories,
    which `categories` may list in order.
    """
    weight = fd.param("weight", (classes,), simplex)
    answers = fd.param("answers", (classes, fd.size("item"), fd.size("x")), simplex)
    z = fd.latent("z", Categorical(weight))
    fd.observe("x", Categorical(answers[z]))
