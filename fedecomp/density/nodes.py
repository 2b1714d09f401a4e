"""Deterministic quadrature under a Gaussian factor in unconstrained space."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from scipy.special import ndtri
from scipy.stats import qmc

from fedecomp.graph import Variable
from fedecomp.tensors import Tensor

# Gauss-Hermite points along each dimension, by the number of dimensions.
_HERMITE_ORDERS = {1: 24, 2: 12, 3: 7, 4: 5}
_SOBOL_PAIRS = 128


def node_dim(name: str) -> str:
    return "~" + name


def unconstrained_shape(variable: Variable) -> tuple[int, ...]:
    return tuple(biject_to(variable.support).inverse_shape(variable.shape))


@functools.cache
def _rule(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (count, dimensions) and weights for a standard Normal. Both rules are exact for cubics."""
    if dimensions in _HERMITE_ORDERS:
        points, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_ORDERS[dimensions])
        grid = np.indices([len(points)] * dimensions).reshape(dimensions, -1).T
        return points[grid], (weights / weights.sum())[grid].prod(1)
    pairs = max(_SOBOL_PAIRS, 1 << (4 * dimensions).bit_length())
    half = ndtri(qmc.Sobol(dimensions, seed=0).random(pairs))
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / pairs), half.T).T
    return np.concatenate([half, -half]), np.full(2 * pairs, 0.5 / pairs)


def node_weights(variable: Variable) -> np.ndarray:
    return _rule(int(np.prod(unconstrained_shape(variable))))[1]


def free_nodes(variable: Variable, belief: Mapping[str, Tensor]) -> Any:
    """The nodes in unconstrained space: (nodes, plates..., samples, own axes...)."""
    location, shape = belief["location"], unconstrained_shape(variable)
    points = _rule(int(np.prod(shape)))[0].reshape(-1, *[1] * (len(location.dims) - len(shape)), *shape)
    return location.data + jnp.exp(belief["log scale"].data) * points


def node_values(variable: Variable, belief: Mapping[str, Tensor]) -> Tensor:
    named = belief["location"].dims[: len(variable.plates) + 1]
    return Tensor(
        biject_to(variable.support)(free_nodes(variable, belief)), (node_dim(variable.name), *named, *variable.dims)
    )
