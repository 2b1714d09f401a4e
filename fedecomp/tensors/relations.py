"""Relations between the elements of a plate, as index maps: element t points at element target[t].

An element that points at none is a *root*. `last` is the map t -> t - 1, whose one root is the first step.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.named import Tensor, multiply
from fedecomp.tensors.operands import First


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IndexMap:
    """Any relation along the plate `dim`.

    Attributes:
        targets: Integers along `dim`, and along the samples if their shapes differ. They are negative at the roots.
    """

    dim: str = field(metadata={"static": True})
    targets: Tensor

    def roots(self, dtype: np.dtype) -> Tensor:
        """1 at the roots, and 0 elsewhere."""
        return self.targets.map(lambda target: target < 0).astype(dtype)

    def others(self, dtype: np.dtype) -> Tensor:
        """1 at the elements that have a target, and 0 at the roots."""
        return self.targets.map(lambda target: target >= 0).astype(dtype)

    def at_roots(self, tensor: Tensor) -> Tensor:
        """The tensor without what it holds at other elements."""
        return multiply([tensor, self.roots(tensor.data.dtype)])

    def read(self, tensor: Tensor) -> Tensor:
        """result[t] = tensor[target[t]]. A root keeps its own value, which is valid and gets no weight."""
        if self.dim not in tensor.dims:
            return tensor
        tensor, index = self._indexed(tensor)
        return tensor.map(lambda data: jnp.asarray(data)[index])

    def send(self, tensor: Tensor) -> Tensor:
        """The transpose of `read`: result[u] = the sum of tensor[t] over the elements t that point at u."""
        tensor, index = self._indexed(multiply([tensor, self.others(tensor.data.dtype)]))
        return tensor.map(lambda data: jnp.zeros_like(data).at[index].add(data))

    def _indexed(self, tensor: Tensor) -> tuple[Tensor, tuple[jax.Array, ...]]:
        """The tensor with the targets' dimensions first, and an index of each element's target in those."""
        sizes = self.targets.sizes
        index = list(jnp.indices(tuple(sizes.values()), sparse=True))
        axis = self.targets.dims.index(self.dim)
        index[axis] = jnp.where(self.targets.data < 0, index[axis], self.targets.data)
        return tensor.expand(sizes | tensor.sizes), tuple(index)


@dataclass(frozen=True)
class Shift:
    """The `IndexMap` t -> t - 1 over `size` elements, by slices in place of gathers and scatters."""

    dim: str
    size: int

    def roots(self, dtype: np.dtype) -> Tensor:
        return First((np.arange(self.size) == 0).astype(dtype), (self.dim,))

    def others(self, dtype: np.dtype) -> Tensor:
        return Tensor((np.arange(self.size) > 0).astype(dtype), (self.dim,))

    def at_roots(self, tensor: Tensor) -> Tensor:
        return tensor.at(self.dim, 0)

    def read(self, tensor: Tensor) -> Tensor:
        if self.dim not in tensor.dims:
            return tensor
        axis = tensor.dims.index(self.dim)
        first = lax.slice_in_dim(tensor.data, 0, 1, axis=axis)
        all_but_last = lax.slice_in_dim(tensor.data, 0, -1, axis=axis)
        return Tensor(lax.concatenate([first, all_but_last], axis), tensor.dims)

    def send(self, tensor: Tensor) -> Tensor:
        """The tensor must run along `dim`."""
        padding = [(-1, 1, 0) if dim == self.dim else (0, 0, 0) for dim in tensor.dims]
        return Tensor(lax.pad(tensor.data, tensor.data.dtype.type(0), padding), tensor.dims)


Relation = IndexMap | Shift
