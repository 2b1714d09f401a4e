"""Fitting several groups of samples at once. A small fit leaves cores idle while it starts and between its passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from fedecomp.execution.corpus import Corpus
from fedecomp.execution.threads import CORES, Tasks

Result = TypeVar("Result")

# More fits than these would only wait for the interpreter.
_FITS_AT_ONCE = min(CORES, 4)
# A corpus with more numbers than these fills the cores, and the memory for chunks, by itself.
_SMALL_CORPUS = 2**23


def _is_small(corpus: Corpus) -> bool:
    width = sum(variable.size for variable in corpus.network.graph.variables.values() if variable.is_data)
    return corpus.count * corpus.length * width <= _SMALL_CORPUS


def side_by_side(fit: Callable[[int, Corpus], Result], corpora: Iterable[Corpus], allowed: bool) -> list[Result]:
    """`fit(i, corpus)` for each corpus, taking no more of them from `corpora` than can run.

    The first runs alone, since it compiles for all. So do those that are shared between processes, which must exchange
    their statistics in one order.
    """
    results: dict[int, Result] = {}
    running: dict[Future[Result], int] = {}
    tasks: Tasks[Result] = Tasks()

    def collect_until(still_running: int) -> None:
        while len(running) > still_running:
            future = tasks.next_to_end()
            results[running.pop(future)] = tasks.result(future)

    with tasks:
        for i, corpus in enumerate(corpora):
            if i > 0 and allowed and corpus.team.size == 1 and _is_small(corpus):
                running[tasks.start(functools.partial(fit, i, corpus))] = i
                collect_until(_FITS_AT_ONCE - 1)
            else:
                results[i] = fit(i, corpus)
        collect_until(0)
    return [results[i] for i in sorted(results)]
