"""What the rules of the M-step have in common.

With Q held, the M-step maximises L(parameters) = E_Q[log P]. A rule never sees the data. It is handed an `Objective`,
and asks that for the values and derivatives of L that it needs. The same rule then works whether L is a function of
sufficient statistics, inside compiled code, or a sum that takes a pass over the data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import jax

from fedecomp.density.state import Parameters
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.tensors import Array

Result = TypeVar("Result")
State = TypeVar("State")

# What updates carry from one M-step to the next.
Memory = Mapping[str, Array]
# L, or the part of it that the statistics or one chunk of data contribute.
LogJoint = Callable[[Parameters], jax.Array]


class Objective(Protocol):
    """L as a function of the shared parameters.

    The functions given to `measure` and `compute` may be compiled and remembered, so they must be methods of the rule,
    not new closures. Their arguments must be trees of arrays.
    """

    @property
    def smoothing(self) -> Smoothing:
        """The strength of the default priors in L."""

    def measure(self, probe: Callable[..., Result], *arguments: object) -> Result:
        """`probe(L, *arguments)`.

        It must be linear in L, as a value, a gradient or a Hessian is, so that it can be added up over parts of L.
        """

    def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`, for the arithmetic between measurements."""

    def loop(self, proceed: Callable[[State], Array], body: Callable[[State], State], state: State) -> State:
        """A while loop whose body may measure."""

    def for_hessian(self) -> Objective:
        """Itself, or an objective that gives a regression's Hessian as exactly without a pass over the data."""


class Uncertainty(NamedTuple):
    """A parameter's posterior q.

    Attributes:
        expected_log_q: E[log q], which is minus the entropy.
        arrays: The natural parameters of a conjugate posterior, or a regression's covariance along the last axis.
    """

    expected_log_q: Array | float
    arrays: tuple[Array, ...]


class Updated(NamedTuple):
    """All parameters after one update or several, the posteriors that these found, and what they remember."""

    params: Parameters
    posteriors: dict[str, Uncertainty]
    memory: Memory = {}  # noqa: RUF012  It is never changed.

    def with_constants(self, other: Parameters) -> Updated:
        """With the locations, scales and floors of `other`. No update changes those."""
        params = self.params
        return self._replace(
            params=other._replace(values=params.values, moments=params.moments, deviations=params.deviations)
        )


class Update(ABC):
    """One rule, for the parameters `names`."""

    names: tuple[str, ...]

    @abstractmethod
    def __call__(self, objective: Objective, params: Parameters) -> Updated:
        """Raise L over these parameters, with all others held."""

    def first_memory(self) -> Memory:
        """The entries of the memory that are this rule's own, before its first step."""
        return {}

    def advance(self, objective: Objective, params: Parameters, memory: Memory) -> Updated:
        """The same in a run of M-steps. A rule that remembers something reads and returns its own entries."""
        return self(objective, params)


def with_values(params: Parameters, values: Mapping[str, Array]) -> Parameters:
    return params._replace(values={**params.values, **values})
