"""A fit's progress on disk. A checkpoint is a saved fit, with what is needed to go on from it.

A fit that resumes ends where the same call would end without a checkpoint. A checkpoint that cannot lead there is
refused.
"""

from __future__ import annotations

import hashlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedecomp import storage
from fedecomp.api.saving import decode_fits, encode_fits
from fedecomp.api.schema import Schema
from fedecomp.api.state import FitState
from fedecomp.errors import FormatError
from fedecomp.execution.carried import Carried, by_element, from_elements
from fedecomp.execution.passes import Expectation
from fedecomp.execution.processes import Team
from fedecomp.execution.queries import tabulate
from fedecomp.language import Declaration
from fedecomp.learning.em import Progress, Run, Trainer
from fedecomp.learning.options import Options
from fedecomp.storage import migrations


def checkpoint_path(options: Options, group: int | None, team: Team) -> Path:
    """Each group, and each process, has a file of its own."""
    path = Path(options.checkpoint or "")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"The checkpoint's folder {path.parent} does not exist. Create it first.")
    if group is not None:
        path = path.with_name(f"{path.name}.{group}")
    return path if team.size == 1 else path.with_name(f"{path.name}.process{team.rank}")


def refusal(path: Path, reason: str) -> FormatError:
    return FormatError(
        f"{path} is no checkpoint of this fit: {reason.rstrip('.')}. Repeat the call that wrote it, or give another "
        "path. To start a new fit from its parameters, pass init=fd.load(path).params."
    )


def stored_schema(declaration: Declaration, path: Path, team: Team) -> Schema | None:
    """The sizes, categories and Q that the checkpoint's fit settled, if every process has a checkpoint."""
    if team.any(not path.exists()):
        return None
    header, arrays = storage.read(path)
    schema = decode_fits(declaration, header, arrays, path)[0].schema
    return replace(schema, declaration=declaration)  # It keeps the call's Q, so that another one is refused.


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.asarray(arrays[name], "<f8").tobytes())
    return digest.hexdigest()


class _Stored(NamedTuple):
    """A checkpoint's file, with the start and the step that it has reached."""

    path: Path
    header: dict[str, Any]
    arrays: storage.Arrays
    position: list[int]


