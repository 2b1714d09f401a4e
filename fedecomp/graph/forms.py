"""How a link depends on one continuous variable: as a power of a selection, affinely, or in any other way.

A selection only picks and rearranges elements, as `means[z]` does. The form is carried forward through the program, one
operation at a time. None stands for a dependence of any kind, so a form is only ever given where it is proved.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.links import Link
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program
from fedecomp.graph.reads import Read
from fedecomp.tensors import Array

_JOINS = {"concatenate", "stack"}
_SELECTS = (set(MOVES) - _JOINS) | {"dynamic_slice", "gather"}
_COMPARISONS = {"sub", "lt", "le", "gt", "ge", "min", "max"}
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
        """Whether the link is a selection and nothing else."""
        return self.exponent == 1 and not self.scaled


_AFFINE = Form(exponent=None, scaled=True)


def _exponent(program: Program, op: Op) -> float | None:
    """The constant power to which an operation raises its first operand, or None."""
    if op.name == "integer_pow":
        return float(op.params["y"])
    if op.name != "pow":
        return _POWERS.get(op.name)
    constant = program.constants.get(op.inputs[1])
    if constant is None or constant.ndim or not np.isfinite(constant):
        return None
    return float(constant)


def _raised(form: Form, exponent: float, nonnegative: bool = False) -> Form | None:
    """The form of a power. (c * x**a) ** b = c**b * x**(a * b) needs a whole b or x >= 0, since sqrt(x**2) is |x|."""
    if exponent == 1:
        return form
    if form.exponent is None or not (nonnegative or exponent.is_integer()):
        return None
    return replace(form, exponent=form.exponent * exponent, raised=True)


def _product(program: Program, op: Op, forms: Mapping[int, Form]) -> Form | None:
    """The form of a product or a quotient. `forms` is by the operand's position."""
    if len(forms) == 2:
        is_square = op.name == "mul" and op.inputs[0] == op.inputs[1]
        return _raised(forms[0], 2.0) if is_square else None
    [(position, form)] = forms.items()
    is_divisor = op.name == "div" and position == 1
    result = _raised(form, -1.0) if is_divisor else form
    if result is None or result.exponent is None:
        return result
    multiplier_shape = program.shapes[op.inputs[1 - position]]
    uniform = form.uniform and all(length == 1 for length in multiplier_shape[-2:])
    return replace(result, scaled=True, uniform=uniform)


def _keeps_axis(op: Op, before: int, after: int) -> bool:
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
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return after in numbers.offset_dims and before not in dropped
    return True


def _selected(program: Program, op: Op, form: Form) -> Form | None:
    """The form of a selection from an operand that has this form."""
    read = Read(program, op)
    if read.fills_with_a_number and not read.stays_inside():
        return _AFFINE if form.affine else None
    operand, result = program.shapes[op.inputs[0]], program.shapes[op.outputs[0]]
    kept = 0
    while kept < min(form.whole_axes, len(result)):
        before, after = len(operand) - 1 - kept, len(result) - 1 - kept
        if operand[before] != result[after] or not _keeps_axis(op, before, after):
            break
        kept += 1
    return replace(form, whole_axes=kept)


def _form_of_result(program: Program, op: Op, forms: Mapping[int, Form], nonnegative: bool) -> Form | None:
    """The form of an operation's result. `forms` holds, by position, the operands that depend on the variable."""
    only_first = forms.keys() == {0}
    if op.name in _SELECTS:
        return _selected(program, op, forms[0]) if only_first else None
    if program.dtypes[op.outputs[0]] != np.float64:
        return None
    if op.name in ("mul", "div"):
        form = _product(program, op, forms)
    elif only_first and (exponent := _exponent(program, op)):
        form = _raised(forms[0], exponent, nonnegative)
    else:
        is_linear = op.name in LINEAR or (op.name == "dot_general" and len(forms) == 1)
        return _AFFINE if is_linear and all(form.affine for form in forms.values()) else None
    if form is None or not form.whole_axes:
        return form
    # An elementwise operation repeats an operand along its axes of length 1, which then are no longer whole.
    operand, result = program.shapes[op.inputs[min(forms)]], program.shapes[op.outputs[0]]
    if operand[-form.whole_axes :] != result[-form.whole_axes :]:
        return replace(form, whole_axes=0)
    return form


