"""Triangular factors of many small matrices at once, along `%0, %1`. None of it calls LAPACK."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.inference.levels import MATRIX
from fedecomp.tensors import Tensor, canonical, sizes_of


class Rows(NamedTuple):
    """The sum of squares |matrix x - target|^2, with one row of each along `%0`."""

    matrix: Tensor
    target: Tensor


def _batch(*tensors: Tensor) -> dict[str, int]:
    sizes = sizes_of(tensors)
    return {dim: sizes[dim] for dim in canonical(sizes) if dim not in MATRIX}


def _index(size: int, axes_after: int) -> np.ndarray:
    return np.arange(size).reshape(-1, *[1] * axes_after)


@jax.jit(static_argnums=2)
def _reflected(matrix: Any, target: Any, count: int) -> tuple[Any, Any]:
    """Householder's reflections of (rows, columns, ...) and (rows, 1, ...), each onto the column's largest entry.

    That choice of the pivot row keeps light rows accurate beside rows that weigh many orders of magnitude more.
    """
    rows, columns = _index(len(matrix), matrix.ndim - 1), _index(matrix.shape[1], matrix.ndim - 2)

    def turn(rest: tuple[Any, Any], k: Any) -> Any:
        column = lax.dynamic_index_in_dim(rest[0], k, 1)
        norm = jnp.sqrt((column**2).sum(0))
        direction = column / jnp.where(norm == 0, 1, norm)
        is_pivot = (rows == jnp.abs(column).argmax(0)) & (norm != 0)
        cosine = jnp.where(is_pivot, direction, 0).sum(0)

        def reflect(array: Any) -> tuple[Any, Any]:
            row, pivot_row = (direction * array).sum(0), jnp.where(is_pivot, array, 0).sum(0)
            moved = array - direction * ((row + jnp.sign(cosine) * pivot_row) / (1 + jnp.abs(cosine)))
            return jnp.where(is_pivot, 0, moved), row

        (matrix, matrix_row), (target, target_row) = map(reflect, rest)
        return (jnp.where(columns == k, 0, matrix), target), (matrix_row, target_row)

    return lax.scan(turn, (matrix, target), np.arange(matrix.shape[1] - count, matrix.shape[1]), reverse=True)


def eliminate(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """Split a sum of squares into `count` rows that are lower triangular in the last `count` columns, and the rest.

    The rest has the other columns only. It has as many rows as before, some of which are now zero.
    """
    batch, own = _batch(*rows), _batch(rows.matrix)
    height, width = (rows.matrix.sizes[axis] for axis in MATRIX)
    target = rows.target.expand({"%0": height, "%1": 1} | batch).data
    rest, triangle = _reflected(rows.matrix.array([*MATRIX, *batch]), target, count)

    def named(matrix: Any, target: Any) -> Rows:
        matrix = matrix.reshape(*matrix.shape[:2], *own.values())
        return Rows(Tensor(matrix, (*MATRIX, *own)), Tensor(target[:, 0], ("%0", *batch)))

    return named(*triangle), named(rest[0][:, : width - count], rest[1])


def triangular_root(matrix: Tensor) -> Tensor:
    """The lower triangular T with T'T = matrix' matrix."""
    return eliminate(Rows(matrix, Tensor(np.zeros(()))), matrix.sizes["%1"])[0].matrix


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    """The vector or matrix x with lower x = right, by substitution."""
    batch = _batch(lower, right)
    matrix = lower.array([*MATRIX, *batch])
    shape = {axis: right.sizes.get(axis, 1) for axis in MATRIX} | batch

    def turn(rest: Any, k: Any) -> Any:
        column = lax.dynamic_index_in_dim(matrix, k, 1)
        solved = lax.dynamic_index_in_dim(rest, k, 0, False) / lax.dynamic_index_in_dim(column, k, 0, False)
        return rest - column * solved, solved

    solution = Tensor(lax.scan(turn, right.expand(shape).data, np.arange(len(matrix)))[1], tuple(shape))
    return solution if "%1" in right.dims else solution.at("%1", 0)


def cholesky(matrix: Tensor) -> Tensor:
    """The upper triangular U with U'U = matrix. NaN if that is not positive definite."""
    dims = (*MATRIX, *_batch(matrix))
    array = matrix.array(dims)
    index = _index(len(array), array.ndim - 2)

    def turn(rest: Any, k: Any) -> Any:
        row = lax.dynamic_index_in_dim(rest, k, 0, False)
        row = jnp.where(index >= k, row, 0) / jnp.sqrt(lax.dynamic_index_in_dim(row, k, 0))
        return rest - row * row[:, None], row

    return Tensor(lax.scan(turn, (array + array.swapaxes(0, 1)) / 2, np.arange(len(array)))[1], dims)
