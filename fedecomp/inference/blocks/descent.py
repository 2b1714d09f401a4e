"""What the kinds of block without a closed form have in common: steps that are kept where they lower a sample's F."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import biject_to

from fedecomp.density.monomials import Density
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.errors import DeclarationError
from fedecomp.families import support_of
from fedecomp.graph import Variable
from fedecomp.inference.block import BlockUpdate, ContinuousBlock
from fedecomp.inference.free_energy import cross_entropy_term, entropy_terms
from fedecomp.plan import Belief
from fedecomp.tensors import SAMPLE, Array, Tensor, add

_TRIES = 12
# The most that a masked entry's coordinate starts from zero. Its value is zero, which lies infinitely far out.
_FARTHEST = 30

# The unconstrained numbers that the steps move, by name. Each is (plates..., samples, own axes...).
Coordinates = Mapping[str, Array]


class Search(NamedTuple):
    """Where a search stands. `energy` and the `step` length have an entry for each sample."""

    coordinates: Coordinates
    gradient: Coordinates
    energy: Array
    step: Array


class DescentBlock(ContinuousBlock):
    """One variable, in the unconstrained space that NumPyro's `biject_to` maps onto its support.

    Attributes:
        shape: The variable's shape in that space.
    """

    def __init__(self, variable: Variable, point: bool) -> None:
        if variable.support is None:
            raise DeclarationError(
                f"The range of the latent {variable.name!r} depends on other variables. Declare a latent with a "
                "constant range, and shift or scale it where it is used."
            )
        super().__init__([variable.name], point)
        self.variable, self.transform = variable, biject_to(variable.support)
        self.support = support_of(variable.support)
        self.shape = self.support.unconstrained_shape(variable.shape)

    @abstractmethod
    def first_coordinates(self, scope: Scope, location: Array) -> Coordinates:
        """The coordinates of a start at this location. They are broadcast to all elements."""

    @abstractmethod
    def propose(self, scope: Scope, search: Search, step: Array) -> Coordinates:
        """The coordinates to try next. `step` broadcasts against them."""

    @abstractmethod
    def longer_step(self, scope: Scope, before: Search, after: Search) -> Array:
        """Each sample's next step length, if the step between these two has lowered its F."""

    def belief(self, coordinates: Mapping[str, Tensor]) -> Belief:
        return coordinates

    def scale(self, scope: Scope) -> Array | float:
        """The size of a large change in the unconstrained space."""
        return self.support.step_size(scope.params.scales[self.variable.name])

    def sizes(self, scope: Scope) -> dict[str, int]:
        """The dimensions of the coordinates."""
        axes = self.variable.dims
        if self.shape != self.variable.shape:
            axes = tuple(f"%free{i}" for i in range(len(self.shape)))
        return scope.shape((), self.variable.plates) | dict(zip(axes, self.shape, strict=True))

    def _posterior(self, scope: Scope, coordinates: Coordinates) -> Posterior:
        sizes = self.sizes(scope)
        shape, dims = tuple(sizes.values()), tuple(sizes)
        named = {key: Tensor(jnp.broadcast_to(array, shape), dims) for key, array in coordinates.items()}
        return Posterior({self.variable.name: self.belief(named)})

    def start(self, scope: Scope) -> Posterior:
        return self.around(scope, scope.origin(self.variable.name))

    def around(self, scope: Scope, value: Array) -> Posterior:
        """A first Q at this value, which broadcasts against (plates..., samples, own axes...)."""
        location = self.transform.inv(value)
        if self.variable.mask is not None:
            location = jnp.clip(location, -_FARTHEST, _FARTHEST)
        return self._posterior(scope, self.first_coordinates(scope, location))

    def optimise(self, scope: Scope, densities: Sequence[Density]) -> BlockUpdate:
        samples, dims = scope.sizes[SAMPLE], tuple(self.sizes(scope))
        terms = [term for density in densities for term in density.terms]

        def objective(coordinates: Coordinates) -> tuple[Array, Array]:
            trial = scope.updated(self._posterior(scope, coordinates))
            energy = add([cross_entropy_term(trial, terms), *entropy_terms(trial, self.names)])
            energies = energy.expand({SAMPLE: samples}).data.astype(np.float64)
            return energies.sum(), energies

        def by_element(by_sample: Array) -> Array:
            return Tensor(by_sample, (SAMPLE,)).array(dims)

        def attempt(_: int, old: Search) -> Search:
            coordinates = self.propose(scope, old, by_element(old.step))
            (_, energy), gradient = jax.value_and_grad(objective, has_aux=True)(coordinates)
            new = Search(coordinates, gradient, energy, old.step)
            better = energy < old.energy

            def choose(new: Coordinates, old: Coordinates) -> Coordinates:
                return {key: jnp.where(by_element(better), new[key], old[key]) for key in old}

            # A step length is a ratio of differences that vanish at the optimum, so its derivative is of no use.
            longer = self.longer_step(scope, *lax.stop_gradient((old, new)))
            return Search(
                coordinates=choose(new.coordinates, old.coordinates),
                gradient=choose(new.gradient, old.gradient),
                energy=jnp.where(better, energy, old.energy),
                step=jnp.where(better, longer, old.step / 4),
            )

        belief = scope.posterior.continuous[self.variable.name]
        coordinates = {key: tensor.data for key, tensor in belief.items() if key != "value"}
        # The first try has no gradient, so it only measures the start.
        zeros = jax.tree.map(jnp.zeros_like, coordinates)
        first = Search(coordinates, zeros, jnp.full(samples, math.inf), jnp.full(samples, 0.5))
        return BlockUpdate(self._posterior(scope, lax.fori_loop(0, _TRIES + 1, attempt, first).coordinates))
