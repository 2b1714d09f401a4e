"""Cutting samples into chunks that fit the cache and have few distinct shapes, since each shape is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedecomp.data import Dataset
from fedecomp.errors import LimitError
from fedecomp.graph import current
from fedecomp.inference.network import PARTLY_MISSING, Network
from fedecomp.inference.nodes import node_weights
from fedecomp.inference.windows import Windows
from fedecomp.plan import is_temporal

# All in cells: numbers that a sweep holds at once.
_CHUNK = {"cpu": 2**16, "other": 2**26}
_STACK = 3 * 2**19
_LARGEST_SAMPLE = 2**29
_WORTH_A_COMPILATION = 2**22
# A job under _LIGHT cells over all its passes is compiled quickly, in chunks of at most _SMALL.
_LIGHT, _SMALL = 2**25, 2**18
_FREE_PADDING = 2**19
# The samples that a chunk holds even if that outgrows the cache, and the cells at which that stops. A scan pays
# for every step, so it wants about _STEP cells in each.
_LANES = (32, 2**18)
_STEP, _CHAIN = 512, 2**21
_FEWEST_LANES = 16
# Unpadded samples share a Kalman smoother's covariances, which otherwise cost this many times their cells.
_KALMAN, _SMOOTHER_LANES = 8, (128, 2**21)
_DENSE_SHARE = 0.1
# The lengths and margins of windows, in the order in which they are tried. A light job's fit its usual shape.
_WINDOWS = ((512, 48), (512, 128), (2**12, 2**9), (2**15, 2**12))
_LIGHT_WINDOWS = ((256, 48), (256, 96))
# The level at which no sample is cut.
WHOLE = len(_WINDOWS)
# In steps of a chain among many: the cost of another shape, and of one step of a chain that runs alone.
_SHAPE_STEPS, _ALONE, _OUT_OF_CACHE = 2**15, 2.5, 2**16


@dataclass(frozen=True)
class Bucket:
    """Samples that are padded to the same `lengths`. `exact` plates have no padding.

    A chunk holds `size` samples, and a stack up to `depth` chunks. See `Stack` for `light`.
    """

    samples: np.ndarray
    lengths: Mapping[str, int]
    exact: frozenset[str]
    dense: bool
    size: int
    depth: int
    light: bool

    def chunks(self, samples: np.ndarray) -> int:
        return -(-len(samples) // self.size)

    def deal(self, workers: int) -> list[np.ndarray]:
        """The samples of each stack, in equal shares for the workers."""
        chunks = self.chunks(self.samples)
        stacks = min(chunks, workers * -(-chunks // (workers * self.depth)))
        ends = np.arange(1, stacks) * chunks // max(stacks, 1) * self.size
        return np.split(self.samples, ends) if chunks else []


class Layout:
    """The buckets of a data set, whose samples may be the `windows` of another's. `options` go to `plan_buckets`."""

    def __init__(self, network: Network, data: Dataset, windows: Windows | None = None, **options: Any) -> None:
        self.network, self.data, self.windows, self._options = network, data, windows, options
        self.buckets = plan_buckets(network, data, **options)
        self._levels: dict[int, Layout | None] = {}

    def in_windows(self, level: int) -> Layout | None:
        """With long samples cut, in margins that widen with the level. None where whole samples do as well."""
        if level not in self._levels:
            self._levels[level] = self._cut(level)
        return self._levels[level]

    def _cut(self, level: int) -> Layout | None:
        plate, light = self.network.divisible, self.buckets[0].light
        ladder = _LIGHT_WINDOWS if light else _WINDOWS
        if plate is None or level >= len(ladder) or (light and len(self.data) == 1):
            return None
        windows = Windows.of(self.data.lengths[plate], *ladder[level])
        if not (light or windows.partial.any()):
            return None
        data = self.data.cut(windows.owners, windows.starts, windows.lengths) if windows.partial.any() else self.data
        cut = Layout(self.network, data, windows, **self._options | ({"passes": 1} if light else {}))
        return cut if light or cut._cost(plate) < self._cost(plate) else None

    def _cost(self, plate: str) -> float:
        def steps(bucket: Bucket) -> float:
            length = bucket.lengths[plate]
            lanes = bucket.size if bucket.size > 1 else _ALONE * (1 + (length > _OUT_OF_CACHE))
            return _SHAPE_STEPS + bucket.chunks(bucket.samples) * lanes * length

        return sum(map(steps, self.buckets))


