"""Starting a factorised Q inside the model's support.

Where a factor joins two blocks of Q and gives some of their states probability zero, even odds have F = infinity, and
no update of one block need lead out. Such a sample starts on one probable configuration instead. F is finite there,
and sweeps only lower it. Finding one is a constraint problem, which is solved on the host as an integer program.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import coo_array, hstack

from fedecomp.density.energy import batch_ones, expected_log_density, operands
from fedecomp.density.monomials import Density
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.graph import current
from fedecomp.tensors import LOG_ZERO, SAMPLE, Array, Tensor, add, contract, lift, plate_dims, safe_log

# Below this, a log probability holds LOG_ZERO, even if only with the weight of one cell in the largest table.
_IMPOSSIBLE = LOG_ZERO * 1e-12
# The search ends with a configuration whose log probability is within this share of the best.
_GAP = 0.1


class _Table(NamedTuple):
    """One factor as a function of its hidden discrete variables, with its plates flattened into elements.

    A *choice* is one state of one variable at one element. All of a sample's choices are numbered in one range.

    Attributes:
        log: (samples, elements, states of each variable...).
        counted: (samples, elements), false where the factor does not hold, as in padding.
        first_choices: For each variable, (elements,): the number of the choice of its state 0.
    """

    log: Array
    counted: Array
    first_choices: Sequence[Array]


def start_in_support(network: Network, scope: Scope) -> Posterior:
    """Q's discrete marginals: those of `scope`, but one configuration for each sample in which they reach a zero."""
    risky = [term for density in network.external if _may_block(network, density) for term in density.terms]
    if not risky:
        return Posterior()
    samples = scope.sizes[SAMPLE]
    is_outside = expected_log_density(scope, risky).expand({SAMPLE: samples}).data < _IMPOSSIBLE
    choices = _number_choices(network, scope)
    count = sum(numbers.data.size for numbers in choices.values())

    def search() -> Array:
        densities = [density for density in network.touching(choices) if not density.summands]
        tables = lax.stop_gradient([_tabulate(scope, density, choices) for density in densities])
        result = jax.ShapeDtypeStruct((samples, count), np.bool_)
        return jax.pure_callback(functools.partial(_search, count), result, tables, is_outside)

    chosen = lax.cond(is_outside.any(), search, lambda: jnp.zeros((samples, count), bool))
    discrete: dict[int, dict[tuple[str, ...], tuple[Tensor, ...]]] = {}
    for name, numbers in choices.items():
        one_hot = Tensor(chosen[:, numbers.data], (SAMPLE, *numbers.dims)).astype(scope.dtype)
        has_choice = one_hot.sum([name]).map(lambda total: total > 0)
        marginal = lift(jnp.where, has_choice, one_hot, scope.joint([name]))
        discrete.setdefault(scope.plan.position[name], {})[name,] = (marginal,)
    return Posterior(discrete=discrete)


