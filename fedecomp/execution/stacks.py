"""A data set as stacks of chunks on the devices, each dealt to one worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from fedecomp.density.state import Batch
from fedecomp.execution.buckets import Bucket
from fedecomp.execution.chunks import make_batch
from fedecomp.execution.compiler import aligned_empty
from fedecomp.execution.kernels import Kernel, KernelResult, PyTree, Stack
from fedecomp.execution.layout import Layout
from fedecomp.execution.threads import CORES, Tasks, raise_if_stopped
from fedecomp.tensors import SAMPLE

Result = TypeVar("Result")

# Stacks are kept between passes up to this many bytes; the rest are laid out again on each pass.
_KEPT_BYTES = {"cpu": 2**29, "other": 2**33}


class Slot(NamedTuple):
    """The samples of one stack, and the bucket that gives its shape."""

    bucket: Bucket
    samples: np.ndarray

    @property
    def chunks(self) -> int:
        return self.bucket.chunks(self.samples)

    @property
    def cells(self) -> float:
        return self.chunks * self.bucket.size * self.bucket.cells


class Counts(NamedTuple):
    """The numbers of samples and of their elements, plain and weighted."""

    samples: float
    elements: float
    weighted_samples: float
    weighted_elements: float


class Stacks:
    """The stacks of a layout, by number. Stack i always goes to the same worker, so sums are reproducible.

    Args:
        weights: For each sample of the layout.
        keep: Stacks stay on their devices between passes, as far as there is room.
        chosen: For each sample of the layout, whether it takes part. By default all do.
    """

    def __init__(
        self, layout: Layout, weights: np.ndarray | None = None, keep: bool = False, chosen: np.ndarray | None = None
    ) -> None:
        self.layout = layout
        self.network, self.data, self.windows = layout.network, layout.data, layout.windows
        self.weights = weights
        self.buckets = layout.buckets
        if chosen is not None and not chosen.all():
            self.buckets = [replace(bucket, samples=bucket.samples[chosen[bucket.samples]]) for bucket in self.buckets]

        self._devices = jax.local_devices()
        on_cpu = self._devices[0].platform == "cpu"
        available = max(len(self._devices), CORES if on_cpu else 1)
        self.slots = [Slot(bucket, samples) for bucket in self.buckets for samples in bucket.deal(available)]
        self.workers = min(len(self.slots), available)
        self._worker_of = _balanced([slot.cells for slot in self.slots], self.workers)

        self._keep, self._chosen = keep, chosen
        self._kept: dict[int, Stack] = {}
        self._room = _KEPT_BYTES["cpu" if on_cpu else "other"] if keep else 0
        self._windowed: Stacks | None = None

    def only(self, chosen: np.ndarray) -> Stacks:
        """The samples where `chosen` is true and that have any weight, in the same shapes. Their stacks are kept."""
        if self.weights is not None:
            chosen = chosen & (self.weights > 0)
        return Stacks(self.layout, self.weights, keep=True, chosen=chosen)

    def reweighted(self, factors: np.ndarray) -> Stacks:
        """With the weight of each of `samples` multiplied by its factor."""
        weights = np.ones(len(self.data)) if self.weights is None else self.weights.copy()
        weights[self.samples] *= factors
        return Stacks(self.layout, weights, self._keep, self._chosen)

    def in_excerpts(self) -> Stacks:
        """The same samples in `Layout.in_excerpts`."""
        layout, owners = self.layout.in_excerpts()
        weights = None if self.weights is None else self.weights[owners]
        return Stacks(layout, weights, self._keep, None if self._chosen is None else self._chosen[owners])

    def in_windows(self, level: int) -> Stacks:
        """The same samples in `Layout.in_windows`, or else these stacks. Only the last level's stacks are kept."""
        layout = self.layout.in_windows(level)
        if layout is None or layout.windows is None:
            self._windowed = None
            return self
        if self._windowed is None or self._windowed.layout is not layout:
            owners = layout.windows.owners
            weights = None if self.weights is None else self.weights[owners]
            chosen = None if self._chosen is None else self._chosen[owners]
            self._windowed = Stacks(layout, weights, self._keep, chosen)
        return self._windowed

    def is_cut(self, i: int) -> bool:
        """Whether stack i holds a window that is only a part of a sample."""
        return self.windows is not None and bool(self.windows.partial[self.slots[i].samples].any())

    @property
    def samples(self) -> np.ndarray:
        """In order."""
        if len(self.buckets) == 1:
            return self.buckets[0].samples
        return np.sort(np.concatenate([bucket.samples for bucket in self.buckets]))

    def totals(self) -> Counts:
        samples = self.samples
        lengths = self.data.sample_lengths()[samples]
        if self.weights is None:
            return Counts(len(samples), lengths.sum(), len(samples), lengths.sum())
        weights = self.weights[samples]
        return Counts(len(samples), lengths.sum(), weights.sum(), weights @ lengths)

    def padded(self, i: int) -> np.ndarray:
        """The samples of stack i. The last one is repeated to fill its chunk."""
        slot = self.slots[i]
        return slot.samples[np.minimum(np.arange(slot.chunks * slot.bucket.size), len(slot.samples) - 1)]

    def on_host(self, i: int) -> Batch:
        """All of `padded(i)` as one batch. The repeats have no weight."""
        slot, samples = self.slots[i], self.padded(i)
        real = np.arange(len(samples)) < len(slot.samples)
        weights = real if self.weights is None else real * self.weights[samples]
        return make_batch(self.layout, slot.bucket, samples, weights)

    def cut(self, tree: Result, i: int) -> Result:
        """From arrays of (..., samples of `padded(i)`) to arrays of (chunks, ..., samples of a chunk)."""
        bucket = self.slots[i].bucket

        def stacked(array: np.ndarray) -> np.ndarray:
            chunks = np.moveaxis(array.reshape(*array.shape[:-1], -1, bucket.size), -2, 0)
            result = aligned_empty((bucket.depth, *chunks.shape[1:]), array.dtype)
            result[: len(chunks)] = chunks
            return result

        return jax.tree.map(stacked, tree)

    def stack(self, i: int) -> Stack:
        """Stack i, for its worker's device."""
        if i in self._kept:
            return self._kept[i]
        slot, batch = self.slots[i], self.on_host(i)
        chunks = replace(self.cut(batch, i), shape=(*batch.shape[:-1], (SAMPLE, slot.bucket.size)))
        stack = self.place(Stack(chunks, np.asarray(slot.chunks, np.int32), slot.bucket.small_job), self._worker_of[i])
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(stack))
        if size <= self._room:
            self._room -= size
            stack = self._kept[i] = jax.device_put(stack)
        return stack

    def place(self, tree: Result, worker: int) -> Result:
        """Put arrays on a worker's device."""
        if len(self._devices) == 1:
            return tree
        return jax.device_put(tree, self._devices[worker % len(self._devices)])

    def share(self, worker: int) -> list[int]:
        """The numbers of one worker's stacks."""
        return [i for i, owner in enumerate(self._worker_of) if owner == worker]

    def in_parallel(self, work: Callable[[int], Result]) -> list[Result]:
        """`work(worker)` for every worker. The first is the calling thread."""
        if self.workers <= 1:
            return [work(0)]
        tasks: Tasks[Result] = Tasks()
        with tasks:
            others = [tasks.start(functools.partial(work, worker)) for worker in range(1, self.workers)]
            return [work(0), *map(tasks.result, others)]

    def run(self, kernel: Kernel, own: Mapping[int, PyTree], *common: PyTree) -> KernelResult:
        """Run a kernel that needs no checks on all stacks. `own`, and the result's `by_chunk`, are by stack."""
        by_stack = {}

        def work(worker: int) -> PyTree:
            placed, total = self.place(common, worker), None
            for i in self.share(worker):
                raise_if_stopped()
                summed, by_stack[i] = kernel(self.stack(i), own[i], None, *placed)
                total = add_trees([summed] if total is None else [summed, total])
            return total

        return KernelResult(add_trees(self.in_parallel(work)), by_stack)


def _balanced(costs: Sequence[float], workers: int) -> list[int]:
    """A worker for each stack: from the costliest stack down, the worker that has least so far."""
    loads = [0.0] * workers
    worker_of = [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        worker_of[i] = loads.index(min(loads))
        loads[worker_of[i]] += max(costs[i], 1)
    return worker_of


def by_sample(tree: PyTree, count: int) -> PyTree:
    """A stack's results on the host, from (chunks, samples of a chunk, ...) to the first `count` samples."""
    return jax.tree.map(lambda x: np.asarray(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:count], tree)


def add_trees(trees: Sequence[Result]) -> Result:
    """Add results on the host, wherever they were computed."""
    return jax.tree.map(lambda first, *rest: sum(map(np.asarray, rest), np.asarray(first)), *trees)
