"""The start and the sweeps of a tabulated network. `sweep.py` hands over to these."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import potentials
from fedecomp.density.rows import Layout, PackedMarginals
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.density.tabulation import Tabulation
from fedecomp.inference.block import BlockUpdate, Diagnostics, Mode
from fedecomp.inference.propagation import sweep_circuit
from fedecomp.inference.support import choose_in_support
from fedecomp.tensors import LOG_ZERO, SAMPLE, Array, Tensor, add, safe_log
from fedecomp.tensors.circuits import FACTORS, floored_exp, take_rows

# How much of Q is read after a sweep: nothing, the marginals that expectations need, or those of entropy terms too.
Detail = Literal["energy", "marginals", "entropies"]

# Beside a normaliser above this, whatever underflowed weighs less than rounding.
_LEAST_NORMALISER = 1e-250
# No row's product underflows if all its factors are zero or above this.
_LEAST_FACTOR = 1e-300 ** (1 / FACTORS)
# Below this, a log probability holds LOG_ZERO.
_IMPOSSIBLE = LOG_ZERO * 1e-12


class _Rows(NamedTuple):
    """(rows, samples) of all tables, and each sample's sum of what was subtracted from their logarithms."""

    values: jax.Array
    shift: Array | float


def _table_rows(tabulation: Tabulation, scope: Scope, scaled: bool) -> _Rows:
    """Logarithms. If they are to be `scaled`, internal tables are probabilities instead."""
    flat, codes, places = tabulation.flat_table(scope), tabulation.codes(scope), tabulation.places
    if scaled:
        tables = tabulation.packed_tables
        sizes = [len(table.positions) for pack in tabulation.packs for table in pack.tables]
        is_internal = [len(table.parts) == 1 for table in tables]
        flat = jnp.where(np.repeat(is_internal, sizes), floored_exp(flat), flat)
        # The factor of a missing leaf is 1, whose logarithm is 0.
        neutral = np.repeat(np.array(is_internal, float), [table.rows.size for table in tables])
        rows = [places.read(flat, codes, neutral)]
    else:
        rows = [places.read(flat, codes, np.zeros(places.count))]

    shift: Array | float = 0.0
    for density, table in zip(tabulation.others, tabulation.tables[len(tabulation.packed_tables) :], strict=True):
        log = add(potential.as_log() for potential in potentials(scope, density, table.hidden, (), True))
        own = log.expand(scope.shape(table.hidden, ())).data.reshape(table.rows.size, -1).astype(np.float64)
        top = jnp.max(own, 0)
        shifted = jnp.subtract(own, top)
        rows.append(floored_exp(shifted) if scaled and len(table.parts) == 1 else shifted)
        shift += top
    return _Rows(jnp.concatenate(rows), shift)


def _even_odds(tabulation: Tabulation, scope: Scope) -> jax.Array:
    """(singles, samples): even odds for the states that the data allows."""
    counts = [shape[0] for _, shape in tabulation.singles.sets]
    inputs = [tabulation.inputs.get(name, len(tabulation.inputs)) for (name,) in tabulation.singles.starts]
    is_open = take_rows(tabulation.codes(scope), np.repeat(inputs, counts).astype(np.int32)) < 0
    return jnp.where(is_open, 1 / np.repeat(counts, counts)[:, None], tabulation.evidence(scope))


def start(tabulation: Tabulation, scope: Scope, seeds: Mapping[str, Tensor]) -> Posterior:
    """Even odds, or one configuration where those reach a zero (see `support.py`). Seeded latents take their seeds."""
    singles = _even_odds(tabulation, scope)
    if any(len(table.parts) > 1 for table in tabulation.tables):
        singles = _in_support(tabulation, scope, singles)
    if seeds:
        seeded = tabulation.singles.rows_of((name,) for name in seeds)
        sources = np.arange(len(singles))
        sources[seeded] = len(singles) + np.arange(len(seeded))
        arrays = [seed.expand(scope.shape([name], ())).data for name, seed in seeds.items()]
        singles = take_rows(jnp.concatenate([singles, *arrays]), sources)
    return Posterior(packed=tabulation.independent(singles, scope.dtype))


