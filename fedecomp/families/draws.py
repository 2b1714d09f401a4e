"""Drawing from any NumPyro distribution, also one whose `total_count` is a variable."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from fedecomp.families.densities import with_parts


def draw(distribution: Distribution, batch: tuple[int, ...], key: jax.Array) -> jax.Array:
    """One value with these batch axes."""
    return _drawable(distribution).expand(batch).sample(key)


def _drawable(distribution: Distribution) -> Distribution:
    """NumPyro needs a binomial's count to have an integer type, and a multinomial's to be a constant."""
    result = with_parts(distribution, _drawable)
    count = getattr(distribution, "total_count", None)
    if not isinstance(count, jax.core.Tracer):
        return result
    if isinstance(distribution, dist.MultinomialProbs | dist.MultinomialLogits | dist.DirichletMultinomial):
        vars(result)["sample"] = functools.partial(_draw_counts, distribution)
    elif isinstance(distribution, dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial):
        result.total_count = count.astype(int)
    return result


def _draw_counts(distribution: Distribution, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
    """Category by category, each a binomial draw from what is left of the count."""
    shape = distribution.shape(sample_shape)
    if isinstance(distribution, dist.DirichletMultinomial):
        key, other = jax.random.split(key)
        probabilities = dist.Dirichlet(distribution.concentration).expand(shape[:-1]).sample(other)
    else:
        probabilities = jnp.broadcast_to(distribution.probs, shape).astype(float)
    return jax.random.multinomial(key, jnp.broadcast_to(distribution.total_count, shape[:-1]), probabilities)