def _widths(network: Network, dense: bool) -> dict[tuple[str, ...], float]:
    """By plates, roughly how many cells each element needs."""
    graph, plan = network.graph, network.plan
    widths: dict[tuple[str, ...], float] = {(): 1}

    def count(name: str, cells: float) -> None:
        widths[graph[name].plates] = widths.get(graph[name].plates, 0) + cells

    def states(names: tuple[str, ...]) -> int:
        return math.prod(graph[name].states for name in names)

    for block in network.blocks.values():
        for step in block.steps:
            count(
                step.names[0], states(step.names + step.separator) * (states(step.names) if len(step.names) > 1 else 1)
            )
        for unit in block.units:
            size = sum(graph[name].size for name in unit.names)
            count(unit.names[0], states(unit.given) * size * (size if unit.method == "gaussian" else 1))
    for factor, density in network.densities.items():
        variable = factor.variable
        nodes = math.prod(len(node_weights(graph[n])) for n in factor.scope if plan.method(current(n)) == "quadrature")
        if not variable.shared and (density in network.direct or nodes > 1):
            count(variable.name, plan.cells(factor) * nodes)
        elif variable.is_data and factor.gaussian and factor.event_dims:
            gaps = network.missing.get(variable.name) == PARTLY_MISSING
            count(variable.name, variable.shape[-1] * (4 * plan.cells(factor) if gaps else variable.size / 2))
        elif variable.is_data:
            count(variable.name, 2 * variable.size)
    return widths | {v.plates: 3 for v in graph.variables.values() if v.counts and dense}


def _ladder(length: float, ratio: float, start: int = 1) -> int:
    """The least start * ratio ** k, rounded up, that holds the length."""
    return math.ceil(start * ratio ** max(0, math.ceil(math.log(max(length, 1) / start, ratio) - 1e-9)) - 1e-9)


def _merged(
    groups: list[tuple[np.ndarray, dict[str, int]]], cells: Callable[[Mapping[str, int]], float], worth: float
) -> None:
    """Join neighbouring groups while the padding costs less than compiling another shape."""

    def joined(i: int) -> tuple[float, dict[str, int]]:
        lengths = {plate: max(n, groups[i + 1][1][plate]) for plate, n in groups[i][1].items()}
        return sum(len(samples) * (cells(lengths) - cells(own)) for samples, own in groups[i : i + 2]), lengths

    groups.sort(key=lambda group: cells(group[1]))
    while len(groups) > 1:
        i = min(range(len(groups) - 1), key=lambda i: joined(i)[0])
        waste, lengths = joined(i)
        if waste > worth:
            break
        groups[i : i + 2] = [(np.sort(np.concatenate([groups[i][0], groups[i + 1][0]])), lengths)]


def _by_length(ragged: Mapping[str, np.ndarray], count: int) -> list[tuple[np.ndarray, dict[str, int]]]:
    if all(lengths.min() == lengths.max() for lengths in ragged.values()):
        return [(np.arange(count), {plate: max(1, int(lengths[0])) for plate, lengths in ragged.items()})]
    ratio = 2 ** (0.25 if len(ragged) == 1 else 0.5)
    rungs = np.stack([np.ceil(np.log(np.maximum(n, 1)) / math.log(ratio) - 1e-9) for n in ragged.values()], 1)
    which = np.unique(rungs, axis=0, return_inverse=True)[1].ravel()
    groups = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    return [(g, {plate: _ladder(int(n[g].max()), ratio) for plate, n in ragged.items()}) for g in groups]


