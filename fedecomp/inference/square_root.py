"""Exact inference over jointly Gaussian latents by least squares, where the information form would lose its digits.

-2 log q is a sum of squared, whitened residuals. Orthogonal transformations eliminate the levels from the innermost
outward, and a chain from its last step backward, without ever adding a precision to one that is far larger. What
remains is each element given its parents: x = offset + gain parents + root u, with u standard Normal.

The system is solved twice, the second time for the correction that the first solution's residuals call for.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import batch_ones, to_previous_step
from fedecomp.density.residuals import Affine, Mean, Residual, uncentred
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.graph import current, is_lagged
from fedecomp.inference.block import Diagnostics, Message, Update
from fedecomp.inference.levels import RIDGE, Level, Levels, Marginal, chain_means, gaussian_messages
from fedecomp.plan import BlockPlan, is_temporal
from fedecomp.tensors import Ones, Operand, Tensor, add, canonical, is_state, multiply, plate_dims, sizes_of
from fedecomp.tensors.linear import MATRIX, diagonal, dot, joined, placed, scan, transposed
from fedecomp.tensors.triangular import Rows, eliminate, solve_lower, triangular_root

# Two excerpts of a sample agree on a mean to a share of its deviation, or else to its last few bits.
_MEAN_SHARE = 1e-3


class Conditional(NamedTuple):
    """A level given its parents, which are the outer levels end to end, or the step before."""

    offset: Tensor
    gain: Tensor | None
    root: Tensor
    pivots: Tensor


class Solution(NamedTuple):
    """Q over one level.

    Attributes:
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


def _stacked(rows: Sequence[Rows]) -> Rows:
    return Rows(joined([row.matrix for row in rows], "%0"), joined([row.target for row in rows], "%0"))


def _conditional(rows: Rows) -> Conditional:
    """From rows that are lower triangular in their last columns."""
    size, width = (rows.matrix.sizes[axis] for axis in MATRIX)
    lower = rows.matrix.between("%1", width - size, width)
    gain = solve_lower(lower, rows.matrix.between("%1", 0, width - size)).scale(-1) if width > size else None
    root = solve_lower(lower, Tensor(np.eye(size), MATRIX))
    return Conditional(solve_lower(lower, rows.target), gain, root, diagonal(lower).map(jnp.square))


def _backward(rows: Rows, time: str, steps: int) -> Rows:
    """Eliminate a chain whose columns are (x_t-1, x_t). The first half of each step's triangle is about x_t-1."""
    size = rows.matrix.sizes["%1"] // 2
    shapes = rows.matrix.sizes, sizes_of(rows)
    matrix_shape, target_shape = ({d: n for d, n in shape.items() if d != time} for shape in shapes)
    del target_shape["%1"]

    def step(later: Rows, arrays: tuple[Any, Any]) -> tuple[Rows, Rows]:
        own = Rows(Tensor(arrays[0], tuple(matrix_shape)), Tensor(arrays[1], tuple(target_shape)))
        passed = Rows(placed(later.matrix, "%1", size, 2 * size), later.target)
        triangle = eliminate(_stacked([own, passed]), 2 * size)[0]
        matrix, target = (tensor.between("%0", 0, size) for tensor in triangle)
        return Rows(
            matrix.between("%1", 0, size).expand(later.matrix.sizes), target.expand(later.target.sizes)
        ), triangle

    def zeros(shape: dict[str, int]) -> Tensor:
        return Tensor(jnp.zeros([size if dim in MATRIX else n for dim, n in shape.items()]), tuple(shape))

    arrays = (
        rows.matrix.expand({time: steps} | matrix_shape).data,
        rows.target.expand({time: steps} | target_shape).data,
    )
    triangles = lax.scan(step, Rows(zeros(matrix_shape), zeros(target_shape)), arrays, reverse=True)[1]
    return Rows(*(Tensor(tensor.data, (time, *tensor.dims)) for tensor in triangles))


