"""The default classifier of terms: the generative rule, plus kernel ridges as far as held-out samples support them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from fedecomp.estimators.labels import LogitClassifier, check_labels, check_weights, class_prior
from fedecomp.estimators.ridge import Kernel, Problem, Scaling, Trial, fit_ridge
from fedecomp.learning.options import Seed, generator

# A kernel to try: (power, standardize, gamma).
Candidate = tuple[float, bool, float | None]

KERNELS = (
    *((1.0, True, gamma) for gamma in (None, 0.25, 1.0)),
    *((0.5, True, gamma) for gamma in (None, 0.5)),
    *((0.5, False, gamma) for gamma in (None, 0.25, 1.0, 4.0)),
)
SCREENED = 1000  # Every kernel is tried on this many samples, and at most FINALISTS go on to all of them.
FINALISTS = 2
JUDGED = 2000  # Held-out samples that choose the penalties and the stack's weights.
EVIDENCE = 4.0  # Nats of held-out log-likelihood that the ridges must add to the generative rule to be used.


class Energies(NamedTuple):
    """Each sample's free energy under each class's model (samples, classes), and its length (samples,)."""

    free_energy: np.ndarray
    lengths: np.ndarray

    def take(self, rows: np.ndarray) -> Energies:
        return Energies(self.free_energy[rows], self.lengths[rows])

    def votes(self) -> list[np.ndarray]:
        """Increasing functions of -F. The logarithm keeps a few huge margins from setting everyone's confidence."""
        margin = self.free_energy - self.free_energy.min(axis=1, keepdims=True)
        return [-np.log1p(margin), -margin, -margin / self.lengths[:, None]]


class HeldOut(NamedTuple):
    """The features and energies of the training samples `rows`, from models that were not fitted on them."""

    rows: np.ndarray
    features: np.ndarray
    energies: Energies


class _Stack(NamedTuple):
    """The weights of the votes and then of the ridges, and their penalised log loss."""

    weights: np.ndarray
    loss: float


