"""Many tables of probabilities as a few arrays, so that compiled code does not grow with their number.

A *pack* holds like parameters: they have one conjugate family, one kind of prior, and draws of one length. Their draws
are the rows of one array, whatever their shapes. It also holds all factors that read them, each of which picks its
probabilities out of one parameter by the states of discrete parents. Those factors' tables, flattened and end to end,
are the table of one `Term`. So the M-step meets one parameter, one table and one statistic for each pack.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax

from fedecomp.density.monomials import Atom, Monomial, Term
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import VALUE, Conjugate, Statistic
from fedecomp.families.conjugates import Arrays
from fedecomp.graph import Factor, Graph, Variable, form_of
from fedecomp.graph.picks import picks
from fedecomp.plan import Plan, products_of
from fedecomp.tensors import Array, Tensor, is_plate
from fedecomp.tensors.circuits import take_rows

# The dimension along which a pack's table runs.
CELLS = "*cells"


class Picked(NamedTuple):
    """A factor's table: log p = the sum over the statistics T of weights[T] * E[T(parameter)] at `positions`.

    Attributes:
        sizes: The table's dimensions: the states of the parents, and then the variable's own.
        positions, weights: Flat, with an entry for each cell.
    """

    factor: Factor
    sizes: dict[str, int]
    positions: np.ndarray
    weights: dict[Statistic, np.ndarray]


class Member(NamedTuple):
    """A parameter, its declared prior if it has one, and the tables of its children."""

    variable: Variable
    prior: Factor | None
    tables: list[Picked]


@dataclass(frozen=True, eq=False)
class Pack:
    """`members` is by name. The first one's name is the `leader`, which stands for all."""

    family: Conjugate
    members: Mapping[str, Member]

    @property
    def leader(self) -> str:
        return next(iter(self.members))

    @property
    def key(self) -> str:
        """Under this name, `Parameters.moments` may hold the moments of all rows. They then replace the members'."""
        return "*" + self.leader

    @cached_property
    def tables(self) -> list[Picked]:
        return [table for member in self.members.values() for table in member.tables]

    @cached_property
    def term(self) -> Term:
        """All of its factors' terms as one. It has no local atoms, and its `factor` is merely the first of them."""
        table = Atom(self._table, frozenset(self.members))
        return Term(self.tables[0].factor, (), (Monomial(1, (table,)),))

    def _table(self, scope: Scope) -> Tensor:
        starts = np.cumsum([0, *(member.variable.size for member in self.members.values())])
        by_member = zip(starts, self.members.values(), strict=False)
        positions = np.concatenate([start + table.positions for start, member in by_member for table in member.tables])
        summands = []
        for statistic, moment in zip(self.family.statistics, self.moments(scope), strict=True):
            weights = np.concatenate([table.weights[statistic] for table in self.tables])
            summands.append(weights * take_rows(moment.ravel(), positions))
        return Tensor(sum(summands[1:], summands[0]), (CELLS,))

    def flattened(self, by_factor: Mapping[Factor, Tensor]) -> Tensor:
        """From a tensor on the host in the shape of each factor's table, one in the shape of the pack's."""
        tensors = [(by_factor[table.factor], table.sizes) for table in self.tables]
        parts = [np.transpose(tensor.data, list(map(tensor.dims.index, sizes))).ravel() for tensor, sizes in tensors]
        return Tensor(np.concatenate(parts), (CELLS,))

    def moments(self, scope: Scope) -> Arrays:
        """E[T] of all rows, for each statistic T of the family."""
        params = scope.params
        if self.key in params.moments:
            return params.moments[self.key]
        if params.moments.keys().isdisjoint(self.members):
            values = self.joined({name: params.values[name] for name in self.members})
            return tuple(statistic.apply(values) for statistic in self.family.statistics)
        return tuple(
            self.joined({name: scope.moment(name, statistic).data for name in self.members})
            for statistic in self.family.statistics
        )

    def _row_shape(self, name: str) -> tuple[int, ...]:
        """A member's shape as (rows, the axes of one draw...)."""
        shape = self.members[name].variable.shape
        batch_rank = len(shape) - self.family.event_dims
        return (math.prod(shape[:batch_rank]), *shape[batch_rank:])

    def joined(self, arrays: Mapping[str, Array]) -> Array:
        """Some members' arrays as one, of (rows, the axes of one draw...)."""
        return lax.concatenate([lax.reshape(array, self._row_shape(name)) for name, array in arrays.items()], 0)

    def split(self, rows: Array, names: Sequence[str]) -> dict[str, Array]:
        """Undo `joined`."""
        parts = lax.split(rows, [self._row_shape(name)[0] for name in names])
        shapes = (self.members[name].variable.shape for name in names)
        return {name: lax.reshape(part, shape) for name, part, shape in zip(names, parts, shapes, strict=True)}

    def rows_of(self, rows: Array, names: Collection[str]) -> Array:
        """From an array over all rows, those of some members."""
        if len(names) == len(self.members):
            return rows
        chosen = np.repeat([name in names for name in self.members], [self._row_shape(n)[0] for n in self.members])
        return take_rows(rows, np.flatnonzero(chosen))

    def as_one(self, scope: Scope, names: Sequence[str]) -> Parameters:
        """Parameters in which the leader has the rows of all these members, for code that treats all draws alike."""
        params, leader = scope.params, self.leader

        def of_leader(arrays: Mapping[str, Array]) -> dict[str, Array]:
            shapes = {name: self.members[name].variable.shape for name in names}
            own = {n: arrays[n] if arrays[n].shape == s else jnp.broadcast_to(arrays[n], s) for n, s in shapes.items()}
            return {**arrays, leader: self.joined(own)}

        moments = dict(params.moments)
        if self.key in moments or not moments.keys().isdisjoint(self.members):
            moments[leader] = tuple(self.rows_of(moment, names) for moment in self.moments(scope))
        return params._replace(
            values=of_leader(params.values),
            moments=moments,
            locations=of_leader(params.locations),
            scales=of_leader(params.scales),
        )


