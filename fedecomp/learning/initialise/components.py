"""Guesses at a Gaussian latent that a parameter multiplies: principal components of the observations below it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from fedecomp.graph import Graph
from fedecomp.learning.initialise.clustering import Scores, deviations, principal_scores
from fedecomp.learning.initialise.elements import neighbours
from fedecomp.learning.initialise.features import Observations
from fedecomp.learning.initialise.guesses import Guess, without_regressors
from fedecomp.learning.initialise.sites import Site, has_shared_noise, selects_loading

# A delay embedding has no more columns than these.
_WIDEST = 256


def guess_means(
    graph: Graph, site: Site, seen: Observations, states: Sequence[Guess], number: int, rng: Generator
) -> Scores:
    """The guess with this number. `states` are the guesses at the discrete latents that have the same rows.

    Numbers differ in how they scale the channels, and along a chain in how many steps they look at together.
    """
    size, values = site.latent.size, without_regressors(seen).values
    labels = np.zeros(len(values), np.int64)
    for guess in states:
        labels = labels * guess.probabilities.shape[1] + guess.probabilities.argmax(1)
    labels = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(labels)
    values = values - np.stack([np.bincount(labels, column) / sizes for column in values.T], 1)[labels]

    scale = _scale(seen._replace(values=values), has_shared_noise(graph, site.view), number, rng)
    rows = values / scale
    if seen.runs is not None:
        rows = _delayed(rows, seen.runs, size, number)
    scores = principal_scores(rows, size, rng)
    if len(sizes) > 1 and seen.runs is None and selects_loading(graph, site):
        # Each state has axes of its own.
        for label in np.flatnonzero(sizes > 2 * size):
            own = principal_scores(rows[labels == label], size, rng)
            scores.means[labels == label], scores.unexplained[labels == label] = own.means, own.unexplained
        scores = scores._replace(variances=np.maximum(1 - scores.means.var(0), 1e-9))
    return scores._replace(unexplained=scores.unexplained[:, : len(scale)] * scale)


def _scale(seen: Observations, shared_noise: bool, number: int, rng: Generator) -> np.ndarray:
    """What each column is divided by. The components are exact if that makes the noise the same in all."""
    if shared_noise and number % 2 == 0:
        return np.where(seen.is_real, seen.units.max() / np.where(seen.is_real, seen.units, 1), 1)
    spread = deviations(seen.values)
    if number == 0 or (shared_noise and number == 1):
        return spread
    if number == 1:
        # What the other channels do not predict of a channel is an upper bound on its noise.
        standard = seen.values / spread
        correlations = standard.T @ standard / len(standard) + 1e-6 * np.eye(len(spread))
        return spread / np.sqrt(np.diag(np.linalg.inv(correlations)))
    return spread * rng.lognormal(0, 0.5 if number < 4 else 1, len(spread))


def _delayed(rows: np.ndarray, runs: np.ndarray, size: int, number: int) -> np.ndarray:
    """Each row with the next ones beside it. They show the part of a state that acts only on later observations."""
    needed = -(-size // rows.shape[1])
    steps = (needed if needed == 1 else needed + 1, needed + 2, 4 * needed + 2)[number % 3]
    steps = min(steps, max(_WIDEST // rows.shape[1], needed))
    return np.hstack([rows[neighbours(runs, offset)] for offset in range(steps)])
