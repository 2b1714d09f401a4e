"""Cutting samples into chunks that fit the cache and have few distinct shapes, since each shape is compiled."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fedecomp.data import Dataset
from fedecomp.density.network import Network
from fedecomp.errors import LimitError
from fedecomp.execution.cache import cached
from fedecomp.execution.windows import Windows, divisible_plate
from fedecomp.graph import current
from fedecomp.plan import Form, is_temporal

# All in cells: numbers that a sweep holds at once.
_CHUNK = {"cpu": 2**16, "other": 2**26}
_STACK = 3 * 2**19
LARGEST_SAMPLE = 2**29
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
# A chain's transitions are matrix products, which get through this many cells in the time of one other.
_MATRIX_SPEEDUP = 8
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

    Attributes:
        dense: Counts are laid out over all categories.
        gaps: Its samples hold partly missing vectors. Only then do `Network.gapped_vectors` get a mask for each cell.
        cells: About how many numbers a sweep holds for each sample.
        size: The samples in a chunk. A stack holds up to `depth` chunks.
        light: See `Stack`.
    """

    samples: np.ndarray
    lengths: Mapping[str, int]
    exact: frozenset[str]
    dense: bool
    gaps: bool
    cells: float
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
        plate, light = divisible_plate(self.network), self.buckets[0].light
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
        """In steps of a chain among many, without gaps."""
        plain, gapped = (sum(_widths(self.network, False, gaps).values()) for gaps in (False, True))

        def steps(bucket: Bucket) -> float:
            length = bucket.lengths[plate]
            lanes = bucket.size if bucket.size > 1 else _ALONE * (1 + (length > _OUT_OF_CACHE))
            weight = gapped / plain if bucket.gaps else 1
            return _SHAPE_STEPS + bucket.chunks(bucket.samples) * lanes * length * weight

        return sum(map(steps, self.buckets))


def sweep_cost(network: Network, data: Dataset) -> float:
    """Roughly the cells that one sweep over all samples computes."""
    graph = network.graph
    widths = Counter(_widths(network, False, False))
    for step in (step for block in network.blocks for step in block.steps if step.chain):
        widths[graph[step.names[0]].plates] += step.cost // _MATRIX_SPEEDUP

    def elements(plates: tuple[str, ...]) -> float:
        each = math.prod(graph.capacities.get(plate) or data.lengths[plate].astype(float) for plate in plates)
        return float(np.sum(each) if np.ndim(each) else each * len(data))

    return sum(width * elements(plates) for plates, width in widths.items())


@cached
def _widths(network: Network, dense: bool, gaps: bool) -> Mapping[tuple[str, ...], float]:
    """By plates, roughly how many cells each element needs."""
    graph, plan = network.graph, network.plan
    widths: dict[tuple[str, ...], float] = {(): 1}

    def count(name: str, cells: float) -> None:
        widths[graph[name].plates] = widths.get(graph[name].plates, 0) + cells

    def states(names: tuple[str, ...]) -> int:
        return math.prod(graph[name].states for name in names)

    for block in network.blocks:
        for step in block.steps:
            count(
                step.names[0], states(step.names + step.separator) * (states(step.names) if len(step.names) > 1 else 1)
            )
        for inner in block.continuous:
            count(inner.names[0], states(inner.given) * inner.cells(graph))
    for factor, density in network.densities.items():
        variable = factor.variable
        nodes = math.prod(plan.continuous[name].nodes for name in map(current, factor.scope) if name in plan.continuous)
        if not variable.shared and (density in network.nonseparable or nodes > 1):
            count(variable.name, plan.cells(factor) * nodes)
        elif variable.is_data and factor.gaussian and factor.event_dims:
            inverted = gaps and variable.name in network.gapped_vectors
            count(variable.name, variable.shape[-1] * (4 * plan.cells(factor) if inverted else variable.size / 2))
        elif variable.is_data:
            count(variable.name, 2 * variable.size)
    return widths | {v.plates: 3 for v in graph.variables.values() if v.counts and dense}


def _ladder(length: float, ratio: float, start: int = 1) -> int:
    """The least start * ratio ** k, rounded up, that holds the length."""
    return math.ceil(start * ratio ** max(0, math.ceil(math.log(max(length, 1) / start, ratio) - 1e-9)) - 1e-9)


class _Group(NamedTuple):
    """Samples, and the least lengths that hold them all."""

    samples: np.ndarray
    lengths: dict[str, int]


@dataclass(frozen=True)
class _Cells:
    """Roughly how many numbers a sweep holds for one sample, given the lengths of its ragged plates."""

    widths: Mapping[tuple[str, ...], float]
    settled: Mapping[str, int]
    extra: int

    def __call__(self, lengths: Mapping[str, int]) -> float:
        lengths = {**self.settled, **lengths}
        return self.extra + sum(width * math.prod(lengths[p] for p in plates) for plates, width in self.widths.items())


