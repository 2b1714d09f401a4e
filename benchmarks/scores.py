"""Held-out log likelihood of any library's parameters, in nats per vector or token, computed without fedecomp."""

from typing import Any

import numpy as np
from scipy import sparse, special, stats


def _emissions(params: dict[str, Any], X: np.ndarray) -> np.ndarray:
    return stats.norm.logpdf(X[..., None, :], params["mean"], params["scale"]).sum(-1)


def mixture(params: dict[str, Any], X: np.ndarray) -> float:
    return float(special.logsumexp(_emissions(params, X), axis=-1, b=params["weight"]).mean())


def hmm(params: dict[str, Any], X: np.ndarray) -> float:
    belief, steps = params["start"], []
    for emission in _emissions(params, X).swapaxes(0, 1):
        joint = np.log(belief) + emission
        steps.append(np.logaddexp.reduce(joint, axis=-1, keepdims=True))
        belief = np.exp(joint - steps[-1]) @ params["transition"]
    return float(np.mean(steps))


def ppca(params: dict[str, Any], X: np.ndarray) -> float:
    covariance = params["loading"] @ params["loading"].T + params["scale"] ** 2 * np.eye(X.shape[1])
    return float(stats.multivariate_normal.logpdf(X, params["mean"], covariance).mean())


def topics(params: dict[str, Any], X: sparse.csr_matrix) -> float:
    """Document completion: half of each document's tokens give its mix, and the others are scored.

    A hundredth of each topic is spread over all words, so that a word unseen in training costs every library the same.
    """
    words = np.asarray(params["words"], float)
    words = (0.99 * words / words.sum(1, keepdims=True) + 0.01 / X.shape[1]).T[X.indices]
    seen = np.random.default_rng(0).binomial(X.data.astype(int), 0.5)
    documents = np.arange(X.shape[0]).repeat(np.diff(X.indptr))
    mix = np.ones((X.shape[0], words.shape[1]))
    for _ in range(20):
        share = seen / np.einsum("nk,nk->n", words, mix[documents])
        mix = 0.1 + mix * (sparse.csr_array((share, np.arange(X.nnz), X.indptr)) @ words)
        mix /= mix.sum(1, keepdims=True)
    return float(np.average(np.log(np.einsum("nk,nk->n", words, mix[documents])), weights=X.data - seen))
