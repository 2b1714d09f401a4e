"""The default fit finds optima that one k-means start misses. Each is judged by the truth that made its data."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Categorical, Dirichlet, Normal
from numpyro.distributions.constraints import positive, unit_interval

import fedecomp as fd
from fedecomp import models
from fedecomp.learning.descent import Descent
from fedecomp.learning.initialise import guesses
from fedecomp.learning.initialise.clustering import widths
from fedecomp.learning.initialise.features import Observations
from fedecomp.learning.initialise.numbering import Odds, fitting_labels, fitting_odds
from fedecomp.learning.initialise.starts import Starter

START = {"max_iter": 0}


def groups(means, count=100, seed=0):
    """Normal around these means, beside a channel of noise."""
    return np.random.default_rng(seed).normal(
        np.c_[np.repeat(means, count), np.zeros(np.sum(count * np.ones(len(means), int)))]
    )


def first_channel(fitted):
    return np.sort(fitted.params["mean"][:, 0])


@pytest.mark.parametrize("seed", range(3))
def test_the_first_start_finds_groups_beside_noise_in_any_unit(seed):
    X = groups([0, 10, 20], seed=seed) * [1, 1000]
    assert_allclose(first_channel(models.gaussian_mixture(3).fit(X, random_state=seed, **START)), [0, 10, 20], atol=0.4)


def test_neither_distance_nor_a_wild_value_widens_a_channel():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=500)
    columns = np.c_[noise, noise + 100 * (np.arange(500) % 2), np.r_[noise[1:], 1e9], np.ones(500)]
    assert_allclose(widths(columns, rng), [1, 2, 1, 1], rtol=0.3)


def test_moves_lead_out_of_an_optimum_that_all_starts_share(monkeypatch):
    """The starts put two states on the first group, and one on the others. One is hopeless, so that they disagree."""
    X = groups([0, 30, 40])
    labels = np.r_[X[:100, 0] > 0, np.full(200, 2)]

    def start(self, number, rng):
        probabilities = np.full((300, 3), 1 / 3) if number == 1 else np.eye(3)[labels]
        return self.fitted_to({"z": guesses.Guess(probabilities)}, self._first, number, 1, rng)

    monkeypatch.setattr(Starter, "start", start)
    model = models.gaussian_mixture(3)
    assert_allclose(first_channel(model.fit(X, random_state=0, n_init=1)), [0, 0, 35], atol=3)
    assert_allclose(first_channel(model.fit(X, random_state=0)), [0, 30, 40], atol=0.4)


def test_a_trial_that_fails_only_loses_unless_all_do(monkeypatch):
    advance, calls = Descent.advance, itertools.count()

    def failing(self, *limits):
        if next(calls) < failures:
            raise fd.NumericalError("Not finite.")
        advance(self, *limits)

    monkeypatch.setattr(Descent, "advance", failing)
    X, failures = groups([0, 10, 20]), 4
    assert_allclose(first_channel(models.gaussian_mixture(3).fit(X, random_state=0)), [0, 10, 20], atol=0.4)
    failures = np.inf
    with pytest.raises(fd.NumericalError, match="Not finite"):
        models.gaussian_mixture(3).fit(X, random_state=0)


def test_the_seed_decides_the_search_and_a_stream_gives_what_memory_gives():
    X, model = groups([0, 3, 6]), models.gaussian_mixture(3)
    first, again = (model.fit(X, random_state=1) for _ in range(2))
    assert_array_equal(first.history, again.history)
    streamed = model.fit(fd.batches([X[:170], X[170:]]), random_state=1)
    assert_allclose(streamed.history[-1], first.history[-1], atol=0.01)
    assert_allclose(streamed.params["mean"], first.params["mean"], atol=0.05)


def test_a_subsample_keeps_a_state_of_three_samples_in_a_hundred_thousand():
    X = groups([0, 10, 100], np.array([50_000, 50_000, 3]))
    for seed in range(3):
        start = models.gaussian_mixture(3).fit(X, random_state=seed, **START)
        assert_allclose(first_channel(start), [0, 10, 100], atol=1.5)


@pytest.mark.parametrize("kind", ["frequencies", "spread", "dynamics"])
def test_windows_tell_regimes_of_one_mean_apart(kind):
    rng, regime = np.random.default_rng(0), np.arange(4000) // 100 % 2
    x = rng.normal(size=4000) * (1 + regime * (kind == "spread"))
    for t in range(1, 4000 * (kind == "dynamics")):
        x[t] += (0.6 - 1.2 * regime[t]) * x[t - 1]
    values, units = x[:, None], np.ones(1)
    if kind == "frequencies":
        values, units = np.eye(6)[np.where(rng.random(4000) < 0.5 * regime, 5, rng.integers(6, size=4000))], np.zeros(6)
    seen = Observations(values, units, np.zeros((4000, 0)), np.zeros(4000, int))
    agreement = np.mean(guesses.windows(6, seen, 2, rng).probabilities.argmax(1) == regime)
    assert max(agreement, 1 - agreement) > 0.85


@pytest.mark.parametrize("cyclic", [False, True])
def test_clusters_are_numbered_as_the_zeros_of_a_chain_demand(cyclic):
    path = np.tile(np.repeat(np.arange(5), 4), 3)
    allowed = np.eye(5) + np.eye(5, k=1) + cyclic * np.eye(5, k=-4)
    odds = Odds(-20.0 * (np.arange(5) > 0), -20.0 * (allowed == 0), None)
    runs = np.zeros(60, int) if cyclic else np.arange(60) // 20
    assert odds.moves_forward != cyclic
    assert_array_equal(fitting_odds(np.eye(5)[[3, 0, 4, 2, 1]][path], odds, runs).argmax(1), path)


def test_clusters_are_numbered_by_the_labels():
    states = np.arange(12) % 3
    known = np.eye(3)[states] * (np.arange(12) < 2)[:, None]
    assert_array_equal(fitting_labels(np.eye(3)[[2, 0, 1]][states], known).argmax(1), states)


def test_a_left_to_right_chain_starts_in_order_and_keeps_its_zeros():
    rng, allowed = np.random.default_rng(0), np.eye(3) + np.eye(3, k=1)
    X = [rng.normal(np.repeat([[20.0, 0], [0, 0], [10, 0]], rng.integers(2, 6, 3), axis=0)) for _ in range(6)]
    init = {"start": [1, 0, 0], "transition": allowed / allowed.sum(1, keepdims=True)}
    for seed in range(3):
        start = models.gaussian_hmm(3).fit(X, init=init, random_state=seed, **START).params
        assert_allclose(start["mean"][:, 0], [20, 0, 10], atol=1)


def test_ppca_starts_at_its_closed_form_however_unequal_the_channels():
    X = np.random.default_rng(0).normal(size=(200, 4)) * [1000, 30, 2, 1]
    values, vectors = np.linalg.eigh(np.cov(X.T, bias=True))
    loading = vectors[:, 2:] * np.sqrt(values[2:] - values[:2].mean())
    start = models.ppca(2).fit(X, random_state=0, **START).params
    assert_allclose(start["loading"] @ start["loading"].T, loading @ loading.T, rtol=1e-5, atol=1e-4)
    assert_allclose(start["scale"] ** 2, values[:2].mean(), rtol=0.1)


@fd.model(data={"y": "day", "t": "day"})
def random_lines():
    beta, scale = fd.param("beta", (2,)), fd.param("scale", (), positive)
    b = fd.latent("b", Normal(0.0, fd.param("spread", (2,), positive)))
    with fd.plate("day"):
        fd.observe("y", Normal((beta + b)[0] + (beta + b)[1] * fd.given("t"), scale))


def test_fixed_effects_start_at_least_squares():
    rng, t = np.random.default_rng(0), np.tile(np.arange(10.0), (18, 1))
    y = rng.normal(rng.normal(250, 25, (18, 1)) + rng.normal(10, 6, (18, 1)) * t, 25)
    start = random_lines().fit({"y": y, "t": t}, random_state=0, **START).params
    assert_allclose(start["beta"], np.polyfit(t.ravel(), y.ravel(), 1)[::-1], rtol=1e-3)


@fd.model(data={"link": "row column"})
def blocks():
    """The rows and the columns have memberships of their own. Even odds are a saddle."""
    chance = fd.param("chance", (2, 2), unit_interval)
    with fd.plate("row"):
        of_row = fd.latent("of_row", Dirichlet(np.full(2, 0.1)))
    with fd.plate("column"):
        of_column = fd.latent("of_column", Dirichlet(np.full(2, 0.1)))
    with fd.plate("row"), fd.plate("column"):
        sender, receiver = fd.latent("sender", Categorical(of_row)), fd.latent("receiver", Categorical(of_column))
        fd.observe("link", Bernoulli(chance[sender, receiver]))


def test_latents_in_crossing_plates_start_off_their_saddle():
    rng = np.random.default_rng(0)
    is_within = rng.integers(2, size=(30, 1)) == rng.integers(2, size=24)
    fitted = blocks().fit(rng.random((1, 30, 24)) < np.where(is_within, 0.8, 0.03), random_state=0)
    assert_allclose(np.sort(fitted.params["chance"].ravel()), [0.03, 0.03, 0.8, 0.8], atol=0.1)
