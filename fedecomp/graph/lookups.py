"""Recognising `table[i, j]` in a program, where the indices are inputs as they stand."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program


class Wrap(NamedTuple):
    """`where(i < 0, i + size, i)`, by which indexing counts a negative i from the end. `node` holds i."""

    node: int
    size: int


def as_wrap(program: Program, op: Op) -> Wrap | None:
    """The wrap that an operation completes, or None if it is something else."""
    if op.name != "select_n" or len(op.inputs) != 3 or not program.is_whole(op.outputs[0]):
        return None
    test, index, shifted = op.inputs
    if _constant_operand(program, test, "lt", index) != 0:
        return None
    size = _constant_operand(program, shifted, "add", index)
    return None if size is None else Wrap(index, size)


def _constant_operand(program: Program, node: int, primitive: str, first: int) -> int | None:
    """The scalar constant c if `node` is `primitive(first, c)`, and otherwise None."""
    op = program.producers.get(node)
    if op is None or op.name != primitive or op.inputs[0] != first:
        return None
    second = op.inputs[1]
    if second not in program.constants or program.shapes[second]:
        return None
    return int(program.constants[second])


def _input_behind(program: Program, node: int) -> str | None:
    """The integer input that an index holds, perhaps after a wrap or after casts that lose nothing. Otherwise None."""
    op = program.producers.get(node)
    if op is None:
        return program.inputs.get(node) if program.is_whole(node) else None
    if wrap := as_wrap(program, op):
        return _input_behind(program, wrap.node)
    dtype = program.dtypes[node]
    if op.name != "convert_element_type" or not jnp.issubdtype(dtype, jnp.integer):
        return None
    name = _input_behind(program, op.inputs[0])
    if name is None or np.can_cast(program.dtypes[op.inputs[0]], dtype):
        return name
    low, high = program.limits.get(name, (np.iinfo(np.int32).min, np.iinfo(np.int32).max))
    fits = jnp.iinfo(dtype).min <= low and high <= jnp.iinfo(dtype).max
    return name if fits else None


def lookup(program: Program, op: Op) -> dict[int, str]:
    """The input that indexes each axis, if `op` is `table[i, j]` with distinct inputs and every other axis whole.

    For any other operation the result is empty.
    """
    if op.name != "dynamic_slice":
        return {}
    table, *starts = op.inputs
    found = {}
    for axis, (start, size) in enumerate(zip(starts, op.params["slice_sizes"], strict=True)):
        name = _input_behind(program, start)
        if name is not None and size == 1:
            found[axis] = name
        elif size != program.shapes[table][axis]:
            return {}
    are_distinct = len(set(found.values())) == len(found)
    return found if are_distinct else {}
