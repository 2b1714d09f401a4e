"""The operations that index a table, and whether an index out of range can reach a distribution's arguments.

Such an index is harmless if a *guard* discards what it read: a `where`, a branch not taken, or a product with a mask.
To tell, the elements that it read are marked, and the marks are carried through the program in place of the values.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.graph.bounds import bounds, range_of
from fedecomp.graph.concrete import ELEMENTWISE, MOVES
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Interval, Program
from fedecomp.tensors import Array


def is_indexing(primitive: str) -> bool:
    return primitive in ("dynamic_slice", "dynamic_update_slice", "gather") or primitive.startswith("scatter")


class Start(NamedTuple):
    """The index at which an operation starts along one axis of its table.

    Attributes:
        node: The node that holds the index.
        column: Its position along that node's last axis, if the node holds the indices of several axes.
        last: The greatest index that is valid. The least is 0.
    """

    axis: int
    node: int
    column: int | None
    last: int


def _scatter_window(program: Program, op: Op) -> list[int]:
    """How far one update extends along each axis of the table."""
    numbers = op.params["dimension_numbers"]
    sizes = iter(program.shapes[op.inputs[2]][axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return [1 if axis in single else next(sizes) for axis in range(len(program.shapes[op.inputs[0]]))]


@dataclass(frozen=True, eq=False)
class Read:
    """One operation that reads or updates a table at an index."""

    program: Program
    op: Op

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return self.program.shapes[self.op.inputs[0]]

    @cached_property
    def starts(self) -> list[Start]:
        op, shape = self.op, self.shape
        if op.name.startswith("dynamic"):
            window = op.params["slice_sizes"] if op.name == "dynamic_slice" else self.program.shapes[op.inputs[1]]
            nodes = op.inputs[len(op.inputs) - len(shape) :]
            return [Start(axis, node, None, shape[axis] - window[axis]) for axis, node in enumerate(nodes)]
        numbers = op.params["dimension_numbers"]
        if op.name == "gather":
            axes, window = numbers.start_index_map, op.params["slice_sizes"]
        else:
            axes, window = numbers.scatter_dims_to_operand_dims, _scatter_window(self.program, op)
        return [Start(axis, op.inputs[1], column, shape[axis] - window[axis]) for column, axis in enumerate(axes)]

    @cached_property
    def index_inputs(self) -> frozenset[str]:
        """The inputs that the indices depend on."""
        return self.program.names(start.node for start in self.starts)

    def _column(self, start: Start) -> int:
        """The node that holds this start alone, if the index was joined from one for each axis."""
        joined, shape = self.program.producers.get(start.node), self.program.shapes[start.node]
        if start.column is None or joined is None or joined.name != "concatenate":
            return start.node
        by_column = joined.params["dimension"] == len(shape) - 1 and len(joined.inputs) == shape[-1]
        return joined.inputs[start.column] if by_column else start.node

    def stays_inside(self, limits: Mapping[str, Interval] | None = None) -> bool:
        """Whether interval arithmetic proves every index to be in range."""
        nodes = list(map(self._column, self.starts))
        found = bounds(self.program, nodes, limits)
        ends = (found[node] for node in nodes)
        return all(low >= 0 and high <= start.last for (low, high), start in zip(ends, self.starts, strict=True))

    @property
    def fills(self) -> bool:
        """Whether an index out of range gives a fill value in place of an entry."""
        return self.op.name == "gather" and self.op.params["mode"].name == "FILL_OR_DROP"

    @property
    def fills_with_a_number(self) -> bool:
        """Whether it fills with a value of the model's choice. JAX's own fill is NaN, or the least integer."""
        if not self.fills:
            return False
        fill = self.op.params["fill_value"]
        if fill is None or np.isnan(fill):
            return False
        least, _ = range_of(self.program.dtypes[self.op.outputs[0]])
        is_signed_integer = -np.inf < least < 0
        return not (is_signed_integer and fill == least)

    @cached_property
    def may_leave_table(self) -> bool:
        """Whether the model says what an index out of range does: by a mode, a fill value, or a test for NaN."""
        if not self.fills:
            return self.op.may_leave_table
        return self.fills_with_a_number or any(map(_tests_for_nan, self._later))

    @cached_property
    def _later(self) -> list[Op]:
        """The operations that use what was read, in order."""
        reached, found = set(self.op.outputs), []
        for op in self.program.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
                found.append(op)
        return found

    @cached_property
    def guards(self) -> dict[Op, int]:
        """The later operations that may discard what was read, each with the node that decides."""
        reached = {node for op in (self.op, *self._later) for node in op.outputs}
        found = {}
        for op in self._later:
            others = [node for node in op.inputs if node not in reached]
            if op.name == "select_n" and op.inputs[0] in others:
                found[op] = op.inputs[0]
            elif op.name in ("mul", "and") and others and self._is_mask(others[0]):
                found[op] = others[0]
        return found

    def _is_mask(self, node: int) -> bool:
        """Whether a product with this node can discard what was read. A fill stays, since NaN times zero is NaN."""
        return not self.fills and bounds(self.program, [node])[node] in ((0, 0), (0, 1))

    def guards_within(self, names: Collection[str]) -> dict[Op, int]:
        """The guards that these inputs decide."""
        return {op: node for op, node in self.guards.items() if self.program.names([node]).issubset(names)}

    def positions(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The value of each of `starts`."""
        values = {node: self.program.run(node, inputs, {}) for node in {start.node for start in self.starts}}
        return [values[s.node] if s.column is None else values[s.node][..., s.column] for s in self.starts]

    def is_fault(self, inputs: Mapping[str, Array]) -> Array:
        """Whether at these inputs an index is out of range, and no guard that they decide discards what it read."""
        program, guards = self.program, self.guards_within(inputs)
        pairs = zip(self.positions(inputs), self.starts, strict=True)
        outside = _either((at < 0) | (at > start.last) for at, start in pairs)
        if not guards:
            return jnp.any(outside)
        if self.op.name == "gather":
            outside = jnp.expand_dims(outside, self.op.params["dimension_numbers"].offset_dims)
        else:
            outside = jnp.any(outside)
        marks = {node: jnp.broadcast_to(outside, program.shapes[node]) for node in self.op.outputs}
        for op in self._later:
            operands: list[Array] = [marks.get(node, np.zeros(program.shapes[node], bool)) for node in op.inputs]
            if op in guards:
                result = _marks_after_guard(op, operands, program.run(guards[op], inputs, {}))
            else:
                result = _marks_after(op, operands)
            for node in op.outputs:
                marks[node] = jnp.broadcast_to(result, program.shapes[node])
        return _either(marks[node].any() for node in program.outputs if node in marks)

    def confines(self, name: str, size: int) -> bool:
        """Whether the read forbids every value beyond the ends, for an input that indexes an axis of this size."""
        if self.may_leave_table:
            return False
        is_guarded = any(self.program.names([node]) for node in self.guards_within([name]).values())
        if not is_guarded:
            return True
        beyond = [size] if self.program.is_nonnegative(name) else [size, -size - 1]
        return all(self.is_fault({name: np.asarray(value)}) for value in beyond)


def _tests_for_nan(op: Op) -> bool:
    """Whether an operation is `isfinite(x)`, `x != x` or `x == x`."""
    return op.name in ("is_finite", "ne", "eq") and len(set(op.inputs)) == 1


def _either(masks: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_or, masks)


def _marks_after_guard(op: Op, marks: list[Array], decider: Array) -> Array:
    """The marks of a guard's result, given its operands' marks and the value of the node that decides."""
    if op.name == "select_n":
        return lax.select_n(decider, *marks[1:])
    return (marks[0] | marks[1]) & (decider != 0)


def _marks_after(op: Op, marks: list[Array]) -> Array:
    """The marks of any other operation's result. An unknown primitive spreads a mark to every element."""
    if op.name in MOVES:
        return op.bind(marks)[0]
    if op.name in ELEMENTWISE:
        return _either(marks)
    if op.name.startswith("reduce_") and "axes" in op.params:
        return jnp.any(marks[0], op.params["axes"])
    return _either(map(jnp.any, marks))


def reads(program: Program) -> list[Read]:
    """All operations of a program that index a table."""
    return [Read(program, op) for op in program.ops if is_indexing(op.name)]
