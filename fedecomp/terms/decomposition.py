"""The terms of the free energy: its own contractions, with more axes left standing.

    F = the sum over factors of E[log q(variable | ...)] - E[log p(variable | parents)]

Each expectation sums over states, plates and axes. Every dimension that is not summed gives a range of columns, so
the columns always add up to F.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Potential
from fedecomp.density.tabulation import Tabulation
from fedecomp.graph import is_lagged
from fedecomp.inference.free_energy import cross_entropy_term, entropy_term
from fedecomp.tensors import SAMPLE, Operand, Tensor, add, add_nested, is_axis, is_plate, is_state, materialised
from fedecomp.terms.axes import Heading, as_columns, count_columns, pooling
from fedecomp.terms.columns import Column
from fedecomp.terms.granularity import Split
from fedecomp.terms.tabulated import tabulated_terms


@dataclass(frozen=True)
class Decomposition:
    """Reads (samples, columns) off a converged Q."""

    splits: tuple[Split, ...]

    @cached_property
    def groups(self) -> dict[Heading, list[Split]]:
        """The splits that are added up into the columns of each heading."""
        groups: dict[Heading, list[Split]] = {}
        for split in self.splits:
            groups.setdefault(split.heading, []).append(split)
        return groups

    @cached_property
    def width(self) -> int:
        advice = 'Give that factor a coarser granularity in a dict, such as "state", or pool kept plates into runs.'
        return count_columns(self.groups, advice)

    @cached_property
    def whole_plates(self) -> dict[str, int]:
        """The plates that have a column for each element, and the length that every sample must have there."""
        axes = [axis for split in self.splits for axis in split.axes]
        return {axis.label: axis.size for axis in axes if is_plate(axis.dim) and not axis.pooled}

    def columns(self) -> Sequence[Column]:
        return [column for heading in self.groups for column in heading.columns()]

    def coarsened(self, coarse: Decomposition) -> np.ndarray:
        """(these columns, those of `coarse`): the 0-1 matrix that adds them up. `coarse` must split no factor."""
        column_of = {heading: i for i, heading in enumerate(coarse.groups)}
        target_of = {own.heading: column_of[its.heading] for own, its in zip(self.splits, coarse.splits, strict=True)}
        targets = [target_of[heading] for heading in self.groups]
        widths = [heading.width for heading in self.groups]
        return np.eye(len(column_of))[np.repeat(targets, widths)]

    def __call__(self, network: Network, scope: Scope) -> jax.Array:
        if network.tabulation:
            return materialised(self._tabulated(network, network.tabulation, scope)).T
        columns = []
        for splits in self.groups.values():
            terms = (as_columns(scope, _term(network, scope, split), split.axes) for split in splits)
            columns.append(sum(terms))
        return materialised(jnp.concatenate(columns)).T

    def _tabulated(self, network: Network, tabulation: Tabulation, scope: Scope) -> jax.Array:
        """(columns, samples). All entropies, and the cross-entropies of packed factors, are found together."""
        starts = itertools.accumulate((heading.width for heading in self.groups), initial=0)
        first_column = dict(zip(self.groups, starts, strict=False))
        packed = {table.factor for table in tabulation.packed_tables}
        together = [split for split in self.splits if split.kind == "entropy" or split.factor in packed]
        columns = tabulated_terms(tabulation, scope, together, first_column, self.width)
        for split in self.splits:
            if split.kind != "entropy" and split.factor not in packed:
                first, own = first_column[split.heading], as_columns(scope, _term(network, scope, split), split.axes)
                columns = columns.at[first : first + len(own)].add(own)
        return columns


def _term(network: Network, scope: Scope, split: Split) -> Tensor:
    keep = (SAMPLE, *(axis.result_dim for axis in split.axes))
    runs = pooling(scope, split.axes, split.factor.batch_dims)
    if split.kind == "entropy":
        return _entropy(scope, split, keep, runs)
    return _cross_entropy(network, scope, split, keep, runs)


def _cross_entropy(
    network: Network, scope: Scope, split: Split, keep: Sequence[str], runs: Sequence[Operand]
) -> Tensor:
    factor = split.factor
    density = network.densities[factor]
    potentials = scope.constants.potentials.get(density, [])
    if len(density.terms) > 1 and _can_reuse(scope, potentials, split):
        # The sweep has already added the terms up for each state and element.
        weights = scope.outside(factor.variable.plates, ())
        logs = add_nested(potential.as_log() for potential in potentials)
        return add(scope.expect([log, *weights, *runs], keep) for log in logs).scale(-1)
    if density.summands and any(map(is_state, keep)):
        # The additive form has no states to leave standing.
        density = network.density(factor, additive=False)
    return cross_entropy_term(scope, density.terms, keep, runs)


def _entropy(scope: Scope, split: Split, keep: Sequence[str], runs: Sequence[Operand]) -> Tensor:
    variable, step = split.factor.variable, split.factor.step
    if not scope.is_hidden(variable.name):
        return Tensor(jnp.zeros((), scope.dtype))
    past = {axis.dim: axis.size for axis in split.axes if is_lagged(axis.dim)}
    if step or not past:
        return entropy_term(scope, variable, step, keep, runs)
    # Q is a chain, though the variable has no `then=`. Its first step is shared evenly among the states before it.
    first = entropy_term(scope, variable, "first", [dim for dim in keep if dim not in past], runs)
    return add([first.scale(1 / math.prod(past.values())), entropy_term(scope, variable, "rest", keep, runs)])


def _can_reuse(scope: Scope, potentials: Sequence[Potential], split: Split) -> bool:
    """Whether the sweep's potentials, which are summed over the variable's own axes, are fine enough for a split."""
    variable = split.factor.variable
    if not potentials or any(potential.plates != variable.plates for potential in potentials):
        return False
    if any(map(is_lagged, scope.graph.states(split.factor.scope))):
        return False
    # The value of a discrete vector differs along its own axes.
    return not any(is_axis(axis.dim) or (axis.dim == variable.name and variable.shape) for axis in split.axes)
