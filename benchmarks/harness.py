"""Processes, clocks and tables. A suite is a module whose `CASES` maps names to functions from settings to rows."""

import faulthandler
import importlib
import logging
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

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
    data: Path | None = None
    seeds: int | None = None
    half: str = "tune"
    clock: str = "wall"

    def size(self, full: int, least: int = 4) -> int:
        """A size that is `full` at scale 1."""
        return max(least, round(full * self.scale))


def suite(name: str) -> ModuleType:
    """The module of a suite."""
    return importlib.import_module(f"benchmarks.{name}")


def run_case(name: str, case: str, settings: Settings) -> Iterable[Row]:
    """The rows of one case. It sets the clock that `timed` reads in this process."""
    global _clock
    _clock = CLOCKS[settings.clock]
    return suite(name).CASES[case](settings)


def in_new_process(
    limit: float, function: Callable[..., Iterable], *arguments: Any, method: str = "forkserver"
) -> Iterator:
    """What `function(*arguments)` yields in a new process, which ends itself after `limit` seconds.

    The process is forked from one that has imported the suites and run nothing, which saves importing them each time.
    If the calling process is such a one, the `method` may be "fork".
    """
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([name for name in sys.modules if name.startswith("benchmarks.")])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, limit, function, arguments))
    process.start()
    sender.close()
    with suppress(EOFError):
        while True:
            yield receiver.recv()
    process.join()
    if process.exitcode:
        raise ChildProcessError(f"exit status {process.exitcode}; standard error has the traceback")


def _serve(sender: Connection, limit: float, function: Callable[..., Iterable], arguments: tuple) -> None:
    faulthandler.dump_traceback_later(limit, exit=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with redirect_stdout(sys.stderr):
        for item in function(*arguments):
            sender.send(item)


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
        extra = round(extra * min(8, 1.5 * enough / max(spent, 1e-9)))
    return spent / extra


def fit_steps(model: Any, X: Any, **options: Any) -> Steps:
    """Fits of a fedecomp model with exactly that many iterations."""
    return lambda count: model.fit(X, max_iter=count, tol=0, random_state=0, progress=False, **options)


def our_iteration(model: Any, X: Any, settings: Settings, **options: Any) -> float:
    """Seconds per iteration of `model.fit`, after a fit that compiles."""
    steps = fit_steps(model, X, **options)
    steps(2)
    return per_iteration(steps, settings)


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


def comparison(work: str, ours: float, peers: Mapping[str, float], target: float | None) -> Row:
    """Our time beside the peers'. The ratio is the fastest peer's time over ours."""
    ratio = min(peers.values()) / ours if peers else None
    return {
        "Work": work,
        "fedecomp": duration(ours),
        "Peers": ", ".join(f"{name} {duration(peers[name])}" for name in sorted(peers, key=peers.__getitem__)),
        "Ratio": "" if ratio is None else figure(ratio),
        "Target": "" if target is None else f"{target:g}",
        "Met": "" if ratio is None or target is None else "yes" if ratio >= target else "**no**",
    }


def measurement(work: str, value: float, show: Callable[[float], str] = duration, limit: float | None = None) -> Row:
    """A figure of ours, beside the most that it should be."""
    return {
        "Work": work,
        "Measured": show(value),
        "At most": "" if limit is None else str(show(limit)),
        "Met": "" if limit is None else "yes" if value <= limit else "**no**",
    }


def tables(rows: Iterable[Row]) -> str:
    """One Markdown table for each set of columns."""
    groups: dict[tuple[str, ...], list[Iterable[str]]] = {}
    for row in rows:
        groups.setdefault(tuple(row), [row.keys(), ["---"] * len(row)]).append(row.values())
    return "\n\n".join("\n".join(f"| {' | '.join(cells)} |" for cells in group) for group in groups.values())
