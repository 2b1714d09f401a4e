"""Checking that no index leaves its table, since JAX would silently clamp or drop it.

Interval arithmetic clears nearly every index at no cost. One that it cannot clear is computed for every combination
of the states, the plate indices and the data's elements.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from types import EllipsisType

import jax
import numpy as np

from fedecomp.data import Dataset
from fedecomp.errors import DataError, DeclarationError
from fedecomp.graph.program import Interval
from fedecomp.graph.reads import Read
from fedecomp.graph.references import current, is_lagged, with_references
from fedecomp.graph.structure import Graph, Variable, plate_name
from fedecomp.settings import engine_settings
from fedecomp.tensors import is_plate, plate_dim

# Beyond this many combinations of states, their extremes and a random sample of them are tried.
MAX_COMBINATIONS = 2**20
_SAMPLED = 2**14
# The cells that are computed at once.
_CELLS = 2**18

Cases = dict[str, np.ndarray]
"""By input, its value in each case along the first axis."""


def check_indices(graph: Graph, data: Dataset | None = None) -> None:
    """Raise if an index can leave its table.

    Without `data` this checks the indices that the graph alone decides, and with `data` it checks the others.
    """
    if graph.doubtful_reads:
        with engine_settings():
            _check_reads(graph, data)
    if data is not None:
        _check_capacities(graph, data)


def _check_reads(graph: Graph, data: Dataset | None) -> None:
    inputs = _inputs_from_data(graph)
    free_plates = {plate_dim(plate) for plate, length in graph.plates.items() if not length}
    from_data = inputs | free_plates
    discrete = from_data.union(graph.ranges)
    ranges = {name: interval for name, interval in graph.ranges.items() if name not in inputs}
    if data is not None:
        ranges |= _ranges_in(data)

    for read in graph.doubtful_reads:
        if not read.index_inputs <= discrete:
            continue  # It depends on a continuous latent or a parameter, whose values cannot be listed.
        names = read.index_inputs | read.program.names(read.guards_within(discrete).values())
        needs_data = not names.isdisjoint(from_data)
        if needs_data != (data is not None) or read.stays_inside(ranges):
            continue
        for elements in _elements(graph, data, names, inputs):
            others = sorted(names.difference(elements))
            combinations = _combinations(read, {name: ranges[name] for name in others})
            fault = _first_fault(read, elements, combinations)
            if fault is not None:
                error = DataError if needs_data else DeclarationError
                raise error(_describe(read, fault))


def _inputs_from_data(graph: Graph) -> set[str]:
    """The inputs of the program that are checked at the values that the data holds, and not at all their states."""
    names: set[str] = set()
    for name, variable in graph.declared.items():
        # A given may have any of its categories only if the model asked for their number.
        is_unsized_given = variable.role == "given" and name not in graph.sizes
        if is_unsized_given or (variable.is_data and not variable.states):
            names.update(with_references(name))
    return names


def _ranges_in(data: Dataset) -> dict[str, Interval]:
    """The least and greatest value of each plate's index and of each integer input."""
    ranges: dict[str, Interval] = {}
    for plate, lengths in data.passed_lengths.items():
        ranges[plate_dim(plate)] = (0, max(int(lengths.max()), 1) - 1)
    for name, extent in data.extent.items():
        ranges |= dict.fromkeys(with_references(name), extent)
    return ranges


def _check_capacities(graph: Graph, data: Dataset) -> None:
    for plate, capacity in graph.capacities.items():
        if plate not in data.passed_lengths:
            continue
        longest = data.passed_lengths[plate].max()
        if longest > capacity:
            raise DataError(
                f"The index of plate {plate!r} reads a table of {capacity} entries, but a sample has {longest} "
                "elements. Give the table one entry for each, or keep the index inside it with jnp.clip."
            )


def _combinations(read: Read, ranges: Mapping[str, Interval]) -> Cases:
    """Every combination of values of the cells of these inputs, or a sample of them if they are too many."""
    shapes = {name: read.program.shapes[node] for node, name in read.program.inputs.items() if name in ranges}
    if not shapes:
        return {}
    cells = [math.prod(shape) for shape in shapes.values()]
    low, high = np.repeat([ranges[name] for name in shapes], cells, axis=0).astype(np.int32).T
    columns = np.split(_grid(low, high), np.cumsum(cells)[:-1], axis=1)
    return {name: column.reshape(-1, *shapes[name]) for name, column in zip(shapes, columns, strict=True)}


