"""A fit says truly why it stopped, and its history hides nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from stepping import raise_step

import fedecomp as fd
from fedecomp import models
from fedecomp.learning import em
from fedecomp.learning.stopping import Record

POINTS = np.random.default_rng(0).normal(size=(60, 2)) + 3 * (np.arange(60) % 2)[:, None]
MODEL = models.gaussian_mixture(2)
PLAIN = {"smoothing": 0, "random_state": 0}


def test_each_way_to_end_has_its_reason(tmp_path):
    converged = MODEL.fit(POINTS, **PLAIN)
    with pytest.warns(ConvergenceWarning):
        late = MODEL.fit(POINTS, max_iter=2, tol=1e-12, **PLAIN)
    fits = [converged, late, MODEL.fit(POINTS, max_iter=0), late.partial_fit(POINTS), MODEL.with_params(late.params)]
    assert [fit.stop_reason for fit in fits] == ["converged", "max_iter", "max_iter", "partial_fit", "with_params"]
    assert [fit.converged for fit in fits] == [True, False, False, False, False]
    for fit in fits:
        fit.free_energy(POINTS)
        fit.save(tmp_path / "fit")
        assert fd.load(tmp_path / "fit").stop_reason == fit.stop_reason


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("tol", [0, 1e-12])
def test_a_step_that_raises_the_objective_is_undone_and_reported(monkeypatch, tol):
    """Under acceleration, leaps are only rejected, until a plain step fails too."""
    raise_step(monkeypatch, 3, 28)
    before = MODEL.fit(POINTS, max_iter=2, tol=0, **PLAIN)
    with pytest.warns(RuntimeWarning, match="the objective rose by 28 nats") as caught:
        fit = MODEL.fit(POINTS, tol=tol, n_init=1, **PLAIN)
    assert "rounding" not in str(caught[0].message)
    assert fit.stop_reason == "objective rose" and not fit.converged
    assert_array_equal(fit.history, before.history)
    assert_allclose(fit.history[-1], fit.free_energy(POINTS).sum(), rtol=1e-12)


@pytest.mark.filterwarnings("error")
def test_without_tol_a_rise_within_rounding_shows_in_the_history(monkeypatch):
    raise_step(monkeypatch, 90, 1e-6)
    fit = MODEL.fit(POINTS, tol=0, **PLAIN)
    assert fit.stop_reason == "max_iter" and fit.n_iter == 100
    assert_allclose(fit.history[89] - fit.history[88], 1e-6, rtol=1e-3)


@pytest.mark.parametrize("steps", [7, 40, 500])
@pytest.mark.parametrize("rate", [0.9, 0.999])
def test_the_gain_left_is_at_least_what_a_geometric_series_has_left(steps, rate):
    left = 5 * rate ** (np.arange(steps) / (1 + steps // 100))
    assert left[-1] <= Record.of(100 + left).left <= 2 * left[-1]


def test_gains_that_do_not_shrink_have_no_end_in_sight():
    assert Record.of(-1e-7 * 1.01 ** np.arange(50)).left == np.inf
    assert Record.of([3.0, 1.0, 1.0, 1.0]).left == np.inf


@pytest.mark.filterwarnings("error")
def test_beyond_its_budget_a_fit_ends_at_a_negligible_gain_without_claiming_convergence(monkeypatch):
    X, model = np.random.default_rng(1).normal(size=(60, 2)), models.gaussian_mixture(2)
    options = {"n_init": 1, "random_state": 0}
    whole = model.fit(X, **options)
    monkeypatch.setattr(em, "_BUDGET", 1)
    monkeypatch.setattr(em, "_FOR_EACH_PARAMETER", 100)
    short = model.fit(X, **options)
    assert whole.converged and (short.stop_reason, short.converged) == ("negligible gain", False)
    assert_array_equal(short.history, whole.history[: short.n_iter])
    assert model.fit(X, max_iter=1000, **options).converged
