"""Clusters come in any order. Where the model or the user says something about each state, they are renumbered."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fedecomp.density.monomials import Term
from fedecomp.graph import Graph, Variable, current, lagged
from fedecomp.learning.initialise.elements import aligned
from fedecomp.learning.initialise.guesses import relative_time
from fedecomp.tensors import LOG_ZERO, Tensor, is_state

# The log probability that stands for 0 when numberings are compared.
_FORBIDDEN = -20.0
# With more states than these, no pairs are swapped.
_MOST_SWAPPED = 16


class Copy(NamedTuple):
    """A latent that only repeats a function of another, `source`: `table` is (source's states, own states)."""

    source: str
    table: np.ndarray


class Odds(NamedTuple):
    """What is known of a latent's own distribution before it is fitted, as logarithms. 0 stands for anything.

    Attributes:
        first: (states,), at a chain's first step, or for a latent that is no chain everywhere.
        transition: (states before, states).
    """

    first: np.ndarray
    transition: np.ndarray
    copy: Copy | None

    @property
    def depends_on_start(self) -> bool:
        """Whether a stretch from the middle of a sequence may be impossible as a sequence of its own."""
        return bool((self.first <= _FORBIDDEN).any()) or self.moves_forward

    @property
    def moves_forward(self) -> bool:
        """Whether the chain has a state that it can leave for good."""
        reaches = _reachable(self.transition > _FORBIDDEN)
        return bool((reaches & ~reaches.T).any())


def _reachable(allowed: np.ndarray) -> np.ndarray:
    reaches = allowed | np.eye(len(allowed), dtype=bool)
    for _ in range(len(allowed).bit_length()):
        reaches = reaches.astype(np.float32) @ reaches.astype(np.float32) > 0
    return reaches


def known_odds(graph: Graph, tables: Mapping[Term, Tensor], latent: Variable, given: Collection[str]) -> Odds:
    """The zeros of the latent's tables, however they came about, and all of a table that has no free parameter."""
    name = latent.name
    first, transition, copy = np.zeros(latent.states), np.zeros((latent.states,) * 2), None
    for term, table in tables.items():
        if term.factor.variable is not latent or term.atoms or name not in table.dims:
            continue
        logs = np.asarray(table.data)
        is_free = any(graph[other].shared and other not in given for other in term.table_inputs)
        known = Tensor(
            np.where(logs < LOG_ZERO * 1e-6, _FORBIDDEN, 0 if is_free else logs.clip(_FORBIDDEN)), table.dims
        )
        if lagged(name) in table.dims:
            transition = transition + _greatest(known, (lagged(name), name))
        elif term.factor.step != "rest":
            first = first + _greatest(known, (name,))
        parents = [dim for dim in table.dims if dim != name]
        if len(parents) == 1 and is_state(parents[0]) and current(parents[0]) != name and term.factor.step != "first":
            allowed = _greatest(known, (parents[0], name)) > _FORBIDDEN
            copy = Copy(parents[0], allowed.astype(float)) if (allowed.sum(1) == 1).all() else None
    return Odds(first, transition, copy)


def _greatest(tensor: Tensor, dims: tuple[str, ...]) -> np.ndarray:
    others = [dim for dim in tensor.dims if dim not in dims]
    return aligned(tensor, [*others, *dims]).max(tuple(range(len(others))))


def fitting_odds(probabilities: np.ndarray, odds: Odds, runs: np.ndarray | None) -> np.ndarray:
    """The probabilities, (rows, states), with their columns in the order that the odds make most probable."""
    if not np.ptp(odds.first) and not np.ptp(odds.transition):
        return probabilities
    states = np.arange(probabilities.shape[1])
    if runs is None:
        firsts, pairs = probabilities.sum(0), np.zeros_like(odds.transition)
        orders = [states, _matching_ranks(firsts, odds.first)]
    else:
        goes_on = runs[1:] == runs[:-1]
        firsts = probabilities[np.r_[True, ~goes_on]].sum(0)
        pairs = probabilities[:-1][goes_on].T @ probabilities[1:][goes_on]
        times = relative_time(runs) @ probabilities / np.maximum(probabilities.sum(0), 1e-300)
        orders = [states, _matching_ranks(times, _reachable(odds.transition > _FORBIDDEN).sum(0))]

    def log_probability(order: np.ndarray) -> float:
        return firsts[order] @ odds.first + np.vdot(pairs[order][:, order], odds.transition)

    order = max(orders, key=log_probability)
    while len(states) <= _MOST_SWAPPED:
        best = max(
            (_swapped(order, i, j) for i, j in itertools.combinations(range(len(states)), 2)), key=log_probability
        )
        if log_probability(best) <= log_probability(order) + 1e-6:
            break
        order = best
    return probabilities[:, order]


def _matching_ranks(of_clusters: np.ndarray, of_states: np.ndarray) -> np.ndarray:
    """For each state, the cluster of the same rank."""
    return np.argsort(of_clusters, kind="stable")[np.argsort(np.argsort(of_states, kind="stable"))]


def _swapped(order: np.ndarray, i: int, j: int) -> np.ndarray:
    changed = order.copy()
    changed[i], changed[j] = order[j], order[i]
    return changed


def fitting_labels(probabilities: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each state takes the cluster that holds most of its `known` rows, and those rows take their known values."""
    agreement = known.T @ probabilities
    order = np.zeros(len(agreement), int)
    for _ in order:
        state, cluster = divmod(int(agreement.argmax()), len(agreement))
        order[state] = cluster
        agreement[state] = agreement[:, cluster] = -1
    return np.where(known.any(1, keepdims=True), known, probabilities[:, order])


def by_first_member(probabilities: np.ndarray) -> np.ndarray:
    """Clusters in the order of their first rows. The rows and the columns of a square matrix then agree on them."""
    is_member = probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])
    return probabilities[:, np.argsort(np.where(is_member.any(0), is_member.argmax(0), np.inf), kind="stable")]
