"""Exact inference over jointly Gaussian latents by least squares, where the information form would lose its digits.

-2 log q is a sum of squared, whitened residuals. Orthogonal transformations eliminate the levels from the innermost
outward, and a chain from its last step backward, without ever adding a precision to one that is far larger. What
remains is each element given its parents: x = offset + gain parents + root u, with u standard Normal.

The system is solved twice, the second time for the correction that the first solution's residuals call for.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import batch_ones, to_previous_step
from fedecomp.density.residuals import Affine, Mean, Residual, uncentred
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.graph import current, is_lagged
from fedecomp.inference.block import BlockUpdate, Diagnostics, Message
from fedecomp.inference.levels import RIDGE, Level, Levels, Marginal, chain_means, gaussian_messages
from fedecomp.plan import BlockPlan, is_temporal
from fedecomp.tensors import (
    Array,
    Ones,
    Operand,
    Tensor,
    add,
    canonical,
    is_state,
    multiply,
    plate_dim,
    plate_dims,
    sizes_of,
)
from fedecomp.tensors.linear import MATRIX, diagonal, dot, joined, placed, scan, transposed
from fedecomp.tensors.triangular import Rows, eliminate, solve_lower, triangular_root

# Two excerpts of a sample agree on a mean to a share of its deviation, or else to its last few bits.
_MEAN_SHARE = 1e-3


class _Conditional(NamedTuple):
    """x = offset + gain parents + root u. A level's parents are the outer levels end to end, or the step before.

    Attributes:
        gain: None for a level without parents.
        pivots: The precision of each element given the parents and the elements before it.
    """

    offset: Tensor
    gain: Tensor | None
    root: Tensor
    pivots: Tensor


class _Solution(NamedTuple):
    """Q over one level.

    Attributes:
        anchor, correction: The mean is their sum: the first solution, and the second.
        root: Its rows of a square root of the block's joint covariance.
        previous_root: For a chain, the rows of the step before.
        pivots: The precision of each element given its parents and the elements before it.
    """

    anchor: Tensor
    correction: Tensor
    root: Tensor
    previous_root: Tensor | None
    pivots: Tensor
    messages: Sequence[Message]


class _ChainRoots(NamedTuple):
    """The rows of x_t-1 and of x_t in a square root of their joint covariance."""

    previous: Tensor
    own: Tensor


def _stacked(rows: Sequence[Rows]) -> Rows:
    """The sum of several sums of squares."""
    return Rows(joined([row.matrix for row in rows], "%0"), joined([row.target for row in rows], "%0"))


def _rows_between(rows: Rows, start: int, end: int) -> Rows:
    return Rows(rows.matrix.between("%0", start, end), rows.target.between("%0", start, end))


def _time(level: Level) -> str:
    """The dimension that a chain runs along."""
    return plate_dim(level[-1])


def _conditional(rows: Rows) -> _Conditional:
    """From |A parents + T x - b|^2 with a lower triangular T: root = inverse(T), gain = -root A, offset = root b."""
    size, width = (rows.matrix.sizes[axis] for axis in MATRIX)
    lower = rows.matrix.between("%1", width - size, width)
    gain = None
    if width > size:
        gain = solve_lower(lower, rows.matrix.between("%1", 0, width - size)).scale(-1)
    root = solve_lower(lower, Tensor(np.eye(size), MATRIX))
    return _Conditional(solve_lower(lower, rows.target), gain, root, diagonal(lower).map(jnp.square))


def _backward(rows: Rows, time: str, steps: int) -> Rows:
    """Eliminate a chain whose columns are (x_t-1, x_t), and give each step's triangle.

    A triangle's second half is x_t given x_t-1. Its first half is about x_t-1 alone, and passes to the step before.
    """
    size = rows.matrix.sizes["%1"] // 2
    matrix_sizes = {dim: length for dim, length in rows.matrix.sizes.items() if dim != time}
    target_sizes = {dim: length for dim, length in sizes_of(rows).items() if dim not in (time, "%1")}

    def step(later: Rows, arrays: tuple[Array, Array]) -> tuple[Rows, Rows]:
        matrix, target = arrays
        own = Rows(Tensor(matrix, tuple(matrix_sizes)), Tensor(target, tuple(target_sizes)))
        passed = Rows(placed(later.matrix, "%1", size, 2 * size), later.target)
        triangle = eliminate(_stacked([own, passed]), 2 * size).triangle
        earlier = _rows_between(triangle, 0, size)
        earlier_matrix = earlier.matrix.between("%1", 0, size).expand(later.matrix.sizes)
        return Rows(earlier_matrix, earlier.target.expand(later.target.sizes)), triangle

    def zeros(sizes: dict[str, int]) -> Tensor:
        return Tensor(jnp.zeros([size if dim in MATRIX else length for dim, length in sizes.items()]), tuple(sizes))

    matrices = rows.matrix.expand({time: steps} | matrix_sizes).data
    targets = rows.target.expand({time: steps} | target_sizes).data
    _, triangles = lax.scan(step, Rows(zeros(matrix_sizes), zeros(target_sizes)), (matrices, targets), reverse=True)
    return Rows(*(Tensor(tensor.data, (time, *tensor.dims)) for tensor in triangles))


def _chain_roots(conditional: _Conditional, time: str) -> _ChainRoots:
    """With S S' = Cov[x_t-1], the rows are [S, 0] and [gain S, root]. The second, made triangular, is the next S."""
    size = conditional.root.sizes["%0"]

    def spread(earlier: Tensor, gain: Tensor, root: Tensor) -> tuple[Tensor, _ChainRoots]:
        own = joined([dot(gain, earlier), root], "%1")
        triangular = transposed(triangular_root(transposed(own)))
        return triangular, _ChainRoots(placed(earlier, "%1", 0, 2 * size), own)

    assert conditional.gain is not None
    return _ChainRoots(*scan(spread, dict.fromkeys(MATRIX, size), [conditional.gain, conditional.root], time))


