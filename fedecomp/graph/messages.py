"""Errors from inside a model's body, reworded with the line, the variables and a fix."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jax import errors

from fedecomp.errors import DataError, DeclarationError, LimitError
from fedecomp.graph.calls import in_library
from fedecomp.graph.structure import Variable
from fedecomp.language import Declaration

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ENGINE = tuple(os.path.join(_PACKAGE, layer, "") for layer in ("graph", "language", "families"))
_OURS = (DeclarationError, DataError, LimitError)
_REWORDED = (TypeError, ValueError, IndexError, AssertionError, NotImplementedError, errors.UnexpectedTracerError)
_ABOUT_TYPES = re.compile(r"integer|boolean|dtype|\btypes?\b", re.IGNORECASE)
_ABOUT_SHAPES = re.compile(r"shape|dimension|broadcast|\baxis\b|\baxes\b|\bsize\b|indices|unpack|\brank\b|0-d", re.I)
# By the error that JAX raises when a tracer is used as a concrete value, the end of a sentence with the fix.
_CONCRETE = {
    errors.TracerBoolConversionError: "Python's `if` cannot branch on it. Index a table with it, or use jnp.where.",
    errors.TracerArrayConversionError: "NumPy cannot take it. Use jax.numpy, as in jnp.asarray(table)[z].",
    errors.TracerIntegerConversionError: "a list cannot take it. Index a JAX array, as in jnp.stack(items)[z].",
    errors.ConcretizationTypeError: "it cannot become a Python number. Keep to jax.numpy.",
    errors.NonConcreteBooleanIndexError: (
        "a boolean cannot be an index. To pick an entry, write table[flag.astype(int)]; "
        "in place of x[mask], use jnp.where(mask, x, 0)."
    ),
}
# By what JAX's message says, the fix. The first that matches is given.
_FIXES = {
    r"negative powers": "States and indices are integers. Make the base real first, as in (1.0 * k) ** -2.",
    r"indexer must have integer|indices must have an integer": "Make the index an integer, as in table[k.astype(int)].",
    r"boolean scalar ind": "Make the index an integer, as in table[flag.astype(int)].",
    r"slice (indices|entries) must": "A slice's ends cannot be variables. Use table[start + jnp.arange(length)].",
    r"immutable": "Write x = x.at[index].set(value).",
    r"unhashable": "A variable cannot be the key of a dict. Index a JAX array, as in jnp.asarray(values)[z].",
    r"requires ndarray or scalar|unsupported operand": "Make each operand an array, with jnp.asarray or jnp.stack.",
    r"same dtypes|equal (output )?types": "Give them one shape and type. States are int32, and real values float64.",
}


def is_about_types(error: BaseException) -> bool:
    """Whether the body might run if a `given` were an integer in place of a real number, or the other way round."""
    return not isinstance(error, (*_OURS, *_CONCRETE)) and bool(_ABOUT_TYPES.search(str(error)))


def _relevant(variables: Mapping[str, Variable], line: str) -> list[Variable]:
    """The variables that the line names, and the last few others."""
    words = set(re.findall(r"\w+", line))
    return sorted(variables.values(), key=lambda variable: variable.name in words)[-8:]


def _with_shape(variable: Variable) -> str:
    described = f"{variable.name!r} has shape {variable.shape}"
    if variable.is_data and variable.axes:
        return f"{described} along {', '.join(map(repr, variable.axes))}"
    return described


def _fix(cause: str, variables: list[Variable]) -> str:
    for pattern, fix in _FIXES.items():
        if re.search(pattern, cause, re.IGNORECASE):
            return fix
    if not _ABOUT_SHAPES.search(cause):
        return "Correct that call."
    axes = [axis for variable in variables if variable.is_data for axis in variable.axes]
    sized = f"fd.size({axes[-1]!r})" if axes else "fd.size(axis)"
    return (
        f"Make the shapes agree: {sized} is the length of that axis of the data. The body sees one sample, and "
        "inside a plate one element; an input has only the axes that data= names."
    )


def _reworded(error: Exception, line: str, variables: list[Variable]) -> str:
    if isinstance(error, errors.UnexpectedTracerError):
        return (
            "a value escaped from a function under jit, vmap, cond or scan, or from an earlier run of the body. "
            "Call fd.latent, fd.observe and fd.param outside such functions, and pass their values in."
        )
    for kind, fix in _CONCRETE.items():
        if isinstance(error, kind):
            suspects = [v for v in variables if v.role != "param" or v.name in line]
            names = [v.name for v in suspects or variables]
            return (
                f"a variable ({', '.join(map(repr, names))}) is used as a concrete value. "
                f"A variable stands for all of its values at once, so {fix}"
            )
    cause = str(error).strip().split("\n\n")[0].rstrip(".")
    shapes = f" Here {'; '.join(map(_with_shape, variables))}." if variables else ""
    return f"{cause}.{shapes} {_fix(cause, variables)}"


def _users_frame(error: Exception, declaration: Declaration) -> traceback.FrameSummary | None:
    """The innermost frame in the body's own file, or else in any code that is the user's."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not in_library(frame.filename) and not frame.filename.startswith(_ENGINE)]
    in_body = [frame for frame in users if frame.filename == declaration.body.__code__.co_filename]
    if in_body:
        return in_body[-1]
    return users[-1] if users else None


@contextmanager
def in_users_terms(declaration: Declaration, variables: Mapping[str, Variable]) -> Iterator[None]:
    """Turn the errors of JAX and NumPyro into a DeclarationError that quotes the body's line.

    An error that the user's own code raises on purpose passes unchanged, and so does a NameError or the like.
    """
    try:
        yield
    except _OURS:
        raise
    except _REWORDED as error:
        frame = _users_frame(error, declaration)
        line = (frame.line if frame else None) or ""
        if re.match(r"(raise|assert)\b", line):
            raise
        where = f"line {frame.lineno} of {declaration.name}" if frame else declaration.name
        if line:
            where += f": `{line}`"
        raise DeclarationError(f"In {where}, {_reworded(error, line, _relevant(variables, line))}") from error
