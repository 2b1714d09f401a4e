"""From the user's data and options to the state of a fit, in four steps: read, summarise, lay out, run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fedecomp.api.checkpoints import Checkpoint, checkpoint_path, refusal, stored_schema
from fedecomp.api.corpora import Group, checked_groups, checked_weights, corpora, lay_out
from fedecomp.api.reading import EncodedStream, read, read_with
from fedecomp.api.schema import Schema, network_for
from fedecomp.api.state import FitState
from fedecomp.api.summaries import Summary, summarise
from fedecomp.data import Stream
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.groups import side_by_side
from fedecomp.execution.processes import Team
from fedecomp.graph import Graph
from fedecomp.language import Declaration
from fedecomp.learning import restarts
from fedecomp.learning.em import Trainer
from fedecomp.learning.initialise.measuring import data_scales
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.options import Options, ParameterValues, generator
from fedecomp.learning.restarts import Progress
from fedecomp.learning.run import Run
from fedecomp.learning.stepwise import stepwise
from fedecomp.learning.validity import checked_values
from fedecomp.settings import engine_settings


def fit_groups(declaration: Declaration, X: Any, groups: Sequence[Group] | None, options: Options) -> list[FitState]:
    """One fit for each group of samples, or with no groups one for all."""
    with engine_settings():
        team = Team.of(options.distributed)
        with team.sharing_errors():
            if options.checkpoint is None:
                schema, summary, by_group = _prepare(declaration, X, groups, options, team)
            else:
                schema, summary, by_group = _prepare_to_resume(declaration, X, groups, options, team)
            states = _run(schema, summary, by_group, groups, options)
    late = [len(state.run.history) for state in states if state.run.stop_reason == "max_iter"]
    if late and options.tol > 0 and options.max_iter != 0:
        which = "" if groups is None else f" for {len(late)} of {len(states)} groups"
        message = f"{declaration.name} did not converge in {late[0]} steps{which}. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return states


def _prepare(
    declaration: Declaration,
    X: Any,
    groups: Sequence[Group] | None,
    options: Options,
    team: Team,
    schema: Schema | None = None,
) -> tuple[Schema, Summary, Iterator[Corpus]]:
    """Read `X`, summarise it, and lay it out for each group. Without a `schema`, `X` settles one."""
    if isinstance(X, Stream) and (groups is not None or options.sample_weight is not None):
        raise DataError(
            "Batches take no sample_weight, groups or labels. Use a memory map, or fit each class on its own batches."
        )
    if schema is None:
        schema, batches = read(declaration, X, team)
    else:
        batches = read_with(schema, X, team)

    weights = members = None
    if not isinstance(batches, EncodedStream):
        count = len(batches[0])
        weights = team.together(lambda: checked_weights(options.sample_weight, count))
        if groups is not None:
            members = team.together(lambda: checked_groups(groups, count, weights))
    summary = summarise(schema, batches, weights, team)

    network = network_for(schema.plan, summary.missing, options.dtype)
    return replace(schema, lengths=summary.lengths), summary, corpora(network, batches, weights, members, team)


def _prepare_to_resume(
    declaration: Declaration, X: Any, groups: Sequence[Group] | None, options: Options, team: Team
) -> tuple[Schema, Summary, Iterator[Corpus]]:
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


def _run(
    schema: Schema, summary: Summary, by_group: Iterator[Corpus], groups: Sequence[Group] | None, options: Options
) -> list[FitState]:
    """Run EM on each group's corpus."""
    count = 1 if groups is None else len(groups)
    inits = options.init if isinstance(options.init, Sequence) else [options.init] * count
    if len(inits) != count:
        raise ValueError(f"init is a list of {len(inits)} starts, but there are {count} groups. Give one for each.")
    scales, bounds = data_scales(schema.plan, summary.profiles)
    starts = [bounds | _given_starts(schema.plan.graph, init, options.fixed) for init in inits]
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


def _given_starts(graph: Graph, init: ParameterValues | None, fixed: Sequence[str]) -> dict[str, np.ndarray]:
    """The starts that the declaration and the call give. The call's take precedence."""
    shared = {name: variable for name, variable in graph.variables.items() if variable.shared}
    declared = {name: variable.init for name, variable in shared.items() if variable.init is not None}
    given = checked_values(graph, declared | dict(init or {}), "init")
    for name in fixed:
        if name not in shared:
            raise DeclarationError(f"fixed names {name!r}, which is not a shared parameter. Those are {list(shared)}.")
        if name not in given:
            raise DeclarationError(f"fixed names {name!r}, which has no value. Give it one in init=.")
    return given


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
            _given_starts(schema.plan.graph, run.params.values, options.fixed)  # Checks the names in `fixed`.
            data = schema.encode(X)
            weights = checked_weights(options.sample_weight, len(data))
            # The statistics must keep their shapes, so what was ever missing in any process may be missing now.
            patterns = team.gather(lambda: {name: int(level) for name, level in data.missing.items()})
            missing = {name: max(each.get(name, 0) for each in (run.missing, *patterns)) for name in data.missing}
            network = network_for(schema.plan, missing, state.dtype)
            corpus = Corpus.in_memory([lay_out(network, data, weights)], team)
            trainer = Trainer(corpus, Scaling(run.params.locations, run.params.scales, run.params.floors), options)
            return replace(state, run=stepwise(trainer, run, decay))
