"""One exact factor over discrete variables, and over continuous ones that have a closed form given them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

from fedecomp.density.energy import without_lag
from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm, Posterior, Potential
from fedecomp.errors import LimitError
from fedecomp.graph import Graph, current
from fedecomp.inference.block import BlockUpdate, Diagnostics, Mode, continuous_blocks, merged
from fedecomp.inference.blocks.discrete import DiscreteBlock, tempered
from fedecomp.inference.elimination import Elimination
from fedecomp.plan import BlockPlan, Request, Step, eliminate, settle_lag
from fedecomp.plan.neighbours import components, factors_of, few, is_temporal, members
from fedecomp.tensors import Array, Tensor, is_axis, safe_log

MAX_TABLE = 2**24


class ExactBlock(DiscreteBlock):
    """q(states) q(continuous | states). The states are summed out by variable elimination, along chains too."""

    iterative = False

    def __init__(self, steps: Sequence[Step], continuous: Sequence[BlockPlan], point: bool) -> None:
        super().__init__((), point)
        self.steps, self.continuous = tuple(steps), tuple(continuous)
        self.names = (*self.discrete, *(name for block in continuous for name in block.names))

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        graph, word = request.graph, request.word
        discrete = {name for name in request.names if graph[name].states}
        groups = components(graph, set(request.names) - discrete)
        if word == "joint":
            wanted = bool(discrete) or len(groups) != 1
        else:
            wanted = bool(discrete) and (word == "point" or (word == "own" and not is_temporal(graph, discrete)))
        if not wanted:
            return None
        continuous = [request.block(group, "joint", discrete) for group in groups]
        scopes = [members(factor, discrete) for factor in factors_of(graph, discrete)]
        steps = eliminate(graph, graph.ordered(discrete), [*scopes, *(block.given for block in continuous)])
        if (largest := max((step.cost for step in steps), default=0)) > MAX_TABLE:
            raise LimitError(
                f"An exact factor over {few(request.names)} needs a table of {largest:,} cells for each element; the "
                f"limit is {MAX_TABLE:,}."
            )
        return cls(steps, continuous, word == "point")

    def describe(self, graph: Graph, name: str) -> str:
        if any(step.chain and name in step.names for step in self.steps):
            return "Viterbi" if self.point else "forward-backward"
        return "enumeration"

    def over_hidden(self, hidden: Collection[str]) -> ExactBlock:
        def kept(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(name for name in names if current(name) in hidden)

        steps = [replace(step, names=kept(step.names), separator=kept(step.separator)) for step in self.steps]
        return ExactBlock([step for step in steps if step.names], self.continuous, self.point)

    def start(self, scope: Scope) -> Posterior:
        return super().start(scope) | merged(block.start(scope) for block in continuous_blocks([self]))

    def update(self, network: Network, scope: Scope, mode: Mode, heed: Array | None = None) -> BlockUpdate:
        """First q(continuous | states), which does not depend on q(states). With it summed out, the states follow."""
        updates = []
        for block in continuous_blocks([self]):
            updates.append(block.update(network, scope))
            scope = scope.updated(updates[-1].posterior)
        if self.steps:
            updates.append(self._update_states(network, scope, "max" if self.point else mode, heed))
        diagnostics = Diagnostics.joined(update.diagnostics for update in updates)
        return BlockUpdate(merged(update.posterior for update in updates), diagnostics, updates[-1].energy)

    def _update_states(self, network: Network, scope: Scope, mode: Mode, heed: Array | None) -> BlockUpdate:
        graph = scope.graph
        by_density = {density: network.potentials(scope, self, density) for density in network.touching(self.names)}
        if heed is not None:
            by_density |= {density: tempered(by_density[density], heed) for density in network.from_below(self)}
        potentials = [potential for group in by_density.values() for potential in group]
        observed = [name for name in self.discrete if graph[name].is_data]
        potentials += [Potential(None, graph[name].plates, scope.evidence(name)) for name in observed]

        elimination = Elimination(scope, potentials, mode)
        for block in continuous_blocks([self]):
            for name in block.names:
                for entropy in _entropies(scope, block.log_q(scope, name)):
                    elimination.send(entropy, graph[name].plates)
        result = elimination.run(self.steps)

        incoming = _expected_incoming(scope.updated(result.posterior), by_density, network.internal[self])
        return BlockUpdate(result.posterior, result.diagnostics, [result.log_z.scale(-1), *incoming])

    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        if scope.posterior.packed is None:
            return scope.posterior.conditionals[name].log()
        (step,) = (step for step in self.steps if name in step.names)
        joint = scope.joint([*filter(scope.is_hidden, step.separator), name])
        return [LogTerm(joint.map(safe_log)), LogTerm(joint.sum([name]).map(safe_log).scale(-1))]

    def carried(self, network: Network, scope: Scope) -> Posterior:
        """The first block is updated before anything reads its states, so they are never stored."""
        inner = merged(block.carried(network, scope) for block in continuous_blocks([self]))
        if self is network.blocks[0]:
            return inner
        return inner | self.joints(scope, self._read_by_others(network))

    def _read_by_others(self, network: Network) -> set[tuple[str, ...]]:
        """The sets of its states that other blocks average over."""
        graph, sets = network.graph, set()
        for density in set(network.touching(self.names)).intersection(network.external):
            touched = [block for block in self.continuous if density in network.touching(block.names)]
            names = [*density.factor.scope, *(name for block in touched for name in block.given)]
            states = {name for name in names if current(name) in self.discrete}
            moved = settle_lag(graph, states)
            sets.add(graph.ordered(moved.get(name, name) for name in states))
        return sets - {()}


def _entropies(scope: Scope, log_q: Sequence[LogTerm]) -> list[Tensor]:
    """The entropy of q(continuous | states), as log potentials over those states."""
    entropies = [term.log.sum(filter(is_axis, term.log.dims)).scale(-1).astype(scope.dtype) for term in log_q]
    return [part for entropy in entropies for part in without_lag(scope, entropy)]


def _expected_incoming(
    scope: Scope, by_density: dict[Density, list[Potential]], internal: Collection[Density]
) -> list[Tensor]:
    """Each sample's E[log potential], for the potentials that come from densities shared with other blocks."""
    found = []
    for density, potentials in by_density.items():
        if density in internal:
            continue
        for potential in potentials:
            masks = scope.step_mask(density.factor.variable, "rest" if potential.pair else "")
            found.append(scope.expect([potential.as_log(), *masks, *scope.outside(potential.plates, ())]))
    return found
