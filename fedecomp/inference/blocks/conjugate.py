"""One continuous variable in a conjugate family, updated in closed form.

E[log P] is linear in the variable's moments, and its gradient in them is the natural parameter of the best factor.
The belief holds the "natural" parameter and the "moments", or for a point estimate its "value".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax

from fedecomp.density.energy import expected_log_density
from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm, Posterior
from fedecomp.families import NORMAL, Conjugate
from fedecomp.graph import Graph, Variable
from fedecomp.inference.block import BlockUpdate, ContinuousBlock, averaged, by_sample, outer_shape
from fedecomp.plan import Form, Request
from fedecomp.tensors import Array, Tensor, is_axis, is_state, materialised

# By itemsize. A sample that its mean fits exactly would otherwise get a variance of rounding error.
_LEAST_VARIANCE = {8: 1e-8, 4: 1e-4}


class _Slopes(NamedTuple):
    """The gradient of E[log P] in the moments, and the moments at which it was taken, by statistic."""

    gradient: tuple[Array, ...]
    moments: tuple[Tensor, ...]

    def named(self, arrays: Sequence[Array]) -> tuple[Tensor, ...]:
        return tuple(Tensor(array, moment.dims) for array, moment in zip(arrays, self.moments, strict=True))


class ConjugateBlock(ContinuousBlock):
    form = Form.MOMENTS
    iterative = False
    family: Conjugate

    def __init__(self, variable: Variable, family: Conjugate, point: bool, given: tuple[str, ...]) -> None:
        super().__init__([variable.name], point)
        self.variable, self.family, self.given = variable, family, given

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        if request.word not in ("joint", "own", "point") or len(request.names) != 1:
            return None
        (name,), point = request.names, request.word == "point"
        family = request.conjugacy.conjugates.get(name)
        if name in request.conjugacy.elementwise or (family and (point or family.has_posterior)):
            return cls(request.graph[name], family or NORMAL, point, request.given())
        return None

    def describe(self, graph: Graph, name: str) -> str:
        return f"closed form, {self.family.name} {'mode' if self.point else 'posterior'}"

    def start(self, scope: Scope) -> Posterior:
        name = self.variable.name
        return Posterior({name: {"value": Tensor(scope.origin(name), self.variable.dims)}})

    def optimise(self, scope: Scope, densities: Sequence[Density]) -> BlockUpdate:
        slopes = self._slopes(scope, densities)
        return BlockUpdate(self._point(scope, slopes, at_mean=False) if self.point else self._factor(scope, slopes))

    def at_prior(self, scope: Scope, priors: Sequence[Density]) -> Posterior:
        """A point starts on the prior's mean, since the mode may lie on the edge of the support."""
        slopes = self._slopes(scope, priors)
        return self._point(scope, slopes, at_mean=True) if self.point else self._factor(scope, slopes)

    def _slopes(self, scope: Scope, densities: Sequence[Density]) -> _Slopes:
        variable, name = self.variable, self.variable.name
        given = [state for state in self.given if scope.is_hidden(state)]
        terms = [term for density in densities for term in density.terms if name in term.local_inputs]

        def energy(moments: tuple[Tensor, ...]) -> Array:
            trial = scope.updated(Posterior({name: {**scope.posterior.continuous[name], "moments": moments}}))
            # Summed term by term: the parts of the gradient must not be broadcast against each other.
            parts = [expected_log_density(trial, [term], (), inside=variable.plates, free=given) for term in terms]
            return sum((part.data for part in parts), np.zeros((), scope.dtype))

        moments = []
        for statistic in self.family.statistics:
            moment = scope.moment(name, statistic)
            own = {dim: size for dim, size in zip(variable.dims, variable.shape, strict=True) if dim in moment.dims}
            moments.append(moment.expand(self.elements(scope, name) | own))
        gradient = tuple(tensor.data for tensor in jax.grad(energy)(tuple(moments)))
        if variable.mask is not None:
            gradient = tuple(part * variable.mask for part in gradient)
        return _Slopes(gradient, tuple(moments))

    def _point(self, scope: Scope, slopes: _Slopes, at_mean: bool) -> Posterior:
        """The old value stays wherever the data does not determine a new one."""
        variable, name = self.variable, self.variable.name
        least = _LEAST_VARIANCE[scope.dtype.itemsize] * (scope.params.scales[name] > 0)
        own = dict(zip(variable.dims, variable.shape, strict=True))
        old = scope.value(name).expand(self.elements(scope, name) | own)

        def best(gradient: tuple[Array, ...]) -> Array:
            natural = self.family.natural(gradient, slopes.moments[0].data)
            natural = self.family.restrained(natural, scope.origin(name), least)
            return self.family.mean(natural) if at_mean else self.family.mode(natural, jnp.full_like(old.data, np.nan))

        # An undetermined value is 0 / 0. Its derivative must not reach the parameters, even with a weight of zero.
        determined = jnp.isfinite(best(lax.stop_gradient(slopes.gradient)))
        new = best(tuple(_held_unless(determined, part) for part in slopes.gradient))
        return Posterior({name: {"value": Tensor(jnp.where(jnp.isfinite(new), new, old.data), old.dims)}})

    def _factor(self, scope: Scope, slopes: _Slopes) -> Posterior:
        name, arrays = self.variable.name, self.family.natural(slopes.gradient, slopes.moments[0].data)
        if old := scope.posterior.continuous[name].get("natural"):
            # Rounding can carry a sum of squares below zero, most of all in float32. The old Q is then kept.
            proper = self.family.is_proper(arrays)
            arrays = tuple(
                jnp.where(jnp.expand_dims(proper, tuple(range(proper.ndim, new.ndim))), new, kept.data)
                for new, kept in zip(arrays, old, strict=True)
            )
        moments = [materialised(moment) for moment in self.family.moments(arrays)]
        return Posterior({name: {"natural": slopes.named(arrays), "moments": slopes.named(moments)}})

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        natural = scope.posterior.continuous[name]["natural"]
        copies = self.variable.dims[: len(self.variable.dims) - self.family.event_dims]
        draws = (*(dim for dim in natural[0].dims if not is_axis(dim)), *copies)
        return [LogTerm(Tensor(self.family.expected_log_q(tuple(eta.data for eta in natural)), draws))]

    def carried(self, network: Network, scope: Scope) -> Posterior:
        if not self.point:
            return super().carried(network, scope)
        name = self.variable.name
        value = scope.value(name)
        own = {dim: size for dim, size in value.sizes.items() if is_axis(dim)}
        return Posterior({name: {"value": value.expand(self.elements(scope, name) | own)}})

    def mean(self, scope: Scope, variable: Variable) -> Array:
        if self.point:
            return super().mean(scope, variable)
        natural = scope.posterior.continuous[variable.name]["natural"]
        mean = Tensor(self.family.mean(tuple(eta.data for eta in natural)), natural[0].dims)
        return by_sample(scope, variable, averaged(scope, mean, variable.dims))

    def parameters(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        """Weights and natural parameter of a mixture over the given states: (samples, plates..., states, ...)."""
        if self.point:
            return super().parameters(scope, variable)
        natural, outer = scope.posterior.continuous[variable.name]["natural"], outer_shape(scope, variable)
        given = {dim: size for dim, size in natural[0].sizes.items() if is_state(dim)}
        weights = scope.joint(given).expand(outer | given).data if given else np.ones(tuple(outer.values()))
        arrays = [weights, *(eta.expand(outer | eta.sizes).data for eta in natural)]
        components = (*outer.values(), math.prod(given.values()))
        return tuple(array.reshape(*components, *array.shape[len(outer) + len(given) :]) for array in arrays)

    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        if self.point:
            return super().distribution(variable, parameters, leading)
        weights, *natural = parameters
        if weights.shape[-1] == 1:
            return self.family.distribution(tuple(eta.squeeze(leading) for eta in natural))
        copies = len(variable.shape) - self.family.event_dims
        components = self.family.distribution(tuple(np.moveaxis(eta, leading, leading + copies) for eta in natural))
        weights = np.expand_dims(weights, tuple(range(leading, leading + copies)))
        mixing = dist.Categorical(np.broadcast_to(weights, components.batch_shape), validate_args=False)
        return dist.MixtureSameFamily(mixing, components)


def _held_unless(determined: Array, array: Array) -> Array:
    """The array, with a derivative only where `determined` holds along all of the last axes that the array lacks."""
    whole = determined.all(tuple(range(array.ndim, determined.ndim)))
    return jnp.where(whole, array, lax.stop_gradient(array))
