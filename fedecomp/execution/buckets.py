"""Buckets: which samples are padded to which lengths.

Each shape is compiled, so shapes must be few. A *small job* takes longer to compile than to run. Its shapes come from a
coarse ladder and do not depend on its number of samples, so that other small data sets meet the same code. A small
*fit* pays for padding on each of hundreds of passes, so its shapes are tighter. Sizes are in cells; see `costs`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedecomp.data import Dataset
from fedecomp.density.network import Network
from fedecomp.errors import LimitError
from fedecomp.execution.costs import LARGEST_SAMPLE, Plates, element_cells
from fedecomp.execution.shapes import TINY_FIT, has_chain, has_smoother, ladder, small_fit_shape, usual_shape
from fedecomp.execution.windows import ceil_divide
from fedecomp.graph import Graph

# The padding that costs as much as compiling another shape.
_WORTH_A_COMPILATION = 2**22
# Counts are laid out over all categories if more than this share of them are not zero.
_DENSE_SHARE = 0.1

# A job with fewer cells than these, over all of its passes, is small.
_SMALL_JOB = 2**25
# The padding that a small job accepts in order to meet a usual shape.
_FREE_PADDING = 2**19
# The ladders of its lengths, as (ratio, first rung), from the coarsest down.
_SMALL_JOB_LADDERS = ((4, 256), (4, 1), (2, 1))
# Those of a fit that is still tiny when it is padded.
_TINY_FIT_LADDERS = ((4, 32), (2, 1))
# The padding that costs a small fit as much as compiling another shape.
_WORTH_IN_SMALL_FIT = 2**17

# The cells of a chain take this many times as long as others.
_CHAIN_SLOWNESS = 8
# Unpadded samples share a Kalman smoother's covariances, which otherwise cost this many times their cells.
_SMOOTHER_SLOWNESS = 8


class Workload(NamedTuple):
    """What is known of the work that shapes are chosen for.

    Attributes:
        extra: Further cells for each sample, such as its result.
        dense: Whether counts are laid out over all categories. By default, where few are zero.
        passes: About how many sweeps each sample will get.
        fits: Where EM is to pass over these very stacks, the number of samples in each of its separate fits.
    """

    extra: int = 0
    dense: bool | None = None
    passes: int = 1
    fits: tuple[int, ...] = ()

    @property
    def groups(self) -> int:
        """The number of parts that the samples are dealt to."""
        return len(self.fits) or 1


@dataclass(frozen=True)
class Bucket:
    """Samples that are padded to the same `lengths`.

    Attributes:
        unpadded: The plates in which all of them have just that length.
        dense: Counts are laid out over all categories.
        gaps: Its samples hold partly missing vectors. Only then do `Network.gapped_vectors` get a mask for each cell.
        cells: For each sample.
        size: The samples in a chunk.
        depth: The most chunks in a stack.
    """

    samples: np.ndarray
    lengths: Mapping[str, int]
    unpadded: frozenset[str]
    dense: bool
    gaps: bool
    cells: float
    size: int
    depth: int
    small_job: bool

    def chunks(self, samples: np.ndarray) -> int:
        """How many chunks these samples fill."""
        return ceil_divide(len(samples), self.size)

    def deal(self, workers: int) -> list[np.ndarray]:
        """The samples of each stack: the fewest stacks that give all workers equal shares.

        A small job is not worth sharing out.
        """
        chunks = self.chunks(self.samples)
        if not chunks:
            return []
        if self.small_job:
            workers = 1
        stacks = min(chunks, workers * ceil_divide(chunks, workers * self.depth))
        ends = np.arange(1, stacks) * chunks // stacks * self.size
        return np.split(self.samples, ends)


@dataclass(frozen=True)
class _SampleCells:
    """The cells of one sample, as a function of the lengths of its ragged plates. The others' are `settled`."""

    by_element: Mapping[Plates, float]
    settled: Mapping[str, int]
    extra: int

    def __call__(self, ragged: Mapping[str, int]) -> float:
        lengths = {**self.settled, **ragged}
        by_plates = (cells * math.prod(lengths[plate] for plate in plates) for plates, cells in self.by_element.items())
        return self.extra + sum(by_plates)


class _Group(NamedTuple):
    """A bucket in the making: samples, and lengths of the ragged plates that hold them all."""

    samples: np.ndarray
    lengths: dict[str, int]
    gaps: bool
    cells_at: _SampleCells

    @property
    def cells(self) -> float:
        """For each sample."""
        return self.cells_at(self.lengths)

    def padding(self, longer: Mapping[str, int]) -> float:
        """The cells that these lengths would add."""
        return len(self.samples) * (self.cells_at(longer) - self.cells)


def plan_buckets(network: Network, data: Dataset, workload: Workload) -> list[Bucket]:
    """Group the samples, judge whether the job is small, and give each group its shape."""
    has_bags = any(variable.counts for variable in network.graph.variables.values())
    dense = has_bags and _is_dense(network.graph, data, workload.dense)
    groups = _groups(network, data, dense, workload)

    slowness = _SMOOTHER_SLOWNESS if has_smoother(network) else 1
    cells = sum(len(group.samples) * group.cells for group in groups)
    small_job = cells * workload.passes * slowness < _SMALL_JOB

    buckets = []
    for group in groups:
        _check_size(group)
        unpadded = {plate for plate, length in network.graph.plates.items() if length}
        if small_job and (usual := _usual_lengths(group, workload, slowness)) is not None:
            # These keep their masks even without padding, so that ragged data meets the same code.
            group = group._replace(lengths=usual)
        else:
            unpadded |= _unpadded(group, data)
        count = len(group.samples)
        if len(data) == 1:
            size = depth = 1
        elif small_job and workload.fits and not network.packs:
            size, depth = small_fit_shape(network, count, group.cells, workload.fits)
        else:
            size, depth = usual_shape(network, count / workload.groups, group.cells, small_job, has_bags and not dense)
        lengths = {**group.cells_at.settled, **group.lengths}
        buckets.append(
            Bucket(group.samples, lengths, frozenset(unpadded), dense, group.gaps, group.cells, size, depth, small_job)
        )
    return buckets


