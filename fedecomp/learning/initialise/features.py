"""The observations as a matrix to cluster: one row for each element of some plates, such as a step or a whole sample.

A real input gives its standardised values; a count its root, and a positive number its logarithm. Where a row covers a
plate of varying length, it gives their mean and standard deviation over that plate. A discrete input gives the square
root of its histogram, so that Euclidean distances between rows are Hellinger distances.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array, issparse, vstack

from fedecomp.density.state import Batch
from fedecomp.families import support_of
from fedecomp.graph import Graph, Variable, is_lagged, lagged
from fedecomp.learning.initialise.clustering import directions
from fedecomp.learning.initialise.elements import Elements, HostStack, aligned, element_weights, neighbours
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.sites import View
from fedecomp.tensors import Tensor, plate_dim, plate_dims

# An input with more columns than these is reduced to fewer.
_WIDEST = 256
# Pairs are counted of up to this many categories.
_MOST_PAIRED = 64
# A size counts as at least this share of its mean.
_LEAST_RATIO = 1e-12


class Observations(NamedTuple):
    """What the latents of one view are guessed from.

    Attributes:
        values: (rows, columns).
        units: (columns,): what a real column was divided by. It is 0 for one that stands for categories.
        regressors: (rows, any number of columns), standardised.
        runs: Along a chain, the number of each row's sequence.
    """

    values: np.ndarray
    units: np.ndarray
    regressors: np.ndarray
    runs: np.ndarray | None

    @property
    def is_real(self) -> np.ndarray:
        return self.units > 0

    def at(self, rows: np.ndarray) -> Observations:
        """Some rows, by a mask or by rising numbers."""
        runs = None if self.runs is None else self.runs[rows]
        return Observations(self.values[rows], self.units, self.regressors[rows], runs)


class _Columns(NamedTuple):
    values: np.ndarray
    units: np.ndarray


class Features:
    """Reads observations from stacks. All that it reads of one input lies in the same space."""

    def __init__(self, graph: Graph, scaling: Scaling, rng: np.random.Generator) -> None:
        self.graph, self.scaling, self.rng = graph, scaling, rng
        self._projections: dict[tuple[str, int], np.ndarray] = {}

    def observations(self, stacks: Sequence[HostStack], elements: Elements, view: View, rank: int) -> Observations:
        """`rank` is the number of clusters or components that will be sought."""
        inputs = [self._of_input(stacks, elements, view, self.graph[name], rank) for name in view.inputs]
        regressors = [np.zeros((len(elements), 0))]
        for name in view.regressors:
            values = self._of_input(stacks, elements, view, self.graph[name], rank).values
            regressors.append(values[neighbours(elements.runs, -1)] if is_lagged(name) else values)
        return Observations(
            values=np.hstack([columns.values for columns in inputs]),
            units=np.concatenate([columns.units for columns in inputs]),
            regressors=np.hstack(regressors),
            runs=elements.runs if view.is_chain else None,
        )

    def _of_input(
        self, stacks: Sequence[HostStack], elements: Elements, view: View, variable: Variable, rank: int
    ) -> _Columns:
        parts = [self._of_batch(stack.batch, variable, view) for stack in stacks]
        if any(map(issparse, parts)):
            width = max(part.shape[1] for part in parts)
            for part in parts:
                part.resize(part.shape[0], width)
            rows = vstack(parts, "csr")[elements.real]
            # The columns of a crossed plate mean something else in each sample.
            ends = (np.flatnonzero(np.diff(elements.samples)) + 1).tolist() if view.crossed else []
            values = np.zeros((len(elements), rank + 1))
            for begin, end in zip([0, *ends], [*ends, len(elements)], strict=True):
                found = directions(rows[begin:end], rank, self.rng)
                values[begin:end, : found.shape[1]] = found
            return _Columns(values, np.zeros(rank + 1))

        values = np.concatenate(parts)[elements.real].astype(np.float64, copy=False)
        width = values.shape[1]
        if variable.states:
            return _Columns(values, np.zeros(width))
        is_projected = any(name == variable.name for name, _ in self._projections)
        return _Columns(values, np.ones(width) if is_projected else np.resize(self._scale(variable), width))

    def _scale(self, variable: Variable) -> np.ndarray:
        return np.ones(1) if _is_size(variable) else np.asarray(self.scaling.scales[variable.name]).ravel()

    def _standardised(self, value: np.ndarray, variable: Variable) -> np.ndarray:
        """The spread of a count or a size grows with its mean. That of the root, or of the logarithm, does not."""
        location = np.asarray(self.scaling.locations[variable.name]).ravel()
        if not _is_size(variable):
            return (value - location) / self._scale(variable)
        value, location = np.maximum(value, 0), np.where(location > 0, location, 1)
        if variable.support.is_discrete:
            return np.sqrt(value) - np.sqrt(location)
        return np.log(np.maximum(value / location, _LEAST_RATIO))

    def _of_batch(self, batch: Batch, variable: Variable, view: View) -> np.ndarray | csr_array:
        """One input's rows, with the padding. Wide histograms, and the rows of a matrix, are left sparse."""
        name = variable.name
        inner = [plate for plate in variable.plates if plate not in view.plates]
        value, weight = _by_row(batch, variable, view.plates, inner)
        if not variable.states:
            value = np.where(weight > 0, self._standardised(value, variable), 0)
        # Where the positions along a plate have a meaning, each gets columns of its own.
        is_pooled = not all(plate in self.graph.capacities or plate in view.crossed for plate in inner)
        if not is_pooled:
            value, weight = value.reshape(len(value), 1, -1), weight.reshape(len(value), 1, -1)
        if not variable.states and not is_pooled:
            return csr_array(value[:, 0]) if view.crossed else self._narrowed(name, value[:, 0])

        share = weight / np.maximum(weight.sum(1, keepdims=True), 1e-300)
        if not variable.states:
            return self._narrowed(name, _mean_and_deviation(value, share))
        states = variable.states
        if is_pooled and states <= _MOST_PAIRED and any(lagged(name) in f.parents for f in self.graph.touching[name]):
            # An observed chain is described by its transitions.
            value, share, states = value[:, :-1] * states + value[:, 1:], share[:, 1:], states**2
        roots = _histograms(value, share, states).sqrt()
        return roots if view.crossed or (is_pooled and roots.shape[1] > _WIDEST) else self._narrowed(name, roots)

    def _narrowed(self, name: str, values: np.ndarray | csr_array) -> np.ndarray:
        """Dense rows. Wide ones are projected at random, which keeps their distances."""
        width, narrow = values.shape[1], _WIDEST // 2
        if width <= _WIDEST:
            return values if isinstance(values, np.ndarray) else values.toarray()
        if (name, width) not in self._projections:
            self._projections[name, width] = self.rng.standard_normal((width, narrow), np.float32) / math.sqrt(narrow)
        return values @ self._projections[name, width]


