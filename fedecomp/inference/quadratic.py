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
from jax import lax

from fedecomp.families import IDENTITY, VARIANCE
from fedecomp.graph import Factor, current
from fedecomp.inference.expectations import COLUMN, conjugate_inputs, expected, selected
from fedecomp.inference.monomials import Atom, Density, Monomial, atom, collect, constant, derived, times
from fedecomp.inference.scope import Scope
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Tensor, add, contract, inverse_logdet, materialised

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
        slots = ((name, "%0"),) if self.plan.method(name) == "gaussian" else ()
        return Atom(lambda scope: scope.mean(name), frozenset([name]), True, ("%0",), slots)

    def value(self) -> Monomial:
        variable, name = self.variable, self.variable.name
        if self.plan.method(name) == "gaussian":
            identity = constant(np.eye(variable.size).reshape(*variable.shape, -1), (*variable.dims, "%0"))
            return 1, (identity, self.regressor(name))
        if self.plan.method(name) == "conjugate":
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
            units = [self.plan.unit_of[current(name)] for name, _ in slots]
            if len(units) == 2 and units[0] is units[1] and not units[0].point:
                products.append((coefficient, (*(x for x in atoms if not x.slots), _covariance(slots))))
        return products

    def uncertainty(self, parts: Sequence[Monomial]) -> list[Monomial]:
        """What the variances of conjugate Normals, and of a regression's posterior, add to E[r r']."""
        plan, name, dims = self.plan, self.variable.name, self.variable.dims
        variances = [
            selected(plan, self.factor, self.loc, n, VARIANCE, dims, lambda x: x)
            for n in conjugate_inputs(plan, self.loc)
        ]
        if plan.method(name) == "conjugate":
            variances.append(atom(plan, lambda scope: scope.moment(name, VARIANCE), [name], dims))
        uncertain = {n for n in self.factor.scope if plan.method(n) == "regression" and plan.rule_of[n].posterior}
        deviations = [
            (sign, (_deviation(atoms[0], uncertain), *atoms[1:]))
            for sign, atoms in parts
            if atoms[0].inputs & uncertain
        ]
        return [(1, (variance,)) for variance in variances] + self.square(deviations)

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


def _reciprocal(source: Atom) -> Atom:
    return derived(lambda scope: source(scope).map(jnp.reciprocal), [source], (), frozen=True)


def _covariance(slots: tuple[tuple[str, str], ...]) -> Atom:
    (a, _), (b, _) = slots
    return Atom(lambda scope: scope.covariance(a, b), frozenset([a, b]), True, ("%0", "%1"), slots)


def _deviation(source: Atom, names: set[str]) -> Atom:
    """How an atom that is affine in these parameters moves along each column of their covariance's square root."""

    def compute(scope: Scope) -> Tensor:
        shared = scope.shared

        def at(values: dict[str, Any]) -> Tensor:
            return source.compute(scope.with_shared(shared._replace(values=shared.values | values)))

        means, roots = ({name: field[name] for name in names} for field in (shared.values, shared.deviations))
        moved = jax.vmap(lambda direction: jax.jvp(at, (means,), (direction,))[1], in_axes=-1)(roots)
        return Tensor(moved.data, (_NOISE, *moved.dims))

    return replace(source, compute=compute, axes=(*source.axes, _NOISE))


def gaussian_density(plan: Plan, factor: Factor) -> Density:
    quadratic = Quadratic(plan, factor)
    parts, (precision, logs) = quadratic.parts(), quadratic.of_spread()
    terms = collect(factor, quadratic.packed(precision, quadratic.square(parts) + quadratic.uncertainty(parts)) + logs)
    return Density(factor, terms, terms, tuple(atoms[0] for _, atoms in parts))


