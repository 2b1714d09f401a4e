"""Exact inference over jointly Gaussian latents, in information form: log q = h'x - x'Jx / 2 + constant.

Levels are eliminated from the innermost outward; a level with a chain is block tridiagonal, and is smoothed. Densities
in residual form are solved by `square_root` instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.density import links
from fedecomp.density.energy import batch_ones, to_previous_step
from fedecomp.density.monomials import Density, Term
from fedecomp.density.residuals import ResidualDensity
from fedecomp.density.scope import Scope
from fedecomp.graph import current, is_lagged, lagged
from fedecomp.inference.levels import RIDGE, Level, Levels, chain_means, with_sizes
from fedecomp.inference.square_root import LeastSquares
from fedecomp.plan import Unit
from fedecomp.tensors import Tensor, add, canonical, contract, invert, multiply, plate_dims, safe_log
from fedecomp.tensors.linear import MATRIX, diagonal, dot, placed, scan, transposed


def _inverse(precision: Tensor) -> tuple[Tensor, Tensor]:
    """The covariance, and the precision of each element given those before it."""
    named = canonical(dim for dim in precision.dims if dim not in MATRIX)
    covariance, pivots = invert(precision.array([*MATRIX, *named]))
    return Tensor(covariance, (*MATRIX, *named)), Tensor(pivots, ("%0", *named))


def _smooth(
    scope: Scope, precision: Tensor, coupling: Tensor, information: Tensor, time: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Eliminate a chain backward, leaving q(x_t | x_t-1) = N(offset + gain x_t-1, conditional), and pass forward.

    Returns the means, the covariances, each step's covariance with the one before, and the pivots of `conditional`.
    """
    size = information.sizes["%0"]
    vector, matrix = {"%0": size}, dict.fromkeys(MATRIX, size)

    def eliminate(later: Tensor, own: Tensor, link: Tensor) -> Any:
        conditional, pivots = _inverse(add([own, later]))
        gain = dot(conditional, link).scale(-1)
        return dot(transposed(link), gain), (conditional, pivots, gain)

    def inform(later: Tensor, own: Tensor, gain: Tensor) -> Any:
        total = add([own, later])
        return dot(transposed(gain), total), (total,)

    def spread(earlier: Tensor, conditional: Tensor, gain: Tensor) -> Any:
        cross = dot(gain, earlier)
        covariance = add([conditional, dot(cross, transposed(gain))])
        return covariance, (covariance, cross)

    conditional, pivots, gain = scan(eliminate, matrix, [precision, coupling], time, reverse=True)
    (total,) = scan(inform, vector, [information, gain], time, reverse=True)
    offset = dot(conditional, total)
    mean = chain_means(offset, gain, time)
    covariance, cross = scan(spread, matrix, [conditional, gain], time)
    scope.messages += [*with_sizes(offset, conditional), *with_sizes(mean, covariance)]
    return mean, covariance, cross, pivots


