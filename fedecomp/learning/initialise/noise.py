"""The noise in a start. It breaks symmetries, keeps parameters off their edges, and makes starts differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator

from fedecomp.families import support_of
from fedecomp.graph import Variable, current, interacts
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.plan import Plan
from fedecomp.tensors import Array, is_plate

# The noise in a parameter's first value, as a share of its scale. The starts take these in turn.
_FIRST_NOISE = (0.3, 1.0, 0.1, 3.0)
_JOLT = 0.7
_NUDGE = 0.01

Values = dict[str, np.ndarray]


class Noise:
    """For the `free` parameters."""

    def __init__(self, plan: Plan, free: Sequence[Variable], scaling: Scaling) -> None:
        self._plan, self._free = plan, free
        self._locations = {one.name: np.asarray(scaling.locations[one.name], np.float64) for one in free}
        self._steps = {
            one.name: _large_step(plan, one.name, scaling) for one in free if support_of(one.support).is_real
        }

    def first_values(self, number: int, rng: Generator) -> Values:
        """The locations, with noise in real parameters. After start 0, all that have no closed form get some."""
        values = dict(self._locations)
        for variable in self._free:
            name = variable.name
            if name in self._steps or (number and self._plan.rule_of[name].method == "gradient"):
                values[name] = self._moved(variable, values[name], _FIRST_NOISE[number % len(_FIRST_NOISE)], rng)
            if variable.mask is not None:
                values[name] = values[name] * variable.mask
        return values

    def perturbed(self, values: Mapping[str, Array], share: float, rng: Generator) -> Values:
        """Valid values, which lie this share of the way to each support's own `perturbed` one."""
        found = {}
        for variable in self._free:
            value = np.asarray(values[variable.name])
            noise = rng.exponential(size=variable.shape) * (1 if variable.mask is None else variable.mask)
            perturbed = support_of(variable.support).perturbed(value, self._locations[variable.name], noise)
            is_whole_way = share == 1 or not np.isfinite(value).all()
            found[variable.name] = perturbed if is_whole_way else value + share * (perturbed - value)
        return found

    def jolted(self, values: Mapping[str, Array], rng: Generator) -> Values:
        """With much noise in the parameters of the observations."""
        found = {variable.name: np.asarray(values[variable.name]) for variable in self._free}
        for variable in self._free:
            if any(factor.variable.is_data for factor in self._plan.graph.children(variable.name)):
                found[variable.name] = self._moved(variable, found[variable.name], _JOLT, rng)
        return found

    def nudged(self, values: Mapping[str, Array], rng: Generator) -> Values:
        """With enough noise to leave a saddle, but not an optimum."""
        return {one.name: self._moved(one, np.asarray(values[one.name]), _NUDGE, rng) for one in self._free}

    def _moved(self, variable: Variable, value: np.ndarray, size: float, rng: Generator) -> np.ndarray:
        """A real value, a positive one or probabilities after a random step. Any other stays."""
        support = support_of(variable.support)
        step = size * rng.standard_normal(variable.shape) * (1 if variable.mask is None else variable.mask)
        if support.is_real:
            return value + step * self._steps[variable.name]
        if support.is_simplex:
            weights = value * np.exp(step)
            return weights / weights.sum(-1, keepdims=True)
        return value * np.exp(step / 2) if support.name == "positive" else value


def _large_step(plan: Plan, name: str, scaling: Scaling) -> np.ndarray:
    """A real parameter's scale, but less for a slope on data, whose noise is multiplied by the data's mean.

    A regression's slopes get none, since the data determines them at once.
    """
    graph, step = plan.graph, np.asarray(scaling.scales[name])
    links = [link for factor in graph.children(name) for link in factor.links if name in link.inputs]
    share = 1.0
    for link in links:
        for other in (one for one in link.inputs if not is_plate(one) and graph[one].is_data and not graph[one].states):
            if interacts(link, name, other):
                mean, scale = scaling.locations[current(other)], scaling.scales[current(other)]
                share = 0 if plan.is_regression(name) else min(share, np.min(scale / np.hypot(scale, mean)))
    return step * share
