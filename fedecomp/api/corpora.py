"""Reading the user's X into the corpus of each fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedecomp.api.schema import Schema, network_for
from fedecomp.api.surveys import Survey, settle_in_parts
from fedecomp.data import Dataset, Stream, count_samples, take_samples
from fedecomp.density.network import Network
from fedecomp.errors import DataError
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.layout import Layout
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks
from fedecomp.language import Declaration
from fedecomp.learning.options import Options

# Not taken from max_iter, so that fits which differ only in that share compiled code.
_USUAL_PASSES = 100


def checked_weights(sample_weight: Any, count: int) -> np.ndarray | None:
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


def _checked_groups(groups: Sequence[Any], count: int, weights: np.ndarray | None) -> list[np.ndarray]:
    """The samples that each group picks, as `X[group]` would."""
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


def lay_out(network: Network, data: Dataset, weights: np.ndarray | None, groups: int = 1) -> Stacks:
    return Stacks(Layout(network, data, groups=groups, passes=_USUAL_PASSES), weights)


def _in_memory(
    declaration: Declaration, X: Any, groups: Sequence[Any] | None, options: Options, team: Team, schema: Schema | None
) -> tuple[Schema, Survey, Iterator[Corpus]]:
    if schema is None and team.size == 1:
        schema, data = Schema.settle(declaration, X)
    else:
        schema = schema or settle_in_parts(declaration, X, team)
        data = team.together(lambda: schema.encode(X))
    weights = team.together(lambda: checked_weights(options.sample_weight, len(data)))
    members = None if groups is None else team.together(lambda: _checked_groups(groups, len(data), weights))
    survey = Survey.merged(team.gather(lambda: Survey.of(schema, data, weights)))
    network = network_for(schema.plan, survey.missing, options.dtype)
    whole = lay_out(network, data, weights, 1 if members is None else len(members))

    def corpus(picked: np.ndarray | None) -> Corpus:
        if picked is None:
            return Corpus.in_memory([whole.only(np.ones(len(data), bool))], team)
        times = np.bincount(picked, minlength=len(data))
        weighted = whole
        if times.max() > 1:
            weighted = Stacks(whole.layout, times * (1.0 if weights is None else weights))
        return Corpus.in_memory([weighted.only(times > 0)], team)

    return schema, survey, map(corpus, members or [None])


def _streamed(schema: Schema, stream: Stream, options: Options, team: Team) -> tuple[Schema, Survey, Iterator[Corpus]]:
    sizes, elements = [], []

    def survey_batch(batch: Any) -> Survey:
        data = schema.encode(batch)
        sizes.append(len(data))
        elements.append(data.sample_lengths().sum())
        return Survey.of(schema, data, None)

    survey = Survey.merged(team.gather(lambda: Survey.merged(stream.map(survey_batch))))
    network, starts = network_for(schema.plan, survey.missing, options.dtype), np.cumsum([0, *sizes])

    def again() -> Iterator[Any]:
        for i, (batch, size) in enumerate(itertools.zip_longest(stream, sizes)):
            if batch is None or count_samples(batch) != size:
                raise DataError(
                    f"The batches changed between passes, from batch {i} on. They must come the same each time."
                )
            yield batch

    def parts() -> Iterator[Stacks]:
        return (lay_out(network, data, None) for data in Stream(again).map(schema.encode))

    def pick(positions: np.ndarray) -> list[Stacks]:
        wanted = zip(again(), np.split(positions, np.searchsorted(positions, starts[1:-1])), starts, strict=False)
        taken = (take_samples(batch, rows - start) for batch, rows, start in wanted if len(rows))
        return [lay_out(network, schema.encode(batch), None) for batch in taken]

    samples, total = team.sum(np.array([sum(sizes), sum(elements)], np.float64))
    return (
        schema,
        survey,
        iter([Corpus(network, parts, pick, sum(sizes), sum(elements) / sum(sizes), (samples, total), team)]),
    )


def read_corpora(
    declaration: Declaration,
    X: Any,
    groups: Sequence[Any] | None,
    options: Options,
    team: Team,
    schema: Schema | None = None,
) -> tuple[Schema, Survey, Iterator[Corpus]]:
    """One corpus for each group. They are made on demand, so that only those in use keep their chunks.

    Without a `schema`, X settles one.
    """
    if not isinstance(X, Stream):
        schema, survey, corpora = _in_memory(declaration, X, groups, options, team, schema)
    elif groups is None and options.sample_weight is None:
        schema, survey, corpora = _streamed(schema or settle_in_parts(declaration, X, team), X, options, team)
    else:
        raise DataError(
            "Batches take no sample_weight, groups or labels. Use a memory map, or fit each class on its own batches."
        )
    return replace(schema, lengths=survey.lengths), survey, corpora
