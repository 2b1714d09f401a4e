"""One contraction, with different parts left out: energies, potentials and sufficient statistics."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from fedecomp.density.monomials import Density, Term
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor, Variable, is_lagged
from fedecomp.plan import settle_lag
from fedecomp.tensors import (
    SAMPLE,
    Index,
    Ones,
    Operand,
    Tensor,
    add,
    gather,
    is_state,
    multiply,
    plate_dims,
    safe_log,
)


def batch_ones(factor: Factor) -> list[Operand]:
    return [Ones(dim, size) for dim, size in factor.batch_dims.items()]


def operands(scope: Scope, term: Term) -> list[Tensor]:
    return [term.table(scope).astype(scope.dtype), *(atom(scope) for atom in term.atoms)]


def expected_log_density(
    scope: Scope,
    terms: Iterable[Term],
    keep: Collection[str] = (SAMPLE,),
    *,
    inside: Collection[str] = (),
    free: Collection[str] = (),
    extra: Sequence[Operand] = (),
) -> Tensor:
    """E[sum of terms], summed over all plates but those `inside`, and averaged over all states but the `free`."""
    results = [Tensor(np.zeros((), scope.dtype))]
    for term in terms:
        factor = term.factor
        weights = [*scope.masks(factor), *scope.outside(factor.variable.plates, inside), *batch_ones(factor)]
        results.append(scope.expect([*operands(scope, term), *weights, *extra], keep, free))
    return add(results)


def statistic(
    scope: Scope, term: Term, table: Tensor, keep: Sequence[str] = (), extra: Sequence[Operand] = ()
) -> Tensor:
    """The gradient of the chunk's weighted E[term] with respect to its table; or each sample's, if `keep` says so."""
    factor = term.factor
    dims = [dim for dim in plate_dims(factor.variable.plates) if dim != SAMPLE or SAMPLE not in keep]
    tensors = [*(atom(scope) for atom in term.atoms), *scope.masks(factor), *scope.weights(dims), *batch_ones(factor)]
    result = scope.expect([*tensors, *extra], (*table.dims, *keep))
    return result.expand({dim: result.sizes[dim] for dim in keep if dim in result.dims} | table.sizes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Potential:
    """A function of some states, for each element of `plates`. At least one of its two forms is known.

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


def plates_of(scope: Scope, states: Iterable[str]) -> tuple[str, ...]:
    return max((scope.graph[name].plates for name in states), key=len, default=())


def to_previous_step(scope: Scope, tensor: Tensor, variable: Variable) -> Tensor:
    """Hand what each step says about the step before it to that step."""
    return scope.relation(variable).send(multiply([tensor, *scope.valid(variable.time)]))


def without_lag(scope: Scope, log: Tensor, factor: Factor | None = None) -> list[Tensor]:
    """A log potential whose states are all from the step before, as one on that step and what the first step adds.

    The first has no step before it, so there all states give the same. Any other potential is left as it is.
    """
    moved = settle_lag(scope.graph, list(filter(is_state, log.dims)))
    if not moved:
        return [log]
    variable = scope.graph[next(iter(moved))]
    earlier = to_previous_step(scope, multiply([log, *scope.step_mask(variable, "rest")]), variable).rename(moved)
    for name in moved:
        log = log.at(name, 0)
    if factor and factor.step == "rest" and factor.variable.time == variable.time:
        return [earlier]
    return [earlier, multiply([log, *scope.step_mask(variable, "first")])]


def potentials(
    scope: Scope, density: Density, free: Collection[str], temporal: Collection[str], constants: bool
) -> list[Potential]:
    """The density as a function of the `free` states, averaged over all else.

    Args:
        temporal: The free states of a chain. A potential over these alone is not spread along the chain.
        constants: Include the terms that depend on none of the free states.
    """
    factor, found = density.factor, []
    for name in set(density.summands or ()).intersection(free):
        plates = scope.graph[name].plates
        parts = [density.summands[name](scope), *scope.outside(factor.variable.plates, plates)]  # type: ignore[index]
        return [Potential(scope.expect(parts, (name, *plate_dims(plates)), free), plates)]
    for term in density.terms:
        tensors = operands(scope, term)
        states = {dim for tensor in tensors for dim in tensor.dims if dim in free}
        if not states and not constants:
            continue
        plates, moved = plates_of(scope, states), settle_lag(scope.graph, states)
        pair = not moved and any(map(is_lagged, states))
        pair = pair and all(name in temporal for name in states if scope.graph[name].plates == plates)
        masks = scope.known_mask(factor) if pair else scope.masks(factor)
        weights = [*masks, *scope.outside(factor.variable.plates, plates), *batch_ones(factor)]
        log = scope.expect([*tensors, *weights], (*states, *plate_dims(plates)), free)
        scaled = None if weights or moved else _looked_up(scope, term, free)
        found += [Potential(part, plates, scaled, pair) for part in without_lag(scope, log, factor)]
    return _merged(found)


def _merged(found: Sequence[Potential]) -> list[Potential]:
    """Add up the potentials that have the same dimensions."""
    groups: dict[object, list[Potential]] = {}
    for potential in found:
        assert potential.log is not None
        groups.setdefault((frozenset(potential.log.dims), potential.plates, potential.pair), []).append(potential)
    return [
        group[0] if len(group) == 1 else replace(group[0], log=add(p.log for p in group if p.log), scaled=None)
        for group in groups.values()
    ]


def _looked_up(scope: Scope, term: Term, free: Collection[str]) -> Tensor | None:
    """The probabilities of observed categories, read from a table whose exponential was taken beforehand."""
    probabilities = scope.constants.get((term, "exp"))
    if probabilities is None:
        return None
    others = scope.marginal(dim for dim in probabilities.dims if is_state(dim) and dim not in free)
    codes = {o.dim: o.codes for o in others if isinstance(o, Index) and isinstance(o.codes, Tensor)}
    plates = {o.dim: o.codes for o in others if isinstance(o, Index) and isinstance(o.codes, str)}
    return gather(probabilities, codes).rename(plates) if len(codes) + len(plates) == len(others) else None
