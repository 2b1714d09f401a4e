"""Estimates of work and memory in *cells*: the numbers that a sweep computes and holds at once."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from fedecomp.data import Dataset
from fedecomp.density.network import Network
from fedecomp.execution.cache import cached
from fedecomp.graph import Factor, current

# The most cells that one sample may need.
LARGEST_SAMPLE = 2**29
# A chain's transitions are matrix products, which get through this many cells in the time of one other.
_MATRIX_SPEEDUP = 8
# The cells for each category of a bag whose counts are laid out over all categories.
_DENSE_BAG = 3

Plates = tuple[str, ...]


@cached
def element_cells(network: Network, dense: bool, gaps: bool) -> Mapping[Plates, float]:
    """By the plates that variables stand in, roughly the cells for each element. See `Bucket` for the two flags."""
    graph = network.graph
    cells: dict[Plates, float] = defaultdict(int, {(): 1})

    def states(names: tuple[str, ...]) -> int:
        return math.prod(graph[name].states for name in names)

    for block in network.blocks:
        for step in block.steps:
            table = states(step.names + step.separator)
            if len(step.names) > 1:
                # A chain over several variables also holds their joint transition.
                table *= states(step.names)
            cells[graph[step.names[0]].plates] += table
        for inner in block.continuous:
            cells[graph[inner.names[0]].plates] += states(inner.given) * inner.cells(graph)
    for factor in network.densities:
        if own := _factor_cells(network, factor, gaps):
            cells[factor.variable.plates] += own
    if dense:
        cells |= {variable.plates: _DENSE_BAG for variable in graph.variables.values() if variable.counts}
    return dict(cells)


def _factor_cells(network: Network, factor: Factor, gaps: bool) -> float:
    """What a factor needs for each element, beyond the blocks of Q that it touches."""
    plan, variable = network.plan, factor.variable
    nodes = math.prod(plan.continuous[name].nodes for name in map(current, factor.scope) if name in plan.continuous)
    if not variable.shared and (network.densities[factor] in network.nonseparable or nodes > 1):
        # Its whole table is evaluated, at every node of the quadrature.
        return plan.cells(factor) * nodes
    if not variable.is_data:
        return 0
    if not (factor.gaussian and factor.event_dims):
        # The values and their squares.
        return 2 * variable.size
    if gaps and variable.name in network.gapped_vectors:
        # A matrix is inverted for each state.
        return 4 * plan.cells(factor) * variable.shape[-1]
    # Half of the vector's outer product.
    return variable.size * variable.shape[-1] / 2


def sweep_cost(network: Network, data: Dataset) -> float:
    """Roughly the cells that one sweep over all samples computes."""
    graph = network.graph
    cells = Counter(element_cells(network, False, False))
    for block in network.blocks:
        for step in block.steps:
            if step.chain:
                cells[graph[step.names[0]].plates] += step.cost // _MATRIX_SPEEDUP

    def elements(plates: Plates) -> float:
        each = math.prod(graph.capacities.get(plate) or data.lengths[plate].astype(float) for plate in plates)
        return float(np.sum(each) if np.ndim(each) else each * len(data))

    return sum(count * elements(plates) for plates, count in cells.items())
