"""The one cache of all that is derived from a model: plans, networks, readers and their compiled functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# About ten for each model. The machine code that they hold is bounded by `executables.Store`.
_ENTRIES = 640


@functools.lru_cache(maxsize=_ENTRIES)
def _entry(function: Callable[..., object], *arguments: Hashable, **keywords: Hashable) -> list[object]:
    """The place for a call's result, empty at first."""
    return []


def _call(function: Callable[..., object], *arguments: Hashable, **keywords: Hashable) -> object:
    entry = _entry(function, *arguments, **keywords)
    if not entry:
        entry.append(function(*arguments, **keywords))
    # Threads that come together all get the first result, and so share the code that is compiled for it.
    return entry[0]


def cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep a function's results until they are the least recently used. Its arguments must be hashable."""
    return functools.partial(_call, function)  # type: ignore[return-value]
