"""A traced body as a flat list of operations, and the part of it that computes one argument."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedecomp.graph.calls import may_leave_table
from fedecomp.graph.concrete import NUMPY, fold
from fedecomp.graph.derivatives import with_explicit_jacobian
from fedecomp.graph.hashing import Hasher

Interval = tuple[float, float]

_FOLDED_SIZE = 4096
_POLES = {"log": 0, "log1p": -1}
_LAPACK = re.compile(r"\b(cholesky|triangular_solve|lu|eigh?|svd|qr)\b")


def primitives_in(params: Mapping[str, Any], with_rules: bool = True) -> Iterator[str]:
    """The primitives nested in an operation. Without `with_rules`, not those under a custom derivative rule."""
    for key, value in params.items():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr) and (with_rules or key != "call_jaxpr"):
                for eqn in item.eqns:
                    yield eqn.primitive.name
                    yield from primitives_in(eqn.params, with_rules)


@dataclass(frozen=True, eq=False)
class Op:
    """One primitive. Its inputs and outputs are nodes of a `Program`.

    `may_leave_table` says of an indexing operation that its author chose what an index out of range does.
    """

    primitive: Any
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    may_leave_table: bool = False

    @property
    def name(self) -> str:
        return self.primitive.name

    @cached_property
    def inner(self) -> frozenset[str]:
        """The primitives in its branches, loop bodies and calls."""
        return frozenset(primitives_in(self.params))

    @cached_property
    def differentiated(self) -> frozenset[str]:
        """The primitives whose own derivatives make up this operation's."""
        return frozenset([self.name, *primitives_in(self.params, with_rules=False)])

    def bind(self, arguments: Sequence[Any]) -> Sequence[Any]:
        def call(*operands: Any) -> Sequence[Any]:
            result = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))
            return result if self.primitive.multiple_results else [result]

        if self.name in _POLES:
            # log 0 marks what is impossible and has no weight. Its gradient, 0 / 0, would spread to every parameter.
            (x,) = arguments
            return call(jnp.where(x == _POLES[self.name], jax.lax.stop_gradient(x), x))
        return (with_explicit_jacobian(call) if "while" in self.differentiated else call)(*arguments)


