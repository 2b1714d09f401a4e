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
from fedecomp.learning.descent import Snapshot
from fedecomp.learning.em import Trainer
from fedecomp.learning.options import Options
from fedecomp.learning.restarts import Progress
from fedecomp.learning.run import Run
from fedecomp.learning.stopping import Record
from fedecomp.storage.migrations import verified_beliefs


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
    """A checkpoint's file."""

    path: Path
    header: storage.Record
    arrays: storage.Arrays

    @property
    def progress(self) -> storage.Record:
        return self.header["progress"]

    @property
    def position(self) -> list[int]:
        """The start and the step that it has reached. A list, as it is when it comes from another process."""
        return [self.progress["start"], len(self.arrays[self.progress["run"]["history"]])]


class Checkpoint:
    """The checkpoint of one fit in one process. `given` holds the starts that the user chose, and `state_of` makes a
    run into the state that is saved.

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
        self._stopping = {"max_iter": int(trainer.limits.steps), "tol": float(self.options.tol)}
        self._written_at = time.monotonic()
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
            return Progress(files[0].progress["seed"] if files else seed)
        chosen = max(common, key=lambda file: file.position)
        progress = self._progress(chosen)
        if chosen.path == self._pending:
            self._pending.replace(self.path.resolve())
        return progress

    def _furthest(self, files: Sequence[_Stored], reached: Sequence[list[list[int]]]) -> _Stored:
        """The file of the process that got furthest. Under an exact Q it holds nothing that is that process's own."""
        position, leader = max((position, rank) for rank, positions in enumerate(reached) for position in positions)

        def offer() -> tuple[storage.Record, list[Any]] | None:
            if self.team.rank != leader:
                return None
            file = next(file for file in files if file.position == position)
            return file.header, [(array.tolist(), array.dtype.str, array.shape) for array in file.arrays]

        header, listed = self.team.gather(offer)[leader]
        arrays = storage.Arrays(np.array(values, dtype).reshape(shape) for values, dtype, shape in listed)
        return _Stored(self.path, header, arrays)

    def _read(self, path: Path, seed: int) -> _Stored:
        """A file that is a checkpoint of the same model, data and options."""
        header, arrays = storage.read(path)
        storage.check_fingerprint(header, arrays, self.trainer.plan, path)
        record = header.get("progress")
        if record is None:
            raise refusal(path, "it is a saved fit")
        if storage.decode_q(header["model"]["q"]) != self.declaration.q:
            raise refusal(path, "it was written under another Q")
        for name, value in record["problem"].items():
            if value != self._problem[name]:
                raise refusal(path, f"it was written with other {name}")
        if self.options.random_state is not None and record["seed"] != seed:
            raise refusal(path, "it was written with another random_state. With None, the fit goes on under that one")
        return _Stored(path, header, arrays)

    def _progress(self, file: _Stored) -> Progress:
        """The stored progress, if this call's `n_init`, `max_iter` and `tol` would have come that far too."""
        record, arrays = file.progress, file.arrays
        if record["start"] >= (self.options.n_init or 1):
            raise refusal(file.path, f"it has reached start {record['start'] + 1}, but n_init is {self.options.n_init}")
        run = storage.decode_run(record["run"], arrays)
        earlier = tuple(tuple(arrays[position].tolist()) for position in record["earlier"])
        snapshot = self._snapshot(file, run)
        if record["stopping"] != self._stopping:
            for history in map(np.array, (*earlier, run.history)):
                if not all(self._goes_on(history[:steps]) for steps in range(len(history))):
                    raise refusal(file.path, "it has gone past the step at which this max_iter and tol would stop")
            if any(map(self._goes_on, earlier)):
                return Progress(record["seed"])  # An earlier start must go further, and only the best was kept.
        best = None if record["best"] is None else storage.decode_run(record["best"], arrays)
        return Progress(record["seed"], record["start"], run, snapshot, best, earlier)

    def _goes_on(self, history: Sequence[float] | np.ndarray) -> bool:
        return bool(Record.of(history).goes_on(self.trainer.limits))

    def _snapshot(self, file: _Stored, run: Run) -> Snapshot:
        """With each sample's stored Q in this process's layout."""
        record, residual = file.progress, file.progress["residual"]
        now, before, state = ([file.arrays[i] for i in record[key]] for key in ("beliefs", "earlier_beliefs", "state"))
        start: Carried = ()
        if self.trainer.network.iterative:
            expectation = Expectation(self.trainer.corpus, residual=residual)
            start = expectation.begin(run.params, tabulate(self.trainer.network, run.params))
        if tabulation := self.trainer.network.tabulation:
            now, before = list(tabulation.as_carried(now)), list(tabulation.as_carried(before))
        if file.header["version"] > 1:
            return Snapshot(from_elements(now, start), from_elements(before, start), residual, state)
        beliefs = verified_beliefs(now, start, run, self.trainer, self.given)
        if beliefs is None:
            raise refusal(file.path, "with these data and options, its parameters do not give its objective")
        return Snapshot(beliefs)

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
        if self.team.any(time.monotonic() - self._written_at >= self.options.checkpoint_every):
            self._write()

    def _write(self) -> None:
        """Store the last step that was reported, if that has not been done."""
        progress = self._latest
        if self.team.size > 1:
            self._write_together(progress)
        elif progress is not None:
            storage.write(self.path, *self._content(progress))
        self._latest, self._written_at = None, time.monotonic()

    def _write_together(self, progress: Progress | None) -> None:
        """An error may have reached the processes at different steps. Then they keep the files that they have."""
        position = None
        if progress is not None and progress.run is not None:
            position = [progress.start, len(progress.run.history)]
        positions = self.team.gather(lambda: position)
        if progress is None or any(other != position for other in positions):
            return
        self.team.together(lambda: storage.write(self._pending, *self._content(progress), like=self.path))
        self._pending.replace(self.path.resolve())

    def _content(self, progress: Progress) -> tuple[storage.Record, storage.Arrays]:
        """The fit that `fd.load` gives is the start under way. Once that has ended, it is the best start."""
        run, best, snapshot, arrays = progress.run, progress.best, progress.snapshot, storage.Arrays()
        assert run is not None
        if best is not None and run.stop_reason != "unfinished" and best.history[-1] <= run.history[-1]:
            header = encode_fits([self.state_of(best)], arrays)
            run_record, best_record = storage.encode_run(run, arrays), header["fits"][0]
        else:
            header = encode_fits([self.state_of(run)], arrays)
            run_record, best_record = header["fits"][0], None if best is None else storage.encode_run(best, arrays)
        header["progress"] = {
            "problem": self._problem,
            "stopping": self._stopping,
            "seed": progress.seed,
            "start": progress.start,
            "run": run_record,
            "best": best_record,
            "earlier": [arrays.add(np.array(history, np.float64)) for history in progress.earlier],
            "residual": snapshot.residual,
            "beliefs": [arrays.add(array) for array in by_element(snapshot.beliefs)],
            "earlier_beliefs": [arrays.add(array) for array in by_element(snapshot.earlier_beliefs)],
            "state": [arrays.add(np.asarray(array)) for array in snapshot.arrays],
        }
        return header, arrays
