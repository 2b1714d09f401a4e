"""A Gaussian factor's density in residual form: subtract the mean from the value first, and square afterwards.

With W'W the precision and r = value - mean, E[r' W'W r] = |W E[r]|^2 + |W root|^2, where root root' = Cov[r]. Both
are sums of squares, so nothing cancels, however far the values lie from zero or from each other. The price is a
residual for every state and element, where the expanded square of `quadratic` needs one matrix product.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedecomp.density.monomials import Atom, Density, Monomial, Term, collect, times
from fedecomp.density.quadratic import Quadratic
from fedecomp.density.scope import Scope
from fedecomp.density.whitening import Completion, Weighting, Whitening, at_observed, summed
from fedecomp.graph import current, is_lagged
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, add, contract, is_axis, materialised, multiply
from fedecomp.tensors.linear import MATRIX, transposed


def uncentred(scope: Scope, source: Atom) -> Tensor:
    """An atom in float64 and with every origin at zero: subtracting a distant origin would round a small value."""
    origins = {name: np.zeros(x.shape) for name, x in scope.params.locations.items()}
    return at_observed(scope, source.compute(scope.with_params(scope.params._replace(locations=origins))))


class Mean(NamedTuple):
    """A Gaussian latent's mean as anchor + correction, which may be more exact than one float can be."""

    anchor: Tensor
    correction: Tensor | None = None


def _mean(scope: Scope, name: str) -> Mean:
    belief = scope.posterior.continuous[current(name)]
    if "anchor" in belief:
        return Mean(scope.step(name, belief["anchor"]), scope.step(name, belief["correction"]))
    return Mean(add([scope.mean(name), Tensor(scope.origin(name).reshape(-1), ("%0",))]))


def _root(scope: Scope, name: str) -> Tensor | None:
    """A variable's rows of a square root of its unit's joint covariance, if Q holds one."""
    belief = scope.posterior.continuous[current(name)]
    if is_lagged(name) and "previous root" in belief:
        return belief["previous root"]
    return scope.step(name, belief["root"]) if "root" in belief else None


class Affine(NamedTuple):
    """r = sum of `constants` + the sum of slope @ x over the Gaussian latents x, each slope along `%0`."""

    constants: list[Tensor]
    slopes: dict[str, Tensor]
    weighting: Weighting

    def plus_whitened(self, other: Affine) -> Affine:
        """r + W s, for another form s of the same latents and its W."""
        whitened = other.weighting.whitened
        slopes = {name: add([slope, whitened(other.slopes[name])]) for name, slope in self.slopes.items()}
        return Affine([*self.constants, whitened(add(other.constants))], slopes, self.weighting)

    def mean(self, scope: Scope, instead: Mapping[str, Mean] | None = None) -> Tensor:
        """E[r], with the means of Q or those given `instead`.

        The anchors' part is rounded once and by itself, so that corrections which were solved for from it cancel it.
        """
        means = [(slope, (instead or {}).get(name) or _mean(scope, name)) for name, slope in self.slopes.items()]
        anchored = [summed([slope, mean.anchor], "%0").map(materialised) for slope, mean in means]
        residual = add([*self.constants, *anchored]).map(materialised)
        corrections = [summed([slope, mean.correction], "%0") for slope, mean in means if mean.correction]
        return add([residual, add(corrections)]) if corrections else residual

    def square(self, tensor: Tensor) -> Tensor:
        """The weighted square of a residual, entry by entry."""
        return multiply(self.weighting.sides(tensor))

    def variances(self, scope: Scope) -> list[Tensor]:
        """What the covariances of Q's Gaussian units add to the expected `square`."""
        units = {name: scope.plan.continuous[current(name)] for name in self.slopes}
        found = []
        for unit in dict.fromkeys(unit for unit in units.values() if not unit.point):
            names = [name for name in units if units[name] is unit]
            roots = {name: root for name in names if (root := _root(scope, name))}
            if roots:
                root = add(summed([self.slopes[name], roots[name]], "%0") for name in names)
                found.append(self.square(root).sum(["%1"]))
                continue
            sides = {name: self.weighting.sides(self.slopes[name]) for name in names}
            for a, b in itertools.product(names, repeat=2):
                found.append(summed([sides[a][0], scope.covariance(a, b), transposed(sides[b][1])], *MATRIX))
        return found


