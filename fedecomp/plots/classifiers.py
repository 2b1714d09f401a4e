"""Pictures of classifiers: their weights on the terms, their errors, and accuracy against columns."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import ConfusionMatrixDisplay, RocCurveDisplay
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from fedecomp.estimators import FreeEnergyClassifier
from fedecomp.plots.canvas import figure_of, grid, open_frame, place, single, term_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


MOST_TICKS = 20


class Row(Protocol):
    """What `accuracy` reads of a row of `compare_granularities`."""

    @property
    def q(self) -> str: ...
    @property
    def granularity(self) -> str: ...
    @property
    def kinds(self) -> str: ...
    @property
    def columns(self) -> int: ...
    @property
    def accuracy(self) -> float: ...
    @property
    def std(self) -> float: ...


def weights(
    classifier: FreeEnergyClassifier, classes: Iterable[Hashable] | None = None, *, without: Iterable[str] = ()
) -> Figure:
    """How much each class's linear weights rest on each term of its own model, by factor and state (Fig. 2C).

    A bar is a term's share of the magnitudes in its row. `classes` selects the rows, and the axes named in `without`
    are added up. The classifier must be linear, alone or last in a pipeline; standardise the terms before it.
    """
    check_is_fitted(classifier, "classifier_")
    columns, known = classifier.features_.columns_, classifier.classes_.tolist()
    magnitudes = np.abs(_coefficients(classifier)).reshape(len(known), -1, len(columns))
    labels = known if classes is None else list(classes)
    for label in labels:
        if label not in known:
            raise ValueError(f"The classifier has no class {label!r}; its classes are {known}.")

    # Columns that differ only in the hidden axes share a bar, and the bars of one term share a panel.
    hidden = set(without)
    keys = [(term_name(column), place(column.at, hidden)) for column in columns]
    bars = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    panels = [(term, [where for _, where in run]) for term, run in groupby(bars, key=lambda key: key[0])]
    widths = [min(max(len(places), 3), MOST_TICKS) for _, places in panels]
    size = (1 + 0.3 * sum(widths) + 0.2 * len(panels), 1.4 + 0.7 * len(labels))
    figure, axes = grid(len(labels), len(panels), size, sharex="col", sharey=True, width_ratios=widths)

    for row, label in zip(axes, labels, strict=True):
        code = known.index(label)
        own = magnitudes[code, code if classifier.per_class else 0]
        shares = np.bincount([bars[key] for key in keys], own) / (own.sum() or 1)
        for index, (term, places) in enumerate(panels):
            row[index].bar(range(len(places)), [shares[bars[term, where]] for where in places], color=f"C{index}")
            open_frame(row[index])
        row[0].set_ylabel(f"class\n{label}", rotation=0, ha="right", va="center", labelpad=10)
    for top, bottom, (term, places) in zip(axes[0], axes[-1], panels, strict=True):
        top.set_title(term.replace(" ", "\n", 1), fontsize="small")
        ticks = range(0, len(places), math.ceil(len(places) / MOST_TICKS))
        bottom.set_xticks(ticks, [places[tick] for tick in ticks], rotation=90, fontsize="small")
    figure.supylabel("share of the weight", fontsize="medium")
    return figure


def _coefficients(classifier: FreeEnergyClassifier) -> np.ndarray:
    """(classes, features). Two classes share one row of weights, whose sign the picture ignores."""

    def linear(estimator: BaseEstimator) -> np.ndarray:
        if isinstance(estimator, Pipeline):
            return linear(estimator[-1])
        if isinstance(estimator, OneVsRestClassifier):
            return np.vstack([linear(part) for part in estimator.estimators_])
        return getattr(estimator, "coef_", np.empty((0, 0)))

    found = linear(classifier.classifier_)
    classes, features = len(classifier.classes_), len(classifier.models_) * len(classifier.features_.columns_)
    if found.shape != (1 if classes == 2 else classes, features):
        raise ValueError(
            f"Expected a linear classifier with one weight per class and term; got {classifier.classifier_!r}. "
            "Fit with classifier=make_pipeline(StandardScaler(), LogisticRegression())."
        )
    return np.broadcast_to(found, (classes, features))


def roc(
    classifiers: BaseEstimator | Mapping[str, BaseEstimator], X: Any, y: ArrayLike, *, ax: Axes | None = None
) -> Figure:
    """The ROC curve of a fitted two-class classifier, or of each in a dict from a name to one (Fig. 3)."""
    axes = single(ax, (5, 5))
    named = classifiers if isinstance(classifiers, Mapping) else {type(classifiers).__name__: classifiers}
    for name, classifier in named.items():
        # Probabilities from free energies round to 0 and 1, which would tie most samples.
        method = "decision_function" if hasattr(classifier, "decision_function") else "predict_proba"
        RocCurveDisplay.from_estimator(classifier, X, y, response_method=method, name=name, ax=axes)
    axes.plot([0, 1], [0, 1], color="0.7", linestyle=":", zorder=0)
    return figure_of(axes)


def confusion(classifier: BaseEstimator, X: Any, y: ArrayLike, *, ax: Axes | None = None) -> Figure:
    """The share of each true class that a fitted classifier gives to each class (Fig. 4)."""
    count = len(classifier.classes_)
    side = min(3 + 0.35 * count, 18)
    axes = single(ax, (side + 1, side))
    style = {"include_values": count <= 20, "values_format": ".2f", "text_kw": {"fontsize": "small"}, "cmap": "Blues"}
    ConfusionMatrixDisplay.from_estimator(classifier, X, y, normalize="true", xticks_rotation=90, ax=axes, **style)
    return figure_of(axes)


def accuracy(table: Iterable[Row], *, ax: Axes | None = None) -> Figure:
    """Accuracy against the number of columns, from `compare_granularities`: one line for each Q and kind.

    Bars are the standard deviation over the folds, and a level line is the generative rule.
    """
    axes = single(ax, (7.5, 4.5))
    lines = defaultdict(list)
    for row in table:
        lines[row.q, "generative" if row.granularity == "generative" else row.kinds].append(row)
    qs = list(dict.fromkeys(q for q, _ in lines))
    styles = {"both": "o-", "cross_entropy": "s--", "entropy": "^-."}
    for (q, kinds), rows in lines.items():
        name = {"both": "all terms", "generative": "generative rule"}.get(kinds, kinds.replace("_", "-"))
        style: dict[str, Any] = {"color": f"C{qs.index(q)}", "label": f"{q}: {name}" if len(qs) > 1 else name}
        if kinds == "generative":
            axes.axhline(rows[0].accuracy, linestyle=":", **style)
            continue
        rows.sort(key=lambda row: row.columns)
        x, mean, std = np.array([(row.columns, row.accuracy, row.std) for row in rows]).T
        axes.errorbar(x, mean, std, fmt=styles[kinds], capsize=2, elinewidth=0.6, **style)
    points = [row for (_, kinds), rows in lines.items() if kinds != "generative" for row in rows]
    _name_granularities(axes, points)
    axes.set(xscale="log", xlabel="columns", ylabel="accuracy")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([step * 10**power for power in range(8) for step in (1, 3)])
    axes.set_xticks([], minor=True)
    axes.margins(0.1)
    axes.autoscale()
    axes.legend(frameon=False, fontsize="small")
    open_frame(axes)
    return figure_of(axes)


def _name_granularities(axes: Axes, rows: Sequence[Row]) -> None:
    """Write each granularity's name once, above its best point. Those that coincide share a label."""
    names = defaultdict(list)
    for name in dict.fromkeys(row.granularity for row in rows):
        best = max((row for row in rows if row.granularity == name), key=lambda row: row.accuracy)
        names[best.columns, best.accuracy + best.std].append(name if len(name) <= 24 else name[:23] + "…")
    for point, shared in names.items():
        axes.annotate("\n".join(shared), point, (0, 4), textcoords="offset points", ha="center", fontsize="small")
