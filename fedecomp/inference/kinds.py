"""The kinds of block. For each set of variables, the planner takes the first kind that claims it."""

from __future__ import annotations

from fedecomp.inference.block import Block
from fedecomp.inference.blocks.alternating import AlternatingBlock
from fedecomp.inference.blocks.conjugate import ConjugateBlock
from fedecomp.inference.blocks.exact import ExactBlock
from fedecomp.inference.blocks.gaussian import GaussianBlock
from fedecomp.inference.blocks.point import PointBlock
from fedecomp.inference.blocks.quadrature import QuadratureBlock

KINDS: list[type[Block]] = [
    ExactBlock,
    AlternatingBlock,
    ConjugateBlock,
    GaussianBlock,
    QuadratureBlock,
    PointBlock,
]


def register(kind: type[Block]) -> type[Block]:
    """Add a kind from outside the package, ahead of all others. It may decorate the class."""
    KINDS.insert(0, kind)
    return kind
