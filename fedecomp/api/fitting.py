"""From the user's data and options to fitted parameters."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fedecomp.api.checkpoints import Checkpoint, checkpoint_path, refusal, stored_schema
from fedecomp.api.corpora import checked_weights, lay_out, read_corpora
from fedecomp.api.results import FitState
from fedecomp.api.schema import Schema, network_for
from fedecomp.api.surveys import Survey
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.corpus import Corpus
from fedecomp.execution.groups import Report, side_by_side
from fedecomp.execution.processes import Team
from fedecomp.graph import Graph
from fedecomp.learning.em import Progress, Run, Trainer, data_scales
from fedecomp.learning.options import Options
from fedecomp.learning.stepwise import stepwise
from fedecomp.learning.validity import checked_values
from fedecomp.settings import engine_settings

if TYPE_CHECKING:
    from fedecomp.api.model import Model


def given_starts(graph: Graph, init: Mapping[str, Any] | None, fixed: Sequence[str]) -> dict[str, np.ndarray]:
    """The starts that the declaration and the call give, the call's first."""
    declared = {name: v.init for name, v in graph.variables.items() if v.shared and v.init is not None}
    given = checked_values(graph, declared | dict(init or {}), "init")
    for name in set(fixed).difference(given):
        names = [name for name, variable in graph.variables.items() if variable.shared]
        problem = (
            "has no value. Give it one in init=" if name in names else f"is not a shared parameter. Those are {names}"
        )
        raise DeclarationError(f"fixed names {name!r}, which {problem}.")
    return given


def _read(
    model: Model, X: Any, groups: Sequence[Any] | None, options: Options, team: Team
) -> tuple[Schema, Survey, Iterator[Corpus]]:
    """A fit that resumes reads X with the sizes and categories that it had."""
    if options.checkpoint is not None:
        path = checkpoint_path(options, None if groups is None else 0, team)
        if (schema := stored_schema(model, path, team)) is not None:
            try:
                with team.sharing_errors():
                    return read_corpora(model.declaration, X, groups, options, team, schema)
            except DataError as error:
                raise refusal(path, f"it was written with other data. {error}") from error
    return read_corpora(model.declaration, X, groups, options, team)


def _fit_groups(model: Model, X: Any, groups: Sequence[Any] | None, options: Options, team: Team) -> list[FitState]:
    schema, survey, corpora = _read(model, X, groups, options, team)
    bind = functools.partial(FitState, schema, accuracy=options.accuracy, dtype=np.dtype(options.dtype))
    count = 1 if groups is None else len(groups)
    inits = options.init if isinstance(options.init, Sequence) else [options.init] * count
    if len(inits) != count:
        raise ValueError(f"init is a list of {len(inits)} starts, but there are {count} groups. Give one for each.")
    starts = [given_starts(schema.plan.graph, init, options.fixed) for init in inits]
    scales = data_scales(schema.plan, survey.moments)
    seeds = options.generator().integers(2**63, size=count).tolist()

    def fit(i: int, corpus: Corpus, report: Report | None) -> Run:
        trainer = Trainer(corpus, scales, options)
        if options.checkpoint is None:
            return trainer.fit(starts[i], Progress(seeds[i]), report)
        path = checkpoint_path(options, None if groups is None else i, team)
        checkpoint = Checkpoint(path, model, bind, trainer, starts[i])
        progress = checkpoint.resume(seeds[i])
        with checkpoint.reporting() as report:
            return trainer.fit(starts[i], progress, report)

    return [bind(run) for run in side_by_side(fit, corpora, allowed=options.checkpoint is None)]


def fit_groups(model: Model, X: Any, groups: Sequence[Any] | None, options: Options) -> list[FitState]:
    """One fit for each group of samples, or with no groups one for all."""
    with engine_settings():
        team = Team.of(options.distributed)
        with team.sharing_errors():
            bounds = _fit_groups(model, X, groups, options, team)
    late = sum(bound.run.stop_reason == "max_iter" for bound in bounds)
    if late and options.tol > 0 and options.max_iter:
        which = "" if groups is None else f" for {late} of {len(bounds)} groups"
        message = f"{model.name} did not converge in {options.max_iter} steps{which}. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return bounds


def _fit_batch(bound: FitState, X: Any, options: Options, decay: float, team: Team) -> Run:
    schema, run = bound.schema, bound.run
    given_starts(schema.plan.graph, run.params.values, options.fixed)
    data = schema.encode(X)
    weights = checked_weights(options.sample_weight, len(data))
    patterns = [run.missing, *team.gather(lambda: {name: int(level) for name, level in data.missing.items()})]
    missing = {name: max(pattern.get(name, 0) for pattern in patterns) for name in data.missing}
    corpus = Corpus.in_memory([lay_out(network_for(schema.plan, missing, bound.dtype), data, weights)], team)
    return stepwise(Trainer(corpus, (run.params.locations, run.params.scales), options), run, decay)


def fit_batch(bound: FitState, X: Any, options: Options, decay: float) -> FitState:
    """One step of stepwise EM."""
    if not 0.5 < decay <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1; got {decay!r}.")
    with engine_settings():
        team = Team.of(options.distributed)
        with team.sharing_errors():
            return replace(bound, run=_fit_batch(bound, X, options, decay, team))
