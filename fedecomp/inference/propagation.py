"""A sweep over all blocks of a tabulated network, written as a `Circuit`.

It is the mathematics of `blocks/exact.py` and `elimination.py`. A block takes its internal tables as they are, and each
table that it shares as E[log table] under the other blocks. The way forward sums its variables out in turn:

    total(separator) = the sum over the variable of the product of the step's potentials.

The way back gives each step's marginal, product * q(separator) / total, and sums that down to those of its potentials.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedecomp.density.rows import Layout, States
from fedecomp.density.tabulation import Table, Tabulation
from fedecomp.inference.block import Mode
from fedecomp.tensors.circuits import FACTORS, Cells, Circuit, Tiles, joint_sizes

# A product of this many tables is divided by its sum, so that it stays in the range of floats.
_RESCALED_AFTER = 16

Marginals = dict[frozenset[str], Cells]


class _Potential(NamedTuple):
    """Probabilities in the "scaled" mode, and else logarithms. `tables` went into it since it was last rescaled."""

    cells: Cells
    tables: int = 1


class _Summed(NamedTuple):
    """q(variable | separator) = the product of the `factors` / `total`. The marginals over `scopes` are needed."""

    factors: list[Cells]
    total: Cells
    scopes: list[frozenset[str]]


def sweep_circuit(
    tabulation: Tabulation, order: Sequence[int], mode: Mode, tempered: bool, cliques: bool, wanted: Layout
) -> Tiles:
    """Update the blocks at the positions `order`. With `cliques`, find the marginal of each whole step too.

    The inputs are the tables' rows, the evidence, the carried marginals, and the power that is heeded if it is
    `tempered`. In the "scaled" mode, internal tables and evidence are probabilities. All others are logarithms.

    The outputs are:
        the `wanted` marginals;
        numbers whose product, or on logarithms whose sum, is that of the blocks' normalisers Z;
        the same for every update, where a block has more than one;
        the expectation of each potential that came from a shared table.
    """
    sweep = _Sweep(tabulation, mode, tempered, cliques)
    updates = [sweep.update(position) for position in order]
    last_updates = dict(zip(order, updates, strict=True)).values()
    marginals = [sweep.marginal(states).over(dict(zip(states, shape, strict=True))) for states, shape in wanted.sets]

    def rows(scalars: Iterable[Cells]) -> np.ndarray:
        return np.array([cells.rows for cells in scalars], np.int32)

    return sweep.circuit.tiled(
        [
            np.concatenate([np.zeros(0, np.int32), *marginals]),
            rows(cells for update in last_updates for cells in update.normalisers),
            rows(cells for update in updates for cells in update.normalisers),
            rows(cells for update in last_updates for cells in update.incoming),
        ]
    )


class _Update(NamedTuple):
    normalisers: list[Cells]
    incoming: list[Cells]


class _Sweep:
    """`marginals` holds the present Q, by sets of variables of one block."""

    def __init__(self, tabulation: Tabulation, mode: Mode, tempered: bool, cliques: bool) -> None:
        self.tabulation, self.mode, self.cliques = tabulation, mode, cliques
        self.first_evidence = tabulation.row_count
        first_carried = self.first_evidence + tabulation.singles.size
        heed_row = first_carried + tabulation.carried.size
        most_states = max((tabulation.graph[name].states for name in tabulation.hidden), default=1)
        self.circuit = Circuit(heed_row + 1, most_states)
        self.heed = self.circuit.input(np.array(heed_row)) if tempered else None

        self.marginals: Marginals = {frozenset(): Cells(np.array(1))}
        for states in tabulation.carried.starts:
            rows = first_carried + tabulation.carried.rows(states)
            self.marginals[frozenset(states)] = self.circuit.input(rows, states)
        self.tables_of: dict[int, list[Table]] = {position: [] for position in tabulation.blocks}
        for table in tabulation.tables:
            for position in table.parts:
                self.tables_of[position].append(table)

    def marginal(self, states: States) -> Cells:
        """That of variables of several blocks is the product of each block's."""
        if frozenset(states) in self.marginals:
            return self.marginals[frozenset(states)]
        position = self.tabulation.plan.position
        parts = dict.fromkeys(frozenset(b for b in states if position[b] == position[a]) for a in states)
        return self.circuit.contract([self.marginals[part] for part in parts], states)

    def update(self, position: int) -> _Update:
        tabulation, circuit, block = self.tabulation, self.circuit, self.tabulation.blocks[position]
        elimination = _Elimination(circuit, self.mode, [step.names[0] for step in block.steps])
        shared = []
        for table in self.tables_of[position]:
            cells = circuit.input(table.rows, table.hidden)
            if len(table.parts) > 1:
                shared.append(self._averaged(table, cells, position))
                cells = circuit.apply("exp", shared[-1]) if self.mode == "scaled" else shared[-1]
            elimination.send(_Potential(cells))
        for step in block.steps:
            (name,) = step.names
            if name in tabulation.inputs:
                evidence = circuit.input(self.first_evidence + tabulation.singles.rows((name,)), (name,))
                elimination.send(_Potential(evidence, 0))
            if self.cliques:
                # A potential that changes nothing, so that the step ranges over all of its planned separator.
                clique = (name, *step.separator)
                neutral = np.full(tabulation.shape(clique), int(self.mode == "scaled"))
                elimination.send(_Potential(Cells(neutral, clique), 0))

        self.marginals |= elimination.run()
        incoming = [circuit.contract([log, self.marginals[frozenset(log.dims)]], ()) for log in shared]
        return _Update(elimination.normalisers, incoming)

    def _averaged(self, table: Table, log: Cells, position: int) -> Cells:
        """E[log table] under the other blocks. That of a child in another block is tempered."""
        others = [self.marginals[frozenset(part)] for other, part in table.parts.items() if other != position]
        own = table.parts[position]
        if self.heed is not None and table.factor.variable.name not in own:
            others.append(self.heed)
        return self.circuit.contract([*others, log], own)


