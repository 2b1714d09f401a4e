"""The first run of a model's body, which finds its variables: their names, shapes, plates and kinds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from fedecomp.errors import DeclarationError, LimitError
from fedecomp.families import support_of
from fedecomp.graph.distributions import count_states, plain_support, unwrap, value_support
from fedecomp.graph.references import is_lagged
from fedecomp.graph.structure import Variable
from fedecomp.language import Declaration, Then

MAX_VARIABLES = 2000
# The engine's own names for dimensions and inputs start with these.
_RESERVED = "@#%~*"


class NotConstant(DeclarationError):
    """Something that must be a constant was traced."""


class Sizes(Protocol):
    """What tracing needs to know of the data."""

    def size(self, name: str) -> int:
        """The length of an axis or the number of an input's categories; KeyError if there is no such thing."""

    def is_whole(self, name: str) -> bool:
        """Whether a `given` is known to hold categories, by its labels or from an earlier fit."""


class PlateTracker:
    """Knows the plates that the running body is inside, outermost first."""

    def __init__(self) -> None:
        self.open_plates: tuple[str, ...] = ()

    @contextmanager
    def _inside(self, name: str, index: jax.Array) -> Iterator[jax.Array]:
        outer = self.open_plates
        self.open_plates = (*outer, name)
        try:
            yield index
        finally:
            self.open_plates = outer


