"""Three shipped models as a user might write them: other names, statement order and layout of parameters."""

import jax.numpy as jnp
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import positive, simplex

import fedecomp as fd


@fd.model(data={"point": "feature"})
def mixture(k: int) -> None:
    cluster = fd.latent("cluster", Categorical(probs=fd.param("share", (k,), simplex)))
    variance = fd.param("variance", (fd.size("feature"), k), positive)
    centre = fd.param("centre", (fd.size("feature"), k))
    fd.observe("point", Normal(centre[:, cluster], jnp.sqrt(variance[:, cluster])))


@fd.model(data={"signal": "frame band"})
def hmm(k: int) -> None:
    precision = fd.param("precision", (k, fd.size("band")), positive)
    level = fd.param("level", (k, fd.size("band")))
    moves, first = fd.param("moves", (k, k), simplex), fd.param("first", (k,), simplex)
    with fd.plate("frame"):
        regime = fd.latent("regime", Categorical(first), then=lambda before: Categorical(moves[before["regime"], :]))
        fd.observe("signal", Normal(level[regime], 1 / jnp.sqrt(precision[regime])).to_event(1))


@fd.model(data={"term": fd.counts("position")})
def plsa(k: int) -> None:
    theta = fd.param("theta", (k,), simplex, per_sample=True)
    phi = fd.param("phi", (k, fd.size("term")), simplex)
    with fd.plate("position"):
        fd.observe("term", Categorical(probs=phi[fd.latent("aspect", Categorical(probs=theta)), :]))