def _forms(link: Link, name: str) -> dict[int, Form | None]:
    """The form of each node of the link that depends on this input."""
    program = link.program
    nonnegative = program.is_nonnegative(name)
    forms: dict[int, Form | None] = {}
    if (source := program.nodes.get(name)) is not None:
        forms[source] = Form(whole_axes=len(program.shapes[source]))
    for op in link.ops:
        operands = {position: forms[node] for position, node in enumerate(op.inputs) if node in forms}
        if not operands:
            continue
        known = {position: form for position, form in operands.items() if form is not None}
        result = _form_of_result(program, op, known, nonnegative) if len(known) == len(operands) else None
        forms.update(dict.fromkeys(op.outputs, result))
    return forms


def form_of(link: Link, name: str) -> Form | None:
    """The link's form in one of its inputs, or None if it has none that can be proved."""
    return _forms(link, name).get(link.node)


def interacts(link: Link, a: str, b: str) -> bool:
    """Whether two inputs are multiplied, so that a link that is affine in each is not affine in both."""
    from_a, from_b = _forms(link, a), _forms(link, b)
    products = (op.inputs for op in link.ops if op.name in ("mul", "div", "dot_general"))
    return any((x in from_a and y in from_b) or (y in from_a and x in from_b) for x, y in products)


def is_compared(link: Link, a: str, b: str) -> bool:
    """Whether selections of two inputs are compared, or one is subtracted from the other. They then have one unit."""
    from_a, from_b = ({node for node, form in _forms(link, name).items() if form and form.plain} for name in (a, b))
    pairs = (op.inputs for op in link.ops if op.name in _COMPARISONS)
    return any((x in from_a and y in from_b) or (y in from_a and x in from_b) for x, y in pairs)


class Selection(NamedTuple):
    """The selection inside a link that is a power of one.

    Attributes:
        link: A link that ends at the last operation which selects.
        run: Takes the place of `Program.run` for that link, and skips the multipliers and powers on the way.
    """

    link: Link
    run: Callable[[int, Mapping[str, Array], Mapping[int, Array]], Array]


class _Step(NamedTuple):
    """An operation on the way from a variable to a link, and its operand that comes from the variable."""

    op: Op
    operand: int


def selection(link: Link, name: str) -> Selection:
    """The selection alone, so that it can be applied to a moment: E[c * x[z] ** a] = c * E[x ** a][z]."""
    program, dependent = link.program, _forms(link, name)
    # The steps back from the last selection to the variable, whose node is `source` in the end.
    path: list[_Step] = []
    source = link.node
    while source in program.producers:
        op = program.producers[source]
        source = next(node for node in op.inputs if node in dependent)
        if path or op.name in _SELECTS:
            path.append(_Step(op, source))
    end = path[0].op.outputs[0] if path else source

    def run(_: int, inputs: Mapping[str, Array], known: Mapping[int, Array]) -> Array:
        values = dict(known)
        if name in inputs:
            values.setdefault(source, inputs[name])
        to_do = list(itertools.takewhile(lambda step: step.op.outputs[0] not in known, path))
        for op, operand in reversed(to_do):
            result = op.outputs[0]
            if op.name in _SELECTS:
                indices = [program.run(node, inputs, known) for node in op.inputs[1:]]
                values[result] = op.bind([values[operand], *indices])[0]
            else:
                values[result] = jnp.broadcast_to(values[operand], program.shapes[result])
        return values[end]

    index_nodes = [node for step in path if step.op.name in _SELECTS for node in step.op.inputs[1:]]
    inputs = (program.names(index_nodes) & link.inputs) | {name}
    return Selection(Link(program, end, inputs), run)
