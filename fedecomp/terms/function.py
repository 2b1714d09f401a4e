"""The terms as a function of the parameters' values, through inference."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from fedecomp.density.cancellation import cancels
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters
from fedecomp.families import Statistic, support_of
from fedecomp.inference.infer import Accuracy, finish, infer
from fedecomp.plan import Plan
from fedecomp.tensors import Array, sharing
from fedecomp.terms.decomposition import Decomposition


def at_values(plan: Plan, params: Parameters, values: Mapping[str, Array]) -> Parameters:
    """The parameters with other values, and zeros where a mask asks for them. A posterior moves with its mean."""
    masked = {}
    for name, value in values.items():
        mask = plan.graph[name].mask
        masked[name] = value if mask is None else value * mask
    points = params._replace(moments={})
    old, new = Scope(plan, points), Scope(plan, points._replace(values=params.values | masked))
    moments = dict(params.moments)
    for name in moments.keys() & values.keys():
        is_real = support_of(plan.graph[name].support).is_real
        moments[name] = tuple(
            _moved(moment, old.moment(name, statistic).data, new.moment(name, statistic).data, statistic, is_real)
            for moment, statistic in zip(moments[name], plan.conjugates[name].statistics, strict=True)
        )
    return new.params._replace(moments=moments)


def _moved(moment: Array, old: Array, new: Array, statistic: Statistic, is_real: bool) -> Array:
    """E[t(x)] when t(E[x]) goes from `old` to `new`. A real x is shifted, and any other is rescaled."""
    if statistic.name == "precision":
        return new * (jnp.trace(moment, 0, -2, -1) / jnp.trace(old, 0, -2, -1))[..., None, None]
    if statistic.name == "power" and not is_real:
        return new * (moment / old)
    return moment + (new - old)


def terms_of_batches(
    network: Network, reader: Decomposition, accuracy: Accuracy, params: Parameters, batches: Batch, elements: Array
) -> Array:
    """(batches, samples, columns), for batches of one shape that are stacked along a first axis.

    `elements` is (batches, samples); see `infer`. A gradient infers each batch again, and so holds one at a time.
    """
    tables = network.tables(params)

    @jax.checkpoint
    @sharing()
    def terms(row: tuple[Batch, Array]) -> Array:
        batch, elements = row
        posterior = infer(network, params, batch, accuracy, elements, tables)
        return reader(network, network.scope(params, tables, batch).under(posterior))

    return lax.map(terms, (batches, elements))


def needs_residuals(network: Network, params: Parameters, batches: Batch) -> Array:
    """Whether expanded squares lose their digits in a first sweep over any of the stacked batches."""
    tables = network.tables(params)

    def check(batch: Batch) -> Array:
        swept = finish(network, network.scope(params, tables, batch), None, "log")
        return cancels(network, swept.scope, swept.diagnostics.inflations)

    return lax.map(check, batches).any()
