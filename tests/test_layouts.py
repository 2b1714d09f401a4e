"""Each way of laying samples out, at the sizes at which users meet it, against NumPy or hmmlearn."""

import gc

import jax
import numpy as np
import pytest
from checks import assert_same_params, covariances, fit, simplex
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, MultivariateStudentT
from numpyro.distributions.constraints import lower_cholesky
from numpyro.distributions.constraints import simplex as on_simplex
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_t, norm

import fedecomp as fd
from fedecomp import models
from fedecomp.execution import layout, stacks


@pytest.fixture
def layouts(monkeypatch):
    """The layout of every pass over some samples."""
    found, in_parallel = [], stacks.Stacks.in_parallel

    def record(self, work):
        found.append(self.layout)
        return in_parallel(self, work)

    monkeypatch.setattr(stacks.Stacks, "in_parallel", record)
    return found


@pytest.mark.parametrize(
    ("samples", "channels", "small_job", "lanes"),
    [(1, 2, True, False), (1001, 2, True, True), (300_001, 2, False, True), (41, 20_000, False, False)],
)
def test_a_mixtures_energy_and_step_in_chunks_of_any_size(samples, channels, small_job, lanes, layouts):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(samples, channels)), rng.uniform(0.5, 2, samples)
    params = {"weight": np.array([0.3, 0.7]), "mean": rng.normal(size=(2, channels)) / channels**0.5, "scale": 1.0}
    log_joint = np.log(params["weight"]) + norm.logpdf(X[:, None], params["mean"]).sum(2)
    model = models.gaussian_mixture(2)

    assert_allclose(model.with_params(params).free_energy(X), -logsumexp(log_joint, 1), rtol=1e-11)
    (bucket,) = layouts[-1].buckets
    assert (bucket.small_job, bucket.size > 1) == (small_job, lanes)
    if samples > 1:
        options = {"init": params, "fixed": {"scale": 1.0}, "smoothing": 0, "max_iter": 1, "tol": 0}
        q = softmax(log_joint, 1) * weights[:, None]
        found = fit(model, X, sample_weight=weights, **options).params
        assert_allclose(found["weight"], q.sum(0) / q.sum(), rtol=1e-9)
        assert_allclose(found["mean"], q.T @ X / q.sum(0)[:, None], atol=1e-9)


def test_stacks_that_are_laid_out_again_on_each_pass_give_the_same_fit(monkeypatch):
    X, options = np.random.default_rng(0).normal(size=(1001, 2)), {"max_iter": 3, "tol": 0}
    kept = fit(models.gaussian_mixture(2), X, **options)
    monkeypatch.setitem(stacks._KEPT_BYTES, "cpu", 0)
    assert_same_params(fit(models.gaussian_mixture(2), X, **options).params, kept.params, rtol=0, atol=0)


def hmm_and_peer(stay, gap):
    transition = np.array([[stay, 1 - stay], [1 - stay, stay]])
    params = {"start": np.array([0.3, 0.7]), "transition": transition, "mean": np.array([[0], [gap]]), "scale": 1.0}
    peer = GaussianHMM(2, n_iter=1, init_params="", params="tm", implementation="scaling")
    peer.startprob_, peer.transmat_, peer.means_ = params["start"], transition, params["mean"]
    peer.covars_, peer.n_features = np.ones((2, 1)), 1
    return params, peer


@pytest.mark.parametrize(("stay", "longest"), [(0.6, 512), (0.87, 512), (0.96, 2**12), (0.995, 2**15), (0.9999, None)])
def test_a_large_job_climbs_the_ladder_of_windows_until_its_chains_forget(stay, longest, layouts):
    x = np.random.default_rng(0).normal(size=(500_000, 1))
    params, peer = hmm_and_peer(stay, 0.002)
    posterior = models.gaussian_hmm(2).with_params(params).posterior([x])["z"]
    assert_allclose(posterior[0], peer.predict_proba(x), rtol=1e-9)
    assert not layouts[-1].buckets[0].small_job
    assert (layouts[-1].windows and layouts[-1].windows.lengths.max()) == longest
    assert len(layouts) == 1 + [0.6, 0.87, 0.96, 0.995, 0.9999].index(stay)


