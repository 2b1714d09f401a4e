"""The built-in families."""

from __future__ import annotations

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import multigammaln
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from fedecomp.families.conjugates import Conjugate, register_conjugate
from fedecomp.families.family import VALUE, Family, Product, register_family
from fedecomp.families.statistics import (
    IDENTITY,
    LOG,
    LOG1M,
    Statistic,
    function,
    log_determinant,
    power,
    precision_matrix,
)
from fedecomp.families.supports import support_of
from fedecomp.tensors import LOG_ZERO, Array, log_gamma

# The relative error allowed in a count that was computed.
_ROUNDING = 1e-12


def finite_logits(logits: Array) -> Array:
    """Infinite logits as ones so large that they give the same probabilities, and no NaN."""
    return jnp.where(jnp.abs(logits) > -LOG_ZERO, jnp.where(logits < 0, LOG_ZERO, -LOG_ZERO), logits)


def _log_softmax(logits: Array) -> Array:
    """A logit of minus infinity has probability 0, even if all others have too."""
    return jnp.where(logits <= LOG_ZERO, LOG_ZERO, jax.nn.log_softmax(finite_logits(logits)))


def _failures(count: Array, successes: Array) -> Array:
    """Never negative: that would turn the sign of a log 0 that it multiplies."""
    return jnp.maximum(count - successes, 0)


def _log_binomial(count: Array, successes: Array) -> Array:
    ways = log_gamma(count + 1) - log_gamma(successes + 1) - log_gamma(_failures(count, successes) + 1)
    return jnp.where(successes > count, LOG_ZERO, ways)


def _log_multinomial(count: Array, counts: Array) -> Array:
    """`count` is (..., 1) and `counts` is (..., categories). There is no way to get counts with another sum."""
    ways = log_gamma(count[..., 0] + 1) - log_gamma(counts + 1).sum(-1)
    has_other_sum = jnp.abs(counts.sum(-1) - count[..., 0]) > _ROUNDING * count[..., 0]
    return jnp.where(has_other_sum, LOG_ZERO, ways)


LOG_GAMMA = function("lgamma", log_gamma)
LOG_FACTORIAL = function("log factorial", lambda x: log_gamma(x + 1))
COMPLEMENT = function("1 - x", lambda x: 1 - x)
MINUS_ONE = function("x - 1", lambda x: x - 1)
LOG_SIGMOID = function("log sigmoid", lambda x: jax.nn.log_sigmoid(finite_logits(x)))
LOG_SIGMOID_NEGATED = function("log sigmoid(-x)", lambda x: jax.nn.log_sigmoid(-finite_logits(x)))
LOG_SOFTMAX = function("log softmax", _log_softmax)
MINUS_LOG_BETA = function("-log beta", lambda a: log_gamma(a.sum(-1)) - log_gamma(a).sum(-1), reduces=1)


def _binomial(distribution: type, name: str, log_success: Statistic, log_failure: Statistic) -> Family:
    """x log p + (n - x) log(1 - p) + log (n choose x), with p given by the argument `name`."""
    products: list[Product] = [
        (1, {name: log_success, VALUE: IDENTITY}),
        (1, {name: log_failure, ("total_count", VALUE): function("failures", _failures)}),
        (1, {("total_count", VALUE): function("log binomial", _log_binomial)}),
    ]
    return Family(distribution, {name: 0, "total_count": 0}, products)


def _multinomial(distribution: type, name: str, log_probability: Statistic) -> Family:
    """x . log p + log(n! / Π x!), with p given by the argument `name`."""
    products: list[Product] = [
        (1, {name: log_probability, VALUE: IDENTITY}),
        (1, {("total_count", VALUE): function("log multinomial", _log_multinomial, reduces=1)}),
    ]
    return Family(distribution, {name: 1, "total_count": 0}, products)


def _gamma(distribution: type, sign: int) -> Family:
    """x ** sign is Gamma(a, b): a log b - lgamma(a) + (sign a - 1) log x - b x ** sign."""

    def typical(mean: Array, variance: Array) -> dict[str, Array]:
        # At least 1: a mixture's components are narrower than the whole.
        concentration = (mean**2 / variance).clip(1)
        return {"concentration": concentration, "rate": concentration * mean**-sign}

    return Family(
        distribution,
        {"concentration": 0, "rate": 0},
        [
            (1, {"concentration": IDENTITY, "rate": LOG}),
            (-1, {"concentration": LOG_GAMMA}),
            (1, {"concentration": function(f"{sign} x - 1", lambda a: sign * a - 1), VALUE: LOG}),
            (-1, {"rate": IDENTITY, VALUE: power(sign)}),
        ],
        typical=typical,
    )


