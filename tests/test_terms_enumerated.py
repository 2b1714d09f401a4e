"""Individual terms of hidden Markov models and mixtures, against brute-force enumeration."""

import numpy as np
import pytest
from checks import GRANULARITIES, assert_terms, covariances, simplex, splits
from fedecomp.models import categorical_hmm, gaussian_hmm, gaussian_mixture, grid_mixture, latent_class
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Categorical, Normal
from oracles import Enumeration, add_normal, enumerate_hmm, log_marginal

import fedecomp as fd

rng = np.random.default_rng(0)
CHAIN = {"start": simplex(rng, 3), "transition": simplex(rng, 3, 3)}
GAUSSIANS = {"mean": rng.normal(size=(3, 2)), "scale": rng.uniform(0.6, 1.5, (3, 2))}
SEQUENCES = [rng.normal(size=(length, 2)) for length in (5, 1, 4, 2, 6)]
SEQUENCES[0][1, 0] = SEQUENCES[2][2] = np.nan
ORACLES = [enumerate_hmm(CHAIN | GAUSSIANS, x) for x in SEQUENCES]


@pytest.fixture(scope="module")
def hmm():
    return gaussian_hmm(3).with_params(CHAIN | GAUSSIANS)


def test_hmm_free_energy_posterior_and_path(hmm):
    assert_allclose(hmm.free_energy(SEQUENCES), [oracle.free_energy for oracle in ORACLES], rtol=1e-10)
    posteriors, paths = hmm.posterior(SEQUENCES)["z"], hmm.most_probable(SEQUENCES)["z"]
    for oracle, posterior, path in zip(ORACLES, posteriors, paths, strict=True):
        assert_allclose(posterior, [oracle.marginal(key) for key in oracle.sizes], atol=1e-10)
        assert_array_equal(path, [oracle.most_probable(key) for key in oracle.sizes])


@pytest.mark.parametrize(("granularity", "width"), list(zip(GRANULARITIES, (1, 2, 5, 15, 27), strict=True)))
def test_hmm_terms(hmm, granularity, width):
    terms = hmm.decompose(SEQUENCES, granularity)
    assert_terms(terms, ORACLES)
    assert len(terms.columns) == len({str(column) for column in terms.columns}) == width
    assert list(hmm.columns(granularity, ())) == list(terms.columns)


def test_configuration_splits_a_transition_by_both_states(hmm):
    assert splits(hmm.decompose(SEQUENCES, "configuration")) == {
        ("entropy", "z.first"): {"z"},
        ("entropy", "z"): {"z", "last.z"},
        ("cross_entropy", "z.first"): {"z"},
        ("cross_entropy", "z"): {"z", "last.z"},
        ("cross_entropy", "x"): {"z"},
    }


def test_pooling_ragged_time_and_keeping_channels(hmm):
    terms = hmm.decompose(SEQUENCES, "state", keep={"time": 3})
    assert_terms(terms, ORACLES, runs={"time": 3})
    assert splits(terms)["entropy", "z"] == splits(terms)["cross_entropy", "x"] == {"z", "time"}
    terms = hmm.decompose(SEQUENCES, "factor", keep=("channel",))
    assert_terms(terms, ORACLES)
    assert splits(terms)["cross_entropy", "x"] == {"channel"}
    assert splits(terms)["cross_entropy", "z"] == set()


def test_a_dict_sets_each_factor_apart(hmm):
    granularity = {"x": ("z", "channel"), ("cross_entropy", "z"): ("last.z",), "z.first": "state", "*": "factor"}
    terms = hmm.decompose(SEQUENCES, granularity)
    assert_terms(terms, ORACLES)
    assert splits(terms) == {
        ("entropy", "z.first"): {"z"},
        ("entropy", "z"): set(),
        ("cross_entropy", "z.first"): {"z"},
        ("cross_entropy", "z"): {"last.z"},
        ("cross_entropy", "x"): {"z", "channel"},
    }


def test_group_and_to_frame(hmm):
    terms = hmm.decompose(SEQUENCES, "state")
    grouped = terms.group(lambda column: column.at["z"])
    assert list(grouped.columns) == [0, 1, 2]
    for state in range(3):
        chosen = [column.at["z"] == state for column in terms.columns]
        assert_allclose(grouped.values[:, state], terms.values[:, chosen].sum(1))
    assert_array_equal(terms.to_frame().to_numpy(), terms.values)
    assert terms.to_frame().columns.is_unique


def test_a_fully_factorised_q_on_a_chain():
    params = GAUSSIANS | {"start": CHAIN["start"], "transition": 0.5 * CHAIN["transition"] + 0.5 / 3}
    fitted = gaussian_hmm(3).with_q(fd.mean_field()).with_params(params)
    oracles = [enumerate_hmm(params, x) for x in SEQUENCES]
    oracles = [oracle.factorise([[key] for key in oracle.sizes]) for oracle in oracles]
    assert_terms(fitted.decompose(SEQUENCES, "state"), oracles, atol=2e-3)
    assert fitted.free_energy(SEQUENCES)[4] > oracles[4].free_energy + 1e-3


def test_categorical_hmm_terms_by_symbol_and_step():
    rng = np.random.default_rng(1)
    params = CHAIN | {"emission": simplex(rng, 3, 4)}
    X = rng.integers(4, size=(6, 5)).astype(float)
    X[1, 2] = X[3, 0] = np.nan
    fitted, oracles = categorical_hmm(3).with_params(params), [enumerate_hmm(params, x) for x in X]
    terms = fitted.decompose(X, "configuration", keep=("time",))
    assert_terms(terms, oracles)
    assert splits(terms)["cross_entropy", "x"] == {"z", "x", "time"}
    terms = fitted.decompose(X, "state")
    assert_terms(terms, oracles)
    assert splits(terms)["cross_entropy", "x"] == {"z"}


