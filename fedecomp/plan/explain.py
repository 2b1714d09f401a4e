"""A plan in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fedecomp.graph import current, is_lagged, lagged
from fedecomp.plan.blocks import Block, is_temporal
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
    graph, method = plan.graph, plan.method(name)
    block, unit, rule = plan.block_of.get(name), plan.unit_of.get(name), plan.rule_of.get(name)
    if block is not None and unit is None:
        chained = any(step.chain and name in step.names for step in block.steps)
        text = "Viterbi" if chained and block.point else "forward-backward" if chained else "enumeration"
        return text + ", odd and even steps in turn" * block.alternating + " where missing" * graph[name].is_data
    if method == "gradient":
        return "Optax L-BFGS steps" if rule else "gradient steps for each sample"
    if method == "quadrature":
        return "Gaussian factor, quadrature"
    if not method:
        return ""
    estimate = "posterior" if (rule.posterior if rule else plan.has_entropy(name)) else "mode"
    if method == "conjugate":
        return f"closed form, {plan.conjugates[name].name} {estimate}"
    return (
        f"closed form, {'Kalman smoother' if unit and is_temporal(graph, unit.names) else 'linear solve'}, {estimate}"
    )


def _node(plan: Plan, name: str) -> Node:
    graph, variable = plan.graph, plan.graph.declared[name]
    factors = [factor for factor in graph.factors if factor.variable.source == name]
    parents = graph.ordered(parent for factor in factors for parent in factor.parents)
    sources = (lagged(graph[p].source) if is_lagged(p) else graph[current(p)].source for p in parents)
    return Node(
        name,
        variable.role,
        variable.shape,
        variable.plates,
        " then ".join(dict.fromkeys(factor.distribution for factor in factors)),
        tuple(dict.fromkeys(sources)),
        _update(plan, variable.copies()[0].name),
        sum(map(plan.cells, factors)) or variable.size,
    )


def _block(plan: Plan, block: Block) -> str:
    def conditional(names: Sequence[str], given: Sequence[str]) -> str:
        return f"q({', '.join(names)}{' | ' * bool(given)}{', '.join(given)})"

    parts = [conditional([name], step.conditions(name)) for step in reversed(block.steps) for name in step.names]
    parts += [conditional(unit.names, unit.given) for unit in block.units]
    cost = block.cost + sum(
        sum(plan.graph[n].size for n in u.names) ** (2 if u.method == "gaussian" else 1) for u in block.units
    )
    return f"  {' '.join(parts)}, cost {cost:,}"


def explain(plan: Plan) -> Explanation:
    graph = plan.graph
    nodes = tuple(_node(plan, name) for name in graph.declared)
    rows = [("variable", "role", "shape", "plates", "factor", "update", "cost")]
    for node in nodes:
        variable = graph.declared[node.name]
        role = node.role + ", per sample" * variable.per_sample + f", {variable.states} states" * bool(variable.states)
        factor = node.distribution and f"{node.distribution}({', '.join(node.parents)})"
        rows.append((node.name, role, str(node.shape), " ".join(node.plates), factor, node.update, f"{node.cost:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [graph.name, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    lines.append(f"Q = {plan.q}" + " (chosen automatically)" * plan.automatic)
    lines += [_block(plan, block) for block in plan.blocks]
    lines.append("Blocks are updated in this order, and each conditional is one entropy term.")
    lines.append("A cost counts table cells for each element of the plates.")
    result = Explanation("\n".join(lines))
    result.variables = nodes
    result.blocks = tuple(
        dict.fromkeys(tuple(dict.fromkeys(graph[n].source for n in block.names)) for block in plan.blocks)
    )
    return result
