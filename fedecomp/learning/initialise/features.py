"""The observations as a matrix to cluster: one row for each element of some plates, such as a step or a whole sample.

A real input gives its standardised values. Where a row covers a plate of varying length, it gives their mean and
standard deviation over that plate. A discrete input gives the square root of its histogram, so that Euclidean
distances between rows are Hellinger distances.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.sparse import coo_array, csr_array, issparse, vstack

from fedecomp.density.state import Batch, Parameters
from fedecomp.execution.corpus import Corpus
from fedecomp.graph import Variable
from fedecomp.learning.initialise.clustering import directions
from fedecomp.tensors import Tensor, plate_dim, plate_dims

# An input with more columns than these is reduced to fewer.
_WIDEST = 256
# The steps of a chain that make up an element's context.
_CONTEXT = 5
# More than the samples in any part of a corpus.
_PART_STRIDE = 2**40


class Rows(NamedTuple):
    """A matrix of features.

    Attributes:
        values: (rows, columns), for all chunks end to end and with their padding.
        real: The rows that are not padding, in the order of the samples. No layout changes `values[real]`.
    """

    values: np.ndarray
    real: np.ndarray


class Features:
    """Turns the chunks of a corpus into rows, and rows back into chunks."""

    def __init__(self, corpus: Corpus, params: Parameters, rng: np.random.Generator) -> None:
        self.graph, self.rng = corpus.network.graph, rng
        self.locations = {name: np.asarray(location) for name, location in params.locations.items()}
        self.scales = {name: np.asarray(scale) for name, scale in params.scales.items()}
        self.chunks: list[Batch] = []
        self._sample_numbers: list[np.ndarray] = []
        for number, part in enumerate(corpus.parts()):
            for i in range(len(part.slots)):
                self.chunks.append(part.on_host(i))
                self._sample_numbers.append(number * _PART_STRIDE + part.padded(i))
        self._projections: dict[tuple[str, int], np.ndarray] = {}

    def rows(self, names: Sequence[str], plates: tuple[str, ...], in_context: bool, rank: int) -> Rows:
        """The inputs `names` side by side, for each element of `plates`.

        Args:
            in_context: Whether to add the mean of each row's neighbours along the last plate.
            rank: The number of clusters or components that will be sought.
        """
        masks = [_weights(chunk, plate_dims(plates)) > 0 for chunk in self.chunks]
        owners = [np.where(mask, number, -1).ravel() for mask, number in zip(masks, self._sample_numbers, strict=True)]
        owner = np.concatenate(owners)
        real = np.argsort(owner, kind="stable")[(owner < 0).sum() :]
        values = np.hstack([self._of_input(self.graph[name], plates, real, rank) for name in names])
        if in_context:
            values = np.hstack([values / 2, _neighbourhood_means(values, masks, len(plates) - 1)])
        return Rows(values, real)

    def tensors(self, values: np.ndarray, dim: str, plates: tuple[str, ...], dtype: np.dtype) -> list[Tensor]:
        """Undo `rows`: one tensor for each chunk, with the columns along `dim`."""
        dims = plate_dims(plates)
        shapes = [[dict(chunk.shape)[name] for name in dims] for chunk in self.chunks]
        parts = _split(values, [math.prod(shape) for shape in shapes])
        return [
            Tensor(part.T.reshape(-1, *shape).astype(dtype), (dim, *dims))
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def _of_input(self, variable: Variable, plates: tuple[str, ...], real: np.ndarray, rank: int) -> np.ndarray:
        parts = [self._of_chunk(chunk, variable, plates) for chunk in self.chunks]
        if not any(map(issparse, parts)):
            return np.concatenate(parts)
        histograms = vstack(parts, "csr")
        found = directions(histograms[real], rank, self.rng)
        values = np.zeros((histograms.shape[0], found.shape[1]))
        values[real] = found
        return values

    def _of_chunk(self, chunk: Batch, variable: Variable, plates: tuple[str, ...]) -> np.ndarray | csr_array:
        """One input's rows. Wide histograms of pooled elements are left sparse."""
        name = variable.name
        inner = [plate for plate in variable.plates if plate not in plates]
        value, weight = _by_row(chunk, variable, plates, inner)
        if not variable.states:
            value = (value - self.locations[name].ravel()) / self.scales[name].ravel() * (weight > 0)
        # Along plates of fixed length, each position gets columns of its own.
        is_pooled = not all(self.graph.plates[plate] for plate in inner)
        if not is_pooled:
            value, weight = value.reshape(len(value), 1, -1), weight.reshape(len(value), 1, -1)
        share = weight / np.maximum(weight.sum(1, keepdims=True), 1e-300)

        if not variable.states:
            return self._narrowed(name, _mean_and_deviation(value, share))
        roots = _histograms(value, share, variable.states).sqrt()
        return roots if is_pooled and roots.shape[1] > _WIDEST else self._narrowed(name, roots)

    def _narrowed(self, name: str, values: np.ndarray | csr_array) -> np.ndarray:
        """Dense rows. Wide ones are projected at random, which keeps their distances."""
        width, narrow = values.shape[1], _WIDEST // 2
        if width <= _WIDEST:
            return values if isinstance(values, np.ndarray) else values.toarray()
        if (name, width) not in self._projections:
            self._projections[name, width] = self.rng.standard_normal((width, narrow), np.float32) / math.sqrt(narrow)
        return values @ self._projections[name, width]