def _chain_roots(conditional: Conditional, time: str) -> tuple[Tensor, Tensor]:
    """A root of the covariance of (x_t-1, x_t): the rows [S, 0] and [gain S, root], with S S' = Cov x_t-1."""
    size = conditional.root.sizes["%0"]

    def spread(earlier: Tensor, gain: Tensor, root: Tensor) -> Any:
        joint = joined([dot(gain, earlier), root], "%1")
        return transposed(triangular_root(transposed(joint))), (placed(earlier, "%1", 0, 2 * size), joint)

    assert conditional.gain is not None
    previous, own = scan(spread, dict.fromkeys(MATRIX, size), [conditional.gain, conditional.root], time)
    return previous, own


class LeastSquares(Levels):
    """A level's rows have as columns its parents, and then itself."""

    def __init__(self, scope: Scope, block: BlockPlan, residuals: Sequence[Residual]) -> None:
        super().__init__(scope, block)
        self.chains = {level for level in self.levels if is_temporal(self.graph, self.names(level))}
        self.forms = [(residual, form) for residual in residuals for form in residual.forms(scope)]
        self.flat = all(residual.factor.variable.name not in block.names for residual in residuals)
        # What each chain's later steps say about the step before them, as the square root of a precision.
        self.from_later: dict[Level, Tensor] = {}

    def _parents(self, level: Level) -> int:
        return self.sizes[level] if level in self.chains else sum(self.sizes[outer] for outer in self.outer(level))

    def _column(self, name: str, level: Level) -> int:
        own = self.graph[name].plates
        if own == level and not (is_lagged(name) and level in self.chains):
            return self._parents(level) + self.starts[current(name)]
        return sum(self.sizes[outer] for outer in self.outer(own)) + self.starts[current(name)]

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
        self, residual: Residual, form: Affine, names: Collection[str], anchors: dict[Level, Tensor]
    ) -> tuple[Level, Rows]:
        """The innermost level of these latents, and the form's rows there, for the distance from the anchors."""
        scope, factor = self.scope, residual.factor
        level = max((self.graph[name].plates for name in names), key=len)
        width, columns, means = self._parents(level) + self.sizes[level], [], {}
        for name in names:
            slope = form.weighting.whitened(form.slopes[name]).rename({"%0": "%1"})
            if is_lagged(name):
                slope = multiply([slope, *scope.valid(factor.variable.time)])
            columns.append(placed(slope, "%1", self._column(name, level), width))
            means[name] = Mean(scope.step(name, self.cut(anchors[self.graph[name].plates], current(name))))
        rows = Rows(add(columns), form.weighting.whitened(form.mean(scope, means)).scale(-1))
        scalars = [uncentred(scope, scalar) for scalar in residual.whitening.scalars]
        states = [dim for dim in sizes_of([*rows, *scalars]) if is_state(dim) and dim not in self.given]
        weights = [*scalars, *scope.masks(factor), *scope.outside(factor.variable.plates, level), *batch_ones(factor)]
        rows = self._folded(rows, [*weights, scope.joint(states)], level)
        if level not in self.chains and any(map(is_lagged, names)):
            rows = Rows(*(to_previous_step(scope, tensor, factor.variable) for tensor in rows))
        return level, rows

    def _ridge(self, rows: Rows) -> Rows:
        """Keeps what a flat prior leaves undetermined at its anchor."""
        size = rows.matrix.sizes["%1"]
        weights = rows.matrix.map(jnp.square).sum(["%0"]).map(lambda j: jnp.sqrt(jnp.where(j > 0, RIDGE * j, 1)))
        return Rows(multiply([weights, Tensor(np.eye(size), MATRIX)]), Tensor(np.zeros(size), ("%0",)))

    def _eliminate(self, anchors: dict[Level, Tensor]) -> dict[Level, Conditional]:
        found: dict[Level, list[Rows]] = {level: [] for level in self.levels}
        for residual, form in self.forms:
            if names := [name for name in form.slopes if current(name) in self.starts]:
                level, rows = self._rows(residual, form, names, anchors)
                found[level].append(rows)
        conditionals = {}
        for level in reversed(self.levels):
            rows, size = _stacked(found[level]), self.sizes[level]
            if self.flat:
                rows = _stacked([rows, self._ridge(rows)])
            if level in self.chains:
                time = plate_dims(level)[-2]
                both = _backward(rows, time, self.scope.sizes[time])
                self.from_later[level] = both.matrix.between("%0", 0, size).between("%1", 0, size)
                triangle = Rows(*(tensor.between("%0", size, 2 * size) for tensor in both))
            else:
                triangle, rest = eliminate(rows, size)
                if outer := self.outer(level):
                    found[outer[-1]].append(self._passed_up(rest, level, outer[-1]))
            conditionals[level] = _conditional(triangle)
        return conditionals

    def _passed_up(self, rest: Rows, level: Level, parent: Level) -> Rows:
        """An inner level's remaining rows, as rows of the level around it."""
        rows = self._folded(rest, self.scope.outside(level, parent), parent)
        width = self._parents(parent) + self.sizes[parent]
        return Rows(placed(rows.matrix, "%1", width - rows.matrix.sizes["%1"], width), rows.target)

    def _means(self, conditionals: dict[Level, Conditional]) -> dict[Level, Tensor]:
        means: dict[Level, Tensor] = {}
        for level in self.levels:
            offset, gain = conditionals[level][:2]
            if gain is None:
                means[level] = offset
            elif level in self.chains:
                means[level] = chain_means(offset, gain, plate_dims(level)[-2])
            else:
                means[level] = add([offset, dot(gain, joined([means[a] for a in self.outer(level)], "%0"))])
        return means

    def origin(self, level: Level) -> Tensor:
        return Tensor(jnp.concatenate([self.scope.origin(name).reshape(-1) for name in self.names(level)]), ("%0",))

    def solve(self, covariances: bool = True) -> Update:
        """The beliefs, with what densities in residual form read of them. Without `covariances`, only the means."""
        solutions, beliefs = self._solutions(), {}
        for level, found in solutions.items():
            mean = add([add([found.anchor, self.origin(level).scale(-1)]), found.correction])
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
        return Update(Posterior(beliefs), Diagnostics(messages=messages))

    def _marginal(self, level: Level, mean: Tensor, solutions: dict[Level, Solution]) -> Marginal:
        """A covariance is the product of two levels' rows of the joint root."""
        found = solutions[level]
        levels = (level, *self.outer(level))
        covariances = {other: dot(found.root, transposed(solutions[other].root)) for other in levels}
        lagged = None if found.previous_root is None else dot(found.root, transposed(found.previous_root))
        return Marginal(mean, covariances, lagged, found.pivots)

    def _solutions(self) -> dict[Level, Solution]:
        origins = {level: self.origin(level) for level in self.levels}
        anchors = {level: add([origins[level], mean]) for level, mean in self._means(self._eliminate(origins)).items()}
        conditionals = self._eliminate(anchors)
        corrections = self._means(conditionals)
        # Each level has its own columns in the joint root, for its own standard Normals.
        width, start = sum(self.sizes.values()) + sum(self.sizes[level] for level in self.chains), 0
        found: dict[Level, Solution] = {}
        for level in self.levels:
            conditional, previous, messages = conditionals[level], None, []
            if level in self.chains:
                previous, own = _chain_roots(conditional, plate_dims(level)[-2])
                previous, root = (placed(rows, "%1", start, width) for rows in (previous, own))
                messages = self._messages(level, add([anchors[level], corrections[level]]), own)
            else:
                own = conditional.root
                root = placed(own, "%1", start, width)
                if conditional.gain is not None:
                    root = add([root, dot(conditional.gain, joined([found[a].root for a in self.outer(level)], "%0"))])
            start += own.sizes["%1"]
            found[level] = Solution(anchors[level], corrections[level], root, previous, conditional.pivots, messages)
        return found

    def _messages(self, level: Level, mean: Tensor, root: Tensor) -> list[Message]:
        """What passes along a chain: each step's marginal, and the precision that the later steps give it."""
        later = self.scope.relation(self.graph[self.names(level)[0]]).send(self.from_later[level])
        marginal = gaussian_messages(mean, dot(root, transposed(root)), _MEAN_SHARE)
        _, precision = gaussian_messages(mean, dot(transposed(later), later))
        return [*marginal, precision]
