"""A Gaussian factor's density in residual form: subtract the mean from the value first, and square afterwards.

With W'W the precision and r = value - mean, E[r' W'W r] = |W E[r]|^2 + |W root|^2, where root root' = Cov[r]. Both
are sums of squares, so nothing cancels, however far the values lie from zero or from each other. The price is a
residual for every state and element, where the expanded square of `quadratic` needs one matrix product.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.graph import Factor, current, is_lagged
from fedecomp.inference.expectations import COLUMN, conjugate_inputs
from fedecomp.inference.levels import MATRIX, diagonal, joined, transposed
from fedecomp.inference.monomials import Atom, Density, Monomial, Term, collect, derived, times
from fedecomp.inference.quadratic import Quadratic
from fedecomp.inference.scope import Scope
from fedecomp.inference.triangular import cholesky, solve_lower, triangular_root
from fedecomp.plan import Plan, spread_of
from fedecomp.tensors import Tensor, add, contract, is_axis, is_state, materialised, multiply, sizes_of


def _summed(tensors: Sequence[Tensor], *dims: str) -> Tensor:
    return contract(tensors, set(sizes_of(tensors)).difference(dims))


def _at_observed(scope: Scope, tensor: Tensor) -> Tensor:
    """A table read at the states that the data gives, so that no residual is built for the others."""
    observed = [dim for dim in tensor.dims if is_state(dim) and dim[0] != "~" and not scope.is_hidden(dim)]
    tensor = tensor.astype(np.float64)
    if not observed:
        return tensor
    return contract([tensor, *scope.marginal(observed)], {*tensor.dims, *scope.sizes}.difference(observed))


def uncentred(scope: Scope, source: Atom) -> Tensor:
    """An atom in float64 and with every origin at zero: subtracting a distant origin would round a small value."""
    origins = {name: np.zeros(x.shape) for name, x in scope.shared.typical.items()}
    return _at_observed(scope, source.compute(scope.with_shared(scope.shared._replace(typical=origins))))


class Mean(NamedTuple):
    """A Gaussian latent's mean as anchor + correction, which may be more exact than one float can be."""

    anchor: Tensor
    correction: Tensor | None = None


def _mean(scope: Scope, name: str) -> Mean:
    belief = scope.beliefs.continuous[current(name)]
    if "anchor" in belief:
        return Mean(scope.step(name, belief["anchor"]), scope.step(name, belief["correction"]))
    return Mean(add([scope.mean(name), Tensor(scope.origin(name).reshape(-1), ("%0",))]))


def _root(scope: Scope, name: str) -> Tensor | None:
    """A variable's rows of a square root of its unit's joint covariance, if Q holds one."""
    belief = scope.beliefs.continuous[current(name)]
    if is_lagged(name) and "previous root" in belief:
        return belief["previous root"]
    return scope.step(name, belief["root"]) if "root" in belief else None


class Affine(NamedTuple):
    """r = sum of `constants` + the sum of slope @ x over the Gaussian latents x, each slope along `%0`.

    Attributes:
        whitener: For a vector, W along its axis and COLUMN.
    """

    constants: list[Tensor]
    slopes: dict[str, Tensor]
    whitener: Tensor | None
    event: tuple[str, ...]

    def whitened(self, tensor: Tensor) -> Tensor:
        if self.whitener is None:
            return tensor
        return _summed([self.whitener, tensor.rename({self.event[0]: COLUMN})], COLUMN)

    def mean(self, scope: Scope, instead: Mapping[str, Mean] | None = None) -> Tensor:
        """W E[r], with the means of Q or those given `instead`.

        The anchors' part is rounded once and by itself, so that corrections which were solved for from it cancel it.
        """
        means = [(slope, (instead or {}).get(name) or _mean(scope, name)) for name, slope in self.slopes.items()]
        anchored = [_summed([slope, mean.anchor], "%0").map(materialised) for slope, mean in means]
        residual = add([*self.constants, *anchored]).map(materialised)
        corrections = [_summed([slope, mean.correction], "%0") for slope, mean in means if mean.correction]
        return self.whitened(add([residual, add(corrections)]) if corrections else residual)

    def variances(self, scope: Scope) -> list[Tensor]:
        """Summands of the variance of each entry of W r."""
        units = {name: scope.plan.unit_of[current(name)] for name in self.slopes}
        found = []
        for unit in dict.fromkeys(unit for unit in units.values() if not unit.point):
            names = [name for name in units if units[name] is unit]
            roots = {name: root for name in names if (root := _root(scope, name))}
            if roots:
                root = add(_summed([self.slopes[name], roots[name]], "%0") for name in names)
                found.append(self.whitened(root).map(jnp.square).sum(["%1"]))
                continue
            for a, b in itertools.product(names, repeat=2):
                left, right = self.whitened(self.slopes[a]), transposed(self.whitened(self.slopes[b]))
                found.append(_summed([left, scope.covariance(a, b), right], *MATRIX))
        return found


