"""A Gaussian block in information form: log q = h'x - x'Jx / 2 + constant.

Levels are eliminated from the innermost outward by Schur complements, which leaves each level given those around it.
Means and covariances then follow from the outermost inward. A level with a chain is block tridiagonal, and is smoothed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedecomp.density import links
from fedecomp.density.energy import batch_ones, to_previous_step
from fedecomp.density.monomials import Slot, Term
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.graph import current, is_lagged
from fedecomp.inference.block import BlockUpdate, Diagnostics, Message
from fedecomp.inference.levels import RIDGE, Level, Levels, Marginal, chain_means, gaussian_messages
from fedecomp.plan import BlockPlan
from fedecomp.tensors import Tensor, add, canonical, contract, invert, multiply, plate_dims
from fedecomp.tensors.linear import MATRIX, diagonal, dot, placed, scan, step_dot, transposed


class _Inverse(NamedTuple):
    """A covariance, and the precision of each element given those before it."""

    covariance: Tensor
    pivots: Tensor


class _Conditional(NamedTuple):
    """A level given those around it: x = offset + the sum of gains[outer] x[outer] + noise."""

    offset: Tensor
    gains: Mapping[Level, Tensor]
    noise: _Inverse


def _inverse(precision: Tensor) -> _Inverse:
    others = canonical(dim for dim in precision.dims if dim not in MATRIX)
    covariance, pivots = invert(precision.array([*MATRIX, *others]))
    return _Inverse(Tensor(covariance, (*MATRIX, *others)), Tensor(pivots, ("%0", *others)))


def _smooth(level: Level, precision: Tensor, coupling: Tensor, information: Tensor) -> tuple[Marginal, list[Message]]:
    """Eliminate a chain backward, leaving q(x_t | x_t-1) = N(offset + gain x_t-1, noise), and then pass forward.

    `precision` is J[t, t], `coupling` is J[t, t-1], and `information` is h[t].
    """
    time, size = plate_dims(level)[-2], information.sizes["%0"]
    vector, matrix = {"%0": size}, dict.fromkeys(MATRIX, size)

    def eliminate(from_later: Tensor, own: Tensor, coupling: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        noise, pivots = _inverse(add([own, from_later]))
        gain = step_dot(noise, coupling).scale(-1)
        return step_dot(transposed(coupling), gain), (noise, pivots, gain)

    def inform(from_later: Tensor, own: Tensor, gain: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        total = add([own, from_later])
        return step_dot(transposed(gain), total), (total,)

    def spread(earlier: Tensor, noise: Tensor, gain: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        with_earlier = step_dot(gain, earlier)
        covariance = add([noise, step_dot(with_earlier, transposed(gain))])
        return covariance, (covariance, with_earlier)

    noise, pivots, gain = scan(eliminate, matrix, [precision, coupling], time, reverse=True)
    (total,) = scan(inform, vector, [information, gain], time, reverse=True)
    offset = dot(noise, total)
    mean = chain_means(offset, gain, time)
    covariance, with_earlier = scan(spread, matrix, [noise, gain], time)
    messages = [*gaussian_messages(offset, noise), *gaussian_messages(mean, covariance)]
    return Marginal(mean, {level: covariance}, with_earlier, pivots), messages


class InformationForm(Levels):
    """J and h of one block, as lists of summands.

    Attributes:
        information: h, by level.
        precision: J, by a level and itself or one around it.
        coupling: For a chain's level, J between each step and the one before.
    """

    def __init__(self, scope: Scope, block: BlockPlan, terms: Iterable[Term]) -> None:
        super().__init__(scope, block)
        self.information = {level: [Tensor(np.zeros(size), ("%0",))] for level, size in self.sizes.items()}
        self.precision = {
            (level, other): [Tensor(np.zeros((self.sizes[level], self.sizes[other])), MATRIX)]
            for level in self.levels
            for other in [*self.outer(level), level]
        }
        self.coupling: dict[Level, list[Tensor]] = {}
        for term in terms:
            self._add(term)

    def _add(self, term: Term) -> None:
        """A term is linear or bilinear in the block's means. One with a covariance only repeats a bilinear one."""
        means = [atom for atom in term.atoms if atom.slots and current(atom.slots[0].name) in self.starts]
        if not means or means[0].is_covariance:
            return
        # By variable, the axis of the term that it runs along: the innermost first, and the present before the past.
        slots = sorted(
            (atom.slots[0] for atom in means), key=lambda s: (-len(self.graph[s.name].plates), is_lagged(s.name))
        )
        names, variable = [name for name, _ in slots], term.factor.variable
        level = self.graph[names[0]].plates
        coefficient = self._coefficient(term, [atom(self.scope) for atom in term.atoms if atom not in means], slots)
        if is_lagged(names[0]):
            coefficient = to_previous_step(self.scope, coefficient, variable)
        if len(names) == 1:
            self.information[level].append(coefficient)
        elif is_lagged(names[1]) and not is_lagged(names[0]):
            unpadded = multiply([coefficient, *self.scope.valid(variable.time)])
            self.coupling.setdefault(level, []).append(unpadded.scale(-1))
        else:
            other = self.graph[names[1]].plates
            self.precision[level, other].append(coefficient.scale(-1))
            if other == level:
                self.precision[level, other].append(transposed(coefficient).scale(-1))

    def _coefficient(self, term: Term, other_atoms: list[Tensor], slots: list[Slot]) -> Tensor:
        """What multiplies the means in a term, as a vector or matrix over their levels."""
        scope, factor = self.scope, term.factor
        level = self.graph[slots[0].name].plates
        weights = [*scope.masks(factor), *scope.outside(factor.variable.plates, level), *batch_ones(factor)]
        keep = (*(axis for _, axis in slots), *self.given, *plate_dims(level))
        tensor = scope.expect([term.table(scope), *other_atoms, *weights], keep, self.given).astype(np.float64)
        tensor = tensor.rename({axis: new for (_, axis), new in zip(slots, MATRIX, strict=False)})
        for (name, _), axis in zip(slots, MATRIX, strict=False):
            tensor = placed(tensor, axis, self.starts[current(name)], self.sizes[self.graph[name].plates])
        return tensor

    def solve(self, factorised: bool) -> BlockUpdate:
        """Mean field, if `factorised`, has the exact means, and as precisions the diagonal blocks of J."""
        conditionals = {level: self._eliminate(level) for level in reversed(self.levels) if level not in self.coupling}
        marginals: dict[Level, Marginal] = {}
        beliefs: dict[str, dict[str, Tensor]] = {}
        messages, inflations = [], []
        for level in self.levels:
            if level in self.coupling:
                system = self._own_precision(level), add(self.coupling[level]), add(self.information[level])
                marginal, along_chain = _smooth(level, *system)
                messages += along_chain
            else:
                marginal = _marginal(level, conditionals[level], marginals)
            if self._has_prior():
                # J_ii Cov_ii is about how much inverting J magnifies rounding.
                precisions, variances = diagonal(self._own_precision(level)), diagonal(marginal.covariances[level])
                inflations.append(multiply([precisions, variances]))
            if factorised:
                covariance, pivots = self._diagonal_blocks(level)
                marginal = Marginal(marginal.mean, {level: covariance}, None, pivots)
            marginals[level] = marginal
            beliefs |= {name: self.belief(name, marginal) for name in self.names(level)}
        return BlockUpdate(Posterior(beliefs), Diagnostics((), tuple(messages), tuple(inflations)))

    def _eliminate(self, level: Level) -> _Conditional:
        """Add the level's Schur complement to J and h of the levels around it."""
        noise = _inverse(self._own_precision(level))
        offset = dot(noise.covariance, add(self.information[level]))
        couplings = {outer: add(self.precision[level, outer]) for outer in self.outer(level)}
        gains = {outer: dot(noise.covariance, coupling).scale(-1) for outer, coupling in couplings.items()}
        for outer, coupling in couplings.items():
            self.information[outer].append(self._summed(dot(transposed(coupling), offset), level, outer).scale(-1))
            for other in [*self.outer(outer), outer]:
                complement = dot(transposed(coupling), gains[other])
                self.precision[outer, other].append(self._summed(complement, level, outer))
        return _Conditional(offset, gains, noise)

    def _own_precision(self, level: Level) -> Tensor:
        precision, eye = add(self.precision[level, level]), np.eye(self.sizes[level])
        if self.block.point:
            return links.apply(precision, lambda j: j + eye * jnp.where(j > 0, RIDGE * j, 1), MATRIX)
        return precision

    def _summed(self, tensor: Tensor, level: Level, outer: Level) -> Tensor:
        """Over the elements of a level that share one element of an outer level."""
        weights = [w.astype(np.float64) if isinstance(w, Tensor) else w for w in self.scope.outside(level, outer)]
        return contract([tensor, *weights], (*MATRIX, *self.given, *plate_dims(outer)))

    def _diagonal_blocks(self, level: Level) -> _Inverse:
        """The inverse of J with zeros between the separate draws of the block's one variable."""
        variable = self.graph[self.block.names[0]]
        event_size = math.prod(variable.shape[len(variable.shape) - variable.event_dims :])
        draw = np.arange(variable.size) // event_size
        return _inverse(multiply([self._own_precision(level), Tensor(1.0 * (draw[:, None] == draw), MATRIX)]))

    def _has_prior(self) -> bool:
        """Under a flat prior, J may be singular without any harm."""
        names = self.block.names
        return any(factor.variable.name in names for name in names for factor in self.graph.touching[name])


def _marginal(level: Level, conditional: _Conditional, outer: Mapping[Level, Marginal]) -> Marginal:
    """A level's marginal, from its conditional and the marginals of the levels around it."""

    def between(a: Level, b: Level) -> Tensor:
        return outer[a].covariances[b] if b in outer[a].covariances else transposed(outer[b].covariances[a])

    gains = conditional.gains
    mean = add([conditional.offset, *(dot(gain, outer[a].mean) for a, gain in gains.items())])
    covariances = {b: add(dot(gain, between(a, b)) for a, gain in gains.items()) for b in gains}
    explained = [dot(gain, transposed(covariances[a])) for a, gain in gains.items()]
    covariances[level] = add([conditional.noise.covariance, *explained])
    return Marginal(mean, covariances, None, conditional.noise.pivots)
