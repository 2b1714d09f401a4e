"""What must not change a fit: units, the order of samples, padding, chunks, labels and repeated rows."""

import numpy as np
import pytest
from cases import BAGS, CASES, CODED, CONTINUOUS, rows
from checks import assert_same_params, fit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

STEPS = {"max_iter": 8, "tol": 0}
STARTABLE = [name for name in CASES if name != "bayesian_gaussian_mixture"]


def assert_same_fit(actual, expected, case):
    """Judged on new data, because parameters need not be identifiable: a factorial HMM's means can trade a shift."""
    assert_allclose(actual.history, expected.history, rtol=1e-9)
    assert_allclose(actual.free_energy(case.test), expected.free_energy(case.test), rtol=1e-8)


@pytest.mark.parametrize(("shift", "units"), [(1e9, [1, 1, 1]), (0, [1e-8, 1e8, 1])], ids=["shift", "scale"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_units_of_the_data_only_add_their_jacobian(name, shift, units):
    case = CASES[name]
    channels = case.train[case.inputs[0]].shape[-1]
    units = np.array(units[:1] * channels if name == "ppca" else units[:channels], float)  # PPCA has one deviation.
    plain = case.changed(case.train, lambda x: (x + shift) - shift)
    moved = case.changed(plain, lambda x: x * units + shift)
    jacobian = sum(plain[key][0].size for key in case.inputs) * np.log(units).mean()
    first, second = (fit(case.model, X, max_iter=40, tol=0).free_energy(X) for X in (plain, moved))
    assert_allclose(second, first + jacobian, atol=1e-3)


@pytest.mark.parametrize("name", STARTABLE)
def test_the_order_of_samples(name):
    case = CASES[name]
    shuffled = rows(case.train, np.random.default_rng(0).permutation(case.samples))
    first, second = (fit(case.model, X, init=case.params, **STEPS) for X in (case.train, shuffled))
    assert_same_fit(second, first, case)


@pytest.mark.parametrize("name", STARTABLE)
def test_a_weight_of_two_is_a_repeated_row(name):
    case = CASES[name]
    weights = np.tile([2, 0, 1, 1], case.samples // 4)
    repeated = fit(case.model, rows(case.train, np.repeat(np.arange(case.samples), weights)), init=case.params, **STEPS)
    weighted = fit(case.model, case.train, sample_weight=weights, init=case.params, **STEPS)
    assert_same_fit(weighted, repeated, case)


@pytest.mark.parametrize("name", ["gaussian_hmm", "categorical_hmm", "mixture_hmm", "linear_dynamical_system"])
def test_missing_steps_at_the_end_are_padding(name):
    case = CASES[name]
    lengths = np.arange(case.samples) % 16 + 1
    padded = case.test["x"].astype(float)
    padded[np.arange(16) >= lengths[:, None]] = np.nan
    ragged = [x[:length] for x, length in zip(padded, lengths, strict=True)]
    assert_allclose(case.fitted.free_energy(ragged), case.fitted.free_energy(padded), rtol=1e-9)


@pytest.mark.parametrize("name", ["gaussian_mixture", "gaussian_hmm", "lda"])
def test_data_that_spans_many_chunks(name):
    case = CASES[name]
    many = rows(case.train, np.tile(np.arange(case.samples), 301))
    options = {"init": case.params, "smoothing": 0, "max_iter": 3, "tol": 0}
    small, large = fit(case.model, case.train, **options), fit(case.model, many, **options)
    assert_same_params(large.params, small.params)
    assert_allclose(large.history, 301 * np.asarray(small.history), rtol=1e-9)
    assert_allclose(small.free_energy(many), np.tile(small.free_energy(case.train), 301), rtol=1e-9)


@pytest.mark.parametrize("name", CODED + BAGS)
def test_relabelled_categories(name):
    case = CASES[name]
    key = "b" if name == "discrete_network" else case.inputs[0]
    table = {"latent_class": "answers", "categorical_hmm": "emission", "discrete_network": "b_table"}.get(name, "words")
    values = case.train[key]
    renamed = case.train | {key: values[:, ::-1] if name in BAGS else np.array(list("zyxw"))[values]}
    first = fit(case.model, case.train, init=case.params, **STEPS)
    second = fit(case.model, renamed, init=case.params | {table: case.params[table][..., ::-1]}, **STEPS)
    assert_allclose(second.params[table][..., ::-1], first.params[table], rtol=1e-7)
    assert_allclose(second.free_energy(renamed), first.free_energy(case.train), rtol=1e-7)


@pytest.mark.parametrize("name", BAGS)
def test_sparse_and_dense_counts(name):
    case = CASES[name]
    dense = fit(case.model, case.train, init=case.params, **STEPS)
    for form in (sparse.csr_array, sparse.coo_matrix):
        assert_same_params(fit(case.model, form(case.train["word"]), init=case.params, **STEPS).params, dense.params)


@pytest.mark.parametrize("name", ["gaussian_hmm", "lda", "pim"])
def test_the_seed_decides_the_fit(name):
    case = CASES[name]
    first, again, other = (fit(case.model, case.train, random_state=seed, **STEPS).history for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)
