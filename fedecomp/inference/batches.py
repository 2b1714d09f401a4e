"""A data set as chunks on the devices, and work spread over them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, TypeVar

import jax
import joblib
import numpy as np

from fedecomp.data import Dataset
from fedecomp.errors import DataError
from fedecomp.inference.layout import Bucket
from fedecomp.inference.network import PARTLY_MISSING, Network
from fedecomp.inference.state import Chunk
from fedecomp.tensors import SAMPLE, Tensor, plate_dim, plate_dims

Result = TypeVar("Result")

# Chunks are kept between passes up to this many bytes; the rest are laid out again on each pass.
_KEPT_BYTES = {"cpu": 2**29, "other": 2**33}
_CORES = joblib.cpu_count()
_POOL = ThreadPoolExecutor(max(_CORES, 8), thread_name_prefix="fedecomp")


class Kernel:
    """A jitted function of a chunk. Threads that meet a new shape together compile it once."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function = jax.jit(function, **options)
        self._locks: dict[Any, threading.Lock] = {}
        self._ready: set[Any] = set()

    def __call__(self, chunk: Chunk, *arguments: Any, **static: Any) -> Any:
        key = (chunk.shape, *chunk.weights, *static.values())
        if key in self._ready:
            return self._function(chunk, *arguments, **static)
        with self._locks.setdefault(key, threading.Lock()):
            result = self._function(chunk, *arguments, **static)
            self._ready.add(key)
        return result


class Batches:
    """Chunks of a data set. Chunk i is always handled by the same worker, so sums are reproducible."""

    def __init__(
        self,
        network: Network,
        data: Dataset,
        buckets: Sequence[Bucket],
        weights: np.ndarray | None = None,
        keep: bool = False,
    ) -> None:
        self.network, self.data, self.buckets, self.weights = network, data, buckets, weights
        self.slots = [(b, b.samples[i : i + b.size]) for b in buckets for i in range(0, len(b.samples), b.size)]
        self.devices = jax.local_devices()
        on_cpu = self.devices[0].platform == "cpu"
        self.workers = min(len(self.slots), max(len(self.devices), _CORES if on_cpu else 1))
        self._kept: dict[int, Chunk] = {}
        self._room = _KEPT_BYTES["cpu" if on_cpu else "other"] * keep
        self._stop = threading.Event()

    def only(self, chosen: np.ndarray) -> Batches:
        """The samples where `chosen` is true and that have any weight, in the same shapes."""
        chosen = chosen if self.weights is None else chosen & (self.weights > 0)
        buckets = [replace(bucket, samples=bucket.samples[chosen[bucket.samples]]) for bucket in self.buckets]
        return Batches(self.network, self.data, buckets, self.weights, keep=True)

    @property
    def samples(self) -> np.ndarray:
        return np.concatenate([bucket.samples for bucket in self.buckets])

    def extent(self) -> tuple[np.float64, np.float64]:
        """The weighted numbers of samples and of their elements."""
        samples = self.samples
        weights = np.ones(len(samples)) if self.weights is None else self.weights[samples]
        return weights.sum(), weights @ self.data.sample_lengths()[samples]

    def place(self, tree: Any, i: int) -> Any:
        """Put arrays on the device of chunk or worker i."""
        return (
            tree if len(self.devices) == 1 else jax.device_put(tree, self.devices[i % self.workers % len(self.devices)])
        )

    def chunk(self, i: int) -> Chunk:
        if i in self._kept:
            return self._kept[i]
        chunk = self.place(self.on_host(i), i)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(chunk))
        if size <= self._room:
            self._room -= size
            chunk = self._kept[i] = jax.device_put(chunk)
        return chunk

    def on_host(self, i: int) -> Chunk:
        """Short chunks are filled with their last sample, at no weight."""
        (bucket, samples), graph, dtype = self.slots[i], self.network.graph, self.network.dtype
        padded = samples[np.minimum(np.arange(bucket.size), len(samples) - 1)]
        block = self.data.block(padded, bucket.lengths, bucket.dense)
        real = np.arange(bucket.size) < len(samples)
        weights = {
            SAMPLE: Tensor((real if self.weights is None else real * self.weights[padded]).astype(dtype), (SAMPLE,))
        }
        for bag in (variable for variable in graph.variables.values() if variable.counts):
            weights[bag.time] = Tensor(block.counts[bag.plates[-1]].astype(dtype, copy=False), plate_dims(bag.plates))
        for plate, length in bucket.lengths.items():
            if plate not in bucket.exact and plate_dim(plate) not in weights:
                mask = np.arange(length)[:, None] < self.data.lengths[plate][padded]
                weights[plate_dim(plate)] = Tensor(mask.astype(dtype), plate_dims([plate]))
        values = {
            name: Tensor(x, (*graph[name].dims, *plate_dims(graph[name].plates))) for name, x in block.values.items()
        }
        present = {name: self._present(name, x, padded) for name, x in block.present.items()}
        shape = (*((plate_dim(plate), n) for plate, n in sorted(bucket.lengths.items())), (SAMPLE, bucket.size))
        return Chunk(values, present, weights, shape)

    def _present(self, name: str, present: np.ndarray, samples: np.ndarray) -> Tensor:
        graph = self.network.graph
        variable, own = graph[name], len(graph[name].shape)
        if self.network.missing[name] != PARTLY_MISSING:
            return Tensor(present[(0,) * own], plate_dims(variable.plates))
        for factor in (f for f in graph.touching[name] if f.variable is variable and f.event_dims and not f.gaussian):
            event = tuple(range(own - factor.event_dims, own))
            if (partly := np.argwhere(present.any(event) & ~present.all(event))).size:
                raise DataError(
                    f"Input {name!r} is partly missing in sample {samples[partly[0, -1]]}, and {factor.distribution} has "
                    "no marginal for that. Fill the gap, or mark the whole vector as missing."
                )
        return Tensor(present, (*variable.dims, *plate_dims(variable.plates)))

    def share(self, worker: int) -> Any:
        """The chunks of one worker, until another worker fails or the user interrupts."""
        return (i for i in range(worker, len(self.slots), self.workers) if not self._stop.is_set())

    def in_parallel(self, work: Callable[[int], Result]) -> list[Result]:
        """Call `work(worker)` for every worker."""

        def run(worker: int) -> Result:
            with jax.enable_x64(True):
                return work(worker)

        self._stop.clear()
        futures = [_POOL.submit(run, worker) for worker in range(1, self.workers)]
        try:
            return [run(0), *(future.result() for future in futures)]
        except BaseException:
            self._stop.set()
            wait(futures)
            raise

    def total(self, function: Callable[[int, Any], Any], arguments: Any) -> Any:
        """The sum over chunks i of `function(i, arguments)`."""

        def work(worker: int) -> Any:
            placed, total = self.place(arguments, worker), None
            for i in self.share(worker):
                total = add_trees([function(i, placed)] + ([] if total is None else [total]))
            return total

        return add_trees(self.in_parallel(work))


def add_trees(trees: Sequence[Any]) -> Any:
    """Add results on the host, wherever they were computed."""
    return jax.tree.map(lambda first, *rest: sum(map(np.asarray, rest), np.asarray(first)), *trees)
