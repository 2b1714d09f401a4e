"""Many small positive definite matrices at once.

None of this hands LAPACK a large batch. On a CPU, JAX deals such a batch to its thread pool and blocks a thread of that
same pool to wait for it, so calls that run side by side can hang for ever.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from fedecomp.tensors.numerics import Array

# Up to this size, arithmetic that runs along the batch beats LAPACK.
_SMALL = 12
# The operations in one call of LAPACK that are well short of what JAX would deal out.
_ONE_CALL = 2**15


def few_at_a_time(function: Callable[..., jax.Array], *matrices: Array) -> jax.Array:
    """Apply a function that calls LAPACK, in small batches. Its arguments and result are (..., d, d), of one shape."""
    shape = matrices[0].shape
    most = max(1, _ONE_CALL // shape[-1] ** 3)
    if math.prod(shape[:-2]) <= most:
        return function(*matrices)
    rows = [matrix.reshape(-1, *shape[-2:]) for matrix in matrices]
    return lax.map(lambda row: function(*row), rows, batch_size=most).reshape(shape)


def _by_sweeps(matrix: Array) -> tuple[jax.Array, jax.Array]:
    """Goodnight's sweep operator: each turn eliminates one variable, and extends minus the inverse by it."""
    size = len(matrix)
    index = np.arange(size).reshape(-1, *[1] * (matrix.ndim - 2))

    def turn(i: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        swept, pivots = state
        k = size - 1 - i
        row = lax.dynamic_index_in_dim(swept, k, 0, keepdims=False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, 0, allow_negative_indices=False)
        scaled = jnp.where(index == k, -1, row) / jnp.sqrt(pivot)
        rest = jnp.where((index == k) | (index[:, None] == k), 0, swept)
        return rest - scaled * scaled[:, None], jnp.where(index == k, pivot, pivots)

    symmetric = (matrix + matrix.swapaxes(0, 1)) / 2
    swept, pivots = lax.fori_loop(0, size, turn, (symmetric, jnp.zeros_like(matrix[0])))
    return -swept, pivots


@sequential_vmap
def _by_cholesky(matrix: Array) -> tuple[jax.Array, jax.Array]:
    """The matrix is reversed, so that the last variable is eliminated first, as in `_by_sweeps`."""
    root = jnp.linalg.cholesky(matrix[::-1, ::-1])
    half = lax.linalg.triangular_solve(root, jnp.eye(len(root), dtype=root.dtype), left_side=True, lower=True)
    return (half.T @ half)[::-1, ::-1], jnp.diagonal(root)[::-1] ** 2


@jax.jit
def invert(matrix: Array) -> tuple[jax.Array, jax.Array]:
    """The inverses of matrices (d, d, ...), whatever each row's units, and their pivots (d, ...). NaN if indefinite.

    The pivots multiply to the determinant. Of a precision, pivot k is that of variable k given those before it.
    """
    if len(matrix) <= _SMALL:
        return _by_sweeps(matrix)
    inverse, pivots = jax.vmap(_by_cholesky, -1, -1)(matrix.reshape(*matrix.shape[:2], -1))
    return inverse.reshape(matrix.shape), pivots.reshape(matrix.shape[1:])


@jax.custom_jvp
def inverse_logdet(matrix: Array) -> tuple[jax.Array, jax.Array]:
    """The inverse and log determinant of matrices (..., d, d)."""
    inverse, pivots = invert(jnp.moveaxis(matrix, (-2, -1), (0, 1)))
    return jnp.moveaxis(inverse, (0, 1), (-2, -1)), jnp.log(pivots).sum(0)


@inverse_logdet.defjvp
def _inverse_logdet_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """d inverse = -inverse dA inverse, and d log det = trace(inverse dA), for the symmetric part of dA."""
    inverse, logdet = inverse_logdet(*primals)
    (tangent,) = tangents
    change = (tangent + tangent.mT) / 2
    return (inverse, logdet), (-inverse @ change @ inverse, (inverse * change).sum((-2, -1)))
