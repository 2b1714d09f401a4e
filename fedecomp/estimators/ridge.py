"""Kernel least squares on a set of landmarks, with exact leave-one-out predictions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from sklearn.utils import gen_batches

BLOCK = 2048  # Rows or columns handled at once, so that no scaled copy of all the features exists.
PENALTY_STEP = 4.0
PENALTY_RANGE = (1e-5, 1e3)


def signed_power(values: np.ndarray, power: float) -> np.ndarray:
    """sign(v) |v|^power."""
    return values if power == 1 else np.copysign(np.abs(values) ** power, values)


@dataclass(frozen=True, eq=False)
class Scaling:
    """Clips columns to their training range, takes a signed power, and scales rows to a mean square norm of 1."""

    power: float
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, power: float, standardize: bool) -> Scaling:
        """With `standardize` every column gets the same variance; without it they keep their proportions."""
        mean, deviation = np.empty((2, X.shape[1]))
        for block in gen_batches(X.shape[1], BLOCK):
            values = signed_power(X[:, block].astype(float), power)
            mean[block], deviation[block] = values.mean(axis=0), values.std(axis=0)
        varies = deviation > 1e-12 * np.abs(mean) + 1e-100  # Less than that is rounding error.
        scale = varies / np.where(varies & standardize, deviation, 1.0)
        return cls(power, X.min(axis=0), X.max(axis=0), mean, scale / (np.linalg.norm(scale * deviation) or 1.0))

    def __call__(self, X: np.ndarray, block: slice) -> np.ndarray:
        values = signed_power(np.clip(X[:, block], self.low[block], self.high[block], dtype=float), self.power)
        values -= self.mean[block]
        values *= self.scale[block]
        return values


class Kernel(NamedTuple):
    """1 + a·b on scaled rows if `gamma` is None, else 1 + exp(-gamma |a - b|²). The 1 is the intercept."""

    scaling: Scaling
    gamma: float | None

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        products, left, right = np.zeros((len(A), len(B))), np.zeros(len(A)), np.zeros(len(B))
        for block in gen_batches(A.shape[1], BLOCK):
            a = self.scaling(A, block)
            b = a if B is A else self.scaling(B, block)
            products += a @ b.T
            left += np.einsum("ij,ij->i", a, a)
            right += np.einsum("ij,ij->i", b, b)
        if self.gamma is None:
            return 1 + products
        return 1 + np.exp(self.gamma * (2 * products - left[:, None] - right))


class Ridge(NamedTuple):
    """f(x) = kernel(x, landmarks) @ coefficients."""

    kernel: Kernel
    penalty: float
    coefficients: np.ndarray

    def predict(self, X: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        batches = gen_batches(len(X), BLOCK)
        return np.concatenate([self.kernel(X[rows], landmarks) @ self.coefficients for rows in batches])


class Problem(NamedTuple):
    """Weighted least squares from `X` (samples, columns) to `targets` (samples, classes).

    The solution is judged at the samples `rows`. `probes` holds the features at which to judge each of them, where
    those differ from the ones trained on.
    """

    X: np.ndarray
    targets: np.ndarray
    weight: np.ndarray
    landmarks: np.ndarray
    rows: np.ndarray
    probes: np.ndarray | None


class Trial(NamedTuple):
    """A solution, its predictions at the judged samples with each left out in turn, and their squared error."""

    ridge: Ridge
    predictions: np.ndarray
    error: float


def fit_ridge(problem: Problem, kernel: Kernel, penalty: float = 0.1) -> Trial:
    """Minimise Σ wᵢ |f(xᵢ) - tᵢ|² + penalty |f|², moving from the given penalty while leave-one-out error falls.

    With k = kernel(xᵢ, landmarks), p the same for its probe and H the Hessian, leaving sample i out changes the
    prediction at the probe by -wᵢ (pᵀH⁻¹k) (tᵢ - f(xᵢ)) / (1 - wᵢ kᵀH⁻¹k).
    """
    X, targets, weight, landmarks, rows, probes = problem
    gram = kernel(landmarks, landmarks)
    hessian, gradient = np.zeros_like(gram), np.zeros((len(gram), targets.shape[1]))
    own = np.empty((len(rows), len(gram)))
    for batch in gen_batches(len(X), BLOCK):
        design = gram[batch] if landmarks is X else kernel(X[batch], landmarks)
        inside = (batch.start <= rows) & (rows < batch.stop)
        own[inside] = design[rows[inside] - batch.start]
        gradient += design.T @ (weight[batch, None] * targets[batch])
        design = design * np.sqrt(weight[batch, None])
        hessian += design.T @ design
    # Kernels of few columns or of repeated rows are singular: lift the directions that rounding has erased.
    hessian[np.diag_indices_from(hessian)] += 1e-14 * (np.trace(hessian) + PENALTY_RANGE[1] * np.trace(gram))
    probed = own if probes is None else kernel(probes, landmarks)

    def solve(penalty: float) -> Trial:
        root = cholesky(hessian + penalty * gram, lower=True, overwrite_a=True, check_finite=False)
        coefficients = cho_solve((root, True), gradient, check_finite=False)
        k = solve_triangular(root, own.T, lower=True, check_finite=False)
        p = k if probes is None else solve_triangular(root, probed.T, lower=True, check_finite=False)
        leverage = weight[rows] * np.einsum("mi,mi->i", k, k)
        influence = weight[rows] * np.einsum("mi,mi->i", p, k) / np.maximum(1 - leverage, 1e-12)
        predictions = probed @ coefficients - influence[:, None] * (targets[rows] - own @ coefficients)
        error = np.average(np.square(predictions - targets[rows]).sum(axis=1), weights=weight[rows])
        return Trial(Ridge(kernel, penalty, coefficients), predictions, float(error))

    return _descend(solve, penalty)


def _descend(solve: Callable[[float], Trial], start: float) -> Trial:
    """Walk the penalty down, or else up, for as long as a step lowers the error by a thousandth."""
    low, high = PENALTY_RANGE

    @cache
    def trial_at(step: int) -> Trial:
        return solve(start * PENALTY_STEP**step)

    def improves(step: int, on: int) -> bool:
        return low <= start * PENALTY_STEP**step <= high and trial_at(step).error < 0.999 * trial_at(on).error

    best = 0
    for direction in (-1, 1):
        while improves(best + direction, on=best):
            best += direction
    return trial_at(best)