def _is_size(variable: Variable) -> bool:
    """Whether it is observed, and may be any count or any positive number."""
    support = variable.support
    is_unbounded = not hasattr(support, "upper_bound") and not support_of(support).is_simplex
    return variable.role == "observed" and support_of(support).is_nonnegative and is_unbounded


def _by_row(
    batch: Batch, variable: Variable, plates: tuple[str, ...], inner: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """An input's values and weights, both (elements of `plates`, elements of the `inner` plates, own size)."""
    outer_dims = plate_dims(plates)
    dims = (*outer_dims, *map(plate_dim, inner), *variable.dims)
    weight = element_weights(batch, dims)
    if variable.name in batch.present:
        weight = weight * aligned(batch.present[variable.name], dims)
    # Dense counts have no values: their plate runs over the categories.
    tensor = batch.values.get(variable.name) or Tensor(np.arange(variable.states), (variable.time,))
    shape = (math.prod(weight.shape[: len(outer_dims)]), -1, variable.size)
    value, weight = np.broadcast_arrays(aligned(tensor, dims), weight)
    return value.reshape(shape), weight.reshape(shape)


def _mean_and_deviation(value: np.ndarray, share: np.ndarray) -> np.ndarray:
    """From (rows, pooled, columns) to (rows, 2 * columns)."""
    mean = (share * value).sum(1)
    variance = (share * (value - mean[:, None]) ** 2).sum(1)
    return np.hstack([mean, np.sqrt(variance)])


def _histograms(codes: np.ndarray, share: np.ndarray, states: int) -> csr_array:
    """From (rows, pooled, columns) to (rows, columns * states)."""
    counted = np.nonzero(share)
    row, _, column = counted
    cells = (row, column * states + codes[counted])
    return coo_array((share[counted], cells), (len(codes), codes.shape[2] * states)).tocsr()
