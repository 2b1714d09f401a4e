"""From the data's profiles to every variable's location and scale.

`scales.from_data` inverts the links whose form it knows. A parameter that this leaves out, such as one inside a
TruncatedNormal or a bound of a support, is located by trial. It takes each of a few values that the data suggests, such
as its mean, its deviation and its extremes, and keeps the one under which some examples are the most probable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from fedecomp.data.profiles import Profile
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.graph import Factor, Link, Variable, current
from fedecomp.learning.initialise.inversion import Moments, is_real, pinned_states
from fedecomp.learning.initialise.scales import Scaling, from_data, neutral_scaling, targets_of
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, Array, Tensor, is_plate

_ROUNDS = 4
# A trial value must gain this many nats for each example.
_LEAST_GAIN = 0.01
# A bound starts this far outside the data, as a share of its deviation.
_MARGIN = 1e-5
# A real parameter's scale is the longest step that loses at most this many nats for each example ...
_LARGE_LOSS = 1.0
# ... among the data's deviation times the powers of 4 up to this.
_MOST_POWER = 25

Values = dict[str, np.ndarray]


class _Score(NamedTuple):
    """How many of the examples and extremes are impossible, and the mean log density of the other examples."""

    impossible: int
    log_density: float

    def gain_over(self, other: _Score) -> float:
        if self.impossible != other.impossible:
            return np.inf if self.impossible < other.impossible else -np.inf
        return self.log_density - other.log_density


class _Tried(NamedTuple):
    score: _Score
    values: Values


def _rank(tried: _Tried) -> tuple[int, float]:
    return -tried.score.impossible, tried.score.log_density


def data_scales(plan: Plan, profiles: Mapping[str, Profile]) -> Scaling:
    graph = plan.graph
    neutral = jax.device_get(neutral_scaling(graph))
    if not profiles:
        return neutral
    found = jax.device_get(_compiled_from_data(plan)(dict(profiles)))
    scaling = Scaling(neutral.locations | found.locations, neutral.scales | found.scales, found.floors)
    located = set(found.locations)
    for factor in graph.factors:
        if factor.variable.name not in profiles:
            continue
        names = graph.ordered(
            name for link in _judged_links(factor).values() for name in link.inputs & plan.rule_of.keys()
        )
        if unknowns := [graph[name] for name in names if name not in located and _can_be_tried(graph[name])]:
            _Trial(plan, factor, profiles, scaling).locate(unknowns)
            located.update(variable.name for variable in unknowns)
    return scaling


@cached
def _compiled_from_data(plan: Plan) -> Callable[[Mapping[str, Profile]], Scaling]:
    return parameter_jit(plan, functools.partial(from_data, plan))


def _can_be_tried(variable: Variable) -> bool:
    return variable.mask is None and any(
        variable.support is support for support in (constraints.real, constraints.positive, constraints.nonnegative)
    )


def _judged_links(factor: Factor) -> dict[str, Link]:
    """The arguments that have a positive target; or where no argument has a target, the "log_density"."""
    if factor.family is not None and factor.event_dims:
        return {}
    targets = targets_of(factor, Moments(np.ones(()), np.ones(())))
    if factor.log_density is not None and targets.keys().isdisjoint(factor.arguments):
        return {"log_density": factor.log_density}
    return {name: link for name, link in factor.arguments.items() if name in targets and name != "loc"}


@cached
def _scorer(plan: Plan, factor: Factor) -> Callable[..., tuple[Array, Array]]:
    """A `_Score` from the values of the factor's inputs. Those of data hold the two extremes and then the examples."""
    graph = plan.graph
    scope = Scope(plan, Parameters({}, {}, {}, {}, {}))

    def at_examples(link: Link, values: Mapping[str, Array], target: Array | None) -> Array:
        replace = pinned_states(graph, link)
        for name in link.inputs - replace.keys():
            if is_plate(name):
                replace[name] = Tensor(np.zeros((), np.int32))
            elif current(name) in values:
                value, variable = values[current(name)], graph[name]
                replace[name] = Tensor(value, (SAMPLE, *variable.dims)[value.ndim == len(variable.dims) :])
            elif not graph[name].enumerated:
                replace[name] = Tensor(np.ones(graph[name].shape, np.int32), graph[name].dims)

        def log_density(run: Callable[[], Array]) -> Array:
            return jnp.ravel(run() if target is None else -(jnp.log(run() / target) ** 2))

        result = scope.evaluate(link, ["%0"], (), log_density, replace=replace)
        rest = {dim: size for dim, size in result.sizes.items() if dim != SAMPLE}
        count = len(values[factor.variable.name])
        return result.expand({SAMPLE: count} | rest).data.reshape(count, -1)

    def score(values: Mapping[str, Array], moments: Moments) -> tuple[Array, Array]:
        targets = targets_of(factor, moments)
        logs = jnp.hstack([at_examples(link, values, targets.get(key)) for key, link in _judged_links(factor).items()])
        is_possible = jnp.isfinite(logs)
        return (~is_possible).sum(), jnp.where(is_possible, logs, 0)[2:].mean()

    return parameter_jit(plan, score)


