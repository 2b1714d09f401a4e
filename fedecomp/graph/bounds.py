"""Interval arithmetic on a program: the least and greatest value that any element of a node can have."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.lookups import as_wrap
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Interval, Program

_ANYTHING = (-math.inf, math.inf)
# Besides the moves, these give only values that their first operand holds.
_KEEP_VALUES = {"dynamic_slice", "reduce_max", "reduce_min", "split", "unstack", "tile", "stop_gradient"}
# With the other operands held, each of these is monotone in every operand, so its extremes lie at the corners.
_MONOTONE: dict[str, Callable[..., float]] = {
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


def range_of(dtype: np.dtype) -> Interval:
    """The interval of all that a type can hold. A node has this one if nothing is known about it."""
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (0, 1) if jnp.issubdtype(dtype, jnp.bool_) else _ANYTHING


def _span(values: Iterable[float]) -> Interval:
    values = list(values)
    return min(values), max(values)


def _at_corners(function: Callable[..., float], operands: Sequence[Interval]) -> Interval:
    return _span(itertools.starmap(function, itertools.product(*operands)))


def _of_constant(constant: np.ndarray) -> Interval:
    if not isinstance(constant, np.ndarray) or constant.dtype.kind not in "biuf" or not constant.size:
        return _ANYTHING
    return constant.min().item(), constant.max().item()


def _of_choice(program: Program, op: Op, found: Mapping[int, Interval]) -> Interval:
    """The interval of a `select_n`: that of all the cases which can be chosen."""
    if wrap := as_wrap(program, op):
        low, high = found[wrap.node]
        if low < 0 <= high:
            return min(0, low + wrap.size), max(high, wrap.size - 1)
    first, last = found[op.inputs[0]]
    cases = op.inputs[1:]
    if 0 <= first <= last < len(cases):
        cases = cases[int(first) : int(last) + 1]
    return _span(end for case in cases for end in found[case])


def _of_sum(program: Program, op: Op, operands: Sequence[Interval]) -> Interval:
    shape = program.shapes[op.inputs[0]]
    if op.name == "cumsum":
        return _at_corners(operator.mul, [operands[0], (1, shape[op.params["axis"]])])
    if op.name == "reduce_sum":
        axes = op.params["axes"]
    else:
        (axes, _), _ = op.params["dimension_numbers"]  # The contracted axes of the first operand.
    count = math.prod(shape[axis] for axis in axes)
    return _at_corners(lambda *factors: count * math.prod(factors), operands)


def _of_integers(name: str, operands: Sequence[Interval]) -> Interval:
    """The operations that are only followed on whole numbers."""
    low, high = operands[0]
    least, most = operands[-1]
    if name == "div" and least > 0:
        return _at_corners(lambda x, y: x // y if x >= 0 else -(-x // y), operands)
    if name == "rem" and least > 0:
        return max(min(low, 0), 1 - most), min(max(high, 0), most - 1)
    if name == "and" and min(low, least) >= 0:
        return 0, min(high, most)
    if name in ("eq", "ne") and low == high and least == most:
        outcome = low == least if name == "eq" else low != least
        return outcome, outcome
    return _ANYTHING


def _of_power(op: Op, operand: Interval) -> Interval:
    """The interval of |x| or of a whole power. Its extremes lie at the ends, or at the point nearest to zero."""
    low, high = operand
    points = (low, min(max(low, 0), high), high)
    if op.name == "abs":
        return _span(map(abs, points))
    exponent = op.params.get("y", 2)
    return _span(math.prod([x] * exponent) for x in points)  # A product overflows to infinity, where ** raises.


def _of_gather(op: Op, table: Interval) -> Interval:
    if op.params["mode"].name != "FILL_OR_DROP":
        return table
    fill = op.params["fill_value"]
    if fill is None or math.isnan(fill):
        return _ANYTHING
    return _span([*table, np.asarray(fill).item()])


def _of_operation(program: Program, op: Op, found: Mapping[int, Interval]) -> Interval:
    """The interval of an operation's results if their type could hold any number."""
    operands = [found[node] for node in op.inputs]
    if op.name in MOVES or op.name == "pad":
        return _span(itertools.chain(*operands))
    if op.name in _KEEP_VALUES:
        return operands[0]
    if op.name == "gather":
        return _of_gather(op, operands[0])
    if op.name == "select_n":
        return _of_choice(program, op, found)
    if op.name == "iota":
        return 0, op.params["shape"][op.params["dimension"]] - 1
    if op.name in ("argmax", "argmin"):
        return 0, program.shapes[op.inputs[0]][op.params["axes"][0]] - 1
    if all(map(math.isfinite, itertools.chain(*operands))):
        return _of_arithmetic(program, op, operands)
    return _ANYTHING


def _of_arithmetic(program: Program, op: Op, operands: Sequence[Interval]) -> Interval:
    """The interval of a computation on operands that are all bounded."""
    dtype = program.dtypes[op.outputs[0]]
    if op.name == "convert_element_type" and not jnp.issubdtype(dtype, jnp.bool_):
        return _at_corners(int if jnp.issubdtype(dtype, jnp.integer) else float, operands)
    if op.name in _MONOTONE:
        return _at_corners(_MONOTONE[op.name], operands)
    if op.name in ("abs", "square") or (op.name == "integer_pow" and op.params["y"] >= 0):
        return _of_power(op, operands[0])
    if not op.inputs or not all(map(program.is_whole, op.inputs)):
        return _ANYTHING
    if op.name in ("reduce_sum", "cumsum", "dot_general"):
        return _of_sum(program, op, operands)
    return _of_integers(op.name, operands)


def _held_by(dtype: np.dtype, interval: Interval) -> Interval:
    """The interval once a type holds the values. Nothing is known if they overflow, may be rounded, or are NaN."""
    least, most = range_of(dtype)
    is_narrow_float = (least, most) == _ANYTHING and dtype != np.float64
    low, high = interval
    if is_narrow_float or not least <= low <= high <= most:
        return least, most
    return interval


def bounds(program: Program, nodes: Iterable[int], limits: Mapping[str, Interval] | None = None) -> dict[int, Interval]:
    """The intervals of these nodes and of those that they need, for inputs within `limits` or the program's own."""
    limits = {**program.limits, **(limits or {})}
    needs = program.needs(nodes)
    found = {}
    for leaf in needs.leaves:
        if leaf in program.inputs:
            interval = limits.get(program.inputs[leaf], _ANYTHING)
        else:
            interval = _of_constant(program.constants[leaf])
        found[leaf] = _held_by(program.dtypes[leaf], interval)
    for op in needs.ops:
        interval = _of_operation(program, op, found)
        for node in op.outputs:
            found[node] = _held_by(program.dtypes[node], interval)
    return found


def may_overflow(program: Program, node: int) -> bool:
    """Whether an integer result is not known to fit its type."""
    return bounds(program, [node])[node] == range_of(program.dtypes[node])
