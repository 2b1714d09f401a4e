"""Topic models: bags of words."""

import jax.numpy as jnp
from numpyro.distributions import Categorical, Dirichlet
from numpyro.distributions.constraints import simplex

import fedecomp as fd


@fd.model(data={"word": fd.counts("token")})
def plsa(topics: int) -> None:
    """Probabilistic latent semantic analysis: each token draws a `topic` by its document's `mix`, then a `word`.

    `mix` is a parameter that is estimated anew for every document.
    Data: counts of (documents, words), as an array or a SciPy sparse matrix.
    """
    words = fd.param("words", (topics, fd.size("word")), simplex)
    mix = fd.param("mix", (topics,), simplex, per_sample=True)
    with fd.plate("token"):
        topic = fd.latent("topic", Categorical(mix))
        fd.observe("word", Categorical(words[topic]))


@fd.model(data={"word": fd.counts("token")}, q=fd.mean_field())
def lda(topics: int, concentration: float | None = None) -> None:
    """Latent Dirichlet allocation: a document draws its `mix`, and each token a `topic` by it, then a `word`.

    `concentration` is that of the symmetric Dirichlet over `mix`; None means 1 / topics.
    Data: counts of (documents, words), as an array or a SciPy sparse matrix.
    """
    words = fd.param("words", (topics, fd.size("word")), simplex)
    mix = fd.latent("mix", Dirichlet(jnp.full(topics, 1 / topics if concentration is None else float(concentration))))
    with fd.plate("token"):
        topic = fd.latent("topic", Categorical(mix))
        fd.observe("word", Categorical(words[topic]))
