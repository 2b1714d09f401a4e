"""Checking a user's Q against the graph, and choosing one when there is none.

The automatic Q is one exact factor over each connected set of latents, if that is cheap. Otherwise it starts from a
factor for each latent, and joins neighbours for as long as the result stays cheap.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fedecomp import language
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Graph, Variable, current, is_lagged
from fedecomp.language import MeanField
from fedecomp.plan.blocks import BlockPlan, Request
from fedecomp.plan.neighbours import components, factors_of, is_temporal, members

# A joint factor is cheap up to this many cells for each element, or up to this multiple of its variables' own.
_CHEAP_CELLS = 2**15
_CHEAP_MULTIPLE = 4
# One over all of a large network may have this many for each variable. Cutting it would save few, and add many sweeps.
_EXACT_CELLS_EACH = 2**9
# Each try at joining costs an elimination. So a large model tries several pairs at once, one more for this many names.
_NAMES_PER_STRIDE = 32


class Resolved(NamedTuple):
    """Q's blocks over each sample's variables, and the parameters that get a posterior."""

    blocks: list[BlockPlan]
    posteriors: set[str]


def hidden_names(graph: Graph) -> list[str]:
    """Everything that Q covers for each sample. A discrete observed parent is hidden wherever it is missing."""

    def is_discrete_parent(variable: Variable) -> bool:
        return variable.enumerated and not variable.counts and bool(graph.children(variable.name))

    return [
        name
        for name, variable in graph.variables.items()
        if variable.role == "latent"
        or variable.per_sample
        or (variable.role == "observed" and is_discrete_parent(variable))
    ]


def _latents(graph: Graph) -> list[str]:
    return [name for name in hidden_names(graph) if graph[name].role != "param"]


def _exact_or_none(request: Request, names: Sequence[str]) -> BlockPlan | None:
    try:
        return request.block(names, "joint")
    except (DeclarationError, LimitError):
        return None


def _join_greedily(request: Request, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Start from one exact factor for each variable, and join neighbours while that stays cheap."""
    graph = request.graph
    alone = {name: block.cost for name in names if (block := _exact_or_none(request, [name]))}

    @functools.cache
    def is_cheap(group: tuple[str, ...], cells: int = _CHEAP_CELLS) -> bool:
        block = _exact_or_none(request, group)
        limit = max(cells, _CHEAP_MULTIPLE * sum(alone[name] for name in group))
        return block is not None and block.cost <= limit

    if is_cheap(tuple(alone), max(_CHEAP_CELLS, _EXACT_CELLS_EACH * len(alone))):
        return components(graph, alone)
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in alone}
    pairs, stride = _neighbour_pairs(graph, alone), 1
    while pairs := [(a, b) for a, b in pairs if group_of[a] is not group_of[b]]:
        joined = _joined(graph, group_of, pairs[:stride])
        if all(map(is_cheap, joined)):
            group_of.update({name: group for group in joined for name in group})
            stride = min(2 * stride, 1 + len(names) // _NAMES_PER_STRIDE)
        elif stride > 1:
            stride //= 2
        else:
            del pairs[0]
    return list(dict.fromkeys(group_of.values()))


def _joined(
    graph: Graph, group_of: Mapping[str, tuple[str, ...]], pairs: Sequence[tuple[str, str]]
) -> list[tuple[str, ...]]:
    """The groups that these pairs make of those that they touch."""
    groups: list[set[str]] = []
    for a, b in pairs:
        touched = [group for group in groups if a in group or b in group]
        groups = [group for group in groups if group not in touched]
        groups.append({*group_of[a], *group_of[b]}.union(*touched))
    return list(map(graph.ordered, groups))


def _neighbour_pairs(graph: Graph, names: Collection[str]) -> list[tuple[str, str]]:
    """Variables that follow each other in some factor. Pairs of latents come before those with observed variables."""
    scopes = [graph.ordered(map(current, members(factor, names))) for factor in factors_of(graph, names)]
    pairs = dict.fromkeys(pair for scope in scopes for pair in itertools.pairwise(scope))
    return sorted(pairs, key=lambda pair: sum(graph[name].is_data for name in pair))


def automatic_q(request: Request) -> MeanField:
    """The most exact Q that is cheap."""
    graph, blocks = request.graph, []
    for part in components(graph, _latents(graph)):
        for group in _join_greedily(request, part):
            blocks.append(language.chain(*group) if is_temporal(graph, group) else language.joint(*group))
    return language.mean_field(*blocks)


def _expand(graph: Graph, block: language.Block, taken: set[str]) -> list[str]:
    """The variables that a block names, with the copies of discrete latents spelled out. They are added to `taken`."""
    if block.kind == "posterior":
        allowed = [name for name, variable in graph.variables.items() if variable.role == "param"]
    else:
        allowed = _latents(graph)
    names = []
    for name in block.names:
        found = [other for other in allowed if name in (other, graph[other].source)]
        if not found:
            raise _unknown_name(graph, block, name, allowed)
        if taken.intersection(found):
            raise DeclarationError(f"Q names {name!r} twice. Each variable belongs to one block.")
        taken.update(found)
        names += found
    return names


def _unknown_name(graph: Graph, block: language.Block, name: str, allowed: Sequence[str]) -> DeclarationError:
    what = "parameters" if block.kind == "posterior" else "latents"
    sources = list(dict.fromkeys(graph[other].source for other in allowed))
    message = f"Q's block {block} names {name!r}, which is not one of the model's {what}: {sources}."
    if what == "latents" and name in graph.declared:
        message += " A posterior over a parameter is fd.posterior."
    return DeclarationError(message)


def _exact_blocks(request: Request, block: language.Block, names: Sequence[str]) -> list[BlockPlan]:
    """A declared joint factor, as one block for each connected part of it."""
    graph = request.graph
    has_chain = any(factor.step or any(map(is_lagged, factor.parents)) for factor in factors_of(graph, names))
    if block.kind == "chain" and not has_chain:
        raise DeclarationError(f"Q's block {block} has no chain. Declare one with then=, or use fd.joint.")
    try:
        return [request.block(group, "joint") for group in components(graph, names)]
    except (DeclarationError, LimitError) as error:
        chains = [language.chain(n) for n in names if is_temporal(graph, [n]) and _exact_or_none(request, [n])]
        shown = ", ".join(f"fd.{chain}" for chain in chains[:4])
        if len(chains) > 4:
            shown += ", ..."
        raise type(error)(
            f"Q's block {block} cannot be built. {error} Use q=fd.mean_field({shown}), or leave q out to get the "
            "most exact Q that is cheap."
        ) from None


def resolve_q(request: Request, q: MeanField) -> Resolved:
    """A latent that Q does not name gets a block of its own, and such a per-sample parameter is a point estimate."""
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
    return Resolved(blocks, posteriors)
