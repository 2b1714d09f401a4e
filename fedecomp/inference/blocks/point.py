"""A point estimate without a closed form, by gradient steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp

from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm
from fedecomp.graph import Graph
from fedecomp.inference.blocks.descent import Coordinates, DescentBlock, Search
from fedecomp.plan import Belief, Request
from fedecomp.tensors import SAMPLE, Array, Tensor, plate_dims


class PointBlock(DescentBlock):
    """The belief holds the unconstrained "location", and the "value" that it stands for."""

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        return cls(request.graph[request.names[0]], point=True) if request.word == "point" else None

    def describe(self, graph: Graph, name: str) -> str:
        return "gradient steps for each sample"

    def first_coordinates(self, scope: Scope, location: Array) -> Coordinates:
        return {"location": location}

    def belief(self, coordinates: Mapping[str, Tensor]) -> Belief:
        variable = self.variable
        value = self.support.masked(self.transform(coordinates["location"].data), variable.mask)
        return {**coordinates, "value": Tensor(value, (*plate_dims(variable.plates), *variable.dims))}

    def propose(self, scope: Scope, search: Search, step: Array) -> Coordinates:
        location, gradient = search.coordinates["location"], search.gradient["location"]
        return {"location": location - step * self.scale(scope) ** 2 * gradient}

    def longer_step(self, scope: Scope, before: Search, after: Search) -> Array:
        """Barzilai and Borwein's length: |move|^2 / (move . change of the gradient)."""
        dims = tuple(self.sizes(scope))

        def total(array: Array) -> Array:
            return Tensor(array, dims).sum(set(dims) - {SAMPLE}).data

        move = after.coordinates["location"] - before.coordinates["location"]
        curvature = total(move * (after.gradient["location"] - before.gradient["location"]))
        return jnp.where(curvature > 0, total(move**2 / self.scale(scope) ** 2) / curvature, 2 * before.step)

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        """A point has no entropy term."""
        return []
