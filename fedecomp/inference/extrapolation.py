"""Momentum: carrying numbers on in the direction of their last change."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from fedecomp.density.network import Network
from fedecomp.density.state import Posterior
from fedecomp.tensors import Array


def extrapolated(now: Array, before: Array, momentum: Array) -> jax.Array:
    """now + momentum * (now - before), but at least half and at most twice `now`, so that no count turns negative."""
    change = momentum.astype(now.dtype) * (now - before)
    ahead = jnp.clip(now + change, jnp.minimum(now / 2, now * 2), jnp.maximum(now / 2, now * 2))
    return jnp.where(jnp.isfinite(change), ahead, now)


def extrapolated_q(network: Network, now: Posterior, before: Posterior, momentum: Array) -> Posterior:
    """A start for the next sweep, from what the last two carried.

    It need not be a distribution, since the sweep replaces it. A block that only improves its own last factor does not
    replace it, and so is left as it is.
    """
    ahead = jax.tree.map(lambda a, b: extrapolated(a, b, momentum), now, before)
    kept = {name: belief for name, belief in now.continuous.items() if network.plan.continuous[name].iterative}
    return ahead | Posterior(kept)
