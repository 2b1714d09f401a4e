"""The order in which to contract tensors two at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

# Up to this many operands the cheapest order is found; more are first joined greedily.
_EXHAUSTIVE = 6
# Multiplications that a matrix product does in the time of one elementwise operation.
_MATRIX_SPEEDUP = 16

Dims = frozenset[str]


def _cost(a: Dims, b: Dims, kept: Dims, sizes: Mapping[str, int]) -> float:
    def cells(dims: Dims) -> int:
        return math.prod(sizes[dim] for dim in dims)

    if cells(a - b) > 1 and cells(b - a) > 1 and cells(a & b & kept) == 1:
        return cells(a | b) / _MATRIX_SPEEDUP + cells(kept) + (cells(a) + cells(b)) / 2
    return cells(a | b) + cells(kept)


@functools.lru_cache(maxsize=4096)
def cheapest_path(
    operands: tuple[Dims, ...], keep: Dims, shape: tuple[tuple[str, int], ...]
) -> Sequence[tuple[int, int]]:
    """Pairs of positions to contract. Each result takes the next free position."""
    sizes = dict(shape)
    path: list[tuple[int, int]] = []

    @functools.cache
    def left(group: frozenset[int]) -> Dims:
        """The dimensions that remain when these operands have been contracted."""
        inside = frozenset().union(*(operands[i] for i in group))
        return inside & keep.union(*(dims for i, dims in enumerate(operands) if i not in group))

    def join(a: frozenset[int], b: frozenset[int]) -> float:
        return _cost(left(a), left(b), left(a | b), sizes)

    groups = {frozenset([i]): i for i in range(len(operands))}

    def record(a: frozenset[int], b: frozenset[int]) -> None:
        path.append((groups.pop(a), groups.pop(b)))
        groups[a | b] = len(operands) + len(path) - 1

    while len(groups) > _EXHAUSTIVE:
        record(*min(itertools.combinations(groups, 2), key=lambda pair: join(*pair)))

    @functools.cache
    def best(members: tuple[frozenset[int], ...]) -> tuple[float, tuple[tuple[frozenset[int], frozenset[int]], ...]]:
        options = []
        for count in range(1, len(members)):
            for second in itertools.combinations(members[1:], count):
                first = tuple(member for member in members if member not in second)
                pair = frozenset().union(*first), frozenset().union(*second)
                options.append(
                    (best(first)[0] + best(second)[0] + join(*pair), (*best(first)[1], *best(second)[1], pair))
                )
        return min(options, key=lambda option: option[0], default=(0, ()))

    for pair in best(tuple(groups))[1]:
        record(*pair)
    return path
