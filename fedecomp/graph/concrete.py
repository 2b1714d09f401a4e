"""NumPy versions of the primitives that compute indices and move elements, for planning without compiling."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

NumPyRule = Callable[..., np.ndarray]
"""Takes a primitive's operands by position and its parameters by name."""


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(
    x: np.ndarray,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
    **_: object,
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object) -> np.ndarray:
    if dimensions is not None:
        x = x.transpose(dimensions)
    return np.reshape(x, new_sizes)


# In these primitives each element of the result is one element of an operand.
MOVES: dict[str, NumPyRule] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions, **_: np.squeeze(x, tuple(dimensions)),
    "reshape": _reshape,
    "transpose": lambda x, *, permutation, **_: np.transpose(x, permutation),
    "rev": lambda x, *, dimensions, **_: np.flip(x, tuple(dimensions)),
    "copy": lambda x, **_: x,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
}


def _ignoring_params(function: NumPyRule) -> NumPyRule:
    return lambda *xs, **_: function(*xs)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integers are divided towards zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


_ARITHMETIC: dict[str, NumPyRule] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "abs": np.abs,
    "rem": np.fmod,
    "div": _divide,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}

NUMPY: dict[str, NumPyRule] = {
    **MOVES,
    **{name: _ignoring_params(function) for name, function in _ARITHMETIC.items()},
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
}

# Each output element depends on the operands' elements at its own position alone.
ELEMENTWISE = {
    *_ARITHMETIC,
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "pow", "integer_pow", "square", "tanh", "logistic"),
    *("sin", "cos", "erf", "lgamma", "floor", "ceil", "round", "clamp", "not", "xor"),
}


def fold(name: str, operands: Sequence[np.ndarray], params: Mapping[str, Any], dtype: np.dtype) -> np.ndarray | None:
    """An operation on constants. None where NumPy may differ from XLA, as in a division by zero or a cast of 1e30."""
    types = [dtype, *(x.dtype for x in operands)]
    if name not in NUMPY or not all(isinstance(t, np.dtype) and t.kind in "biuf" for t in types):
        return None
    try:
        with np.errstate(all="raise"):
            result = np.asarray(NUMPY[name](*operands, **params))
            cast = result.astype(dtype)
    except (FloatingPointError, ValueError):
        return None
    saturates = result.dtype.kind == "f" and dtype.kind in "iu" and (np.trunc(result) != cast).any()
    return None if saturates else cast
