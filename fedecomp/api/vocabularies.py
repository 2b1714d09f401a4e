"""Settling the categories of a model's inputs, which takes both the data and the traced model.

The body asks for sizes while it is traced, and only the trace shows which inputs share their categories. So a first
trace, the draft, takes each input on its own. If the categories then come out otherwise, the body is traced again.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedecomp.data import Categories, Seen, Source
from fedecomp.data.inputs import Label
from fedecomp.data.labels import declared_labels, number_of, show
from fedecomp.errors import DataError, DeclarationError
from fedecomp.graph import Graph, parameter_shapes, trace
from fedecomp.graph.uses import uses_of_inputs
from fedecomp.language import Declaration


@dataclass
class _Questions:
    """Notes the sizes that a body asks for."""

    asked: set[str] = field(default_factory=set)

    def size(self, name: str) -> int:
        self.asked.add(name)
        return 3

    def is_whole(self, name: str) -> bool:
        return True


def source_to_fit(declaration: Declaration, X: Any) -> Source:
    """`X`, before the model has been traced. An axis may vary between samples unless the body asks for its size."""

    def varies(axis: str) -> bool:
        questions = _Questions()
        parameter_shapes(declaration, questions)
        return axis not in questions.asked

    return Source(X, declaration.data, declaration.categories, varies)


@dataclass
class _Guesses:
    """Answers for the draft. `counted` holds the numbers of categories that came from the data."""

    declaration: Declaration
    source: Source
    known: Mapping[str, int]
    counted: dict[str, int] = field(default_factory=dict)

    def size(self, name: str) -> int:
        if name in self.known:
            return self.known[name]
        try:
            if not self.source.shows_categories(name):
                return self.source.size(name)
            self.counted[name] = self.source.seen(name).as_labels().size or self.source.size(name)
        except KeyError:
            raise self._no_such_size(name) from None
        except DataError as error:
            if self.source.names is None and not self.declaration.data:
                raise DataError(
                    f"fd.size({name!r}) counts the categories of X, as data= names no such axis. For the length of an "
                    f'axis, name it, as in fd.model(data={{"x": "{name}"}}). {error}'
                ) from None
            raise
        return self.counted[name]

    def is_whole(self, name: str) -> bool:
        return self.source.is_labelled(name)

    def _no_such_size(self, name: str) -> ValueError:
        axes = list(dict.fromkeys(axis for found in self.declaration.data.values() for axis in found.names))
        inputs = self.source.names or []
        by_spelling = {other.strip().casefold(): other for other in (*inputs, *self.declaration.data, *axes)}
        close = [by_spelling[match] for match in difflib.get_close_matches(str(name).casefold(), by_spelling, 1)]
        if close and close[0] not in (*axes, *self.declaration.data):
            return self.source.no_such_input(name)
        fix = f"Did you mean {close[0]!r}?" if close else "Name the axis in fd.model(data=...), or add the input to X."
        return DeclarationError(
            f"fd.size({name!r}) names neither an axis in data= (it has {axes}) nor an input of X "
            f"(it has {show(inputs or list(self.declaration.data))}). {fix}"
        )


def draft_graph(declaration: Declaration, source: Source, known: Mapping[str, int]) -> Graph:
    """The model's graph, with a first guess at each number of categories that `known` does not give."""
    guesses = _Guesses(declaration, source, known)
    try:
        graph = trace(declaration, guesses)
    except (ValueError, TypeError) as error:
        # Inputs that share a table may show different numbers of categories, so that one does not fit the other's.
        if isinstance(error, DataError) or len(set(guesses.counted.values())) < 2:
            raise
        equal = dict.fromkeys(guesses.counted, max(guesses.counted.values()))
        with suppress(ValueError, TypeError):
            return trace(declaration, _Guesses(declaration, source, {**known, **equal}))
        raise
    inputs = [name for name, variable in graph.declared.items() if variable.is_data]
    strays = [name for name in guesses.counted if name not in inputs]
    if source.names is None and strays:
        raise DeclarationError(
            f"fd.size({strays[0]!r}) names neither an axis in data= nor an input of the model, which reads "
            f"{show(inputs)}. For the number of categories, ask for fd.size({inputs[0]!r})."
        )
    return graph


class Role(NamedTuple):
    """What the draft says of one input's categories, in types that JSON holds.

    Attributes:
        shared: What it picks from. Inputs that have one of these in common share their categories.
        nominal: Whether its values may be renumbered.
        sized: Whether the body asks for its number of categories.
        table: That number if it is known already, or else the length of the shortest table that it picks from.
    """

    shared: Sequence[str]
    nominal: bool
    sized: bool
    table: int


