"""A fit on a 10 GB memory map in the temporary folder, with the process's own memory capped at 3 GB (Linux)."""

import resource
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np

from benchmarks import synthetic
from benchmarks.harness import Row, Settings, fit_steps, measurement, timed
from fedecomp import models


def capped_fit(settings: Settings) -> Iterator[Row]:
    points = synthetic.clusters(39_063, 32, 8)
    with TemporaryFile() as file:
        for _ in range(settings.size(1000)):
            points.tofile(file)
        X = np.memmap(file, float, "r").reshape(-1, 32)
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))
        seconds, _ = timed(fit_steps(models.gaussian_mixture(8), X), 3)
    yield measurement(f"Mixture, 8 components, 3 iterations on {X.nbytes / 1e9:.3g} GB", seconds)


CASES = {"capped-fit": capped_fit}