def partly_missing_density(plan: Plan, factor: Factor) -> Density:
    """A multivariate Normal with gaps. Inference uses the marginal; the M-step fills the gaps with their posterior."""
    quadratic = Quadratic(plan, factor)
    name, axes, event = factor.variable.name, quadratic.matrix_axes, quadratic.event
    known = atom(plan, lambda scope: scope.chunk.present[name].astype(np.float64), [name], event)
    parts, (precision, logs) = quadratic.parts(), quadratic.of_spread()
    matrix = next(a for a in precision if COLUMN in a.axes)
    scalars = tuple(a for a in precision if a is not matrix)

    def solve(which: int, dims: tuple[str, ...], frozen: bool) -> Atom:
        def compute(scope: Scope) -> Tensor:
            full, gaps = matrix.compute(scope), known.compute(scope).map(lambda x: 1 - x)
            named = list(dict.fromkeys(dim for dim in full.dims + gaps.dims if dim not in axes))
            whole, gap = full.array([*named, *axes]), gaps.array([*named, *axes])
            both = gap * gap.mT
            inverse, logdet = inverse_logdet(whole * both + (1 - gap) * np.eye(quadratic.size))
            gain = (inverse * both) @ whole
            return Tensor(
                [(whole - whole @ gain) * (1 - gap) * (1 - gap.mT), logdet, gain, inverse * both][which],
                (*named, *dims),
            )

        return derived(compute, [matrix, known], dims, frozen)

    count = derived(lambda scope: known(scope).sum(event), [known], ())
    uncertainty = quadratic.uncertainty(parts)
    marginal = times([(-0.5, (solve(0, axes, False), *scalars))], quadratic.square(parts))
    # The gaps' posterior cannot follow an uncertain parameter, so its variance meets the whole precision.
    marginal += times([(-0.5, precision)], uncertainty)
    terms = collect(factor, [*marginal, *quadratic.of_spread([count])[1], (-0.5, (solve(1, (), False),))])

    gain = solve(2, axes, True)

    def filled(source: Atom) -> Atom:
        def compute(scope: Scope) -> Tensor:
            tensors = [gain.compute(scope), source.compute(scope).rename({event[0]: COLUMN})]
            return contract(tensors, {dim for tensor in tensors for dim in tensor.dims} - {COLUMN})

        return derived(compute, [gain, source], source.axes, frozen=True)

    completed = parts + [(-sign, (filled(atoms[0]), *atoms[1:])) for sign, atoms in parts]
    inverses = [_reciprocal(scalar) for scalar in scalars]
    spread = [*quadratic.square(completed), *uncertainty, (1.0, (solve(3, axes, True), *inverses))]
    learning = collect(factor, times([(-0.5, precision)], spread) + logs)
    return Density(factor, terms, learning, tuple(atoms[0] for _, atoms in parts))


def additive_density(plan: Plan, factor: Factor, names: Sequence[str]) -> Density:
    """A mean that is a sum of selections: a regression on the latents' indicators, which are independent under Q."""
    quadratic, graph = Quadratic(plan, factor), plan.graph
    owner = np.repeat(np.arange(len(names)), [graph[name].states for name in names])

    # Row u of `choices` puts one latent in one state, and all the others in their first.
    choices = np.concatenate([np.outer(range(graph[n].states), np.eye(len(names))[i]) for i, n in enumerate(names)])

    def rows(mean: Any, origins: dict[str, Any]) -> Any:
        chosen = dict(zip(names, choices.T.astype(np.int32), strict=True))
        return jax.vmap(mean, out_axes=-1)(chosen) - mean(origins)[..., None]

    def table(scope: Scope, name: str) -> Tensor:
        whole, start = slope(scope), int(np.argmax(owner == names.index(name)))
        return whole.map(lambda x: lax.slice_in_dim(x, start, start + graph[name].states, axis=whole.dims.index("%0")))

    def side_by_side(tensors: Sequence[Tensor]) -> Tensor:
        sizes = {dim: size for tensor in tensors for dim, size in tensor.sizes.items() if dim != "%0"}
        return Tensor(jnp.concatenate([t.expand({"%0": t.sizes["%0"]} | sizes).data for t in tensors]), ("%0", *sizes))

    def indicator(scope: Scope, name: str) -> Tensor:
        return scope.joint([name]).rename({name: "%0"})

    slope = quadratic.of_mean(names, rows, ("%0",))
    means = Atom(
        lambda scope: side_by_side([indicator(scope, name) for name in names]), frozenset(names), True, ("%0",)
    )
    value, offset = quadratic.value(), quadratic.offset(names)
    *products, (_, own) = quadratic.square([value, offset, (-1, (slope, means))])
    products.append((1, (*own, constant(owner[:, None] != owner, ("%0", "%1")))))
    products.append((1, (slope, slope.rename(dict.fromkeys(quadratic.event, COLUMN)), means)))
    precision, logs = quadratic.of_spread()
    terms = collect(factor, quadratic.packed(precision, products) + logs)

    def potential(scope: Scope, name: str) -> Tensor:
        """-|rest - table[state]|^2 / 2, up to a constant.

        Running sums from both ends are shared between the latents.
        """

        def explained(total: Tensor, other: str) -> Tensor:
            part = contract([table(scope, other), indicator(scope, other)], {*factor.variable.dims, *scope.sizes})
            return add([total, part]).map(materialised)

        before, after = add([offset[1][0](scope), value[1][0](scope).scale(-1)]), Tensor(np.zeros((), scope.dtype))
        for other in names[: names.index(name)]:
            before = explained(before, other)
        for other in reversed(names[names.index(name) + 1 :]):
            after = explained(after, other)
        row = table(scope, name).rename({"%0": name})
        common = [row.rename(quadratic.second), *(a(scope) for a in precision), *scope.masks(factor)]
        keep = {name, *scope.sizes}
        return add(
            [contract([*common, add([before, after])], keep).scale(-1), contract([*common, row], keep).scale(-0.5)]
        )

    summands = {name: (lambda scope, name=name: potential(scope, name)) for name in names}
    return Density(factor, terms, terms, (offset[1][0], slope), summands, (offset[1][0], slope, *precision))
