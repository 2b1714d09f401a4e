"""Which elements of a parameter a link picks, for all states of its discrete inputs. It is worked out in NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedecomp.graph.concrete import ELEMENTWISE, NUMPY
from fedecomp.graph.links import Link
from fedecomp.graph.operations import Op


def picks(link: Link, name: str, states: Mapping[str, int]) -> np.ndarray | None:
    """(states..., the link's own axes...): the flat position in the input `name` that each element of the link has.

    The link must be a plain selection of that input, and read only `states` besides. The result is None if it takes an
    operation that has no NumPy version.
    """
    program, count = link.program, math.prod(states.values())
    configurations = dict(zip(states, np.indices(tuple(states.values())).reshape(len(states), count), strict=True))
    # Each value has a first axis over the configurations of the states.
    values: dict[int, np.ndarray] = {}
    for leaf in program.needs([link.node]).leaves:
        shape, source = program.shapes[leaf], program.inputs.get(leaf)
        if source is None:
            values[leaf] = np.broadcast_to(program.constants[leaf], (count, *shape))
        elif source == name:
            values[leaf] = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), (count, *shape))
        elif source in states:
            values[leaf] = configurations[source].astype(program.dtypes[leaf])
        else:
            return None

    for op in link.ops:
        if op.name not in NUMPY and op.name != "dynamic_slice":
            return None
        operands, (result,) = [values[node] for node in op.inputs], op.outputs
        values[result] = _applied(op, operands, count)
        if program.is_whole(result):
            values[result] = values[result].astype(program.dtypes[result])
    return values[link.node].reshape((*states.values(), *link.shape))


def _applied(op: Op, operands: Sequence[np.ndarray], count: int) -> np.ndarray:
    if op.name == "dynamic_slice":
        return _sliced(operands[0], operands[1:], op.params["slice_sizes"])
    if op.name == "squeeze":
        return operands[0].squeeze(tuple(axis + 1 for axis in op.params["dimensions"]))
    if op.name in ELEMENTWISE and len({operand.ndim for operand in operands}) == 1:
        return NUMPY[op.name](*operands, **op.params)
    return np.stack([NUMPY[op.name](*(operand[i] for operand in operands), **op.params) for i in range(count)])


def _sliced(tables: np.ndarray, starts: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """`lax.dynamic_slice` of each table. It moves a slice that would stick out back inside."""
    configuration, *offsets = np.indices((len(tables), *sizes), sparse=True)
    limits = np.subtract(tables.shape[1:], sizes)
    firsts = [np.minimum(np.maximum(start, 0), limit) for start, limit in zip(starts, limits, strict=True)]
    return tables[
        configuration, *(first[configuration] + offset for first, offset in zip(firsts, offsets, strict=True))
    ]
