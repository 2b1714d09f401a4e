"""The terms of a tabulated network. Each cell of a table or of a step gives one row, which is added to its column.

cross-entropy = -q(cell) log p(cell),    entropy = q(variable, separator) log q(variable | separator).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.rows import States
from fedecomp.density.scope import Scope
from fedecomp.density.tabulation import Places, Span, Tabulation
from fedecomp.tensors import safe_log
from fedecomp.tensors.circuits import take_rows
from fedecomp.terms.axes import Heading
from fedecomp.terms.granularity import Split


def tabulated_terms(
    tabulation: Tabulation, scope: Scope, splits: Sequence[Split], first_column: Mapping[Heading, int], width: int
) -> jax.Array:
    """(columns, samples). `splits` holds the cross-entropy of every packed factor, and any entropies."""
    packed, codes = scope.posterior.packed_marginals, tabulation.codes(scope)
    split_of = {(split.kind, split.factor.variable.name): split for split in splits}

    def span(kind: str, name: str, hidden: States) -> Span:
        split = split_of[kind, name]
        return Span(hidden, {axis.dim: axis.size for axis in split.axes}, first_column[split.heading])

    tables = tabulation.packed_tables
    spans = [span("cross_entropy", table.factor.variable.name, table.hidden) for table in tables]
    log_p = tabulation.places.read(tabulation.flat_table(scope), codes, np.zeros(tabulation.places.count))
    cross_entropies = -tabulation.under_q(packed, tables) * log_p

    steps = [step for block in tabulation.blocks.values() for step in block.steps]
    cliques = [(*step.separator, *step.names) for step in steps]
    spans += [span("entropy", clique[-1], clique) for clique in cliques]
    states = [scope.graph[step.names[0]].states for step in steps]
    repeats = np.repeat(states, [packed.layout.rows(step.separator).size for step in steps]).astype(int)
    separator_rows = packed.layout.rows_of(step.separator for step in steps).repeat(repeats)
    joint = take_rows(packed.rows.data, packed.layout.rows_of(cliques))
    entropies = joint * (safe_log(joint) - safe_log(take_rows(packed.rows.data, separator_rows)))

    rows = jnp.concatenate([cross_entropies, entropies]).astype(scope.dtype)
    return Places(tabulation, spans, width).add_up(rows, codes)
