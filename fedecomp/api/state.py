"""The state of a fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fedecomp.api.schema import Schema, network_for
from fedecomp.density.network import Network
from fedecomp.inference.infer import Accuracy
from fedecomp.learning.run import Run


@dataclass(frozen=True, eq=False)
class FitState:
    """All that a fit is. Every result is a function of this and of `X`, and a file stores exactly this.

    Attributes:
        schema: The model, its plan, and how data is read. The fits of one `fit_groups` share it.
        run: What EM returned: the parameters, the history, and the statistics from which `partial_fit` goes on.
        accuracy: How far a factorised Q is iterated for new samples.
        dtype: The precision of the work on the samples.
    """

    schema: Schema
    run: Run
    accuracy: Accuracy
    dtype: np.dtype

    @property
    def network(self) -> Network:
        """The one that the run's statistics belong to."""
        return network_for(self.schema.plan, self.run.missing, self.dtype)
