"""What densities are evaluated in: a plan, its parameters, a batch of samples, and their Q.

A `Scope` gives the operands of an expectation by name: values and moments of continuous variables, the values of
links, Q's marginals of states, and the weights and masks of plates. `expect` contracts them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jax import lax

from fedecomp.density import links
from fedecomp.density.state import Batch, Parameters, Posterior, Potential
from fedecomp.families import Statistic, support_of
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
    is_node,
    is_plate,
    is_state,
    lift,
    materialised,
    multiply,
    plate_dim,
    plate_dims,
)
from fedecomp.tensors.linear import MATRIX, transposed
from fedecomp.tensors.relations import Relation, Shift


@dataclass(frozen=True)
class Constants:
    """What does not depend on Q, once it has been computed. All scopes with the same parameters and batch share it.

    Attributes:
        tensors: By term, its table; and by atom, its value.
        probabilities: By term, the exponential of its table, if observed categories are looked up in that.
        potentials: By density, its potentials for the one block that it stands in.
    """

    tensors: dict[Hashable, Tensor] = field(default_factory=dict)
    probabilities: dict[Hashable, Tensor] = field(default_factory=dict)
    potentials: dict[Hashable, list[Potential]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Scope:
    """Reads values, moments and marginals by name. It never changes: another Q gives another scope.

    Without a batch, it reads the parameters alone.

    Attributes:
        dtype: The precision of the work on the samples.
        before: In an M-step, the parameters that Q was inferred under.
    """

    plan: Plan
    params: Parameters
    batch: Batch = field(default_factory=Batch)
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float64))
    posterior: Posterior = field(default_factory=Posterior)
    before: Parameters | None = None
    constants: Constants = field(default_factory=Constants)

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
        return dataclasses.replace(self, params=params, before=self.before or self.params, constants=Constants())

    def at_old_params(self) -> Scope:
        """With the parameters that Q was inferred under."""
        return self if self.before is None or self.before is self.params else self.with_params(self.before)

    def is_hidden(self, name: str) -> bool:
        """Whether Q covers this variable in this batch."""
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
        value, known = self.value(name), self.batch.present[name]
        return lift(lambda state, x, is_known: (state == x) | ~is_known, states, value, known).astype(self.dtype)

    def value(self, name: str) -> Tensor:
        """A parameter, data, a point estimate, a latent at its quadrature nodes, or a plate's index."""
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
        belief = self.posterior.continuous.get(name, {})
        if "moments" in belief:
            return belief["moments"][which]
        # It is a point estimate.
        result = links.apply(self.value(name), statistic.apply, variable.dims, statistic.reduces)
        return result if variable.shared else result.map(materialised)

    def free_entries(self, name: str) -> Array | None:
        """False where a variable is held at zero, and so is no part of its prior. None if no entry can be.

        A mask holds an entry there. So does a start: a shared probability or rate that is exactly 0 stays so, and so
        does the probability of failure where that of success is exactly 1.
        """
        variable = self.graph[name]
        support = support_of(variable.support)
        if not variable.shared or not support.is_nonnegative or self.plan.rule_of[name].posterior:
            return variable.mask
        value = self.params.values[name]
        is_free = value != 0
        if support.is_probability and not support.is_simplex:
            is_free &= value != 1
        return is_free if variable.mask is None else is_free & variable.mask

    def origin(self, name: str) -> Array:
        """Where a real variable is centred before it is squared."""
        return self.params.locations[current(name)]

    def mean(self, name: str) -> Tensor:
        """A local variable less its origin, flattened along `%0`."""
        variable = self.graph[name]
        if self.plan.is_gaussian(name):
            return self.step(name, self.posterior.continuous[variable.name]["mean"])
        value = self.value(name)
        others = {dim: size for dim, size in value.sizes.items() if dim not in variable.dims}
        flat = value.array([*variable.dims, *others]).reshape(variable.size, *others.values())
        return Tensor(flat - self.origin(name).reshape(-1, *[1] * len(others)), ("%0", *others))

    def covariance(self, a: str, b: str) -> Tensor:
        """Between two variables of one Gaussian factor, along `%0` and `%1`."""
        if is_lagged(a) and is_lagged(b):
            return self.step(a, self.covariance(current(a), current(b)))
        beliefs = self.posterior.continuous
        if f"covariance with {b}" in beliefs.get(a, {}):
            return beliefs[a][f"covariance with {b}"]
        if f"covariance with {a}" in beliefs.get(b, {}):
            return transposed(beliefs[b][f"covariance with {a}"])
        return Tensor(np.zeros((self.graph[a].size, self.graph[b].size)), MATRIX)

    def evaluate(
        self,
        link: Link,
        dims: Sequence[str],
        droppable: Collection[str] = (),
        compute: Callable[[links.Run], Array] = lambda run: run(),
        *,
        replace: Mapping[str, Tensor | None] | None = None,
        run: links.Evaluator | None = None,
    ) -> Tensor:
        """A link for all states and elements: `links.evaluate`, with this scope's values as the inputs.

        `replace` gives other values for some inputs. One that it maps to None is left for `compute` to pass to `run`.
        """
        replace = replace or {}
        inputs, ranges = {}, {}
        for name in sorted(link.inputs):
            if name in replace:
                if (replacement := replace[name]) is not None:
                    inputs[name] = replacement
            elif is_plate(name):
                ranges[name] = self.sizes[name]
            elif self.graph[name].enumerated:
                ranges[name] = self.graph[name].states
            else:
                inputs[name] = self.value(name)

        # The link is evaluated at all elements and masked afterwards, which would keep a NaN. So wherever its factor
        # does not hold, it gets the inputs of an element where it does.
        if factor := self.graph.factor_of.get(link):
            inputs |= self._stand_ins(factor, {name: x for name, x in inputs.items() if name not in replace})
            if factor.step == "rest" and _computes_with(link, factor.variable.time, ranges):
                time = factor.variable.time
                steps = np.arange(ranges.pop(time), dtype=np.int32)
                inputs[time] = Tensor(np.maximum(steps, 1), (time,))
        return links.evaluate(link, inputs, ranges, dims, droppable, compute, run)

    def _stand_ins(self, factor: Factor, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The data among a link's inputs, made valid where the factor does not hold.

        That is in padding, beside a missing value, and at the first step under `then=`, where a time difference is 0.
        """
        variable = factor.variable
        names = [name for name in inputs if self.graph[name].is_data and self.graph[name].plates == variable.plates]
        if set(names) <= {variable.name}:
            return {}
        masks = self.masks(factor) + [mask for plate in variable.plates for mask in self.valid(plate_dim(plate))]
        if not masks:
            return {}
        weight = multiply(masks).max(variable.dims).expand(self.shape((), variable.plates))
        holds = weight.map(lambda x: x > 0)
        return {name: links.with_stand_in(inputs[name], holds) for name in names}

    def marginal(self, dims: Iterable[str]) -> list[Operand]:
        """Operands whose product, summed over any other states, is Q's marginal over these."""
        operands: list[Operand] = []
        by_block: dict[int, list[str]] = {}
        for dim in sorted(set(dims)):
            if is_node(dim):
                operands.append(self._node_weights(dim[1:]))
            elif self.is_hidden(dim):
                by_block.setdefault(self.plan.position[current(dim)], []).append(dim)
            elif current(dim) in self.batch.values:
                operands.append(Index(dim, self.graph[dim].states, self.value(dim)))
            else:
                # A bag that is laid out densely has no values: element k of its plate stands for category k.
                operands.append(Index(dim, self.graph[dim].states, self.graph[dim].time))
        for block, names in by_block.items():
            operands += self._clique(block, names)
        return operands

    def _node_weights(self, name: str) -> Tensor:
        variable = self.graph[name]
        belief = self.posterior.continuous[variable.name]
        return self.step(name, self.plan.continuous[variable.name].weights(variable, belief))

    def _clique(self, block: int, names: Sequence[str]) -> Sequence[Operand]:
        """The marginal of some states of the block at this position in the plan."""
        if self.posterior.packed is not None:
            return [self.posterior.packed.covering(names)]
        if moved := settle_lag(self.graph, names):
            # All are from the step before, so it is their present marginal, read one step back.
            present = [moved.get(name, name) for name in names]
            joint = self.joint(present, self._clique(block, present))
            relation = self.relation(self.graph[next(iter(moved))])
            return [relation.read(joint).rename({name: lagged(name) for name in moved.values()})]
        cliques = self.posterior.discrete[block]
        if covering := [states for states in cliques if set(names) <= set(states)]:
            return cliques[min(covering, key=len)]
        # States that share no clique are independent under Q.
        return [operand for name in names for operand in self._clique(block, [name])]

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
        if excerpt.length is None:
            return []
        return [lift(lax.lt, self.value(time), excerpt.length).astype(self.dtype)]

    def outside(self, plates: Iterable[str], inside: Collection[str]) -> list[Operand]:
        """The weights of those `plates` that are not among the plates `inside`."""
        return self.weights(plate_dim(plate) for plate in plates if plate not in inside)

    def step_mask(self, variable: Variable, step: str) -> list[Tensor]:
        """The mask of the "first" step of a chain, or of the "rest". For all steps (""), there is none."""
        if not step:
            return []
        relation = self.relation(variable)
        return [relation.roots(self.dtype) if step == "first" else relation.others(self.dtype)]

    def known_mask(self, factor: Factor) -> list[Tensor]:
        """The mask of the draws of an observed variable that are not wholly missing, unless Q covers the missing."""
        variable = factor.variable
        if variable.name not in self.batch.present or self.is_hidden(variable.name):
            return []
        event_axes = set(variable.dims) - set(factor.batch_dims)
        return [self.batch.present[variable.name].astype(self.dtype).max(event_axes)]

    def masks(self, factor: Factor) -> list[Tensor]:
        """Their product is 1 where the factor holds, padding aside."""
        return self.step_mask(factor.variable, factor.step) + self.known_mask(factor)

    def expect(
        self, operands: Sequence[Operand], keep: Collection[str] = (SAMPLE,), free: Collection[str] = ()
    ) -> Tensor:
        """Contract under Q: every state is averaged over, except the `free` ones."""
        states = {dim for operand in operands if isinstance(operand, Tensor) for dim in operand.dims}
        averaged = [dim for dim in states.union(keep) if is_state(dim) and dim not in free]
        return contract([*operands, *self.marginal(averaged)], keep).astype(self.dtype)


def _computes_with(link: Link, index: str, ranges: Collection[str]) -> bool:
    """Whether a link reads a plate's index, and looks up no table by it."""
    return index in ranges and not any(index in axes.values() for _, axes in link.lookups)
