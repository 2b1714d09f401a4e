"""Pickles that release 0.2.0 wrote, each with the results that it gave then.

`tests/files/0.2.0` came from commit 308295e, by
`python -c "import released_0_2_0; released_0_2_0.write('files/0.2.0')"`. Never write that folder again.
"""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from released import BLOBS, CHAIN, CLASSES, FITS, MIXTURE, QUICK, SERIES, TABLE, WORDS, estimator_results, fit_results

import fedecomp as fd
from fedecomp import models

HMM = models.categorical_hmm(2)


class Pickled(NamedTuple):
    """`make` gives the object that was pickled, and its results are those on `X`."""

    make: Callable[[], Any]
    X: Any
    goes_on: bool = False


def known_after_data():
    """It has seen all three letters, so it can read words that lack the first."""
    known = HMM.with_params(CHAIN, infer_sweeps=50)
    known.free_energy(WORDS)
    return known


PICKLED_FITS = {
    "fit": Pickled(FITS["categorical_hmm"].make, WORDS, goes_on=True),
    "with-q": Pickled(lambda: MIXTURE.with_q(fd.posterior("weight")).fit(TABLE, **QUICK), TABLE),
    "known-after-data": Pickled(known_after_data, ["cb", "bcc"]),
    "known-before-data": Pickled(lambda: MIXTURE.with_params(BLOBS, dtype="float32"), TABLE),
}
PICKLED_ESTIMATORS = {
    "classifier": Pickled(lambda: fd.FreeEnergyClassifier(MIXTURE, **QUICK).fit(TABLE, CLASSES), TABLE),
    "factorised": Pickled(
        lambda: fd.FreeEnergyFeatures(models.factorial_hmm(2, 2), **QUICK).fit(SERIES, CLASSES[:8]), SERIES
    ),
}


def write(folder):
    folder, results = Path(folder), {}
    folder.mkdir()
    warnings.simplefilter("error")
    for name, case in (PICKLED_FITS | PICKLED_ESTIMATORS).items():
        made = case.make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        if name in PICKLED_FITS:
            results[name] = fit_results(made, case.X, case.goes_on)
        else:
            results[name] = estimator_results(made, case.X)
    flat = {f"{name}/{key}": value for name, found in results.items() for key, value in found.items()}
    np.savez_compressed(folder / "results.npz", allow_pickle=False, **flat)
