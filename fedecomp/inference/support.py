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
from scipy.optimize import Bounds, LinearConstraint, milp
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
    """The discrete blocks' even odds in `scope`, but one configuration for each sample in which those reach a zero."""
    cut = [term for density in network.external if _may_block(network, density) for term in density.terms]
    if not cut:
        return Posterior()
    samples = {SAMPLE: scope.sizes[SAMPLE]}
    outside = expected_log_density(scope, cut).expand(samples).data < _IMPOSSIBLE
    choices = _number_choices(network, scope)
    result = jax.ShapeDtypeStruct((scope.sizes[SAMPLE], sum(c.data.size for c in choices.values())), np.bool_)

    def search() -> Array:
        densities = [density for density in network.touching(choices) if not density.summands]
        tables = lax.stop_gradient([_tabulate(scope, density, choices) for density in densities])
        return jax.pure_callback(functools.partial(_search, result.shape[1]), result, tables, outside)

    chosen = lax.cond(outside.any(), search, lambda: jnp.zeros(result.shape, bool))
    discrete: dict[int, dict[tuple[str, ...], tuple[Tensor, ...]]] = {}
    for name, numbers in choices.items():
        point = Tensor(chosen[:, numbers.data], (SAMPLE, *numbers.dims)).astype(scope.dtype)
        found = point.sum([name]).map(lambda total: total > 0)
        position = scope.plan.position[name]
        discrete.setdefault(position, {})[name,] = (lift(jnp.where, found, point, scope.joint([name])),)
    return Posterior(discrete=discrete)


def _hidden_states(scope: Scope, density: Density) -> list[str]:
    return [name for name in scope.graph.states(density.factor.scope) if scope.is_hidden(name)]


def _may_block(network: Network, density: Density) -> bool:
    """Whether the density can be zero, and has discrete variables that are independent under Q."""
    states = [current(name) for name in network.graph.states(density.factor.scope) if current(name) in network.hidden]
    blocks = [network.plan.block_of[name] for name in states]
    independent = len(states) > 1 and (len(set(blocks)) > 1 or not blocks[0].eliminates)
    return independent and not density.factor.gaussian


def _number_choices(network: Network, scope: Scope) -> dict[str, Tensor]:
    """For each hidden discrete variable, the numbers of its choices: (plates..., states)."""
    choices, count = {}, 0
    for name in (name for block in network.blocks for name in block.discrete):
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
        logs.append(scope.step(name, scope.evidence(current(name))).rename({current(name): name}).map(safe_log))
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
    rows = np.hstack([x.reshape(len(wanted), -1) for table in tables for x in (table.log, table.counted)])
    for sample in np.flatnonzero(wanted).tolist():
        if sample and wanted[sample - 1] and np.array_equal(rows[sample], rows[sample - 1]):
            chosen[sample] = chosen[sample - 1]  # A chunk is filled up with copies of its last sample.
        else:
            chosen[sample, _solve(tables, sample)] = True
    return chosen


def _solve(tables: Sequence[_Table], sample: int) -> np.ndarray:
    """The choices of one probable configuration.

    There is an unknown for each possible cell of each table at each element, and a binary one for each choice.
    Maximise the cells' log probabilities, where each element takes one cell, and where the cells that agree with a
    choice add up to it.
    """
    gains, totals, rows, cells, choice_rows, choices = [], [], [], [], [], []
    row_count = cell_count = 0
    for table in tables:
        counted = table.counted[sample]
        log = table.log[sample, counted]
        element, *states = possible = np.nonzero(log > _IMPOSSIBLE)
        own_cells = cell_count + np.arange(len(element))
        gains.append(log[possible])
        rows.append(row_count + element)
        cells.append(own_cells)
        totals.append(np.ones(len(log)))
        row_count, cell_count = row_count + len(log), cell_count + len(element)
        for state, size, first in zip(states, log.shape[1:], table.first_choices, strict=True):
            rows.append(row_count + element * size + state)
            cells.append(own_cells)
            choice_rows.append(row_count + np.arange(len(log) * size))
            choices.append((first[counted, None] + np.arange(size)).ravel())
            totals.append(np.zeros(len(log) * size))
            row_count += len(log) * size
    used, columns = np.unique(np.concatenate(choices), return_inverse=True)
    of_cells = _ones_at(np.concatenate(rows), np.concatenate(cells), (row_count, cell_count))
    of_choices = _ones_at(np.concatenate(choice_rows), columns, (row_count, len(used)))
    total = np.concatenate(totals)
    solution = milp(
        -np.concatenate([*gains, np.zeros(len(used))]),
        integrality=np.arange(cell_count + len(used)) >= cell_count,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(hstack([of_cells, -of_choices]), total, total),
        options={"mip_rel_gap": _GAP},
    )
    return used[:0] if solution.x is None else used[solution.x[cell_count:] > 0.5]


def _ones_at(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> coo_array:
    return coo_array((np.ones(len(rows)), (rows, columns)), shape)
