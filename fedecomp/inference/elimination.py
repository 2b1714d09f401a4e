"""Exact inference over a block's discrete variables, by variable elimination across plates and along chains.

The way forward sums the variables out in the planned order. Each step takes the potentials that mention its variables,
leaves q(variables | separator), and sends their sum on as a potential over the separator. What is left at the end is
log Z. The way back multiplies each conditional by its separator's marginal.

On scaled probabilities every step is a contraction, and a product over different axes is never built.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from fedecomp.density.energy import plates_of
from fedecomp.density.scope import Scope
from fedecomp.density.state import Cliques, Conditional, Posterior, Potential
from fedecomp.graph import is_lagged, lagged
from fedecomp.inference.block import Diagnostics, Mode
from fedecomp.inference.chains import Chain, Scaled, Smoothed
from fedecomp.inference.conditionals import Normalised, Table
from fedecomp.inference.log_recursions import normalise
from fedecomp.plan import Step
from fedecomp.tensors import (
    Tensor,
    add,
    add_nested,
    contract,
    exp_of_negative,
    is_state,
    lift,
    log_above,
    materialised,
    multiply,
    plate_dims,
    reciprocal,
)

# By itemsize, the least scaled normaliser beside which whatever underflowed weighs less than rounding.
_LEAST = {8: 1e-250, 4: 1e-28}
# A sum of log normalisers beyond this holds a LOG_ZERO.
_SOUND = 1e18
# Up to this many probabilities of one variable stay apart. Every statistic would contract each of them again.
_UNBUILT = 4

Plates = tuple[str, ...]


class Eliminated(NamedTuple):
    """Each sample's log Z, and the block's part of Q."""

    log_z: Tensor
    posterior: Posterior
    diagnostics: Diagnostics


class _Summed(NamedTuple):
    """One variable given its separator: the product of `factors` and of the `normaliser`, if there is one."""

    factors: tuple[Tensor, ...]
    normaliser: tuple[Tensor, ...]
    conditionals: dict[str, Conditional]
    diagnostics: Diagnostics = Diagnostics()


class Elimination:
    """One run of variable elimination. `pool` holds the potentials that no step has taken yet."""

    def __init__(self, scope: Scope, potentials: Sequence[Potential], mode: Mode) -> None:
        self.scope, self.pool, self.mode = scope, list(potentials), mode

    def run(self, steps: Sequence[Step]) -> Eliminated:
        results = [self._sum_chain(step) if step.chain else self._sum_variable(step.names[0]) for step in steps]
        log_z = add(self._over_plates(potential.as_log(), potential.plates, ()) for potential in self.pool)

        position = self.scope.plan.position[steps[0].names[0]]
        cliques: Cliques = {}
        for step, result in zip(reversed(steps), reversed(results), strict=True):
            so_far = self.scope.under(Posterior(discrete={position: cliques}))
            cliques = {**cliques, **_marginals(step, result, _separator_marginal(so_far, step))}

        conditionals = {name: found for result in results for name, found in result.conditionals.items()}
        posterior = Posterior(discrete={position: cliques}, conditionals=conditionals)
        return Eliminated(log_z, posterior, Diagnostics.joined(result.diagnostics for result in results))

    def send(self, log: Tensor, plates: Plates) -> None:
        """Add a log potential to the pool, summed over those of its `plates` that its variables stand outside of."""
        inside = plates_of(self.scope, filter(is_state, log.dims))
        self.pool.append(Potential(self._over_plates(log, plates, inside), inside))

    def _over_plates(self, log: Tensor, plates: Plates, inside: Plates) -> Tensor:
        keep = {*filter(is_state, log.dims), *plate_dims(inside)}
        return contract([log, *self.scope.outside(plates, inside)], keep)

    def _take(self, states: Collection[str]) -> list[Potential]:
        taken = [potential for potential in self.pool if not potential.states.isdisjoint(states)]
        self.pool = [potential for potential in self.pool if potential.states.isdisjoint(states)]
        return taken

    def _scale(self, potentials: Sequence[Potential], plates: Plates, masks: Sequence[Tensor] = ()) -> list[Scaled]:
        """The potentials as probabilities of at most 1. The maxima that are divided out go to the pool."""
        if sum(potential.scaled is not None for potential in potentials) > _UNBUILT:
            potentials = _fewer(potentials, plates)
        found = [Scaled(potential.scaled, potential) for potential in potentials if potential.scaled is not None]
        for log in add_nested(potential.as_log() for potential in potentials if potential.scaled is None):
            log = log.map(materialised)
            top = log.max(self._states_in(log, plates))
            self.send(multiply([top, *masks]), plates)
            shifted = lift(jnp.subtract, log, top)
            found.append(Scaled(shifted.map(exp_of_negative), Potential(shifted, plates)))
        return found

    def _states_in(self, tensor: Tensor, plates: Plates) -> list[str]:
        """The tensor's states whose variables stand in exactly these plates."""
        return [dim for dim in tensor.dims if is_state(dim) and self.scope.graph[dim].plates == plates]

    def _sum_variable(self, name: str) -> _Summed:
        plates, potentials = self.scope.graph[name].plates, self._take([name])
        if self.mode == "scaled":
            return self._sum_scaled(name, self._scale(potentials, plates))
        log = add(potential.as_log() for potential in potentials)
        probabilities, log_z = normalise(log.data, log.dims.index(name), self.mode == "max")
        self.send(Tensor(log_z, tuple(dim for dim in log.dims if dim != name)), plates)
        conditional = Tensor(probabilities, log.dims)
        return _Summed((conditional,), (), {name: Table(conditional)})

    def _sum_scaled(self, name: str, scaled: Sequence[Scaled]) -> _Summed:
        plates, factors = self.scope.graph[name].plates, tuple(factor.probabilities for factor in scaled)
        total = contract(factors, {dim for factor in factors for dim in factor.dims} - {name})
        diagnostics = Diagnostics()
        if self._states_in(total, plates):
            self.pool.append(Potential(None, plates, total))
        else:
            # A normaliser out of range is taken as zero, which shows in the sum over the elements that count.
            self.send(total.map(lambda z: log_above(z, _LEAST[self.scope.dtype.itemsize])), plates)
            diagnostics = Diagnostics(checks=(jnp.abs(self.pool[-1].as_log().data).sum() < _SOUND,))
        conditional = Normalised(tuple(factor.potential for factor in scaled), total)
        return _Summed(factors, (total.map(reciprocal),), {name: conditional}, diagnostics)

    def _sum_chain(self, step: Step) -> Smoothed:
        chain, variable = Chain(self.scope, step), self.scope.graph[step.names[0]]
        emissions, transitions = [], []
        for potential in self._take([*chain.before, *chain.now]):
            if potential.states.isdisjoint(chain.before):
                emissions.append(potential)
                continue
            transitions.append(potential)
            if not potential.pair:
                # It also holds at the first step, where all states of the step before give the same.
                log = potential.as_log()
                for name in chain.before:
                    log = log.at(name, 0)
                first = multiply([log, *self.scope.step_mask(variable, "first")])
                emissions.append(replace(potential, log=first, scaled=None))
        if self.mode == "scaled":
            rest = self.scope.step_mask(variable, "rest")
            found = chain.scaled(
                self._scale(emissions, variable.plates), self._scale(transitions, variable.plates, rest)
            )
        elif self.mode == "log":
            found = chain.logarithmic(emissions, transitions)
        else:
            found = chain.viterbi(emissions, transitions)
        self.send(found.log_z, variable.plates)
        return found


