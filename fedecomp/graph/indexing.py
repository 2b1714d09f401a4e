"""What a model indexes with what. JAX clamps an index that is out of range, so ranges are checked here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedecomp.errors import DeclarationError
from fedecomp.graph.concrete import NUMPY
from fedecomp.graph.program import Op, Program


def indexing_ops(program: Program) -> Iterator[Op]:
    return (op for op in program.needs(program.outputs)[0] if op.name in ("dynamic_slice", "gather"))


def _concrete(program: Program, node: int, inputs: Mapping[str, int]) -> Any:
    """A node's value with each input filled with one number; None if that takes more than index arithmetic."""
    ops, leaves = program.needs([node])
    if any(op.name not in NUMPY for op in ops) or not program.names(leaves) <= set(inputs):
        return None
    values = dict(program.constants)
    for leaf in leaves.difference(values):
        values[leaf] = np.full(program.shapes[leaf], inputs[program.inputs[leaf]])
    for op in ops:
        result = NUMPY[op.name](*(values[i] for i in op.inputs), **op.params)
        values[op.outputs[0]] = np.asarray(result).astype(program.dtypes[op.outputs[0]])
    return values[node]


def _starts(program: Program, op: Op, inputs: Mapping[str, int]) -> Iterator[tuple[int, int, Any]]:
    """Each indexed axis, the node that indexes it, and the positions read."""
    if op.name == "dynamic_slice":
        yield from ((axis, node, _concrete(program, node, inputs)) for axis, node in enumerate(op.inputs[1:]))
    elif op.params["mode"].name != "CLIP" and (columns := _concrete(program, op.inputs[1], inputs)) is not None:
        axes = op.params["dimension_numbers"].start_index_map
        yield from ((axis, op.inputs[1], columns[..., column]) for column, axis in enumerate(axes))


def _listed(names: frozenset[str], otherwise: str) -> str:
    return " and ".join(f"the index of plate {n[1:]!r}" if n[0] == "@" else repr(n) for n in sorted(names)) or otherwise


def check_indices(
    program: Program, ranges: Mapping[str, tuple[int, int]], error: type[Exception] = DeclarationError
) -> None:
    """Raise if an index leaves its table when the inputs are at either end of their `ranges`."""
    ends = [{name: bounds[end] for name, bounds in ranges.items()} for end in (1, 0)]
    for op in indexing_ops(program):
        shape = program.shapes[op.inputs[0]]
        for axis, node, start in (found for inputs in ends for found in _starts(program, op, inputs)):
            if start is None or not start.size:
                continue
            reach = start.min() if start.min() < 0 else start.max() + op.params["slice_sizes"][axis] - 1
            if not 0 <= reach < shape[axis]:
                table, index = program.names(op.inputs[:1]), program.names([node])
                raise error(
                    f"{_listed(table, 'A table')} has {shape[axis]} entries along axis {axis}, but "
                    f"{_listed(index, 'a constant index')} reads entry {reach}. "
                    "Give the table one entry for each value of its index."
                )
