"""Following an axis of a node back through a program, to the axes of earlier nodes that it comes from."""

from __future__ import annotations

import math
from typing import NamedTuple

from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program


class NodeAxis(NamedTuple):
    """One axis of a node of a program."""

    node: int
    axis: int


def upstream(program: Program, start: NodeAxis) -> set[NodeAxis]:
    """This axis of a node, and all the axes of earlier nodes that it comes from."""
    found = {start}
    stack = [start]
    while stack:
        place = stack.pop()
        if place.node in program.producers:
            earlier = set(_sources(program, place)) - found
            found |= earlier
            stack.extend(earlier)
    return found


def _sources(program: Program, result: NodeAxis) -> list[NodeAxis]:
    """The axes of an operation's operands that become this axis of its result."""
    op = program.producers[result.node]
    if op.name == "dot_general":
        return _sources_of_product(program, op)[result.axis]
    after = program.shapes[result.node]
    operands = op.inputs[:1] if op.name in ("gather", "dynamic_slice") else op.inputs
    # These make an axis longer. A table with a reference level is a parameter that is joined to a constant.
    extends = op.name in ("concatenate", "pad")
    sources = []
    for node in operands:
        before = program.shapes[node]
        axis = _operand_axis(op, before, after, result.axis)
        if axis is not None and (extends or before[axis] == after[result.axis]):
            sources.append(NodeAxis(node, axis))
    return sources


def _sources_of_product(program: Program, op: Op) -> list[list[NodeAxis]]:
    """The sources of each axis of a `dot_general`: first the batch axes, then the free axes of each operand."""
    summed, batched = op.params["dimension_numbers"]
    left, right = op.inputs
    sources = [[NodeAxis(left, a), NodeAxis(right, b)] for a, b in zip(*batched, strict=True)]
    for side, node in enumerate(op.inputs):
        used = (*summed[side], *batched[side])
        sources += [[NodeAxis(node, axis)] for axis in _other_axes(program.shapes[node], used)]
    return sources


def _other_axes(shape: tuple[int, ...], dropped: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in dropped]


def _operand_axis(op: Op, before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """The axis of an operand of shape `before` that becomes `axis` of the result, of shape `after`, or None."""
    params = op.params
    if op.name == "transpose":
        return params["permutation"][axis]
    if op.name == "broadcast_in_dim":
        kept = tuple(params["broadcast_dimensions"])
        return kept.index(axis) if axis in kept else None
    if op.name == "reshape":
        # An axis survives if it keeps its length and the number of elements before it.
        for candidate, length in enumerate(before):
            if length == after[axis] and math.prod(before[:candidate]) == math.prod(after[:axis]):
                return candidate
        return None
    if op.name == "stack":
        if axis == params["axis"]:
            return None
        return axis if axis < params["axis"] else axis - 1
    if op.name == "unstack":
        return _other_axes(before, (params["axis"],))[axis]
    if op.name == "squeeze":
        return _other_axes(before, params["dimensions"])[axis]
    if op.name.startswith("reduce_") and "axes" in params:
        return _other_axes(before, params["axes"])[axis]
    if op.name == "gather":
        numbers = params["dimension_numbers"]
        whole = _other_axes(before, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        return dict(zip(numbers.offset_dims, whole, strict=True)).get(axis)
    return axis if len(before) == len(after) else None
