"""How a residual r meets its Gaussian's precision.

    E[log p] = normaliser - scalars * E[(W r)' M (W r)] / 2

Inference puts the precision into the *whitener* W, a triangular factor that keeps its digits. The M-step needs a
density that is linear in the precision, and puts it into the *metric* M. For a scalar Normal, both are 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density.expectations import conjugate_inputs
from fedecomp.density.monomials import Atom, Monomial, derived
from fedecomp.density.quadratic import COLUMN, Quadratic
from fedecomp.density.scope import Scope
from fedecomp.tensors import Tensor, add, contract, is_node, is_state, multiply, sizes_of
from fedecomp.tensors.linear import MATRIX, diagonal, dot, joined, transposed
from fedecomp.tensors.triangular import cholesky, solve_lower, triangular_root


def summed(tensors: Sequence[Tensor], *dims: str) -> Tensor:
    """The product of the tensors, summed over these dimensions alone."""
    return contract(tensors, set(sizes_of(tensors)).difference(dims))


def at_observed(scope: Scope, tensor: Tensor) -> Tensor:
    """A table in float64, read at the states that the data gives, so that no residual is built for the others."""
    observed = [dim for dim in tensor.dims if is_state(dim) and not is_node(dim) and not scope.is_hidden(dim)]
    tensor = tensor.astype(np.float64)
    if not observed:
        return tensor
    return contract([tensor, *scope.marginal(observed)], {*tensor.dims, *scope.sizes}.difference(observed))


class Sides(NamedTuple):
    """W x and M W x, whose inner product is the weighted square of x."""

    left: Tensor
    right: Tensor


class Weighting(NamedTuple):
    """W and M along a vector's `event` axis and COLUMN. None is the identity."""

    event: tuple[str, ...] = ()
    whitener: Tensor | None = None
    metric: Tensor | None = None

    def _times(self, matrix: Tensor | None, tensor: Tensor) -> Tensor:
        return tensor if matrix is None else summed([matrix, tensor.rename({self.event[0]: COLUMN})], COLUMN)

    def whitened(self, tensor: Tensor) -> Tensor:
        return self._times(self.whitener, tensor)

    def sides(self, tensor: Tensor) -> Sides:
        whitened = self.whitened(tensor)
        return Sides(whitened, self._times(self.metric, whitened))


