"""A plan in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fedecomp.graph import is_lagged, lagged
from fedecomp.plan.blocks import BlockPlan
from fedecomp.plan.planning import Plan


@dataclass(frozen=True)
class Node:
    """One declared variable. `cost` counts the cells of its tables, for each element of its plates."""

    name: str
    role: str
    shape: tuple[int, ...]
    plates: tuple[str, ...]
    distribution: str
    parents: tuple[str, ...]
    update: str
    cost: int


class Explanation(str):
    """The text of `model.explain`, which also holds its facts."""

    variables: tuple[Node, ...]
    blocks: tuple[tuple[str, ...], ...]

    def __repr__(self) -> str:
        return str(self)


def _update(plan: Plan, name: str) -> str:
    if block := plan.continuous.get(name) or plan.block_of.get(name):
        text = block.describe(plan.graph, name)
        return f"{text} where missing" if plan.graph[name].is_data else text
    if (rule := plan.rule_of.get(name)) is None:
        return ""
    if rule.method == "gradient":
        return "quasi-Newton steps"
    estimate = "posterior" if rule.posterior else "mode"
    if rule.method == "conjugate":
        return f"closed form, {plan.conjugates[name].name} {estimate}"
    return f"closed form, linear solve, {estimate}"


def _node(plan: Plan, name: str) -> Node:
    graph, variable = plan.graph, plan.graph.declared[name]
    factors = [factor for factor in graph.factors if factor.variable.source == name]
    parents = graph.ordered(parent for factor in factors for parent in factor.parents)
    sources = (lagged(graph[p].source) if is_lagged(p) else graph[p].source for p in parents)
    return Node(
        name=name,
        role=variable.role,
        shape=variable.shape,
        plates=variable.plates,
        distribution=" then ".join(dict.fromkeys(factor.distribution for factor in factors)),
        parents=tuple(dict.fromkeys(sources)),
        update=_update(plan, variable.copies()[0].name),
        cost=sum(map(plan.cells, factors)) or variable.size,
    )


def _conditional(names: Sequence[str], given: Sequence[str]) -> str:
    condition = f" | {', '.join(given)}" if given else ""
    return f"q({', '.join(names)}{condition})"


def _block(plan: Plan, block: BlockPlan) -> str:
    parts = [_conditional([name], step.conditions(name)) for step in reversed(block.steps) for name in step.names]
    parts += [_conditional(inner.names, inner.given) for inner in block.continuous]
    cost = block.cost + sum(inner.cells(plan.graph) for inner in block.continuous)
    return f"  {' '.join(parts)}, cost {cost:,}"


def _row(plan: Plan, node: Node) -> tuple[str, ...]:
    variable, role = plan.graph.declared[node.name], node.role
    if variable.per_sample:
        role += ", per sample"
    if variable.states:
        role += f", {variable.states} states"
    factor = f"{node.distribution}({', '.join(node.parents)})" if node.distribution else ""
    return node.name, role, str(node.shape), " ".join(node.plates), factor, node.update, f"{node.cost:,}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _declared_names(plan: Plan, block: BlockPlan) -> tuple[str, ...]:
    return tuple(dict.fromkeys(plan.graph[name].source for name in block.names))


def explain(plan: Plan) -> Explanation:
    nodes = tuple(_node(plan, name) for name in plan.graph.declared)
    header = ("variable", "role", "shape", "plates", "factor", "update", "cost")
    lines = [
        plan.graph.name,
        *_aligned([header, *(_row(plan, node) for node in nodes)]),
        f"Q = {plan.q} (chosen automatically)" if plan.automatic else f"Q = {plan.q}",
        *(_block(plan, block) for block in plan.blocks),
        "Blocks are updated in this order, and each conditional is one entropy term.",
        "A cost counts table cells for each element of the plates.",
    ]
    result = Explanation("\n".join(lines))
    result.variables = nodes
    result.blocks = tuple(dict.fromkeys(_declared_names(plan, block) for block in plan.blocks))
    return result
