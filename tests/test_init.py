"""What `init` holds beside plain parameters: zeros, which stay, and the values of latents."""

import numpy as np
import pytest
from cases import CASES
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Categorical, Dirichlet, Gamma, Poisson
from numpyro.distributions.constraints import positive, simplex, unit_interval

import fedecomp as fd
from fedecomp import models


@fd.model()
def counts_and_flags(declared):
    weight = fd.param("weight", (3,), simplex, prior=Dirichlet(np.full(3, 2.0)) if declared else None)
    rate = fd.param("rate", (3,), positive, prior=Gamma(np.full(3, 2.0), 0.01) if declared else None)
    chance = fd.param("chance", (3,), unit_interval)
    z = fd.latent("z", Categorical(weight))
    fd.observe("count", Poisson(rate[z]))
    fd.observe("flag", Bernoulli(chance[z]))


@pytest.mark.filterwarnings("ignore:No data uses the states")
@pytest.mark.parametrize("declared", [False, True])
def test_zeros_stay_under_any_prior(declared):
    """The flag tells the state, so the optimum is a matter of counting."""
    rng = np.random.default_rng(0)
    flag = np.arange(200) < 50
    X = {"count": flag * rng.poisson(4, 200), "flag": flag}
    init = {"weight": [0.5, 0.5, 0], "rate": [0, 1, 1], "chance": [0, 1, 0.5]}
    fitted = counts_and_flags(declared).fit(X, init=init)
    params = fitted.params
    assert_array_equal([params["weight"][2], params["rate"][0], *params["chance"][:2]], [0, 0, 0, 1])
    assert_allclose(params["weight"], np.array([150 + declared, 50 + declared, 0]) / (200 + 2 * declared), atol=1e-4)
    assert_allclose(params["rate"][1], (X["count"].sum() + declared) / 50, rtol=1e-3)
    assert abs(fitted.history[-1] - fitted.free_energy(X).sum()) < 30


MEANS = np.array([[0.0, 0.0], [8.0, 0.0], [0.0, 8.0]])
LENGTHS = (9, 14, 11, 16, 12, 13)


def sequences():
    """Ragged sequences, and their states."""
    rng = np.random.default_rng(0)
    states = [rng.integers(3, size=length) for length in LENGTHS]
    return [rng.normal(MEANS[z]) for z in states], states


def few_of(states, unknown):
    return [np.where(np.arange(len(z)) % 4 == 0, z, unknown) for z in states]


FORMS = {
    "states": lambda states: states,
    "probabilities": lambda states: [0.9 * np.eye(3)[z] + 0.1 / 3 for z in states],
    "-1": lambda states: few_of(states, -1),
    "NaN": lambda states: [np.vstack([np.eye(3), np.full(3, np.nan)])[z] for z in few_of(states, 3)],
    "a state without labels": lambda states: [np.where(z == 1, None, z) for z in states],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_given_states_number_the_fit(form, order):
    X, states = sequences()
    renumbered = [np.array(order)[z] for z in states]
    fitted = models.gaussian_hmm(3).fit(X, init={"z": FORMS[form](renumbered)}, random_state=0)
    assert_allclose(fitted.params["mean"][list(order)], MEANS, atol=0.7)


def test_the_start_from_given_states_is_their_counts_and_means():
    """Sample 1 has no weight, so the other samples' values must still be matched to them."""
    X, states = sequences()
    options = {"max_iter": 0, "sample_weight": [1, 0, 1, 1, 1, 1], "random_state": 0}
    start = models.gaussian_hmm(3).fit(X, init={"z": states}, **options).params
    x, z = (np.concatenate([*rows[:1], *rows[2:]]) for rows in (X, states))
    assert_allclose(start["mean"], [x[z == k].mean(0) for k in range(3)], rtol=1e-9)
    assert_allclose(start["scale"], [x[z == k].std(0) for k in range(3)], rtol=1e-2)


def test_given_values_of_a_gaussian_latent_start_its_regression():
    rng = np.random.default_rng(0)
    h, loading = rng.normal(size=(200, 2)), rng.normal(size=(4, 2))
    X = h @ loading.T + 5 + rng.normal(0, 0.01, (200, 4))
    h[::3] = np.nan
    start = models.ppca(2).fit(X, init={"h": h}, max_iter=0, random_state=0).params
    assert_allclose(start["loading"], loading, atol=0.01)


@pytest.mark.parametrize("name", ["mix", "topic"])
def test_the_posterior_of_a_topic_model_starts_its_topics(name):
    case = CASES["lda"]
    words = case.params["words"][[2, 0, 1]]
    posterior = case.model.with_params({"words": words}).posterior(case.train)
    fitted = case.model.fit(case.train, init={name: posterior[name]}, random_state=0)
    assert_allclose(fitted.params["words"], words, atol=0.06)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z: z[:-1], "for 5 samples, but X has 6"),
        (lambda z: [own[:-1] for own in z], r"shape \(8,\) in sample 0, but expected \(9,\) for its states"),
        (lambda z: [own + 1 for own in z], "the state 3, but its states are 0 to 2"),
        (lambda z: [2 * np.eye(3)[own] for own in z], "do not sum to 1"),
        (lambda z: [np.array(list("abc"))[own] for own in z], "no array of numbers"),
    ],
)
def test_wrong_states_are_named(change, message):
    X, states = sequences()
    with pytest.raises(fd.DataError, match=message):
        models.gaussian_hmm(3).fit(X, init={"z": change(states)})


def test_dead_and_duplicate_states_are_reported_and_saved(tmp_path):
    X, _ = sequences()
    model, even = models.gaussian_hmm(3), {"start": np.full(3, 1 / 3), "transition": np.full((3, 3), 1 / 3), "scale": 3}
    sound = model.fit(X, random_state=0)
    assert (sound.dead_states, sound.duplicate_states) == ({}, {})
    twins = model.fit(X, init=even | {"mean": MEANS[[0, 1, 0]]}, tol=0, max_iter=10)
    assert (twins.dead_states, twins.duplicate_states) == ({}, {"z": [(0, 2)]})
    with pytest.warns(UserWarning, match=r"No data uses the states \[1\] of 'z'"):
        model.fit(X, init=even | {"mean": MEANS * [[1], [50], [1]]}).save(tmp_path / "fit")
    loaded = fd.load(tmp_path / "fit")
    assert (loaded.dead_states, loaded.duplicate_states) == ({"z": [1]}, {})
