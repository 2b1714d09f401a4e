"""Posteriors in the shapes of the user's data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.sparse import issparse

from fedecomp.api.results import ask, query_network
from fedecomp.api.state import FitState
from fedecomp.data import Dataset, is_named
from fedecomp.density.network import Network
from fedecomp.errors import DeclarationError
from fedecomp.execution.queries import MostProbable, end_to_end
from fedecomp.graph import Graph, Variable
from fedecomp.plan import Plan
from fedecomp.terms.posteriors import Marginals, as_distribution


def marginals(state: FitState, X: Any, variables: Sequence[str] | None, form: str) -> dict[str, Any]:
    """Each variable as one array, or as a list with an array for each sample where lengths differ.

    `form` is "means", "states" or "parameters", as in `Marginals`. The last gives distributions in place of arrays.
    """
    plan, data = state.schema.plan, state.schema.encode(X).untrimmed()
    graph, names = plan.graph, _chosen(plan, data, variables, form)
    only_latents = variables is not None and not any(graph.declared[name].is_data for name in names)
    wanted = tuple(names) if only_latents else _with_hidden_data(query_network([state], data), names)

    # Counts are answered for every category if they came as an array, and for each non-zero if they came sparse.
    bags = _bags_around(graph, names)
    dense = not any(_came_sparse(X, bag) for bag in bags) if bags else None
    categories = {bag.plates[-1]: bag.states for bag in bags if dense}
    collectors = {name: _Collector(_lengths(data, graph.declared[name], categories)) for name in names}

    def receive(_: int, samples: np.ndarray, energy: np.ndarray, read: dict[str, tuple[np.ndarray, ...]]) -> None:
        for name, collector in collectors.items():
            collector.add(samples, read[name])

    if form == "states":
        ask([state], data, MostProbable(Marginals(wanted, form)), receive, None, dense=dense)
    else:
        ask([state], data, Marginals(wanted, form), receive, end_to_end, dense=dense)
    return {name: _for_user(plan, graph.declared[name], collectors[name], form) for name in names}


class _Collector:
    """Gathers one variable's arrays, which several threads deliver for some samples at a time, and cuts off padding.

    A marginal has one array, or several if it is the parameters of a distribution.

    Attributes:
        lengths: (samples, plates).
        is_even: Whether all samples have the same lengths.
        whole: If so, by position among the marginal's arrays, (samples, plates..., own axes...).
        by_sample: If not, each sample's arrays.
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.is_even = bool((lengths == lengths[0]).all())
        self.whole: dict[int, np.ndarray] = {}
        self.by_sample: dict[int, list[np.ndarray]] = {}

    def add(self, samples: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        if not self.is_even:
            for row, sample in enumerate(samples.tolist()):
                inside = tuple(map(slice, self.lengths[sample]))
                self.by_sample[sample] = [array[row][inside].copy() for array in arrays]
            return
        for position, array in enumerate(arrays):
            unpadded = array[:, *map(slice, self.lengths[0])]
            room = np.empty((len(self.lengths), *unpadded.shape[1:]), array.dtype)
            # `setdefault` is atomic, so all threads write to one array.
            self.whole.setdefault(position, room)[samples] = unpadded


def _for_user(plan: Plan, variable: Variable, collector: _Collector, form: str) -> Any:
    def converted(arrays: Sequence[np.ndarray], leading_axes: int) -> np.ndarray | dist.Distribution:
        return as_distribution(plan, variable, tuple(arrays), leading_axes) if form == "parameters" else arrays[0]

    plates = len(variable.plates)
    if collector.is_even:
        return converted([collector.whole[position] for position in sorted(collector.whole)], 1 + plates)
    return [converted(collector.by_sample[sample], plates) for sample in range(len(collector.lengths))]


def _chosen(plan: Plan, data: Dataset, variables: Sequence[str] | None, form: str) -> list[str]:
    """The variables that are asked for: by default the latents, and the observed ones that have gaps."""
    covered = [
        name
        for name, variable in plan.graph.declared.items()
        if variable.copies()[0].name in plan.block_of and (variable.states or form != "states")
    ]
    if variables is None:
        return [name for name in covered if name not in data.missing or data.missing[name]]
    unknown = [name for name in variables if name not in covered]
    if unknown:
        raise DeclarationError(f"variables names {unknown[0]!r}, which Q does not cover. It covers {covered}.")
    return list(variables)


def _with_hidden_data(network: Network, names: Sequence[str]) -> tuple[str, ...]:
    """These, and all observed variables that the network hides, so that the code does not depend on which have gaps."""
    return tuple(
        name
        for name, variable in network.graph.declared.items()
        if name in names or (variable.is_data and variable.states and name in network.hidden)
    )


def _bags_around(graph: Graph, names: Sequence[str]) -> list[Variable]:
    """The inputs of counts in whose plate one of these variables stands."""
    plates = {plate for name in names for plate in graph.declared[name].plates}
    return [variable for variable in graph.declared.values() if variable.counts and variable.plates[-1] in plates]


def _came_sparse(X: Any, bag: Variable) -> bool:
    counts = X.get(bag.name) if is_named(X) else X
    return issparse(counts) or (isinstance(counts, list) and issparse(counts[0]))


def _lengths(data: Dataset, variable: Variable, categories: Mapping[str, int]) -> np.ndarray:
    """(samples, plates): the lengths of a variable's plates. A plate in `categories` has that length in all samples."""
    lengths = np.empty((len(data), len(variable.plates)), int)
    for column, plate in enumerate(variable.plates):
        lengths[:, column] = categories[plate] if plate in categories else data.lengths[plate]
    return lengths


def parameter_posteriors(state: FitState) -> dict[str, dist.Distribution]:
    """By parameter. A regression's posterior is given by its marginals over each parameter's last axis."""
    plan, distributions = state.schema.plan, {}
    for name, posterior in state.run.posteriors.items():
        mean = state.run.params.values[name]
        if name in plan.conjugates:
            distributions[name] = plan.conjugates[name].distribution(tuple(posterior.arrays))
        elif mean.ndim:
            distributions[name] = dist.MultivariateNormal(mean, posterior.arrays[0])
        else:
            distributions[name] = dist.Normal(mean, posterior.arrays[0].item() ** 0.5)
    return distributions
