"""The search for a start: several kinds of start race, and the leader is improved by moves, within a budget.

Trials come in waves that run side by side. Each takes a few steps of EM, and goes on only while it might still take the
lead. The search ends when different starts agree, when many trials in a row have failed, or when the budget is spent.

The budget counts cells, as `Trainer.pass_cost` does, and never seconds. So the seed, the data and the options decide
the fit, on any machine.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from fedecomp.errors import NumericalError
from fedecomp.execution.threads import Tasks
from fedecomp.learning.descent import Descent
from fedecomp.learning.em import Trainer
from fedecomp.learning.initialise.moves import movable, moves
from fedecomp.learning.initialise.starts import GENTLE, Start, Starter
from fedecomp.learning.states import least_divergence
from fedecomp.learning.validity import check_arguments

# The budget is this many passes over the data, but no less and no more than these cells; and then one pass more.
_PASSES = 2000
_CELLS = (2**27, 2**28)
# With a `max_iter` under this, the budget shrinks in proportion.
_FULL_STEPS = 50
# A subsample is so small that the budget pays for this many passes over it.
_PASSES_ON_SUBSAMPLE = 300
_FEWEST_ELEMENTS = 10_000
# What making a start costs: these cells, and these passes.
_START_CELLS = 2**19
_START_PASSES = 12

# The trials in a wave. If the budget pays for only a few such waves, they and the patience are halved.
_WAVE = 4
_FEW_WAVES = 4
# A trial is judged after each of these numbers of steps, or once it has less than this many nats left.
_HEATS = (10, 20, 40, 80, 160)
_TOLERANCE = 0.02
# Objectives that differ by fewer nats than these belong to one optimum.
_SAME = 0.2
# States with this divergence, in nats, do not share a cluster. Normals have it two deviations apart.
_APART = 2
# A trial may yet gain this multiple of its own estimate, but no more than these steps would at its present rate.
_OPTIMISM = 3
_HORIZON = 40
# The trials in a row that may fail, if this many starts have found the leader's optimum: one, two, and more.
_PATIENCE = (40, 28, 16)
# And if they are most of a wave, and also half of all starts.
_SURE_PATIENCE = 8

Maker = Callable[[], Start]


def search(trainer: Trainer, given: Mapping[str, np.ndarray], seed: int) -> Descent:
    """The descent that a fit goes on with. `given` holds the user's starts."""
    corpus, budget = trainer.corpus, _budget(trainer)
    elements = max(corpus.count * corpus.length * budget / (_PASSES_ON_SUBSAMPLE * trainer.pass_cost), _FEWEST_ELEMENTS)
    rng = np.random.default_rng([seed, 0])
    starter = Starter(trainer.maximiser, corpus, trainer.scaling, given, trainer.smoothing, elements, rng)
    start = starter.start(0, rng)
    check_arguments(trainer.plan, start.params)

    on_subsample = trainer.on(starter.corpus)
    race = _Race(on_subsample, budget)
    if starter.has_choices and race.room > 1:
        _run(race, starter, start, seed)
        if starter.is_whole:
            return race.leader
        # The noise keeps off zero what the subsample lacks.
        start = starter.near(race.leader.run.params, GENTLE, rng)
    elif starter.is_whole:
        return on_subsample.descent(start.params, start.beliefs)
    return trainer.descent(starter.for_whole(start).params)


def _budget(trainer: Trainer) -> float:
    """The fits of one call share it. The more they are, the less each matters, so they also get less in all."""
    cost, steps = trainer.pass_cost, trainer.options.max_iter or _FULL_STEPS
    cells = float(np.clip(_PASSES * cost, *_CELLS)) / trainer.groups**2 + cost
    return cells * min(steps / _FULL_STEPS, 1)


def _run(race: _Race, starter: Starter, first: Start, seed: int) -> None:
    """Waves of new starts, in turn with waves of moves for as long as the leader has any."""
    assert starter.seeder is not None
    numbered = (functools.partial(starter.start, n, np.random.default_rng([seed, n])) for n in itertools.count(1))
    starts: Iterator[Maker] = itertools.chain([lambda: first], numbered)
    race.wave(starts, are_starts=True)
    if race.is_unanimous and _has_no_spare_state(starter, race.leader):
        return

    moved_from = np.inf
    proposals: Iterator[Maker] = iter(())
    while not race.is_over:
        if race.has_leader:
            if moved_from > race.leader.objective + _SAME:
                moved_from, proposals = race.leader.objective, _moves(starter, race.leader, [seed, 0, race.trials])
            if race.wave(proposals, are_starts=False):
                continue
        if not race.is_over:
            race.wave(starts, are_starts=True)


def _has_no_spare_state(starter: Starter, leader: Descent) -> bool:
    """All starts may agree to miss a rare state. Then two of theirs share a cluster, and a move can tell."""
    assert starter.seeder is not None
    run = leader.run
    tables = starter.near(run.params, 0, np.random.default_rng(0)).tables
    latents = [site.latent for site in movable(starter.seeder)]
    return all(least_divergence(starter.network, tables, run.statistics, latent) > _APART for latent in latents)


