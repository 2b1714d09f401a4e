"""Bringing what earlier releases saved up to date: files, checkpoints, and pickles of fits and estimators.

Release 0.1.0 wrote format version 1, and 0.2.0 version 2. Their pickles also name `api.fitted._restore`,
`api.known.Known`, `api.known._restore`, `api.model._rebuild`, `learning.options.Options`, `language.q.MeanField` and
`Block`, `terms.columns.Column` and `Place`, and the classes of `estimators`. All these must stay where they are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.errors import FormatError
from fedecomp.execution.cache import cached
from fedecomp.execution.carried import Carried, StackedQ, unstacked
from fedecomp.execution.kernels import parameter_jit
from fedecomp.families import support_of
from fedecomp.graph import lagged
from fedecomp.learning.descent import Snapshot
from fedecomp.learning.em import Trainer
from fedecomp.learning.run import Run
from fedecomp.plan import Plan
from fedecomp.storage.archive import VERSION, Arrays, FilePath, Record
from fedecomp.storage.archive import read as read_as_written
from fedecomp.tensors import SAMPLE, Array, Tensor, is_plate

# Version 1 did arithmetic on states in float32.
_CHECKSUM_TOLERANCE = 1e-6
# By itemsize, how closely a checkpoint's objective must come out again, relative to its size.
_OBJECTIVE_TOLERANCE = {8: 1e-8, 4: 1e-5}
# The smoothing that version 1 used in `partial_fit`, whatever the fit's had been.
_SMOOTHING = 0.01


def read(path: FilePath) -> tuple[Record, Arrays]:
    """A file of any version, with its header upgraded."""
    header, arrays = read_as_written(path)
    return upgrade_header(header, arrays, path), arrays


def upgrade_header(header: Record, arrays: Sequence[np.ndarray], source: FilePath) -> Record:
    """The header of a file or pickle, with the keys of the present version. `version` still says which wrote it."""
    version = header.get("version", 1)
    if version > VERSION:
        raise FormatError(
            f"{source} has format version {version}, newer than the {VERSION} that this fedecomp reads. "
            "Upgrade fedecomp."
        )
    try:
        if version < 2:
            header = _from_version_1(header, arrays)
        if version < 3:
            header = _from_version_2(header)
        if version < 4:
            header = _from_version_3(header)
        return dict(header)
    except LookupError as error:
        raise FormatError(f"{source} is damaged: its header lacks {error}.") from error


def _from_version_3(header: Record) -> Record:
    """Its checkpoints hold the Q that went into their last pass, and nothing of an acceleration."""
    if "progress" not in header:
        return header
    progress = header["progress"]
    return {**header, "progress": progress | {"earlier_beliefs": progress["beliefs"], "state": []}}


def _from_version_2(header: Record) -> Record:
    """Its fits inferred Q from one start, and whatever was trained on their terms relies on that."""
    return {**header, "accuracy": header["accuracy"] | {"starts": 1}}


def _from_version_1(header: Record, arrays: Sequence[np.ndarray]) -> Record:
    progress = header.get("progress")

    def upgraded_run(record: Record) -> Record:
        if record["converged"]:
            reason = "converged" if len(arrays[record["history"]]) else "with_params"
        else:
            reason = "max_iter" if progress is None else "unfinished"
        return {**record, "stop_reason": reason, "fixed": [], "smoothing": _SMOOTHING}

    upgraded = {**header, "version": 1, "fits": [upgraded_run(record) for record in header["fits"]]}
    classes = (header["classes"] or {}).get("list", [])
    if any(isinstance(label, dict) and "opaque" in label for label in classes):
        upgraded["classes"] = {"list": list(range(len(classes)))}
    if progress is not None:
        best = progress["best"] and upgraded_run(progress["best"])
        if best and not best["converged"]:
            best["stop_reason"] = "max_iter"
        # Its `problem` was one hash of options and chunks, which no other layout reproduces: see `verified_beliefs`.
        upgraded["progress"] = progress | {
            "problem": {"dtype": header["dtype"]},
            "stopping": None,
            "residual": False,
            "run": upgraded["fits"][0],
            "best": best,
            "earlier": [best["history"]] if best else [],
        }
    return upgraded


def may_hold_invalid_q(header: Record) -> bool:
    """Version 1 could choose a Q with a block that was not exact. Such a fit opens under today's automatic Q."""
    return header["version"] == 1 and header["model"]["q"] is None