def find_packs(plan: Plan) -> list[Pack]:
    """All parameters that can be packed, in the order of declaration."""
    alike: dict[Hashable, dict[str, Member]] = {}
    for name, rule in plan.rule_of.items():
        if rule.method == "conjugate" and (member := _as_member(plan, name)):
            family, shape = plan.conjugates[name], member.variable.shape
            draw_shape = shape[len(shape) - family.event_dims :]
            prior = member.prior and member.prior.distribution
            key = family.name, draw_shape, id(member.variable.support), rule.posterior, prior
            alike.setdefault(key, {})[name] = member
    return [Pack(plan.conjugates[next(iter(members))], members) for members in alike.values()]


def _as_member(plan: Plan, name: str) -> Member | None:
    graph, family = plan.graph, plan.conjugates[name]
    variable, children = graph[name], graph.children(name)
    if variable.mask is not None or name in plan.guarded or not children:
        return None
    prior = next((factor for factor in graph.touching[name] if factor.variable is variable), None)
    if prior is not None and not _is_constant_prior(prior, family):
        return None
    tables = [table for factor in children if (table := _picked(graph, factor, name, family))]
    return Member(variable, prior, tables) if len(tables) == len(children) else None


def _is_constant_prior(prior: Factor, family: Conjugate) -> bool:
    """Whether its arguments are constants that have a row for each draw, as a Dirichlet's and a Beta's do."""
    if prior.family is None or prior.gaussian or set(prior.family.arguments.values()) != {family.event_dims}:
        return False
    return all(link.node in link.program.constants for link in prior.arguments.values())


def _picked(graph: Graph, factor: Factor, name: str, family: Conjugate) -> Picked | None:
    """None unless the factor is over one discrete variable outside all plates, and only picks from the parameter."""
    variable = factor.variable
    if not variable.enumerated or variable.plates or factor.family is None:
        return None
    if factor.family.distribution not in (dist.CategoricalProbs, dist.BernoulliProbs) or len(factor.arguments) != 1:
        return None
    ((argument, link),) = factor.arguments.items()
    form = form_of(link, name)
    if form is None or not form.plain or form.raised or any(map(is_plate, link.inputs)):
        return None
    parents = {parent: graph[parent].states for parent in graph.states(link.inputs)}
    positions = picks(link, name, parents)
    if positions is None or link.shape not in ((), (variable.states,)):
        return None

    sizes = parents | {variable.name: variable.states}
    shape = tuple(sizes.values())
    by_state = {statistic: np.zeros(variable.states) for statistic in family.statistics}
    for coefficient, statistics in products_of(factor):
        if statistics.get(argument) not in by_state or not statistics.keys() <= {argument, VALUE}:
            return None
        of_value = statistics[VALUE].apply(np.arange(variable.states)) if VALUE in statistics else 1
        by_state[statistics[argument]] += coefficient * np.asarray(of_value)
    weights = {statistic: np.broadcast_to(weight, shape).ravel() for statistic, weight in by_state.items()}
    return Picked(factor, sizes, np.broadcast_to(positions.reshape(*shape[:-1], -1), shape).ravel(), weights)


def packed_names(packs: Sequence[Pack], names: Collection[str]) -> Iterator[tuple[Pack, tuple[str, ...]]]:
    """Each pack that holds any of these parameters, and those that it holds."""
    wanted = set(names)
    for pack in packs:
        if held := tuple(name for name in pack.members if name in wanted):
            yield pack, held
