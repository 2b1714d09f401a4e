"""Timing the same cases on this source tree and on another, in turns.

Each tree has a server: a process that has imported that tree's fedecomp and run nothing. It forks once for each case,
with an empty folder for compiled code, so every case compiles afresh. The cases always come from this tree.
"""

import gc
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness import Duration, Row, Settings, duration, empty_cache, in_new_process, run_case, suite, tables

HERE = Path(__file__).resolve().parents[1]
# The ratio of two times above which a row counts as slower.
SLOWER = 1.1

Times = dict[str, float]


class _TreeFinder:
    """Imports fedecomp from a source tree, whichever one is installed."""

    def __init__(self, tree: Path) -> None:
        self.folders = {"fedecomp": tree / "fedecomp", "fedecomp.models": tree / "models"}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return importlib.util.spec_from_file_location(name, self.folders[name] / "__init__.py")


def _times(rows: Iterable[Row]) -> Times:
    """The seconds of fedecomp's timings, by the row's name and the column's."""
    times = {}
    for row in rows:
        name = next(iter(row.values()))
        for column, cell in row.items():
            if isinstance(cell, Duration):
                times[name if column in ("fedecomp", "Measured") else f"{name}: {column.lower()}"] = cell.seconds
    return times


def _serve(tree: Path, suites: Sequence[str], settings: Settings, connection: Connection) -> None:
    """Answer each (suite, case) with its times, or with the error that it ended in."""
    # Code from JAX's own persistent cache would hide the time that compiling takes.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    sys.meta_path.insert(0, _TreeFinder(tree))
    for name in suites:
        suite(name)
    # A full collection over all that is imported takes over 0.1 s, and would fall in one row or another by chance.
    gc.freeze()
    connection.send("ready")
    with suppress(EOFError):
        while True:
            name, case = connection.recv()
            try:
                with empty_cache():
                    connection.send(_times(in_new_process(settings, run_case, name, case, settings)))
            except ChildProcessError as error:
                connection.send(ChildProcessError(f"in {tree}: {error}"))


@contextmanager
def _server(tree: Path, suites: Sequence[str], settings: Settings) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(tree, suites, settings, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        ours.close()
        process.join()


def _take_turn(server: Connection, name: str, case: str, least: Times) -> None:
    """Run a case, and lower `least` wherever it was faster."""
    server.send((name, case))
    answer = server.recv()
    if isinstance(answer, ChildProcessError):
        raise answer
    for work, seconds in answer.items():
        least[work] = min(seconds, least.get(work, seconds))


def _compare(here: Connection, there: Connection, name: str, case: str, fewest: int, most: int) -> list[Row]:
    """A case's rows. It gets the `fewest` turns, and more while a row is slower, up to the `most`."""
    ours: Times = {}
    theirs: Times = {}
    for turn in range(1, max(fewest, most) + 1):
        order = [(there, theirs), (here, ours)]
        for server, least in order if turn % 2 else reversed(order):
            _take_turn(server, name, case, least)
        ratios = {work: ours[work] / theirs[work] for work in ours}
        if turn >= fewest and all(ratio <= SLOWER for ratio in ratios.values()):
            break
    return [
        {
            "Work": work,
            "Here": duration(ours[work]),
            "There": duration(theirs[work]),
            "Ratio": f"{ratio:.2f}",
            "Turns": str(turn),
            "Slower": "**yes**" if ratio > SLOWER else "no",
        }
        for work, ratio in ratios.items()
    ]


def run_against(tree: Path, cases: Mapping[str, Sequence[str]], settings: Settings, fewest: int, most: int) -> int:
    """Print a table for each suite. Returns the number of rows that are slower here, and of cases that failed."""
    faults = 0
    with _server(HERE, list(cases), settings) as here, _server(tree, list(cases), settings) as there:
        for name in cases:
            rows: list[Row] = []
            for case in cases[name]:
                if case in getattr(suite(name), "NOT_COMPARED", ()):
                    continue
                try:
                    found = _compare(here, there, name, case, fewest, most)
                except ChildProcessError as error:
                    found = [{"Failed case": case, "Reason": str(error)}]
                for row in found:
                    print(" ", " | ".join(row.values()), file=sys.stderr)
                rows += found
            faults += sum(row.get("Slower") != "no" for row in rows)
            print(f"\n## {name}, against {tree}\n\n{tables(rows)}", flush=True)
    print(f"\nRows that are more than {SLOWER - 1:.0%} slower here, and cases that failed: {faults}")
    return faults
