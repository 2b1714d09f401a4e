"""Fisher scores: each sample's gradient of -F in the shared parameters.

At a converged Q that is the gradient of E[log P] with Q held. E[log P] is the inner product of the tables with the
sample's sufficient statistics, so the score is those statistics, pulled back through the tables. A density without
statistics is differentiated on the data, one sample at a time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import expected_log_density, statistic
from fedecomp.density.monomials import Term
from fedecomp.density.network import Network
from fedecomp.density.residuals import ResidualDensity
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.families import support_of
from fedecomp.graph import Variable
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, Array, Tensor
from fedecomp.terms.axes import Axis, Heading, Keep, as_columns, count_columns, plate_axis, pooling, read_keep
from fedecomp.terms.columns import Column


@dataclass(frozen=True)
class Scored:
    """A shared parameter, and the plates that its score is split along."""

    variable: Variable
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its unconstrained coordinates."""
        return support_of(self.variable.support).step_shape(self.variable.shape)

    @property
    def heading(self) -> Heading:
        name = self.variable.name
        plates = [(axis.label, axis.size) for axis in self.axes]
        coordinates = [(f"{name}.{i}", size) for i, size in enumerate(self.shape)]
        return Heading("score", name, (*plates, *coordinates))

    def moved(self, params: Parameters, step: Array) -> Parameters:
        """The parameters with this one a `step` away in its coordinates. It is a point, even if it had a posterior."""
        variable, name = self.variable, self.variable.name
        value = support_of(variable.support).moved(params.values[name], step, variable.mask)
        moments = {other: found for other, found in params.moments.items() if other != name}
        return params._replace(values=params.values | {name: value}, moments=moments)


@dataclass(frozen=True)
class Scores:
    """Reads (samples, columns) off a converged Q."""

    parameters: tuple[Scored, ...]

    @classmethod
    def of(cls, plan: Plan, keep: Keep, lengths: Mapping[str, int]) -> Scores:
        """A parameter is split by those kept plates that all its children stand in."""
        graph, runs = plan.graph, read_keep(plan.graph, keep)
        parameters = []
        for name, variable in graph.variables.items():
            children = [factor.variable for factor in graph.children(name) if not factor.variable.shared]
            if variable.shared and children:
                plates = [plate for plate in runs if all(plate in child.plates for child in children)]
                axes = [plate_axis(graph, plate, runs[plate], lengths) for plate in plates]
                # A plate that is kept whole is pooled too, into one run for each element.
                parameters.append(Scored(variable, tuple(replace(axis, pooled=True) for axis in axes)))
        return cls(tuple(parameters))

    @cached_property
    def width(self) -> int:
        headings = [parameter.heading for parameter in self.parameters]
        return count_columns(headings, "Use a smaller model, or pool into fewer runs.")

    @property
    def whole_plates(self) -> dict[str, int]:
        return {}

    def columns(self) -> Sequence[Column]:
        return [column for parameter in self.parameters for column in parameter.heading.columns()]

    def __call__(self, network: Network, scope: Scope) -> jax.Array:
        samples = scope.sizes[SAMPLE]
        scores = [_score(network, scope, parameter).reshape(samples, -1) for parameter in self.parameters]
        no_columns = np.zeros((samples, 0), scope.dtype)
        return jnp.concatenate([no_columns, *(score.astype(scope.dtype) for score in scores)], 1)


def _score(network: Network, scope: Scope, parameter: Scored) -> jax.Array:
    """(samples * runs, coordinates...)."""
    name = parameter.variable.name
    densities = network.touching([name])
    # Statistics are expanded squares, so a density in residual form is differentiated on the data instead.
    residual = {density.factor: density for density in densities if isinstance(density, ResidualDensity)}
    nonseparable = [d for d in densities if d in network.nonseparable and d.factor not in residual]
    counted = [term for term in network.learned if name in term.table_inputs and term.factor not in residual]
    on_data = [term for density in nonseparable for term in density.learning]
    on_data += [term for density in residual.values() for term in density.terms]

    score = _through_tables(scope, parameter, counted)
    if not on_data:
        return score
    return score + _on_data(network, scope, parameter, on_data).reshape(score.shape)


def _kept_sizes(scope: Scope, parameter: Scored) -> dict[str, int]:
    return {SAMPLE: scope.sizes[SAMPLE]} | {axis.result_dim: axis.size for axis in parameter.axes}


def _through_tables(scope: Scope, parameter: Scored, terms: Sequence[Term]) -> jax.Array:
    """(samples * runs, coordinates...): the sum over the terms of statistic' d table / d coordinates."""
    kept = _kept_sizes(scope, parameter)

    def tables_at(step: Array) -> list[Tensor]:
        return [term.table(Scope(scope.plan, parameter.moved(scope.params, step))) for term in terms]

    tables, pull_back = jax.vjp(tables_at, np.zeros(parameter.shape))
    statistics = []
    for term, table in zip(terms, tables, strict=True):
        total = statistic(scope, term, table, tuple(kept), pooling(scope, parameter.axes, {}))
        statistics.append(total.expand(kept | table.sizes).data.reshape(-1, *table.data.shape))

    def of_row(row: Sequence[Array]) -> jax.Array:
        cotangents = [Tensor(array.astype(np.float64), table.dims) for array, table in zip(row, tables, strict=True)]
        (gradient,) = pull_back(cotangents)
        return gradient

    return jax.vmap(of_row, axis_size=math.prod(kept.values()))(statistics)


def _on_data(network: Network, scope: Scope, parameter: Scored, terms: Sequence[Term]) -> jax.Array:
    """(samples, runs, coordinates...): the gradient of E[the sum of the terms]."""
    params, axes, kept = scope.params, parameter.axes, _kept_sizes(scope, parameter)

    def of_sample(sample: Array) -> jax.Array:
        batch, posterior = _one_sample(scope, sample)

        def by_run(step: Array) -> jax.Array:
            held = network.held(parameter.moved(params, step), params, batch, posterior)
            energy = expected_log_density(held, terms, kept, extra=pooling(held, axes, {}))
            return as_columns(held, energy, axes)[:, 0]

        return jax.jacrev(by_run)(np.zeros(parameter.shape))

    return jax.vmap(of_sample)(np.arange(scope.sizes[SAMPLE]))


def _one_sample(scope: Scope, sample: Array) -> tuple[Batch, Posterior]:
    """The batch and Q's marginals, cut down to one sample."""

    def cut(tensor: Tensor) -> Tensor:
        if SAMPLE not in tensor.dims:
            return tensor
        return tensor.map(lambda data: lax.dynamic_slice_in_dim(data, sample, 1, tensor.dims.index(SAMPLE)))

    whole = scope.batch, scope.posterior.marginals()
    batch, posterior = jax.tree.map(cut, whole, is_leaf=lambda node: isinstance(node, Tensor))
    shape = tuple((dim, 1 if dim == SAMPLE else size) for dim, size in batch.shape)
    return replace(batch, shape=shape), posterior
