"""A large discrete network as a few arrays of (rows, samples), in place of a tensor for each factor.

For one sample, a factor is a *table* over its hidden variables: the observed ones only choose a slice. Each cell of
each such table is a row of one array. Q is a row for each cell of some marginals. This file numbers those rows, and
moves numbers between them and the packs' tables and statistics. `inference/propagation.py` computes Q from them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.monomials import Density
from fedecomp.density.packs import CELLS, Pack, find_packs
from fedecomp.density.rows import ROWS, Layout, PackedInputs, PackedMarginals, States
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch
from fedecomp.graph import Factor
from fedecomp.plan import BlockPlan, Plan
from fedecomp.tensors import SAMPLE, Array, Tensor
from fedecomp.tensors.circuits import take_rows

# From this many packed factors, a network is tabulated. Fewer compile quickly one by one.
MANY_FACTORS = 24
# With more cells than these in all steps of elimination, the numbers of their rows would take too much memory.
_MOST_CELLS = 2**21


def packs_to_tabulate(plan: Plan) -> list[Pack]:
    """The plan's packs if they hold many factors, and Q is all exact factors over discrete variables outside plates."""

    def is_flat(block: BlockPlan) -> bool:
        has_plates = any(plan.graph[name].plates for name in block.names)
        return block.eliminates and not (block.point or block.continuous or has_plates)

    is_small = sum(block.cost for block in plan.blocks) <= _MOST_CELLS
    if len(plan.graph.factors) < MANY_FACTORS or plan.additive or not is_small or not all(map(is_flat, plan.blocks)):
        return []
    packs = find_packs(plan)
    return packs if sum(len(pack.tables) for pack in packs) >= MANY_FACTORS else []


class Span(NamedTuple):
    """Rows over the states `hidden`, whose places lie in an array of the dimensions `sizes` that begins at `start`.

    A dimension of `sizes` that is not hidden is an observed variable, whose value in a sample chooses the place.
    """

    hidden: States
    sizes: Mapping[str, int]
    start: int


class Places:
    """Where the rows of some spans, end to end, belong in a flat array of `size`.

    Attributes:
        count: The number of rows.
        fixed, moving: The rows whose place is the same in all samples, and those whose place depends on the data.
    """

    def __init__(self, tabulation: Tabulation, spans: Sequence[Span], size: int) -> None:
        self.size = size
        firsts, observed = [np.zeros(0, np.int32)], []
        for span in spans:
            lengths = list(span.sizes.values())
            strides = {dim: math.prod(lengths[i + 1 :]) for i, dim in enumerate(span.sizes)}
            states = np.indices(tabulation.shape(span.hidden), sparse=True)
            offsets = (strides.get(name, 0) * state for name, state in zip(span.hidden, states, strict=True))
            firsts.append(np.ravel(sum(offsets, span.start)).astype(np.int32))
            observed.append([(tabulation.inputs[dim], strides[dim]) for dim in strides if dim not in span.hidden])
        self._firsts = np.concatenate(firsts)
        self.count = len(self._firsts)
        span_of_row = np.repeat(np.arange(len(spans)), [len(rows) for rows in firsts[1:]])
        reads_data = np.array(list(map(bool, observed)), bool)
        self.fixed, self.moving = np.flatnonzero(~reads_data[span_of_row]), np.flatnonzero(reads_data[span_of_row])

        # By span that reads data, its inputs and their strides. Short lists are filled with their first input.
        reading = [pairs for pairs in observed if pairs]
        most = max(map(len, reading), default=0)
        filled = [pairs + [(pairs[0][0], 0)] * (most - len(pairs)) for pairs in reading]
        self._inputs, self._strides = np.array(filled, np.int32).reshape(len(reading), most, 2).T
        self._reader_of_row = (np.cumsum(reads_data) - 1)[span_of_row[self.moving]]

    def _of_moving(self, codes: Array) -> jax.Array:
        """(moving rows, samples): their places, which are `size` where an observed variable is missing."""
        values = [take_rows(codes, inputs) for inputs in self._inputs]
        parts = [
            jnp.where(value < 0, self.size, value * strides[:, None])
            for value, strides in zip(values, self._strides, strict=True)
        ]
        offsets = take_rows(sum(parts[1:], parts[0]), self._reader_of_row)
        return jnp.minimum(self._firsts[self.moving, None] + offsets, self.size)

    def read(self, flat: Array, codes: Array, missing: np.ndarray) -> jax.Array:
        """(rows, samples): what stands at each row's place, or its number in `missing`."""
        samples = codes.shape[1]
        rows = jnp.broadcast_to(take_rows(flat, self._firsts[self.fixed])[:, None], (len(self.fixed), samples))
        if not len(self.moving):
            return rows
        places = self._of_moving(codes)
        found = take_rows(flat, jnp.minimum(places, self.size - 1))
        looked_up = jnp.where(places < self.size, found, missing[self.moving, None])
        order = np.argsort(np.concatenate([self.fixed, self.moving]))
        return take_rows(jnp.concatenate([rows, looked_up]), order)

    def add_up(self, rows: Array, codes: Array) -> jax.Array:
        """(size, samples): the sum of the rows at each place."""
        total = jnp.zeros((self.size + 1, codes.shape[1]), rows.dtype)
        total = total.at[self._firsts[self.fixed]].add(take_rows(rows, self.fixed), mode="promise_in_bounds")
        if len(self.moving):
            places = self._of_moving(codes), np.arange(codes.shape[1], dtype=np.int32)
            total = total.at[places].add(take_rows(rows, self.moving), mode="promise_in_bounds")
        return total[:-1]

    def total(self, rows: Array, codes: Array) -> jax.Array:
        """(size,): `add_up`, summed over the samples."""
        total = jnp.zeros(self.size + 1, rows.dtype)
        total = total.at[self._firsts[self.fixed]].add(take_rows(rows, self.fixed).sum(1), mode="promise_in_bounds")
        if len(self.moving):
            values = take_rows(rows, self.moving)
            total = total.at[self._of_moving(codes)].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
        return total[:-1]


