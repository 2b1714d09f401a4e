"""The samples of one fit, whether they are in memory, in a stream, or shared out between processes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import jax
import joblib
import numpy as np

from fedecomp.inference.batches import Batches
from fedecomp.inference.network import Network
from fedecomp.learning.processes import Team


@dataclass(frozen=True)
class Corpus:
    """This process's samples, as parts that come in the same order on every pass.

    Attributes:
        pick: From sorted positions among the samples, those samples in memory.
        count: The number of samples that have any weight.
        length: Their mean number of elements.
        extent: The weighted numbers of samples and of elements, over the whole team.
    """

    network: Network
    parts: Callable[[], Iterable[Batches]]
    pick: Callable[[np.ndarray], Sequence[Batches]]
    count: int
    length: float
    extent: tuple[float, float]
    team: Team

    def fingerprint(self) -> str:
        """The same for the same samples and weights, in the same layout."""
        return joblib.hash(
            [joblib.hash(jax.tree.leaves(part.on_host(i))) for part in self.parts() for i in range(len(part.slots))]
        )

    @classmethod
    def in_memory(cls, parts: Sequence[Batches], team: Team) -> Corpus:
        def pick(positions: np.ndarray) -> list[Batches]:
            (part,) = parts
            chosen = np.zeros(len(part.data), bool)
            chosen[part.samples[positions]] = True
            return [part.only(chosen)]

        count, elements, *extent = np.sum([part.totals() for part in parts], 0)
        samples, weighted = team.sum(np.array(extent))
        return cls(
            parts[0].network, lambda: parts, pick, int(count), elements / max(count, 1), (samples, weighted), team
        )