class Residual:
    """One Gaussian factor as whitened residuals.

    Attributes:
        scalars: The atoms whose product multiplies W'W to give the precision. For a scalar Normal, W is 1.
        expected_matrix: E[precision] of a vector whose spread is itself uncertain. Any other is factorised as given,
            which keeps the digits of a nearly singular one.
    """

    def __init__(self, plan: Plan, factor: Factor) -> None:
        self.plan, self.factor, self.quadratic = plan, factor, Quadratic(plan, factor)
        self.event, self.spread = self.quadratic.event, spread_of(factor)[0]
        self.parts = self.quadratic.parts()
        self.deviations = self.quadratic.deviations(self.parts)
        self.precision = self.quadratic.of_spread()[0]
        uncertain = any(
            name not in plan.rule_of or plan.rule_of[name].posterior for name in conjugate_inputs(plan, self.spread)
        )
        self.expected_matrix = next((a for a in self.precision if COLUMN in a.axes), None) if uncertain else None
        whole = bool(self.event) and not uncertain
        self.scalars = () if whole else tuple(a for a in self.precision if a is not self.expected_matrix)

    def _known(self, scope: Scope) -> Tensor | None:
        """Which entries of a vector are known, if some may be missing without the others."""
        present = scope.chunk.present.get(self.factor.variable.name)
        if present is None or self.event[0] not in present.dims:
            return None
        return present.astype(np.float64).rename({self.event[0]: "%1"})

    def _covariance_root(self, scope: Scope) -> Tensor:
        """V with V'V = the covariance, apart from `scalars`."""
        axes, kind = self.quadratic.matrix_axes, next(name for name in self.factor.arguments if name != "loc")
        if self.expected_matrix is None:
            matrix = scope.evaluate(self.spread, (*self.factor.batch_dims, *axes), self.factor.batch_dims)
        else:
            matrix, kind = self.expected_matrix.compute(scope), "precision_matrix"
        matrix = _at_observed(scope, matrix).rename(dict(zip(axes, MATRIX, strict=True)))
        if kind == "scale_tril":
            return transposed(matrix)
        if kind == "covariance_matrix":
            return cholesky(matrix)
        return solve_lower(transposed(cholesky(matrix)), Tensor(np.eye(self.quadratic.size), MATRIX))

    def _triangle(self, scope: Scope, known: Tensor | None) -> Tensor:
        """The triangular T with T'T = the covariance of the known entries, and the identity at the gaps."""
        root = self._covariance_root(scope)
        if known is not None:
            gaps = multiply([known.map(lambda x: 1 - x), Tensor(np.eye(self.quadratic.size), MATRIX)])
            root = joined([multiply([root, known]), gaps], "%0")
        return triangular_root(root)

    def whitener(self, scope: Scope, marginal: bool = True) -> Tensor | None:
        """W for the `marginal` of the known entries, or for the whole vector."""
        if not self.event:
            return None
        known = self._known(scope) if marginal else None
        inverse = solve_lower(self._triangle(scope, known), Tensor(np.eye(self.quadratic.size), MATRIX))
        whitener = transposed(inverse) if known is None else multiply([transposed(inverse), known])
        return whitener.rename(dict(zip(MATRIX, self.quadratic.matrix_axes, strict=True)))

    def _affine(self, scope: Scope, parts: Sequence[Monomial], whitener: Tensor | None) -> Affine:
        constants, slopes = [], {}
        for sign, (first, *regressors) in parts:
            coefficient = uncentred(scope, first).scale(sign)
            if not regressors:
                constants.append(coefficient)
            elif regressors[0].slots:
                slopes[regressors[0].slots[0][0]] = coefficient
            else:
                constants.append(_summed([coefficient, uncentred(scope, regressors[0])], "%0").map(materialised))
        return Affine(constants, slopes, whitener, self.event)

    def forms(self, scope: Scope) -> list[Affine]:
        """The residual, and how it moves with a regression's uncertain parameters, which gaps cannot follow."""
        found = [self._affine(scope, self.parts, self.whitener(scope))]
        if self.deviations:
            found.append(self._affine(scope, self.deviations, self.whitener(scope, marginal=False)))
        return found

    def per_draw(self, tensor: Tensor) -> Tensor:
        return tensor.sum(dim for dim in tensor.dims if is_axis(dim) and dim not in self.factor.batch_dims)

    def _square(self, scope: Scope) -> Tensor:
        forms = self.forms(scope)
        squares = [form.mean(scope).map(jnp.square) for form in forms]
        return add(map(self.per_draw, [*squares, *(v for form in forms for v in form.variances(scope))]))

    def _count(self, scope: Scope) -> Tensor:
        known = self._known(scope)
        return Tensor(np.float64(self.quadratic.size)) if known is None else known.sum(["%1"])

    def _log_determinant(self, scope: Scope) -> Tensor:
        """log det W, less the part that `expected_matrix` has an expected logarithm for."""

        def of(known: Tensor | None) -> Tensor:
            return diagonal(self._triangle(scope, known)).map(jnp.log).sum(["%0"]).scale(-1)

        marginal = of(self._known(scope))
        return marginal if self.expected_matrix is None else add([marginal, of(None).scale(-1)])

    def normaliser(self) -> list[Monomial]:
        """(E[log det precision] - the number of known entries * log 2 pi) / 2."""
        if not self.event:
            return self.quadratic.of_spread()[1]
        count, batch = Atom(self._count, local=True), self.factor.batch_dims
        log_determinant = (1, (derived(self._log_determinant, self.precision, batch),))
        if self.expected_matrix is None:
            return [log_determinant, (-0.5 * math.log(2 * math.pi), (count,))]
        return [log_determinant, *self.quadratic.of_spread([count])[1]]

    def inputs(self) -> frozenset[str]:
        """What the whitened residual reads."""
        sources = [*(a for _, atoms in self.parts for a in atoms), *self.precision]
        return frozenset().union(*(source.inputs for source in sources if source not in self.scalars))

    def terms(self) -> tuple[Term, ...]:
        square = Atom(self._square, self.inputs(), True, tuple(self.factor.batch_dims))
        squares = times([(-0.5, self.scalars)], [(1, (square,)), *self.quadratic.variances()])
        return collect(self.factor, squares + self.normaliser())


