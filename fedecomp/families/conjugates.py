"""Conjugate posteriors: q(x) proportional to exp(natural . statistics(x)).

Every method takes arrays with the variable's own shape. `natural` holds one array per statistic, and is the gradient
of E[log P] with respect to that statistic's moment.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import multigammaln
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from fedecomp.families.statistics import (
    IDENTITY,
    LOG,
    LOG1M,
    VARIANCE,
    Statistic,
    log_determinant,
    power,
    precision_matrix,
)
from fedecomp.tensors import Array, digamma, few_at_a_time, inverse_logdet, log_gamma

Arrays = tuple[Array, ...]

# Under a prior whose density is unbounded at the edge, the mode is held this far inside it.
_EDGE = 1e-12


class Conjugate(ABC):
    """A posterior family. `event_dims` trailing axes form one draw; the others are independent."""

    name: ClassVar[str]
    event_dims: ClassVar[int] = 0

    @property
    @abstractmethod
    def statistics(self) -> tuple[Statistic, ...]: ...

    @property
    def has_posterior(self) -> bool:
        """False if only the mode is known."""
        return True

    def natural(self, gradient: Arrays, mean: Array) -> Arrays:
        """The posterior's parameters, from the gradient taken where the variable's mean is `mean`."""
        return gradient

    @abstractmethod
    def mode(self, natural: Arrays, old: Array) -> Array:
        """The best point; `old` wherever nothing is known."""

    def restrained(self, natural: Arrays, location: Array, share: Array | float) -> Arrays:
        """For a point under a flat prior: keep a variance above this share of what it is at the `location`."""
        return natural

    @abstractmethod
    def moments(self, natural: Arrays) -> Arrays:
        """The expectation of each statistic."""

    @abstractmethod
    def log_normalizer(self, natural: Arrays) -> Array:
        """log of the integral of exp(natural . statistics), one per draw."""

    def is_proper(self, natural: Arrays) -> Array:
        """Whether q can be normalised, one per draw."""
        return jnp.isfinite(self.log_normalizer(natural))

    def expected_log_q(self, natural: Arrays) -> Array:
        """E[log q] = natural . moments - log_normalizer, one per draw. It is minus the entropy."""
        normalizer = self.log_normalizer(natural)
        products = [coefficient * moment for coefficient, moment in zip(natural, self.moments(natural), strict=True)]
        per_draw = [product.sum(tuple(range(normalizer.ndim, product.ndim))) for product in products]
        return sum(per_draw) - normalizer

    @abstractmethod
    def distribution(self, natural: Arrays) -> Distribution:
        """The NumPyro distribution."""

    def mean(self, natural: Arrays) -> Array:
        return self.distribution(natural).mean

    def weak_prior(self, location: Array, count: Array | float, proper: bool) -> Arrays:
        """Natural parameters worth `count` observations of a variable whose value is about `location`.

        A `proper` one can be normalised. The default is flat.
        """
        return tuple(jnp.zeros_like(statistic.apply(location)) for statistic in self.statistics)


class _Dirichlet(Conjugate):
    """log q = counts . log x. The concentration is counts + 1."""

    name = "Dirichlet"
    event_dims = 1
    statistics = (LOG,)

    def mode(self, natural: Arrays, old: Array) -> Array:
        counts = jnp.where(natural[0] < 0, _EDGE, natural[0])
        total = counts.sum(-1, keepdims=True)
        # With no positive count the optimum is a corner; the old value is kept, which never raises F.
        return jnp.where(natural[0].max(-1, keepdims=True) > 0, counts / total, old)

    def moments(self, natural: Arrays) -> Arrays:
        alpha = natural[0] + 1
        return (digamma(alpha) - digamma(alpha.sum(-1, keepdims=True)),)

    def log_normalizer(self, natural: Arrays) -> Array:
        alpha = natural[0] + 1
        return log_gamma(alpha).sum(-1) - log_gamma(alpha.sum(-1))

    def is_proper(self, natural: Arrays) -> Array:
        return jnp.all(natural[0] > -1, -1)

    def distribution(self, natural: Arrays) -> Distribution:
        return dist.Dirichlet(natural[0] + 1)

    def weak_prior(self, location: Array, count: Array | float, proper: bool) -> Arrays:
        return (jnp.full_like(location, count),)


class _Beta(Conjugate):
    """log q = successes log x + failures log(1 - x), which is a Dirichlet over two outcomes."""

    name = "Beta"
    statistics = (LOG, LOG1M)

    def mode(self, natural: Arrays, old: Array) -> Array:
        return DIRICHLET.mode((jnp.stack(natural, -1),), old[..., None])[..., 0]

    def moments(self, natural: Arrays) -> Arrays:
        (logs,) = DIRICHLET.moments((jnp.stack(natural, -1),))
        return tuple(jnp.unstack(logs, axis=-1))

    def log_normalizer(self, natural: Arrays) -> Array:
        return DIRICHLET.log_normalizer((jnp.stack(natural, -1),))

    def distribution(self, natural: Arrays) -> Distribution:
        return dist.Beta(natural[0] + 1, natural[1] + 1)

    def weak_prior(self, location: Array, count: Array | float, proper: bool) -> Arrays:
        return (jnp.full_like(location, count),) * 2


@dataclass(frozen=True)
class Gamma(Conjugate):
    """x ** exponent is Gamma: a rate or precision (1), a variance (-1), a standard deviation (-2).

    log q = -rate x ** exponent + (shape * exponent - 1) log x.
    """

    exponent: float
    name = "Gamma"

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (power(self.exponent), LOG)

    def _shape_rate(self, natural: Arrays) -> Arrays:
        return (natural[1] + 1) / self.exponent, -natural[0]

    def mode(self, natural: Arrays, old: Array) -> Array:
        count, rate = natural[1] / self.exponent, -natural[0]
        best = jnp.where(count < 0, _EDGE, count) / rate
        return jnp.where(rate > 0, power(1 / self.exponent).apply(best), old)

    def moments(self, natural: Arrays) -> Arrays:
        shape, rate = self._shape_rate(natural)
        return shape / rate, (digamma(shape) - jnp.log(rate)) / self.exponent

    def log_normalizer(self, natural: Arrays) -> Array:
        shape, rate = self._shape_rate(natural)
        return log_gamma(shape) - shape * jnp.log(rate) - math.log(abs(self.exponent))

    def restrained(self, natural: Arrays, location: Array, share: Array | float) -> Arrays:
        least_rate = share * natural[1] / self.exponent * location**-self.exponent
        return jnp.minimum(natural[0], -least_rate), natural[1]

    def is_proper(self, natural: Arrays) -> Array:
        return natural[0] < 0

    def mean(self, natural: Arrays) -> Array:
        """E[x]. Where that is infinite, the x at which x ** exponent has its mean."""
        shape, rate = self._shape_rate(natural)
        order = 1 / self.exponent
        if order == 1:
            return shape / rate
        exact = jnp.exp(log_gamma(shape + order) - log_gamma(shape)) * rate**-order
        return jnp.where(shape + order > 0, exact, (shape / rate) ** order)

    def distribution(self, natural: Arrays) -> Distribution:
        shape, rate = self._shape_rate(natural)
        if self.exponent == 1:
            return dist.Gamma(shape, rate)
        if self.exponent == -1:
            return dist.InverseGamma(shape, rate)
        root = dist.transforms.PowerTransform(1 / self.exponent)
        return dist.TransformedDistribution(dist.Gamma(shape, rate), root)

    def weak_prior(self, location: Array, count: Array | float, proper: bool) -> Arrays:
        # A point's prior has its mode at the location. A proper one has the shape `count`, and its mean there.
        of_log = count * self.exponent - (1 if proper else 0)
        return -count * location**-self.exponent, jnp.full_like(location, of_log)


@dataclass(frozen=True)
class Wishart(Conjugate):
    """The precision P that the matrix stands for (see `precision_matrix`) is Wishart.

    log q = -trace(rate P) / 2 + (freedom - exponent * (size + 1)) / 2 * log det P.
    """

    exponent: float
    name = "Wishart"
    event_dims = 2

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (precision_matrix(self.exponent), log_determinant(self.exponent))

    @property
    def has_posterior(self) -> bool:
        return self.exponent != -2

    def _freedom_rate(self, natural: Arrays) -> Arrays:
        of_precision, of_logdet = natural
        size = of_precision.shape[-1]
        return 2 * of_logdet + self.exponent * (size + 1), -of_precision - of_precision.mT

    def mode(self, natural: Arrays, old: Array) -> Array:
        count = 2 * natural[1][..., None, None]
        _, scatter = self._freedom_rate(natural)
        covariance = scatter / count
        root = few_at_a_time(jnp.linalg.cholesky, covariance)
        best: Array
        if self.exponent == 1:
            best, _ = inverse_logdet(covariance)
        else:
            best = covariance if self.exponent == -1 else root
        # A scatter that is singular, or that rounding has made indefinite, determines no covariance.
        return jnp.where((count > 0) & jnp.isfinite(root).all((-2, -1), keepdims=True), best, old)

    def moments(self, natural: Arrays) -> Arrays:
        freedom, rate = self._freedom_rate(natural)
        scale, logdet = inverse_logdet(rate)
        digammas = digamma((freedom[..., None] - jnp.arange(rate.shape[-1])) / 2) + math.log(2)
        return freedom[..., None, None] * scale, digammas.sum(-1) - logdet

    def log_normalizer(self, natural: Arrays) -> Array:
        freedom, rate = self._freedom_rate(natural)
        size = rate.shape[-1]
        return multigammaln(freedom / 2, size) + freedom / 2 * (size * math.log(2) - inverse_logdet(rate)[1])

    def mean(self, natural: Arrays) -> Array:
        if self.exponent == 1:
            return self.moments(natural)[0]
        freedom, rate = self._freedom_rate(natural)
        excess = freedom - rate.shape[-1] - 1
        return rate / jnp.where(excess > 0, excess, freedom)[..., None, None]

    def distribution(self, natural: Arrays) -> Distribution:
        freedom, rate = self._freedom_rate(natural)
        return dist.Wishart(freedom, rate_matrix=rate) if self.exponent == 1 else dist.InverseWishart(freedom, rate)

    def weak_prior(self, location: Array, count: Array | float, proper: bool) -> Arrays:
        covariance = inverse_logdet(precision_matrix(self.exponent).apply(location))[0]
        size = location.shape[-1]
        # A proper prior has size - 1 + 2 * count degrees of freedom.
        order = count + (size - 1 - self.exponent * (size + 1)) / 2 if proper else count
        return -count * covariance, jnp.full(location.shape[:-2], order)


class _Normal(Conjugate):
    """Held as (mean, precision) and reached by a Newton step, so that nothing cancels far from the origin."""

    name = "Normal"
    statistics = (IDENTITY, VARIANCE)

    def natural(self, gradient: Arrays, mean: Array) -> Arrays:
        precision = -2 * gradient[1]
        return jnp.where(precision > 0, mean + gradient[0] / precision, mean), precision

    def mode(self, natural: Arrays, old: Array) -> Array:
        return natural[0]

    def moments(self, natural: Arrays) -> Arrays:
        return natural[0], 1 / natural[1]

    def log_normalizer(self, natural: Arrays) -> Array:
        return 0.5 * jnp.log(2 * math.pi / natural[1])

    def expected_log_q(self, natural: Arrays) -> Array:
        return -0.5 - self.log_normalizer(natural)

    def distribution(self, natural: Arrays) -> Distribution:
        return dist.Normal(natural[0], natural[1] ** -0.5)


DIRICHLET, BETA, NORMAL = _Dirichlet(), _Beta(), _Normal()


Matcher = Callable[[Constraint, Collection[Statistic]], Conjugate | None]
_MATCHERS: list[Matcher] = []


def register_conjugate(matcher: Matcher) -> None:
    """Add a posterior family: `matcher(support, statistics)` returns it for the variables that it may serve."""
    _MATCHERS.append(matcher)


def find_conjugate(support: Constraint, statistics: Collection[Statistic]) -> Conjugate | None:
    """A posterior on this support that has all of these statistics."""
    for matcher in _MATCHERS:
        family = matcher(support, statistics)
        if family is not None and set(statistics) <= set(family.statistics):
            return family
    return None