def start_mixture(weight):
    oracle = Enumeration({"z": len(weight)})
    oracle.add("z", np.log(weight), {"z": oracle["z"]}, "z")
    return oracle


@pytest.mark.parametrize("covariance", ["diag", "spherical", "full", "tied"])
def test_mixture_terms_with_partly_missing_vectors(covariance):
    rng = np.random.default_rng(2)
    scale, matrices = rng.uniform(0.5, 2, (3, 4)), covariances(rng, 3, 4)
    spread, dense = {
        "diag": ({"scale": scale}, scale[..., None] ** 2 * np.eye(4)),
        "spherical": ({"scale": scale[:, 0]}, scale[:, :1, None] ** 2 * np.eye(4)),
        "full": ({"covariance": matrices}, matrices),
        "tied": ({"covariance": matrices[0]}, matrices[[0, 0, 0]]),
    }[covariance]
    params = {"weight": CHAIN["start"], "mean": rng.normal(size=(3, 4)), **spread}
    X = rng.normal(size=(6, 4))
    X[1, 0] = X[2, 1:3] = X[3] = np.nan
    oracles = [start_mixture(params["weight"]) for _ in X]
    for oracle, x in zip(oracles, X, strict=True):
        oracle.add("x", log_marginal(x, params["mean"], dense), {"z": oracle["z"]})
    terms = gaussian_mixture(3, covariance).with_params(params).decompose(X, "state")
    assert_terms(terms, oracles)
    assert len(terms.columns) == 9


def test_latent_class_terms_by_item_and_answer():
    rng = np.random.default_rng(3)
    params = {"weight": simplex(rng, 2), "answers": simplex(rng, 2, 4, 3)}
    X = rng.integers(3, size=(8, 4))
    oracles = [start_mixture(params["weight"]) for _ in X]
    for oracle, x in zip(oracles, X, strict=True):
        for item, answer in enumerate(x):
            oracle.add("x", np.log(params["answers"][:, item, answer]), {"z": oracle["z"], "x": answer, "item": item})
    terms = latent_class(2).with_params(params).decompose(X, "configuration", keep=("item",))
    assert_terms(terms, oracles)
    assert len(terms.columns) == 2 + 2 + 2 * 4 * 3


def test_pooling_two_ragged_axes():
    rng = np.random.default_rng(4)
    params = GAUSSIANS | {"weight": CHAIN["start"]}
    X = [rng.normal(size=(*shape, 2)) for shape in [(2, 3), (5, 1), (1, 4), (3, 2)]]
    oracles = []
    for x in X:
        oracle = Enumeration(dict.fromkeys(np.ndindex(x.shape[:2]), 3), row=x.shape[0], column=x.shape[1])
        for cell, z in oracle.states.items():
            at = {"z": z, "row": cell[0], "column": cell[1]}
            oracle.add("z", np.log(params["weight"][z]), at, cell)
            add_normal(oracle, x[cell], params["mean"][z], params["scale"][z], at)
        oracles.append(oracle)
    fitted, runs = grid_mixture(3).with_params(params), {"row": 2, "column": 3}
    terms = fitted.decompose(X, "state", keep=runs)
    assert_terms(terms, oracles, runs)
    assert len(terms.columns) == 3 * 3 * 2 * 3
    assert [posterior.shape for posterior in fitted.posterior(X)["z"]] == [(*x.shape[:2], 3) for x in X]


@fd.model(data={"x": "item"})
def items_with_a_covariate():
    z = fd.latent("z", Categorical(np.array([0.3, 0.7])))
    fd.observe("x", Bernoulli(logits=fd.param("level", (2, 3))[z] + fd.given("age")))


def test_a_discrete_vector_is_split_by_the_value_of_each_item():
    rng = np.random.default_rng(0)
    level, age, x = rng.normal(size=(2, 3)), rng.normal(size=4), rng.integers(2, size=(4, 3))
    cost = np.logaddexp(0, (1 - 2 * x[:, None]) * (level + age[:, None, None]))
    joint = np.exp(-cost.sum(-1)) * [0.3, 0.7]
    expected = np.einsum("nz,nzi,niv->nzv", joint / joint.sum(1, keepdims=True), cost, np.eye(2)[x])
    terms = items_with_a_covariate().with_params({"level": level}).decompose({"x": x, "age": age}, "configuration")
    assert_allclose(terms.values[:, -4:], expected.reshape(4, 4), rtol=1e-10)


@fd.model(data={"x": "time"})
def moving_sum():
    with fd.plate("time"):
        z = fd.latent("z", Categorical(np.array([0.3, 0.7])))
        fd.observe("x", Normal(1.0 * z, 1.0), then=lambda last: Normal(1.0 * z + last.z, 1.0))


def test_a_first_step_without_a_factor_of_its_own_is_shared_among_the_states_before_it():
    joint = np.array([0.3, 0.7]) * np.exp(-0.5 * (0.2 - np.arange(2)) ** 2)
    q = joint / joint.sum()
    terms = moving_sum().with_params({}).decompose([[0.2], [0.5, 1.5, 0.1]], "configuration")
    assert_allclose(terms.values[0, :4], np.tile(q * np.log(q), 2) / 2, rtol=1e-10)
