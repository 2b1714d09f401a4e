"""The one pool of threads, which runs both whole fits and the stacks within each.

Tasks may start tasks. That cannot deadlock, since a thread that needs the result of a task that no other has taken up
runs it itself. After an error or Ctrl-C, the other tasks end at their next `raise_if_stopped`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Generic, Self, TypeVar

import joblib

from fedecomp.settings import engine_settings

Result = TypeVar("Result")

CORES = joblib.cpu_count()
# Threads start only as they are needed: one for each core or device, and a few for fits that run side by side.
_POOL = ThreadPoolExecutor(max(CORES, 8) + 4, thread_name_prefix="fedecomp")
# The stop flags of the `Tasks` that the running code belongs to, from the outermost in.
_STOP_FLAGS: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop flags", default=())


def raise_if_stopped() -> None:
    """End the running task if its result is no longer wanted."""
    if any(flag.is_set() for flag in _STOP_FLAGS.get()):
        raise CancelledError


class Tasks(Generic[Result]):
    """Calls that run side by side, in a `with` block that none of them outlives."""

    def __init__(self) -> None:
        self._stop = threading.Event()
        self._flags = (*_STOP_FLAGS.get(), self._stop)
        self._calls: dict[Future[Result], Callable[[], Result]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if under_way := [future for future in self._calls if not future.cancel()]:
            wait(under_way)

    def _in_pool(self, call: Callable[[], Result]) -> Result:
        token = _STOP_FLAGS.set(self._flags)
        try:
            with engine_settings():
                return call()
        finally:
            _STOP_FLAGS.reset(token)

    def start(self, call: Callable[[], Result]) -> Future[Result]:
        """Hand a task to the pool."""
        future = _POOL.submit(self._in_pool, call)
        self._calls[future] = call
        return future

    def result(self, future: Future[Result]) -> Result:
        """A task's result, or its error. Each is collected once."""
        result = self._calls[future]() if future.cancel() else future.result()
        del self._calls[future]
        return result

    def next_to_end(self) -> Future[Result]:
        """Wait for any task whose result has not been collected. If none is under way, give the first that waits."""
        if not any(future.running() or future.done() for future in self._calls):
            return next(iter(self._calls))
        return wait(self._calls, return_when=FIRST_COMPLETED).done.pop()
