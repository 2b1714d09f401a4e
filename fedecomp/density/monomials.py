"""A factor's log density as a sum of products of tensors.

Each product has *shared* atoms, which depend on the parameters alone, and *local* ones. The shared atoms of all
products with the same local atoms are multiplied out into one *table*, once for each EM step. What is left for each
chunk is a contraction of that table with the local atoms, and the same contraction without the table is the M-step's
sufficient statistic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, add, contract, is_axis, is_plate


@dataclass(frozen=True, eq=False)
class Atom:
    """One tensor of a product.

    Attributes:
        inputs: The variables and plate indices that it reads.
        local: Whether it differs between samples.
        axes: The axes that it may have, besides the factor's batch axes.
        slots: For a Gaussian latent's mean or covariance, each variable and the axis that it runs along.
        frozen: The M-step takes it as data, computed under the old parameters.
    """

    compute: Callable[[Scope], Tensor]
    inputs: frozenset[str] = frozenset()
    local: bool = False
    axes: tuple[str, ...] = ()
    slots: tuple[tuple[str, str], ...] = ()
    frozen: bool = False

    def __call__(self, scope: Scope) -> Tensor:
        if self in scope.constants:
            return scope.constants[self]
        tensor = self.compute(scope.at_old_params() if self.frozen else scope)
        tensor = tensor.astype(scope.dtype if self.local else np.dtype(np.float64))
        # A scope without data is never carried into a loop, so what it computes can be kept.
        return tensor if scope.batch.shape else scope.constants.setdefault(self, tensor)

    def rename(self, names: Mapping[str, str]) -> Atom:
        if not set(names).intersection(self.axes):
            return self
        axes = tuple(names.get(axis, axis) for axis in self.axes)
        slots = tuple((name, names.get(axis, axis)) for name, axis in self.slots)
        return replace(self, compute=lambda scope: self(scope).rename(names), axes=axes, slots=slots)


def atom(plan: Plan, compute: Callable[[Scope], Tensor], inputs: Iterable[str], axes: Iterable[str] = ()) -> Atom:
    names = frozenset(inputs)
    return Atom(compute, names, any(map(plan.is_local, names)), tuple(axes))


def constant(array: Any, dims: tuple[str, ...]) -> Atom:
    return Atom(lambda _: Tensor(np.asarray(array, np.float64), dims), axes=tuple(filter(is_axis, dims)))


def derived(
    compute: Callable[[Scope], Tensor], sources: Sequence[Atom], axes: Iterable[str], frozen: bool = False
) -> Atom:
    """A local atom that is computed from others."""
    return Atom(compute, frozenset().union(*(source.inputs for source in sources)), True, tuple(axes), frozen=frozen)


Monomial = tuple[float, tuple[Atom, ...]]


def times(left: Iterable[Monomial], right: Sequence[Monomial]) -> list[Monomial]:
    return [(a * b, x + y) for a, x in left for b, y in right]


@dataclass(frozen=True, eq=False)
class Term:
    """table * product of local atoms, where the table is the sum of `parts`."""

    factor: Factor
    atoms: tuple[Atom, ...]
    parts: tuple[Monomial, ...]

    @cached_property
    def table_inputs(self) -> frozenset[str]:
        return frozenset(name for _, atoms in self.parts for a in atoms for name in a.inputs if not is_plate(name))

    @property
    def local_inputs(self) -> frozenset[str]:
        return frozenset(name for a in self.atoms if not a.frozen for name in a.inputs if not is_plate(name))

    def table(self, scope: Scope) -> Tensor:
        if self in scope.constants:
            return scope.constants[self]
        exposed = {*self.factor.batch_dims, *(axis for a in self.atoms for axis in a.axes)}
        summands = []
        for coefficient, atoms in self.parts:
            tensors = [a(scope) for a in atoms]
            keep = exposed.union(dim for tensor in tensors for dim in tensor.dims if not is_axis(dim))
            summands.append(contract(tensors, keep).scale(coefficient))
        return add(summands)


def collect(factor: Factor, monomials: Iterable[Monomial]) -> tuple[Term, ...]:
    """One term for each distinct product of local atoms."""
    groups: dict[tuple[Atom, ...], list[Monomial]] = {}
    for coefficient, atoms in monomials:
        params = tuple(a for a in atoms if not a.local)
        groups.setdefault(tuple(a for a in atoms if a.local), []).append((coefficient, params))
    return tuple(Term(factor, local, tuple(parts)) for local, parts in groups.items())


@dataclass(frozen=True, eq=False)
class Density:
    """log p(variable | parents) as terms.

    Attributes:
        learning: The terms that the M-step maximises. They differ from `terms` only where a vector is partly missing.
        means: For a Gaussian, the atoms that make up its mean and value, to find which parameters interact.
        summands: For a mean that is a sum of selections, the log potential of each selecting latent.
        prepared: The shared atoms that those read.
    """

    factor: Factor
    terms: tuple[Term, ...]
    learning: tuple[Term, ...]
    means: tuple[Atom, ...] = ()
    summands: Mapping[str, Callable[[Scope], Tensor]] | None = None
    prepared: tuple[Atom, ...] = ()