def _moves(starter: Starter, leader: Descent, seed: Sequence[int]) -> Iterator[Maker]:
    """A factorised Q has local optima of its own, and may hold one from the first steps. So it is first begun anew."""
    assert starter.seeder is not None
    params, rng = leader.run.params, np.random.default_rng(seed)
    if starter.network.iterative:
        yield from (functools.partial(starter.near, params, noise, *rng.spawn(1)) for noise in (GENTLE, 1))
    if movable(starter.seeder):
        start = starter.near(params, 0, rng)
        for guesses in moves(starter.seeder, starter.guesses_under(start), rng):
            yield functools.partial(starter.fitted_to, guesses, start, 0, GENTLE, *rng.spawn(1))


class _Race:
    """The trials so far: the best of them, what they have cost, and how far they agree."""

    def __init__(self, trainer: Trainer, budget: float) -> None:
        self._trainer, self._left = trainer, budget
        self._tolerance = max(trainer.options.tol, _TOLERANCE)
        self._most_steps = trainer.options.max_iter or _HEATS[-1]
        self._start_cost = _START_CELLS + _START_PASSES * trainer.pass_cost
        self._leader: Descent | None = None
        self._error: NumericalError | None = None
        self._of_starts: list[float] = []
        self.trials = self._failures = 0
        self._haste = 2 if self.room < _FEW_WAVES * _WAVE else 1

    @property
    def has_leader(self) -> bool:
        return self._leader is not None

    @property
    def leader(self) -> Descent:
        """If all trials have failed, this raises the first one's error."""
        if self._leader is None:
            assert self._error is not None
            raise self._error
        return self._leader

    @property
    def room(self) -> int:
        """The trials that the budget still pays for, up to their second heat."""
        return int(self._left / (self._start_cost + _HEATS[1] * self._trainer.pass_cost))

    @property
    def _finders(self) -> int:
        """The starts that have reached the leader's optimum."""
        return sum(objective < self.leader.objective + _SAME for objective in self._of_starts if self.has_leader)

    @property
    def is_unanimous(self) -> bool:
        return self._finders == len(self._of_starts)

    @property
    def is_over(self) -> bool:
        finders = self._finders
        is_sure = finders > _WAVE // self._haste // 2 and 2 * finders >= len(self._of_starts)
        patience = _PATIENCE[min(finders, len(_PATIENCE)) - 1] if finders else _PATIENCE[0]
        if is_sure or not self.has_leader:
            patience = _SURE_PATIENCE
        return self.room < 1 or self._failures >= patience // self._haste

    def wave(self, makers: Iterator[Maker], are_starts: bool) -> bool:
        """Run the next few trials. Whether one of them has found a better optimum."""
        chosen = list(itertools.islice(makers, min(_WAVE // self._haste, self.room)))
        before = self.leader.objective if self.has_leader else np.inf
        self._left -= len(chosen) * self._start_cost
        trials = self._side_by_side([functools.partial(self._first_heat, make) for make in chosen])
        self._left -= sum(trial.passes for trial in trials) * self._trainer.pass_cost
        field = self._heats([*filter(None, [self._leader]), *trials])

        best = min(field, key=lambda trial: trial.objective, default=None)
        # Within rounding the earliest wins, so that no layout of the data changes the fit.
        ties = (trial for trial in field if best and trial.objective <= best.objective + 1e-9 * abs(best.objective))
        self._leader = next(ties, None)
        if are_starts:
            self._of_starts += [trial.objective for trial in trials] + [np.inf] * (len(chosen) - len(trials))
        has_improved = self.has_leader and self.leader.objective < before - _SAME
        self.trials += len(chosen)
        self._failures = 0 if has_improved else self._failures + len(chosen)
        return has_improved

    def _first_heat(self, make: Maker) -> Descent:
        params, _, beliefs = make()
        return self._advanced(self._trainer.descent(params, beliefs), _HEATS[0])

    def _advanced(self, trial: Descent, steps: int) -> Descent:
        trial.advance(min(steps, self._most_steps), self._tolerance)
        return trial

    def _heats(self, field: list[Descent]) -> list[Descent]:
        """Advance those that might yet lead, the best first while the budget lasts. Returns those that do not fail."""
        cost = self._trainer.pass_cost
        for steps in _HEATS[1:]:
            lead = min((trial.objective for trial in field), default=np.inf)
            hopeful = [trial for trial in field if len(trial.history) < steps and _may_reach(trial, lead)]
            going_on = sorted(hopeful, key=lambda trial: trial.objective)[
                : int(max(self._left, 0) / (cost * steps / 2))
            ]
            passes = sum(trial.passes for trial in going_on)
            sound = self._side_by_side([functools.partial(self._advanced, trial, steps) for trial in going_on])
            self._left -= (sum(trial.passes for trial in going_on) - passes) * cost
            field = [trial for trial in field if trial in sound or trial not in going_on]
        return field

    def _side_by_side(self, calls: Sequence[Callable[[], Descent]]) -> list[Descent]:
        """The results, in order, of those that do not fail numerically."""
        results = []
        tasks: Tasks[Descent] = Tasks()
        with tasks:
            others: list[Callable[[], Descent]]
            others = [functools.partial(tasks.result, tasks.start(call)) for call in calls[1:]]
            for result in [*calls[:1], *others]:
                try:
                    results.append(result())
                except NumericalError as error:
                    self._error = self._error or error
        return results


def _may_reach(trial: Descent, objective: float) -> bool:
    """Whether it is still going, and might get as low as this."""
    if trial.run.stop_reason != "max_iter":
        return False
    recent = trial.history[-4:]
    rate = (recent[0] - recent[-1]) / max(len(recent) - 1, 1)
    return trial.objective - min(_OPTIMISM * trial.gain_left, _HORIZON * rate) < objective + _SAME
