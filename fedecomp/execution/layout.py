"""The shapes of a data set: its buckets, and those that it has when its long samples are cut into windows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedecomp.data import Dataset
from fedecomp.density.network import Network
from fedecomp.execution.buckets import Bucket, Workload, plan_buckets
from fedecomp.execution.costs import element_cells
from fedecomp.execution.windows import Windows, divisible_plate


class _Level(NamedTuple):
    """The most steps of a window, and the least of each of its margins."""

    length: int
    margin: int


# In the order in which they are tried. A small job's windows fit its usual shape, and so need no new code.
_WINDOWS = (_Level(512, 48), _Level(512, 128), _Level(2**12, 2**9), _Level(2**15, 2**12))
_SMALL_JOB_WINDOWS = (_Level(256, 48), _Level(256, 96))
# The level at which no sample is cut.
WHOLE = len(_WINDOWS)

# In steps of a chain that runs among many: the cost of another shape, and of a step of a chain that runs alone.
_SHAPE_COST = 2**15
_LONE_STEP_COST = 2.5
# A lone chain with more steps than these outgrows the cache, which doubles their cost.
_STEPS_IN_CACHE = 2**16


class Layout:
    """The buckets of a data set. See `Workload` for the keyword arguments.

    Attributes:
        windows: If the samples of `data` are cut from longer ones, where they lie in those.
    """

    def __init__(
        self,
        network: Network,
        data: Dataset,
        windows: Windows | None = None,
        *,
        extra: int = 0,
        dense: bool | None = None,
        passes: int = 1,
        fits: tuple[int, ...] = (),
    ) -> None:
        self.network = network
        self.data = data
        self.windows = windows
        self._workload = Workload(extra, dense, passes, fits)
        self.buckets = plan_buckets(network, data, self._workload)
        self._by_level: dict[int, Layout | None] = {}

    def in_windows(self, level: int) -> Layout | None:
        """With long samples cut, in margins that widen with the level. None where whole samples do as well."""
        if level not in self._by_level:
            self._by_level[level] = self._choose_windows(level)
        return self._by_level[level]

    def in_excerpts(self) -> tuple[Layout, np.ndarray]:
        """With long samples cut into stretches that count as samples of their own; and the sample of each.

        They are as long as the first windows, and laid out like them, so that they usually meet the same code.
        """
        (plate,), length = self.network.graph.plates, _WINDOWS[0].length
        cuts = Windows.of(self.data.lengths[plate], length, 0)
        if not cuts.partial.any():
            return self, cuts.owners
        layout = self._cut(cuts, self._workload)
        layout.windows = None if self.in_windows(0) is None else Windows.of(cuts.lengths, length, 0)
        return layout, cuts.owners

    def _choose_windows(self, level: int) -> Layout | None:
        plate = divisible_plate(self.network)
        if plate is None:
            return None
        small_job = self.buckets[0].small_job
        levels = _SMALL_JOB_WINDOWS if small_job else _WINDOWS
        if level >= len(levels) or (small_job and len(self.data) == 1):
            return None
        windows = Windows.of(self.data.lengths[plate], *levels[level])
        # The margins must not turn a small job into a large one.
        workload = self._workload._replace(passes=1) if small_job else self._workload
        if small_job and not workload.fits:
            # Short samples are laid out as windows too, so that longer ones will meet the same code.
            return self._cut(windows, workload)
        if not windows.partial.any():
            return None
        cut = self._cut(windows, workload)
        return cut if cut._cost(plate) < self._cost(plate) else None

    def _cut(self, windows: Windows, workload: Workload) -> Layout:
        data = self.data
        if windows.partial.any():
            data = data.cut(windows.owners, windows.starts, windows.lengths)
            # No fit gains more windows than all of them together.
            workload = workload._replace(fits=tuple(count + len(data) - len(self.data) for count in workload.fits))
        return Layout(self.network, data, windows, **workload._asdict())

    def _cost(self, plate: str) -> float:
        """In steps of a chain that runs among many, and has no gaps."""
        plain_cells = sum(element_cells(self.network, False, False).values())
        gapped_cells = sum(element_cells(self.network, False, True).values())

        def cost(bucket: Bucket) -> float:
            length = bucket.lengths[plate]
            if bucket.size > 1:
                step_cost: float = bucket.size
            elif length <= _STEPS_IN_CACHE:
                step_cost = _LONE_STEP_COST
            else:
                step_cost = 2 * _LONE_STEP_COST
            for_gaps = gapped_cells / plain_cells if bucket.gaps else 1
            return _SHAPE_COST + bucket.chunks(bucket.samples) * step_cost * length * for_gaps

        return sum(map(cost, self.buckets))
