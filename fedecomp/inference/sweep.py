"""Coordinate descent on the free energy: a start, and sweeps that update each block of Q in turn."""

from __future__ import annotations

from typing import NamedTuple

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.inference import tabulated
from fedecomp.inference.block import Diagnostics, Mode, as_block, continuous_blocks, merged
from fedecomp.inference.free_energy import entropy_terms
from fedecomp.inference.support import start_in_support
from fedecomp.inference.tabulated import Detail
from fedecomp.tensors import Array, Tensor


class Sweep(NamedTuple):
    """The result of a sweep.

    Attributes:
        scope: The scope under the new Q.
        energy: The blocks' own parts of F, for `free_energy`.
    """

    scope: Scope
    energy: list[Tensor]
    diagnostics: Diagnostics


def start(network: Network, scope: Scope) -> Scope:
    """Even odds, and continuous latents at their priors. It depends only on each sample and the parameters."""
    if network.tabulation:
        return scope.under(tabulated.start(network.tabulation, scope, {}))
    scope = scope.under(merged(as_block(block).start(scope) for block in network.blocks))
    if not network.iterative:
        return scope
    declared = list(scope.graph.variables)
    for block in sorted(continuous_blocks(network.blocks), key=lambda block: declared.index(block.names[0])):
        priors = [density for density in network.touching(block.names) if density.factor.variable.name in block.names]
        if priors:
            scope = scope.updated(block.at_prior(scope, priors))
    return scope.updated(start_in_support(network, scope))


def sweep(
    network: Network,
    scope: Scope,
    mode: Mode,
    heed: Array | None = None,
    closing: bool = False,
    detail: Detail = "marginals",
) -> Sweep:
    """Update every block once.

    Args:
        heed: For annealing. Discrete blocks raise what their children bring from other blocks to this power.
        closing: End with the first block again, which makes it the best given the rest.
        detail: What will be read of Q. A tabulated network computes no more; in any other the compiler drops the rest.
    """
    again = closing and len(network.blocks) > 1 and network.iterative
    if network.tabulation:
        found = tabulated.sweep(network.tabulation, scope, mode, heed, again, detail)
        return Sweep(scope.under(found.posterior), list(found.energy or ()), found.diagnostics)
    blocks = [as_block(block) for block in network.blocks]
    energy: list[Tensor] = []
    diagnostics: list[Diagnostics] = []
    if again:
        first = blocks[0].update(network, scope, mode)
        scope = scope.updated(first.posterior)
        diagnostics.append(first.diagnostics)
        blocks = [*blocks[1:], blocks[0]]
    for block in blocks:
        update = block.update(network, scope, mode, heed)
        scope = scope.updated(update.posterior)
        energy += entropy_terms(scope, block.names) if update.energy is None else update.energy
        diagnostics.append(update.diagnostics)
    return Sweep(scope, energy, Diagnostics.joined(diagnostics))


def carried(network: Network, scope: Scope) -> Posterior:
    """The part of Q that the next sweep reads before it writes."""
    if network.tabulation:
        return tabulated.carried(network.tabulation, scope)
    return merged(as_block(block).carried(network, scope) for block in network.blocks)
