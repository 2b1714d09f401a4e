"""The M-step for parameters without a closed form: quasi-Newton steps, each kept only if it raises L = E[log P].

The search runs in unconstrained coordinates around the current values, such as logarithms, and minimises loss = -L.
A step means the same from any values, so the curvature that one M-step has learned serves the next. `quasi_newton` has
the search, and `bounded` adds to it where the parameters decide which data is possible.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.state import Parameters
from fedecomp.families import support_of
from fedecomp.learning.m_step.objective import nonseparable
from fedecomp.learning.m_step.quasi_newton import COARSE, FINE, Point, QuasiNewton, Search
from fedecomp.learning.m_step.update import LogJoint, Memory, Objective, Update, Updated, with_values
from fedecomp.tensors import Array

# The most coordinates for central differences, which take two evaluations for each.
_MAX_DIFFERENCES = 1024


class GradientUpdate(Update):
    """A quasi-Newton search over all of `names` together.

    JAX's gradient can be NaN where the function is smooth, as that of (k / dose) ** n is at a dose of 0. The parameters
    then come back as NaN. With `by_differences`, such entries of the gradient are central differences instead.
    """

    def __init__(self, network: Network, names: tuple[str, ...], by_differences: bool) -> None:
        self.names = names
        self.variables = [network.graph[name] for name in names]
        self.shapes = [support_of(variable.support).step_shape(variable.shape) for variable in self.variables]
        self.ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        self.size = int(self.ends[-1])
        self.by_differences = by_differences and self.size <= _MAX_DIFFERENCES
        if nonseparable(network, names):
            self.rule = QuasiNewton(self.size, network.dtype, COARSE)
        else:
            self.rule = QuasiNewton(self.size, np.dtype(np.float64), FINE)

    def first_memory(self) -> Memory:
        return self._as_own(self.rule.first_memory())

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        return self.advance(objective, params, self.first_memory())

    def advance(self, objective: Objective, params: Parameters, memory: Memory) -> Updated:
        def turn(search: Search) -> Search:
            found = objective.measure(self._evaluate, params, search.best.position, search.step)
            return objective.compute(self.rule.advance, search, *found)

        search = objective.loop(lambda search: search.goes_on, turn, self.rule.start(self._own(memory)))
        params = objective.compute(self._params_at_point, params, search.best)
        return Updated(params, {}, self._as_own(self.rule.memory(search)))

    def _as_own(self, entries: Memory) -> Memory:
        """An M-step may have several such updates, so their keys begin with a parameter's name."""
        return {f"{self.names[0]}.{key}": value for key, value in entries.items()}

    def _own(self, memory: Memory) -> Memory:
        """Undo `_as_own`."""
        prefix = f"{self.names[0]}."
        return {key.removeprefix(prefix): value for key, value in memory.items() if key.startswith(prefix)}

    def _params_at_point(self, params: Parameters, point: Point) -> Parameters:
        """Only the origin can be the best point without having a gradient."""
        is_stuck = jnp.isfinite(point.loss) & ~jnp.isfinite(point.gradient).all()
        return self._params_at(params, jnp.where(is_stuck, np.nan, point.position))

    def _params_at(self, params: Parameters, position: Array) -> Parameters:
        values = {}
        for variable, step, shape in zip(self.variables, jnp.split(position, self.ends[:-1]), self.shapes, strict=True):
            name, support = variable.name, support_of(variable.support)
            step = step.reshape(shape) * support.step_size(params.scales[name])
            values[name] = support.moved(params.values[name], step, variable.mask)
        return with_values(params, values)

    def _evaluate(
        self, log_joint: LogJoint, params: Parameters, start: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The loss and its gradient after a step."""

        def loss_at(point: jax.Array) -> jax.Array:
            return -log_joint(self._params_at(params, point))

        position = start + step
        loss, gradient = jax.value_and_grad(loss_at)(position)
        if not self.by_differences:
            return loss, gradient
        width = self.rule.resolution ** (1 / 3)

        def difference(i: jax.Array) -> jax.Array:
            return (loss_at(position.at[i].add(width)) - loss_at(position.at[i].add(-width))) / (2 * width)

        differences = lax.map(difference, jnp.arange(self.size))
        return loss, jnp.where(jnp.isfinite(gradient), gradient, differences)
