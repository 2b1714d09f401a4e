"""Choosing a granularity: under a budget of columns, split the terms whose splitting helps."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from fedecomp.api import Model
from fedecomp.data import count_samples, take_samples
from fedecomp.estimators import FreeEnergyFeatures, StackedRidgeClassifier
from fedecomp.estimators.folds import hold_out
from fedecomp.estimators.labels import check_labels
from fedecomp.estimators.tables import as_data
from fedecomp.learning.options import generator

Term = tuple[str, str]  # (kind, factor)
Split = tuple[str, ...]  # The variables and axes that a term is split by.
Choice = tuple[Split, ...]  # A split for each term.

KERNELS = ((1.0, True, None), (0.5, False, 0.5))
LEAST_GAIN = 2.0  # Nats of held-out log-likelihood below which a split is taken for noise.


def choose_granularity(
    model: Model,
    X: Any,
    y: Any,
    budget: int,
    *,
    axes: str | Sequence[str] = (),
    max_samples: int = 1000,
    random_state: Any = None,
    **options: Any,
) -> dict[Term, Any]:
    """A granularity of at most `budget` columns, counting those of all the class models, that classifies `X` well.

    The models are fitted once. From one column per kind and factor, the search splits one term at a time, by any of
    the variables that "configuration" splits it by and of the `axes`, while the held-out log loss falls.

    Parameters
    ----------
    axes : plates and data axes, of fixed length, that a term may also be split by.
    max_samples : how many samples judge each candidate. The models are fitted on all of them.
    options : `per_class`, `normalize`, `memory` and `Model.fit`'s options, for `FreeEnergyFeatures`.

    Returns
    -------
    A dict from (kind, factor) to the names to split by, or to "factor" for none. Pass it as `granularity=`.
    """
    if not isinstance(budget, int | np.integer):
        raise ValueError(f"budget must be a whole number of columns; got {budget!r}.")
    X = as_data(X)
    weight = np.ones(count_samples(X))
    codes = check_labels(y, weight)[1]
    keep = (axes,) if isinstance(axes, str) else tuple(axes)
    features = FreeEnergyFeatures(model, "configuration", keep, power=1, l2=False, random_state=random_state, **options)
    layout = _Layout(features._fit(X, y, None).columns_, len(features.models_))
    start = ((),) * len(layout.terms)
    if layout.size(start) > budget:
        raise ValueError(
            f"A budget of {budget} is below the {layout.size(start)} columns of one per model, kind and factor. "
            'Raise it, or use granularity="kind" or "total".'
        )

    rows = generator(random_state).permutation(len(codes))[:max_samples]
    held_out = hold_out(features, X, codes, weight, rows) if features.per_class else None
    rows = rows if held_out is None else held_out.rows
    finest = features._describe(take_samples(X, rows))[0]

    @cache
    def loss(choice: Choice) -> float:
        merge = layout.merging(choice)
        probes = held_out and held_out._replace(rows=np.arange(len(rows)), features=held_out.features @ merge)
        return StackedRidgeClassifier(KERNELS, random_state=0).fit(finest @ merge, codes[rows], held_out=probes).loss_

    # Taking the best gain per column can spend the budget on small splits and leave no room for a large one that
    # matters more; taking the best gain has the opposite fault. So try both.
    best = min((_search(layout, start, budget, loss, thrifty) for thrifty in (False, True)), key=loss)
    return {term: split or "factor" for term, split in zip(layout.terms, best, strict=True)}


class _Layout:
    """The finest columns of each of `models` models, and the coarser ones that they can be added up to."""

    def __init__(self, columns: Sequence[Any], models: int) -> None:
        self.columns, self.models = columns, models
        self.terms: dict[Term, list[int]] = {}
        for index, column in enumerate(columns):
            self.terms.setdefault((column.kind, column.factor), []).append(index)
        self.splits = [self._splits([columns[index].at for index in members]) for members in self.terms.values()]

    @staticmethod
    def _splits(places: list[dict[str, int]]) -> dict[Split, np.ndarray]:
        """For every way to split a term, the coarser column that each of its finest columns goes to."""
        indices = {name: [at.get(name, -1) for at in places] for name in {name: None for at in places for name in at}}
        names = [name for name, values in indices.items() if len(set(values)) > 1]
        found: dict[Split, np.ndarray] = {(): np.zeros(len(places), dtype=int)}
        for split in (split for count in range(len(names)) for split in combinations(names, count + 1)):
            found[split] = np.unique([indices[name] for name in split], axis=1, return_inverse=True)[1].ravel()
        return found

    def size(self, choice: Choice) -> int:
        return self.models * sum(
            int(splits[split].max()) + 1 for splits, split in zip(self.splits, choice, strict=True)
        )

    def merging(self, choice: Choice) -> sparse.csr_array:
        """The matrix that adds the finest features up to the chosen ones."""
        target, offset = np.empty(len(self.columns), dtype=int), 0
        for members, splits, split in zip(self.terms.values(), self.splits, choice, strict=True):
            target[members] = offset + splits[split]
            offset += splits[split].max() + 1
        one = sparse.csr_array((np.ones(len(target)), (np.arange(len(target)), target)))
        return sparse.block_diag([one] * self.models, format="csr")


def _search(layout: _Layout, choice: Choice, budget: int, loss: Callable[[Choice], float], thrifty: bool) -> Choice:
    """Greedily give one term another split. A move's gain seldom grows, so only the best-looking is judged anew."""
    queue = [(-np.inf, term, split) for term, splits in enumerate(layout.splits) for split in splits if split]
    heapq.heapify(queue)
    while queue:
        _, term, split = heapq.heappop(queue)
        moved = (*choice[:term], split, *choice[term + 1 :])
        if layout.size(moved) > budget or (gain := loss(choice) - loss(moved)) < LEAST_GAIN:
            continue
        merit = gain / max(layout.size(moved) - layout.size(choice), 1) if thrifty else gain
        if queue and -merit > queue[0][0]:
            heapq.heappush(queue, (-merit, term, split))
        else:
            choice = moved
    return choice
