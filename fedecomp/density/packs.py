"""Many tables of probabilities as a few arrays, so that compiled code does not grow with their number.

A *pack* holds like parameters: they have one conjugate family, one kind of prior, and draws of one length. Their draws
are the rows of one array, whatever their shapes. It also holds all factors that read them, each of which picks its
probabilities out of one parameter by the states of discrete parents. Those factors' tables, flattened and end to end,
are the table of one `Term`. So the M-step meets one parameter, one table and one statistic for each pack.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jax import lax

from fedecomp.density.monomials import Atom, Monomial, Term
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import VALUE, Conjugate, Statistic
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
    """`members` is by name, and `draw_shape` is that of one draw of any of them."""

    family: Conjugate
    draw_shape: tuple[int, ...]
    members: Mapping[str, Member]

    @cached_property
    def tables(self) -> list[Picked]:
        return [table for member in self.members.values() for table in member.tables]

    @cached_property
    def term(self) -> Term:
        """All of its factors' terms as one. It has no local atoms, and its `factor` is merely the first of them."""
        table = Atom(self._table, frozenset(self.members))
        return Term(self.tables[0].factor, (), (Monomial(1, (table,)),))

    def joined_in(self, params: Parameters) -> list[str]:
        """The members that these parameters hold under the first one's name; see `learning/m_step/packed.py`."""
        absent = [name for name in self.members if name not in params.values]
        if not absent:
            return []
        held = {name: params.values[name] for name in self.members if name in params.values}
        return [next(name for name, value in held.items() if value.size > self.members[name].variable.size), *absent]

    def _table(self, scope: Scope) -> Tensor:
        joined = self.joined_in(scope.params)
        apart = [name for name in self.members if name in scope.params.values and name not in joined[:1]]
        sizes = {name: self.members[name].variable.size for name in (*joined, *apart)}
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        positions = [starts[name] + table.positions for name, own in self.members.items() for table in own.tables]
        summands = []
        for statistic in self.family.statistics:
            weights = np.concatenate([table.weights[statistic] for table in self.tables])
            moments = _flat_moments(scope, [*joined[:1], *apart], statistic)
            summands.append(weights * take_rows(moments, np.concatenate(positions)))
        return Tensor(sum(summands[1:], summands[0]), (CELLS,))

    def flattened(self, by_factor: Mapping[Factor, Tensor]) -> Tensor:
        """From a tensor on the host in the shape of each factor's table, one in the shape of the pack's."""
        tensors = [(by_factor[table.factor], table.sizes) for table in self.tables]
        parts = [np.transpose(tensor.data, list(map(tensor.dims.index, sizes))).ravel() for tensor, sizes in tensors]
        return Tensor(np.concatenate(parts), (CELLS,))

    def stacked(self, *arrays: Array) -> np.ndarray:
        """On the host: some members' arrays as one, of (rows, the axes of one draw...)."""
        return np.concatenate([np.asarray(array).reshape(-1, *self.draw_shape) for array in arrays])

    def unstacked(self, rows: Array, names: Sequence[str]) -> list[np.ndarray]:
        variables = [self.members[name].variable for name in names]
        parts = np.split(np.asarray(rows).ravel(), np.cumsum([variable.size for variable in variables[:-1]]))
        return [part.reshape(variable.shape) for part, variable in zip(parts, variables, strict=True)]


def _flat_moments(scope: Scope, names: Sequence[str], statistic: Statistic) -> Array:
    """E[statistic] of these parameters, flattened and end to end. Points are joined first, which takes one kernel."""

    def flat(arrays: Iterable[Array]) -> Array:
        return lax.concatenate([lax.reshape(array, (array.size,)) for array in arrays], 0)

    if scope.params.moments.keys().isdisjoint(names):
        return statistic.apply(flat(scope.params.values[name] for name in names))
    return flat(scope.moment(name, statistic).data for name in names)


def find_packs(plan: Plan) -> list[Pack]:
    """All parameters that can be packed, in the order of declaration."""
    alike: dict[Hashable, tuple[Conjugate, tuple[int, ...], dict[str, Member]]] = {}
    for name, rule in plan.rule_of.items():
        if rule.method == "conjugate" and (member := _as_member(plan, name)):
            family, shape = plan.conjugates[name], member.variable.shape
            draw_shape = shape[len(shape) - family.event_dims :]
            prior = member.prior and member.prior.distribution
            key = family.name, draw_shape, id(member.variable.support), rule.posterior, prior
            *_, members = alike.setdefault(key, (family, draw_shape, {}))
            members[name] = member
    return [Pack(*found) for found in alike.values()]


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
