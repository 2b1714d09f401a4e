"""The numbers of inference: parameters, a batch of samples, potentials, and Q. All are immutable pytrees."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax

from fedecomp.density.rows import PackedMarginals
from fedecomp.plan import Belief
from fedecomp.tensors import Array, Operand, Tensor, is_state, safe_log
from fedecomp.tensors.relations import IndexMap

# Q over one block's discrete variables: for some sets of them, operands whose product is their joint marginal.
Cliques = Mapping[tuple[str, ...], tuple[Operand, ...]]


class Parameters(NamedTuple):
    """What all samples have in common. Every array has its variable's own shape and is float64.

    Attributes:
        values: Each shared parameter's mode, or its posterior mean.
        moments: For a conjugate posterior, the expectation of each statistic.
        deviations: For a regression's posterior, a square root of the covariance, along one more axis.
        locations: For every continuous variable, a value on the data's scale. Real variables are centred on it.
        scales: For every continuous variable, the size of a large change; 0 for a positive one of unknown scale.
        floors: For a real variable and for a parameter that sets a Gaussian's spread, the least variance; of a matrix,
            its diagonal. A spread with a posterior has its prior's variance instead. Empty if no data was measured.
    """

    values: dict[str, Array]
    moments: dict[str, tuple[Array, ...]]
    deviations: dict[str, Array]
    locations: dict[str, Array]
    scales: dict[str, Array]
    floors: Mapping[str, Array] = {}


class Excerpt(NamedTuple):
    """Where the samples of a batch lie in longer ones, along the model's only plate. A tensor has an integer for each.

    Attributes:
        start: The position of an excerpt's first step in its whole sample, whose length is `total`.
        begin, end: The steps of the excerpt that count. Those around them are real, but have no weight.
        length: The number of its real steps, if some excerpts are padded.
    """

    start: Tensor
    total: Tensor
    begin: Tensor
    end: Tensor
    length: Tensor | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Some samples, padded to one shape.

    Attributes:
        values: By input: (own axes..., plates..., samples).
        present: For an input that has missing values, where it is known.
        weights: By dimension, how much each element counts: sample weights, a ragged plate's mask, a bag's counts.
        shape: The length of each plate's dimension, and of the samples'.
        relations: By a plate's dimension, the element that `last` refers to, where that is not the one before.
    """

    values: Mapping[str, Tensor] = field(default_factory=dict)
    present: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    shape: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})
    excerpt: Excerpt | None = None
    relations: Mapping[str, IndexMap] = field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Potential:
    """A function of some states, for each element of `plates`. At least one of `log` and `scaled` is known.

    Attributes:
        scaled: exp(log), where that is at hand and at most about 1.
        pair: It joins two steps of a chain, and its value at the first step is to be ignored.
    """

    log: Tensor | None
    plates: tuple[str, ...] = field(metadata={"static": True})
    scaled: Tensor | None = None
    pair: bool = field(default=False, metadata={"static": True})

    def as_log(self) -> Tensor:
        if self.log is not None:
            return self.log
        assert self.scaled is not None
        return self.scaled.map(safe_log)

    @property
    def states(self) -> set[str]:
        known = self.log or self.scaled
        assert known is not None
        return set(filter(is_state, known.dims))


class LogTerm(NamedTuple):
    """A summand of log q. It holds at the "first" step of a chain, at the "rest", or ("") at all steps."""

    log: Tensor
    step: str = ""


class Conditional(Protocol):
    """One discrete variable's factor in the chain rule of its block, as a pytree."""

    def log(self) -> list[LogTerm]:
        """log q(variable | those that it is conditioned on)."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """Q over the hidden variables of a batch, or over some of them.

    Attributes:
        continuous: By variable, the tensors that its kind of block keeps.
        discrete: By a block's position in the plan, its marginals.
        conditionals: By discrete variable, what its entropy terms need. Expectations need only the marginals.
        packed: In a tabulated network, all marginals. There is nothing else then.
    """

    continuous: Mapping[str, Belief] = field(default_factory=dict)
    discrete: Mapping[int, Cliques] = field(default_factory=dict)
    conditionals: Mapping[str, Conditional] = field(default_factory=dict)
    packed: PackedMarginals | None = None

    def __or__(self, newer: Posterior) -> Posterior:
        """This Q, with the blocks that `newer` holds replaced."""
        return Posterior(
            {**self.continuous, **newer.continuous},
            {**self.discrete, **newer.discrete},
            {**self.conditionals, **newer.conditionals},
            newer.packed or self.packed,
        )

    def marginals(self) -> Posterior:
        return Posterior(self.continuous, self.discrete, packed=self.packed)

    @property
    def packed_marginals(self) -> PackedMarginals:
        assert self.packed is not None
        return self.packed
