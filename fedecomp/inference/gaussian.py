"""Exact inference over jointly Gaussian latents, in information form: log q = h'x - x'Jx / 2 + constant.

The variables of one plate form one vector, a *level*. Levels are eliminated from the innermost outward; a level with
a chain is block tridiagonal, and is smoothed. Vectors run along `%0` and matrices along `%0, %1`. Whatever does not
depend on the data lacks the sample dimension, so covariances that all samples share are computed once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.graph import current, is_lagged, lagged
from fedecomp.inference import links
from fedecomp.inference.energy import batch_ones, to_previous_step
from fedecomp.inference.monomials import Density, Term
from fedecomp.inference.scope import Scope
from fedecomp.plan import Unit
from fedecomp.tensors import Tensor, add, canonical, contract, invert, lift, multiply, plate_dims, safe_log, sizes_of

Level = tuple[str, ...]
_MATRIX = ("%0", "%1")
# Added to the diagonal of a point estimate's precision, relative to it: under a flat prior that may be singular.
_RIDGE = 1e-12


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.rename({"%0": "%1", "%1": "%0"})


def _dot(matrix: Tensor, other: Tensor) -> Tensor:
    """A matrix times a vector or a matrix."""
    tensors = [matrix.rename({"%1": "%inner"}), other.rename({"%0": "%inner"})]
    return contract(tensors, set(sizes_of(tensors)) - {"%inner"})


def _inverse(precision: Tensor) -> tuple[Tensor, Tensor]:
    """The covariance, and the precision of each element given those before it."""
    named = canonical(dim for dim in precision.dims if dim not in _MATRIX)
    covariance, pivots = invert(precision.array([*_MATRIX, *named]))
    return Tensor(covariance, (*_MATRIX, *named)), Tensor(pivots, ("%0", *named))


def _with_sizes(mean: Tensor, covariance: Tensor) -> list[tuple[Tensor, Tensor]]:
    """A Gaussian's parameters as messages; see `Scope`."""
    eye = Tensor(np.eye(mean.sizes["%0"]), _MATRIX)
    deviation = multiply([covariance, eye]).sum(["%1"]).map(jnp.sqrt)
    sizes = lift(jnp.hypot, mean, deviation), multiply([deviation, _transposed(deviation)])
    return list(zip((mean, covariance), sizes, strict=True))


def _scan(
    step: Callable[..., Any], start: dict[str, int], inputs: Sequence[Tensor], time: str, reverse: bool = False
) -> Any:
    """Run `carry, outputs = step(carry, *inputs at t)` along `time`, from a carry of zeros with the axes `start`."""
    sizes = sizes_of(inputs)
    shape = start | {dim: sizes[dim] for dim in canonical(sizes) if dim != time and dim not in _MATRIX}
    others = [tuple(dim for dim in tensor.dims if dim != time) for tensor in inputs]
    arrays = [
        t.expand({time: sizes[time]} | {d: t.sizes[d] for d in dims}).data
        for t, dims in zip(inputs, others, strict=True)
    ]

    def body(carry: Tensor, slices: Sequence[Any]) -> Any:
        carry, outputs = step(carry, *map(Tensor, slices, others))
        return carry.expand(shape), outputs

    outputs = lax.scan(body, Tensor(jnp.zeros(list(shape.values())), tuple(shape)), arrays, reverse=reverse)[1]
    return [Tensor(output.data, (time, *output.dims)) for output in outputs]


