"""Inference as a pure function: from a network, parameters and a batch of new samples to their Q."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.inference.block import Mode
from fedecomp.inference.free_energy import free_energy
from fedecomp.inference.sweep import Sweep, carried, start, sweep
from fedecomp.inference.tabulated import Detail
from fedecomp.tensors import SAMPLE, Array, Tensor, sharing

# In the first sweeps from a sample's second start, how much its discrete blocks heed their children in other blocks.
_ANNEALING = np.array([1e-6, 0.01, 0.1, 1, 1])
# The second start has to win by this many tolerances, or else both have only found the same optimum.
_CLEAR_GAIN = 1e4


@dataclass(frozen=True)
class Accuracy:
    """Inference ends after `sweeps`, or when one gains less than `tolerance` for each of the sample's elements.

    With two `starts`, a factorised Q is also sought by annealing; see `converge`.
    """

    sweeps: int = 200
    tolerance: float = 1e-8
    starts: int = 2


class Converged(NamedTuple):
    """What each sample carries into its last sweep, and whether scaled probabilities stayed in range on the way."""

    posterior: Posterior
    in_range: Array


class _Descent(NamedTuple):
    """The state of a loop of sweeps. `energy` and `active` have an entry for each sample."""

    sweeps: Array
    posterior: Posterior
    energy: Array
    active: Array
    in_range: Array


def infer(
    network: Network,
    params: Parameters,
    batch: Batch,
    accuracy: Accuracy,
    elements: Array | float = 1,
    tables: Tables | None = None,
) -> Posterior:
    """Q for each sample of the batch. `jax.grad` can differentiate it in the parameters.

    It works on logarithms, so there is nothing to check afterwards. `elements` is each sample's number of elements,
    by which the tolerance is multiplied. Batches can share `network.tables(params)`.
    """
    scope = network.scope(params, tables or network.tables(params), batch)
    posterior = None
    if network.iterative:
        tolerance = accuracy.tolerance * elements
        posterior = converge(network, scope, "log", accuracy.sweeps, tolerance, accuracy.starts, True).posterior
    return finish(network, scope, posterior, "log").scope.posterior


def finish(
    network: Network, scope: Scope, posterior: Posterior | None, mode: Mode, detail: Detail = "entropies"
) -> Sweep:
    """The last sweep, which gives all of Q. Where one sweep is enough, there is no `posterior` to begin from."""
    scope = start(network, scope) if posterior is None else scope.under(posterior)
    return sweep(network, scope, mode, closing=True, detail=detail)


def converge(
    network: Network,
    scope: Scope,
    mode: Mode,
    sweeps: Array | int,
    tolerance: Array | float,
    starts: Array | int,
    differentiable: bool = False,
) -> Converged:
    """All sweeps but the last.

    A sample is frozen once a sweep gains less than its `tolerance`, and so depends on no other. From even odds, a
    narrow state can capture the other blocks for good. So there is a second start, which anneals the discrete blocks
    from their priors. A sample goes on with it if it then has a lower free energy than the first ended with.

    If it is to be `differentiable`, `sweeps` and `starts` must be plain integers.
    """
    scope, samples = start(network, scope), scope.sizes[SAMPLE]
    anneals = any(map(network.from_below, network.blocks))
    first = _Descent(
        jnp.int32(0), carried(network, scope), jnp.full(samples, np.inf), jnp.ones(samples, bool), jnp.bool(True)
    )

    def descend(attempt: Array | int, best: _Descent) -> _Descent:
        def wins(energy: Array) -> Array:
            return (attempt == 0) | (energy < best.energy - _CLEAR_GAIN * tolerance)

        @sharing()
        def again(state: _Descent) -> _Descent:
            annealing = (attempt > 0) & (state.sweeps < len(_ANNEALING))
            heed = jnp.where(annealing, jnp.asarray(_ANNEALING)[state.sweeps], 1) if anneals else None
            swept = sweep(network, scope.under(state.posterior), mode, heed)
            energy = lax.stop_gradient(free_energy(network, swept.scope, swept.energy))
            goes_on = annealing | ((state.energy - energy > tolerance) & wins(energy))
            return _Descent(
                sweeps=state.sweeps + 1,
                posterior=_where(state.active, carried(network, swept.scope), state.posterior),
                energy=jnp.where(state.active, energy, state.energy),
                active=state.active & goes_on,
                in_range=state.in_range & swept.diagnostics.in_range,
            )

        def unfinished(state: _Descent) -> Array:
            return (state.sweeps < sweeps - 1) & state.active.any()

        if differentiable:
            end = _bounded_while_loop(unfinished, again, first, int(sweeps) - 1)
        else:
            end = lax.while_loop(unfinished, again, first)
        posterior = _where(jnp.broadcast_to(wins(end.energy), samples), end.posterior, best.posterior)
        return end._replace(posterior=posterior, in_range=end.in_range & best.in_range)

    end = lax.fori_loop(0, starts, descend, first) if anneals else descend(0, first)
    return Converged(end.posterior, end.in_range)


def _where(samples: Array, chosen: Posterior, other: Posterior) -> Posterior:
    def choose(new: Tensor, old: Tensor) -> Tensor:
        return Tensor(jnp.where(Tensor(samples, (SAMPLE,)).array(new.dims), new.data, old.data), new.dims)

    return jax.tree.map(choose, chosen, other, is_leaf=lambda node: isinstance(node, Tensor))


def _bounded_while_loop(
    condition: Callable[[_Descent], Array], body: Callable[[_Descent], _Descent], state: _Descent, most: int
) -> _Descent:
    """`lax.while_loop` of at most `most` turns, in a form that has a gradient. That stores only each turn's state."""

    @jax.checkpoint
    def turn(state: _Descent, _: None) -> tuple[_Descent, None]:
        return lax.cond(condition(state), body, lambda unchanged: unchanged, state), None

    return lax.scan(turn, state, length=most)[0]
