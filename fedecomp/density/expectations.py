"""The expectation under Q of a statistic of a link.

A family's log density is a polynomial in statistics of its arguments, such as x log(rate) - rate. Each argument is a
link. Where that reads conjugate variables, the planner has proved it to be

    link = multiplier * the product over those variables u of selection(u) ** exponent,

where a selection only moves elements about, as u[z] does. The variables are independent under Q, so the expectation
of a power of the link is a product of selected moments, and that of its logarithm is a sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.monomials import Atom, Monomial, atom
from fedecomp.density.scope import Scope
from fedecomp.families import Statistic
from fedecomp.graph import Factor, Link, form_of, selection
from fedecomp.plan import Plan, is_of_matrix, statistic_through
from fedecomp.tensors import Array, Tensor, is_axis, is_plate

Elementwise = Callable[[Array], Array]


def conjugate_inputs(plan: Plan, link: Link) -> list[str]:
    """The link's inputs that the densities read through their moments."""
    return sorted(name for name in link.inputs if not is_plate(name) and plan.is_conjugate(name))


def _unchanged(x: Array) -> Array:
    return x


def _corner(x: Array) -> Array:
    """The one value of something that is constant over a matrix."""
    return x[..., 0, 0] if x.ndim >= 2 else x.reshape(())


def evaluated(
    plan: Plan,
    factor: Factor,
    link: Link,
    dims: Sequence[str],
    finish: Elementwise = _unchanged,
    ones: Sequence[str] = (),
) -> Atom:
    """`finish` of the link's value along `dims`, with the variables `ones` set to 1."""
    graph = plan.graph
    replace = {name: Tensor(np.ones(graph[name].shape), graph[name].dims) for name in ones}

    def compute(scope: Scope) -> Tensor:
        return scope.evaluate(link, dims, factor.batch_dims, lambda run: finish(run()), replace=replace)

    return atom(plan, compute, link.inputs.difference(ones), filter(is_axis, dims))


def selected(
    plan: Plan,
    factor: Factor,
    link: Link,
    name: str,
    statistic: Statistic,
    dims: Sequence[str],
    finish: Elementwise = _unchanged,
) -> Atom:
    """`finish` of selection(E[statistic(u)]) along `dims`, for the link's selection of its conjugate input u."""
    variable = plan.graph[name]
    selecting, select = selection(link, name)

    def compute(scope: Scope) -> Tensor:
        moment = scope.moment(name, statistic)
        if statistic.reduces:
            # The selection is written for the variable's whole shape.
            moment = moment.expand(moment.sizes | dict(zip(variable.dims, variable.shape, strict=True)))
        return scope.evaluate(
            selecting, dims, factor.batch_dims, lambda run: finish(run()), replace={name: moment}, run=select
        )

    return atom(plan, compute, selecting.inputs, filter(is_axis, dims))


class _Share(NamedTuple):
    """What one variable, or the multiplier, gives to the expected statistic of a link.

    Attributes:
        atom: A factor of a power, or a summand of a logarithm.
        exponent: What that summand is multiplied by.
        scales_matrix: It is about a scalar c that multiplies a matrix: log det (c A) = size log c + log det A.
    """

    atom: Atom
    exponent: float = 1
    scales_matrix: bool = False


class _Expectation:
    """E[statistic(link)], where `events` names the link's event axes."""

    def __init__(self, plan: Plan, factor: Factor, link: Link, statistic: Statistic, events: Sequence[str]) -> None:
        self.plan, self.factor, self.link, self.statistic = plan, factor, link, statistic
        self.batch = tuple(factor.batch_dims)
        self.dims = (*self.batch, *events[: len(events) - statistic.reduces])
        self.event_shape = link.shape[len(link.shape) - len(events) :]
        self.forms = {name: form for name in conjugate_inputs(plan, link) if (form := form_of(link, name))}

    def shares(self) -> list[_Share]:
        found = [self._of_variable(name) for name in self.forms]
        if not self.forms or any(form.scaled for form in self.forms.values()):
            found.append(self._of_multiplier())
        return found

    def _over_events(self, x: Array) -> Array:
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.event_shape))

    def _of_variable(self, name: str) -> _Share:
        own, exponent = statistic_through(self.statistic, self.link, self.plan.graph[name]), self.forms[name].exponent
        assert own is not None and exponent is not None

        def moment(dims: Sequence[str], finish: Elementwise) -> Atom:
            return selected(self.plan, self.factor, self.link, name, own, dims, finish)

        if not is_of_matrix(self.statistic):
            return _Share(moment(self.dims, self._over_events), exponent)
        if own == self.statistic:  # The variable is the matrix.
            return _Share(moment(self.dims, _corner if own.reduces else self._over_events))
        return _Share(moment(self.batch, _corner), exponent, scales_matrix=True)

    def _of_multiplier(self) -> _Share:
        """The multiplier is the link's value where all conjugate variables are 1."""
        plan, statistic, names = self.plan, self.statistic, list(self.forms)

        def of_scalar(matrix: Array) -> Array:
            return jnp.log(_corner(matrix)) if statistic.reduces else _corner(matrix) ** statistic.exponent

        if is_of_matrix(statistic) and any(plan.graph[name].support.event_dim == 2 for name in names):
            return _Share(evaluated(plan, self.factor, self.link, self.batch, of_scalar, names), scales_matrix=True)
        return _Share(evaluated(plan, self.factor, self.link, self.dims, statistic.apply, names))


def expected_factors(
    plan: Plan, factor: Factor, link: Link, statistic: Statistic, events: Sequence[str]
) -> tuple[Atom, ...]:
    """Atoms whose product is E[statistic(link)], for any statistic but a logarithm. `events` are the link's axes."""
    return tuple(share.atom for share in _Expectation(plan, factor, link, statistic, events).shares())


def expected_logarithm(
    plan: Plan, factor: Factor, link: Link, statistic: Statistic, events: Sequence[str], size: Sequence[Atom] = ()
) -> list[Monomial]:
    """E[log link], or the expected log determinant of a matrix with `size` rows."""
    summands = []
    for share in _Expectation(plan, factor, link, statistic, events).shares():
        if share.scales_matrix:
            summands.append(Monomial(statistic.exponent * share.exponent, (share.atom, *size)))
        else:
            summands.append(Monomial(share.exponent, (share.atom,)))
    return summands
