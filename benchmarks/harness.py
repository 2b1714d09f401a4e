"""Processes, clocks and tables. A suite is a module whose `CASES` maps names to functions from settings to rows.

A suite may also have `summarise`, a function from all its rows to more rows; `KEEPS_CACHE = True`, if it times nothing
that compiles; and `NOT_COMPARED`, the cases that `--against` passes over.
"""

import faulthandler
import importlib
import logging
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

Row = dict[str, str]
Steps = Callable[[int], Any]
"""Runs that many iterations, and returns when they are done."""

CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}
_clock = time.perf_counter


@dataclass(frozen=True)
class Settings:
    """The command line's options."""

    scale: float
    peers: str
    limit: float
    bif: str | None
    data: Path | None
    seeds: int | None
    half: str
    clock: str

    def size(self, full: int, least: int = 4) -> int:
        """A size that is `full` at scale 1."""
        return max(least, round(full * self.scale))


def suite(name: str) -> ModuleType:
    """The module of a suite."""
    return importlib.import_module(f"benchmarks.{name}")


def run_case(name: str, case: str, settings: Settings) -> Iterable[Row]:
    """The rows of one case."""
    return suite(name).CASES[case](settings)


@contextmanager
def empty_cache() -> Iterator[None]:
    """Processes that start inside this block share a new, empty folder for fedecomp's compiled code."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, FEDECOMP_CACHE=folder):
        yield


def in_new_process(
    settings: Settings, function: Callable[..., Iterable], *arguments: Any, method: str = "fork"
) -> Iterator:
    """What `function(*arguments)` yields in a new process, which ends itself at the settings' time limit.

    A fork inherits the imports and the data. JAX does not survive one, so the caller must not have used JAX.
    """
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, settings, function, arguments))
    process.start()
    sender.close()
    with suppress(EOFError):
        while True:
            yield receiver.recv()
    process.join()
    if process.exitcode:
        raise ChildProcessError(f"exit status {process.exitcode}; standard error has the traceback")


def _serve(sender: Connection, settings: Settings, function: Callable[..., Iterable], arguments: tuple) -> None:
    global _clock
    _clock = CLOCKS[settings.clock]
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.setitimer(signal.ITIMER_REAL, settings.limit)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with redirect_stdout(sys.stderr):
        for item in function(*arguments):
            sender.send(item)


def first_and_later(
    settings: Settings, function: Callable[..., Iterable], *arguments: Any, method: str = "fork"
) -> tuple[list, list]:
    """What `function` yields in a process that has to compile, and in one that finds that code on disk."""
    with empty_cache():
        first, later = (list(in_new_process(settings, function, *arguments, method=method)) for _ in range(2))
    return first, later


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = _clock()
    result = function(*arguments, **options)
    return _clock() - start, result


def best_time(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """The seconds of the faster of two calls, or of one that takes over a second."""
    first = timed(function, *arguments, **options)[0]
    return first if first > 1 else min(first, timed(function, *arguments, **options)[0])


def per_iteration(steps: Steps, settings: Settings) -> float:
    """Seconds per iteration of code that is already compiled: the difference between a long run and a run of one."""
    base, extra = best_time(steps, 1), 2
    enough = max(0.3 * min(1, settings.scale), base / 2)
    while (spent := best_time(steps, 1 + extra) - base) < enough:
        if extra > 1_000_000:
            raise RuntimeError("More iterations take no longer, so the fit stops early.")
        extra = round(extra * min(8, 1.5 * enough / max(spent, 1e-9)))
    return spent / extra


def fit_steps(model: Any, X: Any, **options: Any) -> Steps:
    """Fits of a fedecomp model with exactly that many iterations."""
    return lambda count: model.fit(X, max_iter=count, tol=0, random_state=0, progress=False, **options)


def later_iteration(model: Any, X: Any, settings: Settings, start: dict[str, Any], **options: Any) -> float:
    """Seconds per iteration of `model.fit` from a given start, which spares each timed fit the search for one."""
    steps = fit_steps(model, X, **{**options, "init": start})
    steps(2)
    return per_iteration(steps, settings)


def our_iteration(model: Any, X: Any, settings: Settings, **options: Any) -> float:
    """Seconds per iteration of `model.fit`, after a fit that compiles."""
    return later_iteration(model, X, settings, fit_steps(model, X, **options)(2).params, **options)


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def figure(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Number(str):
    """A cell that keeps its `value` for a suite's summary."""

    value: float


def number(value: float) -> Number:
    """Two decimals, or a whole number from 100."""
    cell = Number(f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.2f}")
    cell.value = float(value)
    return cell


class Duration(str):
    """A cell that shows a time, and keeps its `seconds` for comparing source trees."""

    seconds: float


def duration(seconds: float) -> Duration:
    """Seconds or milliseconds."""
    cell = Duration(f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1e3)} ms")
    cell.seconds = seconds
    return cell


def comparison(work: str, ours: float, peers: Mapping[str, float]) -> Row:
    """Our time beside the peers'. The ratio is the fastest peer's time over ours."""
    return {
        "Work": work,
        "fedecomp": duration(ours),
        "Peers": ", ".join(f"{name} {duration(peers[name])}" for name in sorted(peers, key=peers.__getitem__)),
        "Ratio": ratio(min(peers.values()), ours) if peers else "",
    }


def ratio(theirs: float, ours: float) -> str:
    """A peer's time over ours. A loss is bold."""
    return figure(theirs / ours) if theirs >= ours else f"**{figure(theirs / ours)}**"


def measurement(work: str, value: float, show: Callable[[float], str] = duration) -> Row:
    """A figure of ours."""
    return {"Work": work, "Measured": show(value)}


def tables(rows: Iterable[Row]) -> str:
    """One Markdown table for each set of columns."""
    groups: dict[tuple[str, ...], list[Iterable[str]]] = {}
    for row in rows:
        groups.setdefault(tuple(row), [row.keys(), ["---"] * len(row)]).append(row.values())
    return "\n\n".join("\n".join(f"| {' | '.join(cells)} |" for cells in group) for group in groups.values())
