"""A discrete chain with a factor for each step."""

from __future__ import annotations

from typing import Self

import jax.numpy as jnp
import numpy as np

from fedecomp.density.energy import potentials
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm, Posterior
from fedecomp.graph import Graph, Variable, lagged
from fedecomp.inference.block import BlockUpdate, Mode
from fedecomp.inference.blocks.discrete import DiscreteBlock, tempered
from fedecomp.inference.log_recursions import normalise
from fedecomp.plan import Request, Step
from fedecomp.tensors import Array, Tensor, add, lift, safe_log


class AlternatingBlock(DiscreteBlock):
    """Given the odd steps the even ones are independent, and the other way round. So each half is updated at once."""

    def __init__(self, variable: Variable) -> None:
        super().__init__([variable.name])
        self.variable = variable
        self.steps = (Step(self.names, (), False, variable.states**2),)

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        """`ExactBlock` has taken the discrete variables that are no chains."""
        variable = request.graph[request.names[0]]
        return cls(variable) if request.word == "own" and variable.states else None

    def describe(self, graph: Graph, name: str) -> str:
        return "enumeration, odd and even steps in turn"

    def update(self, network: Network, scope: Scope, mode: Mode, heed: Array | None = None) -> BlockUpdate:
        time = self.variable.time
        for parity in (0, 1):
            log = self._log_potential(network, scope, heed)
            best = Tensor(normalise(log.data, 0, mode == "max")[0], log.dims)
            has_turn = Tensor(np.arange(scope.sizes[time]) % 2 == parity, (time,))
            posterior = self.holding(scope, {self.names: (lift(jnp.where, has_turn, best, scope.joint(self.names)),)})
            scope = scope.updated(posterior)
        return BlockUpdate(posterior)

    def _log_potential(self, network: Network, scope: Scope, heed: Array | None) -> Tensor:
        """(states, plates..., samples): E[log P] as a function of one step's state, with its neighbours averaged."""
        name, found = self.variable.name, []
        for density in network.touching(self.names):
            own = [p for step in (name, lagged(name)) for p in potentials(scope, density, {step}, (), False)]
            found += tempered(own, heed) if heed is not None and density in network.from_below(self) else own
        logs = [*(potential.as_log() for potential in found), scope.evidence(name).map(safe_log)]
        return add(logs).expand(scope.shape(self.names, self.variable.plates))

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        return [LogTerm(scope.joint([name]).map(safe_log))]

    def carried(self, network: Network, scope: Scope) -> Posterior:
        return self.joints(scope, [self.names])
