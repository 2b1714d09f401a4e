"""The terms as a function of the parameters' values, through inference."""

from __future__ import annotations

from collections.abc import Mapping

import jax
from jax import lax

from fedecomp.density.cancellation import cancels
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Batch, Parameters
from fedecomp.inference.infer import Accuracy, finish, infer
from fedecomp.plan import Plan
from fedecomp.tensors import Array, sharing
from fedecomp.terms.decomposition import Decomposition


def at_values(plan: Plan, params: Parameters, values: Mapping[str, Array]) -> Parameters:
    """The parameters with other values. A conjugate posterior keeps its spread around the new mean.

    That is, each of its moments E[t(x)] keeps its distance from t(E[x]).
    """
    points = params._replace(moments={})
    old, new = Scope(plan, points), Scope(plan, points._replace(values=params.values | dict(values)))
    moments = dict(params.moments)
    for name in moments.keys() & values.keys():
        shifts = (new.moment(name, t).data - old.moment(name, t).data for t in plan.conjugates[name].statistics)
        moments[name] = tuple(moment + shift for moment, shift in zip(moments[name], shifts, strict=True))
    return new.params._replace(moments=moments)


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
