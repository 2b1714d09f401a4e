"""Reading the Python call behind an equation, for what the jaxpr does not record."""

from __future__ import annotations

import itertools
import linecache
import os
from types import CodeType

import jax
import numpy as np
import numpyro
from jax.extend import core

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (jax, np, numpyro))


def in_library(file: str | None) -> bool:
    """Whether a source file is part of JAX, NumPy or NumPyro."""
    return file is not None and file.startswith(_LIBRARIES)


def _source_of(code: CodeType, offset: int) -> str:
    """The expression that the instruction at this byte offset evaluates; empty if its source is not at hand."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    if first is None or last is None:
        return ""
    lines = [linecache.getline(code.co_filename, number).encode() for number in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return b"".join(lines).decode(errors="replace")


def may_leave_table(eqn: core.JaxprEqn) -> bool:
    """Whether the author of an indexing equation chose what an index out of range does.

    `x.at[i].get(mode="clip")` traces to the same jaxpr as `x[i]`, and `x.at[i].set(v, mode="drop")` to the same as
    `x.at[i].set(v)`. Only the call shows the difference. A call whose source is not at hand is trusted.
    """
    scatters = eqn.primitive.name.startswith("scatter")
    if not scatters and eqn.primitive.name not in ("dynamic_slice", "gather"):
        return False
    if "mode" in eqn.params and eqn.params["mode"].name == "CLIP":
        return True
    traceback = eqn.source_info.traceback
    if not traceback:
        return scatters
    # Walk outwards from the primitive to the method of `.at`, and read the expression that called it.
    codes, offsets = traceback.raw_frames()
    for code, caller, offset in zip(codes, codes[1:], offsets[1:], strict=False):
        if code.co_qualname.startswith("_IndexUpdateRef."):
            source = _source_of(caller, offset)
            return in_library(caller.co_filename) or not source or "mode=" in source.replace(" ", "")
        if not in_library(code.co_filename):
            break
    # A scatter that `.at` did not make is a function such as segment_sum, which drops indices by design.
    return scatters
