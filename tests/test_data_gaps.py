"""Missing values: which samples have partial ones, and sequences padded with them."""

import numpy as np

from fedecomp.data import Axes, Source


def encoded(X):
    source = Source(X, {"x": Axes(("time", "channel"))}, {})
    return source.encode([source.settle("x", plates=("time",), kind="real")], {}, {})


def test_partly_missing_samples_in_views_and_stretches():
    X = [np.ones((length, 2)) for length in (4, 0, 6, 3)]
    X[0][1] = np.nan
    X[2][4, 0] = np.nan
    data = encoded(X)
    assert data.partly_missing().tolist() == [False, False, True, False]
    assert data.subset([2, 0, 2]).partly_missing().tolist() == [True, False, True]
    stretches = data.cut(np.array([2, 2, 0]), np.array([0, 3, 0]), np.array([3, 3, 4]))
    assert stretches.partly_missing().tolist() == [False, True, False]
    assert not encoded(X[:2]).partly_missing().any()