class Program:
    """A jaxpr with `jit` calls opened and small constants folded. Nodes are numbered in the order of computation.

    `limits` holds the least and greatest value of each input that the model bounds.
    """

    def __init__(self, closed: Any, inputs: Sequence[str], limits: Mapping[str, Interval]) -> None:
        self.closed, self.limits = closed, limits
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: list[Any] = []
        self.constants: dict[int, np.ndarray] = {}
        self.producers: dict[int, Op] = {}
        self.inputs = {self._node(var.aval): name for var, name in zip(closed.jaxpr.invars, inputs, strict=True)}
        self.outputs = self._open(closed, list(self.inputs))

    def _node(self, aval: Any, constant: Any = None) -> int:
        self.shapes.append(tuple(aval.shape))
        self.dtypes.append(aval.dtype)
        if constant is not None:
            is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
            self.constants[len(self.shapes) - 1] = constant if is_key else np.array(constant).astype(aval.dtype)
        return len(self.shapes) - 1

    def _open(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        nodes = {var: self._node(var.aval, value) for var, value in zip(jaxpr.constvars, closed.consts, strict=True)}
        nodes.update(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> int:
            return self._node(var.aval, var.val) if isinstance(var, core.Literal) else nodes[var]

        for eqn in jaxpr.eqns:
            nodes.update(zip(eqn.outvars, self._record(eqn, [read(var) for var in eqn.invars]), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _record(self, eqn: Any, inputs: Sequence[int]) -> Sequence[int]:
        name = eqn.primitive.name
        if name == "jit":
            return self._open(eqn.params["jaxpr"], inputs)
        if name == "convert_element_type" and self.dtypes[inputs[0]] == eqn.params["new_dtype"]:
            return inputs
        if name in NUMPY and eqn.outvars[0].aval.size <= _FOLDED_SIZE and all(i in self.constants for i in inputs):
            aval = eqn.outvars[0].aval
            if (folded := fold(name, [self.constants[i] for i in inputs], eqn.params, aval.dtype)) is not None:
                return [self._node(aval, folded)]
        params = eqn.params
        if name == "pure_callback" and params["vmap_method"] is None:
            params = params | {"vmap_method": "sequential"}  # The body is written for one element.
        outputs = tuple(self._node(var.aval) for var in eqn.outvars)
        op = Op(eqn.primitive, params, tuple(inputs), outputs, may_leave_table(eqn))
        self.producers.update(dict.fromkeys(outputs, op))
        return outputs

    @cached_property
    def ops(self) -> list[Op]:
        """The operations that the outputs need, in order."""
        return self.needs(self.outputs)[0]

    def is_nonnegative(self, name: str) -> bool:
        return name in self.limits and self.limits[name][0] >= 0

    def is_whole(self, node: int) -> bool:
        """Whether a node holds integers or booleans."""
        return isinstance(self.dtypes[node], np.dtype) and self.dtypes[node].kind in "biu"

    def needs(self, nodes: Iterable[int], known: Iterable[int] = ()) -> tuple[list[Op], set[int]]:
        """The operations that compute `nodes` from the inputs and the `known` nodes, and the leaves that they read."""
        stop, seen, stack = set(known), set(), list(nodes)
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                stack.extend(self.producers[node].inputs if node in self.producers and node not in stop else ())
        inner = sorted(node for node in seen - stop if node in self.producers)
        return list(dict.fromkeys(self.producers[node] for node in inner)), seen.difference(inner)

    def names(self, nodes: Iterable[int]) -> frozenset[str]:
        """The inputs that these nodes depend on."""
        return frozenset(self.inputs[leaf] for leaf in self.needs(nodes)[1] if leaf in self.inputs)

    def run(self, node: int, inputs: Mapping[str, Any], known: Mapping[int, Any]) -> Any:
        """Evaluate a node under JAX. An input that is left out has no effect on it, and is taken as zero."""
        ops, leaves = self.needs([node], known)
        values = dict(known)
        for leaf in leaves.difference(known):
            if leaf in self.constants:
                values[leaf] = self.constants[leaf]
            elif self.inputs[leaf] in inputs:
                value = inputs[self.inputs[leaf]]
                values[leaf] = value if value.dtype == self.dtypes[leaf] else value.astype(self.dtypes[leaf])
            else:
                values[leaf] = np.zeros(self.shapes[leaf], self.dtypes[leaf])
        for op in ops:
            values.update(zip(op.outputs, op.bind([values[i] for i in op.inputs]), strict=True))
        return values[node]

    def wrapped(self, op: Op) -> tuple[int, int] | None:
        """If `op` is `where(i < 0, i + size, i)`, as indexing counts negatives from the end: i's node, and the size."""
        if op.name != "select_n" or len(op.inputs) != 3 or not self.is_whole(op.outputs[0]):
            return None
        index, constants = op.inputs[1], []
        for node, name in ((op.inputs[0], "lt"), (op.inputs[2], "add")):
            step = self.producers.get(node)
            if step is None or step.name != name or step.inputs[0] != index:
                return None
            if step.inputs[1] not in self.constants or self.shapes[step.inputs[1]]:
                return None
            constants.append(int(self.constants[step.inputs[1]]))
        return (index, constants[1]) if constants[0] == 0 else None

    def source(self, node: int) -> str | None:
        """The integer input that an index is, seen through the wrap of negatives and casts that lose nothing."""
        op = self.producers.get(node)
        if op is None:
            return self.inputs.get(node) if self.is_whole(node) else None
        if wrapped := self.wrapped(op):
            return self.source(wrapped[0])
        if op.name != "convert_element_type" or not jnp.issubdtype(self.dtypes[node], jnp.integer):
            return None
        name, held = self.source(op.inputs[0]), jnp.iinfo(self.dtypes[node])
        if name is None or np.can_cast(self.dtypes[op.inputs[0]], self.dtypes[node]):
            return name
        low, high = self.limits.get(name, (np.iinfo(np.int32).min, np.iinfo(np.int32).max))
        return name if held.min <= low and high <= held.max else None

    def lookup(self, op: Op) -> dict[int, str]:
        """If `op` is `table[i, j]` with distinct inputs as indices and every other axis whole: axis -> input."""
        if op.name != "dynamic_slice":
            return {}
        found = {}
        for axis, (start, size) in enumerate(zip(op.inputs[1:], op.params["slice_sizes"], strict=True)):
            name = self.source(start)
            if name is not None and size == 1:
                found[axis] = name
            elif size != self.shapes[op.inputs[0]][axis]:
                return {}
        return found if len(set(found.values())) == len(found) else {}

    def digest(self) -> str:
        """Equal only for programs that compute the same outputs, and their derivatives, in the same way."""
        ops, leaves = self.needs(self.outputs)
        wiring = [(op.inputs, op.outputs, op.may_leave_table) for op in ops]
        hasher = Hasher()
        hasher.add(repr((self.outputs, self.inputs, self.shapes, self.dtypes, wiring)))
        for op in ops:
            hasher.add_operation(op.primitive, op.params)
        hasher.add([self.constants[leaf] for leaf in sorted(leaves.intersection(self.constants))])
        return hasher.hexdigest()


@dataclass(frozen=True, eq=False)
class Link:
    """How one argument of a distribution is computed from `inputs`: variables, `last.` variables and plate indices."""

    program: Program
    node: int
    inputs: frozenset[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.shapes[self.node]

    @cached_property
    def ops(self) -> list[Op]:
        return self.program.needs([self.node])[0]

    @cached_property
    def lookups(self) -> list[tuple[Op, dict[int, str]]]:
        return [(op, axes) for op in self.ops if (axes := self.program.lookup(op))]

    @cached_property
    def matrix_inputs(self) -> frozenset[str]:
        """The inputs that go into a matrix which LAPACK factorises or solves with."""
        direct = [op.inputs[0] for op in self.ops if _LAPACK.fullmatch(op.name)]
        # A linear solve comes after the factorisation of its matrix.
        calls = (op for op in self.ops if op.name != "custom_linear_solve" and _LAPACK.search(repr(op.params)))
        return self.program.names([*direct, *(node for op in calls for node in op.inputs)])
