"""Sums of products of named tensors, lowered to matrix products, gathers and, last, scatters."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.named import UNROLLED, Tensor, add, canonical, either, is_plate, lift, multiply, sizes_of
from fedecomp.tensors.numerics import materialised
from fedecomp.tensors.paths import cheapest_path
from fedecomp.tensors.sharing import once
from fedecomp.tensors.slabs import Cut, Exponential

# Up to this many cells, a matrix product with one-hot rows beats a gather or a scatter.
_ONE_HOT_CELLS = 64
# From this many cells, a product is summed in up to this many stretches.
_FOLDED_CELLS, _STRETCHES = 2**14, 4
# From this size, a table's matrix times a vector is a matrix product, since a Hessian multiplies it by many vectors.
_LARGE_MATRIX = 24


@dataclass(frozen=True, eq=False)
class Index:
    """The one-hot tensor of `codes` along `dim`, left unbuilt. If `codes` names a dimension, it is the identity."""

    dim: str
    size: int
    codes: Tensor | str

    def one_hot(self, dtype: np.dtype) -> Tensor:
        assert isinstance(self.codes, Tensor)
        states = Tensor(lax.iota(self.codes.data.dtype, self.size), (self.dim,))
        return lift(lax.eq, states, self.codes).astype(dtype)


@dataclass(frozen=True)
class Ones:
    """Makes a product range over `dim` even if no factor of it varies there."""

    dim: str
    size: int


class First(Tensor):
    """A mask that is 1 at the start of its only dimension and else 0. Where that is summed over, it is a slice."""


Operand = Tensor | Index | Ones | Exponential


def contract(operands: Iterable[Operand], keep: Collection[str] = ()) -> Tensor:
    """Multiply the operands and sum out every dimension that is not in `keep`."""
    operands = list(operands)
    if unbuilt := next((o for o in operands if isinstance(o, Exponential)), None):
        return _in_slabs(unbuilt, [o for o in operands if o is not unbuilt], keep)
    for dim in {o.dims[0] for o in operands if isinstance(o, First)}.difference(keep):
        operands = _at_first(operands, dim)
    tensors = [o for o in operands if isinstance(o, Tensor)]
    dtype = min((t.data.dtype for t in tensors), key=lambda d: d.itemsize, default=np.dtype(np.float64))
    indices = [o for o in operands if isinstance(o, Index)]
    identities = {i.dim: i.codes for i in indices if isinstance(i.codes, str)}
    restore = {plate: dim for dim, plate in identities.items() if dim in keep}
    wanted = {*keep, *restore}
    tensors = [t.astype(dtype).rename(identities) for t in tensors]

    indices = [i for i in indices if i.dim not in identities and (i.dim in wanted or i.dim in sizes_of(tensors))]
    if math.prod(i.size for i in indices) <= _ONE_HOT_CELLS:
        tensors, indices = tensors + [i.one_hot(dtype) for i in indices], []
    codes = {i.dim: i.codes for i in indices if isinstance(i.codes, Tensor)}
    tensors = [gather(t, codes) for t in tensors] or [Tensor(jnp.ones((), dtype))]
    scattered = {i.dim: i.size for i in indices if i.dim in wanted}
    positions = sizes_of(codes[d] for d in scattered)
    tensors = [_as_rows(tensor, positions) for tensor in tensors]

    absent = {o.dim: o.size for o in operands if isinstance(o, Ones) and o.dim not in sizes_of(tensors) | positions}
    result = _reduce(tensors, wanted | set(positions))
    result = result.scale(math.prod(size for dim, size in absent.items() if dim not in wanted))
    if scattered:
        result = _scatter(result, {d: codes[d] for d in scattered}, scattered, wanted)
    sizes = result.sizes | {dim: size for dim, size in absent.items() if dim in wanted}
    if len(sizes) > len(result.dims):
        result = result.expand({d: sizes[d] for d in canonical(sizes)})
    return result.rename(restore)


def _in_slabs(unbuilt: Exponential, others: Sequence[Operand], keep: Collection[str]) -> Tensor:
    others = [o for o in others if not (isinstance(o, Ones) and o.dim == unbuilt.along)]

    def partial_sum(slab: list[Tensor], cut: Cut) -> Tensor:
        def sliced(operand: Operand) -> Operand:
            if isinstance(operand, Index) and isinstance(operand.codes, Tensor):
                return Index(operand.dim, operand.size, cut(operand.codes))
            if isinstance(operand, Exponential):
                return Exponential(tuple(map(cut, operand.logs)), operand.along)
            return cut(operand) if isinstance(operand, Tensor) else operand

        return contract([*slab, *map(sliced, others)], keep)

    return unbuilt.contracted(partial_sum, keep)


def _at_first(operands: list[Operand], dim: str) -> list[Operand]:
    def sliced(operand: Operand) -> Operand:
        if isinstance(operand, Index) and isinstance(operand.codes, Tensor):
            return Index(operand.dim, operand.size, operand.codes.at(dim, 0))
        return operand.at(dim, 0) if isinstance(operand, Tensor) else operand

    if any(isinstance(o, Index) and o.codes == dim for o in operands):
        return operands
    return [sliced(o) for o in operands if not (isinstance(o, Ones) and o.dim == dim)]


def _coordinates(codes: Mapping[str, Tensor], along: Collection[str]) -> tuple[dict[str, int], dict[str, Tensor]]:
    """The positions that the codes stand at, samples first, and an index for each code and each of `along`."""
    sizes = sizes_of(codes.values())
    positions = {d: sizes[d] for d in reversed(canonical(sizes))}
    ranges = {d: Tensor(lax.iota(np.int32, size), (d,)) for d, size in positions.items() if d in along}
    return positions, {dim: index.expand(positions).map(materialised) for dim, index in {**ranges, **codes}.items()}


def gather(tensor: Tensor, codes: Mapping[str, Tensor]) -> Tensor:
    """Read `tensor` at the codes of those dimensions that it has. Rows stay contiguous, so positions come first."""
    codes = {dim: index for dim, index in codes.items() if dim in tensor.dims}
    if not codes:
        return tensor
    positions, indices = _coordinates(codes, tensor.dims)
    rest = [d for d in tensor.dims if d not in indices]
    table = jnp.asarray(tensor.array([*indices, *rest]))
    rows = table.at[tuple(i.data for i in indices.values())].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return Tensor(rows, (*positions, *rest))


def _as_rows(tensor: Tensor, positions: Collection[str]) -> Tensor:
    """A small tensor that is about to be spread over scattered rows, laid out like them."""
    dims = tuple(sorted(tensor.dims, key=lambda dim: dim not in positions))
    if dims == tensor.dims or set(positions) <= set(dims):
        return tensor
    return Tensor(materialised(tensor.array(dims)), dims)


def _scatter(tensor: Tensor, codes: Mapping[str, Tensor], sizes: Mapping[str, int], keep: Collection[str]) -> Tensor:
    positions, indices = _coordinates(codes, keep)
    rest = {d: size for d, size in tensor.sizes.items() if d not in positions}
    shape = [*({**positions, **sizes}[d] for d in indices), *rest.values()]
    cells = jnp.zeros(shape, tensor.data.dtype).at[tuple(i.data for i in indices.values())]
    total = cells.add(tensor.expand(positions | rest).data, mode="promise_in_bounds", wrap_negative_indices=False)
    return Tensor(total, (*indices, *rest))


def _reduce(tensors: Sequence[Tensor], keep: set[str]) -> Tensor:
    pending = dict(enumerate(tensors))

    def needed(*without: int) -> set[str]:
        return keep.union(*(t.dims for i, t in pending.items() if i not in without))

    pending = {i: tensor.sum(set(tensor.dims) - needed(i)) for i, tensor in pending.items()}
    sizes = sizes_of(pending.values())
    path = cheapest_path(
        tuple(frozenset(t.dims) for t in pending.values()), frozenset(keep & set(sizes)), tuple(sizes.items())
    )
    for position, (i, j) in enumerate(path, len(tensors)):
        pair, kept = (pending.pop(i), pending.pop(j)), needed()
        pending[position] = once(partial(_pair, *pair, kept), pair, frozenset(kept.intersection(sizes_of(pair))))
    return pending.popitem()[1]


def _pair(a: Tensor, b: Tensor, keep: set[str]) -> Tensor:
    if a.data.size < b.data.size:
        a, b = b, a
    summed = [d for d in a.dims if d in b.dims and d not in keep]
    batch = [d for d in a.dims if d in b.dims and d in keep]
    if math.prod(a.sizes[d] for d in summed) == 1 or not _suits_dot(a, b, batch, summed):
        return _summed_product(a, b, summed)
    rows, columns = ([d for d in t.dims if d not in summed + batch] for t in (a, b))
    sizes = a.sizes | b.sizes

    def ends_summed(tensor: Tensor) -> bool:
        return [d for d in tensor.dims if sizes[d] > 1][-1] in summed

    # The larger operand is never transposed: it goes left if its rows are what is summed, and else right.
    if not ends_summed(a):
        a, b, rows, columns = b, a, columns, rows

    batched = math.prod(sizes[d] for d in batch) > 1

    def matrix(tensor: Tensor, *groups: Sequence[str]) -> Any:
        dims = [*batch, *(d for group in groups for d in group)]
        shape = [math.prod(sizes[d] for d in group) for group in (*[batch] * batched, *groups)]
        data = lax.reshape(tensor.array(dims), shape)
        return data if ends_summed(tensor) or tensor is b else materialised(data)

    across = ends_summed(b)
    left, right = matrix(a, rows, summed), matrix(b, *((columns, summed) if across else (summed, columns)))
    lead = list(range(left.ndim - 2))
    data = lax.dot_general(left, right, (([len(lead) + 1], [len(lead) + across]), (lead, lead)), precision="highest")
    dims = (*batch, *rows, *columns) if batched else (*rows, *columns, *batch)
    return Tensor(lax.reshape(data, [sizes[d] for d in dims]), dims)


def _summed_product(a: Tensor, b: Tensor, summed: Sequence[str]) -> Tensor:
    """Without a matrix product. A short dimension is written out, so that the whole product is never built."""
    own = [d for d in b.dims if d not in a.dims]

    def plain(a: Tensor, b: Tensor) -> Tensor:
        return multiply([a, b]).sum(summed)

    def by_summand(a: Tensor, b: Tensor) -> Tensor:
        (dim,) = summed
        return add(multiply([a.at(dim, i), b.at(dim, i)]) for i in range(a.sizes[dim])).map(materialised)

    def folded(a: Tensor, b: Tensor) -> Tensor:
        """XLA reduces a product slowly. Adding a few stretches of it in one vectorised loop leaves little to reduce."""
        dim = summed[0]
        size = a.sizes[dim]
        step = size // max(parts for parts in range(1, _STRETCHES + 1) if size % parts == 0)
        stretches = (multiply(t.between(dim, i, i + step) for t in (a, b)) for i in range(0, size, step))
        # A selection is the one step that XLA does not take into the reduction.
        return add(stretches).map(lambda x: jnp.where(x == 0, 0, x)).sum(summed)

    def by_row(a: Tensor, b: Tensor) -> Tensor:
        rows = [plain(a, b.at(own[0], i)) for i in range(b.sizes[own[0]])]
        return Tensor(jnp.stack([row.data for row in rows]), (*own, *rows[0].dims))

    if len(summed) == 1 and a.sizes[summed[0]] <= UNROLLED:
        return either(by_summand, plain, a, b)
    if summed and len(own) == 1 and b.sizes[own[0]] <= UNROLLED:
        return by_row(a, b)
    return either(folded, plain, a, b) if summed and a.data.size >= _FOLDED_CELLS else plain(a, b)


def _suits_dot(a: Tensor, b: Tensor, batch: Sequence[str], summed: Sequence[str]) -> bool:
    """A batch of small products is faster as one vectorised loop, unless the batch already leads the layout.

    So is a product with a vector that sums over the middle of the layout, which a matrix product would transpose.
    """
    rows, columns = (math.prod(size for d, size in s.sizes.items() if d not in t.dims) for s, t in ((a, b), (b, a)))
    if math.prod(a.sizes[d] for d in batch) == 1:
        long = [d for d in a.dims if a.sizes[d] > 1]
        return columns > 1 or long[0] in summed or long[-1] in summed
    if a.dims[: len(batch)] == tuple(batch):
        return True
    inner = math.prod(a.sizes[d] for d in summed)
    if not any(map(is_plate, a.dims)) and min(rows, inner) >= _LARGE_MATRIX:
        return True
    return min(rows, columns) >= 4 and inner >= 8
