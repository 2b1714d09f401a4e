"""Where an input's values are missing, and where a sample ends if missing values pad it.

A step without an observation still has latents, and those have terms. So that a padded sequence gives what the
sequence alone gives, the steps after its last observation are cut off before the model sees it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedecomp.data.stores import Length, Rows, pick


class Coverage(NamedTuple):
    """What each sample shows of one input. An element is observed if any of its cells is.

    Attributes:
        observed: The number of observed elements, (samples,).
        partly: Whether some element is observed only in part, (samples,).
        ends: One more than the last index along each plate at which an element is observed, (plates, samples).
    """

    observed: np.ndarray
    partly: np.ndarray
    ends: np.ndarray

    @classmethod
    def complete(cls, lengths: Sequence[Length], count: int) -> "Coverage":
        """That of samples without a missing value, whose plates have these lengths."""
        ends = np.array([np.broadcast_to(length, count) for length in lengths], np.int64).reshape(len(lengths), count)
        observed = ends.prod(axis=0)
        return cls(observed, np.zeros(count, bool), np.where(observed > 0, ends, 0))

    def note(self, rows: Rows, lengths: Sequence[Length], absent: np.ndarray) -> None:
        """Enter the missing cells of consecutive samples. `absent` is (their elements, cells of one element)."""
        shape = [np.broadcast_to(pick(length, rows), len(rows)) for length in lengths]
        sizes = np.broadcast_to(math.prod(shape), len(rows))
        stops = sizes.cumsum()
        gaps = np.einsum("ec->e", absent, dtype=np.int32)
        in_part = np.flatnonzero((gaps > 0) & (gaps < absent.shape[1]))
        pick(self.partly, rows)[stops.searchsorted(in_part, "right")] = True

        seen = np.flatnonzero(gaps < absent.shape[1])
        counts = np.diff(seen.searchsorted(stops), prepend=0)
        pick(self.observed, rows)[:] = counts
        if len(shape) == 1:
            # With one plate, only each sample's last observed element matters.
            seen, counts = seen[counts.cumsum()[counts > 0] - 1], counts.clip(max=1)
        owners = np.arange(len(rows)).repeat(counts)
        position = seen - (stops - sizes)[owners]
        for length, all_ends in zip(reversed(shape), self.ends[::-1], strict=True):
            position, index = np.divmod(position, length[owners])
            ends = pick(all_ends, rows)
            ends[:] = 0
            np.maximum.at(ends, owners, index + 1)
