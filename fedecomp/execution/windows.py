"""Long chains as overlapping windows, which run side by side like short samples and fit the cache.

Only a window's *core* counts. The margins around it are there for the recursions to forget how they started. That is
checked, not assumed: if every two neighbours pass the same messages at the step where their cores meet, then from the
first window on, and from the last one back, all messages are those of the whole chain.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.data.slabs import ranks
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Excerpt
from fedecomp.execution.cache import cached
from fedecomp.graph import is_lagged
from fedecomp.inference.block import Message
from fedecomp.tensors import SAMPLE, Tensor, is_plate, plate_dim

# By itemsize, the relative difference between two messages that counts as rounding.
_TOLERANCE = {8: 1e-12, 4: 1e-5}
# A sample with at least this many windows gets them all at full length, which saves compiling for its own.
_MANY = 8


@dataclass(frozen=True)
class Windows:
    """Windows in the order of their samples and of time. A short sample is one window without margins.

    Attributes:
        owners: The sample that each is cut from.
        starts: Its first step in that sample, whose length is `totals`.
        cores: (2, windows), the steps of the window at which its core begins and ends.
    """

    owners: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    totals: np.ndarray
    cores: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, longest: int, margin: int) -> Windows:
        counts = np.maximum(-(-(lengths - 2 * margin) // (longest - 2 * margin)), 1)
        needed = -(-(lengths + 2 * margin * (counts - 1)) // counts)
        owners, place = np.arange(len(lengths)).repeat(counts), ranks(counts)
        own, totals, gaps = np.where(counts < _MANY, needed, longest)[owners], lengths[owners], counts[owners] - 1
        before, starts, after = ((place + i) * (totals - own) // np.maximum(gaps, 1) for i in (-1, 0, 1))
        begins = np.where(place == 0, 0, (before + own + starts) // 2 - starts)
        ends = np.where(place == gaps, own, (starts + own + after) // 2 - starts)
        return cls(owners, starts, own, totals, np.stack([begins, ends]))

    @cached_property
    def partial(self) -> np.ndarray:
        """Which are not a whole sample."""
        return self.lengths < self.totals

    def excerpt(self, which: np.ndarray, padded: bool) -> Excerpt:
        """`Batch.excerpt` for some of them."""

        def column(row: np.ndarray, dtype: type) -> Tensor:
            return Tensor(row[which].astype(dtype), (SAMPLE,))

        begin, end = (column(row, np.int32) for row in self.cores)
        length = column(self.lengths, np.int32) if padded else None
        return Excerpt(column(self.starts, np.int64), column(self.totals, np.int64), begin, end, length)

    def join_up(self, seams: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
        """Whether neighbours agree. Each pair holds some windows, and what `read_seams` found for them."""
        which, found = (np.concatenate(arrays) for arrays in zip(*seams, strict=True))
        order = np.argsort(which)
        left = np.flatnonzero(np.diff(self.owners[which[order]]) == 0)
        (ours, size), (theirs, _) = found[order[left], :, 1].swapaxes(0, 1), found[order[left + 1], :, 0].swapaxes(0, 1)
        return bool((np.abs(ours - theirs) <= _TOLERANCE[found.dtype.itemsize] * size).all())


@cached
def divisible_plate(network: Network) -> str | None:
    """The plate to cut windows along, if Q is exact and all variables stand in it and ignore its index."""
    graph = network.graph
    if network.iterative or len(graph.plates) != 1 or graph.capacities:
        return None
    inside = all(v.plates and not v.counts for v in graph.variables.values() if not v.shared)
    inputs = {name for factor in graph.factors for link in factor.links for name in link.inputs}
    chained = any(map(is_lagged, inputs)) and not any(block.point for block in network.blocks)
    return next(iter(graph.plates)) if inside and chained and not any(map(is_plate, inputs)) else None


def read_seams(scope: Scope, messages: Sequence[Message]) -> Any:
    """(windows, 2, 2, numbers): the messages, and the sizes that their errors are judged by, at two steps.

    The steps are the one before the core, and the core's last. None if the chunk holds no windows.
    """
    excerpt = scope.batch.excerpt
    if excerpt is None:
        return None
    (time,) = map(plate_dim, scope.graph.plates)
    count, steps = scope.sizes[SAMPLE], jnp.maximum(jnp.stack([excerpt.begin.data, excerpt.end.data]) - 1, 0)

    def at_seams(tensor: Tensor) -> Any:
        whole = tensor.expand(tensor.sizes | {dim: scope.sizes[dim] for dim in (time, SAMPLE)})
        data = whole.array([*(dim for dim in whole.dims if dim not in (time, SAMPLE)), time, SAMPLE])
        return data[..., steps, np.arange(count)].reshape(-1, 2, count).T.astype(scope.dtype)

    found = [jnp.stack([at_seams(message), at_seams(size)], 1) for message, size in messages]
    return jnp.concatenate([np.zeros((count, 2, 2, 0), scope.dtype), *found], -1)
