"""Silhouettes of MPEG-7 as curvature sequences, half for training: mean accuracy per class, in percent."""

from functools import partial
from pathlib import Path

import numpy as np
from datasets import read_silhouettes
from descriptors import curvature, outline
from fedecomp.models import gaussian_hmm
from joblib import Memory
from methods import default, hold_back, plain, svm, terms_and_scores
from protocol import Rows, Split, parse_options, random_splits, report

import fedecomp as fd

STATES = 4
SHARES = (0.1, 0.3, 0.5, 0.7)
COMPARED = 0.3  # The best share of the paper, at which the rival score spaces are run too.
SPACES = {"Terms": fd.FreeEnergyFeatures, "Fisher": partial(fd.FisherFeatures, per_class=True), "TOP": fd.TOPFeatures}
BY_CHANNEL = {"x": ("z", "channel"), "*": "state"}
OPTIONS = {"max_iter": 30, "tol": 0, "dtype": "float32"}


def describe(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each shape's angles between 64 equal segments, its angles at six scales at 128 points, and its class."""
    shapes, labels = read_silhouettes(folder)
    angles = np.stack([curvature(outline(shape, 64, blur=0.5)) for shape in shapes])
    scales = np.stack([curvature(outline(shape, 128, blur=0.5), (1, 2, 4, 8, 16, 32)) for shape in shapes])
    return angles, scales, labels


def histograms(angles: np.ndarray, bins: int = 32) -> np.ndarray:
    """The square roots of each sequence's histogram of angles."""
    return np.sqrt([np.histogram(sequence, bins, range=(-np.pi, np.pi))[0] for sequence in angles])


def table_1(angles: np.ndarray, share: float, split: Split) -> Rows:
    """Class HMMs on `share` of the training set, and SVMs on the rest, in each of the paper's score spaces."""
    generative, rest = hold_back(split, share)
    for name in SPACES if share == COMPARED else ["Terms"]:
        features = SPACES[name](gaussian_hmm(STATES), random_state=split.seed, **OPTIONS)
        values = features.fit(angles[generative], split.labels[generative]).transform(angles[rest.both])
        yield f"{name}, linear SVM", svm(values, rest, "linear")
        yield f"{name}, RBF SVM", svm(values, rest)


def main() -> None:
    options = parse_options(__doc__, ["default", "baseline", "best", "sweep"])
    angles, scales, labels = Memory(options.cache, verbose=0).cache(describe)(options.folder)
    splits = random_splits(labels, 10, options)
    methods = {
        "default": partial(default, gaussian_hmm(STATES), angles, **OPTIONS),
        "baseline": partial(plain, histograms(angles), "histogram of angles"),
        "best": partial(terms_and_scores, gaussian_hmm(32), scales, granularity=BY_CHANNEL, per_class=False, **OPTIONS),
    }
    sweep = {f"HMMs on {share:.0%}": (splits, {"sweep": partial(table_1, angles, share)}) for share in SHARES}
    report({"MPEG-7": (splits, methods), **sweep}, options)


if __name__ == "__main__":
    main()
