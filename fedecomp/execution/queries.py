"""A query as a job: infer Q afresh for every sample, and read something off it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.cancellation import cancels
from fedecomp.density.energy import expected_log_density
from fedecomp.density.network import Network, Tables
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.errors import NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.executor import Attempt, Checks, Form, Job, Outcome, Placed, Totals, execute
from fedecomp.execution.kernels import Kernel, PyTree, parameter_jit, sweep_effort
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.stacks import Stacks, by_sample
from fedecomp.execution.windows import read_seams
from fedecomp.graph import Factor
from fedecomp.inference.block import Mode
from fedecomp.inference.free_energy import free_energy
from fedecomp.inference.infer import Accuracy, converge, finish
from fedecomp.inference.sweep import sweep
from fedecomp.inference.tabulated import Detail
from fedecomp.tensors import LOG_ZERO, SAMPLE, Array
from fedecomp.terms import Decomposition

# From a scope under a converged Q to arrays that have the samples first. Equal readers share their compiled code.
Reader = Callable[[Network, Scope], PyTree]
# It gets the number of a set of parameters, some samples, their free energies, and the reader's result for them.
Receiver = Callable[[int, np.ndarray, np.ndarray, PyTree], None]
# From one array of a reader's result for each window of a sample, and their cores, to the sample's own array.
Join = Callable[[Sequence[np.ndarray], Sequence[slice]], np.ndarray]


def summed(rows: Sequence[np.ndarray], _: Sequence[slice]) -> np.ndarray:
    """The `Join` of sums over steps."""
    return np.sum(rows, 0)


def end_to_end(rows: Sequence[np.ndarray], cores: Sequence[slice]) -> np.ndarray:
    """The `Join` of arrays whose first axis runs over steps."""
    return np.concatenate([row[core] for row, core in zip(rows, cores, strict=True)])


@dataclass(frozen=True)
class MostProbable:
    """A reader that sees each discrete block of Q all on its most probable states."""

    reader: Reader

    def __call__(self, network: Network, scope: Scope) -> PyTree:
        return self.reader(network, scope)


def is_sound(energy: Array | float) -> np.ndarray:
    """False for NaN, for infinity, and for the mark of a value with probability zero."""
    return np.abs(energy) < abs(LOG_ZERO) * 1e-6


@cached
def _tabulating(network: Network) -> Callable[[Parameters], Tables]:
    return parameter_jit(network.plan, network.tables)


def tabulate(network: Network, params: Parameters) -> Tables:
    """`network.tables`, compiled."""
    return _tabulating(network)(params)


class _Answer(NamedTuple):
    """The free energies of some samples or windows, and the reader's result for them."""

    energy: Array
    values: PyTree

    def rows(self, mask: np.ndarray) -> _Answer:
        return self if mask.all() else jax.tree.map(lambda x: x[mask], self)


@cached
def _converging(network: Network) -> Kernel:
    """All sweeps but the last. They are compiled apart from it, so that all readers share them."""

    def run(
        chunk: Batch, tolerance: Array, params: Parameters, tables: Tables, sweeps: Array, starts: Array, mode: Mode
    ) -> tuple[None, tuple[Posterior, Array]]:
        found = converge(network, network.scope(params, tables, chunk), mode, sweeps, tolerance, starts)
        return None, (found.posterior, ~found.in_range)

    return Kernel(run, sweep_effort(network))


def _detail_for(reader: Reader | None) -> Detail:
    if reader is None:
        return "energy"
    return "entropies" if isinstance(reader, Decomposition) else "marginals"


@cached
def _reading(network: Network, reader: Reader | None) -> Kernel:
    """The last sweep, the free energy, and the reader."""
    most_probable = isinstance(reader, MostProbable)
    detail = _detail_for(reader)

    def run(
        chunk: Batch, posterior: Posterior | None, params: Parameters, tables: Tables, mode: Mode
    ) -> tuple[None, tuple[Checks, _Answer]]:
        if most_probable and not network.iterative:
            # Blocks that do not depend on one another need no probabilities before their best states are sought.
            mode = "max"
        scope, by_block, diagnostics = finish(network, network.scope(params, tables, chunk), posterior, mode, detail)
        energy = free_energy(network, scope, by_block)
        cancelled = cancels(network, scope, diagnostics.inflations)
        checks = Checks(~diagnostics.in_range, read_seams(scope, diagnostics.messages), cancelled)
        if most_probable and network.iterative:
            scope = sweep(network, scope, "max").scope
        return None, (checks, _Answer(energy, None if reader is None else reader(network, scope)))

    return Kernel(run, sweep_effort(network))


@dataclass(eq=False)
class _Inference(Job[_Answer]):
    """Infers Q and reads it. All answers are kept.

    Attributes:
        elements: What each sample's tolerance is multiplied by. None if one sweep is enough.
    """

    accuracy: Accuracy
    reader: Reader | None
    elements: np.ndarray | None

    def attempt(self, placed: Placed, form: Form, totals: Totals | None) -> Attempt[_Answer]:
        stacks, i, stack, params, tables = placed
        network, accuracy = form.network(stacks.network), self.accuracy
        posterior, out_of_range = None, np.zeros((), bool)
        if self.elements is not None:
            tolerance = stacks.cut(accuracy.tolerance * self.elements[stacks.padded(i)], i)
            posterior, out_of_range = _converging(network)(
                stack, tolerance, None, params, tables, accuracy.sweeps, accuracy.starts, mode=form.mode
            ).by_chunk
        checks, answer = _reading(network, self.reader)(stack, posterior, None, params, tables, mode=form.mode).by_chunk
        if posterior is None and not stacks.is_cut(i):
            return Attempt(checks, answer)
        out_of_range = np.asarray(out_of_range) | np.asarray(checks.out_of_range)
        if stacks.is_cut(i):
            # Only the whole sample can tell whether a window's infinite energy is real.
            out_of_range |= not is_sound(np.asarray(answer.energy)).all()
        return Attempt(checks._replace(out_of_range=out_of_range), answer)


