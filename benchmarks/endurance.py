"""One process scores 5000 rows with random gaps one at a time, and then fits 100 shapes of one model (Linux).

Its resident memory and its memory mappings are read after each fifth of each part. They should level off.
"""

import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, Settings, fit_steps
from fedecomp import models

_NODES, _READINGS = 20, 5


def _footprint() -> tuple[int, int]:
    """Resident MB, and memory mappings."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() // 10**6, len(Path("/proc/self/maps").read_text().splitlines())


def _watched(work: str, count: int, do: Callable[[int], object]) -> Iterator[Row]:
    """Call `do(0)` to `do(count - 1)`, with readings in between."""
    readings = []
    for stretch in np.array_split(np.arange(count), _READINGS):
        for i in stretch:
            do(int(i))
        readings.append(_footprint())
    megabytes, mappings = (", ".join(f"{value:,}" for value in series) for series in zip(*readings, strict=True))
    yield {"Work": work, "Resident MB": megabytes, "Mappings": mappings}


def rows_then_shapes(settings: Settings) -> Iterator[Row]:
    rng, names = np.random.default_rng(0), [f"n{i}" for i in range(_NODES)]
    edges = [(names[parent], names[child]) for child in range(1, _NODES) for parent in sorted({child // 2, child - 1})]
    table = dict(zip(names, rng.integers(3, size=(_NODES, 1000)), strict=True))
    network = fit_steps(models.discrete_network(edges), table)(2)

    def score_row(_: int) -> None:
        row = np.where(rng.random(_NODES) < 0.2, np.nan, rng.integers(3, size=_NODES))
        X = dict(zip(names, row[:, None], strict=True))
        network.free_energy(X)
        network.decompose(X)
        network.posterior(X)

    def fit_shape(i: int) -> None:
        X = rng.normal(size=(200, 2 + i))
        fit_steps(models.gaussian_mixture(3), X)(2).decompose(X)

    rows, shapes = settings.size(5000, _READINGS), settings.size(100, _READINGS)
    yield from _watched(f"{rows:,} rows of a {_NODES}-node network", rows, score_row)
    yield from _watched(f"{shapes} shapes of a mixture", shapes, fit_shape)


CASES = {"rows-then-shapes": rows_then_shapes}
