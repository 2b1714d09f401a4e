"""Mistakes in a declaration, a request or the data get an error in the user's terms."""

import itertools

import numpy as np
import pytest
from cases import CASES
from numpyro.distributions import Categorical, Normal, constraints
from scipy import sparse

import fedecomp as fd
from fedecomp import models
from fedecomp.errors import DataError, DeclarationError, LimitError, NumericalError

HMM = CASES["gaussian_hmm"]
VALUES = np.linspace(-1, 1, 8)


def regime():
    return fd.latent("regime", Categorical(fd.param("weight", (3,), constraints.simplex)))


def branch_on_a_latent():
    fd.observe("x", Normal(0.0 if regime() == 0 else 1.0, 1.0))


def index_numpy_by_a_latent():
    fd.observe("x", Normal(np.array([0.0, 1.0, 2.0])[regime()], 1.0))


def index_a_list_by_a_latent():
    fd.observe("x", Normal([0.0, 1.0, 2.0][regime()], 1.0))


def use_a_name_twice():
    fd.observe("x", Normal(fd.param("regime", (3,))[regime()], 1.0))


def too_few_rows():
    fd.observe("x", Normal(fd.param("level", (2,))[regime()], 1.0))


def unconstrained_scale():
    fd.observe("x", Normal(0.0, fd.param("width", (3,))[regime()]))


def chain_without_a_plate():
    fd.observe("x", Normal(fd.latent("walk", Normal(0.0, 1.0), then=lambda last: Normal(last.walk, 1.0)), 1.0))


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        (branch_on_a_latent, "regime"),
        (index_numpy_by_a_latent, "regime"),
        (index_a_list_by_a_latent, "regime"),
        (use_a_name_twice, "regime"),
        (too_few_rows, "level|regime"),
        (unconstrained_scale, "width"),
        (chain_without_a_plate, "walk"),
    ],
)
def test_a_mistake_in_the_body_is_named(body, culprit):
    with pytest.raises(DeclarationError, match=culprit):
        fd.model()(body)().fit(VALUES)


def test_an_unknown_size_is_named():
    model = fd.model()(lambda: fd.observe("x", Normal(fd.param("level", (fd.size("colour"),)).sum(), 1.0)))()
    with pytest.raises(DeclarationError, match="colour"):
        model.fit({"x": VALUES})
    with pytest.raises(ValueError, match="colour"):  # A bare array could be the input "colour".
        model.fit(VALUES)


@fd.model(data={"x": "time"})
def misspelt_last():
    with fd.plate("time"):
        fd.observe("x", Normal(0.0, 1.0), then=lambda last: Normal(last.position, 1.0))


def test_an_unknown_last_variable_is_named():
    with pytest.raises(DeclarationError, match="position"):
        misspelt_last().fit(VALUES.reshape(2, 4))


@pytest.mark.parametrize(
    ("blocks", "culprit"),
    [
        (lambda: [fd.chain("state")], "state"),
        (lambda: [fd.chain("z"), fd.joint("z")], "z"),
        (lambda: [fd.joint("x")], "x"),
        (lambda: [fd.joint("mean")], "mean"),
        (lambda: [fd.posterior("z")], "z"),
    ],
)
def test_a_mistake_in_q_is_named(blocks, culprit):
    with pytest.raises(DeclarationError, match=rf"\b{culprit}\b"):
        HMM.model.with_q(fd.mean_field(*blocks())).fit(HMM.train)


def test_a_block_with_no_exact_form_is_refused_with_an_alternative():
    case = CASES["switching_dynamical_system"]
    with pytest.raises((DeclarationError, LimitError), match=r"chain\(.h.\)"):
        case.model.with_q(fd.mean_field(fd.chain("z", "h"))).fit(case.train)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"init": {"means": np.zeros((3, 2))}}, "means"),
        ({"init": {"mean": np.zeros((4, 2))}}, "mean"),
        ({"init": {"scale": -np.ones((3, 2))}}, "scale"),
        ({"init": {"start": np.ones(3)}}, "start"),
        ({"fixed": ("means",)}, "means"),
        ({"sample_weight": np.ones(3)}, "sample_weight"),
        ({"sample_weight": -np.ones(64)}, "sample_weight"),
        ({"n_init": 0}, "n_init"),
        ({"smoothing": -1}, "smoothing"),
        ({"dtype": "float16"}, "dtype"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, culprit):
    with pytest.raises(ValueError, match=culprit):
        HMM.model.fit(HMM.train, **options)


def test_a_missing_parameter_is_named():
    with pytest.raises(ValueError, match="transition"):
        HMM.model.with_params({name: HMM.params[name] for name in ("start", "mean", "scale")}).free_energy(HMM.test)


