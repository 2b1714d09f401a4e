"""k-means and principal components of a matrix, (rows, features), each fitted to a sample of its rows."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

_ROWS = 4096
_ROWS_PER_CLUSTER = 40
_LLOYD_STEPS = 15
# EM does the rest once fewer than this share of the rows change their cluster.
_SETTLED = 0.005
# k-means is restarted while all runs together cost less than this many multiplications for each step.
_RESTART_BUDGET = 2**21
_MOST_RUNS = 4
_POWER_STEPS = 3
# A principal component with less than this share of the first one's variance is rounding.
_WEAKEST = 1e-9


def _sampled(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else rows[rng.choice(len(rows), count, replace=False)]


def nearest(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The number of each row's nearest centre."""
    return (rows @ centres.T - 0.5 * (centres**2).sum(1)).argmax(1)


def kmeans(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The centres, (count, features), of the best of a few runs. Some are equal if there are too few distinct rows.

    scikit-learn's `KMeans` finds none better. On a busy machine its OpenMP threads cost more than a whole small fit,
    and it sets the BLAS threads of the whole process, while other fits run beside this one.
    """
    rows = _sampled(rows, max(_ROWS, _ROWS_PER_CLUSTER * count), rng)
    runs = int(np.clip(_RESTART_BUDGET // (rows.size * count), 1, _MOST_RUNS))
    results = [_lloyd(rows, _spread_out(rows, count, rng)) for _ in range(runs)]
    centres, _ = min(results, key=lambda result: result[1])
    return centres


def _spread_out(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++: of a few rows drawn by their squared distance to the centres, take the one that helps most."""
    norms = (rows**2).sum(1)
    chosen: list[int] = []
    distance = np.full(len(rows), np.inf)
    for _ in range(count):
        cumulative = np.cumsum(distance if chosen else np.ones(len(rows)))
        draws = rng.random(2 + int(np.log(count)) if chosen else 1)
        candidates = np.searchsorted(cumulative, draws * cumulative[-1]).clip(max=len(rows) - 1)
        to_candidates = np.maximum(norms[candidates, None] - 2 * rows[candidates] @ rows.T + norms, 0)
        outcomes = np.minimum(distance, to_candidates)
        best = outcomes.sum(1).argmin()
        chosen.append(candidates[best])
        distance = outcomes[best]
    return rows[chosen]


def _lloyd(rows: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, float]:
    """Better centres, and the sum of the rows' squared distances to them. An empty cluster keeps its centre."""
    labels = np.full(len(rows), -1)
    for _ in range(_LLOYD_STEPS):
        labels, before = nearest(rows, centres), labels
        if (labels != before).mean() < _SETTLED:
            break
        members = (labels == np.arange(len(centres))[:, None]).astype(rows.dtype)
        sizes = np.bincount(labels, minlength=len(centres))[:, None]
        centres = np.where(sizes > 0, members @ rows / np.maximum(sizes, 1), centres)
    return centres, ((rows - centres[labels]) ** 2).sum()


def directions(rows: csr_array, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sparse rows as unit vectors among their strongest components (latent semantic analysis).

    Two short histograms over many categories hardly overlap, so only this shows which are alike.
    """
    used = rows[:, np.flatnonzero(np.bincount(rows.indices, minlength=1))]
    if not used.nnz:
        return np.zeros((rows.shape[0], 1))
    scores, strengths, _ = randomized_svd(
        used,
        min(count + 1, *used.shape),
        n_iter=_POWER_STEPS,
        power_iteration_normalizer="none",
        random_state=rng.integers(2**31),
    )
    return normalize(scores * strengths)


def principal_scores(rows: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Scores of unit variance, (rows, count), and what they leave unexplained of the centred rows.

    Noise stands in for missing components.
    """
    rows = rows - rows.mean(0)
    axes, variances = _principal_axes(_sampled(rows, _ROWS, rng), count)
    # scikit-learn takes an axis's sign from its largest entry. Entries can tie, and then rounding would decide.
    axes = axes * np.sign(rng.standard_normal(len(axes)) @ axes)
    projected = rows @ axes
    noise = rng.standard_normal((len(rows), count - len(variances)))
    return np.hstack([projected / np.sqrt(variances), noise]), rows - projected @ axes.T


def _principal_axes(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` axes, (features, axes), and the variance along each."""
    if (rows == rows[0]).all():
        return np.zeros((rows.shape[1], 0)), np.zeros(0)
    pca = PCA(min(count, *rows.shape), svd_solver="covariance_eigh").fit(rows)
    variances = pca.explained_variance_ * (1 - 1 / len(rows))
    is_strong = variances > _WEAKEST * variances[0]
    return pca.components_[is_strong].T, variances[is_strong]
