"""Fit, decompose and classify with every shipped model, on real data and on a grid of sizes.

    python tests/sweep.py --crops FOLDER [--part 1/2] [--models ...] [--data ...] [--channels ...] [--states ...]

A case passes if its terms are finite and sum to F, no history rises, and the classifier gives probabilities; on
scikit-learn's data it must also beat guessing the commonest class. A `LimitError` counts as a refusal. Cases run in a
worker process, so that a crash or a time-out ends only its own case.
"""

import argparse
import faulthandler
import multiprocessing
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from checks import assert_sums_to
from PIL import Image
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning

import fedecomp as fd
from fedecomp import models
from fedecomp.data import take_samples

CHANNELS = (1, 9, 65, 800)
STATES = (1, 2, 8, 9, 100)
REAL = ("wine", "cancer", "digits", "crops")
REAL_STATES = 3
CROPS = 100  # Of each class, for training and again for testing.
BINS = 4
RANDOM_SHAPE = (40, 2, 3)  # Samples, rows, columns.
# A held-out part saves the classifier's fits for cross-validation. Wine gets the defaults.
LARGE_OPTIONS = {"generative_size": 0.7}
RANDOM_OPTIONS = LARGE_OPTIONS | {"max_iter": 4, "tol": 0, "infer_sweeps": 10}


class Task(NamedTuple):
    """The same samples in each form that a model can take. Even samples train, and odd ones test."""

    y: np.ndarray
    vectors: np.ndarray  # (samples, channels)
    sequences: np.ndarray  # (samples, time, channels)
    images: np.ndarray  # (samples, rows, columns, channels)
    symbols: np.ndarray  # (samples, time), of codes


def binned(vectors):
    """Each column as the codes of its quantiles."""
    edges = np.quantile(vectors, np.arange(1, BINS) / BINS, axis=0)
    return (vectors[:, None] > edges).sum(axis=1)


def from_images(images, y):
    """Grey images, whose rows are the steps of a sequence. A table's row is an image one pixel wide."""
    vectors = images.reshape(len(images), -1)
    return Task(y, vectors, images, images[..., None], binned(vectors))


