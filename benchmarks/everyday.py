"""Everyday sizes, where fixed costs decide. Imports are not counted, except in their own row.

A first process compiles, a later one finds the code on disk, and a warm fit is a second one in the same process. Ratios
are the peer's time over those three. Whole fits have default options on both sides; LL is of the training data.
"""

import compileall
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fedecomp as fd
from benchmarks import iteration, peer_steps, synthetic
from benchmarks.harness import (
    CLOCKS,
    Row,
    Settings,
    best_time,
    comparison,
    duration,
    first_and_later,
    in_new_process,
    ratio,
    timed,
)
from benchmarks.problems import PROBLEMS
from benchmarks.problems.draws import Draw, Problem
from benchmarks.quality import log_likelihood
from fedecomp import models

# These start Python afresh, which would import the installed fedecomp and not the other tree's.
NOT_COMPARED = ("import", "nine-classes")
ORDINARY = {"separation": 3, "unit": 1, "uneven units": False, "length": 1, "imbalance": 4, "outliers": False}
WHOLE_FITS = ("gaussian_mixture-full", "latent_class", "factor_analysis", "gaussian_hmm", "categorical_hmm", "lda")


def small_mixture(settings: Settings) -> Iterator[Row]:
    model = partial(models.gaussian_mixture, covariance="full")
    peers = {"scikit-learn": partial(peer_steps.sklearn_mixture, covariance="full")}
    X = synthetic.clusters(300, 4, 3)
    return iteration.compare(settings, "Mixture, full: 300 × 4, 3 components", model, X, 3, peers)


def _times(ours: tuple[float, float, float], rival: str = "", theirs: float | None = None) -> Row:
    """Our seconds in a first process, in a later one and warm, beside a peer's."""
    cells = dict(zip(("First process", "Later process", "Warm"), map(duration, ours), strict=True))
    if theirs is None:
        return cells
    return {**cells, "Peer": f"{rival} {duration(theirs)}", "Ratios": "; ".join(ratio(theirs, each) for each in ours)}


def _our_fit(problem: Problem) -> Iterator[float]:
    fit = partial(problem.model.fit, problem.X, random_state=0, progress=False)
    seconds, fitted = timed(fit)
    yield from (seconds, best_time(fit), log_likelihood(problem, fitted.params))


def _their_fit(problem: Problem, rival: str) -> Iterator[float]:
    params = problem.peers[rival]()
    yield from (best_time(problem.peers[rival]), log_likelihood(problem, params))


def _shape(X: Any) -> str:
    if isinstance(X, list):
        return f"{len(X)} × ({min(map(len, X))} to {max(map(len, X))}) × {X[0].shape[1]}"
    return " × ".join(f"{length:,}" for length in X.shape)


def whole_fit(name: str, settings: Settings) -> Iterator[Row]:
    """One of the quality suite's declarations, under ordinary conditions."""
    problem = PROBLEMS[name](Draw(name, "everyday", 0, ORDINARY))
    (first, *_), (later, warm, ours) = first_and_later(settings, _our_fit, problem)
    work = {"Work": f"`{name}`: {_shape(problem.X)}"}
    if settings.peers == "none":
        yield {**work, **_times((first, later, warm))}
        return
    for rival in problem.peers:
        seconds, theirs = in_new_process(settings, _their_fit, problem, rival)
        shown = f"{ours:.1f}" if ours >= theirs - 0.1 else f"**{ours:.1f}**"
        yield {**work, **_times((first, later, warm), rival, seconds), "Our LL": shown, "Peer's LL": f"{theirs:.1f}"}


def _utterances() -> tuple[list[np.ndarray], np.ndarray]:
    """640 sequences of 7 to 29 steps and 12 channels, and their classes. Each class shifts one common HMM."""
    rng, labels = np.random.default_rng(0), np.arange(640) % 9
    X = synthetic.sequences(640, 29, 12, 4) + rng.normal(0, 0.2, (9, 1, 12))[labels]
    return [x[: rng.integers(7, 30)] for x in X], labels


def _classify(predict: Callable[[list, np.ndarray, list], np.ndarray]) -> Iterator[float]:
    """The seconds of a first and of a warm job, and the accuracy."""
    X, y = _utterances()
    job = partial(predict, X[:270], y[:270], X[270:])
    seconds, predicted = timed(job)
    yield from (seconds, best_time(job), np.mean(predicted == y[270:]))


def _our_classes() -> Iterator[float]:
    classifier = partial(fd.GenerativeClassifier, random_state=0)
    return _classify(lambda X, y, new: classifier(models.gaussian_hmm(4)).fit(X, y).predict(new))


def _hmmlearn_classes() -> Iterator[float]:
    from hmmlearn.hmm import GaussianHMM

    def predict(X: list, y: np.ndarray, new: list) -> np.ndarray:
        groups = [[x for x, label in zip(X, y, strict=True) if label == wanted] for wanted in range(9)]
        fits = [GaussianHMM(4, random_state=0).fit(np.vstack(group), list(map(len, group))) for group in groups]
        return np.argmax([[fit.score(x) for fit in fits] for x in new], axis=1)

    return _classify(predict)


def nine_classes(settings: Settings) -> Iterator[Row]:
    """Here a later process is a new interpreter, not a fork."""
    (first, *_), (later, warm, accuracy) = first_and_later(settings, _our_classes, method="spawn")
    work = {"Work": "Nine class HMMs: fit 270 short sequences, predict 370"}
    if settings.peers == "none":
        yield {**work, **_times((first, later, warm))}
        return
    seconds, _, their_accuracy = in_new_process(settings, _hmmlearn_classes, method="spawn")
    accuracies = {"Our accuracy": f"{accuracy:.1%}", "Peer's accuracy": f"{their_accuracy:.1%}"}
    yield {**work, **_times((first, later, warm), "hmmlearn", seconds), **accuracies}


def _import_time(module: str, settings: Settings) -> float:
    now = f"time.{CLOCKS[settings.clock].__name__}()"
    program = f"import time; start = {now}; import {module}; print({now} - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


def imports(settings: Settings) -> Iterator[Row]:
    """With bytecode in place, as after `pip install`."""
    for package in (fd, models):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    peers = {} if settings.peers == "none" else {"NumPyro": "numpyro", "hmmlearn": "hmmlearn.hmm"}
    times = {name: _import_time(module, settings) for name, module in peers.items()}
    yield comparison("`import fedecomp`", _import_time("fedecomp", settings), times)


def network(nodes: int, settings: Settings) -> Iterator[Row]:
    """A default fit and then `posterior`, both compiling."""
    edges, table = synthetic.network(settings.size(nodes), 1000)
    row = {"Work": f"Network of {len(table)} nodes, 1,000 rows, 10% missing"}

    def measure(name: str, call: Callable[[], Any]) -> Any:
        start = time.process_time()
        seconds, result = timed(call)
        row.update({f"First {name}": duration(seconds), f"{name}, processor": duration(time.process_time() - start)})
        return result

    fit = measure("`fit`", lambda: models.discrete_network(edges).fit(table, random_state=0, progress=False))
    measure("`posterior`", lambda: fit.posterior(table))
    yield row


CASES = {
    "step-hmm": partial(iteration.categorical_hmm, 20, 100, 6, 4),
    "step-chain": partial(iteration.categorical_hmm, 1, 2000, 6, 3),
    "step-mixture": small_mixture,
    "import": imports,
    **{f"small-{name}": partial(whole_fit, name) for name in WHOLE_FITS},
    "nine-classes": nine_classes,
    "network-70": partial(network, 70),
    "network-220": partial(network, 220),
}
