"""Evaluating a link for all states and plate elements at once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.graph import Link
from fedecomp.tensors import Tensor, canonical, is_axis

Run = Callable[..., Any]


def _lookups(
    link: Link, inputs: Mapping[str, Tensor], ranges: Mapping[str, int]
) -> dict[int, tuple[Tensor, list[int]]]:
    """Indexing a whole table by enumerated variables only names its axes, so no gather is needed."""
    found = {}
    for op, axes in link.lookups:
        table = inputs.get(link.program.inputs.get(op.inputs[0], ""))
        shape = link.program.shapes[op.inputs[0]]
        if table is not None and all(ranges.get(n) == shape[axis] and n not in table.dims for axis, n in axes.items()):
            own = [dim for dim in table.dims if is_axis(dim)]
            found[op.outputs[0]] = table.rename({own[axis]: name for axis, name in axes.items()}), sorted(axes)
    return found


def _looped(function: Run, axes: Sequence[int | None]) -> Run:
    """`jax.vmap(function, axes, out_axes=-1)` as a loop."""

    def run(*arrays: Any) -> Any:
        moving = {i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        results = lax.map(lambda rows: function(*(rows.get(i, x) for i, x in enumerate(arrays))), moving)
        return jnp.moveaxis(results, 0, -1)

    return run


def evaluate(
    link: Link,
    inputs: Mapping[str, Tensor],
    ranges: Mapping[str, int],
    dims: Sequence[str],
    droppable: Collection[str],
    compute: Callable[[Run], Any],
    run: Run | None = None,
) -> Tensor:
    """Map `compute(run)` over the inputs' states and plates, where `run(**overrides)` gives the link's value.

    Args:
        ranges: The inputs that are enumerated, each along the dimension of its own name.
        dims: Names for the result's own axes, aligned at the right.
        droppable: Own axes that are left out when the result merely broadcasts along them.
        run: Replaces the program's own evaluation.
    """
    lookups = _lookups(link, inputs, ranges)
    indices = {name: Tensor(np.arange(size, dtype=np.int32), (name,)) for name, size in ranges.items()}
    tensors = [*inputs.values(), *indices.values(), *(table for table, _ in lookups.values())]
    names = [*inputs, *indices]

    def one(*arrays: Any) -> Any:
        values = dict(zip(names, arrays, strict=False))
        tables = zip(lookups.items(), arrays[len(names) :], strict=True)
        known = {node: lax.expand_dims(table, axes) for (node, (_, axes)), table in tables}
        return jnp.asarray(compute(lambda **overrides: (run or link.program.run)(link.node, values | overrides, known)))

    named = canonical(dim for tensor in tensors for dim in tensor.dims if not is_axis(dim))
    # LAPACK gets one matrix at a time; see `tensors.matrices`.
    in_turn = {dim for name, t in {**inputs, **indices}.items() if name in link.matrix_inputs for dim in t.dims}
    mapped = one
    for depth, dim in enumerate(named):
        visible = [[d for d in tensor.dims if d not in named[depth + 1 :]] for tensor in tensors]
        axes = tuple(v.index(dim) if dim in v else None for v in visible)
        mapped = _looped(mapped, axes) if dim in in_turn else jax.vmap(mapped, axes, out_axes=-1)
    data = mapped(*(tensor.data for tensor in tensors))
    result = Tensor(data, (*dims[len(dims) - (data.ndim - len(named)) :], *named))
    return drop_broadcast(result, droppable)


def drop_broadcast(tensor: Tensor, droppable: Collection[str]) -> Tensor:
    flat = [i for i, (dim, size) in enumerate(tensor.sizes.items()) if size == 1 and dim in droppable]
    return Tensor(lax.squeeze(tensor.data, flat), tuple(d for i, d in enumerate(tensor.dims) if i not in flat))


def apply(tensor: Tensor, function: Callable[[Any], Any], own: Sequence[str], reduces: int = 0) -> Tensor:
    """Apply a function that takes the variable's own axes last, and may sum out the last few."""
    named = [dim for dim in tensor.dims if dim not in own]
    return Tensor(function(tensor.array([*named, *own])), (*named, *own[: len(own) - reduces]))
