"""Cross-validating granularities, kinds of term and Q families."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from joblib import Memory
from numpy.typing import ArrayLike, DTypeLike
from sklearn import preprocessing
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold, check_cv

from fedecomp.api import Model
from fedecomp.api.results import Granularity, Keep
from fedecomp.data import count_samples, take_samples
from fedecomp.estimators import FreeEnergyFeatures, StackedRidgeClassifier
from fedecomp.estimators.features import features_with
from fedecomp.estimators.labels import check_labels
from fedecomp.estimators.tables import as_data
from fedecomp.language import Block, MeanField
from fedecomp.learning.options import Options, ParameterValues, Seed
from fedecomp.plots import accuracy as plot_accuracy
from fedecomp.terms.granularity import LEVELS

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Q = MeanField | Block | None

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
        cells = [("q", "granularity", "kinds", "columns", "accuracy", "std")]
        for row in self.rows:
            cells.append((row.q, row.granularity, row.kinds, str(row.columns), f"{row.accuracy:.3f}", f"{row.std:.3f}"))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        template = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<>>>", widths, strict=True))
        return "\n".join(template.format(*line) for line in cells)

    def to_frame(self) -> pandas.DataFrame:
        """The table as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self.rows)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw accuracy against the number of columns, and return the figure."""
        return plot_accuracy(self, ax=ax)


def compare_granularities(
    model: Model,
    X: Any,
    y: ArrayLike,
    granularities: Sequence[Granularity] | Mapping[str, Granularity] = LEVELS,
    *,
    kinds: str | Sequence[str] = ("both",),
    qs: Q | Sequence[Q] | Mapping[str, Q] = None,
    classifier: BaseEstimator | None = None,
    cv: int | BaseCrossValidator = 5,
    groups: ArrayLike | None = None,
    random_state: Seed = None,
    keep: Keep = (),
    per_class: bool = FreeEnergyFeatures.per_class,
    normalize: bool = FreeEnergyFeatures.normalize,
    power: float = FreeEnergyFeatures.power,
    l2: bool = FreeEnergyFeatures.l2,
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
) -> Comparison:
    """Cross-validate a classifier on every Q, granularity and kind of term, fitting the models once per fold and Q.

    Parameters
    ----------
    granularities : a list of granularities, or a dict from a name for the table to a granularity.
    kinds : any of "both", "entropy" and "cross_entropy". A setting that has no columns of the kind gets no row.
    qs : a list of Q families, or a dict from a name to one. The default, and None among them, is the model's own.
    classifier : any scikit-learn classifier; by default a `StackedRidgeClassifier`. It sees only the row's columns.
    cv, groups : a number of shuffled, stratified folds, or a scikit-learn splitter and its groups.
    keep, per_class, power, max_iter and the others : as in `FreeEnergyFeatures`.
    """
    features = features_with(locals())
    kinds = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    if not kinds or not set(kinds) <= set(KINDS):
        raise ValueError(f"kinds must be among {KINDS}; got {kinds}.")
    X = as_data(X)
    classes, codes = check_labels(y, np.ones(count_samples(X)))
    labels = classes[codes]
    if classifier is None:
        classifier = StackedRidgeClassifier(random_state=random_state)
    if isinstance(cv, int):
        if groups is not None:
            raise ValueError("groups needs a splitter that uses them, such as cv=StratifiedGroupKFold(5).")
        cv = StratifiedKFold(cv, shuffle=True, random_state=random_state)
    splits = list(check_cv(cv).split(np.zeros(len(labels)), labels, groups))

    by_setting: dict[tuple[str, str, str], list[_Score]] = defaultdict(list)
    for q_name, q in _named(qs).items():
        features.set_params(model=model if q is None else model.with_q(q))
        for train, test in splits:
            fold = _Fold(take_samples(X, train), labels[train], take_samples(X, test), labels[test])
            for score in _scores(features, classifier, _named(granularities), kinds, fold):
                by_setting[q_name, score.granularity, score.kind].append(score)
    return Comparison(tuple(_row(*setting, scores) for setting, scores in by_setting.items()))


class _Fold(NamedTuple):
    X_train: Any
    y_train: np.ndarray
    X_test: Any
    y_test: np.ndarray


class _Score(NamedTuple):
    """One setting's accuracy on one fold."""

    granularity: str
    kind: str
    columns: int
    accuracy: float


def _named(choices: object) -> Mapping[str, Any]:
    """One choice, a list of them or a dict, as a dict from their names in the table."""
    if isinstance(choices, Mapping):
        return choices
    listed = choices if isinstance(choices, list | tuple) else [choices]
    return {"default" if choice is None else str(choice): choice for choice in listed}


def _row(q: str, granularity: str, kind: str, scores: Sequence[_Score]) -> Row:
    folds = tuple(score.accuracy for score in scores)
    columns = max(score.columns for score in scores)
    return Row(q, granularity, kind, columns, float(np.mean(folds)), float(np.std(folds)), folds)


def _scores(
    features: FreeEnergyFeatures,
    classifier: BaseEstimator,
    granularities: Mapping[str, Granularity],
    kinds: Sequence[str],
    fold: _Fold,
) -> Iterator[_Score]:
    """Fit the models on one fold, and score the generative rule and each granularity and kind."""
    features.set_params(granularity="total")
    fits = features._fit(fold.X_train, fold.y_train, None).models_
    columns = {name: fits[0].columns(granularity, features.keep) for name, granularity in granularities.items()}
    if features.per_class:
        _, counts = np.unique(fold.y_train, return_counts=True)
        logits = np.log(counts) - features._describe(fold.X_test).energies.free_energy
        predicted = features.classes_[logits.argmax(axis=1)]
        yield _Score("generative", "both", len(fits), float(np.mean(predicted == fold.y_test)))
    for name, granularity in granularities.items():
        features.set_params(granularity=granularity)
        all_train, all_test = features._describe(fold.X_train).features, features._describe(fold.X_test).features
        for kind in kinds:
            chosen = np.tile([kind in ("both", column.kind) for column in columns[name]], len(fits))
            if not chosen.any():
                continue
            train, test = all_train[:, chosen], all_test[:, chosen]
            if features.l2:
                train, test = preprocessing.normalize(train), preprocessing.normalize(test)
            predicted = clone(classifier).fit(train, fold.y_train).predict(test)
            yield _Score(name, kind, int(chosen.sum()), float(np.mean(predicted == fold.y_test)))