class Residual:
    """One Gaussian factor's residual, and the terms of its density."""

    def __init__(self, whitening: Whitening) -> None:
        self.whitening, self.quadratic, self.factor = whitening, whitening.quadratic, whitening.factor
        self.parts = self.quadratic.parts()
        self.deviations = self.quadratic.deviations(self.parts)

    def _affine(self, scope: Scope, parts: Sequence[Monomial], weighting: Weighting) -> Affine:
        constants, slopes = [], {}
        for sign, (first, *regressors) in parts:
            coefficient = uncentred(scope, first).scale(sign)
            if not regressors:
                constants.append(coefficient)
            elif regressors[0].slots:
                slopes[regressors[0].slots[0][0]] = coefficient
            else:
                constants.append(summed([coefficient, uncentred(scope, regressors[0])], "%0").map(materialised))
        return Affine(constants, slopes, weighting)

    def forms(self, scope: Scope) -> list[Affine]:
        """The residual, and how it moves with a regression's uncertain parameters, which gaps cannot follow."""
        found = [self._affine(scope, self.parts, self.whitening.weighting(scope))]
        before = scope.at_old_params()
        if filling := self.whitening.filling(before):
            found[0] = found[0].plus_whitened(self._affine(before, self.parts, filling))
        if self.deviations:
            found.append(self._affine(scope, self.deviations, self.whitening.weighting(scope, marginal=False)))
        return found

    def _per_draw(self, tensor: Tensor) -> Tensor:
        return tensor.sum(dim for dim in tensor.dims if is_axis(dim) and dim not in self.factor.batch_dims)

    def _square(self, scope: Scope) -> Tensor:
        forms = self.forms(scope)
        squares = [form.square(form.mean(scope)) for form in forms]
        return add(map(self._per_draw, [*squares, *(v for form in forms for v in form.variances(scope))]))

    def terms(self) -> tuple[Term, ...]:
        scalars = self.whitening.scalars
        matrices = (a for a in self.whitening.precision if a not in scalars)
        inputs = self.quadratic.loc.inputs.union([self.factor.variable.name], *(a.inputs for a in matrices))
        square = Atom(self._square, inputs, True, tuple(self.factor.batch_dims))
        squares = times([(-0.5, scalars)], [(1, (square,)), *self.quadratic.variances()])
        return collect(self.factor, squares + self.whitening.normaliser())


class AdditiveResidual(Residual):
    """For a mean that is a sum of selections by independent latents, without a table over their joint states."""

    def __init__(self, whitening: Whitening, expanded: Density) -> None:
        super().__init__(whitening)
        self.names = list(expanded.summands or ())
        offset, self.rows = expanded.means
        self.parts = [self.quadratic.value(), (-1, (offset,))]

    def _tables(self, scope: Scope) -> dict[str, Tensor]:
        """What each state of each latent adds to the mean."""
        rows, ends = uncentred(scope, self.rows), np.cumsum([scope.graph[name].states for name in self.names])
        return {
            name: rows.between("%0", end - scope.graph[name].states, end).rename({"%0": name})
            for name, end in zip(self.names, ends.tolist(), strict=True)
        }

    def _average(self, scope: Scope, name: str, tensor: Tensor) -> Tensor:
        return summed([tensor, scope.joint([name]).astype(np.float64)], name)

    def _square_less(self, scope: Scope, form: Affine, summands: Sequence[Tensor]) -> Tensor:
        moved = form._replace(constants=[*form.constants, *(summand.scale(-1) for summand in summands)])
        return self._per_draw(form.square(moved.mean(scope)))

    def _square(self, scope: Scope) -> Tensor:
        (form,), averages, variances = self.forms(scope), [], []
        for name, table in self._tables(scope).items():
            averages.append(self._average(scope, name, table))
            squares = form.square(add([table, averages[-1].scale(-1)]))
            variances.append(self._average(scope, name, self._per_draw(squares)))
        return add([self._square_less(scope, form, averages), *variances])

    def potential(self, name: str, scope: Scope) -> Tensor:
        """One latent's log potential, up to a constant."""
        (form,), tables = self.forms(scope), self._tables(scope)
        others = [self._average(scope, other, table) for other, table in tables.items() if other != name]
        square = self._square_less(scope, form, [*others, tables[name]])
        tensors = [square, *(scalar(scope) for scalar in self.whitening.scalars), *scope.masks(self.factor)]
        return contract(tensors, {name, *scope.sizes}).scale(-0.5)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualDensity(Density):
    """The same density as `expanded`, in residual form."""

    residual: Residual
    expanded: Density


def residual_density(plan: Plan, expanded: Density) -> ResidualDensity:
    def build(whitening: Whitening) -> Residual:
        return AdditiveResidual(whitening, expanded) if expanded.summands else Residual(whitening)

    quadratic, summands = Quadratic(plan, expanded.factor), None
    residual = build(Whitening(quadratic))
    if isinstance(residual, AdditiveResidual):
        summands = {name: functools.partial(residual.potential, name) for name in residual.names}
    terms = residual.terms()
    learning = build(Completion(quadratic)).terms() if quadratic.event else terms
    return ResidualDensity(
        expanded.factor, terms, learning, expanded.means, summands, residual=residual, expanded=expanded
    )
