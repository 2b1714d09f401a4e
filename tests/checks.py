"""Assertions and small tools that the engine's tests share."""

import warnings
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

GRANULARITIES = ("total", "kind", "factor", "state", "configuration")
TOTAL = SimpleNamespace(kind="total", factor=None, at={})


def fit(model, X, rounding=1e-9, **options):
    """Fit, and check what every fit promises: finite parameters and a finite history that never rises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = model.fit(X, **{"random_state": 0, **options})
    history = np.asarray(fitted.history)
    assert np.isfinite(history).all(), f"history is not finite: {history}"
    assert fitted.stop_reason != "objective rose"
    slack = 1e-5 if options.get("dtype") == "float32" else rounding
    rises = np.diff(history) - slack * (np.abs(history).max() + 1)
    assert (rises <= 0).all(), f"history rises by {np.diff(history).max():.3g} at step {rises.argmax() + 1}"
    for name, value in fitted.params.items():
        assert np.isfinite(value).all(), f"{name} is not finite"
    return fitted


def assert_sums_to(terms, free_energy):
    """Every term is finite, and each row adds up to its free energy."""
    assert terms.values.shape == (len(free_energy), len(terms.columns))
    assert np.isfinite(terms.values).all(), "a term is not finite"
    gap = np.abs(terms.values.sum(1) - free_energy)
    assert (gap <= 1e-9 * (np.abs(terms.values).sum(1) + 1)).all(), f"terms miss F by {gap.max():.3g}"


def assert_terms(terms, oracles, runs=None, atol=1e-8):
    """Each column holds what each sample's oracle gives for it, and together they leave nothing out."""
    for column, values in zip(terms.columns, terms.values.T, strict=True):
        expected = [oracle.term(column, runs or {}) for oracle in oracles]
        assert_allclose(values, expected, rtol=1e-8, atol=atol, err_msg=str(column))
    assert_allclose(terms.values.sum(1), [oracle.term(TOTAL, {}) for oracle in oracles], rtol=1e-8, atol=atol)


def assert_same_params(actual, expected, rtol=1e-8, atol=1e-10):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=rtol, atol=atol, err_msg=name)


def splits(terms):
    """For each (kind, factor), the variables and axes that its columns are split by."""
    return {(column.kind, column.factor): set(column.at) for column in terms.columns}


def covers(column, kind, factor):
    """Whether a column includes the terms of this kind and factor."""
    return column.kind in ("total", kind) and column.factor in (None, factor)


def simplex(rng, *shape, concentration=2.0):
    return rng.dirichlet(np.full(shape[-1], concentration), shape[:-1])


def covariances(rng, *shape):
    """Random positive definite matrices of `shape`, whose last axis is doubled."""
    root = rng.normal(size=(*shape, shape[-1])) / np.sqrt(2 * shape[-1])
    return root @ root.swapaxes(-1, -2) + 0.4 * np.eye(shape[-1])
