"""Local variables without a closed form: steps that are taken only where they lower a sample's free energy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import biject_to, constraints

from fedecomp.density.energy import expected_log_density, expected_log_q
from fedecomp.density.monomials import Density
from fedecomp.density.nodes import free_nodes, node_dim, unconstrained_shape
from fedecomp.density.scope import Scope
from fedecomp.graph import Variable
from fedecomp.inference.gaussian import log_normal_density
from fedecomp.plan import Unit
from fedecomp.tensors import SAMPLE, Tensor

_TRIES = 12
_START_SCALE = 0.3


def _unit_of(scope: Scope, variable: Variable) -> Any:
    return scope.params.scales[variable.name] if variable.support is constraints.real else 1.0


def start_descent(scope: Scope, unit: Unit) -> None:
    """Put the variable at its typical value."""
    variable = scope.graph[unit.names[0]]
    named = scope.shape((), variable.plates)
    shape = unconstrained_shape(variable)
    dims = (*named, *(variable.dims if shape == variable.shape else (f"%free{i}" for i in range(len(shape)))))
    location = biject_to(variable.support).inv(scope.params.locations[variable.name])
    belief = {"location": jnp.clip(location, -30, 30) if variable.mask is not None else location}
    if not unit.point:
        belief["log scale"] = jnp.log(_START_SCALE * _unit_of(scope, variable))
    _believe(
        scope,
        variable,
        {key: Tensor(jnp.broadcast_to(x, (*named.values(), *shape)), dims) for key, x in belief.items()},
    )


def _believe(scope: Scope, variable: Variable, free: dict[str, Tensor]) -> None:
    transform, location = biject_to(variable.support), free["location"]
    named = location.dims[: len(variable.plates) + 1]
    if "log scale" not in free:
        value = transform(location.data)
        if variable.mask is not None:
            value = value * variable.mask
            value = value / value.sum(-1, keepdims=True) if variable.support is constraints.simplex else value
        scope.posterior.continuous[variable.name] = free | {"value": Tensor(value, (*named, *variable.dims))}
        return

    def log_q() -> list[tuple[Tensor, str]]:
        nodes = free_nodes(variable, free)
        stretch = transform.log_abs_det_jacobian(nodes, transform(nodes))
        stretched = Tensor(-stretch, (node_dim(variable.name), *named, *variable.dims)[: stretch.ndim])
        normal = Tensor(log_normal_density(-2 * free["log scale"].data), location.dims)
        return [(normal, "")] if variable.support is constraints.real else [(normal, ""), (stretched, "")]

    scope.posterior.continuous[variable.name], scope.log_q[variable.name] = free, log_q


def update_descent(scope: Scope, unit: Unit, densities: Sequence[Density]) -> None:
    """Natural-gradient steps for a Gaussian factor; for a point, gradient steps of Barzilai-Borwein length."""
    variable = scope.graph[unit.names[0]]
    start = {key: tensor for key, tensor in scope.posterior.continuous[variable.name].items() if key != "value"}
    dims, samples = start["location"].dims, scope.sizes[SAMPLE]
    terms = [term for density in densities for term in density.terms]
    metric = _unit_of(scope, variable) ** 2

    def objective(arrays: dict[str, Any]) -> tuple[Any, Any]:
        trial = scope.fork()
        _believe(trial, variable, {key: Tensor(x, dims) for key, x in arrays.items()})
        energy = -expected_log_density(trial, terms).array([SAMPLE])
        energy = energy if unit.point else energy + expected_log_q(trial, variable).array([SAMPLE])
        energy = jnp.broadcast_to(energy, (samples,)).astype(np.float64)
        return energy.sum(), energy

    def spread(per_sample: Any) -> Any:
        return Tensor(per_sample, (SAMPLE,)).array(dims)

    def propose(arrays: dict[str, Any], gradient: dict[str, Any], step: Any) -> dict[str, Any]:
        if unit.point:
            return {"location": arrays["location"] - step * metric * gradient["location"]}
        # 1 + the gradient is the curvature over the current precision; a whole step would make them equal.
        log_scale = arrays["log scale"] - 0.5 * jnp.log(jnp.maximum(1 + step * gradient["log scale"], 0.25))
        return {
            "location": arrays["location"] - step * jnp.exp(2 * log_scale) * gradient["location"],
            "log scale": log_scale,
        }

    def attempt(_: int, state: Any) -> Any:
        arrays, gradient, energy, step = state
        trial = propose(arrays, gradient, spread(step))
        (_, trial_energy), trial_gradient = jax.value_and_grad(objective, has_aux=True)(trial)
        better = trial_energy < energy
        longer = jnp.minimum(2 * step, 1)
        if unit.point:
            moved, turned = trial["location"] - arrays["location"], trial_gradient["location"] - gradient["location"]
            length, curvature = (
                Tensor(x, dims).sum(set(dims) - {SAMPLE}).data for x in (moved**2 / metric, moved * turned)
            )
            longer = jnp.where(curvature > 0, length / curvature, 2 * step)
        kept = jax.tree.map(
            lambda new, old: jnp.where(spread(better), new, old), (trial, trial_gradient), (arrays, gradient)
        )
        return *kept, jnp.where(better, trial_energy, energy), jnp.where(better, longer, step / 4)

    # The first try has no gradient, so it only measures the start.
    arrays = {key: tensor.data for key, tensor in start.items()}
    state = arrays, jax.tree.map(jnp.zeros_like, arrays), jnp.full(samples, math.inf), jnp.full(samples, 0.5)
    _believe(
        scope, variable, {key: Tensor(x, dims) for key, x in lax.fori_loop(0, _TRIES + 1, attempt, state)[0].items()}
    )
