"""A plan's densities for one pattern of missing data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.additive import additive_density
from fedecomp.density.energy import Potential, potentials
from fedecomp.density.expectations import polynomial_density
from fedecomp.density.gaps import partly_missing_density
from fedecomp.density.monomials import Density, Term
from fedecomp.density.quadratic import gaussian_density
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.graph import Factor, current, lagged
from fedecomp.plan import BlockPlan, Plan
from fedecomp.tensors import Tensor, is_plate

PARTLY_MISSING = 2


class Tables(NamedTuple):
    """What the parameters alone determine: each term's table, and for a discrete variable its probabilities."""

    logs: list[Tensor]
    probabilities: dict[int, Tensor]


class Network:
    """The static structure that every compiled function of a model is traced from.

    Attributes:
        blocks: The plan's blocks, less the observed variables that are nowhere missing.
        internal: By block, the densities that its elimination sums whole.
        external: All other densities of the samples' variables.
        nonseparable: Densities in which parameters and data do not separate, so that they have no statistics.
        counted: The terms whose sufficient statistics the M-step needs.
        iterative: Q needs more than one sweep.
    """

    def __init__(self, plan: Plan, missing: Mapping[str, int], dtype: Any) -> None:
        self.plan, self.graph, self.missing, self.dtype = plan, plan.graph, missing, np.dtype(dtype)
        self.hidden = {name for name in plan.block_of if not self.graph[name].is_data or missing.get(name)}
        self.densities = {factor: self.density(factor, bool(plan.summands(factor))) for factor in self.graph.factors}
        local = [density for factor, density in self.densities.items() if not factor.variable.shared]
        self.blocks = [block.over_hidden(self.hidden) for block in plan.blocks if self.hidden.intersection(block.names)]
        self.internal = {block: self._internal(block) for block in self.blocks}
        inside = {density for densities in self.internal.values() for density in densities}
        self.external = [density for density in local if density not in inside]
        self.nonseparable = [d for d in local if any(self._reads_shared(term.local_inputs) for term in d.learning)]
        self.counted = [
            t for d in local if d not in self.nonseparable for t in d.learning if self._reads_shared(t.table_inputs)
        ]
        self.terms = list(dict.fromkeys([*(term for density in local for term in density.terms), *self.counted]))
        coupled = any(len(self.blocks_in(density.factor)) > 1 for density in local)
        self.iterative = coupled or any(part.iterative for block in self.blocks for part in (block, *block.continuous))

    @cached_property
    def gapped_vectors(self) -> frozenset[str]:
        """The inputs that a multivariate Normal observes, and whose vectors may be partly missing."""
        vectors = (factor.variable.name for factor in self.graph.factors if factor.gaussian and factor.event_dims)
        return frozenset(name for name in vectors if self.missing.get(name) == PARTLY_MISSING)

    def density(self, factor: Factor, additive: bool = False) -> Density:
        if not factor.gaussian:
            return polynomial_density(self.plan, factor)
        if factor.event_dims and self.missing.get(factor.variable.name) == PARTLY_MISSING:
            return partly_missing_density(self.plan, factor)
        if additive:
            return additive_density(self.plan, factor, self.plan.summands(factor))
        return gaussian_density(self.plan, factor)

    def _reads_shared(self, names: Iterable[str]) -> bool:
        return any(self.graph[name].shared for name in names)

    def _internal(self, block: BlockPlan) -> list[Density]:
        if not block.eliminates:
            return []
        return [density for density in self.touching(block.names) if len(self.blocks_in(density.factor)) == 1]

    def from_below(self, block: BlockPlan) -> list[Density]:
        """The densities by which the children of a block's states bring it the beliefs of other blocks."""
        children = (d for d in self.touching(block.discrete) if d.factor.variable.name not in block.names)
        return [density for density in children if len(self.blocks_in(density.factor)) > 1]

    def blocks_in(self, factor: Factor) -> set[int]:
        """The positions in the plan of the blocks that hold the factor's hidden variables."""
        return {self.plan.position[name] for name in self.hidden.intersection(map(current, factor.scope))}

    def touching(self, names: Iterable[str]) -> list[Density]:
        return list(dict.fromkeys(self.densities[factor] for name in names for factor in self.graph.touching[name]))

    def tables(self, params: Parameters) -> Tables:
        scope = Scope(self.plan, params)
        logs = [term.table(scope) for term in self.terms]
        whole = [i for i, term in enumerate(self.terms) if self._is_lookup(term)]
        return Tables(
            [log.astype(self.dtype) for log in logs], {i: logs[i].map(jnp.exp).astype(self.dtype) for i in whole}
        )

    def _is_lookup(self, term: Term) -> bool:
        variable = term.factor.variable
        return (
            variable.role == "observed"
            and variable.enumerated
            and len(self.densities[term.factor].terms) == 1
            and not term.atoms
        )

    def scope(self, params: Parameters, tables: Tables, batch: Batch) -> Scope:
        """A scope in which all that does not depend on Q is already computed, outside any loop over sweeps."""
        scope = Scope(self.plan, params, batch, self.dtype)
        scope.constants.update(zip(self.terms, tables.logs, strict=True))
        scope.constants.update({(self.terms[i], "exp"): table for i, table in tables.probabilities.items()})
        prepared = (atom for density in self.densities.values() for atom in density.prepared)
        for atom in dict.fromkeys([*prepared, *(atom for term in self.terms for atom in term.atoms)]):
            if not any(not is_plate(name) and current(name) in self.hidden for name in atom.inputs):
                scope.constants[atom] = atom(scope)
        for block, densities in self.internal.items():
            for density in densities:
                if not any(self.plan.continuous.get(current(name)) for name in density.factor.scope):
                    scope.constants[density] = self.potentials(scope, block, density)
        return scope

    def potentials(self, scope: Scope, block: BlockPlan, density: Density) -> list[Potential]:
        """A density as a function of a block's discrete variables."""
        if density in scope.constants:
            return scope.constants[density]
        temporal = _both_steps(name for step in block.steps if step.chain for name in step.names)
        return potentials(scope, density, _both_steps(block.discrete), temporal, density in self.internal[block])

    def held(self, params: Parameters, before: Parameters, batch: Batch, posterior: Posterior) -> Scope:
        """A scope with Q held as it was under the parameters `before`."""
        return Scope(self.plan, params, batch, self.dtype, posterior, before)


def _both_steps(names: Iterable[str]) -> Collection[str]:
    return {step for name in names for step in (name, lagged(name))}
