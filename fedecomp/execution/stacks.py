"""A data set as stacks of chunks on the devices, and work spread over them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, TypeVar

import jax
import joblib
import numpy as np

from fedecomp.data import PARTLY_MISSING
from fedecomp.density.state import Batch
from fedecomp.errors import DataError
from fedecomp.execution.kernels import Kernel, Stack
from fedecomp.execution.layout import Bucket, Layout
from fedecomp.settings import engine_settings
from fedecomp.tensors import SAMPLE, Tensor, plate_dim, plate_dims

Result = TypeVar("Result")

# Stacks are kept between passes up to this many bytes; the rest are laid out again on each pass.
_KEPT_BYTES = {"cpu": 2**29, "other": 2**33}
_CACHE_LINE = 64
_CORES = joblib.cpu_count()
_POOL = ThreadPoolExecutor(max(_CORES, 8), thread_name_prefix="fedecomp")


class Stacks:
    """Stack i is always handled by the same worker, so sums are reproducible."""

    def __init__(
        self, layout: Layout, weights: np.ndarray | None = None, keep: bool = False, chosen: np.ndarray | None = None
    ) -> None:
        self.layout, self.network, self.data, self.windows = layout, layout.network, layout.data, layout.windows
        self.weights, self._keep, self._chosen = weights, keep, chosen
        self.buckets: Sequence[Bucket] = layout.buckets
        if chosen is not None and not chosen.all():
            self.buckets = [replace(b, samples=b.samples[chosen[b.samples]]) for b in layout.buckets]
        self.devices = jax.local_devices()
        on_cpu = self.devices[0].platform == "cpu"
        workers = max(len(self.devices), _CORES if on_cpu else 1)
        self.slots = [(bucket, samples) for bucket in self.buckets for samples in bucket.deal(workers)]
        self.workers = min(len(self.slots), workers)
        self._owners = _balanced([b.chunks(s) * b.size * b.cells for b, s in self.slots], self.workers)
        self._kept: dict[int, Stack] = {}
        self._room = _KEPT_BYTES["cpu" if on_cpu else "other"] * keep
        self._stop = threading.Event()
        self._windowed: Stacks | None = None

    def only(self, chosen: np.ndarray) -> Stacks:
        """The samples where `chosen` is true and that have any weight, in the same shapes."""
        return Stacks(self.layout, self.weights, True, chosen if self.weights is None else chosen & (self.weights > 0))

    def in_windows(self, level: int) -> Stacks:
        """The same samples in `Layout.in_windows`, or else these batches."""
        layout = self.layout.in_windows(level)
        if layout is None or layout.windows is None:
            self._windowed = None
        elif self._windowed is None or self._windowed.layout is not layout:
            weights, chosen = (None if x is None else x[layout.windows.owners] for x in (self.weights, self._chosen))
            self._windowed = Stacks(layout, weights, self._keep, chosen)
        return self._windowed or self

    @property
    def samples(self) -> np.ndarray:
        """In order."""
        buckets = self.buckets
        return buckets[0].samples if len(buckets) == 1 else np.sort(np.concatenate([b.samples for b in buckets]))

    def totals(self) -> tuple[float, float, float, float]:
        """The numbers of samples and of their elements, and the same weighted."""
        samples = self.samples
        lengths = self.data.sample_lengths()[samples]
        weights = None if self.weights is None else self.weights[samples]
        plain = len(samples), lengths.sum()
        return (*plain, *plain) if weights is None else (*plain, weights.sum(), weights @ lengths)

    def place(self, tree: Any, worker: int) -> Any:
        """Put arrays on a worker's device."""
        return tree if len(self.devices) == 1 else jax.device_put(tree, self.devices[worker % len(self.devices)])

    def stack(self, i: int) -> Stack:
        if i in self._kept:
            return self._kept[i]
        (bucket, samples), whole = self.slots[i], self.on_host(i)
        chunks = replace(self.cut(whole, i), shape=(*whole.shape[:-1], (SAMPLE, bucket.size)))
        stack = self.place(Stack(chunks, np.int32(bucket.chunks(samples)), bucket.light), self._owners[i])
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(stack))
        if size <= self._room:
            self._room -= size
            stack = self._kept[i] = jax.device_put(stack)
        return stack

    def cut(self, tree: Any, i: int) -> Any:
        """Stack arrays whose last axis runs over the samples of `on_host(i)`."""
        bucket = self.slots[i][0]

        def stacked(array: np.ndarray) -> np.ndarray:
            chunks = np.moveaxis(array.reshape(*array.shape[:-1], -1, bucket.size), -2, 0)
            result = _aligned((bucket.depth, *chunks.shape[1:]), array.dtype)
            result[: len(chunks)] = chunks
            return result

        return jax.tree.map(stacked, tree)

    def padded(self, i: int) -> np.ndarray:
        """The samples of stack i. The last one is repeated, at no weight, to fill its chunk."""
        bucket, samples = self.slots[i]
        return samples[np.minimum(np.arange(bucket.chunks(samples) * bucket.size), len(samples) - 1)]

    def on_host(self, i: int) -> Batch:
        """All of stack i as one wide chunk."""
        (bucket, samples), graph, dtype = self.slots[i], self.network.graph, self.network.dtype
        padded = self.padded(i)
        block = self.data.padded(padded, bucket.lengths, bucket.dense)
        real = np.arange(len(padded)) < len(samples)
        weights = {
            SAMPLE: Tensor((real if self.weights is None else real * self.weights[padded]).astype(dtype), (SAMPLE,))
        }
        for bag in (variable for variable in graph.variables.values() if variable.counts):
            weights[bag.time] = Tensor(block.counts[bag.plates[-1]].astype(dtype, copy=False), plate_dims(bag.plates))
        window = None if self.windows is None else self.windows.excerpt(padded, not bucket.exact)
        for plate, length in bucket.lengths.items():
            if window or (plate not in bucket.exact and plate_dim(plate) not in weights):
                begin, end = (window.begin.data, window.end.data) if window else (0, self.data.lengths[plate][padded])
                steps = np.arange(length)[:, None]
                weights[plate_dim(plate)] = Tensor(
                    ((begin <= steps) & (steps < end)).astype(dtype), plate_dims([plate])
                )
        values = {
            name: Tensor(x, (*graph[name].dims, *plate_dims(graph[name].plates))) for name, x in block.values.items()
        }
        known = {
            name: block.present.get(name, np.ones(block.values[name].shape, bool)) for name in self.network.missing
        }
        present = {name: self._present(name, x, padded, bucket.gaps) for name, x in known.items()}
        shape = (*((plate_dim(plate), n) for plate, n in sorted(bucket.lengths.items())), (SAMPLE, len(padded)))
        return Batch(values, present, weights, shape, window)

    def _present(self, name: str, present: np.ndarray, samples: np.ndarray, gaps: bool) -> Tensor:
        """The mask of the known cells, or of the known elements where none can be partly missing."""
        graph = self.network.graph
        variable, own = graph[name], len(graph[name].shape)
        if self.network.missing[name] != PARTLY_MISSING or (name in self.network.gapped_vectors and not gaps):
            return Tensor(present[(0,) * own], plate_dims(variable.plates))
        for factor in (f for f in graph.touching[name] if f.variable is variable and f.event_dims and not f.gaussian):
            event = tuple(range(own - factor.event_dims, own))
            if (partly := np.argwhere(present.any(event) & ~present.all(event))).size:
                raise DataError(
                    f"Input {name!r} is partly missing in sample {samples[partly[0, -1]]}, and "
                    f"{factor.distribution} has "
                    "no marginal for that. Fill the gap, or mark the whole vector as missing."
                )
        return Tensor(present, (*variable.dims, *plate_dims(variable.plates)))

    def share(self, worker: int) -> Any:
        """The stacks of one worker, until another worker fails or the user interrupts."""
        return (i for i, owner in enumerate(self._owners) if owner == worker and not self._stop.is_set())

    def in_parallel(self, work: Callable[[int], Result]) -> list[Result]:
        """Call `work(worker)` for every worker."""

        def run(worker: int) -> Result:
            with engine_settings():
                return work(worker)

        self._stop.clear()
        futures = [_POOL.submit(run, worker) for worker in range(1, self.workers)]
        try:
            return [run(0), *(future.result() for future in futures)]
        except BaseException:
            self._stop.set()
            wait(futures)
            raise

    def total(self, kernel: Kernel, own: Any, *common: Any, results: dict[int, Any] | None = None) -> Any:
        """What the kernel sums, over all stacks.

        `own[i]` goes with stack i, and `results[i]` takes its other results.
        """

        def work(worker: int) -> Any:
            placed, total = self.place(common, worker), None
            for i in self.share(worker):
                summed, each = kernel(self.stack(i), own[i], None, *placed)
                total = add_trees([summed] if total is None else [summed, total])
                if results is not None:
                    results[i] = each
            return total

        return add_trees(self.in_parallel(work))


def _balanced(costs: Sequence[float], workers: int) -> list[int]:
    """A worker for each job: from the largest down, the one that has least so far."""
    loads, owners = [0.0] * workers, [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += max(costs[job], 1)
    return owners


def by_sample(tree: Any, count: int) -> Any:
    """A stack's results, from (chunks, samples, ...) to the first `count` samples."""
    return jax.tree.map(lambda x: np.asarray(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:count], tree)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Room that is not cleared. JAX takes an array without copying it if it starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def add_trees(trees: Sequence[Any]) -> Any:
    """Add results on the host, wherever they were computed."""
    return jax.tree.map(lambda first, *rest: sum(map(np.asarray, rest), np.asarray(first)), *trees)