@dataclass(eq=False)
class _Query(_Inference):
    """Hands the answers for whole samples on at once, and keeps those for windows until their seams are checked."""

    receive: Callable[[np.ndarray, np.ndarray, PyTree], None]
    during: str

    def accept(self, stacks: Stacks, i: int, result: _Answer) -> _Answer | None:
        members = stacks.slots[i].samples
        answer = by_sample(result, len(members))
        sound = is_sound(answer.energy)
        if not sound.all():
            row = int(np.argmin(sound))
            self._explain(stacks, members[row], float(answer.energy[row]))
        if stacks.windows is None:
            self.receive(members, *answer)
            return None
        partial = stacks.windows.partial[members]
        if not partial.all():
            self.receive(stacks.windows.owners[members[~partial]], *answer.rows(~partial))
        return answer.rows(partial) if partial.any() else None

    def join_windows(self, outcome: Outcome[_Answer], join: Join) -> None:
        """Hand on the answers for the samples that were cut."""
        windows = outcome.stacks.windows
        if windows is None or not outcome.results:
            return
        rows: dict[int, list[np.ndarray]] = {}
        while outcome.results:
            i, answer = outcome.results.popitem()
            members = outcome.stacks.slots[i].samples
            leaves, structure = jax.tree.flatten(answer)
            rows |= {window: row for window, *row in zip(members[windows.partial[members]], *leaves, strict=True)}
        for sample, group in itertools.groupby(sorted(rows), windows.owners.__getitem__):
            own = list(group)
            energies, *arrays = zip(*(rows.pop(window) for window in own), strict=True)
            cores = [slice(*windows.cores[:, window]) for window in own]
            joined = [summed(energies, cores), *(join(array, cores) for array in arrays)]
            self.receive(np.array([sample]), *jax.tree.unflatten(structure, [array[None] for array in joined]))

    def _explain(self, stacks: Stacks, member: int, energy: float) -> NoReturn:
        """Raise the error for a sample whose free energy is not sound, with the factor that is to blame."""
        alone = Stacks(stacks.layout, stacks.weights, chosen=np.arange(len(stacks.data)) == member)
        job = _Inference(self.params, self.tables, Accuracy(sweeps=1), _by_factor, self.elements)
        (outcome,) = execute(alone, [job], WHOLE)
        factor = _culprit(stacks.network, by_sample(outcome.results[0].values, 1)[0])
        sample = member if stacks.windows is None else stacks.windows.owners[member]
        cause = "is not a number" if math.isnan(energy) else "is infinite: the model gives its values no probability"
        raise NumericalError(
            f"The free energy of sample {sample} {cause}, in the factor {factor.name!r} "
            f"({factor.distribution}){self.during}. "
            "Check that the values lie in that distribution's support and that its arguments are valid; "
            "a smoothing above 0 keeps probabilities and variances off zero. "
            "If a bound of the support is learned, give it a start beyond the data with init=."
        )


def run_query(
    stacks: Stacks,
    parameters: Sequence[tuple[Parameters, Tables]],
    accuracy: Accuracy,
    reader: Reader | None,
    receive: Receiver,
    during: str = "",
    join: Join | None = summed,
) -> None:
    """Call `receive` until it has had all samples under each set of parameters. It may get a sample more than once.

    Args:
        during: For the error about a sample without a finite free energy, such as ", at iteration 3".
        join: Without it, no sample is cut into windows.
    """
    elements = np.maximum(stacks.data.sample_lengths(), 1) if stacks.network.iterative else None
    jobs = [
        _Query(params, tables, accuracy, reader, elements, functools.partial(receive, which), during)
        for which, (params, tables) in enumerate(parameters)
    ]
    outcomes = execute(stacks, jobs, WHOLE if join is None else 0)
    if join is not None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.join_windows(outcome, join)


def _local_factors(network: Network) -> list[Factor]:
    return [factor for factor in network.densities if not factor.variable.shared]


def _by_factor(network: Network, scope: Scope) -> jax.Array:
    """A reader: (samples, local factors), each factor's expected log density."""
    energies = [expected_log_density(scope, network.densities[factor].terms) for factor in _local_factors(network)]
    return jnp.stack([energy.expand({SAMPLE: scope.sizes[SAMPLE]}).data for energy in energies], 1)


def _culprit(network: Network, energies: np.ndarray) -> Factor:
    """From one sample's row of `_by_factor`. A NaN spreads to every factor, and most often starts at an observation."""
    factors = _local_factors(network)
    suspects = [factor for factor, energy in zip(factors, energies, strict=True) if not is_sound(energy)] or factors
    return next((factor for factor in suspects if factor.variable.is_data), suspects[0])
