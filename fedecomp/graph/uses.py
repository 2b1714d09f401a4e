"""Which axes of which parameters a discrete input picks from.

Two inputs that pick from the same axis must agree on what each position stands for. An input that does nothing but
pick may have its values renumbered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fedecomp.graph.axes import NodeAxis, upstream
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program
from fedecomp.graph.references import current
from fedecomp.graph.structure import Graph
from fedecomp.tensors import is_plate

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
    finder = _UseFinder(graph)
    finder.note_observations()
    finder.note_arguments()
    finder.note_one_hot_products()
    return {name: finder.uses[name] for name, variable in graph.declared.items() if variable.is_data}


class _UseFinder:
    """Collects `uses` from the three places in which an input can pick from a table."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.program = graph.opened
        self.uses: dict[str, Use] = defaultdict(Use)
        # For the node of each link, the same node in the opened program.
        self._opened_node = dict(zip(graph.program.outputs, self.program.outputs, strict=True))

    def note_observations(self) -> None:
        """An observed Categorical picks from the last axis of its probabilities. Any other observation is a number."""
        for factor in self.graph.factors:
            variable = factor.variable
            if variable.role != "observed":
                continue
            if factor.distribution == "Categorical" and factor.family is not None:
                for link in factor.links:
                    self._picks(variable.name, NodeAxis(self._opened_node[link.node], len(link.shape) - 1))
            else:
                self.uses[variable.name].nominal = False

    def note_arguments(self) -> None:
        """Walk back from the distributions' arguments. An input that is reached other than as an index is a number."""
        program = self.program
        stack = [self._opened_node[link.node] for factor in self.graph.factors for link in factor.links]
        visited = set()
        while stack:
            node = stack.pop()
            if node in visited:
                continue
            visited.add(node)
            if node in program.inputs:
                self.uses[current(program.inputs[node])].nominal = False
            elif node in program.producers:
                stack.extend(self._note_operation(program.producers[node]))

    def _note_operation(self, op: Op) -> list[int]:
        """Note the inputs that an operation indexes with or compares, and return the operands that it computes with."""
        if op.name in ("dynamic_slice", "gather"):
            table = op.inputs[0]
            computed_with = [table]
            for axis, index in _index_nodes(self.program, op).items():
                names = _copied_inputs(self.program, index)
                if names is None:
                    computed_with.append(index)
                    continue
                for name in names:
                    self._picks(name, NodeAxis(table, axis))
            return computed_with
        if op.name in ("eq", "ne") and (compared := self._copied_data(*op.inputs)):
            for name in compared:
                self.uses[name].shared.add(f"{min(compared)} == {max(compared)}")
            return []
        return list(op.inputs)

    def note_one_hot_products(self) -> None:
        """Note the inputs that pick from an axis by a product, as in `one_hot(team, n) @ skill`."""
        program = self.program
        one_hots = self._one_hots()
        if not one_hots:
            return
        for op in program.ops:
            for factor, table in _multiplied_axes(program, op):
                nodes = {place.node for place in upstream(program, factor)}
                if not nodes.isdisjoint(program.inputs):
                    continue
                for node in nodes.intersection(one_hots):
                    for name in one_hots[node]:
                        self._picks(name, table)

    def _one_hots(self) -> dict[int, set[str]]:
        """Each array that tests data for equality with constants, with the inputs that it tests."""
        program = self.program
        found = {}
        for op in program.ops:
            if op.name != "eq" or not program.shapes[op.outputs[0]]:
                continue
            for tested, other in (op.inputs, op.inputs[::-1]):
                names = self._copied_data(tested)
                if names and not program.names([other]):
                    found[op.outputs[0]] = names
        return found

    def _picks(self, name: str, table: NodeAxis) -> None:
        """Note that an input picks from this axis."""
        use = self.uses[name]
        use.lengths.add(self.program.shapes[table.node][table.axis])
        if origins := self._origins(table):
            use.shared |= origins
            return
        use.nominal = False
        if any(map(self._is_learned, self.program.names([table.node]))):
            use.shared.add(f"node {table.node}[{table.axis}]")

    def _origins(self, table: NodeAxis) -> set[str]:
        """The axes of parameters and latents that run along this axis of a node, such as "skill[0]"."""
        origins = set()
        for node, axis in upstream(self.program, table):
            name = self.program.inputs.get(node)
            if name is not None and self._is_learned(name):
                origins.add(f"{current(name)}[{axis}]")
        return origins

    def _is_learned(self, name: str) -> bool:
        """Whether an input of the program is a parameter or a latent."""
        return not is_plate(name) and not self.graph[name].is_data

    def _copied_data(self, *nodes: int) -> set[str]:
        """The observed and given variables whose values these nodes hold. Empty if they hold anything else."""
        names = _copied_inputs(self.program, *nodes) or set()
        are_data = all(not is_plate(name) and self.graph[name].is_data for name in names)
        return names if are_data else set()


def _multiplied_axes(program: Program, op: Op) -> Iterator[tuple[NodeAxis, NodeAxis]]:
    """The pairs of axes along which an operation multiplies its two operands. Each pair comes in both orders."""
    if op.name == "dot_general":
        summed, _ = op.params["dimension_numbers"]
        pairs = list(zip(*summed, strict=True))
    elif op.name == "mul":
        lengths = zip(*(program.shapes[node] for node in op.inputs), strict=False)
        pairs = [(axis, axis) for axis, (a, b) in enumerate(lengths) if a == b]
    else:
        return
    for a, b in pairs:
        left, right = NodeAxis(op.inputs[0], a), NodeAxis(op.inputs[1], b)
        yield left, right
        yield right, left


def _index_nodes(program: Program, op: Op) -> dict[int, int]:
    """The node of the index, for each axis of the table that `op` indexes."""
    if op.name == "dynamic_slice":
        return dict(enumerate(op.inputs[1:]))
    axes = op.params["dimension_numbers"].start_index_map
    joined = program.producers.get(op.inputs[1])
    if joined is not None and joined.name == "concatenate" and len(joined.inputs) == len(axes):
        return dict(zip(axes, joined.inputs, strict=True))
    return dict.fromkeys(axes, op.inputs[1])


def _copied_inputs(program: Program, *nodes: int) -> set[str] | None:
    """The inputs whose values these nodes hold unchanged; None if they hold anything else."""
    names = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        op = program.producers.get(node)
        if node in program.inputs:
            names.add(current(program.inputs[node]))
        elif op is None:
            return None
        elif op.name in _COPIES or (op.name == "convert_element_type" and program.dtypes[node] != np.bool_):
            stack.extend(op.inputs)
        elif op.name == "select_n" and _keeps_nonnegatives(program, op):
            stack.append(op.inputs[1])
        else:
            return None
    return names


def _keeps_nonnegatives(program: Program, op: Op) -> bool:
    """Whether a `select_n` is `where(i < 0, ..., i)`, as indexing adds. Codes pass through it unchanged."""
    test = program.producers.get(op.inputs[0])
    if test is None or test.name != "lt" or test.inputs[0] != op.inputs[1]:
        return False
    return test.inputs[1] in program.constants and not program.constants[test.inputs[1]].any()
