"""The states of discrete latents that a fit does not use: dead ones, and duplicates.

Both are read off the sufficient statistics N and the tables T of the fit, through their named dimensions. So a saved
fit gives them without its data.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedecomp.density.monomials import Term
from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Parameters
from fedecomp.graph import Factor, Variable, with_references
from fedecomp.learning.initialise.elements import aligned
from fedecomp.tensors import LOG_ZERO, Tensor

# A state is dead if it holds less than this many elements, and less than this share of an average state's.
_DEAD_COUNT = 0.25
_DEAD_SHARE = 0.01
# Two states are duplicates if an element of one loses less than this many nats under the other's parameters.
_DIVERGENCE = 0.005
# Without statistics, if their parameters differ by less than this share of their scales.
_DIFFERENCE = 0.03


def _latents(network: Network) -> list[Variable]:
    return [one for one in network.graph.variables.values() if one.role == "latent" and one.states > 1]


def _by_state(tensor: Tensor, dim: str, dims: Sequence[str]) -> np.ndarray:
    """(states, all other entries), with those in the order of `dims`."""
    array = aligned(tensor, [dim, *(other for other in dims if other != dim)]).astype(np.float64)
    return array.reshape(len(array), -1)


def _counts(network: Network, statistics: Mapping[Term, Tensor], latent: Variable) -> np.ndarray | None:
    """Each state's expected number of elements, from the statistics of the latent's own factors or else a child's."""
    found: dict[Factor, np.ndarray] = {}
    for term, statistic in statistics.items():
        if not term.atoms and latent.name in statistic.dims:
            draws = math.prod(term.factor.batch_dims.values()) if term.factor.variable is not latent else 1
            found[term.factor] = _by_state(statistic, latent.name, statistic.dims).sum(1) / draws
    own = [factor for factor in network.graph.touching[latent.name] if factor.variable is latent]
    if all(factor in found for factor in own):
        return np.sum([found[factor] for factor in own], axis=0)
    of_children = [counts for factor, counts in found.items() if factor.step != "first"]
    return max(of_children, key=np.sum, default=None)


def dead_states(network: Network, statistics: Sequence[Tensor]) -> dict[str, list[int]]:
    """By latent that has any."""
    if not statistics:
        return {}
    by_term, found = network.unpacked(network.counted, network.as_counted(statistics)), {}
    for latent in _latents(network):
        counts = _counts(network, by_term, latent)
        if counts is not None:
            found[latent.name] = np.flatnonzero(counts < min(_DEAD_COUNT, _DEAD_SHARE * counts.mean())).tolist()
    return {name: states for name, states in found.items() if states}


def duplicate_states(
    network: Network, params: Parameters, tables: Tables, statistics: Sequence[Tensor]
) -> dict[str, list[tuple[int, ...]]]:
    """By latent that has any, the groups of living states that its children cannot tell apart."""
    table_of = network.unpacked(network.terms, tables.logs)
    statistic_of = network.unpacked(network.counted, network.as_counted(statistics))
    dead, found = dead_states(network, statistics), {}
    for latent in _latents(network):
        if all(factor.variable is latent for factor in network.graph.children(latent.name)):
            continue
        divergences, left_out = _divergences(network, table_of, statistic_of, latent)
        is_alike = divergences < _DIVERGENCE
        for factor in left_out:
            is_alike &= _have_like_parameters(network, params, factor, latent)
        groups = {state: {state} for state in range(latent.states) if state not in dead.get(latent.name, [])}
        for i, j in itertools.combinations(groups, 2):
            if is_alike[i, j]:
                joined = groups[i] | groups[j]
                groups |= dict.fromkeys(joined, joined)
        found[latent.name] = sorted({tuple(sorted(group)) for group in groups.values() if len(group) > 1})
    return {name: groups for name, groups in found.items() if groups}


def least_divergence(network: Network, tables: Tables, statistics: Sequence[Tensor], latent: Variable) -> float:
    """The `_divergences` of the latent's two nearest states. It is 0 if one is dead, or if no statistic tells."""
    if latent.name in dead_states(network, statistics):
        return 0.0
    table_of, statistic_of = network.unpacked(network.terms, tables.logs), network.unpacked(network.counted, statistics)
    found, _ = _divergences(network, table_of, statistic_of, latent)
    return float(found[np.triu_indices(latent.states, 1)].min())


def _divergences(
    network: Network, table_of: Mapping[Term, Tensor], statistic_of: Mapping[Term, Tensor], latent: Variable
) -> tuple[np.ndarray, list[Factor]]:
    """(states, states), in nats for each element; and the children that have no statistics, and are left out.

    State i's elements lose N(i) · (T(i) - T(j)) under the parameters of state j. This is the mean of both ways.
    """
    counts = _counts(network, statistic_of, latent)
    loss, left_out = np.zeros((latent.states,) * 2), []
    for factor in network.graph.children(latent.name):
        if factor.variable is latent:
            continue
        terms = [term for term in network.densities[factor].learning if term in statistic_of]
        along = [
            (term, dim) for term in terms for dim in with_references(latent.name) if dim in statistic_of[term].dims
        ]
        if counts is None or not along:
            left_out.append(factor)
            continue
        for term, dim in along:
            dims = statistic_of[term].dims
            table = _by_state(table_of[term], dim, dims).clip(LOG_ZERO * 1e-20)
            expected = _by_state(statistic_of[term], dim, dims) @ table.T
            loss += (np.diag(expected)[:, None] - expected) / np.maximum(counts, 1e-100)[:, None]
    return np.abs(loss + loss.T) / 2, left_out


def _have_like_parameters(network: Network, params: Parameters, factor: Factor, latent: Variable) -> np.ndarray:
    """(states, states), for a child without statistics. It is false unless the latent only looks parameters up."""
    is_alike = np.ones((latent.states,) * 2, bool)
    for link in factor.links:
        for reference in link.inputs.intersection(with_references(latent.name)):
            axes = [(op, axis) for op, indices in link.lookups for axis, index in indices.items() if index == reference]
            names = [link.program.inputs.get(op.inputs[0], "") for op, _ in axes]
            if not names or not all(name in params.values for name in names):
                return ~np.ones_like(is_alike)
            for name, (_, axis) in zip(names, axes, strict=True):
                value = np.moveaxis(np.asarray(params.values[name]), axis, 0).reshape(latent.states, -1)
                scale = np.moveaxis(np.asarray(params.scales[name]), axis, 0).reshape(latent.states, -1)
                if network.graph[name].support.event_dim or (value > 0).all():
                    scale = np.minimum(scale, np.abs(value).max(1, keepdims=True))
                is_alike &= (np.abs(value[:, None] - value) <= _DIFFERENCE * scale).all(-1)
    return is_alike & is_alike.T
