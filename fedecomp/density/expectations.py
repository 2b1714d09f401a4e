"""The expectation of a statistic of a link, and with it the density of every factor that is not Gaussian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.density import links
from fedecomp.density.monomials import Atom, Density, Monomial, atom, collect, constant, times
from fedecomp.density.scope import Scope
from fedecomp.families import LOG, VALUE, Statistic
from fedecomp.graph import Factor, Link, form_of, selection
from fedecomp.plan import Plan, products_of, statistic_through
from fedecomp.tensors import LOG_ZERO, Tensor, canonical, is_axis, is_plate, lift

# The second axis of a matrix whose first is the variable's last.
COLUMN = "%column"


def conjugate_inputs(plan: Plan, link: Link) -> list[str]:
    return sorted(name for name in link.inputs if not is_plate(name) and plan.is_conjugate(name))


def _corner(x: Any) -> Any:
    """The one value of something that is constant over a matrix."""
    return x[..., 0, 0] if x.ndim >= 2 else x.reshape(())


def _evaluated(
    plan: Plan,
    factor: Factor,
    link: Link,
    dims: Sequence[str],
    function: Callable[[Any], Any],
    ones: Sequence[str] = (),
) -> Atom:
    """A function of the link's value, with the variables `ones` set to 1."""
    graph = plan.graph
    replace = {name: Tensor(np.ones(graph[name].shape), graph[name].dims) for name in ones}

    def compute(scope: Scope) -> Tensor:
        return scope.evaluate(link, dims, factor.batch_dims, lambda run: function(run()), replace=replace)

    return atom(plan, compute, link.inputs.difference(ones), filter(is_axis, dims))


def selected(
    plan: Plan,
    factor: Factor,
    link: Link,
    name: str,
    statistic: Statistic,
    dims: Sequence[str],
    finish: Callable[[Any], Any],
) -> Atom:
    """The link's selection applied to a moment of one of its conjugate inputs."""
    variable = plan.graph[name]
    short, run = selection(link, name)

    def compute(scope: Scope) -> Tensor:
        moment = scope.moment(name, statistic)
        if statistic.reduces:
            moment = moment.expand(moment.sizes | dict(zip(variable.dims, variable.shape, strict=True)))
        return scope.evaluate(
            short, dims, factor.batch_dims, lambda run: finish(run()), replace={name: moment}, run=run
        )

    return atom(plan, compute, short.inputs, filter(is_axis, dims))


def expected(
    plan: Plan, factor: Factor, link: Link, statistic: Statistic, events: Sequence[str], size: Sequence[Atom] = ()
) -> list[Monomial]:
    """E[statistic(link)], where link = multiplier * product of powers of selections of conjugate variables.

    A power of it is a product of their moments, and its logarithm is a sum. `events` names the link's event axes.
    A scalar that multiplies a matrix enters the log determinant `size` times.
    """
    batch, graph = tuple(factor.batch_dims), plan.graph
    dims = (*batch, *events[: len(events) - statistic.reduces])
    names = conjugate_inputs(plan, link)
    forms = {name: form for name in names if (form := form_of(link, name))}
    is_matrix = statistic.name in ("precision", "logdet")
    monomials: list[Monomial] = []

    def scalar(exponent: float | None, found: Atom) -> Monomial:
        assert exponent is not None
        return (statistic.exponent * exponent, (found, *size)) if is_matrix else (exponent, (found,))

    def whole(x: Any) -> Any:
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, link.shape[len(link.shape) - len(events) :]))

    for name in names:
        own = statistic_through(statistic, link, graph[name])
        assert own is not None
        if not is_matrix:
            monomials.append(scalar(forms[name].exponent, selected(plan, factor, link, name, own, dims, whole)))
        elif own == statistic:
            monomials.append((1, (selected(plan, factor, link, name, own, dims, _corner if own.reduces else whole),)))
        else:
            monomials.append(scalar(forms[name].exponent, selected(plan, factor, link, name, own, batch, _corner)))
    if not names or any(form.scaled for form in forms.values()):
        if is_matrix and any(graph[name].support.event_dim == 2 for name in names):
            of_scalar = jnp.log if statistic.reduces else lambda c: c**statistic.exponent
            monomials.append(scalar(1, _evaluated(plan, factor, link, batch, lambda x: of_scalar(_corner(x)), names)))
        else:
            monomials.append((1, (_evaluated(plan, factor, link, dims, statistic.apply, names),)))
    if statistic == LOG or statistic.name == "logdet":
        return monomials
    return [(1, tuple(atoms[0] for _, atoms in monomials))]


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
        # An entry that is held at zero is no part of its prior.
        return result if variable.mask is None else lift(jnp.multiply, result, Tensor(variable.mask, variable.dims))

    return atom(plan, compute, [variable.name], variable.dims)


def _of_several(plan: Plan, factor: Factor, keys: Sequence[str], statistic: Statistic, events: Sequence[str]) -> Atom:
    """A statistic of several arguments. If it sums the event out, each gets the event's axes last."""
    assert factor.family is not None
    sources = []
    for key in keys:
        if key == VALUE:
            sources.append(atom(plan, lambda scope: scope.value(factor.variable.name), [factor.variable.name]))
        else:
            dims = (*factor.batch_dims, *events[: factor.family.arguments[key]])
            sources.append(_evaluated(plan, factor, factor.arguments[key], dims, lambda x: x))

    def compute(scope: Scope) -> Tensor:
        tensors = [source.compute(scope).astype(np.float64) for source in sources]
        if not statistic.reduces:
            return lift(statistic.apply, *tensors)
        named = canonical(dim for tensor in tensors for dim in tensor.dims if dim not in events)
        return Tensor(statistic.apply(*(tensor.array([*named, *events]) for tensor in tensors)), named)

    return atom(plan, compute, frozenset().union(*(source.inputs for source in sources)))


def _whole_density(plan: Plan, factor: Factor, log_density: Link) -> Atom:
    """A traced log density, with LOG_ZERO for minus infinity. An entry that is held at zero is never impossible."""
    mask = factor.variable.mask
    impossible = LOG_ZERO if mask is None or factor.event_dims else LOG_ZERO * mask
    return _evaluated(
        plan, factor, log_density, tuple(factor.batch_dims), lambda x: jnp.where(x <= LOG_ZERO, impossible, x)
    )


def polynomial_density(plan: Plan, factor: Factor) -> Density:
    """The density of a factor with a family's products, or else with its traced log density as the only atom."""
    variable = factor.variable
    if factor.log_density is not None:
        terms = collect(factor, [(1, (_whole_density(plan, factor, factor.log_density),))])
        return Density(factor, terms, terms)
    assert factor.family is not None
    events = (variable.name,) if variable.states else variable.dims[len(factor.batch_dims) :]
    monomials: list[Monomial] = []
    for coefficient, statistics in products_of(factor):
        product: list[Monomial] = [(coefficient, ())]
        for key, statistic in statistics.items():
            if key == VALUE:
                product = times(product, [(1, (_of_value(plan, factor, statistic),))])
            elif isinstance(key, str):
                product = times(
                    product,
                    expected(plan, factor, factor.arguments[key], statistic, events[: factor.family.arguments[key]]),
                )
            else:
                product = times(product, [(1, (_of_several(plan, factor, key, statistic, events),))])
        monomials += product
    terms = collect(factor, monomials)
    return Density(factor, terms, terms)
