"""How many samples make a chunk, and how many chunks a stack. Sizes are in cells; see `costs`.

Chunks must fit the cache, and yet hold enough samples for loops to be vectorised across them. Those are its *lanes*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from fedecomp.density.network import Network
from fedecomp.execution.windows import ceil_divide
from fedecomp.plan import Form, is_temporal

# The cells of a chunk, and of a stack. A stack has at most _DEEPEST chunks.
_CHUNK = {"cpu": 2**16, "other": 2**26}
_STACK = 3 * 2**19
_DEEPEST = 32
# The most samples in a chunk of a small job.
_SMALL_JOB_SAMPLES = 256

# A pass over this many cells takes about as long as the rest of a step of EM.
TINY_FIT = 2**13
# A small fit's stack has room for these cells times a power of 4, in about this many chunks.
_SMALL_FIT_STACK = 2**15
_SMALL_FIT_CHUNKS = 8
_SMALL_FIT_LANES = 8


class Shape(NamedTuple):
    """The samples in a chunk, and the most chunks in a stack."""

    size: int
    depth: int


class _Lanes(NamedTuple):
    """What a kind of work asks of a chunk.

    Attributes:
        samples: It holds these even if that outgrows the cache, unless they have more than `most_cells`.
        share: The part of the usual cells that it has beyond that.
    """

    samples: int
    most_cells: int
    share: float = 1


_FEWEST_LANES = 16
_USUAL_LANES = _Lanes(32, 2**18)
_SMALL_JOB_LANES = _Lanes(_FEWEST_LANES, 2**18, 1 / 8)
# A chain holds its messages in both directions.
_CHAIN_LANES = _Lanes(_FEWEST_LANES, 2**21, 1 / 2)
# A tabulated network gathers rows of samples, and is vectorised along nothing else.
_TABULATED_LANES = _Lanes(32, 2**25)
# Rows that are gathered for sparse counts are vectorised along their states, not across samples.
_SPARSE_LANES = _Lanes(1, 1)


def ladder(length: float, ratio: float, start: int = 1) -> int:
    """The least start * ratio ** k, rounded up, that holds the length. The 1e-9 keeps a length on its own rung."""
    rung = max(0, math.ceil(math.log(max(length, 1) / start, ratio) - 1e-9))
    return math.ceil(start * ratio**rung - 1e-9)


def has_smoother(network: Network) -> bool:
    blocks = network.plan.continuous.values()
    return any(block.form is Form.GAUSSIAN and is_temporal(network.graph, block.names) for block in blocks)


def has_chain(network: Network) -> bool:
    """Gaussian or discrete."""
    return has_smoother(network) or any(step.chain for block in network.blocks for step in block.steps)


def usual_shape(network: Network, samples: float, cells: float, small_job: bool, sparse: bool) -> Shape:
    """For this many samples of `cells` each. The size is a power of two, and a small job's ignores their number."""
    lanes = _lanes(network, small_job, sparse)
    cache = _CHUNK.get(jax.default_backend(), _CHUNK["other"]) * lanes.share
    size = max(_fitting(cache, cells), min(lanes.samples, _fitting(lanes.most_cells, cells)))
    if small_job:
        size = min(size, _SMALL_JOB_SAMPLES)
    else:
        size = min(size, ladder(samples, 2))
        # Filling up the last chunk may add a fifth to the work.
        while size > _FEWEST_LANES and -samples % size > samples / 5:
            size //= 2
    # With too few samples to vectorise across, loops are vectorised within a single one.
    if size < min(lanes.samples, _FEWEST_LANES):
        size = 1
    return Shape(size, _DEEPEST if network.packs else max(1, min(int(_STACK / cells / size), _DEEPEST)))


def small_fit_shape(network: Network, samples: int, cells: float, fits: Sequence[int]) -> Shape:
    """One stack holds all that any of the `fits` has of these samples. The shape changes seldom with their number."""
    in_each = samples / len(fits)
    room = ladder(in_each * cells, 4, _SMALL_FIT_STACK)
    size = max(_fitting(room / _SMALL_FIT_CHUNKS, cells), _SMALL_FIT_LANES)
    if in_each < _SMALL_FIT_LANES / 2 and size * cells > TINY_FIT:
        size = 1
    chunks = ceil_divide(min(samples, max(fits)), size)
    # Where each chunk's Q is kept, every pass also writes the rows that no chunk fills.
    keeps_q = network.iterative or network.nonseparable
    return Shape(size, ladder(chunks, 2, _SMALL_FIT_CHUNKS // 2 if keeps_q else _SMALL_FIT_CHUNKS * 2))


def _lanes(network: Network, small_job: bool, sparse: bool) -> _Lanes:
    if network.packs:
        return _TABULATED_LANES._replace(share=_SMALL_JOB_LANES.share) if small_job else _TABULATED_LANES
    if small_job:
        return _SMALL_JOB_LANES
    if has_chain(network):
        return _CHAIN_LANES
    return _SPARSE_LANES if sparse else _USUAL_LANES


def _fitting(room: float, cells: float) -> int:
    """How many samples of these cells fit the room, rounded down to a power of two."""
    return 1 << max(0, int(math.log2(room / cells)))