class Checkpoint:
    """The checkpoint of one fit in one process. `given` holds the starts that the user chose.

    Several processes write at the same step. Each first writes a pending file, and only when all have done so does that
    replace the last one. So whenever they are killed, there is a step of which all have a file.
    """

    def __init__(
        self,
        path: Path,
        declaration: Declaration,
        state_of: Callable[[Run], FitState],
        trainer: Trainer,
        given: Mapping[str, np.ndarray],
    ) -> None:
        self.path, self.declaration, self.state_of = path, declaration, state_of
        self.trainer, self.given = trainer, given
        self.options, self.team = trainer.options, trainer.corpus.team
        self._pending = path.resolve().with_name(f"{path.name}.pending")
        self._problem = {
            "data or sample_weight": trainer.corpus.fingerprint(),
            "number of processes": self.team.size,
            "init": _digest(given),
            "fixed": sorted(set(self.options.fixed)),
            "smoothing": float(self.options.smoothing),
            "sweeps": int(self.options.sweeps) if trainer.network.iterative else 1,
            "dtype": np.dtype(self.options.dtype).name,
        }
        self._stopping = {"max_iter": int(self.options.max_iter), "tol": float(self.options.tol)}
        self._written = time.monotonic()
        self._latest: Progress | None = None

    def resume(self, seed: int) -> Progress:
        """Where to go on from. `seed` is the one that the call's `random_state` gives."""
        paths = [self.path] if self.team.size == 1 else [self.path, self._pending]
        files = [self._read(path, seed) for path in paths if path.exists()]
        reached = self.team.gather(lambda: [file.position for file in files])
        common = [file for file in files if all(file.position in positions for positions in reached)]
        if not common and all(reached) and not self.trainer.network.iterative:
            return self._progress(self._furthest(files, reached))
        if not common:
            if any(reached):
                message = f"The processes have no checkpoints of the same step, beside {self.path}. All start anew."
                warnings.warn(message, RuntimeWarning, stacklevel=8)
            return Progress(files[0].header["progress"]["seed"] if files else seed)
        chosen = max(common, key=lambda file: file.position)
        progress = self._progress(chosen)
        if chosen.path == self._pending:
            self._pending.replace(self.path.resolve())
        return progress

    def _furthest(self, files: Sequence[_Stored], reached: Sequence[list[list[int]]]) -> _Stored:
        """The file of the process that got furthest. Under an exact Q it holds nothing that is that process's own."""
        position, leader = max((position, rank) for rank, positions in enumerate(reached) for position in positions)

        def offer() -> Any:
            if self.team.rank != leader:
                return None
            file = next(file for file in files if file.position == position)
            return file.header, [(array.tolist(), array.dtype.str, array.shape) for array in file.arrays]

        header, listed = self.team.gather(offer)[leader]
        arrays = storage.Arrays(np.array(values, dtype).reshape(shape) for values, dtype, shape in listed)
        return _Stored(self.path, header, arrays, position)

    def _read(self, path: Path, seed: int) -> _Stored:
        header, arrays = storage.read(path)
        storage.check_fingerprint(header, arrays, self.trainer.plan, path)
        state = header.get("progress")
        if state is None:
            raise refusal(path, "it is a saved fit")
        if storage.decode_q(header["model"]["q"]) != self.declaration.q:
            raise refusal(path, "it was written under another Q")
        for name, value in state["problem"].items():
            if value != self._problem[name]:
                raise refusal(path, f"it was written with other {name}")
        if self.options.random_state is not None and state["seed"] != seed:
            raise refusal(path, "it was written with another random_state. With None, the fit goes on under that one")
        return _Stored(path, header, arrays, [state["start"], len(arrays[state["run"]["history"]])])

    def _progress(self, file: _Stored) -> Progress:
        state, arrays, stop_reason = file.header["progress"], file.arrays, self.trainer.stop_reason
        run = storage.decode_run(state["run"], arrays)
        earlier = [arrays[i] for i in state["earlier"]]
        if state["start"] >= self.options.n_init:
            raise refusal(file.path, f"it has reached start {state['start'] + 1}, but n_init is {self.options.n_init}")
        beliefs = self._beliefs(file, run)
        if state["stopping"] != self._stopping:
            for history in (*earlier, np.array(run.history)):
                if any(stop_reason(history[:steps]) != "unfinished" for steps in range(len(history))):
                    raise refusal(file.path, "it has gone past the step at which this max_iter and tol would stop")
            if any(stop_reason(history) == "unfinished" for history in earlier):
                return Progress(state["seed"])  # An earlier start must go further, and only the best was kept.
        best = None if state["best"] is None else storage.decode_run(state["best"], arrays)
        histories = tuple(tuple(history.tolist()) for history in earlier)
        return Progress(state["seed"], state["start"], run, best, beliefs, histories, state["residual"])

    def _beliefs(self, file: _Stored, run: Run) -> Carried:
        """Each sample's stored Q, in this process's layout."""
        state = file.header["progress"]
        expectation = Expectation(self.trainer.corpus, residual=state["residual"])
        start = expectation.begin(run.params, tabulate(self.trainer.network, run.params))
        arrays = [file.arrays[i] for i in state["beliefs"]]
        if file.header["version"] > 1:
            return from_elements(arrays, start)
        beliefs = migrations.verified_beliefs(arrays, start, run, self.trainer, self.given)
        if beliefs is None:
            raise refusal(file.path, "with these data and options, its parameters do not give its objective")
        return beliefs

    @contextmanager
    def reporting(self) -> Iterator[Callable[[Progress], None]]:
        """What to call after each step. The last step is written when the block ends, for whatever reason."""
        try:
            with self.team.sharing_errors():
                yield self._report
        finally:
            self._write()

    def _report(self, progress: Progress) -> None:
        self._latest = progress
        if self.team.any(time.monotonic() - self._written >= self.options.checkpoint_every):
            self._write()

    def _write(self) -> None:
        """Store the last step that was reported, if that has not been done."""
        progress = self._latest
        if self.team.size > 1:
            self._write_together(progress)
        elif progress is not None:
            storage.write(self.path, *self._content(progress))
        self._latest, self._written = None, time.monotonic()

    def _write_together(self, progress: Progress | None) -> None:
        """An error may have reached the processes at different steps. Then they keep the files that they have."""
        position = None if progress is None or progress.run is None else [progress.start, len(progress.run.history)]
        if any(other != position for other in self.team.gather(lambda: position)) or progress is None:
            return
        self.team.together(lambda: storage.write(self._pending, *self._content(progress), like=self.path))
        self._pending.replace(self.path.resolve())

    def _content(self, progress: Progress) -> tuple[dict[str, Any], storage.Arrays]:
        """`fd.load` gives the start under way, or, once that has ended, the best start."""
        run, best, arrays = progress.run, progress.best, storage.Arrays()
        assert run is not None
        beaten = run.stop_reason != "unfinished" and best is not None and best.history[-1] <= run.history[-1]
        header = encode_fits([self.state_of(best if best and beaten else run)], arrays)
        (shown,) = header["fits"]
        hidden = run if beaten else best
        other = None if hidden is None else storage.encode_run(hidden, arrays)
        header["progress"] = {
            "problem": self._problem,
            "stopping": self._stopping,
            "seed": progress.seed,
            "start": progress.start,
            "run": other if beaten else shown,
            "best": shown if beaten else other,
            "earlier": [arrays.add(np.array(history, np.float64)) for history in progress.earlier],
            "residual": progress.residual,
            "beliefs": [arrays.add(array) for array in by_element(progress.beliefs)],
        }
        return header, arrays
