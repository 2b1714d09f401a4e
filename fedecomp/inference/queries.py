"""Inferring Q afresh for every sample, and reading something off it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.errors import NumericalError
from fedecomp.inference.batches import Batches
from fedecomp.inference.energy import expected_log_density
from fedecomp.inference.kernels import Kernel, Stack
from fedecomp.inference.network import Network, Tables
from fedecomp.inference.scope import Scope
from fedecomp.inference.state import Beliefs, Chunk, Shared
from fedecomp.inference.sweeps import converge, start, sweep
from fedecomp.tensors import LOG_ZERO, SAMPLE

Reader = Callable[[Network, Scope], Any]


@dataclass(frozen=True)
class Accuracy:
    """Inference ends after `sweeps`, or when one gains less than `tolerance` for each of the sample's elements."""

    sweeps: int = 200
    tolerance: float = 1e-8


def is_sound(energy: Any) -> Any:
    """False for NaN, for infinity, and for the mark of a value with probability zero."""
    return np.abs(energy) < abs(LOG_ZERO) * 1e-6


@functools.lru_cache(maxsize=64)
def _converging(network: Network) -> Kernel:
    """Compiled apart from the last sweep, so that all readers share it."""

    def run(chunk: Chunk, tolerance: Any, shared: Shared, tables: Tables, sweeps: Any, mode: str) -> Any:
        beliefs, exact = converge(network, network.scope(shared, tables, chunk), mode, sweeps, tolerance)
        return None, (beliefs, ~exact)

    return Kernel(run, ["mode"])


@functools.lru_cache(maxsize=256)
def _reading(network: Network, reader: Reader | None) -> Kernel:
    def run(chunk: Chunk, beliefs: Beliefs | None, shared: Shared, tables: Tables, mode: str) -> Any:
        scope = network.scope(shared, tables, chunk).fork(beliefs)
        if beliefs is None:
            start(network, scope)
        result = sweep(network, scope, mode, closing=True)
        return None, (~result.exact, result.energy, reader and reader(network, scope))

    return Kernel(run, ["mode"])


def _query(network: Network, reader: Reader | None, stack: Stack, tolerance: Any, numbers: Any, sweeps: int) -> Any:
    """The free energies and the reader's result, on logarithms if scaled probabilities leave their range."""
    for mode in ("fast", "safe"):
        beliefs, strayed = None, False
        if network.iterative:
            beliefs, strayed = _converging(network)(stack, tolerance, None, *numbers, sweeps, mode=mode)[1]
        inexact, *results = _reading(network, reader)(stack, beliefs, None, *numbers, mode=mode)[1]
        if not (np.asarray(inexact).any() or np.asarray(strayed).any()):
            break
    return results


def _rows(tree: Any, count: int) -> Any:
    """From (chunks, samples, ...) to the first `count` samples."""
    return jax.tree.map(lambda x: np.asarray(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:count], tree)


def run_query(
    batches: Batches,
    parameters: Sequence[tuple[Shared, Tables]],
    accuracy: Accuracy,
    reader: Reader | None,
    receive: Callable[[int, np.ndarray, np.ndarray, Any], None],
    during: str = "",
) -> None:
    """For each stack and each set of parameters, call `receive(which set, samples, free energies, reader's result)`.

    The reader's arrays have the samples first.
    """
    lengths = np.maximum(batches.data.sample_lengths(), 1)

    def work(worker: int) -> None:
        placed = batches.place(parameters, worker)
        for i in batches.share(worker):
            stack, samples = batches.stack(i), batches.slots[i][1]
            stack = jax.device_put(stack) if len(parameters) > 1 else stack
            tolerance = batches.cut(accuracy.tolerance * lengths[batches.padded(i)], i)
            for which, numbers in enumerate(placed):
                results = _query(batches.network, reader, stack, tolerance, numbers, accuracy.sweeps)
                energy, read = _rows(results, len(samples))
                if not is_sound(energy).all():
                    _explain_failure(batches.network, stack, tolerance, numbers, samples, energy, during)
                receive(which, samples, energy, read)

    batches.in_parallel(work)


def _by_factor(network: Network, scope: Scope) -> Any:
    energies = [expected_log_density(scope, d.terms) for f, d in network.densities.items() if not f.variable.shared]
    return jnp.stack([energy.expand({SAMPLE: scope.sizes[SAMPLE]}).data for energy in energies], 1)


def _explain_failure(
    network: Network, stack: Stack, tolerance: Any, numbers: Any, samples: np.ndarray, energy: np.ndarray, during: str
) -> None:
    row = int(np.argmin(is_sound(energy)))
    terms = _rows(_query(network, _by_factor, stack, tolerance, numbers, 1)[1], row + 1)[row]
    factors = [factor for factor in network.densities if not factor.variable.shared]
    # A NaN spreads through Q to every factor, and it most often starts at an observation.
    culprits = [f for f, term in zip(factors, terms, strict=True) if not is_sound(term)] or factors
    factor = next((f for f in culprits if f.variable.is_data), culprits[0])
    cause = "is not a number" if math.isnan(energy[row]) else "is infinite: the model gives its values no probability"
    raise NumericalError(
        f"The free energy of sample {samples[row]} {cause}, in the factor {factor.name!r} "
        f"({factor.distribution}){during}. "
        "Check that the values lie in that distribution's support and that its arguments are valid; "
        "a smoothing above 0 "
        "keeps probabilities and variances off zero."
    )
