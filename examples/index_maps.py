"""The paper's recipe for the probabilistic index map (PIM), and other readings of it."""

from collections.abc import Sequence

import numpy as np
from fedecomp.models import pim
from methods import reading
from protocol import Rows, Split

import fedecomp as fd
from fedecomp.api import Fitted, decompose_all

PARTS = 3
OPTIONS = {"max_iter": 20, "tol": 0, "infer_sweeps": 5}


def four_terms_per_part(fits: Sequence[Fitted], X: np.ndarray) -> np.ndarray:
    """Eq. 9-12 under each fit: a part's entropy, its pixels' fit, its shape's fit, and all its palette's terms."""
    grouped = [
        terms.group(lambda c: (c.at["s"], (c.kind, c.factor) if c.factor in ("s", "x") else "palette"))
        for terms in decompose_all(fits, X, "state", ())
    ]
    return np.hstack([terms.values for terms in grouped])


def readings(X: np.ndarray, cells: dict[str, int], split: Split) -> Rows:
    """Who sees the training set, the number of parts, and whether the terms keep their place."""
    for name, parts, keep, share in (
        ("3 parts, halves", PARTS, (), 0.5),
        ("3 parts", PARTS, (), None),
        ("3 parts, cells", PARTS, cells, None),
        ("8 parts, cells", 8, cells, None),
    ):
        features = fd.FreeEnergyFeatures(pim(parts), keep=keep, random_state=split.seed, **OPTIONS)
        yield from reading(name, features, X, split, share)
