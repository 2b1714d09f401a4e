"""Matrix algebra on named tensors. Vectors run along `%0` and matrices along `%0, %1`; other dimensions broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors.contraction import contract
from fedecomp.tensors.loops import fused_scan
from fedecomp.tensors.named import UNROLLED, Tensor, canonical, multiply, sizes_of
from fedecomp.tensors.numerics import Array
from fedecomp.tensors.pairs import written_out

MATRIX = ("%0", "%1")


def transposed(matrix: Tensor) -> Tensor:
    return matrix.rename({"%0": "%1", "%1": "%0"})


def dot(matrix: Tensor, other: Tensor) -> Tensor:
    """A matrix times a vector or a matrix."""
    tensors = [matrix.rename({"%1": "%inner"}), other.rename({"%0": "%inner"})]
    return contract(tensors, set(sizes_of(tensors)) - {"%inner"})


def step_dot(matrix: Tensor, other: Tensor) -> Tensor:
    """`dot`, for a step of `scan`. Small matrices call no library, so that the whole scan can be one kernel."""
    if matrix.sizes["%1"] > UNROLLED:
        return dot(matrix, other)
    return written_out(matrix.rename({"%1": "%inner"}), other.rename({"%0": "%inner"}), "%inner")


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


def scan(
    step: Callable[..., tuple[Tensor, Sequence[Tensor]]],
    start: dict[str, int],
    inputs: Sequence[Tensor],
    time: str,
    reverse: bool = False,
) -> list[Tensor]:
    """Run `carry, outputs = step(carry, *inputs at t)` along `time`, and give the outputs of all steps.

    The carry starts as zeros with the axes `start`, and with all dimensions that the inputs broadcast along.
    """
    sizes = sizes_of(inputs)
    carry_sizes = start | {dim: sizes[dim] for dim in canonical(sizes) if dim != time and dim not in MATRIX}
    step_dims = [tuple(dim for dim in tensor.dims if dim != time) for tensor in inputs]
    time_first = [tensor.expand({time: sizes[time]} | tensor.sizes).data for tensor in inputs]

    def body(carry: Tensor, slices: Sequence[Array]) -> tuple[Tensor, Sequence[Tensor]]:
        carry, outputs = step(carry, *map(Tensor, slices, step_dims))
        return carry.expand(carry_sizes), outputs

    zeros = Tensor(jnp.zeros(list(carry_sizes.values())), tuple(carry_sizes))
    _, outputs = fused_scan(body, zeros, time_first, reverse=reverse)
    return [Tensor(output.data, (time, *output.dims)) for output in outputs]
