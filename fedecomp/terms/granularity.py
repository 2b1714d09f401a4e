"""From a granularity and `keep` to the axes that each factor's terms are split along."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedecomp.errors import DeclarationError
from fedecomp.graph import Factor, Graph, Variable, current, is_lagged, lagged
from fedecomp.plan import Plan
from fedecomp.tensors import is_plate, is_state
from fedecomp.terms.axes import Axis, plate_axis, read_keep

LEVELS = ("total", "kind", "factor", "state", "configuration")
KINDS = ("entropy", "cross_entropy")
# Operations that leave every element where it is.
_IN_PLACE = {"sqrt", "rsqrt", "pow", "integer_pow", "square", "exp", "log"}


@dataclass(frozen=True)
class Split:
    """One factor's entropy or cross-entropy, split along `axes`. Splits with the same `heading` are added up.

    Attributes:
        place: For one copy of a discrete latent, its index along each kept axis.
    """

    kind: str
    factor: Factor
    axes: tuple[Axis, ...]
    level: str
    place: tuple[tuple[str, int], ...]

    @property
    def heading(self) -> tuple[Any, ...]:
        kind = "total" if self.level == "total" else self.kind
        name = None if self.level in ("total", "kind") else self.factor.name
        return kind, name, self.place, tuple((axis.label, axis.size) for axis in self.axes)


def _selected_axes(graph: Graph, variable: Variable) -> dict[int, str]:
    """The variable's own axes that a discrete latent selects along."""
    found: dict[int, str] = {}
    for link in (link for factor in graph.children(variable.name) for link in factor.links):
        for op, axes in link.lookups:
            table = op.inputs[0]
            while table in link.program.producers and link.program.producers[table].name in _IN_PLACE:
                table = link.program.producers[table].inputs[0]
            if link.program.inputs.get(table) == variable.name and link.program.shapes[op.inputs[0]] == variable.shape:
                found |= {axis: current(n) for axis, n in axes.items() if not is_plate(n) and graph[n].role == "latent"}
    return found


class _Factor:
    """The axes that one factor's terms of one kind can be split along."""

    def __init__(self, plan: Plan, kind: str, factor: Factor, lengths: Mapping[str, int]) -> None:
        self.plan, self.graph, self.kind, self.factor, self.lengths = plan, plan.graph, kind, factor, lengths
        self.variable = variable = factor.variable
        self.own = [variable.name] if variable.states else []
        names = [*self.graph.states(factor.parents), *self.own]
        if kind == "entropy" and variable.states:
            step = next(step for step in plan.block_of[variable.name].steps if variable.name in step.names)
            names = [
                *(n for n in step.conditions(variable.name) if factor.step != "first" or not is_lagged(n)),
                variable.name,
            ]
        self.states = {
            name: Axis(self._label(name), name, self.graph[name].states) for name in self.graph.ordered(names)
        }
        self.selected = [
            Axis(self.graph[name].source, variable.dims[axis], variable.shape[axis])
            for axis, name in sorted(_selected_axes(self.graph, variable).items())
            if variable.dims[axis] in factor.batch_dims and name not in self.states
        ]

    def _label(self, name: str) -> str:
        source = self.variable.source
        return name if current(name) != self.variable.name else lagged(source) if is_lagged(name) else source

    def by_level(self, level: str) -> list[Axis]:
        if level == "configuration":
            return [*self.states.values(), *self.selected]
        if level != "state":
            return []
        parents = [name for name in self.states if self.graph[name].role == "latent"]
        if self.own and (self.variable.role == "latent" or self.kind == "entropy" or not parents):
            return [self.states[self.variable.name]]
        return [self.states[name] for name in parents if len(parents) == 1] + self.selected

    def kept(self, name: str, runs: int | None) -> Axis | None:
        if name in self.variable.plates:
            return plate_axis(self.graph, name, runs, self.lengths)
        size = self.factor.batch_dims.get("#" + name)
        return None if size is None else Axis(name, "#" + name, runs or size, runs is not None)

    def named(self, name: str, keep: Mapping[str, int | None]) -> Axis | None:
        return next((a for a in self.by_level("configuration") if a.label == name), None) or self.kept(
            name, keep.get(name)
        )

    def split(self, choice: Any, keep: Mapping[str, int | None], used: set[Any]) -> Split:
        names = () if isinstance(choice, str) else choice
        chosen = self.by_level(choice) if isinstance(choice, str) else [self.named(name, keep) for name in names]
        axes: dict[str, Axis] = {}
        for axis in filter(None, [*chosen, *(self.kept(name, runs) for name, runs in keep.items())]):
            axes.setdefault(axis.dim, axis)
        if any(map(is_state, axes)):
            self.plan.check_joint_table(self.factor, "split by states", 'Give it the granularity "factor".')
        declared = self.graph.declared[self.variable.source]
        copies = zip(declared.axes, self.variable.copy, declared.shape, strict=False)
        place = tuple((a, i * (keep.get(a) or n) // n) for a, i, n in copies if a in keep or a in names)
        used.update(name for name, axis in zip(names, chosen, strict=False) if axis or name in dict(place))
        return Split(
            self.kind, self.factor, tuple(axes.values()), choice if isinstance(choice, str) else "factor", place
        )


def _choices(granularity: Any, names: Sequence[str]) -> dict[Any, Any]:
    choices = dict(granularity) if isinstance(granularity, Mapping) else {"*": granularity}
    for key, choice in choices.items():
        if key != "*" and key not in names and key not in [(kind, name) for kind in KINDS for name in names]:
            raise DeclarationError(
                f"The granularity names {key!r}, which is not a factor. The factors are {list(names)}."
            )
        is_names = isinstance(choice, tuple | list) and all(isinstance(name, str) for name in choice)
        if not (is_names and isinstance(granularity, Mapping)) and not (isinstance(choice, str) and choice in LEVELS):
            raise DeclarationError(
                f"A granularity is one of {LEVELS}, or a dict from factors to these or to tuples of variables and "
                f"axes; got {choice!r}."
            )
    return {"*": "factor"} | choices


def resolve(plan: Plan, granularity: Any, keep: Any, lengths: Mapping[str, int]) -> tuple[Split, ...]:
    """Entropies first, then cross-entropies, each in the order of declaration. `lengths` are the fit's plates'."""
    factors = [factor for factor in plan.graph.factors if not factor.variable.shared]
    choices, runs = _choices(granularity, list(dict.fromkeys(f.name for f in factors))), read_keep(plan.graph, keep)
    used: dict[Any, set[str]] = {key: set() for key in choices}
    offered: dict[Any, dict[str, None]] = {key: {} for key in choices}
    splits = []
    for kind, factor in ((kind, factor) for kind in KINDS for factor in factors):
        if kind == "cross_entropy" or plan.has_entropy(factor.variable.name):
            key = next(key for key in ((kind, factor.name), factor.name, "*") if key in choices)
            found = _Factor(plan, kind, factor, lengths)
            splits.append(found.split(choices[key], runs, used[key]))
            labels = [axis.label for axis in found.by_level("configuration")]
            offered[key] |= dict.fromkeys([*labels, *factor.variable.plates, *(dim[1:] for dim in factor.batch_dims)])
    for key, choice in choices.items():
        for name in () if isinstance(choice, str) or not offered[key] else set(choice) - used[key]:
            raise DeclarationError(f"The factor {key!r} cannot be split by {name!r}. It has {list(offered[key])}.")
    return tuple(splits)
