"""From the user's data and options to fitted parameters."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fedecomp.api.checkpoints import Checkpoint
from fedecomp.api.corpora import checked_weights, lay_out, read_corpora
from fedecomp.api.results import Bound
from fedecomp.api.schema import network_for
from fedecomp.errors import DeclarationError
from fedecomp.graph import Graph
from fedecomp.learning.corpus import Corpus
from fedecomp.learning.em import Progress, Run, Trainer, data_scales
from fedecomp.learning.groups import Report, side_by_side
from fedecomp.learning.options import Options
from fedecomp.learning.processes import Team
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


def _checkpoint_path(options: Options, group: int | None, team: Team) -> Path:
    """Each group, and each process, has a file of its own."""
    path = Path(options.checkpoint or "")
    return path.with_name(path.name + f".{group}" * (group is not None) + f".process{team.rank}" * (team.size > 1))


def fit_groups(model: Model, X: Any, groups: Sequence[np.ndarray] | None, options: Options) -> list[Bound]:
    with engine_settings():
        schema, survey, corpora = read_corpora(model.declaration, X, groups, options)
        bind = functools.partial(Bound, schema, accuracy=options.accuracy, dtype=np.dtype(options.dtype))
        count = 1 if groups is None else len(groups)
        inits = options.init if isinstance(options.init, Sequence) else [options.init] * count
        if len(inits) != count:
            raise ValueError(f"init is a list of {len(inits)} starts, but there are {count} groups. Give one for each.")
        starts = [given_starts(schema.plan.graph, init, options.fixed) for init in inits]
        scales, seeds = (
            data_scales(schema.plan, survey.moments),
            options.generator().integers(2**63, size=count).tolist(),
        )

        def fit(i: int, corpus: Corpus, report: Report | None) -> Run:
            trainer, start, progress = Trainer(corpus, scales, options), starts[i], Progress(seeds[i])
            if options.checkpoint is None:
                return trainer.fit(start, progress, report)
            path = _checkpoint_path(options, None if groups is None else i, corpus.team)
            checkpoint = Checkpoint(path, model, bind, options, (start, corpus.fingerprint()))
            try:
                return trainer.fit(start, checkpoint.resume(progress), checkpoint.report)
            finally:
                checkpoint.write()

        runs = side_by_side(fit, corpora, allowed=options.checkpoint is None)
    late = sum(run.stop_reason == "max_iter" for run in runs)
    if late and options.tol > 0 and options.max_iter:
        which = "" if groups is None else f" for {late} of {len(runs)} groups"
        message = f"{model.name} did not converge in {options.max_iter} steps{which}. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return [bind(run) for run in runs]


def fit_batch(bound: Bound, X: Any, options: Options, decay: float) -> Bound:
    """One step of stepwise EM."""
    if not 0.5 < decay <= 1:
        raise ValueError(f"decay must be above 0.5 and at most 1; got {decay!r}.")
    with engine_settings():
        schema, run, team = bound.schema, bound.run, Team.of(options.distributed)
        given_starts(schema.plan.graph, run.shared.values, options.fixed)
        data = team.together(lambda: schema.encode(X))
        weights = team.together(lambda: checked_weights(options.sample_weight, len(data)))
        patterns = [run.missing, *team.gather(lambda: {name: int(level) for name, level in data.missing.items()})]
        network = network_for(
            schema.plan, {name: max(p.get(name, 0) for p in patterns) for name in data.missing}, bound.dtype
        )
        corpus = Corpus.in_memory([lay_out(network, data, weights)], team)
        stepped = stepwise(Trainer(corpus, (run.shared.typical, run.shared.units), options), run, decay)
    return Bound(schema, stepped, bound.accuracy, bound.dtype)
