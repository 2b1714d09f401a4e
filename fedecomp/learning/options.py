"""The options of a fit: their defaults, which are written only here, and their checks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from os import PathLike
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fedecomp.inference.infer import Accuracy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Seed = int | np.random.Generator | np.random.RandomState | None
# Values for shared parameters, by name.
ParameterValues = Mapping[str, ArrayLike]

# The defaults of `partial_fit`. A batch is seen only once, so its Q gets more sweeps than in a step of `fit`.
STEPWISE_DECAY = 0.7
STEPWISE_SWEEPS = 20


@dataclass(frozen=True)
class Options:
    """The checked options of one call. `Model.fit` describes each."""

    max_iter: int | None = None
    tol: float = 1e-3
    n_init: int | None = None
    random_state: Seed = None
    init: ParameterValues | Sequence[ParameterValues] | None = None
    fixed: Sequence[str] = ()
    sample_weight: ArrayLike | None = None
    smoothing: float = 0.01
    dtype: DTypeLike = "float64"
    progress: bool | None = None
    sweeps: int = 1
    infer_sweeps: int = Accuracy.sweeps
    infer_tol: float = Accuracy.tolerance
    checkpoint: str | PathLike[str] | None = None
    checkpoint_every: float = 60.0
    distributed: bool = True

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Options:
        """The options among a call's arguments, which a public method passes as its `locals()`."""
        given = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        fixed = given.get("fixed") or ()
        given["fixed"] = (fixed,) if isinstance(fixed, str) else tuple(fixed)
        return cls(**given)

    def __post_init__(self) -> None:
        for name, least in (("max_iter", 0), ("n_init", 1), ("sweeps", 1), ("infer_sweeps", 1)):
            value = getattr(self, name)
            if value is None and name in ("max_iter", "n_init"):
                continue
            if not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}; got {value!r}.")
        for name in ("tol", "smoothing", "infer_tol", "checkpoint_every"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
                raise ValueError(f"{name} must be a finite number from 0; got {value!r}.")
        if isinstance(self.random_state, str | float):
            raise ValueError(f"random_state must be a whole number or a NumPy generator; got {self.random_state!r}.")
        if self.dtype not in ("float64", "float32", np.float64, np.float32):
            raise ValueError(f'dtype must be "float64" or "float32"; got {self.dtype!r}.')

    @property
    def accuracy(self) -> Accuracy:
        return Accuracy(int(self.infer_sweeps), float(self.infer_tol))


def generator(random_state: Seed) -> np.random.Generator:
    """A generator from None, a seed, or either kind of NumPy generator."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    return np.random.default_rng(random_state)


def lists_its_options(call: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a public call, so that the `TypeError` for an unknown keyword lists the options that it does take."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        parameters = inspect.signature(function).parameters
        options = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]

        @functools.wraps(function)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            unknown = [name for name in kwargs if name not in parameters]
            if unknown:
                raise TypeError(f"There is no option {unknown[0]!r} in {call}. Its options are {', '.join(options)}.")
            return function(*args, **kwargs)

        return checked

    return decorate
