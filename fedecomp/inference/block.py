"""What every kind of block of Q can do: start, update, give log q, and describe itself to the user.

A block holds structure only. Its methods are pure: they read the present Q from a `Scope`, and return their own part
of a new one.
"""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from fedecomp import language
from fedecomp.density.energy import expected_log_density
from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import LogTerm, Posterior
from fedecomp.errors import DeclarationError
from fedecomp.graph import Graph, Variable
from fedecomp.plan import BlockPlan, Plan, Request, node_dim
from fedecomp.tensors import SAMPLE, Array, Tensor, is_axis, is_plate, is_state, multiply, plate_dim

# How states are summed out: as scaled probabilities, which may leave the range of floats; as logarithms; or not at
# all, by taking the most probable ones.
Mode = Literal["scaled", "log", "max"]


class Message(NamedTuple):
    """Something that passes from step to step of a chain, and the size that an error in it is judged by."""

    value: Tensor
    size: Tensor


class Diagnostics(NamedTuple):
    """What tells whether a fast form of an update was exact. It is no part of Q.

    Attributes:
        checks: Booleans that are true if scaled probabilities stayed in range.
        messages: All that passes along chains. Two excerpts of a sample must agree on it where they meet.
        inflations: How much each solve of a Gaussian in information form magnified rounding.
    """

    checks: tuple[Array, ...] = ()
    messages: tuple[Message, ...] = ()
    inflations: tuple[Tensor, ...] = ()

    @classmethod
    def joined(cls, parts: Iterable[Diagnostics]) -> Diagnostics:
        return cls(*(sum(fields, ()) for fields in zip(cls(), *parts, strict=True)))

    @property
    def in_range(self) -> Array:
        return jnp.all(jnp.array(self.checks, bool))


class BlockUpdate(NamedTuple):
    """The result of updating one block.

    Attributes:
        posterior: The block's part of the new Q.
        energy: From a block that `eliminates`, the summands of E[log q] - E[log of its internal densities].
    """

    posterior: Posterior
    diagnostics: Diagnostics = Diagnostics()
    energy: Sequence[Tensor] | None = None


class Block(BlockPlan):
    """One factor of Q. A new kind derives from `ContinuousBlock`, or from `blocks.discrete.DiscreteBlock`."""

    # The word by which a declared Q asks for this kind, unless it only claims what the planner asks for.
    word: ClassVar[str] = ""

    @classmethod
    def over(cls, *names: str) -> language.Block:
        """For `fd.mean_field`: a block of this kind over these latents."""
        return language.Block(cls.word, names)

    @abstractmethod
    def start(self, scope: Scope) -> Posterior:
        """A first Q, from the parameters and the data alone."""

    @abstractmethod
    def update(self, network: Network, scope: Scope, mode: Mode, heed: Array | None = None) -> BlockUpdate:
        """A factor with a lower free energy, given the other blocks of `scope`. See `sweep` for `heed`."""

    @abstractmethod
    def log_q(self, scope: Scope, name: str) -> list[LogTerm]:
        """Summands whose expectation under Q is that of log q(name | the block's earlier variables)."""

    @abstractmethod
    def carried(self, network: Network, scope: Scope) -> Posterior:
        """What the next sweep reads of this block before updating it.

        A loop carries it, so each tensor has the same dimensions after `start` and `update`, the samples among them.
        """

    @abstractmethod
    def mean(self, scope: Scope, variable: Variable) -> Array:
        """(samples, plates..., own axes...): E[variable]. For a discrete one, probabilities along one more axis."""

    def parameters(self, scope: Scope, variable: Variable) -> tuple[Array, ...]:
        """The arrays that `distribution` takes, each (samples, plates..., ...)."""
        return (self.mean(scope, variable),)

    @abstractmethod
    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        """The variable's marginal. Its `parameters` have `leading` axes for samples and plates."""


