"""Terms of training samples under models that did not see them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedecomp.data import take_samples
from fedecomp.estimators.features import FreeEnergyFeatures
from fedecomp.estimators.stacking import Energies, HeldOut

FOLDS = 5
REFIT_STEPS = 3  # Enough to forget the held-out samples, and too few for the states to drift apart.


def hold_out(features: FreeEnergyFeatures, X: Any, codes: np.ndarray, weight: np.ndarray, rows: np.ndarray) -> HeldOut:
    """Describe the samples `rows`, given in random order, by the class models refitted without them, fold by fold.

    A model flatters the samples that it was fitted on. Each refit starts from the full fit, so its states, and with
    them the columns, keep their meaning. A fold is at most a fifth of `X`, so few `rows` need few folds.
    """
    classes = len(features.models_)
    count = min(math.ceil(FOLDS * len(rows) / np.count_nonzero(weight)), len(rows))
    rows = rows[np.argsort(codes[rows], kind="stable")]
    folds = [np.sort(rows[fold::count]) for fold in range(count)]
    members = [np.flatnonzero((codes == code) & (weight > 0)) for code in range(classes)]
    # A class that lies wholly in a fold has nothing else to be fitted on.
    groups = [rest if len(rest := np.setdiff1d(own, fold)) else own for fold in folds for own in members]
    starts = [fit.params for fit in features.models_] * count
    refits = features._fit_groups(X, groups, weight, init=starts, n_init=1, max_iter=REFIT_STEPS, tol=0)
    values, energies = zip(
        *(features._describe(take_samples(X, fold), refits[k * classes :][:classes]) for k, fold in enumerate(folds)),
        strict=True,
    )
    joined = Energies(*map(np.concatenate, zip(*energies, strict=True)))
    return HeldOut(np.concatenate(folds), np.concatenate(values), joined)
