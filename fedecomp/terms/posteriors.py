"""Q itself, read off for the user: each variable's marginal, or its most probable state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.graph import Variable
from fedecomp.inference.block import block_of
from fedecomp.plan import Plan
from fedecomp.tensors import Array


@dataclass(frozen=True)
class Marginals:
    """For each of `names`, arrays of (samples, plates..., own axes...).

    `form` is "means" (probabilities for a discrete variable), "states", or "parameters" for `as_distribution`.
    """

    names: tuple[str, ...]
    form: str

    def __call__(self, network: Network, scope: Scope) -> dict[str, tuple[Array, ...]]:
        return {name: self._read(scope, scope.graph.declared[name]) for name in self.names}

    def _read(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        block = block_of(scope.plan, variable.copies()[0].name)
        if self.form == "parameters":
            return block.parameters(scope, variable)
        mean = block.mean(scope, variable)
        return (mean.argmax(-1) if self.form == "states" else mean,)


def as_distribution(plan: Plan, variable: Variable, arrays: Sequence[np.ndarray], leading: int) -> dist.Distribution:
    """A NumPyro distribution from `Marginals`' parameters, which have `leading` axes before the variable's own."""
    return block_of(plan, variable.copies()[0].name).distribution(variable, arrays, leading)
