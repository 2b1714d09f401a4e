"""EM on one corpus: its starts, its descents, and how far they go.

The objective is the samples' free energy plus the parameters' own, E[log q] - E[log prior]. The E-step lowers it over Q
and adds up sufficient statistics. The M-step lowers it over the parameters.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.execution.carried import Carried
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.costs import element_cells
from fedecomp.learning.descent import Descent, Snapshot
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.starts import Start, find_start
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.maximiser import maximiser_for
from fedecomp.learning.options import Options
from fedecomp.learning.run import Run
from fedecomp.learning.stopping import Limits
from fedecomp.learning.validity import check_arguments
from fedecomp.plan import Plan

# A regressor this many deviations from zero makes a regression lose digits.
_FAR = 100
# In cells, which take a few nanoseconds each: what any pass costs, and what each cell of a parameter's table adds.
_PASS_COST = 2**14
_TABLE_COST = 8

# Without `max_iter`: the most steps, and the number of plain ones that `tol=0` takes.
_MOST_STEPS = 2000
_PLAIN_STEPS = 100
# A fit seeks convergence for as long as these cells last, and for a number of steps in this range.
_BUDGET = 2**30
_PATIENCE = (10, 400)
# After that, a step's gain is negligible under `tol` times these for each parameter, or else for each element. Chance
# alone gives a fit half a nat for each parameter, so such gains do not show in new data.
_FOR_EACH_PARAMETER = 0.2
_FOR_EACH_ELEMENT = 1e-3


class Trainer:
    """`groups` is the number of fits that the call makes. They share one budget."""

    def __init__(self, corpus: Corpus, scaling: Scaling, options: Options, groups: int = 1) -> None:
        self.corpus, self.scaling, self.options, self.groups = corpus, scaling, options, groups
        self.network, self.plan = corpus.network, corpus.network.plan
        self.maximiser = maximiser_for(self.network, frozenset(options.fixed), _has_far_regressor(self.plan, scaling))
        self.smoothing = Smoothing.of(options.smoothing, corpus.extent)

    def on(self, corpus: Corpus) -> Trainer:
        """The same for other samples."""
        return Trainer(corpus, self.scaling, self.options, self.groups)

    def start(self, given: Mapping[str, np.ndarray], rng: np.random.Generator, number: int = 0) -> Start:
        start = find_start(self.maximiser, self.corpus, self.scaling, given, self.smoothing, rng, number)
        check_arguments(self.plan, start.params)
        return start

    def descent(self, params: Parameters, beliefs: Carried = ()) -> Descent:
        """EM from these parameters. A factorised Q starts from the `beliefs`, or else afresh."""
        return self.resumed(Run(params), Snapshot(beliefs))

    def resumed(self, run: Run, snapshot: Snapshot) -> Descent:
        _, tables = self.maximiser.start_at(run.params.values, *self.scaling)
        run = self.with_settings(run, self.corpus.extent)
        return Descent(self.corpus, self.maximiser, self.smoothing, self.options.sweeps, run, tables, snapshot)

    @functools.cached_property
    def pass_cost(self) -> float:
        """Roughly the cells that one pass over this process's samples computes, whatever their layout."""
        corpus, plan = self.corpus, self.plan
        by_plates = element_cells(self.network, False, False).items()
        each_sample = sum(cells * (corpus.length if plates else 1) for plates, cells in by_plates)
        tables = sum(plan.cells(factor) for factor in plan.graph.factors)
        return _PASS_COST + corpus.count * each_sample + _TABLE_COST * tables

    @functools.cached_property
    def limits(self) -> Limits:
        """Where the options end a run."""
        options, extent = self.options, self.corpus.extent
        if options.max_iter is not None:
            return Limits.of(options.max_iter, options.tol, extent)
        if not options.tol:
            return Limits.of(_PLAIN_STEPS, 0, extent)
        cost = self.groups * self.corpus.team.sum(np.array(self.pass_cost, np.float64))
        parameters = sum(self.plan.graph[name].size for name in self.maximiser.m_step.free)
        negligible = options.tol * max(_FOR_EACH_PARAMETER * parameters, _FOR_EACH_ELEMENT * max(extent))
        return Limits.of(_MOST_STEPS, options.tol, extent, np.clip(_BUDGET / cost, *_PATIENCE), negligible)

    def with_settings(self, run: Run, extent: tuple[float, float]) -> Run:
        """The run with what `partial_fit` needs to know about its statistics and options."""
        return replace(
            run,
            extent=extent,
            missing=self.network.missing,
            fixed=tuple(self.options.fixed),
            smoothing=float(self.options.smoothing),
        )


def _has_far_regressor(plan: Plan, scaling: Scaling) -> bool:
    factors = [factor for factor in plan.graph.factors if factor.gaussian]
    names = {plan.graph[name].name for factor in factors for name in plan.regressors(factor)}
    return any((np.abs(scaling.locations[name]) > _FAR * scaling.scales[name]).any() for name in names)
