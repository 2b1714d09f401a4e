"""The density of a Gaussian factor: E[log p] = (E[log det L] - D log 2 pi - E[r' L r]) / 2, with r = value - mean.

The residual r is a sum of *parts*: the value, the mean's offset, and a coefficient times each regressor. Every pair
of parts is one product. All parts are centred on their variables' origins first, so that the expansion does not cancel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.expectations import COLUMN, conjugate_inputs, expected, selected
from fedecomp.density.monomials import Atom, Density, Monomial, atom, collect, constant, times
from fedecomp.density.scope import Scope
from fedecomp.families import IDENTITY, VARIANCE
from fedecomp.graph import Factor, current
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Tensor, add

_NOISE = "%noise"


class Quadratic:
    """Builds one Gaussian factor's products."""

    def __init__(self, plan: Plan, factor: Factor) -> None:
        self.plan, self.factor, self.variable, self.loc = plan, factor, factor.variable, factor.arguments["loc"]
        self.event = self.variable.dims[len(factor.batch_dims) :]
        self.second = {"%0": "%1"} | dict.fromkeys(self.event, COLUMN)
        self.size = self.variable.shape[-1] if self.event else 1
        self.matrix_axes = (*self.event, COLUMN) if self.event else ()
        self._seconds: dict[Atom, Atom] = {}

    def of_spread(self, size: Sequence[Atom] = ()) -> tuple[tuple[Atom, ...], list[Monomial]]:
        """The atoms whose product is the precision, and the products of (log det precision - size log 2 pi) / 2."""
        link, precision, log = spread_of(self.factor)
        size = size or [constant(self.size, ())]
        logs = times(
            [(0.5 if self.event else -1, ())], expected(self.plan, self.factor, link, log, self.matrix_axes, size)
        )
        atoms = expected(self.plan, self.factor, link, precision, self.matrix_axes)[0][1]
        return atoms, [*logs, (-0.5 * math.log(2 * math.pi), tuple(size))]

    def _centred(self, source: Atom) -> Atom:
        def compute(scope: Scope) -> Tensor:
            return add([source.compute(scope), Tensor(-scope.origin(self.variable.name), self.variable.dims)])

        return replace(source, compute=compute, axes=self.variable.dims)

    def regressor(self, name: str) -> Atom:
        slots = ((name, "%0"),) if self.plan.is_gaussian(name) else ()
        return Atom(lambda scope: scope.mean(name), frozenset([name]), True, ("%0",), slots)

    def value(self) -> Monomial:
        variable, name = self.variable, self.variable.name
        if self.plan.is_gaussian(name):
            identity = constant(np.eye(variable.size).reshape(*variable.shape, -1), (*variable.dims, "%0"))
            return 1, (identity, self.regressor(name))
        if self.plan.is_conjugate(name):
            return 1, (self._centred(atom(self.plan, lambda scope: scope.moment(name, IDENTITY), [name])),)
        return 1, (self._centred(atom(self.plan, lambda scope: scope.value(name), [name])),)

    def of_mean(self, regressors: Sequence[str], function: Any, axes: tuple[str, ...] = ()) -> Atom:
        """`function(mean, origins)`, where `mean(values)` takes the regressors' values."""

        def compute(scope: Scope) -> Tensor:
            origins = {n: np.zeros((), np.int32) if scope.graph[n].states else scope.origin(n) for n in regressors}

            def at(run: Any) -> Any:
                return function(lambda values: jnp.broadcast_to(run(**values), self.variable.shape), origins)

            return scope.evaluate(self.loc, (*self.variable.dims, *axes), (), at, replace=dict.fromkeys(regressors))

        return atom(self.plan, compute, self.loc.inputs.difference(regressors), (*self.variable.dims, *axes))

    def offset(self, regressors: Sequence[str]) -> Monomial:
        """Minus the mean, with every regressor at its origin."""
        if names := conjugate_inputs(self.plan, self.loc):
            found = selected(self.plan, self.factor, self.loc, names[0], IDENTITY, self.variable.dims, lambda x: x)
        else:
            found = self.of_mean(regressors, lambda mean, origins: mean(origins))
        return -1, (self._centred(found),)

    def parts(self) -> list[Monomial]:
        regressors = self.plan.regressors(self.factor)

        def slope(name: str) -> Atom:
            def jacobian(mean: Any, origins: dict[str, Any]) -> Any:
                return jax.jacfwd(lambda x: mean(origins | {name: x}))(origins[name]).reshape(*self.variable.shape, -1)

            return self.of_mean(regressors, jacobian, ("%0",))

        return [self.value(), self.offset(regressors), *((-1, (slope(n), self.regressor(n))) for n in regressors)]

    def on_second(self, atoms: Sequence[Atom]) -> tuple[Atom, ...]:
        return tuple(self._seconds.setdefault(a, a.rename(self.second)) for a in atoms)

    def square(self, parts: Sequence[Monomial]) -> list[Monomial]:
        """E[r r'], with the covariance of each two regressors that share a Gaussian factor of Q."""
        products = []
        for (i, (a, left)), (j, (b, right)) in itertools.combinations_with_replacement(enumerate(parts), 2):
            atoms, coefficient = left + self.on_second(right), a * b * (1 if i == j else 2)
            products.append((coefficient, atoms))
            slots = tuple(slot for found in atoms for slot in found.slots)
            units = [self.plan.continuous[current(name)] for name, _ in slots]
            if len(units) == 2 and units[0] is units[1] and not units[0].point:
                products.append((coefficient, (*(x for x in atoms if not x.slots), _covariance(slots))))
        return products

    def variances(self) -> list[Monomial]:
        """What the variances of conjugate Normals add to E[r r']."""
        plan, name, dims = self.plan, self.variable.name, self.variable.dims
        variances = [
            selected(plan, self.factor, self.loc, n, VARIANCE, dims, lambda x: x)
            for n in conjugate_inputs(plan, self.loc)
        ]
        if plan.is_conjugate(name):
            variances.append(atom(plan, lambda scope: scope.moment(name, VARIANCE), [name], dims))
        return [(1, (variance,)) for variance in variances]

    def deviations(self, parts: Sequence[Monomial]) -> list[Monomial]:
        """How the parts move along each column of the square root of a regression's posterior covariance."""
        plan = self.plan
        uncertain = {n for n in self.factor.scope if plan.is_regression(n) and plan.rule_of[n].posterior}
        return [
            (sign, (_deviation(atoms[0], uncertain), *atoms[1:]))
            for sign, atoms in parts
            if atoms[0].inputs & uncertain
        ]

    def uncertainty(self, parts: Sequence[Monomial]) -> list[Monomial]:
        """What the variances of conjugate Normals, and of a regression's posterior, add to E[r r']."""
        return self.variances() + self.square(self.deviations(parts))

    def packed(self, precision: Sequence[Atom], products: list[Monomial]) -> list[Monomial]:
        """-L * products / 2. The data's outer product with itself is symmetric, so only its upper triangle is built."""
        weighted = times([(-0.5, tuple(precision))], products)
        matrix = next((a for a in precision if COLUMN in a.axes), None)
        if matrix is None or matrix.local or not self.variable.is_data:
            return weighted
        value, axis = products[0][1][0], self.event[0]
        rows, columns = np.triu_indices(self.size)

        def outer(scope: Scope) -> Tensor:
            tensor = value(scope)
            rest = [dim for dim in tensor.dims if dim != axis]
            x = tensor.array([axis, *rest])
            return Tensor(x[rows] * x[columns], ("%pair", *rest))

        def triangle(scope: Scope) -> Tensor:
            tensor = matrix(scope)
            rest = [dim for dim in tensor.dims if dim not in self.matrix_axes]
            return Tensor(
                tensor.array([*rest, *self.matrix_axes])[..., rows, columns] * (2 - (rows == columns)), (*rest, "%pair")
            )

        pair = (replace(matrix, compute=triangle, axes=("%pair",)), replace(value, compute=outer, axes=("%pair",)))
        return [(-0.5, (*(a for a in precision if a is not matrix), *pair)), *weighted[1:]]


