"""The forms in which elimination leaves q(variable | separator), from which the entropy terms are taken.

Each keeps the pieces that elimination had at hand. No logarithm is taken, and no product built, until one is asked for.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from fedecomp.density.state import LogTerm, Potential
from fedecomp.tensors import Operand, Tensor, add, contract, materialised, safe_log
from fedecomp.tensors.relations import Shift

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """The probabilities themselves."""

    probabilities: Tensor

    def log(self) -> list[LogTerm]:
        return [LogTerm(self.probabilities.map(safe_log))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normalised:
    """q = the product of the potentials / total."""

    potentials: tuple[Potential, ...]
    total: Tensor

    def log(self) -> list[LogTerm]:
        logs = [potential.as_log() for potential in self.potentials]
        return [LogTerm(log) for log in (*logs, self.total.map(safe_log).scale(-1))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Certain:
    """All of Q is on one path, so log q = 0."""

    def log(self) -> list[LogTerm]:
        return []


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledChain:
    """q(z_t | z_t-1) = transition * emission * beta(z_t) / (Z_t * beta(z_t-1)).

    Attributes:
        names: The variable, and its name at the step before.
    """

    emissions: tuple[Potential, ...]
    transitions: tuple[Potential, ...]
    beta: Tensor
    log_z: Tensor
    shift: Shift = field(metadata=_STATIC)
    names: tuple[str, str] = field(metadata=_STATIC)

    def log(self) -> list[LogTerm]:
        log_beta = self.beta.map(safe_log).map(materialised)
        present = add([*(emission.as_log() for emission in self.emissions), log_beta, self.log_z.scale(-1)])
        past = self.shift.read(log_beta).rename(dict([self.names])).scale(-1)
        transitions = [LogTerm(transition.as_log(), "rest") for transition in self.transitions]
        return [LogTerm(present), LogTerm(past, "rest"), *transitions]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogChain:
    """q(z_t | z_t-1) = exp(transition + ahead(z_t) - top(z_t-1)) / total(z_t-1); see `log_recursions.Logarithmic`."""

    marginals: Tensor
    transition: Tensor
    ahead: Tensor
    top: Tensor
    total: Tensor

    def log(self) -> list[LogTerm]:
        log_normaliser = add([self.top, self.total.map(jnp.log)])
        rest = (self.transition, self.ahead, log_normaliser.scale(-1))
        return [LogTerm(self.marginals.map(safe_log), "first"), *(LogTerm(log, "rest") for log in rest)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainRule:
    """One of several variables of a chain, given the step before and the variables before it at its own step.

    Attributes:
        single, double: Factors of the chain's marginal over one step, and over a step and the one before.
        keep: The variable, those that it is given, and the plates.
    """

    single: tuple[Operand, ...]
    double: tuple[Operand, ...]
    name: str = field(metadata=_STATIC)
    keep: frozenset[str] = field(metadata=_STATIC)

    def log(self) -> list[LogTerm]:
        terms = []
        for step, factors in (("first", self.single), ("rest", self.double)):
            joint = contract(factors, self.keep)
            log_given = joint.sum([self.name]).map(safe_log)
            terms.append(LogTerm(add([joint.map(safe_log), log_given.scale(-1)]), step))
        return terms