class Table(NamedTuple):
    """A factor as a function of its `hidden` variables.

    Attributes:
        rows: Those of its cells, with an axis for each hidden variable.
        parts: By the position of a block of Q, the hidden variables in it. The table is *internal* if there is one.
    """

    factor: Factor
    hidden: States
    rows: np.ndarray
    parts: dict[int, States]


class Tabulation:
    """The rows of a network under one pattern of missing data.

    Attributes:
        blocks: By their positions in the plan, the blocks that hold a hidden variable.
        inputs: By observed discrete variable outside plates, its row among a batch's codes.
        others: The densities that are not packed, but have a hidden variable. Their tables come last.
        places: Of the packed tables' rows, in the packs' tables end to end.
        singles: A row for each state of each hidden variable.
    """

    def __init__(
        self, plan: Plan, packs: Sequence[Pack], blocks: Sequence[BlockPlan], unpacked: Iterable[Density]
    ) -> None:
        self.plan, self.graph, self.packs = plan, plan.graph, packs
        self.blocks = {plan.position[block.names[0]]: block for block in blocks}
        self.hidden = {name for block in blocks for name in block.names}
        flat_data = [v for v in self.graph.variables.values() if v.is_data and v.enumerated and not v.plates]
        self.inputs = {variable.name: row for row, variable in enumerate(flat_data)}
        self.others = [density for density in unpacked if not self.hidden.isdisjoint(density.factor.scope)]

        self.tables: list[Table] = []
        self.row_count = 0
        spans, cells = [], 0
        for picked in (table for pack in packs for table in pack.tables):
            spans.append(Span(self._add_table(picked.factor).hidden, picked.sizes, cells))
            cells += len(picked.positions)
        self.places = Places(self, spans, cells)
        self.packed_tables = list(self.tables)
        for density in self.others:
            self._add_table(density.factor)
        self.singles = self.layout((name,) for name in self.graph.ordered(self.hidden))

    def _add_table(self, factor: Factor) -> Table:
        hidden = self.graph.ordered(self.hidden.intersection(factor.scope))
        positions = [self.plan.position[name] for name in hidden]
        parts = {p: tuple(name for name in hidden if self.plan.position[name] == p) for p in positions}
        shape = self.shape(hidden)
        rows = np.arange(self.row_count, self.row_count + math.prod(shape)).reshape(shape)
        self.row_count += rows.size
        self.tables.append(Table(factor, hidden, rows, parts))
        return self.tables[-1]

    def shape(self, states: States) -> tuple[int, ...]:
        return tuple(self.graph[name].states for name in states)

    def layout(self, sets: Iterable[States]) -> Layout:
        return Layout(tuple((states, self.shape(states)) for states in dict.fromkeys(sets)))

    @cached_property
    def carried(self) -> Layout:
        """The marginals that one block reads of another."""
        return self.layout(part for table in self.tables if len(table.parts) > 1 for part in table.parts.values())

    @cached_property
    def marginals(self) -> Layout:
        """The marginals that expectations need. Those that are `carried` come first."""
        return self.layout([*self.carried.starts, (), *self.singles.starts, *(table.hidden for table in self.tables)])

    def as_carried(self, stored: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A checkpoint's Q as one array of (samples, `carried` rows).

        It is that already, or else has an array of (samples, states...) for each marginal, sorted by block and states.
        Those of the first block are then lacking. A sweep writes them before it reads them.
        """
        layout, position = self.carried, self.plan.position
        if not stored or [array.shape[1:] for array in stored] == [(layout.size,)]:
            return stored
        first_block = next(iter(self.blocks))
        sets = sorted((position[states[0]], states) for states in layout.starts if position[states[0]] != first_block)
        rows = np.zeros((len(stored[0]), layout.size), stored[0].dtype)
        for (_, states), array in zip(sets, stored, strict=True):
            rows[:, layout.rows(states)] = array
        return [rows]

    def table_rows(self, tables: Iterable[Table]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(table.rows.ravel() for table in tables)])

    def packed(self, batch: Batch) -> Batch:
        """A batch on the host, with the `inputs` as the rows of one array. A last row, for latents, is all missing."""
        samples = dict(batch.shape)[SAMPLE]

        def rows(tensors: Mapping[str, Tensor], absent: int, dtype: type) -> PackedInputs:
            array: np.ndarray = np.full((len(self.inputs) + 1, samples), absent, dtype)
            row_of = {name: row for name, row in self.inputs.items() if name in tensors}
            for name, row in row_of.items():
                array[row] = tensors[name].data
            array[-1] = 0
            others = {name: tensor for name, tensor in tensors.items() if name not in row_of}
            return PackedInputs(Tensor(array, (ROWS, SAMPLE)), others, tuple(row_of.items()))

        return replace(batch, values=rows(batch.values, 0, np.int32), present=rows(batch.present, 1, bool))

    def codes(self, scope: Scope) -> jax.Array:
        """(inputs + 1, samples): the observed states, and -1 where one is missing."""
        values, present = scope.batch.values, scope.batch.present
        assert isinstance(values, PackedInputs) and isinstance(present, PackedInputs)
        return jnp.where(present.rows.data, values.rows.data, -1)

    def evidence(self, scope: Scope) -> jax.Array:
        """(`singles`, samples): 1 for each state that a hidden variable may have, 0 where the data rules it out."""
        names = [name for (name,) in self.singles.starts]
        counts = [self.graph[name].states for name in names]
        inputs = np.repeat([self.inputs.get(name, len(self.inputs)) for name in names], counts).astype(np.int32)
        states = np.array([state for count in counts for state in range(count)], np.int32)
        codes = take_rows(self.codes(scope), inputs)
        return ((codes == states[:, None]) | (codes < 0)).astype(np.float64)

    def flat_table(self, scope: Scope) -> jax.Array:
        """The packs' tables end to end."""
        return jnp.concatenate([pack.term.table(scope).data for pack in self.packs]).astype(np.float64)

    def under_q(self, packed: PackedMarginals, tables: Collection[Table]) -> jax.Array:
        """(the rows of these tables, samples): the probability of each cell."""
        return take_rows(packed.rows.data, packed.layout.rows_of(table.hidden for table in tables))

    def independent(self, singles: Array, dtype: np.dtype) -> PackedMarginals:
        """The Q under which all hidden variables are independent, from their marginals as (`singles`, samples)."""
        layout = self.marginals
        # (the most variables of a set, rows): the factors of each row. One row of ones fills up the smaller sets.
        factors = np.full((max(1, *map(len, layout.starts)), layout.size), self.singles.size, np.int32)
        for (states, shape), start in zip(layout.sets, layout.starts.values(), strict=True):
            for i, (name, state) in enumerate(zip(states, np.indices(shape), strict=True)):
                factors[i, start : start + state.size] = self.singles.starts[name,] + state.ravel()
        filled = jnp.concatenate([singles, jnp.ones((1, singles.shape[1]))])
        return PackedMarginals.of(reduce(lax.mul, (take_rows(filled, rows) for rows in factors)), layout, dtype)

    def statistics(self, scope: Scope) -> list[Tensor]:
        """Each pack's: the weighted sum over the samples of each cell's probability."""
        weighted = self.under_q(scope.posterior.packed_marginals, self.packed_tables) * scope.batch.weights[SAMPLE].data
        total = self.places.total(weighted, self.codes(scope))
        sizes = [sum(len(table.positions) for table in pack.tables) for pack in self.packs]
        return [Tensor(part, (CELLS,)) for part in lax.split(total, sizes)]