def _covariance(slots: tuple[tuple[str, str], ...]) -> Atom:
    (a, _), (b, _) = slots
    return Atom(lambda scope: scope.covariance(a, b), frozenset([a, b]), True, ("%0", "%1"), slots)


def _deviation(source: Atom, names: set[str]) -> Atom:
    """How an atom that is affine in these parameters moves along each column of their covariance's square root."""

    def compute(scope: Scope) -> Tensor:
        params = scope.params

        def at(values: dict[str, Any]) -> Tensor:
            return source.compute(scope.with_params(params._replace(values=params.values | values)))

        means, roots = ({name: field[name] for name in names} for field in (params.values, params.deviations))
        moved = jax.vmap(lambda direction: jax.jvp(at, (means,), (direction,))[1], in_axes=-1)(roots)
        return Tensor(moved.data, (_NOISE, *moved.dims))

    return replace(source, compute=compute, axes=(*source.axes, _NOISE))


def _subtracted(plan: Plan, parts: Sequence[Monomial]) -> list[Monomial]:
    """A prior's value and mean as one part. Both are parameters, so they can be subtracted before they are squared."""

    def compute(scope: Scope) -> Tensor:
        return add(source(scope).scale(sign) for sign, (source,) in parts)

    sources = [source for _, (source,) in parts]
    return [(1, (atom(plan, compute, (name for a in sources for name in a.inputs), sources[0].axes),))]


def gaussian_density(plan: Plan, factor: Factor) -> Density:
    quadratic = Quadratic(plan, factor)
    parts, (precision, logs) = quadratic.parts(), quadratic.of_spread()
    means = tuple(atoms[0] for _, atoms in parts)
    if factor.variable.shared:
        parts = _subtracted(plan, parts)
    terms = collect(factor, quadratic.packed(precision, quadratic.square(parts) + quadratic.uncertainty(parts)) + logs)
    return Density(factor, terms, terms, means)
