"""The M-step and the prior of a pack of like parameters: those of one conjugate parameter that has all their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.packs import Pack, packed_names
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import VALUE
from fedecomp.families.conjugates import Arrays
from fedecomp.learning.m_step.conjugate import ConjugateUpdate
from fedecomp.learning.m_step.priors import Smoothing, default_log_prior
from fedecomp.learning.m_step.update import LogJoint, Uncertainty, Update, Updated, with_values
from fedecomp.plan import Plan, products_of
from fedecomp.tensors import Array


class PackedUpdate(ConjugateUpdate):
    """Updates the members `names` together. No two of them share a factor, so that is the same as one by one."""

    def __init__(self, plan: Plan, pack: Pack, names: tuple[str, ...]) -> None:
        super().__init__(plan, pack.leader, plan.rule_of[pack.leader].posterior)
        self.pack, self.names = pack, names

    def _gradient(self, log_joint: LogJoint, params: Parameters) -> Arrays:
        def of_moments(moments: Arrays) -> jax.Array:
            return log_joint(params._replace(moments=params.moments | {self.pack.key: moments}))

        gradient = jax.grad(of_moments)(self.pack.moments(Scope(self.plan, params)))
        return tuple(self.pack.rows_of(part, self.names) for part in gradient)

    def _solve(self, params: Parameters, gradient: Arrays) -> Updated:
        pack, names = self.pack, self.names
        as_one, posteriors = super()._solve(pack.as_one(Scope(self.plan, params), names), gradient)
        params = with_values(params, pack.split(as_one.values[pack.leader], names))
        if not self.posterior:
            return Updated(params, {})

        def by_member(arrays: Arrays) -> dict[str, Arrays]:
            parts = [pack.split(array, names) for array in arrays]
            return {name: tuple(part[name] for part in parts) for name in names}

        params = params._replace(moments=params.moments | by_member(as_one.moments[pack.leader]))
        # Only the sum of E[log q] over the parameters is ever read, so the first member carries all of the pack's.
        whole = posteriors[pack.leader]
        shares = dict.fromkeys(names, 0.0) | {names[0]: whole.expected_log_q}
        return Updated(params, {n: Uncertainty(shares[n], natural) for n, natural in by_member(whole.arrays).items()})


def with_packs(plan: Plan, packs: Sequence[Pack], updates: Sequence[Update]) -> list[Update]:
    """The updates, with those of each pack's members replaced by one."""
    free = [name for update in updates for name in update.names]
    packed = [PackedUpdate(plan, pack, names) for pack, names in packed_names(packs, free)]
    replaced = {name for update in packed for name in update.names}
    return [*(update for update in updates if replaced.isdisjoint(update.names)), *packed]


def are_finite(updates: Sequence[Update], params: Parameters) -> jax.Array:
    """For each parameter of the updates, whether it is finite. The members of a pack are judged together."""
    flags = [np.zeros(0, bool)]
    for update in updates:
        values = {name: params.values[name] for name in update.names}
        if isinstance(update, PackedUpdate):
            flags.append(jnp.full(len(values), jnp.isfinite(update.pack.joined(values)).all()))
        else:
            flags += [jnp.isfinite(value).all()[None] for value in values.values()]
    return jnp.concatenate(flags)


def packed_log_prior(scope: Scope, pack: Pack, names: Sequence[str], smoothing: Smoothing) -> Array | float:
    """E[log prior] of these members."""
    as_one = Scope(scope.plan, pack.as_one(scope, names))
    priors = {name: prior for name in names if (prior := pack.members[name].prior)}
    if not priors:
        return default_log_prior(as_one, pack.leader, smoothing)

    def rows_of_argument(key: str) -> Array:
        links = {name: prior.arguments[key] for name, prior in priors.items()}
        constants = {name: link.program.constants[link.node] for name, link in links.items()}
        return pack.joined({name: np.broadcast_to(x, scope.graph[name].shape) for name, x in constants.items()})

    first = priors[names[0]]
    arguments = {key: rows_of_argument(key) for key in first.arguments}
    total: Array | float = 0.0
    for coefficient, statistics in products_of(first):
        factors = []
        for key, statistic in statistics.items():
            if key == VALUE:
                factors.append(as_one.moment(pack.leader, statistic).data)
            else:
                factors.append(statistic.apply(*(arguments[k] for k in ([key] if isinstance(key, str) else key))))
        total += coefficient * jnp.sum(math.prod(factors))
    return total
