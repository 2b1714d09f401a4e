"""NumPyro's distributions and wrappers as parts of a two-state mixture, judged by NumPyro's own densities.

The tests put a choice of them into one model. `python tests/distributions.py [GROUP SIZE] [NAME ...]` tries them all.
"""

import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as d
from checks import assert_sums_to, fit
from jax.nn import sigmoid, softmax
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, ExpTransform, SigmoidTransform
from scipy.special import logsumexp

import fedecomp as fd

WEIGHT, THETA = np.array([0.4, 0.6]), np.array([-0.3, 0.5])
REAL, POSITIVE, UNIT = [-1.2, 0.3, 2.0, 0.9], [0.2, 1.5, 3.0, 0.8], [0.2, 0.5, 0.9, 0.4]
COUNT, CODE, BIT = [0, 2, 5, 1], [0, 2, 1, 1], [0, 1, 1, 0]
VECTOR = [[0.1, -1.0, 0.4], [1.0, 2.0, 0.3], [-0.5, 0.0, 0.2], [0.3, 0.3, 1.0]]
SIMPLEX = [[0.2, 0.3, 0.5], [0.6, 0.1, 0.3], [0.1, 0.1, 0.8], [0.3, 0.4, 0.3]]
BAG = [[1, 2, 1], [0, 4, 0], [2, 0, 2], [3, 1, 0]]
MATRIX = [[[1.0, r], [r, 1.0]] for r in (0.1, -0.4, 0.6, 0.0)]
ROOT = np.linalg.cholesky(MATRIX)
exp = jnp.exp


def three(t):
    return jnp.stack([t, 0.2 - t, 0.5 * t])


def two(t):
    return jnp.stack([t, 1 - t])


def halves():
    return d.Categorical(np.array([0.3, 0.7]))


def moved(base, *transforms):
    return d.TransformedDistribution(base, list(transforms))


