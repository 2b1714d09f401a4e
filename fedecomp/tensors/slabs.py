"""An operand that is too large to build, and is contracted a slab at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.named import Tensor, lift, sizes_of
from fedecomp.tensors.numerics import unfused

_SLAB_CELLS = 2**19

# Takes one slab of a tensor.
Cut = Callable[[Tensor], Tensor]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Exponential:
    """exp(the sum of `logs`), left unbuilt, where the exponentials of the summands would leave the range of floats.

    The logs are added in their order. The sum is taken to be at most 0. Slabs are cut `along` one dimension.
    """

    logs: tuple[Tensor, ...]
    along: str = field(metadata={"static": True})

    def built(self) -> Tensor:
        whole = lift(lambda *logs: jnp.exp(jnp.minimum(functools.reduce(jnp.add, logs), 0)), *self.logs)
        return whole.map(unfused)

    def contracted(self, partial_sum: Callable[[list[Tensor], Cut], Tensor], keep: Collection[str]) -> Tensor:
        """A contraction with this operand, put together from those of its slabs.

        Args:
            partial_sum: Contracts one slab. It gets tensors whose product is that slab of this operand, and a function
                that cuts the same slab from any other tensor.
            keep: The dimensions of the result. If `along` is one, the slabs are set side by side, and else added.
        """
        sizes, along = sizes_of(self.logs), self.along
        length = sizes[along]
        width = max(1, _SLAB_CELLS * length // math.prod(sizes.values()))
        if width >= length:
            return partial_sum([self.built()], lambda tensor: tensor)

        def slab(begin: jax.Array) -> tuple[jax.Array, Tensor]:
            start = jnp.minimum(begin, length - width)  # The last slab overlaps the one before it.

            def cut(tensor: Tensor) -> Tensor:
                if along not in tensor.dims:
                    return tensor
                return tensor.map(lambda x: lax.dynamic_slice_in_dim(x, start, width, tensor.dims.index(along)))

            part = Exponential(tuple(map(cut, self.logs)), along).built()
            is_new = Tensor(start + np.arange(width) >= begin, (along,)).astype(part.data.dtype)
            return start, partial_sum([part] if along in keep else [part, is_new], cut)

        @jax.checkpoint  # A gradient builds each slab again, where it would otherwise store them all.
        def collect(total: jax.Array, begin: jax.Array) -> tuple[jax.Array, None]:
            start, part = slab(begin)
            if along in keep:
                return lax.dynamic_update_slice_in_dim(total, part.data, start, part.dims.index(along)), None
            return total + part.data, None

        _, one = jax.eval_shape(slab, 0)
        zeros = jnp.zeros([length if dim == along else n for dim, n in one.sizes.items()], one.data.dtype)
        total, _ = lax.scan(collect, zeros, np.arange(0, length, width))
        return Tensor(total, one.dims)
