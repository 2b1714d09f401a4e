"""k-means, principal components and scales of a matrix, (rows, columns), each fitted to a sample of its rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

_ROWS = 2048
_ROWS_PER_CLUSTER = 60
# Of a sample of rows, this share is taken from the most remote ones, so that it keeps small clusters that lie far out.
_REMOTE_SHARE = 1 / 32
_LLOYD_STEPS = 10
# EM does the rest once fewer than this share of the rows change their cluster.
_SETTLED = 0.005
_POWER_STEPS = 3
# The further columns with which the strongest components of sparse rows are sought.
_OVERSAMPLING = 10
# A principal component with less than this share of the first one's variance is rounding.
_WEAKEST = 1e-13

# A column's width is measured on this many rows, from the gaps between this many quantiles.
_WIDTH_ROWS = 512
_GAPS = 32
# A gap counts as no less and no more than these multiples of the median gap.
_GAP_LIMITS = (0.1, 30)


def sampled(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else rows[rng.choice(len(rows), count, replace=False)]


def widths(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each column, the standard deviation of a Normal with the same entropy; 1 if it is constant.

    The entropy is the mean logarithm of the gaps between quantiles. Empty space hardly adds to it, so neither the
    distance between clusters nor a wild value makes a column wide.
    """
    ordered = np.sort(sampled(rows, _WIDTH_ROWS, rng), 0)
    count = int(np.clip(len(ordered) // 4, 1, _GAPS))
    gaps = np.sort(np.diff(ordered[np.linspace(0, len(ordered) - 1, count + 1).astype(int)], axis=0), 0)
    ties = (gaps == 0).sum(0)
    median = np.take_along_axis(gaps, ((ties + count - 1) // 2)[None], 0)[0]
    typical = np.where(median > 0, median, 1)
    logs = np.log(np.clip(gaps / typical, *_GAP_LIMITS))
    return np.where(median > 0, typical * np.exp(logs.mean(0)) * count / np.sqrt(2 * np.pi * np.exp(1)), 1)


def deviations(rows: np.ndarray) -> np.ndarray:
    """Each column's standard deviation; 1 if it is constant."""
    found = rows.std(0)
    return np.where(found > 1e-12 * np.abs(rows[0]), found, 1)


def one_hot(labels: np.ndarray, count: int) -> np.ndarray:
    return np.eye(count)[labels]


def means_by(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(clusters, columns): the rows' mean under each column of `weights`. It is 0 for a cluster without weight."""
    return weights.T @ rows / np.maximum(weights.sum(0), 1e-300)[:, None]


def _closeness(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(rows, centres): (|row|² - |row - centre|²) / 2."""
    found = rows @ centres.T
    found -= 0.5 * (centres**2).sum(1)
    return found


def nearest(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The number of each row's nearest centre."""
    return _closeness(rows, centres).argmax(1)


def remoteness(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each row's squared distance from its nearest centre."""
    return np.einsum("ij,ij->i", rows, rows) - 2 * _closeness(rows, centres).max(1)


def kmeans(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The centres, (count, columns). Some are equal if there are too few distinct rows.

    Twice as many centres are spread out, which seldom misses a cluster, and then joined by Ward's rule.
    """
    rows = _with_remote_rows(rows, count, rng)
    centres = lloyd(rows, spread_out(rows, 2 * count, rng), steps=_LLOYD_STEPS // 2)
    sizes = np.bincount(nearest(rows, centres), minlength=len(centres))
    return lloyd(rows, _joined(centres, sizes, count))


def _with_remote_rows(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A sample of the rows that is large enough for `count` clusters."""
    size = max(_ROWS, _ROWS_PER_CLUSTER * count)
    if len(rows) <= size:
        return rows
    usual, remote = sampled(rows, size, rng), int(_REMOTE_SHARE * size)
    distances = remoteness(rows, usual[: 8 * count])
    return np.concatenate([usual, rows[np.sort(np.argpartition(distances, -remote)[-remote:])]])


def spread_out(rows: np.ndarray, count: int, rng: np.random.Generator, given: np.ndarray | None = None) -> np.ndarray:
    """`count` rows that lie far from each other, and from the `given` centres.

    Greedy k-means++: of a few rows drawn by their squared distance to the centres, take the one that helps most.
    """
    norms = (rows**2).sum(1)
    chosen = [rng.integers(len(rows))] if given is None else []
    distance = np.maximum(remoteness(rows, rows[chosen] if given is None else given), 0)
    for draws in rng.random((count - len(chosen), 3)):
        cumulative = distance.cumsum()
        candidates = np.minimum(cumulative.searchsorted(draws * cumulative[-1]), len(rows) - 1)
        outcomes = np.clip(norms[candidates, None] - 2 * rows[candidates] @ rows.T + norms, 0, distance)
        best = outcomes.sum(1).argmin()
        chosen.append(candidates[best])
        distance = outcomes[best]
    return rows[chosen]


def lloyd(
    rows: np.ndarray, centres: np.ndarray, steps: int = _LLOYD_STEPS, pinned: np.ndarray | None = None
) -> np.ndarray:
    """Better centres. An empty cluster keeps its own. A row stays in its `pinned` cluster, unless that is -1."""
    labels = np.full(len(rows), -1)
    for _ in range(steps):
        labels, before = nearest(rows, centres), labels
        if pinned is not None:
            labels = np.where(pinned >= 0, pinned, labels)
        if np.count_nonzero(labels != before) < _SETTLED * len(rows):
            break
        members = one_hot(labels, len(centres))
        centres = np.where(members.sum(0)[:, None] > 0, means_by(members, rows), centres)
    return centres


def _joined(centres: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    """Ward's rule: join the two clusters for which that adds least to the sum of squares, until `count` are left."""
    centres, sizes = centres.copy(), np.maximum(sizes, 1e-9)
    is_left = np.ones(len(centres), bool)

    def costs_with(i: int) -> np.ndarray:
        added = ((centres - centres[i]) ** 2).sum(1) / (1 / sizes + 1 / sizes[i])
        added[i] = np.inf
        return np.where(is_left, added, np.inf)

    costs = np.array([costs_with(i) for i in range(len(centres))])
    for _ in range(len(centres) - count):
        i, j = sorted(divmod(int(costs.argmin()), len(centres)))
        centres[i] += (centres[j] - centres[i]) * sizes[j] / (sizes[i] + sizes[j])
        sizes[i] += sizes[j]
        is_left[j] = False
        costs[j] = costs[:, j] = np.inf
        costs[i] = costs[:, i] = costs_with(i)
    return centres[is_left]


def directions(rows: csr_array, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sparse rows as unit vectors among their strongest components (latent semantic analysis).

    Two short histograms over many categories hardly overlap, so only this shows which are alike. The components come
    from a few steps of subspace iteration.
    """
    if not rows.nnz:
        return np.zeros((rows.shape[0], 1))
    basis = rng.standard_normal((rows.shape[0], min(count + 1 + _OVERSAMPLING, rows.shape[0])))
    for _ in range(_POWER_STEPS + 1):
        basis, _ = np.linalg.qr(rows @ (rows.T @ basis))
    projected = rows.T @ basis
    squares, axes = np.linalg.eigh(projected.T @ projected)
    scores = (basis @ axes * np.sqrt(np.maximum(squares, 0)))[:, ::-1][:, : count + 1]
    scores = scores * np.sign(rng.standard_normal(len(scores)) @ scores)
    return scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-12)


class Axes(NamedTuple):
    """Principal axes, (columns, axes), from the strongest down, and the variance along each."""

    axes: np.ndarray
    variances: np.ndarray


def principal_axes(centred: np.ndarray, rng: np.random.Generator) -> Axes:
    """All that are more than rounding."""
    rows = sampled(centred, 2 * _ROWS, rng)
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    # Rounding decides the signs that LAPACK gives.
    axes = axes * np.sign(rng.standard_normal(len(axes)) @ axes)
    is_strong = variances > max(_WEAKEST * variances[-1], 1e-24)
    return Axes(axes[:, is_strong][:, ::-1], variances[is_strong][::-1])


class Scores(NamedTuple):
    """The posterior of a standard Normal latent under probabilistic PCA.

    Attributes:
        means: (rows, size).
        variances: (size,). With the variance of the means, each adds up to 1.
        unexplained: What the components leave of the centred rows.
    """

    means: np.ndarray
    variances: np.ndarray
    unexplained: np.ndarray


def principal_scores(rows: np.ndarray, size: int, rng: np.random.Generator) -> Scores:
    """A component with the variance λ has the posterior variance σ² / λ, where σ² is the mean of those left out.

    If none is left out, σ² is a tenth of the weakest. Noise stands in for components that the rows lack.
    """
    centred = rows - rows.mean(0)
    axes, strengths = principal_axes(centred, rng)
    kept, left_out = strengths[:size], strengths[size:]
    noise = left_out.mean() if len(left_out) else 0.1 * kept.min(initial=np.inf)
    projected = centred @ axes[:, :size]
    lacking = size - len(kept)
    variances = np.concatenate([np.minimum(noise / kept, 0.9), np.full(lacking, 0.5)])
    scores = np.hstack([projected / np.sqrt(kept), rng.standard_normal((len(rows), lacking))])
    return Scores(scores * np.sqrt(1 - variances), variances, centred - projected @ axes[:, :size].T)
