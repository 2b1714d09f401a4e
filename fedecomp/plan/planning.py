"""The plan of a graph under one Q."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from fedecomp.errors import DeclarationError, LimitError
from fedecomp.families import NORMAL, Conjugate
from fedecomp.graph import Factor, Graph, current, is_additive, is_lagged
from fedecomp.language import MeanField, mean_field
from fedecomp.plan.blocks import BlockPlan, Form, Request
from fedecomp.plan.choice import automatic_q, resolve_q
from fedecomp.plan.conjugacy import Conjugacy, is_local, multiplied, regressors, spread_of
from fedecomp.plan.neighbours import components, few
from fedecomp.tensors import is_plate

MAX_FACTOR = 2**27
# Past this size, a parameter that multiplies a function of the data is not worth a Hessian on every pass.
_MAX_DIRECT_REGRESSION = 256


@dataclass(frozen=True)
class Rule:
    """How shared parameters are learned: "conjugate", "regression" (one linear solve) or "gradient"."""

    names: tuple[str, ...]
    method: str
    posterior: bool = False


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that is decided before any number is seen.

    Attributes:
        blocks: Q's blocks, in the order of a sweep.
        rules: The M-step's updates, in order.
        conjugates: The posterior family of each variable, local or shared, that has a conjugate update.
        guarded: Parameters of a prior that maximum likelihood would collapse.
        additive: The factors that have `summands`.
    """

    graph: Graph
    q: MeanField
    automatic: bool
    blocks: tuple[BlockPlan, ...]
    rules: tuple[Rule, ...]
    conjugates: Mapping[str, Conjugate]
    guarded: frozenset[str]
    additive: Mapping[Factor, tuple[str, ...]]

    @cached_property
    def block_of(self) -> dict[str, BlockPlan]:
        return {name: block for block in self.blocks for name in block.names}

    @cached_property
    def position(self) -> dict[str, int]:
        """By hidden variable, the position of its block among `blocks`."""
        return {name: i for i, block in enumerate(self.blocks) for name in block.names}

    @cached_property
    def continuous(self) -> dict[str, BlockPlan]:
        """By hidden continuous variable, the innermost block that holds it."""
        return {name: inner for block in self.blocks for inner in block.continuous for name in inner.names}

    @cached_property
    def rule_of(self) -> dict[str, Rule]:
        return {name: rule for rule in self.rules for name in rule.names}

    def is_conjugate(self, name: str) -> bool:
        """Whether the densities read this variable, local or shared, through its moments."""
        return current(name) in self.conjugates

    def is_gaussian(self, name: str) -> bool:
        """Whether the densities read this local variable through its mean and covariances."""
        block = self.continuous.get(current(name))
        return block is not None and block.form is Form.GAUSSIAN

    def is_regression(self, name: str) -> bool:
        """Whether this shared parameter is learned by a linear solve."""
        return name in self.rule_of and self.rule_of[name].method == "regression"

    def has_entropy(self, name: str) -> bool:
        return name in self.block_of and not (self.continuous.get(name) or self.block_of[name]).point

    def is_local(self, name: str) -> bool:
        return is_local(self.graph, name)

    def regressors(self, factor: Factor) -> tuple[str, ...]:
        """The local variables that a Gaussian factor's mean is affine in, the jointly Gaussian ones for certain."""
        loc = factor.arguments["loc"]
        gaussian = [name for name in loc.inputs if self.is_gaussian(name)]
        found = regressors(self.graph, loc, self.graph.ordered(gaussian))
        return tuple(name for name in found if not self.is_conjugate(name))

    def summands(self, factor: Factor) -> tuple[str, ...]:
        """The latents of a Gaussian factor whose mean is a sum of selections by variables of different blocks."""
        return self.additive.get(factor, ())

    def cells(self, factor: Factor) -> int:
        """The size of the factor's table over its discrete variables and own axes."""
        if names := self.summands(factor):
            return sum(self.graph[name].states for name in names) * factor.variable.size
        return self._joint_cells(factor)

    def _joint_cells(self, factor: Factor) -> int:
        parents = math.prod(self.graph[name].states for name in self.graph.states(factor.parents))
        return parents * max(factor.variable.states, 1) * factor.variable.size

    def check_joint_table(self, factor: Factor, purpose: str, fix: str) -> None:
        """Raise if a factor with `summands` is too large for a `purpose` that needs their joint states."""
        if (cells := self._joint_cells(factor)) > MAX_FACTOR:
            raise LimitError(
                f"To {purpose}, the factor {factor.name!r} needs a table of {cells:,} cells over "
                f"{few(self.summands(factor))}; the limit is {MAX_FACTOR:,}. {fix}"
            )


