"""The density of a Gaussian factor, as an expanded square.

With the precision L and the residual r = value - mean, of D entries,

    E[log p] = (E[log det L] - D log 2 pi) / 2 - trace(E[L] E[r r']) / 2.

The residual is a sum of *parts*: r = value - offset - the sum of slope @ regressor, where the *regressors* are the
local variables that the mean is affine in. Every pair of parts gives one product of E[r r']. All parts are centred on
their variables' origins first, so that the expansion does not cancel.

In r, a vector runs along its event axis and a regressor along `%0`. In r', they run along COLUMN and `%1`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.expectations import conjugate_inputs, expected_factors, expected_logarithm, selected
from fedecomp.density.links import Run
from fedecomp.density.monomials import Atom, Density, Monomial, Slot, atom, collect, constant, inputs_of, times
from fedecomp.density.scope import Scope
from fedecomp.families import IDENTITY, VARIANCE
from fedecomp.graph import Factor, current
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Array, Tensor, add
from fedecomp.tensors.linear import MATRIX

# The second axis of a matrix whose first is the variable's event axis.
COLUMN = "%column"
# The columns of a square root of a regression's posterior covariance.
_NOISE = "%noise"
# The entries of a symmetric matrix's upper triangle.
_PAIR = "%pair"

Values = Mapping[str, Array]
# The mean of one element, as a function of the regressors' values.
MeanFunction = Callable[[Values], Array]


class Part(NamedTuple):
    """A summand of the residual: sign * atom, or with a regressor, sign * atom @ regressor."""

    sign: int
    atom: Atom
    regressor: Atom | None = None

    @property
    def atoms(self) -> tuple[Atom, ...]:
        return (self.atom,) if self.regressor is None else (self.atom, self.regressor)


class Precision(NamedTuple):
    """E[L], as the product of some atoms. For a vector, one of them is a matrix and the others are scalars."""

    atoms: tuple[Atom, ...]

    @property
    def matrix(self) -> Atom | None:
        return next((source for source in self.atoms if COLUMN in source.axes), None)

    @property
    def scalars(self) -> tuple[Atom, ...]:
        return tuple(source for source in self.atoms if source is not self.matrix)


def gaussian_density(plan: Plan, factor: Factor) -> Density:
    quadratic = Quadratic(plan, factor)
    parts = quadratic.parts()
    means = tuple(part.atom for part in parts)
    if factor.variable.shared:
        parts = [_summed(plan, parts)]
    second_moment = quadratic.square(parts) + quadratic.uncertainty(parts)
    terms = collect(factor, quadratic.exponent(quadratic.precision(), second_moment) + quadratic.normaliser())
    return Density(factor, terms, learning=terms, means=means)


class Quadratic:
    """Builds the products of one Gaussian factor. Each call gives new atoms.

    Attributes:
        event: The axis of a multivariate Normal's vector; none for a scalar Normal.
        size: D.
        matrix_axes: The axes of L.
        transposed_axes: The name in r' of each axis of r.
    """

    def __init__(self, plan: Plan, factor: Factor) -> None:
        self.plan, self.factor, self.variable = plan, factor, factor.variable
        self.loc, self.spread = factor.arguments["loc"], spread_of(factor)
        self.event = self.variable.dims[len(factor.batch_dims) :]
        self.size = self.variable.shape[-1] if self.event else 1
        self.matrix_axes = (*self.event, COLUMN) if self.event else ()
        self.transposed_axes = {"%0": "%1"} | dict.fromkeys(self.event, COLUMN)
        self._transposes: dict[Atom, Atom] = {}

    def precision(self) -> Precision:
        spread = self.spread
        return Precision(expected_factors(self.plan, self.factor, spread.link, spread.precision, self.matrix_axes))

    def normaliser(self, count: Atom | None = None) -> list[Monomial]:
        """(E[log det L] - D log 2 pi) / 2. Where some entries are missing, `count` stands for D."""
        size = (count or constant(self.size),)
        logs = expected_logarithm(self.plan, self.factor, self.spread.link, self.spread.log, self.matrix_axes, size)
        # For a vector the logarithm is log det L. For a scalar it is that of the scale, which is -log L / 2.
        weight = Monomial(0.5 if self.event else -1)
        return [*times([weight], logs), Monomial(-0.5 * math.log(2 * math.pi), size)]

    def parts(self) -> list[Part]:
        """The value first."""
        regressors = self.plan.regressors(self.factor)
        slopes = [Part(-1, self._slope(regressors, name), self._regressor(name)) for name in regressors]
        return [self.value(), self.offset(regressors), *slopes]

    def value(self) -> Part:
        """A Gaussian latent is a regressor of its own residual, with the identity as its slope."""
        variable, name = self.variable, self.variable.name
        if self.plan.is_gaussian(name):
            identity = constant(np.eye(variable.size).reshape(*variable.shape, -1), (*variable.dims, "%0"))
            return Part(1, identity, self._regressor(name))
        if self.plan.is_conjugate(name):
            return Part(1, self._centred(atom(self.plan, lambda scope: scope.moment(name, IDENTITY), [name])))
        return Part(1, self._centred(atom(self.plan, lambda scope: scope.value(name), [name])))

    def offset(self, regressors: Sequence[str]) -> Part:
        """Minus the mean, with every regressor at its origin."""
        if names := conjugate_inputs(self.plan, self.loc):
            # A conjugate variable stands in a mean only as one plain selection.
            offset = selected(self.plan, self.factor, self.loc, names[0], IDENTITY, self.variable.dims)
        else:
            offset = self.of_mean(regressors, lambda mean, origins: mean(origins))
        return Part(-1, self._centred(offset))

    def of_mean(
        self, regressors: Sequence[str], function: Callable[[MeanFunction, Values], Array], axes: tuple[str, ...] = ()
    ) -> Atom:
        """`function(mean, the regressors' origins)`, which has the variable's axes and then `axes`.

        The origin of a discrete variable is its first state.
        """
        dims = (*self.variable.dims, *axes)

        def compute(scope: Scope) -> Tensor:
            origins = {n: np.zeros((), np.int32) if scope.graph[n].states else scope.origin(n) for n in regressors}

            def of_element(run: Run) -> Array:
                return function(lambda values: jnp.broadcast_to(run(**values), self.variable.shape), origins)

            return scope.evaluate(self.loc, dims, compute=of_element, replace=dict.fromkeys(regressors))

        return atom(self.plan, compute, self.loc.inputs.difference(regressors), dims)

    def _slope(self, regressors: Sequence[str], name: str) -> Atom:
        def jacobian(mean: MeanFunction, origins: Values) -> Array:
            slope = jax.jacfwd(lambda x: mean({**origins, name: x}))(origins[name])
            return slope.reshape(*self.variable.shape, -1)

        return self.of_mean(regressors, jacobian, ("%0",))

    def _regressor(self, name: str) -> Atom:
        slots = (Slot(name, "%0"),) if self.plan.is_gaussian(name) else ()
        return Atom(lambda scope: scope.mean(name), frozenset([name]), local=True, axes=("%0",), slots=slots)

    def _centred(self, source: Atom) -> Atom:
        def compute(scope: Scope) -> Tensor:
            return add([source.compute(scope), Tensor(-scope.origin(self.variable.name), self.variable.dims)])

        return replace(source, compute=compute, axes=self.variable.dims)

    def _transposed(self, atoms: Iterable[Atom]) -> tuple[Atom, ...]:
        """The atoms as r' has them. Each is made once, so that `collect` sees which products are alike."""
        return tuple(self._transposes.setdefault(source, source.rename(self.transposed_axes)) for source in atoms)

    def square(self, parts: Sequence[Part]) -> list[Monomial]:
        """E[r r'], from the first part's square to the last part's. L is symmetric, so a cross product counts twice."""
        products = []
        for (i, left), (j, right) in itertools.combinations_with_replacement(enumerate(parts), 2):
            coefficient = left.sign * right.sign * (1 if i == j else 2)
            atoms = left.atoms + self._transposed(right.atoms)
            products.append(Monomial(coefficient, atoms))
            # E[x y'] = E[x] E[y]' + Cov[x, y].
            slots = [slot for source in atoms for slot in source.slots]
            if len(slots) == 2 and self._covary(*slots):
                slopes = [source for source in atoms if not source.slots]
                products.append(Monomial(coefficient, (*slopes, _covariance(*slots))))
        return products

    def _covary(self, a: Slot, b: Slot) -> bool:
        block = self.plan.continuous[current(a.name)]
        return block is self.plan.continuous[current(b.name)] and not block.point

    def uncertainty(self, parts: Sequence[Part]) -> list[Monomial]:
        """What the variances of conjugate Normals, and of a regression's posterior, add to E[r r']."""
        return self.variances() + self.square(self.deviations(parts))

    def variances(self) -> list[Monomial]:
        """What the variances of conjugate Normals add to E[r r']."""
        plan, name, dims = self.plan, self.variable.name, self.variable.dims
        variances = [selected(plan, self.factor, self.loc, n, VARIANCE, dims) for n in conjugate_inputs(plan, self.loc)]
        if plan.is_conjugate(name):
            variances.append(atom(plan, lambda scope: scope.moment(name, VARIANCE), [name], dims))
        return [Monomial(1, (variance,)) for variance in variances]

    def deviations(self, parts: Sequence[Part]) -> list[Part]:
        """How the parts move along each column of the square root of a regression's posterior covariance."""
        plan = self.plan
        uncertain = {name for name in self.factor.scope if plan.is_regression(name) and plan.rule_of[name].posterior}
        return [part._replace(atom=_deviation(part.atom, uncertain)) for part in parts if part.atom.inputs & uncertain]

    def exponent(self, precision: Precision, second_moment: Sequence[Monomial]) -> list[Monomial]:
        """-trace(L E[r r']) / 2. As from `square`, the `second_moment` must begin with the value's own square."""
        weight, matrix = Monomial(-0.5, precision.atoms), precision.matrix
        if matrix is None or matrix.local or not self.variable.is_data:
            return times([weight], second_moment)
        own_square, *others = second_moment
        value, _ = own_square.atoms
        return [Monomial(-0.5, precision.scalars + self._triangles(matrix, value)), *times([weight], others)]

    def _triangles(self, matrix: Atom, value: Atom) -> tuple[Atom, Atom]:
        """The upper triangles of L and of x x', whose inner product is x' L x. That halves the work on the data."""
        (axis,) = self.event
        rows, columns = np.triu_indices(self.size)
        occurrences = np.where(rows == columns, 1, 2)

        def of_matrix(scope: Scope) -> Tensor:
            tensor = matrix(scope)
            rest = [dim for dim in tensor.dims if dim not in self.matrix_axes]
            entries = tensor.array([*rest, *self.matrix_axes])[..., rows, columns]
            return Tensor(entries * occurrences, (*rest, _PAIR))

        def of_value(scope: Scope) -> Tensor:
            tensor = value(scope)
            rest = [dim for dim in tensor.dims if dim != axis]
            x = tensor.array([axis, *rest])
            return Tensor(x[rows] * x[columns], (_PAIR, *rest))

        return replace(matrix, compute=of_matrix, axes=(_PAIR,)), replace(value, compute=of_value, axes=(_PAIR,))


