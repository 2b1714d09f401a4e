"""Pedestrians against background on the Daimler crops: area under the ROC curve, in percent."""

from functools import partial
from pathlib import Path

import numpy as np
from datasets import read_images
from descriptors import normalised_patches
from fedecomp.models import pim
from index_maps import OPTIONS, PARTS, four_terms_per_part, readings
from joblib import Memory
from methods import default, hold_back, kernel_ridge, plain, svm
from mixtures import SharedMixture
from protocol import Rows, Split, parse_options, report

SETS = ("1", "2", "3", "T1", "T2")
THINNING = 5  # Neighbouring files are shifted copies of one crop, so training keeps every fifth.
CELLS = {"row": 6, "column": 3}


def read_sets(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The crops, whether each shows a pedestrian, and the name of its set."""
    images, labels = zip(*(read_images(folder / name, ".pgm", (18, 36)) for name in SETS), strict=True)
    return np.concatenate(images), np.concatenate(labels) == "ped_examples", np.repeat(SETS, [*map(len, labels)])


def split_by_set(labels: np.ndarray, sets: np.ndarray, validate: bool) -> Split:
    """Train on sets 1 to 3 and test on T1 and T2; or train on 2 and 3 and validate on 1."""
    if validate:
        train, test = np.flatnonzero(np.isin(sets, SETS[1:3])), np.flatnonzero(sets == SETS[0])[::THINNING]
    else:
        train, test = np.flatnonzero(np.isin(sets, SETS[:3])), np.flatnonzero(np.isin(sets, SETS[3:]))
    return Split(labels, train[::THINNING], test, auc=True)


def recipe(pixels: np.ndarray, split: Split) -> Rows:
    """One PIM, of half of the training pedestrians, and an RBF SVM on the other half's terms."""
    generative, rest = hold_back(split, 0.5)
    fit = pim(PARTS).fit(pixels[generative[split.labels[generative]]], random_state=split.seed, **OPTIONS)
    terms = four_terms_per_part([fit], pixels[rest.both])
    yield "Free energy under the pedestrians' model", -terms[len(rest.train) :].sum(axis=1)
    yield "Paper's recipe", svm(terms, rest)


def mixture(images: np.ndarray, split: Split) -> SharedMixture:
    return SharedMixture(lambda rows: normalised_patches(images[rows], side=3, floor=2), 64, CELLS, split)


def best(images: np.ndarray, split: Split) -> Rows:
    yield "Best model's terms", kernel_ridge(mixture(images, split).term_distances(by_channel=False), split)


def fisher(images: np.ndarray, split: Split) -> Rows:
    yield "Its Fisher scores", kernel_ridge(mixture(images, split).score_distances(), split)


def main() -> None:
    options = parse_options(__doc__, ["default", "recipe", "baseline", "best", "fisher", "readings"])
    images, labels, sets = Memory(options.cache, verbose=0).cache(read_sets)(options.folder)
    pixels = images[..., None] / np.float32(255)
    methods = {
        "default": partial(default, pim(PARTS), pixels, **OPTIONS),
        "recipe": partial(recipe, pixels),
        "baseline": partial(plain, pixels, "pixels"),
        "best": partial(best, images),
        "fisher": partial(fisher, images),
        "readings": partial(readings, pixels, CELLS),
    }
    report({"Pedestrians": ([split_by_set(labels, sets, options.validate)], methods)}, options)


if __name__ == "__main__":
    main()
