"""Long chains as overlapping windows, which run side by side like short samples and fit the cache.

Only a window's *core* counts. The margins around it are there for the recursions to forget how they started. That is
checked, not assumed: if every two neighbours pass the same messages at the step where their cores meet, then from the
first window on, and from the last one back, all messages are those of the whole chain.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.data.slabs import ranks
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Excerpt
from fedecomp.execution.cache import cached
from fedecomp.graph import is_lagged
from fedecomp.inference.block import Message
from fedecomp.tensors import SAMPLE, Array, Tensor, is_plate, plate_dim

# By itemsize, the relative difference between two messages that counts as rounding.
_TOLERANCE = {8: 1e-12, 4: 1e-5}
# A sample with at least this many windows gets them all at full length, which saves compiling for its own.
_MANY = 8

Count = TypeVar("Count", int, np.ndarray)


def ceil_divide(dividend: Count, divisor: Count | int) -> Count:
    return -(-dividend // divisor)


class Seams(NamedTuple):
    """The numbers of some windows, and what `read_seams` found for them."""

    windows: np.ndarray
    found: np.ndarray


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
        """The fewest windows of at most `longest` steps, spread evenly, that keep a `margin` around each seam."""
        counts = np.maximum(ceil_divide(lengths - 2 * margin, longest - 2 * margin), 1)
        shortest = ceil_divide(lengths + 2 * margin * (counts - 1), counts)
        owners = np.arange(len(lengths)).repeat(counts)
        own_lengths = np.where(counts < _MANY, shortest, longest)[owners]
        totals = lengths[owners]
        rank, last_rank = ranks(counts), counts[owners] - 1

        def start_of(rank: np.ndarray) -> np.ndarray:
            return rank * (totals - own_lengths) // np.maximum(last_rank, 1)

        # Two cores meet in the middle of their windows' overlap.
        starts = start_of(rank)
        seam_before = (start_of(rank - 1) + own_lengths + starts) // 2
        seam_after = (starts + own_lengths + start_of(rank + 1)) // 2
        begins = np.where(rank == 0, 0, seam_before - starts)
        ends = np.where(rank == last_rank, own_lengths, seam_after - starts)
        return cls(owners, starts, own_lengths, totals, np.stack([begins, ends]))

    @cached_property
    def partial(self) -> np.ndarray:
        """Which are not a whole sample."""
        return self.lengths < self.totals

    def excerpt(self, which: np.ndarray, padded: bool) -> Excerpt:
        """`Batch.excerpt` for some of them."""

        def column(row: np.ndarray, dtype: type) -> Tensor:
            return Tensor(row[which].astype(dtype), (SAMPLE,))

        return Excerpt(
            start=column(self.starts, np.int64),
            total=column(self.totals, np.int64),
            begin=column(self.cores[0], np.int32),
            end=column(self.cores[1], np.int32),
            length=column(self.lengths, np.int32) if padded else None,
        )

    def join_up(self, seams: Sequence[Seams]) -> bool:
        """Whether each window ends its core with the messages that the next one begins its core from."""
        windows = np.concatenate([some.windows for some in seams])
        found = np.concatenate([some.found for some in seams])
        order = np.argsort(windows)
        has_next = np.flatnonzero(np.diff(self.owners[windows[order]]) == 0)
        earlier, later = order[has_next], order[has_next + 1]
        ending, sizes = found[earlier, 0, 1], found[earlier, 1, 1]
        beginning = found[later, 0, 0]
        return bool((np.abs(ending - beginning) <= _TOLERANCE[found.dtype.itemsize] * sizes).all())


@cached
def divisible_plate(network: Network) -> str | None:
    """The plate to cut windows along, if Q is exact and all variables stand in it and ignore its index."""
    graph = network.graph
    if network.iterative or any(block.point for block in network.blocks):
        return None
    if len(graph.plates) != 1 or graph.capacities:
        return None
    local = [variable for variable in graph.variables.values() if not variable.shared]
    if any(variable.counts or not variable.plates for variable in local):
        return None
    inputs = {name for factor in graph.factors for link in factor.links for name in link.inputs}
    is_chain = any(map(is_lagged, inputs))
    reads_index = any(map(is_plate, inputs))
    return next(iter(graph.plates)) if is_chain and not reads_index else None


def read_seams(scope: Scope, messages: Sequence[Message]) -> jax.Array | None:
    """The messages at both ends of each window's core. None if the chunk holds no windows.

    The shape is (windows, 2, 2, numbers). The second axis has the messages, and then the sizes that their errors are
    judged by. The third has the step before the core, and then the core's last step.
    """
    excerpt = scope.batch.excerpt
    if excerpt is None:
        return None
    (time,) = map(plate_dim, scope.graph.plates)
    count = scope.sizes[SAMPLE]
    steps = jnp.maximum(jnp.stack([excerpt.begin.data, excerpt.end.data]) - 1, 0)

    def at_seams(tensor: Tensor) -> Array:
        """(windows, 2 steps, numbers)."""
        full = tensor.expand(tensor.sizes | {dim: scope.sizes[dim] for dim in (time, SAMPLE)})
        others = [dim for dim in full.dims if dim not in (time, SAMPLE)]
        picked = full.array([*others, time, SAMPLE])[..., steps, np.arange(count)]
        return picked.reshape(-1, 2, count).T.astype(scope.dtype)

    found = [jnp.stack([at_seams(message.value), at_seams(message.size)], 1) for message in messages]
    return jnp.concatenate([np.zeros((count, 2, 2, 0), scope.dtype), *found], -1)
