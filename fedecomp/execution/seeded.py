"""The two passes that only starts need: statistics under guesses at the latents, and the latents' marginals."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried, StackedQ
from fedecomp.execution.compiler import Effort
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.kernels import Kernel
from fedecomp.execution.passes import Expectation
from fedecomp.execution.stacks import add_trees
from fedecomp.inference.seeded import Seeds, carried_from_seeds, pooled_marginals, seeded, seeded_statistics
from fedecomp.tensors import Array, Tensor

# Pairs of a discrete latent and the plates for whose elements it is read.
Wanted = tuple[tuple[str, tuple[str, ...]], ...]


class Seeded(NamedTuple):
    """The result of a seeded pass.

    Attributes:
        expectation: It holds the seeded Q, for an M-step that goes back to the data.
        beliefs: What a first E-step can start from, if that was asked for.
    """

    statistics: list[Tensor]
    expectation: Expectation
    beliefs: Carried


class _SeededQ(NamedTuple):
    held: Posterior | None
    carried: Posterior | None


@cached
def _seeding(network: Network, following: frozenset[str], carry: bool) -> Kernel:
    def seed(
        chunk: Batch, seeds: Seeds, variances: Mapping[str, Array], params: Parameters, tables: Tables
    ) -> tuple[list[Tensor], _SeededQ]:
        scope = seeded(network, network.scope(params, tables, chunk), seeds, variances, following)
        held = scope.posterior.marginals() if network.nonseparable else None
        onward = carried_from_seeds(network, scope, seeds) if carry else None
        return seeded_statistics(network, scope, seeds), _SeededQ(held, onward)

    return Kernel(seed, Effort.LOW)


def run_seeded(
    corpus: Corpus,
    params: Parameters,
    tables: Tables,
    seeds: Iterable[Seeds],
    variances: Mapping[str, Array],
    following: frozenset[str],
    carry: bool,
) -> Seeded:
    """A pass under `inference.seeded.seeded`. `seeds` has an entry for each stack of each part."""
    remaining, kernel = iter(seeds), _seeding(corpus.network, following, carry)
    expectation = Expectation(corpus)
    totals, beliefs = [], []
    for part, stacks in enumerate(corpus.parts()):
        stacked = {i: stacks.cut(next(remaining), i) for i in range(len(stacks.slots))}
        total, by_stack = stacks.run(kernel, stacked, variances, params, tables)
        totals.append(total)
        expectation.hold(part, {i: q.held for i, q in by_stack.items()})
        if carry:
            slots = enumerate(stacks.slots)
            beliefs.append(
                [StackedQ.of(slot.samples, stacks.stack(i).chunks.weights, by_stack[i].carried) for i, slot in slots]
            )
    return Seeded(add_trees(totals), expectation, beliefs)


@cached
def _reading(network: Network, wanted: Wanted) -> Kernel:
    def read(chunk: Batch, _: None, params: Parameters, tables: Tables) -> tuple[None, dict[str, Tensor]]:
        return None, pooled_marginals(network, network.scope(params, tables, chunk), dict(wanted))

    return Kernel(read, Effort.LOW)


def run_marginals(corpus: Corpus, params: Parameters, tables: Tables, wanted: Wanted) -> list[dict[str, Tensor]]:
    """For each stack of each part, `pooled_marginals` of the samples of `Stacks.padded`."""
    kernel, found = _reading(corpus.network, wanted), []
    for stacks in corpus.parts():
        by_stack = stacks.run(kernel, dict.fromkeys(range(len(stacks.slots))), params, tables).by_chunk
        for i, slot in enumerate(stacks.slots):
            found.append(jax.tree.map(lambda array, chunks=slot.chunks: _uncut(array, chunks), by_stack[i]))
    return found


def _uncut(array: Array, chunks: int) -> np.ndarray:
    """Undo `Stacks.cut`."""
    by_chunk = np.moveaxis(np.asarray(array)[:chunks], 0, -2)
    return by_chunk.reshape(*by_chunk.shape[:-2], -1)