class _Trial:
    """The search for one factor's parameters. It writes what it finds into `scaling`."""

    def __init__(self, plan: Plan, factor: Factor, profiles: Mapping[str, Profile], scaling: Scaling) -> None:
        self.scaling, self.profile = scaling, profiles[factor.variable.name]
        self.scorer = _scorer(plan, factor)
        self.deviation = np.sqrt(self.profile.variance)
        self.values = {}
        for name in set(map(current, factor.scope)).intersection(scaling.locations):
            variable = plan.graph[name]
            if profile := profiles.get(name):
                self.values[name] = np.concatenate([[profile.low, profile.high], profile.examples])
            elif not variable.integer:
                self.values[name] = np.array(scaling.locations[name] if variable.init is None else variable.init, float)

    def score(self, changed: Values) -> _Score:
        values = self.values | {name: np.asarray(value) for name, value in changed.items()}
        impossible, log_density = self.scorer(values, Moments(self.profile.mean, self.profile.variance))
        return _Score(int(impossible), float(log_density))

    def locate(self, unknowns: Sequence[Variable]) -> None:
        """Search from neutral values, and from the data's mean and deviation. Either can end on a ridge far away."""
        neutral = {variable.name: self.values[variable.name] for variable in unknowns}
        on_scale = {v.name: self._shaped(v, self.profile.mean if is_real(v) else self.deviation) for v in unknowns}
        best, values = max((self._search(unknowns, start) for start in (on_scale, neutral)), key=_rank)
        self.values |= values
        for variable in unknowns:
            value = self.scaling.locations[variable.name] = values[variable.name]
            self.scaling.scales[variable.name] = self._scale(variable, best) if is_real(variable) else value

    def _search(self, unknowns: Sequence[Variable], start: Values) -> _Tried:
        """One parameter at a time takes its best value, until none moves."""
        best = _Tried(self.score(start), start)
        for _ in range(_ROUNDS):
            before = best
            for variable in unknowns:
                trials = [best.values | {variable.name: value} for value in self._candidates(variable)]
                found = max((_Tried(self.score(values), values) for values in trials), key=_rank)
                if found.score.gain_over(best.score) > _LEAST_GAIN:
                    best = found
            if best is before:
                break
        return best

    def _shaped(self, variable: Variable, by_channel: np.ndarray, reduce: Callable = np.mean) -> np.ndarray:
        """A parameter whose last axes are the data's gets a value for each channel, and any other one for all."""
        is_by_channel = variable.shape[len(variable.shape) - np.ndim(by_channel) :] == np.shape(by_channel)
        return np.array(np.broadcast_to(by_channel if is_by_channel else reduce(by_channel), variable.shape), float)

    def _candidates(self, variable: Variable) -> list[np.ndarray]:
        profile = self.profile
        mean, deviation = self._shaped(variable, profile.mean), self._shaped(variable, self.deviation)
        low, high = self._shaped(variable, profile.low, np.min), self._shaped(variable, profile.high, np.max)
        margin = _MARGIN * deviation
        edges = [low - margin, low - deviation, high + margin, high + deviation, high - low + 3 * margin]
        with np.errstate(all="ignore"):
            logs = np.log(profile.examples)
            size, one = np.abs(mean), np.ones(variable.shape)
            sizes = [size, deviation, deviation**2, 1 / size, 1 / deviation, deviation**-2]
            if is_real(variable):
                values = [0 * one, mean, self._shaped(variable, logs.mean(0)), deviation, *np.log(sizes), *edges]
                return [np.where(np.isfinite(value), value, 0) for value in values]
            ratio = size / deviation
            shapes = [one, 3 * one, one / 3, ratio, ratio**2, ratio / deviation, self._shaped(variable, logs.std(0))]
            values = [*sizes, *shapes, *edges, low * (1 - _MARGIN)]
            return [np.where(np.isfinite(value) & (value > 0), value, 1) for value in values]

    def _scale(self, variable: Variable, best: _Score) -> np.ndarray:
        """1 for a parameter that no step in all its elements at once makes worse."""
        value = self.values[variable.name]

        def is_short(step: np.ndarray) -> bool:
            return (
                max(self.score({variable.name: value + move}).gain_over(best) for move in (-step, step)) > -_LARGE_LOSS
            )

        step = self._shaped(variable, self.deviation)
        grows = is_short(step)
        for _ in range(_MOST_POWER):
            other = step * 4 if grows else step / 4
            if is_short(other) != grows:
                return np.asarray(step if grows else other)
            step = other
        return np.ones(variable.shape)
