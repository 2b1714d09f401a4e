"""The log density of any NumPyro distribution, made safe where the probability is zero.

NumPyro looks at a support only while validation is on, clamps probabilities of 0 and 1, and has NaN values or gradients
in impossible cells, which spread even under a weight of zero. Here a distribution and all those inside it are copied,
and each copy's `log_prob` gives LOG_ZERO, with no gradient, wherever a value is impossible.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from fedecomp.families.builtin import COUNTS_BY_LOGITS, LOG_SIGMOID, LOG_SIGMOID_NEGATED
from fedecomp.families.family import VALUE, Family, find_family
from fedecomp.tensors import LOG_ZERO, Array

CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
# Hurdles came with NumPyro 0.22.
ZERO_ADDING = (dist.discrete.ZeroInflatedProbs, getattr(dist.discrete, "HurdleProbs", dist.discrete.ZeroInflatedProbs))
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution, *ZERO_ADDING)


def components(distribution: Distribution) -> list[Distribution]:
    """The distributions that a wrapper or a mixture takes its values from; none for any other."""
    if isinstance(distribution, dist.MixtureSameFamily):
        return [distribution.component_distribution]
    if isinstance(distribution, dist.MixtureGeneral):
        return list(distribution.component_distributions)
    return [distribution.base_dist] if isinstance(distribution, _WRAPPERS) else []


def log_density(distribution: Distribution, value: Array) -> Array:
    """`distribution.log_prob(value)`, and minus infinity wherever the value is impossible."""
    result = _guarded(distribution).log_prob(value)
    return jnp.where(result < LOG_ZERO / 2, -jnp.inf, result)


def with_parts(distribution: Distribution, change: Callable[[Distribution], Distribution]) -> Distribution:
    """A copy in which `change` has replaced each distribution that this one holds, alone or in a list."""

    def changed(attribute: object) -> object:
        if type(attribute) is list or type(attribute) is tuple:
            return type(attribute)(map(changed, attribute))
        return change(attribute) if isinstance(attribute, dist.Distribution) else attribute

    result = copy.copy(distribution)
    vars(result).update({name: changed(attribute) for name, attribute in vars(distribution).items()})
    return result


def _guarded(distribution: Distribution) -> Distribution:
    """A copy with a safe `log_prob`."""
    if type(distribution) is dist.TransformedDistribution and len(distribution.transforms) > 1:
        # One transform at a time, so that each one's range is checked before it is inverted.
        inner = dist.TransformedDistribution(distribution.base_dist, distribution.transforms[:-1])
        distribution = copy.copy(distribution)
        distribution.base_dist, distribution.transforms = inner, distribution.transforms[-1:]
    plain = with_parts(distribution, _guarded)
    plain._validate_args = False
    guarded = copy.copy(plain)
    vars(guarded)["log_prob"] = functools.partial(_log_prob, plain)
    return guarded


def _log_prob(distribution: Distribution, value: Array) -> Array:
    if type(distribution) is dist.discrete.ZeroInflatedLogits:
        return _floored(_zero_inflated(distribution.gate_logits, distribution.base_dist.log_prob(value), value))
    support, event_shape = distribution.support, tuple(distribution.event_shape)
    # A wrapper leaves the support to its parts. A support with other event axes is not that of the whole value.
    unchecked = support is None or support is constraints.real or constraints.is_dependent(support)
    if unchecked or components(distribution) or support.event_dim != len(event_shape):
        return _floored(distribution.log_prob(value))
    value = jnp.asarray(value)
    inside = support(value)
    if found := _discrete_family(distribution):
        family, arguments = found
        result = _polynomial(family, arguments, value.astype(float), is_vector=bool(event_shape))
    else:
        result = distribution.log_prob(_moved_inside(support, value, inside, event_shape))
    return _floored(jnp.where(inside, result, LOG_ZERO))


def _zero_inflated(logits: Array, log_base: Array, value: Array) -> Array:
    """log(gate [value = 0] + (1 - gate) base). NumPyro's form subtracts the logits, which may be infinite."""
    rest = LOG_SIGMOID_NEGATED.apply(logits) + log_base
    return jnp.where(value == 0, jnp.logaddexp(LOG_SIGMOID.apply(logits), rest), rest)


def _floored(log: Array) -> Array:
    return jnp.where(log <= LOG_ZERO, LOG_ZERO, log)


def _moved_inside(support: Constraint, value: Array, inside: Array, event_shape: tuple[int, ...]) -> Array:
    """The value, with some point of the support in place of each draw that is not `inside`."""
    try:
        feasible = lax.stop_gradient(support.feasible_like(jnp.zeros(inside.shape + event_shape, value.dtype)))
    except NotImplementedError:
        return value
    kept = inside.reshape(inside.shape + (1,) * len(event_shape)) | ~jnp.isfinite(feasible)
    return jnp.where(kept, value, jnp.asarray(feasible, value.dtype))


def _discrete_family(distribution: Distribution) -> tuple[Family, dict[str, Array]] | None:
    if family := COUNTS_BY_LOGITS.get(type(distribution)):
        return family, {name: getattr(distribution, name) for name in family.arguments}
    return find_family(distribution) if distribution.support.is_discrete else None


def _polynomial(family: Family, arguments: Mapping[str, Array], value: Array, is_vector: bool) -> Array:
    """A discrete family's products at given numbers. A value is a scalar or, for counts, a vector."""
    operands: dict[str, Array] = {name: jnp.asarray(x, float) for name, x in arguments.items()}
    if is_vector:
        operands = {name: x if family.arguments[name] else x[..., None] for name, x in operands.items()}
    operands[VALUE] = value
    products = []
    for coefficient, statistics in family.products:
        factors = []
        for key, statistic in statistics.items():
            names = [key] if isinstance(key, str) else key
            factor = statistic.apply(*(operands[name] for name in names))
            factors.append(factor[..., None] if statistic.reduces else factor)
        product = math.prod(factors, start=jnp.asarray(coefficient))
        products.append(product.sum(-1) if is_vector else product)
    total = functools.reduce(jnp.add, products)
    if family.distribution not in CATEGORICAL:
        return total
    # A Categorical's products are a table over its states, in which the value is looked up.
    shape = jnp.broadcast_shapes(total.shape[:-1], value.shape)
    table = jnp.broadcast_to(total, (*shape, total.shape[-1]))
    return jnp.take_along_axis(table, jnp.broadcast_to(value, shape).astype(int)[..., None], -1, mode="clip")[..., 0]
