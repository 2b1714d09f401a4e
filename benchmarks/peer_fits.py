"""The peers' whole fits. Each function takes the data and the number of states, and returns a `Fit`.

Importing a peer and converting the data to its format come before the `Fit`, and are not timed.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive, simplex
from numpyro.infer import SVI, Trace_ELBO
from sklearn.cluster import kmeans_plusplus
from sklearn.decomposition import NMF, LatentDirichletAllocation
from sklearn.mixture import GaussianMixture

Fit = Iterator[Callable[[], dict[str, Any]]]
"""Works on each time it is advanced, and yields a function that reads the parameters, under fedecomp's names."""


def _stages(advance: Callable[[], Any], read: Callable[[], dict[str, Any]], most: int | None = None) -> Fit:
    for _ in count() if most is None else range(most):
        advance()
        yield read


def _seeds(X: np.ndarray, states: int) -> np.ndarray:
    return kmeans_plusplus(X.reshape(-1, X.shape[-1])[:20_000], states, random_state=0)[0]


def sklearn_mixture(X: np.ndarray, components: int) -> Fit:
    model = GaussianMixture(components, covariance_type="diag", random_state=0)
    return _stages(
        lambda: model.fit(X),
        lambda: {"weight": model.weights_, "mean": model.means_, "scale": model.covariances_**0.5},
        most=1,
    )


def hmmlearn_hmm(X: np.ndarray, states: int) -> Fit:
    from hmmlearn.hmm import GaussianHMM

    points, lengths = np.concatenate(X), [len(x) for x in X]
    model = GaussianHMM(states, n_iter=5, tol=-np.inf, implementation="scaling", random_state=0)

    def read() -> dict[str, Any]:
        scale = np.diagonal(model.covars_, axis1=1, axis2=2) ** 0.5
        return {"start": model.startprob_, "transition": model.transmat_, "mean": model.means_, "scale": scale}

    return _stages(lambda: model.fit(points, lengths).set_params(init_params=""), read)


def sklearn_plsa(X: Any, topics: int) -> Fit:
    model = NMF(topics, init="random", solver="mu", beta_loss="kullback-leibler", max_iter=10, tol=0, random_state=0)
    mix = model.fit_transform(X)
    while True:
        yield lambda: {"words": model.components_}
        mix = model.set_params(init="custom").fit_transform(X, W=mix, H=model.components_)


def sklearn_lda(X: Any, topics: int) -> Fit:
    model = LatentDirichletAllocation(topics, batch_size=512, total_samples=X.shape[0], random_state=0)
    return _stages(lambda: model.partial_fit(X), lambda: {"words": model.components_})


def gensim_lda(X: Any, topics: int) -> Fit:
    from gensim.matutils import Sparse2Corpus
    from gensim.models import LdaModel

    documents = list(Sparse2Corpus(X, documents_columns=False))
    names = {word: str(word) for word in range(X.shape[1])}
    model = LdaModel(num_topics=topics, id2word=names, chunksize=512, eval_every=None, random_state=0)
    return _stages(lambda: model.update(documents), lambda: {"words": model.get_topics()})


def tomotopy_lda(X: Any, topics: int) -> Fit:
    import tomotopy

    model = tomotopy.LDAModel(k=topics, alpha=1 / topics, eta=1 / topics, seed=0)
    for row in X:
        model.add_doc(row.indices.repeat(row.data.astype(int)).astype(str).tolist())

    def read() -> dict[str, Any]:
        words = np.zeros((topics, X.shape[1]))
        words[:, list(map(int, model.used_vocabs))] = [model.get_topic_word_dist(k) for k in range(topics)]
        return {"words": words}

    return _stages(lambda: model.train(20), read)


def _bayespy(observed: Any, nodes: list, read: Callable[[], dict[str, Any]]) -> Fit:
    from bayespy.inference import VB

    inference = VB(observed, *nodes)
    return _stages(lambda: inference.update(*nodes, tol=-np.inf, verbose=False), read)


def _bayespy_gaussians(X: np.ndarray, state: Any, cells: Any, tables: dict[str, Any], states: int) -> Fit:
    """Diagonal Gaussians that `state` chooses among. `cells` is it as a categorical, and `tables` are its parents."""
    from bayespy.nodes import Gamma, GaussianARD, Mixture

    channels = X.shape[-1]
    mean = GaussianARD(0, 1e-3, shape=(), plates=(channels, states))
    precision = Gamma(1e-3, 1e-3, plates=(channels, states))
    observed = Mixture(cells[..., None], GaussianARD, mean, precision)
    observed.observe(X)
    mean.initialize_from_value(_seeds(X, states).T)

    def read() -> dict[str, Any]:
        shares = {name: node.phi[0] / node.phi[0].sum(-1, keepdims=True) for name, node in tables.items()}
        return {**shares, "mean": mean.u[0].T, "scale": precision.u[0].T ** -0.5}

    return _bayespy(observed, [state, mean, precision, *tables.values()], read)


