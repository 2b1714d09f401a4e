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
    by_class = rows[np.argsort(codes[rows], kind="stable")]
    folds = [np.sort(by_class[fold::count]) for fold in range(count)]

    members = [np.flatnonzero((codes == code) & (weight > 0)) for code in range(classes)]
    groups = [_without(own, fold) for fold in folds for own in members]
    starts = [fit.params for fit in features.models_] * count
    refits = features._fit_groups(X, groups, weight, init=starts, n_init=1, max_iter=REFIT_STEPS, tol=0)

    parts = [
        features._describe(take_samples(X, fold), refits[number * classes : (number + 1) * classes])
        for number, fold in enumerate(folds)
    ]
    energies = Energies(
        np.concatenate([part.energies.free_energy for part in parts]),
        np.concatenate([part.energies.lengths for part in parts]),
    )
    return HeldOut(np.concatenate(folds), np.concatenate([part.features for part in parts]), energies)


def _without(members: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """A class that lies wholly in the fold has nothing else to be fitted on, so it keeps its members."""
    rest = np.setdiff1d(members, fold)
    return rest if len(rest) else members
