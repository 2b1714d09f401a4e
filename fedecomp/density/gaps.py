"""The density of a multivariate Normal whose vectors may be partly missing.

Let L be the precision, r = value - mean, and m the missing entries. Given the others, r[m] has the covariance
C = inverse(L[m, m]), padded with zeros. Then, whatever stands in the gaps of r,

    the known entries have the precision   L - L C L,   with log det = log det L - log det L[m, m];
    the expected residual is               r - C L r.

Inference uses the first line, and the M-step the second. In a chunk without such gaps C is zero for all samples at
once, so nothing is solved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.expectations import COLUMN
from fedecomp.density.monomials import Atom, Density, atom, collect, derived, times
from fedecomp.density.quadratic import Quadratic
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, contract, inverse_logdet, sizes_of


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
    named = tuple(dim for dim in sizes_of([precision, known]) if dim not in axes)
    whole = precision.array([*named, *axes])
    gap = 1 - known.array([*named, *axes])
    both = gap * gap.mT
    inverse, log_determinant = inverse_logdet(whole * both + (1 - gap) * np.eye(size))
    covariance = inverse * both
    gain = covariance @ whole
    marginal = (whole - whole @ gain) * (1 - gap) * (1 - gap.mT)
    dims = (*named, *axes)
    return _Gaps(Tensor(marginal, dims), Tensor(log_determinant, named), Tensor(gain, dims), Tensor(covariance, dims))


def _reciprocal(source: Atom) -> Atom:
    return derived(lambda scope: source(scope).map(jnp.reciprocal), [source], (), frozen=True)


def partly_missing_density(plan: Plan, factor: Factor) -> Density:
    """Inference uses the marginal of the known entries; the M-step fills the gaps with their posterior."""
    plan.check_joint_table(factor, "leave out parts of a vector", "Mark such vectors as wholly missing.")
    quadratic = Quadratic(plan, factor)
    name, axes, event = factor.variable.name, quadratic.matrix_axes, quadratic.event
    known = atom(plan, lambda scope: scope.batch.present[name].astype(np.float64), [name], event)
    parts, (precision, logs) = quadratic.parts(), quadratic.of_spread()
    matrix = next(a for a in precision if COLUMN in a.axes)
    scalars = tuple(a for a in precision if a is not matrix)

    def of_gaps(pick: Callable[[_Gaps], Tensor], dims: tuple[str, ...], frozen: bool = False) -> Atom:
        def compute(scope: Scope) -> Tensor:
            return pick(_solve(matrix.compute(scope), known.compute(scope), axes))

        return derived(compute, [matrix, known], dims, frozen)

    def count_known(scope: Scope) -> Tensor:
        mask = known(scope)
        return mask.sum(event) if event[0] in mask.dims else mask.scale(quadratic.size)

    uncertainty = quadratic.uncertainty(parts)
    marginal_precision = of_gaps(lambda gaps: gaps.marginal_precision, axes)
    is_complete = derived(lambda scope: Tensor(np.float64(event[0] not in known(scope).dims)), [known], ())
    marginal = times([(1, (is_complete,))], quadratic.packed(precision, quadratic.square(parts)))
    marginal += times([(-0.5, (marginal_precision, *scalars))], quadratic.square(parts))
    # The gaps' posterior cannot follow an uncertain parameter, so its variance meets the whole precision.
    marginal += times([(-0.5, precision)], uncertainty)
    marginal += quadratic.of_spread([derived(count_known, [known], ())])[1]
    marginal.append((-0.5, (of_gaps(lambda gaps: gaps.log_determinant, ()),)))

    gain = of_gaps(lambda gaps: gaps.gain, axes, frozen=True)

    def filled(source: Atom) -> Atom:
        """C L times one part of the residual."""

        def compute(scope: Scope) -> Tensor:
            if event[0] not in scope.batch.present[name].dims:
                own = {dim: size for dim, size in source.compute(scope).sizes.items() if dim in source.axes}
                own[event[0]] = quadratic.size
                return Tensor(np.zeros(list(own.values())), tuple(own))
            tensors = [gain.compute(scope), source.compute(scope).rename({event[0]: COLUMN})]
            return contract(tensors, set(sizes_of(tensors)) - {COLUMN})

        return derived(compute, [gain, source], source.axes, frozen=True)

    completed = parts + [(-sign, (filled(atoms[0]), *atoms[1:])) for sign, atoms in parts]
    covariance = (of_gaps(lambda gaps: gaps.covariance, axes, frozen=True), *map(_reciprocal, scalars))
    spread = [*quadratic.square(completed), *uncertainty, (1.0, covariance)]
    learning = times([(-0.5, precision)], spread) + logs
    return Density(factor, collect(factor, marginal), collect(factor, learning), tuple(atoms[0] for _, atoms in parts))
