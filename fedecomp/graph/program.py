"""A traced body as a flat list of operations, and the part of it that computes one argument."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend import core

from fedecomp.graph.concrete import NUMPY

_FOLDED_SIZE = 4096
_LAPACK = re.compile(r"\b(cholesky|triangular_solve|lu|eigh?|svd|qr)\b")


@dataclass(frozen=True, eq=False)
class Op:
    """One primitive. Its inputs and outputs are nodes of a `Program`."""

    primitive: Any
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def bind(self, arguments: Sequence[Any]) -> Sequence[Any]:
        result = self.primitive.bind(*arguments, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]


class Program:
    """A jaxpr with `jit` calls opened and small constants folded. Nodes are numbered in the order of computation."""

    def __init__(self, closed: Any, inputs: Sequence[str]) -> None:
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
            self.constants[len(self.shapes) - 1] = np.array(constant).astype(aval.dtype)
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
            with np.errstate(all="ignore"):
                return [
                    self._node(eqn.outvars[0].aval, NUMPY[name](*(self.constants[i] for i in inputs), **eqn.params))
                ]
        op = Op(eqn.primitive, eqn.params, tuple(inputs), tuple(self._node(var.aval) for var in eqn.outvars))
        self.producers.update(dict.fromkeys(op.outputs, op))
        return op.outputs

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

    def source(self, node: int) -> str | None:
        """The input that an index is, seen through the casts and the wrap of negatives that indexing adds."""
        op = self.producers.get(node)
        if op is None:
            return self.inputs.get(node)
        if op.name == "convert_element_type" and np.issubdtype(self.dtypes[node], np.integer):
            return self.source(op.inputs[0])
        test = self.producers.get(op.inputs[0]) if op.name == "select_n" else None
        if test and test.name == "lt" and test.inputs[0] == op.inputs[1] and self.constants.get(test.inputs[1]) == 0:
            return self.source(op.inputs[1])
        return None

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
        """Equal for programs that compute the same outputs in the same way."""
        ops, leaves = self.needs(self.outputs)
        digest = hashlib.sha256(repr((self.outputs, self.inputs, self.shapes, self.dtypes)).encode())
        for op in ops:
            params = {key: value for key, value in op.params.items() if not key.startswith("jvp")}
            digest.update(repr((op.name, op.inputs, op.outputs, params)).encode())
            for inner in params.values():
                for constant in getattr(inner, "consts", ()):
                    digest.update(np.asarray(constant).tobytes())
        for leaf in sorted(leaves.intersection(self.constants)):
            digest.update(self.constants[leaf].tobytes())
        return digest.hexdigest()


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
