"""From a granularity and `keep` to the axes that each factor's terms are split along.

Every factor has a cross-entropy, and an entropy if its variable is hidden. Each is a sum over states, plates and axes,
and a *split* says which of those are left standing. The granularity picks states, and `keep` picks plates and axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedecomp.errors import DeclarationError
from fedecomp.graph import Factor, Graph, Link, Variable, current, is_lagged, lagged
from fedecomp.plan import Plan
from fedecomp.tensors import is_plate, is_state
from fedecomp.terms.axes import Axis, Heading, Keep, Runs, plate_axis, read_keep

LEVELS = ("total", "kind", "factor", "state", "configuration")
KINDS = ("entropy", "cross_entropy")
# Operations that leave every element where it is.
_IN_PLACE = {"sqrt", "rsqrt", "pow", "integer_pow", "square", "exp", "log"}

# For one factor: a level, or the names of variables and axes to split by.
Choice = str | Sequence[str]
# Whom a choice is for: a kind and a factor's name, a factor's name, or "*" for all others.
Key = str | tuple[str, str]
# The keys are `Key`s. With that type here, a type checker would refuse a dict[str, ...].
Granularity = str | Mapping[Any, Choice]


@dataclass(frozen=True)
class Split:
    """One factor's entropy or cross-entropy, split along `axes`. Splits with the same `heading` are added up.

    Attributes:
        level: One of `LEVELS`. At "kind" the factor is left out of the heading, and at "total" the kind too.
        place: For one copy of a discrete latent, its index along each kept axis.
    """

    kind: str
    factor: Factor
    axes: tuple[Axis, ...]
    level: str
    place: tuple[tuple[str, int], ...]

    @property
    def heading(self) -> Heading:
        return Heading(
            kind="total" if self.level == "total" else self.kind,
            factor=None if self.level in ("total", "kind") else self.factor.name,
            sizes=tuple((axis.label, axis.size) for axis in self.axes),
            place=self.place,
        )


def resolve(plan: Plan, granularity: Granularity, keep: Keep, lengths: Mapping[str, int]) -> tuple[Split, ...]:
    """Entropies first, then cross-entropies, each in the order of declaration. `lengths` are the fit's plates'."""
    factors = [factor for factor in plan.graph.factors if not factor.variable.shared]
    choices = _read_granularity(granularity, list(dict.fromkeys(factor.name for factor in factors)))
    runs = read_keep(plan.graph, keep)
    splits = []
    by_key: dict[Key, list[_Splitter]] = {key: [] for key in choices}
    for kind, factor in itertools.product(KINDS, factors):
        if kind == "entropy" and not plan.has_entropy(factor.variable.name):
            continue
        keys: list[Key] = [(kind, factor.name), factor.name, "*"]
        key = next(key for key in keys if key in choices)
        splitter = _Splitter(plan, kind, factor, runs, lengths)
        splits.append(splitter.split(choices[key]))
        by_key[key].append(splitter)
    for key, choice in choices.items():
        if not isinstance(choice, str):
            _check_names(key, choice, by_key[key])
    return tuple(splits)


def _read_granularity(granularity: Granularity, factors: list[str]) -> dict[Key, Choice]:
    choices: dict[Key, Choice] = dict(granularity) if isinstance(granularity, Mapping) else {"*": granularity}
    keys = ["*", *factors, *itertools.product(KINDS, factors)]
    for key, choice in choices.items():
        if key not in keys:
            raise DeclarationError(f"The granularity names {key!r}, which is not a factor. The factors are {factors}.")
        is_level = isinstance(choice, str) and choice in LEVELS
        is_names = isinstance(choice, tuple | list) and all(isinstance(name, str) for name in choice)
        if not is_level and not (is_names and isinstance(granularity, Mapping)):
            raise DeclarationError(
                f"A granularity is one of {LEVELS}, or a dict from factors to these or to tuples of variables and "
                f"axes; got {choice!r}."
            )
    return {"*": "factor", **choices}


def _check_names(key: Key, names: Sequence[str], splitters: Sequence[_Splitter]) -> None:
    """Each name must split at least one of the terms that the key is for, if any of them can be split."""
    offered = dict.fromkeys(label for splitter in splitters for label in splitter.labels())
    for name in names:
        if offered and not any(splitter.splits_by(name) for splitter in splitters):
            raise DeclarationError(f"The factor {key!r} cannot be split by {name!r}. It has {list(offered)}.")


class _Splitter:
    """The axes that one factor's term of one kind can be split along.

    Attributes:
        states: By name, the discrete variables that the term is a sum over.
        selected: The variable's own axes that a discrete latent selects along. They go by that latent's name.
    """

    def __init__(self, plan: Plan, kind: str, factor: Factor, runs: Runs, lengths: Mapping[str, int]) -> None:
        self.plan, self.graph, self.kind, self.factor = plan, plan.graph, kind, factor
        self.variable, self.runs, self.lengths = factor.variable, runs, lengths
        self.states = {name: Axis(self._label(name), name, self.graph[name].states) for name in self._state_names()}
        self.selected = []
        for axis, latent in sorted(_selected_axes(self.graph, self.variable).items()):
            dim = self.variable.dims[axis]
            if dim in factor.batch_dims and latent not in self.states:
                self.selected.append(Axis(self.graph[latent].source, dim, self.variable.shape[axis]))

    def _state_names(self) -> tuple[str, ...]:
        """A cross-entropy runs over the variable's parents in P, and a discrete entropy over its conditions in Q."""
        name = self.variable.name
        if not self.variable.states:
            return self.graph.states(self.factor.parents)
        if self.kind == "cross_entropy":
            return self.graph.ordered([*self.graph.states(self.factor.parents), name])
        step = next(step for step in self.plan.block_of[name].steps if name in step.names)
        conditions = step.conditions(name)
        if self.factor.step == "first":
            conditions = tuple(other for other in conditions if not is_lagged(other))
        return self.graph.ordered([*conditions, name])

    def _label(self, name: str) -> str:
        """The variable's own states go by its declared name, so that the terms of its copies add up."""
        if current(name) != self.variable.name:
            return name
        return lagged(self.variable.source) if is_lagged(name) else self.variable.source

    def split(self, choice: Choice) -> Split:
        if isinstance(choice, str):
            level, names = choice, tuple[str, ...]()
            chosen = self._by_level(level)
        else:
            level, names = "factor", tuple(choice)
            chosen = [axis for name in names if (axis := self._named(name))]
        kept = [axis for name in self.runs if (axis := self._kept(name))]
        by_dim: dict[str, Axis] = {}
        for axis in chosen + kept:
            by_dim.setdefault(axis.dim, axis)
        if any(map(is_state, by_dim)):
            self.plan.check_joint_table(self.factor, "split by states", 'Give it the granularity "factor".')
        place = tuple((axis, i) for axis, i in self._position().items() if axis in self.runs or axis in names)
        return Split(self.kind, self.factor, tuple(by_dim.values()), level, place)

    def splits_by(self, name: str) -> bool:
        return self._named(name) is not None or name in self._position()

    def labels(self) -> list[str]:
        """What the term can be split by, for a message."""
        states = [axis.label for axis in self._by_level("configuration")]
        return [*states, *self.variable.plates, *(dim.removeprefix("#") for dim in self.factor.batch_dims)]

    def _by_level(self, level: str) -> list[Axis]:
        """At "state", one variable splits the term: the factor's own, or else its only latent parent."""
        if level == "configuration":
            return [*self.states.values(), *self.selected]
        if level != "state":
            return []
        variable = self.variable
        latents = [axis for name, axis in self.states.items() if self.graph[name].role == "latent"]
        if variable.states and (variable.role == "latent" or self.kind == "entropy" or not latents):
            return [self.states[variable.name]]
        if len(latents) == 1:
            return latents + self.selected
        return self.selected

    def _kept(self, name: str) -> Axis | None:
        """The plate or own axis of this name, if the term has one."""
        runs, dim = self.runs.get(name), "#" + name
        if name in self.variable.plates:
            return plate_axis(self.graph, name, runs, self.lengths)
        if dim in self.factor.batch_dims:
            return Axis(name, dim, runs or self.factor.batch_dims[dim], pooled=runs is not None)
        return None

    def _named(self, name: str) -> Axis | None:
        for axis in self._by_level("configuration"):
            if axis.label == name:
                return axis
        return self._kept(name)

    def _position(self) -> dict[str, int]:
        """For one copy of a discrete latent, its index along each declared axis, or its run if that is pooled."""
        if not self.variable.copy:
            return {}
        declared = self.graph.declared[self.variable.source]
        copy = zip(declared.axes, self.variable.copy, declared.shape, strict=True)
        return {axis: index * (self.runs.get(axis) or size) // size for axis, index, size in copy}


def _selected_axes(graph: Graph, variable: Variable) -> dict[int, str]:
    """By own axis of a variable, the discrete latent that selects along it in some child, as z does in mean[z]."""
    found = {}
    links = [link for factor in graph.children(variable.name) for link in factor.links]
    for link in links:
        for op, index_names in link.lookups:
            if not _is_whole(link, op.inputs[0], variable):
                continue
            for axis, name in index_names.items():
                if not is_plate(name) and graph[name].role == "latent":
                    found[axis] = current(name)
    return found


def _is_whole(link: Link, node: int, variable: Variable) -> bool:
    """Whether a node of the link's program is the variable, or an elementwise function of it."""
    program = link.program
    if program.shapes[node] != variable.shape:
        return False
    while node in program.producers and program.producers[node].name in _IN_PLACE:
        node = program.producers[node].inputs[0]
    return program.inputs.get(node) == variable.name
