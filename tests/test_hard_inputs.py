"""Awkward but valid data, under default settings."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from cases import BAGS, CASES, CODED, CONTINUOUS, rows
from checks import assert_same_params, assert_sums_to, fit
from numpy.testing import assert_allclose, assert_array_equal
from oracles import enumerate_hmm, forward_gaussian
from scipy import sparse
from sklearn.datasets import load_digits

from fedecomp import models


def constant_channel(x):
    x[..., 0] = 7.0
    return x


def constant_stretch(x):
    x[: len(x) // 2] = 1.5
    return x


def collinear(x):
    x[..., 1] = 2 * x[..., 0] + 1
    return x


DEGENERATE = {
    "two distinct points": lambda x: (x[..., :1] > 0) + 0 * x,
    "one point repeated": lambda x: 0 * x + 3,
    "all zero": np.zeros_like,
    "a constant channel": constant_channel,
    "a constant stretch": constant_stretch,
    "collinear channels": collinear,
}


def assert_usable(fitted, X):
    assert_sums_to(fitted.decompose(X, "state"), fitted.free_energy(X))


@pytest.mark.parametrize("kind", DEGENERATE)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_degenerate_data_gives_a_finite_fit_and_finite_new_terms(name, kind):
    case = CASES[name]
    # With a variance at its floor, squares cancel to this share of the objective, and the history shows that.
    fitted = fit(case.model, case.changed(case.train, DEGENERATE[kind]), rounding=3e-8, max_iter=30, tol=0)
    assert_usable(fitted, case.test)


def test_more_components_than_distinct_values():
    X = np.random.default_rng(0).choice([0.0, 1.0, 5.0], size=(256, 1))
    fitted = fit(models.gaussian_mixture(5), X)
    assert fitted.params["weight"].min() > 0
    assert fitted.params["scale"].min() > 0
    assert len({*fitted.most_probable(np.array([[0.0], [1.0], [5.0]]))["z"]}) == 3
    assert_usable(fitted, X + 100)


def test_pim_stays_bounded_on_a_flat_background():
    digits = load_digits()
    fitted = fit(models.pim(3), digits.images[digits.target == 1][:48], max_iter=500, tol=0)
    assert (fitted.params["shape"] / fitted.params["rate"]).max() < 1e6
    assert fitted.params["spread"].min() > 1e-4
    assert_usable(fitted, digits.images[:48])


@pytest.mark.parametrize("name", CASES)
def test_one_training_sample(name):
    case = CASES[name]
    (fitted,) = case.model.fit_groups(case.train, [np.array([0])], max_iter=20, tol=0, random_state=0)
    assert_usable(fitted, case.test)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "time" in case.sizes])
def test_sequences_of_one_step(name):
    case = CASES[name]
    X = {key: [values[0], *values[1:, :1]] for key, values in case.train.items()}
    assert_usable(fit(case.model, X, max_iter=10, tol=0), case.test)


def test_only_sequences_of_one_step():
    case = CASES["gaussian_hmm"]
    fitted = fit(case.model, case.train["x"][:, :1])
    assert_allclose(fitted.params["transition"], 1 / 3)
    assert_usable(fitted, case.test)


@pytest.mark.parametrize("name", BAGS)
def test_an_empty_document(name):
    case = CASES[name]
    counts = case.train["word"].copy()
    counts[3] = 0
    fitted = fit(case.model, counts, max_iter=10, tol=0)
    for X in (counts, sparse.csr_array(counts)):
        terms = fitted.decompose(X, "state")
        of_tokens = [column.factor != "mix" for column in terms.columns]
        assert_array_equal(terms.values[3, of_tokens], 0)
        assert_allclose(terms.values[3].sum(), 0, atol=1e-12)


def test_true_zeros_with_sharp_emissions_and_a_skipped_state():
    cycle = 0.5 * (np.eye(3) + np.roll(np.eye(3), 1, axis=1))
    params = {"start": np.eye(3)[0], "transition": cycle, "mean": np.arange(3.0)[:, None] * [1, 1.1]}
    params["scale"] = np.full((3, 2), 0.01)
    X = params["mean"][[[0, 0, 2, 2, 0, 1], [0, 1, 2, 0, 1, 2], [2, 1, 0, 2, 1, 0]]]
    X = X + np.random.default_rng(0).normal(0, 0.01, X.shape)
    fitted, oracles = models.gaussian_hmm(3).with_params(params), [enumerate_hmm(params, x) for x in X]
    assert_allclose(fitted.free_energy(X), [oracle.free_energy for oracle in oracles], rtol=1e-10)
    assert_allclose(fitted.posterior(X)["z"], [[o.marginal(key) for key in o.sizes] for o in oracles], atol=1e-8)
    assert_usable(fitted, X)


def test_an_underflow_in_one_sample_among_many_is_noticed():
    params = {"start": np.eye(3)[0], "transition": np.eye(3), "mean": np.arange(3.0)[:, None] * [1, 1], "scale": 0.01}
    X = np.zeros((40, 6, 2))
    X[3, 2] = 1.0
    free_energy = models.gaussian_hmm(3).with_params(params).free_energy(X)
    assert_allclose(free_energy, ((X / 0.01) ** 2 / 2 + np.log(0.01 * np.sqrt(2 * np.pi))).sum((1, 2)), rtol=1e-10)


def test_float32_input_holding_a_sentinel():
    case = CASES["gaussian_mixture"]
    X = np.where(case.train["x"] > 0, 9999, 0).astype(np.float32)
    assert_same_params(fit(case.model, X).params, fit(case.model, X.astype(float)).params)
    assert_allclose(fit(case.model, X).params["mean"], 9999 * fit(case.model, X > 0).params["mean"], atol=1e-4)


@pytest.mark.parametrize("name", CODED + BAGS)
def test_a_symbol_that_one_class_never_saw(name):
    case = CASES[name]
    X = {key: values.copy() for key, values in case.train.items()}
    half = case.samples // 2
    for values in X.values():
        values[:half] = values[:half] * (np.arange(values.shape[1]) > 2) if name in BAGS else 0
    for fitted in case.model.fit_groups(X, np.split(np.arange(case.samples), 2), max_iter=20, tol=0, random_state=0):
        assert_usable(fitted, case.test)


def test_a_new_label_counts_as_missing_with_a_warning():
    fitted = fit(models.categorical_hmm(2), ["abcab", "ccab", "bbbac"], max_iter=5)
    with pytest.warns(UserWarning, match="x"):
        new = fitted.free_energy(["abzc"])
    assert_allclose(new, fitted.free_energy([["a", "b", None, "c"]]))


TABLES = {
    "floats": lambda table: table.astype(float),
    "nullable integers": lambda table: table.astype("Int64"),
    "text": lambda table: table.map(lambda code: "pqrs"[int(code)], na_action="ignore"),
    "categoricals": lambda table: table.apply(
        lambda c: pd.Categorical.from_codes(c.fillna(-1).astype(int), list("zyxw")[: c.nunique()])
    ),
    "another column order": lambda table: table[["c", "a", "b"]],
    "a list of dicts": lambda table: table.astype(object).where(table.notna(), None).to_dict("records"),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_a_table_gives_the_result_of_clean_codes(form):
    case = CASES["discrete_network"]
    clean = case.changed(
        case.train, lambda x: np.where(np.random.default_rng(int(x.sum())).random(256) < 0.1, np.nan, x)
    )
    table = TABLES[form](pd.DataFrame(clean))
    expected, actual = (fit(case.model, X, max_iter=10, tol=0) for X in (clean, table))
    assert_same_params(actual.params, expected.params)
    assert_allclose(actual.decompose(table, "state").values, expected.decompose(clean, "state").values, atol=1e-10)


def test_declared_categories_fix_the_order_and_the_size():
    model = models.discrete_network([("rain", "wet")], categories={"wet": ["yes", "no", "damp"]})
    fitted = fit(model, {"rain": [0, 0, 0, 1], "wet": ["no", "no", "yes", "yes"]}, smoothing=0)
    assert_allclose(fitted.params["wet_table"], [[1 / 3, 2 / 3, 0], [1, 0, 0]], atol=1e-12)


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*BAGS, "autoregressive_hmm")])
def test_missing_values_are_marginalised(name):
    def spoil(x):
        x[0] = x[(1, 1, ...) if x.ndim > 1 else 0] = np.nan  # a whole sample, and a whole step
        x[np.random.default_rng(int(np.nansum(x * x))).random(x.shape) < 0.1] = np.nan
        return x

    case = CASES[name]
    X = case.changed(case.train, spoil)
    fitted = fit(case.model, X, max_iter=15, tol=0)
    assert_usable(fitted, X)
    unseen = fitted.free_energy(X)[0]
    assert unseen > -1e-9
    assert unseen < 1e-9 or not case.exact


def test_lengths_far_apart_in_one_list():
    case = CASES["gaussian_hmm"]
    rng = np.random.default_rng(0)
    X = [rng.normal(0, 2, (length, 2)) for length in (2, 50_000, 3, *[2] * 2000)]
    tracemalloc.start()
    values = case.truth.decompose(X, "state").values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # Padding every sequence to the longest would take 1.6 GB.
    assert_allclose(values[:3].sum(1), [forward_gaussian(case.params, x) for x in X[:3]], rtol=1e-9)
    assert_allclose(values[[2]], case.truth.decompose(X[2:3], "state").values, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_symmetry_is_broken_without_a_start(seed):
    case = CASES["discrete_network"]
    table = fit(case.model, case.train, random_state=seed).params["b_table"]
    assert np.abs(table[0] - table[1]).sum() > 1


def test_weights_of_zero_drop_their_rows():
    case = CASES["gaussian_mixture"]
    X = case.changed(case.train, lambda x: np.where(np.arange(256)[:, None] < 56, 1e3, x))
    options = {"init": case.params, "max_iter": 5, "tol": 0}
    weighted = fit(case.model, X, sample_weight=1.0 * (np.arange(256) >= 56), **options)
    assert_same_params(weighted.params, fit(case.model, rows(X, slice(56, None)), **options).params)
