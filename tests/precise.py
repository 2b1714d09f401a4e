"""Gaussian algebra in covariance form, in decimals of 120 digits. Every float converts to one exactly."""

import math
from decimal import Decimal, getcontext
from typing import NamedTuple

import numpy as np

getcontext().prec = 120
_LOG_2PI = Decimal(math.log(2 * math.pi))


def precise(x):
    return np.vectorize(Decimal, otypes=[object])(np.asarray(x, float))


def rounded(x):
    return np.asarray(x, float)


def inverse_logdet(matrix):
    """By Gauss-Jordan elimination of a positive definite matrix."""
    size, logdet = len(matrix), Decimal(0)
    both = np.concatenate([matrix, precise(np.eye(size))], 1)
    for k in range(size):
        logdet += both[k, k].ln()
        row = both[k] / both[k, k]
        both = both - np.outer(both[:, k], row)
        both[k] = row
    return both[:, size:], logdet


def misfit(mean, covariance, noise):
    """-E log N(r; 0, noise) for r of this mean and covariance."""
    inverse, logdet = inverse_logdet(noise)
    return (mean @ inverse @ mean + (inverse * covariance).sum() + logdet + len(mean) * _LOG_2PI) / 2


def observe(mean, covariance, loading, noise, x):
    """The mean and covariance of h given x = loading h + noise, and -log p(x)."""
    innovation, spread = x - loading @ mean, loading @ covariance @ loading.T + noise
    gain = covariance @ loading.T @ inverse_logdet(spread)[0]
    return mean + gain @ innovation, covariance - gain @ loading @ covariance, misfit(innovation, 0, spread)


class Smoothed(NamedTuple):
    """-log p(x), each step's posterior, and the expected -log density of the first step, the moves and the views."""

    energy: Decimal
    means: np.ndarray
    covariances: np.ndarray
    first: float
    moves: float
    views: float


def smooth(x, first_mean, first_noise, dynamics, noise, loading, mean, scale):
    """Kalman's filter and the Rauch-Tung-Striebel smoother, for x (time, channels) with NaN where it is missing."""
    known, x = ~np.isnan(x), precise(np.nan_to_num(x)) - mean
    views = [(loading[seen], np.diag(scale[seen] ** 2), row[seen]) for seen, row in zip(known, x, strict=True)]
    predicted, filtered, energy = [(first_mean, first_noise)], [], Decimal(0)
    for view in views:
        m, p, surprise = observe(*predicted[-1], *view) if len(view[2]) else (*predicted[-1], 0)
        filtered.append((m, p))
        predicted.append((dynamics @ m, dynamics @ p @ dynamics.T + noise))
        energy += surprise
    smoothed, moves = [filtered[-1]], Decimal(0)
    for (m, p), (ahead, spread) in zip(filtered[-2::-1], predicted[-2:0:-1], strict=True):
        later, wide = smoothed[0]
        gain = p @ dynamics.T @ inverse_logdet(spread)[0]
        m, p = m + gain @ (later - ahead), p + gain @ (wide - spread) @ gain.T
        cross = dynamics @ gain @ wide
        moves += misfit(later - dynamics @ m, wide - cross - cross.T + dynamics @ p @ dynamics.T, noise)
        smoothed.insert(0, (m, p))
    seen = [misfit(y - c @ m, c @ p @ c.T, r) for (c, r, y), (m, p) in zip(views, smoothed, strict=True) if len(y)]
    first = misfit(smoothed[0][0] - first_mean, smoothed[0][1], first_noise)
    means, covariances = (rounded(list(part)) for part in zip(*smoothed, strict=True))
    return Smoothed(energy, means, covariances, float(first), float(moves), float(sum(seen)))
