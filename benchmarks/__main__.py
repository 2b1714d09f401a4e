"""Time fedecomp's public API beside other libraries or another source tree, and print Markdown tables.

Each case runs in a process of its own, with no compiled code on disk unless it says so.
The peers come with `pip install -e ".[benchmarks]"`.
"""

import argparse
import os
import platform
import sys
import time
from contextlib import nullcontext
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.against import run_against
from benchmarks.harness import CLOCKS, Row, Settings, empty_cache, in_new_process, run_case, suite, tables

SUITES = ("everyday", "iteration", "jobs", "latency", "gallery", "textbook", "quality", "memmap", "endurance")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: the first five")
    parser.add_argument("--only", metavar="NAME", action="append", help="run this case; may be repeated")
    parser.add_argument("--list", action="store_true", help="print the cases' names")
    parser.add_argument("--peers", choices=("all", "fastest", "none"), default="all", help="which other libraries run")
    parser.add_argument("--scale", type=float, default=1.0, help="factor on the data's size and on time budgets")
    parser.add_argument("--limit", type=float, default=300.0, help="seconds after which a case is stopped")
    parser.add_argument("--bif", help="path of alarm.bif, from the bnlearn repository, for the case 'alarm'")
    parser.add_argument("--data", metavar="FOLDER", type=Path, help="textbook: the folder that holds its data sets")
    parser.add_argument("--seeds", type=int, help="textbook: seeds a row (20); quality: problems a declaration (2)")
    parser.add_argument("--half", choices=("tune", "report"), default="tune", help="quality: which problems are drawn")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="processor time suits a busy machine")
    parser.add_argument("--against", metavar="DIR", type=Path, help="compare with this source tree, not with peers")
    parser.add_argument("--turns", type=int, default=1, help="with --against: the turns that every case gets")
    parser.add_argument("--most-turns", type=int, default=4, help="with --against: for a case with a slower row")
    return parser


def main() -> int:
    """Run what the command line asks for. The exit status is 1 if a case fails, or is slower than in another tree."""
    parser = _parser()
    options = parser.parse_args()
    if unknown := set(options.suites).difference(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}. The suites are {', '.join(SUITES)}")
    if options.against and not (options.against / "fedecomp" / "__init__.py").is_file():
        parser.error(f"{options.against} is no source tree: it lacks fedecomp/__init__.py")
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if options.seeds is not None and options.seeds < 1:
        parser.error("--seeds must be at least 1")
    cases = {name: list(suite(name).CASES) for name in options.suites or SUITES[:5]}
    listing = "\n".join(f"{name}: {' '.join(names)}" for name, names in cases.items())
    if options.list:
        print(listing)
        return 0
    if options.only:
        if unknown := set(options.only).difference(*cases.values()):
            parser.error(f"no case is named {', '.join(sorted(unknown))}. The cases are\n{listing}")
        cases = {name: [case for case in names if case in options.only] for name, names in cases.items()}
        cases = {name: names for name, names in cases.items() if names}
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    if options.against:
        settings = replace(settings, peers="none")
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, JAX {version('jax')}, "
        f"scale {settings.scale:g}"
    )
    if options.against:
        faults = run_against(options.against.resolve(), cases, settings, options.turns, options.most_turns)
    else:
        faults = sum(run_suite(name, names, settings) for name, names in cases.items())
    return int(faults > 0)


def run_suite(name: str, cases: list[str], settings: Settings) -> int:
    """Print a suite's tables, and return the number of cases that failed. Progress goes to standard error."""
    rows: list[Row] = []
    failures = 0
    for case in cases:
        start = time.perf_counter()
        try:
            with nullcontext() if getattr(suite(name), "KEEPS_CACHE", False) else empty_cache():
                for row in in_new_process(settings, run_case, name, case, settings):
                    rows.append(row)
                    print(" ", " | ".join(row.values()), file=sys.stderr)
        except ChildProcessError as error:
            rows.append({"Failed case": case, "Reason": str(error)})
            failures += 1
        print(f"{name} {case}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if hasattr(suite(name), "summarise"):
        rows += list(suite(name).summarise(rows))
    print(f"\n## {name}\n\n{suite(name).__doc__.strip()}\n\n{tables(rows)}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
