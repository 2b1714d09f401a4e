"""Interval arithmetic on a program: the least and greatest value that any element of a node can have."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.program import Interval, Op, Program

_ANYTHING = (-math.inf, math.inf)
_KEEP_VALUES = {"dynamic_slice", "reduce_max", "reduce_min", "split", "unstack", "tile", "stop_gradient"}
# With the other operands held, each of these is monotone in every operand, so its extremes lie at the corners.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": max,
    "min": min,
    "clamp": lambda low, x, high: min(max(x, low), high),
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": math.floor,
    "ceil": math.ceil,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def range_of(dtype: Any) -> Interval:
    """All that a type can hold. As a node's interval, it says that nothing is known."""
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (0, 1) if jnp.issubdtype(dtype, jnp.bool_) else _ANYTHING


def _span(values: Iterable[float]) -> Interval:
    values = list(values)
    return min(values), max(values)


def _at_corners(function: Callable[..., Any], operands: Sequence[Interval]) -> Interval:
    return _span(itertools.starmap(function, itertools.product(*operands)))


def _of_constant(constant: Any) -> Interval:
    if not isinstance(constant, np.ndarray) or constant.dtype.kind not in "biuf" or not constant.size:
        return _ANYTHING
    return constant.min().item(), constant.max().item()


def _of_choice(program: Program, op: Op, found: Mapping[int, Interval]) -> Interval:
    if wrapped := program.wrapped(op):
        (low, high), size = found[wrapped[0]], wrapped[1]
        if low < 0 <= high:
            return min(0, low + size), max(high, size - 1)
    first, last = found[op.inputs[0]]
    cases = op.inputs[1:]
    if 0 <= first <= last < len(cases):
        cases = cases[int(first) : int(last) + 1]
    return _span(end for case in cases for end in found[case])


def _of_sum(program: Program, op: Op, operands: Sequence[Interval]) -> Interval:
    shape = program.shapes[op.inputs[0]]
    if op.name == "cumsum":
        return _at_corners(operator.mul, [operands[0], (1, shape[op.params["axis"]])])
    axes = op.params["axes"] if op.name == "reduce_sum" else op.params["dimension_numbers"][0][0]
    count = math.prod(shape[axis] for axis in axes)
    return _at_corners(lambda *factors: count * math.prod(factors), operands)


def _of_integers(name: str, operands: Sequence[Interval]) -> Interval:
    """The operations that are only followed on whole numbers."""
    (low, high), (least, most) = operands[0], operands[-1]
    if name == "div" and least > 0:
        return _at_corners(lambda x, y: x // y if x >= 0 else -(-x // y), operands)
    if name == "rem" and least > 0:
        return max(min(low, 0), 1 - most), min(max(high, 0), most - 1)
    if name == "and" and min(low, least) >= 0:
        return 0, min(high, most)
    if name in ("eq", "ne") and low == high and least == most:
        return _span([(low == least) == (name == "eq")])
    return _ANYTHING


def _step(program: Program, op: Op, found: Mapping[int, Interval]) -> Interval:
    """The interval of an operation's results if their type could hold any number."""
    operands = [found[node] for node in op.inputs]
    dtype = program.dtypes[op.outputs[0]]
    if op.name in MOVES or op.name == "pad":
        return _span(itertools.chain(*operands))
    if op.name in _KEEP_VALUES:
        return operands[0]
    if op.name == "gather":
        fill = op.params["fill_value"]
        return operands[0] if op.params["mode"].name != "FILL_OR_DROP" else _with_fill(operands[0], fill)
    if op.name == "select_n":
        return _of_choice(program, op, found)
    if op.name == "iota":
        return 0, op.params["shape"][op.params["dimension"]] - 1
    if op.name in ("argmax", "argmin"):
        return 0, program.shapes[op.inputs[0]][op.params["axes"][0]] - 1
    if not all(math.isfinite(end) for end in itertools.chain(*operands)):
        return _ANYTHING
    if op.name == "convert_element_type" and not jnp.issubdtype(dtype, jnp.bool_):
        return _at_corners(int if jnp.issubdtype(dtype, jnp.integer) else float, operands)
    if op.name in _MONOTONE:
        return _at_corners(_MONOTONE[op.name], operands)
    if op.name in ("abs", "square") or (op.name == "integer_pow" and op.params["y"] >= 0):
        (low, high), exponent = operands[0], op.params.get("y", 2)
        extremes = (low, min(max(low, 0), high), high)
        return _span(abs(x) if op.name == "abs" else math.prod([x] * exponent) for x in extremes)
    if not op.inputs or not all(program.is_whole(node) for node in op.inputs):
        return _ANYTHING
    if op.name in ("reduce_sum", "cumsum", "dot_general"):
        return _of_sum(program, op, operands)
    return _of_integers(op.name, operands)


def _with_fill(interval: Interval, fill: Any) -> Interval:
    return _ANYTHING if fill is None or math.isnan(fill) else _span([*interval, np.asarray(fill).item()])


def _held_by(dtype: Any, interval: Interval) -> Interval:
    """A result that overflows may be anything. So may one that a narrow float rounds, or NaN."""
    least, most = range_of(dtype)
    rounds = (least, most) == _ANYTHING and dtype != np.float64
    return interval if least <= interval[0] <= interval[1] <= most and not rounds else (least, most)


def bounds(program: Program, nodes: Iterable[int], limits: Mapping[str, Interval] | None = None) -> dict[int, Interval]:
    """The intervals of these nodes and of those that they need, for inputs within `limits` or the program's own."""
    limits = {**program.limits, **(limits or {})}
    ops, leaves = program.needs(nodes)
    found = {}
    for leaf in leaves:
        given = limits.get(program.inputs[leaf], _ANYTHING) if leaf in program.inputs else None
        found[leaf] = _held_by(program.dtypes[leaf], given or _of_constant(program.constants[leaf]))
    for op in ops:
        interval = _step(program, op, found)
        found.update({node: _held_by(program.dtypes[node], interval) for node in op.outputs})
    return found


def may_overflow(program: Program, node: int) -> bool:
    """Whether an integer result is not known to fit its type."""
    return bounds(program, [node])[node] == range_of(program.dtypes[node])
