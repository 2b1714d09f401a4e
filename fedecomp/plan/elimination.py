"""The order in which a block's discrete variables are summed out, and what that costs.

It is variable elimination on the graph alone. Summing a variable out needs a table over it and its neighbours, which
are its *separator*, and leaves those joined to each other. A chain's variables are summed out together, for all steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fedecomp.errors import DeclarationError
from fedecomp.graph import Graph, current, is_lagged, lagged, with_references


@dataclass(frozen=True)
class Step:
    """Sum out one variable, or the variables of a chain. It leaves q(names | separator).

    Attributes:
        cost: The cells of its table, for each element of the plates.
    """

    names: tuple[str, ...]
    separator: tuple[str, ...]
    chain: bool
    cost: int

    def conditions(self, name: str) -> tuple[str, ...]:
        """What `name` is conditioned on when Q's entropy is split by the chain rule."""
        if not self.chain:
            return self.separator
        earlier = self.names[: self.names.index(name)]
        return (*map(lagged, self.names), *earlier, *self.separator)


def settle_lag(graph: Graph, names: Collection[str]) -> dict[str, str]:
    """If a plate's variables among `names` are all from the step before, their names in the present; else nothing.

    A table over them then joins no two steps, and can be moved one step back.
    """
    past = [name for name in names if is_lagged(name)]
    if not past:
        return {}
    plates = graph[past[0]].plates
    if any(not is_lagged(name) and graph[name].plates == plates for name in names):
        return {}
    return {name: current(name) for name in past}


class _Eliminator:
    """`neighbours` holds the variables that are left, each with those that it shares a table with."""

    def __init__(self, graph: Graph, names: Sequence[str], scopes: Iterable[Collection[str]]) -> None:
        self.graph = graph
        self.neighbours: dict[str, set[str]] = {name: set() for name in names}
        self.has_plates = any(graph[name].plates for name in names)
        self.states = {either: graph[name].states for name in names for either in with_references(name)}
        for scope in scopes:
            self._check_steps(scope)
            moved = settle_lag(graph, scope)
            self._connect({moved.get(name, name) for name in scope})
        self.chained = [name for name in names if lagged(name) in self.neighbours]

    def _connect(self, clique: set[str]) -> None:
        for name in clique:
            self.neighbours.setdefault(name, set()).update(clique - {name})

    def cells(self, names: Iterable[str]) -> int:
        return math.prod(map(self.states.__getitem__, names))

    def _check_steps(self, clique: Collection[str]) -> None:
        """A table that looks a step back is moved along that plate whole, so all that varies there moves with it."""
        if not self.has_plates:
            return
        for past, other in itertools.product(filter(is_lagged, sorted(clique)), sorted(clique)):
            plates, others = self.graph[past].plates, self.graph[other].plates
            if plates[-1] in others and others != plates:
                raise DeclarationError(
                    f"{past!r} and {other!r} meet along the plate {plates[-1]!r}, but stand in the different plates "
                    f"{plates} and {others}, so they have no exact factor."
                )

    def _check_nested(self, name: str, other: str, chain: bool) -> None:
        """A message is a table over one value of `other`, which must be the same for all that is summed out at once."""
        plates, outer = self.graph[name].plates, set(self.graph[other].plates)
        if not outer <= set(plates):
            raise DeclarationError(
                f"{name!r} and {current(other)!r} stand in plates that cross, so an exact factor over both grows "
                "exponentially with the plates."
            )
        if chain and plates[-1] in outer:
            raise DeclarationError(
                f"The chains {name!r} share {current(other)!r}, which changes along their plate {plates[-1]!r}, so an "
                "exact factor over both grows exponentially with the plates."
            )

    def remove(self, names: Sequence[str], chain: bool) -> Step:
        """Sum these variables out."""
        gone = {*names, *map(lagged, names)} if chain else set(names)
        separator = set().union(*(self.neighbours.pop(name) for name in gone)) - gone
        ordered = self.graph.ordered(separator)
        for name in ordered:
            if self.has_plates:
                self._check_nested(names[0], name, chain)
            self.neighbours[name] -= gone
        self._check_steps(separator)
        self._connect(separator)
        return Step(tuple(names), ordered, chain, self.cells(gone | separator))

    def _remove_singly(self, names: Sequence[str], greedy: bool) -> list[Step]:
        """In this order, or if `greedy`, always the one with the smallest separator."""
        if not greedy:
            return [self.remove([name], chain=False) for name in names]
        steps, pending = [], {name: self.cells(self.neighbours[name]) for name in names}
        while pending:
            name = min(pending, key=pending.__getitem__)
            del pending[name]
            step = self.remove([name], chain=False)
            pending.update({other: self.cells(self.neighbours[other]) for other in step.separator if other in pending})
            steps.append(step)
        return steps

    def run(self, greedy: bool) -> list[Step]:
        """Inner plates first; within a plate, the variables of one step and then the chain."""
        steps = []
        present = [name for name in self.neighbours if not is_lagged(name)]
        for plates in sorted(dict.fromkeys(self.graph[name].plates for name in present), key=len, reverse=True):
            level = [name for name in present if self.graph[name].plates == plates]
            steps += self._remove_singly([name for name in reversed(level) if name not in self.chained], greedy)
            if chained := [name for name in level if name in self.chained]:
                steps.append(self.remove(chained, chain=True))
        return steps


def eliminate(graph: Graph, names: Sequence[str], scopes: Sequence[Collection[str]]) -> tuple[Step, ...]:
    """Last declared first, which splits the entropy in the order of declaration, unless a greedy order is cheaper."""
    orders = [_Eliminator(graph, names, scopes).run(greedy) for greedy in (False, True)]
    return tuple(min(orders, key=lambda steps: sum(step.cost for step in steps)))
