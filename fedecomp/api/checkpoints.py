"""A fit's progress on disk. A checkpoint is a saved fit, with what is needed to go on from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import joblib

from fedecomp import storage
from fedecomp.api.results import Bound
from fedecomp.api.saving import check_model, header_of
from fedecomp.errors import FormatError
from fedecomp.learning.em import Progress, Run
from fedecomp.learning.options import Options

if TYPE_CHECKING:
    from fedecomp.api.model import Model


class Checkpoint:
    """`problem` is whatever tells this fit's data and start from another's."""

    def __init__(self, path: Path, model: Model, bind: Callable[[Run], Bound], options: Options, problem: Any) -> None:
        self.path, self.model, self.bind, self.every = path, model, bind, options.checkpoint_every
        settings = (options.smoothing, sorted(options.fixed), options.sweeps, str(options.dtype), repr(model.q))
        self.problem = joblib.hash((settings, problem))
        self._written = time.monotonic()
        self._latest: Any = None
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"The checkpoint's folder {path.parent} does not exist. Create it first.")

    def resume(self, fresh: Progress) -> Progress:
        if not self.path.exists():
            return fresh
        header, arrays = storage.read(self.path)
        run, state = storage.decode_run(header["fits"][0], arrays), header.get("progress")
        check_model(header, arrays, self.bind(run).schema.plan, self.path)
        if state is None or state["problem"] != self.problem:
            raise FormatError(
                f"{self.path} is no checkpoint of this fit: its data or options differ. "
                "Give another path, or delete it."
            )
        best = state["best"] and storage.decode_run(state["best"], arrays)
        return Progress(state["seed"], state["start"], run, best, [arrays[i] for i in state["beliefs"]])

    def report(self, progress: Progress) -> None:
        self._latest = progress
        if time.monotonic() - self._written >= self.every:
            self.write()

    def write(self) -> None:
        """Store the last step that was reported, if that has not been done."""
        progress, self._latest = self._latest, None
        if progress is None:
            return
        arrays = storage.Arrays()
        header = header_of(self.model, [self.bind(progress.run)], arrays)
        state = {"problem": self.problem, "seed": progress.seed, "start": progress.start}
        state |= {
            "best": progress.best and storage.encode_run(progress.best, arrays),
            "beliefs": list(map(arrays.add, progress.beliefs)),
        }
        storage.write(self.path, header | {"progress": state}, arrays)
        self._written = time.monotonic()