def roles_in(graph: Graph, known: Mapping[str, int]) -> dict[str, Role]:
    """The role of each input that has categories, or may have. Counts have theirs as columns."""
    candidates = {
        name: variable
        for name, variable in graph.declared.items()
        if variable.is_data and not variable.counts and (variable.states or variable.integer or name in graph.sizes)
    }
    uses = uses_of_inputs(graph) if candidates else {}
    roles = {}
    for name, variable in candidates.items():
        use, sized = uses[name], name in graph.sizes
        table = known.get(name, 0) if sized else min(use.lengths, default=variable.states)
        nominal = use.nominal and bool(variable.states or variable.integer)
        roles[name] = Role(sorted(use.shared), nominal, sized, table)
    return roles


def _groups(roles: Mapping[str, Role]) -> list[list[str]]:
    """The inputs, joined wherever two pick from the same thing."""
    groups: list[tuple[set[str], set[str]]] = []
    for name, role in roles.items():
        names, shared = {name}, set(role.shared)
        apart = []
        for other_names, other_shared in groups:
            if other_shared.isdisjoint(role.shared):
                apart.append((other_names, other_shared))
            else:
                names |= other_names
                shared |= other_shared
        groups = [*apart, (names, shared)]
    return [sorted(names) for names, _ in groups]


def decide_categories(
    declaration: Declaration, roles: Mapping[str, Role], seen: Mapping[str, Seen]
) -> dict[str, Categories]:
    """The categories of each input. `seen` holds what the whole data shows of those that declare none."""
    decided = {}
    for names in _groups(roles):
        declared = [name for name in names if name in declaration.categories]
        if declared:
            labels = declared_labels(declared[0], declaration.categories[declared[0]])
            categories = Categories(len(labels), labels, declared=True)
        else:
            categories = _inferred({name: roles[name] for name in names}, seen)
        decided.update({name: categories for name in names if name not in declared})
    return decided


def _inferred(roles: Mapping[str, Role], seen: Mapping[str, Seen]) -> Categories:
    """The categories that these inputs share."""
    _refuse_codes_beside_words({name: seen[name] for name in roles})
    merged = Seen.merged(seen[name] for name in roles)
    sized = [role for role in roles.values() if role.sized]
    table = max(role.table for role in sized) if sized else min(role.table for role in roles.values())
    # Beside 0, a number beyond a table of fixed length is more likely a slip than a label.
    all_positive = merged.kind == "numbers" and (not merged.values or int(merged.values[0]) > 0)
    nominal = all(role.nominal for role in roles.values()) and (bool(sized) or all_positive)
    for name, role in roles.items():
        if not role.nominal:
            _refuse_renumbering(name, merged)
    categories = merged.as_labels(table) if nominal else merged.as_codes()
    if len(roles) > 1 and categories.labels is not None and 0 < table < categories.size:
        raise DataError(
            f"The inputs {show(list(roles))} pick from one table, so they share their categories. Together they have "
            f"{categories.size}, {show(categories.labels)}, but the table has {table}. Size it with "
            f"fd.size({next(iter(roles))!r}), or correct the labels."
        )
    return categories


def _refuse_renumbering(name: str, seen: Seen) -> None:
    """The body computes with this input, and would see the codes of a categorical column in place of its numbers."""
    numbers = seen.kind == "stated" and not any(isinstance(label, str) for label in seen.values)
    if numbers and seen.values != tuple(range(len(seen.values))):
        raise DataError(
            f"Input {name!r} is a categorical column of the numbers {show(seen.values)}, and the model computes with "
            "it. Pass plain numbers to use their values, or list them in fd.model(categories=...) to use their codes."
        )


def _refuse_codes_beside_words(seen: Mapping[str, Seen]) -> None:
    codes = [name for name, found in seen.items() if found.kind == "numbers" and found.values]
    words = [name for name, found in seen.items() if found.values and not any(map(_is_number, found.values))]
    if codes and words:
        raise DataError(
            f"The inputs {words[0]!r} and {codes[0]!r} pick from one table, but the first holds labels such as "
            f"{seen[words[0]].values[0]!r} and the second numbers. Give both as labels, or list the labels in "
            "fd.model(categories=...), in the order of the numbers."
        )


def _is_number(label: Label) -> bool:
    return abs(number_of(label)) < float("inf")
