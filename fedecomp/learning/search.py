"""The search for a start."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fedecomp.learning.descent import Descent
from fedecomp.learning.em import Trainer


def search(trainer: Trainer, given: Mapping[str, np.ndarray], seed: int) -> Descent:
    """The descent that a fit goes on with."""
    params, _ = trainer.start(given, np.random.default_rng([seed, 0]))
    return trainer.descent(params)
