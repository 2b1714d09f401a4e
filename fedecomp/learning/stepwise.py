"""Stepwise EM: one batch at a time, with a running average of the sufficient statistics.

With n samples seen before and m in the batch, the statistics of an average sample move toward the batch's:

    average = (1 - step) * old average + step * batch's average,    step = (m / (n + m)) ** decay.

They are stored as totals, (n + m) * average. With a decay of 1, that is the plain sum over all batches.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.passes import Expectation
from fedecomp.execution.queries import is_sound, tabulate
from fedecomp.learning.descent import explain_free_energy
from fedecomp.learning.em import Trainer
from fedecomp.learning.m_step.objective import nonseparable
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.maximiser import check_finite
from fedecomp.learning.run import Run
from fedecomp.tensors import Tensor


def stepwise(trainer: Trainer, run: Run, decay: float) -> Run:
    """An E-step on the trainer's corpus, which is the batch, and an M-step on the blended statistics."""
    corpus, network, maximiser = trainer.corpus, trainer.network, trainer.maximiser
    if densities := nonseparable(network, maximiser.m_step.free):
        raise DeclarationError(
            f"partial_fit needs sufficient statistics, and the factor {densities[0].factor.name!r} has none, "
            "because its parameters and data do not separate. "
            "Use fit(fd.batches(...)) for data that is larger than memory."
        )
    iteration = len(run.history) + 1
    expectation = Expectation(corpus, trainer.options.sweeps)
    tables = tabulate(network, run.params)
    totals = expectation.run(run.params, tables)
    if not is_sound(totals.energy):
        explain_free_energy(corpus, run.params, tables, iteration)

    blended = _blend(network.as_counted(run.statistics), run.extent[0], totals.statistics, corpus.extent[0], decay)
    statistics = jax.tree.map(lambda total: total.astype(network.dtype), blended)
    extent = (run.extent[0] + corpus.extent[0], run.extent[1] + corpus.extent[1])
    smoothing = Smoothing.of(trainer.options.smoothing, extent)
    found = maximiser.step(run.params, statistics, smoothing, expectation)
    check_finite(maximiser, maximiser.finish(found, smoothing), iteration)

    history = (*run.history, float(totals.energy))
    run = Run(found.params, found.posteriors, history, "partial_fit", statistics)
    return trainer.with_settings(run, extent).on_host()


def _blend(
    old: Sequence[Tensor], old_samples: float, new: Sequence[Tensor], new_samples: float, decay: float
) -> list[Tensor]:
    samples = old_samples + new_samples
    step = (new_samples / samples) ** decay
    new_part = jax.tree.map(lambda total: np.asarray(total) * (step * samples / new_samples), list(new))
    if not old_samples:
        return new_part
    if [total.sizes for total in old] != [total.sizes for total in new]:
        raise DataError(
            "This batch does not match the statistics that the fit holds, most likely because it is the first with "
            "partly missing vectors. Start anew with model.partial_fit(X, init=fitted.params) on a batch that has some."
        )
    old_weight = (1 - step) * samples / old_samples
    return jax.tree.map(lambda part, total: part + total * old_weight, new_part, list(old))
