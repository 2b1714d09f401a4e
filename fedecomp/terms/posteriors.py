"""Q itself, read off for the user: each variable's marginal, or its most probable state."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.graph import Variable
from fedecomp.inference.gaussian import own_shape
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, Tensor, add, is_axis, is_plate, is_state, multiply, plate_dim


@dataclass(frozen=True)
class Marginals:
    """For each of `names`, arrays of (samples, plates..., own axes...).

    `form` is "means" (probabilities for a discrete variable), "states", or "parameters" for `as_distribution`.
    """

    names: tuple[str, ...]
    form: str

    def __call__(self, network: Network, scope: Scope) -> dict[str, tuple[Any, ...]]:
        return {name: self._read(scope, scope.graph.declared[name]) for name in self.names}

    def _read(self, scope: Scope, variable: Variable) -> tuple[Any, ...]:
        outer = {dim: scope.sizes[dim] for dim in (SAMPLE, *map(plate_dim, variable.plates))}

        def laid_out(tensor: Tensor, last: tuple[str, ...] = ()) -> Any:
            return tensor.expand(
                outer | {d: n for d, n in tensor.sizes.items() if is_axis(d)} | {d: tensor.sizes[d] for d in last}
            ).data

        if variable.states:
            copies = [laid_out(scope.joint([copy.name]), (copy.name,)) for copy in variable.copies()]
            probabilities = jnp.stack(copies, -2).reshape(*outer.values(), *variable.shape, variable.states)
            return (probabilities.argmax(-1) if self.form == "states" else probabilities,)
        belief, unit = scope.posterior.continuous[variable.name], scope.plan.unit_of[variable.name]
        if self.form == "means" or unit.point:
            return (laid_out(_mean(scope, variable)),)
        if unit.method == "gaussian":
            return laid_out(_mean(scope, variable)), laid_out(_covariance(scope, variable.name))
        if unit.method == "quadrature":
            return laid_out(belief["location"]), jnp.exp(laid_out(belief["log scale"]))
        given = tuple(filter(is_state, belief["natural"][0].dims))
        weights = (
            scope.joint(given).expand(outer | scope.shape(given, ())).data if given else np.ones(tuple(outer.values()))
        )
        count = math.prod(weights.shape[len(outer) :])
        natural = [eta.expand(outer | eta.sizes).data for eta in belief["natural"]]
        return tuple(
            x.reshape(*outer.values(), count, *x.shape[len(outer) + len(given) :]) for x in (weights, *natural)
        )


def _averaged(scope: Scope, tensor: Tensor, own: tuple[str, ...]) -> Tensor:
    """Over the states that it is conditioned on, in float64: a mean may lie far from zero."""
    states = [dim for dim in tensor.dims if is_state(dim)]
    if states:
        tensor = multiply([tensor, scope.joint(states)]).sum(states)
    return tensor.expand({d: n for d, n in tensor.sizes.items() if is_plate(d)} | {d: tensor.sizes[d] for d in own})


def _mean(scope: Scope, variable: Variable) -> Tensor:
    name, belief = variable.name, scope.posterior.continuous[variable.name]
    if "mean" in belief:
        mean = own_shape(variable, _averaged(scope, belief["mean"], ("%0",)))
        return mean.map(lambda x: x + scope.origin(name))
    if "natural" in belief:
        mean = scope.plan.conjugates[name].mean(tuple(eta.data for eta in belief["natural"]))
        return _averaged(scope, Tensor(mean, belief["natural"][0].dims), variable.dims)
    return _averaged(scope, scope.value(name), variable.dims)


def _covariance(scope: Scope, name: str) -> Tensor:
    mean = scope.mean(name)
    offset = add([mean, _averaged(scope, mean, ("%0",)).scale(-1)])
    return _averaged(
        scope, add([scope.covariance(name, name), multiply([offset, offset.rename({"%0": "%1"})])]), ("%0", "%1")
    )


def as_distribution(plan: Plan, variable: Variable, arrays: tuple[np.ndarray, ...], leading: int) -> Any:
    """A NumPyro distribution from `Marginals`' parameters, which have `leading` axes before the variable's own.

    A Gaussian that is conditioned on a discrete latent is summarised by its mean and covariance.
    """
    if variable.states:
        boolean = variable.support is constraints.boolean
        return (
            dist.Bernoulli(arrays[0][..., 1].clip(0, 1))
            if boolean
            else dist.Categorical(arrays[0], validate_args=False)
        )
    unit = plan.unit_of[variable.name]
    if unit.point:
        return dist.Delta(arrays[0], event_dim=variable.event_dims)
    if unit.method == "quadrature":
        normal = dist.Normal(*arrays)
        return (
            normal
            if variable.support is constraints.real
            else dist.TransformedDistribution(normal, biject_to(variable.support))
        )
    if unit.method == "gaussian":
        mean, covariance = arrays
        if not variable.event_dims and (variable.size == 1 or unit.factorised):
            return dist.Normal(mean, np.sqrt(np.diagonal(covariance, 0, -2, -1)).reshape(mean.shape))
        size = variable.shape[-1]
        blocks = covariance.reshape(*covariance.shape[:-2], -1, size, variable.size // size, size)
        return dist.MultivariateNormal(mean, np.einsum("...iaib->...iab", blocks).reshape(*mean.shape, size))
    conjugate, (weights, *natural) = plan.conjugates[variable.name], arrays
    if weights.shape[-1] == 1:
        return conjugate.distribution(tuple(eta.squeeze(leading) for eta in natural))
    copies = len(variable.shape) - conjugate.event_dims
    parts = conjugate.distribution(tuple(np.moveaxis(eta, leading, leading + copies) for eta in natural))
    mixing = np.broadcast_to(np.expand_dims(weights, tuple(range(leading, leading + copies))), parts.batch_shape)
    return dist.MixtureSameFamily(dist.Categorical(mixing, validate_args=False), parts)