def _is_dense(graph: Graph, data: Dataset, chosen: bool | None) -> bool:
    if chosen is not None:
        return chosen
    return all(data.density(name) > _DENSE_SHARE for name, variable in graph.variables.items() if variable.counts)


def _groups(network: Network, data: Dataset, dense: bool, workload: Workload) -> list[_Group]:
    """The samples by their gaps, and then by their lengths."""
    graph = network.graph
    settled = dict(graph.capacities)
    if dense:
        settled |= {variable.plates[-1]: variable.states for variable in graph.variables.values() if variable.counts}
    ragged = {plate: data.lengths[plate] for plate in graph.plates if plate not in settled}
    worth: float = _WORTH_A_COMPILATION
    if has_chain(network):
        worth /= _CHAIN_SLOWNESS

    groups = []
    for gaps, samples in _by_gaps(network, data).items():
        cells_at = _SampleCells(element_cells(network, dense, gaps), settled, workload.extra)
        by_length = [_Group(some, lengths, gaps, cells_at) for some, lengths in _by_length(ragged, samples)]
        cells = sum(len(group.samples) * group.cells for group in by_length)
        is_small_fit = workload.fits and cells * workload.passes < _SMALL_JOB
        groups += _merged(by_length, min(worth, _WORTH_IN_SMALL_FIT * workload.groups) if is_small_fit else worth)
    return groups


def _by_gaps(network: Network, data: Dataset) -> dict[bool, np.ndarray]:
    """The samples without, and those with, a partly missing vector. Each of the latter costs a matrix inverse."""
    if not network.gapped_vectors:
        return {False: np.arange(len(data))}
    partly = data.partly_missing()
    return {gaps: np.flatnonzero(partly == gaps) for gaps in (False, True) if (partly == gaps).any()}


def _by_length(ragged: Mapping[str, np.ndarray], samples: np.ndarray) -> list[tuple[np.ndarray, dict[str, int]]]:
    """Samples whose lengths reach the same rungs of a geometric ladder, and the lengths of those rungs."""
    lengths = {plate: all_lengths[samples] for plate, all_lengths in ragged.items()}
    if all(own.min() == own.max() for own in lengths.values()):
        return [(samples, {plate: max(1, int(own[0])) for plate, own in lengths.items()})]
    ratio = 2**0.25 if len(lengths) == 1 else 2**0.5
    rungs = [np.ceil(np.log(np.maximum(own, 1)) / math.log(ratio) - 1e-9) for own in lengths.values()]
    _, group_of = np.unique(np.stack(rungs, 1), axis=0, return_inverse=True)
    group_of = group_of.ravel()
    ends = np.cumsum(np.bincount(group_of))[:-1]
    return [
        (samples[members], {plate: ladder(int(own[members].max()), ratio) for plate, own in lengths.items()})
        for members in np.split(np.argsort(group_of, kind="stable"), ends)
    ]


def _merged(groups: Sequence[_Group], worth: float) -> list[_Group]:
    """Join neighbouring groups while the padding costs less than the `worth` of compiling another shape."""

    def common_lengths(a: _Group, b: _Group) -> dict[str, int]:
        return {plate: max(length, b.lengths[plate]) for plate, length in a.lengths.items()}

    def padding(a: _Group, b: _Group) -> float:
        lengths = common_lengths(a, b)
        return a.padding(lengths) + b.padding(lengths)

    groups = sorted(groups, key=lambda group: group.cells)
    while len(groups) > 1:
        paddings = [padding(a, b) for a, b in itertools.pairwise(groups)]
        if min(paddings) > worth:
            break
        i = paddings.index(min(paddings))
        a, b = groups[i : i + 2]
        samples = np.sort(np.concatenate([a.samples, b.samples]))
        groups[i : i + 2] = [a._replace(samples=samples, lengths=common_lengths(a, b))]
    return groups


def _check_size(group: _Group) -> None:
    if group.cells > LARGEST_SAMPLE:
        raise LimitError(
            f"Sample {group.samples[-1]}, with lengths {group.lengths}, needs {group.cells:,.0f} cells at "
            f"once; the limit is {LARGEST_SAMPLE:,}. Cut it into several samples, or use a Q with smaller blocks "
            "(see model.explain)."
        )


def _usual_lengths(group: _Group, workload: Workload, slowness: float) -> dict[str, int] | None:
    """The lengths on the coarsest of a small job's ladders whose padding it can afford."""
    if workload.fits:
        ladders: Sequence[tuple[int, int]] = _TINY_FIT_LADDERS
        free_padding = TINY_FIT * workload.groups / slowness - len(group.samples) * group.cells
    else:
        ladders, free_padding = _SMALL_JOB_LADDERS, _FREE_PADDING / slowness
    for ratio, start in ladders:
        lengths = {plate: ladder(length, ratio, start) for plate, length in group.lengths.items()}
        if group.padding(lengths) <= free_padding:
            return lengths
    return None


def _unpadded(group: _Group, data: Dataset) -> set[str]:
    return {plate for plate, length in group.lengths.items() if data.lengths[plate][group.samples].min() == length}
