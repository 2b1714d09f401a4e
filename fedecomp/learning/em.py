"""The EM loop, its restarts, and why it stopped."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.errors import NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.kernels import parameter_jit
from fedecomp.execution.passes import Expectation, Totals
from fedecomp.execution.queries import is_sound, run_query, tabulate
from fedecomp.inference.infer import Accuracy
from fedecomp.learning.initialise import scales as typical
from fedecomp.learning.initialise.starts import find_start
from fedecomp.learning.m_step.maximisation import Maximised, maximiser_for
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.updates import Uncertainty
from fedecomp.learning.options import Options
from fedecomp.learning.stopping import Rise, StopReason, cancellation, stop_reason
from fedecomp.learning.validity import check_arguments
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor

# Passes that let the blocks of a factorised Q agree before the first M-step trusts them.
_WARM_UP = 5
# A regressor this many deviations from zero makes a regression lose digits.
_FAR = 100
_QUIET_SECONDS = 3

Scales = tuple[dict[str, Any], dict[str, Any]]


@dataclass(frozen=True)
class Run:
    """The result of EM from one start.

    Attributes:
        statistics: The sufficient statistics under these parameters, from which `partial_fit` goes on.
        extent: The weighted numbers of samples and elements that they stand for.
        missing: The pattern of missing data that they were taken under.
        fixed, smoothing: The options that it was fitted with, which `partial_fit` keeps.
    """

    params: Parameters
    posteriors: dict[str, Uncertainty] = field(default_factory=dict)
    history: tuple[float, ...] = ()
    stop_reason: StopReason = "unfinished"
    statistics: Sequence[Tensor] = ()
    extent: tuple[float, float] = (0.0, 0.0)
    missing: Mapping[str, int] = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    smoothing: float = Options.smoothing

    def on_host(self) -> Run:
        params, posteriors = jax.device_get((self.params, self.posteriors))
        return replace(self, params=params, posteriors=posteriors)


@dataclass(frozen=True)
class Progress:
    """All that a fit needs in order to go on as if it had not stopped.

    Attributes:
        start: The number of the start that `run` belongs to; `best` is the best of those before it.
        beliefs: What each sample's Q carried into the E-step that gave `run` its last objective.
        earlier: The history of each start before this one.
        residual: Whether the E-steps before that one had gone over to residual form, whose Q has further tensors.
    """

    seed: int
    start: int = 0
    run: Run | None = None
    best: Run | None = None
    beliefs: Carried = ()
    earlier: tuple[tuple[float, ...], ...] = ()
    residual: bool = False


@cached
def _scaler(plan: Plan) -> Any:
    return parameter_jit(plan, functools.partial(typical.from_data, plan))


def data_scales(plan: Plan, moments: Mapping[str, Sequence[Any]]) -> Scales:
    """`Parameters.locations` and `Parameters.scales`, from each real input's count, mean and variance."""
    usable = {name: typical.usable_moments(*map(np.asarray, found[1:])) for name, found in moments.items()}
    return jax.device_get(_scaler(plan)(usable) if usable else typical.neutral_values(plan.graph))


def _has_far_regressor(plan: Plan, scales: Scales) -> bool:
    names = {
        plan.graph[name].name for factor in plan.graph.factors if factor.gaussian for name in plan.regressors(factor)
    }
    return any((np.abs(scales[0][name]) > _FAR * scales[1][name]).any() for name in names)


