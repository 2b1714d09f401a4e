"""What a NumPyro distribution says about its variable: the shape, the support and the number of states."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from fedecomp.errors import DeclarationError
from fedecomp.families import support_of
from fedecomp.families.densities import CATEGORICAL, ZERO_ADDING, components

# The distributions whose variables are handled state by state, whatever their role.
BY_STATE = (*CATEGORICAL, dist.BernoulliProbs, dist.BernoulliLogits)


class Unwrapped(NamedTuple):
    """The distribution under `.expand` and `.to_event`, and the shape of one value of the whole."""

    base: Distribution
    shape: tuple[int, ...]


def unwrap(name: str, distribution: Distribution) -> Unwrapped:
    """Take off the wrappers that only change a distribution's shape. `name` is its variable, for a message."""
    if not isinstance(distribution, Distribution):
        raise DeclarationError(
            f"{name!r} needs a NumPyro distribution, such as Normal(0.0, 1.0); got {distribution!r}."
        )
    base = distribution
    while type(base) in (dist.Independent, dist.ExpandedDistribution):
        base = base.base_dist
    return Unwrapped(base, tuple(distribution.shape()))


def plain_support(constraint: Constraint | None) -> Constraint | None:
    """The constraint on single values, with NumPy bounds; None if it depends on other variables."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is None or constraints.is_dependent(constraint):
        return None
    bounds = jax.tree.leaves(constraint)
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        return None
    if any(isinstance(bound, jax.Array) for bound in bounds):
        return jax.tree.map(np.asarray, constraint)
    return constraint


def value_support(role: str, base: Distribution) -> Constraint | None:
    """A constant constraint that every possible value satisfies, or None. The log density rules out the rest."""
    support = plain_support(base.support)
    if role != "observed" or support_of(support).is_real:
        return support
    if support is None:
        return constraints.nonnegative_integer if hasattr(base, "total_count") else None
    return None if _reports_support_of_a_part(base, support) else support


def _reports_support_of_a_part(base: Distribution, support: Constraint) -> bool:
    """Whether a wrapper gives the support of a part of it, which is narrower than its own or has another shape."""
    if isinstance(base, dist.MaskedDistribution) or base.support.event_dim != len(base.event_shape):
        return True
    if isinstance(base, dist.MixtureGeneral):
        return any(plain_support(part.support) is not support for part in components(base))
    return isinstance(base, ZERO_ADDING) and not np.all(support(np.zeros(())))


def _categories(distribution: Distribution) -> int:
    """The number of values of a Categorical, or of a wrapper that holds nothing but Categoricals; else 0."""
    if isinstance(distribution, CATEGORICAL):
        return int(distribution.support.upper_bound) + 1
    counts = [_categories(part) for part in components(distribution)]
    if distribution.event_shape or not all(counts):
        return 0
    return max(counts, default=0)


def count_states(name: str, role: str, base: Distribution) -> int:
    """The number of values of a variable that is handled state by state, else 0."""
    if categories := _categories(base):
        return categories
    if isinstance(base, BY_STATE):
        return 2
    if role == "latent" and isinstance(base, dist.Delta):
        raise DeclarationError(f"The latent {name!r} is a Delta, so it is not random. Use its value in its place.")
    if role != "latent" or not base.support.is_discrete:
        return 0
    largest = _largest_value(base)
    if largest is None or base.event_shape:
        raise DeclarationError(
            f"The latent {name!r} is {type(base).__name__}, whose values cannot be listed from 0 to a constant. "
            "Declare it as a Categorical over the values that matter."
        )
    return largest + 1


def _largest_value(distribution: Distribution) -> int | None:
    """The largest value of a discrete distribution. None if it has negative values, or no constant bound."""
    if parts := components(distribution):
        bounds = [bound for part in parts if (bound := _largest_value(part)) is not None]
        return max(bounds) if len(bounds) == len(parts) else None
    support = plain_support(distribution.support)
    if support is constraints.boolean:
        return 1
    if isinstance(support, constraints.integer_interval) and np.all(support.lower_bound >= 0):
        return int(np.max(support.upper_bound))
    return None