def choose_in_support(
    logs: Array, scopes: Sequence[tuple[np.ndarray, Sequence[int]]], count: int, is_outside: Array
) -> Array:
    """The same search for a tabulated network: (choices, samples), with no choice in samples that are not outside.

    `logs` is (rows, samples). `scopes` holds each table's rows, and the first choice of each of its variables.
    """
    samples = logs.shape[1]

    def on_host(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        by_sample, counted = np.asarray(rows).T, np.ones((samples, 1), bool)
        tables = [_Table(by_sample[:, None, own], counted, [*np.vstack(firsts)]) for own, firsts in scopes]
        return _search(count, tables, wanted).T

    def search() -> Array:
        result = jax.ShapeDtypeStruct((count, samples), np.bool_)
        return jax.pure_callback(on_host, result, lax.stop_gradient(logs).astype(np.float32), is_outside)

    return lax.cond(is_outside.any(), search, lambda: jnp.zeros((count, samples), bool))


def _hidden_states(scope: Scope, density: Density) -> list[str]:
    return [name for name in scope.graph.states(density.factor.scope) if scope.is_hidden(name)]


def _may_block(network: Network, density: Density) -> bool:
    """Whether the density can be zero, and has discrete variables that are independent under Q."""
    states = [current(name) for name in network.graph.states(density.factor.scope) if current(name) in network.hidden]
    if density.factor.gaussian or len(states) < 2:
        return False
    first, *others = (network.plan.block_of[name] for name in states)
    return not first.eliminates or any(other is not first for other in others)


def _number_choices(network: Network, scope: Scope) -> dict[str, Tensor]:
    """For each hidden discrete variable, the numbers of its choices: (plates..., states)."""
    choices, count = {}, 0
    names = [name for block in network.blocks for name in block.discrete]
    for name in names:
        variable = scope.graph[name]
        dims = plate_dims(variable.plates)[:-1]
        shape = (*(scope.sizes[dim] for dim in dims), variable.states)
        choices[name] = Tensor(count + lax.iota(np.int32, math.prod(shape)).reshape(shape), (*dims, name))
        count += math.prod(shape)
    return choices


def _tabulate(scope: Scope, density: Density, choices: dict[str, Tensor]) -> _Table:
    factor, states = density.factor, _hidden_states(scope, density)
    variable = factor.variable
    plates = {dim: scope.sizes[dim] for dim in plate_dims(variable.plates)[:-1]}
    elements = {SAMPLE: scope.sizes[SAMPLE]} | plates
    sizes = {name: scope.graph[name].states for name in states}
    weights = [*scope.step_mask(variable, factor.step), *scope.outside(variable.plates, ())]
    common = [*weights, *scope.known_mask(factor), *batch_ones(factor)]
    logs = [scope.expect([*operands(scope, term), *common], (*elements, *states), states) for term in density.terms]
    first_choices = []
    for name in states:
        allowed = scope.step(name, scope.evidence(current(name))).rename({current(name): name})
        logs.append(allowed.map(safe_log))
        first = scope.step(name, choices[current(name)].at(current(name), 0))
        first_choices.append(first.expand(plates).data.ravel())
    # The host gets float32, which needs no setting of JAX's in the thread that calls it.
    log = add(logs).expand(elements | sizes).data.astype(np.float32)
    counted = contract(weights, elements).expand(elements).data > 0
    count = scope.sizes[SAMPLE]
    return _Table(log.reshape(count, -1, *sizes.values()), counted.reshape(count, -1), first_choices)


def _search(count: int, tables: Sequence[_Table], wanted: np.ndarray) -> np.ndarray:
    """(samples, choices): a configuration for each wanted sample, and no choice where there is none."""
    tables, wanted = jax.device_get((tables, wanted))
    chosen = np.zeros((len(wanted), count), bool)
    problems = np.hstack([x.reshape(len(wanted), -1) for table in tables for x in (table.log, table.counted)])
    for sample in np.flatnonzero(wanted).tolist():
        if sample and wanted[sample - 1] and np.array_equal(problems[sample], problems[sample - 1]):
            chosen[sample] = chosen[sample - 1]  # A batch is filled up with copies of its last sample.
        else:
            program = _IntegerProgram()
            for table in tables:
                program.add(table, sample)
            chosen[sample, program.solve()] = True
    return chosen


class _IntegerProgram:
    """The search for one sample's most probable configuration.

    There is an unknown in [0, 1] for each possible *cell* of each table at each element, and a binary one for each
    choice. It maximises the sum of the cells times their log probabilities, under two kinds of equation:

        for each table and element:     the sum of its cells = 1;
        and for each of their choices:  the sum of the cells that agree with it - the choice = 0.

    Attributes:
        gains: The cells' log probabilities.
        totals: The equations' right-hand sides.
        of_cells, of_choices: (2, entries) arrays, of an equation's number and that of a cell or choice in it.
    """

    def __init__(self) -> None:
        self.gains: list[np.ndarray] = []
        self.totals: list[np.ndarray] = []
        self.of_cells: list[np.ndarray] = []
        self.of_choices: list[np.ndarray] = []
        self.cell_count = self.equation_count = 0

    def _new_cells(self, gains: np.ndarray) -> np.ndarray:
        self.gains.append(gains)
        self.cell_count += len(gains)
        return np.arange(self.cell_count - len(gains), self.cell_count)

    def _new_equations(self, count: int, total: float) -> np.ndarray:
        self.totals.append(np.full(count, total))
        self.equation_count += count
        return np.arange(self.equation_count - count, self.equation_count)

    def add(self, table: _Table, sample: int) -> None:
        counted = np.asarray(table.counted[sample])
        log = np.asarray(table.log[sample])[counted]
        elements, *sizes = log.shape
        possible = np.nonzero(log > _IMPOSSIBLE)
        cells = self._new_cells(log[possible])
        element_of_cell, *states_of_cell = possible

        by_element = self._new_equations(elements, total=1)
        self.of_cells.append(np.stack([by_element[element_of_cell], cells]))
        for state_of_cell, size, first in zip(states_of_cell, sizes, table.first_choices, strict=True):
            by_choice = self._new_equations(elements * size, total=0)
            choices = np.asarray(first)[counted, None] + np.arange(size)
            self.of_cells.append(np.stack([by_choice[element_of_cell * size + state_of_cell], cells]))
            self.of_choices.append(np.stack([by_choice, choices.ravel()]))

    def solve(self) -> np.ndarray:
        """The numbers of the choices that are made; none if the sample is impossible."""
        from scipy.optimize import Bounds, LinearConstraint, milp  # Slow to import, and seldom needed.

        equations, choices = np.hstack(self.of_choices)
        used, columns = np.unique(choices, return_inverse=True)
        of_choices = self._matrix(equations, columns, len(used))
        equations, cells = np.hstack(self.of_cells)
        of_cells = self._matrix(equations, cells, self.cell_count)
        totals = np.concatenate(self.totals)
        solution = milp(
            -np.concatenate([*self.gains, np.zeros(len(used))]),
            integrality=np.arange(self.cell_count + len(used)) >= self.cell_count,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(hstack([of_cells, -of_choices]), totals, totals),
            options={"mip_rel_gap": _GAP},
        )
        if solution.x is None:
            return used[:0]
        return used[solution.x[self.cell_count :] > 0.5]

    def _matrix(self, equations: np.ndarray, unknowns: np.ndarray, width: int) -> coo_array:
        return coo_array((np.ones(len(equations)), (equations, unknowns)), (self.equation_count, width))
