"""The part of a program that computes one argument of a distribution."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedecomp.graph.lookups import lookup
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program

_LAPACK = re.compile(r"\b(cholesky|triangular_solve|lu|eigh?|svd|qr)\b")


class Lookup(NamedTuple):
    """An operation `table[i, j]`, and the input that indexes each of those axes."""

    op: Op
    indices: dict[int, str]


@dataclass(frozen=True, eq=False)
class Link:
    """How one argument of a distribution is computed.

    Attributes:
        node: The node of `program` that holds the argument.
        inputs: What it depends on: variables, references to them, and plate indices.
    """

    program: Program
    node: int
    inputs: frozenset[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.shapes[self.node]

    @cached_property
    def ops(self) -> list[Op]:
        """The operations that compute it, in order."""
        return self.program.needs([self.node]).ops

    @cached_property
    def lookups(self) -> list[Lookup]:
        return [Lookup(op, indices) for op in self.ops if (indices := lookup(self.program, op))]

    @cached_property
    def matrix_inputs(self) -> frozenset[str]:
        """The inputs that go into a matrix which LAPACK factorises or solves with."""
        matrices: list[int] = []
        for op in self.ops:
            if op.name == "custom_linear_solve":
                continue  # Its matrix was factorised by an earlier operation.
            if _LAPACK.fullmatch(op.name):
                matrices.append(op.inputs[0])
            if _LAPACK.search(repr(op.params)):
                matrices.extend(op.inputs)  # LAPACK is called somewhere inside it.
        return self.program.names(matrices)
