"""`contract`: an einsum over named tensors, on which all expectations rest.

Unbuilt operands are dealt with first: a large `Exponential` by slabs, a `First` by a slice, and an `Index` by a gather.
The plain tensors that remain are multiplied two at a time in the cheapest order. Scatters come last.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from fedecomp.tensors.indexing import gather, positions_first, scatter
from fedecomp.tensors.named import Tensor, canonical, sizes_of
from fedecomp.tensors.operands import First, Index, Ones, Operand, sliced
from fedecomp.tensors.pairs import contract_pair
from fedecomp.tensors.paths import cheapest_path
from fedecomp.tensors.sharing import once
from fedecomp.tensors.slabs import Cut, Exponential

# Up to this many cells, a matrix product with one-hot rows beats a gather or a scatter.
_ONE_HOT_CELLS = 64


def contract(operands: Iterable[Operand], keep: Collection[str] = ()) -> Tensor:
    """Multiply the operands and sum out every dimension that is not in `keep`.

    The result has the lowest precision among the tensors. A dimension in `keep` that no operand has stays absent.
    """
    operands = list(operands)
    for operand in operands:
        if isinstance(operand, Exponential):
            return _in_slabs(operand, [other for other in operands if other is not operand], keep)
    for dim in {operand.dims[0] for operand in operands if isinstance(operand, First)}.difference(keep):
        operands = _at_first(operands, dim)

    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    indices = [operand for operand in operands if isinstance(operand, Index)]
    ones = [operand for operand in operands if isinstance(operand, Ones)]
    dtype = min((t.data.dtype for t in tensors), key=lambda dtype: dtype.itemsize, default=np.dtype(np.float64))

    # A product with an identity only renames a dimension. One that is kept gets its name back at the end.
    identities = {index.dim: index.codes for index in indices if isinstance(index.codes, str)}
    names_back = {plate: dim for dim, plate in identities.items() if dim in keep}
    tensors = [tensor.astype(dtype).rename(identities) for tensor in tensors]
    indices = [index for index in indices if index.dim not in identities]
    return _with_indices(tensors, indices, ones, {*keep, *names_back}, dtype).rename(names_back)


def _with_indices(
    tensors: list[Tensor], indices: list[Index], ones: list[Ones], keep: set[str], dtype: np.dtype
) -> Tensor:
    """Gather, contract, and scatter."""
    # A one-hot tensor that meets nothing sums to 1.
    indices = [index for index in indices if index.dim in keep or index.dim in sizes_of(tensors)]
    if math.prod(index.size for index in indices) <= _ONE_HOT_CELLS:
        tensors = tensors + [index.one_hot(dtype) for index in indices]
        indices = []
    codes = {index.dim: index.codes for index in indices if isinstance(index.codes, Tensor)}
    tensors = [gather(tensor, codes) for tensor in tensors] or [Tensor(jnp.ones((), dtype))]

    scattered = {index.dim: index.size for index in indices if index.dim in keep}
    positions = sizes_of(codes[dim] for dim in scattered)
    tensors = [positions_first(tensor, positions) for tensor in tensors]
    result = _in_pairs(tensors, keep | set(positions))

    # Where only ones range, a sum is a multiple, and a kept dimension is a broadcast.
    varying = sizes_of(tensors) | positions
    constant = {operand.dim: operand.size for operand in ones if operand.dim not in varying}
    result = result.scale(math.prod(size for dim, size in constant.items() if dim not in keep))
    if scattered:
        result = scatter(result, {dim: codes[dim] for dim in scattered}, scattered, keep)
    sizes = result.sizes | {dim: size for dim, size in constant.items() if dim in keep}
    if len(sizes) > len(result.dims):
        result = result.expand({dim: sizes[dim] for dim in canonical(sizes)})
    return result


def _in_pairs(tensors: Sequence[Tensor], keep: set[str]) -> Tensor:
    """Contract plain tensors. `pending` holds those still to be multiplied, under the numbers that the path uses."""
    pending = dict(enumerate(tensors))

    def needed(apart_from: int | None = None) -> set[str]:
        return keep.union(*(tensor.dims for i, tensor in pending.items() if i != apart_from))

    pending = {i: tensor.sum(set(tensor.dims) - needed(apart_from=i)) for i, tensor in pending.items()}
    sizes = sizes_of(pending.values())
    dims = tuple(frozenset(tensor.dims) for tensor in pending.values())
    path = cheapest_path(dims, frozenset(keep.intersection(sizes)), tuple(sizes.items()))
    for number, (i, j) in enumerate(path, len(tensors)):
        pair = pending.pop(i), pending.pop(j)
        kept = frozenset(needed().intersection(sizes_of(pair)))
        pending[number] = once(partial(contract_pair, *pair, kept), pair, kept)
    (result,) = pending.values()
    return result


def _without_ones(operands: Iterable[Operand], dim: str) -> list[Operand]:
    return [operand for operand in operands if not (isinstance(operand, Ones) and operand.dim == dim)]


def _in_slabs(exponential: Exponential, others: Sequence[Operand], keep: Collection[str]) -> Tensor:
    others = _without_ones(others, exponential.along)

    def partial_sum(slab: list[Tensor], cut: Cut) -> Tensor:
        return contract([*slab, *(sliced(operand, cut) for operand in others)], keep)

    return exponential.contracted(partial_sum, keep)


def _at_first(operands: list[Operand], dim: str) -> list[Operand]:
    """The operands at position 0 of `dim`, unless an identity needs all of it."""
    if any(isinstance(operand, Index) and operand.codes == dim for operand in operands):
        return operands
    return [sliced(operand, lambda tensor: tensor.at(dim, 0)) for operand in _without_ones(operands, dim)]
