"""The layout of jointly Gaussian latents, which both of their solvers use.

The variables of one plate form one vector, a *level*. Vectors run along `%0` and matrices along `%0, %1`. Whatever
does not depend on the data lacks the sample dimension, so covariances that all samples share are computed once.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from fedecomp.density.scope import Scope
from fedecomp.plan import Unit
from fedecomp.tensors import Tensor, add, lift, multiply
from fedecomp.tensors.linear import MATRIX, diagonal, dot, scan, transposed

Level = tuple[str, ...]
# Added to the diagonal of a point estimate's precision, relative to it: under a flat prior that may be singular.
RIDGE = 1e-12


class Levels:
    """Where each variable of a unit stands.

    Attributes:
        given: The hidden states that the unit's factor of Q is conditioned on.
        starts: Each variable's first element in its level's vector.
        sizes: The length of each level's vector.
        levels: From the outermost plate inward.
    """

    def __init__(self, scope: Scope, unit: Unit) -> None:
        self.scope, self.unit, self.graph = scope, unit, scope.graph
        self.given = [name for name in unit.given if scope.is_hidden(name)]
        self.starts: dict[str, int] = {}
        self.sizes: dict[Level, int] = {}
        for name in unit.names:
            level = self.graph[name].plates
            self.starts[name] = self.sizes.get(level, 0)
            self.sizes[level] = self.starts[name] + self.graph[name].size
        self.levels = sorted(self.sizes, key=len)

    def outer(self, level: Level) -> list[Level]:
        return [other for other in self.levels if len(other) < len(level) and level[: len(other)] == other]

    def names(self, level: Level) -> list[str]:
        return [name for name in self.unit.names if self.graph[name].plates == level]

    def cut(self, tensor: Tensor, *names: str) -> Tensor:
        """The rows of one variable, and the columns of a second."""
        for name, axis in zip(names, MATRIX, strict=False):
            tensor = tensor.between(axis, self.starts[name], self.starts[name] + self.graph[name].size)
        return tensor


def with_sizes(mean: Tensor, covariance: Tensor, share: float = 1) -> list[tuple[Tensor, Tensor]]:
    """A Gaussian's parameters as messages; see `Scope`. The mean's size is its deviation and a `share` of itself."""
    deviation = diagonal(covariance).map(jnp.sqrt)
    sizes = lift(jnp.hypot, mean.scale(share), deviation), multiply([deviation, transposed(deviation)])
    return list(zip((mean, covariance), sizes, strict=True))


def chain_means(offset: Tensor, gain: Tensor, time: str) -> Tensor:
    """mean_t = offset_t + gain_t mean_t-1, from zero."""

    def locate(earlier: Tensor, offset: Tensor, gain: Tensor) -> Any:
        mean = add([offset, dot(gain, earlier)])
        return mean, (mean,)

    return scan(locate, {"%0": offset.sizes["%0"]}, [offset, gain], time)[0]