class Trainer:
    """EM on one corpus."""

    def __init__(self, corpus: Corpus, scales: Scales, options: Options) -> None:
        self.corpus, self.scales, self.options = corpus, scales, options
        self.network, self.plan = corpus.network, corpus.network.plan
        self.maximiser = maximiser_for(self.network, frozenset(options.fixed), _has_far_regressor(self.plan, scales))
        self.smoothing = Smoothing(*map(np.float64, (options.smoothing, *corpus.extent)))

    def start(self, given: Mapping[str, np.ndarray], rng: np.random.Generator) -> tuple[Parameters, Tables]:
        params, tables = find_start(self.maximiser, self.corpus, self.scales, given, self.smoothing, rng)
        check_arguments(self.plan, params)
        return params, tables

    def fit(
        self, given: Mapping[str, np.ndarray], progress: Progress, report: Callable[[Progress], None] | None = None
    ) -> Run:
        """The best of `n_init` runs. After each step, `report` gets the progress."""
        starts = self.options.n_init if set(self.maximiser.free).difference(given) else 1
        while True:
            run = self._run(given, progress, report)
            best = run if progress.best is None or run.history[-1:] < progress.best.history[-1:] else progress.best
            if progress.start + 1 >= starts:
                return best.on_host()
            progress = Progress(progress.seed, progress.start + 1, best=best, earlier=(*progress.earlier, run.history))

    def _run(
        self, given: Mapping[str, np.ndarray], progress: Progress, report: Callable[[Progress], None] | None
    ) -> Run:
        """EM from one start, or from where it was left."""
        expectation = Expectation(self.corpus, self.options.sweeps, progress.residual)
        if progress.run is None:
            params, tables = self.start(given, np.random.default_rng([progress.seed, progress.start]))
            run = Run(params)
        else:
            run, tables = progress.run, tabulate(self.network, progress.run.params)
            expectation.restore(progress.beliefs)
        coupled = self.network.iterative and sum(map(self.plan.has_entropy, self.network.hidden)) > 1
        for _ in range(_WARM_UP if coupled and not run.history else 1):
            totals = self.expect(expectation, run.params, tables, len(run.history))
        run = replace(
            run,
            stop_reason=self.stop_reason(run.history),
            statistics=totals.statistics,
            extent=self.corpus.extent,
            missing=self.network.missing,
            fixed=tuple(self.options.fixed),
            smoothing=float(self.options.smoothing),
        )
        with self._bar(len(run.history)) as bar:
            while run.stop_reason == "unfinished":
                if report is not None:
                    before = replace(progress, beliefs=expectation.carried(), residual=expectation.residual)
                steps, run = len(run.history), self._step(run, expectation)
                bar.set_postfix_str(f"F={run.history[-1]:.6g}", refresh=False)
                bar.update()
                if report is not None:
                    undone = len(run.history) == steps
                    progress = replace(progress if undone else before, run=run)
                    report(progress)
        return run

    def objective(self, run: Run, beliefs: Carried) -> float:
        """The objective of these parameters, after an E-step from these beliefs."""
        expectation = Expectation(self.corpus, self.options.sweeps)
        expectation.restore(beliefs)
        totals = expectation.run(run.params, tabulate(self.network, run.params))
        return float(totals.energy) + self.maximiser.own_energy(run.params, run.posteriors, self.smoothing)

    def _bar(self, done: int) -> Any:
        shown = self.options.progress
        settings = {"disable": None if shown is None else not shown, "delay": 0 if shown else _QUIET_SECONDS}
        return tqdm(total=self.options.max_iter, initial=done, desc=self.plan.graph.name, leave=False, **settings)

    def stop_reason(self, history: Sequence[float] | np.ndarray) -> StopReason:
        return stop_reason(history, self.options, max(self.corpus.extent))

    def _step(self, run: Run, expectation: Expectation) -> Run:
        """An M-step and then an E-step, so that `history[-1]` belongs to the parameters returned.

        A step that raises the objective is undone and ends the run, unless that is rounding and `tol` is 0.
        """
        iteration = len(run.history) + 1
        found = self.maximise(run.params, run.statistics, expectation, iteration, expectation.residual)
        totals = self.expect(expectation, found.params, found.tables, iteration)
        objective = float(totals.energy) + float(found.energy)
        if run.history and objective > run.history[-1]:
            size = max(abs(run.history[-1]), *self.corpus.extent)
            error = 0.0 if expectation.residual else cancellation(self.network, found.tables, totals.statistics)
            rise = Rise(objective - run.history[-1], size, self.network.dtype, error)
            if not rise.is_rounding:
                warnings.warn(rise.describe(self.plan.graph.name, len(run.history)), RuntimeWarning, stacklevel=8)
                return replace(run, stop_reason="objective rose")
            if self.options.tol > 0:
                return replace(run, stop_reason="converged")
        history = (*run.history, objective)
        return replace(
            run,
            params=found.params,
            posteriors=found.posteriors,
            history=history,
            stop_reason=self.stop_reason(history),
            statistics=totals.statistics,
        )

    def maximise(
        self,
        params: Parameters,
        statistics: Sequence[Tensor],
        expectation: Expectation,
        iteration: int,
        residual: bool = False,
    ) -> Maximised:
        """With `residual`, Gaussian factors are fitted to the last pass's residuals instead of their statistics."""
        maximiser = self.maximiser.in_residual_form if residual else self.maximiser
        found = maximiser.step(params, statistics, self.smoothing, expectation.revisit)
        broken = [
            name for name, finite in zip(self.maximiser.free, np.asarray(found.finite), strict=True) if not finite
        ]
        if broken or not np.isfinite(found.energy):
            names = broken or self.maximiser.free
            factors = sorted({factor.name for name in names for factor in self.plan.graph.touching[name]})
            raise NumericalError(
                f"The parameters {names} of the factors {factors}, or their priors, stopped being finite at iteration "
                f"{iteration}. The samples do not determine them: use a smoothing above 0, a prior, or fewer states. "
                "Or a link has no finite gradient at some of the data, as a power or a root has none at 0."
            )
        return found

    def expect(self, expectation: Expectation, params: Parameters, tables: Tables, iteration: int) -> Totals:
        totals = expectation.run(params, tables)
        if not is_sound(totals.energy):
            during = f", at iteration {iteration}"
            with self.corpus.team.sharing_errors():
                for part in self.corpus.parts():
                    run_query(part, [(params, tables)], Accuracy(), None, lambda *_: None, during)
            raise NumericalError(f"The free energy is not finite{during}. Use a smoothing above 0, or another start.")
        return totals
