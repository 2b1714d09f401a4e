"""One Gaussian factor over latents that E[log P] is quadratic in: a linear solve, or along a chain a Kalman smoother.

A variable's belief holds its "mean" less its origin, along `%0`; its "covariance with NAME" for each neighbour in the
block; and the "pivots", which are each element's precision given those before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import numpyro.distributions as dist

from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.residuals import ResidualDensity
from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm, Posterior
from fedecomp.errors import DeclarationError, LimitError
from fedecomp.graph import Graph, Variable, lagged
from fedecomp.inference.block import BlockUpdate, ContinuousBlock, averaged, by_sample
from fedecomp.inference.information import InformationForm
from fedecomp.inference.levels import expected_log_normal
from fedecomp.inference.square_root import LeastSquares
from fedecomp.plan import Form, Request
from fedecomp.plan.neighbours import factors_of, few, is_temporal, members
from fedecomp.tensors import Array, Tensor, add, is_axis, multiply, safe_log
from fedecomp.tensors.linear import MATRIX, transposed

MAX_GAUSSIAN = 4096


class GaussianBlock(ContinuousBlock):
    """If it is `factorised`, each plate element and copy has its own factor, around the exact mean."""

    form = Form.GAUSSIAN
    iterative = False

    def __init__(self, names: Sequence[str], point: bool, factorised: bool, given: tuple[str, ...]) -> None:
        super().__init__(names, point)
        self.factorised, self.given = factorised, given

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        graph, names = request.graph, request.names
        if request.word not in ("joint", "own", "point") or not request.conjugacy.gaussian.issuperset(names):
            return None
        _check_levels(graph, names)
        variable = graph[names[0]]
        is_one_draw = variable.size == 1 or variable.event_dims == len(variable.shape)
        factorised = request.word != "joint" and (not is_one_draw or is_temporal(graph, names))
        return cls(names, request.word == "point", factorised, request.given())

    def describe(self, graph: Graph, name: str) -> str:
        method = "Kalman smoother" if is_temporal(graph, self.names) else "linear solve"
        return f"closed form, {method}, {'mode' if self.point else 'posterior'}"

    def cells(self, graph: Graph) -> int:
        return super().cells(graph) ** 2

    def start(self, scope: Scope) -> Posterior:
        return Posterior({name: {"mean": Tensor(np.zeros(scope.graph[name].size), ("%0",))} for name in self.names})

    def optimise(self, scope: Scope, densities: Sequence[Density]) -> BlockUpdate:
        """In information form, or by least squares if the densities are in residual form."""
        residuals = [density.residual for density in densities if isinstance(density, ResidualDensity)]
        if residuals and not self.factorised:
            return LeastSquares(scope, self, residuals).solve()
        expanded = [density.expanded if isinstance(density, ResidualDensity) else density for density in densities]
        terms = [term for density in expanded for term in density.terms]
        update = InformationForm(scope, self, terms).solve(self.factorised)
        if not residuals:
            return update
        # A factorised Q's covariances come from the diagonal blocks of the precision, in which nothing cancels.
        means = LeastSquares(scope, self, residuals).solve(covariances=False)
        beliefs = {
            name: {**update.posterior.continuous[name], **means.posterior.continuous[name]} for name in self.names
        }
        return BlockUpdate(Posterior(beliefs), means.diagnostics)

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        """By the chain rule over the variable's elements."""
        log_precisions = scope.posterior.continuous[name]["pivots"].map(safe_log)
        return [LogTerm(_unflattened(scope.graph[name], log_precisions.map(expected_log_normal)))]

    def carried(self, network: Network, scope: Scope) -> Posterior:
        beliefs = {}
        for name in self.names:
            belief = {key: tensor for key, tensor in scope.posterior.continuous[name].items() if key != "pivots"}
            for other in self._neighbours(scope.graph, name):
                belief[f"covariance with {other}"] = scope.covariance(name, other)
            beliefs[name] = {key: self._spread(scope, name, tensor) for key, tensor in belief.items()}
        return Posterior(beliefs)

    def _spread(self, scope: Scope, name: str, tensor: Tensor) -> Tensor:
        axes = {axis: tensor.sizes[axis] for axis in sorted(filter(is_axis, tensor.dims))}
        return tensor.expand(axes | self.elements(scope, name))

    def _neighbours(self, graph: Graph, name: str) -> list[str]:
        """The variables whose covariance with this one is kept: those of its plate, around it, and a step before."""
        if self.point:
            return []
        plates = graph[name].plates
        around = [other for other in self.names if plates[: len(graph[other].plates)] == graph[other].plates]
        if self.factorised or not plates or not is_temporal(graph, self.names):
            return around
        return around + [lagged(other) for other in around if graph[other].plates == plates]

    def mean(self, scope: Scope, variable: Variable) -> Array:
        centred = _unflattened(variable, averaged(scope, scope.mean(variable.name), ["%0"]))
        return by_sample(scope, variable, centred.map(lambda mean: mean + scope.origin(variable.name)))

    def parameters(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        """The mean and the covariance. A mixture over the states that it is given is summarised by these."""
        if self.point:
            return super().parameters(scope, variable)
        means = scope.mean(variable.name)
        offsets = add([means, averaged(scope, means, ["%0"]).scale(-1)])
        squares = add([scope.covariance(variable.name, variable.name), multiply([offsets, transposed(offsets)])])
        return self.mean(scope, variable), by_sample(scope, variable, averaged(scope, squares, MATRIX))

    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        if self.point:
            return super().distribution(variable, parameters, leading)
        mean, covariance = parameters
        if not variable.event_dims and (variable.size == 1 or self.factorised):
            return dist.Normal(mean, np.sqrt(np.diagonal(covariance, 0, -2, -1)).reshape(mean.shape))
        size = variable.shape[-1]
        copies = variable.size // size
        by_copy = covariance.reshape(*covariance.shape[:-2], copies, size, copies, size)
        return dist.MultivariateNormal(mean, np.einsum("...iaib->...iab", by_copy).reshape(*mean.shape, size))


def _unflattened(variable: Variable, vector: Tensor) -> Tensor:
    """With the variable's own axes in place of `%0`."""
    outer = {dim: size for dim, size in vector.sizes.items() if dim != "%0"}
    return Tensor(vector.array([*outer, "%0"]).reshape((*outer.values(), *variable.shape)), (*outer, *variable.dims))


def _check_levels(graph: Graph, names: Sequence[str]) -> None:
    """Gaussian variables are solved plate by plate, so their plates must form a tree, with chains at its root."""
    levels: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        levels.setdefault(graph[name].plates, []).append(name)
    for plates, level in levels.items():
        if (size := sum(graph[name].size for name in level)) > MAX_GAUSSIAN:
            raise LimitError(f"A Gaussian factor over {few(level)} has {size} dimensions; the limit is {MAX_GAUSSIAN}.")
        if is_temporal(graph, level) and any(set(outer) < set(plates) for outer in levels):
            raise DeclarationError(
                f"The Gaussian chain {few(level)} cannot share a factor with a Gaussian of an enclosing plate."
            )
    for factor in factors_of(graph, names):
        nested = sorted((graph[name].plates for name in members(factor, names)), key=len)
        if any(inner[: len(outer)] != outer for outer, inner in itertools.pairwise(nested)):
            raise DeclarationError(f"{few(names)} stand in plates that cross, so they have no exact factor.")
