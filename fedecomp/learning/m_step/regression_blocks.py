"""Which elements of a regression's parameters interact: those that stand in the same Gaussian draw.

A mean is affine in each parameter, so its Jacobian J tells which elements each entry of the mean reads. J is too large
to build. Instead the elements are put into numbered groups, and J is applied to random weights w and to w * number.
The quotient

    J(w * number) / Jw

is a whole number just where an entry reads a single group, and is then that group's number. The groups tried are the
single elements, and then the slices along each axis. The blocks are the connected components of the graph that joins
each element to its group, and each group to the draws that read it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedecomp.density.monomials import Atom, Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.update import with_values
from fedecomp.tensors import Array, is_axis

_Probe = Callable[..., list[jax.Array]]
Jit = Callable[[_Probe], _Probe]


def uncompiled(function: _Probe) -> _Probe:
    return function


class _Use(NamedTuple):
    """One parameter in one part of a Gaussian's mean."""

    density: Density
    name: str
    atom: Atom


class _Reach(NamedTuple):
    """What one use reads.

    Attributes:
        groups: (elements,) the number of each element's group, from 1.
        read: (draws, entries) the group that each entry of the mean reads, or 0 for none.
    """

    groups: np.ndarray
    read: np.ndarray


def find_blocks(network: Network, names: Sequence[str], jit: Jit = uncompiled) -> np.ndarray:
    """(blocks, width) positions in the parameters laid end to end.

    Masked elements are left out. Narrower blocks are padded with the number of all elements.
    """
    labels = _label_elements(network, names, jit)
    variables = [network.graph[name] for name in names]
    is_free = np.concatenate([np.ones(v.size) if v.mask is None else v.mask.ravel() for v in variables])
    free = np.flatnonzero(is_free)
    _, block = np.unique(labels[free], return_inverse=True)
    widths = np.bincount(block, minlength=1)
    order = np.argsort(block, kind="stable")
    column = np.arange(len(free)) - np.repeat(np.cumsum(widths) - widths, widths)
    members = np.full((len(widths), max(1, widths.max())), len(labels))
    members[block[order], column] = free[order]
    return members


class _Connections:
    """An undirected graph that grows by arrays of nodes and edges."""

    def __init__(self) -> None:
        self.size = 0
        self.edges = [np.zeros((2, 0), int)]

    def add_nodes(self, count: int) -> np.ndarray:
        self.size += count
        return np.arange(self.size - count, self.size)

    def join(self, first: np.ndarray, second: np.ndarray) -> None:
        self.edges.append(np.stack(np.broadcast_arrays(first, second)))

    def components(self) -> np.ndarray:
        """A label for each node."""
        first, second = np.concatenate(self.edges, 1)
        adjacency = coo_array((np.ones(len(first)), (first, second)), (self.size, self.size))
        return connected_components(adjacency, directed=False)[1]


def _label_elements(network: Network, names: Sequence[str], jit: Jit) -> np.ndarray:
    """A label for each element of the parameters laid end to end, which is the same for those that interact."""
    connections = _Connections()
    elements = {name: connections.add_nodes(network.graph[name].size) for name in names}
    element_count = connections.size
    uses = {
        density: [_Use(density, name, atom) for atom in density.means for name in names if name in atom.inputs]
        for density in network.touching(names)
    }
    reaches = _reaches(network, [use for own in uses.values() for use in own if not use.atom.local], jit)
    for own in uses.values():
        if not all(use in reaches for use in own):
            # What this mean reads is not known, so all of its parameters' elements may interact.
            hub = connections.add_nodes(1)
            for use in own:
                connections.join(hub, elements[use.name])
            continue
        draws = connections.add_nodes(max((len(reaches[use].read) for use in own), default=0))
        for use in own:
            reach = reaches[use]
            groups = connections.add_nodes(reach.groups.max() + 1)
            draw, entry = np.nonzero(reach.read)
            connections.join(groups[reach.groups], elements[use.name])
            connections.join(draws[draw], groups[reach.read[draw, entry]])
    return connections.components()[:element_count]


def _reaches(network: Network, uses: Sequence[_Use], jit: Jit) -> dict[_Use, _Reach]:
    """What each use reads. One that reads several groups of every grouping is left out."""
    graph, rng = network.graph, np.random.default_rng(0)
    values = {name: rng.uniform(0.5, 1, v.shape) for name, v in graph.variables.items() if v.shared}
    groupings, directions = {}, {}
    for name in dict.fromkeys(use.name for use in uses):
        # Whole weights keep a difference of two elements exact.
        weights = rng.integers(2**27, 2**28, graph[name].shape).astype(np.float64)
        groupings[name] = _groupings(graph[name].shape)
        directions[name] = np.concatenate([weights[None], weights * groupings[name]])

    def probe(values: dict[str, jax.Array], directions: dict[str, jax.Array]) -> list[jax.Array]:
        zeros = {name: np.zeros(variable.shape) for name, variable in graph.variables.items()}
        scope = Scope(network.plan, Parameters(dict(values), {}, {}, dict(zeros), dict(zeros)))
        return [_jacobian_products(scope, use, directions[use.name]) for use in uses]

    reaches = {}
    for use, products in zip(uses, jit(probe)(values, directions), strict=True):
        if reach := _finest_reach(groupings[use.name], np.asarray(products)):
            reaches[use] = reach
    return reaches


def _groupings(shape: tuple[int, ...]) -> np.ndarray:
    """(1 + axes, *shape) group numbers: by single elements, and then by slices of each axis, the longest first."""
    by_element = np.arange(math.prod(shape)).reshape(1, *shape)
    by_axis = np.indices(shape)[np.argsort(shape, kind="stable")[::-1]]
    return 1 + np.concatenate([by_element, by_axis])


def _jacobian_products(scope: Scope, use: _Use, directions: jax.Array) -> jax.Array:
    """J times each direction, as (directions, draws, entries)."""
    tables = [part(scope) for part in use.density.means if not part.local]
    draws = {dim: size for table in tables for dim, size in table.sizes.items() if not is_axis(dim)}
    draws |= use.density.factor.batch_dims

    def entries(value: jax.Array) -> Array:
        tensor = use.atom(scope.with_params(with_values(scope.params, {use.name: value})))
        return tensor.expand(draws | tensor.sizes).data.reshape(math.prod(draws.values()), -1)

    def product(direction: jax.Array) -> jax.Array:
        return jax.jvp(entries, (scope.params.values[use.name],), (direction,))[1]

    return jax.vmap(product)(directions)


def _finest_reach(groupings: np.ndarray, products: np.ndarray) -> _Reach | None:
    """By the first grouping in which no entry reads several groups. `products` is Jw, and then each J(w * number)."""
    plain, *numbered = products
    for groups, product in zip(groupings, numbered, strict=True):
        read = np.rint(product / np.where(plain == 0, 1, plain))
        if np.allclose(product, plain * read, rtol=1e-13, atol=0):
            return _Reach(groups.ravel(), read.astype(int))
    return None
