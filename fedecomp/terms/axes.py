"""The axes that a result is split along, and pooling them into runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.scope import Scope
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Graph
from fedecomp.tensors import SAMPLE, Operand, Tensor, add, is_plate, lift, plate_dim

MAX_COLUMNS = 2**22


@dataclass(frozen=True)
class Axis:
    """`dim` is left standing as `size` columns that the user knows as `label`. If `pooled`, they are runs of it."""

    label: str
    dim: str
    size: int
    pooled: bool = False

    @property
    def result_dim(self) -> str:
        return "%runs of " + self.dim if self.pooled else self.dim


def read_keep(graph: Graph, keep: Any) -> dict[str, int | None]:
    """Each kept plate or axis, with its number of runs if it is pooled."""
    names = [keep] if isinstance(keep, str) else keep or ()
    runs = dict(keep) if isinstance(keep, Mapping) else dict.fromkeys(names)
    known = [*graph.plates, *dict.fromkeys(axis for v in graph.declared.values() if not v.shared for axis in v.axes)]
    for name, count in runs.items():
        if name not in known:
            raise DeclarationError(f"keep names {name!r}, which is no plate or axis of the model. It has {known}.")
        if count is not None and (not isinstance(count, Integral) or int(count) < 1):
            raise DeclarationError(f"keep must pool {name!r} into a positive whole number of runs; got {count!r}.")
    return {name: None if count is None else int(count) for name, count in runs.items()}


def plate_axis(graph: Graph, plate: str, runs: int | None, lengths: Mapping[str, int]) -> Axis:
    for bag in (v for v in graph.declared.values() if v.counts and v.plates[-1] == plate):
        raise DeclarationError(
            f"The plate {plate!r} is a bag without order, so it cannot be kept. To split by its categories, name "
            f'{bag.name!r} in the granularity, as in {{"{bag.name}": ("{bag.name}",)}}.'
        )
    if runs is None and plate not in lengths:
        raise DeclarationError(
            f"The plate {plate!r} has no one length in this fit, so it cannot be kept whole. Pool it into runs, as in "
            f'keep={{"{plate}": 4}}.'
        )
    return Axis(plate, plate_dim(plate), runs or lengths[plate], runs is not None)


def pooling(scope: Scope, axes: Iterable[Axis], sizes: Mapping[str, int]) -> list[Operand]:
    """For each pooled axis, the matrix that sends element t of T to run floor(runs * t / T)."""
    matrices: list[Operand] = []
    for axis in (axis for axis in axes if axis.pooled):
        size, mask = (scope.sizes if is_plate(axis.dim) else sizes)[axis.dim], scope.batch.weights.get(axis.dim)
        start, length = Tensor(np.array(0, np.int64)), Tensor(np.array(size, np.int64))
        if mask is not None and scope.batch.excerpt is not None:
            start, length = scope.batch.excerpt.start, scope.batch.excerpt.total
        elif mask is not None:
            length = mask.astype(np.int64).sum([axis.dim])
        positions = add([Tensor(np.arange(size), (axis.dim,)), start]).scale(axis.size)
        runs = Tensor(np.arange(axis.size), (axis.result_dim,))
        matrices.append(
            lift(lambda t, n, run: t // jnp.maximum(n, 1) == run, positions, length, runs).astype(scope.dtype)
        )
    return matrices


def as_columns(scope: Scope, tensor: Tensor, axes: Sequence[Axis]) -> Any:
    """(columns, samples). A plate that is kept whole loses its padding."""
    sizes = {axis.result_dim: tensor.sizes.get(axis.result_dim, axis.size) for axis in axes}
    data = tensor.expand(sizes | {SAMPLE: scope.sizes[SAMPLE]}).data
    margins = [*((0, axis.size - sizes[axis.result_dim], 0) for axis in axes), (0, 0, 0)]
    return lax.pad(data, data.dtype.type(0), margins).reshape(-1, scope.sizes[SAMPLE])


def cells(sizes: Sequence[tuple[str, int]]) -> Iterator[dict[str, int]]:
    """The `at` of each column, in row-major order."""
    labels = [label for label, _ in sizes]
    return (dict(zip(labels, index, strict=True)) for index in itertools.product(*(range(size) for _, size in sizes)))


def count_columns(widths: Mapping[Any, Sequence[tuple[str, int]]], advice: str) -> int:
    counts = {key: math.prod(size for _, size in sizes) for key, sizes in widths.items()}
    if (total := sum(counts.values())) > MAX_COLUMNS:
        key = max(counts, key=counts.__getitem__)
        raise LimitError(
            f"This request has {total:,} columns, {counts[key]:,} of them from {key[1]!r} split by "
            f"{dict(widths[key])}; "
            f"the limit is {MAX_COLUMNS:,}. {advice}"
        )
    return total
