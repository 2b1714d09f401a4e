"""k-means and principal components, on a sample of rows."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

_ROWS = 4096
_ROWS_PER_CLUSTER = 40
# EM does the rest once fewer than this share of the rows change their cluster.
_LLOYD_STEPS, _SETTLED = 15, 0.005
_POWER_STEPS = 3
# Restarts are made while they cost less than this many multiplications for each step.
_RESTART_BUDGET = 2**21


def _sampled(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else rows[rng.choice(len(rows), count, replace=False)]


def nearest(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (rows @ centres.T - 0.5 * (centres**2).sum(1)).argmax(1)


def _spread_out(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++: of a few rows drawn by their squared distance, take the one that helps most."""
    norms = (rows**2).sum(1)
    chosen, distance = list[int](), np.full(len(rows), np.inf)
    for _ in range(count):
        odds = np.cumsum(distance if chosen else np.ones(len(rows)))
        drawn = np.searchsorted(odds, rng.random(2 + int(np.log(count)) if chosen else 1) * odds[-1]).clip(
            max=len(rows) - 1
        )
        options = np.minimum(distance, np.maximum(norms[drawn, None] - 2 * rows[drawn] @ rows.T + norms, 0))
        best = options.sum(1).argmin()
        chosen.append(drawn[best])
        distance = options[best]
    return rows[chosen]


def kmeans(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The centres, (count, features)."""
    rows = _sampled(rows, max(_ROWS, _ROWS_PER_CLUSTER * count), rng)
    runs = []
    for _ in range(int(np.clip(_RESTART_BUDGET // (rows.size * count), 1, 4))):
        centres, labels = _spread_out(rows, count, rng), np.full(len(rows), -1)
        for _ in range(_LLOYD_STEPS):
            labels, before = nearest(rows, centres), labels
            if (labels != before).mean() < _SETTLED:
                break
            members = (labels == np.arange(count)[:, None]).astype(rows.dtype)
            sizes = np.bincount(labels, minlength=count)[:, None]
            centres = np.where(sizes > 0, members @ rows / np.maximum(sizes, 1), centres)
        runs.append((((rows - centres[labels]) ** 2).sum(), centres))
    return min(runs, key=lambda run: run[0])[1]


def directions(rows: csr_array, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sparse rows as unit vectors among their strongest components (latent semantic analysis).

    Two short histograms over many categories hardly overlap, so only this shows which are alike.
    """
    used = rows[:, np.flatnonzero(np.bincount(rows.indices, minlength=1))]
    if not used.nnz:
        return np.zeros((rows.shape[0], 1))
    options = {"n_iter": _POWER_STEPS, "power_iteration_normalizer": "none", "random_state": rng.integers(2**31)}
    scores, strengths, _ = randomized_svd(used, min(count + 1, *used.shape), **options)
    return normalize(scores * strengths)


def principal_scores(rows: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Scores of unit variance, (rows, count), and what they leave unexplained.

    Noise stands in for missing components.
    """
    sample = _sampled(rows, _ROWS, rng)
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    strong = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1][:count]
    axes = axes[:, strong] * np.sign(rng.standard_normal(len(axes)) @ axes[:, strong])
    projected = rows @ axes
    noise = rng.standard_normal((len(rows), count - len(strong)))
    return np.hstack([projected / np.sqrt(variances[strong]), noise]), rows - projected @ axes.T
