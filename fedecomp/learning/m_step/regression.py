"""The M-step for parameters that Gaussian means are affine in: least squares without a design matrix.

L = E[log P] is exactly quadratic in such parameters w,

    L(w + d) = L(w) + g.d - d'Hd / 2,

so one Newton step, d = H⁻¹g, reaches the maximum, and the posterior is Normal(w + d, H⁻¹). Automatic differentiation
gives g and H, however the model indexes and combines the parameters.

Elements that never stand in the same Gaussian draw do not interact, so H is block diagonal (`regression_blocks`). The
product of H with a vector that has a 1 at position j of every block is then column j of every block at once. H costs
as many Hessian-vector products as one block is wide, however many blocks there are.

Each block is solved through an upper triangular basis V with V'HV = I. Then H⁻¹ = VV', and d = VV'g.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.update import LogJoint, Objective, Uncertainty, Update, Updated, with_values
from fedecomp.tensors import Array, few_at_a_time

# By itemsize, what is added to a Hessian with a unit diagonal. It only shortens steps that the data does not determine.
_RIDGE = {8: 1e-11, 4: 1e-5}
_SECOND_RIDGE = 1e-9
# Nothing depends on an element whose diagonal entry is smaller than this.
_NO_CURVATURE = 1e-280
_PRODUCTS_AT_ONCE = 64


class _Derivatives(NamedTuple):
    """The gradient g, (blocks, width), and the products HV with some basis V, (blocks, width, width)."""

    gradient: jax.Array
    products: jax.Array


class RegressionUpdate(Update):
    """One Newton step on all the parameters of a regression.

    Args:
        members: (blocks, width) positions in the parameters laid end to end, from `find_blocks`.
        posterior: Whether to find the covariance as well.
        twice: Whether to measure H again in the basis that the first measurement gave. That recovers the digits lost
            when a regressor lies far from zero, and so is nearly collinear with the offset.
    """

    def __init__(
        self, network: Network, names: tuple[str, ...], members: np.ndarray, posterior: bool, twice: bool
    ) -> None:
        self.names, self.members, self.posterior, self.twice = names, members, posterior, twice
        self.variables = [network.graph[name] for name in names]
        self.blocks, self.width = members.shape
        self.ridge = _RIDGE[network.dtype.itemsize]
        self.ends = np.cumsum([variable.size for variable in self.variables])
        # The inverse of `members`: each element's place in the flattened blocks. A masked one's is just past the end.
        places = np.full(self.ends[-1] + 1, members.size)
        places[members.ravel()] = np.arange(members.size)
        self.places = places[:-1]

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        identity = jnp.broadcast_to(jnp.eye(self.width), (self.blocks, self.width, self.width))
        for_hessian = objective.for_hessian()
        gradient, hessian = for_hessian.measure(self._derivatives, params, identity)
        if for_hessian is not objective:
            gradient = objective.measure(self._gradient, params)
        basis = objective.compute(self._first_basis, hessian)
        if self.twice:
            products = objective.measure(self._derivatives, params, basis).products
            basis = objective.compute(self._second_basis, products, basis)
        return objective.compute(self._solve, params, gradient, basis)

    def _to_blocks(self, values: Mapping[str, Array]) -> jax.Array:
        """From each parameter's own shape to (blocks, width), with zeros as padding."""
        flat = [values[name].ravel() for name in self.names]
        return jnp.concatenate([*flat, jnp.zeros(1)])[self.members]

    def _from_blocks(self, blocks: Array) -> dict[str, jax.Array]:
        """From (blocks, width, ...) to each parameter's own shape, followed by the other axes."""
        rest = blocks.shape[2:]
        flat = jnp.concatenate([blocks.reshape(-1, *rest), jnp.zeros((1, *rest))])[self.places]
        parts = zip(self.variables, jnp.split(flat, self.ends[:-1]), strict=True)
        return {variable.name: part.reshape((*variable.shape, *rest)) for variable, part in parts}

    def _gradient(self, log_joint: LogJoint, params: Parameters) -> jax.Array:
        slope = jax.grad(lambda values: log_joint(with_values(params, values)))
        return self._to_blocks(slope({name: params.values[name] for name in self.names}))

    def _derivatives(self, log_joint: LogJoint, params: Parameters, basis: jax.Array) -> _Derivatives:
        slope = jax.grad(lambda values: log_joint(with_values(params, values)))
        gradient, slope_change = jax.linearize(slope, {name: params.values[name] for name in self.names})

        def times_hessian(column: jax.Array) -> jax.Array:
            return self._to_blocks(slope_change(self._from_blocks(column)))

        columns = jnp.moveaxis(basis, -1, 0)
        products = lax.map(times_hessian, columns, batch_size=min(self.width, _PRODUCTS_AT_ONCE))
        # H is minus the second derivative of L.
        return _Derivatives(self._to_blocks(gradient), -jnp.moveaxis(products, 0, -1))

    def _first_basis(self, hessian: jax.Array) -> jax.Array:
        """V, by way of scaling H to a unit diagonal. Elements that nothing depends on get zero columns."""
        diagonal = jnp.diagonal(hessian, 0, -2, -1)
        scale = jnp.where(diagonal > _NO_CURVATURE, diagonal**-0.5, 0)
        basis = scale[:, None] * np.eye(self.width)
        return _whitened(basis, scale[:, None] * hessian * scale[..., None], self.ridge)

    def _second_basis(self, products: jax.Array, basis: jax.Array) -> jax.Array:
        """A better V, from the products of H with the first."""
        return _whitened(basis, basis.mT @ products, _SECOND_RIDGE)

    def _solve(self, params: Parameters, gradient: jax.Array, basis: jax.Array) -> Updated:
        steps = self._from_blocks((basis @ (basis.mT @ gradient[..., None]))[..., 0])
        params = with_values(params, {name: params.values[name] + step for name, step in steps.items()})
        if not self.posterior:
            return Updated(params, {})

        roots = self._from_blocks(basis)
        diagonals = self._from_blocks(jnp.diagonal(basis, 0, -2, -1))
        numbers = self._from_blocks(np.broadcast_to(np.arange(self.blocks)[:, None], self.members.shape))
        posteriors = {name: _uncertainty(roots[name], diagonals[name], numbers[name]) for name in self.names}
        return Updated(params._replace(deviations=params.deviations | roots), posteriors)


def _whitened(basis: jax.Array, hessian: jax.Array, ridge: float) -> jax.Array:
    """For a basis B and H in that basis, B'HB = CC': the basis B C⁻ᵀ, in which H is the identity.

    A block whose Cholesky factor C does not exist gets zeros, and so takes no step.
    """

    def solve(hessian: jax.Array, basis: jax.Array) -> jax.Array:
        return lax.linalg.triangular_solve(jnp.linalg.cholesky(hessian), basis, lower=True, transpose_a=True)

    result = few_at_a_time(solve, hessian + ridge * np.eye(hessian.shape[-1]), basis)
    return jnp.where(jnp.isfinite(result).all((1, 2), keepdims=True), result, 0)


def _uncertainty(rows: jax.Array, diagonal: jax.Array, block: jax.Array) -> Uncertainty:
    """One parameter's posterior, from each element's row of V, its diagonal entry, and the number of its block.

    V is triangular, so the entropy, log det V + size / 2 log(2πe), is a sum over the elements.
    """
    if rows.ndim == 1:
        rows, block = rows[None], block[None]
    covariance = rows @ rows.mT * (block[..., None] == block[..., None, :])
    entropy = (jnp.log(diagonal) + 0.5 * math.log(2 * math.pi * math.e)).sum()
    return Uncertainty(-entropy, (covariance,))
