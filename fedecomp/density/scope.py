"""What densities are evaluated in: a plan, its parameters, a batch of samples, and their Q."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density import links
from fedecomp.density.state import Batch, Parameters, Posterior
from fedecomp.families import Statistic
from fedecomp.graph import Factor, Graph, Link, Variable, current, is_lagged, lagged
from fedecomp.plan import Plan, node_dim, settle_lag
from fedecomp.tensors import (
    SAMPLE,
    Array,
    Index,
    Ones,
    Operand,
    Tensor,
    contract,
    is_plate,
    is_state,
    lift,
    materialised,
    multiply,
    plate_dim,
    plate_dims,
)
from fedecomp.tensors.relations import Relation, Shift


@dataclass(frozen=True, eq=False)
class Scope:
    """Reads values, moments and marginals by name. It never changes: another Q gives another scope.

    Without a batch, it reads the parameters alone.

    Attributes:
        dtype: The precision of the work on the samples.
        before: In an M-step, the parameters that Q was inferred under.
        constants: Tables, atoms and potentials that do not depend on Q, once they have been computed.
    """

    plan: Plan
    params: Parameters
    batch: Batch = field(default_factory=Batch)
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float64))
    posterior: Posterior = field(default_factory=Posterior)
    before: Parameters | None = None
    constants: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each plate's dimension, and of the samples'."""
        return {plate_dim(plate): length for plate, length in self.graph.capacities.items()} | dict(self.batch.shape)

    def under(self, posterior: Posterior) -> Scope:
        """With this Q."""
        return dataclasses.replace(self, posterior=posterior)

    def updated(self, part: Posterior) -> Scope:
        """With some blocks of Q replaced."""
        return self.under(self.posterior | part)

    def with_params(self, params: Parameters) -> Scope:
        """With Q held, and other parameters."""
        return dataclasses.replace(self, params=params, before=self.before or self.params, constants={})

    def at_old_params(self) -> Scope:
        """With the parameters that Q was inferred under."""
        return self if self.before is None or self.before is self.params else self.with_params(self.before)

    def is_hidden(self, name: str) -> bool:
        """Whether Q covers this variable in this chunk."""
        name = current(name)
        return name in self.plan.block_of and (not self.graph[name].is_data or name in self.batch.present)

    def shape(self, states: Iterable[str], plates: Iterable[str]) -> dict[str, int]:
        """The dimensions of a tensor over these states, for each element of these plates."""
        return {name: self.graph[name].states for name in states} | {dim: self.sizes[dim] for dim in plate_dims(plates)}

    def relation(self, variable: Variable) -> Relation:
        """The map from each element of the variable's plate to the one that `last` refers to."""
        return self.batch.relations.get(variable.time) or Shift(variable.time, self.sizes[variable.time])

    def step(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor about a variable, read at the element that `name` refers to."""
        if not is_lagged(name):
            return tensor
        if self.graph[name].time in tensor.dims:
            tensor = self.relation(self.graph[name]).read(tensor)
        return tensor.rename({node_dim(current(name)): node_dim(name)})

    def evidence(self, name: str) -> Tensor:
        """1 for each state that a hidden discrete variable may have, 0 for those that the data rules out."""
        variable = self.graph[name]
        if not variable.is_data:
            return Tensor(np.ones(variable.states, self.dtype), (name,))
        states = Tensor(np.arange(variable.states, dtype=np.int32), (name,))
        allowed = lift(
            lambda state, x, known: (state == x) | ~known, states, self.value(name), self.batch.present[name]
        )
        return allowed.astype(self.dtype)

    def value(self, name: str) -> Tensor:
        """A variable that has one value: a parameter, data, a point estimate, or a latent at its quadrature nodes."""
        if is_plate(name):
            return Tensor(lax.iota(np.int32, self.sizes[name]), (name,))
        variable = self.graph[name]
        if variable.shared:
            return Tensor(self.params.values[name], variable.dims)
        if variable.is_data:
            return self.step(name, self.batch.values[variable.name])
        belief = self.posterior.continuous[variable.name]
        return self.step(name, self.plan.continuous[variable.name].values(variable, belief))

    def moment(self, name: str, statistic: Statistic) -> Tensor:
        """E[statistic] of a conjugate variable."""
        variable, conjugate = self.graph[name], self.plan.conjugates[name]
        which = conjugate.statistics.index(statistic)
        own = variable.dims[: len(variable.dims) - statistic.reduces]
        if name in self.params.moments:
            return Tensor(self.params.moments[name][which], own)
        if "moments" in self.posterior.continuous.get(name, {}):
            return self.posterior.continuous[name]["moments"][which]
        result = links.apply(self.value(name), statistic.apply, variable.dims, statistic.reduces)
        return result if variable.shared else result.map(materialised)

    def origin(self, name: str) -> Array:
        """Where a real variable is centred before it is squared."""
        return self.params.locations[current(name)]

    def mean(self, name: str) -> Tensor:
        """A local variable less its origin, flattened along `%0`."""
        variable = self.graph[name]
        if self.plan.is_gaussian(name):
            return self.step(name, self.posterior.continuous[variable.name]["mean"])
        value = self.value(name)
        named = [dim for dim in value.dims if dim not in variable.dims]
        data = value.array([*variable.dims, *named]).reshape(variable.size, *(value.sizes[dim] for dim in named))
        return Tensor(data - self.origin(name).reshape(-1, *[1] * len(named)), ("%0", *named))

    def covariance(self, a: str, b: str) -> Tensor:
        """Between two variables of one Gaussian factor, along `%0` and `%1`."""
        if is_lagged(a) and is_lagged(b):
            return self.step(a, self.covariance(current(a), current(b)))
        for first, second, names in ((a, b, {}), (b, a, {"%0": "%1", "%1": "%0"})):
            if (found := self.posterior.continuous.get(first, {}).get(f"covariance with {second}")) is not None:
                return found.rename(names)
        return Tensor(np.zeros((self.graph[a].size, self.graph[b].size)), ("%0", "%1"))

    def evaluate(
        self,
        link: Link,
        dims: Sequence[str],
        droppable: Collection[str] = (),
        compute: Callable[[links.Run], Any] = lambda run: run(),
        *,
        replace: Mapping[str, Tensor | None] | None = None,
        run: links.Run | None = None,
    ) -> Tensor:
        """`links.evaluate` on this scope's values. An input that `replace` maps to None is left to `compute`."""
        inputs, ranges, replace = {}, {}, replace or {}
        for name in sorted(link.inputs):
            if name in replace:
                inputs[name] = replace[name]
            elif is_plate(name) or self.graph[name].enumerated:
                ranges[name] = self.sizes[name] if is_plate(name) else self.graph[name].states
            else:
                inputs[name] = self.value(name)
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        factor = self.graph.factor_of.get(link)
        if factor is not None:
            given |= self._stand_ins(factor, {name: x for name, x in given.items() if name not in replace})
            time = factor.variable.time if factor.step == "rest" else ""
            if time in ranges and not any(time in axes.values() for _, axes in link.lookups):
                given[time] = Tensor(np.maximum(np.arange(ranges.pop(time), dtype=np.int32), 1), (time,))
        return links.evaluate(link, given, ranges, dims, droppable, compute, run)

    def _stand_ins(self, factor: Factor, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The data among a link's inputs, with an element where the factor holds put wherever it does not.

        A link is evaluated at all elements and masked afterwards, which would keep a NaN. But its data may be invalid
        in padding, beside a missing value, or at the first step under `then=`, where a time difference is 0.
        """
        variable = factor.variable
        names = [name for name in inputs if self.graph[name].is_data and self.graph[name].plates == variable.plates]
        if set(names) <= {variable.name}:
            return {}
        masks = [*self.masks(factor), *(mask for plate in variable.plates for mask in self.valid(plate_dim(plate)))]
        if not masks:
            return {}
        elements = self.shape((), variable.plates)
        holds = multiply(masks).max(variable.dims).expand(elements).data > 0

        def filled(tensor: Tensor) -> Tensor:
            own = {dim: size for dim, size in tensor.sizes.items() if dim not in elements}
            data = tensor.expand(own | elements).data
            stand_in = jnp.where(holds.any(), data.reshape(*own.values(), -1)[..., holds.argmax()], 1)
            stand_in = stand_in.astype(data.dtype).reshape(*own.values(), *[1] * holds.ndim)
            return Tensor(jnp.where(holds, data, stand_in), (*own, *elements))

        return {name: filled(inputs[name]) for name in names}

    def marginal(self, dims: Iterable[str]) -> list[Operand]:
        """Operands whose product, summed over any other states, is Q's marginal over these."""
        operands: list[Operand] = []
        groups: dict[int, list[str]] = {}
        for dim in sorted(set(dims)):
            if dim[0] == "~":
                operands.append(self._node_weights(dim[1:]))
            elif self.is_hidden(dim):
                groups.setdefault(self.plan.position[current(dim)], []).append(dim)
            else:
                codes = self.value(dim) if current(dim) in self.batch.values else self.graph[dim].time
                operands.append(Index(dim, self.graph[dim].states, codes))
        return operands + [tensor for block, names in groups.items() for tensor in self._clique(block, names)]

    def _node_weights(self, name: str) -> Tensor:
        variable = self.graph[name]
        belief = self.posterior.continuous[variable.name]
        return self.step(name, self.plan.continuous[variable.name].weights(variable, belief))

    def _clique(self, block: int, names: Sequence[str]) -> Sequence[Operand]:
        if moved := settle_lag(self.graph, names):
            present = [moved.get(name, name) for name in names]
            joint = self.joint(present, self._clique(block, present))
            back = {name: lagged(name) for name in moved.values()}
            return [self.relation(self.graph[next(iter(moved))]).read(joint).rename(back)]
        cliques = self.posterior.discrete[block]
        if covering := [states for states in cliques if set(names) <= set(states)]:
            return cliques[min(covering, key=len)]
        return [tensor for name in names for tensor in self._clique(block, [name])]

    def joint(self, names: Collection[str], operands: Sequence[Operand] | None = None) -> Tensor:
        """The marginal over these states as one tensor."""
        return contract(self.marginal(names) if operands is None else operands, {*names, *self.sizes})

    def weights(self, dims: Iterable[str]) -> list[Operand]:
        """How much each element counts when these plates, or the samples, are summed over."""
        return [self.batch.weights.get(dim) or Ones(dim, self.sizes[dim]) for dim in dims]

    def valid(self, time: str) -> list[Tensor]:
        """The mask of the steps that are not padding, if any is. An excerpt has real steps without weight."""
        excerpt = self.batch.excerpt
        if excerpt is None:
            return [self.batch.weights[time]] if time in self.batch.weights else []
        return [] if excerpt.length is None else [lift(lax.lt, self.value(time), excerpt.length).astype(self.dtype)]

    def outside(self, plates: Iterable[str], inside: Collection[str]) -> list[Operand]:
        """The weights of those `plates` that a variable standing `inside` others has to sum over."""
        return self.weights(plate_dim(plate) for plate in plates if plate not in inside)

    def step_mask(self, variable: Variable, step: str) -> list[Tensor]:
        """The mask of the "first" step of a chain, or of the "rest". For all steps (""), there is none."""
        if not step:
            return []
        relation = self.relation(variable)
        return [relation.roots(self.dtype) if step == "first" else relation.others(self.dtype)]

    def known_mask(self, factor: Factor) -> list[Tensor]:
        """Switches a childless observed variable off where it is missing."""
        variable = factor.variable
        if variable.name not in self.batch.present or self.is_hidden(variable.name):
            return []
        return [self.batch.present[variable.name].astype(self.dtype).max(set(variable.dims) - set(factor.batch_dims))]

    def masks(self, factor: Factor) -> list[Tensor]:
        return self.step_mask(factor.variable, factor.step) + self.known_mask(factor)

    def expect(
        self, operands: Sequence[Operand], keep: Collection[str] = (SAMPLE,), free: Collection[str] = ()
    ) -> Tensor:
        """Contract under Q: every state is averaged over, except the `free` ones."""
        states = {dim for operand in operands if isinstance(operand, Tensor) for dim in operand.dims}
        averaged = [dim for dim in states.union(keep) if is_state(dim) and dim not in free]
        return contract([*operands, *self.marginal(averaged)], keep).astype(self.dtype)
