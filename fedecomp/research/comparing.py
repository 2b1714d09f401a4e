"""Cross-validating granularities, kinds of term and Q families."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, check_cv
from sklearn.preprocessing import normalize

from fedecomp import plots
from fedecomp.api import Model
from fedecomp.data import count_samples, take_samples
from fedecomp.estimators import FreeEnergyFeatures, StackedRidgeClassifier
from fedecomp.estimators.labels import check_labels
from fedecomp.estimators.tables import as_data

KINDS = ("both", "entropy", "cross_entropy")


class Row(NamedTuple):
    """One setting's accuracy: the mean and standard deviation of `folds`. `columns` counts those of all the models."""

    q: str
    granularity: str
    kinds: str
    columns: int
    accuracy: float
    std: float
    folds: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Row]):
    """A table of `Row`s. The rows whose granularity is "generative" are `GenerativeClassifier` on the same models."""

    rows: tuple[Row, ...]

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        cells = [Row._fields[:-1]]
        cells += [(*row[:3], str(row.columns), f"{row.accuracy:.3f}", f"{row.std:.3f}") for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        template = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>>", widths, strict=True))
        return "\n".join(template.format(*line) for line in cells)

    def to_frame(self) -> Any:
        """The table as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self.rows)

    def plot(self, ax: Any = None) -> Any:
        """Draw accuracy against the number of columns, and return the figure."""
        return plots.accuracy(self, ax=ax)


def compare_granularities(
    model: Model,
    X: Any,
    y: Any,
    granularities: Any = ("total", "kind", "factor", "state", "configuration"),
    *,
    kinds: str | Sequence[str] = ("both",),
    qs: Any = None,
    classifier: Any = None,
    cv: Any = 5,
    groups: Any = None,
    random_state: Any = None,
    **options: Any,
) -> Comparison:
    """Cross-validate a classifier on every Q, granularity and kind of term, fitting the models once per fold and Q.

    Parameters
    ----------
    granularities : a list of granularities, or a dict from a name for the table to a granularity.
    kinds : any of "both", "entropy" and "cross_entropy". A setting that has no columns of the kind gets no row.
    qs : a list of Q families, or a dict from a name to one. The default, and None among them, is the model's own.
    classifier : any scikit-learn classifier; by default a `StackedRidgeClassifier`. It sees only the row's columns.
    cv, groups : a number of shuffled, stratified folds, or a scikit-learn splitter and its groups.
    options : for `FreeEnergyFeatures`, such as `keep`, `per_class`, `power` and `max_iter`.
    """
    kinds = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    if not kinds or not set(kinds) <= set(KINDS):
        raise ValueError(f"kinds must be among {KINDS}; got {kinds}.")
    X = as_data(X)
    classes, codes = check_labels(y, np.ones(count_samples(X)))
    y = classes[codes]
    if classifier is None:
        classifier = StackedRidgeClassifier(random_state=random_state)
    if isinstance(cv, int):
        if groups is not None:
            raise ValueError("groups needs a splitter that uses them, such as cv=StratifiedGroupKFold(5).")
        cv = StratifiedKFold(cv, shuffle=True, random_state=random_state)
    splits = list(check_cv(cv).split(np.zeros(len(y)), y, groups))

    results: dict[tuple[str, str, str], list[tuple[int, float]]] = defaultdict(list)
    for name, q in _named(qs).items():
        features = FreeEnergyFeatures(model if q is None else model.with_q(q), random_state=random_state, **options)
        for train, test in splits:
            fold = take_samples(X, train), y[train], take_samples(X, test), y[test]
            for granularity, kind, size, score in _score(features, classifier, _named(granularities), kinds, *fold):
                results[name, granularity, kind].append((size, score))
    rows = []
    for setting, found in results.items():
        columns, folds = zip(*found, strict=True)
        rows.append(Row(*setting, max(columns), float(np.mean(folds)), float(np.std(folds)), folds))
    return Comparison(tuple(rows))


def _named(choices: Any) -> Mapping[str, Any]:
    if isinstance(choices, Mapping):
        return choices
    listed = choices if isinstance(choices, list | tuple) else [choices]
    return {"default" if choice is None else str(choice): choice for choice in listed}


def _score(
    features: FreeEnergyFeatures,
    classifier: Any,
    granularities: Mapping[str, Any],
    kinds: Sequence[str],
    X_train: Any,
    y_train: np.ndarray,
    X_test: Any,
    y_test: np.ndarray,
) -> Iterator[tuple[str, str, int, float]]:
    """Fit the models on one fold, and yield (granularity, kind, columns, accuracy) for each setting."""
    fits = features.set_params(granularity="total")._fit(X_train, y_train, None).models_
    layouts = {name: fits[0].columns(granularity, features.keep) for name, granularity in granularities.items()}
    if features.per_class:
        counts = np.unique(y_train, return_counts=True)[1]
        best = np.argmax(np.log(counts) - features._describe(X_test)[1].free_energy, axis=1)
        yield "generative", "both", len(fits), float(np.mean(features.classes_[best] == y_test))
    for name, granularity in granularities.items():
        features.set_params(granularity=granularity)
        values = [features._describe(X)[0] for X in (X_train, X_test)]
        for kind in kinds:
            chosen = np.tile([kind in ("both", column.kind) for column in layouts[name]], len(fits))
            if chosen.any():
                train, test = (normalize(part[:, chosen]) if features.l2 else part[:, chosen] for part in values)
                predicted = clone(classifier).fit(train, y_train).predict(test)
                yield name, kind, int(chosen.sum()), float(np.mean(predicted == y_test))
