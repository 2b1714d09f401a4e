"""Which discrete variables each element of a link depends on.

This separates the copies of a discrete latent, and recognises a sum of selections. The program is run on sets in place
of numbers. A set of variables is the bits of a Python integer, so an array of sets is a NumPy array of objects.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fedecomp.graph.bounds import may_overflow
from fedecomp.graph.concrete import ELEMENTWISE, MOVES
from fedecomp.graph.forms import LINEAR
from fedecomp.graph.links import Link
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program

_REARRANGEMENTS = {*MOVES, "pad", "split", "unstack", "tile"}


class _Dependence(NamedTuple):
    """How a link depends on some discrete inputs.

    Attributes:
        used: Those that any element depends on.
        is_additive: Whether it is a sum of parts that each depend on at most one.
    """

    used: set[str]
    is_additive: bool


def _union(sets: np.ndarray, axes: Sequence[int] | None = None) -> np.ndarray:
    """The union along these axes, or along all."""
    if axes is None:
        axes = range(sets.ndim)
    for axis in sorted(axes, reverse=True):
        sets = np.asarray(np.bitwise_or.reduce(sets, axis, initial=0), object)
    return sets


def _sets_of_result(op: Op, operands: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The set of each element of a result. After an unknown primitive, every element depends on everything."""
    if op.name in MOVES:
        result = MOVES[op.name](*operands, **op.params)
    elif op.name in ELEMENTWISE:
        result = functools.reduce(np.bitwise_or, operands)
    elif op.name == "reduce_sum":
        result = _union(operands[0], op.params["axes"])
    elif op.name == "gather":
        table, indices = operands
        by_index = _union(indices, [indices.ndim - 1])
        result = np.expand_dims(by_index, op.params["dimension_numbers"].offset_dims) | _union(table)
    else:
        result = functools.reduce(np.bitwise_or, map(_union, operands))
    return np.broadcast_to(np.asarray(result, object), shape)


def _is_linear(program: Program, op: Op, dependent: Sequence[int]) -> bool:
    """Whether the operation is affine in the operands at these positions, with no truncation or overflow."""
    only_first = dependent == [0]
    if op.name in _REARRANGEMENTS or (op.name in ("gather", "dynamic_slice") and only_first):
        return True
    sums = op.name in LINEAR and op.name != "select_n"
    scales = op.name in ("mul", "dot_general", "convert_element_type") and len(dependent) == 1
    result = op.outputs[0]
    if program.dtypes[result] in (np.float32, np.float64):
        return sums or scales or (op.name == "div" and only_first)
    on_integers = all(map(program.is_whole, (*op.inputs, result))) and program.dtypes[result] != np.bool_
    return (sums or scales) and on_integers and not may_overflow(program, result)


def _dependence(link: Link, names: Collection[str]) -> _Dependence:
    program = link.program
    bit = {name: 1 << position for position, name in enumerate(sorted(names))}
    sets = {node: np.asarray(bit[name], object) for node, name in program.inputs.items() if name in bit}
    is_additive = dict.fromkeys(sets, True)
    for op in link.ops:
        dependent = [position for position, node in enumerate(op.inputs) if node in sets]
        if not dependent:
            continue
        operands = [sets.get(node, np.zeros(program.shapes[node], object)) for node in op.inputs]
        stays_additive = all(is_additive[op.inputs[i]] for i in dependent) and _is_linear(program, op, dependent)
        for node in op.outputs:
            sets[node] = _sets_of_result(op, operands, program.shapes[node])
            is_additive[node] = stays_additive or all(bits.bit_count() <= 1 for bits in set(sets[node].flat))
    if link.node not in sets:
        return _Dependence(set(), True)
    used = int(_union(sets[link.node]))
    return _Dependence({name for name in bit if used & bit[name]}, is_additive[link.node])


def without_unused(link: Link, copies: Collection[str]) -> Link:
    """Drop from the link's inputs those copies that only other elements of an array depend on."""
    names = link.inputs.intersection(copies)
    if len(names) < 2:
        return link
    unused = names - _dependence(link, names).used
    return Link(link.program, link.node, link.inputs - unused)


def is_additive(link: Link, names: Collection[str]) -> bool:
    """Whether the link is a sum of parts that each depend on at most one of these discrete inputs."""
    return _dependence(link, names).is_additive
