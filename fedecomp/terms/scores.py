"""Fisher scores: each sample's sufficient statistics, pulled back through the tables to the parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import expected_log_density, statistic
from fedecomp.density.network import Network
from fedecomp.density.residuals import ResidualDensity
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import support_of
from fedecomp.graph import Variable
from fedecomp.plan import Plan
from fedecomp.tensors import SAMPLE, Tensor
from fedecomp.terms.axes import Axis, as_columns, cells, count_columns, plate_axis, pooling, read_keep
from fedecomp.terms.columns import Column


@dataclass(frozen=True)
class Scores:
    """Reads the gradient of -F off a converged Q. A parameter is split by the kept plates that all its factors have."""

    parameters: tuple[tuple[Variable, tuple[Axis, ...]], ...]

    @classmethod
    def of(cls, plan: Plan, keep: Any, lengths: Mapping[str, int]) -> Scores:
        graph, found = plan.graph, []
        runs = read_keep(graph, keep)
        for name, variable in graph.variables.items():
            children = [factor.variable for factor in graph.children(name) if not factor.variable.shared]
            if variable.shared and children:
                plates = [plate for plate in runs if all(plate in child.plates for child in children)]
                axes = (plate_axis(graph, plate, runs[plate], lengths) for plate in plates)
                found.append((variable, tuple(replace(axis, pooled=True) for axis in axes)))
        return cls(tuple(found))

    @cached_property
    def _sizes(self) -> dict[tuple[str, str], list[tuple[str, int]]]:
        return {
            ("score", v.name): [
                *((a.label, a.size) for a in axes),
                *((f"{v.name}.{i}", n) for i, n in enumerate(support_of(v.support).step_shape(v.shape))),
            ]
            for v, axes in self.parameters
        }

    @cached_property
    def width(self) -> int:
        return count_columns(self._sizes, "Use a smaller model, or pool into fewer runs.")

    @property
    def whole_plates(self) -> dict[str, int]:
        return {}

    def columns(self) -> Sequence[Column]:
        return [Column(*heading, at) for heading, sizes in self._sizes.items() for at in cells(sizes)]

    def __call__(self, network: Network, scope: Scope) -> Any:
        parts = [
            _score(network, scope, variable, axes).reshape(scope.sizes[SAMPLE], -1)
            for variable, axes in self.parameters
        ]
        return jnp.concatenate(
            [np.zeros((scope.sizes[SAMPLE], 0), scope.dtype), *(p.astype(scope.dtype) for p in parts)], 1
        )


def _score(network: Network, scope: Scope, variable: Variable, axes: Sequence[Axis]) -> Any:
    """(samples * runs, coordinates...)."""
    name, params, zero = variable.name, scope.params, np.zeros(support_of(variable.support).step_shape(variable.shape))
    kept = {SAMPLE: scope.sizes[SAMPLE]} | {axis.result_dim: axis.size for axis in axes}

    def at(step: Any) -> Parameters:
        moments = {other: found for other, found in params.moments.items() if other != name}
        return params._replace(
            values=params.values | {name: support_of(variable.support).moved(params.values[name], step, variable.mask)},
            moments=moments,
        )

    # Statistics are expanded squares, so a density in residual form is differentiated on the data instead.
    residual = {d.factor: d for d in network.touching([name]) if isinstance(d, ResidualDensity)}
    terms = [term for term in network.counted if name in term.table_inputs and term.factor not in residual]
    tables, back = jax.vjp(lambda step: [term.table(Scope(scope.plan, at(step))) for term in terms], zero)
    totals = [
        statistic(scope, term, table, tuple(kept), pooling(scope, axes, {}))
        for term, table in zip(terms, tables, strict=True)
    ]
    rows = [
        t.expand(kept | table.sizes).data.reshape(-1, *table.data.shape)
        for t, table in zip(totals, tables, strict=True)
    ]

    def pull(arrays: Sequence[Any]) -> Any:
        return back([Tensor(x.astype(np.float64), table.dims) for x, table in zip(arrays, tables, strict=True)])[0]

    score = jax.vmap(pull, axis_size=math.prod(kept.values()))(rows)
    others = [d for d in network.touching([name]) if d in network.nonseparable and d.factor not in residual]
    nonseparable = [
        *(term for d in others for term in d.learning),
        *(term for d in residual.values() for term in d.terms),
    ]

    def of_sample(i: Any) -> Any:
        def one(tensor: Tensor) -> Tensor:
            return (
                tensor.map(lambda x: lax.dynamic_slice_in_dim(x, i, 1, tensor.dims.index(SAMPLE)))
                if SAMPLE in tensor.dims
                else tensor
            )

        batch, posterior = jax.tree.map(
            one, (scope.batch, scope.posterior.marginals()), is_leaf=lambda x: isinstance(x, Tensor)
        )
        batch = replace(batch, shape=tuple((dim, 1 if dim == SAMPLE else n) for dim, n in batch.shape))

        def energy(step: Any) -> Any:
            held = network.held(at(step), params, batch, posterior)
            return as_columns(
                held, expected_log_density(held, nonseparable, kept, extra=pooling(held, axes, {})), axes
            )[:, 0]

        return jax.jacrev(energy)(zero)

    return score + jax.vmap(of_sample)(np.arange(kept[SAMPLE])).reshape(score.shape) if nonseparable else score
