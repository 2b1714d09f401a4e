"""Fitting several groups of samples at once. A small fit leaves cores idle while it starts and between its passes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait

import joblib

from fedecomp.execution.corpus import Corpus
from fedecomp.learning.em import Progress, Run
from fedecomp.settings import engine_settings

# More fits than these would only wait for the interpreter.
_THREADS = min(joblib.cpu_count(), 4)
# A corpus with more numbers than these fills the cores, and the memory for chunks, by itself.
_SMALL = 2**23

Report = Callable[[Progress], None]


def _is_small(corpus: Corpus) -> bool:
    width = sum(variable.size for variable in corpus.network.graph.variables.values() if variable.is_data)
    return corpus.count * corpus.length * width <= _SMALL


def side_by_side(
    fit: Callable[[int, Corpus, Report | None], Run], corpora: Iterable[Corpus], allowed: bool
) -> list[Run]:
    """`fit(i, corpus, report)` for each corpus, taking no more of them than can run.

    The first runs alone, since it compiles for all. So do those that are shared between processes, which must exchange
    their statistics in one order. After an error or an interruption, `report` ends the other fits.
    """
    stop, runs, running = threading.Event(), dict[int, Run](), set[Future[None]]()

    def report(_: Progress) -> None:
        if stop.is_set():
            raise CancelledError

    def in_thread(i: int, corpus: Corpus) -> None:
        with engine_settings():
            runs[i] = fit(i, corpus, report)

    def leave(most: int) -> None:
        while len(running) > most:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(future)
                future.result()

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="fedecomp") as pool:
        try:
            for i, corpus in enumerate(corpora):
                if i and allowed and corpus.team.size == 1 and _is_small(corpus):
                    running.add(pool.submit(in_thread, i, corpus))
                    leave(_THREADS - 1)
                else:
                    runs[i] = fit(i, corpus, None)
            leave(0)
        finally:
            stop.set()
    return [runs[i] for i in sorted(runs)]