def _by_length(ragged: Mapping[str, np.ndarray], samples: np.ndarray) -> list[_Group]:
    """Group the samples by the rung of a geometric ladder that each of their lengths reaches."""
    lengths = {plate: n[samples] for plate, n in ragged.items()}
    if all(n.min() == n.max() for n in lengths.values()):
        return [_Group(samples, {plate: max(1, int(n[0])) for plate, n in lengths.items()})]
    ratio = 2 ** (0.25 if len(lengths) == 1 else 0.5)
    rungs = np.stack([np.ceil(np.log(np.maximum(n, 1)) / math.log(ratio) - 1e-9) for n in lengths.values()], 1)
    which = np.unique(rungs, axis=0, return_inverse=True)[1].ravel()
    groups = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    return [_Group(samples[g], {p: _ladder(int(n[g].max()), ratio) for p, n in lengths.items()}) for g in groups]


def _merged(groups: Sequence[_Group], cells: _Cells, worth: float) -> list[_Group]:
    """Join neighbouring groups while the padding costs less than the `worth` of compiling another shape."""

    def longer(a: _Group, b: _Group) -> dict[str, int]:
        return {plate: max(n, b.lengths[plate]) for plate, n in a.lengths.items()}

    def waste(a: _Group, b: _Group) -> float:
        return sum(len(group.samples) * (cells(longer(a, b)) - cells(group.lengths)) for group in (a, b))

    groups = sorted(groups, key=lambda group: cells(group.lengths))
    while len(groups) > 1:
        wastes = [waste(a, b) for a, b in itertools.pairwise(groups)]
        if min(wastes) > worth:
            break
        i = wastes.index(min(wastes))
        a, b = groups[i : i + 2]
        groups[i : i + 2] = [_Group(np.sort(np.concatenate([a.samples, b.samples])), longer(a, b))]
    return groups


def _rounded(group: _Group, cells: _Cells, free: float) -> dict[str, int] | None:
    """The lengths on the coarsest ladder that pads by at most `free` cells, so that other data meets the same shape."""
    for ratio, start in ((4, 256), (4, 1), (2, 1)):
        lengths = {plate: _ladder(n, ratio, start) for plate, n in group.lengths.items()}
        if len(group.samples) * (cells(lengths) - cells(group.lengths)) <= free:
            return lengths
    return None


def _by_gaps(network: Network, data: Dataset) -> dict[bool, np.ndarray]:
    """The samples without, and those with, a partly missing vector. Each of the latter costs a matrix inverse."""
    if not network.gapped_vectors:
        return {False: np.arange(len(data))}
    partly = data.partly_missing()
    return {gaps: np.flatnonzero(partly == gaps) for gaps in (False, True) if (partly == gaps).any()}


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
    smoothed = any(b.form is Form.GAUSSIAN and is_temporal(graph, b.names) for b in network.plan.continuous.values())
    slowness = _KALMAN if smoothed else 1
    lanes = _lanes(network, smoothed, bool(bags) and not dense)
    # A chain's cells take several times as long as others.
    worth = _WORTH_A_COMPILATION / (8 if lanes[1] == _CHAIN else 1)

    found = []
    for gaps, samples in _by_gaps(network, data).items():
        cells = _Cells(_widths(network, dense, gaps), settled, extra)
        found += [(group, cells, gaps) for group in _merged(_by_length(ragged, samples), cells, worth)]
    work = sum(len(group.samples) * cells(group.lengths) for group, cells, _ in found)
    light = work * passes * slowness < _LIGHT

    buckets = []
    for group, cells, gaps in found:
        _check_size(group, cells)
        rounded = _rounded(group, cells, _FREE_PADDING / slowness) if light else None
        exact = {plate for plate, length in graph.plates.items() if length}
        if rounded is None:
            exact |= {plate for plate, n in group.lengths.items() if data.lengths[plate][group.samples].min() == n}
        lengths = rounded or group.lengths
        each = cells(lengths)
        size = _chunk_size(each, len(group.samples) / groups, *((_FEWEST_LANES, _SMALL) if light else lanes), light)
        depth = max(1, min(int(_STACK / each / size), 32))
        if len(data) == 1:
            size = depth = 1
        buckets.append(
            Bucket(group.samples, settled | lengths, frozenset(exact), dense, gaps, each, size, depth, light)
        )
    return buckets


def _check_size(group: _Group, cells: _Cells) -> None:
    if cells(group.lengths) > LARGEST_SAMPLE:
        raise LimitError(
            f"Sample {group.samples[-1]}, with lengths {group.lengths}, needs {cells(group.lengths):,.0f} cells at "
            f"once; the limit is {LARGEST_SAMPLE:,}. Cut it into several samples, or use a Q with smaller blocks "
            "(see model.explain)."
        )


def _lanes(network: Network, smoothed: bool, sparse: bool) -> tuple[int, int]:
    if chains := [step.cost**0.5 for block in network.blocks for step in block.steps if step.chain]:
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
