"""The elements of some plates as the rows of a matrix, and the way between those rows and a corpus's padded stacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedecomp.density.state import Batch
from fedecomp.execution.stacks import Stacks
from fedecomp.tensors import Tensor, plate_dims

# More than the samples in any part of a corpus.
_PART_STRIDE = 2**40


class HostStack(NamedTuple):
    """One stack as a batch of NumPy arrays, and a number for each of its samples that rises through the corpus."""

    batch: Batch
    samples: np.ndarray


def on_host(parts: Sequence[Stacks]) -> list[HostStack]:
    return [
        HostStack(part.on_host(i), number * _PART_STRIDE + part.padded(i))
        for number, part in enumerate(parts)
        for i in range(len(part.slots))
    ]


def aligned(tensor: Tensor, dims: Sequence[str]) -> np.ndarray:
    """The tensor's array with these dimensions, of length 1 where it lacks one."""
    order = [tensor.dims.index(dim) for dim in dims if dim in tensor.dims]
    lacking = [i for i, dim in enumerate(dims) if dim not in tensor.dims]
    return np.expand_dims(np.asarray(tensor.data).transpose(order), lacking)


def element_weights(batch: Batch, dims: Sequence[str]) -> np.ndarray:
    """How much each element counts; 0 for padding. Dimensions that are not plates have length 1."""
    sizes = dict(batch.shape)
    weights = np.ones([sizes.get(dim, 1) for dim in dims])
    for dim in dims:
        if dim in batch.weights:
            weights = weights * aligned(batch.weights[dim], dims)
    return weights


class Elements:
    """The elements that are not padding: sample by sample, with the last plate fastest. No layout changes that order.

    Attributes:
        real: Where each lies among the padded elements of all stacks, end to end.
        samples: The number of each one's sample.
    """

    def __init__(self, stacks: Sequence[HostStack], plates: tuple[str, ...]) -> None:
        self.dims = plate_dims(plates)
        masks = [element_weights(stack.batch, self.dims) > 0 for stack in stacks]
        self._shapes = [mask.shape for mask in masks]
        owners = [np.where(mask, stack.samples, -1).ravel() for mask, stack in zip(masks, stacks, strict=True)]
        owner = np.concatenate(owners)
        self._padded = len(owner)
        self.real = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
        self.samples = owner[self.real]

    def __len__(self) -> int:
        return len(self.real)

    @cached_property
    def runs(self) -> np.ndarray:
        """For each element, the number of its run along the last plate."""
        steps = np.concatenate([np.broadcast_to(np.arange(s[-2])[:, None], s).ravel() for s in self._shapes])
        begins = (np.diff(steps[self.real], prepend=0) <= 0) | (np.diff(self.samples, prepend=-1) != 0)
        return np.cumsum(begins) - 1

    def rows(self, tensors: Sequence[Tensor], axes: Sequence[str]) -> np.ndarray:
        """From one tensor for each stack to (elements, the entries along `axes`)."""
        parts = []
        for tensor, shape in zip(tensors, self._shapes, strict=True):
            array = aligned(tensor, [*self.dims, *axes])
            parts.append(np.broadcast_to(array, shape + array.shape[len(shape) :]).reshape(math.prod(shape), -1))
        return np.concatenate(parts)[self.real]

    def tensors(self, rows: np.ndarray, axes: dict[str, int], dtype: np.dtype) -> list[Tensor]:
        """Undo `rows`. The padding gets the first row, which is a valid value."""
        padded = np.empty((rows.shape[1], self._padded), dtype)
        padded[:] = rows[0][:, None]
        padded[:, self.real] = rows.T
        parts = np.split(padded, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1], axis=1)
        return [
            Tensor(part.reshape(*axes.values(), *shape), (*axes, *self.dims))
            for part, shape in zip(parts, self._shapes, strict=True)
        ]


def neighbours(runs: np.ndarray, offset: int) -> np.ndarray:
    """For each row, the one that lies `offset` steps on in its run, or else the nearest end of that run."""
    first, end = runs.searchsorted(runs), runs.searchsorted(runs, "right")
    return np.clip(np.arange(len(runs)) + offset, first, end - 1)