@pytest.mark.parametrize(
    ("request_", "culprit"),
    [
        ({"granularity": "states"}, "states"),
        ({"granularity": {"y": "state"}}, "y"),
        ({"granularity": {"x": ("colour",)}}, "colour"),
        ({"keep": ("row",)}, "row"),
        ({"keep": {"time": 0}}, "time"),
    ],
)
def test_a_mistake_in_a_request_is_named(request_, culprit):
    with pytest.raises(DeclarationError, match=rf"\b{culprit}\b"):
        HMM.fitted.decompose(HMM.test, **request_)


def spoilt(name, key, value):
    """The training data of a case, with one value of sample 37 replaced."""
    values = CASES[name].train[key].astype(float)
    values[(37, *[-1] * (values.ndim - 1))] = value
    return CASES[name].train | {key: values}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("categorical_hmm", "x", -2),
        ("categorical_hmm", "x", 1.5),
        ("discrete_network", "b", -2),
        ("plsa", "word", -2),
        ("lda", "word", np.inf),
        ("gaussian_hmm", "x", np.inf),
        ("pim", "x", -np.inf),
        ("autoregressive_hmm", "x", np.nan),
        ("input_output_hmm", "u", np.nan),
    ],
)
def test_a_bad_value_is_named_with_its_input_and_sample(name, key, value):
    for call in (CASES[name].model.fit, CASES[name].fitted.free_energy):
        with pytest.raises(DataError, match=rf"(?s)(?=.*\b{key}\b)(?=.*\b37\b)") as error:
            call(spoilt(name, key, value))
        assert np.isnan(value) or f"{value:g}" in str(error.value)


def test_a_negative_sparse_count_is_named():
    with pytest.raises(DataError, match="37"):
        models.plsa(3).fit(sparse.csr_array(spoilt("plsa", "word", -2)["word"]))


def test_a_value_outside_declared_categories_or_a_table_is_named():
    model = models.discrete_network([("rain", "wet")], categories={"wet": ["yes", "no"]})
    with pytest.raises(DataError, match=r"(?s)(?=.*wet)(?=.*damp)"):
        model.fit({"rain": [0, 1, 0], "wet": ["no", "yes", "damp"]})
    die = fd.model()(lambda: fd.observe("face", Categorical(fd.param("chance", (6,), constraints.simplex))))
    with pytest.raises(DataError, match=r"(?s)(?=.*face)(?=.*6)"):
        die().fit(np.array([1, 6, 3]))


def test_data_of_the_wrong_shape_is_named():
    with pytest.raises(DataError, match="channel"):
        HMM.fitted.free_energy(np.zeros((4, 16, 3)))
    with pytest.raises(DataError, match="time"):
        HMM.model.fit(np.zeros((16, 2)))
    with pytest.raises(DataError, match=r"\bu\b"):
        models.input_output_hmm(2).fit({"x": HMM.train["x"]})


def test_a_free_energy_that_is_not_finite_names_the_factor_and_the_sample():
    known = models.categorical_hmm(2).with_params({"start": [1, 0], "transition": np.eye(2), "emission": np.eye(2)})
    X = np.zeros((40, 3), int)
    X[37, 1] = 1
    with pytest.raises(NumericalError, match=r"sample 37.*factor '[xz]'"):
        known.free_energy(X)
    with pytest.raises(NumericalError, match=r"sample 37.*factor '[xz]'.*iteration 0"):
        known.model.fit(X, init=known.params, smoothing=0)


def test_a_joint_block_that_is_too_large_is_refused_with_a_cheaper_choice():
    hidden = [f"h{i}" for i in range(12)]
    edges = [(parent, f"{a}_{b}") for a, b in itertools.combinations(hidden, 2) for parent in (a, b)]
    model = models.discrete_network(edges, dict.fromkeys(hidden, 10)).with_q(fd.mean_field(fd.joint(*hidden)))
    with pytest.raises(LimitError, match="mean_field"):
        model.fit({child: np.arange(2) for _, child in edges})


def test_a_chain_that_is_too_large_is_refused_with_a_cheaper_choice():
    model = models.factorial_hmm(10, 10).with_q(fd.mean_field(fd.chain(*(f"z{c}" for c in range(10)))))
    with pytest.raises(LimitError, match="chain"):
        model.fit(HMM.train)


def test_too_many_columns_are_refused_with_a_cheaper_choice():
    with pytest.raises(LimitError, match=r"granularity|keep"):
        HMM.fitted.decompose(HMM.test, "configuration", keep={"time": 10**9})
