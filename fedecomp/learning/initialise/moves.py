"""Ways out of a poor optimum: new guesses at the discrete latents, made from their marginals under a fit.

Most poor optima spend two states on one cluster and one state on two. So a move merges two states, and uses the one
that is freed to split another. A dead state is free at no cost. Where the parameters have a posterior, a merge alone
can pay. Where there are several latents, one is also guessed anew while the others are held.

Moves are only proposals, the most promising first. EM from each decides.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from fedecomp.learning.initialise.clustering import means_by
from fedecomp.learning.initialise.guesses import Guess, Kind, by_width, without_regressors
from fedecomp.learning.initialise.seeds import Guesses, Seeder
from fedecomp.learning.initialise.sites import Site

Item = TypeVar("Item")
Pair = tuple[int, int]

# A state with fewer rows than these is dead, and one with fewer than these cannot be split.
_DEAD = 0.5
_FEWEST_ROWS = 4
# The rows of a state that is this much smaller than the one it joins are left for EM to deal out.
_MUCH_SMALLER = 0.2
# For each row, what `separation` would give for the halves of one Normal, and a gain that is clearly more.
_OF_HALVES = -np.log(2) - np.log(1 - 2 / np.pi) / 2
_CLEAR_GAIN = 0.08


def movable(seeder: Seeder) -> list[Site]:
    """The sites whose states are the fit's to arrange. With two states, a split and merge is only another start."""
    sites = [site for site in seeder.guessed if site.name not in seeder.given and not site.view.crossed]
    return [site for site in sites if site.latent.states > 2 or seeder.prunes or len(seeder.guessed) > 1]


def moves(seeder: Seeder, marginals: Guesses, rng: Generator) -> Iterator[Guesses]:
    """Guesses that each differ from the marginals at one site."""
    by_site = [_moves_at(seeder, site, marginals, rng) for site in movable(seeder)]
    return _in_turn([by_site[i] for i in rng.permutation(len(by_site))])