def _wishart(distribution: type, sign: int) -> Family:
    """P = x ** sign is Wishart: order log det P - trace(rate P) / 2 + constant."""

    def read(wishart: Distribution) -> dict[str, Array]:
        root, freedom = wishart.base_dist.scale_tril, wishart.base_dist.concentration
        size = root.shape[-1]
        rate = precision_matrix(-2).apply(root) if sign == 1 else root @ root.mT
        constant = freedom / 2 * (log_determinant(1).apply(rate) - size * math.log(2)) - multigammaln(freedom / 2, size)
        return {"order": (freedom - sign * (size + 1)) / 2, "rate": rate, "constant": constant}

    products: list[Product] = [
        (1, {"order": IDENTITY, VALUE: log_determinant(sign)}),
        (-0.5, {"rate": IDENTITY, VALUE: precision_matrix(sign)}),
        (1, {"constant": IDENTITY}),
    ]
    return Family(distribution, {"order": 0, "rate": 2, "constant": 0}, products, read=read)


def _multivariate(name: str, exponent: float) -> Family:
    """The multivariate Normal whose spread is the argument `name`."""

    def typical(mean: Array, variance: Array) -> dict[str, Array]:
        return {"loc": mean, name: jnp.eye(mean.shape[-1]) * variance[..., None] ** (-1 / exponent)}

    return Family(dist.MultivariateNormal, {"loc": 1, name: 2}, typical=typical)


# These are not registered, so the engine takes their densities whole. NumPyro's are NaN at infinite logits.
COUNTS_BY_LOGITS = {
    dist.BinomialLogits: _binomial(dist.BinomialLogits, "logits", LOG_SIGMOID, LOG_SIGMOID_NEGATED),
    dist.MultinomialLogits: _multinomial(dist.MultinomialLogits, "logits", LOG_SOFTMAX),
    dist.GeometricLogits: Family(
        dist.GeometricLogits,
        {"logits": 0},
        [(1, {"logits": LOG_SIGMOID}), (1, {"logits": LOG_SIGMOID_NEGATED, VALUE: IDENTITY})],
    ),
}
# Array distribution over states, as the log density of each. It is not normalised: a masked one does not sum to 1.
LISTED = Family(dist.CategoricalLogits, {"logits": 1}, [(1, {"logits": function("log density", finite_logits)})])

# The exponent with which each way to give a Normal's spread enters its precision.
SPREADS = {"scale": -2, "covariance_matrix": -1, "precision_matrix": 1, "scale_tril": -2}

for _family in (
    Family(dist.Normal, {"loc": 0, "scale": 0}, typical=lambda mean, variance: {"loc": mean, "scale": variance**0.5}),
    *(_multivariate(name, SPREADS[name]) for name in ("covariance_matrix", "precision_matrix", "scale_tril")),
    # A Categorical's event axis is the variable's state, so its value needs no statistic.
    Family(dist.CategoricalProbs, {"probs": 1}, [(1, {"probs": LOG})]),
    Family(dist.CategoricalLogits, {"logits": 1}, [(1, {"logits": LOG_SOFTMAX})]),
    Family(
        dist.BernoulliProbs,
        {"probs": 0},
        [(1, {"probs": LOG, VALUE: IDENTITY}), (1, {"probs": LOG1M, VALUE: COMPLEMENT})],
    ),
    Family(
        dist.BernoulliLogits,
        {"logits": 0},
        [(1, {"logits": LOG_SIGMOID, VALUE: IDENTITY}), (1, {"logits": LOG_SIGMOID_NEGATED, VALUE: COMPLEMENT})],
    ),
    _binomial(dist.BinomialProbs, "probs", LOG, LOG1M),
    _multinomial(dist.MultinomialProbs, "probs", LOG),
    Family(
        dist.Poisson,
        {"rate": 0},
        [(1, {"rate": LOG, VALUE: IDENTITY}), (-1, {"rate": IDENTITY}), (-1, {VALUE: LOG_FACTORIAL})],
        typical=lambda mean, _: {"rate": mean},
    ),
    Family(
        dist.Exponential,
        {"rate": 0},
        [(1, {"rate": LOG}), (-1, {"rate": IDENTITY, VALUE: IDENTITY})],
        typical=lambda mean, _: {"rate": 1 / mean},
    ),
    _gamma(dist.Gamma, 1),
    _gamma(dist.InverseGamma, -1),
    Family(
        dist.Beta,
        {"concentration1": 0, "concentration0": 0},
        [
            (1, {"concentration1": MINUS_ONE, VALUE: LOG}),
            (1, {"concentration0": MINUS_ONE, VALUE: LOG1M}),
            (1, {("concentration1", "concentration0"): function("lgamma(a + b)", lambda a, b: log_gamma(a + b))}),
            (-1, {"concentration1": LOG_GAMMA}),
            (-1, {"concentration0": LOG_GAMMA}),
        ],
    ),
    Family(
        dist.Dirichlet,
        {"concentration": 1},
        [
            (1, {"concentration": MINUS_ONE, VALUE: LOG}),
            (1, {"concentration": MINUS_LOG_BETA}),
        ],
    ),
    _wishart(dist.Wishart, 1),
    _wishart(dist.InverseWishart, -1),
):
    register_family(_family)


def _conjugate_of_support(constraint: Constraint, statistics: Collection[Statistic]) -> Conjugate | None:
    exponent = next((statistic.exponent for statistic in statistics if statistic.exponent), 1.0)
    return support_of(constraint).conjugate(exponent)


register_conjugate(_conjugate_of_support)
