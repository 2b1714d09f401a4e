"""What the planner knows of a block of Q, and how it asks the kinds of block to cover some variables.

The kinds themselves, with their mathematics, are in `inference/blocks`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self

from fedecomp.errors import DeclarationError
from fedecomp.families import Conjugate
from fedecomp.graph import Graph, Variable, current, lagged
from fedecomp.plan.conjugacy import Conjugacy
from fedecomp.plan.elimination import Step
from fedecomp.plan.neighbours import factors_of, few, members
from fedecomp.tensors import Tensor

# Q over one continuous variable, as named tensors or tuples of them. `Form` says which the densities read.
Belief = Mapping[str, Any]


class Form(Enum):
    """How the densities take expectations over a continuous variable."""

    # They evaluate their links at the block's `values`, and average with its `weights`. Any link allows that.
    VALUES = auto()
    # They are linear in the belief's "moments", the expected statistics of a conjugate family.
    MOMENTS = auto()
    # They are quadratic in the variable, and read the belief's "mean" and "covariance with NAME".
    GAUSSIAN = auto()


class BlockPlan(ABC):
    """The structure of one connected factor of Q.

    Attributes:
        names: Its variables, the discrete ones first.
        point: It is a point estimate, and has no entropy.
        steps: The order in which its discrete variables are summed out.
        continuous: The blocks over its continuous variables: itself, or those that are conditioned on its states.
        given: The discrete variables of the enclosing block that it is conditioned on.
        form: For a continuous block, how the densities read it.
        family: Its conjugate family, if that form is `MOMENTS`.
        iterative: One update does not reach the best factor, even with all other blocks held.
    """

    form: ClassVar[Form] = Form.VALUES
    iterative: ClassVar[bool] = True

    def __init__(self, names: Sequence[str], point: bool = False) -> None:
        self.names, self.point = tuple(names), point
        self.steps: tuple[Step, ...] = ()
        self.continuous: tuple[BlockPlan, ...] = ()
        self.given: tuple[str, ...] = ()
        self.family: Conjugate | None = None

    @classmethod
    @abstractmethod
    def claim(cls, request: Request) -> Self | None:
        """A block of this kind over the request's variables, or None to leave them to other kinds."""

    @abstractmethod
    def describe(self, graph: Graph, name: str) -> str:
        """The update of one of its variables, for `model.explain`."""

    @property
    def discrete(self) -> tuple[str, ...]:
        return tuple(name for step in reversed(self.steps) for name in step.names)

    @property
    def eliminates(self) -> bool:
        """Whether an update sums its states out exactly, and so finds log Z of the densities inside the block."""
        return bool(self.steps) and not self.iterative

    @property
    def cost(self) -> int:
        """The cells of its tables over states, for each element of the plates."""
        return sum(step.cost for step in self.steps)

    @property
    def nodes(self) -> int:
        """The number of a continuous block's `values` for each element."""
        return 1

    def cells(self, graph: Graph) -> int:
        """The numbers that a continuous block holds for each element of the plates, and each state that it is given."""
        return sum(graph[name].size for name in self.names)

    def over_hidden(self, hidden: Collection[str]) -> BlockPlan:
        """The block without those of its observed variables that are nowhere missing."""
        return self

    def values(self, variable: Variable, belief: Belief) -> Tensor:
        """A variable's one value, or several along the dimension `node_dim(variable.name)`."""
        return belief["value"]

    def weights(self, variable: Variable, belief: Belief) -> Tensor:
        """The probabilities of several `values`, along their dimension."""
        return belief["weights"]


@dataclass(frozen=True)
class Request:
    """Variables that need a block.

    Attributes:
        kinds: The kinds that are asked, in this order.
        word: "joint" for one exact factor, "point", "own" for a variable that Q does not name, or a kind's own word.
        states: The discrete variables of the enclosing block, if there is one.
    """

    graph: Graph
    conjugacy: Conjugacy
    kinds: Sequence[type[BlockPlan]]
    names: tuple[str, ...] = ()
    word: str = "joint"
    states: Collection[str] = ()

    def block(self, names: Sequence[str], word: str, states: Collection[str] = ()) -> BlockPlan:
        """The block of the first kind that claims these variables."""
        request = Request(self.graph, self.conjugacy, self.kinds, tuple(names), word, states)
        for kind in self.kinds:
            if (block := kind.claim(request)) is not None:
                return block
        if word == "joint":
            raise DeclarationError(
                f"There is no exact factor over {few(names)}: it is neither Gaussian nor one conjugate variable."
            )
        raise DeclarationError(f"Q asks for a {word!r} block over {few(names)}, which no registered kind builds.")

    def given(self) -> tuple[str, ...]:
        """Those of the enclosing block's `states` that share a factor with these continuous variables."""
        graph, factors = self.graph, factors_of(self.graph, self.names)
        given = graph.ordered(name for factor in factors for name in members(factor, self.states))
        for name in self.names:
            plates = set(graph[name].plates)
            if any(lagged(name) in factor.parents for factor in factors):
                plates.discard(graph[name].plates[-1])
            for state in given:
                if not set(graph[state].plates) <= plates:
                    raise DeclarationError(
                        f"{name!r} depends on {current(state)!r} at every element of the plate "
                        f"{graph[state].plates[-1]!r}, so an exact factor over both needs "
                        f"{graph[state].states} ** length cells."
                    )
        return given


def node_dim(name: str) -> str:
    """The dimension along which a continuous variable takes several values. It is averaged over, as a state is."""
    return "~" + name