class _Elimination:
    """One block's. A potential waits in the `buckets` for the first of its variables to be summed out."""

    def __init__(self, circuit: Circuit, mode: Mode, order: Sequence[str]) -> None:
        self.circuit, self.mode = circuit, mode
        self.ranks = {name: rank for rank, name in enumerate(order)}
        self.buckets: dict[str, list[_Potential]] = {name: [] for name in order}
        self.normalisers: list[Cells] = []

    def send(self, potential: _Potential) -> None:
        if potential.cells.dims:
            self.buckets[min(potential.cells.dims, key=self.ranks.__getitem__)].append(potential)
        else:
            self.normalisers.append(potential.cells)

    def run(self) -> Marginals:
        """The marginals of each variable, and of the variables of each potential."""
        steps = [self._sum_variable(name) for name in self.buckets]
        marginals: Marginals = {frozenset(): Cells(np.array(1))}
        for step in reversed(steps):
            weight = self.circuit.apply("divide", marginals[frozenset(step.total.dims)], step.total)
            found: list[Cells] = []
            for scope in sorted(step.scopes, key=len, reverse=True):
                # The last marginal that covers the scope is the one over the fewest variables.
                covering = [cells for cells in found if scope.issubset(cells.dims)]
                found.append(self.circuit.contract(covering[-1:] or [*step.factors, weight], scope))
                marginals.setdefault(scope, found[-1])
        return marginals

    def _sum_variable(self, name: str) -> _Summed:
        circuit, potentials = self.circuit, self.buckets[name]
        separator = joint_sizes([potential.cells for potential in potentials]).keys() - {name}
        scopes = list(dict.fromkeys([*(frozenset(p.cells.dims) for p in potentials), frozenset([name])]))
        if self.mode == "scaled":
            potentials = self._fewer(potentials)
            factors = [potential.cells for potential in potentials]
            total = circuit.contract(factors, separator)
            self.send(self._rescaled(total, potentials))
            return _Summed(factors, total, scopes)

        log = circuit.add([potential.cells for potential in potentials])
        top = circuit.contract([log], separator, "max")
        if self.mode == "max":
            weights, message = self._first_maximum(circuit.apply("equal", log, top), name), top
            total = Cells(np.ones_like(top.rows), top.dims)
        else:
            weights = circuit.apply("exp of difference", log, top)
            total = circuit.contract([weights], separator)
            message = circuit.apply("add log", top, total)
        self.send(_Potential(message))
        return _Summed([weights], total, scopes)

    def _first_maximum(self, is_maximum: Cells, name: str) -> Cells:
        """Of the states that tie, the first alone."""
        countdown = Cells(np.arange(joint_sizes([is_maximum])[name], 0, -1), (name,))
        ranked = self.circuit.contract([is_maximum, countdown], is_maximum.dims)
        return self.circuit.apply("equal", ranked, self.circuit.contract([ranked], set(ranked.dims) - {name}, "max"))

    def _fewer(self, potentials: Sequence[_Potential]) -> list[_Potential]:
        """The same product in so few factors that one more fits a row: the smallest products are built first."""
        by_scope: dict[frozenset[str], list[_Potential]] = {}
        for potential in potentials:
            by_scope.setdefault(frozenset(potential.cells.dims), []).append(potential)
        if len(potentials) < FACTORS:
            return list(potentials)
        left = [self._product(alike) for alike in by_scope.values()]
        while len(left) >= FACTORS:
            i, j = min(itertools.combinations(range(len(left)), 2), key=lambda pair: _cells(left[k] for k in pair))
            left.append(self._product([left.pop(j), left.pop(i)]))
        return left

    def _product(self, potentials: list[_Potential]) -> _Potential:
        while len(potentials) > 1:
            first, factors = potentials[:FACTORS], [potential.cells for potential in potentials[:FACTORS]]
            product = self.circuit.contract(factors, joint_sizes(factors))
            potentials = [*potentials[FACTORS:], self._rescaled(product, first)]
        return potentials[0]

    def _rescaled(self, cells: Cells, sources: Sequence[_Potential]) -> _Potential:
        tables = sum(source.tables for source in sources)
        if tables < _RESCALED_AFTER or not cells.dims:
            return _Potential(cells, tables)
        self.normalisers.append(self.circuit.contract([cells], ()))
        return _Potential(self.circuit.apply("divide", cells, self.normalisers[-1]), 0)


def _cells(potentials: Iterable[_Potential]) -> int:
    return math.prod(joint_sizes([potential.cells for potential in potentials]).values())