class _System(Levels):
    """J and h of one unit."""

    def __init__(self, scope: Scope, unit: Unit) -> None:
        super().__init__(scope, unit)
        self.information = {level: [Tensor(np.zeros(size), ("%0",))] for level, size in self.sizes.items()}
        self.precision = {(a, b): [self._zeros(a, b)] for a in self.levels for b in [*self.outer(a), a]}
        self.coupling: dict[Level, list[Tensor]] = {}

    def _zeros(self, a: Level, b: Level) -> Tensor:
        return Tensor(np.zeros((self.sizes[a], self.sizes[b])), MATRIX)

    def add_term(self, term: Term) -> None:
        """Leave the unit's means out of a term: what remains multiplies them."""
        scope, factor = self.scope, term.factor
        mine = [atom for atom in term.atoms if atom.slots and current(atom.slots[0][0]) in self.starts]
        if not mine or len(mine[0].slots) == 2:
            return
        slots = sorted((atom.slots[0] for atom in mine), key=lambda s: (-len(self.graph[s[0]].plates), is_lagged(s[0])))
        names, level = [name for name, _ in slots], self.graph[slots[0][0]].plates
        tensors = [term.table(scope), *(atom(scope) for atom in term.atoms if atom not in mine), *scope.masks(factor)]
        keep = (*(axis for _, axis in slots), *self.given, *plate_dims(level))
        tensor = scope.expect(
            [*tensors, *scope.outside(factor.variable.plates, level), *batch_ones(factor)], keep, self.given
        )
        tensor = tensor.astype(np.float64).rename({axis: new for (_, axis), new in zip(slots, MATRIX, strict=False)})
        for name, axis in zip(names, MATRIX, strict=False):
            tensor = placed(tensor, axis, self.starts[current(name)], self.sizes[self.graph[name].plates])
        if is_lagged(names[0]):
            tensor = to_previous_step(scope, tensor, factor.variable)
        if len(names) == 1:
            self.information[level].append(tensor)
        elif is_lagged(names[1]) and not is_lagged(names[0]):
            valid = scope.valid(factor.variable.time)
            self.coupling.setdefault(level, []).append(multiply([tensor, *valid]).scale(-1))
        else:
            other = self.graph[names[1]].plates
            self.precision[level, other] += [t.scale(-1) for t in [tensor, *[transposed(tensor)] * (other == level)]]

    def _own_precision(self, level: Level) -> Tensor:
        precision, eye = add(self.precision[level, level]), np.eye(self.sizes[level])
        if self.unit.point:
            return links.apply(precision, lambda j: j + eye * jnp.where(j > 0, RIDGE * j, 1), MATRIX)
        return precision

    def _summed(self, tensor: Tensor, level: Level, outer: Level) -> Tensor:
        weights = [w.astype(np.float64) if isinstance(w, Tensor) else w for w in self.scope.outside(level, outer)]
        return contract([tensor, *weights], (*MATRIX, *self.given, *plate_dims(outer)))

    def solve(self) -> None:
        conditionals = {}
        for level in (level for level in reversed(self.levels) if level not in self.coupling):
            conditional, pivots = _inverse(self._own_precision(level))
            offset = dot(conditional, add(self.information[level]))
            links_up = {outer: add(self.precision[level, outer]) for outer in self.outer(level)}
            gains = {outer: dot(conditional, link).scale(-1) for outer, link in links_up.items()}
            for a, link in links_up.items():
                self.information[a].append(self._summed(dot(transposed(link), offset), level, a).scale(-1))
                for b in [*self.outer(a), a]:
                    self.precision[a, b].append(self._summed(dot(transposed(link), gains[b]), level, a))
            conditionals[level] = conditional, pivots, offset, gains
        means: dict[Level, Tensor] = {}
        covariances: dict[tuple[Level, Level], Tensor] = {}
        for level in self.levels:
            cross = None
            if level in self.coupling:
                system = self._own_precision(level), add(self.coupling[level]), add(self.information[level])
                time = plate_dims(level)[-2]
                means[level], covariances[level, level], cross, pivots = _smooth(self.scope, *system, time)
            else:
                conditional, pivots, offset, gains = conditionals[level]
                means[level] = add([offset, *(dot(gain, means[a]) for a, gain in gains.items())])
                for b in gains:
                    covariances[level, b] = add(dot(gain, covariances[a, b]) for a, gain in gains.items())
                    covariances[b, level] = transposed(covariances[level, b])
                covariances[level, level] = add(
                    [conditional, *(dot(g, covariances[a, level]) for a, g in gains.items())]
                )
            self._note_inflation(level, covariances[level, level])
            if self.unit.factorised:
                covariances[level, level], pivots = self._factorised(level)
            _publish(self, level, means[level], covariances, None if self.unit.factorised else cross, pivots)

    def _factorised(self, level: Level) -> tuple[Tensor, Tensor]:
        """Mean field has the exact means, and as precisions the diagonal blocks of the exact precision."""
        variable = self.graph[self.unit.names[0]]
        draw = np.arange(variable.size) // math.prod(variable.shape[len(variable.shape) - variable.event_dims :])
        return _inverse(multiply([self._own_precision(level), Tensor(1.0 * (draw[:, None] == draw), MATRIX)]))

    def _note_inflation(self, level: Level, covariance: Tensor) -> None:
        """J_ii Cov_ii is about how much inverting J magnifies rounding. A flat prior may leave it infinite."""
        owners = {factor.variable.name for name in self.unit.names for factor in self.graph.touching[name]}
        if owners.intersection(self.unit.names):
            inflation = multiply([diagonal(self._own_precision(level)), diagonal(covariance)])
            self.scope.inflation[self.names(level)[0]] = inflation


