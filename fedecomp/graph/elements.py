"""Which discrete variables each element of a link depends on.

This separates the copies of a discrete latent, and recognises a sum of selections.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fedecomp.graph.bounds import may_overflow
from fedecomp.graph.concrete import ELEMENTWISE, MOVES
from fedecomp.graph.forms import LINEAR
from fedecomp.graph.program import Link, Op, Program

_REARRANGEMENTS = {*MOVES, "pad", "split", "unstack", "tile"}


def _union(bits: Any, axes: Sequence[int] | None = None) -> Any:
    axes = range(bits.ndim) if axes is None else axes
    for axis in sorted(axes, reverse=True):
        bits = np.asarray(np.bitwise_or.reduce(bits, axis, initial=0), object)
    return bits


def _step(op: Op, bits: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Each element's set of variables, as the bits of a Python integer."""
    if op.name in MOVES:
        result = MOVES[op.name](*bits, **op.params)
    elif op.name in ELEMENTWISE:
        result = functools.reduce(np.bitwise_or, bits)
    elif op.name == "reduce_sum":
        result = _union(bits[0], op.params["axes"])
    elif op.name == "gather":
        per_index = np.expand_dims(_union(bits[1], [bits[1].ndim - 1]), op.params["dimension_numbers"].offset_dims)
        result = per_index | _union(bits[0])
    else:
        result = functools.reduce(np.bitwise_or, map(_union, bits))
    return np.broadcast_to(np.asarray(result, object), shape)


def _is_linear(program: Program, op: Op, dependent: Sequence[int]) -> bool:
    """Whether the operation is affine in the operands at these positions, with no truncation or overflow."""
    if op.name in _REARRANGEMENTS or (op.name in ("gather", "dynamic_slice") and dependent == [0]):
        return True
    sums = op.name in LINEAR and op.name != "select_n"
    scales = op.name in ("mul", "dot_general", "convert_element_type") and len(dependent) == 1
    result = op.outputs[0]
    if program.dtypes[result] in (np.float32, np.float64):
        return sums or scales or (op.name == "div" and dependent == [0])
    whole = all(map(program.is_whole, (*op.inputs, result))) and program.dtypes[result] != np.bool_
    return (sums or scales) and whole and not may_overflow(program, result)


def _analyse(link: Link, names: Sequence[str]) -> tuple[int, bool]:
    program = link.program
    bits = {node: np.asarray(1 << names.index(name), object) for node, name in program.inputs.items() if name in names}
    additive = dict.fromkeys(bits, True)
    for op in link.ops:
        dependent = [position for position, node in enumerate(op.inputs) if node in bits]
        if not dependent:
            continue
        operands = [bits.get(node, np.zeros(program.shapes[node], object)) for node in op.inputs]
        linear = all(additive[op.inputs[i]] for i in dependent) and _is_linear(program, op, dependent)
        for node in op.outputs:
            bits[node] = _step(op, operands, program.shapes[node])
            additive[node] = linear or all(b & (b - 1) == 0 for b in set(bits[node].flat))
    return (int(_union(bits[link.node])), additive[link.node]) if link.node in bits else (0, True)


def without_unused(link: Link, copies: Collection[str]) -> Link:
    """Drop from the link's inputs those copies that only other elements of an array depend on."""
    names = sorted(link.inputs.intersection(copies))
    if len(names) < 2:
        return link
    used = _analyse(link, names)[0]
    return Link(link.program, link.node, link.inputs - {name for i, name in enumerate(names) if not used >> i & 1})


def is_additive(link: Link, names: Collection[str]) -> bool:
    """Whether the link is a sum of parts that each depend on at most one of these discrete inputs."""
    return _analyse(link, sorted(names))[1]
