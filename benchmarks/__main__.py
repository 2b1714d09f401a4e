"""Time fedecomp's public API beside other libraries, and print Markdown tables.

Each case runs in a process of its own. The peers come with `pip install -e ".[benchmarks]"`.
"""

import argparse
import os
import platform
import sys
import time
from importlib.metadata import version

from benchmarks.harness import Row, Settings, in_new_process, run_case, suite, tables

SUITES = ("iteration", "jobs", "latency", "gallery")


def main() -> int:
    """Run what the command line asks for. The exit status is 1 if a case fails to run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=(*SUITES, "memmap", "endurance"), help="default: the first four")
    parser.add_argument("--only", metavar="NAME", action="append", help="run this case; may be repeated")
    parser.add_argument("--list", action="store_true", help="print the cases' names")
    parser.add_argument("--peers", choices=("all", "fastest", "none"), default="all", help="for the iteration suite")
    parser.add_argument("--scale", type=float, default=1.0, help="factor on the data's size and on time budgets")
    parser.add_argument("--limit", type=float, default=300.0, help="seconds after which a case is stopped")
    parser.add_argument("--bif", help="path of alarm.bif, from the bnlearn repository, for the case 'alarm'")
    options = parser.parse_args()
    settings = Settings(options.scale, options.peers, options.limit, options.bif)
    cases = {name: list(suite(name).CASES) for name in ([options.suite] if options.suite else SUITES)}
    listing = "\n".join(f"{name}: {' '.join(names)}" for name, names in cases.items())
    if options.list:
        print(listing)
        return 0
    if unknown := set(options.only or ()).difference(*cases.values()):
        parser.error(f"no case is named {', '.join(sorted(unknown))}. The cases are\n{listing}")
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, JAX {version('jax')}, "
        f"scale {settings.scale:g}"
    )
    chosen = {name: [case for case in names if case in (options.only or names)] for name, names in cases.items()}
    return int(sum(run_suite(name, names, settings) for name, names in chosen.items() if names) > 0)


def run_suite(name: str, cases: list[str], settings: Settings) -> int:
    """Print a suite's tables, and return the number of cases that failed. Progress goes to standard error."""
    rows: list[Row] = []
    failures = 0
    for case in cases:
        start = time.perf_counter()
        try:
            for row in in_new_process(settings.limit, run_case, name, case, settings):
                rows.append(row)
                print(" ", " | ".join(row.values()), file=sys.stderr)
        except ChildProcessError as error:
            rows.append({"Failed case": case, "Reason": str(error)})
            failures += 1
        print(f"{name} {case}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(f"\n## {name}\n\n{suite(name).__doc__.strip()}\n\n{tables(rows)}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
