"""Models with no closed form, against Monte Carlo, numerical integration and other optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from checks import assert_sums_to, fit
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit, logsumexp
from sklearn.linear_model import LogisticRegression

import fedecomp as fd

DIFFICULTY = np.array([-1.0, -0.3, 0.0, 0.6, 1.2])
CASES = {
    "logistic": (lambda: dist.Normal(0.0, 1.5), lambda h, d: dist.Bernoulli(logits=h - d), (-12, 12)),
    "log_rate": (lambda: dist.Normal(0.5, 0.8), lambda h, d: dist.Poisson(jnp.exp(h + d)), (-8, 8)),
    "positive": (lambda: dist.LogNormal(0.0, 0.5), lambda h, d: dist.Laplace(d, h), (1e-3, 30)),
}


@fd.model(data={"x": "item"})
def one_trait(case: str):
    prior, likelihood, _ = CASES[case]
    fd.observe("x", likelihood(fd.latent("h", prior()), fd.param("difficulty", (fd.size("item"),))))


@pytest.mark.parametrize("case", CASES)
def test_free_energy_agrees_with_monte_carlo_and_bounds_the_evidence(case):
    prior, likelihood, support = CASES[case]
    X = np.random.default_rng(0).integers(2 if case == "logistic" else 4, size=(6, 5)).astype(float)
    fitted = one_trait(case).with_params({"difficulty": DIFFICULTY})
    free_energy, q = fitted.free_energy(X), fitted.posterior(X, distributions=True)["h"]

    def log_joint(h):
        return prior().log_prob(h) + likelihood(h[..., None], DIFFICULTY).log_prob(X).sum(-1)

    with jax.enable_x64(True):
        h = q.sample(jax.random.key(0), (20_000,))
        draws = np.asarray(q.log_prob(h) - log_joint(h))
        grid, step = np.linspace(*support, 20_000, retstep=True)
        exact = -logsumexp(np.asarray(log_joint(np.tile(grid[:, None], (1, 6)))), axis=0) - np.log(step)
    assert (np.abs(free_energy - draws.mean(0)) < 5 * stats.sem(draws) + 1e-3).all()
    assert (exact - 1e-4 <= free_energy).all()
    assert (free_energy < exact + 0.05).all()


def test_parameters_are_learned_through_a_nonconjugate_latent():
    rng = np.random.default_rng(1)
    X = (rng.random((1500, 5)) < expit(rng.normal(0, 1.5, (1500, 1)) - DIFFICULTY)).astype(int)
    fitted = fit(one_trait("logistic"), X)
    assert_allclose(fitted.params["difficulty"], DIFFICULTY, atol=0.2)
    assert_sums_to(fitted.decompose(X, "factor"), fitted.free_energy(X))


@fd.model(data={"u": "input"})
def three_unrelated_parts():
    logits = fd.param("slope", (fd.size("input"),)) @ fd.given("u") + fd.param("offset", ())
    fd.observe("label", dist.Bernoulli(logits=logits))
    fd.observe("peak", dist.Gumbel(fd.param("mode", ()), fd.param("width", (), constraints.positive)))
    fd.observe("count", dist.Poisson(fd.param("rate", (), constraints.positive)))


def test_gradient_steps_reach_the_maximum_beside_closed_forms():
    rng = np.random.default_rng(2)
    u = rng.normal(size=(300, 2))
    X = {"u": u, "label": (rng.random(300) < expit(u @ [1.5, -1] + 0.5)).astype(int)}
    X |= {"peak": rng.gumbel(3, 2, 300), "count": rng.poisson(4, 300)}
    once = fit(three_unrelated_parts(), X, smoothing=0, max_iter=1, tol=0)
    assert_allclose(once.params["rate"], X["count"].mean(), rtol=1e-10)
    params = fit(three_unrelated_parts(), X, smoothing=0, max_iter=100, tol=0).params
    peer = LogisticRegression(C=np.inf, tol=1e-10).fit(u, X["label"])
    assert_allclose([*params["slope"], params["offset"]], [*peer.coef_[0], *peer.intercept_], rtol=1e-3)
    assert_allclose([params["mode"], params["width"]], stats.gumbel_r.fit(X["peak"]), rtol=1e-3)


@fd.model()
def robust_mixture():
    z = fd.latent("z", dist.Categorical(fd.param("weight", (2,), constraints.simplex)))
    fd.observe("x", dist.StudentT(3.0, fd.param("mean", (2,))[z], fd.param("scale", (2,), constraints.positive)[z]))


def test_any_distribution_under_a_discrete_latent():
    rng = np.random.default_rng(3)
    X = rng.standard_t(3, 600) + np.where(rng.random(600) < 0.3, 8.0, -2.0)
    fitted = fit(robust_mixture(), X, n_init=2)
    weight, mean, scale = (fitted.params[name] for name in ("weight", "mean", "scale"))
    assert_allclose(np.sort(mean), [-2, 8], atol=0.3)
    assert_allclose(fitted.free_energy(X), -np.log(stats.t.pdf(X[:, None], 3, mean, scale) @ weight), rtol=1e-7)


@fd.model()
def neural_regression():
    units = jnp.tanh(fd.param("inner", (6,)) * fd.given("u") + fd.param("bias", (6,)))
    fd.observe("y", dist.Normal(fd.param("outer", (6,)) @ units, fd.param("noise", (), constraints.positive)))


def test_a_small_neural_network_learns_a_curve():
    rng = np.random.default_rng(4)
    u = rng.uniform(-2, 2, 300)
    fitted = fit(neural_regression(), {"u": u, "y": np.sin(2 * u) + rng.normal(0, 0.1, 300)}, max_iter=200)
    assert fitted.params["noise"] < 0.15
