"""The second step of a fit: what it needs to know of all its samples before it starts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.schema import Schema
from fedecomp.data import Dataset
from fedecomp.data.moments import Fence, Moments, pooled
from fedecomp.data.profiles import Profile, fence_around, profile
from fedecomp.data.sketches import Distinct, Sketch
from fedecomp.execution.processes import Team


class Summary(NamedTuple):
    """Facts about all samples.

    Attributes:
        missing: The pattern of missing data, as in `Dataset.missing`.
        lengths: The plates that have one length in all the samples.
        profiles: By real input.
    """

    missing: Mapping[str, int]
    lengths: Mapping[str, int]
    profiles: Mapping[str, Profile]


class _Part(NamedTuple):
    """Facts about some samples, in types that JSON holds, since processes exchange them."""

    missing: Mapping[str, int]
    lengths: Mapping[str, int]
    moments: Mapping[str, Sequence[Any]]


def summarise(schema: Schema, batches: Iterable[Dataset], weights: np.ndarray | None, team: Team) -> Summary:
    """The summary of all batches of all processes. Only data in memory has `weights`.

    It takes one pass over the data, and one more each if some values are wild and if there are several processes.
    """

    def read(names: Iterable[str], sketches: Mapping[str, Sketch], fences: Mapping[str, Fence]) -> _Part:
        def of_batch(data: Dataset) -> _Part:
            moments = {name: data.moments(name, weights, sketches.get(name), fences.get(name)) for name in names}
            missing = {name: int(level) for name, level in data.missing.items()}
            return _Part(missing, common_lengths(data), {name: _as_lists(found) for name, found in moments.items()})

        shares = team.gather(lambda: _merged([of_batch(data) for data in batches]))
        return _merged([_Part(*share) for share in shares])

    sketches = {spec.name: Sketch.empty(math.prod(spec.shape)) for spec in schema.inputs if spec.kind == "real"}
    facts = read(sketches, sketches, {})
    if team.size > 1 and sketches:
        # Only now is it known where a process's elements stand among all, which decides those that a sketch keeps.
        earlier = team.gather(lambda: {name: sketch.seen for name, sketch in sketches.items()})[: team.rank]
        placed = {
            name: Sketch.empty(len(old.low), sum(seen[name] for seen in earlier)) for name, old in sketches.items()
        }
        read(placed, placed, {})
        sketches = {name: _of_all_processes(sketch, team) for name, sketch in placed.items()}
    distinct = {name: Distinct.of(sketch) for name, sketch in sketches.items()}
    whole = {name: _as_moments(lists) for name, lists in facts.moments.items()}

    fences = {name: fence for name in whole if (fence := fence_around(whole[name], sketches[name], distinct[name]))}
    fenced = dict(whole)
    if fences:
        fenced |= {name: _as_moments(lists) for name, lists in read(fences, {}, fences).moments.items()}
    profiles = {name: profile(whole[name], fenced[name], sketches[name], distinct[name]) for name in whole}
    return Summary(facts.missing, facts.lengths, profiles)


def common_lengths(data: Dataset) -> dict[str, int]:
    """The plates that have one length in all the samples, as they were passed."""
    return {
        plate: int(lengths[0]) for plate, lengths in data.passed_lengths.items() if 0 < lengths.min() == lengths.max()
    }


def _merged(parts: Sequence[_Part]) -> _Part:
    first = parts[0]
    if len(parts) == 1:
        return first
    common = [
        plate for plate in first.lengths if all(part.lengths.get(plate) == first.lengths[plate] for part in parts)
    ]
    return _Part(
        missing={name: max(part.missing[name] for part in parts) for name in first.missing},
        lengths={plate: first.lengths[plate] for plate in common},
        moments={name: _as_lists(pooled([part.moments[name] for part in parts])) for name in first.moments},
    )


def _of_all_processes(sketch: Sketch, team: Team) -> Sketch:
    merged, *others = map(Sketch.from_lists, team.gather(sketch.as_lists))
    for other in others:
        merged.merge(other)
    return merged


def _as_lists(moments: Moments) -> list[Any]:
    return [np.asarray(array).tolist() for array in moments]


def _as_moments(lists: Sequence[Any]) -> Moments:
    return Moments(*map(np.array, lists))
