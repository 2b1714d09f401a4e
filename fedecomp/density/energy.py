"""One contraction, with different parts left out.

    E[term] = the sum of (table * local atoms * weights * Q's marginal of the states)

is an energy. Without the table it is a sufficient statistic. Without the marginal of one block's states it is a
potential, which that block is updated from.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fedecomp.density.monomials import Density, Term
from fedecomp.density.scope import Scope
from fedecomp.density.state import Potential
from fedecomp.graph import Factor, Variable, is_lagged
from fedecomp.plan import settle_lag
from fedecomp.tensors import SAMPLE, Index, Ones, Operand, Tensor, add, gather, is_state, multiply, plate_dims


def batch_ones(factor: Factor) -> list[Operand]:
    """They make a term count once for each independent draw, even if it is the same for all."""
    return [Ones(dim, size) for dim, size in factor.batch_dims.items()]


def operands(scope: Scope, term: Term) -> list[Tensor]:
    """The term's table and its local atoms."""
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
    """E[the sum of the terms], along the dimensions `keep`.

    Args:
        inside: Plates whose weights are left out. All others are summed with their weights.
        free: States whose marginal is left out. All others are averaged under Q.
        extra: More operands of each product.
    """
    results = [Tensor(np.zeros((), scope.dtype))]
    for term in terms:
        factor = term.factor
        weights = [*scope.masks(factor), *scope.outside(factor.variable.plates, inside), *batch_ones(factor)]
        results.append(scope.expect([*operands(scope, term), *weights, *extra], keep, free))
    return add(results)


def statistic(
    scope: Scope, term: Term, table: Tensor, keep: Sequence[str] = (), extra: Sequence[Operand] = ()
) -> Tensor:
    """The gradient of the batch's weighted E[term] in its table. With the samples in `keep`, each one's, unweighted."""
    factor = term.factor
    dims = [dim for dim in plate_dims(factor.variable.plates) if dim != SAMPLE or SAMPLE not in keep]
    tensors = [*(atom(scope) for atom in term.atoms), *scope.masks(factor), *scope.weights(dims), *batch_ones(factor)]
    result = scope.expect([*tensors, *extra], (*table.dims, *keep))
    return result.expand({dim: result.sizes[dim] for dim in keep if dim in result.dims} | table.sizes)


def plates_of(scope: Scope, states: Iterable[str]) -> tuple[str, ...]:
    """The plates of the innermost of these variables."""
    return max((scope.graph[name].plates for name in states), key=len, default=())


def to_previous_step(scope: Scope, tensor: Tensor, variable: Variable) -> Tensor:
    """result[t - 1] = tensor[t], for the steps t that are not padding."""
    return scope.relation(variable).send(multiply([tensor, *scope.valid(variable.time)]))


def without_lag(scope: Scope, log: Tensor, factor: Factor | None = None) -> list[Tensor]:
    """A log potential f_t(z_t-1), as summands over present states. Any other potential is left as it is.

    One summand is f_t+1(z_t). The other is f_0, unless the `factor` does not hold at the first step. That step has
    none before it, so all states give the same there.
    """
    present_names = settle_lag(scope.graph, list(filter(is_state, log.dims)))
    if not present_names:
        return [log]
    variable = scope.graph[next(iter(present_names))]
    after_first = multiply([log, *scope.step_mask(variable, "rest")])
    moved_back = to_previous_step(scope, after_first, variable).rename(present_names)
    if factor and factor.step == "rest" and factor.variable.time == variable.time:
        return [moved_back]
    for name in present_names:
        log = log.at(name, 0)
    return [moved_back, multiply([log, *scope.step_mask(variable, "first")])]


def potentials(
    scope: Scope, density: Density, free: Collection[str], chained: Collection[str], with_constants: bool
) -> list[Potential]:
    """The density as a function of the `free` states, averaged over all else.

    Args:
        chained: Those free states that are summed out as a chain.
        with_constants: Include the terms that depend on none of the free states.
    """
    for name in density.summands:
        if name in free:  # The latents of a sum of selections are in different blocks, so no other is.
            return [_of_summand(scope, density, name, free)]
    found = []
    for term in density.terms:
        found += _of_term(scope, term, free, chained, with_constants)
    return _merged(found)


def _of_summand(scope: Scope, density: Density, name: str, free: Collection[str]) -> Potential:
    plates = scope.graph[name].plates
    log = density.summands[name](scope)
    weights = scope.outside(density.factor.variable.plates, plates)
    return Potential(scope.expect([log, *weights], (name, *plate_dims(plates)), free), plates)


def _of_term(
    scope: Scope, term: Term, free: Collection[str], chained: Collection[str], with_constants: bool
) -> list[Potential]:
    factor, tensors = term.factor, operands(scope, term)
    states = {dim for tensor in tensors for dim in tensor.dims if dim in free}
    if not states and not with_constants:
        return []
    plates = plates_of(scope, states)
    is_all_past = bool(settle_lag(scope.graph, states))
    joins_steps = any(map(is_lagged, states)) and not is_all_past
    is_pair = joins_steps and all(name in chained for name in states if scope.graph[name].plates == plates)

    # A chain ignores a transition at its first step. Without a mask for that, one matrix can serve all steps.
    masks = scope.known_mask(factor) if is_pair else scope.masks(factor)
    weights = [*masks, *scope.outside(factor.variable.plates, plates), *batch_ones(factor)]
    log = scope.expect([*tensors, *weights], (*states, *plate_dims(plates)), free)
    scaled = None if weights or is_all_past else _looked_up(scope, term, free)
    return [Potential(summand, plates, scaled, is_pair) for summand in without_lag(scope, log, factor)]


def _merged(found: Sequence[Potential]) -> list[Potential]:
    """Add up the potentials that have the same dimensions."""
    groups: dict[Hashable, list[Potential]] = {}
    for potential in found:
        groups.setdefault((frozenset(potential.as_log().dims), potential.plates, potential.pair), []).append(potential)
    merged = []
    for group in groups.values():
        if len(group) == 1:
            merged.append(group[0])
        else:
            merged.append(replace(group[0], log=add(potential.as_log() for potential in group), scaled=None))
    return merged


def _looked_up(scope: Scope, term: Term, free: Collection[str]) -> Tensor | None:
    """exp(term) without an exponential for each element, if its table has one and all other states are observed."""
    probabilities = scope.constants.probabilities.get(term)
    if probabilities is None:
        return None
    codes, plates = {}, {}
    for marginal in scope.marginal(dim for dim in probabilities.dims if is_state(dim) and dim not in free):
        if not isinstance(marginal, Index):
            return None
        if isinstance(marginal.codes, Tensor):
            codes[marginal.dim] = marginal.codes
        else:
            plates[marginal.dim] = marginal.codes
    return gather(probabilities, codes).rename(plates)
