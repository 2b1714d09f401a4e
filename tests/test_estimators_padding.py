"""Sequences that are padded with NaN count as the unpadded ones, in fitting and in every estimator's output."""

import numpy as np
import pytest
from fedecomp.models import gaussian_hmm
from tasks import sequences

import fedecomp as fd

HMM, OPTIONS = gaussian_hmm(2), {"max_iter": 3, "tol": 0, "random_state": 0}


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (fd.FreeEnergyFeatures(HMM, keep={"time": 2}, **OPTIONS), "transform"),
        (fd.TOPFeatures(HMM, **OPTIONS), "transform"),
        (fd.GenerativeClassifier(HMM, **OPTIONS), "decision_function"),
        (fd.FreeEnergyClassifier(HMM, **OPTIONS), "decision_function"),
    ],
    ids=["pooled terms", "scores", "generative", "classifier"],
)
def test_padding_changes_nothing(estimator, method):
    X, y = sequences(24)
    padded = np.array([np.pad(x, ((0, 100 - len(x)), (0, 0)), constant_values=np.nan) for x in X])
    expected = getattr(estimator.fit(X, y), method)(X)
    np.testing.assert_allclose(getattr(estimator, method)(padded), expected, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(getattr(estimator.fit(padded, y), method)(X), expected, rtol=1e-6, atol=1e-6)
