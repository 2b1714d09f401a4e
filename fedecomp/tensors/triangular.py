"""Triangular factors of many small matrices at once, along `%0, %1`.

Small matrices are factorised by arithmetic that runs along the batch, and wide ones by LAPACK, one at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from fedecomp.tensors.linear import MATRIX
from fedecomp.tensors.named import Tensor, canonical, sizes_of
from fedecomp.tensors.numerics import Array

# Matrices with more columns than this go to LAPACK.
_WIDE = 32


class Rows(NamedTuple):
    """The sum of squares |matrix x - target|^2, with one row of each along `%0`."""

    matrix: Tensor
    target: Tensor


class Split(NamedTuple):
    """A sum of squares as two.

    Attributes:
        triangle: One row for each eliminated column. It is lower triangular in those columns.
        rest: It has only the other columns, and as many rows as before, some of which are now zero.
    """

    triangle: Rows
    rest: Rows


# A matrix (rows, columns, ...) and its target (rows, 1, ...).
_System = tuple[Array, Array]


def _batch(*tensors: Tensor) -> dict[str, int]:
    sizes = sizes_of(tensors)
    return {dim: sizes[dim] for dim in canonical(sizes) if dim not in MATRIX}


def _index(size: int, axes_after: int) -> np.ndarray:
    """0, 1, ..., size - 1 along the first axis, to be broadcast along the others."""
    return np.arange(size).reshape(-1, *[1] * axes_after)


def _one_at_a_time(function: Callable[..., Array], *matrices: Tensor) -> Tensor:
    """A function from plain matrices to one matrix, for each member of the batch."""
    batch = _batch(*matrices)
    arrays = [matrix.expand(batch | {axis: matrix.sizes.get(axis, 1) for axis in MATRIX}).data for matrix in matrices]
    results = lax.map(lambda row: function(*row), [array.reshape(-1, *array.shape[-2:]) for array in arrays])
    results = results.reshape(*batch.values(), *results.shape[1:])
    return Tensor(jnp.moveaxis(results, (-2, -1), (0, 1)), (*MATRIX, *batch))


def _root_by_qr(matrix: Array) -> Array:
    """The heaviest rows go first, which keeps the light ones accurate."""
    ordered = matrix[jnp.argsort(-jnp.abs(matrix).max(1))]
    lower = jnp.linalg.qr(ordered[:, ::-1], mode="r")[::-1, ::-1]
    return jnp.where(jnp.diagonal(lower)[:, None] < 0, -lower, lower)


@jax.jit(static_argnums=2)
def _reflected(matrix: Array, target: Array, count: int) -> tuple[_System, _System]:
    """The rest and the triangle of a system, by Householder's reflections of its last `count` columns.

    Each column is reflected onto its largest entry, whose row then moves to the triangle. That choice of the pivot row
    keeps light rows accurate beside rows that weigh many orders of magnitude more.
    """
    rows, columns = _index(len(matrix), matrix.ndim - 1), _index(matrix.shape[1], matrix.ndim - 2)

    def turn(rest: _System, k: Array) -> tuple[_System, _System]:
        matrix, target = rest
        column = lax.dynamic_index_in_dim(matrix, k, 1)
        norm = jnp.sqrt((column**2).sum(0))
        direction = column / jnp.where(norm == 0, 1, norm)
        is_pivot = (rows == jnp.abs(column).argmax(0)) & (norm != 0)
        cosine = jnp.where(is_pivot, direction, 0).sum(0)

        def reflect(array: Array) -> tuple[Array, Array]:
            """The reflected array without its pivot row, and that row."""
            row, pivot_row = (direction * array).sum(0), jnp.where(is_pivot, array, 0).sum(0)
            moved = array - direction * ((row + jnp.sign(cosine) * pivot_row) / (1 + jnp.abs(cosine)))
            return jnp.where(is_pivot, 0, moved), row

        matrix, matrix_row = reflect(matrix)
        target, target_row = reflect(target)
        return (jnp.where(columns == k, 0, matrix), target), (matrix_row, target_row)

    return lax.scan(turn, (matrix, target), np.arange(matrix.shape[1] - count, matrix.shape[1]), reverse=True)


def eliminate(rows: Rows, count: int) -> Split:
    """Eliminate the last `count` columns of a sum of squares, by orthogonal transformations of its rows."""
    batch, own = _batch(*rows), _batch(rows.matrix)
    height, width = (rows.matrix.sizes[axis] for axis in MATRIX)
    target = rows.target.expand({"%0": height, "%1": 1} | batch).data
    (rest_matrix, rest_target), triangle = _reflected(rows.matrix.array([*MATRIX, *batch]), target, count)

    def named(matrix: Array, target: Array) -> Rows:
        matrix = matrix.reshape(*matrix.shape[:2], *own.values())
        return Rows(Tensor(matrix, (*MATRIX, *own)), Tensor(target[:, 0], ("%0", *batch)))

    return Split(named(*triangle), named(rest_matrix[:, : width - count], rest_target))


def triangular_root(matrix: Tensor) -> Tensor:
    """The lower triangular T with T'T = matrix' matrix."""
    if matrix.sizes["%0"] >= matrix.sizes["%1"] > _WIDE:
        return _one_at_a_time(_root_by_qr, matrix)
    return eliminate(Rows(matrix, Tensor(np.zeros(()))), matrix.sizes["%1"]).triangle.matrix


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    """The vector or matrix x with lower x = right, by substitution."""
    if lower.sizes["%1"] > _WIDE and "%1" in right.dims:
        return _one_at_a_time(lambda a, b: solve_triangular(a, b, lower=True), lower, right)
    batch = _batch(lower, right)
    matrix = lower.array([*MATRIX, *batch])
    shape = {axis: right.sizes.get(axis, 1) for axis in MATRIX} | batch

    def turn(rest: Array, k: Array) -> tuple[Array, Array]:
        column = lax.dynamic_index_in_dim(matrix, k, 1)
        solved = lax.dynamic_index_in_dim(rest, k, 0, False) / lax.dynamic_index_in_dim(column, k, 0, False)
        return rest - column * solved, solved

    _, rows = lax.scan(turn, right.expand(shape).data, np.arange(len(matrix)))
    solution = Tensor(rows, tuple(shape))
    return solution if "%1" in right.dims else solution.at("%1", 0)


def cholesky(matrix: Tensor) -> Tensor:
    """The upper triangular U with U'U = matrix. NaN if that is not positive definite."""
    if matrix.sizes["%1"] > _WIDE:
        return _one_at_a_time(lambda a: jnp.linalg.cholesky(a, upper=True), matrix)
    dims = (*MATRIX, *_batch(matrix))
    array = matrix.array(dims)
    index = _index(len(array), array.ndim - 2)

    def turn(rest: Array, k: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rest, k, 0, False)
        row = jnp.where(index >= k, row, 0) / jnp.sqrt(lax.dynamic_index_in_dim(row, k, 0))
        return rest - row * row[:, None], row

    _, rows = lax.scan(turn, (array + array.swapaxes(0, 1)) / 2, np.arange(len(array)))
    return Tensor(rows, dims)