def test_a_step_on_a_large_ragged_job_is_hmmlearns(layouts):
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(n, 1)) for n in (200_000, 1, 511, 512, 513, 3000, *rng.integers(1, 30, 6000))]
    params, peer = hmm_and_peer(0.7, 1.0)
    options = {"init": params, "fixed": {"start": params["start"], "scale": 1.0}, "smoothing": 0, "max_iter": 1}
    fitted = fit(models.gaussian_hmm(2), X, tol=0, **options)
    assert layouts[-1].windows.partial.any() and len(layouts[-1].buckets) > 1
    peer.fit(np.concatenate(X), list(map(len, X)))
    assert_allclose(fitted.params["transition"], peer.transmat_, rtol=1e-9)
    assert_allclose(fitted.params["mean"], peer.means_, rtol=1e-9)
    assert_allclose(fitted.free_energy(X)[:8], [-peer.score(x) for x in X[:8]], rtol=1e-9)


def test_only_the_windows_around_a_partly_missing_vector_pay_for_it(layouts, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 4))
    x[30_000, 1] = np.nan
    params = {"start": [0.3, 0.7], "transition": simplex(rng, 2, 2), "mean": rng.normal(size=(2, 4))}
    fitted = models.gaussian_hmm(2, "full").with_params(params | {"covariance": covariances(rng, 2, 4)})
    energy = fitted.free_energy([x])
    assert sum(len(bucket.samples) for bucket in layouts[-1].buckets if bucket.gaps) in (1, 2)
    monkeypatch.setattr(layout, "_WINDOWS", ())
    assert_allclose(energy, fitted.free_energy([x]), rtol=1e-12)
    assert layouts[-1].windows is None


@fd.model(data={"word": fd.counts("token")})
def unigrams():
    z = fd.latent("z", Categorical(fd.param("weight", (2,), on_simplex)))
    words = fd.param("words", (2, fd.size("word")), on_simplex)
    with fd.plate("token"):
        fd.observe("word", Categorical(words[z]))


@pytest.mark.parametrize(
    ("words", "used", "dense"), [(100, 9, False), (100, 11, True), (2000, 9, False), (70_000, 9, False)]
)
def test_bags_on_both_sides_of_the_dense_layout_and_tables_of_each_optimisation_level(words, used, dense, layouts):
    rng = np.random.default_rng(0)
    X = rng.permuted(np.tile(np.r_[np.arange(used) + 1, np.zeros(words - used)], (5, 1)), axis=1)
    params = {"weight": np.array([0.3, 0.7]), "words": simplex(rng, 2, words)}
    expected = -logsumexp(np.log(params["weight"]) + X @ np.log(params["words"]).T, 1)
    assert_allclose(unigrams().with_params(params).free_energy(X), expected, rtol=1e-12)
    assert layouts[-1].buckets[0].dense == dense


def test_a_density_that_solves_with_one_matrix_at_a_time():
    @fd.model(data={"x": "channel"})
    def heavy_tails():
        z = fd.latent("z", Categorical(np.array([0.3, 0.7])))
        fd.observe("x", MultivariateStudentT(4.0, np.zeros(3), fd.param("root", (2, 3, 3), lower_cholesky)[z]))

    rng = np.random.default_rng(0)
    X, shapes = rng.normal(size=(9, 3)), covariances(rng, 2, 3)
    densities = [multivariate_t.pdf(X, shape=shape, df=4) for shape in shapes]
    energy = heavy_tails().with_params({"root": np.linalg.cholesky(shapes)}).free_energy(X)
    assert_allclose(energy, -np.log(np.array([0.3, 0.7]) @ densities), rtol=1e-11)


@pytest.mark.parametrize("name", ["plsa", "categorical_hmm"])
def test_a_step_frees_the_tables_of_the_one_before_without_the_garbage_collector(name):
    X, held = np.random.default_rng(0).integers(4, size=(20, 30)), []
    model = getattr(models, name)(2)
    gc.disable()
    try:
        for steps in (2, 2, 12):
            gc.collect()
            before = len(jax.live_arrays())
            fit(model, X, max_iter=steps, tol=0)
            held.append(len(jax.live_arrays()) - before)
    finally:
        gc.enable()
    assert held[2] <= held[1]
