"""Declaring the variational family Q."""

from __future__ import annotations

from dataclasses import dataclass

from fedecomp.errors import DeclarationError


@dataclass(frozen=True, repr=False)
class Block:
    """One factor of Q, as the user declares it. `kind` is the function that made it, such as "chain"."""

    kind: str
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.names or not all(isinstance(name, str) for name in self.names):
            raise DeclarationError(
                f'fd.{self.kind} takes variables\' names, as in fd.{self.kind}("a", "b"); got {self}.'
            )

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.names))})"


@dataclass(frozen=True, repr=False)
class MeanField:
    """A product of blocks. A latent that none names gets a factor for each plate element and each copy."""

    blocks: tuple[Block, ...]

    def __repr__(self) -> str:
        return f"mean_field({', '.join(map(repr, self.blocks))})"


def mean_field(*blocks: Block) -> MeanField:
    """Q as a product of blocks; with none, fully factorised."""
    for block in blocks:
        if not isinstance(block, Block):
            raise DeclarationError(f"fd.mean_field takes fd.joint, fd.chain, fd.point or fd.posterior; got {block!r}.")
    return MeanField(blocks)


def joint(*names: str) -> Block:
    """One exact factor over these latents and their copies."""
    return Block("joint", names)


def chain(*names: str) -> Block:
    """One exact factor along a chain: forward-backward, or a Kalman smoother."""
    return Block("chain", names)


def point(*names: str) -> Block:
    """Point estimates of these latents. They have no entropy, so F is no longer a bound on -log p(x)."""
    return Block("point", names)


def posterior(*names: str) -> Block:
    """A full posterior over these parameters (variational Bayes) instead of their mode."""
    return Block("posterior", names)
