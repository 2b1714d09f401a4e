"""The fingerprint of a traced model: what tells it from every other.

It has two parts. The *description* says what was declared: the variables, and each one's factors. The other part says
what the body computes from them. Within a process that is a hash of the traced program, which is cheap and misses
nothing. A traced program changes with JAX's version, so a file stores checksums of the program's results in its place,
beside the same description; see `storage/fingerprints.py`.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import jax
from numpyro.distributions.constraints import Constraint

from fedecomp.graph.hashing import Hasher
from fedecomp.graph.structure import Factor, Graph, Variable
from fedecomp.settings import engine_settings


class Description(NamedTuple):
    """One declared variable, with its factors: one for each of its copies and steps."""

    variable: Variable
    factors: list[Factor]


class Fingerprint:
    """Equal for graphs that compute the same in the same way, so that they can share plans and compiled code.

    It keeps its graph alive, because some parts of a program can only be hashed by their identity.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def description(self) -> dict[str, Description]:
        """By declared variable, in the order of declaration."""
        described = {name: Description(variable, []) for name, variable in self.graph.declared.items()}
        for factor in self.graph.factors:
            described[factor.variable.source].factors.append(factor)
        return described

    @cached_property
    def digest(self) -> str:
        """A hash of the description and of the program. It holds within one process."""
        graph, hasher = self.graph, Hasher()
        with engine_settings():
            hasher.add((graph.name, graph.program.digest(), graph.plates, graph.sizes))
        # The program's outputs come in this order.
        hasher.add(repr([(factor.variable.name, factor.step) for factor in graph.factors]))
        for variable, factors in self.description.values():
            hasher.add(vars(variable) | {"support": _class_and_bounds(variable.support)})
            for factor in factors:
                limits = {argument: _class_and_bounds(limit) for argument, limit in factor.constraints.items()}
                hasher.add((factor.distribution, id(factor.family), list(factor.arguments), limits))
        return hasher.hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and (other.graph is self.graph or other.digest == self.digest)


def _class_and_bounds(constraint: Constraint | None) -> tuple[type, str, list[object]]:
    bounds, structure = jax.tree.flatten(constraint)
    return type(constraint), repr(structure), bounds
