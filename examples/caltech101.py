"""Objects of Caltech101, with 30 training images a class: mean accuracy per class, in percent."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
from datasets import read_images
from descriptors import dense_sift
from fedecomp.models import pim
from index_maps import OPTIONS, PARTS, four_terms_per_part, readings
from joblib import Memory
from methods import default, hold_back, kernel_ridge, plain, svm
from mixtures import SharedMixture, reduced_sift
from protocol import Rows, Split, parse_options, random_splits, report

import fedecomp as fd

CELLS = {"row": 3, "column": 3}


def describe(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image as 16 x 16 colours and as a grid of SIFT descriptors, and its class."""
    images, labels = read_images(folder, ".jpg", (128, 128), "RGB")
    pixels = np.stack([cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA) for image in images])
    grey = np.stack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])
    return pixels / np.float32(255), dense_sift(grey, widths=(3, 6), step=6), labels


def recipe(pixels: np.ndarray, split: Split) -> Rows:
    """A PIM for each class from half of its training images, and an RBF SVM on the other half's terms."""
    generative, rest = hold_back(split, 0.5)
    classes = fd.GenerativeClassifier(pim(PARTS), random_state=split.seed, **OPTIONS)
    classes.fit(pixels[generative], split.labels[generative])
    yield "Paper's recipe", svm(four_terms_per_part(classes.models_, pixels[rest.both]), rest)


def best(sift: np.ndarray, split: Split) -> Rows:
    mixture = SharedMixture(reduced_sift(sift, 40, split), 64, CELLS, split)
    yield "Best model's terms", kernel_ridge(mixture.term_distances(by_channel=True), split)
    yield "Its Fisher scores", kernel_ridge(mixture.score_distances(), split)


def main() -> None:
    options = parse_options(__doc__, ["default", "recipe", "baseline", "best", "readings"])
    pixels, sift, labels = Memory(options.cache, mmap_mode="r", verbose=0).cache(describe)(options.folder)
    methods = {
        "default": partial(default, pim(PARTS), pixels, **OPTIONS),
        "recipe": partial(recipe, pixels),
        "baseline": partial(plain, pixels, "pixels"),
        "best": partial(best, sift),
        "readings": partial(readings, pixels, CELLS),
    }
    report({"Caltech101": (random_splits(labels, 30, options), methods)}, options)


if __name__ == "__main__":
    main()