def make_plan(graph: Graph, q: MeanField | None, kinds: Sequence[type[BlockPlan]]) -> Plan:
    """The plan for a declared Q, or for the automatic one, with blocks of these `kinds`."""
    request = Request(graph, Conjugacy.of(graph), kinds)
    plan = _unchecked_plan(request, q)
    for factor in graph.factors:
        if (cells := plan.cells(factor)) > MAX_FACTOR:
            raise LimitError(
                f"The factor {factor.name!r} needs a table of {cells:,} cells over {few(graph.states(factor.scope))}; "
                f"the limit is {MAX_FACTOR:,}. {_advice(request, factor)}"
            )
    return plan


def _advice(request: Request, factor: Factor) -> str:
    """How to make a factor's table smaller. Another Q is advised only if it is known to do that."""
    graph = request.graph
    with suppress(DeclarationError, LimitError):
        if _unchecked_plan(request, mean_field()).cells(factor) <= MAX_FACTOR:
            return "Its mean is a sum of selections, so q=fd.mean_field() needs no such table."
    copied = [graph[name].source for name in graph.states(factor.parents) if graph[name].copy]
    if copied:
        return (
            f"If each element of {factor.variable.source!r} reads one copy of {copied[0]!r}, declare both as scalars "
            "in an fd.plate. Otherwise give it fewer discrete parents, under any Q."
        )
    return "Give it fewer discrete parents, fewer states or fewer elements; no Q makes this table smaller."


def _unchecked_plan(request: Request, q: MeanField | None) -> Plan:
    graph, conjugacy = request.graph, request.conjugacy
    chosen = automatic_q(request) if q is None else q
    blocks, posteriors = resolve_q(request, chosen)
    additive = {factor: names for factor in graph.factors if (names := _summands(graph, factor, blocks, posteriors))}
    # An additive density is a regression on indicators, also where its mean is one plain selection, as in mean[z].
    regressed = {name for factor in additive for name in factor.arguments["loc"].inputs}
    conjugacy = replace(conjugacy, elementwise=conjugacy.elementwise - regressed)
    continuous = [inner for block in blocks for inner in block.continuous]
    guarded = _guarded(graph, continuous)
    rules = _rules(graph, conjugacy, posteriors, guarded)
    conjugates = {block.names[0]: block.family for block in continuous if block.family is not None}
    for rule in rules:
        if rule.method == "conjugate":
            conjugates[rule.names[0]] = conjugacy.conjugates.get(rule.names[0], NORMAL)
    return Plan(graph, chosen, q is None, _in_sweep_order(graph, blocks), rules, conjugates, guarded, additive)


def _summands(
    graph: Graph, factor: Factor, blocks: Sequence[BlockPlan], posteriors: Collection[str]
) -> tuple[str, ...]:
    """The latents of an observed Gaussian, if its mean is a sum of selections that are independent under Q."""
    if not factor.gaussian or factor.variable.role != "observed":
        return ()
    loc, spread = factor.arguments["loc"], spread_of(factor)[0]
    names = graph.states(loc.inputs)
    if len(names) < 2 or any(graph[name].role != "latent" or is_lagged(name) for name in names):
        return ()
    if any(len(set(block.discrete).intersection(names)) > 1 for block in blocks):
        return ()
    if graph.states(spread.inputs) or any(is_local(graph, name) for name in loc.inputs | spread.inputs):
        return ()
    return names if loc.inputs.isdisjoint(posteriors) and is_additive(loc, names) else ()


def _in_sweep_order(graph: Graph, blocks: Sequence[BlockPlan]) -> tuple[BlockPlan, ...]:
    """In the order of declaration, but the largest discrete block first: the first block's Q is never stored."""
    rank = {name: i for i, name in enumerate(graph.variables)}
    ordered = sorted(blocks, key=lambda block: min(rank[name] for name in block.names))
    hidden = [block for block in ordered if any(graph[name].role == "latent" for name in block.discrete)]
    first = max(hidden, key=lambda b: (max(len(graph[n].plates) for n in b.discrete), b.cost), default=None)
    return tuple(sorted(ordered, key=lambda block: block is not first))


