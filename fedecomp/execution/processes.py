"""What the processes of a `jax.distributed` run tell one another. Alone, a process hears only itself.

Every exchange begins with a roll call. A process that has failed answers the next roll call with its error, whichever
exchange the others have reached, and then all raise that error. So none is left waiting.
"""

from __future__ import annotations

import builtins
import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedecomp import errors
from fedecomp.execution.kernels import PyTree

Result = TypeVar("Result")

# The kinds of error that keep their type on the way to another process. Any other arrives as a RuntimeError.
_KINDS: dict[str, type[BaseException]] = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, Exception | KeyboardInterrupt)
    if kind is not Exception and not issubclass(kind, UnicodeError | BaseExceptionGroup)
}
_SHARED = "_raised_in_every_process"


@functools.cache
def _all_reduce() -> Callable[[np.ndarray], np.ndarray]:
    """A function that adds up a vector over the processes."""
    one_device_each = {device.process_index: device for device in jax.devices()}
    mesh = Mesh(np.array(list(one_device_each.values())), ("process",))
    add = jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    by_process = NamedSharding(mesh, PartitionSpec("process"))

    def all_reduce(vector: np.ndarray) -> np.ndarray:
        rows = jax.make_array_from_process_local_data(by_process, vector[None])
        return np.asarray(add(rows).addressable_data(0))

    return all_reduce


def _all_gather(message: object) -> list[Any]:
    """Every process's JSON-able message."""
    text = json.dumps(message).encode()
    longest = int(multihost_utils.process_allgather(np.array(len(text))).max())
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def _roll_call(error: BaseException | None = None) -> None:
    """If any process brings an error, raise that of the first one in all."""
    if not _all_reduce()(np.array([float(error is not None)])).any():
        return
    report = None
    if error is not None:
        kind = next((kind.__name__ for kind in type(error).__mro__ if kind in _KINDS.values()), "RuntimeError")
        report = kind, str(error) or type(error).__name__
    reports = _all_gather(report)
    rank = next(rank for rank, found in enumerate(reports) if found)
    kind, text = reports[rank]
    shared = _KINDS[kind](f"In process {rank}: {text}")
    setattr(shared, _SHARED, True)
    raise shared from error


@dataclass(frozen=True)
class Team:
    """The processes that fit one model, each on its own share of the samples."""

    size: int = 1
    rank: int = 0

    @classmethod
    def of(cls, distributed: bool) -> Team:
        return cls(jax.process_count(), jax.process_index()) if distributed else cls()

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """All processes leave this block together: either all without an error, or all with the same one."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if hasattr(error, _SHARED):
                raise
            _roll_call(error)
        _roll_call()

    def sum(self, tree: PyTree) -> PyTree:
        """Add up arrays over the processes, in one all-reduce of float64."""
        if self.size == 1:
            return tree
        leaves, structure = jax.tree.flatten(jax.device_get(tree))
        _roll_call()
        # The leading zero makes the vector float64, and keeps it from being empty.
        total = _all_reduce()(np.concatenate([np.zeros(1), *map(np.ravel, leaves)]))[1:]
        parts = np.split(total, np.cumsum([np.size(leaf) for leaf in leaves]))[:-1]
        sums = [part.reshape(np.shape(leaf)).astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, sums)

    def from_first(self, tree: Result) -> Result:
        """The first process's arrays."""
        return self.sum(jax.tree.map(np.zeros_like, tree) if self.rank else tree)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set in some process."""
        return bool(self.sum(np.array(float(flag))))

    def together(self, compute: Callable[[], Result]) -> Result:
        """This process's result, once it is known that none has failed."""
        with self.sharing_errors():
            return compute()

    def gather(self, compute: Callable[[], Any]) -> list[Any]:
        """Every process's JSON-able result."""
        result = self.together(compute)
        return [result] if self.size == 1 else _all_gather(result)
