"""One operation of a traced program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fedecomp.graph.derivatives import with_explicit_jacobian
from fedecomp.tensors import Array

# The argument at which each logarithm is minus infinity.
_POLES = {"log": 0, "log1p": -1}


def primitives_in(params: Mapping[str, Any], with_rules: bool = True) -> Iterator[str]:
    """The primitives nested in an operation. Without `with_rules`, not those under a custom derivative rule."""
    for key, value in params.items():
        if key == "call_jaxpr" and not with_rules:
            continue
        items = value if isinstance(value, tuple) else (value,)
        for item in items:
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                for eqn in item.eqns:
                    yield eqn.primitive.name
                    yield from primitives_in(eqn.params, with_rules)


@dataclass(frozen=True, eq=False)
class Op:
    """One application of a JAX primitive.

    Attributes:
        params: The primitive's own settings, as the jaxpr gives them.
        inputs, outputs: Nodes of a `Program`.
        may_leave_table: For an indexing operation, whether its author chose what an index out of range does.
    """

    primitive: core.Primitive
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    may_leave_table: bool = False

    @property
    def name(self) -> str:
        return self.primitive.name

    @cached_property
    def inner(self) -> frozenset[str]:
        """The primitives in its branches, loop bodies and calls."""
        return frozenset(primitives_in(self.params))

    @cached_property
    def differentiated(self) -> frozenset[str]:
        """The primitives whose own derivatives make up this operation's."""
        return frozenset([self.name, *primitives_in(self.params, with_rules=False)])

    def bind(self, arguments: Sequence[Array]) -> Sequence[Array]:
        """Apply the operation under JAX, in a way that `jax.grad` can differentiate."""
        if self.name in _POLES:
            # log 0 marks what is impossible and has no weight. Its gradient, 0 / 0, would spread to every parameter.
            [x] = arguments
            return self._apply(jnp.where(x == _POLES[self.name], jax.lax.stop_gradient(x), x))
        if "while" in self.differentiated:
            return with_explicit_jacobian(self._apply)(*arguments)
        return self._apply(*arguments)

    def _apply(self, *operands: Array) -> Sequence[Array]:
        result = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]
