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
from fedecomp.families import Family, find_family
from fedecomp.graph.structure import Variable

_BY_STATE = (dist.CategoricalProbs, dist.CategoricalLogits, dist.BernoulliProbs, dist.BernoulliLogits)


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
    leaves = jax.tree.leaves(constraint)
    if (
        constraint is None
        or constraints.is_dependent(constraint)
        or any(isinstance(x, jax.core.Tracer) for x in leaves)
    ):
        return None
    return jax.tree.map(np.asarray, constraint) if any(isinstance(x, jax.Array) for x in leaves) else constraint


def count_states(name: str, role: str, base: Any) -> int:
    """The number of values of a variable that is handled state by state, else 0."""
    if isinstance(base, _BY_STATE):
        return 2 if base.support is constraints.boolean else int(base.support.upper_bound) + 1
    if role != "latent" or not base.support.is_discrete:
        return 0
    support = plain_support(base.support)
    if isinstance(support, constraints.integer_interval) and np.all(support.lower_bound == 0):
        return int(np.max(support.upper_bound)) + 1
    raise DeclarationError(
        f"The latent {name!r} is {type(base).__name__}, whose values cannot be listed from 0 to a constant. "
        "Declare it as a Categorical over the values that matter."
    )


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


def read(variable: Variable, step: str, base: Any, value: Any) -> list[Reading]:
    """The factors of one statement: one, or one for each copy of a discrete latent."""
    label = type(base).__name__.removesuffix("Probs").removesuffix("Logits")
    if variable.states and type(base) not in _BY_STATE:
        states = jnp.arange(variable.states).reshape(-1, *[1] * len(base.batch_shape))
        base = dist.CategoricalLogits(
            jnp.moveaxis(jnp.where(base.support(states), base.log_prob(states), -jnp.inf), 0, -1)
        )
    limits = {name: plain_support(limit) for name, limit in base.arg_constraints.items()}
    head = (step, label)
    found = find_family(base)
    if found is None:
        arguments = {name: jnp.asarray(vars(base)[name]) for name in limits if name in vars(base)}
        return [Reading(variable, *head, None, limits, len(base.event_shape), arguments, base.log_prob(value))]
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
