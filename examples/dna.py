"""Promoters and splice junctions, two thirds for training: mean accuracy per class, in percent."""

from functools import partial

import numpy as np
from datasets import read_dna
from fedecomp.models import categorical_hmm, latent_class
from methods import default, plain, recipe, terms_and_scores
from protocol import Method, Rows, Split, parse_options, random_splits, report
from sklearn.utils.class_weight import compute_sample_weight

import fedecomp as fd

STATES = 4
BY_LETTER = {"x": ("item", "x")}
OPTIONS = {"max_iter": 30, "tol": 0}


def balanced(letters: np.ndarray, split: Split) -> Rows:
    """The default classifier with the classes weighted equally, as the score and the generative rule weight them."""
    classifier = fd.FreeEnergyClassifier(categorical_hmm(STATES), random_state=split.seed, **OPTIONS)
    classifier.fit(letters[split.train], split.y, sample_weight=compute_sample_weight("balanced", split.y))
    yield "Default classifier, equal class weights", classifier.decision_function(letters[split.test])


def methods(letters: np.ndarray) -> dict[str, Method]:
    return {
        "default": partial(default, categorical_hmm(STATES), letters, **OPTIONS),
        "balanced": partial(balanced, letters),
        "recipe": partial(recipe, categorical_hmm(STATES), letters, **OPTIONS),
        "baseline": partial(plain, letters[..., None] == np.arange(4), "one-hot letters"),
        # A single latent class is a table of letters for each position: a position weight matrix.
        "best": partial(terms_and_scores, latent_class(1), letters, granularity=BY_LETTER, per_class=True, **OPTIONS),
    }


def main() -> None:
    options = parse_options(__doc__, ["default", "balanced", "recipe", "baseline", "best"])
    columns = {}
    for name in "promoters", "splice":
        letters, labels = read_dna(options.folder / f"{name}.data")
        columns[name.capitalize()] = (random_splits(labels, 2 / 3, options), methods(letters))
    report(columns, options)


if __name__ == "__main__":
    main()
