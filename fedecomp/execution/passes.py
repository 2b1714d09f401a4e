"""The E-step: a pass over the chunks that updates Q and adds up sufficient statistics."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.cancellation import cancels, in_residual_form
from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried, StackedQ
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.kernels import Kernel
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.stacks import Stacks, add_trees, by_sample
from fedecomp.execution.windows import read_seams
from fedecomp.inference.block import Mode
from fedecomp.inference.e_step import e_step, seeded, statistics
from fedecomp.inference.sweep import carried, start
from fedecomp.tensors import Tensor

# A stack whose scaled probabilities left their range stays on logarithms for this many passes.
_SAFE_PASSES = 8


class Totals(NamedTuple):
    statistics: list[Tensor]
    energy: Any


class _Kernels:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.begin = Kernel(self._begin, light=True)
        self.step = Kernel(self._step, ("mode", "repeated"))
        self.seed = Kernel(self._seed, light=True)

    def _begin(self, chunk: Batch, _: None, params: Parameters, tables: Tables) -> tuple[None, Posterior]:
        return None, carried(self.network, start(self.network, self.network.scope(params, tables, chunk)))

    def _held(self, scope: Scope) -> Posterior | None:
        return scope.posterior.marginals() if self.network.nonseparable else None

    def _step(
        self,
        chunk: Batch,
        beliefs: Posterior | None,
        params: Parameters,
        tables: Tables,
        sweeps: Any,
        mode: Mode,
        repeated: bool,
    ) -> Any:
        network = self.network
        found = e_step(network, network.scope(params, tables, chunk), beliefs, mode, sweeps if repeated else None)
        scope, diagnostics = found.scope, found.diagnostics
        cancelled = cancels(network, scope, diagnostics.inflations)
        totals = Totals(found.statistics, jnp.where(cancelled, np.nan, found.energy))
        seams = read_seams(scope, diagnostics.messages)
        return totals, (beliefs and carried(network, scope), self._held(scope), seams, ~diagnostics.in_range)

    def _seed(self, chunk: Batch, seeds: dict[str, Tensor], params: Parameters, tables: Tables) -> Any:
        """Statistics with the seeded latents held, and the other continuous ones fitted to them."""
        scope = seeded(self.network, self.network.scope(params, tables, chunk), seeds)
        return list(statistics(self.network, scope).values()), self._held(scope)


_kernels = cached(_Kernels)


@dataclass
class _Part:
    """The level of its windows; by stack, what Q carries on, all of Q if the M-step needs it, its last "log" pass."""

    level: int = 0
    stacks: dict[int, StackedQ] = field(default_factory=dict)
    held: dict[int, Posterior] = field(default_factory=dict)
    safe_until: dict[int, int] = field(default_factory=dict)


class Expectation:
    """Passes over a corpus. With `residual`, its Gaussian densities are in residual form from the first pass on."""

    def __init__(self, corpus: Corpus, sweeps: int = 1, residual: bool = False) -> None:
        self.corpus, self.network, self.residual = corpus, corpus.network, residual
        self.sweeps = sweeps if self.network.iterative else 1
        self._parts: dict[int, _Part] = defaultdict(_Part)
        self._passes = 0

    @property
    def kernels(self) -> _Kernels:
        return _kernels(in_residual_form(self.network) if self.residual else self.network)

    def _over_parts(self, function: Callable[[Stacks, _Part], Any]) -> Any:
        results = (function(stacks, self._parts[i]) for i, stacks in enumerate(self.corpus.parts()))
        return self.corpus.team.sum(functools.reduce(lambda a, b: add_trees([a, b]), results))

    def _zeros(self, tables: Tables) -> Totals:
        by_term = dict(zip(self.network.terms, tables.logs, strict=True))
        zeros = [by_term[term].map(lambda x: np.zeros(x.shape, x.dtype)) for term in self.network.counted]
        return Totals(zeros, np.zeros(()))

    def _begin(self, stacks: Stacks, i: int, params: Parameters, tables: Tables) -> StackedQ:
        stack = stacks.stack(i)
        beliefs = self.kernels.begin(stack, None, None, params, tables)[1]
        return StackedQ.of(stacks.slots[i][1], stack.chunks.weights, beliefs)

    def _share(self, stacks: Stacks, part: _Part, worker: int, params: Parameters, tables: Tables) -> Any:
        """The totals, and the seams of windows; None for those if they need logarithms, and so cannot be checked.

        Stacks are dispatched without waiting. If another turns out to need logarithms, the share is done again.
        """
        totals, results = stacks.place(self._zeros(tables), worker), {}
        for i in stacks.share(worker):
            stack = stacks.stack(i)
            if self.network.iterative and i not in part.stacks:
                part.stacks[i] = self._begin(stacks, i, params, tables)
            mode = "log" if part.safe_until.get(i, 0) > self._passes else "scaled"
            beliefs = part.stacks[i].beliefs if self.network.iterative else None
            arguments = beliefs, totals, params, tables, self.sweeps
            totals, results[i] = self.kernels.step(stack, *arguments, mode=mode, repeated=self.sweeps > 1)
        slots, windows = stacks.slots, stacks.windows
        cut = [i for i in results if windows is not None and windows.partial[slots[i][1]].any()]
        if inexact := [i for i, (*_, flags) in results.items() if np.asarray(flags).any()]:
            if set(inexact).intersection(cut):
                return totals, None
            part.safe_until.update(dict.fromkeys(inexact, self._passes + _SAFE_PASSES))
            return self._share(stacks, part, worker, params, tables)
        part.stacks.update({i: part.stacks[i]._replace(beliefs=new) for i, (new, *_) in results.items() if new})
        part.held.update({i: held for i, (_, held, *_) in results.items()})
        return totals, [(slots[i][1], by_sample(results[i][2], len(slots[i][1]))) for i in cut]

    def run(self, params: Parameters, tables: Tables) -> Totals:
        """A pass whose expanded squares cancel gives NaN. It is then done again in residual form, as all later ones."""
        before = {i: replace(part, stacks=dict(part.stacks), safe_until={}) for i, part in self._parts.items()}
        totals = self._run(params, tables)
        if np.isnan(totals.energy) and not self.residual:
            self.residual, self._parts = True, defaultdict(_Part, before)
            totals = self._run(params, tables)
        return totals

    def _run(self, params: Parameters, tables: Tables) -> Totals:
        self._passes += 1
        return self._over_parts(functools.partial(self._run_part, params, tables))

    def _run_part(self, params: Parameters, tables: Tables, whole: Stacks, part: _Part) -> Totals:
        """One part's totals, in ever wider windows until their seams agree.

        As a closure that calls itself, this would be a reference cycle that keeps each step's tables alive.
        """
        stacks = whole.in_windows(part.level)
        shares = stacks.in_parallel(lambda w: self._share(stacks, part, w, *stacks.place((params, tables), w)))
        checked = all(found is not None for _, found in shares)
        seams = [pair for _, found in shares for pair in found or ()]
        totals = add_trees([totals for totals, _ in shares])
        if checked and (not seams or np.isnan(totals.energy) or (stacks.windows and stacks.windows.join_up(seams))):
            return totals
        part.level, part.held, part.safe_until = part.level + 1 if checked else WHOLE, {}, {}
        return self._run_part(params, tables, whole, part)

    def run_seeded(self, params: Parameters, tables: Tables, seeds: Iterable[dict[str, Tensor]]) -> list[Tensor]:
        """`seeds` has an entry for each stack of each part."""
        remaining = iter(seeds)

        def one(stacks: Stacks, part: _Part) -> list[Tensor]:
            part.level = WHOLE
            stacked = [stacks.cut(next(remaining), i) for i in range(len(stacks.slots))]
            return stacks.total(self.kernels.seed, stacked, params, tables, results=part.held)

        return self._over_parts(one)

    def revisit(self, kernel: Kernel, *common: Any) -> Any:
        """Sum a function of each chunk and its Q, as the last pass left it."""
        return self._over_parts(lambda stacks, part: stacks.in_windows(part.level).total(kernel, part.held, *common))

    def begin(self, params: Parameters, tables: Tables) -> Carried:
        """What a first pass starts from."""
        if not self.network.iterative:
            return []
        return [
            [self._begin(stacks, i, params, tables) for i in range(len(stacks.slots))] for stacks in self.corpus.parts()
        ]

    def carried(self) -> Carried:
        """What the next pass starts from."""
        parts = (self._parts[i].stacks for i in sorted(self._parts))
        return [[stacks[i] for i in sorted(stacks)] for stacks in parts if stacks]

    def restore(self, carried: Carried) -> None:
        for i, stacks in enumerate(carried):
            self._parts[i].stacks = dict(enumerate(stacks))