def _aligned(tensor: Tensor, dims: Sequence[str]) -> np.ndarray:
    """The tensor's array with these dimensions, of length 1 where it lacks one."""
    order = [tensor.dims.index(dim) for dim in dims if dim in tensor.dims]
    lacking = [i for i, dim in enumerate(dims) if dim not in tensor.dims]
    return np.expand_dims(tensor.data.transpose(order), lacking)


def _weights(chunk: Batch, dims: Sequence[str]) -> np.ndarray:
    """How much each element counts; 0 for padding. Dimensions that are not plates have length 1."""
    sizes = dict(chunk.shape)
    weights = np.ones([sizes.get(dim, 1) for dim in dims])
    for dim in dims:
        if dim in chunk.weights:
            weights = weights * _aligned(chunk.weights[dim], dims)
    return weights


def _by_row(
    chunk: Batch, variable: Variable, plates: tuple[str, ...], inner: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """An input's values and weights, both (elements of `plates`, elements of the `inner` plates, own size)."""
    outer_dims = plate_dims(plates)
    dims = (*outer_dims, *map(plate_dim, inner), *variable.dims)
    weight = _weights(chunk, dims)
    if variable.name in chunk.present:
        weight = weight * _aligned(chunk.present[variable.name], dims)
    # Dense counts have no values: their plate runs over the categories.
    tensor = chunk.values.get(variable.name) or Tensor(np.arange(variable.states), (variable.time,))
    shape = (math.prod(weight.shape[: len(outer_dims)]), -1, variable.size)
    value, weight = np.broadcast_arrays(_aligned(tensor, dims), weight)
    return value.reshape(shape), weight.reshape(shape)


def _mean_and_deviation(value: np.ndarray, share: np.ndarray) -> np.ndarray:
    """From (rows, pooled, columns) to (rows, 2 * columns), or to (rows, columns) if nothing is pooled."""
    mean = (share * value).sum(1)
    if value.shape[1] == 1:
        return mean
    variance = (share * (value - mean[:, None]) ** 2).sum(1)
    return np.hstack([mean, np.sqrt(variance)])


def _histograms(codes: np.ndarray, share: np.ndarray, states: int) -> csr_array:
    """From (rows, pooled, columns) to (rows, columns * states)."""
    counted = np.nonzero(share)
    row, _, column = counted
    cells = (row, column * states + codes[counted])
    return coo_array((share[counted], cells), (len(codes), codes.shape[2] * states)).tocsr()


def _neighbourhood_means(values: np.ndarray, masks: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Each row's mean over a window along one axis of its chunk. Padding counts as zero."""
    means = []
    for part, mask in zip(_split(values, [mask.size for mask in masks]), masks, strict=True):
        grid = part.reshape(*mask.shape, -1) * mask[..., None]
        means.append(uniform_filter1d(grid, _CONTEXT, axis, mode="constant").reshape(part.shape))
    return np.concatenate(means)


def _split(values: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(counts)[:-1])
