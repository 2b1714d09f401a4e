"""The closed-form update of a local conjugate variable."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fedecomp.density.energy import expected_log_density
from fedecomp.density.monomials import Density
from fedecomp.density.scope import Scope
from fedecomp.plan import Unit
from fedecomp.tensors import Tensor, materialised

# By itemsize. A sample that its mean fits exactly would otherwise get a variance of rounding error.
_LEAST_VARIANCE = {8: 1e-8, 4: 1e-4}


def update_conjugate(scope: Scope, unit: Unit, densities: Iterable[Density], starting: bool = False) -> None:
    """E[log P] is linear in the variable's moments, and its gradient is the natural parameter of the best q.

    When `starting`, a point takes the mean instead of the mode, which may lie on the edge.
    """
    (name,), given = unit.names, [name for name in unit.given if scope.is_hidden(name)]
    variable, conjugate = scope.graph[name], scope.plan.conjugates[name]
    named = scope.shape(given, variable.plates)
    terms = [term for density in densities for term in density.terms if name in term.local_inputs]

    def energy(moments: tuple[Tensor, ...]) -> Any:
        trial = scope.fork()
        trial.moments[name] = moments
        # Summed term by term: the parts of the gradient must not be broadcast against each other.
        return sum(expected_log_density(trial, [t], (), inside=variable.plates, free=given).data for t in terms) + 0.0

    own = dict(zip(variable.dims, variable.shape, strict=True))
    moments = [scope.moment(name, statistic) for statistic in conjugate.statistics]
    around = tuple(m.expand(named | {dim: size for dim, size in own.items() if dim in m.dims}) for m in moments)
    gradient = tuple(tensor.data for tensor in jax.grad(energy)(around))
    if variable.mask is not None:
        gradient = tuple(part * variable.mask for part in gradient)
    natural = conjugate.natural(gradient, around[0].data)
    if unit.point:
        share = _LEAST_VARIANCE[scope.dtype.itemsize] * (scope.params.scales[name] > 0)
        natural = conjugate.restrained(natural, scope.origin(name), share)
        point = scope.value(name).expand(named | own)
        value = conjugate.mean(natural) if starting else conjugate.mode(natural, point.data)
        scope.posterior.continuous[name] = {
            "value": Tensor(jnp.where(jnp.isfinite(value), value, point.data), point.dims)
        }
        return
    if old := scope.posterior.continuous[name].get("natural"):
        # Rounding can carry a sum of squares below zero, most of all in float32. The old Q is then kept.
        valid = conjugate.is_proper(natural)
        natural = tuple(
            jnp.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, y.data)
            for x, y in zip(natural, old, strict=True)
        )
    draws = (*named, *variable.dims[: len(variable.dims) - conjugate.event_dims])
    arrays = {"natural": natural, "moments": map(materialised, conjugate.moments(natural))}
    scope.posterior.continuous[name] = {
        key: tuple(Tensor(x, m.dims) for x, m in zip(xs, around, strict=True)) for key, xs in arrays.items()
    }
    scope.log_q[name] = lambda: [(Tensor(conjugate.expected_log_q(natural), draws), "")]
