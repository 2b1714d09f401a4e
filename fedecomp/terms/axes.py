"""The axes that a result is split along, pooling them into runs, and naming the columns that they give."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.scope import Scope
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Graph
from fedecomp.tensors import SAMPLE, Operand, Tensor, add, is_plate, lift, plate_dim
from fedecomp.terms.columns import Column

MAX_COLUMNS = 2**22

# By kept plate or axis, its number of runs if it is pooled.
Runs = Mapping[str, int | None]
Keep = str | Sequence[str] | Runs


@dataclass(frozen=True)
class Axis:
    """The dimension `dim`, left standing as `size` columns. If it is `pooled`, each column adds up one run of it.

    Attributes:
        label: Its name in the columns.
    """

    label: str
    dim: str
    size: int
    pooled: bool = False

    @property
    def result_dim(self) -> str:
        return "%runs of " + self.dim if self.pooled else self.dim


class Heading(NamedTuple):
    """What some adjacent columns have in common. `kind` and `factor` are those of a `Column`.

    Attributes:
        sizes: The label and length of each axis that the columns run along, in row-major order.
        place: The label and index of each axis along which they all stand at one position.
    """

    kind: str
    factor: str | None
    sizes: tuple[tuple[str, int], ...]
    place: tuple[tuple[str, int], ...] = ()

    @property
    def width(self) -> int:
        return math.prod(size for _, size in self.sizes)

    def columns(self) -> list[Column]:
        indices = [[(label, index) for index in range(size)] for label, size in self.sizes]
        return [Column(self.kind, self.factor, dict(self.place + at)) for at in itertools.product(*indices)]


def count_columns(headings: Collection[Heading], advice: str) -> int:
    """Raises, with the `advice`, if there are too many."""
    total = sum(heading.width for heading in headings)
    if total > MAX_COLUMNS:
        widest = max(headings, key=lambda heading: heading.width)
        raise LimitError(
            f"This request has {total:,} columns, {widest.width:,} of them from {widest.factor!r} split by "
            f"{dict(widest.sizes)}; the limit is {MAX_COLUMNS:,}. {advice}"
        )
    return total


def read_keep(graph: Graph, keep: Keep) -> Runs:
    """Check the user's `keep`."""
    runs: Runs
    if isinstance(keep, Mapping):
        runs = keep
    elif isinstance(keep, str):
        runs = {keep: None}
    else:
        runs = dict.fromkeys(keep or ())
    axes = [axis for variable in graph.declared.values() if not variable.shared for axis in variable.axes]
    known = [*graph.plates, *dict.fromkeys(axes)]
    for name, count in runs.items():
        if name not in known:
            raise DeclarationError(f"keep names {name!r}, which is no plate or axis of the model. It has {known}.")
        if count is not None and (not isinstance(count, Integral) or int(count) < 1):
            raise DeclarationError(f"keep must pool {name!r} into a positive whole number of runs; got {count!r}.")
    return {name: None if count is None else int(count) for name, count in runs.items()}


def plate_axis(graph: Graph, plate: str, runs: int | None, lengths: Mapping[str, int]) -> Axis:
    """A kept plate. `lengths` has those plates that have one length in the fit."""
    bags = [variable.name for variable in graph.declared.values() if variable.counts and variable.plates[-1] == plate]
    if bags:
        raise DeclarationError(
            f"The plate {plate!r} is a bag without order, so it cannot be kept. To split by its categories, name "
            f'{bags[0]!r} in the granularity, as in {{"{bags[0]}": ("{bags[0]}",)}}.'
        )
    if runs is None and plate not in lengths:
        raise DeclarationError(
            f"The plate {plate!r} has no one length in this fit, so it cannot be kept whole. Pool it into runs, as in "
            f'keep={{"{plate}": 4}}.'
        )
    return Axis(plate, plate_dim(plate), runs or lengths[plate], pooled=runs is not None)


def pooling(scope: Scope, axes: Iterable[Axis], own_sizes: Mapping[str, int]) -> list[Operand]:
    """For each pooled axis, the 0-1 matrix that adds its elements up into runs. `own_sizes` are those of own axes."""
    matrices: list[Operand] = []
    for axis in axes:
        if axis.pooled:
            size = scope.sizes[axis.dim] if is_plate(axis.dim) else own_sizes[axis.dim]
            matrices.append(_to_runs(scope, axis, size))
    return matrices


def _to_runs(scope: Scope, axis: Axis, size: int) -> Tensor:
    """Element t of a sample's T goes to run floor(runs * t / T). `size` includes the padding, and T does not."""
    mask, excerpt = scope.batch.weights.get(axis.dim), scope.batch.excerpt
    start = Tensor(np.array(0, np.int64))
    if mask is None:
        length = Tensor(np.array(size, np.int64))
    elif excerpt is None:
        length = mask.astype(np.int64).sum([axis.dim])
    else:
        start, length = excerpt.start, excerpt.total
    scaled_positions = add([Tensor(np.arange(size), (axis.dim,)), start]).scale(axis.size)
    runs = Tensor(np.arange(axis.size), (axis.result_dim,))
    return lift(lambda t, n, run: t // jnp.maximum(n, 1) == run, scaled_positions, length, runs).astype(scope.dtype)


def as_columns(scope: Scope, tensor: Tensor, axes: Sequence[Axis]) -> jax.Array:
    """(columns, samples). A plate that is kept whole loses its padding."""
    samples = scope.sizes[SAMPLE]
    sizes = {axis.result_dim: tensor.sizes.get(axis.result_dim, axis.size) for axis in axes}
    data = tensor.expand(sizes | {SAMPLE: samples}).data
    # A negative margin cuts elements off.
    margins = [(0, axis.size - sizes[axis.result_dim], 0) for axis in axes]
    return lax.pad(data, data.dtype.type(0), [*margins, (0, 0, 0)]).reshape(-1, samples)
