"""The gradient update where parameters decide which data is possible, as a Pareto's scale or a Uniform's ends do.

It goes in rounds. Each walks along the suspect axes (`walks`), and then searches with the pinned coordinates held. At
first only those are suspects that were pinned in the last M-step. If the search meets impossible data, it breaks off,
and in the next round all coordinates of the support's parameters are suspects.

An M-step with no memory stops short of the cliffs. It may be a fit's first guess, which is made on part of the data and
then gets some noise, and that must not make the rest of the data impossible.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.network import Network
from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.gradient import GradientUpdate
from fedecomp.learning.m_step.quasi_newton import SWAMPED, Search, select
from fedecomp.learning.m_step.update import Memory, Objective, Updated
from fedecomp.learning.m_step.walks import Walk
from fedecomp.tensors import Array

# One round meets a bound, one may have to get inside it, and one goes up to it.
_ROUNDS = 3
# The most elements to walk along, one at a time.
_MAX_SUSPECTS = 256


def bounding(network: Network, names: Sequence[str]) -> list[str]:
    """Those of these parameters that stand in a factor whose support is not constant, unless they are too many."""
    factors = [density.factor for density in network.touching(names)]
    varying = [factor for factor in factors if factor.variable.support is None and not factor.variable.states]
    found = [name for name in names if any(name in factor.scope for factor in varying)]
    return found if sum(network.graph[name].size for name in found) <= _MAX_SUSPECTS else []


class _Round(NamedTuple):
    """The state between rounds. `memory` is that of the search, and the other arrays are those of a `Walk`."""

    params: Parameters
    memory: Memory
    suspects: Array
    pinned: Array
    number: Array
    is_over: Array


class BoundedUpdate(GradientUpdate):
    """For parameters among which some are `bounding`."""

    def __init__(self, network: Network, names: tuple[str, ...], by_differences: bool) -> None:
        super().__init__(network, names, by_differences)
        self.may_bound = np.repeat(np.isin(names, bounding(network, names)), np.diff(self.ends, prepend=0))

    def first_memory(self) -> Memory:
        return {**super().first_memory(), **self._as_own({"pinned": np.zeros(self.size)})}

    def advance(self, objective: Objective, params: Parameters, memory: Memory) -> Updated:
        own = self._own(memory)

        def one_round(before: _Round) -> _Round:
            walk = self._walk(objective, before)
            walked = objective.compute(self._after_walk, before, walk, own["surveys"])
            search = self._search(objective, walked)
            return objective.compute(self._after_search, before, walk.first_loss, walked, search)

        last = objective.loop(lambda state: ~state.is_over, one_round, objective.compute(self._first, params, own))
        return Updated(last.params, {}, self._as_own({**last.memory, "pinned": last.pinned}))

    def _first(self, params: Parameters, own: Memory) -> _Round:
        memory = {key: value for key, value in own.items() if key != "pinned"}
        return _Round(params, memory, own["pinned"] != 0, own["pinned"], np.zeros((), np.int32), np.array(False))

    def _walk(self, objective: Objective, state: _Round) -> Walk:
        def turn(walk: Walk) -> Walk:
            found = objective.measure(self._evaluate, state.params, walk.best.position, walk.step)
            return objective.compute(self._advance_walk, walk, *found)

        return objective.loop(lambda walk: walk.suspects.sum() > 0, turn, Walk.start(state.suspects, state.pinned))

    def _advance_walk(self, walk: Walk, loss: jax.Array, gradient: jax.Array) -> Walk:
        return walk.advance(loss, gradient, self.rule.resolution)

    def _after_walk(self, before: _Round, walk: Walk, surveys: jax.Array) -> _Round:
        """The curvature is forgotten if other coordinates are free now."""
        position = jnp.where(surveys == 0, walk.with_margin(), walk.best.position)
        has_changed = ((walk.pinned == 0) != (before.pinned == 0)).any()
        return before._replace(
            params=self._params_at(before.params, position),
            memory=select(has_changed, self.rule.first_memory(), dict(before.memory)),
            pinned=walk.pinned,
            number=before.number + 1,
        )

    def _search(self, objective: Objective, state: _Round) -> Search:
        def turn(search: Search) -> Search:
            found = objective.measure(self._evaluate, state.params, search.best.position, search.step)
            return objective.compute(self._advance_search, search, state.pinned, state.number, *found)

        start = objective.compute(self.rule.start, state.memory)
        return objective.loop(lambda search: search.goes_on, turn, start)

    def _advance_search(
        self, search: Search, pinned: jax.Array, number: jax.Array, loss: jax.Array, gradient: jax.Array
    ) -> Search:
        search = self.rule.advance(search, loss, jnp.where(pinned == 0, gradient, 0))
        step = jnp.where(pinned == 0, search.step, 0)
        return search._replace(step=step, goes_on=search.goes_on & ~_breaks_off(search, number))

    def _after_search(self, before: _Round, first_loss: jax.Array, walked: _Round, search: Search) -> _Round:
        """A margin gives some gain back. If that is more than the whole round has made, the round is undone."""
        breaks_off = _breaks_off(search, walked.number)
        has_lost = (search.best.loss > first_loss) & (first_loss <= SWAMPED)
        return walked._replace(
            params=select(has_lost, before.params, self._params_at_point(walked.params, search.best)),
            memory=select(breaks_off, dict(walked.memory), self.rule.memory(search)),
            suspects=jnp.asarray(self.may_bound),
            is_over=~breaks_off,
        )


def _breaks_off(search: Search, number: Array) -> Array:
    return (search.left_support | (search.best.loss > SWAMPED)) & (number < _ROUNDS)
