"""Posteriors in the shapes of the user's data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.sparse import issparse

from fedecomp.api.results import Bound, ask
from fedecomp.data import Dataset, is_named
from fedecomp.errors import DeclarationError
from fedecomp.graph import Variable
from fedecomp.inference.queries import end_to_end
from fedecomp.terms.posteriors import Marginals, as_distribution


def _lengths(data: Dataset, variable: Variable, categories: Mapping[str, int]) -> np.ndarray:
    """(samples, plates)."""
    columns = [np.full(len(data), categories[p]) if p in categories else data.lengths[p] for p in variable.plates]
    return np.array(columns, int).reshape(len(columns), len(data)).T


def marginals(bound: Bound, X: Any, variables: Sequence[str] | None, form: str) -> dict[str, Any]:
    """Each variable as one array, or as a list with an array for each sample where lengths differ."""
    plan, data = bound.schema.plan, bound.schema.encode(X).untrimmed()
    graph = plan.graph
    hidden = [
        name
        for name, v in graph.declared.items()
        if v.copies()[0].name in plan.block_of and (v.states or form != "states")
    ]
    names = [name for name in hidden if data.missing.get(name, 1)] if variables is None else list(variables)
    for name in set(names).difference(hidden):
        raise DeclarationError(f"variables names {name!r}, which Q does not cover. It covers {hidden}.")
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

    ask([bound], data, Marginals(tuple(names), form), receive, None if form == "states" else end_to_end, dense=dense)
    return {name: finish(name) for name in names}


def parameter_posteriors(bound: Bound) -> dict[str, Any]:
    """A regression's posterior is given by its marginals over each parameter's last axis."""
    plan, found = bound.schema.plan, {}
    for name, (_, arrays) in bound.run.posteriors.items():
        mean = bound.run.shared.values[name]
        if name in plan.conjugates:
            found[name] = plan.conjugates[name].distribution(tuple(arrays))
        else:
            found[name] = (
                dist.MultivariateNormal(mean, arrays[0]) if mean.ndim else dist.Normal(mean, arrays[0].item() ** 0.5)
            )
    return found
