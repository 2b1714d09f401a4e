"""The EM loop and its restarts.

The objective is the samples' free energy plus the parameters' own, E[log q] - E[log prior]. The E-step lowers it over Q
and adds up sufficient statistics. The M-step lowers it over the parameters. `Trainer._step` does one of each.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.errors import NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.executor import Totals
from fedecomp.execution.kernels import parameter_jit
from fedecomp.execution.passes import Expectation
from fedecomp.execution.queries import is_sound, run_query, tabulate
from fedecomp.inference.infer import Accuracy
from fedecomp.learning.initialise.scales import Moments, Scaling, from_data, neutral_scaling, usable_moments
from fedecomp.learning.initialise.starts import find_start
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.step import Maximised
from fedecomp.learning.m_step.update import Uncertainty
from fedecomp.learning.maximiser import maximiser_for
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


@dataclass(frozen=True)
class Run:
    """The result of EM from one start.

    Attributes:
        history: The objective after each step.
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


Report = Callable[[Progress], None]


class Trainer:
    """EM on one corpus."""

    def __init__(self, corpus: Corpus, scaling: Scaling, options: Options) -> None:
        self.corpus, self.scaling, self.options = corpus, scaling, options
        self.network, self.plan = corpus.network, corpus.network.plan
        self.maximiser = maximiser_for(self.network, frozenset(options.fixed), _has_far_regressor(self.plan, scaling))
        self.smoothing = Smoothing.of(options.smoothing, corpus.extent)

    def fit(self, given: Mapping[str, np.ndarray], progress: Progress, report: Report | None = None) -> Run:
        """The best of `n_init` runs from the user's starts, `given`. After each step, `report` gets the progress."""
        is_random = any(name not in given for name in self.maximiser.m_step.free)
        starts = self.options.n_init if is_random else 1
        while True:
            run = self._run(given, progress, report)
            best = progress.best
            if best is None or run.history[-1:] < best.history[-1:]:
                best = run
            if progress.start + 1 >= starts:
                return best.on_host()
            progress = Progress(progress.seed, progress.start + 1, best=best, earlier=(*progress.earlier, run.history))

    def _run(self, given: Mapping[str, np.ndarray], progress: Progress, report: Report | None) -> Run:
        """EM from one start, or from where it was left."""
        expectation = Expectation(self.corpus, self.options.sweeps, progress.residual)
        run = self._begin(given, progress, expectation)
        with self._progress_bar(len(run.history)) as bar:
            while run.stop_reason == "unfinished":
                # To go on from a report, the step's E-step is repeated. That needs the Q which it started from.
                beliefs = expectation.carried() if report else ()
                residual, steps = expectation.residual, len(run.history)
                run = self._step(run, expectation)
                bar.set_postfix_str(f"F={run.history[-1]:.6g}", refresh=False)
                bar.update()
                if report is not None:
                    if len(run.history) > steps:
                        progress = replace(progress, beliefs=beliefs, residual=residual)
                    report(replace(progress, run=run))
        return run

    def _step(self, run: Run, expectation: Expectation) -> Run:
        """An M-step and then an E-step, so that `history[-1]` belongs to the parameters returned."""
        iteration = len(run.history) + 1
        found = self.maximise(run.params, run.statistics, expectation, iteration, self.smoothing, expectation.residual)
        totals = self.expect(expectation, found.params, found.tables, iteration)
        objective = float(totals.energy) + float(found.energy)

        # A step that raises the objective is undone and ends the run, unless that is rounding and `tol` is 0.
        if run.history and objective > run.history[-1]:
            error = 0.0 if expectation.residual else cancellation(self.network, found.tables, totals.statistics)
            size = max(abs(run.history[-1]), *self.corpus.extent)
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
            statistics=totals.statistics,
            history=history,
            stop_reason=self.stop_reason(history),
        )

    def _begin(self, given: Mapping[str, np.ndarray], progress: Progress, expectation: Expectation) -> Run:
        """A new start or the unfinished run, with the statistics of an E-step under its parameters."""
        if progress.run is None:
            params, tables = self.start(given, np.random.default_rng([progress.seed, progress.start]))
            run = Run(params)
        else:
            run = progress.run
            tables = tabulate(self.network, run.params)
            expectation.restore(progress.beliefs)
        is_coupled = self.network.iterative and sum(map(self.plan.has_entropy, self.network.hidden)) > 1
        passes = _WARM_UP if is_coupled and not run.history else 1
        for _ in range(passes):
            totals = self.expect(expectation, run.params, tables, len(run.history))
        run = replace(run, stop_reason=self.stop_reason(run.history), statistics=totals.statistics)
        return self.with_settings(run, self.corpus.extent)

    def start(self, given: Mapping[str, np.ndarray], rng: np.random.Generator) -> tuple[Parameters, Tables]:
        params, tables = find_start(self.maximiser, self.corpus, self.scaling, given, self.smoothing, rng)
        check_arguments(self.plan, params)
        return params, tables

    def expect(self, expectation: Expectation, params: Parameters, tables: Tables, iteration: int) -> Totals:
        """An E-step. It raises if the free energy is not finite."""
        totals = expectation.run(params, tables)
        if is_sound(totals.energy):
            return totals
        during = f", at iteration {iteration}"
        # A query raises an error that names the sample and the factor, if it can find them.
        with self.corpus.team.sharing_errors():
            for part in self.corpus.parts():
                run_query(part, [(params, tables)], Accuracy(), None, lambda *_: None, during)
        raise NumericalError(f"The free energy is not finite{during}. Use a smoothing above 0, or another start.")

    def maximise(
        self,
        params: Parameters,
        statistics: Sequence[Tensor],
        expectation: Expectation,
        iteration: int,
        smoothing: Smoothing,
        residual: bool = False,
    ) -> Maximised:
        """An M-step. It raises if a parameter is not finite.

        With `residual`, Gaussian factors are fitted to the last pass's residuals instead of their statistics.
        """
        maximiser = self.maximiser.in_residual_form if residual else self.maximiser
        found = maximiser.step(params, statistics, smoothing, expectation)
        free = maximiser.m_step.free
        broken = [name for name, finite in zip(free, np.asarray(found.finite), strict=True) if not finite]
        if not broken and np.isfinite(found.energy):
            return found
        names = broken or free
        factors = sorted({factor.name for name in names for factor in self.plan.graph.touching[name]})
        raise NumericalError(
            f"The parameters {names} of the factors {factors}, or their priors, stopped being finite at iteration "
            f"{iteration}. The samples do not determine them: use a smoothing above 0, a prior, or fewer states. "
            "Or a link has no finite gradient at some of the data, as a power or a root has none at 0."
        )

    def objective(self, run: Run, beliefs: Carried) -> float:
        """The objective of a run's parameters, after an E-step from these beliefs."""
        expectation = Expectation(self.corpus, self.options.sweeps)
        expectation.restore(beliefs)
        totals = expectation.run(run.params, tabulate(self.network, run.params))
        of_parameters = self.maximiser.finish(run.params, run.posteriors, self.smoothing).energy
        return float(totals.energy) + float(of_parameters)

    def stop_reason(self, history: Sequence[float] | np.ndarray) -> StopReason:
        return stop_reason(history, self.options, max(self.corpus.extent))

    def with_settings(self, run: Run, extent: tuple[float, float]) -> Run:
        """The run with what `partial_fit` needs to know about its statistics and options."""
        return replace(
            run,
            extent=extent,
            missing=self.network.missing,
            fixed=tuple(self.options.fixed),
            smoothing=float(self.options.smoothing),
        )

    def _progress_bar(self, done: int) -> tqdm:
        """Unless the user asked for it, it appears only on a terminal, and only once the fit has taken a while."""
        wanted = self.options.progress
        return tqdm(
            desc=self.plan.graph.name,
            total=self.options.max_iter,
            initial=done,
            leave=False,
            disable=None if wanted is None else not wanted,
            delay=0 if wanted else _QUIET_SECONDS,
        )


def data_scales(plan: Plan, moments: Mapping[str, Sequence[ArrayLike]]) -> Scaling:
    """Each variable's location and scale, from each real input's count, mean and variance."""
    if not moments:
        return jax.device_get(neutral_scaling(plan.graph))
    usable = {name: usable_moments(np.asarray(mean), np.asarray(var)) for name, (_, mean, var) in moments.items()}
    return jax.device_get(_compiled_from_data(plan)(usable))


@cached
def _compiled_from_data(plan: Plan) -> Callable[[Mapping[str, Moments]], Scaling]:
    return parameter_jit(plan, functools.partial(from_data, plan))


def _has_far_regressor(plan: Plan, scaling: Scaling) -> bool:
    factors = [factor for factor in plan.graph.factors if factor.gaussian]
    names = {plan.graph[name].name for factor in factors for name in plan.regressors(factor)}
    return any((np.abs(scaling.locations[name]) > _FAR * scaling.scales[name]).any() for name in names)
