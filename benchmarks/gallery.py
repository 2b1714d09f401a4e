"""Every shipped model: a first fit of two iterations, compiling included, and the time of one later iteration.

An element is one vector, step, pixel or non-zero. The multiply-adds are an estimate of the leading terms of one E-step
and its statistics, for code written by hand.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import synthetic
from benchmarks.harness import Row, Settings, duration, figure, fit_steps, later_iteration, timed
from fedecomp import models

K, C, D = 8, 8, 4  # states, channels, hidden dimensions
GAUSSIANS, CHAIN = 4 * C * K, 3 * K * K
TREE = [(f"n{(node - 1) // 2}", f"n{node}") for node in range(1, 7)]


def _sequences(samples: int) -> np.ndarray:
    return synthetic.sequences(samples, 200, C, K)


def _symbols(samples: int) -> np.ndarray:
    return np.digitize(_sequences(samples), [-1, 0, 1])


def _vectors(samples: int) -> np.ndarray:
    return _sequences(samples).reshape(-1, C)


def _grids(samples: int) -> np.ndarray:
    return _sequences(samples).reshape(samples, 10, 20, C)


def _documents(samples: int) -> Any:
    return synthetic.corpus(np.full(samples, 200), 20_000, K)


def _streams(*names: str) -> Callable[[int], dict[str, np.ndarray]]:
    return lambda samples: dict(zip(names, np.split(_sequences(samples), len(names), axis=-1), strict=True))


def _leaves(samples: int) -> dict[str, np.ndarray]:
    return {f"n{node}": _symbols(samples)[..., node].ravel() for node in range(3, 7)}


# By model: its arguments, its data with 200 elements for each unit of size, and the multiply-adds per element.
GALLERY: dict[str, tuple[tuple, Callable[[int], Any], int]] = {
    "gaussian_mixture": ((K,), _vectors, GAUSSIANS),
    "bayesian_gaussian_mixture": ((K,), _vectors, K * C * (C + 3)),
    "student_t_mixture": ((K,), _vectors, GAUSSIANS),
    "latent_class": ((K,), lambda samples: _symbols(samples).reshape(-1, C), 2 * C * K),
    "ppca": ((D,), _vectors, 2 * C * D + D * D),
    "factor_analyser_mixture": ((K, D), _vectors, K * (2 * C * D + D * D) + GAUSSIANS),
    "discrete_network": ((TREE, {"n0": D, "n1": D, "n2": D}), _leaves, 6 * D * D + 8 * D),
    "gaussian_hmm": ((K,), _sequences, CHAIN + GAUSSIANS),
    "categorical_hmm": ((K,), lambda samples: _symbols(samples)[..., 0], CHAIN + 2 * K),
    "mixture_hmm": ((K, 3), _sequences, CHAIN + 3 * GAUSSIANS),
    "autoregressive_hmm": ((K,), _sequences, CHAIN + K * 2 * C * (2 * C + 3)),
    "input_output_hmm": ((K,), _streams("x", "u"), CHAIN + K * C * (C + 3) + K * K * C),
    "factorial_hmm": ((3, K), _sequences, 3 * (CHAIN + GAUSSIANS) + CHAIN),
    "coupled_hmm": ((2, D), _streams("x0", "x1"), 3 * D**4 + 4 * C * D),
    "linear_dynamical_system": ((D,), _sequences, 2 * C * D + 6 * D * D),
    "switching_dynamical_system": ((K, D), _sequences, CHAIN + 2 * C * D + 9 * K * D * D + 8 * D**3),
    "pim": ((K,), _grids, GAUSSIANS),
    "grid_mixture": ((K,), _grids, GAUSSIANS),
    "plsa": ((K,), _documents, 3 * K),
    "lda": ((K,), _documents, 3 * K),
}


def iterate(name: str, settings: Settings) -> Iterator[Row]:
    arguments, data, multiply_adds = GALLERY[name]
    model, X = getattr(models, name)(*arguments), data(settings.size(256))
    elements = getattr(X, "nnz", 200 * settings.size(256))
    first, fitted = timed(fit_steps(model, X), 2)
    seconds = later_iteration(model, X, settings, fitted.params)
    yield {
        "Model": f"`{name}({', '.join(str(value) if isinstance(value, int) else '…' for value in arguments)})`",
        "Elements": f"{elements:,}",
        "First fit": duration(first),
        "Iteration": duration(seconds),
        "ns per element": figure(seconds / elements * 1e9),
        "Multiply-adds per ns": figure(multiply_adds * elements / seconds / 1e9),
    }


CASES = {name: partial(iterate, name) for name in models.__all__}
