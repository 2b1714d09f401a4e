"""How a link depends on one continuous variable: as a power of a selection, affinely, or in any other way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.program import Link, Op, Program

_JOINS = {"concatenate", "stack"}
_SELECTS = (set(MOVES) - _JOINS) | {"dynamic_slice", "gather"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}
LINEAR = _JOINS | {"add", "sub", "neg", "reduce_sum", "cumsum", "pad", "select_n", "split", "unstack", "tile"}


@dataclass(frozen=True)
class Form:
    """`link = multiplier * selection(variable) ** exponent`, or if `exponent` is None, merely affine.

    `scaled` says that there is a multiplier, and `uniform` that it is constant over the last two axes.
    """

    exponent: float | None = 1.0
    scaled: bool = False
    uniform: bool = True

    @property
    def affine(self) -> bool:
        return self.exponent in (1, None)

    @property
    def plain(self) -> bool:
        """A selection and nothing else."""
        return self.exponent == 1 and not self.scaled


def _exponent(program: Program, op: Op) -> float | None:
    if op.name == "pow":
        constant = program.constants.get(op.inputs[1])
        return float(constant) if constant is not None and constant.ndim == 0 else None
    return float(op.params["y"]) if op.name == "integer_pow" else _POWERS.get(op.name)


def _product(program: Program, op: Op, forms: Mapping[int, Form]) -> Form | None:
    position, form = next(iter(forms.items()))
    if len(forms) == 2:
        square = op.name == "mul" and op.inputs[0] == op.inputs[1] and form.exponent is not None
        return replace(form, exponent=2 * (form.exponent or 0)) if square else None
    inverted = op.name == "div" and position == 1
    if form.exponent is None:
        return None if inverted else form
    uniform = form.uniform and set(program.shapes[op.inputs[1 - position]][-2:]) <= {1}
    return Form(-form.exponent if inverted else form.exponent, True, uniform)


def _step(program: Program, op: Op, forms: Mapping[int, Form]) -> Form | None:
    """The form of an operation's result, given the forms of the operands that depend on the variable."""
    first = forms.get(0) if len(forms) == 1 else None
    if op.name in _SELECTS:
        return first
    if op.name in ("mul", "div"):
        return _product(program, op, forms)
    if first is not None and first.exponent is not None and (exponent := _exponent(program, op)):
        return replace(first, exponent=first.exponent * exponent)
    linear = op.name in LINEAR or (op.name == "dot_general" and len(forms) == 1)
    return Form(None, True) if linear and all(form.affine for form in forms.values()) else None


def _forms(link: Link, name: str) -> dict[int, Form | None]:
    forms: dict[int, Form | None] = {node: Form() for node, found in link.program.inputs.items() if found == name}
    for op in link.ops:
        operands = {position: forms[node] for position, node in enumerate(op.inputs) if node in forms}
        known = {position: form for position, form in operands.items() if form is not None}
        if operands:
            result = _step(link.program, op, known) if len(known) == len(operands) else None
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
