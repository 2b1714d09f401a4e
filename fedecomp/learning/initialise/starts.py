"""The parameters that EM starts from.

1. Each parameter is put at its location, with some noise.
2. On a subsample of the data, the latents are guessed (`seeds`).
3. With those guesses held, an M-step or two fit the parameters. Noise after each breaks what symmetry is left, and
   keeps off zero whatever the subsample happened to lack.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedecomp.density.network import Tables
from fedecomp.density.state import Parameters
from fedecomp.execution.carried import Carried
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.seeded import run_marginals, run_seeded
from fedecomp.learning.initialise.guesses import Guess
from fedecomp.learning.initialise.noise import Noise
from fedecomp.learning.initialise.numbering import known_odds
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.seeds import Guesses, Seeder
from fedecomp.learning.initialise.sites import following
from fedecomp.learning.initialise.subsample import subsample
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.maximiser import Maximiser
from fedecomp.tensors import Array

# The elements that a start reads if it is not raced.
_ELEMENTS = 20_000
# The share of the usual noise that a start gets whose guesses come from a fit, or from the user.
GENTLE = 0.03


class Start(NamedTuple):
    """Parameters and their tables. If the first E-step must not start from even odds, `beliefs` holds its Q."""

    params: Parameters
    tables: Tables
    beliefs: Carried = ()


def find_start(
    maximiser: Maximiser,
    corpus: Corpus,
    scaling: Scaling,
    given: Mapping[str, np.ndarray],
    smoothing: Smoothing,
    rng: Generator,
    number: int = 0,
) -> Start:
    """The start with this number. Number 0 is the most promising, and the next ones differ from it in kind.

    `given` holds the starts that the user chose, for parameters and for latents. Of several processes, all take the
    first one's start.
    """
    starter = Starter(maximiser, corpus, scaling, given, smoothing, _ELEMENTS, rng)
    return starter.for_whole(starter.start(number, rng))


class Starter:
    """Makes starts on a subsample of about `elements` elements, its `corpus`. Several threads may use it at once.

    Attributes:
        is_whole: Whether the subsample is all of the fit's data.
        seeder: None if the user has given all parameters, and no latent.
    """

    def __init__(
        self,
        maximiser: Maximiser,
        corpus: Corpus,
        scaling: Scaling,
        given: Mapping[str, np.ndarray],
        smoothing: Smoothing,
        elements: float,
        rng: Generator,
    ) -> None:
        self._maximiser, self._scaling, self._team = maximiser, scaling, corpus.team
        self.network, self.plan = corpus.network, corpus.network.plan
        graph = self.plan.graph
        self._held = {name: value for name, value in given.items() if graph[name].shared}
        self._free = [
            variable for variable in graph.variables.values() if variable.shared and variable.name not in given
        ]
        self._has_latents = len(self._held) < len(given)
        self._following = following(graph, given)
        self._noise = Noise(self.plan, self._free, scaling)
        self._first = self._at(self._noise.first_values(0, rng))
        self.corpus, self.is_whole = corpus, True
        self.seeder: Seeder | None = None
        if not self._free and not self._has_latents:
            return

        tables = self.network.unpacked(self.network.terms, self._first.tables.logs)
        odds = {
            name: known_odds(graph, tables, graph[name], given) for name in self.network.hidden if graph[name].states
        }
        may_cut = not any(own.depends_on_start for own in odds.values())
        self.corpus, self.is_whole = subsample(corpus, elements, scaling, given, may_cut, rng)
        self.seeder = Seeder(self.corpus, scaling, given, odds, rng)
        self._smoothing = Smoothing.of(smoothing.count, self.corpus.extent)

    @property
    def has_choices(self) -> bool:
        """Whether starts can differ in more than noise that EM forgets."""
        if self.seeder is None or not self._free:
            return False
        guesses_states = any(len(kinds) > 1 for kinds in self.seeder.kinds.values())
        guesses_means = any(not site.latent.states and site.name not in self.seeder.known for site in self.seeder.sites)
        by_gradient = any(self.plan.rule_of[variable.name].method == "gradient" for variable in self._free)
        return guesses_states or guesses_means or (by_gradient and not self._has_latents)

    def start(self, number: int, rng: Generator) -> Start:
        """A start on the subsample."""
        if self.seeder is None:
            return self._first
        first = self._first if number == 0 else self._at(self._noise.first_values(number, rng))
        return self.fitted_to(self.seeder.guess(number, rng), first, number, GENTLE if self._has_latents else 1, rng)

    def fitted_to(self, guesses: Guesses, start: Start, number: int, noise: float, rng: Generator) -> Start:
        """The parameters that fit these guesses, from `start` on, with this share of the usual noise."""
        assert self.seeder is not None
        seeds, variances = self.seeder.seeds(guesses, number, rng)
        # From even odds, latents in crossing plates would stay on a saddle.
        is_crossed = any(site.view.crossed for site in self.seeder.sites)
        carry = self.network.iterative and self.is_whole and (is_crossed or self._has_latents)
        for _ in range(self._steps(set(seeds[0].values))):
            params, tables, _ = start
            found = run_seeded(self.corpus, params, tables, seeds, variances, self._following, carry)
            fitted = self._maximiser.step(params, found.statistics, self._smoothing, found.expectation).params.values
            start = self._at(self._noise.perturbed(fitted, noise, rng))._replace(beliefs=found.beliefs)
        if any(guess.is_blind for guess in guesses.values()):
            start = self._at(self._noise.jolted(start.params.values, rng))
        return start

    def _steps(self, seeded: set[str]) -> int:
        """One M-step is enough if it is exact, and all that it needs is held."""
        methods = [rule.method for rule in self.plan.rules]
        follow = self._following or self.network.gapped_vectors or self.plan.continuous.keys() - seeded
        return 2 if follow or "gradient" in methods or methods.count("regression") > 1 else 1

    def for_whole(self, start: Start) -> Start:
        """A start on the subsample as one for all the data, in every process."""
        if self._team.size == 1 or not self._free:
            # Only of data in one part is it certain that the subsample has its layout.
            return start if len(start.beliefs) == 1 else start._replace(beliefs=())
        values = {variable.name: np.asarray(start.params.values[variable.name]) for variable in self._free}
        return self._at(self._team.from_first(values))

    def near(self, params: Parameters, noise: float, rng: Generator) -> Start:
        """A start at these parameters, with this share of the usual noise."""
        return self._at(self._noise.perturbed(params.values, noise, rng))

    def guesses_under(self, start: Start) -> Guesses:
        """The marginals of the seeder's guessed sites."""
        assert self.seeder is not None
        sites, guesses = self.seeder.guessed, {}
        wanted = tuple((site.name, site.view.plates) for site in sites)
        by_stack = run_marginals(self.corpus, start.params, start.tables, wanted)
        for site in sites:
            counts = self.seeder.elements(site).rows([found[site.name] for found in by_stack], [site.name])
            counts = np.nan_to_num(counts.astype(np.float64)) + 1e-300
            guesses[site.name] = Guess(counts / counts.sum(1, keepdims=True))
        return guesses

    def _at(self, values: Mapping[str, Array]) -> Start:
        return Start(*self._maximiser.start_at({**values, **self._held}, *self._scaling))
