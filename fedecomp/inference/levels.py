"""The layout of jointly Gaussian latents, and the matrix algebra that both of their solvers use.

The variables of one plate form one vector, a *level*. Vectors run along `%0` and matrices along `%0, %1`. Whatever
does not depend on the data lacks the sample dimension, so covariances that all samples share are computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.inference.scope import Scope
from fedecomp.plan import Unit
from fedecomp.tensors import Tensor, add, canonical, contract, lift, multiply, sizes_of

Level = tuple[str, ...]
MATRIX = ("%0", "%1")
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


def transposed(matrix: Tensor) -> Tensor:
    return matrix.rename({"%0": "%1", "%1": "%0"})


def dot(matrix: Tensor, other: Tensor) -> Tensor:
    """A matrix times a vector or a matrix."""
    tensors = [matrix.rename({"%1": "%inner"}), other.rename({"%0": "%inner"})]
    return contract(tensors, set(sizes_of(tensors)) - {"%inner"})


def diagonal(matrix: Tensor) -> Tensor:
    return multiply([matrix, Tensor(np.eye(matrix.sizes["%0"]), MATRIX)]).sum(["%1"])


def placed(tensor: Tensor, axis: str, start: int, total: int) -> Tensor:
    """Padded with zeros along `axis` to the length `total`, so that it begins at `start`."""
    margins = (start, total - start - tensor.sizes[axis], 0)
    return Tensor(lax.pad(tensor.data, 0.0, [margins if d == axis else (0, 0, 0) for d in tensor.dims]), tensor.dims)


def joined(tensors: Sequence[Tensor], axis: str) -> Tensor:
    """End to end along `axis`."""
    sizes = {dim: size for dim, size in sizes_of(tensors).items() if dim != axis}
    sizes = {dim: sizes[dim] for dim in canonical(sizes)}
    return Tensor(jnp.concatenate([t.expand({axis: t.sizes[axis]} | sizes).data for t in tensors]), (axis, *sizes))


def with_sizes(mean: Tensor, covariance: Tensor, share: float = 1) -> list[tuple[Tensor, Tensor]]:
    """A Gaussian's parameters as messages; see `Scope`. The mean's size is its deviation and a `share` of itself."""
    deviation = diagonal(covariance).map(jnp.sqrt)
    sizes = lift(jnp.hypot, mean.scale(share), deviation), multiply([deviation, transposed(deviation)])
    return list(zip((mean, covariance), sizes, strict=True))


def scan(
    step: Callable[..., Any], start: dict[str, int], inputs: Sequence[Tensor], time: str, reverse: bool = False
) -> Any:
    """Run `carry, outputs = step(carry, *inputs at t)` along `time`, from a carry of zeros with the axes `start`."""
    sizes = sizes_of(inputs)
    shape = start | {dim: sizes[dim] for dim in canonical(sizes) if dim != time and dim not in MATRIX}
    others = [tuple(dim for dim in tensor.dims if dim != time) for tensor in inputs]
    arrays = [
        t.expand({time: sizes[time]} | {d: t.sizes[d] for d in dims}).data
        for t, dims in zip(inputs, others, strict=True)
    ]

    def body(carry: Tensor, slices: Sequence[Any]) -> Any:
        carry, outputs = step(carry, *map(Tensor, slices, others))
        return carry.expand(shape), outputs

    outputs = lax.scan(body, Tensor(jnp.zeros(list(shape.values())), tuple(shape)), arrays, reverse=reverse)[1]
    return [Tensor(output.data, (time, *output.dims)) for output in outputs]


def chain_means(offset: Tensor, gain: Tensor, time: str) -> Tensor:
    """mean_t = offset_t + gain_t mean_t-1, from zero."""

    def locate(earlier: Tensor, offset: Tensor, gain: Tensor) -> Any:
        mean = add([offset, dot(gain, earlier)])
        return mean, (mean,)

    return scan(locate, {"%0": offset.sizes["%0"]}, [offset, gain], time)[0]