def read_crops(folder):
    """Crops of the training set 1 at even places, and of the test set T1 at odd ones."""
    paths = []
    for label in ("non-ped_examples", "ped_examples"):
        sets = [sorted((folder / name / label).glob("*.pgm")) for name in ("1", "T1")]
        if min(map(len, sets)) < CROPS:
            raise FileNotFoundError(f"Expected at least {CROPS} PGM files in {folder}/1/{label} and in T1/{label}.")
        # Neighbouring files are shifted copies of one crop, so the subset is spread out.
        spread = [files[:: len(files) // CROPS][:CROPS] for files in sets]
        paths += [path for pair in zip(*spread, strict=True) for path in pair]
    images = np.array([np.asarray(Image.open(path)) for path in paths])
    return from_images(images, np.repeat([0, 1], 2 * CROPS))


def real_task(name, crops):
    if name == "crops":
        return read_crops(crops)
    if name == "digits":
        digits = datasets.load_digits()
        return from_images(digits.images, digits.target)
    X, y = {"wine": datasets.load_wine, "cancer": datasets.load_breast_cancer}[name](return_X_y=True)
    return from_images(X[..., None], y)


def random_task(channels):
    """Two classes of noise with different means. A sequence of symbols has one symbol for each channel."""
    random = np.random.default_rng(channels)
    samples = RANDOM_SHAPE[0]
    y = np.arange(samples) // 2 % 2
    images = random.normal(size=(*RANDOM_SHAPE, channels)) + y[:, None, None, None]
    sequences = images.reshape(samples, -1, channels)
    symbols = random.integers(channels, size=sequences.shape[:2])
    symbols[0, 0] = channels - 1
    return Task(y, sequences[:, 0], sequences, images, symbols)


def with_clock(task):
    samples, steps, _ = task.sequences.shape
    return {"x": task.sequences, "u": np.tile(np.linspace(-1, 1, steps)[:, None], (samples, 1, 1))}


def naive_bayes(states, task):
    """One hidden class above every binned column."""
    columns = {f"x{index}": column for index, column in enumerate(binned(task.vectors).T)}
    categories = {name: list(range(BINS)) for name in columns}
    return models.discrete_network([("z", name) for name in columns], {"z": states}, categories), columns


# By name, a function from the number of states and a task to the model and its X.
MODELS = {
    "gaussian_mixture-diag": lambda n, task: (models.gaussian_mixture(n, "diag"), task.vectors),
    "gaussian_mixture-spherical": lambda n, task: (models.gaussian_mixture(n, "spherical"), task.vectors),
    "gaussian_mixture-full": lambda n, task: (models.gaussian_mixture(n, "full"), task.vectors),
    "gaussian_mixture-tied": lambda n, task: (models.gaussian_mixture(n, "tied"), task.vectors),
    "gaussian_hmm-diag": lambda n, task: (models.gaussian_hmm(n, "diag"), task.sequences),
    "gaussian_hmm-spherical": lambda n, task: (models.gaussian_hmm(n, "spherical"), task.sequences),
    "gaussian_hmm-full": lambda n, task: (models.gaussian_hmm(n, "full"), task.sequences),
    "gaussian_hmm-tied": lambda n, task: (models.gaussian_hmm(n, "tied"), task.sequences),
    "bayesian_gaussian_mixture": lambda n, task: (models.bayesian_gaussian_mixture(n), task.vectors),
    "student_t_mixture": lambda n, task: (models.student_t_mixture(n), task.vectors),
    "latent_class": lambda n, task: (models.latent_class(n), binned(task.vectors)),
    "ppca": lambda n, task: (models.ppca(n), task.vectors),
    "factor_analyser_mixture": lambda n, task: (models.factor_analyser_mixture(n, 2), task.vectors),
    "linear_dynamical_system": lambda n, task: (models.linear_dynamical_system(n), task.sequences),
    "switching_dynamical_system": lambda n, task: (models.switching_dynamical_system(n, 2), task.sequences),
    "categorical_hmm": lambda n, task: (models.categorical_hmm(n, range(task.symbols.max() + 1)), task.symbols),
    "mixture_hmm": lambda n, task: (models.mixture_hmm(n, 2), task.sequences),
    "autoregressive_hmm": lambda n, task: (models.autoregressive_hmm(n), task.sequences),
    "input_output_hmm": lambda n, task: (models.input_output_hmm(n), with_clock(task)),
    "factorial_hmm": lambda n, task: (models.factorial_hmm(2, n), task.sequences),
    "coupled_hmm": lambda n, task: (models.coupled_hmm(2, n), {"x0": task.sequences, "x1": task.sequences[:, ::-1]}),
    "pim": lambda n, task: (models.pim(n), task.images),
    "grid_mixture": lambda n, task: (models.grid_mixture(n), task.images),
    "plsa": lambda n, task: (models.plsa(n), binned(task.vectors)),
    "lda": lambda n, task: (models.lda(n), binned(task.vectors)),
    "discrete_network": naive_bayes,
}


class Case(NamedTuple):
    """A model on a real data set, or on "random" data with this many channels."""

    model: str
    data: str
    states: int = REAL_STATES
    channels: int | None = None

    def __str__(self):
        data = self.data if self.channels is None else f"{self.channels} channels"
        return f"{self.model:27} {data:13} {self.states:3} states"


class Outcome(NamedTuple):
    verdict: str  # "ok", "refused" or "FAILED"
    detail: str
    seconds: float  # Of CPU; by the clock if the worker died.


def check(case, crops=None):
    """Run one case, and return its test accuracy. The class models of one classifier serve every check."""
    is_random = case.data == "random"
    task = random_task(case.channels) if is_random else real_task(case.data, crops)
    model, X = MODELS[case.model](case.states, task)
    train, test = take_samples(X, slice(0, None, 2)), take_samples(X, slice(1, None, 2))
    y_train, y_test = task.y[0::2], task.y[1::2]
    options = RANDOM_OPTIONS if is_random else {} if case.data == "wine" else LARGE_OPTIONS
    classifier = fd.FreeEnergyClassifier(model, random_state=0, progress=False, **options).fit(train, y_train)

    for fit in classifier.models_:
        history = fit.history
        assert np.isfinite(history).all(), "a history is not finite"
        rise = np.diff(history).max(initial=0)
        assert rise <= 1e-9 * max(np.abs(history).min(), 1), f"a history rises by {rise:.3g}"
        assert_sums_to(fit.decompose(test), fit.free_energy(test))

    probabilities = classifier.predict_proba(test)
    assert np.allclose(probabilities.sum(axis=1), 1), "the probabilities do not sum to 1"
    accuracy = np.mean(classifier.classes_[probabilities.argmax(axis=1)] == y_test)
    guessing = np.bincount(y_test).max() / len(y_test)
    # On so few raw crops, scikit-learn's diagonal mixtures are near chance too.
    has_floor = case.data not in ("random", "crops")
    assert not has_floor or accuracy > guessing, f"an accuracy of {accuracy:.3f} is no better than guessing"
    return accuracy


def attempt(case, crops, time_limit):
    """In the worker: the outcome of a case. Past the time limit, the worker shows where it is and exits."""
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, time_limit)
    faulthandler.dump_traceback_later(10 * time_limit, exit=True)  # A deadlock uses no CPU.
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            verdict, detail = "ok", f"accuracy {check(case, crops):.3f}"
        except fd.LimitError as error:
            verdict, detail = "refused", str(error)
        except Exception as error:
            traceback.print_exc()
            verdict, detail = "FAILED", f"{type(error).__name__}: {error}"
    signal.setitimer(signal.ITIMER_PROF, 0)
    faulthandler.cancel_dump_traceback_later()
    notes = [detail, *(f"{warning.category.__name__}: {warning.message}" for warning in caught[:1])]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    summary = "; ".join(note.splitlines()[0][:200] for note in notes)
    return Outcome(verdict, f"{summary} [worker's peak {peak:.1f} GiB]", time.process_time() - start)


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def outcomes(cases, crops, time_limit):
    worker = new_worker()
    for case in cases:
        start = time.monotonic()
        try:
            yield worker.submit(attempt, case, crops, time_limit).result()
        except BrokenProcessPool:
            yield Outcome("FAILED", "the worker crashed or ran out of time", time.monotonic() - start)
            worker = new_worker()
    worker.shutdown()


def selected_cases(options):
    cases = []
    for model in options.models:
        cases += [Case(model, data) for data in options.data if data != "random"]
        if "random" in options.data:
            cases += [Case(model, "random", n, channels) for channels in options.channels for n in options.states]
    part, parts = map(int, options.part.split("/"))
    return cases[part - 1 :: parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crops", type=Path, help="the unpacked Daimler pedestrian crops")
    parser.add_argument("--part", default="1/1", help="i/n runs every n-th case, from the i-th")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
    parser.add_argument("--data", nargs="+", choices=[*REAL, "random"], default=[*REAL, "random"])
    parser.add_argument("--channels", nargs="+", type=int, default=CHANNELS, help="of the random data")
    parser.add_argument("--states", nargs="+", type=int, default=STATES, help="on the random data")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds of CPU for one case")
    options = parser.parse_args()
    if "crops" in options.data and options.crops is None:
        parser.error("give the folder of the crops with --crops, or leave them out with --data")

    cases, verdicts, seconds = selected_cases(options), Counter(), 0.0
    for case, outcome in zip(cases, outcomes(cases, options.crops, options.time_limit), strict=True):
        print(f"{case} {outcome.seconds:6.1f} s  {outcome.verdict:7} {outcome.detail}", flush=True)
        verdicts[outcome.verdict] += 1
        seconds += outcome.seconds
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("ok", "refused", "FAILED")), f"in {seconds:.0f} s")
    sys.exit(verdicts["FAILED"] > 0)


if __name__ == "__main__":
    main()
