"""From the user's data and options to the state of a fit, in four steps: read, summarise, lay out, run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedecomp.api.checkpoints import Checkpoint, checkpoint_path, refusal, stored_schema
from fedecomp.api.corpora import Group, checked_groups, checked_weights, corpora, lay_out
from fedecomp.api.inits import given_starts
from fedecomp.api.reading import EncodedStream, read, read_with
from fedecomp.api.schema import Schema, network_for
from fedecomp.api.state import FitState
from fedecomp.api.summaries import Summary, summarise
from fedecomp.data import Dataset, Stream
from fedecomp.errors import DataError
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.groups import side_by_side
from fedecomp.execution.processes import Team
from fedecomp.language import Declaration
from fedecomp.learning import restarts
from fedecomp.learning.em import Trainer
from fedecomp.learning.initialise.measuring import data_scales
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.options import Options, generator
from fedecomp.learning.restarts import Progress
from fedecomp.learning.run import Run
from fedecomp.learning.states import dead_states
from fedecomp.learning.stepwise import stepwise
from fedecomp.settings import engine_settings


class _Prepared(NamedTuple):
    """`X`, read and summarised, as one corpus for each group. If it comes in batches, there is no `data`."""

    schema: Schema
    summary: Summary
    by_group: Iterator[Corpus]
    data: Dataset | None


def fit_groups(declaration: Declaration, X: Any, groups: Sequence[Group] | None, options: Options) -> list[FitState]:
    """One fit for each group of samples, or with no groups one for all."""
    with engine_settings():
        team = Team.of(options.distributed)
        with team.sharing_errors():
            if options.checkpoint is None:
                prepared = _prepare(declaration, X, groups, options, team)
            else:
                prepared = _prepare_to_resume(declaration, X, groups, options, team)
            states = _run(prepared, groups, options)
    if options.tol > 0 and options.max_iter != 0:
        _warn_if_late(states, groups is not None)
        _warn_of_dead_states(states, groups is not None, options)
    return states


def _warn_if_late(states: Sequence[FitState], in_groups: bool) -> None:
    late = [len(state.run.history) for state in states if state.run.stop_reason == "max_iter"]
    if late:
        from sklearn.exceptions import ConvergenceWarning  # Importing it takes longer than a small fit.

        which = f" for {len(late)} of {len(states)} groups" if in_groups else ""
        message = f"{states[0].schema.declaration.name} did not converge in {late[0]} steps{which}."
        warnings.warn(f"{message} Raise max_iter or tol.", ConvergenceWarning, stacklevel=5)


def _warn_of_dead_states(states: Sequence[FitState], in_groups: bool, options: Options) -> None:
    """Only where `init` is the likely cause. Elsewhere the search has tried to use them, or they are pruned."""
    plan = states[0].schema.plan
    if not options.init or any(rule.posterior for rule in plan.rules):
        return
    for group, state in enumerate(states):
        for name, dead in dead_states(state.network, state.run.statistics).items():
            warnings.warn(
                f"No data uses the states {dead} of {name!r}{f' in group {group}' if in_groups else ''}. "
                "Start them nearer to the data, leave them out of init, or declare fewer states.",
                UserWarning,
                stacklevel=5,
            )
            return


def _prepare(
    declaration: Declaration,
    X: Any,
    groups: Sequence[Group] | None,
    options: Options,
    team: Team,
    schema: Schema | None = None,
) -> _Prepared:
    """Read `X`, summarise it, and lay it out for each group. Without a `schema`, `X` settles one."""
    if isinstance(X, Stream) and (groups is not None or options.sample_weight is not None):
        raise DataError(
            "Batches take no sample_weight, groups or labels. Use a memory map, or fit each class on its own batches."
        )
    if schema is None:
        schema, batches = read(declaration, X, team)
    else:
        batches = read_with(schema, X, team)

    data = weights = members = None
    if not isinstance(batches, EncodedStream):
        data = batches[0]
        count = len(data)
        weights = team.together(lambda: checked_weights(options.sample_weight, count))
        if groups is not None:
            members = team.together(lambda: checked_groups(groups, count, weights))
    summary = summarise(schema, batches, weights, team)

    network = network_for(schema.plan, summary.missing, options.dtype)
    by_group = corpora(network, batches, weights, members, team)
    return _Prepared(replace(schema, lengths=summary.lengths), summary, by_group, data)


def _prepare_to_resume(
    declaration: Declaration, X: Any, groups: Sequence[Group] | None, options: Options, team: Team
) -> _Prepared:
    """A fit that resumes reads `X` with the sizes and categories that it had."""
    path = checkpoint_path(options, None if groups is None else 0, team)
    schema = stored_schema(declaration, path, team)
    if schema is None:
        return _prepare(declaration, X, groups, options, team)
    try:
        with team.sharing_errors():
            return _prepare(declaration, X, groups, options, team, schema)
    except DataError as error:
        raise refusal(path, f"it was written with other data. {error}") from error


def _run(prepared: _Prepared, groups: Sequence[Group] | None, options: Options) -> list[FitState]:
    """Run EM on each group's corpus."""
    schema, summary, by_group, data = prepared
    count = 1 if groups is None else len(groups)
    inits = options.init if isinstance(options.init, Sequence) else [options.init] * count
    if len(inits) != count:
        raise ValueError(f"init is a list of {len(inits)} starts, but there are {count} groups. Give one for each.")
    scales = data_scales(schema.plan, summary.profiles)
    starts = [given_starts(schema.plan, init, options.fixed, data) for init in inits]
    seeds = generator(options.random_state).integers(2**63, size=count).tolist()

    def state_of(run: Run) -> FitState:
        return FitState(schema, run, options.accuracy, np.dtype(options.dtype))

    def fit(group: int, corpus: Corpus) -> Run:
        trainer = Trainer(corpus, scales, options, count)
        if options.checkpoint is None:
            return restarts.fit(trainer, starts[group], Progress(seeds[group]))
        path = checkpoint_path(options, None if groups is None else group, corpus.team)
        checkpoint = Checkpoint(path, schema.declaration, state_of, trainer, starts[group])
        progress = checkpoint.resume(seeds[group])
        with checkpoint.reporting() as report:
            return restarts.fit(trainer, starts[group], progress, report)

    return [state_of(run) for run in side_by_side(fit, by_group, allowed=options.checkpoint is None)]


