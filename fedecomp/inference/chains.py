"""Summing a chain out: its potentials are laid out as arrays for `recursions`, and the results get their names back.

The chain's variables count as one joint state. Its steps follow each other, so its relation is a `Shift`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.scope import Scope
from fedecomp.density.state import Conditional, Potential
from fedecomp.graph import lagged
from fedecomp.inference import log_recursions, recursions
from fedecomp.inference.block import Diagnostics, Message
from fedecomp.inference.conditionals import Certain, ChainRule, LogChain, ScaledChain
from fedecomp.plan import Step
from fedecomp.tensors import Array, Exponential, Tensor, add, canonical, lift, log_above, materialised, multiply, stored
from fedecomp.tensors.relations import Shift

Sizes = Mapping[str, int]


class Scaled(NamedTuple):
    """A potential, and its exponential, which is at most about 1."""

    probabilities: Tensor
    potential: Potential


class Smoothed(NamedTuple):
    """A chain given its separator.

    Attributes:
        log_z: Each step's share of the log normaliser.
        single: Tensors whose product is q(z_t).
        double: Tensors whose product is q(z_t-1, z_t). On logarithms, one may be an `Exponential`.
    """

    log_z: Tensor
    single: tuple[Tensor, ...]
    double: tuple[Tensor | Exponential, ...]
    conditionals: dict[str, Conditional]
    diagnostics: Diagnostics = Diagnostics()


class Chain:
    """The dimensions of one chain, in the groups that the recursions take as one axis each.

    Attributes:
        now, before: Its states at a step and at the step before, S of them.
        time: Its T steps.
        lanes: The B chains that run side by side, over the separator's states, outer plates and samples.
    """

    def __init__(self, scope: Scope, step: Step) -> None:
        variable = scope.graph[step.names[0]]
        self.dtype, self.shift = scope.dtype, Shift(variable.time, scope.sizes[variable.time])
        self.now = {name: scope.graph[name].states for name in step.names}
        self.before = {lagged(name): states for name, states in self.now.items()}
        self.time = {variable.time: self.shift.size}
        self.lanes = scope.shape(step.separator, variable.plates[:-1])
        masks = scope.valid(variable.time)
        self.valid = _flat(masks[0], self.time, self.lanes) > 0 if masks else None

    def scaled(self, emissions: Sequence[Scaled], transitions: Sequence[Scaled]) -> Smoothed:
        """Forward-backward on scaled probabilities."""
        one = Tensor(np.ones((), self.dtype))
        transition = multiply([one, *(factor.probabilities for factor in transitions)])
        emission = self._emission(multiply([one, *(factor.probabilities for factor in emissions)]), padding=1)
        emission = stored(emission)
        found = recursions.scaled(emission, self._transition(transition), self.valid)

        alpha, beta = self._by_state(found.alpha), self._by_state(found.beta)
        log_z = self._by_step(log_above(found.total, 0))
        ahead = multiply([self._by_state(emission), beta, self._by_step(1 / found.total)])
        single, double = (alpha, beta), (self._earlier(alpha), transition, ahead)
        name = next(iter(self.now))
        whole = ScaledChain(
            emissions=tuple(factor.potential for factor in emissions),
            transitions=tuple(factor.potential for factor in transitions),
            beta=beta,
            log_z=log_z,
            shift=self.shift,
            names=(name, lagged(name)),
        )
        diagnostics = Diagnostics((found.in_range,), (Message(alpha, alpha), Message(beta, beta)))
        return Smoothed(log_z, single, double, self._conditionals(whole, single, double), diagnostics)

    def logarithmic(self, emissions: Sequence[Potential], transitions: Sequence[Potential]) -> Smoothed:
        """Forward-backward on logarithms."""
        transition = self._log_sum(transitions).map(materialised)
        emission = self._emission(self._log_sum(emissions), padding=0)
        found = log_recursions.logarithmic(emission, self._transition(transition), self.valid)

        marginals, ahead = self._by_state(found.posterior), self._by_state(found.ahead)
        top = _named(found.top, self.before, self.time, self.lanes)
        total = _named(found.total, self.before, self.time, self.lanes)
        weights: Tensor | Exponential
        if found.weights is None:
            weights = Exponential((transition, ahead, top.scale(-1)), self.shift.dim)
        else:
            weights = _named(found.weights, self.time, self.now, self.before, self.lanes)
        single, double = (marginals,), (lift(jnp.divide, self._earlier(marginals), total), weights)
        whole = LogChain(marginals, transition, ahead, top, total)
        return Smoothed(self._by_step(found.log_z), single, double, self._conditionals(whole, single, double))

    def viterbi(self, emissions: Sequence[Potential], transitions: Sequence[Potential]) -> Smoothed:
        """Q is all on the most probable path."""
        transition = self._log_sum(transitions).map(materialised)
        emission = self._emission(self._log_sum(emissions), padding=0)
        path, log_z = log_recursions.viterbi(emission, self._transition(transition), self.valid)
        states = np.arange(math.prod(self.now.values()), dtype=np.int32)[:, None, None]
        chosen = self._by_state(states == path).astype(self.dtype)
        conditionals: dict[str, Conditional] = dict.fromkeys(self.now, Certain())
        return Smoothed(self._by_step(log_z), (chosen,), (self._earlier(chosen), chosen), conditionals)

    def _conditionals(
        self, whole: Conditional, single: tuple[Tensor, ...], double: tuple[Tensor | Exponential, ...]
    ) -> dict[str, Conditional]:
        """A single variable has the `whole`. Several split it by the chain rule: q(a | previous) q(b | a, previous)."""
        names = list(self.now)
        if len(names) == 1:
            return {names[0]: whole}
        common = frozenset([*self.before, *self.time, *self.lanes])
        return {name: ChainRule(single, double, name, common.union(names[: i + 1])) for i, name in enumerate(names)}

    def _log_sum(self, potentials: Sequence[Potential]) -> Tensor:
        return add([Tensor(np.zeros((), self.dtype)), *(potential.as_log() for potential in potentials)])

    def _emission(self, tensor: Tensor, padding: float) -> Array:
        """(S, T, B)."""
        array = _flat(tensor, self.now, self.time, self.lanes)
        return array if self.valid is None else jnp.where(self.valid, array, padding)

    def _transition(self, tensor: Tensor) -> Array:
        """(S, S) if all chains and steps share it, (S, S, B) if all steps do, and else (T, S, S, B)."""
        if set(tensor.dims) <= {*self.before, *self.now}:
            return _flat(tensor, self.before, self.now)
        if self.shift.dim not in tensor.dims:
            return _flat(tensor, self.before, self.now, self.lanes)
        return _flat(tensor, self.time, self.before, self.now, self.lanes)

    def _by_state(self, array: Array) -> Tensor:
        return _named(array, self.now, self.time, self.lanes)

    def _by_step(self, array: Array) -> Tensor:
        return _named(array, self.time, self.lanes)

    def _earlier(self, tensor: Tensor) -> Tensor:
        """A tensor over each step's states, as one over the states of the step before."""
        return self.shift.read(tensor).rename(dict(zip(self.now, self.before, strict=True)))


def _flat(tensor: Tensor, *groups: Sizes) -> Array:
    """An array with one axis for each group of dimensions."""
    sizes = {dim: size for group in groups for dim, size in group.items()}
    return tensor.expand(sizes).data.reshape([math.prod(group.values()) for group in groups])


def _named(array: Array, *groups: Sizes) -> Tensor:
    """Undo `_flat`."""
    sizes = {dim: size for group in groups for dim, size in group.items()}
    tensor = Tensor(array.reshape(list(sizes.values())), tuple(sizes))
    return tensor.expand({dim: sizes[dim] for dim in canonical(sizes)})
