"""The second step of a fit: what it needs to know of all its samples before it starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.schema import Schema
from fedecomp.data import Dataset
from fedecomp.execution.processes import Team


class Summary(NamedTuple):
    """Facts about some samples, in types that JSON holds, since processes exchange them.

    Attributes:
        missing: The pattern of missing data, as in `Dataset.missing`.
        lengths: The plates that have one length in all the samples.
        moments: By real input, its weighted count, mean and variance, each in the shape of its own axes.
    """

    missing: Mapping[str, int]
    lengths: Mapping[str, int]
    moments: Mapping[str, Sequence[Any]]


def summarise(schema: Schema, batches: Iterable[Dataset], weights: np.ndarray | None, team: Team) -> Summary:
    """The summary of all batches of all processes. Only data in memory has `weights`."""
    shares = team.gather(lambda: _merged([_of_batch(schema, data, weights) for data in batches]))
    return _merged([Summary(*share) for share in shares])


def common_lengths(data: Dataset) -> dict[str, int]:
    """The plates that have one length in all the samples, as they were passed."""
    return {
        plate: int(lengths[0]) for plate, lengths in data.passed_lengths.items() if 0 < lengths.min() == lengths.max()
    }


def _of_batch(schema: Schema, data: Dataset, weights: np.ndarray | None) -> Summary:
    real = [spec.name for spec in schema.inputs if spec.kind == "real"]
    return Summary(
        missing={name: int(level) for name, level in data.missing.items()},
        lengths=common_lengths(data),
        moments={name: _as_lists(data.moments(name, weights)) for name in real},
    )


def _merged(parts: Sequence[Summary]) -> Summary:
    first = parts[0]
    if len(parts) == 1:
        return first
    common = [
        plate for plate in first.lengths if all(part.lengths.get(plate) == first.lengths[plate] for part in parts)
    ]
    return Summary(
        missing={name: max(part.missing[name] for part in parts) for name in first.missing},
        lengths={plate: first.lengths[plate] for plate in common},
        moments={name: _pooled([part.moments[name] for part in parts]) for name in first.moments},
    )


def _pooled(moments: Sequence[Sequence[Any]]) -> list[Any]:
    """The count, mean and variance of the whole, from those of parts with the shares p of the count.

    mean = Σ p meanᵢ, and variance = Σ p (varianceᵢ + (meanᵢ - mean)²).
    """
    counts, means, variances = np.moveaxis(np.array(moments, np.float64), 1, 0)
    shares = counts / np.maximum(counts.sum(0), 1e-300)
    # Means are measured from the largest part's, so that a constant channel's variance is exactly zero.
    origin = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
    offset = (shares * (means - origin)).sum(0)
    variance = (shares * (variances + (means - origin - offset) ** 2)).sum(0)
    return _as_lists([counts.sum(0), origin + offset, variance])


def _as_lists(arrays: Iterable[np.ndarray]) -> list[Any]:
    return [np.asarray(array).tolist() for array in arrays]
