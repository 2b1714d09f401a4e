"""Quick corners of the sweep over the shipped models."""

import pytest
from sweep import MODELS, Case, check

import fedecomp as fd
from fedecomp import models

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_the_sweep_has_every_shipped_model():
    assert {name.partition("-")[0] for name in MODELS} == set(models.__all__)


def test_full_covariances_classify_wine():
    assert check(Case("gaussian_mixture-full", "wine")) > 0.7  # Guessing gives 0.4.


@pytest.mark.parametrize(
    "case",
    [
        Case("gaussian_mixture-diag", "random", states=8, channels=800),
        Case("gaussian_mixture-tied", "random", states=1, channels=9),
        Case("gaussian_hmm-spherical", "random", states=2, channels=65),
    ],
    ids=lambda case: case.model,
)
def test_classes_that_lie_apart_are_told_apart(case):
    assert check(case) > 0.6


def test_more_states_than_samples_on_one_channel():
    assert check(Case("student_t_mixture", "random", states=100, channels=1)) >= 0.5


def test_a_joint_chain_of_ten_thousand_states_is_refused():
    with pytest.raises(fd.LimitError):
        check(Case("coupled_hmm", "random", states=100, channels=1))
