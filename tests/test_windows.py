"""Long chains that are cut into windows give what whole chains give."""

import jax
import numpy as np
import pytest
from checks import assert_same_params, fit
from numpy.testing import assert_allclose, assert_array_equal
from oracles import forward_gaussian

import fedecomp as fd
from fedecomp import models
from fedecomp.execution import layout
from fedecomp.execution.windows import Windows

LENGTHS = (700, 40, 0, 257, 1, 520)


def regimes(length, seed=0):
    rng = np.random.default_rng([seed, length])
    return 2.0 * rng.integers(3, size=length).repeat(4)[:length, None] + rng.normal(size=(length, 2))


@pytest.fixture
def verdicts(monkeypatch):
    """Whether the windows joined up, each time that was checked."""
    found, check = [], Windows.join_up
    monkeypatch.setattr(Windows, "join_up", lambda *arguments: found.append(check(*arguments)) or found[-1])
    return found


@pytest.mark.parametrize(("longest", "margin"), [(256, 48), (512, 128), (16, 0), (9, 4)])
def test_cores_tile_each_sample_and_keep_their_margins(longest, margin):
    lengths = np.r_[0, 1, longest, longest + 1, np.random.default_rng(0).integers(20 * longest, size=50)]
    windows = Windows.of(lengths, longest, margin)
    assert (windows.lengths <= longest).all() and (windows.starts + windows.lengths <= windows.totals).all()
    for sample, length in enumerate(lengths):
        mine = windows.owners == sample
        begins, ends = windows.cores[:, mine] + windows.starts[mine]
        assert_array_equal([0, *ends], [*begins, length])
        assert (windows.cores[0, mine][1:] >= margin).all()
        assert ((windows.lengths - windows.cores[1])[mine][:-1] >= margin).all()


def everything(model, X):
    fitted = fit(model, X, max_iter=3, tol=0, sample_weight=np.arange(len(LENGTHS)) + 0.5)
    pooled, posterior = fitted.decompose(X, "configuration", keep={"time": 3}), fitted.posterior(X)
    results = [fitted.history, fitted.free_energy(X), pooled.values, fitted.scores(X).values]
    return fitted.params, [*results, *map(np.concatenate, posterior.values())]


@pytest.mark.parametrize("name", ["mixture_hmm", "autoregressive_hmm", "input_output_hmm", "linear_dynamical_system"])
def test_a_fit_and_its_results_are_those_of_whole_chains(name, verdicts, monkeypatch):
    model, X = getattr(models, name)(*(2, 2)[: 1 + (name == "mixture_hmm")]), list(map(regimes, LENGTHS))
    if name == "input_output_hmm":
        X = {"x": X, "u": [regimes(length, 1) for length in LENGTHS]}
    elif name != "autoregressive_hmm":
        X[0][140:160:3] = X[0][300, 0] = np.nan
    # So few samples would cost less whole.
    monkeypatch.setattr(layout.Layout, "_cost", lambda self, _: self.windows is None)
    params, results = everything(model, X)
    assert sum(verdicts) >= 8
    monkeypatch.setattr(layout, "_SMALL_JOB_WINDOWS", ())
    whole_params, whole_results = everything(model, X)
    # A search's measured curvature magnifies rounding, most of all along a common shift of a row of logits.
    tolerance = 2e-3 if name == "input_output_hmm" else 1e-7
    assert_same_params(params, whole_params, rtol=tolerance, atol=tolerance)
    for ours, whole in zip(results, whole_results, strict=True):
        assert_allclose(ours, whole, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("stay", "expected"), [(0.6, [True]), (0.87, [False, True]), (1.0, [False, False])])
def test_margins_widen_until_the_chain_forgets(stay, expected, verdicts):
    x = np.random.default_rng(0).normal(size=(12_000, 1))
    transition = np.array([[stay, 1 - stay], [1 - stay, stay]])
    params = {"start": np.array([0.3, 0.7]), "transition": transition, "mean": np.array([[0], [0.02]]), "scale": 1.0}
    energy = models.gaussian_hmm(2).with_params(params).free_energy([x] * 20)
    assert_allclose(energy, forward_gaussian(params, x), rtol=1e-12)
    assert verdicts == expected


def test_windows_whose_posteriors_agree_are_not_trusted():
    """The overlap of two windows favours one state so much that both choose it, but all the rest favours the other."""
    x = np.r_[np.full(152, -0.2), np.full(96, 0.5), np.full(152, -0.2)][:, None]
    params = {"start": np.full(2, 0.5), "transition": np.eye(2), "mean": np.array([[-1.0], [1.0]]), "scale": 1.0}
    fitted = models.gaussian_hmm(2).with_params(params)
    assert_allclose(fitted.free_energy([x, x]), forward_gaussian(params, x), rtol=1e-12)
    assert (fitted.posterior([x, x])["z"][..., 0] > 0.999).all()


def test_an_impossible_value_in_a_window_names_its_sample():
    params = {"start": [0.5, 0.5], "transition": np.full((2, 2), 0.5), "emission": [[0.2, 0.8, 0], [0.6, 0.4, 0]]}
    X = np.random.default_rng(0).integers(2, size=(3, 600))
    X[2, 400] = 2
    with pytest.raises(fd.NumericalError, match="sample 2"):
        models.categorical_hmm(2).with_params(params).free_energy(X)


def test_a_small_query_on_longer_sequences_compiles_nothing():
    params = {"start": [0.3, 0.7], "transition": np.full((2, 2), 0.5), "mean": np.eye(2), "scale": 1.0}
    fitted = models.gaussian_hmm(2).with_params(params)
    fitted.free_energy([regimes(50, seed) for seed in range(32)])
    events = []

    def count(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for lengths in ([300] * 20, [900, 35, 1500]):
            fitted.free_energy([regimes(n, seed) for seed, n in enumerate(lengths)])
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert not [event for event in events if event.endswith("backend_compile_duration")]
