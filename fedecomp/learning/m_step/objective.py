"""L = E_Q[log P] as a function of some shared parameters, with Q held. It is a sum of three parts:

L = sum over terms of table(parameters) . statistic     separable factors, through the E-step's statistics
  + log prior(parameters)
  + sum over chunks of E_Q[log p(chunk | parameters)]   nonseparable factors, which need the data again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import batch_ones, expected_log_density
from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.learning.m_step.packed import declared_log_priors
from fedecomp.learning.m_step.priors import Smoothing, default_log_prior
from fedecomp.learning.m_step.update import Result, State
from fedecomp.tensors import SAMPLE, Array, Tensor, contract


def nonseparable(network: Network, names: Sequence[str]) -> list[Density]:
    """The densities of these parameters that have no sufficient statistics."""
    return [density for density in network.touching(names) if density in network.nonseparable]


def log_prior(network: Network, names: Sequence[str], smoothing: Smoothing, params: Parameters) -> jax.Array:
    """E[log prior]: the declared priors that these parameters stand in, and their default ones."""
    scope = Scope(network.plan, params)
    # A pack's leader answers for the members that are absent.
    packed = declared_log_priors(scope, network.packs, names)
    names = [name for name in names if name in params.values and name not in packed]
    priors = [density for density in network.touching(names) if density.factor.variable.shared]
    terms = [term for density in priors for term in density.terms]
    declared = sum(contract([term.table(scope), *batch_ones(term.factor)]).data for term in terms)
    default = sum(default_log_prior(scope, name, smoothing) for name in names)
    return jnp.asarray(declared + default + sum(packed.values()), np.float64)


def log_joint_of_chunk(
    network: Network, names: Sequence[str], chunk: Batch, posterior: Posterior, before: Parameters, params: Parameters
) -> Array:
    """One chunk's share of the nonseparable part. Its `posterior` was inferred under the parameters `before`."""
    scope = network.held(params, before, chunk, posterior)
    terms = [term for density in nonseparable(network, names) for term in density.learning]
    return expected_log_density(scope, terms, (), extra=scope.weights([SAMPLE])).data.astype(np.float64)


class SeparableObjective(NamedTuple):
    """The `Objective` of the first two parts, which is all of L unless the parameters have `nonseparable` densities.

    It needs no data, so a rule that is given it can be traced whole.
    """

    network: Network
    names: tuple[str, ...]
    statistics: Sequence[Tensor]
    smoothing: Smoothing

    def log_joint(self, params: Parameters) -> jax.Array:
        scope = Scope(self.network.plan, params)
        needs_data = {density.factor for density in self.network.nonseparable}
        products = [
            (term.table(scope).array(statistic.dims) * statistic.data).sum()
            for term, statistic in zip(self.network.counted, self.statistics, strict=True)
            if term.table_inputs.intersection(self.names) and term.factor not in needs_data
        ]
        return sum(products) + log_prior(self.network, self.names, self.smoothing, params)

    def measure(self, probe: Callable[..., Result], *arguments: object) -> Result:
        return probe(self.log_joint, *arguments)

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        return function(*arguments)

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        return lax.while_loop(proceed, body, state)

    def for_hessian(self) -> SeparableObjective:
        return self