def _publish(
    layout: Levels, level: Level, mean: Tensor, covariances: Any, cross: Tensor | None, pivots: Tensor
) -> None:
    """Store Q over a level's variables. `cross` is a chain's covariance with the step before."""
    scope, graph, unit = layout.scope, layout.graph, layout.unit

    def log_q(name: str) -> list[tuple[Tensor, str]]:
        """By the chain rule over the level's elements."""
        return [(own_shape(graph[name], layout.cut(pivots, name).map(safe_log).map(log_normal_density)), "")]

    for name in layout.names(level):
        belief = {"mean": layout.cut(mean, name)}
        for other in () if unit.point else unit.names:
            if graph[other].plates in (level, *layout.outer(level)):
                belief[f"covariance with {other}"] = layout.cut(covariances[level, graph[other].plates], name, other)
            if cross is not None and graph[other].plates == level:
                belief[f"covariance with {lagged(other)}"] = layout.cut(cross, name, other)
        scope.posterior.continuous[name] = belief
        scope.log_q[name] = lambda name=name: log_q(name)  # type: ignore[misc]


def _publish_roots(system: LeastSquares) -> None:
    """Store the solution, and what densities in residual form read of it. A factorised Q keeps its covariances."""
    scope, unit, solutions = system.scope, system.unit, system.solve()
    for level, found in solutions.items():
        mean = add([add([found.anchor, system.origin(level).scale(-1)]), found.correction])
        extras = {"mean": mean}
        if not unit.point:
            extras |= {"anchor": found.anchor, "correction": found.correction}
        if not unit.factorised:
            covariances = {
                (level, a): dot(found.root, transposed(solutions[a].root)) for a in (level, *system.outer(level))
            }
            cross = found.previous_root and dot(found.root, transposed(found.previous_root))
            _publish(system, level, mean, covariances, cross, found.pivots)
        if not unit.factorised and not unit.point:
            extras |= {"root": found.root} | ({"previous root": found.previous_root} if found.previous_root else {})
        for name in system.names(level):
            scope.posterior.continuous[name] |= {key: system.cut(tensor, name) for key, tensor in extras.items()}


def log_normal_density(log_precision: Any) -> Any:
    """E[log q] of a Normal."""
    return 0.5 * (log_precision - math.log(2 * math.pi * math.e))


def own_shape(variable: Any, vector: Tensor) -> Tensor:
    """Unflatten `%0` into the variable's own axes."""
    named = {dim: size for dim, size in vector.sizes.items() if dim != "%0"}
    return Tensor(vector.array([*named, "%0"]).reshape((*named.values(), *variable.shape)), (*named, *variable.dims))


def update_gaussian(scope: Scope, unit: Unit, densities: Sequence[Density]) -> None:
    residuals = [density.residual for density in densities if isinstance(density, ResidualDensity)]
    # A factorised Q's covariances come from the diagonal blocks of J, in which nothing cancels.
    if not residuals or unit.factorised:
        system = _System(scope, unit)
        for density in densities:
            for term in (density.expanded if isinstance(density, ResidualDensity) else density).terms:
                system.add_term(term)
        system.solve()
    if residuals:
        _publish_roots(LeastSquares(scope, unit, residuals))
