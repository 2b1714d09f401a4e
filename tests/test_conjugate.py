"""Conjugate pairs against their exact evidence: as latents of a sample, as parameters, and under priors."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from checks import assert_same_params, fit
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import betaln, gammaln, multigammaln

import fedecomp as fd

ALPHA = np.array([1.5, 2.0, 3.0])
SPREAD = np.array([[2.0, 0.5], [0.5, 1.0]])
SUPPORTS = {
    "chance": ((), constraints.unit_interval),
    "mix": ((3,), constraints.simplex),
    "rate": ((), constraints.positive),
    "level": ((), constraints.real),
    "precision": ((), constraints.positive),
    "slope": ((2,), constraints.real),
    "matrix": ((2, 2), constraints.positive_definite),
}
CHILDREN = dict(zip(SUPPORTS, ["coin", "die", "count", "reading", "error", "response", "vector"], strict=True))


def priors():
    return {
        "chance": dist.Beta(2.0, 3.0),
        "mix": dist.Dirichlet(jnp.asarray(ALPHA)),
        "rate": dist.Gamma(2.0, 0.5),
        "level": dist.Normal(1.0, 2.0),
        "precision": dist.Gamma(3.0, 2.0),
        "slope": dist.MultivariateNormal(jnp.zeros(2), jnp.asarray(SPREAD)),
        "matrix": dist.Wishart(5.0, scale_matrix=jnp.asarray(SPREAD)),
    }


def observe_all(values):
    fd.observe("coin", dist.Bernoulli(values["chance"]))
    fd.observe("die", dist.Categorical(values["mix"]))
    fd.observe("count", dist.Poisson(values["rate"]))
    fd.observe("reading", dist.Normal(values["level"], 0.7))
    fd.observe("error", dist.Normal(0.0, values["precision"] ** -0.5))
    fd.observe("response", dist.Normal(values["slope"] @ fd.given("u"), 0.5))
    fd.observe("vector", dist.MultivariateNormal(jnp.zeros(2), precision_matrix=values["matrix"]))


@fd.model(data={"u": "input", "vector": "axis"})
def pairs_as_parameters(with_priors: bool):
    chosen = priors() if with_priors else {}
    observe_all({name: fd.param(name, *SUPPORTS[name], prior=chosen.get(name)) for name in SUPPORTS})


@fd.model(data=dict.fromkeys(CHILDREN.values(), "draw") | {"u": "draw input", "vector": "draw axis"})
def pairs_as_latents():
    values = {name: fd.latent(name, prior) for name, prior in priors().items()}
    with fd.plate("draw"):
        observe_all(values)


def draw(count, seed=0):
    rng = np.random.default_rng(seed)
    X = {"coin": np.arange(count) % 3 // 2, "die": np.arange(count) ** 2 // 3 % 3, "count": rng.poisson(4, count)}
    X |= {name: rng.normal(0.5, 1, count) for name in ("reading", "error", "response")}
    return X | {name: rng.normal(size=(count, 2)) for name in ("u", "vector")}


def gamma_normalizer(shape, rate):
    return gammaln(shape) - shape * np.log(rate)


def wishart_normalizer(degrees, scale):
    return degrees * np.log(2) + degrees / 2 * np.linalg.slogdet(scale)[1] + multigammaln(degrees / 2, 2)


def solve(X):
    """For each pair: the log evidence, the posterior's mean and its mode."""
    n, heads, faces, events = len(X["coin"]), X["coin"].sum(), np.bincount(X["die"], minlength=3), X["count"].sum()
    a, b, alpha = 2 + heads, 3 + n - heads, ALPHA + faces
    die = gammaln(alpha).sum() - gammaln(alpha.sum()) - gammaln(ALPHA).sum() + gammaln(ALPHA.sum())
    count = gamma_normalizer(2 + events, 0.5 + n) - gamma_normalizer(2, 0.5) - gammaln(X["count"] + 1).sum()
    level = (1 / 4 + X["reading"].sum() / 0.49) / (1 / 4 + n / 0.49)
    shape, rate = 3 + n / 2, 2 + (X["error"] ** 2).sum() / 2
    error = gamma_normalizer(shape, rate) - gamma_normalizer(3, 2) - n / 2 * np.log(2 * np.pi)
    slope = np.linalg.solve(np.linalg.inv(SPREAD) + X["u"].T @ X["u"] / 0.25, X["u"].T @ X["response"] / 0.25)
    response = stats.multivariate_normal(cov=X["u"] @ SPREAD @ X["u"].T + 0.25 * np.eye(n)).logpdf(X["response"])
    scale = np.linalg.inv(np.linalg.inv(SPREAD) + X["vector"].T @ X["vector"])
    vector = wishart_normalizer(5 + n, scale) - wishart_normalizer(5, SPREAD) - n * np.log(2 * np.pi)
    return {
        "chance": (betaln(a, b) - betaln(2, 3), a / (a + b), (a - 1) / (a + b - 2)),
        "mix": (die, alpha / alpha.sum(), (alpha - 1) / (alpha.sum() - 3)),
        "rate": (count, (2 + events) / (0.5 + n), (1 + events) / (0.5 + n)),
        "level": (stats.multivariate_normal(np.ones(n), 4 + 0.49 * np.eye(n)).logpdf(X["reading"]), level, level),
        "precision": (error, shape / rate, (shape - 1) / rate),
        "slope": (response, slope, slope),
        "matrix": (vector, (5 + n) * scale, (2 + n) * scale),
    }