def _fewer(potentials: Sequence[Potential], plates: Plates) -> list[Potential]:
    """The same product in fewer probabilities: logarithms where they are known, and the rest multiplied by shape."""
    logs = [replace(potential, scaled=None) for potential in potentials if potential.log is not None]
    alike: dict[frozenset[str], list[Tensor]] = {}
    for potential in potentials:
        if potential.log is None and potential.scaled is not None:
            alike.setdefault(frozenset(potential.scaled.dims), []).append(potential.scaled)
    return [*logs, *(Potential(None, plates, multiply(tensors)) for tensors in alike.values())]


def _separator_marginal(scope: Scope, step: Step) -> list[Tensor]:
    """q(separator), if there is one. The first step has no step before it, so there those states get even odds."""
    if not step.separator:
        return []
    joint, past = scope.joint(step.separator), [name for name in step.separator if is_lagged(name)]
    if not past:
        return [joint]
    present = scope.joint(set(step.separator).difference(past))
    at_first = present.scale(1 / math.prod(scope.graph[name].states for name in past)).astype(scope.dtype)
    (is_first,) = scope.step_mask(scope.graph[past[0]], "first")
    return [lift(jnp.where, is_first, at_first, joint)]


def _marginals(step: Step, result: _Summed | Smoothed, separator: Sequence[Tensor]) -> Cliques:
    """The joint marginal of a step's variables and its separator; for a chain, also with the step before."""
    states = (*step.names, *step.separator)
    if isinstance(result, Smoothed):
        return {
            states: (multiply([*result.single, *separator]),),
            (*map(lagged, step.names), *states): (*result.double, *separator),
        }
    if not separator:
        # The product is left unbuilt: its factors may run along different axes.
        return {states: (*result.factors, *result.normaliser)}
    weight = multiply([*separator, *result.normaliser]).map(materialised)
    return {states: (multiply([*result.factors, weight]),)}
