"""Settling one schema and one scale for data that is never seen whole: a stream, or the shares of several processes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.schema import Schema, common_lengths
from fedecomp.api.vocabularies import Role, decide_categories, draft_graph, roles_in, source_to_fit
from fedecomp.data import Dataset, Seen, Stream
from fedecomp.execution.processes import Team
from fedecomp.language import Declaration


def for_each_part(X: Any, function: Callable[[Any], Any]) -> Iterable[Any]:
    return X.map(function) if isinstance(X, Stream) else [function(X)]


def _first(X: Any, function: Callable[[Any], Any]) -> Any:
    return next(iter(for_each_part(X, function)))


def settle_in_parts(declaration: Declaration, X: Any, team: Team) -> Schema:
    """The categories of the whole are the union of the parts'."""

    def local() -> dict[str, Any]:
        roles = _first(X, lambda part: roles_in(draft_graph(declaration, source_to_fit(declaration, part), {}), {}))
        names = [name for name in roles if name not in declaration.categories]

        def shown(part: Any) -> dict[str, Seen]:
            source = source_to_fit(declaration, part)
            for name in names:
                if roles[name].sized and source.seen(name).kind == "fractions":
                    source.size(name)  # Raises the error that names the value.
            return {name: source.seen(name) for name in names}

        return {"roles": roles, "seen": _together(for_each_part(X, shown)) if names else {}}

    shares = team.gather(local)
    # A given is a number for every process if it is one for any.
    common = [name for name in shares[0]["roles"] if all(name in share["roles"] for share in shares)]
    roles = {name: Role(*shares[0]["roles"][name]) for name in common}
    categories = decide_categories(declaration, roles, _together(share["seen"] for share in shares))
    return team.together(lambda: _first(X, lambda part: Schema.settle(declaration, part, categories=categories)[0]))


def _together(parts: Iterable[Mapping[str, Sequence[Any]]]) -> dict[str, Seen]:
    """By input, what these parts show. One that has come from another process holds lists."""
    by_name = defaultdict(list)
    for part in parts:
        for name, (values, kind) in part.items():
            by_name[name].append(Seen(tuple(values), kind))
    return {name: Seen.merged(found) for name, found in by_name.items()}


class Survey(NamedTuple):
    """What a fit needs to know of its samples before it starts.

    `moments` holds each real input's count, mean and variance.
    """

    missing: Mapping[str, int]
    lengths: Mapping[str, int]
    moments: Mapping[str, Sequence[Any]]

    @classmethod
    def of(cls, schema: Schema, data: Dataset, weights: np.ndarray | None) -> Survey:
        real = [spec.name for spec in schema.inputs if spec.kind == "real"]
        moments = {name: [np.asarray(x).tolist() for x in data.moments(name, weights)] for name in real}
        return cls({name: int(level) for name, level in data.missing.items()}, common_lengths(data), moments)

    @classmethod
    def merged(cls, surveys: Iterable[Sequence[Any]]) -> Survey:
        parts = [cls(*survey) for survey in surveys]
        missing = {name: max(part.missing[name] for part in parts) for name in parts[0].missing}
        lengths = {
            plate: n for plate, n in parts[0].lengths.items() if all(part.lengths.get(plate) == n for part in parts)
        }
        moments = {}
        for name in parts[0].moments:
            counts, means, variances = np.moveaxis(np.array([part.moments[name] for part in parts], np.float64), 1, 0)
            shares = counts / np.maximum(counts.sum(0), 1e-300)
            # Measured from the largest part's mean, so that a constant channel's variance is exactly zero.
            anchor = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
            offset = (shares * (means - anchor)).sum(0)
            variance = (shares * (variances + (means - anchor - offset) ** 2)).sum(0)
            moments[name] = [np.asarray(x).tolist() for x in (counts.sum(0), anchor + offset, variance)]
        return cls(missing, lengths, moments)
