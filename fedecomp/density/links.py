"""Evaluating a link for all states and plate elements at once.

A link is traced for one element, with one state of each discrete variable. It is mapped over every other dimension
that its inputs have, by one `jax.vmap` for each. So its result has just the dimensions that it depends on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.graph import Link
from fedecomp.tensors import Array, Tensor, canonical, is_axis

# Gives a link's value for one element. Keyword arguments replace inputs.
Run = Callable[..., Array]
# As `Program.run`: a node's value, from the inputs by name and from the nodes whose values are known.
Evaluator = Callable[[int, Mapping[str, Array], Mapping[int, Array]], Array]


class _Lookup(NamedTuple):
    """The result of `table[z]` for all z, and the axes of the table that have become states or plates."""

    table: Tensor
    axes: list[int]


def _lookups(link: Link, inputs: Mapping[str, Tensor], ranges: Mapping[str, int]) -> dict[int, _Lookup]:
    """By node of the program. Indexing a whole table by enumerated inputs only names its axes, and needs no gather."""
    found = {}
    for op, index_names in link.lookups:
        node = op.inputs[0]
        table, shape = inputs.get(link.program.inputs.get(node, "")), link.program.shapes[node]
        if table is None:
            continue
        if all(ranges.get(name) == shape[axis] and name not in table.dims for axis, name in index_names.items()):
            own = [dim for dim in table.dims if is_axis(dim)]
            renamed = table.rename({own[axis]: name for axis, name in index_names.items()})
            found[op.outputs[0]] = _Lookup(renamed, sorted(index_names))
    return found


def _looped(function: Callable[..., Array], axes: Sequence[int | None]) -> Callable[..., Array]:
    """`jax.vmap(function, axes, out_axes=-1)` as a loop."""

    def run(*arrays: Array) -> Array:
        moving = {i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        results = lax.map(lambda rows: function(*(rows.get(i, x) for i, x in enumerate(arrays))), moving)
        return jnp.moveaxis(results, 0, -1)

    return run


def _mapped(
    function: Callable[..., Array], tensors: Sequence[Tensor], dims: Sequence[str], in_turn: Collection[str]
) -> Array:
    """(the function's own axes..., `dims`...), mapped from the first of `dims` outward. Those `in_turn` are loops."""
    for depth, dim in enumerate(dims):
        outer = dims[depth + 1 :]
        visible = [[d for d in tensor.dims if d not in outer] for tensor in tensors]
        axes = tuple(own.index(dim) if dim in own else None for own in visible)
        function = _looped(function, axes) if dim in in_turn else jax.vmap(function, axes, out_axes=-1)
    return function(*(tensor.data for tensor in tensors))


def evaluate(
    link: Link,
    inputs: Mapping[str, Tensor],
    ranges: Mapping[str, int],
    dims: Sequence[str],
    droppable: Collection[str],
    compute: Callable[[Run], Array],
    run: Evaluator | None = None,
) -> Tensor:
    """Map `compute(run)` over the inputs' states and plates, where `run(**overrides)` gives the link's value.

    Args:
        ranges: The inputs that are enumerated, each along the dimension of its own name.
        dims: Names for the result's own axes, aligned at the right.
        droppable: Own axes that are left out when the result merely broadcasts along them.
        run: Replaces the program's own evaluation.
    """
    evaluator, lookups = run or link.program.run, _lookups(link, inputs, ranges)
    indices = {name: Tensor(np.arange(size, dtype=np.int32), (name,)) for name, size in ranges.items()}
    arguments = {**inputs, **indices}
    tensors = [*arguments.values(), *(lookup.table for lookup in lookups.values())]

    def of_element(*arrays: Array) -> Array:
        values = dict(zip(arguments, arrays[: len(arguments)], strict=True))
        rows = dict(zip(lookups, arrays[len(arguments) :], strict=True))
        known = {node: lax.expand_dims(row, lookups[node].axes) for node, row in rows.items()}
        return jnp.asarray(compute(lambda **overrides: evaluator(link.node, values | overrides, known)))

    mapped_dims = canonical(dim for tensor in tensors for dim in tensor.dims if not is_axis(dim))
    # LAPACK gets one matrix at a time; see `tensors.matrices`.
    in_turn = {dim for name, tensor in arguments.items() if name in link.matrix_inputs for dim in tensor.dims}
    data = _mapped(of_element, tensors, mapped_dims, in_turn)
    own_count = data.ndim - len(mapped_dims)
    return _without_broadcast(Tensor(data, (*dims[len(dims) - own_count :], *mapped_dims)), droppable)


def _without_broadcast(tensor: Tensor, droppable: Collection[str]) -> Tensor:
    flat = [i for i, (dim, size) in enumerate(tensor.sizes.items()) if size == 1 and dim in droppable]
    return Tensor(lax.squeeze(tensor.data, flat), tuple(dim for i, dim in enumerate(tensor.dims) if i not in flat))


def with_stand_in(tensor: Tensor, holds: Tensor) -> Tensor:
    """Wherever `holds` is false, the tensor's value at the first element where it is true; or 1 if there is none."""
    own = {dim: size for dim, size in tensor.sizes.items() if dim not in holds.dims}
    data, mask = tensor.expand(own | holds.sizes).data, holds.data
    stand_in = jnp.where(mask.any(), data.reshape(*own.values(), -1)[..., mask.argmax()], 1)
    stand_in = stand_in.astype(data.dtype).reshape(*own.values(), *[1] * mask.ndim)
    return Tensor(jnp.where(mask, data, stand_in), (*own, *holds.dims))


def apply(tensor: Tensor, function: Callable[[Array], Array], own: Sequence[str], reduces: int = 0) -> Tensor:
    """Apply a function that takes the axes `own` last, and sums out the last `reduces` of them."""
    others = [dim for dim in tensor.dims if dim not in own]
    return Tensor(function(tensor.array([*others, *own])), (*others, *own[: len(own) - reduces]))
