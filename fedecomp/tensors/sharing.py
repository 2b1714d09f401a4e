"""Tracing a repeated product once.

XLA hoists the constant part of each copy out of a loop before it looks for common subexpressions, and then no longer
sees that the copies are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jax.extend.core import get_opaque_trace_state

from fedecomp.tensors.named import Tensor


class _Known(NamedTuple):
    """A result is found by the ids of its operands' arrays. They are held here, so that those ids stay theirs."""

    result: Tensor
    operands: Sequence[Tensor]


class _Frame(NamedTuple):
    """One open `sharing` block: the JAX trace that it was opened in, and what has been computed in that."""

    trace: object
    known: dict[Hashable, _Known]


_FRAMES: ContextVar[tuple[_Frame, ...]] = ContextVar("frames", default=())


@contextmanager
def sharing() -> Iterator[None]:
    """Results that are traced in this block are reused in it, also by the inner traces that it opens."""
    token = _FRAMES.set((*_FRAMES.get(), _Frame(get_opaque_trace_state(), {})))
    try:
        yield
    finally:
        _FRAMES.reset(token)


def once(compute: Callable[[], Tensor], operands: Sequence[Tensor], detail: Hashable) -> Tensor:
    """`compute()`, or its earlier result for the same operands and the same `detail`, inside a `sharing` block."""
    frames = _FRAMES.get()
    key = frozenset((id(tensor.data), tensor.dims) for tensor in operands), detail
    for frame in frames:
        if key in frame.known:
            return frame.known[key].result
    result = compute()
    # A result of an inner trace, such as a loop's body, must not outlive that trace.
    if frames and frames[-1].trace == get_opaque_trace_state():
        frames[-1].known[key] = _Known(result, operands)
    return result
