"""Reading a NumPyro distribution while its arguments are being traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from fedecomp.errors import DeclarationError
from fedecomp.families import Family, find_family, log_density
from fedecomp.families.builtin import LISTED
from fedecomp.families.densities import CATEGORICAL, ZERO_ADDING, components, with_parts
from fedecomp.families.family import with_mask
from fedecomp.graph.structure import Variable

_BY_STATE = (*CATEGORICAL, dist.BernoulliProbs, dist.BernoulliLogits)


def unwrap(name: str, distribution: Any) -> tuple[Any, tuple[int, ...]]:
    """The distribution under `.expand` and `.to_event`, and the shape of one value."""
    if not isinstance(distribution, dist.Distribution):
        raise DeclarationError(
            f"{name!r} needs a NumPyro distribution, such as Normal(0.0, 1.0); got {distribution!r}."
        )
    shape = tuple(distribution.shape())
    while type(distribution) in (dist.Independent, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution, shape


def plain_support(constraint: Any) -> Any:
    """The constraint on single values, with NumPy bounds; None if it depends on other variables."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is None or constraints.is_dependent(constraint):
        return None
    leaves = jax.tree.leaves(constraint)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return None
    return jax.tree.map(np.asarray, constraint) if any(isinstance(x, jax.Array) for x in leaves) else constraint


def value_support(role: str, base: Any) -> Any:
    """A constant constraint that every possible value satisfies, or None. The log density rules out the rest."""
    support = plain_support(base.support)
    if role != "observed" or support is constraints.real:
        return support
    if support is None:
        return constraints.nonnegative_integer if hasattr(base, "total_count") else None
    # These report the support of a part, which is narrower than their own or has another shape.
    if isinstance(base, dist.MaskedDistribution) or base.support.event_dim != len(base.event_shape):
        return None
    if isinstance(base, dist.MixtureGeneral) and any(plain_support(d.support) is not support for d in components(base)):
        return None
    if isinstance(base, ZERO_ADDING) and not np.all(support(np.zeros(()))):
        return None
    return support


def _categories(distribution: Any) -> int:
    """The number of values of a Categorical, or of a wrapper that holds nothing but Categoricals; else 0."""
    if isinstance(distribution, CATEGORICAL):
        return int(distribution.support.upper_bound) + 1
    counts = [_categories(part) for part in components(distribution)]
    return max(counts) if counts and all(counts) and not distribution.event_shape else 0


def count_states(name: str, role: str, base: Any) -> int:
    """The number of values of a variable that is handled state by state, else 0."""
    if categories := _categories(base):
        return categories
    if isinstance(base, _BY_STATE):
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


def _largest_value(distribution: Any) -> int | None:
    """Of a discrete distribution; None if it has negative values, or no constant bound."""
    if parts := components(distribution):
        bounds = [bound for part in parts if (bound := _largest_value(part)) is not None]
        return max(bounds) if len(bounds) == len(parts) else None
    support = plain_support(distribution.support)
    if support is constraints.boolean:
        return 1
    if isinstance(support, constraints.integer_interval) and np.all(support.lower_bound >= 0):
        return int(np.max(support.upper_bound))
    return None


@dataclass(frozen=True)
class Reading:
    """A factor whose links are still tracers."""

    variable: Variable
    step: str
    distribution: str
    family: Family | None
    constraints: dict[str, Any]
    event_dims: int
    arguments: dict[str, Any]
    log_density: Any = None


def _limits(distribution: Any) -> dict[str, Any]:
    return {name: plain_support(limit) for name, limit in distribution.arg_constraints.items()}


def _check_constants(name: str, distribution: Any) -> None:
    """Refuse an invalid constant argument, also inside a wrapper. Logits may be infinite, and a count's rate 0."""
    with_parts(distribution, lambda part: _check_constants(name, part))
    for argument, limit in _limits(distribution).items():
        value = vars(distribution).get(argument)
        if limit is None or limit is constraints.real or value is None or isinstance(value, jax.core.Tracer):
            continue
        if argument == "rate" and isinstance(distribution, dist.ZeroInflatedPoisson):
            limit = constraints.nonnegative
        holds = limit(np.asarray(value))
        # Where NumPyro's test is traced, the check of the parameters makes it.
        if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
            raise DeclarationError(
                f"The {argument} of {name!r} ({type(distribution).__name__}) must satisfy {limit}, but is {value}."
            )


def _by_state(variable: Variable, base: Any) -> tuple[tuple[Family, dict[str, Any]], dict[str, Any]]:
    """A family with its arguments, and their constraints, for any distribution over a variable's states."""
    if variable.is_data and type(base) is dist.MaskedDistribution:
        inner = unwrap(variable.name, base.base_dist)[0]
        if type(inner) in CATEGORICAL and (found := find_family(inner)):
            return (with_mask(found[0]), found[1] | {"mask": base._mask}), _limits(inner)
    states = jnp.arange(variable.states).reshape(-1, *[1] * len(base.batch_shape))
    return (LISTED, {"logits": jnp.moveaxis(log_density(base, states), 0, -1)}), {}


def read(variable: Variable, step: str, base: Any, value: Any) -> list[Reading]:
    """The factors of one statement: one, or one for each copy of a discrete latent."""
    _check_constants(variable.name, base)
    head = (step, type(base).__name__.removesuffix("Probs").removesuffix("Logits"))
    listed = variable.states and type(base) not in _BY_STATE
    found, limits = _by_state(variable, base) if listed else (find_family(base), _limits(base))
    if found is None:
        arguments = {name: jnp.asarray(vars(base)[name]) for name in limits if name in vars(base)}
        return [Reading(variable, *head, None, limits, len(base.event_shape), arguments, log_density(base, value))]
    family, arguments = found[0], {name: jnp.asarray(x, jnp.float64) for name, x in found[1].items()}

    def of_copy(name: str, index: tuple[int, ...]) -> Any:
        event = arguments[name].shape[arguments[name].ndim - family.arguments[name] :]
        return jnp.broadcast_to(arguments[name], variable.shape + event)[index] if index else arguments[name]

    return [
        Reading(
            copy, *head, family, limits, len(base.event_shape), {name: of_copy(name, copy.copy) for name in arguments}
        )
        for copy in variable.copies()
    ]
