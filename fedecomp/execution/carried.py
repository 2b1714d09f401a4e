"""What each sample's Q carries from one EM step to the next: in stacks of chunks, and in a form that has no layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fedecomp.density.state import Posterior
from fedecomp.tensors import SAMPLE, Tensor, is_plate


def _is_tensor(node: object) -> bool:
    return isinstance(node, Tensor)


def _sample_first(dims: Sequence[str]) -> list[str]:
    plates = sorted(dim for dim in dims if is_plate(dim) and dim != SAMPLE)
    return [SAMPLE, *plates, *(dim for dim in dims if not is_plate(dim))]


def unstacked(stacked: Tensor, count: int) -> Tensor:
    """The first `count` samples of a tensor whose data has a leading axis of chunks, as (samples, *plates, *rest)."""
    dims = _sample_first(stacked.dims)
    data = np.asarray(stacked.data).transpose(0, *(1 + stacked.dims.index(dim) for dim in dims))
    chunks = -(-count // data.shape[1])
    return Tensor(data[:chunks].reshape(chunks * data.shape[1], *data.shape[2:])[:count], tuple(dims))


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
    beliefs: Posterior

    @classmethod
    def of(cls, samples: np.ndarray, weights: Mapping[str, Tensor], beliefs: Posterior) -> StackedQ:
        """`weights` are those of the stack's chunks. Only the plates that Q stands in get a mask."""
        dims = {dim for tensor in jax.tree.leaves(beliefs, _is_tensor) for dim in tensor.dims} - {SAMPLE}
        plates = {dim: unstacked(weight, len(samples)) for dim, weight in weights.items() if dim in dims}
        return cls(samples, {dim: weight.map(lambda x: x > 0) for dim, weight in plates.items()}, beliefs)

    @property
    def tensors(self) -> list[Tensor]:
        return jax.tree.leaves(self.beliefs, _is_tensor)

    def rows(self) -> list[Tensor]:
        """Each of `tensors`, as (samples, *plates, *rest)."""
        return [unstacked(tensor, len(self.samples)) for tensor in self.tensors]

    def with_rows(self, rows: Sequence[np.ndarray]) -> StackedQ:
        tensors = [_restacked(array, like) for array, like in zip(rows, self.tensors, strict=True)]
        return self._replace(beliefs=jax.tree.unflatten(jax.tree.structure(self.beliefs, _is_tensor), tensors))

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


def _by_tensor(stacks: Sequence[StackedQ]) -> Iterator[tuple[Sequence[Tensor], list[np.ndarray], list[np.ndarray]]]:
    """For each tensor of Q: its rows, the mask of their real elements, and those elements' places, all by stack."""
    for rows in zip(*(stack.rows() for stack in stacks), strict=True):
        masks = [stack.real(each) for stack, each in zip(stacks, rows, strict=True)]
        yield rows, masks, _places(stacks, masks)


def by_element(carried: Carried) -> list[np.ndarray]:
    """Each tensor of Q as (elements, *rest), in the order of the samples and of their elements, without padding."""
    parts = []
    for stacks in carried:
        arrays = []
        for rows, masks, places in _by_tensor(stacks):
            elements = np.concatenate([each.data[mask] for each, mask in zip(rows, masks, strict=True)])
            arrays.append(elements[np.argsort(np.concatenate(places))])
        parts.append(arrays)
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def from_elements(arrays: Sequence[np.ndarray], start: Carried) -> Carried:
    """Undo `by_element`, in the layout of `start`."""
    left, carried = list(arrays), []
    for stacks in start:
        filled: list[list[np.ndarray]] = [[] for _ in stacks]
        for i, (rows, masks, places) in enumerate(_by_tensor(stacks)):
            for found, each, mask, place in zip(filled, rows, masks, places, strict=True):
                found.append(np.array(each.data))
                found[-1][mask] = left[i][place]
            left[i] = left[i][sum(map(len, places)) :]
        carried.append([stack.with_rows(rows) for stack, rows in zip(stacks, filled, strict=True)])
    return carried
