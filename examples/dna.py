"""Promoters and splice junctions, two thirds for training: mean accuracy per class, in percent."""

from functools import partial

import numpy as np
from datasets import read_dna
from fedecomp.models import categorical_hmm, latent_class
from methods import default, plain, recipe, shared
from protocol import Method, parse_options, random_splits, report

STATES = 4
OPTIONS = {"max_iter": 30}


def methods(letters: np.ndarray) -> dict[str, Method]:
    return {
        "default": partial(default, categorical_hmm(STATES), letters, **OPTIONS),
        "recipe": partial(recipe, categorical_hmm(STATES), letters, **OPTIONS),
        "baseline": partial(plain, letters[..., None] == np.arange(4), "one-hot letters"),
        "best": partial(
            shared, latent_class(4), letters, granularity={"x": ("z", "item", "x"), "*": "state"}, **OPTIONS
        ),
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
