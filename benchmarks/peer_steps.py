"""The peers' EM iterations. Each function takes the data and the number of states, and returns compiled `Steps`.

A peer is imported only by the case that runs it, and works in the precision of the data.
"""

from typing import Any

import jax
import numpy as np
from sklearn.decomposition import NMF, LatentDirichletAllocation
from sklearn.mixture import GaussianMixture

from benchmarks import peer_fits
from benchmarks.harness import Steps

# hmmlearn stops at the `n_iter` that a model was made with, whatever `set_params` says. So each run makes a new one.
_HMMLEARN = {"tol": -np.inf, "implementation": "scaling", "random_state": 0}


def _some_points(X: Any, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.vstack(X) if isinstance(X, list) else X.reshape(-1, X.shape[-1]), count)


def _repeat(step: Any) -> Steps:
    return lambda count: [step() for _ in range(count)]


def _jitted(step: Any, state: Any, X: np.ndarray) -> Steps:
    """Iterations of `state = step(state, X)`, compiled once."""
    step, data = jax.jit(step), jax.device_put(X)

    def steps(count: int) -> None:
        with jax.enable_x64(X.dtype == np.float64):
            current = state
            for _ in range(count):
                current = step(current, data)
            jax.block_until_ready(current)

    steps(2)
    return steps


def sklearn_mixture(X: np.ndarray, components: int, covariance: str = "diag") -> Steps:
    options = {"covariance_type": covariance, "init_params": "random_from_data", "reg_covar": 1e-3}
    model = GaussianMixture(components, tol=0, warm_start=True, random_state=0, **options)
    return lambda count: model.set_params(max_iter=count).fit(X)


def mlpack_mixture(X: np.ndarray, components: int, covariance: str = "diag") -> Steps:
    from mlpack import gmm_train

    options = {"diagonal_covariance": covariance == "diag", "kmeans_max_iterations": 1, "tolerance": 0.0, "seed": 1}
    return lambda count: gmm_train(gaussians=components, input_=X.copy(), max_iterations=count, **options)


def gmmx_mixture(X: np.ndarray, components: int) -> Steps:
    from gmmx import EMFitter, GaussianMixtureModelJax

    means, fitter = _some_points(X, components), EMFitter()
    weights = np.full(components, 1 / components, X.dtype)
    start = GaussianMixtureModelJax.from_squeezed(means, np.ones_like(means), weights, "diag")
    return _jitted(lambda gmm, x: fitter.m_step(x, gmm, fitter.e_step(x, gmm)[1]), start, X)


def _pomegranate_normals(X: np.ndarray, count: int, covariance: str) -> list:
    from pomegranate.distributions import Normal

    spread = np.ones(X.shape[-1]) if covariance == "diag" else np.eye(X.shape[-1])
    return [Normal(mean, spread.copy(), covariance, check_data=False) for mean in _some_points(X, count)]


def _pomegranate_steps(model: Any, X: np.ndarray) -> Steps:
    import torch

    data, model = torch.from_numpy(X), model.double()
    return _repeat(lambda: (model.summarize(data), model.from_summaries()))


def pomegranate_mixture(X: np.ndarray, components: int, covariance: str = "diag") -> Steps:
    from pomegranate.gmm import GeneralMixtureModel

    return _pomegranate_steps(GeneralMixtureModel(_pomegranate_normals(X, components, covariance), check_data=False), X)


def pomegranate_hmm(X: np.ndarray, states: int) -> Steps:
    from pomegranate.hmm import DenseHMM

    even = np.full(states, 1 / states)
    model = DenseHMM(_pomegranate_normals(X, states, "diag"), np.tile(even, (states, 1)), even, even, check_data=False)
    return _pomegranate_steps(model, X)


def hmmlearn_hmm(X: Any, states: int) -> Steps:
    from hmmlearn.hmm import GaussianHMM

    points, lengths = np.concatenate(X), [len(x) for x in X]
    means = _some_points(X, states)

    def steps(count: int) -> None:
        model = GaussianHMM(states, n_iter=count, init_params="stc", **_HMMLEARN)
        model.means_ = means
        model.fit(points, lengths)

    return steps


def hmmlearn_categorical(X: np.ndarray, states: int) -> Steps:
    from hmmlearn.hmm import CategoricalHMM

    points, lengths = X.reshape(-1, 1), [len(x) for x in X]
    return lambda count: CategoricalHMM(states, n_iter=count, **_HMMLEARN).fit(points, lengths)


def deeptime_hmm(X: np.ndarray, states: int) -> Steps:
    from deeptime.markov.hmm import MaximumLikelihoodHMM, init

    start, sequences = init.discrete.random_guess(int(X.max()) + 1, states, seed=0), list(X.astype(np.int32))
    return lambda count: MaximumLikelihoodHMM(start, 1, reversible=False, accuracy=-np.inf, maxit=count).fit(sequences)


def _dynamax_steps(model: Any, X: np.ndarray, **start: Any) -> Steps:
    """The step of `fit_em`, which would itself compile on every call."""

    def step(state: tuple, data: jax.Array) -> tuple:
        statistics, _ = jax.vmap(lambda x: model.e_step(state[0], x))(data)
        return model.m_step(state[0], properties, statistics, state[1])

    params, properties = model.initialize(jax.random.PRNGKey(0), **start)
    return _jitted(step, (params, model.initialize_m_step_state(params, properties)), X)


@jax.enable_x64(True)
def dynamax_hmm(X: np.ndarray, states: int) -> Steps:
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    means = jax.numpy.asarray(_some_points(X, states))
    start = {"emission_means": means, "emission_scale_diags": jax.numpy.ones_like(means)}
    return _dynamax_steps(DiagonalGaussianHMM(states, X.shape[-1]), X, **start)


@jax.enable_x64(True)
def dynamax_lds(X: np.ndarray, dimensions: int) -> Steps:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    return _dynamax_steps(LinearGaussianSSM(dimensions, X.shape[-1]), X)


def bayespy_hmm(X: np.ndarray, states: int) -> Steps:
    return _repeat(peer_fits.bayespy_hmm(X, states).__next__)


def sklearn_plsa(X: Any, topics: int) -> Steps:
    model = NMF(topics, init="random", solver="mu", beta_loss="kullback-leibler", tol=0, random_state=0)
    return lambda count: model.set_params(max_iter=count).fit(X)


def enstop_plsa(X: Any, topics: int) -> Steps:
    from enstop.plsa import plsa_fit

    def steps(count: int) -> None:
        plsa_fit(X, topics, np.ones(X.shape[0], np.float32), n_iter=count, tolerance=0.0, random_state=0)

    steps(1)
    return steps


def sklearn_lda(X: Any, topics: int) -> Steps:
    """A `partial_fit` on the whole corpus is one batch iteration, without the perplexity that `fit` adds."""
    model = LatentDirichletAllocation(
        topics, max_doc_update_iter=20, mean_change_tol=0, batch_size=X.shape[0], total_samples=X.shape[0]
    )
    model.set_params(random_state=0).partial_fit(X[:2])
    return _repeat(lambda: model.partial_fit(X))
