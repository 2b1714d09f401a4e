"""How a link depends on one continuous variable: as a power of a selection, affinely, or in any other way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.program import Link, Op, Program
from fedecomp.graph.reads import Read

_JOINS = {"concatenate", "stack"}
_SELECTS = (set(MOVES) - _JOINS) | {"dynamic_slice", "gather"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
LINEAR = _JOINS | {"add", "sub", "neg", "reduce_sum", "cumsum", "pad", "select_n", "split", "unstack", "tile"}


@dataclass(frozen=True)
class Form:
    """`link = multiplier * selection(variable) ** exponent`, or if `exponent` is None, merely affine.

    Attributes:
        scaled: Whether there is a multiplier.
        uniform: Whether the multiplier is constant over the last two axes.
        raised: Whether a power was taken on the way. Powers that cancel, as in 1 / (1 / x), still fail at zero.
        whole_axes: How many of the variable's last axes are still the link's last axes, whole and in order.
    """

    exponent: float | None = 1.0
    scaled: bool = False
    uniform: bool = True
    raised: bool = False
    whole_axes: int = 0

    @property
    def affine(self) -> bool:
        return self.exponent in (1, None) and not self.raised

    @property
    def plain(self) -> bool:
        """A selection and nothing else."""
        return self.exponent == 1 and not self.scaled


def _exponent(program: Program, op: Op) -> float | None:
    if op.name == "pow":
        constant = program.constants.get(op.inputs[1])
        return float(constant) if constant is not None and constant.ndim == 0 and np.isfinite(constant) else None
    return float(op.params["y"]) if op.name == "integer_pow" else _POWERS.get(op.name)


def _raised(form: Form, exponent: float, nonnegative: bool) -> Form | None:
    """(c * x**a) ** b = c**b * x**(a * b) holds for a whole b, or for x >= 0: sqrt(x**2) is |x|."""
    if exponent == 1:
        return form
    if form.exponent is None or not (nonnegative or exponent.is_integer()):
        return None
    return replace(form, exponent=form.exponent * exponent, raised=True)


def _product(program: Program, op: Op, forms: Mapping[int, Form]) -> Form | None:
    position, form = next(iter(forms.items()))
    if len(forms) == 2:
        return _raised(form, 2.0, False) if op.name == "mul" and op.inputs[0] == op.inputs[1] else None
    factor = _raised(form, -1.0, False) if op.name == "div" and position == 1 else form
    if factor is None or factor.exponent is None:
        return factor
    uniform = form.uniform and set(program.shapes[op.inputs[1 - position]][-2:]) <= {1}
    return replace(factor, scaled=True, uniform=uniform)


def _stays(op: Op, before: int, after: int) -> bool:
    """Whether a selection makes the operand's axis `before` its result's axis `after`, if their lengths agree."""
    if op.name == "broadcast_in_dim":
        return op.params["broadcast_dimensions"][before] == after
    if op.name == "transpose":
        return op.params["permutation"][after] == before
    if op.name in ("rev", "squeeze"):
        return before not in op.params["dimensions"]
    if op.name == "reshape":
        return op.params["dimensions"] is None
    if op.name == "gather":
        numbers = op.params["dimension_numbers"]
        return after in numbers.offset_dims and before not in (
            *numbers.collapsed_slice_dims,
            *numbers.operand_batching_dims,
        )
    return True


def _selected(program: Program, op: Op, form: Form) -> Form | None:
    read = Read(program, op)
    if read.fills_with_a_number and not read.stays_inside():
        return Form(None, True) if form.affine else None
    operand, result = program.shapes[op.inputs[0]], program.shapes[op.outputs[0]]
    kept = 0
    while kept < min(form.whole_axes, len(result)):
        before, after = len(operand) - 1 - kept, len(result) - 1 - kept
        if operand[before] != result[after] or not _stays(op, before, after):
            break
        kept += 1
    return replace(form, whole_axes=kept)


def _step(program: Program, op: Op, forms: Mapping[int, Form], nonnegative: bool) -> Form | None:
    """The form of an operation's result, given the forms of the operands that depend on the variable."""
    first = forms.get(0) if len(forms) == 1 else None
    if op.name in _SELECTS:
        return first and _selected(program, op, first)
    if program.dtypes[op.outputs[0]] != np.float64:
        return None
    if op.name in ("mul", "div"):
        form = _product(program, op, forms)
    elif first is not None and (exponent := _exponent(program, op)):
        form = _raised(first, exponent, nonnegative)
    else:
        linear = op.name in LINEAR or (op.name == "dot_general" and len(forms) == 1)
        return Form(None, True) if linear and all(form.affine for form in forms.values()) else None
    # An elementwise operation repeats an operand along its axes of length 1.
    operand, result = program.shapes[op.inputs[min(forms)]], program.shapes[op.outputs[0]]
    if form is not None and operand[len(operand) - form.whole_axes :] != result[len(result) - form.whole_axes :]:
        return replace(form, whole_axes=0)
    return form


def _forms(link: Link, name: str) -> dict[int, Form | None]:
    program = link.program
    nonnegative = program.is_nonnegative(name)
    forms: dict[int, Form | None] = {
        node: Form(whole_axes=len(program.shapes[node])) for node, found in program.inputs.items() if found == name
    }
    for op in link.ops:
        operands = {position: forms[node] for position, node in enumerate(op.inputs) if node in forms}
        known = {position: form for position, form in operands.items() if form is not None}
        if operands:
            result = _step(program, op, known, nonnegative) if len(known) == len(operands) else None
            forms.update(dict.fromkeys(op.outputs, result))
    return forms


def form_of(link: Link, name: str) -> Form | None:
    """The link's form in one of its inputs. None means anything: an unknown primitive is never guessed at."""
    return _forms(link, name).get(link.node)


def interacts(link: Link, a: str, b: str) -> bool:
    """Whether two inputs are multiplied, so that a link that is affine in each is not affine in both."""
    first, second = _forms(link, a), _forms(link, b)
    products = (op.inputs for op in link.ops if op.name in ("mul", "div", "dot_general"))
    return any((x in first and y in second) or (y in first and x in second) for x, y in products)


def selection(link: Link, name: str) -> tuple[Link, Callable[..., Any]]:
    """The selection alone of a link that is a power of one, so that it can be applied to a moment.

    Returns a link that stops at the last move, and a function with `Program.run`'s signature that skips the
    multipliers and powers on the way.
    """
    program, tracked = link.program, _forms(link, name)
    path, node = list[tuple[Op, int]](), link.node
    while node in program.producers:
        op = program.producers[node]
        node = next(i for i in op.inputs if i in tracked)
        if path or op.name in _SELECTS:
            path.append((op, node))
    indices = [i for op, _ in path if op.name in _SELECTS for i in op.inputs[1:]]
    end = path[0][0].outputs[0] if path else node

    def run(_: int, inputs: Mapping[str, Any], known: Mapping[int, Any]) -> Any:
        values = {node: inputs.get(name), **known}
        start = next((i for i, (op, _) in enumerate(path) if op.outputs[0] in known), len(path))
        for op, operand in reversed(path[:start]):
            if op.name in _SELECTS:
                result = op.bind([values[operand], *(program.run(i, inputs, known) for i in op.inputs[1:])])[0]
            else:
                result = jnp.broadcast_to(values[operand], np.asarray(program.shapes[op.outputs[0]], int))
            values[op.outputs[0]] = result
        return values[end]

    return Link(program, end, (program.names(indices) & link.inputs) | {name}), run
