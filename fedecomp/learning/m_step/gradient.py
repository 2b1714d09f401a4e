"""The M-step for parameters without a closed form: L-BFGS steps, each kept only if it lowers the free energy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from fedecomp.density.state import Parameters
from fedecomp.execution.kernels import inline_jit
from fedecomp.families import support_of
from fedecomp.graph import Graph
from fedecomp.learning.m_step.updates import Energy, Objective, Updated, with_values
from fedecomp.tensors import LOG_ZERO

_LBFGS = optax.scale_by_lbfgs(memory_size=8)
_ARMIJO = 1e-4
_LONGEST_STEP = 5.0
# Differences take two evaluations for each entry.
MAX_DIFFERENCES = 1024
# A loss above this holds some weight times log 0.
_SWAMPED = -LOG_ZERO * 1e-12


class _Search(NamedTuple):
    position: Any
    loss: Any
    direction: Any
    slope: Any
    length: Any
    memory: Any
    tries: Any


class GradientUpdate:
    """A backtracking search, written as one evaluation for each turn of a loop, which may pass over the data.

    JAX's gradient can be NaN where the function is smooth, as that of (k / dose) ** n is at a dose of 0. The parameters
    then come back as NaN. With `by_differences`, such entries of the gradient are central differences instead.
    """

    def __init__(self, graph: Graph, names: Sequence[str], tries: int, dtype: np.dtype, by_differences: bool) -> None:
        self.variables, self.tries = [graph[name] for name in names], tries
        self.shapes = [support_of(variable.support).step_shape(variable.shape) for variable in self.variables]
        self.ends = np.cumsum([int(np.prod(shape)) for shape in self.shapes])
        self.by_differences = by_differences and self.ends[-1] <= MAX_DIFFERENCES
        self.resolution = 10 * np.finfo(dtype).eps
        self._turn, self._move = inline_jit(self._advance), inline_jit(self._at)

    def _at(self, params: Parameters, position: Any) -> Parameters:
        values = {}
        for variable, step, shape in zip(self.variables, jnp.split(position, self.ends[:-1]), self.shapes, strict=True):
            name, support = variable.name, support_of(variable.support)
            step = step.reshape(shape) * support.step_size(params.scales[name])
            values[name] = support.moved(params.values[name], step, variable.mask)
        return with_values(params, values)

    def _probe(self, energy: Energy, params: Parameters, position: Any, length: Any, direction: Any) -> Any:
        def loss(x: Any) -> Any:
            return -energy(self._at(params, x))

        point = position - length * direction
        value, gradient = jax.value_and_grad(loss)(point)
        if not self.by_differences:
            return value, gradient
        step = self.resolution ** (1 / 3)

        def difference(i: Any) -> Any:
            return (loss(point.at[i].add(step)) - loss(point.at[i].add(-step))) / (2 * step)

        return value, jnp.where(jnp.isfinite(gradient), gradient, lax.map(difference, jnp.arange(len(point))))

    def _advance(self, search: _Search, loss: Any, gradient: Any) -> _Search:
        position = search.position - search.length * search.direction
        direction, memory = _LBFGS.update(gradient, search.memory, position)
        direction = jnp.where(
            direction @ gradient > 0, direction, gradient / jnp.maximum(jnp.abs(gradient).max(), 1e-300)
        )
        length = jnp.minimum(1, _LONGEST_STEP / jnp.abs(direction).max())
        accepted = _Search(position, loss, direction, direction @ gradient, length, memory, search.tries)
        # Seeds may put weight on what no parameters make possible. That adds a constant, beside which every gain is
        # lost to rounding, so the gain is then taken from the slopes at both ends of the step.
        is_swamped = (search.loss > _SWAMPED) & (abs(loss - search.loss) <= self.resolution * abs(loss))
        by_slopes = search.length * (search.slope + search.direction @ gradient) / 2
        gain = jnp.where(is_swamped & jnp.isfinite(loss), by_slopes, search.loss - loss)
        better = (gain > _ARMIJO * search.length * search.slope) & jnp.isfinite(gradient).all()
        chosen = jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, search._replace(length=search.length / 4))
        is_stuck = (search.tries == 0) & jnp.isfinite(loss) & ~jnp.isfinite(gradient).all()
        return chosen._replace(position=jnp.where(is_stuck, np.nan, chosen.position), tries=search.tries + 1)

    def _proceed(self, search: _Search) -> Any:
        gain = search.length * search.slope
        is_worthwhile = (gain > self.resolution * abs(search.loss)) | ((search.loss > _SWAMPED) & (gain > 0))
        return (search.tries == 0) | ((search.tries < self.tries) & is_worthwhile)

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        def turn(search: _Search) -> _Search:
            return self._turn(
                search, *objective.measure(self._probe, params, search.position, search.length, search.direction)
            )

        zero = np.zeros(self.ends[-1])
        start = _Search(zero, np.float64(np.inf), zero, np.float64(0), np.float64(0), _LBFGS.init(zero), np.int32(0))
        return self._move(params, objective.loop(self._proceed, turn, start).position), {}
