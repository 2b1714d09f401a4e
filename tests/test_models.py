"""One contract for every shipped model."""

import copy
import pickle

import numpy as np
import pytest
from cases import CASES, rows
from checks import GRANULARITIES, assert_sums_to
from numpy.testing import assert_allclose, assert_array_equal

from fedecomp import models
from fedecomp.errors import DeclarationError

every_model = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_every_shipped_model_has_a_case():
    assert {case.model.name for case in CASES.values()} == set(models.__all__)


@every_model
def test_the_fit_is_as_good_as_the_truth_on_new_data(case):
    truth = case.model.with_params(case.params) if case.model.name == "plsa" else case.truth
    excess = np.mean(case.fitted.free_energy(case.test) - truth.free_energy(case.test))
    # Maximum likelihood with d parameters and n samples loses d / 2n on average.
    assert excess < 2 * sum(np.size(value) for value in case.params.values()) / case.samples


@every_model
def test_finer_terms_add_up_to_coarser_ones_and_to_the_free_energy(case):
    free_energy, coarser = case.fitted.free_energy(case.test), None
    for granularity in GRANULARITIES:
        terms = case.fitted.decompose(case.test, granularity)
        assert_sums_to(terms, free_energy)
        assert len({str(column) for column in terms.columns}) == len(terms.columns)
        for coarse, expected in zip(coarser.columns, coarser.values.T, strict=True) if coarser else ():
            inside = [
                coarse.kind in ("total", fine.kind)
                and coarse.factor in (None, fine.factor)
                and coarse.at.items() <= fine.at.items()
                for fine in terms.columns
            ]
            assert_allclose(terms.values[:, inside].sum(1), expected, rtol=1e-9, atol=1e-9, err_msg=str(coarse))
        coarser = terms


@every_model
def test_a_row_does_not_depend_on_the_other_rows(case):
    terms = case.fitted.decompose(case.test, "state")
    for indices in ([5], np.random.default_rng(0).permutation(case.samples)):
        other = case.fitted.decompose(rows(case.test, indices), "state")
        assert list(other.columns) == list(terms.columns)
        assert_allclose(other.values, terms.values[indices], rtol=1e-8, atol=1e-9)


@every_model
def test_results_are_numpy_in_double_precision(case):
    results = [case.fitted.free_energy(case.test), *case.fitted.params.values()]
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in results)


@every_model
def test_models_and_fits_pickle(case):
    for twin in (pickle.loads(pickle.dumps(case.model)), copy.deepcopy(case.model)):
        assert twin == case.model
        assert hash(twin) == hash(case.model)
    restored = pickle.loads(pickle.dumps(case.fitted))
    assert_array_equal(restored.free_energy(case.test), case.fitted.free_energy(case.test))


@every_model
def test_explain_names_every_parameter_and_input(case):
    text = str(case.model.explain(case.train))
    assert all(name in text for name in [*case.fitted.params, *case.inputs])


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: models.gaussian_mixture(2, "banded").fit(np.ones((4, 2))), "'spherical'.*'banded'"),
        (lambda: models.discrete_network([("a", "b"), ("b", "a")]).fit({"a": [0], "b": [1]}), "cycle"),
        (lambda: models.discrete_network([("a", "b")], {"c": 2}).fit({"a": [0], "b": [1]}), "'c'"),
    ],
)
def test_bad_arguments_are_named(declare, message):
    with pytest.raises(DeclarationError, match=message):
        declare()
