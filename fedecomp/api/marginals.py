"""Posteriors in the shapes of the user's data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.sparse import issparse

from fedecomp.api.results import FitState, ask, query_network
from fedecomp.data import Dataset, is_named
from fedecomp.density.network import Network
from fedecomp.errors import DeclarationError
from fedecomp.execution.queries import MostProbable, end_to_end
from fedecomp.graph import Variable
from fedecomp.plan import Plan
from fedecomp.terms.posteriors import Marginals, as_distribution


def _lengths(data: Dataset, variable: Variable, categories: Mapping[str, int]) -> np.ndarray:
    """(samples, plates)."""
    columns = [np.full(len(data), categories[p]) if p in categories else data.lengths[p] for p in variable.plates]
    return np.array(columns, int).reshape(len(columns), len(data)).T


def _chosen(plan: Plan, data: Dataset, variables: Sequence[str] | None, form: str) -> list[str]:
    """The variables that are asked for: by default the latents, and the observed ones that have gaps."""
    hidden = [
        name
        for name, v in plan.graph.declared.items()
        if v.copies()[0].name in plan.block_of and (v.states or form != "states")
    ]
    if variables is None:
        return [name for name in hidden if data.missing.get(name, 1)]
    if unknown := [name for name in variables if name not in hidden]:
        raise DeclarationError(f"variables names {unknown[0]!r}, which Q does not cover. It covers {hidden}.")
    return list(variables)


def _to_read(network: Network, names: Sequence[str]) -> tuple[str, ...]:
    """These, and all observed variables that the network hides, so that the code does not depend on which have gaps."""
    return tuple(
        name
        for name, v in network.graph.declared.items()
        if name in names or (v.is_data and v.states and name in network.hidden)
    )


def marginals(bound: FitState, X: Any, variables: Sequence[str] | None, form: str) -> dict[str, Any]:
    """Each variable as one array, or as a list with an array for each sample where lengths differ."""
    plan, data = bound.schema.plan, bound.schema.encode(X).untrimmed()
    graph, names = plan.graph, _chosen(plan, data, variables, form)
    only_latents = variables is not None and not any(graph.declared[name].is_data for name in names)
    wanted = tuple(names) if only_latents else _to_read(query_network([bound], data), names)
    # Counts are answered for every category if they came as an array, and for each non-zero if they came sparse.
    bags = [
        v for v in graph.declared.values() if v.counts and any(v.plates[-1] in graph.declared[n].plates for n in names)
    ]
    inputs = [X.get(bag.name) if is_named(X) else X for bag in bags]
    dense = not any(issparse(x) or (isinstance(x, list) and issparse(x[0])) for x in inputs) if bags else None
    lengths = {
        name: _lengths(data, graph.declared[name], {b.plates[-1]: b.states for b in bags if dense}) for name in names
    }
    even = {name: bool((found == found[0]).all()) for name, found in lengths.items()}
    results: dict[Any, Any] = {}

    def receive(_: int, samples: np.ndarray, energy: np.ndarray, read: dict[str, tuple[np.ndarray, ...]]) -> None:
        for name, (part, array) in ((n, found) for n in names for found in enumerate(read[n])):
            if even[name]:
                array = array[:, *map(slice, lengths[name][0])]
                results.setdefault((name, part), np.empty((len(data), *array.shape[1:]), array.dtype))[samples] = array
            else:
                rows = results.setdefault((name, part), {})
                rows.update(
                    {s: row[tuple(map(slice, lengths[name][s]))].copy() for s, row in zip(samples, array, strict=True)}
                )

    def finish(name: str) -> Any:
        variable, parts = graph.declared[name], [results[key] for key in sorted(results) if key[0] == name]

        def convert(arrays: Sequence[np.ndarray], leading: int) -> Any:
            return as_distribution(plan, variable, tuple(arrays), leading) if form == "parameters" else arrays[0]

        if even[name]:
            return convert(parts, len(variable.plates) + 1)
        return [convert([part[s] for part in parts], len(variable.plates)) for s in range(len(data))]

    if form == "states":
        ask([bound], data, MostProbable(Marginals(wanted, form)), receive, None, dense=dense)
    else:
        ask([bound], data, Marginals(wanted, form), receive, end_to_end, dense=dense)
    return {name: finish(name) for name in names}


def parameter_posteriors(bound: FitState) -> dict[str, Any]:
    """A regression's posterior is given by its marginals over each parameter's last axis."""
    plan, found = bound.schema.plan, {}
    for name, (_, arrays) in bound.run.posteriors.items():
        mean = bound.run.params.values[name]
        if name in plan.conjugates:
            found[name] = plan.conjugates[name].distribution(tuple(arrays))
        else:
            found[name] = (
                dist.MultivariateNormal(mean, arrays[0]) if mean.ndim else dist.Normal(mean, arrays[0].item() ** 0.5)
            )
    return found
