"""What the processes of a `jax.distributed` run tell one another. Alone, a process hears only itself."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedecomp.errors import DataError


@functools.cache
def _all_reduce() -> Callable[[np.ndarray], np.ndarray]:
    mesh = Mesh(np.array(list({d.process_index: d for d in jax.devices()}.values())), ("process",))
    add = jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    by_process = NamedSharding(mesh, PartitionSpec("process"))
    return lambda x: np.asarray(add(jax.make_array_from_process_local_data(by_process, x[None])).addressable_data(0))


@dataclass(frozen=True)
class Team:
    """The processes that fit one model, each on its own share of the samples."""

    size: int = 1
    rank: int = 0

    @classmethod
    def of(cls, distributed: bool) -> Team:
        return cls(jax.process_count(), jax.process_index()) if distributed else cls()

    def sum(self, tree: Any) -> Any:
        """Add up arrays over the processes, in one all-reduce of float64."""
        if self.size == 1:
            return tree
        leaves, structure = jax.tree.flatten(jax.device_get(tree))
        total = _all_reduce()(np.concatenate([np.zeros(1), *map(np.ravel, leaves)]))[1:]
        parts = np.split(total, np.cumsum([np.size(leaf) for leaf in leaves]))
        return jax.tree.unflatten(
            structure, (p.reshape(np.shape(x)).astype(x.dtype) for p, x in zip(parts, leaves, strict=False))
        )

    def from_first(self, tree: Any) -> Any:
        return self.sum(jax.tree.map(np.zeros_like, tree) if self.rank else tree)

    def together(self, compute: Callable[[], Any]) -> Any:
        """This process's result, once it is known that none has failed."""
        results: list[Any] = []
        self.gather(lambda: results.append(compute()))
        return results[0]

    def gather(self, compute: Callable[[], Any]) -> list[Any]:
        """Every process's JSON-able result. If one finds its data faulty, all raise, so that none is left waiting."""
        if self.size == 1:
            return [compute()]
        try:
            message = {"result": compute()}
        except ValueError as error:
            message = {"error": f"In process {self.rank}: {error}"}
        text = json.dumps(message).encode()
        longest = int(multihost_utils.process_allgather(np.array(len(text))).max())
        rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
        messages = [json.loads(row.tobytes()) for row in rows]
        for failed in (message for message in messages if "error" in message):
            raise DataError(failed["error"])
        return [message["result"] for message in messages]
