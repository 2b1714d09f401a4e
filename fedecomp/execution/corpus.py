"""The samples of one fit, whether they are in memory, in a stream, or shared out between processes."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from fedecomp.density.network import Network
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks

# The numbers that a fingerprint reads at a time.
_SLAB = 2**22


def _longest(part: Stacks, samples: np.ndarray) -> dict[str, int]:
    return {plate: max(1, int(lengths[samples].max())) for plate, lengths in part.data.lengths.items()}


def _slabs(part: Stacks, samples: np.ndarray) -> Iterator[np.ndarray]:
    """The samples in order, in runs that are small even when padded."""
    longest = _longest(part, samples)
    inputs = (variable for variable in part.network.graph.variables.values() if variable.is_data)
    cells = sum(variable.size * math.prod(longest[plate] for plate in variable.plates) for variable in inputs)
    if len(samples) == 1 or cells * len(samples) <= _SLAB:
        yield samples
        return
    for half in np.array_split(samples, 2):
        yield from _slabs(part, half)


def _contents(part: Stacks, samples: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """All that a fit reads of these samples, as arrays that run over the samples first and hold no padding."""
    longest = _longest(part, samples)
    lengths = {plate: all_lengths[samples] for plate, all_lengths in part.data.lengths.items()}
    padded = part.data.padded(samples, longest)
    yield "weights", np.ones(len(samples)) if part.weights is None else part.weights[samples]
    for plate, length in lengths.items():
        yield f"lengths of {plate}", length
    for name, values in padded.values.items():
        variable = part.network.graph[name]
        real = np.ones((*(longest[plate] for plate in variable.plates), len(samples)), bool)
        for plate, index in zip(variable.plates, np.indices(real.shape, sparse=True), strict=False):
            real &= index < lengths[plate]
        if name in padded.present:
            values = np.where(padded.present[name], values, np.nan)
        # Transposed, an array runs over samples, plates and then its own axes.
        yield f"values of {name}", values.T[real.T]
        if variable.counts:
            yield f"counts of {name}", padded.counts[variable.plates[-1]].T[real.T]


def _is_small_job(part: Stacks) -> bool:
    """Its stacks must be on one device."""
    return all(slot.bucket.small_job for slot in part.slots) and (part.workers == 1 or jax.local_device_count() == 1)


@dataclass(frozen=True)
class Corpus:
    """This process's samples, as parts that come in the same order on every pass.

    Attributes:
        pick: From sorted positions among the samples, those samples in memory.
        count: The number of samples that have any weight.
        length: Their mean number of elements.
        extent: The weighted numbers of samples and of elements, over the whole team.
        small_job: The one part, if it is a small job in this process alone, so that one compiled call can take it all.
    """

    network: Network
    parts: Callable[[], Iterable[Stacks]]
    pick: Callable[[np.ndarray], Sequence[Stacks]]
    count: int
    length: float
    extent: tuple[float, float]
    team: Team
    small_job: Stacks | None = None

    def fingerprint(self) -> str:
        """The same for the same samples and weights in the same order, however they are cut into parts and chunks."""
        digests: dict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
        for part in self.parts():
            for samples in _slabs(part, part.samples):
                for name, numbers in _contents(part, samples):
                    digests[name].update(np.ascontiguousarray(numbers, "<f8").data)
        return hashlib.sha256(b"".join(digests[name].digest() for name in sorted(digests))).hexdigest()

    @classmethod
    def in_memory(cls, parts: Sequence[Stacks], team: Team) -> Corpus:
        def pick(positions: np.ndarray) -> list[Stacks]:
            picked = []
            for part in parts:
                chosen = np.zeros(len(part.data), bool)
                is_here = positions < len(part.samples)
                chosen[part.samples[positions[is_here]]] = True
                positions = positions[~is_here] - len(part.samples)
                if chosen.any():
                    picked.append(part.only(chosen))
            return picked

        count, elements, weighted_count, weighted_elements = np.sum([part.totals() for part in parts], 0)
        team_count, team_elements = team.sum(np.array([weighted_count, weighted_elements]))
        return cls(
            network=parts[0].network,
            parts=lambda: parts,
            pick=pick,
            count=int(count),
            length=elements / max(count, 1),
            extent=(team_count, team_elements),
            team=team,
            small_job=parts[0] if len(parts) == 1 and team.size == 1 and _is_small_job(parts[0]) else None,
        )
