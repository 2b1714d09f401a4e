"""The options of a fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

from fedecomp.inference.infer import Accuracy

_OF_A_STEP = ("fixed", "sample_weight", "smoothing", "sweeps", "distributed")
_OF_RESULTS = ("dtype", "infer_sweeps", "infer_tol")
# The options of the calls that do not take them all.
_APPLICABLE = {
    "Fitted.partial_fit": _OF_A_STEP,
    "Model.partial_fit": (*_OF_A_STEP, "init", "random_state", *_OF_RESULTS),
    "with_params": _OF_RESULTS,
}


@dataclass(frozen=True)
class Options:
    """See `Model.fit`."""

    max_iter: int = 100
    tol: float = 1e-4
    n_init: int = 1
    random_state: Any = None
    init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    fixed: Sequence[str] = ()
    sample_weight: Any = None
    smoothing: float = 0.01
    dtype: Any = "float64"
    progress: bool | None = None
    sweeps: int = 1
    infer_sweeps: int = Accuracy.sweeps
    infer_tol: float = Accuracy.tolerance
    checkpoint: str | PathLike[str] | None = None
    checkpoint_every: float = 60.0
    distributed: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any], call: str = "fit") -> Options:
        """The options of a `call`, which must all apply to it."""
        known = _APPLICABLE.get(call, [field.name for field in fields(cls)])
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"There is no option {unknown[0]!r} in {call}. Its options are {', '.join(known)}.")
        fixed = options.get("fixed") or ()
        return cls(**{**options, "fixed": (fixed,) if isinstance(fixed, str) else tuple(fixed)})

    def __post_init__(self) -> None:
        for name, least in (("max_iter", 0), ("n_init", 1), ("sweeps", 1), ("infer_sweeps", 1)):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < least:
                raise ValueError(f"{name} must be a whole number from {least}; got {value!r}.")
        for name in ("tol", "smoothing", "infer_tol", "checkpoint_every"):
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) < np.inf:
                raise ValueError(f"{name} must be a finite number from 0; got {value!r}.")
        if self.dtype not in ("float64", "float32", np.float64, np.float32):
            raise ValueError(f'dtype must be "float64" or "float32"; got {self.dtype!r}.')

    @property
    def accuracy(self) -> Accuracy:
        return Accuracy(int(self.infer_sweeps), float(self.infer_tol))

    def generator(self) -> np.random.Generator:
        return generator(self.random_state)


def generator(random_state: Any) -> np.random.Generator:
    """From None, a seed, or either kind of NumPy generator."""
    is_legacy = isinstance(random_state, np.random.RandomState)
    return np.random.default_rng(random_state.randint(2**31) if is_legacy else random_state)
