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

from fedecomp.density.monomials import Atom, Density, Monomial, Term, collect, inputs_of, times
from fedecomp.density.quadratic import Part, Quadratic
from fedecomp.density.scope import Scope
from fedecomp.density.whitening import Completion, Weighting, Whitening, at_observed, summed
from fedecomp.graph import current, is_lagged
from fedecomp.plan import BlockPlan, Plan
from fedecomp.tensors import Array, Tensor, add, contract, is_axis, materialised, multiply
from fedecomp.tensors.linear import MATRIX, transposed


def uncentred(scope: Scope, source: Atom) -> Tensor:
    """An atom in float64 and with every origin at zero: subtracting a distant origin would round a small value."""
    origins: dict[str, Array] = {name: np.zeros(x.shape) for name, x in scope.params.locations.items()}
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
    """A variable's rows of a square root of its block's joint covariance, if Q holds one."""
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
        """r + W s, for another residual s of the same latents, with its own W."""
        whitened = other.weighting.whitened
        slopes = {name: add([slope, whitened(other.slopes[name])]) for name, slope in self.slopes.items()}
        return Affine([*self.constants, whitened(add(other.constants))], slopes, self.weighting)

    def mean(self, scope: Scope, instead: Mapping[str, Mean] | None = None) -> Tensor:
        """E[r], with the means of Q or those given `instead`.

        The anchors' part is rounded once and by itself, so that corrections which were solved for from it cancel it.
        """
        given = instead or {}
        means = {name: given.get(name) or _mean(scope, name) for name in self.slopes}
        anchored = [self._times_slope(name, mean.anchor).map(materialised) for name, mean in means.items()]
        residual = add([*self.constants, *anchored]).map(materialised)
        corrections = [self._times_slope(name, mean.correction) for name, mean in means.items() if mean.correction]
        return add([residual, add(corrections)]) if corrections else residual

    def _times_slope(self, name: str, tensor: Tensor) -> Tensor:
        return summed([self.slopes[name], tensor], "%0")

    def square(self, tensor: Tensor) -> Tensor:
        """The weighted square of a residual, entry by entry."""
        return multiply(self.weighting.sides(tensor))

    def variances(self, scope: Scope) -> list[Tensor]:
        """What the covariances of Q's Gaussian blocks add to the expected `square`."""
        by_block: dict[BlockPlan, list[str]] = {}
        for name in self.slopes:
            block = scope.plan.continuous[current(name)]
            if not block.point:
                by_block.setdefault(block, []).append(name)
        return [variance for names in by_block.values() for variance in self._variances_in_block(scope, names)]

    def _variances_in_block(self, scope: Scope, names: Sequence[str]) -> list[Tensor]:
        """|W slopes root|^2 if Q holds a root, and else trace(W slope_a Cov[a, b] slope_b' W') for each pair."""
        roots = {name: root for name in names if (root := _root(scope, name))}
        if roots:
            root = add(self._times_slope(name, roots[name]) for name in names)
            return [self.square(root).sum(["%1"])]
        sides = {name: self.weighting.sides(self.slopes[name]) for name in names}
        return [
            summed([sides[a].left, scope.covariance(a, b), transposed(sides[b].right)], *MATRIX)
            for a, b in itertools.product(names, repeat=2)
        ]


