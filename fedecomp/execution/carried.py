"""What each sample's Q carries from one EM step to the next: in stacks of chunks, and in a form that has no layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fedecomp.density.state import Posterior
from fedecomp.tensors import SAMPLE, Array, Tensor, is_plate


def _is_tensor(node: object) -> bool:
    return isinstance(node, Tensor)


def _sample_first(dims: Sequence[str]) -> list[str]:
    plates = sorted(dim for dim in dims if is_plate(dim) and dim != SAMPLE)
    return [SAMPLE, *plates, *(dim for dim in dims if not is_plate(dim))]


def unstacked(stacked: Tensor, count: int) -> Tensor:
    """The first `count` samples of a tensor whose data has a leading axis of chunks, as (samples, *plates, *rest)."""
    dims = _sample_first(stacked.dims)
    data = np.asarray(stacked.data).transpose(0, *(1 + stacked.dims.index(dim) for dim in dims))
    size = data.shape[1]
    chunks = math.ceil(count / size)
    rows = data[:chunks].reshape(chunks * size, *data.shape[2:])
    return Tensor(rows[:count], tuple(dims))


def _restacked(rows: np.ndarray, like: Tensor) -> Tensor:
    """Undo `unstacked`. The padding keeps the values of `like`."""
    dims = _sample_first(like.dims)
    data = np.array(like.data)
    by_sample = data.transpose(0, *(1 + like.dims.index(dim) for dim in dims))
    by_sample[np.divmod(np.arange(len(rows)), by_sample.shape[1])] = rows
    return Tensor(data, like.dims)


class StackedQ(NamedTuple):
    """The Q of one stack's samples.

    Attributes:
        samples: Their indices in their part of the corpus.
        masks: By plate dimension that has padding or empty counts, (samples, *plates): true at real elements.
    """

    samples: np.ndarray
    masks: Mapping[str, Tensor]
    posterior: Posterior

    @classmethod
    def of(cls, samples: np.ndarray, weights: Mapping[str, Tensor], posterior: Posterior) -> StackedQ:
        """`weights` are those of the stack's chunks. Only the plates that Q stands in get a mask."""
        dims = {dim for tensor in jax.tree.leaves(posterior, _is_tensor) for dim in tensor.dims} - {SAMPLE}
        plates = {dim: unstacked(weight, len(samples)) for dim, weight in weights.items() if dim in dims}
        return cls(samples, {dim: weight.map(lambda x: x > 0) for dim, weight in plates.items()}, posterior)

    @property
    def tensors(self) -> list[Tensor]:
        return jax.tree.leaves(self.posterior, _is_tensor)

    def rows(self) -> list[Tensor]:
        """Each of `tensors`, as (samples, *plates, *rest)."""
        return [unstacked(tensor, len(self.samples)) for tensor in self.tensors]

    def with_rows(self, rows: Sequence[np.ndarray]) -> StackedQ:
        """Undo `rows`, with these numbers."""
        tensors = [_restacked(array, like) for array, like in zip(rows, self.tensors, strict=True)]
        return self._replace(posterior=jax.tree.unflatten(jax.tree.structure(self.posterior, _is_tensor), tensors))

    def real(self, rows: Tensor) -> np.ndarray:
        """(samples, *plates): where one of `rows()` holds an element of the data."""
        dims = [dim for dim in rows.dims if is_plate(dim)]
        real = np.ones(rows.data.shape[: len(dims)], bool)
        for mask in (self.masks[dim] for dim in dims if dim in self.masks):
            real &= np.expand_dims(mask.data, [axis for axis, dim in enumerate(dims) if dim not in mask.dims])
        return real


# By part of the corpus, by stack. Empty if Q is exact, since then nothing is carried.
Carried = Sequence[Sequence[StackedQ]]


def _places(stacks: Sequence[StackedQ], masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each stack, the positions of its real elements among all of the part's, in the order of the samples."""
    counts = [mask.sum(tuple(range(1, mask.ndim))) for mask in masks]
    owners = np.concatenate([stack.samples.repeat(count) for stack, count in zip(stacks, counts, strict=True)])
    places = np.empty(len(owners), np.int64)
    places[np.argsort(owners, kind="stable")] = np.arange(len(owners))
    return np.split(places, np.cumsum([count.sum() for count in counts])[:-1])


class _Elements(NamedTuple):
    """One tensor of one stack's Q.

    Attributes:
        rows: (samples, *plates, *rest).
        real: (samples, *plates), true at the elements of the data.
        places: The position of each of those among all of the part's elements.
    """

    rows: Array
    real: np.ndarray
    places: np.ndarray


def _by_tensor(stacks: Sequence[StackedQ]) -> Iterator[list[_Elements]]:
    """For each tensor of Q, its elements in each stack."""
    for tensors in zip(*(stack.rows() for stack in stacks), strict=True):
        masks = [stack.real(tensor) for stack, tensor in zip(stacks, tensors, strict=True)]
        found = zip(tensors, masks, _places(stacks, masks), strict=True)
        yield [_Elements(tensor.data, mask, places) for tensor, mask, places in found]


def by_element(carried: Carried) -> list[np.ndarray]:
    """Each tensor of Q as (elements, *rest), in the order of the samples and of their elements, without padding."""
    parts = []
    for stacks in carried:
        arrays = []
        for by_stack in _by_tensor(stacks):
            values = np.concatenate([elements.rows[elements.real] for elements in by_stack])
            places = np.concatenate([elements.places for elements in by_stack])
            arrays.append(values[np.argsort(places)])
        parts.append(arrays)
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def from_elements(arrays: Sequence[np.ndarray], start: Carried) -> Carried:
    """Undo `by_element`, in the layout of `start`."""
    unread = list(arrays)
    carried = []
    for stacks in start:
        filled: list[list[np.ndarray]] = [[] for _ in stacks]
        for i, by_stack in enumerate(_by_tensor(stacks)):
            for stacks_tensors, elements in zip(filled, by_stack, strict=True):
                rows = np.array(elements.rows)
                rows[elements.real] = unread[i][elements.places]
                stacks_tensors.append(rows)
            count = sum(len(elements.places) for elements in by_stack)
            unread[i] = unread[i][count:]
        carried.append([stack.with_rows(rows) for stack, rows in zip(stacks, filled, strict=True)])
    return carried
