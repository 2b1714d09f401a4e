"""The EM loop, its restarts, and why it stopped."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fedecomp.data import Dataset
from fedecomp.errors import NumericalError
from fedecomp.inference.batches import Batches
from fedecomp.inference.kernels import light_jit
from fedecomp.inference.network import Tables
from fedecomp.inference.queries import Accuracy, is_sound, run_query
from fedecomp.inference.state import Shared
from fedecomp.learning import typical
from fedecomp.learning.expectation import Expectation, Totals
from fedecomp.learning.maximisation import Maximised, Maximiser, maximiser_for
from fedecomp.learning.options import Options
from fedecomp.learning.priors import Smoothing
from fedecomp.learning.starts import find_start
from fedecomp.learning.updates import Uncertainty
from fedecomp.learning.validity import check_arguments
from fedecomp.plan import Plan

# Passes that let the blocks of a factorised Q agree before the first M-step trusts them.
_WARM_UP = 5
# A regressor this many deviations from zero makes a regression lose digits.
_FAR = 100
_QUIET_SECONDS = 3

Scales = tuple[dict[str, Any], dict[str, Any]]


@dataclass
class Run:
    """The result of EM from one start."""

    shared: Shared
    posteriors: dict[str, Uncertainty] = field(default_factory=dict)
    history: list[float] = field(default_factory=list)
    converged: bool = False


@functools.lru_cache(maxsize=64)
def _scaler(plan: Plan) -> Any:
    return light_jit(functools.partial(typical.from_data, plan))


def data_scales(plan: Plan, data: Dataset, weights: np.ndarray | None) -> Scales:
    """`Shared.typical` and `Shared.units` for this data."""
    real = [name for name, v in plan.graph.variables.items() if v.is_data and not v.states and not v.integer]
    moments = {name: typical.usable_moments(*data.moments(name, weights)[1:]) for name in real}
    return jax.device_get(_scaler(plan)(moments)) if moments else typical.neutral_values(plan.graph)


def _has_far_regressor(plan: Plan, scales: Scales) -> bool:
    names = {
        plan.graph[name].name for factor in plan.graph.factors if factor.gaussian for name in plan.regressors(factor)
    }
    return any((np.abs(scales[0][name]) > _FAR * scales[1][name]).any() for name in names)


class Trainer:
    """EM on one data set."""

    def __init__(self, batches: Batches, scales: Scales, options: Options) -> None:
        self.batches, self.scales, self.options = batches, scales, options
        self.network, self.plan = batches.network, batches.network.plan
        self.maximiser: Maximiser = maximiser_for(
            self.network, frozenset(options.fixed), _has_far_regressor(self.plan, scales)
        )
        self.smoothing = Smoothing(np.float64(options.smoothing), *batches.extent())

    def fit(self, given: Mapping[str, np.ndarray], rng: np.random.Generator) -> Run:
        """The best of `n_init` runs."""
        restarts = self.options.n_init if set(self.maximiser.free).difference(given) else 1
        starts = (
            find_start(self.maximiser, self.batches, self.scales, given, self.smoothing, rng) for _ in range(restarts)
        )
        return min((self.run(*start) for start in starts), key=lambda run: run.history[-1:])

    def run(self, shared: Shared, tables: Tables) -> Run:
        """Each step is an M-step and then an E-step, so that `history[-1]` belongs to the parameters returned."""
        options, run = self.options, Run(shared)
        check_arguments(self.plan, shared)
        expectation = Expectation(self.batches, options.sweeps)
        coupled = self.network.iterative and sum(map(self.plan.has_entropy, self.network.hidden)) > 1
        for _ in range(_WARM_UP if coupled else 1):
            totals = self.expect(expectation, shared, tables, 0)
        silent = None if options.progress is None else not options.progress
        with tqdm(
            total=options.max_iter,
            desc=self.plan.graph.name,
            disable=silent,
            delay=0 if options.progress else _QUIET_SECONDS,
            leave=False,
        ) as bar:
            while len(run.history) < options.max_iter and not run.converged:
                iteration = len(run.history) + 1
                found = self.maximise(run.shared, totals, expectation, iteration)
                totals = self.expect(expectation, found.shared, found.tables, iteration)
                run.shared, run.posteriors = found.shared, found.posteriors
                run.history.append(float(totals.energy) + float(found.energy))
                gain = run.history[-2] - run.history[-1] if iteration > 1 else np.inf
                run.converged = bool(
                    options.tol > 0 and gain < options.tol * max(self.smoothing.elements, self.smoothing.samples)
                )
                bar.set_postfix_str(f"F={run.history[-1]:.6g}", refresh=False)
                bar.update()
        run.shared, run.posteriors = jax.device_get((run.shared, run.posteriors))
        return run

    def maximise(self, shared: Shared, totals: Totals, expectation: Expectation, iteration: int) -> Maximised:
        found = self.maximiser.step(shared, totals.statistics, self.smoothing, expectation.revisit)
        broken = [
            name for name, finite in zip(self.maximiser.free, np.asarray(found.finite), strict=True) if not finite
        ]
        if broken:
            factors = sorted({factor.name for factor in self.plan.graph.touching[broken[0]]})
            raise NumericalError(
                f"The parameter {broken[0]!r} of the factors {factors} stopped being finite at iteration {iteration}. "
                "The samples do not determine it: use a smoothing above 0, a prior, or fewer states."
            )
        return found

    def expect(self, expectation: Expectation, shared: Shared, tables: Tables, iteration: int) -> Totals:
        totals = expectation.run(shared, tables)
        if not is_sound(totals.energy):
            during = f", at iteration {iteration}"
            run_query(self.batches, [(shared, tables)], Accuracy(), None, lambda *_: None, during)
            raise NumericalError(f"The free energy is not finite{during}. Use a smoothing above 0, or another start.")
        return totals
