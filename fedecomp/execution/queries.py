"""Inferring Q afresh for every sample, and reading something off it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.cancellation import cancels, in_residual_form
from fedecomp.density.energy import expected_log_density
from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.errors import NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import Kernel, Stack, parameter_jit
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.stacks import Stacks, by_sample
from fedecomp.execution.windows import Windows, read_seams
from fedecomp.inference.block import Mode
from fedecomp.inference.free_energy import free_energy
from fedecomp.inference.infer import Accuracy, converge, finish
from fedecomp.inference.sweep import sweep
from fedecomp.tensors import LOG_ZERO, SAMPLE

Reader = Callable[[Network, Scope], Any]
Receiver = Callable[[int, np.ndarray, np.ndarray, Any], None]
# From one array of a reader's result for each window of a sample, and their cores, the sample's own.
Join = Callable[[Sequence[np.ndarray], Sequence[slice]], np.ndarray]


@dataclass(frozen=True)
class MostProbable:
    """A reader that sees each discrete block of Q all on its most probable states."""

    reader: Reader

    def __call__(self, network: Network, scope: Scope) -> Any:
        return self.reader(network, scope)


def is_sound(energy: Any) -> Any:
    """False for NaN, for infinity, and for the mark of a value with probability zero."""
    return np.abs(energy) < abs(LOG_ZERO) * 1e-6


@cached
def _tabulating(network: Network) -> Callable[[Parameters], Tables]:
    return parameter_jit(network.plan, network.tables)


def tabulate(network: Network, params: Parameters) -> Tables:
    """`network.tables`, compiled."""
    return _tabulating(network)(params)


@cached
def _converging(network: Network) -> Kernel:
    """Compiled apart from the last sweep, so that all readers share it."""

    def run(
        chunk: Batch, tolerance: Any, params: Parameters, tables: Tables, sweeps: Any, starts: Any, mode: Mode
    ) -> Any:
        beliefs, exact = converge(network, network.scope(params, tables, chunk), mode, sweeps, tolerance, starts)
        return None, (beliefs, ~exact)

    return Kernel(run, ["mode"])


@cached
def _reading(network: Network, reader: Reader | None) -> Kernel:
    def run(chunk: Batch, beliefs: Posterior | None, params: Parameters, tables: Tables, mode: Mode) -> Any:
        best = isinstance(reader, MostProbable)
        # Blocks that do not depend on one another need no probabilities before their best states are sought.
        last_mode = "max" if best and not network.iterative else mode
        scope, by_block, diagnostics = finish(network, network.scope(params, tables, chunk), beliefs, last_mode)
        energy, cancelled = free_energy(network, scope, by_block), cancels(network, scope, diagnostics.inflations)
        seams = read_seams(scope, diagnostics.messages)
        if best and network.iterative:
            scope = sweep(network, scope, "max").scope
        return None, (cancelled, ~diagnostics.in_range, seams, energy, reader and reader(network, scope))

    return Kernel(run, ["mode"])


def _query(
    network: Network, reader: Reader | None, stack: Stack, tolerance: Any, numbers: Any, accuracy: Accuracy
) -> Any:
    """The seams, free energies and reader's result. If probabilities leave their range: on logarithms, no seams."""
    for mode in ("scaled", "log"):
        beliefs, strayed = None, False
        if network.iterative:
            limits = accuracy.sweeps, accuracy.starts
            beliefs, strayed = _converging(network)(stack, tolerance, None, *numbers, *limits, mode=mode)[1]
        cancelled, inexact, seams, *results = _reading(network, reader)(stack, beliefs, None, *numbers, mode=mode)[1]
        if np.asarray(cancelled).any():
            return _query(in_residual_form(network), reader, stack, tolerance, numbers, accuracy)
        if not (np.asarray(inexact).any() or np.asarray(strayed).any()):
            break
    return seams if mode == "scaled" else None, *results


def summed(rows: Sequence[np.ndarray], _: Sequence[slice]) -> np.ndarray:
    return np.sum(rows, 0)


def end_to_end(rows: Sequence[np.ndarray], cores: Sequence[slice]) -> np.ndarray:
    return np.concatenate([row[core] for row, core in zip(rows, cores, strict=True)])


class _Pieces(NamedTuple):
    """One stack's results for windows that are parts of samples. Without `seams`, they are of no use."""

    windows: np.ndarray
    seams: np.ndarray | None
    results: Any


