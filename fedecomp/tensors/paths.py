"""The order in which to contract tensors two at a time.

A *group* is a set of operands that have been contracted into one tensor. A few groups are ordered by dynamic
programming over all ways to split them in two. More are first joined greedily.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Up to this many groups the cheapest order is found.
_EXHAUSTIVE = 6
# Multiplications that a matrix product does in the time of one elementwise operation.
_MATRIX_SPEEDUP = 16

Dims = frozenset[str]
Group = frozenset[int]


class _Order(NamedTuple):
    cost: float
    joins: tuple[tuple[Group, Group], ...]


def _cost(a: Dims, b: Dims, kept: Dims, sizes: Mapping[str, int]) -> float:
    """The time to contract two tensors into one over `kept`, in elementwise operations."""

    def cells(dims: Dims) -> int:
        return math.prod(sizes[dim] for dim in dims)

    is_one_matrix_product = cells(a - b) > 1 and cells(b - a) > 1 and cells(a & b & kept) == 1
    if is_one_matrix_product:
        return cells(a | b) / _MATRIX_SPEEDUP + cells(kept) + (cells(a) + cells(b)) / 2
    return cells(a | b) + cells(kept)


@functools.lru_cache(maxsize=4096)
def cheapest_path(
    operands: tuple[Dims, ...], keep: Dims, shape: tuple[tuple[str, int], ...]
) -> Sequence[tuple[int, int]]:
    """The pairs to contract, by number. The operands are numbered from 0, and each result takes the next number."""
    sizes = dict(shape)
    numbers = {frozenset([i]): i for i in range(len(operands))}
    path: list[tuple[int, int]] = []

    @functools.cache
    def dims_of(group: Group) -> Dims:
        """The dimensions that remain when these operands have been contracted."""
        inside = frozenset().union(*(operands[i] for i in group))
        return inside & keep.union(*(dims for i, dims in enumerate(operands) if i not in group))

    def cost_of(a: Group, b: Group) -> float:
        return _cost(dims_of(a), dims_of(b), dims_of(a | b), sizes)

    def join(a: Group, b: Group) -> None:
        path.append((numbers.pop(a), numbers.pop(b)))
        numbers[a | b] = len(operands) + len(path) - 1

    @functools.cache
    def cheapest(groups: tuple[Group, ...]) -> _Order:
        orders = []
        for count in range(1, len(groups)):
            for second in itertools.combinations(groups[1:], count):
                first = tuple(group for group in groups if group not in second)
                left, right = cheapest(first), cheapest(second)
                last = frozenset().union(*first), frozenset().union(*second)
                orders.append(_Order(left.cost + right.cost + cost_of(*last), (*left.joins, *right.joins, last)))
        return min(orders, key=lambda order: order.cost, default=_Order(0, ()))

    while len(numbers) > _EXHAUSTIVE:
        join(*min(itertools.combinations(numbers, 2), key=lambda pair: cost_of(*pair)))
    for pair in cheapest(tuple(numbers)).joins:
        join(*pair)
    return path