def _smooth(
    scope: Scope, precision: Tensor, coupling: Tensor, information: Tensor, time: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Eliminate a chain backward, leaving q(x_t | x_t-1) = N(offset + gain x_t-1, conditional), and pass forward.

    Returns the means, the covariances, each step's covariance with the one before, and the pivots of `conditional`.
    """
    size = information.sizes["%0"]
    vector, matrix = {"%0": size}, dict.fromkeys(_MATRIX, size)

    def eliminate(later: Tensor, own: Tensor, link: Tensor) -> Any:
        conditional, pivots = _inverse(add([own, later]))
        gain = _dot(conditional, link).scale(-1)
        return _dot(_transposed(link), gain), (conditional, pivots, gain)

    def inform(later: Tensor, own: Tensor, gain: Tensor) -> Any:
        total = add([own, later])
        return _dot(_transposed(gain), total), (total,)

    def locate(earlier: Tensor, offset: Tensor, gain: Tensor) -> Any:
        mean = add([offset, _dot(gain, earlier)])
        return mean, (mean,)

    def spread(earlier: Tensor, conditional: Tensor, gain: Tensor) -> Any:
        cross = _dot(gain, earlier)
        covariance = add([conditional, _dot(cross, _transposed(gain))])
        return covariance, (covariance, cross)

    conditional, pivots, gain = _scan(eliminate, matrix, [precision, coupling], time, reverse=True)
    (total,) = _scan(inform, vector, [information, gain], time, reverse=True)
    offset = _dot(conditional, total)
    (mean,) = _scan(locate, vector, [offset, gain], time)
    covariance, cross = _scan(spread, matrix, [conditional, gain], time)
    scope.messages += [*_with_sizes(offset, conditional), *_with_sizes(mean, covariance)]
    return mean, covariance, cross, pivots


class _System:
    """J and h of one unit."""

    def __init__(self, scope: Scope, unit: Unit) -> None:
        self.scope, self.unit, self.graph = scope, unit, scope.graph
        self.given = [name for name in unit.given if scope.is_hidden(name)]
        self.starts: dict[str, int] = {}
        self.sizes: dict[Level, int] = {}
        for name in unit.names:
            level = self.graph[name].plates
            self.starts[name] = self.sizes.get(level, 0)
            self.sizes[level] = self.starts[name] + self.graph[name].size
        self.levels = sorted(self.sizes, key=len)
        self.information = {level: [Tensor(np.zeros(size), ("%0",))] for level, size in self.sizes.items()}
        self.precision = {(a, b): [self._zeros(a, b)] for a in self.levels for b in [*self.outer(a), a]}
        self.coupling: dict[Level, list[Tensor]] = {}

    def _zeros(self, a: Level, b: Level) -> Tensor:
        return Tensor(np.zeros((self.sizes[a], self.sizes[b])), _MATRIX)

    def outer(self, level: Level) -> list[Level]:
        return [other for other in self.levels if len(other) < len(level) and level[: len(other)] == other]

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
        tensor = tensor.astype(np.float64).rename({axis: new for (_, axis), new in zip(slots, _MATRIX, strict=False)})
        for name, axis in zip(names, _MATRIX, strict=False):
            variable, start = self.graph[name], self.starts[current(name)]
            margins = (start, self.sizes[variable.plates] - start - variable.size, 0)
            tensor = Tensor(
                lax.pad(tensor.data, 0.0, [margins if d == axis else (0, 0, 0) for d in tensor.dims]), tensor.dims
            )
        if is_lagged(names[0]):
            tensor = to_previous_step(scope, tensor, factor.variable)
        if len(names) == 1:
            self.information[level].append(tensor)
        elif is_lagged(names[1]) and not is_lagged(names[0]):
            valid = scope.valid(factor.variable.time)
            self.coupling.setdefault(level, []).append(multiply([tensor, *valid]).scale(-1))
        else:
            other = self.graph[names[1]].plates
            self.precision[level, other] += [t.scale(-1) for t in [tensor, *[_transposed(tensor)] * (other == level)]]

    def _own_precision(self, level: Level) -> Tensor:
        precision, eye = add(self.precision[level, level]), np.eye(self.sizes[level])
        if self.unit.point:
            return links.apply(precision, lambda j: j + eye * jnp.where(j > 0, _RIDGE * j, 1), _MATRIX)
        return precision

    def _summed(self, tensor: Tensor, level: Level, outer: Level) -> Tensor:
        weights = [w.astype(np.float64) if isinstance(w, Tensor) else w for w in self.scope.outside(level, outer)]
        return contract([tensor, *weights], (*_MATRIX, *self.given, *plate_dims(outer)))

    def solve(self) -> None:
        conditionals = {}
        for level in (level for level in reversed(self.levels) if level not in self.coupling):
            conditional, pivots = _inverse(self._own_precision(level))
            offset = _dot(conditional, add(self.information[level]))
            links_up = {outer: add(self.precision[level, outer]) for outer in self.outer(level)}
            gains = {outer: _dot(conditional, link).scale(-1) for outer, link in links_up.items()}
            for a, link in links_up.items():
                self.information[a].append(self._summed(_dot(_transposed(link), offset), level, a).scale(-1))
                for b in [*self.outer(a), a]:
                    self.precision[a, b].append(self._summed(_dot(_transposed(link), gains[b]), level, a))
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
                means[level] = add([offset, *(_dot(gain, means[a]) for a, gain in gains.items())])
                for b in gains:
                    covariances[level, b] = add(_dot(gain, covariances[a, b]) for a, gain in gains.items())
                    covariances[b, level] = _transposed(covariances[level, b])
                covariances[level, level] = add(
                    [conditional, *(_dot(g, covariances[a, level]) for a, g in gains.items())]
                )
            if self.unit.factorised:
                covariances[level, level], pivots = self._factorised(level)
            self._publish(level, means[level], covariances, None if self.unit.factorised else cross, pivots)

    def _factorised(self, level: Level) -> tuple[Tensor, Tensor]:
        """Mean field has the exact means, and as precisions the diagonal blocks of the exact precision."""
        variable = self.graph[self.unit.names[0]]
        draw = np.arange(variable.size) // math.prod(variable.shape[len(variable.shape) - variable.event_dims :])
        return _inverse(multiply([self._own_precision(level), Tensor(1.0 * (draw[:, None] == draw), _MATRIX)]))

    def _cut(self, tensor: Tensor, *names: str) -> Tensor:
        for name, axis in zip(names, _MATRIX, strict=False):
            start = self.starts[name]
            data = lax.slice_in_dim(tensor.data, start, start + self.graph[name].size, axis=tensor.dims.index(axis))
            tensor = Tensor(data, tensor.dims)
        return tensor

    def _publish(self, level: Level, mean: Tensor, covariances: Any, cross: Tensor | None, pivots: Tensor) -> None:
        def log_q(name: str) -> list[tuple[Tensor, str]]:
            """By the chain rule over the level's elements."""
            return [(own_shape(self.graph[name], self._cut(pivots, name).map(safe_log).map(log_normal_density)), "")]

        for name in (name for name in self.unit.names if self.graph[name].plates == level):
            belief = {"mean": self._cut(mean, name)}
            for other in () if self.unit.point else self.unit.names:
                if (level, self.graph[other].plates) in self.precision:
                    belief[f"covariance with {other}"] = self._cut(
                        covariances[level, self.graph[other].plates], name, other
                    )
                if cross is not None and self.graph[other].plates == level:
                    belief[f"covariance with {lagged(other)}"] = self._cut(cross, name, other)
            self.scope.beliefs.continuous[name] = belief
            self.scope.log_q[name] = lambda name=name: log_q(name)  # type: ignore[misc]


def log_normal_density(log_precision: Any) -> Any:
    """E[log q] of a Normal."""
    return 0.5 * (log_precision - math.log(2 * math.pi * math.e))


def own_shape(variable: Any, vector: Tensor) -> Tensor:
    """Unflatten `%0` into the variable's own axes."""
    named = {dim: size for dim, size in vector.sizes.items() if dim != "%0"}
    return Tensor(vector.array([*named, "%0"]).reshape((*named.values(), *variable.shape)), (*named, *variable.dims))


def update_gaussian(scope: Scope, unit: Unit, densities: Iterable[Density]) -> None:
    system = _System(scope, unit)
    for density in densities:
        for term in density.terms:
            system.add_term(term)
    system.solve()
