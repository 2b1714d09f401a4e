"""From a NumPyro distribution whose arguments are being traced to the factors of the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from fedecomp.errors import DeclarationError
from fedecomp.families import Family, find_family, log_density, support_of
from fedecomp.families.builtin import LISTED
from fedecomp.families.densities import CATEGORICAL, with_parts
from fedecomp.families.family import with_mask
from fedecomp.graph.distributions import BY_STATE, plain_support, unwrap
from fedecomp.graph.links import Link
from fedecomp.graph.structure import Factor, Variable
from fedecomp.tensors import Array


@dataclass(frozen=True)
class TracedFactor:
    """A `Factor` whose arguments and log density are still tracers."""

    variable: Variable
    step: str
    distribution: str
    family: Family | None
    arguments: Mapping[str, Array]
    log_density: Array | None
    constraints: Mapping[str, Constraint | None]
    event_dims: int

    def linked(self, arguments: Mapping[str, Link], log_density: Link | None) -> Factor:
        """The factor with these links in place of the tracers."""
        return Factor(
            self.variable,
            self.step,
            self.distribution,
            self.family,
            arguments,
            log_density,
            self.constraints,
            self.event_dims,
        )


class _Parametrised(NamedTuple):
    """A distribution as a family, with the value and the constraint of each argument."""

    family: Family
    arguments: Mapping[str, Array]
    constraints: Mapping[str, Constraint | None]


def traced_factors(variable: Variable, step: str, base: Distribution, value: jax.Array) -> list[TracedFactor]:
    """The factors of one statement: one, or one for each copy of a discrete latent."""
    _check_constants(variable.name, base)
    name = type(base).__name__.removesuffix("Probs").removesuffix("Logits")
    event_dims = len(base.event_shape)
    found = _as_family(variable, base)
    if found is None:
        limits = _argument_constraints(base)
        arguments = {key: jnp.asarray(vars(base)[key]) for key in limits if key in vars(base)}
        return [TracedFactor(variable, step, name, None, arguments, log_density(base, value), limits, event_dims)]

    arguments = {key: jnp.asarray(x, jnp.float64) for key, x in found.arguments.items()}
    factors = []
    for copy in variable.copies():
        own = {key: _of_copy(x, found.family.arguments[key], variable, copy) for key, x in arguments.items()}
        factors.append(TracedFactor(copy, step, name, found.family, own, None, found.constraints, event_dims))
    return factors


def _of_copy(argument: jax.Array, event_dims: int, variable: Variable, copy: Variable) -> jax.Array:
    """The part of an argument that belongs to one copy of the variable."""
    if not copy.copy:
        return argument
    event_shape = argument.shape[argument.ndim - event_dims :]
    return jnp.broadcast_to(argument, variable.shape + event_shape)[copy.copy]


def _as_family(variable: Variable, base: Distribution) -> _Parametrised | None:
    """The distribution as a family, or None if it has none. Any distribution over a variable's states has one."""
    if not variable.states or type(base) in BY_STATE:
        found = find_family(base)
        return _Parametrised(*found, _argument_constraints(base)) if found else None
    if variable.is_data and type(base) is dist.MaskedDistribution:
        inner = unwrap(variable.name, base.base_dist).base
        if type(inner) in CATEGORICAL and (found := find_family(inner)):
            family, arguments = found
            return _Parametrised(with_mask(family), {**arguments, "mask": base._mask}, _argument_constraints(inner))
    # The log probability of each state is listed along the last axis.
    states = jnp.arange(variable.states).reshape(-1, *[1] * len(base.batch_shape))
    return _Parametrised(LISTED, {"logits": jnp.moveaxis(log_density(base, states), 0, -1)}, {})


def _argument_constraints(distribution: Distribution) -> dict[str, Constraint | None]:
    return {name: plain_support(constraint) for name, constraint in distribution.arg_constraints.items()}


def _check_constants(name: str, distribution: Distribution) -> None:
    """Refuse an invalid constant argument, also inside a wrapper. Logits may be infinite, and a count's rate 0."""
    with_parts(distribution, lambda part: _check_constants(name, part))
    for argument, constraint in _argument_constraints(distribution).items():
        value = vars(distribution).get(argument)
        is_constant = value is not None and not isinstance(value, jax.core.Tracer)
        if not is_constant or constraint is None or support_of(constraint).is_real:
            continue
        if argument == "rate" and isinstance(distribution, dist.ZeroInflatedPoisson):
            constraint = constraints.nonnegative
        holds = constraint(np.asarray(value))
        if isinstance(holds, jax.core.Tracer):
            continue  # NumPyro's test uses JAX, so it is left to the check of the parameters.
        if not np.all(holds):
            raise DeclarationError(
                f"The {argument} of {name!r} ({type(distribution).__name__}) must satisfy {constraint}, but is {value}."
            )