# By name: the distribution in the state z with the parameter t, and four values. State 1 allows them all.
WRAPPERS = {
    "masked_categorical": (lambda t, z: d.Categorical(softmax(three(t))).mask(z == 1), CODE),
    "masked_logits": (
        lambda t, z: d.Categorical(logits=three(t)).expand([3]).mask(np.arange(3) > 0),
        np.minimum(BAG, 2),
    ),
    "masked_bernoulli": (lambda t, z: d.Bernoulli(logits=t).mask(z == 1), BIT),
    "masked_poisson": (lambda t, z: d.Poisson(exp(three(t))).mask(np.arange(3) > 0), np.array(BAG) - [9, 0, 0]),
    "masked_normal": (lambda t, z: d.Normal(t, 1.0).mask(z == 0), REAL),
    "inflated_categorical": (lambda t, z: d.ZeroInflatedDistribution(d.Categorical(logits=three(t)), gate=0.2), CODE),
    "inflated_binomial": (lambda t, z: d.ZeroInflatedDistribution(d.Binomial(3 + 2 * z, logits=t), gate=0.2), COUNT),
    "inflated_poisson": (lambda t, z: d.ZeroInflatedPoisson(sigmoid(t), exp(t)), COUNT),
    "mixed_categoricals": (
        lambda t, z: d.MixtureGeneral(halves(), [d.Categorical(logits=three(t)), d.Categorical(logits=-three(t))]),
        CODE,
    ),
    "mixed_uniforms": (
        lambda t, z: d.MixtureGeneral(
            d.Categorical(logits=two(t)), [d.Uniform(-2.0 * z, 1.0), d.Uniform(0.5, 3.0)], support=constraints.real
        ),
        REAL,
    ),
    "mixed_normals": (lambda t, z: d.MixtureSameFamily(halves(), d.Normal(two(t), 1.0)), REAL),
    "mixed_kinds": (lambda t, z: d.MixtureGeneral(halves(), [d.Normal(t, 1.0), d.Laplace(0.0, exp(t))]), REAL),
    "shifted": (lambda t, z: moved(d.Normal(t, 1.0), ExpTransform(), AffineTransform(-2.0 * z, 1.0)), REAL),
    "squashed": (lambda t, z: moved(d.Normal(t, 1.0), SigmoidTransform()), UNIT),
    "truncated": (lambda t, z: d.TruncatedNormal(t, 1.0, low=-2.0 * z, high=3.0), REAL),
    "censored_right": (lambda t, z: d.RightCensoredDistribution(d.Exponential(exp(t)), z == 1), POSITIVE),
    "folded": (lambda t, z: d.FoldedDistribution(d.Normal(t, 1.0)), POSITIVE),
    "independent": (lambda t, z: d.Laplace(t, 1.0).expand([3]).to_event(1), VECTOR),
    "delta": (lambda t, z: d.Delta(z * 1.0, log_density=-(t**2)), [1, 1, 1, 1]),
    "ordered": (lambda t, z: d.OrderedLogistic(t, np.array([-1.0, 1.0])), CODE),
    "discrete_uniform": (lambda t, z: d.DiscreteUniform(0, 2 + 3 * z), COUNT),
    "beta_binomial": (lambda t, z: d.BetaBinomial(exp(t), 2.0, 3 + 2 * z), COUNT),
    "dirichlet_multinomial": (lambda t, z: d.DirichletMultinomial(exp(three(t)), 4), BAG),
    "pareto": (lambda t, z: d.Pareto(1 - 0.9 * z, exp(t)), POSITIVE),
}
PLAIN = {
    "mixed_supports": (
        lambda t, z: d.MixtureGeneral(halves(), [d.Normal(t, 1.0), d.Exponential(exp(t))], support=constraints.real),
        REAL,
    ),
    "masked_twice": (lambda t, z: d.Categorical(logits=three(t)).mask(z == 1).mask(True), CODE),
    "masked_off": (lambda t, z: d.Categorical(logits=three(t)).mask(False), CODE),
    "inflated_bernoulli": (lambda t, z: d.ZeroInflatedDistribution(d.Bernoulli(logits=t), gate_logits=t), BIT),
    "inflated_negative": (lambda t, z: d.ZeroInflatedNegativeBinomial2(exp(t), 2.0, gate=0.3), COUNT),
    "censored_left": (lambda t, z: d.LeftCensoredDistribution(d.Normal(t, 1.0), z == 1), REAL),
    "censored_interval": (
        lambda t, z: d.IntervalCensoredDistribution(d.LogNormal(t, 1.0), False, False),
        np.array(POSITIVE)[:, None] + [0, 1],
    ),
    "truncated_left": (lambda t, z: d.TruncatedCauchy(t, 1.0, low=-2.0 * z), REAL),
    "truncated_right": (lambda t, z: d.TruncatedDistribution(d.Logistic(t, 1.0), high=3.0 * z), REAL),
    "power_law": (lambda t, z: d.DoublyTruncatedPowerLaw(t, 1 - 0.9 * z, 5.0), POSITIVE),
    "power_tail": (lambda t, z: d.LowerTruncatedPowerLaw(-1 - exp(t), 1 - 0.9 * z), POSITIVE),
    "polya_gamma": (lambda t, z: d.TruncatedPolyaGamma(), UNIT),
    "asymmetric_laplace": (lambda t, z: d.AsymmetricLaplace(t, 1.0, exp(t)), REAL),
    "laplace_quantile": (lambda t, z: d.AsymmetricLaplaceQuantile(t, 1.0, 0.3), REAL),
    "beta": (lambda t, z: d.Beta(exp(t), 2.0), UNIT),
    "beta_proportion": (lambda t, z: d.BetaProportion(sigmoid(t), 3.0), UNIT),
    "cauchy": (lambda t, z: d.Cauchy(t, 1.0), REAL),
    "chi2": (lambda t, z: d.Chi2(exp(t)), POSITIVE),
    "dagum": (lambda t, z: d.Dagum(exp(t), 2.0, 1.0), POSITIVE),
    "dirichlet": (lambda t, z: d.Dirichlet(exp(three(t))), SIMPLEX),
    "exponential": (lambda t, z: d.Exponential(exp(t)), POSITIVE),
    "gamma": (lambda t, z: d.Gamma(exp(t), exp(-t)), POSITIVE),
    "gompertz": (lambda t, z: d.Gompertz(exp(t), 0.5), POSITIVE),
    "gumbel": (lambda t, z: d.Gumbel(t, 1.0), REAL),
    "half_cauchy": (lambda t, z: d.HalfCauchy(exp(t)), POSITIVE),
    "half_normal": (lambda t, z: d.HalfNormal(exp(t)), POSITIVE),
    "inverse_gamma": (lambda t, z: d.InverseGamma(exp(t), exp(-t)), POSITIVE),
    "kumaraswamy": (lambda t, z: d.Kumaraswamy(exp(t), 2.0), UNIT),
    "levy": (lambda t, z: d.Levy(1.0 - z, exp(t)), POSITIVE),
    "log_normal": (lambda t, z: d.LogNormal(t, 1.0), POSITIVE),
    "log_uniform": (lambda t, z: d.LogUniform(1 - 0.9 * z, 6 + exp(t)), POSITIVE),
    "relaxed_bernoulli": (lambda t, z: d.RelaxedBernoulliLogits(0.5, t), UNIT),
    "soft_laplace": (lambda t, z: d.SoftLaplace(t, 1.0), REAL),
    "student": (lambda t, z: d.StudentT(3.0, t, exp(t)), REAL),
    "uniform": (lambda t, z: d.Uniform(-2.0 * z, 3 + exp(t)), REAL),
    "weibull": (lambda t, z: d.Weibull(exp(t), 1.5), POSITIVE),
    "von_mises": (lambda t, z: d.VonMises(t, 2.0), REAL),
    "projected_normal": (lambda t, z: d.ProjectedNormal(three(t)), np.sqrt(SIMPLEX)),
    "sine_von_mises": (lambda t, z: d.SineBivariateVonMises(t, 0.0, 1.0, 2.0, 0.3), np.array(VECTOR)[:, :2]),
    "random_walk": (lambda t, z: d.GaussianRandomWalk(exp(t), 3), VECTOR),
    "multivariate_normal": (lambda t, z: d.MultivariateNormal(three(t), exp(t) * np.eye(3)), VECTOR),
    "multivariate_student": (lambda t, z: d.MultivariateStudentT(4.0, three(t), np.eye(3)), VECTOR),
    "low_rank": (lambda t, z: d.LowRankMultivariateNormal(three(t), three(t)[:, None], np.ones(3)), VECTOR),
    "matrix_normal": (lambda t, z: d.MatrixNormal(t * np.ones((2, 2)), np.eye(2), np.eye(2)), MATRIX),
    "zero_sum": (lambda t, z: d.ZeroSumNormal(exp(t), (3,)), np.array(SIMPLEX) - 1 / 3),
    "copula": (lambda t, z: d.GaussianCopula(d.Normal(three(t), 1.0), np.eye(3)), VECTOR),
    "lkj": (lambda t, z: d.LKJ(2, exp(t)), MATRIX),
    "lkj_root": (lambda t, z: d.LKJCholesky(2, exp(t)), ROOT),
    "wishart": (lambda t, z: d.Wishart(3 + exp(t), exp(t) * np.eye(2)), MATRIX),
    "wishart_root": (lambda t, z: d.WishartCholesky(3 + exp(t), np.eye(2)), ROOT),
    "inverse_wishart": (lambda t, z: d.InverseWishart(3 + exp(t), exp(t) * np.eye(2)), MATRIX),
    "bernoulli": (lambda t, z: d.Bernoulli(sigmoid(t)), BIT),
    "bernoulli_logits": (lambda t, z: d.Bernoulli(logits=t), BIT),
    "binomial": (lambda t, z: d.Binomial(3 + 2 * z, sigmoid(t)), COUNT),
    "binomial_logits": (lambda t, z: d.Binomial(3 + 2 * z, logits=t), COUNT),
    "multinomial": (lambda t, z: d.Multinomial(4, softmax(three(t))), BAG),
    "multinomial_logits": (lambda t, z: d.Multinomial(4, logits=three(t)), BAG),
    "poisson": (lambda t, z: d.Poisson(exp(t)), COUNT),
    "geometric": (lambda t, z: d.Geometric(sigmoid(t)), COUNT),
    "geometric_logits": (lambda t, z: d.Geometric(logits=t), COUNT),
    "gamma_poisson": (lambda t, z: d.GammaPoisson(exp(t), 1.0), COUNT),
    "negative_binomial": (lambda t, z: d.NegativeBinomialLogits(3.0, t), COUNT),
    "beta_negative_binomial": (lambda t, z: d.BetaNegativeBinomial(exp(t), 2.0, 3.0), COUNT),
}
if hasattr(d, "HurdlePoisson"):
    PLAIN["hurdle_poisson"] = lambda t, z: d.HurdlePoisson(sigmoid(t), exp(t)), COUNT
    PLAIN["hurdle_gamma"] = lambda t, z: d.HurdleGamma(sigmoid(t), 2.0, exp(t)), COUNT
