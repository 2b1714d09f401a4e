"""The layout of a Gaussian block, which both of its solvers use.

The variables of one plate form one vector, a *level*. Vectors run along `%0` and matrices along `%0, %1`. Whatever
does not depend on the data lacks the sample dimension, so covariances that all samples share are computed once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from fedecomp.density.scope import Scope
from fedecomp.graph import lagged
from fedecomp.inference.block import Message
from fedecomp.plan import BlockPlan
from fedecomp.tensors import Array, Tensor, add, lift, multiply
from fedecomp.tensors.linear import MATRIX, diagonal, scan, step_dot, transposed

# A level is known by its plates.
Level = tuple[str, ...]
# Added to the diagonal of a point estimate's precision, relative to it: under a flat prior that may be singular.
RIDGE = 1e-12


class Marginal(NamedTuple):
    """Q over one level.

    Attributes:
        mean: Less the variables' origins.
        covariances: With itself, and with each level around it.
        lagged_covariance: For a chain, with itself at the step before.
        pivots: The precision of each element, given the level's parents and the elements before it.
    """

    mean: Tensor
    covariances: Mapping[Level, Tensor]
    lagged_covariance: Tensor | None
    pivots: Tensor


class Levels:
    """Where each variable of a block stands.

    Attributes:
        given: The hidden states that the block is conditioned on.
        starts: Each variable's first element in its level's vector.
        sizes: The length of each level's vector.
        levels: From the outermost plate inward.
    """

    def __init__(self, scope: Scope, block: BlockPlan) -> None:
        self.scope, self.block, self.graph = scope, block, scope.graph
        self.given = [name for name in block.given if scope.is_hidden(name)]
        self.starts: dict[str, int] = {}
        self.sizes: dict[Level, int] = {}
        for name in block.names:
            level = self.graph[name].plates
            self.starts[name] = self.sizes.get(level, 0)
            self.sizes[level] = self.starts[name] + self.graph[name].size
        self.levels = sorted(self.sizes, key=len)

    def outer(self, level: Level) -> list[Level]:
        """The levels around this one, from the outermost."""
        return [other for other in self.levels if len(other) < len(level) and level[: len(other)] == other]

    def names(self, level: Level) -> list[str]:
        return [name for name in self.block.names if self.graph[name].plates == level]

    def cut(self, tensor: Tensor, *names: str) -> Tensor:
        """The rows of one variable, and the columns of a second."""
        for name, axis in zip(names, MATRIX, strict=False):
            tensor = tensor.between(axis, self.starts[name], self.starts[name] + self.graph[name].size)
        return tensor

    def belief(self, name: str, marginal: Marginal) -> dict[str, Tensor]:
        """One variable's part of its level's marginal."""
        belief = {"mean": self.cut(marginal.mean, name)}
        if self.block.point:
            return belief
        for other in self.block.names:
            level = self.graph[other].plates
            if level in marginal.covariances:
                belief[f"covariance with {other}"] = self.cut(marginal.covariances[level], name, other)
            if marginal.lagged_covariance is not None and level == self.graph[name].plates:
                belief[f"covariance with {lagged(other)}"] = self.cut(marginal.lagged_covariance, name, other)
        return belief | {"pivots": self.cut(marginal.pivots, name)}


def expected_log_normal(log_precision: Array) -> Array:
    """E[log q] of a Normal."""
    return 0.5 * (log_precision - math.log(2 * math.pi * math.e))


def gaussian_messages(mean: Tensor, covariance: Tensor, share: float = 1) -> list[Message]:
    """The mean is judged by its deviation and a `share` of itself, and a covariance by the two deviations."""
    deviation = diagonal(covariance).map(jnp.sqrt)
    return [
        Message(mean, lift(jnp.hypot, mean.scale(share), deviation)),
        Message(covariance, multiply([deviation, transposed(deviation)])),
    ]


def chain_means(offset: Tensor, gain: Tensor, time: str) -> Tensor:
    """mean_t = offset_t + gain_t mean_t-1, from zero."""

    def step(earlier: Tensor, offset: Tensor, gain: Tensor) -> tuple[Tensor, tuple[Tensor]]:
        mean = add([offset, step_dot(gain, earlier)])
        return mean, (mean,)

    (means,) = scan(step, {"%0": offset.sizes["%0"]}, [offset, gain], time)
    return means
