"""Use fits in other processes, after this one has used JAX. It is run as a script, and must end."""

import concurrent.futures
import multiprocessing

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedecomp as fd
from fedecomp import models

POINTS = np.random.default_rng(0).normal(size=(20, 2))
SECONDS = 120
inherited = []


def fit(X):
    return models.gaussian_mixture(1).fit(X, max_iter=2, tol=0)


def score(fitted):
    return fitted.free_energy(POINTS)


def score_inherited(X):
    return inherited[0].free_energy(X)


def main():
    fitted = fit(POINTS)
    inherited.append(fitted)
    unused, used = (fitted.model.with_params(fitted.params) for _ in range(2))
    classifier = fd.GenerativeClassifier(fitted.model, max_iter=2, tol=0).fit(POINTS, np.arange(20) % 2)
    expected = score(used)
    tasks = [(fit, POINTS), (fitted.model.fit, POINTS), (score_inherited, POINTS), (fitted.decompose, POINTS)]
    tasks += [(score, fitted), (score, unused), (score, used), (classifier.predict, POINTS)]
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1) as pool:
        for function, argument in tasks:
            with pytest.raises(RuntimeError, match="spawn"):
                pool.map_async(function, [argument]).get(SECONDS)
    with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
        for function, argument in tasks:
            with pytest.raises(RuntimeError, match="spawn"):
                executor.submit(function, argument).result(SECONDS)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_allclose(pool.map(score, [fitted, used]), [expected] * 2)
    assert_allclose(joblib.Parallel(2)([joblib.delayed(fitted.free_energy)(POINTS)]), [expected])


if __name__ == "__main__":
    main()
