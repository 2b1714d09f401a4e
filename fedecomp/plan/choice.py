"""Checking a user's Q against the graph, and choosing one when there is none."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fedecomp import language
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Graph, current, is_lagged
from fedecomp.language import MeanField
from fedecomp.plan.blocks import BlockPlan, Request
from fedecomp.plan.neighbours import components, factors_of, is_temporal

# The automatic Q joins latents while their tables stay under this many cells for each element.
_CHEAP = 2**15


def hidden_names(graph: Graph) -> list[str]:
    """Everything that Q covers for each sample. A discrete observed parent is hidden wherever it is missing."""
    return [
        name
        for name, v in graph.variables.items()
        if v.role == "latent"
        or v.per_sample
        or (v.role == "observed" and v.enumerated and not v.counts and graph.children(name))
    ]


def _exact_or_none(request: Request, names: Sequence[str]) -> BlockPlan | None:
    try:
        return request.block(names, "joint")
    except (DeclarationError, LimitError):
        return None


def _join_greedily(request: Request, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Start from one exact factor for each variable, and join neighbours while that stays cheap."""
    graph = request.graph
    alone = {name: block.cost for name in names if (block := _exact_or_none(request, [name]))}

    def cheap(group: Sequence[str]) -> bool:
        block = _exact_or_none(request, group)
        return block is not None and block.cost <= max(_CHEAP, 4 * sum(alone[name] for name in group))

    if cheap(list(alone)):
        return components(graph, alone)
    groups: dict[str, tuple[str, ...]] = {name: (name,) for name in alone}
    scopes = [graph.ordered(set(map(current, f.scope)).intersection(alone)) for f in factors_of(graph, alone)]
    pairs = dict.fromkeys((a, b) for scope in scopes for a, b in itertools.pairwise(scope))
    tried = set()
    for a, b in sorted(pairs, key=lambda pair: sum(graph[name].is_data for name in pair)):
        merged = graph.ordered(groups[a] + groups[b])
        if groups[a] != groups[b] and merged not in tried and cheap(merged):
            groups.update(dict.fromkeys(merged, merged))
        tried.add(merged)
    return list(dict.fromkeys(groups.values()))


def automatic_q(request: Request) -> MeanField:
    """The most exact Q that is cheap."""
    graph = request.graph
    latents = [name for name in hidden_names(graph) if graph[name].role != "param"]
    groups = [group for part in components(graph, latents) for group in _join_greedily(request, part)]
    kinds = [language.chain if is_temporal(graph, group) else language.joint for group in groups]
    return language.mean_field(*(kind(*group) for kind, group in zip(kinds, groups, strict=True)))


def _expand(graph: Graph, block: language.Block, taken: set[str]) -> list[str]:
    """The variables that a block names, with the copies of discrete latents spelled out."""
    if block.kind == "posterior":
        allowed, what = [name for name, v in graph.variables.items() if v.role == "param"], "parameters"
    else:
        allowed, what = [name for name in hidden_names(graph) if graph[name].role != "param"], "latents"
    names = []
    for name in block.names:
        found = [n for n in allowed if name in (n, graph[n].source)]
        if not found:
            hint = (
                " A posterior over a parameter is fd.posterior." if what == "latents" and name in graph.declared else ""
            )
            sources = list(dict.fromkeys(graph[n].source for n in allowed))
            raise DeclarationError(
                f"Q's block {block} names {name!r}, which is not one of the model's {what}: {sources}.{hint}"
            )
        if taken.intersection(found):
            raise DeclarationError(f"Q names {name!r} twice. Each variable belongs to one block.")
        taken.update(found)
        names += found
    return names


def _exact_blocks(request: Request, block: language.Block, names: Sequence[str]) -> list[BlockPlan]:
    graph = request.graph
    if block.kind == "chain" and not any(f.step or any(map(is_lagged, f.parents)) for f in factors_of(graph, names)):
        raise DeclarationError(f"Q's block {block} has no chain. Declare one with then=, or use fd.joint.")
    try:
        return [request.block(group, "joint") for group in components(graph, names)]
    except (DeclarationError, LimitError) as error:
        chains = [language.chain(n) for n in names if is_temporal(graph, [n]) and _exact_or_none(request, [n])]
        shown = ", ".join(f"fd.{chain}" for chain in chains[:4]) + (", ..." if len(chains) > 4 else "")
        raise type(error)(
            f"Q's block {block} cannot be built. {error} Use q=fd.mean_field({shown}), or leave q out to get the "
            "most exact Q that is cheap."
        ) from None


def resolve_q(request: Request, q: MeanField) -> tuple[list[BlockPlan], set[str]]:
    """Q's blocks over each sample's variables, and the parameters that get a posterior."""
    graph, taken = request.graph, set[str]()
    named = [(declared, _expand(graph, declared, taken)) for declared in q.blocks]
    blocks, points, posteriors = [], set(), set()
    for declared, names in named:
        if declared.kind == "point":
            points.update(names)
        elif declared.kind == "posterior":
            posteriors.update(names)
        elif declared.kind in ("joint", "chain"):
            blocks += _exact_blocks(request, declared, names)
        else:
            blocks.append(request.block(names, declared.kind))
    for name in posteriors:
        if graph[name].per_sample and all(factor.variable.name != name for factor in graph.touching[name]):
            raise DeclarationError(f"A posterior over the per-sample {name!r} needs a prior. Give it prior=.")
    covered = {name for block in blocks for name in block.names}
    for name in hidden_names(graph):
        if name not in covered:
            point = name in points or (graph[name].per_sample and name not in posteriors)
            blocks.append(request.block([name], "point" if point else "own"))
    return blocks, posteriors
