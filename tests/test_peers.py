"""From the same start and with `smoothing=0`, EM steps are those of hmmlearn and scikit-learn."""

import numpy as np
import pytest
from checks import assert_same_params, covariances, fit, simplex
from fedecomp.models import categorical_hmm, gaussian_hmm, gaussian_mixture, ppca
from hmmlearn import hmm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

STEPS = 5
LENGTHS = [30, 12, 1, 25, 18]
PLAIN = {"smoothing": 0, "max_iter": STEPS, "tol": 0}


def ragged(rows):
    return np.split(rows, np.cumsum(LENGTHS)[:-1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ["diag", "spherical", "full", "tied"])
def test_mixture_steps_equal_scikit_learns(covariance):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4)) + 2 * rng.normal(size=(3, 4))[rng.integers(3, size=200)]
    spread = {
        "diag": rng.uniform(1, 2, (3, 4)),
        "spherical": rng.uniform(1, 2, 3),
        "full": covariances(rng, 3, 4),
        "tied": covariances(rng, 4),
    }[covariance]
    dense = covariance in ("full", "tied")
    name = "covariance" if dense else "scale"
    init = {"weight": simplex(rng, 3), "mean": X[:3], name: spread}
    peer = GaussianMixture(3, covariance_type=covariance, reg_covar=0, max_iter=STEPS, tol=0)
    precisions = np.linalg.inv(spread) if dense else spread**-2
    peer.set_params(weights_init=init["weight"], means_init=init["mean"], precisions_init=precisions).fit(X)

    fitted = fit(gaussian_mixture(3, covariance), X, init=init, **PLAIN)
    expected = {"weight": peer.weights_, "mean": peer.means_, name: peer.covariances_ ** (1 if dense else 0.5)}
    assert_same_params(fitted.params, expected, rtol=1e-6)
    assert fitted.n_iter == STEPS
    assert_allclose(fitted.history[-1], -peer.score_samples(X).sum(), rtol=1e-8)


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_gaussian_hmm_steps_equal_hmmlearns(covariance):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(sum(LENGTHS), 2)) + 2 * rng.integers(3, size=(sum(LENGTHS), 1))
    init = {"start": simplex(rng, 3), "transition": simplex(rng, 3, 3), "mean": np.array([[0.0, 1], [2, 2], [3, 4]])}
    peer = hmm.GaussianHMM(3, covariance, covars_prior=0, n_iter=STEPS, tol=-np.inf, init_params="")
    peer.startprob_, peer.transmat_, peer.means_ = init["start"], init["transition"], init["mean"]
    if covariance == "diag":
        init["scale"] = rng.uniform(1, 2, (3, 2))
        peer.covars_ = init["scale"] ** 2
    else:
        peer.covars_ = init["covariance"] = covariances(rng, 3, 2)
    peer.fit(rows, LENGTHS)

    fitted = fit(gaussian_hmm(3, covariance), ragged(rows), init=init, **PLAIN)
    expected = {"start": peer.startprob_, "transition": peer.transmat_, "mean": peer.means_}
    if covariance == "diag":
        expected["scale"] = np.diagonal(peer.covars_, axis1=1, axis2=2) ** 0.5
    else:
        expected["covariance"] = peer.covars_
    assert_same_params(fitted.params, expected, rtol=1e-6)
    assert_allclose(fitted.history[-1], -peer.score(rows, LENGTHS), rtol=1e-8)


def test_categorical_hmm_steps_and_paths_equal_hmmlearns():
    rng = np.random.default_rng(2)
    symbols = rng.integers(4, size=sum(LENGTHS))
    init = {"start": simplex(rng, 3), "transition": simplex(rng, 3, 3), "emission": simplex(rng, 3, 4)}
    peer = hmm.CategoricalHMM(3, n_iter=STEPS, tol=-np.inf, init_params="")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = init.values()
    peer.fit(symbols[:, None], LENGTHS)

    fitted = fit(categorical_hmm(3), ragged(symbols), init=init, **PLAIN)
    expected = {"start": peer.startprob_, "transition": peer.transmat_, "emission": peer.emissionprob_}
    assert_same_params(fitted.params, expected, rtol=1e-6)
    paths = fitted.most_probable(ragged(symbols))["z"]
    assert_array_equal(np.concatenate(paths), peer.predict(symbols[:, None], LENGTHS))


def test_ppca_reaches_the_principal_components():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 5)) + rng.normal(3, 0.7, (200, 5))
    params = fit(ppca(2), X, smoothing=0, max_iter=1000, tol=0).params
    covariance = params["loading"] @ params["loading"].T + params["scale"] ** 2 * np.eye(5)
    assert_allclose(covariance, PCA(2).fit(X).get_covariance() * 199 / 200, atol=1e-5)
    assert_allclose(params["mean"], X.mean(0), atol=1e-5)
