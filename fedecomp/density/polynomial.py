"""The density of a factor that is not Gaussian.

Its family gives log p as a polynomial in statistics of the value and of the arguments. Each statistic is replaced by
its expectation, and the products are multiplied out. Without a family, the traced log density is the only atom.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fedecomp.density import links
from fedecomp.density.expectations import evaluated, expected_factors, expected_logarithm
from fedecomp.density.monomials import Atom, Density, Monomial, atom, collect, constant, inputs_of, times
from fedecomp.density.scope import Scope
from fedecomp.density.softmax import has_local_logits, log_softmax_monomials
from fedecomp.families import LOG, VALUE, Statistic
from fedecomp.graph import Factor, Link
from fedecomp.plan import Plan, products_of
from fedecomp.tensors import LOG_ZERO, Array, Tensor, canonical, lift


def polynomial_density(plan: Plan, factor: Factor) -> Density:
    monomials = []
    if factor.log_density is not None:
        monomials.append(Monomial(1, (_traced_density(plan, factor, factor.log_density),)))
    elif has_local_logits(plan, factor):
        monomials = log_softmax_monomials(plan, factor)
    else:
        for coefficient, statistics in products_of(factor):
            product = [Monomial(coefficient)]
            for key, statistic in statistics.items():
                product = times(product, _expected(plan, factor, key, statistic))
            monomials += product
    terms = collect(factor, monomials)
    return Density(factor, terms, learning=terms)


def _expected(plan: Plan, factor: Factor, key: str | tuple[str, ...], statistic: Statistic) -> list[Monomial]:
    """E[statistic] of the value, of one argument, or of several of these."""
    if key == VALUE:
        return [Monomial(1, (_of_value(plan, factor, statistic),))]
    if not isinstance(key, str):
        return [Monomial(1, (_of_several(plan, factor, key, statistic),))]
    link, events = factor.arguments[key], _argument_events(factor, key)
    if statistic == LOG or statistic.name == "logdet":
        return expected_logarithm(plan, factor, link, statistic, events)
    return [Monomial(1, expected_factors(plan, factor, link, statistic, events))]


def _events(factor: Factor) -> tuple[str, ...]:
    """The dimensions that one draw spans. A discrete variable's probabilities run along its states."""
    variable = factor.variable
    return (variable.name,) if variable.states else variable.dims[len(factor.batch_dims) :]


def _argument_events(factor: Factor, argument: str) -> tuple[str, ...]:
    assert factor.family is not None
    return _events(factor)[: factor.family.arguments[argument]]


def _of_value(plan: Plan, factor: Factor, statistic: Statistic) -> Atom:
    variable = factor.variable
    if variable.states:
        return constant(statistic.apply(np.arange(variable.states)), (variable.name,))

    def compute(scope: Scope) -> Tensor:
        if plan.is_conjugate(variable.name):
            result = scope.moment(variable.name, statistic)
        elif factor.event_dims:
            result = links.apply(scope.value(variable.name), statistic.apply, variable.dims, statistic.reduces)
        else:
            result = scope.value(variable.name).astype(np.float64).map(statistic.apply)
        is_free = scope.free_entries(variable.name)
        if is_free is None or (statistic.reduces and variable.mask is None):
            return result
        return lift(jnp.where, Tensor(is_free, variable.dims), result, Tensor(np.zeros((), result.data.dtype)))

    return atom(plan, compute, [variable.name], variable.dims)


def _of_several(plan: Plan, factor: Factor, keys: Sequence[str], statistic: Statistic) -> Atom:
    """A statistic of several arguments. If it sums the event out, each gets the event's axes last."""
    name, events = factor.variable.name, _events(factor)
    sources = []
    for key in keys:
        if key == VALUE:
            sources.append(atom(plan, lambda scope: scope.value(name), [name]))
        else:
            dims = (*factor.batch_dims, *_argument_events(factor, key))
            sources.append(evaluated(plan, factor, factor.arguments[key], dims))

    def compute(scope: Scope) -> Tensor:
        tensors = [source.compute(scope).astype(np.float64) for source in sources]
        if not statistic.reduces:
            return lift(statistic.apply, *tensors)
        others = canonical(dim for tensor in tensors for dim in tensor.dims if dim not in events)
        return Tensor(statistic.apply(*(tensor.array([*others, *events]) for tensor in tensors)), others)

    return atom(plan, compute, inputs_of(sources))


def _traced_density(plan: Plan, factor: Factor, log_density: Link) -> Atom:
    """A traced log density, with LOG_ZERO for minus infinity. An entry that is held at zero is never impossible."""
    mask = factor.variable.mask
    impossible = LOG_ZERO if mask is None or factor.event_dims else LOG_ZERO * mask

    def finite(log: Array) -> Array:
        return jnp.where(log <= LOG_ZERO, impossible, log)

    return evaluated(plan, factor, log_density, tuple(factor.batch_dims), finite)
