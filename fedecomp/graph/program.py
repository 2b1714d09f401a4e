"""A traced body as a flat list of operations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend import core
from jax.typing import ArrayLike

from fedecomp.graph.calls import may_leave_table
from fedecomp.graph.concrete import NUMPY, fold
from fedecomp.graph.hashing import Hasher
from fedecomp.graph.operations import Op
from fedecomp.tensors import Array

Interval = tuple[float, float]
"""The least and the greatest value."""

# An operation on constants is done at once if its result has at most this many elements.
_FOLDED_SIZE = 4096


class Needs(NamedTuple):
    """What it takes to compute some nodes: the operations in order, and the nodes that they start from."""

    ops: list[Op]
    leaves: set[int]


class Program:
    """A jaxpr with its `jit` calls inlined and its small constants folded.

    A node is one array of the computation: an input, a constant, or a result of an operation. Nodes are numbered in the
    order of computation.

    Attributes:
        closed: The jaxpr.
        limits: The least and greatest value of each input that the model bounds.
        shapes, dtypes: Those of each node.
        inputs: The name of each node that is an input.
        constants: The value of each node that is a constant.
        producers: The operation that computes each other node.
        outputs: The nodes that the jaxpr returns.
    """

    def __init__(self, closed: core.ClosedJaxpr, inputs: Sequence[str], limits: Mapping[str, Interval]) -> None:
        self.closed = closed
        self.limits = limits
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: list[np.dtype] = []
        self.constants: dict[int, np.ndarray] = {}
        self.producers: dict[int, Op] = {}
        self.inputs = {self._add_node(var.aval): name for var, name in zip(closed.jaxpr.invars, inputs, strict=True)}
        self.outputs = self._inline(closed, list(self.inputs))

    def _add_node(self, aval: AbstractValue) -> int:
        typed = cast(ShapedArray, aval)
        self.shapes.append(tuple(typed.shape))
        self.dtypes.append(typed.dtype)
        return len(self.shapes) - 1

    def _add_constant(self, aval: AbstractValue, value: ArrayLike) -> int:
        node = self._add_node(aval)
        if jnp.issubdtype(self.dtypes[node], jax.dtypes.prng_key):
            self.constants[node] = cast(np.ndarray, value)  # NumPy has no type for random keys.
        else:
            self.constants[node] = np.array(value).astype(self.dtypes[node])
        return node

    def _inline(self, closed: core.ClosedJaxpr, arguments: Sequence[int]) -> list[int]:
        """Add the equations of a jaxpr that is applied to these nodes, and return the nodes of its results."""
        jaxpr = closed.jaxpr
        constants = zip(jaxpr.constvars, closed.consts, strict=True)
        nodes = {var: self._add_constant(var.aval, value) for var, value in constants}
        nodes.update(zip(jaxpr.invars, arguments, strict=True))

        def node_of(var: core.Var | core.Literal) -> int:
            return self._add_constant(var.aval, var.val) if isinstance(var, core.Literal) else nodes[var]

        for eqn in jaxpr.eqns:
            results = self._add_equation(eqn, [node_of(var) for var in eqn.invars])
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [node_of(var) for var in jaxpr.outvars]

    def _add_equation(self, eqn: core.JaxprEqn, inputs: Sequence[int]) -> Sequence[int]:
        """Add one equation that is applied to these nodes, and return the nodes of its results."""
        name, params = eqn.primitive.name, eqn.params
        if name == "jit":
            return self._inline(params["jaxpr"], inputs)
        if name == "convert_element_type" and self.dtypes[inputs[0]] == params["new_dtype"]:
            return inputs
        if name in NUMPY and all(node in self.constants for node in inputs):
            aval = cast(ShapedArray, eqn.outvars[0].aval)
            operands = [self.constants[node] for node in inputs]
            if aval.size <= _FOLDED_SIZE and (folded := fold(name, operands, params, aval.dtype)) is not None:
                return [self._add_constant(aval, folded)]
        if name == "pure_callback" and params["vmap_method"] is None:
            params = params | {"vmap_method": "sequential"}  # The body is written for one element.
        outputs = tuple(self._add_node(var.aval) for var in eqn.outvars)
        op = Op(eqn.primitive, params, tuple(inputs), outputs, may_leave_table(eqn))
        self.producers.update(dict.fromkeys(outputs, op))
        return outputs

    @cached_property
    def ops(self) -> list[Op]:
        """The operations that the outputs need, in order."""
        return self.needs(self.outputs).ops

    @cached_property
    def nodes(self) -> dict[str, int]:
        """The node of each input."""
        return {name: node for node, name in self.inputs.items()}

    def is_nonnegative(self, name: str) -> bool:
        """Whether the model says that an input is never below zero."""
        return name in self.limits and self.limits[name][0] >= 0

    def is_whole(self, node: int) -> bool:
        """Whether a node holds integers or booleans."""
        return isinstance(self.dtypes[node], np.dtype) and self.dtypes[node].kind in "biu"

    def needs(self, nodes: Iterable[int], known: Iterable[int] = ()) -> Needs:
        """What it takes to compute `nodes` from the inputs, the constants and the `known` nodes."""
        known = set(known)
        computed: set[int] = set()
        leaves: set[int] = set()
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if node in known or node not in self.producers:
                leaves.add(node)
            elif node not in computed:
                computed.add(node)
                stack.extend(self.producers[node].inputs)
        ops = dict.fromkeys(self.producers[node] for node in sorted(computed))
        return Needs(list(ops), leaves)

    def names(self, nodes: Iterable[int]) -> frozenset[str]:
        """The inputs that these nodes depend on."""
        return frozenset(self.inputs[leaf] for leaf in self.needs(nodes).leaves if leaf in self.inputs)

    def run(self, node: int, inputs: Mapping[str, Array], known: Mapping[int, Array]) -> Array:
        """Evaluate a node under JAX, given inputs by name and the values of some `known` nodes.

        An input that is left out is taken as zero. Leave out only those that have no effect on the node.
        """
        needs = self.needs([node], known)
        values = dict(known)
        for leaf in needs.leaves.difference(known):
            values[leaf] = self._leaf_value(leaf, inputs)
        for op in needs.ops:
            results = op.bind([values[operand] for operand in op.inputs])
            values.update(zip(op.outputs, results, strict=True))
        return values[node]

    def _leaf_value(self, leaf: int, inputs: Mapping[str, Array]) -> Array:
        if leaf in self.constants:
            return self.constants[leaf]
        name, dtype = self.inputs[leaf], self.dtypes[leaf]
        if name not in inputs:
            return np.zeros(self.shapes[leaf], dtype)
        value = inputs[name]
        return value if value.dtype == dtype else value.astype(dtype)

    def digest(self, portable: bool = False) -> str:
        """Equal only for programs that compute the same outputs, and their derivatives, in the same way."""
        ops, leaves = self.needs(self.outputs)
        wiring = [(op.inputs, op.outputs, op.may_leave_table) for op in ops]
        hasher = Hasher(portable)
        hasher.add(repr((self.outputs, self.inputs, self.shapes, self.dtypes, wiring)))
        for op in ops:
            hasher.add_operation(op.primitive, op.params)
        hasher.add([self.constants[leaf] for leaf in sorted(leaves.intersection(self.constants))])
        return hasher.hexdigest()
