"""The M-step for parameters without a closed form: L-BFGS steps, each kept only if it raises L = E[log P].

The search runs in unconstrained coordinates u around the current values, and minimises loss(u) = -L. From u it tries

    u - length * direction,

where `direction` is L-BFGS's estimate of the inverse Hessian times the gradient. A trial that meets Armijo's condition
is accepted, and otherwise the length is divided by 4. Line search and descent are one loop with a single evaluation in
each turn, because an evaluation may be a pass over the data.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.state import Parameters
from fedecomp.families import support_of
from fedecomp.learning.m_step.update import LogJoint, Objective, Update, Updated, with_values
from fedecomp.tensors import LOG_ZERO, Array

_LBFGS = optax.scale_by_lbfgs(memory_size=8)
_ARMIJO = 1e-4
_LONGEST_STEP = 5.0
# The most coordinates for central differences, which take two evaluations for each.
_MAX_DIFFERENCES = 1024
# A loss above this holds some weight times log 0.
_SWAMPED = -LOG_ZERO * 1e-12


class _Search(NamedTuple):
    """The state of the loop.

    Attributes:
        position, loss: The best coordinates so far, and their loss.
        direction, length: The next trial is at position - length * direction.
        slope: direction . gradient, the rate at which the loss falls along that line.
        memory: L-BFGS's earlier steps and gradients.
        tries: The number of evaluations so far.
    """

    position: Array
    loss: Array
    direction: Array
    slope: Array
    length: Array
    memory: optax.OptState
    tries: Array


class GradientUpdate(Update):
    """A search of at most `tries` evaluations.

    JAX's gradient can be NaN where the function is smooth, as that of (k / dose) ** n is at a dose of 0. The parameters
    then come back as NaN. With `by_differences`, such entries of the gradient are central differences instead.
    """

    def __init__(self, network: Network, names: tuple[str, ...], tries: int, by_differences: bool) -> None:
        self.names, self.tries = names, tries
        self.variables = [network.graph[name] for name in names]
        self.shapes = [support_of(variable.support).step_shape(variable.shape) for variable in self.variables]
        self.ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        self.by_differences = by_differences and self.ends[-1] <= _MAX_DIFFERENCES
        # The relative change in the loss that rounding can hide.
        self.resolution = 10 * np.finfo(network.dtype).eps

    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        def turn(search: _Search) -> _Search:
            loss, gradient = objective.measure(self._trial, params, search.position, search.length, search.direction)
            return objective.compute(self._advance, search, loss, gradient)

        search = objective.loop(self._goes_on, turn, self._start())
        return Updated(objective.compute(self._params_at, params, search.position), {})

    def _start(self) -> _Search:
        """A state whose first trial is the current values, and is accepted if its loss is finite."""
        origin, zero = np.zeros(self.ends[-1]), np.zeros(())
        return _Search(
            position=origin,
            loss=np.array(np.inf),
            direction=origin,
            slope=zero,
            length=zero,
            memory=_LBFGS.init(origin),
            tries=np.zeros((), np.int32),
        )

    def _params_at(self, params: Parameters, position: Array) -> Parameters:
        values = {}
        for variable, step, shape in zip(self.variables, jnp.split(position, self.ends[:-1]), self.shapes, strict=True):
            name, support = variable.name, support_of(variable.support)
            step = step.reshape(shape) * support.step_size(params.scales[name])
            values[name] = support.moved(params.values[name], step, variable.mask)
        return with_values(params, values)

    def _trial(
        self, log_joint: LogJoint, params: Parameters, position: jax.Array, length: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The loss and its gradient at the next trial."""

        def loss_at(point: jax.Array) -> jax.Array:
            return -log_joint(self._params_at(params, point))

        point = position - length * direction
        loss, gradient = jax.value_and_grad(loss_at)(point)
        if not self.by_differences:
            return loss, gradient
        step = self.resolution ** (1 / 3)

        def difference(i: jax.Array) -> jax.Array:
            return (loss_at(point.at[i].add(step)) - loss_at(point.at[i].add(-step))) / (2 * step)

        differences = lax.map(difference, jnp.arange(len(point)))
        return loss, jnp.where(jnp.isfinite(gradient), gradient, differences)

    def _advance(self, search: _Search, loss: jax.Array, gradient: jax.Array) -> _Search:
        """Accept the trial that had this loss and gradient, or shorten the step."""
        has_gradient = jnp.isfinite(gradient).all()
        is_better = has_gradient & (self._gain(search, loss, gradient) > _ARMIJO * search.length * search.slope)
        accepted = _accepted(search, loss, gradient)
        rejected = search._replace(length=search.length / 4)
        chosen = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), accepted, rejected)
        is_stuck = (search.tries == 0) & jnp.isfinite(loss) & ~has_gradient
        return chosen._replace(position=jnp.where(is_stuck, np.nan, chosen.position), tries=search.tries + 1)

    def _gain(self, search: _Search, loss: jax.Array, gradient: jax.Array) -> jax.Array:
        """How far the trial lowered the loss.

        Seeds may put weight on what no parameters make possible. That adds a constant, beside which every gain is lost
        to rounding. The gain is then taken from the slopes at both ends of the step, by the trapezoid rule.
        """
        is_swamped = (search.loss > _SWAMPED) & (abs(loss - search.loss) <= self.resolution * abs(loss))
        by_slopes = search.length * (search.slope + search.direction @ gradient) / 2
        return jnp.where(is_swamped & jnp.isfinite(loss), by_slopes, search.loss - loss)

    def _goes_on(self, search: _Search) -> Array:
        expected_gain = search.length * search.slope
        is_measurable = expected_gain > self.resolution * jnp.abs(search.loss)
        is_worthwhile = is_measurable | ((search.loss > _SWAMPED) & (expected_gain > 0))
        return (search.tries == 0) | ((search.tries < self.tries) & is_worthwhile)


def _accepted(search: _Search, loss: jax.Array, gradient: jax.Array) -> _Search:
    """The state at the trial's position, with a new direction. If L-BFGS points uphill, that is the gradient's."""
    position = search.position - search.length * search.direction
    direction, memory = _LBFGS.update(gradient, search.memory, position)
    steepest = gradient / jnp.maximum(jnp.abs(gradient).max(), 1e-300)
    direction = jnp.where(direction @ gradient > 0, direction, steepest)
    length = jnp.minimum(1, _LONGEST_STEP / jnp.abs(direction).max())
    return _Search(position, loss, direction, direction @ gradient, length, memory, search.tries)
