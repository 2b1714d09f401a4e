"""Where an input's values are missing, and where a sample ends if missing values pad it.

A step without an observation still has latents, and those have terms. A padded sequence should give what the sequence
alone gives, so the steps after its last observation are cut off before the model sees it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedecomp.data.slabs import Length, Rows, owners, pick, pick_each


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
    def complete(cls, lengths: Sequence[Length], count: int) -> Coverage:
        """The coverage of `count` samples that have no missing value, and whose plates have these lengths."""
        ends = np.empty((len(lengths), count), np.int64)
        for plate, length in enumerate(lengths):
            ends[plate] = length
        observed = ends.prod(axis=0)
        return cls(observed, np.zeros(count, bool), np.where(observed > 0, ends, 0))

    def note_gaps(self, rows: Rows, lengths: Sequence[Length], absent: np.ndarray) -> None:
        """Enter the missing cells of consecutive samples. `absent` is (their elements, cells of one element)."""
        plate_lengths = [pick_each(length, rows) for length in lengths]
        elements = np.broadcast_to(math.prod(plate_lengths), len(rows))
        stops = elements.cumsum()
        gaps = np.einsum("ec->e", absent, dtype=np.int32)  # Quicker than `sum` along a short axis.
        is_observed = gaps < absent.shape[1]

        in_part = np.flatnonzero((gaps > 0) & is_observed)
        pick(self.partly, rows)[stops.searchsorted(in_part, "right")] = True

        observed = np.flatnonzero(is_observed)
        counts = np.diff(observed.searchsorted(stops), prepend=0)
        pick(self.observed, rows)[:] = counts

        if len(plate_lengths) == 1:
            # With one plate, a sample's last observed element is all that its end depends on.
            observed = observed[counts.cumsum()[counts > 0] - 1]
            counts = counts.clip(max=1)
        sample = owners(counts)
        position = observed - (stops - elements)[sample]
        for plate in reversed(range(len(plate_lengths))):
            position, index = np.divmod(position, plate_lengths[plate][sample])
            ends = pick(self.ends[plate], rows)
            ends[:] = 0
            np.maximum.at(ends, sample, index + 1)
