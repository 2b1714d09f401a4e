"""Promoters and splice junctions, two thirds for training: mean accuracy per class, in percent."""

from functools import partial

import numpy as np
from datasets import read_dna
from fedecomp.models import categorical_hmm, latent_class
from methods import default, plain, recipe, terms_and_scores
from protocol import Method, parse_options, random_splits, report

STATES = 4
BY_LETTER = {"x": ("item", "x")}
OPTIONS = {"max_iter": 30, "tol": 0}


def methods(letters: np.ndarray) -> dict[str, Method]:
    return {
        "default": partial(default, categorical_hmm(STATES), letters, **OPTIONS),
        "recipe": partial(recipe, categorical_hmm(STATES), letters, **OPTIONS),
        "baseline": partial(plain, letters[..., None] == np.arange(4), "one-hot letters"),
        # A single latent class is a table of letters for each position: a position weight matrix.
        "best": partial(terms_and_scores, latent_class(1), letters, granularity=BY_LETTER, per_class=True, **OPTIONS),
    }


def main() -> None:
    options = parse_options(__doc__, ["default", "recipe", "baseline", "best"])
    columns = {}
    for name in "promoters", "splice":
        letters, labels = read_dna(options.folder / f"{name}.data")
        columns[name.capitalize()] = (random_splits(labels, 2 / 3, options), methods(letters))
    report(columns, options)


if __name__ == "__main__":
    main()