@cached
def _prober(plan: Plan) -> Callable[[Mapping[str, Array], int], list[jax.Array]]:
    """A weighted sum of each factor's arguments. `end` is 0 for every variable's first state, or 1 for its last."""
    graph = plan.graph

    def probe(values: Mapping[str, Array], end: Array) -> list[jax.Array]:
        states = {name: jnp.full(v.shape, end * (v.states - 1)) for name, v in graph.variables.items() if v.states}
        inputs = {step: x for name, x in {**values, **states}.items() for step in (name, lagged(name))}
        sums = []
        for factor in graph.factors:
            arguments = [jnp.ravel(graph.program.run(link.node, inputs, {})) for link in factor.links]
            sums.append(jnp.asarray(sum(x @ np.linspace(1, 2, x.size) for x in arguments)))
        return sums

    return parameter_jit(plan, probe)


def agreeing_factors_in_version_1(stored: np.ndarray, plan: Plan, params: Parameters) -> np.ndarray:
    """(factors,): whether each factor gives the checksums that version 1 stored, which are (2, factors).

    Shared parameters take their fitted values. Other continuous variables take their locations, plus one scale if they
    are real. Sums that are not finite depended on NumPyro's validation, and are not compared.
    """
    values = {}
    for name, location in params.locations.items():
        variable = plan.graph[name]
        if not variable.states:
            values[name] = location + params.scales[name] * support_of(variable.support).is_real
    found = np.array([_prober(plan)(values | params.values, end) for end in (0, 1)])
    comparable = np.isfinite(found) & np.isfinite(stored)
    return (np.isclose(found, stored, rtol=_CHECKSUM_TOLERANCE, atol=1e-300) | ~comparable).all(0)


def verified_beliefs(
    arrays: Sequence[np.ndarray], start: Carried, run: Run, trainer: Trainer, given: Mapping[str, np.ndarray]
) -> Carried | None:
    """The Q of a version 1 checkpoint in the layout of `start`; None if the checkpoint is not of this fit.

    It is of this fit if its parameters and Q give its last objective again, which depends on the data, the weights,
    the smoothing, the sweeps and on which parameters are fixed.
    """
    corpus, values = trainer.corpus, run.params.values
    kept_fixed = all(np.allclose(values[name], given[name], rtol=1e-12, atol=0) for name in trainer.options.fixed)
    if not kept_fixed or not np.isclose(run.extent[0], corpus.extent[0], rtol=1e-9, atol=0):
        return None
    tolerance = _OBJECTIVE_TOLERANCE[corpus.network.dtype.itemsize] * max(abs(run.history[-1]), *corpus.extent)
    buckets = [[bucket.samples for bucket in part.buckets if len(bucket.samples)] for part in corpus.parts()]
    # The samples were in the buckets that they are in now, unless they have since been told apart by their gaps.
    for parts in (buckets, [[np.sort(np.concatenate(part))] for part in buckets]):
        beliefs = _moved(arrays, start, parts) if start else start
        if not corpus.team.any(beliefs is None):
            assert beliefs is not None
            if abs(trainer.resumed(run, Snapshot(beliefs)).first_objective() - run.history[-1]) <= tolerance:
                return beliefs
    return None


class _StoredRows(NamedTuple):
    """The samples of one stack of version 1, and each of their Q's tensors as (samples, *plates, *rest)."""

    samples: np.ndarray
    arrays: list[np.ndarray]


