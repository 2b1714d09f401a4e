"""Which axes of which parameters a discrete input picks from.

Two inputs that pick from the same axis must agree on what each position stands for. An input that does nothing but
pick may have its values renumbered.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fedecomp.graph.program import Op, Program
from fedecomp.graph.references import current
from fedecomp.graph.structure import Graph
from fedecomp.tensors import is_plate

Place = tuple[int, int]
"""A node of the program, and one of its axes."""

_COPIES = {"broadcast_in_dim", "concatenate", "copy", "reshape", "slice", "squeeze", "stack", "transpose"}


@dataclass
class Use:
    """What a model does with one input.

    Attributes:
        shared: Names of the things that it picks from, such as "skill[0]" for that axis, or is compared in.
        lengths: The lengths of the axes that it picks from.
        nominal: Whether it only picks from the axes of parameters and latents, so that its values are mere names.
    """

    shared: set[str] = field(default_factory=set)
    lengths: set[int] = field(default_factory=set)
    nominal: bool = True


def uses_of_inputs(graph: Graph) -> dict[str, Use]:
    """The use of every observed or given variable."""
    program = graph.opened
    nodes = dict(zip(graph.program.outputs, program.outputs, strict=True))
    uses: dict[str, Use] = defaultdict(Use)

    def pick(name: str, table: Place) -> None:
        origins = _origins(graph, table)
        uses[name].shared |= origins
        uses[name].lengths.add(program.shapes[table[0]][table[1]])
        uses[name].nominal &= bool(origins)
        if not origins and any(_is_unknown(graph, read) for read in program.names(table[:1])):
            uses[name].shared.add(f"node {table[0]}[{table[1]}]")

    for factor in graph.factors:
        variable = factor.variable
        if variable.role != "observed":
            continue
        if factor.distribution == "Categorical" and factor.family is not None:
            for link in factor.links:
                pick(variable.name, (nodes[link.node], len(link.shape) - 1))
        else:
            uses[variable.name].nominal = False

    # Walk back from the arguments. An input that is reached other than as an index is used as a number.
    stack, visited = [nodes[link.node] for factor in graph.factors for link in factor.links], set()
    while stack:
        node = stack.pop()
        if node in visited:
            continue
        visited.add(node)
        if node in program.inputs:
            uses[current(program.inputs[node])].nominal = False
        if (op := program.producers.get(node)) is None:
            continue
        if op.name in ("dynamic_slice", "gather"):
            stack.append(op.inputs[0])
            for axis, index in _indices(program, op):
                names = _copied(program, index)
                if names is None:
                    stack.append(index)
                for name in names or ():
                    pick(name, (op.inputs[0], axis))
        elif op.name in ("eq", "ne") and (names := _copied(program, *op.inputs)) and _are_data(graph, names):
            for name in names:
                uses[name].shared.add(f"{min(names)} == {max(names)}")
        else:
            stack.extend(op.inputs)
    for name, table in _one_hot_picks(graph):
        pick(name, table)
    return {name: uses[name] for name, variable in graph.declared.items() if variable.is_data}


def _are_data(graph: Graph, names: set[str]) -> bool:
    return all(not is_plate(name) and graph[name].is_data for name in names)


def _is_unknown(graph: Graph, name: str) -> bool:
    """Whether an input of the program is a parameter or a latent."""
    return not is_plate(name) and not graph[name].is_data


def _one_hot_picks(graph: Graph) -> Iterator[tuple[str, Place]]:
    """Inputs that pick from an axis by a product, as in `one_hot(team, n) @ skill`."""
    program = graph.opened
    tests = {
        op.outputs[0]: names
        for op in program.ops
        if op.name == "eq" and program.shapes[op.outputs[0]]
        for node, other in (op.inputs, op.inputs[::-1])
        if (names := _copied(program, node)) and _are_data(graph, names) and not program.names([other])
    }
    if not tests:
        return
    for pair in (pair for op in program.ops for pair in _multiplied(program, op)):
        for factor, table in (pair, pair[::-1]):
            nodes = {node for node, _ in _upstream(program, factor)}
            if nodes.isdisjoint(program.inputs):
                yield from ((name, table) for node in nodes.intersection(tests) for name in tests[node])


def _multiplied(program: Program, op: Op) -> Iterator[tuple[Place, Place]]:
    """The pairs of axes along which an operation multiplies its two operands."""
    if op.name == "dot_general":
        for left, right in zip(*op.params["dimension_numbers"][0], strict=True):
            yield (op.inputs[0], left), (op.inputs[1], right)
    elif op.name == "mul":
        for axis, (left, right) in enumerate(zip(*(program.shapes[node] for node in op.inputs), strict=False)):
            if left == right:
                yield (op.inputs[0], axis), (op.inputs[1], axis)


def _indices(program: Program, op: Op) -> Iterator[tuple[int, int]]:
    """Each axis of the table that `op` indexes, with the node of its index."""
    if op.name == "dynamic_slice":
        yield from enumerate(op.inputs[1:])
        return
    axes, joined = op.params["dimension_numbers"].start_index_map, program.producers.get(op.inputs[1])
    if joined is not None and joined.name == "concatenate" and len(joined.inputs) == len(axes):
        yield from zip(axes, joined.inputs, strict=True)
    else:
        yield from ((axis, op.inputs[1]) for axis in axes)


def _copied(program: Program, *nodes: int) -> set[str] | None:
    """The inputs whose values these nodes hold unchanged; None if they hold anything else."""
    names, stack = set(), list(nodes)
    while stack:
        node = stack.pop()
        op = program.producers.get(node)
        if node in program.inputs:
            names.add(current(program.inputs[node]))
        elif op is None:
            return None
        elif op.name in _COPIES or (op.name == "convert_element_type" and program.dtypes[node] != np.bool_):
            stack.extend(op.inputs)
        elif op.name == "select_n" and _wraps_negatives(program, op):
            stack.append(op.inputs[1])
        else:
            return None
    return names


def _wraps_negatives(program: Program, op: Op) -> bool:
    """Whether `op` is `where(i < 0, i + length, i)`, which indexing adds."""
    test = program.producers.get(op.inputs[0])
    if test is None or test.name != "lt" or test.inputs[0] != op.inputs[1]:
        return False
    return test.inputs[1] in program.constants and not program.constants[test.inputs[1]].any()


def _origins(graph: Graph, place: Place) -> set[str]:
    """The axes of parameters and latents that run along this axis of a node."""
    names = ((graph.opened.inputs.get(node), axis) for node, axis in _upstream(graph.opened, place))
    return {f"{current(name)}[{axis}]" for name, axis in names if name is not None and _is_unknown(graph, name)}


def _upstream(program: Program, place: Place) -> set[Place]:
    """This axis of a node, and the axes of earlier nodes that it comes from."""
    stack, found = [place], {place}
    while stack:
        node, axis = stack.pop()
        if node in program.producers:
            earlier = set(_carried(program, program.producers[node], node, axis)) - found
            found |= earlier
            stack.extend(earlier)
    return found


def _carried(program: Program, op: Op, result: int, axis: int) -> Iterator[Place]:
    """The axes of an operation's operands that become this axis of its result."""
    shape = program.shapes[result]
    if op.name == "dot_general":
        (summed, batched), free = op.params["dimension_numbers"], []
        for node, *used in zip(op.inputs, summed, batched, strict=True):
            free += [[(node, a)] for a in range(len(program.shapes[node])) if a not in (*used[0], *used[1])]
        both = [list(zip(op.inputs, pair, strict=True)) for pair in zip(*batched, strict=True)]
        yield from (both + free)[axis]
        return
    for node in op.inputs[:1] if op.name in ("gather", "dynamic_slice") else op.inputs:
        before = program.shapes[node]
        origin = _operand_axis(op, before, shape, axis)
        # A table with a reference level is a parameter joined to a constant.
        if origin is not None and (before[origin] == shape[axis] or op.name in ("concatenate", "pad")):
            yield node, origin


def _operand_axis(op: Op, before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """The axis of an operand of shape `before` that becomes `axis` of the result, of shape `after`."""
    params, axes = op.params, range(len(before))
    if op.name == "transpose":
        return params["permutation"][axis]
    if op.name == "broadcast_in_dim":
        return dict(zip(params["broadcast_dimensions"], axes, strict=True)).get(axis)
    if op.name == "reshape":
        same = (a for a in axes if before[a] == after[axis] and math.prod(before[:a]) == math.prod(after[:axis]))
        return next(same, None)
    if op.name == "stack":
        return None if axis == params["axis"] else axis - (axis > params["axis"])
    if op.name == "unstack":
        return axis + (axis >= params["axis"])
    if op.name == "squeeze":
        return [a for a in axes if a not in params["dimensions"]][axis]
    if op.name.startswith("reduce_") and "axes" in params:
        return [a for a in axes if a not in params["axes"]][axis]
    if op.name == "gather":
        numbers = params["dimension_numbers"]
        whole = [a for a in axes if a not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)]
        return dict(zip(numbers.offset_dims, whole, strict=True)).get(axis)
    return axis if len(before) == len(after) else None