def bayespy_mixture(X: np.ndarray, components: int) -> Fit:
    from bayespy.nodes import Categorical, Dirichlet

    weight = Dirichlet(np.ones(components))
    state = Categorical(weight, plates=(len(X),))
    return _bayespy_gaussians(X, state, state, {"weight": weight}, components)


def bayespy_hmm(X: np.ndarray, states: int) -> Fit:
    from bayespy.inference.vmp.nodes.categorical_markov_chain import CategoricalMarkovChainToCategorical
    from bayespy.nodes import CategoricalMarkovChain, Dirichlet

    tables = {"start": Dirichlet(np.ones(states)), "transition": Dirichlet(np.ones((states, states)))}
    chain = CategoricalMarkovChain(*tables.values(), states=X.shape[1], plates=(len(X),))
    return _bayespy_gaussians(X, chain, CategoricalMarkovChainToCategorical(chain), tables, states)


def bayespy_ppca(X: np.ndarray, factors: int) -> Fit:
    from bayespy.nodes import Gamma, GaussianARD, SumMultiply

    samples, channels = X.shape
    hidden = GaussianARD(0, 1, shape=(factors,), plates=(samples, 1))
    loading, precision = GaussianARD(0, 1e-3, shape=(factors,), plates=(channels,)), Gamma(1e-3, 1e-3)
    observed = GaussianARD(SumMultiply("f,f->", hidden, loading), precision)
    observed.observe(X - X.mean(0))
    loading.initialize_from_value(np.random.default_rng(0).normal(size=(channels, factors)))
    return _bayespy(
        observed,
        [hidden, loading, precision],
        lambda: {"loading": loading.u[0], "mean": X.mean(0), "scale": precision.u[0] ** -0.5},
    )


def _svi(model: Callable[[jax.Array], None], X: np.ndarray, batch: int) -> Fit:
    """Adam on minibatches in float32, 100 steps at a time. The models sum their hidden variables out by hand."""
    svi = SVI(model, lambda _: None, numpyro.optim.Adam(lambda step: 0.05 / (1 + step / 300)), Trace_ELBO())
    data, rng = jnp.asarray(X), np.random.default_rng(0)
    state = svi.init(jax.random.key(0), data[:batch])
    advance = jax.jit(lambda state, data, rows: jax.lax.scan(lambda s, i: svi.update(s, data[i]), state, rows)[0])
    while True:
        state = jax.block_until_ready(advance(state, data, rng.integers(len(X), size=(100, batch))))
        yield lambda state=state: {name: np.asarray(value, float) for name, value in svi.get_params(state).items()}


def _svi_gaussians(seeds: np.ndarray) -> dist.Distribution:
    scale = numpyro.param("scale", np.ones_like(seeds), constraint=positive)
    return dist.Normal(numpyro.param("mean", seeds), scale).to_event(1)


def _svi_table(name: str, *shape: int) -> jax.Array:
    return numpyro.param(name, np.full(shape, 1 / shape[-1]), constraint=simplex)


def svi_mixture(X: np.ndarray, components: int) -> Fit:
    def model(x: jax.Array) -> None:
        mixture = dist.MixtureSameFamily(dist.Categorical(_svi_table("weight", components)), _svi_gaussians(seeds))
        numpyro.factor("x", mixture.log_prob(x).sum())

    seeds = _seeds(X, components)
    return _svi(model, X, 1024)


def svi_hmm(X: np.ndarray, states: int) -> Fit:
    def model(x: jax.Array) -> None:
        def forward(belief: jax.Array, emission: jax.Array) -> tuple[jax.Array, jax.Array]:
            joint = jnp.log(belief) + emission
            return jax.nn.softmax(joint) @ transition, jax.nn.logsumexp(joint, -1)

        start, transition = _svi_table("start", states), _svi_table("transition", states, states)
        emissions = _svi_gaussians(seeds).log_prob(x.swapaxes(0, 1)[:, :, None])
        numpyro.factor("x", jax.lax.scan(forward, jnp.tile(start, (len(x), 1)), emissions)[1].sum())

    seeds = _seeds(X, states)
    return _svi(model, X, 16)


def svi_ppca(X: np.ndarray, factors: int) -> Fit:
    def model(x: jax.Array) -> None:
        channels = x.shape[1]
        loading = numpyro.param("loading", 0.1 * np.random.default_rng(0).normal(size=(channels, factors)))
        noise = jnp.full(channels, numpyro.param("scale", 1.0, constraint=positive) ** 2)
        marginal = dist.LowRankMultivariateNormal(numpyro.param("mean", np.zeros(channels)), loading, noise)
        numpyro.factor("x", marginal.log_prob(x).sum())

    return _svi(model, X, 1024)
