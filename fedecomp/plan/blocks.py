"""Building one block of Q, or saying why it cannot be built."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Factor, Graph, current, is_additive, is_lagged, lagged
from fedecomp.plan.conjugacy import Conjugacy, is_local, spread_of
from fedecomp.plan.elimination import Step, eliminate

MAX_TABLE = 2**24
MAX_GAUSSIAN = 4096


@dataclass(frozen=True)
class Unit:
    """Continuous local variables that are updated together.

    Attributes:
        method: "conjugate", "gaussian" (a linear solve or Kalman smoother), "quadrature" or "gradient".
        given: The discrete variables of the same block that this factor of Q is conditioned on.
        factorised: For "gaussian", each plate element and copy has its own factor.
    """

    names: tuple[str, ...]
    method: str
    point: bool = False
    factorised: bool = False
    given: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    """A connected factor of Q.

    Attributes:
        steps: The elimination of its discrete variables.
        alternating: One discrete variable, factorised along its own chain: odd and even steps take turns.
    """

    steps: tuple[Step, ...] = ()
    units: tuple[Unit, ...] = ()
    point: bool = False
    alternating: bool = False

    @property
    def discrete(self) -> tuple[str, ...]:
        return tuple(name for step in reversed(self.steps) for name in step.names)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.discrete, *(name for unit in self.units for name in unit.names))

    @property
    def cost(self) -> int:
        return sum(step.cost for step in self.steps)


def factors_of(graph: Graph, names: Iterable[str]) -> list[Factor]:
    return list(dict.fromkeys(factor for name in names for factor in graph.touching[name]))


def members(factor: Factor, names: Collection[str]) -> list[str]:
    """The factor's variables, at either step, that are among `names`."""
    return [name for name in factor.scope if current(name) in names]


def components(graph: Graph, names: Iterable[str]) -> list[tuple[str, ...]]:
    """Split variables into groups that share no factor."""
    groups = {name: {name} for name in names}
    for factor in factors_of(graph, groups):
        merged = set().union(*(groups[current(name)] for name in members(factor, groups)))
        groups.update(dict.fromkeys(merged, merged))
    return list(
        dict.fromkeys(graph.ordered(groups[name]) for name in graph.ordered(groups) if name == min(groups[name]))
    )


def is_temporal(graph: Graph, names: Collection[str]) -> bool:
    """Whether some factor joins two steps of these variables."""
    return any(len(set(map(is_lagged, members(factor, names)))) == 2 for factor in factors_of(graph, names))


def exact_block(graph: Graph, conjugacy: Conjugacy, names: Sequence[str], point: bool = False) -> Block:
    """One exact factor over connected latents: the continuous given the discrete, and those by elimination."""
    discrete = {name for name in names if graph[name].states}
    units = tuple(_unit(graph, conjugacy, group, discrete) for group in components(graph, set(names) - discrete))
    scopes = [members(factor, discrete) for factor in factors_of(graph, discrete)]
    block = Block(eliminate(graph, graph.ordered(discrete), [*scopes, *(unit.given for unit in units)]), units, point)
    largest = max(block.steps, key=lambda step: step.cost, default=None)
    if largest is not None and largest.cost > MAX_TABLE:
        raise LimitError(
            f"An exact factor over {few(names)} needs a table of {largest.cost:,} cells for each element; the limit "
            f"is {MAX_TABLE:,}."
        )
    return block


def own_block(graph: Graph, conjugacy: Conjugacy, name: str, point: bool) -> Block:
    """A factor for each plate element and copy of one variable."""
    variable = graph[name]
    if variable.states and (point or not is_temporal(graph, [name])):
        return exact_block(graph, conjugacy, [name], point)
    if variable.states:
        return Block((Step((name,), (), False, variable.states**2),), alternating=True)
    conjugate = conjugacy.conjugates.get(name)
    if name in conjugacy.elementwise or (conjugate and (point or conjugate.has_posterior)):
        return Block(units=(Unit((name,), "conjugate", point),))
    if name in conjugacy.gaussian:
        _check_levels(graph, [name])
        single = variable.size == 1 or (variable.event_dims == len(variable.shape))
        return Block(units=(Unit((name,), "gaussian", point, not single or is_temporal(graph, [name])),))
    if variable.support is None:
        raise DeclarationError(
            f"The range of the latent {name!r} depends on other variables. Declare a latent with a constant range, "
            "and shift or scale it where it is used."
        )
    return Block(units=(Unit((name,), "gradient" if point else "quadrature", point),))


def summands(graph: Graph, factor: Factor, blocks: Sequence[Block], posteriors: Collection[str]) -> tuple[str, ...]:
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


def few(names: Sequence[str]) -> str:
    """The first names, for a message."""
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _unit(graph: Graph, conjugacy: Conjugacy, names: Sequence[str], discrete: set[str]) -> Unit:
    conjugate = conjugacy.conjugates.get(names[0])
    if len(names) == 1 and (names[0] in conjugacy.elementwise or (conjugate and conjugate.has_posterior)):
        method = "conjugate"
    elif conjugacy.gaussian.issuperset(names):
        method = "gaussian"
        _check_levels(graph, names)
    else:
        raise DeclarationError(
            f"There is no exact factor over {few(names)}: it is neither Gaussian nor one conjugate variable."
        )
    factors = factors_of(graph, names)
    given = graph.ordered(name for factor in factors for name in members(factor, discrete))
    for name in names:
        plates = set(graph[name].plates)
        if any(lagged(name) in factor.parents for factor in factors):
            plates.discard(graph[name].plates[-1])
        for other in given:
            if not set(graph[other].plates) <= plates:
                raise DeclarationError(
                    f"{name!r} depends on {current(other)!r} at every element of the plate "
                    f"{graph[other].plates[-1]!r}, "
                    f"so an exact factor over both needs {graph[other].states} ** length cells."
                )
    return Unit(tuple(names), method, given=given)


def _check_levels(graph: Graph, names: Sequence[str]) -> None:
    """Gaussian variables are solved plate by plate, so their plates must form a tree, with chains at its root."""
    levels: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        levels.setdefault(graph[name].plates, []).append(name)
    for plates, level in levels.items():
        if (size := sum(graph[name].size for name in level)) > MAX_GAUSSIAN:
            raise LimitError(f"A Gaussian factor over {few(level)} has {size} dimensions; the limit is {MAX_GAUSSIAN}.")
        if is_temporal(graph, level) and any(set(outer) < set(plates) for outer in levels):
            raise DeclarationError(
                f"The Gaussian chain {few(level)} cannot share a factor with a Gaussian of an enclosing plate."
            )
    for factor in factors_of(graph, names):
        nested = sorted((graph[name].plates for name in members(factor, names)), key=len)
        if any(inner[: len(outer)] != outer for outer, inner in itertools.pairwise(nested)):
            raise DeclarationError(f"{few(names)} stand in plates that cross, so they have no exact factor.")
