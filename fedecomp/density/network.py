"""A plan's densities for one pattern of missing data, sorted by what inference and learning do with each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fedecomp.data import PARTLY_MISSING
from fedecomp.density.additive import additive_density
from fedecomp.density.energy import potentials
from fedecomp.density.gaps import partly_missing_density
from fedecomp.density.monomials import Atom, Density, Term
from fedecomp.density.packs import CELLS
from fedecomp.density.polynomial import polynomial_density
from fedecomp.density.quadratic import gaussian_density
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior, Potential
from fedecomp.density.tabulation import Tabulation, packs_to_tabulate
from fedecomp.graph import Factor, current, with_references
from fedecomp.plan import BlockPlan, Plan
from fedecomp.tensors import Tensor, is_plate


class Tables(NamedTuple):
    """What the parameters alone determine.

    Attributes:
        logs: The table of each of the network's `terms`.
        probabilities: By position among those, the exponential of a table that observed categories are looked up in.
    """

    logs: list[Tensor]
    probabilities: dict[int, Tensor]


class Network:
    """The static structure that every compiled function of a model is traced from.

    Attributes:
        missing: By input, how much of it may be missing, as `data.inputs` numbers that.
        hidden: The variables that Q covers: latents, and discrete observed parents that may be missing.
        blocks: The plan's blocks, less the observed variables that are nowhere missing.
        packs: If the network is tabulated, its like parameters and their factors; see `tabulation.py`.
        internal: By block, the densities that its elimination sums whole.
        external: All other densities of the samples' variables. Neither of these holds one that is tabulated.
        nonseparable: Densities in which parameters and data do not separate, so that they have no statistics.
        learned: The terms whose sufficient statistics the M-step needs.
        counted: The same, with one term for each pack at the end in place of its factors'.
        terms: All terms that have a table: those of inference, and the counted ones.
        iterative: Q needs more than one sweep.
    """

    def __init__(self, plan: Plan, missing: Mapping[str, int], dtype: DTypeLike) -> None:
        self.plan, self.graph, self.missing, self.dtype = plan, plan.graph, missing, np.dtype(dtype)
        self.hidden = {name for name in plan.block_of if not self.graph[name].is_data or missing.get(name)}
        self.blocks = [block.over_hidden(self.hidden) for block in plan.blocks if self.hidden.intersection(block.names)]
        self.densities = {factor: self.density(factor, bool(plan.summands(factor))) for factor in self.graph.factors}
        # The other densities are the priors of the shared parameters.
        local = [density for factor, density in self.densities.items() if not factor.variable.shared]

        self.packs = packs_to_tabulate(plan)
        packed = {table.factor for pack in self.packs for table in pack.tables}
        self._unpacked = [density for density in local if density.factor not in packed]
        if self.packs:
            self.internal: dict[BlockPlan, list[Density]] = {block: [] for block in self.blocks}
            self.external = [density for density in self._unpacked if not self.blocks_in(density.factor)]
        else:
            self.internal = {block: self._internal(block) for block in self.blocks}
            all_internal = {density for densities in self.internal.values() for density in densities}
            self.external = [density for density in local if density not in all_internal]
        self.iterative = self._needs_sweeps(local)

        self.nonseparable = [density for density in local if not self._separates(density)]
        separable = [term for density in local if self._separates(density) for term in density.learning]
        self.learned = [term for term in separable if self._any_shared(term.table_inputs)]
        self.counted = [term for term in self.learned if term.factor not in packed] + [p.term for p in self.packs]
        inferred = [term for density in self._unpacked for term in density.terms]
        self.terms = list(dict.fromkeys([*inferred, *self.counted]))

    @cached_property
    def tabulation(self) -> Tabulation | None:
        """The rows of its tables, if it has so many that they are to be computed together."""
        return Tabulation(self.plan, self.packs, self.blocks, self._unpacked) if self.packs else None

    def as_counted(self, statistics: Sequence[Tensor]) -> Sequence[Tensor]:
        """Stored statistics as those of `counted`. They are that already, or else those of `learned`."""
        if not self.packs or len(statistics) != len(self.learned) or statistics[-1].dims == (CELLS,):
            return statistics
        by_term = dict(zip(self.learned, statistics, strict=True))
        by_factor = {term.factor: statistic for term, statistic in by_term.items()}
        by_term |= {pack.term: pack.flattened(by_factor) for pack in self.packs}
        return [by_term[term] for term in self.counted]

    def unpacked(self, terms: Sequence[Term], tensors: Sequence[Tensor]) -> dict[Term, Tensor]:
        """On the host: these terms' tables or statistics, with each pack's divided among its factors' own terms."""
        found = dict(zip(terms, tensors, strict=True))
        for pack in self.packs:
            ends = np.cumsum([len(table.positions) for table in pack.tables])
            for table, cells in zip(pack.tables, np.split(np.asarray(found.pop(pack.term).data), ends), strict=False):
                (term,) = self.densities[table.factor].terms
                found[term] = Tensor(cells.reshape(*table.sizes.values()), tuple(table.sizes))
        return found

    def density(self, factor: Factor, additive: bool = False) -> Density:
        """A new density for the factor. Unless it is `additive`, it runs over the joint states of all parents."""
        if not factor.gaussian:
            return polynomial_density(self.plan, factor)
        if self._has_gaps(factor):
            return partly_missing_density(self.plan, factor)
        if additive:
            return additive_density(self.plan, factor, self.plan.summands(factor))
        return gaussian_density(self.plan, factor)

    def _has_gaps(self, factor: Factor) -> bool:
        is_vector = factor.gaussian and factor.event_dims > 0
        return is_vector and self.missing.get(factor.variable.name) == PARTLY_MISSING

    @cached_property
    def gapped_vectors(self) -> frozenset[str]:
        """The inputs that a multivariate Normal observes, and whose vectors may be partly missing."""
        return frozenset(factor.variable.name for factor in self.graph.factors if self._has_gaps(factor))

    def _any_shared(self, names: Iterable[str]) -> bool:
        return any(self.graph[name].shared for name in names)

    def _separates(self, density: Density) -> bool:
        """Whether the parameters stand in its tables alone."""
        return not any(self._any_shared(term.local_inputs) for term in density.learning)

    def _needs_sweeps(self, densities: Sequence[Density]) -> bool:
        if any(len(self.blocks_in(density.factor)) > 1 for density in densities):
            return True
        return any(part.iterative for block in self.blocks for part in (block, *block.continuous))

    def _internal(self, block: BlockPlan) -> list[Density]:
        if not block.eliminates:
            return []
        return [density for density in self.touching(block.names) if len(self.blocks_in(density.factor)) == 1]

    def touching(self, names: Iterable[str]) -> list[Density]:
        """The densities that any of these variables stands in."""
        return list(dict.fromkeys(self.densities[factor] for name in names for factor in self.graph.touching[name]))

    def blocks_in(self, factor: Factor) -> set[int]:
        """The positions in the plan of the blocks that hold the factor's hidden variables."""
        return {self.plan.position[name] for name in self.hidden.intersection(map(current, factor.scope))}

    def from_below(self, block: BlockPlan) -> list[Density]:
        """The densities of the children of a block's discrete variables that other blocks also stand in."""
        children = [d for d in self.touching(block.discrete) if d.factor.variable.name not in block.names]
        return [density for density in children if len(self.blocks_in(density.factor)) > 1]

    def tables(self, params: Parameters) -> Tables:
        """They are computed in float64, and then rounded to the working precision."""
        scope = Scope(self.plan, params)
        exact = [term.table(scope) for term in self.terms]
        logs = [table.astype(self.dtype) for table in exact]
        lookups = [i for i, term in enumerate(self.terms) if self._is_lookup(term)]
        return Tables(logs, {i: exact[i].map(jnp.exp).astype(self.dtype) for i in lookups})

    def _is_lookup(self, term: Term) -> bool:
        """Whether the term's table is the whole log density of an observed discrete variable."""
        variable = term.factor.variable
        is_whole = self.densities[term.factor].terms == (term,) and not term.atoms
        return variable.role == "observed" and variable.enumerated and is_whole

    def scope(self, params: Parameters, tables: Tables, batch: Batch) -> Scope:
        """A scope in which all that does not depend on Q is already computed, outside any loop over sweeps."""
        scope = Scope(self.plan, params, batch, self.dtype)
        constants = scope.constants
        constants.tensors.update(zip(self.terms, tables.logs, strict=True))
        constants.probabilities.update({self.terms[i]: table for i, table in tables.probabilities.items()})
        for atom in self._constant_atoms():
            constants.tensors[atom] = atom(scope)
        for block, densities in self.internal.items():
            for density in densities:
                if not any(current(name) in self.plan.continuous for name in density.factor.scope):
                    constants.potentials[density] = self.potentials(scope, block, density)
        return scope

    def _constant_atoms(self) -> list[Atom]:
        """Those that read no hidden variable."""

        def is_constant(atom: Atom) -> bool:
            return all(is_plate(name) or current(name) not in self.hidden for name in atom.inputs)

        prepared = [atom for density in self.densities.values() for atom in density.prepared]
        local = [atom for term in self.terms for atom in term.atoms]
        return [atom for atom in dict.fromkeys(prepared + local) if is_constant(atom)]

    def potentials(self, scope: Scope, block: BlockPlan, density: Density) -> list[Potential]:
        """A density as a function of a block's discrete variables."""
        if density in scope.constants.potentials:
            return scope.constants.potentials[density]
        chained = [name for step in block.steps if step.chain for name in step.names]
        is_internal = density in self.internal[block]
        return potentials(scope, density, _states(block.discrete), _states(chained), with_constants=is_internal)

    def held(self, params: Parameters, before: Parameters, batch: Batch, posterior: Posterior) -> Scope:
        """A scope with Q held as it was under the parameters `before`."""
        return Scope(self.plan, params, batch, self.dtype, posterior, before)


def _states(names: Iterable[str]) -> set[str]:
    """The dimensions of these discrete variables, in the present and at the step before."""
    return {state for name in names for state in with_references(name)}
