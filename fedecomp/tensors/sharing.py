"""Tracing a repeated product once.

XLA hoists the constant part of each copy out of a loop before it looks for common subexpressions, and then no longer
sees that the copies are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jax.extend.core import get_opaque_trace_state

from fedecomp.tensors.named import Tensor

_FRAMES: ContextVar[tuple[tuple[Any, dict[Hashable, Any]], ...]] = ContextVar("frames", default=())


@contextmanager
def sharing() -> Iterator[None]:
    """Results that are traced directly in this block are reused in it, also by the traces that it opens."""
    token = _FRAMES.set((*_FRAMES.get(), (get_opaque_trace_state(), {})))
    try:
        yield
    finally:
        _FRAMES.reset(token)


def once(compute: Callable[[], Tensor], operands: Sequence[Tensor], detail: Hashable) -> Tensor:
    frames, key = _FRAMES.get(), (frozenset((id(t.data), t.dims) for t in operands), detail)
    for _, known in frames:
        if key in known:
            return known[key][0]
    result = compute()
    if frames and frames[-1][0] == get_opaque_trace_state():
        frames[-1][1][key] = result, operands  # the operands are held, so that their ids stay theirs
    return result
