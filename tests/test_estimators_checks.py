"""scikit-learn's own checks."""

import pytest
from fedecomp.models import gaussian_mixture
from sklearn.utils.estimator_checks import parametrize_with_checks

import fedecomp as fd

ON_A_MODEL = [
    fd.FreeEnergyFeatures,
    fd.FisherFeatures,
    fd.TOPFeatures,
    fd.GenerativeClassifier,
    fd.FreeEnergyClassifier,
]


def expected_failures(estimator):
    if isinstance(estimator, fd.FreeEnergyClassifier | fd.StackedRidgeClassifier):
        reason = "Leaving out a sample of weight 2 is not leaving out one of two copies."
        return {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}
    return {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [*(estimator(gaussian_mixture(1)) for estimator in ON_A_MODEL), fd.StackedRidgeClassifier()],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_check(estimator, check):
    check(estimator)
