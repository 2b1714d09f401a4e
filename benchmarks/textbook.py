"""Default fits of problems whose right answer is known, on many seeds. LL is the log likelihood.

A seed is good if its LL is at most 1 nat under the right one, and it recovers what the row names. Simulated rows draw
new data for each seed; their right LL is the better of the truth's and that of a fit started there. "Check" is our LL
at the published parameters, which tests the declaration. The time is the median of the fits after the first.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedecomp as fd
from benchmarks.harness import Row, Settings, duration, number, timed
from benchmarks.problems.draws import Draw
from benchmarks.problems.known import PUBLISHED, SIMULATED, Known
from fedecomp import models

SEEDS = 20
KEEPS_CACHE = True


def _log_likelihood(fit: Any, X: Any) -> float:
    return -float(fit.free_energy(X).sum())


def _shortfall(known: Known, fit: Any) -> float:
    """Nats under the right log likelihood. 0 for a row that has none."""
    X = known.X if known.judged is None else known.judged
    if known.right is not None:
        return known.right - _log_likelihood(fit, X)
    if known.params is None:
        return 0.0
    from_truth = known.model.fit(known.X, init=known.params, random_state=0, progress=False)
    references = known.model.with_params(known.params), from_truth
    return max(_log_likelihood(reference, X) for reference in references) - _log_likelihood(fit, X)


def _values(fit: Any, names: tuple[str, ...]) -> str:
    return "; ".join(f"{name} {', '.join(f'{value:.4g}' for value in np.ravel(fit.params[name]))}" for name in names)


def _row(name: str, right: str, good: list[bool], stops: list[str], seconds: list[float], **cells: str) -> Row:
    bad = [str(seed) for seed, is_good in enumerate(good) if not is_good]
    return {
        "Problem": name,
        "Right": right,
        "Check": cells.get("check", ""),
        "Good seeds": f"{sum(good)} of {len(good)}" + (f" (not {', '.join(bad)})" if bad and any(good) else ""),
        "Most nats short": cells.get("short", ""),
        "Seed 0 finds": cells["found"],
        "Stops": ", ".join(f"{count} {reason}" for reason, count in Counter(stops).items()),
        "Time": duration(median(seconds[1:] or seconds)),
    }


def _run(name: str, problem: Callable[[int], Known], settings: Settings) -> Row:
    good, stops, seconds, shortfalls, cells = [], [], [], [], {}
    for seed in range(settings.seeds or SEEDS):
        known = problem(seed)
        spent, fit = timed(known.model.fit, known.X, init=known.init, random_state=seed, progress=False)
        shortfalls.append(_shortfall(known, fit))
        good.append(shortfalls[-1] <= 1 and bool(known.recovers(fit.params)))
        stops.append(fit.stop_reason)
        seconds.append(spent)
        if seed == 0:
            cells["found"] = f"LL {_log_likelihood(fit, known.X):.2f}; {_values(fit, known.shown)}".rstrip("; ")
    if known.right is not None or known.params is not None:
        cells["short"] = number(max(shortfalls))
    if name in PUBLISHED and known.params is not None:
        cells["check"] = f"{_log_likelihood(known.model.with_params(known.params), known.X):.2f}"
    right = f"LL {known.right:.2f}" if name in PUBLISHED else known.truth
    return _row(name, right, good, stops, seconds, **cells)


def published(name: str, settings: Settings) -> Iterator[Row]:
    file, read = PUBLISHED[name]
    if file is None:
        known = read()
    elif settings.data is not None and (settings.data / file).is_file():
        known = read(settings.data / file)
    else:
        yield {"Skipped case": name, "Reason": f"needs {file} in the folder of --data"}
        return
    yield _run(name, lambda seed: known, settings)


def simulated(name: str, settings: Settings) -> Iterator[Row]:
    yield _run(name, lambda seed: SIMULATED[name](Draw(name, "textbook", seed)), settings)


def digits(settings: Settings) -> Iterator[Row]:
    """A mixture for each class, on pixels that are whole numbers and often constant within a class."""
    X, y = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(X, y, stratify=y, random_state=0)
    accuracies, seconds = [], []
    for seed in range(settings.seeds or SEEDS):
        classifier = fd.GenerativeClassifier(models.gaussian_mixture(3), random_state=seed)
        seconds.append(timed(classifier.fit, train, train_labels)[0])
        accuracies.append(classifier.score(test, test_labels))
    good = [accuracy >= 0.93 for accuracy in accuracies]
    found = f"{accuracies[0]:.1%}; the worst seed {min(accuracies):.1%}"
    yield _row("digits", "93% of held-out digits", good, [], seconds, found=found)


CASES = {
    **{name: partial(published, name) for name in PUBLISHED},
    **{name: partial(simulated, name) for name in SIMULATED},
    "digits": digits,
}