def fit_first_batch(declaration: Declaration, X: Any, options: Options, decay: float) -> FitState:
    """Find a start on a first batch, and take one step of stepwise EM from it."""
    (start,) = fit_groups(declaration, X, None, replace(options, max_iter=0, sweeps=1))
    nothing_seen = replace(start.run, extent=(0.0, 0.0))
    return fit_batch(replace(start, run=nothing_seen), X, options, decay)


def fit_batch(state: FitState, X: Any, options: Options, decay: float) -> FitState:
    """One step of stepwise EM."""
    if not 0.5 < decay <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1; got {decay!r}.")
    schema, run = state.schema, state.run
    with engine_settings():
        team = Team.of(options.distributed)
        with team.sharing_errors():
            given_starts(schema.plan, run.params.values, options.fixed)  # Checks the names in `fixed`.
            data = schema.encode(X)
            weights = checked_weights(options.sample_weight, len(data))
            # The statistics must keep their shapes, so what was ever missing in any process may be missing now.
            patterns = team.gather(lambda: {name: int(level) for name, level in data.missing.items()})
            missing = {name: max(each.get(name, 0) for each in (run.missing, *patterns)) for name in data.missing}
            network = network_for(schema.plan, missing, state.dtype)
            corpus = Corpus.in_memory([lay_out(network, data, weights)], team)
            trainer = Trainer(corpus, Scaling(run.params.locations, run.params.scales, run.params.floors), options)
            return replace(state, run=stepwise(trainer, run, decay))