class AdditiveResidual(Residual):
    """For a mean that is a sum of selections by independent latents, without a table over their joint states."""

    def __init__(self, plan: Plan, expanded: Density) -> None:
        super().__init__(plan, expanded.factor)
        self.names = list(expanded.summands or ())
        offset, self.rows = expanded.means
        self.parts = [self.quadratic.value(), (-1, (offset,))]

    def inputs(self) -> frozenset[str]:
        return super().inputs().union(self.names)

    def _tables(self, scope: Scope) -> dict[str, Tensor]:
        """What each state of each latent adds to the mean."""
        rows, ends = uncentred(scope, self.rows), np.cumsum([scope.graph[name].states for name in self.names])
        return {
            name: rows.between("%0", end - scope.graph[name].states, end).rename({"%0": name})
            for name, end in zip(self.names, ends.tolist(), strict=True)
        }

    def _average(self, scope: Scope, name: str, tensor: Tensor) -> Tensor:
        return _summed([tensor, scope.joint([name]).astype(np.float64)], name)

    def _square_less(self, scope: Scope, form: Affine, summands: Sequence[Tensor]) -> Tensor:
        moved = form._replace(constants=[*form.constants, *(summand.scale(-1) for summand in summands)])
        return self.per_draw(moved.mean(scope).map(jnp.square))

    def _square(self, scope: Scope) -> Tensor:
        (form,), averages, variances = self.forms(scope), [], []
        for name, table in self._tables(scope).items():
            averages.append(self._average(scope, name, table))
            squares = form.whitened(add([table, averages[-1].scale(-1)])).map(jnp.square)
            variances.append(self._average(scope, name, self.per_draw(squares)))
        return add([self._square_less(scope, form, averages), *variances])

    def potential(self, name: str, scope: Scope) -> Tensor:
        """One latent's log potential, up to a constant."""
        (form,), tables = self.forms(scope), self._tables(scope)
        others = [self._average(scope, other, table) for other, table in tables.items() if other != name]
        square = self._square_less(scope, form, [*others, tables[name]])
        tensors = [square, *(scalar(scope) for scalar in self.scalars), *scope.masks(self.factor)]
        return contract(tensors, {name, *scope.sizes}).scale(-0.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualDensity(Density):
    """Its `terms` are in residual form. Its `learning` terms, and so its sufficient statistics, are `expanded`'s."""

    residual: Residual
    expanded: Density


def residual_density(plan: Plan, expanded: Density) -> ResidualDensity:
    factor, summands = expanded.factor, None
    residual = AdditiveResidual(plan, expanded) if expanded.summands else Residual(plan, factor)
    if isinstance(residual, AdditiveResidual):
        summands = {name: functools.partial(residual.potential, name) for name in residual.names}
    terms = residual.terms()
    return ResidualDensity(
        factor, terms, expanded.learning, expanded.means, summands, residual=residual, expanded=expanded
    )