def run_query(
    stacks: Stacks,
    parameters: Sequence[tuple[Parameters, Tables]],
    accuracy: Accuracy,
    reader: Reader | None,
    receive: Receiver,
    during: str = "",
    join: Join | None = summed,
) -> None:
    """Call `receive(which set of parameters, samples, free energies, reader's result)` until all have been covered.

    The reader's arrays have the samples first. Without `join`, no sample is cut into windows.
    """
    pending, level = dict(enumerate(parameters)), 0 if join else WHOLE
    while pending:
        cut, failed = stacks.in_windows(level), {}
        for which, pieces in _one_pass(cut, pending, accuracy, reader, receive, during).items():
            assert cut.windows is not None and join is not None
            seams = [(piece.windows, piece.seams) for piece in pieces if piece.seams is not None]
            if len(seams) == len(pieces) and cut.windows.join_up(seams):
                _deliver(cut.windows, pieces, join, functools.partial(receive, which))
            else:
                failed[which], level = pending[which], level if len(seams) == len(pieces) else WHOLE
        pending, level = failed, level + 1


def _one_pass(
    stacks: Stacks,
    parameters: Mapping[int, Any],
    accuracy: Accuracy,
    reader: Reader | None,
    receive: Receiver,
    during: str,
) -> dict[int, list[_Pieces]]:
    """Whole samples go to `receive`, and the rest is returned."""
    network, windows, left = stacks.network, stacks.windows, defaultdict(list)
    limits = accuracy.tolerance * np.maximum(stacks.data.sample_lengths(), 1) if network.iterative else None

    def work(worker: int) -> None:
        placed = stacks.place(parameters, worker)
        for i in stacks.share(worker):
            stack, members = stacks.stack(i), stacks.slots[i][1]
            stack = jax.device_put(stack) if len(parameters) > 1 else stack
            tolerance = None if limits is None else stacks.cut(limits[stacks.padded(i)], i)
            samples, partial = (
                (members, None) if windows is None else (windows.owners[members], windows.partial[members])
            )
            for which, numbers in placed.items():
                found = _query(network, reader, stack, tolerance, numbers, accuracy)
                rows = samples, *by_sample(found[1:], len(members))
                sound = is_sound(rows[1]).all()
                if partial is not None and partial.any():
                    seams = _rows_at(by_sample(found[0], len(members)), partial) if sound else None
                    left[which].append(_Pieces(members[partial], seams, _rows_at(rows[1:], partial)))
                    if partial.all() or not sound:
                        continue
                    rows = _rows_at(rows, ~partial)
                if not sound:
                    _explain_failure(network, stack, tolerance, numbers, samples, rows[1], during)
                receive(which, *rows)

    stacks.in_parallel(work)
    return left


def _rows_at(tree: Any, mask: np.ndarray) -> Any:
    return tree if mask.all() else jax.tree.map(lambda x: x[mask], tree)


def _deliver(windows: Windows, pieces: Sequence[_Pieces], join: Join, receive: Callable[..., None]) -> None:
    structure = jax.tree.structure(pieces[0].results)
    rows = {w: row for piece in pieces for w, *row in zip(piece.windows, *jax.tree.leaves(piece.results), strict=True)}
    for sample, group in itertools.groupby(sorted(rows), windows.owners.__getitem__):
        members = list(group)
        energies, *arrays = zip(*(rows.pop(w) for w in members), strict=True)
        cores = [slice(*windows.cores[:, w]) for w in members]
        joined = [summed(energies, cores), *(join(array, cores) for array in arrays)]
        receive(np.array([sample]), *jax.tree.unflatten(structure, [x[None] for x in joined]))


def _by_factor(network: Network, scope: Scope) -> Any:
    energies = [expected_log_density(scope, d.terms) for f, d in network.densities.items() if not f.variable.shared]
    return jnp.stack([energy.expand({SAMPLE: scope.sizes[SAMPLE]}).data for energy in energies], 1)


def _explain_failure(
    network: Network, stack: Stack, tolerance: Any, numbers: Any, samples: np.ndarray, energy: np.ndarray, during: str
) -> None:
    row = int(np.argmin(is_sound(energy)))
    terms = by_sample(_query(network, _by_factor, stack, tolerance, numbers, Accuracy(sweeps=1))[2], row + 1)[row]
    factors = [factor for factor in network.densities if not factor.variable.shared]
    # A NaN spreads through Q to every factor, and it most often starts at an observation.
    culprits = [f for f, term in zip(factors, terms, strict=True) if not is_sound(term)] or factors
    factor = next((f for f in culprits if f.variable.is_data), culprits[0])
    cause = "is not a number" if math.isnan(energy[row]) else "is infinite: the model gives its values no probability"
    raise NumericalError(
        f"The free energy of sample {samples[row]} {cause}, in the factor {factor.name!r} "
        f"({factor.distribution}){during}. "
        "Check that the values lie in that distribution's support and that its arguments are valid; "
        "a smoothing above 0 keeps probabilities and variances off zero. "
        "If a bound of the support is learned, give it a start beyond the data with init=."
    )
