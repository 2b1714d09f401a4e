"""The density of a multivariate Normal whose vectors may be partly missing.

Let L be the precision, r = value - mean, and m the missing entries. Given the others, r[m] has the covariance
C = inverse(L[m, m]), padded with zeros. Then, whatever stands in the gaps of r,

    the known entries have the precision   L - L C L,   with log det = log det L - log det L[m, m];
    the expected residual is               r - C L r.

Inference uses the first line, and the M-step the second. In a batch without such gaps C is zero for all samples at
once, so nothing is solved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.monomials import Atom, Density, Monomial, atom, collect, derived, times
from fedecomp.density.quadratic import COLUMN, Quadratic
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, contract, inverse_logdet, sizes_of


def partly_missing_density(plan: Plan, factor: Factor) -> Density:
    """Inference uses the marginal of the known entries; the M-step fills the gaps with their posterior."""
    plan.check_joint_table(factor, "leave out parts of a vector", "Mark such vectors as wholly missing.")
    vector = _GappedVector(plan, factor)
    terms, learning = collect(factor, vector.marginal()), collect(factor, vector.completed())
    return Density(factor, terms, learning, means=tuple(part.atom for part in vector.parts))


class _Gaps(NamedTuple):
    marginal_precision: Tensor  # L - L C L; zero without gaps, where L's own table is used
    log_determinant: Tensor  # log det L[m, m]
    gain: Tensor  # C L
    covariance: Tensor  # C


def _solve(precision: Tensor, known: Tensor, axes: tuple[str, ...]) -> _Gaps:
    """`precision` runs along both `axes`, and `known` along the first if any vector is partly missing."""
    size = precision.sizes[COLUMN]
    if axes[0] not in known.dims:
        zero = Tensor(np.zeros((size, size)), axes)
        return _Gaps(zero, Tensor(np.zeros(())), zero, zero)
    others = tuple(dim for dim in sizes_of([precision, known]) if dim not in axes)
    dims = (*others, *axes)
    whole = precision.array(dims)
    gap = 1 - known.array(dims)
    both_missing = gap * gap.mT
    # With the identity in place of the known entries, all matrices have one size.
    inverse, log_determinant = inverse_logdet(whole * both_missing + (1 - gap) * np.eye(size))
    covariance = inverse * both_missing
    gain = covariance @ whole
    marginal = (whole - whole @ gain) * (1 - gap) * (1 - gap.mT)
    return _Gaps(Tensor(marginal, dims), Tensor(log_determinant, others), Tensor(gain, dims), Tensor(covariance, dims))


class _GappedVector:
    """Only the precision's matrix is solved with. Its scalars multiply the results."""

    def __init__(self, plan: Plan, factor: Factor) -> None:
        self.quadratic, self.name = Quadratic(plan, factor), factor.variable.name
        (self.axis,), self.axes = self.quadratic.event, self.quadratic.matrix_axes
        self.known = atom(plan, self._known, [self.name], [self.axis])
        self.parts, self.precision = self.quadratic.parts(), self.quadratic.precision()
        self.uncertainty = self.quadratic.uncertainty(self.parts)
        self.weight = Monomial(-0.5, self.precision.atoms)

    def marginal(self) -> list[Monomial]:
        """E[log p] of the known entries. One of the first two summands is zero in any batch."""
        quadratic, square = self.quadratic, self.quadratic.square(self.parts)
        is_complete = derived(self._is_complete, [self.known])
        marginal_precision = self._of_gaps(lambda gaps: gaps.marginal_precision, self.axes)
        return [
            *times([Monomial(1, (is_complete,))], quadratic.exponent(self.precision, square)),
            *times([Monomial(-0.5, (marginal_precision, *self.precision.scalars))], square),
            # The gaps' posterior cannot follow an uncertain parameter, so its variance meets the whole precision.
            *times([self.weight], self.uncertainty),
            *quadratic.normaliser(derived(self._count_known, [self.known])),
            Monomial(-0.5, (self._of_gaps(lambda gaps: gaps.log_determinant),)),
        ]

    def completed(self) -> list[Monomial]:
        """E[log p] of the whole vector, with the gaps' posterior held as it is under the old parameters."""
        gain = self._of_gaps(lambda gaps: gaps.gain, self.axes, frozen=True)
        fillings = [part._replace(sign=-part.sign, atom=self._times_gain(gain, part.atom)) for part in self.parts]
        matrix = self._of_gaps(lambda gaps: gaps.covariance, self.axes, frozen=True)
        covariance = Monomial(1, (matrix, *map(_reciprocal, self.precision.scalars)))
        second_moment = [*self.quadratic.square(self.parts + fillings), *self.uncertainty, covariance]
        return times([self.weight], second_moment) + self.quadratic.normaliser()

    def _known(self, scope: Scope) -> Tensor:
        return scope.batch.present[self.name].astype(np.float64)

    def _is_complete(self, scope: Scope) -> Tensor:
        """1 in a batch where no vector is partly missing, and else 0."""
        return Tensor(np.array(self.axis not in self.known(scope).dims, np.float64))

    def _count_known(self, scope: Scope) -> Tensor:
        known = self.known(scope)
        return known.sum([self.axis]) if self.axis in known.dims else known.scale(self.quadratic.size)

    def _of_gaps(self, pick: Callable[[_Gaps], Tensor], axes: tuple[str, ...] = (), frozen: bool = False) -> Atom:
        matrix = self.precision.matrix
        assert matrix is not None

        def compute(scope: Scope) -> Tensor:
            return pick(_solve(matrix.compute(scope), self.known.compute(scope), self.axes))

        return derived(compute, [matrix, self.known], axes, frozen)

    def _times_gain(self, gain: Atom, source: Atom) -> Atom:
        """C L times one part of the residual."""

        def compute(scope: Scope) -> Tensor:
            if self.axis not in scope.batch.present[self.name].dims:
                own = {dim: size for dim, size in source.compute(scope).sizes.items() if dim in source.axes}
                own[self.axis] = self.quadratic.size
                return Tensor(np.zeros(list(own.values())), tuple(own))
            tensors = [gain.compute(scope), source.compute(scope).rename({self.axis: COLUMN})]
            return contract(tensors, set(sizes_of(tensors)) - {COLUMN})

        return derived(compute, [gain, source], source.axes, frozen=True)


def _reciprocal(source: Atom) -> Atom:
    return derived(lambda scope: source(scope).map(jnp.reciprocal), [source], frozen=True)
