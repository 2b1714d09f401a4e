"""A sketch of an input's values: its extremes and a few of its elements, and what those tell about each channel.

Which elements are kept depends only on their positions among all elements, so batches and slabs change nothing. Density
and grid are read off the distinct values alone. So a weight is a repeat, and a value that is repeated very often, as
zero may be, does not hide the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A sketch has about this many cells, within these numbers of rows.
_CELLS = 1 << 16
_FEWEST_ROWS, _MOST_ROWS = 64, 2048
# 2⁶⁴ over the golden ratio. The positions whose multiples of it are least, modulo 2⁶⁴, are evenly spread.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# NumPy reduces along the first axis quickly only if the rows are about this long.
_LONG_ROW = 1024

# A width is measured across this many spans of the sorted values.
_SPANS = 32
# The median of 1 / density for a standard Normal.
_NORMAL_WIDTH = 3.15
# The relative error allowed in a gap between values on a grid, and the turns of Euclid's algorithm that seek its step.
_OFF_GRID = 1e-4
_TURNS = 8
# Two values are one, but for rounding, if their gap is within this share both of their size and of the widest gap.
_ROUNDING = 1e-9


@dataclass
class Sketch:
    """It grows by `add`.

    Attributes:
        rows: (kept elements, cells), with NaN where a value is missing.
        weights, keys: For each of `rows`, its weight and the hash of its position. The least hashes are kept.
        low, high: (cells,), the extremes of all elements. NaN for a cell that has no value.
        seen: The number of elements so far.
        first: The position of the first of them.
    """

    rows: np.ndarray
    weights: np.ndarray
    keys: np.ndarray
    low: np.ndarray
    high: np.ndarray
    seen: int = 0
    first: int = 0

    @classmethod
    def empty(cls, cells: int, first: int = 0) -> Sketch:
        unknown = np.full(cells, np.nan)
        return cls(np.empty((0, cells)), np.empty(0), np.empty(0, np.uint64), unknown, unknown, first=first)

    @property
    def capacity(self) -> int:
        return min(max(_CELLS // max(len(self.low), 1), _FEWEST_ROWS), _MOST_ROWS)

    def add(self, table: np.ndarray, weights: np.ndarray) -> None:
        """Take in the next elements, as (elements, cells)."""
        position = self.first + self.seen
        keys = np.arange(position, position + len(table), dtype=np.uint64) * _GOLDEN
        new = np.flatnonzero(keys < self.keys[-1]) if len(self.keys) == self.capacity else slice(None)
        low, high = _reduced(np.fmin, table), _reduced(np.fmax, table)
        self.merge(Sketch(table[new], weights[new], keys[new], low, high, len(table)))

    def merge(self, other: Sketch) -> None:
        keys = np.concatenate([self.keys, other.keys])
        kept = np.argsort(keys, kind="stable")[: self.capacity]
        self.keys = keys[kept]
        self.rows = np.concatenate([self.rows, other.rows])[kept]
        self.weights = np.concatenate([self.weights, other.weights])[kept]
        self.low, self.high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        self.seen += other.seen

    def as_lists(self) -> list[object]:
        """In types that JSON holds."""
        return [*(array.tolist() for array in (self.rows, self.weights, self.keys, self.low, self.high)), self.seen]

    @classmethod
    def from_lists(cls, lists: Sequence) -> Sketch:
        rows, weights, keys, low, high, seen = lists
        table = np.array(rows, np.float64).reshape(len(keys), len(low))
        return cls(table, np.array(weights), np.array(keys, np.uint64), np.array(low), np.array(high), seen)


def _reduced(extreme: np.ufunc, table: np.ndarray) -> np.ndarray:
    """`extreme.reduce(table)`, by way of several rows side by side."""
    cells = table.shape[1]
    fold = _LONG_ROW // max(cells, 1)
    if 1 < fold < len(table) and cells > 1 and table.flags.c_contiguous:
        whole = len(table) // fold * fold
        folded = extreme.reduce(table[:whole].reshape(-1, fold * cells)).reshape(fold, cells)
        table = np.concatenate([folded, table[whole:]])
    return extreme.reduce(table)


class Distinct(NamedTuple):
    """Each channel's distinct values in a sketch, with the extremes among them.

    Attributes:
        values: (channels, most values), ascending and then NaN.
        counts: (channels,), how many there are.
    """

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, sketch: Sketch) -> Distinct:
        values = np.sort(np.vstack([sketch.rows, sketch.low, sketch.high]).T.copy())
        gaps = np.diff(values)
        widest = np.fmax.reduce(gaps, 1, keepdims=True)
        values[:, 1:][gaps <= _ROUNDING * np.minimum(np.abs(values[:, 1:]), widest)] = np.nan
        values.sort()
        count = (~np.isnan(values)).sum(1)
        return cls(values[:, : count.max(initial=2)], count)

    def _at(self, ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.values, np.maximum(ranks, 0), 1)

    def quartiles(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper one, rounded outward."""
        last = self.counts[:, None] - 1
        return self._at(last // 4)[:, 0], self._at(last - last // 4)[:, 0]

    def width(self) -> np.ndarray:
        """The deviation of a Normal whose values lie as densely as these typically do. 0 for a constant.

        Outliers and the gaps between clusters do not count: for k clusters far apart it is k times their deviation.
        """
        last = np.maximum(self.counts[:, None] - 1, 0)
        stride = np.maximum(last // _SPANS, 1)
        starts = np.arange(_SPANS) * (last - stride) // (_SPANS - 1)
        spans = np.sort(self._at(np.minimum(starts + stride, last)) - self._at(starts))
        return np.nan_to_num(spans[:, _SPANS // 2 - 1] * (last / stride)[:, 0] / _NORMAL_WIDTH)

    def step(self, channels: np.ndarray) -> np.ndarray:
        """The step of the grid that each channel lies on; 0 if there is none, and outside the mask `channels`.

        It is the greatest common divisor of the gaps, by Euclid's algorithm.
        """
        found = np.zeros(len(self.values))
        left = np.flatnonzero(channels & (self.counts > 1))
        gaps = np.diff(self.values[left])
        step = np.fmin.reduce(gaps, 1, keepdims=True)
        for _ in range(_TURNS):
            rest = np.abs(gaps - np.round(gaps / step) * step)
            step_after = np.where(rest > _OFF_GRID * gaps, rest, np.inf).min(1, keepdims=True)
            divides = np.isinf(step_after[:, 0])
            found[left[divides]] = step[divides, 0]
            left, gaps, step = left[~divides], gaps[~divides], step_after[~divides]
            if not len(left):
                break
        return found