class Residual:
    """One Gaussian factor's residual, and the terms of its density."""

    def __init__(self, whitening: Whitening) -> None:
        self.whitening, self.quadratic, self.factor = whitening, whitening.quadratic, whitening.factor
        self.parts = self.quadratic.parts()
        self.deviations = self.quadratic.deviations(self.parts)

    def _affine(self, scope: Scope, parts: Sequence[Part], weighting: Weighting) -> Affine:
        constants, slopes = [], {}
        for sign, atom, regressor in parts:
            tensor = uncentred(scope, atom).scale(sign)
            if regressor is None:
                constants.append(tensor)
            elif regressor.slots:
                (latent,) = regressor.slots
                slopes[latent.name] = tensor
            else:
                constants.append(summed([tensor, uncentred(scope, regressor)], "%0").map(materialised))
        return Affine(constants, slopes, weighting)

    def forms(self, scope: Scope) -> list[Affine]:
        """The residual; and if a regression's parameters are uncertain, how it moves with them.

        The posterior of a vector's gaps cannot follow those moves, so they meet the whole precision.
        """
        residual = self._affine(scope, self.parts, self.whitening.weighting(scope))
        before = scope.at_old_params()
        if filling := self.whitening.filling(before):
            residual = residual.plus_whitened(self._affine(before, self.parts, filling))
        if not self.deviations:
            return [residual]
        return [residual, self._affine(scope, self.deviations, self.whitening.weighting(scope, marginal=False))]

    def _per_draw(self, tensor: Tensor) -> Tensor:
        return tensor.sum(dim for dim in tensor.dims if is_axis(dim) and dim not in self.factor.batch_dims)

    def _square(self, scope: Scope) -> Tensor:
        """E[r' W'M W r] for each draw."""
        forms = self.forms(scope)
        squares = [form.square(form.mean(scope)) for form in forms]
        variances = [variance for form in forms for variance in form.variances(scope)]
        return add(map(self._per_draw, squares + variances))

    def terms(self) -> tuple[Term, ...]:
        """The whole square is one local atom, which reads the parameters as well as the data."""
        scalars = self.whitening.scalars
        matrices = [atom for atom in self.whitening.precision if atom not in scalars]
        inputs = self.quadratic.loc.inputs | {self.factor.variable.name} | inputs_of(matrices)
        square = Atom(self._square, inputs, local=True, axes=tuple(self.factor.batch_dims))
        exponent = times([Monomial(-0.5, scalars)], [Monomial(1, (square,)), *self.quadratic.variances()])
        return collect(self.factor, exponent + self.whitening.normaliser())


class AdditiveResidual(Residual):
    """For a mean that is a sum of selections by independent latents, without a table over their joint states.

    E|r|^2 = |value - offset - the sum of E[W_i[z_i]]|^2 + the sum of E|W_i[z_i] - E[W_i[z_i]]|^2.
    """

    def __init__(self, whitening: Whitening, expanded: Density) -> None:
        super().__init__(whitening)
        self.names = list(expanded.summands)
        offset, self.slope = expanded.means
        self.parts = [self.quadratic.value(), Part(-1, offset)]

    def _tables(self, scope: Scope) -> dict[str, Tensor]:
        """What each state of each latent adds to the mean."""
        slope, tables, start = uncentred(scope, self.slope), {}, 0
        for name in self.names:
            end = start + scope.graph[name].states
            tables[name] = slope.between("%0", start, end).rename({"%0": name})
            start = end
        return tables

    def _average(self, scope: Scope, name: str, tensor: Tensor) -> Tensor:
        return summed([tensor, scope.joint([name]).astype(np.float64)], name)

    def _square_less(self, scope: Scope, form: Affine, summands: Sequence[Tensor]) -> Tensor:
        """The square of the residual less these summands of the mean."""
        moved = form._replace(constants=[*form.constants, *(summand.scale(-1) for summand in summands)])
        return self._per_draw(form.square(moved.mean(scope)))

    def _square(self, scope: Scope) -> Tensor:
        (form,) = self.forms(scope)
        averages, variances = [], []
        for name, table in self._tables(scope).items():
            average = self._average(scope, name, table)
            squares = form.square(add([table, average.scale(-1)]))
            averages.append(average)
            variances.append(self._average(scope, name, self._per_draw(squares)))
        return add([self._square_less(scope, form, averages), *variances])

    def potential(self, name: str, scope: Scope) -> Tensor:
        """One latent's log potential, up to a constant."""
        (form,) = self.forms(scope)
        tables = self._tables(scope)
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

    quadratic = Quadratic(plan, expanded.factor)
    residual = build(Whitening(quadratic))
    summands = {}
    if isinstance(residual, AdditiveResidual):
        summands = {name: functools.partial(residual.potential, name) for name in residual.names}
    terms = residual.terms()
    learning = build(Completion(quadratic)).terms() if quadratic.event else terms
    return ResidualDensity(
        expanded.factor, terms, learning, expanded.means, summands, residual=residual, expanded=expanded
    )