# By name: a finite latent's distribution, and its number of states. Each is the mean of an observed Normal.
LATENTS = {
    "hidden_masked": (WRAPPERS["masked_categorical"][0], 3),
    "hidden_masked_bit": (WRAPPERS["masked_bernoulli"][0], 2),
    "hidden_inflated": (WRAPPERS["inflated_categorical"][0], 3),
    "hidden_mixed": (WRAPPERS["mixed_categoricals"][0], 3),
    "hidden_ordered": (WRAPPERS["ordered"][0], 3),
    "hidden_die": (lambda t, z: d.DiscreteUniform(1, 3), 4),
    "hidden_binomial": (lambda t, z: d.Binomial(3, logits=t), 4),
    "hidden_beta_binomial": (lambda t, z: d.BetaBinomial(exp(t), 2.0, 3), 4),
}
EMISSIONS = WRAPPERS | PLAIN


def mixture(names):
    """The model with these emissions and latents, and four samples."""
    X = {name: np.array(EMISSIONS[name][1] if name in EMISSIONS else REAL) for name in names}

    @fd.model(data={name: " ".join(f"{name}{i}" for i in range(x.ndim - 1)) for name, x in X.items()})
    def everything():
        z = fd.latent("z", d.Categorical(fd.param("weight", (2,), constraints.simplex)))
        theta = fd.param("theta", (len(names), 2))
        for i, name in enumerate(names):
            if name in EMISSIONS:
                fd.observe(name, EMISSIONS[name][0](theta[i, z], z))
            else:
                fd.observe(name, d.Normal(fd.latent(f"{name}_state", LATENTS[name][0](theta[i, z], z)), 1.0))

    return everything(), X


