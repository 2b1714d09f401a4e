"""The density of a multivariate Normal whose vectors may be partly missing."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from fedecomp.graph import Factor
from fedecomp.inference.expectations import COLUMN
from fedecomp.inference.monomials import Atom, Density, atom, collect, derived, times
from fedecomp.inference.quadratic import Quadratic
from fedecomp.inference.scope import Scope
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, contract, inverse_logdet


def _reciprocal(source: Atom) -> Atom:
    return derived(lambda scope: source(scope).map(jnp.reciprocal), [source], (), frozen=True)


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
