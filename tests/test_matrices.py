"""Batches of small matrices: against NumPy, and without the large LAPACK batches that can hang."""

import functools
import re

import jax
import numpy as np
import pytest
from checks import covariances, fit
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, MultivariateStudentT, constraints
from scipy import stats
from scipy.special import logsumexp

import fedecomp as fd
from fedecomp import models
from fedecomp.execution.kernels import Kernel
from fedecomp.tensors import Tensor, few_at_a_time, inverse_logdet, invert
from fedecomp.tensors.triangular import cholesky, solve_lower, triangular_root


@pytest.mark.parametrize("size", [1, 3, 12, 13, 30])
def test_inverses_pivots_and_gradients_in_any_units(size):
    rng = np.random.default_rng(size)
    plain, units = covariances(rng, 2, 5, size), 10 ** rng.uniform(-8, 8, size)
    matrices, expected = plain * units * units[:, None], np.linalg.inv(plain)
    with jax.enable_x64(True):
        inverse, logdet = map(np.asarray, inverse_logdet(matrices))
        pivots = np.asarray(invert(plain[0, 0])[1])
        gradient = np.asarray(
            jax.grad(lambda x: inverse_logdet(x)[1].sum() + inverse_logdet(x)[0][..., 0, 0].sum())(plain)
        )
        roots = np.asarray(few_at_a_time(jax.numpy.linalg.cholesky, plain))
        assert np.isnan(inverse_logdet(-plain)[1]).all()
    assert_allclose(inverse * units * units[:, None], expected, atol=1e-11)
    assert_allclose(logdet, np.linalg.slogdet(plain)[1] + 2 * np.log(units).sum(), atol=1e-10)
    assert_allclose(pivots, np.diagonal(np.linalg.cholesky(expected[0, 0])) ** -2)
    assert_allclose(gradient, expected - expected[..., :1] * expected[..., :1, :], atol=1e-10)
    assert_allclose(roots, np.linalg.cholesky(plain), atol=1e-12)


@pytest.fixture
def batched_calls(monkeypatch):
    """The calls of LAPACK on more than one matrix, in all the code that runs on chunks."""
    found, call = [], Kernel.__call__

    def spy(self, stack, *arguments, **static):
        loop = functools.partial(self.loop, **static)
        text = jax.jit(loop).lower(stack, *arguments).as_text()
        found.extend(re.findall(r"custom_call @lapack_(\w+)\(.*: \(tensor<(?:\d+x){3,}f", text))
        return call(self, stack, *arguments, **static)

    monkeypatch.setattr(Kernel, "__call__", spy)
    return found


@pytest.mark.parametrize("dimensions", [2, 13])
def test_a_smoother_hands_lapack_no_batch(dimensions, batched_calls):
    X = [np.random.default_rng(n).normal(size=(n, 3)) for n in (5, 9, 7)]
    assert fit(models.linear_dynamical_system(dimensions), X, max_iter=2, tol=0).n_iter == 2
    assert batched_calls == []


@fd.model(data={"x": "channel"})
def heavy_tails():
    mean, root = fd.param("mean", (2, 3)), fd.param("root", (2, 3, 3), constraints.lower_cholesky)
    z = fd.latent("z", Categorical(np.array([0.3, 0.7])))
    fd.observe("x", MultivariateStudentT(4.0, mean[z], root[z]))


def test_nor_does_a_distribution_that_solves_with_its_own_matrices(batched_calls):
    rng = np.random.default_rng(0)
    mean, shape, X = rng.normal(size=(2, 3)), covariances(rng, 2, 3), rng.normal(size=(40, 3))
    params = {"mean": mean, "root": np.linalg.cholesky(shape)}
    log_p = [stats.multivariate_t.logpdf(X, mean[k], shape[k], df=4) for k in range(2)]
    assert_allclose(heavy_tails().with_params(params).free_energy(X), -logsumexp(log_p, 0, [[0.3], [0.7]]))
    history = fit(heavy_tails(), X, init=params, max_iter=2, tol=0).history
    assert history[1] < history[0] and batched_calls == []


@pytest.mark.parametrize("size", [32, 33])
def test_triangular_factors_on_both_sides_of_lapack(size):
    rng = np.random.default_rng(size)
    matrices, right = covariances(rng, 2, size), rng.normal(size=(3, size, 4))
    rows = rng.normal(size=(2, size + 5, size)) * np.logspace(-3, 3, size + 5)[:, None]
    lower, dims = np.linalg.cholesky(matrices), ("a", "%0", "%1")
    with jax.enable_x64(True):
        upper = np.asarray(cholesky(Tensor(matrices, dims)).array(dims))
        solved = np.asarray(solve_lower(Tensor(lower, dims), Tensor(right, ("b", "%0", "%1"))).array(("b", *dims)))
        root = np.asarray(triangular_root(Tensor(rows, dims)).array(dims))
    assert_allclose(upper, lower.swapaxes(1, 2), atol=1e-12)
    assert_allclose(solved, np.linalg.solve(lower, right[:, None]), atol=1e-10)
    assert_allclose(root.swapaxes(1, 2) @ root, rows.swapaxes(1, 2) @ rows, atol=1e-7)
    assert (np.triu(root, 1) == 0).all() and (root.diagonal(0, 1, 2) > 0).all()
