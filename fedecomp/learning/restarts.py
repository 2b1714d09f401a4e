"""A whole fit: the search for a start, or `n_init` starts in turn, each taken to its end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from fedecomp.errors import NumericalError
from fedecomp.learning.descent import Descent, Snapshot
from fedecomp.learning.em import Trainer
from fedecomp.learning.initialise.noise import Noise
from fedecomp.learning.run import Run
from fedecomp.learning.search import search
from fedecomp.learning.stopping import RECENT

_QUIET_SECONDS = 3
# A second look gets this many steps in which to gain this many nats.
_FRESH_STEPS = 100
_CLEAR_GAIN = 0.1


@dataclass(frozen=True)
class Progress:
    """All that a fit needs in order to go on as if it had not stopped.

    Attributes:
        start: The number of the start that `run` and `snapshot` belong to; `best` is the best of those before it.
        earlier: The history of each start before this one.
    """

    seed: int
    start: int = 0
    run: Run | None = None
    snapshot: Snapshot = Snapshot()  # noqa: RUF009  It is a tuple.
    best: Run | None = None
    earlier: tuple[tuple[float, ...], ...] = ()


Report = Callable[[Progress], None]


def fit(trainer: Trainer, given: Mapping[str, np.ndarray], progress: Progress, report: Report | None = None) -> Run:
    """The best run from the user's starts, `given`. Every few steps, `report` gets the progress."""
    is_random = any(name not in given for name in trainer.maximiser.m_step.free)
    starts = (trainer.options.n_init or 1) if is_random else 1
    while True:
        run = _to_the_end(trainer, given, progress, report)
        best = progress.best
        if best is None or run.history[-1:] < best.history[-1:]:
            best = run
        if progress.start + 1 >= starts:
            return best.on_host()
        progress = Progress(progress.seed, progress.start + 1, best=best, earlier=(*progress.earlier, run.history))


def _begin(trainer: Trainer, given: Mapping[str, np.ndarray], progress: Progress) -> Descent:
    options = trainer.options
    if progress.run is not None:
        return trainer.resumed(progress.run, progress.snapshot)
    if options.n_init is None and options.tol > 0 and options.max_iter != 0:
        return search(trainer, given, progress.seed)
    start = trainer.start(given, np.random.default_rng([progress.seed, progress.start]), progress.start)
    return trainer.descent(start.params, start.beliefs)


def _to_the_end(trainer: Trainer, given: Mapping[str, np.ndarray], progress: Progress, report: Report | None) -> Run:
    """Unless the user asked for it, a bar appears only on a terminal, once the fit has taken a while."""
    options = trainer.options
    with tqdm(
        desc=trainer.plan.graph.name,
        total=options.max_iter,
        leave=False,
        disable=None if options.progress is None else not options.progress,
        delay=0 if options.progress else _QUIET_SECONDS,
    ) as bar:
        descent = _begin(trainer, given, progress)

        def tell() -> None:
            bar.set_postfix_str(f"F={descent.objective:.6g}", refresh=False)
            bar.update(len(descent.history) - bar.n)
            if report is not None:
                report(replace(progress, run=descent.run, snapshot=descent.snapshot))

        reports_each_step = report is not None and not options.checkpoint_every
        descent.advance_to(trainer.limits, tell, 1 if reports_each_step else RECENT)
        while (lower := _second_look(trainer, descent, bool(given))) is not None:
            descent = lower
            descent.advance_to(trainer.limits, tell, 1 if reports_each_step else RECENT)
    return descent.run


def _second_look(trainer: Trainer, descent: Descent, has_own_start: bool) -> Descent | None:
    """A descent that leads lower from where this one has converged, if there is one. That may be so in two ways.

    A factorised Q that is carried along has local optima of its own, such as a topic that a document lost early on. So
    it begins afresh. And the user's start may lie exactly on a saddle, as zero loadings or equal components do. So the
    parameters are nudged, alike in all processes.
    """
    run, network = descent.run, trainer.network
    steps_left = int(trainer.limits.steps) - len(run.history)
    may_be_saddle = has_own_start and bool(network.hidden)
    if not (network.iterative or may_be_saddle) or run.stop_reason != "converged" or not steps_left:
        return None
    params = run.params
    if may_be_saddle:
        free = [trainer.plan.graph[name] for name in trainer.maximiser.m_step.free]
        nudged = Noise(trainer.plan, free, trainer.scaling).nudged(params.values, np.random.default_rng(0))
        values = {**params.values, **nudged}
        params, _ = trainer.maximiser.start_at(values, params.locations, params.scales, params.floors)
    fresh = trainer.descent(params)
    try:
        fresh.advance(min(steps_left, _FRESH_STEPS), trainer.options.tol)
    except NumericalError:  # A nudge may carry the bound of a support past a sample.
        return None
    if not fresh.objective < descent.objective - _CLEAR_GAIN:
        return None
    fresh.follow(run.history)
    return fresh