def _in_support(tabulation: Tabulation, scope: Scope, singles: jax.Array) -> jax.Array:
    logs = _table_rows(tabulation, scope, scaled=False).values
    shared = [table for table in tabulation.tables if len(table.parts) > 1]
    probabilities = tabulation.under_q(tabulation.independent(singles, np.dtype(np.float64)), shared)
    is_outside = (take_rows(logs, tabulation.table_rows(shared)) * probabilities).sum(0) < _IMPOSSIBLE

    # The search takes each variable's evidence as one more table.
    choices = tabulation.singles
    tables = [(table.rows, table.hidden) for table in tabulation.tables if table.hidden]
    tables += [(tabulation.row_count + choices.rows(states), states) for states in choices.starts]
    scopes = [(rows, [choices.starts[name,] for name in states]) for rows, states in tables]
    logs = jnp.concatenate([logs, safe_log(tabulation.evidence(scope))])
    chosen = choose_in_support(logs, scopes, choices.size, is_outside)
    return jnp.where(chosen.any(0), chosen, singles)


def _wanted(tabulation: Tabulation, detail: Detail) -> Layout:
    if detail == "marginals" or (detail == "energy" and tabulation.others):
        return tabulation.marginals
    if detail == "energy":
        return tabulation.layout(table.hidden for table in tabulation.tables if len(table.parts) != 1)
    steps = [step for block in tabulation.blocks.values() for step in block.steps]
    cliques = [states for step in steps for states in ((*step.separator, *step.names), step.separator)]
    return tabulation.layout([*tabulation.marginals.starts, *cliques])


def sweep(
    tabulation: Tabulation, scope: Scope, mode: Mode, heed: Array | None, again: bool, detail: Detail
) -> BlockUpdate:
    """Update every block, and with `again` the first once more. The energy is all that the tables give to F.

    F = the sum over blocks of (E[incoming] - log Z), less E[log] of the tables that are internal to none.
    """
    samples, scaled = scope.sizes[SAMPLE], mode == "scaled"
    order = [*tabulation.blocks, *list(tabulation.blocks)[:again]]
    wanted = _wanted(tabulation, detail)
    tiles = sweep_circuit(tabulation, order, mode, heed is not None, detail == "entropies", wanted)

    rows, evidence = _table_rows(tabulation, scope, scaled), tabulation.evidence(scope)
    inputs = [
        rows.values,
        evidence if scaled else (1 - evidence) * LOG_ZERO,
        carried(tabulation, scope).packed_marginals.rows.data.astype(np.float64),
        jnp.full((1, samples), 1.0 if heed is None else heed, np.float64),
    ]
    (marginals, normalisers, all_normalisers, incoming), buffer = tiles.run(jnp.concatenate(inputs))

    external = [table for table in tabulation.tables if len(table.parts) != 1]
    probabilities = take_rows(marginals, wanted.rows_of(table.hidden for table in external))
    expected = (take_rows(rows.values, tabulation.table_rows(external)) * probabilities).sum(0)
    log_z = (safe_log(normalisers) if scaled else normalisers).sum(0)
    energy = Tensor((incoming.sum(0) - log_z - expected - rows.shift).astype(scope.dtype), (SAMPLE,))

    diagnostics = Diagnostics(checks=(_in_range(all_normalisers, buffer),) if scaled and order else ())
    return BlockUpdate(Posterior(packed=PackedMarginals.of(marginals, wanted, scope.dtype)), diagnostics, [energy])


def _in_range(normalisers: Array, buffer: Array) -> jax.Array:
    """Whether scaled probabilities were exact: either the normalisers are large, or no product can have underflowed."""
    log_z = jnp.minimum(safe_log(normalisers), 0).sum(0)

    def has_no_tiny_factor() -> jax.Array:
        return ~((buffer > 0) & (buffer < _LEAST_FACTOR)).any()

    is_large = (log_z > np.log(_LEAST_NORMALISER)).all()
    return (log_z > _IMPOSSIBLE).all() & lax.cond(is_large, lambda: jnp.bool(True), has_no_tiny_factor)


def carried(tabulation: Tabulation, scope: Scope) -> Posterior:
    rows, layout = scope.posterior.packed_marginals.rows, tabulation.carried
    return Posterior(packed=PackedMarginals.of(rows.data[: layout.size], layout, scope.dtype))
