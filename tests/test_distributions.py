"""Densities against NumPyro's and SciPy's: wrappers in a mixture, and the built-in families at their edges."""

import distributions
import jax
import numpy as np
import numpyro.distributions as d
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fedecomp as fd
from fedecomp.settings import engine_settings
from fedecomp.tensors import LOG_ZERO, digamma, log_above, log_gamma, safe_log


def test_wrappers_as_emissions_and_latents():
    names = [*distributions.WRAPPERS, *distributions.LATENTS]
    model, X = distributions.mixture(names)
    params = {"weight": distributions.WEIGHT, "theta": np.tile(distributions.THETA, (len(names), 1))}
    assert_allclose(model.with_params(params).free_energy(X), distributions.by_numpyro(X, params), rtol=1e-9)


def test_impossible_states_leave_gradients_finite():
    distributions.check(["shifted", "mixed_uniforms", "pareto"])


@pytest.mark.parametrize(
    "distribution", [d.Delta(1.0), d.Poisson(1.0), d.DiscreteUniform(-1, 1), d.Multinomial(2, np.ones(1))]
)
def test_a_latent_that_cannot_be_listed_is_refused(distribution):
    @fd.model()
    def hidden():
        fd.observe("x", d.Normal(fd.latent("z", distribution).sum(), 1.0))

    with pytest.raises(fd.DeclarationError, match="The latent 'z'"):
        hidden().fit([0.0])


SIZES = np.array([1e-30, 1e-8, 0.5, 9.999, 10.0, 1e4])
CHANCES = np.array([0.0, 1e-300, 1e-8, 0.5, 1 - 1e-8, 1.0])
LOGITS = np.array([-np.inf, -700, -20, 0.3, 40, np.inf])
ROWS = np.stack([CHANCES, 1 - CHANCES], 1)
SCATTER = np.array([[2.0, 0.5], [0.5, 1.0]])
FREEDOM = np.array([1.001, 2.0, 3.0, 9.5, 21.0, 1e4])
TRIES, HITS = np.array([0, 5, 11, 10**6, 30, 12]), np.array([0, 1, 11, 5 * 10**5, 29, 12])
BITS = np.array([0, 1, 1, 0, 0, 1])
SHAPES = np.stack([SIZES + 1, np.arange(6.0, 0, -1)], 1)
BETA = stats.beta.logpdf(CHANCES, *SHAPES.T)
# By name: the distribution at the i-th of six edges, the six values, and their log densities.
EDGES = {
    "bernoulli": (lambda at: d.Bernoulli(at(CHANCES)), BITS, stats.bernoulli.logpmf(BITS, CHANCES)),
    "logistic": (lambda at: d.Bernoulli(logits=at(LOGITS)), BITS, special.log_expit(LOGITS * (2 * BITS - 1))),
    "categorical": (lambda at: d.Categorical(at(ROWS)), 1 - BITS, stats.bernoulli.logpmf(BITS, CHANCES)),
    "softmax": (
        lambda at: d.Categorical(logits=at(np.stack([np.zeros(6), LOGITS], 1))),
        BITS,
        special.log_expit(LOGITS * (2 * BITS - 1)),
    ),
    "binomial": (lambda at: d.Binomial(at(TRIES), at(CHANCES)), HITS, stats.binom.logpmf(HITS, TRIES, CHANCES)),
    "geometric": (
        lambda at: d.Geometric(logits=at(LOGITS[[1, 1, 2, 3, 4, 5]])),
        np.array([3, 0, 2, 7, 0, 0]),
        stats.geom.logpmf(np.array([3, 0, 2, 7, 0, 0]) + 1, special.expit(LOGITS[[1, 1, 2, 3, 4, 5]])),
    ),
    "inflated": (
        lambda at: d.ZeroInflatedDistribution(d.Poisson(2.0), gate_logits=at(LOGITS)),
        1 - BITS,
        np.log(special.expit(LOGITS) * BITS + special.expit(-LOGITS) * stats.poisson.pmf(1 - BITS, 2)),
    ),
    "multinomial": (
        lambda at: d.Multinomial(at(TRIES), at(ROWS)),
        np.stack([HITS, TRIES - HITS], 1),
        stats.binom.logpmf(HITS, TRIES, CHANCES),
    ),
    "poisson": (lambda at: d.Poisson(at(CHANCES * 1e6)), HITS, stats.poisson.logpmf(HITS, CHANCES * 1e6)),
    "exponential": (lambda at: d.Exponential(at(SIZES)), SIZES[::-1], stats.expon.logpdf(SIZES[::-1], 0, 1 / SIZES)),
    "gamma": (lambda at: d.Gamma(at(SIZES), 2.0), SIZES[::-1], stats.gamma.logpdf(SIZES[::-1], SIZES, 0, 0.5)),
    "inverse_gamma": (lambda at: d.InverseGamma(at(SIZES), 2.0), FREEDOM, stats.invgamma.logpdf(FREEDOM, SIZES, 0, 2)),
    "beta": (lambda at: d.Beta(*at(SHAPES)), CHANCES, BETA),
    "dirichlet": (lambda at: d.Dirichlet(at(SHAPES)), ROWS, BETA),
    "wishart": (
        lambda at: d.Wishart(at(FREEDOM), SCATTER),
        FREEDOM[:, None, None] * np.eye(2),
        [stats.wishart.logpdf(n * np.eye(2), n, SCATTER) for n in FREEDOM],
    ),
    "inverse_wishart": (
        lambda at: d.InverseWishart(at(FREEDOM), SCATTER),
        np.eye(2) / FREEDOM[:, None, None],
        [stats.invwishart.logpdf(np.eye(2) / n, n, SCATTER) for n in FREEDOM],
    ),
}


def test_built_in_families_at_their_edges():
    X = {name: values for name, (_, values, _) in EDGES.items()}

    @fd.model(data={name: " ".join(f"{name}{i}" for i in range(x.ndim - 1)) for name, x in X.items()})
    def edges():
        case = fd.given("case")
        for name, (distribution, *_) in EDGES.items():
            fd.observe(name, distribution(lambda table: jax.numpy.asarray(table)[case]))

    terms = edges().with_params({}).decompose(X | {"case": np.arange(6)}, "factor")
    for column, values in zip(terms.columns, terms.values.T, strict=True):
        assert_allclose(-values, EDGES[column.factor][2], rtol=1e-9, atol=1e-12, err_msg=column.factor)


@pytest.mark.parametrize("repeats", [1, 32], ids=["plain logarithm", "vectorised logarithm"])
def test_special_functions_at_their_edges(repeats):
    x = [1e-300, 1e-30, 1e-8, 0.5**0.5, 1 - 1e-9, 1.0, 2**0.5, 2.0, np.nextafter(10, 0), 10.0, 1e8, 1e150, 1e300]
    x = np.tile(x, repeats)

    def all_of(x):
        slope = jax.grad(lambda y: safe_log(y).sum())
        return log_gamma(x), digamma(x), safe_log(x), log_above(x, 0), slope(x), safe_log(0 * x), slope(0 * x)

    with engine_settings():
        found = jax.jit(all_of)(x)
    expected = special.gammaln(x), special.digamma(x), np.log(x), np.log(x), 1 / x, LOG_ZERO, 0
    for ours, theirs, atol in zip(found, expected, [1e-14, 1e-14, 0, 0, 0, 0, 0], strict=True):
        assert_allclose(ours, theirs, rtol=1e-14, atol=atol)
