"""Waiting times, compilations and growth. Each case starts with no compiled code on disk. Imports are not counted."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import jax
import numpy as np
from scipy import sparse

import fedecomp as fd
from benchmarks import synthetic
from benchmarks.harness import (
    Row,
    Settings,
    best_time,
    figure,
    fit_steps,
    measurement,
    our_iteration,
    peak_megabytes,
    timed,
)
from fedecomp import models


def _compilations() -> Callable[[], int]:
    """A function that tells how many programs XLA has compiled since its last call."""
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))

    def since() -> int:
        count = events.count("/jax/core/compile/backend_compile_duration")
        events.clear()
        return count

    return since


def small_fits(settings: Settings) -> Iterator[Row]:
    model, X, compiled = models.gaussian_hmm(4), synthetic.sequences(32, 50, 4, 4), _compilations()
    seconds, fitted = timed(model.fit, X, random_state=0)
    yield measurement("First fit of an HMM: 32 × 50 × 4, 4 states", seconds)
    yield measurement("Its compilations", compiled(), figure)
    others = {
        "another class": synthetic.sequences(29, 50, 4, 4, seed=1),
        "lengths 35 to 66": [x[: 35 + row] for row, x in enumerate(synthetic.sequences(32, 66, 4, 4, seed=2))],
        "length 300": synthetic.sequences(32, 300, 4, 4, seed=3),
    }
    for name, other in others.items():
        yield measurement(f"A later fit, on {name}", timed(model.fit, other, random_state=0)[0])
        yield measurement("Its compilations", compiled(), figure)
    yield measurement("One sample's first decompose", timed(fitted.decompose, X[:1], "state")[0])
    warm = median(timed(fitted.decompose, x[None], "state")[0] for x in X)
    yield measurement("One sample's later decompose, median", warm)


def first_results(settings: Settings) -> Iterator[Row]:
    """Under a factorised Q, the first kind of result compiles the loop of sweeps for all the others."""
    X = synthetic.sequences(32, 50, 4, 4)
    fitted = fit_steps(models.factorial_hmm(2, 4), X)(2)
    for method in ("free_energy", "posterior", "decompose"):
        yield measurement(f"Factorial HMM, 32 × 50 × 4: first {method}", timed(getattr(fitted, method), X)[0])


def terms(work: str, model: Any, data: Callable[[Settings], Any], settings: Settings) -> Iterator[Row]:
    X = data(settings)
    work = work.format(len(X))
    iteration, fitted = our_iteration(model, X, settings), fit_steps(model, X)(5)
    yield measurement(f"{work}: EM iteration", iteration)
    levels = ("total", "kind", "factor", "state", "configuration")
    calls = {f'decompose at "{level}"': partial(fitted.decompose, granularity=level) for level in levels}
    for name, call in {**calls, "posterior": fitted.posterior}.items():
        call(X)
        seconds = best_time(call, X)
        yield measurement(f"{work}: {name}", seconds)
        yield measurement(f"{work}: {name}, in EM iterations", seconds / iteration, figure)


def _classes(classes: int, each: int, steps: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.concatenate([synthetic.sequences(each, steps, channels, 4, seed) for seed in range(classes)])
    return X, np.arange(classes).repeat(each)


def _fit_and_apply(work: str, estimator: Any, X: np.ndarray, y: np.ndarray, compiled: Callable) -> Iterator[Row]:
    method = "predict" if hasattr(estimator, "predict") else "transform"
    yield measurement(f"{work}: fit", timed(estimator.fit, X, y)[0])
    yield measurement(f"{work}: first {method}", timed(getattr(estimator, method), X)[0])
    yield measurement(f"{work}: later {method}", best_time(getattr(estimator, method), X))
    yield measurement(f"{work}: compilations", compiled(), figure)


def estimator(name: str, settings: Settings) -> Iterator[Row]:
    X, y = _classes(10, settings.size(50, 6), 100, 4)
    work = f"{name}, HMMs of 10 classes, {len(X)} × 100 × 4"
    return _fit_and_apply(work, getattr(fd, name)(models.gaussian_hmm(4), random_state=0), X, y, _compilations())


def many_classes(settings: Settings) -> Iterator[Row]:
    X, y = _classes(101, settings.size(30), 16 * 16, 3)
    features = fd.FreeEnergyFeatures(models.grid_mixture(8), max_iter=20, random_state=0)
    work = f"FreeEnergyFeatures, grid mixtures of 101 classes, {len(X):,} × 16 × 16 × 3"
    return _fit_and_apply(work, features, X.reshape(-1, 16, 16, 3), y, _compilations())


def tenfold(work: str, model: Any, data: Callable[[Settings], Any], axis: int, settings: Settings) -> Iterator[Row]:
    """Fits of five iterations, once compiled. Memory is the rise of the process's peak, compiling included."""
    small = data(settings)
    large = sparse.vstack([small] * 10) if sparse.issparse(small) else np.concatenate([small] * 10, axis)
    before, seconds = peak_megabytes(), []
    for X in (small, large):
        fit_steps(model, X)(2)
        seconds.append(best_time(fit_steps(model, X), 5))
    work = f"{work}, to {' × '.join(f'{length:,}' for length in large.shape)}"
    yield measurement(f"{work}: fit", seconds[1])
    yield measurement(f"{work}: growth of a fit's time", seconds[1] / seconds[0], figure)
    yield measurement(f"{work}: memory beyond the data, MB", peak_megabytes() - before, figure)


def _points(settings: Settings) -> np.ndarray:
    return synthetic.clusters(settings.size(102_400, 500), 32, 32)


CASES = {
    "small-fits": small_fits,
    "first-results": first_results,
    "terms-hmm": partial(
        terms,
        "HMM, {:,} × 200 × 4, 8 states",
        models.gaussian_hmm(8),
        lambda settings: synthetic.sequences(settings.size(1024), 200, 4, 8),
    ),
    "terms-mixture": partial(terms, "Mixture, {:,} × 32, 32 components", models.gaussian_mixture(32), _points),
    "features": partial(estimator, "FreeEnergyFeatures"),
    "generative-classifier": partial(estimator, "GenerativeClassifier"),
    "classifier": partial(estimator, "FreeEnergyClassifier"),
    "many-classes": many_classes,
    "tenfold-samples": partial(tenfold, "Mixture, ten times the samples", models.gaussian_mixture(32), _points, 0),
    "tenfold-length": partial(
        tenfold,
        "HMM, ten times the length",
        models.gaussian_hmm(8),
        lambda settings: synthetic.sequences(1, settings.size(100_000, 500), 4, 8),
        1,
    ),
    "tenfold-nonzeros": partial(
        tenfold,
        "pLSA, ten times the non-zeros",
        models.plsa(40),
        lambda settings: synthetic.corpus(np.full(settings.size(2048), 150), 20_000, 40),
        0,
    ),
}