class ContinuousBlock(Block):
    """A factor over continuous variables. By default the densities read it as weighted values."""

    def __init__(self, names: Sequence[str], point: bool = False) -> None:
        super().__init__(names, point)
        self.continuous = (self,)

    @classmethod
    def claim(cls, request: Request) -> Self | None:
        """By default, the latents that Q names with the kind's word."""
        if request.word != cls.word:
            return None
        if discrete := [name for name in request.names if request.graph[name].states]:
            raise DeclarationError(f"A {cls.word!r} block is for continuous latents, but {discrete[0]!r} is discrete.")
        return cls(request.names)

    @abstractmethod
    def optimise(self, scope: Scope, densities: Sequence[Density]) -> BlockUpdate:
        """A factor with a lower E[log q] - E[log of these densities]."""

    def update(self, network: Network, scope: Scope, mode: Mode = "log", heed: Array | None = None) -> BlockUpdate:
        return self.optimise(scope, network.touching(self.names))

    def at_prior(self, scope: Scope, priors: Sequence[Density]) -> Posterior:
        """A better start, from the densities of the block's own variables."""
        return self.optimise(scope, priors).posterior

    def carried(self, network: Network, scope: Scope) -> Posterior:
        """The beliefs, broadcast to all elements."""

        def spread(name: str, tensor: Tensor) -> Tensor:
            elements = self.elements(scope, name)
            if elements.keys() <= set(tensor.dims):
                return tensor
            return tensor.expand({dim: size for dim, size in tensor.sizes.items() if dim not in elements} | elements)

        beliefs = {}
        for name in self.names:
            belief = scope.posterior.continuous[name]
            beliefs[name] = jax.tree.map(
                functools.partial(spread, name), belief, is_leaf=lambda x: isinstance(x, Tensor)
            )
        return Posterior(beliefs)

    def at_nodes(self, scope: Scope, densities: Sequence[Density], name: str) -> Tensor:
        """(nodes, plates..., samples): E[log of the densities] at each of a variable's `values`, over all else in Q."""
        nodes, elements = node_dim(name), self.elements(scope, name)
        terms = [term for density in densities for term in density.terms]
        log = expected_log_density(scope, terms, (nodes, *elements), inside=scope.graph[name].plates, free=[nodes])
        return log.expand({nodes: self.nodes} | elements)

    def mean(self, scope: Scope, variable: Variable) -> Array:
        return by_sample(scope, variable, averaged(scope, scope.value(variable.name), variable.dims))

    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        """By default, all of it on the mean."""
        return dist.Delta(parameters[0], event_dim=variable.event_dims)

    def describe(self, graph: Graph, name: str) -> str:
        return self.word

    def elements(self, scope: Scope, name: str) -> dict[str, int]:
        """The dimensions along which a variable has a factor each: hidden states that it is given, plates, samples."""
        return scope.shape(filter(scope.is_hidden, self.given), scope.graph[name].plates)


def as_block(planned: BlockPlan) -> Block:
    """The planner knows a block only by its structure, but all kinds derive from `Block`."""
    return cast(Block, planned)


def continuous_blocks(planned: Iterable[BlockPlan]) -> list[ContinuousBlock]:
    return [cast(ContinuousBlock, inner) for block in planned for inner in block.continuous]


def block_of(plan: Plan, name: str) -> Block:
    """The innermost block that holds a variable."""
    return as_block(plan.continuous.get(name) or plan.block_of[name])


def merged(parts: Iterable[Posterior]) -> Posterior:
    return functools.reduce(operator.or_, parts, Posterior())


def averaged(scope: Scope, tensor: Tensor, axes: Sequence[str]) -> Tensor:
    """(plates..., `axes`): the mean over the states that a tensor depends on. It keeps float64, unlike `expect`."""
    if states := [dim for dim in tensor.dims if is_state(dim)]:
        tensor = multiply([tensor, scope.joint(states)]).sum(states)
    plates = {dim: size for dim, size in tensor.sizes.items() if is_plate(dim)}
    return tensor.expand(plates | {axis: tensor.sizes[axis] for axis in axes})


def outer_shape(scope: Scope, variable: Variable) -> dict[str, int]:
    """The samples, and then the variable's plates."""
    return {dim: scope.sizes[dim] for dim in (SAMPLE, *map(plate_dim, variable.plates))}


def by_sample(scope: Scope, variable: Variable, tensor: Tensor, states: Mapping[str, int] | None = None) -> Array:
    """The tensor as users get it: (samples, plates..., own axes..., states...)."""
    axes = {dim: size for dim, size in tensor.sizes.items() if is_axis(dim)}
    return tensor.expand(outer_shape(scope, variable) | axes | dict(states or {})).data
