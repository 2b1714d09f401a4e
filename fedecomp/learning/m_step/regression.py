"""The M-step for parameters that Gaussian means are affine in: one Newton step, which is exact for a quadratic.

Elements that never stand in the same Gaussian draw do not interact, so the Hessian is block diagonal. One
Hessian-vector product gives a column of every block at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.state import Parameters
from fedecomp.execution.kernels import inline_jit
from fedecomp.learning.m_step.updates import Energy, Objective, Uncertainty, Updated, with_values
from fedecomp.tensors import few_at_a_time

# By itemsize, what is added to a Hessian with a unit diagonal. It only shortens steps that the data does not determine.
_RIDGE = {8: 1e-11, 4: 1e-5}
_SECOND_RIDGE = 1e-9
_PRODUCTS_AT_ONCE = 64


class RegressionUpdate:
    """`members` are the blocks from `find_blocks`.

    With `twice`, the Hessian is measured again in the basis that the first one gave.

    That recovers the digits lost when a regressor lies far from zero and is nearly collinear with the offset.
    """

    def __init__(
        self, network: Network, names: Sequence[str], members: np.ndarray, posterior: bool, twice: bool
    ) -> None:
        self.graph, self.names, self.posterior, self.twice = network.graph, names, posterior, twice
        self.members = members
        self.width = self.members.shape[1]
        self.ridge = _RIDGE[network.dtype.itemsize]
        self.total = sum(self.graph[name].size for name in names)
        self.position = np.full(self.total + 1, self.members.size)
        self.position[self.members.ravel()] = np.arange(self.members.size)
        self._whiten, self._finish = inline_jit(self._basis), inline_jit(self._apply)

    def _spread(self, blocks: Any) -> dict[str, Any]:
        """From (blocks, width, ...) to each parameter's own shape, followed by the other axes."""
        rest = blocks.shape[2:]
        flat = jnp.concatenate([blocks.reshape(-1, *rest), jnp.zeros((1, *rest))])[self.position[:-1]]
        parts = jnp.split(flat, np.cumsum([self.graph[name].size for name in self.names])[:-1])
        return {
            name: part.reshape((*self.graph[name].shape, *rest)) for name, part in zip(self.names, parts, strict=True)
        }

    def _collect(self, values: dict[str, Any]) -> Any:
        return jnp.concatenate([*(values[name].ravel() for name in self.names), jnp.zeros(1)])[self.members]

    def _gradient(self, energy: Energy, params: Parameters) -> Any:
        """(blocks, width)."""
        values = {name: params.values[name] for name in self.names}
        return self._collect(jax.grad(lambda values: energy(with_values(params, values)))(values))

    def _probe(self, energy: Energy, params: Parameters, basis: Any) -> Any:
        """The gradient (blocks, width), and the negated Hessian times the basis (blocks, width, width)."""
        slope = jax.grad(lambda values: energy(with_values(params, values)))
        gradient, curvature = jax.linearize(slope, {name: params.values[name] for name in self.names})
        columns = jnp.moveaxis(basis, -1, 0)
        products = lax.map(
            lambda c: self._collect(curvature(self._spread(c))), columns, batch_size=min(self.width, _PRODUCTS_AT_ONCE)
        )
        return self._collect(gradient), -jnp.moveaxis(products, 0, -1)

    def _basis(self, products: Any, basis: Any | None) -> Any:
        """An upper triangular V with V'HV = I, and zero columns for elements that nothing depends on."""
        eye = np.eye(self.width)
        if basis is None:
            diagonal = jnp.diagonal(products, 0, -2, -1)
            scale = jnp.where(diagonal > 1e-280, diagonal**-0.5, 0)
            basis, hessian, ridge = scale[:, None] * eye, scale[:, None] * products * scale[..., None], self.ridge
        else:
            hessian, ridge = basis.mT @ products, _SECOND_RIDGE

        def whitened(hessian: Any, basis: Any) -> Any:
            return lax.linalg.triangular_solve(jnp.linalg.cholesky(hessian), basis, lower=True, transpose_a=True)

        better = few_at_a_time(whitened, hessian + ridge * eye, basis)
        return jnp.where(jnp.isfinite(better).all((1, 2), keepdims=True), better, 0)

    def _apply(self, params: Parameters, gradient: Any, basis: Any) -> Updated:
        steps = self._spread((basis @ (basis.mT @ gradient[..., None]))[..., 0])
        params = with_values(params, {name: params.values[name] + step for name, step in steps.items()})
        if not self.posterior:
            return params, {}
        roots, deviations = self._spread(basis), self._spread(jnp.diagonal(basis, 0, -2, -1))
        blocks = self._spread(np.broadcast_to(np.arange(len(self.members))[:, None], self.members.shape))
        found = {}
        for name, root in roots.items():
            rows, block = (root, blocks[name]) if root.ndim > 1 else (root[None], blocks[name][None])
            covariance = rows @ rows.mT * (block[..., None] == block[..., None, :])
            entropy = -(jnp.log(deviations[name]) + 0.5 * math.log(2 * math.pi * math.e)).sum()
            found[name] = Uncertainty(entropy, (covariance,))
        return params._replace(deviations=params.deviations | roots), found

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        identity = jnp.broadcast_to(jnp.eye(self.width), (len(self.members), self.width, self.width))
        cheaper = objective.for_hessian()
        gradient, products = cheaper.measure(self._probe, params, identity)
        if cheaper is not objective:
            gradient = objective.measure(self._gradient, params)
        basis = self._whiten(products, None)
        if self.twice:
            basis = self._whiten(objective.measure(self._probe, params, basis)[1], basis)
        return self._finish(params, gradient, basis)