def _covariance(a: Slot, b: Slot) -> Atom:
    names = frozenset([a.name, b.name])
    return Atom(lambda scope: scope.covariance(a.name, b.name), names, local=True, axes=MATRIX, slots=(a, b))


def _deviation(source: Atom, names: Collection[str]) -> Atom:
    """How an atom that is affine in these parameters moves along each column of their covariance's square root."""

    def compute(scope: Scope) -> Tensor:
        params = scope.params
        means = {name: params.values[name] for name in names}
        roots = {name: params.deviations[name] for name in names}

        def at(values: Values) -> Tensor:
            return source.compute(scope.with_params(params._replace(values={**params.values, **values})))

        def along(column: Values) -> Tensor:
            _, change = jax.jvp(at, (means,), (column,))
            return change

        changes = jax.vmap(along, in_axes=-1)(roots)
        return Tensor(changes.data, (_NOISE, *changes.dims))

    return replace(source, compute=compute, axes=(*source.axes, _NOISE))


def _summed(plan: Plan, parts: Sequence[Part]) -> Part:
    """A prior's value and mean as one part. Both are parameters, so they can be subtracted before they are squared."""
    sources = [part.atom for part in parts]

    def compute(scope: Scope) -> Tensor:
        return add(part.atom(scope).scale(part.sign) for part in parts)

    return Part(1, atom(plan, compute, inputs_of(sources), sources[0].axes))
