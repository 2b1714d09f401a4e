"""A factor's log density as a sum of products of tensors.

Each tensor is an *atom*. It is *shared* if it depends on the parameters alone, and *local* if it differs between
samples. The products are grouped by their local atoms, and each group is one *term*:

    log p = the sum over terms of (table * local atoms),   table = the sum of (coefficient * shared atoms).

For a Poisson, x log(rate[z]) - rate[z] - log x! has three terms, whose local atoms are x, none, and log x!.

A table is computed once for each EM step. What is left for each batch is one contraction of it with the local atoms,
and the same contraction without the table is the M-step's sufficient statistic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, add, contract, is_axis, is_plate

Compute = Callable[[Scope], Tensor]


class Slot(NamedTuple):
    """A Gaussian latent, and the axis of an atom that runs over its elements."""

    name: str
    axis: str


@dataclass(frozen=True, eq=False)
class Atom:
    """One tensor of a product, as a function of a scope. Two atoms are the same only if they are one object.

    Calling it gives the tensor in the working precision, from the scope's constants if it is there. `compute` does
    neither, and so suits an atom that is built from this one.

    Attributes:
        inputs: The variables and plate indices that it reads.
        local: Whether it differs between samples.
        axes: The axes that it may have, besides the factor's batch axes.
        slots: One if it is the mean of a Gaussian latent, two if it is a covariance, and else none.
        frozen: The M-step takes it as data, computed under the old parameters.
    """

    compute: Compute
    inputs: frozenset[str] = frozenset()
    local: bool = False
    axes: tuple[str, ...] = ()
    slots: tuple[Slot, ...] = ()
    frozen: bool = False

    def __call__(self, scope: Scope) -> Tensor:
        known = scope.constants.tensors
        if self in known:
            return known[self]
        tensor = self.compute(scope.at_old_params() if self.frozen else scope)
        tensor = tensor.astype(scope.dtype if self.local else np.dtype(np.float64))
        if not scope.batch.shape:
            # A scope without data is never carried into a loop, so what it computes can be kept.
            known[self] = tensor
        return tensor

    @property
    def is_covariance(self) -> bool:
        return len(self.slots) == 2

    def rename(self, names: Mapping[str, str]) -> Atom:
        """With other names for some of its axes."""
        if not set(names).intersection(self.axes):
            return self
        axes = tuple(names.get(axis, axis) for axis in self.axes)
        slots = tuple(Slot(slot.name, names.get(slot.axis, slot.axis)) for slot in self.slots)
        return replace(self, compute=lambda scope: self(scope).rename(names), axes=axes, slots=slots)


def atom(plan: Plan, compute: Compute, inputs: Iterable[str], axes: Iterable[str] = ()) -> Atom:
    """An atom that is local if any of its inputs is."""
    names = frozenset(inputs)
    return Atom(compute, names, local=any(map(plan.is_local, names)), axes=tuple(axes))


def constant(array: ArrayLike, dims: tuple[str, ...] = ()) -> Atom:
    return Atom(lambda _: Tensor(np.asarray(array, np.float64), dims), axes=tuple(filter(is_axis, dims)))


def inputs_of(atoms: Iterable[Atom]) -> frozenset[str]:
    return frozenset(name for source in atoms for name in source.inputs)


def derived(compute: Compute, sources: Sequence[Atom], axes: Iterable[str] = (), frozen: bool = False) -> Atom:
    """A local atom that is computed from others."""
    return Atom(compute, inputs_of(sources), local=True, axes=tuple(axes), frozen=frozen)


class Monomial(NamedTuple):
    """coefficient * the product of the atoms, summed over their axes. A list of monomials stands for their sum."""

    coefficient: float
    atoms: tuple[Atom, ...] = ()


def times(left: Iterable[Monomial], right: Sequence[Monomial]) -> list[Monomial]:
    """The product of two sums, multiplied out."""
    return [Monomial(a.coefficient * b.coefficient, a.atoms + b.atoms) for a in left for b in right]


def _variables(atoms: Iterable[Atom]) -> frozenset[str]:
    return frozenset(name for name in inputs_of(atoms) if not is_plate(name))


@dataclass(frozen=True, eq=False)
class Term:
    """table * the product of the local `atoms`, where the table is the sum of the `shared` monomials."""

    factor: Factor
    atoms: tuple[Atom, ...]
    shared: tuple[Monomial, ...]

    @cached_property
    def table_inputs(self) -> frozenset[str]:
        """The variables that the table reads: parameters, and the discrete variables whose states it runs over."""
        return _variables(source for monomial in self.shared for source in monomial.atoms)

    @property
    def local_inputs(self) -> frozenset[str]:
        """The variables that the local atoms change with."""
        return _variables(source for source in self.atoms if not source.frozen)

    def table(self, scope: Scope) -> Tensor:
        """It keeps states and plates, the factor's batch axes, and the axes that meet a local atom."""
        if self in scope.constants.tensors:
            return scope.constants.tensors[self]
        kept_axes = {*self.factor.batch_dims, *(axis for source in self.atoms for axis in source.axes)}
        summands = []
        for monomial in self.shared:
            tensors = [source(scope) for source in monomial.atoms]
            keep = kept_axes.union(dim for tensor in tensors for dim in tensor.dims if not is_axis(dim))
            summands.append(contract(tensors, keep).scale(monomial.coefficient))
        return add(summands)


def collect(factor: Factor, monomials: Iterable[Monomial]) -> tuple[Term, ...]:
    """One term for each distinct product of local atoms. Saved statistics are in this order."""
    groups: dict[tuple[Atom, ...], list[Monomial]] = {}
    for coefficient, atoms in monomials:
        local = tuple(source for source in atoms if source.local)
        shared = tuple(source for source in atoms if not source.local)
        groups.setdefault(local, []).append(Monomial(coefficient, shared))
    return tuple(Term(factor, local, tuple(table)) for local, table in groups.items())


@dataclass(frozen=True, eq=False)
class Density:
    """log p(variable | parents), as the sum of `terms`.

    Attributes:
        learning: The terms that the M-step maximises. They differ from `terms` only where a vector is partly missing.
        means: For a Gaussian, the atoms that make up its value and its mean, to find which parameters interact.
        summands: For a mean that is a sum of selections, the log potential of each selecting latent.
        prepared: The shared atoms that those potentials read, to be computed before the sweeps.
    """

    factor: Factor
    terms: tuple[Term, ...]
    learning: tuple[Term, ...]
    means: tuple[Atom, ...] = ()
    summands: Mapping[str, Compute] = field(default_factory=dict)
    prepared: tuple[Atom, ...] = ()