def _shared_parents(graph: Graph, factor: Factor) -> set[str]:
    return {name for name in factor.parents if graph[name].shared}


def _guarded(graph: Graph, continuous: Sequence[BlockPlan]) -> frozenset[str]:
    """The parameters of the prior over a point estimate, or over a latent that alone sets a Gaussian's spread."""
    exposed = {name for block in continuous if block.point for name in block.names}
    for spread in (spread_of(factor)[0] for factor in graph.factors if factor.gaussian):
        names = [name for name in spread.inputs if not is_plate(name)]
        if not any(graph[name].shared for name in names):
            exposed.update(
                n for n in names if not graph[n].states and graph[n].support is not None and not graph[n].is_data
            )
    return frozenset(name for f in graph.factors if f.variable.name in exposed for name in _shared_parents(graph, f))


def _by_gradient(graph: Graph, conjugacy: Conjugacy, posteriors: Collection[str], guarded: Collection[str]) -> set[str]:
    shared = [name for name, variable in graph.variables.items() if variable.shared]
    names = {name for name in shared if name not in conjugacy.conjugates and name not in conjugacy.gaussian}
    for factor in graph.factors:
        parents = _shared_parents(graph, factor).difference(posteriors)
        if factor.gaussian:
            loc = factor.arguments["loc"]
            if any(is_local(graph, name) for name in loc.inputs.difference(regressors(graph, loc))):
                large = (name for name in parents & loc.inputs if graph[name].size > _MAX_DIRECT_REGRESSION)
                names.update(set(large) - conjugacy.elementwise)
        elif (
            factor.variable.states == 0
            and len(factor.arguments) > 1
            and (parents & names or parents.intersection(guarded))
        ):
            # Alternating between a shape and a rate crawls along their ridge, so they move together.
            names |= parents
    return names


def _regressions(graph: Graph, names: Collection[str]) -> list[tuple[str, ...]]:
    """Group Gaussian parameters that share factors, so long as no two in a group are multiplied."""
    groups: list[list[str]] = []
    for name in graph.ordered(names):
        group = next((g for g in groups if not any(multiplied(graph, name, other) for other in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(name)
    return [part for group in groups for part in components(graph, group)]


def _rules(
    graph: Graph, conjugacy: Conjugacy, posteriors: Collection[str], guarded: Collection[str]
) -> tuple[Rule, ...]:
    """Means come before spreads, which makes the pair an exact maximisation."""
    shared = [name for name, variable in graph.variables.items() if variable.shared]
    gradient = _by_gradient(graph, conjugacy, posteriors, guarded)
    for name in (name for name in shared if name in posteriors):
        conjugate = conjugacy.conjugates.get(name)
        if name in gradient or graph[name].mask is not None or (conjugate and not conjugate.has_posterior):
            raise DeclarationError(
                f"{name!r} has no posterior in closed form: that needs a conjugate prior and children, no mask=, and a "
                "covariance or precision rather than a Cholesky factor. Leave it out of fd.posterior to learn its mode."
            )
    coupled = conjugacy.gaussian.intersection(shared) - conjugacy.elementwise - gradient
    rules = [Rule(group, "regression") for group in _regressions(graph, coupled.difference(posteriors))]
    rules += [Rule(group, "regression", True) for group in _regressions(graph, coupled.intersection(posteriors))]
    for factor in graph.factors:
        if (
            len(uncertain := [rule.names for rule in rules if rule.posterior and factor.scope.intersection(rule.names)])
            > 1
        ):
            raise DeclarationError(
                f"{uncertain} are multiplied in {factor.name!r}. Name only one of them in fd.posterior."
            )
    closed = sorted(
        (n for n in shared if n not in coupled and n not in gradient), key=lambda n: n not in conjugacy.gaussian
    )
    means = [Rule((name,), "conjugate", name in posteriors) for name in closed if name in conjugacy.gaussian]
    others = [Rule((name,), "conjugate", name in posteriors) for name in closed if name not in conjugacy.gaussian]
    return (*rules, *means, *([Rule(graph.ordered(gradient), "gradient")] if gradient else []), *others)