class Discovery(PlateTracker):
    """Listens to the first run. Each statement is noted, and answered with a placeholder of the right shape and type.

    Attributes:
        variables: The variables so far, in the order of declaration.
        plates: The size that the body gave each plate, or None.
        sizes: The answers that `fd.size` gave, and the lengths of the inputs' own axes.
        is_integer: Tells whether to hand out a given as an integer.
        booleans: The integer givens that the second run hands out as booleans.
        wide: Whether the second run hands out integers as int64.
        late: The givens inside `then=`, each with the plates that are open there. Only the second run meets them.
    """

    def __init__(self, declaration: Declaration, sizes: Sizes) -> None:
        super().__init__()
        self.declaration = declaration
        self.variables: dict[str, Variable] = {}
        self.plates: dict[str, int | None] = {}
        self.sizes: dict[str, int] = {}
        self.is_integer: Callable[[str], bool] = self.is_category
        self.booleans: set[str] = set()
        self.wide = False
        self.late: dict[str, tuple[str, ...]] = {}
        self._data = sizes
        self._data_axes = {axis for axes in declaration.data.values() for axis in axes.names}

    def start(self, zero: jax.Array) -> None:
        """Begin a run. `zero` is a tracer, so that the placeholders made from it are tracers too."""
        self._zero = zero
        self._count = 0
        self.variables.clear()
        for name, plates in self.late.items():
            self._add(self.describe_given(name, plates))

    def is_sized(self, name: str) -> bool:
        """Whether the body asked for the number of this input's categories."""
        return name in self.sizes and name not in self._data_axes

    def count_labels(self, name: str) -> int:
        """The number of an input's declared labels, or 0 if they are all numbers, which the body may compute with."""
        labels = self.declaration.categories.get(name, ())
        return 0 if all(isinstance(label, Real | np.bool_) for label in labels) else len(labels)

    def is_category(self, name: str) -> bool:
        """Whether the body, the declaration or the data says that an input holds categories."""
        return self.is_sized(name) or bool(self.count_labels(name)) or self._data.is_whole(name)

    def size(self, name: str) -> int:
        if name not in self.sizes:
            try:
                self.sizes[name] = int(self.plates.get(name) or self._data.size(name))
            except KeyError:
                raise DeclarationError(
                    f"fd.size({name!r}) names neither an axis in data= (it has {sorted(self._data_axes)}) nor a "
                    "discrete input of X."
                ) from None
        variable = self.variables.get(name)
        is_real_given = variable and variable.role == "given" and not (variable.integer or variable.states)
        if is_real_given and self.is_sized(name):
            # An error about types makes the body run again with this given as an integer.
            raise TypeError(f"fd.size({name!r}) counts categories, so {name!r} must be an integer.")
        return self.sizes[name]

    def plate(self, name: str, size: int | None) -> AbstractContextManager[jax.Array]:
        if not isinstance(name, str) or not name or name in self.open_plates:
            raise DeclarationError(f"A plate needs a name that no enclosing plate has; got {name!r}.")
        if size is not None:
            is_positive = isinstance(size, Integral) and int(size) > 0
            if not is_positive or self.plates.get(name) not in (None, size):
                raise DeclarationError(f"The plate {name!r} needs one positive whole number as its size; got {size!r}.")
            self.plates[name] = int(size)
        elif name not in self.plates:
            if name not in self._data_axes:
                raise DeclarationError(
                    f'The plate {name!r} has no length. Name it as an axis, as in data={{"x": "{name}"}}, or give it '
                    "size=."
                )
            self.plates[name] = None
        return self._inside(name, self._zero.astype(np.int32))

    def param(
        self,
        name: str,
        shape: int | Sequence[int],
        constraint: Constraint,
        prior: Distribution | None,
        init: ArrayLike | None,
        mask: ArrayLike | None,
        per_sample: bool,
    ) -> jax.Array:
        shape = _checked_shape(name, shape)
        support = _parameter_support(name, shape, constraint, prior)
        variable = Variable(
            name,
            "param",
            shape,
            axes=_numbered_axes(name, shape),
            support=support,
            init=None if init is None else _constant(name, "init", init, shape),
            mask=None if mask is None else _checked_mask(name, mask, shape, support),
            event_dims=support.event_dim if prior is None else len(unwrap(name, prior).base.event_shape),
            per_sample=bool(per_sample),
        )
        return self._add(variable)

    def given(self, name: str) -> jax.Array:
        variable = self.describe_given(name, self.open_plates)
        if name in self.variables:
            return self._placeholder(variable)
        return self._add(variable)

    def describe_given(self, name: str, open_plates: tuple[str, ...]) -> Variable:
        """The variable of `fd.given(name)` inside these plates. A given may be asked for more than once."""
        axes = self.declaration.axes(name).names
        own_axes = tuple(axis for axis in axes if axis not in open_plates)
        plates = tuple(plate for plate in open_plates if plate in axes)
        earlier = self.variables.get(name)
        if earlier is None:
            shape = tuple(map(self.size, own_axes))
            return Variable(name, "given", shape, own_axes, plates, integer=self.is_integer(name))
        if earlier.role != "given":
            raise DeclarationError(f"The name {name!r} is used twice. Use the value that its first statement returned.")
        if earlier.plates != plates:
            raise DeclarationError(
                f"fd.given({name!r}) is called in the plates {earlier.plates} and again in {plates}. Call it once, "
                "outside the plates, and inside index its value with the plate's index."
            )
        return earlier

    def variable(self, role: str, name: str, distribution: Distribution, then: Then | None) -> jax.Array:
        base, shape = unwrap(name, distribution)
        if then is not None and not (self.open_plates and callable(then)):
            raise DeclarationError(f"then= of {name!r} must be a function of `last`, used inside `with fd.plate(...)`.")
        if role == "observed":
            axes = self._observed_axes(name, shape)
            shape = tuple(map(self.size, axes))
        else:
            axes = _numbered_axes(name, shape)
        variable = Variable(
            name,
            role,
            shape,
            axes,
            plates=self.open_plates,
            states=count_states(name, role, base),
            support=value_support(role, base),
            event_dims=len(base.event_shape),
            counts=role == "observed" and self.declaration.axes(name).counts,
        )
        return self._add(variable)

    def _observed_axes(self, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        """The own axes of an observed variable. If the data does not size one, the distribution's `shape` does."""
        declared = self.declaration.axes(name).names
        own = tuple(axis for axis in declared if axis not in self.open_plates)
        if not set(self.open_plates) <= set(declared) or len(own) < len(shape):
            example = " ".join([*self.open_plates, *(f"axis{i}" for i in range(len(shape)))])
            raise DeclarationError(
                f"{name!r} is observed in the plates {self.open_plates} with values of shape {shape}, but data= gives "
                f'it the axes {declared}. Name every axis, as in data={{"{name}": "{example}"}}.'
            )
        for axis, length in zip(reversed(own), reversed(shape), strict=False):
            try:
                self.sizes.setdefault(axis, int(self._data.size(axis)))
            except KeyError:
                self.sizes[axis] = length
        return own

    def _add(self, variable: Variable) -> jax.Array:
        name = variable.name
        if not _is_valid_name(name):
            raise DeclarationError(f"{name!r} cannot name a variable. Use a string that starts with a letter.")
        if name in self.variables:
            raise DeclarationError(
                f"The name {name!r} is used twice. Give each variable its own; in a loop, add the index."
            )
        has_copies = variable.role == "latent" and variable.states
        self._count += variable.size if has_copies else 1
        if self._count > MAX_VARIABLES:
            raise LimitError(
                f"With {name!r} the model has {self._count} variables and copies of discrete latents; the limit is "
                f"{MAX_VARIABLES}. Declare repeated variables once, in an fd.plate."
            )
        self.variables[name] = replace(variable, source=name)
        return self._placeholder(variable)

    def _placeholder(self, variable: Variable) -> jax.Array:
        return jnp.broadcast_to(self._zero.astype(dtype_of(variable)), variable.shape)


def dtype_of(variable: Variable) -> type:
    """The type of a variable as an input of the program."""
    return np.int32 if variable.states or variable.integer else np.float64


def _is_valid_name(name: object) -> bool:
    """Whether a name cannot be taken for a dimension, a reference or the first factor of a chain."""
    if not isinstance(name, str) or not name:
        return False
    return not (name[0] in _RESERVED or is_lagged(name) or name.endswith(".first"))


def _numbered_axes(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(f"{name}.{i}" for i in range(len(shape)))


def _checked_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths: tuple[object, ...] = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    valid = tuple(int(length) for length in lengths if isinstance(length, Integral) and int(length) > 0)
    if len(valid) < len(lengths):
        raise DeclarationError(f"The shape of {name!r} must be positive whole numbers; got {lengths}.")
    return valid


def _parameter_support(
    name: str, shape: tuple[int, ...], constraint: Constraint, prior: Distribution | None
) -> Constraint:
    """The parameter's constraint. One that is left unconstrained takes its prior's support."""
    support = plain_support(constraint) if isinstance(constraint, Constraint) else None
    if prior is not None and support_of(support).is_real:
        support = plain_support(unwrap(name, prior).base.support)
    if support is None or support.is_discrete or support.event_dim > len(shape):
        raise NotConstant(
            f"{name!r} of shape {shape} needs a continuous NumPyro constraint with constant bounds that fits "
            f"that shape, such as positive or simplex; got {constraint!r}."
        )
    return support


def _constant(name: str, option: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(value, np.float64), shape)
    except (ValueError, jax.errors.TracerArrayConversionError) as error:
        raise NotConstant(f"{option}= of {name!r} must be a constant array that fits the shape {shape}.") from error


def _checked_mask(name: str, given: ArrayLike, shape: tuple[int, ...], constraint: Constraint) -> np.ndarray:
    mask = _constant(name, "mask", given, shape) != 0
    support = support_of(constraint)
    if support.is_simplex and not mask.any(-1).all():
        raise DeclarationError(f"mask= of {name!r} holds a whole row at zero, so the row cannot sum to 1.")
    if not support.allows_mask:
        raise DeclarationError(f"mask= of {name!r} needs a simplex or an elementwise constraint; got {constraint}.")
    return mask