class Whitening:
    """For inference: M is the identity, and W'W the precision of a vector's known entries.

    Attributes:
        expected_matrix: E[precision] of a vector whose spread is itself uncertain. Any other is factorised as given,
            which keeps the digits of a nearly singular one.
        scalars: The atoms of the precision that are left out of W. For a scalar Normal that is all of them.
    """

    def __init__(self, quadratic: Quadratic) -> None:
        self.quadratic, self.factor, self.event = quadratic, quadratic.factor, quadratic.event
        self.spread, self.identity = quadratic.spread, Tensor(np.eye(quadratic.size), MATRIX)
        precision = quadratic.precision()
        self.precision = precision.atoms
        self.expected_matrix: Atom | None = None
        self.scalars: tuple[Atom, ...] = ()
        if not self.event or self._by_moments():
            self.expected_matrix, self.scalars = precision.matrix, precision.scalars

    def _by_moments(self) -> bool:
        """Whether the spread has to be read through its moments, since it is local or has a posterior."""
        plan = self.quadratic.plan
        names = conjugate_inputs(plan, self.spread.link)
        return any(name not in plan.rule_of or plan.rule_of[name].posterior for name in names)

    def _on_event(self, matrix: Tensor) -> Tensor:
        return matrix.rename(dict(zip(MATRIX, self.quadratic.matrix_axes, strict=True)))

    def _known(self, scope: Scope) -> Tensor | None:
        """Along `%1`, which entries of a vector are known, if some may be missing without the others."""
        present = scope.batch.present.get(self.factor.variable.name)
        if present is None or self.event[0] not in present.dims:
            return None
        return present.astype(np.float64).rename({self.event[0]: "%1"})

    @property
    def _kind(self) -> str:
        """What `_matrix` is, by the name of NumPyro's argument."""
        return self.spread.argument if self.expected_matrix is None else "precision_matrix"

    def _matrix(self, scope: Scope) -> Tensor:
        """The spread apart from `scalars`, along `%0, %1`."""
        axes, batch = self.quadratic.matrix_axes, self.factor.batch_dims
        if self.expected_matrix is None:
            matrix = scope.evaluate(self.spread.link, (*batch, *axes), batch)
        else:
            matrix = self.expected_matrix.compute(scope)
        return at_observed(scope, matrix).rename(dict(zip(axes, MATRIX, strict=True)))

    def _covariance_root(self, scope: Scope) -> Tensor:
        """V with V'V = the covariance."""
        matrix = self._matrix(scope)
        if self._kind == "scale_tril":
            return transposed(matrix)
        if self._kind == "covariance_matrix":
            return cholesky(matrix)
        return solve_lower(transposed(cholesky(matrix)), self.identity)

    def _full_whitener(self, scope: Scope) -> Tensor:
        """A triangular W for the whole vector."""
        if self._kind == "precision_matrix":
            return cholesky(self._matrix(scope))
        return solve_lower(transposed(self._covariance_root(scope)), self.identity)

    def _triangle(self, scope: Scope, known: Tensor) -> Tensor:
        """The triangular T with T'T = the covariance of the known entries, and the identity at the gaps."""
        of_known = multiply([self._covariance_root(scope), known])
        of_gaps = multiply([self.identity, known.map(lambda x: 1 - x)])
        return triangular_root(joined([of_known, of_gaps], "%0"))

    def _whitener(self, scope: Scope, known: Tensor | None) -> Tensor:
        if known is None:
            return self._full_whitener(scope)
        return multiply([transposed(solve_lower(self._triangle(scope, known), self.identity)), known])

    def weighting(self, scope: Scope, marginal: bool = True) -> Weighting:
        """For the `marginal` of the known entries, or for the whole vector."""
        if not self.event:
            return Weighting()
        known = self._known(scope) if marginal else None
        return Weighting(self.event, whitener=self._on_event(self._whitener(scope, known)))

    def filling(self, before: Scope) -> Weighting | None:
        """The map from a residual under the old parameters to what filling its gaps adds, if they are filled."""
        return None

    def _count(self, scope: Scope) -> Tensor:
        known = self._known(scope)
        return Tensor(np.array(self.quadratic.size, np.float64)) if known is None else known.sum(["%1"])

    def _log_determinant(self, scope: Scope) -> Tensor:
        """log det W, less the part that `expected_matrix` has an expected logarithm for."""

        def of(triangle: Tensor) -> Tensor:
            return diagonal(triangle).map(jnp.abs).map(jnp.log).sum(["%0"])

        known = self._known(scope)
        if known is None:
            log_determinant = of(self._full_whitener(scope))
        else:
            log_determinant = of(self._triangle(scope, known)).scale(-1)
        if self.expected_matrix is None:
            return log_determinant
        return add([log_determinant, of(self._full_whitener(scope)).scale(-1)])

    def normaliser(self) -> list[Monomial]:
        """(E[log det precision] - the number of known entries * log 2 pi) / 2."""
        if not self.event:
            return self.quadratic.normaliser()
        count = Atom(self._count, local=True)
        log_determinant = Monomial(1, (derived(self._log_determinant, self.precision, self.factor.batch_dims),))
        if self.expected_matrix is None:
            return [log_determinant, Monomial(-0.5 * math.log(2 * math.pi), (count,))]
        return [log_determinant, *self.quadratic.normaliser(count)]


class _Regression(NamedTuple):
    """Of a whole vector on its known entries: S P, and S."""

    gain: Tensor
    covariance: Tensor


class Completion(Whitening):
    """For the M-step of a vector, which must be linear in the precision: M is the precision matrix.

    With S the covariance and P the precision of the known entries, both under the old parameters, the old residual
    r has the expectation S P r, and its gaps have the covariance S - S P S.
    """

    def _by_moments(self) -> bool:
        return True

    def _regression(self, scope: Scope, known: Tensor) -> _Regression:
        root, whitener = self._covariance_root(scope), self._whitener(scope, known)
        covariance = dot(transposed(root), root)
        return _Regression(dot(dot(covariance, transposed(whitener)), whitener), covariance)

    def weighting(self, scope: Scope, marginal: bool = True) -> Weighting:
        assert self.expected_matrix is not None
        return Weighting(self.event, metric=at_observed(scope, self.expected_matrix.compute(scope)))

    def filling(self, before: Scope) -> Weighting | None:
        if (known := self._known(before)) is None:
            return None
        added = add([self._regression(before, known).gain, self.identity.scale(-1)])
        return Weighting(self.event, whitener=self._on_event(added))

    def _gap_covariance(self, scope: Scope) -> Tensor:
        if (known := self._known(scope)) is None:
            return Tensor(np.zeros(()))
        gain, covariance = self._regression(scope, known)
        unexplained = self._on_event(add([covariance, dot(gain, covariance).scale(-1)]))
        return multiply([unexplained, *(scalar.compute(scope).map(jnp.reciprocal) for scalar in self.scalars)])

    def normaliser(self) -> list[Monomial]:
        gaps = derived(self._gap_covariance, self.precision, self.quadratic.matrix_axes, frozen=True)
        return [*self.quadratic.normaliser(), Monomial(-0.5, (*self.precision, gaps))]