def _in_turn(sources: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """The first of each, then the second of each, and so on."""
    return (item for items in itertools.zip_longest(*sources) for item in items if item is not None)


def _moves_at(seeder: Seeder, site: Site, marginals: Guesses, rng: Generator) -> Iterator[Guesses]:
    states = _States(seeder, site, marginals, rng)
    families: list[Iterable[Guess]] = [states.splits_and_merges()]
    if seeder.prunes:
        families.insert(0, states.merges())
    if len(seeder.guessed) > 1:
        others = {name: guess for name, guess in marginals.items() if name != site.name}
        numbers = rng.permutation(len(seeder.kinds[site.name]))
        families.append(seeder.guess(number, rng, others)[site.name] for number in numbers)
    for guess in _in_turn(families):
        yield marginals | {site.name: seeder.numbered(site, guess)}


def separation(rows: np.ndarray, is_second: np.ndarray) -> float:
    """Roughly the nats gained by giving two groups of rows a Normal each, along the line between their means.

    That is n (log σ - Σ p log σᵢ + Σ p log p), with the groups' shares p, less what halves of one Normal would give.
    """
    share = is_second.mean()
    if not 0 < share < 1:
        return -np.inf
    along = rows @ (rows[is_second].mean(0) - rows[~is_second].mean(0))
    variance = along.var() + 1e-300
    shares = np.array([1 - share, share])
    within = np.array([along[~is_second].var(), along[is_second].var()]) / variance
    # A few rows say little about their own spread.
    within = within + (shares @ within + 1e-3) / (shares * len(rows))
    return float(len(rows) * (shares @ (np.log(shares) - np.log(within) / 2) - _OF_HALVES))


class _States:
    """The states of one site under a fit, and the orders in which to merge and to split them."""

    def __init__(self, seeder: Seeder, site: Site, marginals: Guesses, rng: Generator) -> None:
        self.rng, self.seen = rng, seeder.unexplained(site, marginals)
        self.kinds: list[Kind] = seeder.kinds[site.name][2 * (site.name in seeder.known) :]
        self.probabilities = marginals[site.name].probabilities
        self.sizes, self.labels = self.probabilities.sum(0), self.probabilities.argmax(1)
        self.rows = by_width(without_regressors(self.seen), rng)
        self.alive: list[int] = np.flatnonzero(self.sizes >= _DEAD).tolist()
        self.costs = self._merge_costs()

    def _merge_costs(self) -> dict[Pair, float]:
        """For each state and its two nearest. A pair's larger state comes first."""
        centres = means_by(self.probabilities, self.rows)[self.alive]
        distances = ((centres[:, None] - centres) ** 2).sum(-1)
        costs = {}
        for i, nearest in zip(self.alive, np.argsort(distances, kind="stable")[:, :3], strict=True):
            for pair in (self._pair(i, self.alive[j]) for j in nearest if self.alive[j] != i):
                if pair not in costs:
                    members = np.isin(self.labels, pair)
                    costs[pair] = (
                        separation(self.rows[members], self.labels[members] == pair[1]) if members.any() else 0
                    )
        return costs

    def _pair(self, i: int, j: int) -> Pair:
        larger, smaller = sorted((i, j), key=lambda state: (-self.sizes[state], state))
        return larger, smaller

    def _merge_order(self) -> list[Pair]:
        """In turn, the pairs that cost least to merge, and those that share most of their rows."""
        products = self.probabilities.T @ self.probabilities
        norms = np.sqrt(np.diag(products)) + 1e-300
        overlap = products / norms / norms[:, None]
        pairs = [self._pair(i, j) for i, j in itertools.combinations(self.alive, 2)]
        by_overlap = sorted(pairs, key=lambda pair: -overlap[pair])
        return list(dict.fromkeys(_in_turn([sorted(self.costs, key=self.costs.__getitem__), by_overlap])))

    def _halves(self, probabilities: np.ndarray, state: int, kind: Kind) -> tuple[np.ndarray, Guess] | None:
        """The rows of a state, and a guess at two states among them."""
        members = np.flatnonzero(probabilities.argmax(1) == state)
        if len(members) < _FEWEST_ROWS:
            return None
        return members, kind(self.seen.at(members), 2, self.rng)

    def _merged(self, guess: Guess, pair: Pair) -> Guess:
        kept, freed = pair
        probabilities = guess.probabilities.copy()
        emphasis = np.ones(len(probabilities)) if guess.emphasis is None else guess.emphasis.copy()
        if self.sizes[freed] < _MUCH_SMALLER * self.sizes[kept]:
            emphasis *= 1 - probabilities[:, freed]
        probabilities[:, kept] += probabilities[:, freed]
        probabilities[:, freed] = 0
        return Guess(probabilities, emphasis)

    @staticmethod
    def _split(guess: Guess, state: int, freed: int, members: np.ndarray, halves: Guess) -> Guess:
        """`guess` comes from `_merged`, and is changed in place."""
        probabilities, emphasis, _ = guess
        assert emphasis is not None
        probabilities[members[:, None], [state, freed]] = probabilities[members, state, None] * halves.probabilities
        if halves.emphasis is not None:
            emphasis[members] *= halves.emphasis
        return guess

    def merges(self) -> Iterator[Guess]:
        return (self._merged(Guess(self.probabilities), pair) for pair in self._merge_order())

    def splits_and_merges(self) -> Iterator[Guess]:
        """Each further split of a state is of another kind."""
        first = {state: self._halves(self.probabilities, state, self.kinds[0]) for state in self.alive}
        halves = {state: found for state, found in first.items() if found is not None}
        gains = {
            state: separation(self.rows[members], guess.probabilities.argmax(1) == 1)
            for state, (members, guess) in halves.items()
        }
        dead = [(int(self.sizes.argmax()), int(state)) for state in np.flatnonzero(self.sizes < _DEAD)]
        if together := self._all_that_pay(dead, halves, gains):
            yield together

        by_gain = sorted(halves, key=lambda state: -gains[state])
        by_size = sorted(halves, key=lambda state: -self.sizes[state])
        splits, pairs = list(dict.fromkeys(_in_turn([by_gain, by_size]))), dead[:1] * 3 + self._merge_order()
        ranks = sorted(np.ndindex(min(len(pairs), 32), min(len(splits), 32)), key=lambda at: (at[0] + 1) * (at[1] + 1))
        tries: Counter[int] = Counter()
        for pair, state in ((pairs[i], splits[j]) for i, j in ranks):
            if state == pair[1]:
                continue
            merged = self._merged(Guess(self.probabilities), pair)
            found = halves.get(state)
            if state == pair[0] or tries[state] % 2:
                found = self._halves(merged.probabilities, state, self.kinds[self.rng.integers(len(self.kinds))])
            tries[state] += 1
            if found is not None:
                yield self._split(merged, state, pair[1], *found)

    def _all_that_pay(
        self, dead: list[Pair], halves: dict[int, tuple[np.ndarray, Guess]], gains: dict[int, float]
    ) -> Guess | None:
        """Several moves at once, each on states of its own, if each split seems to gain more than its merge costs."""
        costs = dict.fromkeys(dead, 0.0) | self.costs
        # A dead state is merged in name only, which leaves the other state of its pair free for further moves.
        needs = {pair: set(pair[1:] if pair in dead else pair) for pair in costs}
        guess, count = Guess(self.probabilities), 0
        used: set[int] = set()
        for state in sorted(gains, key=lambda state: -gains[state]):
            available = [pair for pair in costs if needs[pair].isdisjoint({state, *used})]
            pair = min(available, key=costs.__getitem__, default=None)
            if state in used or pair is None or gains[state] <= max(costs[pair], _CLEAR_GAIN * self.sizes[state]):
                continue
            guess = self._split(self._merged(guess, pair), state, pair[1], *halves[state])
            used |= {state, *needs[pair]}
            count += 1
        return guess if count > 1 else None
