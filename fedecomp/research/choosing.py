"""Choosing a granularity: under a budget of columns, split the terms whose splitting helps."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from joblib import Memory
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from fedecomp.api import Model
from fedecomp.data import count_samples, take_samples
from fedecomp.estimators import FreeEnergyFeatures, StackedRidgeClassifier
from fedecomp.estimators.features import features_with
from fedecomp.estimators.folds import hold_out
from fedecomp.estimators.labels import check_labels
from fedecomp.estimators.tables import as_data
from fedecomp.learning.options import Options, ParameterValues, Seed, generator
from fedecomp.terms import Column

Term = tuple[str, str | None]  # (kind, factor)
Split = tuple[str, ...]  # The variables and axes that a term is split by.
Choice = tuple[Split, ...]  # A split for each term.

KERNELS = ((1.0, True, None), (0.5, False, 0.5))
LEAST_GAIN = 2.0  # Nats of held-out log-likelihood below which a split is taken for noise.


def choose_granularity(
    model: Model,
    X: Any,
    y: ArrayLike,
    budget: int,
    *,
    axes: str | Sequence[str] = (),
    max_samples: int = 1000,
    random_state: Seed = None,
    per_class: bool = FreeEnergyFeatures.per_class,
    normalize: bool = FreeEnergyFeatures.normalize,
    max_iter: int | None = Options.max_iter,
    tol: float = Options.tol,
    n_init: int | None = Options.n_init,
    init: ParameterValues | Sequence[ParameterValues] | None = None,
    fixed: Sequence[str] = (),
    smoothing: float = Options.smoothing,
    sweeps: int = Options.sweeps,
    infer_sweeps: int = Options.infer_sweeps,
    infer_tol: float = Options.infer_tol,
    dtype: DTypeLike = Options.dtype,
    progress: bool | None = None,
    memory: str | Memory | None = None,
) -> dict[Term, Split | str]:
    """A granularity of at most `budget` columns, counting those of all the class models, that classifies `X` well.

    The models are fitted once. From one column per kind and factor, the search splits one term at a time, by any of
    the variables that "configuration" splits it by and of the `axes`, while the held-out log loss falls.

    Parameters
    ----------
    axes : plates and data axes, of fixed length, that a term may also be split by.
    max_samples : how many samples judge each candidate. The models are fitted on all of them.
    per_class, normalize, max_iter and the others : as in `FreeEnergyFeatures`.

    Returns
    -------
    A dict from (kind, factor) to the names to split by, or to "factor" for none. Pass it as `granularity=`.
    """
    features = features_with(locals())
    if not isinstance(budget, int | np.integer):
        raise ValueError(f"budget must be a whole number of columns; got {budget!r}.")
    X = as_data(X)
    weight = np.ones(count_samples(X))
    codes = check_labels(y, weight)[1]
    features.set_params(granularity="configuration", keep=(axes,) if isinstance(axes, str) else tuple(axes))
    features._fit(X, y, None)
    columns = _Columns(features.columns_, len(features.models_))
    start = ((),) * len(columns.terms)
    if columns.size(start) > budget:
        raise ValueError(
            f"A budget of {budget} is below the {columns.size(start)} columns of one per model, kind and factor. "
            'Raise it, or use granularity="kind" or "total".'
        )

    rows = generator(random_state).permutation(len(codes))[:max_samples]
    held_out = hold_out(features, X, codes, weight, rows) if features.per_class else None
    rows = rows if held_out is None else held_out.rows
    finest = features._describe(take_samples(X, rows)).features

    @cache
    def loss(choice: Choice) -> float:
        merge = columns.merging(choice)
        merged = None
        if held_out is not None:
            merged = held_out._replace(rows=np.arange(len(rows)), features=held_out.features @ merge)
        return StackedRidgeClassifier(KERNELS, random_state=0).fit(finest @ merge, codes[rows], held_out=merged).loss_

    # Taking the best gain per column can spend the budget on small splits and leave no room for a large one that
    # matters more; taking the best gain has the opposite fault. So try both.
    best = min((_search(columns, start, budget, loss, per_column) for per_column in (False, True)), key=loss)
    return {term: split or "factor" for term, split in zip(columns.terms, best, strict=True)}


class _Columns:
    """The finest columns of each of `models` models, and the coarser ones that they can be added up to."""

    def __init__(self, columns: Sequence[Column], models: int) -> None:
        self.columns, self.models = columns, models
        self.terms: dict[Term, list[int]] = {}
        for index, column in enumerate(columns):
            self.terms.setdefault((column.kind, column.factor), []).append(index)
        self.splits = [self._splits([columns[index].at for index in members]) for members in self.terms.values()]

    @staticmethod
    def _splits(places: Sequence[Mapping[str, int]]) -> dict[Split, np.ndarray]:
        """For every way to split a term, the coarser column that each of its finest columns goes to."""
        all_names = dict.fromkeys(name for at in places for name in at)
        indices = {name: [at.get(name, -1) for at in places] for name in all_names}
        names = [name for name, values in indices.items() if len(set(values)) > 1]
        found: dict[Split, np.ndarray] = {(): np.zeros(len(places), dtype=int)}
        for count in range(1, len(names) + 1):
            for split in combinations(names, count):
                _, targets = np.unique([indices[name] for name in split], axis=1, return_inverse=True)
                found[split] = targets.ravel()
        return found

    def size(self, choice: Choice) -> int:
        """The number of columns of all the models."""
        widths = [int(splits[split].max()) + 1 for splits, split in zip(self.splits, choice, strict=True)]
        return self.models * sum(widths)

    def merging(self, choice: Choice) -> sparse.csr_array:
        """The matrix that adds the finest features up to the chosen ones."""
        target, offset = np.empty(len(self.columns), dtype=int), 0
        for members, splits, split in zip(self.terms.values(), self.splits, choice, strict=True):
            target[members] = offset + splits[split]
            offset += splits[split].max() + 1
        one = sparse.csr_array((np.ones(len(target)), (np.arange(len(target)), target)))
        return sparse.block_diag([one] * self.models, format="csr")


def _search(
    columns: _Columns, choice: Choice, budget: int, loss: Callable[[Choice], float], per_column: bool
) -> Choice:
    """Greedily give one term another split. A move's gain seldom grows, so only the best-looking is judged anew."""
    queue = [(-np.inf, term, split) for term, splits in enumerate(columns.splits) for split in splits if split]
    heapq.heapify(queue)
    while queue:
        _, term, split = heapq.heappop(queue)
        moved = (*choice[:term], split, *choice[term + 1 :])
        if columns.size(moved) > budget:
            continue
        gain = loss(choice) - loss(moved)
        if gain < LEAST_GAIN:
            continue
        merit = gain / max(columns.size(moved) - columns.size(choice), 1) if per_column else gain
        if queue and -merit > queue[0][0]:
            heapq.heappush(queue, (-merit, term, split))
        else:
            choice = moved
    return choice
