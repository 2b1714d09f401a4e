"""The plan of a graph under one Q: all that is decided before any number is seen.

`make_plan` reads the closed forms off the graph (`conjugacy`), covers each sample's hidden variables with blocks
(`choice`), and gives each shared parameter an update (`rules`).
"""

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
from fedecomp.plan.conjugacy import Conjugacy, is_local, regressors, spread_of
from fedecomp.plan.neighbours import few
from fedecomp.plan.rules import Rule, choose_rules, guarded_parameters

# The most cells in one factor's table.
MAX_FACTOR = 2**27


@dataclass(frozen=True, eq=False)
class Plan:
    """A graph, with its blocks and its rules.

    Attributes:
        automatic: Whether `q` was chosen here, and not declared.
        blocks: Q's blocks, in the order of a sweep.
        rules: The M-step's updates, in order.
        conjugates: The posterior family of each variable, local or shared, that has a conjugate update.
        guarded: Parameters of a prior that maximum likelihood would collapse.
        additive: The factors whose mean is a sum of selections, each with its `summands`.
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
        """By hidden variable, the outermost block that holds it."""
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
        """Whether Q covers this variable, and not as a point estimate."""
        block = self.continuous.get(name) or self.block_of.get(name)
        return block is not None and not block.point

    def is_local(self, name: str) -> bool:
        return is_local(self.graph, name)

    def regressors(self, factor: Factor) -> tuple[str, ...]:
        """The local variables that a Gaussian factor's mean is affine in. All its Gaussian latents are among them."""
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
    guarded = guarded_parameters(graph, continuous)
    rules = choose_rules(graph, conjugacy, posteriors, guarded)
    return Plan(
        graph=graph,
        q=chosen,
        automatic=q is None,
        blocks=_in_sweep_order(graph, blocks),
        rules=rules,
        conjugates=_families(conjugacy, continuous, rules),
        guarded=guarded,
        additive=additive,
    )


def _families(conjugacy: Conjugacy, continuous: Sequence[BlockPlan], rules: Sequence[Rule]) -> dict[str, Conjugate]:
    """The family of each variable that has a conjugate update. That of an elementwise Gaussian is the Normal."""
    families = {block.names[0]: block.family for block in continuous if block.family is not None}
    for rule in rules:
        if rule.method == "conjugate":
            (name,) = rule.names
            families[name] = conjugacy.conjugates.get(name, NORMAL)
    return families


def _summands(
    graph: Graph, factor: Factor, blocks: Sequence[BlockPlan], posteriors: Collection[str]
) -> tuple[str, ...]:
    """The latents of an observed Gaussian, if its mean is a sum of selections that are independent under Q."""
    if not factor.gaussian or factor.variable.role != "observed":
        return ()
    loc, spread = factor.arguments["loc"], spread_of(factor).link
    names = graph.states(loc.inputs)
    if len(names) < 2:
        return ()
    are_present_latents = all(graph[name].role == "latent" and not is_lagged(name) for name in names)
    are_independent = all(len(set(block.discrete).intersection(names)) <= 1 for block in blocks)
    has_one_spread = not graph.states(spread.inputs)
    reads_local = any(is_local(graph, name) for name in loc.inputs | spread.inputs)
    is_certain = loc.inputs.isdisjoint(posteriors)
    qualifies = are_present_latents and are_independent and has_one_spread and not reads_local and is_certain
    return names if qualifies and is_additive(loc, names) else ()


def _in_sweep_order(graph: Graph, blocks: Sequence[BlockPlan]) -> tuple[BlockPlan, ...]:
    """In the order of declaration, but the largest discrete block first: the first block's Q is never stored."""
    rank = {name: i for i, name in enumerate(graph.variables)}

    def size(block: BlockPlan) -> tuple[int, int]:
        """Plates count for more than states."""
        return max(len(graph[name].plates) for name in block.discrete), block.cost

    ordered = sorted(blocks, key=lambda block: min(rank[name] for name in block.names))
    discrete = [block for block in ordered if any(graph[name].role == "latent" for name in block.discrete)]
    if not discrete:
        return tuple(ordered)
    largest = max(discrete, key=size)
    return (largest, *(block for block in ordered if block is not largest))
