"""Which variables share a factor."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from fedecomp.graph import Factor, Graph, current, is_lagged

_SHOWN = 6


def factors_of(graph: Graph, names: Iterable[str]) -> list[Factor]:
    """The factors that any of these variables stands in."""
    return list(dict.fromkeys(factor for name in names for factor in graph.touching[name]))


def members(factor: Factor, names: Collection[str]) -> list[str]:
    """The factor's variables, at either step, that are among `names`."""
    return [name for name in factor.scope if current(name) in names]


def components(graph: Graph, names: Iterable[str]) -> list[tuple[str, ...]]:
    """Split variables into groups that share no factor."""
    group_of = {name: {name} for name in names}
    for factor in factors_of(graph, group_of):
        groups = [group_of[current(name)] for name in members(factor, group_of)]
        largest = max(groups, key=len)
        for group in groups:
            if group is not largest:
                largest |= group
                group_of.update(dict.fromkeys(group, largest))
    leaders = map(min, {id(group): group for group in group_of.values()}.values())
    return [graph.ordered(group_of[name]) for name in graph.ordered(leaders)]


def is_temporal(graph: Graph, names: Collection[str]) -> bool:
    """Whether some factor joins two steps of these variables."""
    return any(len(set(map(is_lagged, members(factor, names)))) == 2 for factor in factors_of(graph, names))


def few(names: Sequence[str]) -> str:
    """The first names, for a message."""
    shown = ", ".join(map(repr, names[:_SHOWN]))
    return f"{shown} and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown
