"""The free members of a pack as one parameter, for as long as EM works on them.

The first of them *leads*: under its name, `Parameters` holds the draws of all as (rows, the axes of one draw...), and
the others' names are absent. No two share a factor, and conjugate updates and priors treat all draws alike, so the
leader's update is that of each. Joining and splitting are done on the host; compiled code meets few arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.packs import Pack
from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.families import VALUE
from fedecomp.graph import Variable
from fedecomp.learning.m_step.update import Uncertainty, Updated
from fedecomp.plan import products_of
from fedecomp.tensors import Array


class Joining:
    """Between parameters by name and joined ones. Without packs it changes nothing.

    Attributes:
        groups: By leader, its pack and the names that it stands for.
        leader_of: By each of those names, its leader.
    """

    def __init__(self, packs: Sequence[Pack], fixed: Collection[str]) -> None:
        free = [(pack, [name for name in pack.members if name not in fixed]) for pack in packs]
        self.groups = {names[0]: (pack, names) for pack, names in free if len(names) > 1}
        self.leader_of = {name: leader for leader, (_, names) in self.groups.items() for name in names}

    def is_led(self, name: str) -> bool:
        return self.leader_of.get(name, name) != name

    def variable(self, variable: Variable) -> Variable:
        """With the shape that it has while it is joined."""
        if variable.name not in self.groups:
            return variable
        pack, names = self.groups[variable.name]
        rows = sum(pack.members[name].variable.size for name in names) // math.prod(pack.draw_shape)
        return replace(variable, shape=(rows, *pack.draw_shape))

    def join_arrays(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """The entries are arrays, or tuples of them. Those that are joined already stay."""
        joined = dict(by_name)
        for leader, (pack, names) in self.groups.items():
            if names[-1] in joined:
                joined[leader] = jax.tree.map(pack.stacked, *(joined.pop(name) for name in names))
        return joined

    def split_arrays(self, joined: Mapping[str, Any]) -> dict[str, Any]:
        by_name = dict(joined)
        for leader, (pack, names) in self.groups.items():
            if leader in joined and names[-1] not in joined:
                arrays, structure = jax.tree.flatten(joined[leader])
                by_member = zip(*(pack.unstacked(array, names) for array in arrays), strict=True)
                by_name.update(zip(names, (jax.tree.unflatten(structure, own) for own in by_member), strict=True))
        # In the order of a dict that has passed through compiled code.
        return dict(sorted(by_name.items()))

    def join(self, updated: Updated) -> Updated:
        if not self.groups:
            return updated
        arrays = self.join_arrays({name: posterior.arrays for name, posterior in updated.posteriors.items()})
        log_q = dict.fromkeys(arrays, 0.0)
        for name, posterior in updated.posteriors.items():
            log_q[self.leader_of.get(name, name)] += np.asarray(posterior.expected_log_q)
        posteriors = {name: Uncertainty(log_q[name], arrays[name]) for name in arrays}
        return Updated(_by_field(self.join_arrays, updated.params), posteriors, updated.memory)

    def split(self, updated: Updated) -> Updated:
        """Only the sum of E[log q] over the parameters is ever read, so the leader keeps all of its group's."""
        if not self.groups:
            return updated
        arrays = self.split_arrays({name: posterior.arrays for name, posterior in updated.posteriors.items()})
        log_q = {name: posterior.expected_log_q for name, posterior in updated.posteriors.items()}
        posteriors = {name: Uncertainty(log_q.get(name, np.zeros(())), arrays[name]) for name in arrays}
        return Updated(_by_field(self.split_arrays, updated.params), posteriors, updated.memory)


def _by_field(function: Callable[[Any], Any], params: Parameters) -> Parameters:
    """Each field is a mapping by name."""
    return Parameters(*map(function, params))


def declared_log_priors(scope: Scope, packs: Sequence[Pack], names: Collection[str]) -> dict[str, Array | float]:
    """By leader among `names` whose members have declared priors, the sum of their E[log prior]."""
    groups = [(pack, joined) for pack in packs if (joined := pack.joined_in(scope.params))]
    wanted = [(pack, joined) for pack, joined in groups if joined[0] in names and pack.members[joined[0]].prior]
    return {joined[0]: _declared_log_prior(scope, pack, joined) for pack, joined in wanted}


def _declared_log_prior(scope: Scope, pack: Pack, names: Sequence[str]) -> Array | float:
    """The priors' family, with their constant arguments stacked like the draws."""
    priors = [prior for name in names if (prior := pack.members[name].prior)]

    def stacked(key: str) -> np.ndarray:
        links = [(prior.arguments[key], prior.variable.shape) for prior in priors]
        return pack.stacked(*(np.broadcast_to(link.program.constants[link.node], shape) for link, shape in links))

    arguments, is_free = {key: stacked(key) for key in priors[0].arguments}, scope.free_entries(names[0])
    total: Array | float = 0.0
    for coefficient, statistics in products_of(priors[0]):
        factors = []
        for key, statistic in statistics.items():
            if key == VALUE:
                moment = scope.moment(names[0], statistic).data
                factors.append(moment if is_free is None else jnp.where(is_free, moment, 0))
            else:
                factors.append(statistic.apply(*(arguments[k] for k in ([key] if isinstance(key, str) else key))))
        total += coefficient * jnp.sum(math.prod(factors))
    return total
