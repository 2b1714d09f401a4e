"""Many small tensor operations as one compiled loop, which takes as long to compile for a thousand as for ten.

All numbers stand in one buffer of (rows, samples), with a row for each cell of each tensor. A `Circuit` is written with
`Cells`, which are tensors of row numbers: broadcasting and transposing those is NumPy's work, and compiles nothing.
Each operation appends rows, and notes which earlier rows they are computed from.

Operations of one kind that do not wait for one another are then joined, and cut into *tiles* of equally many rows.
The loop takes one tile in each turn: it gathers the tile's operands, applies its kind, and writes the rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.numerics import LOG_ZERO, Array, reciprocal, safe_log

# The most factors of a product, and the most terms of a sum or maximum, that one row is computed from.
FACTORS = 3
_TERMS = 4
# The rows that a tile may have, and how many rows take as long as a turn of the loop itself.
_WIDTHS = (8, 16, 32, 64, 128, 256)
_TURN = 12


def floored_exp(log: Array) -> jax.Array:
    """exp, which is 0 only where the logarithm holds LOG_ZERO. So what underflows can be told from a true zero."""
    return jnp.where(log < LOG_ZERO * 1e-12, 0, jnp.maximum(jnp.exp(log), 1e-300))


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "divide": lambda a, b: a * reciprocal(b),
    "exp": floored_exp,
    "exp of difference": lambda a, b: jnp.exp(a - b),
    "add log": lambda a, b: a + safe_log(b),
    "equal": lambda a, b: (a == b).astype(a.dtype),
}
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {"sum": lax.add, "max": lax.max}


class Cells(NamedTuple):
    """A tensor in the buffer: the row of each of its cells. `level` counts the operations in a row that lead to it."""

    rows: np.ndarray
    dims: tuple[str, ...] = ()
    level: int = 0

    def over(self, sizes: dict[str, int]) -> np.ndarray:
        """The rows, broadcast to these dimensions and flattened."""
        order = [self.dims.index(dim) for dim in sizes if dim in self.dims]
        shape = [size if dim in self.dims else 1 for dim, size in sizes.items()]
        result = np.empty(tuple(sizes.values()), np.int32)
        result[...] = self.rows.transpose(order).reshape(shape)
        return result.ravel()


def joint_sizes(operands: Sequence[Cells]) -> dict[str, int]:
    return {dim: size for cells in operands for dim, size in zip(cells.dims, cells.rows.shape, strict=True)}


class _Kind(NamedTuple):
    """An elementwise function of `factors` operands, or a reduction over `terms` products of as many."""

    name: str
    terms: int
    factors: int

    def __call__(self, operands: Sequence[Array]) -> Array:
        if self.name in _ELEMENTWISE:
            return _ELEMENTWISE[self.name](*operands)
        products = [functools.reduce(lax.mul, operands[term :: self.terms]) for term in range(self.terms)]
        return functools.reduce(_REDUCTIONS[self.name], products)


class _Operation(NamedTuple):
    """It computes the rows `results` from the rows `operands`, which are (factors * terms, results)."""

    kind: _Kind
    level: int
    operands: np.ndarray
    results: np.ndarray


class Circuit:
    """Row i of the buffer holds the number i, for i up to `largest`. The `inputs` follow, and then all results."""

    def __init__(self, inputs: int, largest: int = 1) -> None:
        self._numbers = largest + 1
        self._given = self._count = self._numbers + inputs
        self._operations: list[_Operation] = []

    def input(self, rows: np.ndarray, dims: Sequence[str] = ()) -> Cells:
        """The tensor whose cells are these of the inputs."""
        return Cells(np.asarray(rows + self._numbers), tuple(dims))

    def apply(self, name: str, *operands: Cells) -> Cells:
        """One of the elementwise functions."""
        sizes = joint_sizes(operands)
        rows = np.stack([cells.over(sizes) for cells in operands])
        level = 1 + max(cells.level for cells in operands)
        results = self._append(_Kind(name, 1, len(operands)), level, rows)
        return Cells(results.reshape(tuple(sizes.values())), tuple(sizes), level)

    def contract(self, operands: Sequence[Cells], keep: Collection[str], reduction: str = "sum") -> Cells:
        """The product of the operands, summed or maximised over every dimension that is not in `keep`."""
        while len(operands) > FACTORS:
            first = operands[:FACTORS]
            operands = [*operands[FACTORS:], self.contract(first, joint_sizes(first))]
        sizes = joint_sizes(operands)
        kept = {dim: size for dim, size in sizes.items() if dim in keep}
        gone = {dim: size for dim, size in sizes.items() if dim not in keep}
        level = max(cells.level for cells in operands)

        # (factors, terms, kept cells). Each round reduces a few terms to one.
        rows = np.stack([cells.over(gone | kept) for cells in operands])
        rows = rows.reshape(len(operands), math.prod(gone.values()), -1)
        while rows.shape[:2] != (1, 1):
            factors, count, width = rows.shape
            terms = count if count <= 2 else _TERMS
            if spare := -count % terms:
                filling = np.zeros_like(rows[:, :1]) if reduction == "sum" else rows[:, :1]
                rows = np.concatenate([rows, *[filling] * spare], 1)
            level += 1
            results = self._append(_Kind(reduction, terms, factors), level, rows.reshape(factors * terms, -1))
            rows = results.reshape(1, -1, width)
        return Cells(rows.reshape(tuple(kept.values())), tuple(kept), level)

    def add(self, operands: Sequence[Cells]) -> Cells:
        """The elementwise sum."""
        sizes = joint_sizes(operands)
        rows = np.stack([cells.over(sizes) for cells in operands]).reshape(len(operands), *sizes.values())
        return self.contract([Cells(rows, ("%summand", *sizes), max(cells.level for cells in operands))], sizes)

    def _append(self, kind: _Kind, level: int, operands: np.ndarray) -> np.ndarray:
        results = np.arange(self._count, self._count + operands.shape[1], dtype=np.int32)
        self._count += len(results)
        self._operations.append(_Operation(kind, level, operands, results))
        return results

    def _needed_for(self, outputs: Sequence[np.ndarray]) -> list[_Operation]:
        """What these rows depend on, with the operations of one level and kind joined, in the order of the levels."""
        is_needed = np.zeros(self._count, bool)
        is_needed[np.concatenate(outputs)] = True
        groups: dict[tuple[int, _Kind], list[_Operation]] = {}
        for operation in reversed(self._operations):
            needed = is_needed[operation.results]
            if needed.any():
                part = operation._replace(operands=operation.operands[:, needed], results=operation.results[needed])
                is_needed[part.operands] = True
                groups.setdefault((part.level, part.kind), []).append(part)
        return [
            _Operation(kind, level, np.hstack([p.operands for p in parts]), np.hstack([p.results for p in parts]))
            for (level, kind), parts in sorted(groups.items(), key=lambda group: group[0])
        ]

    def tiled(self, outputs: Sequence[np.ndarray]) -> Tiles:
        """The loop that computes each of these flat arrays of rows."""
        operations = self._needed_for(outputs)
        counts = np.array([len(operation.results) for operation in operations], int)
        width = min(_WIDTHS, key=lambda width: np.ceil(counts / width).sum() * (width + _TURN))
        kinds = sorted({operation.kind for operation in operations})

        # Rows are numbered anew, in the order in which they are computed.
        new_row = np.arange(self._count, dtype=np.int32)
        turns, indices = [], [np.zeros(0, np.int32)]
        row, index = self._given, 0
        for operation, count in zip(operations, counts.tolist(), strict=True):
            new_row[operation.results] = np.arange(row, row + count)
            arity = len(operation.operands)
            operands = np.zeros((arity, count + -count % width), np.int32)
            operands[:, :count] = new_row[operation.operands]
            indices.append(operands.reshape(arity, -1, width).swapaxes(0, 1).ravel())
            for start in range(0, count, width):
                turns.append((kinds.index(operation.kind), index + start * arity, row + start))
            row, index = row + count, index + operands.size
        wanted = [new_row[rows] for rows in outputs]
        return Tiles(kinds, width, self._numbers, row, np.array(turns, np.int32), np.concatenate(indices), wanted)


class Tiles(NamedTuple):
    """A circuit that is ready to run.

    Attributes:
        numbers, rows: How many rows of the buffer hold whole numbers, and how many it has in all.
        turns: (tiles, 3): a tile's kind, the place of its operands in `indices`, and its first row. What a tile writes
            beyond its own rows is overwritten by the next.
        indices: The rows that are gathered: for each tile (operands, width), end to end.
    """

    kinds: list[_Kind]
    width: int
    numbers: int
    rows: int
    turns: np.ndarray
    indices: np.ndarray
    outputs: list[np.ndarray]

    def run(self, inputs: Array) -> tuple[list[jax.Array], jax.Array]:
        """From (inputs, samples) to the outputs, each (rows, samples), and the whole buffer."""
        samples, indices = inputs.shape[1], jnp.asarray(self.indices)
        numbers = lax.broadcasted_iota(inputs.dtype, (self.numbers, samples), 0)
        buffer = jnp.zeros((self.rows + self.width, samples), inputs.dtype)
        buffer = lax.dynamic_update_slice(buffer, jnp.concatenate([numbers, inputs]), (0, 0))

        def tile(kind: _Kind, buffer: Array, start: Array) -> Array:
            arity = kind.terms * kind.factors
            rows = lax.dynamic_slice_in_dim(indices, start, arity * self.width, allow_negative_indices=False)
            return kind([take_rows(buffer, part) for part in lax.split(rows, [self.width] * arity)])

        def turn(buffer: jax.Array, entry: jax.Array) -> tuple[jax.Array, None]:
            kind, start, first_row = entry
            rows = lax.switch(kind, [functools.partial(tile, kind) for kind in self.kinds], buffer, start)
            return lax.dynamic_update_slice_in_dim(buffer, rows, first_row, 0, allow_negative_indices=False), None

        if self.kinds:
            buffer, _ = lax.scan(turn, buffer, jnp.asarray(self.turns))
        return [take_rows(buffer, rows) for rows in self.outputs], buffer


def take_rows(array: Array, rows: Array) -> jax.Array:
    """`array[rows]`, for rows that are known to exist."""
    numbers = lax.GatherDimensionNumbers(tuple(range(rows.ndim, rows.ndim + array.ndim - 1)), (0,), (0,))
    return lax.gather(array, rows[..., None], numbers, (1, *array.shape[1:]), mode="promise_in_bounds")