def test_latents_give_the_exact_evidence_and_means():
    samples = [draw(count, seed) for seed, count in enumerate((7, 3, 10))]
    fitted = pairs_as_latents().with_params({})
    terms, posterior = fitted.decompose(samples, "factor"), fitted.posterior(samples)
    for n, sample in enumerate(samples):
        for name, (evidence, mean, _) in solve(sample).items():
            chosen = [column.factor in (name, CHILDREN[name]) for column in terms.columns]
            assert_allclose(terms.values[n, chosen].sum(), -evidence, rtol=1e-9, err_msg=name)
            assert_allclose(posterior[name][n], mean, rtol=1e-9, err_msg=name)


def test_variational_bayes_gives_the_exact_evidence_and_posteriors():
    X = draw(20)
    fitted = fit(pairs_as_parameters(True).with_q(fd.mean_field(fd.posterior(*SUPPORTS))), X, max_iter=3, tol=0)
    solution = solve(X)
    assert_allclose(fitted.history[-1], -sum(evidence for evidence, _, _ in solution.values()), rtol=1e-9)
    assert_same_params(fitted.params, {name: mean for name, (_, mean, _) in solution.items()})
    posteriors = fitted.param_posteriors
    assert_allclose(posteriors["mix"].concentration, ALPHA + np.bincount(X["die"]), rtol=1e-6)
    assert_allclose(posteriors["matrix"].concentration, 25, rtol=1e-6)
    variance = 1 / (1 / 4 + 20 / 0.49)
    assert_allclose(posteriors["level"].variance, variance, rtol=1e-6)

    terms = fitted.decompose(X, "factor")
    assert {column.factor for column in terms.columns} == set(CHILDREN.values())
    reading = terms.values[:, [column.factor == "reading" for column in terms.columns]].sum(1)
    assert_allclose(reading, -stats.norm.logpdf(X["reading"], solution["level"][1], 0.7) + variance / 0.98)


def test_a_prior_gives_the_mode():
    X = draw(20)
    fitted = fit(pairs_as_parameters(True), X, max_iter=1, tol=0)
    assert_same_params(fitted.params, {name: mode for name, (_, _, mode) in solve(X).items()})


@pytest.mark.parametrize(("smoothing", "rtol"), [(0, 1e-9), (0.01, 0.02)])
def test_without_priors_one_step_gives_maximum_likelihood(smoothing, rtol):
    X = draw(20)
    expected = {
        "chance": X["coin"].mean(),
        "mix": np.bincount(X["die"]) / 20,
        "rate": X["count"].mean(),
        "level": X["reading"].mean(),
        "precision": 1 / np.mean(X["error"] ** 2),
        "slope": np.linalg.lstsq(X["u"], X["response"])[0],
        "matrix": np.linalg.inv(X["vector"].T @ X["vector"] / 20),
    }
    fitted = fit(pairs_as_parameters(False), X, smoothing=smoothing, max_iter=1, tol=0)
    assert_same_params(fitted.params, expected, rtol=rtol, atol=rtol / 10)


@fd.model()
def tied_and_gamma():
    level = fd.param("level", ())
    fd.observe("near", dist.Normal(level, 0.5))
    fd.observe("far", dist.Normal(level, 2.0))
    shape, rate = (fd.param(name, (), constraints.positive) for name in ("shape", "rate"))
    fd.observe("wait", dist.Gamma(shape, rate))


def test_a_parameter_tied_across_factors_and_an_observed_gamma():
    rng = np.random.default_rng(1)
    X = {"near": rng.normal(size=40), "far": rng.normal(3, 1, 40), "wait": rng.gamma(3, 0.5, 40)}
    shape, _, scale = stats.gamma.fit(X["wait"], floc=0)
    level = np.average([X["near"].mean(), X["far"].mean()], weights=[4, 0.25])
    fitted = fit(tied_and_gamma(), X, smoothing=0, max_iter=20, tol=0)
    assert_same_params(fitted.params, {"level": level, "shape": shape, "rate": 1 / scale}, rtol=1e-5)