def _moved(arrays: Sequence[np.ndarray], start: Carried, parts: Sequence[Sequence[np.ndarray]]) -> Carried | None:
    """The stored Q in the layout of `start`, or None if it does not fit. `parts` holds each part's buckets of samples.

    Version 1 stored Q's tensors stack by stack, and not which samples each stack held. That depended on the number of
    workers, so the one is sought that gives as many stacks.
    """
    like = start[0][0].tensors
    if not like or not arrays or len(arrays) % len(like):
        return None
    tensors = [Tensor(array, tensor.dims) for array, tensor in zip(arrays, itertools.cycle(like))]
    if any(_own_shape(tensor) != _own_shape(other) for tensor, other in zip(tensors, itertools.cycle(like))):
        return None
    stacks = [tensors[i : i + len(like)] for i in range(0, len(tensors), len(like))]
    deals = (list(_dealt(stacks, parts, workers)) for workers in range(1, len(stacks) + 1))
    deal = next((deal for deal in deals if len(deal) == len(stacks)), None)
    if deal is None:
        return None

    stored: list[list[_StoredRows]] = [[] for _ in parts]
    for (part, samples), stack in zip(deal, stacks, strict=True):
        chunks, size = _chunks_and_size(stack)
        if len(samples) > chunks * size:
            return None
        rows = [np.asarray(unstacked(tensor, len(samples)).data) for tensor in stack]
        stored[part].append(_StoredRows(samples, rows))
    return [[_filled(stack, old) for stack in new] for new, old in zip(start, stored, strict=True)]


def _own_shape(stacked: Tensor) -> list[int] | None:
    """The lengths of a stacked tensor's axes other than chunks and plates; None if it has other axes than it names."""
    if stacked.data.ndim != len(stacked.dims) + 1:
        return None
    return [size for dim, size in zip(stacked.dims, stacked.data.shape[1:], strict=True) if not is_plate(dim)]


def _chunks_and_size(stack: Sequence[Tensor]) -> tuple[int, int]:
    data, dims = stack[0].data, stack[0].dims
    return len(data), data.shape[1 + dims.index(SAMPLE)]


def _dealt(
    stacks: Sequence[Sequence[Tensor]], parts: Sequence[Sequence[np.ndarray]], workers: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The part and the samples of each stack, as version 1 dealt the buckets to this many workers."""
    done = 0
    for part, buckets in enumerate(parts):
        for samples in buckets:
            depth, size = _chunks_and_size(stacks[min(done, len(stacks) - 1)])
            chunks = math.ceil(len(samples) / size)
            count = min(chunks, workers * math.ceil(chunks / (workers * depth)))
            for share in np.split(samples, np.arange(1, count) * chunks // count * size):
                yield part, share
            done += count


def _filled(stack: StackedQ, stored: Sequence[_StoredRows]) -> StackedQ:
    """The stack with the stored rows of its samples, whose plates may have been padded to other lengths."""
    rows = [np.array(tensor.data) for tensor in stack.rows()]
    for samples, old_rows in stored:
        _, ours, theirs = np.intersect1d(stack.samples, samples, assume_unique=True, return_indices=True)
        for new, old in zip(rows, old_rows, strict=True):
            overlap: list[Any] = [slice(min(sizes)) for sizes in zip(new.shape[1:], old.shape[1:], strict=True)]
            new[ours, *overlap] = old[theirs, *overlap]
    return stack.with_rows(rows)


def upgrade_generative_classifier(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `GenerativeClassifier`. Release 0.1.0 had no `priors`: its classes were equal."""
    if "priors" in state:
        return state
    upgraded = state | {"priors": "equal"}
    if "classes_" in state:
        classes = len(state["classes_"])
        upgraded["class_prior_"] = np.full(classes, 1 / classes)
    return upgraded
