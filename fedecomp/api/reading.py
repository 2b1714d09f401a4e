"""The first step of a fit: from the user's `X` to a schema and checked batches.

Data in memory is a stream of one batch. It differs only in that it is kept, so that it is read once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fedecomp.api.schema import KnownSizes, Schema, plan_for
from fedecomp.api.vocabularies import Role, decide_categories, draft_graph, roles_in, source_to_fit
from fedecomp.data import Categories, Dataset, Input, Seen, Source, Stream, count_samples, take_samples
from fedecomp.errors import DataError
from fedecomp.execution.processes import Team
from fedecomp.graph import Graph, Variable, trace
from fedecomp.language import Declaration

Result = TypeVar("Result")

_ALONE = Team()


def map_batches(X: Any, function: Callable[[Any], Result]) -> Iterator[Result]:
    """Apply a function to each batch of a stream, or to all of an `X` that is in memory."""
    return X.map(function) if isinstance(X, Stream) else iter([function(X)])


class EncodedStream:
    """The batches of a stream, encoded anew on each pass.

    Attributes:
        sizes: The number of samples in each batch, once a first pass has ended. Later passes must give the same.
        elements: The number of elements in all of them.
    """

    def __init__(self, schema: Schema, stream: Stream) -> None:
        self._schema, self._stream = schema, stream
        self.sizes: list[int] = []
        self.elements = 0.0

    def __iter__(self) -> Iterator[Dataset]:
        if self.sizes:
            yield from Stream(self._unchanged_batches).map(self._schema.encode)
            return
        sizes, elements = [], 0.0
        for data in self._stream.map(self._schema.encode):
            sizes.append(len(data))
            elements += data.sample_lengths().sum()
            yield data
        self.sizes, self.elements = sizes, elements

    def take(self, positions: np.ndarray) -> Iterator[Dataset]:
        """The samples at these sorted positions in the whole stream, batch by batch."""
        starts = np.cumsum([0, *self.sizes])
        by_batch = np.split(positions, np.searchsorted(positions, starts[1:-1]))
        for batch, wanted, start in zip(self._unchanged_batches(), by_batch, starts, strict=False):
            if len(wanted):
                yield self._schema.encode(take_samples(batch, wanted - start))

    def _unchanged_batches(self) -> Iterator[Any]:
        for number, (batch, size) in enumerate(itertools.zip_longest(self._stream, self.sizes)):
            if batch is None or count_samples(batch) != size:
                raise DataError(
                    f"The batches changed between passes, from batch {number} on. They must come the same each time."
                )
            yield batch


# Checked samples that can be passed over many times. The list has one batch.
Batches = list[Dataset] | EncodedStream


def read(
    declaration: Declaration,
    X: Any,
    team: Team = _ALONE,
    sizes: Mapping[str, int] | None = None,
    allow_new_categories: bool = True,
) -> tuple[Schema, Batches]:
    """The schema that `X` gives a model, and `X` as that schema reads it. All of a team's processes get one schema.

    Args:
        sizes: Sizes that are known, whatever the data says.
        allow_new_categories: Whether a category that `X` does not show will count as missing, or be an error.
    """
    sources = _Sources(declaration, X)
    schema = _settle(sources, team, sizes or {})
    if not allow_new_categories:
        schema = replace(schema, inputs=tuple(replace(spec, inferred=False) for spec in schema.inputs))
    if isinstance(X, Stream):
        return schema, EncodedStream(schema, X)
    return schema, [team.together(lambda: schema.encode_source(sources.in_memory))]


def read_with(schema: Schema, X: Any, team: Team) -> Batches:
    """`X` as a schema reads it that is already settled."""
    return EncodedStream(schema, X) if isinstance(X, Stream) else [team.together(lambda: schema.encode(X))]


class _Sources:
    """Each batch of `X` as a `Source`, which answers the body's questions about sizes and categories."""

    def __init__(self, declaration: Declaration, X: Any) -> None:
        self.declaration, self._X = declaration, X

    @cached_property
    def in_memory(self) -> Source:
        return source_to_fit(self.declaration, self._X)

    def map(self, function: Callable[[Source], Result]) -> Iterator[Result]:
        if isinstance(self._X, Stream):
            return self._X.map(lambda batch: function(source_to_fit(self.declaration, batch)))
        return iter([function(self.in_memory)])

    def first(self, function: Callable[[Source], Result]) -> Result:
        return next(self.map(function))


def _settle(sources: _Sources, team: Team, sizes: Mapping[str, int]) -> Schema:
    """Trace a draft on the first batch, and take the categories from all batches of all processes."""
    declaration = sources.declaration
    draft = sources.first(lambda source: draft_graph(declaration, source, sizes))
    draft_roles = roles_in(draft, sizes)
    categories = _categories(sources, team, draft_roles)

    def settle(source: Source) -> Schema:
        source.decided = categories
        known = KnownSizes(sizes, source=source)
        graph, roles = draft, draft_roles
        if any(known.size(name) != size for name, size in draft.sizes.items() if source.shows_categories(name)):
            graph = trace(declaration, known)
            roles = roles_in(graph, sizes)
        plan = plan_for(graph, declaration.q)
        variables = [variable for variable in graph.declared.values() if variable.is_data]
        inputs = tuple(settle_input(graph, source, variable, roles.get(variable.name)) for variable in variables)
        return Schema(declaration, plan, inputs)

    return team.together(lambda: sources.first(settle))


def _categories(sources: _Sources, team: Team, roles: Mapping[str, Role]) -> dict[str, Categories]:
    """The categories of the whole data, which are the union of those of its batches and processes."""
    undeclared = [name for name in roles if name not in sources.declaration.categories]

    def seen_in(source: Source) -> dict[str, Seen]:
        for name in undeclared:
            if roles[name].sized and not roles[name].table and source.seen(name).kind == "fractions":
                source.size(name)  # Raises the error that names the value.
        return {name: source.seen(name) for name in undeclared}

    shares = team.gather(lambda: {"roles": roles, "seen": _merged(sources.map(seen_in)) if undeclared else {}})
    # A given input is a real number for every process if it is one for any.
    common = [name for name in shares[0]["roles"] if all(name in share["roles"] for share in shares)]
    common_roles = {name: Role(*shares[0]["roles"][name]) for name in common}
    return decide_categories(sources.declaration, common_roles, _merged(share["seen"] for share in shares))


def _merged(parts: Iterable[Mapping[str, Sequence[Any]]]) -> dict[str, Seen]:
    """By input, the values that these parts show together. A `Seen` from another process has become a list."""
    by_input = defaultdict(list)
    for part in parts:
        for name, (values, kind) in part.items():
            by_input[name].append(Seen(tuple(values), kind))
    return {name: Seen.merged(seen) for name, seen in by_input.items()}


def settle_input(graph: Graph, source: Source, variable: Variable, role: Role | None = None) -> Input:
    """How a variable's values are to be read, from now on."""
    name, size = variable.name, variable.states
    if variable.integer and role is not None and role.table and source.has_labels(name):
        # A given that is one index among others, as in table[team, 0], has no states, yet its values are labels.
        size = role.table
    if size:
        kind = "category"
    elif variable.integer:
        kind = "integer"
    else:
        kind = "real"
    may_be_missing = variable.role == "observed" and (variable.enumerated or not graph.children(name))
    return source.settle(
        name, plates=variable.plates, kind=kind, size=size, sized_by_data=name in graph.sizes, optional=may_be_missing
    )