def _log_likelihood(name, t, z, x):
    if name in EMISSIONS:
        log = EMISSIONS[name][0](t, z).log_prob(x).sum()
        # NumPyro takes the logarithm of a value below a shifted log-normal's range.
        return jnp.where(jnp.isnan(log), -jnp.inf, log) if name == "shifted" else log
    states = jnp.arange(LATENTS[name][1])
    return jax.nn.logsumexp(LATENTS[name][0](t, z).log_prob(states) + d.Normal(states, 1.0).log_prob(x))


def by_numpyro(X, params):
    """Each sample's -log p(x)."""

    def joint(theta, z, sample):
        return sum(_log_likelihood(name, t, z, sample[name]) for name, t in zip(X, theta, strict=True))

    over_states = jax.vmap(joint, (1, 0, None))
    with jax.enable_x64(True), numpyro.validation_enabled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        log = jax.jit(jax.vmap(over_states, (None, None, 0)))(params["theta"], np.arange(2), X)
    return -logsumexp(np.asarray(log) + np.log(params["weight"]), 1)


def check(names):
    """EM lowers F, and F at its end is NumPyro's."""
    model, X = mixture(names)
    start = {"weight": WEIGHT, "theta": np.tile(THETA, (len(names), 1))}
    fitted = fit(model, X, init=start, max_iter=3, tol=0)
    energy = fitted.free_energy(X)
    assert_allclose(energy, by_numpyro(X, fitted.params), rtol=1e-8)
    assert_sums_to(fitted.decompose(X), energy)
    assert fitted.history[-1] < fitted.history[0] - 1e-6
    assert np.abs(fitted.params["theta"] - start["theta"]).max() > 0.01


if __name__ == "__main__":
    size, names = int(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2:] or [*EMISSIONS, *LATENTS]
    for first in range(0, len(names), size):
        try:
            check(names[first : first + size])
        except Exception:
            print("FAILED", names[first : first + size], traceback.format_exc(limit=-3), flush=True)
        else:
            print("ok", names[first : first + size], flush=True)