def _grid(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The integer points from `low` to `high`, as (points, cells). Of a large grid, random corners and points."""
    sizes = (high - low + 1).tolist()
    count = math.prod(sizes)
    if count <= MAX_COMBINATIONS:
        strides = np.cumprod([1, *sizes[:-1]])
        digits = np.arange(count)[:, None] // strides % sizes
        return (low + digits).astype(np.int32)
    rng = np.random.default_rng(0)
    shape = (_SAMPLED, len(sizes))
    # The chance of the high end rises from 0 to 1, so the sample runs from all low to all high.
    is_high = rng.random(shape) < np.linspace(0, 1, _SAMPLED)[:, None]
    return np.concatenate([np.where(is_high, high, low), rng.integers(low, high + 1, shape, np.int32)])


def _elements(graph: Graph, data: Dataset | None, names: Collection[str], inputs: Collection[str]) -> Iterator[Cases]:
    """The named inputs and plate indices at each element of the data, for some samples at a time.

    If none of `names` is among the data's `inputs`, there is one part, and it is empty.
    """
    variables = {name: graph[name] for name in sorted(names) if name in inputs}
    if data is None or not variables:
        yield {}
        return
    indexed_plates = [plate for plate in data.lengths if plate_dim(plate) in names]
    step = max(1, _CELLS // max(int(data.sample_lengths().max()), 1))
    for first in range(0, len(data), step):
        samples = np.arange(first, min(first + step, len(data)))
        yield _elements_of(data, samples, variables, indexed_plates)


def _elements_of(
    data: Dataset, samples: np.ndarray, variables: Mapping[str, Variable], indexed_plates: list[str]
) -> Cases:
    """One case for each element of these samples at which all the variables and references exist."""
    all_plates = [plate for variable in variables.values() for plate in variable.plates] + indexed_plates
    plates = list(dict.fromkeys(all_plates))
    padded = {plate: max(int(lengths[samples].max()), 1) for plate, lengths in data.lengths.items()}
    values = data.padded(samples, padded).values

    stepped = {variable.plates[-1] for name, variable in variables.items() if is_lagged(name)}
    *grids, sample = np.indices([*(padded[plate] for plate in plates), len(samples)], sparse=True)
    inside = np.ones(sample.shape, bool)
    for plate, grid in zip(plates, grids, strict=True):
        first = 1 if plate in stepped else 0
        inside = inside & (grid >= first) & (grid < data.lengths[plate][samples])
    *places, sample = np.nonzero(inside)
    at = dict(zip(plates, places, strict=True))

    cases = {plate_dim(plate): at[plate] for plate in indexed_plates}
    for name, variable in variables.items():
        index = [at[plate] for plate in variable.plates]
        if is_lagged(name):
            index[-1] = index[-1] - 1
        cell: tuple[EllipsisType | np.ndarray, ...] = (..., *index, sample)
        cases[name] = np.moveaxis(values[current(name)][cell], -1, 0)
    return cases


def _count(cases: Cases) -> int:
    """The number of cases. With no inputs there is one."""
    return len(next(iter(cases.values()))) if cases else 1


def _first_fault(read: Read, elements: Cases, combinations: Cases) -> dict[str, np.ndarray] | None:
    """The inputs at the first pair of an element and a combination at which the read is a fault, or None."""
    if not elements and not combinations:
        return {} if read.is_fault({}) else None
    pairs = _count(elements) * _count(combinations)
    widest = max(math.prod(read.program.shapes[node]) for node in (*read.op.outputs, *read.program.outputs))
    # Batches have one of two lengths, because JAX compiles each operation anew for each length.
    length = 256 if pairs <= 2048 else max(256, _CELLS // max(widest, 1))
    for first in range(0, pairs, length):
        element, combination = np.divmod(np.arange(first, first + length) % pairs, _count(combinations))
        batch = {name: x[element] for name, x in elements.items()}
        batch |= {name: x[combination] for name, x in combinations.items()}
        faults = np.asarray(jax.vmap(read.is_fault)(batch))
        if faults.any():
            return {name: np.asarray(x[faults.argmax()]) for name, x in batch.items()}
    return None


def _label(name: str) -> str:
    return f"the index of plate {plate_name(name)!r}" if is_plate(name) else repr(name)


def _describe(read: Read, inputs: Mapping[str, np.ndarray]) -> str:
    """The message for a read that is a fault at these inputs."""
    pairs = zip(read.starts, map(np.asarray, read.positions(inputs)), strict=True)
    start, at = next((start, at) for start, at in pairs if at.min() < 0 or at.max() > start.last)
    size = read.shape[start.axis]
    entry = "an entry before the first" if at.min() < 0 else f"entry {at.max() + size - 1 - start.last}"
    table = " and ".join(map(_label, sorted(read.program.names(read.op.inputs[:1])))) or "A table"
    values = [f"{_label(name)} is {inputs[name].tolist()}" for name in sorted(read.program.names([start.node]))]
    cause = f"when {' and '.join(values)}, the model" if values else "a constant index"
    return (
        f"{table} has {size} entries along axis {start.axis}, but {cause} reads {entry}. "
        "Give the table one entry for each value of its index, or keep the index inside it with jnp.clip or jnp.where."
    )
