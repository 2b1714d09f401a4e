"""From the user's data and options to fits."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fedecomp.api.fitted import Fitted
from fedecomp.api.results import Bound
from fedecomp.api.schema import Schema, network_for
from fedecomp.errors import DataError, DeclarationError
from fedecomp.graph import Graph
from fedecomp.inference.batches import Batches
from fedecomp.inference.layout import plan_buckets
from fedecomp.learning.em import Trainer, data_scales
from fedecomp.learning.options import Options
from fedecomp.learning.validity import checked_values

if TYPE_CHECKING:
    from fedecomp.api.model import Model

# Not taken from max_iter, so that fits which differ only in that share compiled code.
_USUAL_PASSES = 100


def checked_weights(sample_weight: Any, count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    if weights.shape != (count,):
        raise DataError(
            f"sample_weight has the shape {weights.shape}, but X has {count} samples. Give one weight for each."
        )
    for sample in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise DataError(
            f"sample_weight is {weights[sample]} for sample {sample}. Weights must be finite and not negative."
        )
    return weights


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


def fit_groups(model: Model, X: Any, groups: Sequence[np.ndarray] | None, options: Options) -> list[Fitted]:
    with jax.enable_x64(True):
        schema, data = Schema.settle(model.declaration, X)
        weights = checked_weights(options.sample_weight, len(data))
        members = (
            [np.ones(len(data), bool)] if groups is None else [np.bincount(g, minlength=len(data)) > 0 for g in groups]
        )
        for i, chosen in enumerate(members):
            if not (chosen if weights is None else weights[chosen]).any():
                raise DataError(f"{'X' if groups is None else f'Group {i}'} has no sample with a weight above zero.")
        inits = options.init if isinstance(options.init, Sequence) else [options.init] * len(members)
        starts = [given_starts(schema.plan.graph, init, options.fixed) for init in inits]
        network = network_for(schema.plan, data.missing, options.dtype)
        batches = Batches(network, data, plan_buckets(network, data, groups=len(members), passes=_USUAL_PASSES), weights)
        scales, rng = data_scales(schema.plan, data, weights), options.generator()
        runs = [
            Trainer(batches.only(chosen), scales, options).fit(start, rng)
            for chosen, start in zip(members, starts, strict=True)
        ]
    if options.tol > 0 and options.max_iter and (late := sum(not run.converged for run in runs)):
        which = "" if groups is None else f" for {late} of {len(runs)} groups"
        message = f"{model.name} did not converge in {options.max_iter} steps{which}. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return [Fitted(model, Bound(schema, run, options.accuracy, np.dtype(options.dtype))) for run in runs]