class LeastSquares(Levels):
    """The sum of squares of one block. A level's rows have as columns its parents, and then itself.

    Attributes:
        chains: The levels whose steps are joined.
        forms: Each density's residuals, as affine forms in the latents.
        flat: The block has no prior, so that the data may leave it undetermined.
        from_later: By chain, what later steps say about the step before them, as the square root of a precision.
    """

    def __init__(self, scope: Scope, block: BlockPlan, residuals: Sequence[Residual]) -> None:
        super().__init__(scope, block)
        self.chains = {level for level in self.levels if is_temporal(self.graph, self.names(level))}
        self.forms = [(residual, form) for residual in residuals for form in residual.forms(scope)]
        self.flat = all(residual.factor.variable.name not in block.names for residual in residuals)
        self.from_later: dict[Level, Tensor] = {}

    def _outer_size(self, level: Level) -> int:
        return sum(self.sizes[outer] for outer in self.outer(level))

    def _parent_size(self, level: Level) -> int:
        return self.sizes[level] if level in self.chains else self._outer_size(level)

    def _width(self, level: Level) -> int:
        """The number of columns of the level's rows."""
        return self._parent_size(level) + self.sizes[level]

    def _column(self, name: str, level: Level) -> int:
        """Where a latent begins among the columns of a level's rows."""
        own_level, start = self.graph[name].plates, self.starts[current(name)]
        is_parent = own_level != level or (is_lagged(name) and level in self.chains)
        return start + (self._outer_size(own_level) if is_parent else self._parent_size(level))

    def _folded(self, rows: Rows, weights: Sequence[Operand], level: Level) -> Rows:
        """Rows times the square roots of their weights, with all that is summed or averaged over laid along `%0`."""
        roots = [weight.astype(np.float64).map(jnp.sqrt) for weight in weights if isinstance(weight, Tensor)]
        rows = Rows(*(multiply([tensor, *roots]) for tensor in rows))
        kept = {"%1", *self.given, *plate_dims(level)}
        sizes = sizes_of(rows) | {weight.dim: weight.size for weight in weights if isinstance(weight, Ones)}
        summed = {dim: size for dim, size in sizes.items() if dim not in kept}

        def fold(tensor: Tensor) -> Tensor:
            rest = {dim: tensor.sizes[dim] for dim in canonical(tensor.dims) if dim in kept}
            data = tensor.expand(summed | rest).data.reshape(math.prod(summed.values()), *rest.values())
            return Tensor(data, ("%0", *rest))

        return Rows(*map(fold, rows))

    def _rows(
        self, residual: Residual, form: Affine, names: Collection[str], level: Level, anchors: dict[Level, Tensor]
    ) -> Rows:
        """A form as |W slopes (x - anchors) + W r(anchors)|^2 in these latents, whose innermost is on this `level`."""
        scope, factor = self.scope, residual.factor
        columns, at_anchors = [], {}
        for name in names:
            slope = form.weighting.whitened(form.slopes[name]).rename({"%0": "%1"})
            if is_lagged(name):
                slope = multiply([slope, *scope.valid(factor.variable.time)])
            columns.append(placed(slope, "%1", self._column(name, level), self._width(level)))
            anchor = self.cut(anchors[self.graph[name].plates], current(name))
            at_anchors[name] = Mean(scope.step(name, anchor))
        rows = Rows(add(columns), form.weighting.whitened(form.mean(scope, at_anchors)).scale(-1))
        scalars = [uncentred(scope, scalar) for scalar in residual.whitening.scalars]
        states = [dim for dim in sizes_of([*rows, *scalars]) if is_state(dim) and dim not in self.given]
        weights = [*scalars, *scope.masks(factor), *scope.outside(factor.variable.plates, level), *batch_ones(factor)]
        rows = self._folded(rows, [*weights, scope.joint(states)], level)
        if level not in self.chains and any(map(is_lagged, names)):
            rows = Rows(*(to_previous_step(scope, tensor, factor.variable) for tensor in rows))
        return rows

    def _ridge(self, rows: Rows) -> Rows:
        """Keeps what a flat prior leaves undetermined at its anchor."""
        size = rows.matrix.sizes["%1"]
        precisions = rows.matrix.map(jnp.square).sum(["%0"])
        weights = precisions.map(lambda precision: jnp.sqrt(jnp.where(precision > 0, RIDGE * precision, 1)))
        return Rows(multiply([weights, Tensor(np.eye(size), MATRIX)]), Tensor(np.zeros(size), ("%0",)))

    def _eliminate(self, anchors: dict[Level, Tensor]) -> dict[Level, _Conditional]:
        """Each level's distance from its anchor, given its parents' distances."""
        found: dict[Level, list[Rows]] = {level: [] for level in self.levels}
        for residual, form in self.forms:
            if names := [name for name in form.slopes if current(name) in self.starts]:
                level = max((self.graph[name].plates for name in names), key=len)
                found[level].append(self._rows(residual, form, names, level, anchors))
        conditionals = {}
        for level in reversed(self.levels):
            rows, size = _stacked(found[level]), self.sizes[level]
            if self.flat:
                rows = _stacked([rows, self._ridge(rows)])
            if level in self.chains:
                both = _backward(rows, _time(level), self.scope.sizes[_time(level)])
                self.from_later[level] = both.matrix.between("%0", 0, size).between("%1", 0, size)
                triangle = _rows_between(both, size, 2 * size)
            else:
                triangle, rest = eliminate(rows, size)
                if outer := self.outer(level):
                    found[outer[-1]].append(self._passed_up(rest, level, outer[-1]))
            conditionals[level] = _conditional(triangle)
        return conditionals

    def _passed_up(self, rest: Rows, level: Level, parent: Level) -> Rows:
        """An inner level's remaining rows, as rows of the level around it."""
        rows = self._folded(rest, self.scope.outside(level, parent), parent)
        width = self._width(parent)
        return Rows(placed(rows.matrix, "%1", width - rows.matrix.sizes["%1"], width), rows.target)

    def _means(self, conditionals: dict[Level, _Conditional]) -> dict[Level, Tensor]:
        means: dict[Level, Tensor] = {}
        for level in self.levels:
            offset, gain = conditionals[level].offset, conditionals[level].gain
            if gain is None:
                means[level] = offset
            elif level in self.chains:
                means[level] = chain_means(offset, gain, _time(level))
            else:
                parents = joined([means[outer] for outer in self.outer(level)], "%0")
                means[level] = add([offset, dot(gain, parents)])
        return means

    def _origin(self, level: Level) -> Tensor:
        return Tensor(jnp.concatenate([self.scope.origin(name).reshape(-1) for name in self.names(level)]), ("%0",))

    def solve(self, covariances: bool = True) -> BlockUpdate:
        """The beliefs, with what densities in residual form read of them. Without `covariances`, only the means."""
        solutions, beliefs = self._solutions(), {}
        for level, found in solutions.items():
            mean = add([add([found.anchor, self._origin(level).scale(-1)]), found.correction])
            vectors = {"mean": mean}
            if not self.block.point:
                vectors |= {"anchor": found.anchor, "correction": found.correction}
            marginal = None
            if covariances and not self.block.point:
                marginal = self._marginal(level, mean, solutions)
                vectors["root"] = found.root
                if found.previous_root is not None:
                    vectors["previous root"] = found.previous_root
            for name in self.names(level):
                beliefs[name] = {} if marginal is None else self.belief(name, marginal)
                beliefs[name] |= {key: self.cut(tensor, name) for key, tensor in vectors.items()}
        messages = tuple(message for found in solutions.values() for message in found.messages)
        return BlockUpdate(Posterior(beliefs), Diagnostics(messages=messages))

    def _marginal(self, level: Level, mean: Tensor, solutions: dict[Level, _Solution]) -> Marginal:
        """A covariance is the product of two levels' rows of the joint root."""
        found = solutions[level]
        levels = (level, *self.outer(level))
        covariances = {other: dot(found.root, transposed(solutions[other].root)) for other in levels}
        lagged = None if found.previous_root is None else dot(found.root, transposed(found.previous_root))
        return Marginal(mean, covariances, lagged, found.pivots)

    def _solutions(self) -> dict[Level, _Solution]:
        origins = {level: self._origin(level) for level in self.levels}
        distances = self._means(self._eliminate(origins))
        anchors = {level: add([origins[level], distances[level]]) for level in self.levels}
        conditionals = self._eliminate(anchors)
        corrections = self._means(conditionals)

        # Each level has its own columns in the joint root, for its own standard Normals. A chain has twice as many.
        width = sum(self.sizes.values()) + sum(self.sizes[level] for level in self.chains)
        start = 0
        found: dict[Level, _Solution] = {}
        for level in self.levels:
            conditional, previous, messages = conditionals[level], None, []
            if level in self.chains:
                roots = _chain_roots(conditional, _time(level))
                previous = placed(roots.previous, "%1", start, width)
                root = placed(roots.own, "%1", start, width)
                messages = self._messages(level, add([anchors[level], corrections[level]]), roots.own)
                start += 2 * self.sizes[level]
            else:
                root = placed(conditional.root, "%1", start, width)
                if conditional.gain is not None:
                    parents = joined([found[outer].root for outer in self.outer(level)], "%0")
                    root = add([root, dot(conditional.gain, parents)])
                start += self.sizes[level]
            found[level] = _Solution(anchors[level], corrections[level], root, previous, conditional.pivots, messages)
        return found

    def _messages(self, level: Level, mean: Tensor, root: Tensor) -> list[Message]:
        """What passes along a chain: each step's marginal, and the precision that the later steps give it."""
        variable = self.graph[self.names(level)[0]]
        later = self.scope.relation(variable).send(self.from_later[level])
        marginal = gaussian_messages(mean, dot(root, transposed(root)), _MEAN_SHARE)
        _, precision = gaussian_messages(mean, dot(transposed(later), later))
        return [*marginal, precision]
