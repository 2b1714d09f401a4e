"""What a contraction takes besides plain tensors: factors that are cheaper left unbuilt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax import lax

from fedecomp.tensors.named import Tensor, lift
from fedecomp.tensors.slabs import Exponential


@dataclass(frozen=True, eq=False)
class Index:
    """The one-hot tensor [dim == codes], as Q's marginal of an observed discrete variable is.

    Summing over `dim` is a gather, and keeping it is a scatter.

    Attributes:
        size: The length of `dim`.
        codes: Integers. Or the name of another dimension, whose position is the code: the tensor is then the identity.
    """

    dim: str
    size: int
    codes: Tensor | str

    def one_hot(self, dtype: np.dtype) -> Tensor:
        assert isinstance(self.codes, Tensor)
        states = Tensor(lax.iota(self.codes.data.dtype, self.size), (self.dim,))
        return lift(lax.eq, states, self.codes).astype(dtype)


@dataclass(frozen=True)
class Ones:
    """Ones along `dim`. They make a product range over it even if no other factor varies there."""

    dim: str
    size: int


class First(Tensor):
    """A mask that is 1 at the start of its only dimension and else 0. Where that is summed over, it is a slice."""


Operand = Tensor | Index | Ones | Exponential


def sliced(operand: Operand, cut: Callable[[Tensor], Tensor]) -> Operand:
    """The operand with `cut` applied to each tensor that it holds."""
    if isinstance(operand, Tensor):
        return cut(operand)
    if isinstance(operand, Index) and isinstance(operand.codes, Tensor):
        return Index(operand.dim, operand.size, cut(operand.codes))
    if isinstance(operand, Exponential):
        return Exponential(tuple(map(cut, operand.logs)), operand.along)
    return operand
