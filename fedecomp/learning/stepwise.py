"""Stepwise EM: one batch at a time, with a running average of the sufficient statistics."""

from __future__ import annotations

import jax
import numpy as np

from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.passes import Expectation
from fedecomp.execution.queries import tabulate
from fedecomp.learning.em import Run, Trainer
from fedecomp.learning.m_step.priors import Smoothing


def stepwise(trainer: Trainer, run: Run, decay: float) -> Run:
    """Move the statistics toward the batch's by (its share of all samples so far) ** decay, and maximise."""
    if nonseparable := trainer.maximiser.nonseparable(trainer.maximiser.free):
        raise DeclarationError(
            f"partial_fit needs sufficient statistics, and the factor {nonseparable[0].factor.name!r} has none, "
            "because its parameters and data do not separate. "
            "Use fit(fd.batches(...)) for data that is larger than memory."
        )
    corpus, iteration = trainer.corpus, len(run.history) + 1
    expectation = Expectation(corpus, trainer.options.sweeps)
    totals = trainer.expect(expectation, run.params, tabulate(trainer.network, run.params), iteration)
    seen, new = run.extent[0], corpus.extent[0]
    if seen and [t.sizes for t in run.statistics] != [t.sizes for t in totals.statistics]:
        raise DataError(
            "This batch does not match the statistics that the fit holds, most likely because it is the first with "
            "partly missing vectors. Start anew with model.partial_fit(X, init=fitted.params) on a batch that has some."
        )
    step = (new / (seen + new)) ** decay
    statistics = jax.tree.map(lambda x: np.asarray(x) * (step * (seen + new) / new), totals.statistics)
    if seen:
        statistics = jax.tree.map(
            lambda x, old: x + old * ((1 - step) * (seen + new) / seen), statistics, list(run.statistics)
        )
    statistics = jax.tree.map(lambda x: x.astype(trainer.network.dtype), statistics)
    extent = (seen + new, run.extent[1] + corpus.extent[1])
    trainer.smoothing = Smoothing(trainer.smoothing.count, *map(np.float64, extent))
    found = trainer.maximise(run.params, statistics, expectation, iteration)
    return Run(
        found.params,
        found.posteriors,
        history=(*run.history, float(totals.energy)),
        stop_reason="partial_fit",
        statistics=statistics,
        extent=extent,
        missing=trainer.network.missing,
        fixed=tuple(trainer.options.fixed),
        smoothing=float(trainer.options.smoothing),
    ).on_host()
