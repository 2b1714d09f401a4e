"""The contraction of two tensors, in the form that XLA runs fastest.

A dimension that both have is *summed*, or if it is kept, a *batch* dimension. Those of one alone are its *rows* or
*columns*. The choice is between a batched matrix product and an elementwise product that is then summed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import lax

from fedecomp.tensors.named import UNROLLED, Tensor, add, either, is_plate, multiply
from fedecomp.tensors.numerics import Array, materialised, stored, unfused

# From this many cells, a product is cut into stretches before it is summed, and into at most this many.
_STRETCHED_CELLS = 2**14
_STRETCHES = 4
# From this many cells, an operand of a matrix product is stored before its axes are joined.
_STORED_CELLS = 2**13
# From this size, a table's matrix times a vector is a matrix product, since a Hessian multiplies it by many vectors.
_LARGE_MATRIX = 24


def contract_pair(a: Tensor, b: Tensor, keep: Collection[str]) -> Tensor:
    """The product, summed over the dimensions that both have and that are not in `keep`."""
    large, small = (b, a) if a.data.size < b.data.size else (a, b)
    summed = [dim for dim in large.dims if dim in small.dims and dim not in keep]
    batch = [dim for dim in large.dims if dim in small.dims and dim in keep]
    if _cells(large, summed) != 1 and _suits_matrix_product(large, small, batch, summed):
        return _matrix_product(large, small, batch, summed)
    return _summed_product(large, small, summed)


def _cells(tensor: Tensor, dims: Sequence[str]) -> int:
    return math.prod(tensor.sizes[dim] for dim in dims)


def _own_dims(tensor: Tensor, other: Tensor) -> list[str]:
    return [dim for dim in tensor.dims if dim not in other.dims]


def _layout(tensor: Tensor) -> list[str]:
    """The dimensions that matter in memory, from the outermost to the innermost."""
    return [dim for dim, size in tensor.sizes.items() if size > 1]


def _suits_matrix_product(large: Tensor, small: Tensor, batch: Sequence[str], summed: Sequence[str]) -> bool:
    """A batch of small products is faster as one vectorised loop, unless the batch already leads the layout.

    So is a product with a vector that sums over the middle of the layout, which a matrix product would transpose.
    """
    rows, columns = _cells(large, _own_dims(large, small)), _cells(small, _own_dims(small, large))
    if _cells(large, batch) == 1:
        layout = _layout(large)
        return columns > 1 or layout[0] in summed or layout[-1] in summed
    if large.dims[: len(batch)] == tuple(batch):
        return True
    inner = _cells(large, summed)
    is_table = not any(map(is_plate, large.dims))
    if is_table and min(rows, inner) >= _LARGE_MATRIX:
        return True
    return min(rows, columns) >= 4 and inner >= 8


def _matrix_product(large: Tensor, small: Tensor, batch: Sequence[str], summed: Sequence[str]) -> Tensor:
    """The large operand is never transposed: it goes left if its innermost dimension is summed, and else right."""

    def ends_summed(tensor: Tensor) -> bool:
        return _layout(tensor)[-1] in summed

    left, right = (large, small) if ends_summed(large) else (small, large)
    rows, columns = _own_dims(left, right), _own_dims(right, left)
    is_batched = _cells(large, batch) > 1

    def matrix(tensor: Tensor, first: Sequence[str], second: Sequence[str]) -> Array:
        """([batch,] first, second)."""
        groups = [batch, first, second] if is_batched else [first, second]
        array, shape = tensor.array([*batch, *first, *second]), [_cells(tensor, group) for group in groups]
        joins_axes = len(_layout(tensor)) > sum(size > 1 for size in shape)
        if joins_axes and array.size >= _STORED_CELLS:
            # XLA would compute it in the joined shape, and find each broadcast operand's index by a division.
            array = stored(array)
        return lax.reshape(array, shape)

    left_matrix = matrix(left, rows, summed)
    if not ends_summed(left):
        left_matrix = materialised(left_matrix)
    if ends_summed(right):
        right_matrix = matrix(right, columns, summed)
        right_axis = right_matrix.ndim - 1
    else:
        right_matrix = matrix(right, summed, columns)
        right_axis = right_matrix.ndim - 2

    summed_axes = [left_matrix.ndim - 1], [right_axis]
    batch_axes = ([0], [0]) if is_batched else ([], [])
    product = lax.dot_general(left_matrix, right_matrix, (summed_axes, batch_axes), precision="highest")
    dims = (*batch, *rows, *columns) if is_batched else (*rows, *columns, *batch)
    sizes = large.sizes | small.sizes
    return Tensor(lax.reshape(product, [sizes[dim] for dim in dims]), dims)


def written_out(a: Tensor, b: Tensor, dim: str) -> Tensor:
    """The product summed over a short dimension, as one elementwise loop."""

    def by_summand(a: Tensor, b: Tensor) -> Tensor:
        return add(multiply([a.at(dim, i), b.at(dim, i)]) for i in range(a.sizes[dim])).map(materialised)

    return either(by_summand, lambda a, b: multiply([a, b]).sum([dim]), a, b)


def _summed_product(large: Tensor, small: Tensor, summed: Sequence[str]) -> Tensor:
    """Without a matrix product. A short dimension is written out, so that the whole product is never built."""
    columns = _own_dims(small, large)

    def plain(a: Tensor, b: Tensor) -> Tensor:
        return multiply([a, b]).sum(summed)

    def by_column(a: Tensor, b: Tensor) -> Tensor:
        (dim,) = columns
        results = [plain(a, b.at(dim, i)) for i in range(b.sizes[dim])]
        return Tensor(jnp.stack([result.data for result in results]), (dim, *results[0].dims))

    def by_stretch(a: Tensor, b: Tensor) -> Tensor:
        """XLA reduces a product slowly. Adding a few stretches of it in one vectorised loop leaves little to reduce."""
        dim = summed[0]
        size = a.sizes[dim]
        length = size // max(count for count in range(1, _STRETCHES + 1) if size % count == 0)
        stretches = [multiply(t.between(dim, i, i + length) for t in (a, b)) for i in range(0, size, length)]
        return add(stretches).map(unfused).sum(summed)

    if not summed:
        return plain(large, small)
    if len(summed) == 1 and _cells(large, summed) <= UNROLLED:
        return written_out(large, small, *summed)
    if len(columns) == 1 and _cells(small, columns) <= UNROLLED:
        return by_column(large, small)
    if large.data.size >= _STRETCHED_CELLS:
        return either(by_stretch, plain, large, small)
    return plain(large, small)
