"""Logits that read data, whole or split into a table and a part for each step, against the forward algorithm."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_sums_to
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Normal
from scipy import stats
from scipy.special import log_softmax, logsumexp

import fedecomp as fd
from fedecomp.api.schema import network_for

ALLOWED = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]], bool)
# The input is 0 in padding, where its logarithm is not finite.
LOGITS = {
    "split": lambda xp, table, push, last, u: xp.where(ALLOWED, table, -np.inf)[last] - (push[0] * xp.log(u) + push[1]),
    "whole": lambda xp, table, push, last, u: xp.where(ALLOWED, table, -np.inf)[last] - push[last] * xp.log(u),
}


@fd.model(data={"x": "time", "u": "time"})
def driven(form: str):
    table, push = fd.param("table", (3, 3)), fd.param("push", (3, 3))
    with fd.plate("time"):
        u = fd.given("u")
        z = fd.latent(
            "z",
            Categorical(np.ones(3) / 3),
            then=lambda last: Categorical(logits=LOGITS[form](jnp, table, push, last.z, u)),
        )
        fd.observe("x", Normal(1.0 * z, 1.0))


def forward(form, params, X):
    energies = []
    for x, u in zip(X["x"], X["u"], strict=True):
        emissions = stats.norm.logpdf(x[:, None], np.arange(3))
        alpha = emissions[0] - np.log(3)
        for t in range(1, len(x)):
            logits = LOGITS[form](np, params["table"], params["push"], np.arange(3), u[t])
            alpha = logsumexp(alpha[:, None] + log_softmax(logits, 1), 0) + emissions[t]
        energies.append(-logsumexp(alpha))
    return np.array(energies)


@pytest.mark.parametrize(("form", "opposed"), [("whole", 0), ("split", 0), ("split", 1000)])
def test_free_energy_and_its_gradient(form, opposed):
    """Parts that are `opposed` cancel in the sum, but the product of their exponentials underflows."""
    rng = np.random.default_rng(0)
    X = {"x": [rng.normal(1, 1, n) for n in (1, 4, 7)], "u": [rng.uniform(0.2, 3, n) for n in (1, 4, 7)]}
    params = {"table": rng.normal(size=(3, 3)), "push": rng.normal(size=(3, 3))}
    params["table"][:, 1] += opposed
    params["push"][1, 1] += opposed
    known = driven(form).with_params(params)
    expected = forward(form, params, X)
    assert_allclose(known.free_energy(X), expected, rtol=1e-10)
    assert_sums_to(known.decompose(X, "configuration"), expected)

    network = network_for(known.state(X).schema.plan, {}, float)
    assert [len(density.terms) for density in network.nonseparable] == [3 if form == "split" else 1]

    steps = {name: rng.normal(size=(3, 3)) for name in params}
    ends = [forward(form, {name: params[name] + h * steps[name] for name in params}, X) for h in (-1e-5, 1e-5)]
    scores = known.scores(X)
    direction = [steps[column.factor][tuple(column.at.values())] for column in scores.columns]
    assert_allclose(scores.values @ direction, (ends[0] - ends[1]) / 2e-5, atol=1e-6)
