"""A factorised Gaussian in unconstrained space for any other continuous latent, with expectations by quadrature."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtri

from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm
from fedecomp.graph import Graph, Variable
from fedecomp.inference.block import by_sample
from fedecomp.inference.blocks.descent import Coordinates, DescentBlock, Search
from fedecomp.inference.levels import expected_log_normal
from fedecomp.plan import Belief, Request, node_dim
from fedecomp.tensors import Array, Tensor, plate_dims

# Gauss-Hermite points along each dimension, by the number of dimensions. More dimensions take Sobol points.
_HERMITE_ORDERS = {1: 24, 2: 12, 3: 7, 4: 5}
_SOBOL_PAIRS = 128
# The first deviation, as a share of the variable's scale.
_START_SCALE = 0.3


class _Rule(NamedTuple):
    """Points (nodes, dimensions) and weights (nodes,) for a standard Normal."""

    points: np.ndarray
    weights: np.ndarray


def _rule(dimensions: int) -> _Rule:
    """Both rules are exact for cubics."""
    if dimensions in _HERMITE_ORDERS:
        points, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_ORDERS[dimensions])
        grid = np.indices([len(points)] * dimensions).reshape(dimensions, -1).T
        return _Rule(points[grid], (weights / weights.sum())[grid].prod(1))
    from scipy.stats import qmc  # Slow to import, and seldom needed.

    pairs = max(_SOBOL_PAIRS, 1 << (4 * dimensions).bit_length())
    half = ndtri(qmc.Sobol(dimensions, seed=0).random(pairs))
    whitened = np.linalg.solve(np.linalg.cholesky(half.T @ half / pairs), half.T).T
    return _Rule(np.concatenate([whitened, -whitened]), np.full(2 * pairs, 0.5 / pairs))


class QuadratureBlock(DescentBlock):
    """The belief holds the Gaussian's "location" and "log scale". They take natural-gradient steps."""

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        return cls(request.graph[request.names[0]], point=False) if request.word == "own" else None

    @functools.cached_property
    def rule(self) -> _Rule:
        return _rule(math.prod(self.shape))

    @property
    def nodes(self) -> int:
        return len(self.rule.weights)

    def describe(self, graph: Graph, name: str) -> str:
        return "Gaussian factor, quadrature"

    def _unconstrained_nodes(self, belief: Belief) -> Array:
        """(nodes, plates..., samples, own axes...)."""
        ones = [1] * len(plate_dims(self.variable.plates))
        points = self.rule.points.reshape(-1, *ones, *self.shape)
        return belief["location"].data + jnp.exp(belief["log scale"].data) * points

    def _node_dims(self) -> tuple[str, ...]:
        return (node_dim(self.variable.name), *plate_dims(self.variable.plates), *self.variable.dims)

    def values(self, variable: Variable, belief: Belief) -> Tensor:
        return Tensor(self.transform(self._unconstrained_nodes(belief)), self._node_dims())

    def weights(self, variable: Variable, belief: Belief) -> Tensor:
        return Tensor(self.rule.weights, (node_dim(variable.name),))

    def first_coordinates(self, scope: Scope, location: Array) -> Coordinates:
        return {"location": location, "log scale": jnp.log(_START_SCALE * self.scale(scope))}

    def propose(self, scope: Scope, search: Search, step: Array) -> Coordinates:
        now, gradient = search.coordinates, search.gradient
        # 1 + the gradient is the curvature over the current precision; a whole step would make them equal.
        log_scale = now["log scale"] - 0.5 * jnp.log(jnp.maximum(1 + step * gradient["log scale"], 0.25))
        location = now["location"] - step * jnp.exp(2 * log_scale) * gradient["location"]
        return {"location": location, "log scale": log_scale}

    def longer_step(self, scope: Scope, before: Search, after: Search) -> Array:
        return jnp.minimum(2 * before.step, 1)

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        """The Gaussian's log density, less the log Jacobian of the map onto the support."""
        belief = scope.posterior.continuous[name]
        normal = LogTerm(belief["log scale"].map(lambda log_scale: expected_log_normal(-2 * log_scale)))
        if self.support.is_real:
            return [normal]
        nodes = self._unconstrained_nodes(belief)
        log_jacobian = self.transform.log_abs_det_jacobian(nodes, self.transform(nodes))
        return [normal, LogTerm(Tensor(-log_jacobian, self._node_dims()[: log_jacobian.ndim]))]

    def parameters(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        belief = scope.posterior.continuous[variable.name]
        return by_sample(scope, variable, belief["location"]), jnp.exp(by_sample(scope, variable, belief["log scale"]))

    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        normal = dist.Normal(*parameters)
        return normal if self.support.is_real else dist.TransformedDistribution(normal, self.transform)
