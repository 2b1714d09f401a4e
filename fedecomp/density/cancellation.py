"""When the expanded squares of Gaussian densities lose their digits, and the network that takes over then.

Expanding (value - mean)^2 makes a density a few matrix products, but its rounding error is the machine's epsilon
times the largest product. Every pass bounds those. A batch that exceeds the limit is done again in residual form.
"""

from __future__ import annotations

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from fedecomp.density.monomials import Atom, Density, Term
from fedecomp.density.network import Network
from fedecomp.density.residuals import ResidualDensity, residual_density
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor, current
from fedecomp.tensors import Array, Tensor, contract, is_axis, is_plate, lift, sizes_of
from fedecomp.tensors.linear import MATRIX, diagonal

# By itemsize, the largest product in nats. It bounds each draw's error by about 4e-9 nats, or in float32 by 1e-3.
_LARGEST = {8: 2e7, 4: 1e4}


def _may_cancel(factor: Factor) -> bool:
    """A shared parameter's prior does not: its mean is subtracted before it is squared."""
    return factor.gaussian and not factor.variable.shared


class ResidualNetwork(Network):
    """A network's twin whose Gaussian densities are in residual form.

    It takes the same tables and gives the same statistics, which `partial_fit` goes on from. Those of a Gaussian are
    expanded squares, so here all Gaussians with parameters are `nonseparable`: their M-step goes back to the data.
    """

    def __init__(self, expanded: Network) -> None:
        self.expanded = expanded
        super().__init__(expanded.plan, expanded.missing, expanded.dtype)
        self.terms, self.learned, self.counted = expanded.terms, expanded.learned, expanded.counted
        self.packs = expanded.packs
        self.nonseparable = [density for density in self.densities.values() if self._needs_data(density)]

    def _needs_data(self, density: Density) -> bool:
        if isinstance(density, ResidualDensity):
            return self._any_shared(density.factor.parents)
        return density in self.expanded.nonseparable

    def density(self, factor: Factor, additive: bool = False) -> Density:
        density = self.expanded.densities[factor]
        if density.summands and not additive:
            density = self.expanded.density(factor)
        return residual_density(self.plan, density) if _may_cancel(factor) else density


def _peak(scope: Scope, tensor: Tensor) -> Tensor:
    """The greatest magnitude over the samples and plate elements that count."""
    tensor = tensor.map(jnp.abs)
    for dim, weights in scope.batch.weights.items():
        if dim in tensor.dims:
            tensor = lift(lambda x, weight: jnp.where(weight > 0, x, 0), tensor, weights)
    return tensor.max(filter(is_plate, tensor.dims))


def _reads_data(factor: Factor, atom: Atom) -> bool:
    """Whether the atom is the observed value. One that only reads its pattern of gaps has no event axis, or two."""
    event_axes = set(atom.axes).difference(factor.batch_dims)
    return factor.variable.is_data and atom.inputs == {factor.variable.name} and len(event_axes) == factor.event_dims


def _needs_bound(term: Term) -> bool:
    """Only the squares of the mean's parts do.

    An observed value cancels only against a mean of its own size, and a cross product is at most the two squares.
    Covariances are bounded by a sweep's `inflations`.
    """
    if any(_reads_data(term.factor, atom) or atom.is_covariance for atom in term.atoms):
        return False
    latents = [slot.name for atom in term.atoms for slot in atom.slots]
    is_square = len(latents) == 2 and latents[0] == latents[1]
    return is_square or not latents


def _bound(scope: Scope, term: Term) -> Array:
    """At least the term's magnitude in any one draw and state."""
    factor, atoms = term.factor, [atom(scope) for atom in term.atoms]
    if factor.step == "first":
        atoms = [scope.relation(factor.variable).at_roots(tensor) for tensor in atoms]
    tensors = [term.table(scope).map(jnp.abs), *(_peak(scope, tensor) for tensor in atoms)]
    keep = [dim for dim in sizes_of(tensors) if not is_axis(dim) or dim in factor.batch_dims]
    return contract(tensors, keep).data


def _collinearity(scope: Scope, factor: Factor) -> list[Array]:
    """For a given Cholesky factor, each entry's variance over its variance given those before it.

    The precision matrix loses that many digits, which the factor itself has not lost.
    """
    link = factor.arguments.get("scale_tril")
    if link is None or any(current(name) in scope.plan.continuous for name in link.inputs):
        return []
    squares = scope.evaluate(link, (*factor.batch_dims, *MATRIX), factor.batch_dims).map(jnp.square)
    return [_peak(scope, lift(jnp.divide, squares.sum(["%1"]), diagonal(squares))).data]


def cancels(network: Network, scope: Scope, inflations: Iterable[Tensor]) -> Array:
    """After a sweep with these `inflations`: whether the batch has to be done again in residual form."""
    if isinstance(network, ResidualNetwork):
        return np.array(False)
    densities = [density for factor, density in network.densities.items() if _may_cancel(factor)]
    sizes = [_bound(scope, term) for density in densities for term in density.terms if _needs_bound(term)]
    sizes += [_peak(scope, inflation).data for inflation in inflations]
    sizes += [size for density in densities for size in _collinearity(scope, density.factor)]
    # Written so that NaN fails.
    return ~jnp.all(jnp.array([(size < _LARGEST[scope.dtype.itemsize]).all() for size in sizes], bool))
