"""Which elements of a regression's parameters interact: those that stand in the same Gaussian draw.

A mean is affine in each parameter, so its Jacobian J tells which elements each entry reads. J is too large to build.
Instead the elements are put into numbered groups, and J is applied to random weights w and to w * number. The quotient
is a whole number just where an entry reads a single group. The groups tried are the single elements, and then the
slices along each axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedecomp.density.monomials import Atom, Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.execution.kernels import parameter_jit
from fedecomp.learning.m_step.updates import with_values
from fedecomp.tensors import is_axis


class _Use(NamedTuple):
    """One parameter in one part of a Gaussian's mean."""

    density: Density
    name: str
    atom: Atom


class _Reach(NamedTuple):
    """`groups` numbers each element's group from 1. `read` (draws, entries) holds each entry's group, or 0 for none."""

    groups: np.ndarray
    read: np.ndarray


def _groupings(shape: tuple[int, ...]) -> np.ndarray:
    """(1 + axes, *shape), the finest first."""
    by_axis = np.indices(shape)[np.argsort(shape, kind="stable")[::-1]]
    return 1 + np.concatenate([np.arange(math.prod(shape)).reshape(1, *shape), by_axis])


def _jacobian_products(scope: Scope, use: _Use, directions: Array) -> Array:
    """(directions, draws, entries)."""
    tables = [part(scope) for part in use.density.means if not part.local]
    draws = {dim: size for table in tables for dim, size in table.sizes.items() if not is_axis(dim)}
    draws |= use.density.factor.batch_dims

    def entries(value: Array) -> Array:
        tensor = use.atom(scope.with_params(with_values(scope.params, {use.name: value})))
        return tensor.expand(draws | tensor.sizes).data.reshape(math.prod(draws.values()), -1)

    return jax.vmap(lambda direction: jax.jvp(entries, (scope.params.values[use.name],), (direction,))[1])(directions)


def _reach(groupings: np.ndarray, products: np.ndarray) -> _Reach | None:
    """By the first grouping in which no entry reads several groups."""
    plain, *numbered = products
    for groups, product in zip(groupings, numbered, strict=True):
        read = np.rint(product / np.where(plain == 0, 1, plain))
        if np.allclose(product, plain * read, rtol=1e-13, atol=0):
            return _Reach(groups.ravel(), read.astype(int))
    return None


def _reaches(network: Network, uses: Sequence[_Use]) -> dict[_Use, _Reach | None]:
    """None where it cannot be told, as when a part depends on the data."""
    graph, rng = network.graph, np.random.default_rng(0)
    probed = [use for use in uses if not use.atom.local]
    values = {name: rng.uniform(0.5, 1, v.shape) for name, v in graph.variables.items() if v.shared}
    groupings, directions = {}, {}
    for name in dict.fromkeys(use.name for use in probed):
        # Whole weights keep a difference of two elements exact.
        weights = rng.integers(2**27, 2**28, graph[name].shape).astype(np.float64)
        groupings[name] = _groupings(graph[name].shape)
        directions[name] = np.concatenate([weights[None], weights * groupings[name]])

    def probe(values: dict[str, Array], directions: dict[str, Array]) -> list[Array]:
        zeros = {name: np.zeros(variable.shape) for name, variable in graph.variables.items()}
        scope = Scope(network.plan, Parameters(values, {}, {}, zeros, zeros))
        return [_jacobian_products(scope, use, directions[use.name]) for use in probed]

    products = parameter_jit(network.plan, probe)(values, directions)
    found = {use: _reach(groupings[use.name], np.asarray(x)) for use, x in zip(probed, products, strict=True)}
    return dict.fromkeys(uses) | found


def _components(network: Network, names: Sequence[str]) -> np.ndarray:
    """A label for each element of the parameters, laid end to end, from a graph of elements, groups and draws."""
    densities, count = network.touching(names), 0

    def new_nodes(number: int) -> np.ndarray:
        nonlocal count
        count += number
        return np.arange(count - number, count)

    elements = {name: new_nodes(network.graph[name].size) for name in names}
    total, edges = count, [np.zeros((2, 0), int)]
    uses = [_Use(d, name, atom) for d in densities for atom in d.means for name in names if name in atom.inputs]
    reaches = _reaches(network, uses)
    for density in densities:
        own = [use for use in uses if use.density is density]
        known = [(use.name, reach) for use in own if (reach := reaches[use])]
        if len(known) < len(own):
            hub = new_nodes(1)
            edges += [np.stack(np.broadcast_arrays(hub, elements[use.name])) for use in own]
            continue
        draws = new_nodes(max((len(reach.read) for _, reach in known), default=0))
        for name, reach in known:
            groups = new_nodes(reach.groups.max() + 1)
            draw, entry = np.nonzero(reach.read)
            edges.append(np.stack([groups[reach.groups], elements[name]]))
            edges.append(np.stack([draws[draw], groups[reach.read[draw, entry]]]))
    pairs = np.concatenate(edges, 1)
    adjacency = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    return connected_components(adjacency, directed=False)[1][:total]


def find_blocks(network: Network, names: Sequence[str]) -> np.ndarray:
    """(blocks, width) positions in the parameters laid end to end.

    Masked elements are left out, and padding holds the count of all elements.
    """
    labels, variables = _components(network, names), [network.graph[name] for name in names]
    free = np.flatnonzero(np.concatenate([np.ones(v.size) if v.mask is None else v.mask.ravel() for v in variables]))
    block = np.unique(labels[free], return_inverse=True)[1]
    order, counts = np.argsort(block, kind="stable"), np.bincount(block, minlength=1)
    members = np.full((len(counts), max(1, counts.max())), len(labels))
    members[block[order], np.arange(len(free)) - np.repeat(np.cumsum(counts) - counts, counts)] = free[order]
    return members
