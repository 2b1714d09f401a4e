"""Scenes of the paper's Table 2, with 100 training images a class: mean accuracy per class, in percent."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from datasets import read_images
from descriptors import dense_sift
from fedecomp.models import plsa
from joblib import Memory
from methods import default, kernel_ridge, plain, reading, recipe
from mixtures import SharedMixture, reduced_sift
from numpyro.distributions import Categorical
from numpyro.distributions.constraints import simplex
from protocol import Rows, Split, parse_options, random_splits, report
from sklearn.cluster import MiniBatchKMeans

import fedecomp as fd

NATURAL = ["Coast", "Forest", "Mountain", "OpenCountry"]
MAN_MADE = ["Highway", "InsideCity", "Street", "TallBuilding"]
SETS = {
    "OT natural": NATURAL,
    "OT man-made": MAN_MADE,
    "OT": NATURAL + MAN_MADE,
    "FP": [*NATURAL, *MAN_MADE, "Bedroom", "Kitchen", "LivingRoom", "Office", "Suburb"],
}
WIDTHS = (4, 8, 12)  # Bins of 4 pixels give the paper's 16 x 16 patches.
WORDS, TOPICS, BANDS = 175, 40, 4
OPTIONS = {"max_iter": 50, "tol": 0, "infer_sweeps": 30, "dtype": "float32"}


def describe(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The SIFT descriptors and classes of the FP images, which include the other three sets."""
    images, labels = read_images(folder, ".jpg", (256, 256))
    kept = np.isin(labels, SETS["FP"])
    return dense_sift(images[kept], WIDTHS, step=8), labels[kept]


def count_words(sift: np.ndarray, train: np.ndarray, seed: int) -> np.ndarray:
    """Counts of (images, horizontal bands, words), with a codebook learned from the training images."""
    small = sift[:, :, :: len(WIDTHS)]
    sample = np.random.default_rng(seed).choice(small[train].reshape(-1, 128), 60_000).astype(np.float32)
    codebook = MiniBatchKMeans(WORDS, random_state=seed).fit(sample)
    words = (codebook.predict(grid.reshape(-1, 128).astype(np.float32)).reshape(BANDS, -1) for grid in small)
    return np.array([[np.bincount(band, minlength=WORDS) for band in bands] for bands in words])


def mixture_distances(sift: np.ndarray, split: Split) -> dict[str, np.ndarray]:
    mixture = SharedMixture(reduced_sift(sift, 64, split), 64, {"row": 3}, split)
    terms, scores = mixture.term_distances(by_channel=True), mixture.score_distances()
    return {"Best model's terms": terms, "Its Fisher scores": scores, "Terms and Fisher scores": terms + scores}


def restrict(whole: Split, classes: list[str]) -> Split:
    train, test = (rows[np.isin(whole.labels[rows], classes)] for rows in (whole.train, whole.test))
    return Split(whole.labels, train, test, whole.seed)


def best(whole: Split, distances: dict[str, np.ndarray], split: Split) -> Rows:
    """Classify one set by its part of the distances between all the FP images."""
    part = np.ix_(np.isin(whole.both, split.both), np.isin(whole.train, split.train))
    for name, squared in distances.items():
        yield name, kernel_ridge(squared[part], split)


@fd.model(data={"word": fd.counts("band token")})
def banded_plsa(topics: int) -> None:
    """pLSA whose terms can keep the horizontal band that each word came from."""
    words = fd.param("words", (topics, fd.size("word")), simplex)
    mix = fd.param("mix", (topics,), simplex, per_sample=True)
    with fd.plate("band"), fd.plate("token"):
        topic = fd.latent("topic", Categorical(mix))
        fd.observe("word", Categorical(words[topic]))


def readings(bands: np.ndarray, split: Split) -> Rows:
    """Who sees the training set, the number of topics, and which axes the terms keep."""
    features = partial(fd.FreeEnergyFeatures, random_state=split.seed, **OPTIONS)
    counts = bands.sum(axis=1)
    yield from reading("By topic, halves", features(plsa(TOPICS)), counts, split, share=0.5)
    yield from reading("By topic", features(plsa(TOPICS)), counts, split)
    yield from reading("By topic, 10 topics", features(plsa(10)), counts, split)
    yield from reading("By factor", features(plsa(TOPICS), "factor"), counts, split)
    yield from reading("By word", features(plsa(TOPICS), {"word": ("word",), "*": "factor"}), counts, split)
    yield from reading("By topic and band", features(banded_plsa(TOPICS), keep=("band",)), bands, split)


def main() -> None:
    options = parse_options(__doc__, ["default", "recipe", "baseline", "best", "readings"])
    memory = Memory(options.cache, mmap_mode="r", verbose=0)
    sift, labels = memory.cache(describe)(options.folder)
    wholes = {split.seed: split for split in random_splits(labels, 100, options)}
    bands: Callable[[int], np.ndarray] = cache(lambda seed: count_words(sift, wholes[seed].train, seed))
    distances = cache(lambda seed: mixture_distances(sift, wholes[seed]))
    methods = {
        "default": lambda split: default(plsa(TOPICS), bands(split.seed).sum(axis=1), split, **OPTIONS),
        "recipe": lambda split: recipe(plsa(TOPICS), bands(split.seed).sum(axis=1), split, **OPTIONS),
        "baseline": lambda split: plain(np.sqrt(bands(split.seed).sum(axis=1)), "word histogram", split),
        "best": lambda split: best(wholes[split.seed], distances(split.seed), split),
    }
    columns = {
        name: ([restrict(whole, classes) for whole in wholes.values()], methods) for name, classes in SETS.items()
    }
    columns["FP"] = (columns["FP"][0], methods | {"readings": lambda split: readings(bands(split.seed), split)})
    report(columns, options)


if __name__ == "__main__":
    main()
