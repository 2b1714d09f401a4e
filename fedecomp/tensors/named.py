"""Arrays with named dimensions.

A dimension's first character gives its kind:

    "@"         the samples
    "@time"     a plate
    "#channel"  an axis of a variable's own value
    "%0"        an axis that lives inside one product, such as a matrix's rows
    "z"         a *state*: the value of a discrete variable
    "~u"        also a state: the quadrature node of a continuous one

States are averaged under Q; plates and axes are summed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fedecomp.tensors.numerics import Array, materialised

SAMPLE = "@"
# A reduction over this few slices is written out, which fuses with its neighbours into one vectorised loop.
UNROLLED = 8


def plate_dim(plate: str) -> str:
    return SAMPLE + plate


def plate_dims(plates: Iterable[str]) -> tuple[str, ...]:
    """The dimensions of something that stands in these plates of every sample."""
    return (*map(plate_dim, plates), SAMPLE)


def is_plate(dim: str) -> bool:
    return dim[0] == SAMPLE


def is_axis(dim: str) -> bool:
    return dim[0] in "#%"


def is_node(dim: str) -> bool:
    """Whether it is the state of a continuous variable, which runs over its quadrature nodes."""
    return dim[0] == "~"


def is_state(dim: str) -> bool:
    return dim[0] not in "@#%"


def canonical(dims: Iterable[str]) -> tuple[str, ...]:
    """Axes, states, plates, samples: the long dimensions come last, where loops are vectorised."""
    return tuple(sorted(dict.fromkeys(dims), key=lambda d: (d == SAMPLE, is_plate(d), is_state(d))))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tensor:
    """An array that is constant along every dimension that it lacks."""

    data: Array
    dims: tuple[str, ...] = field(default=(), metadata={"static": True})

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.data.shape, strict=True))

    def map(self, function: Callable[[Array], Array]) -> Tensor:
        return Tensor(function(self.data), self.dims)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if self.data.dtype == dtype else Tensor(lax.convert_element_type(self.data, dtype), self.dims)

    def scale(self, number: float) -> Tensor:
        return self if number == 1 else Tensor(lax.mul(self.data, self.data.dtype.type(number)), self.dims)

    def rename(self, names: Mapping[str, str]) -> Tensor:
        return Tensor(self.data, tuple(names.get(d, d) for d in self.dims))

    def array(self, dims: Sequence[str]) -> Array:
        """The data with its axes in the order of `dims`, and of length 1 where it lacks one."""
        order = [self.dims.index(d) for d in dims if d in self.dims]
        assert len(order) == len(self.dims), (self.dims, dims)
        data = self.data if order == sorted(order) else lax.transpose(self.data, order)
        return lax.expand_dims(data, [i for i, d in enumerate(dims) if d not in self.dims])

    def expand(self, sizes: Mapping[str, int]) -> Tensor:
        """Broadcast to exactly these dimensions, in their order."""
        dims, shape = tuple(sizes), tuple(sizes.values())
        data = self.array(dims)
        return Tensor(data if data.shape == shape else lax.broadcast_in_dim(data, shape, range(len(dims))), dims)

    def _reduce(self, reduction: Callable[..., Array], operation: Callable[..., Array], dims: Iterable[str]) -> Tensor:
        gone = set(dims).intersection(self.dims)
        if not gone:
            return self
        axes = tuple(i for i, d in enumerate(self.dims) if d in gone)

        def plain(tensor: Tensor) -> Tensor:
            return Tensor(reduction(tensor.data, axes), tuple(d for d in self.dims if d not in gone))

        def unrolled(tensor: Tensor) -> Tensor:
            return _fold(operation, [tensor.at(self.dims[axes[0]], i) for i in range(length)]).map(materialised)

        length = self.data.shape[axes[0]]
        is_short = len(axes) == 1 and length <= UNROLLED
        if is_short and self.data.size > length * UNROLLED**2:
            return either(unrolled, plain, self)
        return plain(self)

    def sum(self, dims: Iterable[str]) -> Tensor:
        return self._reduce(lax.reduce_sum, lax.add, dims)

    def max(self, dims: Iterable[str]) -> Tensor:
        return self._reduce(lax.reduce_max, lax.max, dims)

    def at(self, dim: str, index: int | Array) -> Tensor:
        """The slice at one position of `dim`, without that dimension."""
        if dim not in self.dims:
            return self
        if isinstance(index, int):
            data = lax.index_in_dim(self.data, index, self.dims.index(dim), keepdims=False)
        else:
            data = lax.dynamic_index_in_dim(self.data, index, self.dims.index(dim), keepdims=False)
        return Tensor(data, tuple(d for d in self.dims if d != dim))

    def between(self, dim: str, start: int, end: int) -> Tensor:
        return Tensor(lax.slice_in_dim(self.data, start, end, axis=self.dims.index(dim)), self.dims)


def either(fast: Callable[..., Tensor], plain: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Compute by `fast` and differentiate by `plain`, its equal: the gradient of a slice is a costly pad."""

    def jvp(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        result = fast(*primals)
        _, tangent = jax.jvp(plain, primals, tangents)
        return result, tangent.expand(result.sizes)

    function = jax.custom_jvp(fast)
    function.defjvp(jvp)
    return function(*tensors)


def sizes_of(tensors: Iterable[Tensor]) -> dict[str, int]:
    return {dim: size for tensor in tensors for dim, size in tensor.sizes.items()}


def lift(function: Callable[..., Array], *tensors: Tensor) -> Tensor:
    """Apply an elementwise function across names, in the largest operand's layout."""
    ordered = sorted(tensors, key=lambda t: -t.data.size)
    dims = tuple(dict.fromkeys(d for t in ordered for d in t.dims))
    if len(dims) > len(ordered[0].dims):
        dims = canonical(dims)
    return Tensor(function(*(t.array(dims) for t in tensors)), dims)


def _fold(operation: Callable[..., Array], tensors: Iterable[Tensor]) -> Tensor:
    """Combine the tensors elementwise, the smallest first, so that little is broadcast early."""

    def pair(a: Tensor, b: Tensor) -> Tensor:
        dtype = jnp.promote_types(a.data.dtype, b.data.dtype)
        return lift(operation, a.astype(dtype), b.astype(dtype))

    return functools.reduce(pair, sorted(tensors, key=lambda t: t.data.size))


def add(tensors: Iterable[Tensor]) -> Tensor:
    return _fold(lax.add, tensors)


def add_nested(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Fewer tensors with the same sum: each is added to a larger one that has all its dimensions, if there is one."""
    groups: list[list[Tensor]] = []
    for tensor in sorted(tensors, key=lambda t: (-t.data.size, -len(t.dims))):
        host = next((group for group in groups if set(tensor.dims) <= set(group[0].dims)), None)
        if host is None:
            groups.append([tensor])
        else:
            host.append(tensor)
    return list(map(add, groups))


def multiply(tensors: Iterable[Tensor]) -> Tensor:
    return _fold(lax.mul, tensors)
