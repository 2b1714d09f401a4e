"""What the kinds of block over discrete variables have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from fedecomp.density.energy import plates_of
from fedecomp.density.scope import Scope
from fedecomp.density.state import Cliques, Posterior, Potential
from fedecomp.graph import Variable
from fedecomp.inference.block import Block, by_sample, outer_shape
from fedecomp.tensors import Array, Tensor, multiply, reciprocal


class DiscreteBlock(Block):
    """Its part of Q is a set of marginals, the `Cliques`. It must set its `steps`."""

    def holding(self, scope: Scope, cliques: Cliques) -> Posterior:
        """The part of Q that gives this block these marginals."""
        return Posterior(discrete={scope.plan.position[self.names[0]]: cliques})

    def start(self, scope: Scope) -> Posterior:
        """Even odds for the states that the data allows."""
        cliques: dict[tuple[str, ...], tuple[Tensor]] = {}
        for name in self.discrete:
            allowed = scope.evidence(name)
            cliques[name,] = (multiply([allowed, allowed.sum([name]).map(reciprocal)]),)
        return self.holding(scope, cliques)

    def joints(self, scope: Scope, sets: Iterable[tuple[str, ...]]) -> Posterior:
        """For `carried`: the marginal of each set of states, as one tensor with all of its dimensions."""
        shapes = {states: scope.shape(states, plates_of(scope, states)) for states in sets}
        return self.holding(scope, {states: (scope.joint(states).expand(shape),) for states, shape in shapes.items()})

    def mean(self, scope: Scope, variable: Variable) -> Array:
        names = [copy.name for copy in variable.copies()]
        copies = [by_sample(scope, variable, scope.joint([name]), {name: variable.states}) for name in names]
        return jnp.stack(copies, -2).reshape(*outer_shape(scope, variable).values(), *variable.shape, variable.states)

    def distribution(self, variable: Variable, parameters: Sequence[np.ndarray], leading: int) -> dist.Distribution:
        (probabilities,) = parameters
        if variable.support is constraints.boolean:
            return dist.Bernoulli(probabilities[..., 1].clip(0, 1))
        return dist.Categorical(probabilities, validate_args=False)


def tempered(potentials: Iterable[Potential], power: Array) -> list[Potential]:
    """The potentials to a positive power. A zero stays a zero."""
    return [
        replace(potential, log=potential.as_log().map(lambda log: log * power.astype(log.dtype)), scaled=None)
        for potential in potentials
    ]
