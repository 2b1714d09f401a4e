"""Q itself, read off for the user: each variable's marginal, or its most probable state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.graph import Variable
from fedecomp.inference.block import block_of
from fedecomp.plan import Plan
from fedecomp.tensors import Array
from fedecomp.tensors.circuits import take_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _PackedArrays(Mapping[str, tuple[Array, ...]]):
    """The results of a tabulated network, which leave compiled code as one array and are cut apart on the host.

    Attributes:
        packed: (samples, variables), and for probabilities one more axis over the most states.
        states: The name and number of states of each of those variables.
    """

    packed: Array
    others: Mapping[str, tuple[Array, ...]]
    states: tuple[tuple[str, int], ...] = field(metadata={"static": True})

    @cached_property
    def _by_name(self) -> dict[str, tuple[Array, ...]]:
        found = dict(self.others)
        for i, (name, count) in enumerate(self.states):
            found[name] = (self.packed[:, i] if self.packed.ndim == 2 else self.packed[:, i, :count],)
        return found

    def __getitem__(self, name: str) -> tuple[Array, ...]:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


@dataclass(frozen=True)
class Marginals:
    """For each of `names`, arrays of (samples, plates..., own axes...).

    `form` is "means" (probabilities for a discrete variable), "states", or "parameters" for `as_distribution`.
    """

    names: tuple[str, ...]
    form: str

    def __call__(self, network: Network, scope: Scope) -> Mapping[str, tuple[Array, ...]]:
        together = [name for name in self.names if network.packs and name in network.hidden]
        apart = {name: self._read(scope, scope.graph.declared[name]) for name in self.names if name not in together}
        if not together:
            return apart
        # (samples, variables, the most states). A variable with fewer states repeats its first.
        packed = scope.posterior.packed_marginals
        rows = [packed.layout.rows((name,)) for name in together]
        most = max(map(len, rows))
        filled = np.array([[*own, *[own[0]] * (most - len(own))] for own in rows])
        means = jnp.moveaxis(take_rows(packed.rows.data, filled), -1, 0)
        states = tuple((name, len(own)) for name, own in zip(together, rows, strict=True))
        return _PackedArrays(means.argmax(-1) if self.form == "states" else means, apart, states)

    def _read(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        block = block_of(scope.plan, variable.copies()[0].name)
        if self.form == "parameters":
            return block.parameters(scope, variable)
        mean = block.mean(scope, variable)
        return (mean.argmax(-1) if self.form == "states" else mean,)


def as_distribution(plan: Plan, variable: Variable, arrays: Sequence[np.ndarray], leading: int) -> dist.Distribution:
    """A NumPyro distribution from `Marginals`' parameters, which have `leading` axes before the variable's own."""
    return block_of(plan, variable.copies()[0].name).distribution(variable, arrays, leading)