class StackedRidgeClassifier(LogitClassifier, BaseEstimator):
    """A softmax over a weighted sum of linear and RBF kernel ridges, with nothing to tune.

    Scalings, kernels, penalties and weights are chosen from leave-one-out predictions. It takes any dense features.
    Inside `FreeEnergyClassifier` the free energies vote too, and the ridges are used only if they improve on them.

    Parameters
    ----------
    kernels : the candidates, as (power, standardize, gamma): a signed power of the features, whether to give every
        column the same variance, and the RBF's gamma on rows of mean square norm 1, or None for a linear kernel.
    landmarks : the most training samples that the kernels are expanded on. With more samples than that the kernels are
        of low rank (Nyström), and the time is linear in the samples.
    random_state : seeds the choice of landmarks and of the samples that judge the kernels.

    Attributes
    ----------
    ridges_ : the ridges in use; empty where the generative rule decides alone.
    weights_ : the weights of the log class prior, of the generative votes if any, and of `ridges_`.
    loss_ : the penalised log loss of the stack of all votes and ridges, summed over the judged samples, in nats.
    """

    def __init__(
        self, kernels: Sequence[Candidate] = KERNELS, landmarks: int = 3000, random_state: Seed = None
    ) -> None:
        self.kernels = kernels
        self.landmarks = landmarks
        self.random_state = random_state

    def fit(
        self, X: Any, y: ArrayLike | None, sample_weight: ArrayLike | None = None, *, held_out: HeldOut | None = None
    ) -> Self:
        """Fit on features `X` (samples, columns). With `held_out`, predictions need the samples' `energies`."""
        if not isinstance(self.landmarks, int | np.integer) or self.landmarks < 1:
            raise ValueError(f"landmarks must be a positive integer; got {self.landmarks!r}.")
        if not self.kernels:
            raise ValueError("kernels must list at least one (power, standardize, gamma), such as (1, True, None).")
        X, y = validate_data(self, X, y, dtype=(np.float64, np.float32))
        weight = check_weights(sample_weight, len(X))
        self.classes_, codes = check_labels(y, weight)
        self.log_prior_ = np.log(class_prior(codes, weight))
        problem, energies = self._pose(X, codes, weight / weight[weight > 0].mean(), held_out)
        self.landmarks_ = problem.landmarks
        votes = self._votes(len(problem.rows), energies)
        truth, weight = codes[problem.rows], problem.weight[problem.rows]

        trials = _fit_ridges(problem, self.kernels, votes, truth)
        full = _stack(votes, trials, truth, weight)
        self.loss_ = full.loss
        weights = full.weights if held_out is None else _simplest_adequate(full, votes, truth, weight).weights
        used = np.flatnonzero(weights[len(votes) :])
        self.ridges_ = [trials[index].ridge for index in used]
        self.weights_ = np.concatenate([weights[: len(votes)], weights[len(votes) + used]])
        return self

    def logits(self, X: Any, energies: Energies | None = None) -> np.ndarray:
        """Log class probabilities up to a constant per sample: (samples, classes)."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=(np.float64, np.float32), reset=False)
        votes = self._votes(len(X), energies) + [ridge.predict(X, self.landmarks_) for ridge in self.ridges_]
        if len(votes) != len(self.weights_):
            raise ValueError("This classifier was fitted beside free energies: predict with its FreeEnergyClassifier.")
        return np.tensordot(self.weights_, votes, 1)

    def _votes(self, samples: int, energies: Energies | None) -> list[np.ndarray]:
        """Each (samples, classes): the log class prior, then the votes of the free energies if there are any."""
        log_prior = np.tile(self.log_prior_, (samples, 1))
        return [log_prior] if energies is None else [log_prior, *energies.votes()]

    def _pose(
        self, X: np.ndarray, codes: np.ndarray, weight: np.ndarray, held_out: HeldOut | None
    ) -> tuple[Problem, Energies | None]:
        """Draw the landmarks and the judged samples."""
        random = generator(self.random_state)
        targets = np.eye(len(self.classes_))[codes] - np.exp(self.log_prior_)
        order = random.permutation(np.flatnonzero(weight))
        landmarks = X if len(X) <= self.landmarks else X[order[: self.landmarks]]
        if held_out is None:
            return Problem(X, targets, weight, landmarks, order[:JUDGED], None), None
        chosen = random.permutation(np.flatnonzero(weight[held_out.rows]))[:JUDGED]
        problem = Problem(X, targets, weight, landmarks, held_out.rows[chosen], held_out.features[chosen])
        return problem, held_out.energies.take(chosen)


def _simplest_adequate(full: _Stack, votes: list[np.ndarray], truth: np.ndarray, weight: np.ndarray) -> _Stack:
    """The generative votes alone, those with the class prior, or the `full` stack: each must earn what it adds."""
    log_prior, *generative = votes
    alone = _stack([np.zeros_like(log_prior), *generative], [], truth, weight)
    with_prior = _stack(votes, [], truth, weight)
    costs = [alone.loss, with_prior.loss + EVIDENCE / 2, full.loss + EVIDENCE]
    return [alone, with_prior, full][np.argmin(costs)]


def _fit_ridges(
    problem: Problem, candidates: Sequence[Candidate], votes: list[np.ndarray], truth: np.ndarray
) -> list[Trial]:
    """Fit every kernel; on many samples, fit only those that did best on a few."""
    scaling = cache(partial(Scaling.fit, problem.X))
    kernels = [Kernel(scaling(power, standardize), gamma) for power, standardize, gamma in candidates]
    if len(problem.X) <= SCREENED:
        return [fit_ridge(problem, kernel) for kernel in kernels]

    rows = problem.rows[:SCREENED]
    X = problem.X[rows]
    probes = None if problem.probes is None else problem.probes[:SCREENED]
    few = Problem(X, problem.targets[rows], problem.weight[rows], X, np.arange(len(rows)), probes)
    trials = [fit_ridge(few, kernel) for kernel in kernels]
    weights = _stack([vote[:SCREENED] for vote in votes], trials, truth[:SCREENED], few.weight).weights
    share = weights[len(votes) :] * [trial.predictions.std() for trial in trials]
    ranked = np.lexsort(([trial.error for trial in trials], -share))
    finalists = [trials[index].ridge for index in ranked[:FINALISTS]]
    return [fit_ridge(problem, ridge.kernel, ridge.penalty) for ridge in finalists]


def _stack(votes: list[np.ndarray], trials: list[Trial], truth: np.ndarray, weight: np.ndarray) -> _Stack:
    """Non-negative weights that minimise the log loss of softmax(Σ weight · scores), and that loss.

    An L1 penalty, ten times heavier on the ridges, shrinks toward the generative rule (Eq. 8's w_G) and keeps the
    weights finite where the classes are separable.
    """
    scores = np.array(votes + [trial.predictions for trial in trials])
    scores -= scores.mean(axis=2, keepdims=True)
    spread = np.sqrt(np.square(scores).mean(axis=(1, 2)))
    spread[spread < 1e-12] = 1.0
    scores /= spread[:, None, None]
    penalty = np.repeat([0.03, 0.3], [len(votes), len(trials)])
    correct = np.eye(scores.shape[2])[truth]

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = log_softmax(np.tensordot(weights, scores, 1), axis=1)
        slope = np.tensordot(scores, weight[:, None] * (np.exp(log_p) - correct), 2)
        return penalty @ weights - weight @ (correct * log_p).sum(axis=1), penalty + slope

    least = np.zeros(len(scores))
    least[1 : len(votes)] = 1e-6  # Where nothing predicts the held-out labels, the lowest free energy still wins.
    best = minimize(objective, least, jac=True, method="L-BFGS-B", bounds=[(low, None) for low in least])
    return _Stack(best.x / spread, float(best.fun))
