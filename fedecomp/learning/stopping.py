"""When EM stops, and whether a rise of its objective is more than rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fedecomp.density.network import Network, Tables
from fedecomp.learning.options import Options
from fedecomp.tensors import Tensor

StopReason = Literal["converged", "max_iter", "objective rose", "unfinished", "partial_fit", "with_params"]

# By itemsize, the relative rise of the objective that ordinary rounding explains.
_ROUNDING = {8: 1e-8, 4: 1e-5}
# With a variance at its floor, squares cancel and rounding may be this many times larger without doing harm.
_AT_THE_FLOOR = 30
# The roundings that go into each product of a table with its statistic.
_OPERATIONS = 8


def stop_reason(history: Sequence[float] | np.ndarray, options: Options, elements: float) -> StopReason:
    """Why a run with this history ends, on data of this many elements; "unfinished" if it goes on."""
    if options.tol > 0 and len(history) > 1:
        gain = history[-2] - history[-1]
        if gain < options.tol * elements:
            return "converged"
    return "max_iter" if len(history) >= options.max_iter else "unfinished"


def cancellation(network: Network, tables: Tables, statistics: Sequence[Tensor]) -> float:
    """E[log P] is Σ table · statistic, so its rounding error is of the order ε Σ |table · statistic|."""
    table_of = dict(zip(network.terms, tables.logs, strict=True))
    magnitude = 0.0
    for term, statistic in zip(network.counted, statistics, strict=True):
        products = np.asarray(table_of[term].data, np.float64) * np.asarray(statistic.data)
        magnitude += np.abs(products).sum()
    return _OPERATIONS * float(np.finfo(network.dtype).eps) * float(magnitude)


class Rise(NamedTuple):
    """A step that raised the objective.

    Attributes:
        nats: How far it rose.
        size: The objective's magnitude, or the data's number of elements if that is greater.
        cancellation: The error that the objective may have because large terms cancel in it. 0 in residual form.
    """

    nats: float
    size: float
    dtype: np.dtype
    cancellation: float

    @property
    def is_rounding(self) -> bool:
        ordinary = _ROUNDING[self.dtype.itemsize] * self.size
        return self.nats <= max(ordinary, min(self.cancellation, _AT_THE_FLOOR * ordinary))

    def describe(self, name: str, steps: int) -> str:
        event = f"{name} stopped after {steps} steps: in the next one the objective rose by {self.nats:.3g} nats."
        if self.nats <= self.cancellation:
            cause = (
                f"Its terms cancel so far that rounding can reach {self.cancellation:.3g} nats. The fit is nearly "
                "degenerate; more smoothing, or float64, may take it further."
            )
        else:
            cause = "An EM step should never do that, so an update is inexact for this model and data."
        return f"{event} That step was undone, and the fit has not converged. {cause}"
