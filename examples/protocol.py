"""What every experiment shares: the command line, the splits, the scoring and the printed table."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import balanced_accuracy_score, roc_auc_score


@dataclass(frozen=True, eq=False)
class Split:
    """The indices of the training and test samples among those that `labels` names."""

    labels: np.ndarray
    train: np.ndarray
    test: np.ndarray
    seed: int = 0
    auc: bool = False

    @property
    def both(self) -> np.ndarray:
        """The training samples, then the test samples: the order of the rows of features and distances."""
        return np.concatenate([self.train, self.test])

    @property
    def y(self) -> np.ndarray:
        return self.labels[self.train]

    def score(self, decision: np.ndarray) -> float:
        """Area under the ROC curve, or mean accuracy per class, in percent, from the test samples' decision values."""
        if self.auc:
            return 100 * roc_auc_score(self.labels[self.test], decision)
        winner = decision.argmax(axis=1) if decision.ndim == 2 else (decision > 0).astype(int)
        return 100 * balanced_accuracy_score(self.labels[self.test], np.unique(self.y)[winner])


# A method yields the names of its rows in the table, each with its decision values as scikit-learn shapes them.
Rows = Iterator[tuple[str, np.ndarray]]
Method = Callable[[Split], Rows]


def parse_options(description: str | None, methods: list[str]) -> argparse.Namespace:
    """Read the command line. The method "readings" runs only when it is named."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="the unpacked data set")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the descriptors between runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one for each random split")
    parser.add_argument("--only", nargs="+", choices=methods, default=[m for m in methods if m != "readings"])
    parser.add_argument("--validate", action="store_true", help="score on a third of the training set instead")
    return parser.parse_args()


def draw(labels: np.ndarray, among: np.ndarray, size: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide `among` into `size` samples of each class (a share of them, if below 1) and the rest."""
    random = np.random.default_rng(seed)
    classes = [random.permutation(among[labels[among] == label]) for label in np.unique(labels[among])]
    drawn = np.concatenate([own[: int(size) if size >= 1 else max(1, round(size * len(own)))] for own in classes])
    return np.sort(drawn), np.setdiff1d(among, drawn)


def random_splits(labels: np.ndarray, size: float, options: argparse.Namespace) -> list[Split]:
    """One split for each seed, with `size` training samples of each class."""
    splits = []
    for seed in options.seeds:
        train, test = draw(labels, np.arange(len(labels)), size, seed)
        if options.validate:
            train, test = draw(labels, train, 2 / 3, seed)
        splits.append(Split(labels, train, test, seed))
    return splits


def report(columns: Mapping[str, tuple[list[Split], Mapping[str, Method]]], options: Any) -> None:
    """Run each column's methods on its splits, and print a Markdown table of means and standard deviations."""
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    start = time.process_time()
    jobs = [(column, split, methods) for column, (splits, methods) in columns.items() for split in splits]
    for name, (column, split, methods) in product(options.only, sorted(jobs, key=lambda job: job[1].seed)):
        for row, decision in methods[name](split) if name in methods else ():
            figures[row][column].append(figure := split.score(decision))
            used = time.process_time() - start
            print(f"[{used:4.0f} s] {column}, seed {split.seed}, {row}: {figure:.2f}", file=sys.stderr)
    shown = [column for column in columns if any(column in cells for cells in figures.values())]
    print("| | " + " | ".join(shown) + " |\n|" + "---|" * (len(shown) + 1))
    for row, cells in figures.items():
        print(f"| {row} | " + " | ".join(_summary(cells[column]) for column in shown) + " |")


def _summary(figures: list[float]) -> str:
    if len(figures) < 2:
        return "".join(f"{figure:.1f}" for figure in figures)
    return f"{np.mean(figures):.1f} ± {np.std(figures, ddof=1):.1f}"
