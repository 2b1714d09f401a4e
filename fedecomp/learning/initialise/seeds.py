"""First guesses at the latents, from the observations below them in the graph.

A discrete latent gets the k-means clusters of those observations, and a Gaussian one that a parameter multiplies gets
their principal components. Latents with the same children take turns on what the earlier ones left unexplained.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.sparse import coo_array, issparse, vstack

from fedecomp.density.state import Batch, Parameters
from fedecomp.execution.corpus import Corpus
from fedecomp.graph import Graph, Variable, current, interacts
from fedecomp.learning.initialise.clustering import directions, kmeans, nearest, principal_scores
from fedecomp.plan import Plan, is_temporal, spread_of
from fedecomp.tensors import Tensor, is_plate, plate_dim, plate_dims

_WIDEST = 256
_WINDOW = 5
# Clusters of categories are rough, so only this share of the belief goes to the nearest one.
_TRUST_IN_CATEGORIES = 0.8


def _observed_below(graph: Graph, name: str) -> tuple[str, ...]:
    seen, stack = set[str](), [name]
    while stack:
        children = {factor.variable.name for factor in graph.children(stack.pop())} - seen
        seen |= children
        stack += [child for child in children if not graph[child].is_data]
    return graph.ordered(n for n in seen if graph[n].is_data and n != name)


def _array(tensor: Tensor, dims: Sequence[str]) -> np.ndarray:
    order = [tensor.dims.index(dim) for dim in dims if dim in tensor.dims]
    return np.expand_dims(tensor.data.transpose(order), [i for i, dim in enumerate(dims) if dim not in tensor.dims])


def _weights(chunk: Batch, dims: Sequence[str]) -> np.ndarray:
    sizes = dict(chunk.shape)
    masks = (_array(chunk.weights[dim], dims) for dim in dims if dim in chunk.weights)
    return math.prod(masks, start=np.ones([sizes.get(dim, 1) for dim in dims]))


class _Features:
    """Rows of numbers that describe each element of some plates, chunk by chunk."""

    def __init__(self, corpus: Corpus, params: Parameters, rng: np.random.Generator) -> None:
        slots = [(number, part, i) for number, part in enumerate(corpus.parts()) for i in range(len(part.slots))]
        self.graph, self.rng = corpus.network.graph, rng
        self.chunks = [part.on_host(i) for _, part, i in slots]
        self._ranks = [(number << 40) + part.padded(i) for number, part, i in slots]
        self.typical, self.units = (
            {name: np.asarray(x) for name, x in field.items()} for field in (params.locations, params.scales)
        )
        self._projections: dict[tuple[str, int], np.ndarray] = {}

    def _narrow(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A random projection keeps the distances between wide rows."""
        width = rows.shape[1]
        if width <= _WIDEST:
            return rows if isinstance(rows, np.ndarray) else rows.toarray()
        if (name, width) not in self._projections:
            self._projections[name, width] = self.rng.standard_normal((width, _WIDEST // 2), np.float32) / math.sqrt(
                _WIDEST // 2
            )
        return rows @ self._projections[name, width]

    def _of(self, chunk: Batch, variable: Variable, plates: tuple[str, ...]) -> Any:
        """One input's rows. Wide histograms are left sparse."""
        outer, name = plate_dims(plates), variable.name
        inner = [plate_dim(plate) for plate in variable.plates if plate not in plates]
        dims = (*outer, *inner, *variable.dims)
        weight = _weights(chunk, dims) * (_array(chunk.present[name], dims) if name in chunk.present else 1)
        value = _array(chunk.values.get(name) or Tensor(np.arange(variable.states), (variable.time,)), dims)
        rows = math.prod(weight.shape[: len(outer)])
        value, weight = (x.reshape(rows, -1, variable.size) for x in np.broadcast_arrays(value, weight))
        if not variable.states:
            value = (value - self.typical[name].ravel()) / self.units[name].ravel() * (weight > 0)
        pooled = not all(self.graph.plates[dim[1:]] for dim in inner)
        if not pooled:
            value, weight = value.reshape(rows, 1, -1), weight.reshape(rows, 1, -1)
        share = weight / np.maximum(weight.sum(1, keepdims=True), 1e-300)
        if variable.states:
            row, _, column = where = np.nonzero(share)
            cells = (row, column * variable.states + value[where])
            histogram = coo_array((share[where], cells), (rows, value.shape[2] * variable.states)).tocsr()
            wide = pooled and histogram.shape[1] > _WIDEST
            return histogram.sqrt() if wide else self._narrow(name, histogram.sqrt())
        mean = (share * value).sum(1)
        if value.shape[1] == 1:
            return self._narrow(name, mean)
        return self._narrow(name, np.hstack([mean, np.sqrt((share * (value - mean[:, None]) ** 2).sum(1))]))

    def rows(
        self, names: Sequence[str], plates: tuple[str, ...], in_context: bool, rank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """All chunks' rows end to end, and the real ones' positions in the order of the samples, whatever the layout.

        `in_context` adds the mean of each row's neighbours. `rank` is the number of groups or directions sought.
        """
        shown = [_weights(chunk, plate_dims(plates)) > 0 for chunk in self.chunks]
        owners = np.concatenate([np.where(mask, r, -1).ravel() for mask, r in zip(shown, self._ranks, strict=True)])
        real = np.argsort(owners, kind="stable")[(owners < 0).sum() :]

        def of_input(name: str) -> np.ndarray:
            parts = [self._of(chunk, self.graph[name], plates) for chunk in self.chunks]
            if not any(map(issparse, parts)):
                return np.concatenate(parts)
            found = directions(vstack(parts, "csr")[real], rank, self.rng)
            rows = np.zeros((len(owners), found.shape[1]))
            rows[real] = found
            return rows

        rows = np.hstack(list(map(of_input, names)))
        if not in_context:
            return rows, real
        around = []
        for part, mask in zip(np.split(rows, np.cumsum([mask.size for mask in shown])[:-1]), shown, strict=True):
            grid = part.reshape(*mask.shape, -1) * mask[..., None]
            around.append(uniform_filter1d(grid, _WINDOW, len(plates) - 1, mode="constant").reshape(part.shape))
        return np.hstack([rows / 2, np.concatenate(around)]), real

    def spread(self, rows: np.ndarray, dim: str, plates: tuple[str, ...], dtype: np.dtype) -> list[Tensor]:
        """Undo `rows`: one tensor for each chunk."""
        dims = plate_dims(plates)
        shapes = [[dict(chunk.shape)[d] for d in dims] for chunk in self.chunks]
        parts = np.split(rows, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [
            Tensor(part.T.reshape(-1, *shape).astype(dtype), (dim, *dims))
            for part, shape in zip(parts, shapes, strict=True)
        ]


def _wants_seed(plan: Plan, name: str, given: Collection[str]) -> bool:
    """No seed is needed where the user's start already tells the states apart, or where inference finds the scale."""
    graph = plan.graph
    children = [factor for factor in graph.children(name) if factor.variable.name != name]
    if any(
        factor.parents.intersection(given) - (spread_of(factor)[0].inputs if factor.gaussian else set())
        for factor in children
    ):
        return False
    if not plan.is_gaussian(name):
        return graph[name].states > 1 and graph[name].role == "latent"
    locs = [factor.arguments["loc"] for factor in children]
    return any(not is_plate(n) and graph[n].shared and interacts(loc, name, n) for loc in locs for n in loc.inputs)


def make_seeds(
    corpus: Corpus, params: Parameters, given: Collection[str], rng: np.random.Generator
) -> list[dict[str, Tensor]]:
    """For each stack: probabilities of discrete latents, and means of Gaussian ones."""
    plan, graph = corpus.network.plan, corpus.network.graph
    features = _Features(corpus, params, rng)
    seeds: list[dict[str, Tensor]] = [{} for _ in features.chunks]
    unexplained: dict[tuple[object, ...], tuple[np.ndarray, np.ndarray]] = {}
    for name in sorted(
        (n for n in graph.ordered(plan.block_of) if _wants_seed(plan, n, given)), key=lambda n: not graph[n].states
    ):
        variable, below = graph[name], _observed_below(graph, name)
        if not below:
            continue
        categorical = all(graph[n].states for n in below)
        # One category says little about its cause. A chain's neighbours say more, and else the rest of the sample.
        lone = (
            categorical and len(below) == 1 and graph[below[0]].plates == variable.plates and not graph[below[0]].shape
        )
        temporal = is_temporal(graph, [name])
        plates = variable.plates[:-1] if lone and not temporal else variable.plates
        in_context = temporal and (lone or variable.size > sum(graph[n].size for n in below))
        direct = any(name in map(current, factor.parents) for n in below for factor in graph.touching[n])
        key = (below, plates, in_context, direct or name)
        rows, real = unexplained.get(key) or features.rows(below, plates, in_context, variable.states or variable.size)
        if not len(real):
            continue
        if variable.states:
            centres = kmeans(rows[real], variable.states, rng)
            labels, trust = nearest(rows, centres), _TRUST_IN_CATEGORIES if categorical else 1.0
            guess, rest = (
                np.eye(variable.states)[labels] * trust + (1 - trust) / variable.states,
                rows - centres[labels],
            )
            tensors = features.spread(guess, name, plates, corpus.network.dtype)
        else:
            guess, rest = np.zeros((len(rows), variable.size)), rows.copy()
            guess[real], rest[real] = principal_scores(rows[real] - rows[real].mean(0), variable.size, rng)
            tensors = features.spread(guess, "%0", plates, np.dtype(np.float64))
        unexplained[key] = rest, real
        for found, tensor in zip(seeds, tensors, strict=True):
            found[name] = tensor
    return seeds
