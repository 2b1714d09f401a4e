"""The executor: it runs a job on every stack, in fast forms first, and again in exact forms where a check fails.

    Fast form                   Check                                   Exact form
    scaled probabilities        they stay in the range of floats        logarithms
    expanded squares            a bound on the digits that cancel       residuals
    windows of a long chain     neighbours agree at their seams         wider windows, then the whole chain

`fall_back` is that table as code. The jobs are an E-step (`passes.py`) and a query (`queries.py`).
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from fedecomp.density.cancellation import ResidualNetwork
from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Parameters
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import Stack
from fedecomp.execution.layout import WHOLE
from fedecomp.execution.stacks import Stacks, add_trees, by_sample
from fedecomp.execution.threads import raise_if_stopped
from fedecomp.execution.windows import Seams
from fedecomp.inference.block import Mode
from fedecomp.tensors import Array, Tensor

Result = TypeVar("Result")


@cached
def in_residual_form(network: Network) -> Network:
    """The same network with its Gaussian densities as residuals."""
    return ResidualNetwork(network)


class Form(NamedTuple):
    """How a stack is computed. The defaults are the fast forms.

    Attributes:
        level: How wide the windows of long samples are. At `WHOLE`, no sample is cut.
    """

    mode: Mode = "scaled"
    residual: bool = False
    level: int = 0

    def network(self, expanded: Network) -> Network:
        """The network whose densities are in this form."""
        return in_residual_form(expanded) if self.residual else expanded


def fall_back(
    form: Form, *, cancelled: bool = False, out_of_range: bool = False, cut: bool = False, seams_differ: bool = False
) -> Form:
    """The form to try after these checks have failed. If that is `form` itself, its results stand.

    Args:
        cut: The stack holds windows that are only parts of samples.
    """
    if cancelled and not form.residual:
        # Lost digits may also be what made probabilities leave their range.
        return form._replace(residual=True, mode="scaled")
    if out_of_range and cut:
        # Logarithms pass no messages that seams could be checked by.
        return form._replace(level=WHOLE)
    if out_of_range:
        return form._replace(mode="log")
    if seams_differ:
        return form._replace(level=form.level + 1)
    return form


class Checks(NamedTuple):
    """What a kernel reports about each chunk of a stack.

    Attributes:
        seams: From `read_seams`.
        cancelled: None from a job that changes to residual form as a whole, and so decides on that itself.
    """

    out_of_range: Array
    seams: Array | None
    cancelled: Array | None = None


class Totals(NamedTuple):
    """Sums over samples: a statistic for each of `network.counted`, and the weighted free energy."""

    statistics: list[Tensor]
    energy: Array


class Attempt(NamedTuple, Generic[Result]):
    """What a job gives for one stack in one form. Its arrays may still be being computed."""

    checks: Checks
    result: Result
    totals: Totals | None = None


class Placed(NamedTuple):
    """Stack number `i` of `stacks`, and a job's parameters and tables, all on one worker's device."""

    stacks: Stacks
    i: int
    stack: Stack
    params: Parameters
    tables: Tables


@dataclass(eq=False)
class Job(ABC, Generic[Result]):
    """Something to compute for every stack, under one set of parameters.

    Attributes:
        zeros: For a job that adds up totals, what they start from.
    """

    params: Parameters
    tables: Tables
    zeros: Totals | None = field(default=None, kw_only=True)

    def first_form(self, level: int, i: int) -> Form:
        """The form in which stack i of this level is tried first."""
        return Form(level=level)

    @abstractmethod
    def attempt(self, placed: Placed, form: Form, totals: Totals | None) -> Attempt[Result]:
        """Start the work on a stack, and add its share to `totals`."""

    def accept(self, stacks: Stacks, i: int, result: Result) -> Result | None:
        """Take a result that has passed its stack's checks, and return what is to be kept until the job ends.

        Seams are checked later. If they differ, the job gets all samples again.
        """
        return result


class Outcome(NamedTuple, Generic[Result]):
    """What a job has kept, and the form that each stack ended in, by the stacks' numbers in `stacks`."""

    stacks: Stacks
    level: int
    forms: dict[int, Form]
    results: dict[int, Result]
    totals: Totals | None


def execute(whole: Stacks, jobs: Sequence[Job[Result]], level: int = 0) -> list[Outcome[Result]]:
    """Run the jobs on all samples, in windows from `level` up until each job's seams agree."""
    outcomes: dict[Job[Result], Outcome[Result]] = {}
    while pending := [job for job in jobs if job not in outcomes]:
        stacks = whole.in_windows(level)
        shares = stacks.in_parallel(functools.partial(_run_share, stacks, level, pending))
        next_level = level
        for job in pending:
            found = _joined([share[job] for share in shares])
            needed = _level_needed(stacks, level, found)
            if needed == level:
                outcomes[job] = Outcome(stacks, level, found.forms, found.results, found.totals)
            next_level = max(next_level, needed)
        level = next_level
    return [outcomes[job] for job in jobs]


