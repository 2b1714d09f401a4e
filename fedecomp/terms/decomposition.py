"""The terms of the free energy: its own contractions, with more axes left standing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Potential
from fedecomp.graph import is_lagged
from fedecomp.inference.free_energy import cross_entropy_term, entropy_term
from fedecomp.tensors import SAMPLE, Operand, Tensor, add, add_nested, is_axis, is_plate, is_state, materialised
from fedecomp.terms.axes import as_columns, cells, count_columns, pooling
from fedecomp.terms.columns import Column
from fedecomp.terms.granularity import Split


@dataclass(frozen=True)
class Decomposition:
    """Reads (samples, columns) off a converged Q."""

    splits: tuple[Split, ...]

    @cached_property
    def groups(self) -> dict[tuple[Any, ...], list[Split]]:
        groups: dict[tuple[Any, ...], list[Split]] = {}
        for split in self.splits:
            groups.setdefault(split.heading, []).append(split)
        return groups

    @cached_property
    def width(self) -> int:
        advice = 'Give that factor a coarser granularity in a dict, such as "state", or pool kept plates into runs.'
        return count_columns({heading: heading[3] for heading in self.groups}, advice)

    @cached_property
    def whole_plates(self) -> dict[str, int]:
        return {a.label: a.size for split in self.splits for a in split.axes if is_plate(a.dim) and not a.pooled}

    def columns(self) -> Sequence[Column]:
        return [Column(kind, name, dict(place) | at) for kind, name, place, sizes in self.groups for at in cells(sizes)]

    def coarsened(self, other: Any) -> np.ndarray:
        """The 0-1 matrix that adds these columns up to those of a decomposition that splits no factor."""
        targets = {
            mine.heading: list(other.groups).index(its.heading)
            for mine, its in zip(self.splits, other.splits, strict=True)
        }
        widths = [math.prod(size for _, size in heading[3]) for heading in self.groups]
        return np.eye(len(other.groups))[np.repeat([targets[heading] for heading in self.groups], widths)]

    def __call__(self, network: Network, scope: Scope) -> Any:
        parts = [
            sum(as_columns(scope, _term(network, scope, s), s.axes) for s in group) for group in self.groups.values()
        ]
        return materialised(jnp.concatenate(parts)).T


def _term(network: Network, scope: Scope, split: Split) -> Tensor:
    factor = split.factor
    keep = (SAMPLE, *(axis.result_dim for axis in split.axes))
    runs = pooling(scope, split.axes, factor.batch_dims)
    if split.kind == "entropy":
        return _entropy(scope, split, keep, runs)
    density = network.densities[factor]
    known = scope.constants.potentials.get(density, [])
    if len(density.terms) > 1 and _can_reuse(scope, known, split):
        weights = scope.outside(factor.variable.plates, ())
        return add(
            scope.expect([log, *weights, *runs], keep) for log in add_nested(potential.as_log() for potential in known)
        ).scale(-1)
    if density.summands and any(map(is_state, keep)):
        density = network.density(factor)
    return cross_entropy_term(scope, density.terms, keep, runs)


def _entropy(scope: Scope, split: Split, keep: Sequence[str], runs: Sequence[Operand]) -> Tensor:
    variable, step = split.factor.variable, split.factor.step
    if not scope.is_hidden(variable.name):
        return Tensor(jnp.zeros((), scope.dtype))
    past = {axis.dim: axis.size for axis in split.axes if is_lagged(axis.dim)}
    if step or not past:
        return entropy_term(scope, variable, step, keep, runs)
    # Q is a chain, though the variable has no `then=`. Its first step is shared evenly among the states before it.
    first = entropy_term(scope, variable, "first", [dim for dim in keep if dim not in past], runs)
    return add([first.scale(1 / math.prod(past.values())), entropy_term(scope, variable, "rest", keep, runs)])


def _can_reuse(scope: Scope, potentials: Sequence[Potential], split: Split) -> bool:
    """Whether the sweep's potentials, which are summed over the variable's own axes, are fine enough for a split."""
    variable = split.factor.variable
    if not potentials or any(potential.plates != variable.plates for potential in potentials):
        return False
    if any(map(is_lagged, scope.graph.states(split.factor.scope))):
        return False
    # The value of a discrete vector differs along its own axes.
    return not any(is_axis(axis.dim) or (axis.dim == variable.name and variable.shape) for axis in split.axes)