def plan_buckets(
    network: Network, data: Dataset, extra: int = 0, dense: bool | None = None, groups: int = 1, passes: int = 1
) -> list[Bucket]:
    """Choose the shapes.

    Args:
        extra: Further cells for each sample, such as its result.
        dense: Whether counts are laid out over all categories. By default, where few are zero.
        groups: The number of separate fits that the samples are dealt to.
        passes: About how many sweeps each sample will get.
    """
    graph = network.graph
    bags = [variable for variable in graph.variables.values() if variable.counts]
    dense = bool(bags) and (all(data.density(bag.name) > _DENSE_SHARE for bag in bags) if dense is None else dense)
    settled = graph.capacities | {bag.plates[-1]: bag.states for bag in bags if dense}
    ragged = {plate: data.lengths[plate] for plate in graph.plates if plate not in settled}
    widths = _widths(network, dense)

    def cells(lengths: Mapping[str, int]) -> float:
        lengths = settled | dict(lengths)
        return extra + sum(width * math.prod(lengths[plate] for plate in plates) for plates, width in widths.items())

    alike = _by_length(ragged, len(data))
    smoothed = any(u.method == "gaussian" and is_temporal(graph, u.names) for u in network.plan.unit_of.values())
    lanes = _lanes(network, smoothed, bool(bags) and not dense)
    # A chain's cells take several times as long as others.
    _merged(alike, cells, _WORTH_A_COMPILATION / (8 if lanes[1] == _CHAIN else 1))
    buckets, work = [], sum(len(samples) * cells(tight) for samples, tight in alike)
    for samples, tight in alike:
        if cells(tight) > _LARGEST_SAMPLE:
            raise LimitError(
                f"Sample {samples[-1]}, with lengths {tight}, needs {cells(tight):,.0f} cells at once; the limit is "
                f"{_LARGEST_SAMPLE:,}. Cut it into several samples, or use a Q with smaller blocks (see model.explain)."
            )
        light = work * passes * (_KALMAN if smoothed else 1) < _LIGHT
        free = _FREE_PADDING / (_KALMAN if smoothed else 1) if light else -1
        ladders = ({plate: _ladder(n, *rung) for plate, n in tight.items()} for rung in ((4, 256), (4, 1), (2, 1)))
        rounded = next((n for n in ladders if len(samples) * (cells(n) - cells(tight)) <= free), None)
        exact = {plate for plate, n in tight.items() if rounded is None and data.lengths[plate][samples].min() == n}
        exact |= {plate for plate, length in graph.plates.items() if length}
        lengths = rounded or tight
        size = _chunk_size(cells(lengths), len(samples) / groups, *((_FEWEST_LANES, _SMALL) if light else lanes), light)
        depth = max(1, min(int(_STACK / cells(lengths) / size), 32))
        if len(data) == 1:
            size = depth = 1
        buckets.append(Bucket(samples, settled | lengths, frozenset(exact), dense, size, depth, light))
    return buckets


def _lanes(network: Network, smoothed: bool, sparse: bool) -> tuple[int, int]:
    if chains := [step.cost**0.5 for block in network.blocks.values() for step in block.steps if step.chain]:
        return max(_FEWEST_LANES, min(64, _ladder(_STEP / max(chains), 2))), _CHAIN
    # Rows gathered for sparse counts are vectorised along their states, not across samples.
    return _SMOOTHER_LANES if smoothed else (1, 1) if sparse else _LANES


def _chunk_size(cells: float, samples: float, lanes: int, most: float, light: bool) -> int:
    """As many samples as fit the cache. Loops are vectorised across `lanes` of them, or else within a single one.

    A light job's size does not depend on its number of samples, so all small data sets share one compilation.
    """

    def fitting(budget: float) -> int:
        return 1 << max(0, int(math.log2(budget / cells)))

    chunk = _CHUNK.get(jax.default_backend(), _CHUNK["other"])
    size = max(fitting(chunk // 8 if light else chunk), min(lanes, fitting(most)))
    size = min(size, 256 if light else _ladder(samples, 2))
    while not light and size > _FEWEST_LANES and -samples % size > samples / 5:
        size //= 2
    return size if size >= min(lanes, _FEWEST_LANES) else 1
