"""The free energy F = E[log Q] - E[log P], and its terms.

    F = sum over hidden variables of `entropy_term` + sum over factors of `cross_entropy_term`.

Each term is one contraction under Q. With more dimensions kept, the same contraction gives the features.
`free_energy` adds the terms up, and saves work by two identities.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from fedecomp.density.energy import expected_log_density
from fedecomp.density.monomials import Term
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.graph import Variable
from fedecomp.inference.block import block_of
from fedecomp.tensors import SAMPLE, Array, Operand, Tensor, add, add_nested


def entropy_term(
    scope: Scope, variable: Variable, step: str = "", keep: Collection[str] = (SAMPLE,), extra: Sequence[Operand] = ()
) -> Tensor:
    """E[log q] of one variable, which is minus its entropy.

    Args:
        step: Only the "first" step of its chain, or the "rest". By default all.
        keep: The dimensions that are not summed out.
        extra: Further factors of the contraction, such as a matrix that pools steps.
    """
    summands = block_of(scope.plan, variable.name).log_q(scope, variable.name)
    results = [Tensor(np.zeros((), scope.dtype))]
    for holds in dict.fromkeys(summand.step for summand in summands):
        if step and holds and step != holds:
            continue
        weights = [*scope.step_mask(variable, step or holds), *scope.outside(variable.plates, ())]
        logs = add_nested(summand.log.astype(scope.dtype) for summand in summands if summand.step == holds)
        results += [scope.expect([log, *weights, *extra], keep) for log in logs]
    return add(results)


def cross_entropy_term(
    scope: Scope, terms: Iterable[Term], keep: Collection[str] = (SAMPLE,), extra: Sequence[Operand] = ()
) -> Tensor:
    """-E[log p], for the `terms` of one or more densities."""
    return expected_log_density(scope, terms, keep, extra=extra).scale(-1)


def entropy_terms(scope: Scope, names: Iterable[str]) -> list[Tensor]:
    """Each sample's term for those of these variables that are no point estimates."""
    return [entropy_term(scope, scope.graph[name]) for name in names if scope.plan.has_entropy(name)]


def free_energy(network: Network, scope: Scope, by_block: Sequence[Tensor], omit: Collection[Term] = ()) -> Array:
    """Each sample's F, without the cross-entropy of the terms in `omit`.

    `by_block` holds the blocks' entropy terms. A block that sums its states out includes its internal densities, since
    for q proportional to exp(internal + incoming), E[log q] - E[internal] = E[incoming] - log Z.
    """
    terms = [term for density in network.external for term in density.terms if term not in omit]
    zeros = Tensor(np.zeros(scope.sizes[SAMPLE]), (SAMPLE,))
    return add([zeros, *by_block, cross_entropy_term(scope, terms)]).data


def total_free_energy(
    network: Network, scope: Scope, by_block: Sequence[Tensor], statistics: Mapping[Term, Tensor]
) -> Array:
    """The weighted sum of F over the samples.

    Summed over the samples, E[term] is the inner product of its table and its statistic, which is at hand.
    """
    external = {term for density in network.external for term in density.terms}
    known = [term for term in statistics if term in external]
    weights = scope.batch.weights[SAMPLE].data
    total = jnp.where(weights > 0, weights * free_energy(network, scope, by_block, known), 0).sum()
    for term in known:
        total -= (term.table(scope).data.astype(np.float64) * statistics[term].data).sum()
    return total
