"""The E-step on one batch: update Q, and sum the sufficient statistics over its samples."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from fedecomp.density.cancellation import ResidualNetwork
from fedecomp.density.energy import statistic
from fedecomp.density.monomials import Term
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.inference.block import Diagnostics, Mode
from fedecomp.inference.free_energy import total_free_energy
from fedecomp.inference.sweep import carried, start, sweep
from fedecomp.tensors import Array, Tensor, sharing


class EStep(NamedTuple):
    """The scope under the new Q, a statistic for each of `network.counted`, and the samples' weighted F."""

    scope: Scope
    statistics: list[Tensor]
    energy: Array
    diagnostics: Diagnostics


def e_step(
    network: Network, scope: Scope, posterior: Posterior | None, mode: Mode, sweeps: Array | None = None
) -> EStep:
    """One sweep, or a number of `sweeps`, from what the last E-step `carried`. An exact Q carries nothing."""
    scope = start(network, scope) if posterior is None else scope.under(posterior)
    earlier = Diagnostics()
    if sweeps is not None:
        scope, earlier = _repeat(network, scope, mode, sweeps - 1)
    swept = sweep(network, scope, mode)
    found = statistics(network, swept.scope)
    energy = total_free_energy(network, swept.scope, swept.energy, found)
    return EStep(swept.scope, list(found.values()), energy, Diagnostics.joined([earlier, swept.diagnostics]))


def statistics(network: Network, scope: Scope) -> dict[Term, Tensor]:
    packed = {}
    if network.tabulation:
        packed = dict(zip((pack.term for pack in network.packs), network.tabulation.statistics(scope), strict=True))
    return {term: packed.get(term) or statistic(scope, term, term.table(scope)) for term in network.counted}


def _repeat(network: Network, scope: Scope, mode: Mode, count: Array) -> tuple[Scope, Diagnostics]:
    """The scope under what `count` sweeps carry forward."""
    if isinstance(network, ResidualNetwork):
        # The loop carries square roots, which a Q from expanded squares lacks.
        scope = sweep(network, scope, mode).scope

    @sharing()
    def again(_: Array, state: tuple[Posterior, Array]) -> tuple[Posterior, Array]:
        posterior, in_range = state
        swept = sweep(network, scope.under(posterior), mode)
        return carried(network, swept.scope), in_range & swept.diagnostics.in_range

    posterior, in_range = lax.fori_loop(0, count, again, (carried(network, scope), jnp.bool(True)))
    return scope.under(posterior), Diagnostics(checks=(in_range,))
