"""Settling one schema and one scale for data that is never seen whole: a stream, or the shares of several processes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.schema import Schema, common_lengths
from fedecomp.data import Dataset, Source, Stream
from fedecomp.language import Declaration
from fedecomp.learning.processes import Team


def for_each_part(X: Any, function: Callable[[Any], Any]) -> Iterable[Any]:
    return X.map(function) if isinstance(X, Stream) else [function(X)]


def _first(X: Any, function: Callable[[Any], Any]) -> Any:
    return next(iter(for_each_part(X, function)))


def settle_in_parts(declaration: Declaration, X: Any, team: Team) -> Schema:
    """The categories of the whole are the union of the parts'."""

    def local() -> list[dict[str, Any]]:
        draft = _first(X, lambda part: Schema.settle(declaration, part)[0])
        inferred = [spec for spec in draft.inputs if spec.inferred]

        def categories(part: Any) -> dict[str, Any]:
            source = Source(part, declaration.data, declaration.categories)
            found = (source.settle(spec.name, plates=spec.plates, kind=spec.kind) for spec in inferred)
            return {spec.name: (spec.size, spec.labels) for spec in found}

        return list(for_each_part(X, categories)) if inferred else []

    parts = [part for found in team.gather(local) for part in found]
    sizes, labels = {}, {}
    for name in parts[0] if parts else ():
        sizes[name] = max(part[name][0] for part in parts)
        if orders := list(dict.fromkeys(tuple(part[name][1]) for part in parts if part[name][1])):
            labels[name] = orders[0] if len(orders) == 1 else tuple(sorted(set().union(*orders)))
            sizes[name] = len(labels[name])
    informed = replace(declaration, categories={**declaration.categories, **labels})
    schema = team.together(lambda: _first(X, lambda part: Schema.settle(informed, part, sizes)[0]))
    inputs = tuple(replace(spec, inferred=spec.inferred or spec.name in labels) for spec in schema.inputs)
    return replace(schema, declaration=declaration, inputs=inputs)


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
