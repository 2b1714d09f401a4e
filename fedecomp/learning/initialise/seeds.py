"""Seeds: guesses at all of a model's latents, from the observations below them in the graph.

A discrete latent gets one of the kinds of guess in `guesses`, and a Gaussian one that a parameter multiplies gets
principal components. Latents with the same view take turns: each is guessed within the states of those that it is
drawn by, and from what the others leave unexplained.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedecomp.execution.corpus import Corpus
from fedecomp.graph import current, is_lagged
from fedecomp.inference.seeded import Seeds
from fedecomp.learning.initialise.clustering import means_by
from fedecomp.learning.initialise.components import guess_means
from fedecomp.learning.initialise.elements import Elements, neighbours, on_host
from fedecomp.learning.initialise.features import Features, Observations
from fedecomp.learning.initialise.guesses import Guess, Kind, around_labels, kinds_for, labels_alone
from fedecomp.learning.initialise.known import given_rows, is_mostly_missing, labelled_rows
from fedecomp.learning.initialise.numbering import Odds, by_first_member, fitting_labels, fitting_odds
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.sites import Site, View, find_sites, has_shared_noise, held_at_origin, parents_of
from fedecomp.tensors import SAMPLE, Tensor

# The variance around a Gaussian latent's values from `init`, as a share of their own.
_GIVEN_VARIANCE = 1e-3

# By discrete latent.
Guesses = dict[str, Guess]


class Seeding(NamedTuple):
    """The seeds of each stack, and the variances of the seeded Gaussians."""

    seeds: list[Seeds]
    variances: dict[str, np.ndarray]


class Seeder:
    """Makes seeds for a corpus in memory. It reads the data once, and may then be used by several threads.

    `given` holds the user's starts, and `odds` what is known of each hidden discrete variable's distribution.

    Attributes:
        known: For a latent that is given, or an input that is partly observed, a row for each element. An unknown
            state's row is 0, and an unknown value is NaN.
        guessed: The discrete sites that are neither wholly known nor copies of others.
    """

    def __init__(
        self,
        corpus: Corpus,
        scaling: Scaling,
        given: Mapping[str, np.ndarray],
        odds: Mapping[str, Odds],
        rng: Generator,
    ) -> None:
        self.network, self.scaling, self.given = corpus.network, scaling, given
        self.graph = graph = corpus.network.graph
        parts = list(corpus.parts())
        sites = find_sites(self.network, given)
        self._at_origin = held_at_origin(self.network.plan, given, sites)
        self._stacks = stacks = on_host(parts) if sites or self._at_origin else []
        self._stack_count = sum(len(part.slots) for part in parts)
        self.sites = [site for site in sites if not site.latent.is_data or is_mostly_missing(stacks, site.latent)]
        all_plates = {site.view.plates for site in self.sites}
        self._elements = {plates: Elements(stacks, plates) for plates in all_plates}

        self.known = {}
        for site in self.sites:
            if site.name in given:
                self.known[site.name] = given_rows(parts, self.elements(site), site.latent, given[site.name])
            elif site.latent.is_data:
                self.known[site.name] = labelled_rows(stacks, self.elements(site), site.latent)
        discrete = [site for site in self.sites if site.latent.states]
        self.odds = {site.name: odds[site.name] for site in discrete}
        self._copies = [site for site in discrete if self._is_copy(site)]
        self.guessed = [site for site in discrete if site not in self._copies and self._has_unknown_states(site)]

        features = Features(graph, scaling, rng)
        self._seen: dict[View, Observations] = {}
        for site in self.sites:
            is_guessed = site in self.guessed or not (site.latent.states or site.name in given)
            if is_guessed and site.view not in self._seen:
                rank = site.latent.states or site.latent.size
                self._seen[site.view] = features.observations(stacks, self.elements(site), site.view, rank)
        self.kinds = {site.name: self._kinds(site) for site in self.guessed}

    def elements(self, site: Site) -> Elements:
        return self._elements[site.view.plates]

    def _is_copy(self, site: Site) -> bool:
        copy = self.odds[site.name].copy
        if copy is None or site.name in self.known:
            return False
        return any(other.name == current(copy.source) and other.view.plates == site.view.plates for other in self.sites)

    def _has_unknown_states(self, site: Site) -> bool:
        if not site.view.inputs or not len(self.elements(site)):
            return False
        return site.name not in self.known or not self.known[site.name].any(1).all()

    def _kinds(self, site: Site) -> list[Kind]:
        """States that the user has given are not left to a race, which might abandon them."""
        shared_noise = has_shared_noise(self.graph, site.view)
        kinds = kinds_for(self._seen[site.view], shared_noise, self.odds[site.name].moves_forward)
        known = self.known.get(site.name)
        if known is None or not known.any():
            return kinds
        from_labels = [functools.partial(kind, known) for kind in (around_labels, labels_alone)]
        return [from_labels[0]] if site.name in self.given else [*from_labels, *kinds]

    def unexplained(self, site: Site, others: Guesses) -> Observations:
        """The site's observations, less their means under the other latents that act on them side by side with it."""
        seen = self._seen[site.view]
        for other in self._sharing(site, others):
            if other.name not in parents_of(self.graph, site) and site.name not in parents_of(self.graph, other):
                probabilities = others[other.name].probabilities
                seen = seen._replace(values=seen.values - probabilities @ means_by(probabilities, seen.values))
        return seen

    def _sharing(self, site: Site, guesses: Guesses) -> list[Site]:
        """The other sites that have this one's rows, and a guess."""
        guessed = [other for other in self.sites if other.name in guesses and other.name != site.name]
        return [other for other in guessed if other.view._replace(is_chain=site.view.is_chain) == site.view]

    def guess(self, number: int, rng: Generator, held: Guesses | None = None) -> Guesses:
        """A guess of the kind with this number at each of the `guessed` sites, except those that are `held`."""
        guesses = dict(held or {})
        for site in self.sites:
            if site.latent.states and site.name in self.known and site not in self.guessed:
                known = self.known[site.name]
                guesses[site.name] = Guess(np.where(known.any(1, keepdims=True), known, 1 / site.latent.states))
        for position, site in enumerate(site for site in self.guessed if site.name not in guesses):
            kinds = self.kinds[site.name]
            # What suits the first site need not suit the others.
            own_number = number if position == 0 else number * rng.integers(2)
            guess = self._twin(site, guesses) or self._guess_one(
                site, kinds[own_number % len(kinds)], number, guesses, rng
            )
            guesses[site.name] = self.numbered(site, guess)
        return guesses

    def _twin(self, site: Site, guesses: Guesses) -> Guess | None:
        """The guess at the rows of a matrix, if this site stands for its columns and draws from the same odds."""
        for other in self.sites:
            if site.view.crossed and other.name in guesses and other.view.crossed:
                parents = parents_of(self.graph, site)
                is_alike = guesses[other.name].probabilities.shape == (len(self.elements(site)), site.latent.states)
                if is_alike and parents and parents == parents_of(self.graph, other):
                    return guesses[other.name]
        return None

    def _guess_one(self, site: Site, kind: Kind, number: int, earlier: Guesses, rng: Generator) -> Guess:
        seen, states = self.unexplained(site, earlier), site.latent.states
        if site.name in self.known:
            return kind(seen, states, rng)
        if site.view.crossed:
            groups = self.elements(site).samples
        else:
            parents = [other for other in self._sharing(site, earlier) if other.name in parents_of(self.graph, site)]
            groups = self._joint_labels(parents, earlier, len(seen.values))
        # A posterior over the parameters empties states that are not needed, but only if they start nearly empty.
        used = max(states >> ((number + 1) // 2 % states.bit_length()), 1) if self.prunes and number % 2 else states

        probabilities, emphasis, is_blind = np.zeros((len(groups), states)), np.ones(len(groups)), False
        for group in np.unique(groups):
            rows = groups == group
            if rows.sum() < 2:
                probabilities[rows] = 1 / states
                continue
            part = kind(seen if rows.all() else seen.at(rows), used, rng)
            probabilities[rows, :used] = (
                by_first_member(part.probabilities) if site.view.crossed else part.probabilities
            )
            emphasis[rows] = 1 if part.emphasis is None else part.emphasis
            is_blind |= part.is_blind
        return Guess(probabilities, emphasis, is_blind)

    @property
    def prunes(self) -> bool:
        return any(rule.posterior for rule in self.network.plan.rules)

    @staticmethod
    def _joint_labels(sites: list[Site], guesses: Guesses, rows: int) -> np.ndarray:
        labels = np.zeros(rows, np.int64)
        for site in sites:
            labels = labels * site.latent.states + guesses[site.name].probabilities.argmax(1)
        return labels

    def numbered(self, site: Site, guess: Guess) -> Guess:
        """With its states in the order that fits what is known of them."""
        if site.name in self.known:
            return guess._replace(probabilities=fitting_labels(guess.probabilities, self.known[site.name]))
        runs = self._seen[site.view].runs
        return guess._replace(probabilities=fitting_odds(guess.probabilities, self.odds[site.name], runs))

    def seeds(self, guesses: Guesses, number: int, rng: Generator) -> Seeding:
        """The guesses as tensors, with seeds for the latents that follow from them."""
        values: dict[str, list[Tensor]] = {}
        emphasis: dict[tuple[str, ...], np.ndarray] = {}
        variances: dict[str, np.ndarray] = {}
        unexplained: dict[View, Observations] = {}
        guesses = self._with_copies(guesses)
        for site in self.sites:
            latent, elements = site.latent, self.elements(site)
            if not len(elements) or (latent.states and site.name not in guesses):
                continue
            weights = None
            if latent.states:
                rows, weights, _ = guesses[site.name]
                values[site.name] = elements.tensors(rows, {site.name: latent.states}, self.network.dtype)
            elif site.name in self.known:
                values[site.name], weights = self._given_values(site, variances)
            else:
                seen = unexplained.get(site.view) or self._seen[site.view]
                sharing = self._sharing(site, guesses)
                scores = guess_means(self.graph, site, seen, [guesses[one.name] for one in sharing], number, rng)
                unexplained[site.view] = seen._replace(values=scores.unexplained)
                values[site.name] = elements.tensors(scores.means, {"%0": latent.size}, np.dtype(np.float64))
                variances[site.name] = scores.variances
            if self._can_emphasise(site.view.plates):
                so_far = emphasis.get(site.view.plates, np.ones(len(elements)))
                emphasis[site.view.plates] = so_far if weights is None else so_far * weights

        for name in self._at_origin:
            size = self.graph[name].size
            values[name] = [Tensor(np.zeros((size, len(stack.samples))), ("%0", SAMPLE)) for stack in self._stacks]
            variances[name] = np.asarray(self.scaling.scales[name], np.float64).ravel() ** 2
        by_dim = {
            self._elements[plates].dims[max(len(plates) - 1, 0)]: self._elements[plates].tensors(
                weights[:, None], {}, self.network.dtype
            )
            for plates, weights in emphasis.items()
        }
        seeds = [
            Seeds({name: own[i] for name, own in values.items()}, {dim: own[i] for dim, own in by_dim.items()})
            for i in range(self._stack_count)
        ]
        return Seeding(seeds, variances)

    def _can_emphasise(self, plates: tuple[str, ...]) -> bool:
        """Weights go with the last plate, so all that stands in it must stand in the others too."""
        inside = [variable for variable in self.graph.variables.values() if set(plates[-1:]) <= set(variable.plates)]
        return all(set(plates) <= set(variable.plates) for variable in inside)

    def _with_copies(self, guesses: Guesses) -> Guesses:
        guesses = dict(guesses)
        for _ in self._copies:
            for site in self._copies:
                copy = self.odds[site.name].copy
                assert copy is not None
                if site.name not in guesses and current(copy.source) in guesses:
                    source = guesses[current(copy.source)].probabilities
                    if is_lagged(copy.source):
                        source = source[neighbours(self.elements(site).runs, -1)]
                    guesses[site.name] = Guess(source @ copy.table)
        return guesses

    def _given_values(self, site: Site, variances: dict[str, np.ndarray]) -> tuple[list[Tensor], np.ndarray]:
        """A continuous latent's tensors, and its rows' weights. An unknown value is the mean, and does not count."""
        latent, rows = site.latent, self.known[site.name]
        is_known = ~np.isnan(rows).any(1)
        rows = np.where(is_known[:, None], rows, rows[is_known].mean(0))
        axes = dict(zip(latent.dims, latent.shape, strict=True))
        if self.network.plan.is_gaussian(site.name):
            spread = rows[is_known].var(0)
            variances[site.name] = _GIVEN_VARIANCE * np.where(spread > 0, spread, 1)
            rows, axes = rows - np.asarray(self.scaling.locations[site.name]).ravel(), {"%0": latent.size}
        return self.elements(site).tensors(rows, axes, np.dtype(np.float64)), is_known.astype(float)
