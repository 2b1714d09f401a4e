"""Unconstrained coordinates around a parameter's current value."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from numpyro.distributions import biject_to, constraints

from fedecomp.density.nodes import unconstrained_shape
from fedecomp.graph.structure import Variable


def free_shape(variable: Variable) -> tuple[int, ...]:
    return variable.shape if variable.support is constraints.simplex else unconstrained_shape(variable)


def moved(variable: Variable, value: Any, step: Any) -> Any:
    """The value after a step in its coordinates: logits for probabilities, logarithms for positive numbers."""
    support = variable.support
    if support is constraints.simplex:
        weights = value * jnp.exp(step)
        return weights / weights.sum(-1, keepdims=True)
    if support is constraints.positive or support is constraints.nonnegative:
        return value * jnp.exp(step)
    transform = biject_to(support)
    result = transform(transform.inv(value) + step)
    return result if variable.mask is None else jnp.where(variable.mask, result, 0)
