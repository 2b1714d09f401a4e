"""A fit says truly why it stopped, and its history hides nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import fedecomp as fd
from fedecomp import models
from fedecomp.execution.queries import tabulate
from fedecomp.learning.em import Trainer

POINTS = np.random.default_rng(0).normal(size=(60, 2)) + 3 * (np.arange(60) % 2)[:, None]
MODEL = models.gaussian_mixture(2)
PLAIN = {"smoothing": 0, "random_state": 0}


def spoil_step(monkeypatch, step, change):
    """Apply `change(trainer, maximised)` to one M-step."""
    maximise = Trainer.maximise

    def spoilt(trainer, shared, statistics, expectation, iteration, *rest):
        found = maximise(trainer, shared, statistics, expectation, iteration, *rest)
        return change(trainer, found) if iteration == step else found

    monkeypatch.setattr(Trainer, "maximise", spoilt)


def shift_means(trainer, found):
    shared = found.params._replace(values=found.params.values | {"mean": found.params.values["mean"] + 1})
    return found._replace(params=shared, tables=tabulate(trainer.network, shared))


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
    before = MODEL.fit(POINTS, max_iter=2, tol=0, **PLAIN)
    spoil_step(monkeypatch, 3, shift_means)
    with pytest.warns(RuntimeWarning, match="the objective rose by") as caught:
        fit = MODEL.fit(POINTS, tol=tol, **PLAIN)
    assert "rounding" not in str(caught[0].message)
    assert fit.stop_reason == "objective rose" and not fit.converged
    assert_array_equal(fit.history, before.history)
    assert_allclose(fit.history[-1], fit.free_energy(POINTS).sum(), rtol=1e-12)


@pytest.mark.filterwarnings("error")
def test_without_tol_a_rise_within_rounding_shows_in_the_history(monkeypatch):
    spoil_step(monkeypatch, 190, lambda _, found: found._replace(energy=float(found.energy) + 1e-6))
    fit = MODEL.fit(POINTS, max_iter=200, tol=0, **PLAIN)
    assert fit.stop_reason == "max_iter" and fit.n_iter == 200
    assert_allclose(fit.history[189] - fit.history[188], 1e-6, rtol=1e-3)
