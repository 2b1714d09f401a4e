"""The third step of a fit: laying checked batches out as the corpus that EM passes over, one for each group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.api.reading import Batches, EncodedStream
from fedecomp.data import Dataset
from fedecomp.density.network import Network
from fedecomp.errors import DataError
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.layout import Layout
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks

# What picks a group's samples, as it would in `X[group]`: indices, a mask or a slice.
Group = ArrayLike | slice

# Not taken from max_iter, so that fits which differ only in that share compiled code.
_USUAL_PASSES = 100


def checked_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray | None:
    """The weights of `count` samples, or None if none were given."""
    weights = np.broadcast_to(1.0, count) if sample_weight is None else np.array(sample_weight, np.float64)
    if weights.shape != (count,):
        raise DataError(
            f"sample_weight has the shape {weights.shape}, but X has {count} samples. Give one weight for each."
        )
    faulty = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if faulty.size:
        raise DataError(
            f"sample_weight is {weights[faulty[0]]} for sample {faulty[0]}. Weights must be finite and not negative."
        )
    if not weights.any():
        raise DataError("X has no sample with a weight above zero.")
    return None if sample_weight is None else weights


def checked_groups(groups: Sequence[Group], count: int, weights: np.ndarray | None) -> list[np.ndarray]:
    """The indices of the samples that each group picks among `count`."""
    if not groups:
        raise DataError("There are no groups. Give one array of sample indices for each fit.")
    samples, members = np.arange(count), []
    for i, group in enumerate(groups):
        indices = samples[group] if isinstance(group, slice) else np.asarray(group)
        if indices.ndim != 1:
            raise DataError(
                f"Group {i} has {indices.ndim} axes, but must be a flat array of sample indices, or a mask. "
                "For one fit for each label in y, pass [y == label for label in np.unique(y)]."
            )
        try:
            picked = samples[indices] if indices.size else samples[:0]
        except IndexError as error:
            raise DataError(f"Group {i} does not index the {count} samples of X: {error}.") from None
        if not picked.size or (weights is not None and not weights[picked].any()):
            raise DataError(f"Group {i} has no sample with a weight above zero.")
        members.append(picked)
    return members


def lay_out(network: Network, data: Dataset, weights: np.ndarray | None) -> Stacks:
    """One of many batches, whose sizes may differ."""
    return Stacks(Layout(network, data, passes=_USUAL_PASSES), weights)


def corpora(
    network: Network, batches: Batches, weights: np.ndarray | None, members: Sequence[np.ndarray] | None, team: Team
) -> Iterator[Corpus]:
    """One corpus for each group's `members`, or one for all samples.

    They are made on demand, so that only those in use keep their chunks. The groups share one layout, and with it
    their compiled code.
    """
    if isinstance(batches, EncodedStream):
        yield _streamed_corpus(network, batches, team)
        return
    (data,) = batches
    fits = (len(data),) if members is None else tuple(map(len, members))
    whole = Stacks(Layout(network, data, passes=_USUAL_PASSES, fits=fits), weights)
    if members is None:
        yield Corpus.in_memory([whole.only(np.ones(len(data), bool))], team)
        return
    for picked in members:
        times = np.bincount(picked, minlength=len(data))
        weighted = whole
        if times.max() > 1:
            weighted = Stacks(whole.layout, times * (1.0 if weights is None else weights))
        yield Corpus.in_memory([weighted.only(times > 0)], team)


def _streamed_corpus(network: Network, stream: EncodedStream, team: Team) -> Corpus:
    def parts() -> Iterator[Stacks]:
        return (lay_out(network, data, None) for data in stream)

    def pick(positions: np.ndarray) -> list[Stacks]:
        return [lay_out(network, data, None) for data in stream.take(positions)]

    count = sum(stream.sizes)
    all_samples, all_elements = team.sum(np.array([count, stream.elements], np.float64))
    return Corpus(network, parts, pick, count, stream.elements / count, (all_samples, all_elements), team)
