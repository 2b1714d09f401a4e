"""Many small tensors over the samples as the rows of one array. Any of them can still be read by name.

Compiled code pays for each array that it takes or gives, and for each slice that it cuts. So a tabulated network keeps
its inputs and its Q in this form, and a tensor is only cut out where some code asks for it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np

from fedecomp.tensors import SAMPLE, Array, Tensor

# The dimension that runs over the rows.
ROWS = "%row"

States = tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Tensors that are flattened and laid end to end. `sets` holds each one's states and its shape."""

    sets: tuple[tuple[States, tuple[int, ...]], ...]

    @cached_property
    def shapes(self) -> dict[States, tuple[int, ...]]:
        return dict(self.sets)

    @cached_property
    def starts(self) -> dict[States, int]:
        """Each tensor's first row."""
        firsts = itertools.accumulate(map(math.prod, self.shapes.values()), initial=0)
        return dict(zip(self.shapes, firsts, strict=False))

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def rows(self, states: States) -> np.ndarray:
        """One tensor's, in its shape."""
        start, shape = self.starts[states], self.shapes[states]
        return np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape)

    def rows_of(self, sets: Iterable[States]) -> np.ndarray:
        """Those of several tensors, end to end."""
        return np.concatenate([np.zeros(0, np.int32), *(self.rows(states).ravel() for states in sets)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMarginals:
    """Q's marginals over the sets of states in `layout`, as (rows, samples)."""

    rows: Tensor
    layout: Layout = field(metadata={"static": True})

    @classmethod
    def of(cls, rows: Array, layout: Layout, dtype: np.dtype) -> PackedMarginals:
        return cls(Tensor(rows, (ROWS, SAMPLE)).astype(dtype), layout)

    def covering(self, names: Collection[str]) -> Tensor:
        """The marginal over the fewest states that include these."""
        wanted = set(names)
        states = min(filter(wanted.issubset, self.layout.starts), key=len)
        start, shape = self.layout.starts[states], self.layout.shapes[states]
        rows = self.rows.between(ROWS, start, start + math.prod(shape))
        return Tensor(rows.data.reshape(*shape, -1), (*states, SAMPLE))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PackedInputs(Mapping[str, Tensor]):
    """A batch's `values` or `present`. The inputs in `row_of` are rows of one array; the `others` stand alone."""

    rows: Tensor
    others: Mapping[str, Tensor]
    row_of: tuple[tuple[str, int], ...] = field(metadata={"static": True})

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return dict(self.row_of)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._row_of:
            return self.others[name]
        return Tensor(self.rows.data[..., self._row_of[name], :], (SAMPLE,))

    def __contains__(self, name: object) -> bool:
        return name in self._row_of or name in self.others

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._row_of, self.others)

    def __len__(self) -> int:
        return len(self.row_of) + len(self.others)
