"""JAX clamps or drops an index that is out of range, so ranges are checked here.

Interval arithmetic clears nearly every index at no cost. One that it cannot clear is computed for every combination
of the states, the plate indices and the data's elements.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fedecomp.data import Dataset
from fedecomp.errors import DataError, DeclarationError
from fedecomp.graph.program import Interval
from fedecomp.graph.reads import Read
from fedecomp.graph.references import current, is_lagged, lagged
from fedecomp.graph.structure import Graph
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
    """Raise if an index can leave its table. Those that depend on the data are checked when there is `data`."""
    # A given has the values that the data holds, unless the model asked for the number of its categories.
    covariates = {name for name, v in graph.declared.items() if v.role == "given" and name not in graph.sizes}
    inputs = {name for name, v in graph.declared.items() if v.is_data and (not v.states or name in covariates)}
    inputs |= set(map(lagged, inputs))
    from_data = inputs | {plate_dim(plate) for plate, length in graph.plates.items() if not length}
    ranges = {name: limits for name, limits in graph.ranges.items() if name not in inputs}
    if data is not None:
        ranges |= {plate_dim(plate): (0, max(int(n.max()), 1) - 1) for plate, n in data.passed_lengths.items()}
        ranges |= {step: extent for name, extent in data.extent.items() for step in (name, lagged(name))}
    known = from_data.union(graph.ranges)
    for read in graph.doubtful_reads:
        if not read.index_inputs <= known:
            continue
        names = read.index_inputs | read.program.names(read.guards_within(known).values())
        if names.isdisjoint(from_data) != (data is None) or read.stays_inside(ranges):
            continue
        parts: Iterable[Cases] = [{}] if data is None or not names & inputs else _elements(graph, data, names, inputs)
        with engine_settings():
            for elements in parts:
                states = _combinations(read, {name: ranges[name] for name in sorted(names.difference(elements))})
                if (fault := _first_fault(read, elements, states)) is not None:
                    raise (DeclarationError if data is None else DataError)(_describe(read, fault))
    if data is not None:
        _check_capacities(graph, data)


def _check_capacities(graph: Graph, data: Dataset) -> None:
    for plate, capacity in graph.capacities.items():
        if plate in data.passed_lengths and (longest := data.passed_lengths[plate].max()) > capacity:
            raise DataError(
                f"The index of plate {plate!r} reads a table of {capacity} entries, but a sample has {longest} "
                "elements. Give the table one entry for each, or keep the index inside it with jnp.clip."
            )


def _combinations(read: Read, ranges: Mapping[str, Interval]) -> Cases:
    """Every value of every cell of these inputs, with every value of the others."""
    shapes = {name: read.program.shapes[node] for node, name in read.program.inputs.items() if name in ranges}
    if not shapes:
        return {}
    cells = [math.prod(shape) for shape in shapes.values()]
    low, high = np.repeat([ranges[name] for name in shapes], cells, axis=0).astype(np.int32).T
    sizes = (high - low + 1).tolist()
    if math.prod(sizes) <= MAX_COMBINATIONS:
        strides = np.cumprod([1, *sizes[:-1]])
        table = (low + np.arange(math.prod(sizes))[:, None] // strides % sizes).astype(np.int32)
    else:
        rng, shape = np.random.default_rng(0), (_SAMPLED, len(sizes))
        corners = np.where(rng.random(shape) < np.linspace(0, 1, _SAMPLED)[:, None], high, low)
        table = np.concatenate([corners, rng.integers(low, high + 1, shape, np.int32)])
    columns = np.split(table, np.cumsum(cells)[:-1], axis=1)
    return {name: column.reshape(-1, *shapes[name]) for name, column in zip(shapes, columns, strict=True)}


def _elements(graph: Graph, data: Dataset, names: Collection[str], inputs: Collection[str]) -> Iterator[Cases]:
    """The named data inputs and plate indices at each element of their plates, for some samples at a time."""
    variables = {name: graph[name] for name in sorted(names) if name in inputs}
    indexed = [plate for plate in data.lengths if plate_dim(plate) in names]
    plates = list(dict.fromkeys([*(plate for v in variables.values() for plate in v.plates), *indexed]))
    step = max(1, _CELLS // max(int(data.sample_lengths().max()), 1))
    for first in range(0, len(data), step):
        samples = np.arange(first, min(first + step, len(data)))
        padded = {plate: max(int(lengths[samples].max()), 1) for plate, lengths in data.lengths.items()}
        values = data.padded(samples, padded).values
        *grids, sample = np.indices([*(padded[plate] for plate in plates), len(samples)], sparse=True)
        inside = np.ones(sample.shape, bool)
        for plate, grid in zip(plates, grids, strict=True):
            looks_back = any(is_lagged(name) and v.plates[-1] == plate for name, v in variables.items())
            inside = inside & (grid >= looks_back) & (grid < data.lengths[plate][samples])
        *places, sample = np.nonzero(inside)
        at = dict(zip(plates, places, strict=True))
        cases = {plate_dim(plate): at[plate] for plate in indexed}
        for name, variable in variables.items():
            index = [at[plate] for plate in variable.plates]
            if is_lagged(name):
                index[-1] = index[-1] - 1
            own: list[Any] = [slice(None)] * len(variable.shape)
            cases[name] = np.moveaxis(values[current(name)][*own, *index, sample], -1, 0)
        yield cases


def _first_fault(read: Read, elements: Cases, states: Cases) -> dict[str, Any] | None:
    """The inputs of the first pair of an element and a combination of states at which the read is a fault."""
    if not elements and not states:
        return {} if read.is_fault({}) else None
    rows, columns = (len(next(iter(cases.values()), [None])) for cases in (elements, states))
    widest = max(math.prod(read.program.shapes[node]) for node in (*read.op.outputs, *read.program.outputs))
    # Batches have one of two lengths, because JAX compiles each operation for each.
    length = 256 if rows * columns <= 2048 else max(256, _CELLS // max(widest, 1))
    for first in range(0, rows * columns, length):
        row, column = np.divmod(np.arange(first, first + length) % (rows * columns), columns)
        batch = {name: x[row] for name, x in elements.items()} | {name: x[column] for name, x in states.items()}
        faults = np.asarray(jax.vmap(read.is_fault)(batch))
        if faults.any():
            return {name: np.asarray(x[faults.argmax()]) for name, x in batch.items()}
    return None


def _label(name: str) -> str:
    return f"the index of plate {name[1:]!r}" if is_plate(name) else repr(name)


def _describe(read: Read, inputs: Mapping[str, Any]) -> str:
    pairs = zip(read.starts, map(np.ravel, read.positions(inputs)), strict=True)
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