@dataclass
class _Found(Generic[Result]):
    """What a job has given for some stacks, before its seams are checked."""

    forms: dict[int, Form] = field(default_factory=dict)
    results: dict[int, Result] = field(default_factory=dict)
    seams: list[Seams] = field(default_factory=list)
    totals: Totals | None = None


def _joined(shares: Sequence[_Found[Result]]) -> _Found[Result]:
    """Totals are added in the order of the workers, so they do not depend on which ended first."""
    joined: _Found[Result] = _Found(totals=add_trees([share.totals for share in shares]))
    for share in shares:
        joined.forms |= share.forms
        joined.results |= share.results
        joined.seams += share.seams
    return joined


def _level_needed(stacks: Stacks, level: int, found: _Found[Result]) -> int:
    """The level at which the job has to be done again, or `level` if it is done."""
    highest = max((form.level for form in found.forms.values()), default=level)
    if highest > level or stacks.windows is None or not found.seams:
        return highest
    if found.totals is not None and np.isnan(found.totals.energy):
        # Wider windows would not mend this. It is for the job to deal with.
        return level
    return fall_back(Form(level=level), seams_differ=not stacks.windows.join_up(found.seams)).level


def _run_share(
    stacks: Stacks, level: int, jobs: Sequence[Job[Result]], worker: int
) -> dict[Job[Result], _Found[Result]]:
    """Run the jobs on one worker's stacks, in rounds. A round is started whole, and only then checked.

    Jobs with totals take all stacks in one round: these add to one buffer, and none waits for the host. Other jobs take
    one stack in each round, so that its results can be handed on and freed. Each round is checked while the next runs.
    """
    share = stacks.share(worker)
    have_totals = any(job.zeros is not None for job in jobs)
    rounds = [share] if have_totals else [[i] for i in share]
    running = _Worker(stacks, jobs, worker)
    under_way = None
    for members, job in itertools.product(rounds, jobs):
        started = running.start(job, {i: job.first_form(level, i) for i in members})
        if under_way is not None:
            running.finish(under_way)
        under_way = started
    if under_way is not None:
        running.finish(under_way)
    return running.found


class _Round(NamedTuple, Generic[Result]):
    """A job's attempts at some stacks, in these forms. Both are by the stacks' numbers."""

    job: Job[Result]
    forms: dict[int, Form]
    attempts: dict[int, Attempt[Result]]


class _Worker(Generic[Result]):
    """One worker's part in a pass, and what each job has `found` there so far."""

    def __init__(self, stacks: Stacks, jobs: Sequence[Job[Result]], number: int) -> None:
        self.found: dict[Job[Result], _Found[Result]] = {job: _Found(totals=job.zeros) for job in jobs}
        self._stacks = stacks
        self._number = number
        self._parameters = {job: stacks.place((job.params, job.tables), number) for job in jobs}
        self._last_stack: dict[int, Stack] = {}

    def finish(self, started: _Round[Result]) -> None:
        """Run a round's stacks again until all checks pass, or until one needs other windows."""
        while True:
            job, forms, attempts = started
            needed = {i: self._form_needed(i, form, attempts[i].checks) for i, form in forms.items()}
            self.found[job].forms |= needed
            if needed == forms:
                self._accept(job, attempts)
                return
            if any(needed[i].level > form.level for i, form in forms.items()):
                return
            started = self.start(job, needed)

    def _stack(self, i: int) -> Stack:
        """All jobs share a stack's laying out, and its copy to the device."""
        if i not in self._last_stack:
            self._last_stack.clear()
            stack = self._stacks.stack(i)
            self._last_stack[i] = jax.device_put(stack) if len(self.found) > 1 else stack
        return self._last_stack[i]

    def start(self, job: Job[Result], forms: dict[int, Form]) -> _Round[Result]:
        attempts = {}
        totals = self._stacks.place(job.zeros, self._number)
        for i, form in forms.items():
            raise_if_stopped()
            attempts[i] = job.attempt(Placed(self._stacks, i, self._stack(i), *self._parameters[job]), form, totals)
            totals = attempts[i].totals
        return _Round(job, forms, attempts)

    def _form_needed(self, i: int, form: Form, checks: Checks) -> Form:
        """This waits for the stack's checks."""
        cancelled = checks.cancelled is not None and bool(np.asarray(checks.cancelled).any())
        out_of_range = bool(np.asarray(checks.out_of_range).any())
        return fall_back(form, cancelled=cancelled, out_of_range=out_of_range, cut=self._stacks.is_cut(i))

    def _accept(self, job: Job[Result], attempts: Mapping[int, Attempt[Result]]) -> None:
        found = self.found[job]
        for i, attempt in attempts.items():
            if self._stacks.is_cut(i):
                windows = self._stacks.slots[i].samples
                found.seams.append(Seams(windows, by_sample(attempt.checks.seams, len(windows))))
            kept = job.accept(self._stacks, i, attempt.result)
            if kept is not None:
                found.results[i] = kept
            found.totals = attempt.totals
