"""The executor's policy, and the pool of threads that it runs on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose

from fedecomp import models
from fedecomp.execution import groups, passes, stacks, threads
from fedecomp.execution.executor import Form, fall_back
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.threads import Tasks, raise_if_stopped

SECONDS = 60


@pytest.mark.parametrize(
    ("form", "failed", "expected"),
    [
        (Form(), {}, Form()),
        (Form(), {"cut": True}, Form()),
        (Form(), {"out_of_range": True}, Form("log")),
        (Form(), {"out_of_range": True, "cut": True}, Form(level=WHOLE)),
        (Form("log"), {"cancelled": True}, Form(residual=True)),
        (Form(), {"cancelled": True, "out_of_range": True}, Form(residual=True)),
        (Form(level=1), {"seams_differ": True}, Form(level=2)),
        (Form("log", residual=True), {"cancelled": True, "out_of_range": True}, Form("log", residual=True)),
    ],
)
def test_each_failed_check_leads_to_its_exact_form(form, failed, expected):
    assert fall_back(form, **failed) == expected


def test_a_stack_stays_on_logarithms_for_some_passes_and_is_then_tried_again(monkeypatch):
    modes, attempt = [], passes._EStepJob.attempt

    def record(self, placed, form, totals):
        modes.append(form.mode)
        return attempt(self, placed, form, totals)

    monkeypatch.setattr(passes._EStepJob, "attempt", record)
    # A left-to-right chain whose data runs right to left.
    fixed = {"transition": np.array([[0.5, 0.5], [0, 1]]), "mean": np.array([[0.0], [1.0]]), "scale": 0.02}
    x = np.repeat([1.0, 0.0], 20)[:, None]
    fit(models.gaussian_hmm(2), [x], init=fixed | {"start": [0.5, 0.5]}, fixed=list(fixed), max_iter=9, tol=0)
    assert modes == ["scaled", *["log"] * 8, "scaled", "log", "log"]


@pytest.fixture
def one_thread(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_POOL", pool)
        yield


def test_fits_side_by_side_and_their_stacks_share_even_a_single_thread(one_thread, monkeypatch):
    monkeypatch.setattr(stacks, "CORES", 3)
    monkeypatch.setattr(groups, "_FITS_AT_ONCE", 3)
    X = np.random.default_rng(0).normal(size=(5, 1000, 2))
    members = np.arange(5000).reshape(5, 1000)
    fits = models.gaussian_mixture(1).fit_groups(X.reshape(-1, 2), members, max_iter=2, tol=0, smoothing=0)
    assert_allclose([fitted.params["mean"][0] for fitted in fits], X.mean(1), atol=1e-12)


def test_an_interruption_ends_the_tasks_of_tasks_before_it_is_raised():
    started, ended = threading.Event(), []

    def inner():
        started.set()
        try:
            for _ in range(SECONDS * 100):
                raise_if_stopped()
                threading.Event().wait(0.01)
        except Exception as error:
            ended.append(type(error).__name__)
            raise

    def outer():
        with Tasks() as tasks:
            return tasks.result(tasks.start(inner))

    with pytest.raises(KeyboardInterrupt), Tasks() as tasks:
        tasks.start(outer)
        assert started.wait(SECONDS)
        raise KeyboardInterrupt
    assert ended == ["CancelledError"]
    raise_if_stopped()
