"""A Q that is held at guesses, from which a start's parameters are fitted; and the marginals that improve a guess."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.inference import tabulated
from fedecomp.inference.block import as_block, continuous_blocks
from fedecomp.inference.blocks.descent import DescentBlock
from fedecomp.inference.e_step import statistics
from fedecomp.inference.sweep import carried, start, sweep
from fedecomp.plan import Form, Plan
from fedecomp.tensors import LOG_ZERO, Array, Tensor, multiply, plate_dims, sharing
from fedecomp.tensors.linear import MATRIX

# The sweeps after which the marginals of a factorised Q are read.
_SWEEPS = 12


class Seeds(NamedTuple):
    """Guesses for one batch.

    Attributes:
        values: By latent, the probabilities of its states, or its value. A Gaussian's is along `%0`, less its origin.
        emphasis: By the dimension of a plate or of the samples, how much each element counts in the statistics.
    """

    values: Mapping[str, Tensor]
    emphasis: Mapping[str, Tensor]


def can_be_seeded(plan: Plan, name: str) -> bool:
    """Whether Q has a way to hold this latent at a value. A registered kind of block may have none."""
    block = plan.continuous.get(name)
    return block is None or block.form is not Form.VALUES or isinstance(block, DescentBlock)


def seeded(
    network: Network, scope: Scope, seeds: Seeds, variances: Mapping[str, Array], following: Collection[str]
) -> Scope:
    """Some latents are held at their seeds. The other continuous ones are fitted to them, as are the `following`.

    `variances` gives the variance of each entry of a seeded Gaussian. Discrete latents without a seed have even odds.
    """
    if network.tabulation:
        return scope.under(tabulated.start(network.tabulation, scope, seeds.values))
    scope = start(network, scope)
    for name, seed in seeds.values.items():
        scope = scope.updated(_held_at(scope, name, seed, variances))
    for block in network.blocks:
        if any(name in following for name in block.discrete) and seeds.values.keys().isdisjoint(block.names):
            scope = scope.updated(as_block(block).update(network, scope, "log").posterior)
    for block in continuous_blocks(network.blocks):
        if seeds.values.keys().isdisjoint(block.names):
            scope = scope.updated(block.update(network, scope).posterior)
    return scope


def _held_at(scope: Scope, name: str, seed: Tensor, variances: Mapping[str, Array]) -> Posterior:
    plan = scope.plan
    if scope.graph[name].states:
        position = plan.position[name]
        return Posterior(discrete={position: {**scope.posterior.discrete[position], (name,): (seed,)}})
    if plan.is_gaussian(name):
        return Posterior({name: {"mean": seed, f"covariance with {name}": Tensor(jnp.diag(variances[name]), MATRIX)}})
    block = plan.continuous[name]
    if isinstance(block, DescentBlock):
        variable = scope.graph[name]
        return block.around(scope, seed.array([*plate_dims(variable.plates), *variable.dims]))
    return Posterior({name: {"value": seed}})


def seeded_statistics(network: Network, scope: Scope, seeds: Seeds) -> list[Tensor]:
    """A statistic for each of `network.counted`. Guesses may break a zero of the model, and do not count there."""
    weights = dict(scope.batch.weights)
    for dim, emphasis in seeds.emphasis.items():
        weights[dim] = multiply([weights[dim], emphasis]) if dim in weights else emphasis
    scope = replace(scope, batch=replace(scope.batch, weights=weights))
    found = []
    for term, counts in statistics(network, scope).items():
        is_possible = term.table(scope).array(counts.dims) > LOG_ZERO * 1e-6
        found.append(Tensor(jnp.where(is_possible, counts.data, 0), counts.dims))
    return found


def carried_from_seeds(network: Network, scope: Scope, seeds: Seeds) -> Posterior:
    """What a first E-step starts from. A conjugate latent that is held at a value gets a whole factor again."""
    for block in continuous_blocks(network.blocks):
        if block.form is Form.MOMENTS and not seeds.values.keys().isdisjoint(block.names):
            scope = scope.updated(block.update(network, scope).posterior)
    return carried(network, scope)


def pooled_marginals(network: Network, scope: Scope, plates: Mapping[str, tuple[str, ...]]) -> dict[str, Tensor]:
    """By discrete latent, the expected count of each state in each element of its `plates`, under a fresh Q."""
    scope = start(network, scope)

    def read(scope: Scope) -> dict[str, Tensor]:
        found = {}
        for name, kept in plates.items():
            shape = scope.shape([name], kept)
            counts = scope.expect(scope.outside(scope.graph[name].plates, kept), shape)
            found[name] = counts.expand(shape)
        return found

    if not network.iterative:
        return read(sweep(network, scope, "log").scope)

    @sharing()
    def again(_: Array, state: tuple[Posterior, dict[str, Tensor]]) -> tuple[Posterior, dict[str, Tensor]]:
        swept = sweep(network, scope.under(state[0]), "log").scope
        return carried(network, swept), read(swept)

    return lax.fori_loop(0, np.int32(_SWEEPS), again, (carried(network, scope), read(scope)))[1]
