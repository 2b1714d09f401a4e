"""Random graphs under exact and random Qs, against enumeration and the dense Gaussian."""

import fuzz
import numpy as np
import pytest
from checks import assert_sums_to, fit
from numpy.testing import assert_allclose
from random_models import draw_data, draw_network, draw_params, draw_q, exact_free_energy, exact_q, random_model

LENGTHS = (3, 1, 2, 2, 3)


def problem(seed):
    network, rng = draw_network(seed), np.random.default_rng(seed)
    params, X = draw_params(network, rng), draw_data(network, rng, LENGTHS)
    return network, params, X, np.array([exact_free_energy(network, params, sample) for sample in X])


@pytest.mark.parametrize("seed", [seed for seed in range(18) if exact_q(draw_network(seed)) is not None])
def test_an_exact_q_gives_the_evidence(seed):
    network, params, X, exact = problem(seed)
    terms = random_model(network).with_q(exact_q(network)).with_params(params).decompose(X, "configuration")
    assert_allclose(terms.values.sum(1), exact, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("seed", range(18, 27))
def test_any_q_gives_a_bound_that_em_lowers(seed):
    network, params, X, exact = problem(seed)
    model = random_model(network).with_q(draw_q(network, np.random.default_rng(seed)))
    known = model.with_params(params)
    free_energy = known.free_energy(X)
    assert (free_energy >= exact - 1e-9).all()
    assert_sums_to(known.decompose(X, "state"), free_energy)
    assert fit(model, X, init=params, max_iter=15, tol=0).history[-1] < free_energy.sum()


@pytest.mark.parametrize("seed", [27, 32, 33])
def test_hostile_data_gives_finite_fits(seed):
    assert fuzz.failures(seed) == []
