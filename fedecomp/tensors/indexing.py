"""Products with one-hot tensors, as gathers and scatters.

`codes` maps a dimension to a tensor of integers that index it. The dimensions of those tensors, usually plates and
samples, are the *positions*.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.named import Tensor, canonical, sizes_of
from fedecomp.tensors.numerics import Array, materialised


def _positions(codes: Mapping[str, Tensor]) -> dict[str, int]:
    """The samples come first."""
    sizes = sizes_of(codes.values())
    return {dim: sizes[dim] for dim in reversed(canonical(sizes))}


def _indices(codes: Mapping[str, Tensor], table_dims: Collection[str]) -> dict[str, Array]:
    """By indexed dimension of a table, an index for each position. A position that the table has indexes itself."""
    positions = _positions(codes)
    ranges = {dim: Tensor(lax.iota(np.int32, size), (dim,)) for dim, size in positions.items() if dim in table_dims}
    return {dim: materialised(index.expand(positions).data) for dim, index in {**ranges, **codes}.items()}


def gather(tensor: Tensor, codes: Mapping[str, Tensor]) -> Tensor:
    """result[position] = tensor[codes[position]]. The positions come first, so that rows stay contiguous."""
    codes = {dim: index for dim, index in codes.items() if dim in tensor.dims}
    if not codes:
        return tensor
    indices = _indices(codes, tensor.dims)
    rest = [dim for dim in tensor.dims if dim not in indices]
    table = jnp.asarray(tensor.array([*indices, *rest]))
    rows = table.at[tuple(indices.values())].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return Tensor(rows, (*_positions(codes), *rest))


def scatter(tensor: Tensor, codes: Mapping[str, Tensor], sizes: Mapping[str, int], keep: Collection[str]) -> Tensor:
    """result[k] = the sum of tensor[position] where codes[position] = k. Positions in `keep` are not summed over.

    `sizes` are the lengths of the dimensions that the codes index.
    """
    positions, indices = _positions(codes), _indices(codes, keep)
    rest = {dim: size for dim, size in tensor.sizes.items() if dim not in positions}
    lengths = {**positions, **sizes}
    zeros = jnp.zeros([*(lengths[dim] for dim in indices), *rest.values()], tensor.data.dtype)
    rows = tensor.expand(positions | rest).data
    total = zeros.at[tuple(indices.values())].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)
    return Tensor(total, (*indices, *rest))


def positions_first(tensor: Tensor, positions: Collection[str]) -> Tensor:
    """A tensor that is about to be broadcast over scattered rows, laid out like them. One with all positions stays."""
    dims = tuple(sorted(tensor.dims, key=lambda dim: dim not in positions))
    if dims == tensor.dims or set(positions) <= set(dims):
        return tensor
    return Tensor(materialised(tensor.array(dims)), dims)
