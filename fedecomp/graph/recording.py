"""Listening to a model's body. It runs twice: to find its variables, then with each of them as a traced input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from numpyro.distributions import constraints

from fedecomp.errors import DeclarationError, LimitError
from fedecomp.families.draws import draw
from fedecomp.graph.distributions import Reading, count_states, plain_support, read, unwrap, value_support
from fedecomp.graph.references import is_lagged, lagged
from fedecomp.graph.structure import Variable
from fedecomp.language import Declaration
from fedecomp.tensors import plate_dim

MAX_VARIABLES = 2000
KEY = "~key"
SAME_RUNS = "It must declare the same variables on each run, and none inside a function under jit, cond or scan."


class NotConstant(DeclarationError):
    """Something that must be a constant was traced."""


class LateGiven(Exception):
    """The second run met a `given` inside `then=`, which the first does not call. Both must run again."""


class Sizes(Protocol):
    """What tracing needs to know of the data."""

    def size(self, name: str) -> int:
        """The length of an axis or the number of an input's categories; KeyError if there is no such thing."""

    def is_whole(self, name: str) -> bool:
        """Whether a `given` is known to hold categories, by its labels or from an earlier fit."""


class _Listener:
    def __init__(self) -> None:
        self.open_plates: tuple[str, ...] = ()

    @contextmanager
    def _inside(self, name: str, index: Any) -> Iterator[Any]:
        outer, self.open_plates = self.open_plates, (*self.open_plates, name)
        try:
            yield index
        finally:
            self.open_plates = outer


class Discovery(_Listener):
    """The first run: records each variable's shape, plates and kind, and hands back placeholders.

    Attributes:
        is_integer: Whether to hand out a given as an integer.
        booleans: The integer givens that the second run hands out as booleans.
        wide: Whether the second run hands out integers as int64.
        late: The givens inside `then=`, each with the plates that are open there.
    """

    def __init__(self, declaration: Declaration, sizes: Sizes) -> None:
        super().__init__()
        self.declaration, self.data = declaration, sizes
        self.variables: dict[str, Variable] = {}
        self.plates: dict[str, int | None] = {}
        self.sizes: dict[str, int] = {}
        self.is_integer: Callable[[str], bool] = self.is_category
        self.booleans: set[str] = set()
        self.wide = False
        self.late: dict[str, tuple[str, ...]] = {}

    def start(self, zero: Any) -> None:
        """`zero` is a tracer, so that the placeholders are tracers too."""
        self.zero, self._count = zero, 0
        self.variables.clear()
        for name, plates in self.late.items():
            self._add(self.describe_given(name, plates))

    def is_sized(self, name: str) -> bool:
        """Whether the body asked for the number of this input's categories."""
        return name in self.sizes and all(name not in axes.names for axes in self.declaration.data.values())

    def count_labels(self, name: str) -> int:
        """The number of an input's declared labels if it can only stand for their codes; 0 if they are numbers."""
        labels = self.declaration.categories.get(name, ())
        return 0 if all(isinstance(label, Real | np.bool_) for label in labels) else len(labels)

    def is_category(self, name: str) -> bool:
        return self.is_sized(name) or bool(self.count_labels(name)) or self.data.is_whole(name)

    def size(self, name: str) -> int:
        if name not in self.sizes:
            try:
                self.sizes[name] = int(self.plates.get(name) or self.data.size(name))
            except KeyError:
                known = sorted({axis for axes in self.declaration.data.values() for axis in axes.names})
                raise DeclarationError(
                    f"fd.size({name!r}) names neither an axis in data= (it has {known}) nor a discrete input of X."
                ) from None
        given = self.variables.get(name)
        if given and given.role == "given" and self.is_sized(name) and not (given.integer or given.states):
            raise TypeError(f"fd.size({name!r}) counts categories, so {name!r} must be an integer.")
        return self.sizes[name]

    def plate(self, name: str, size: int | None) -> Any:
        if not isinstance(name, str) or not name or name in self.open_plates:
            raise DeclarationError(f"A plate needs a name that no enclosing plate has; got {name!r}.")
        if (
            size is None
            and name not in self.plates
            and all(name not in a.names for a in self.declaration.data.values())
        ):
            raise DeclarationError(
                f'The plate {name!r} has no length. Name it as an axis, as in data={{"x": "{name}"}}, or give it size=.'
            )
        if size is not None and (
            not isinstance(size, Integral) or int(size) < 1 or self.plates.get(name) not in (None, size)
        ):
            raise DeclarationError(f"The plate {name!r} needs one positive whole number as its size; got {size!r}.")
        self.plates[name] = self.plates.get(name) if size is None else int(size)
        return self._inside(name, self.zero.astype(np.int32))

    def _add(self, variable: Variable) -> Any:
        name = variable.name
        if not isinstance(name, str) or not name or name[0] in "@#%~*" or is_lagged(name) or name.endswith(".first"):
            raise DeclarationError(f"{name!r} cannot name a variable. Use a string that starts with a letter.")
        if name in self.variables:
            raise DeclarationError(
                f"The name {name!r} is used twice. Give each variable its own; in a loop, add the index."
            )
        self._count += variable.size if variable.role == "latent" and variable.states else 1
        if self._count > MAX_VARIABLES:
            raise LimitError(
                f"With {name!r} the model has {self._count} variables and copies of discrete latents; the limit is "
                f"{MAX_VARIABLES}. Declare repeated variables once, in an fd.plate."
            )
        self.variables[name] = replace(variable, source=name)
        return self._placeholder(variable)

    def _placeholder(self, variable: Variable) -> Any:
        return jnp.broadcast_to(self.zero.astype(dtype_of(variable)), variable.shape)

    def param(self, name: str, shape: Any, constraint: Any, prior: Any, init: Any, mask: Any, per_sample: bool) -> Any:
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
            raise DeclarationError(f"The shape of {name!r} must be positive whole numbers; got {shape}.")
        shape = tuple(map(int, shape))
        support = plain_support(constraint) if isinstance(constraint, constraints.Constraint) else None
        if prior is not None and support is constraints.real:
            support = plain_support(unwrap(name, prior)[0].support)
        if support is None or support.is_discrete or support.event_dim > len(shape):
            raise NotConstant(
                f"{name!r} of shape {shape} needs a continuous NumPyro constraint with constant bounds that fits "
                f"that shape, such as positive or simplex; got {constraint!r}."
            )
        arrays = {key: _constant(name, key, x, shape) for key, x in (("init", init), ("mask", mask)) if x is not None}
        if mask is not None:
            arrays["mask"] = _checked_mask(name, arrays["mask"] != 0, support)
        event_dims = support.event_dim if prior is None else len(unwrap(name, prior)[0].event_shape)
        details: dict[str, Any] = {
            "support": support,
            "event_dims": event_dims,
            "per_sample": bool(per_sample),
            **arrays,
        }
        return self._add(Variable(name, "param", shape, _numbered(name, shape), **details))

    def describe_given(self, name: str, open_plates: tuple[str, ...]) -> Variable:
        axes = self.declaration.axes(name).names
        own = tuple(axis for axis in axes if axis not in open_plates)
        plates = tuple(plate for plate in open_plates if plate in axes)
        earlier = self.variables.get(name)
        if earlier is not None and earlier.role != "given":
            raise DeclarationError(f"The name {name!r} is used twice. Use the value that its first statement returned.")
        if earlier is None:
            return Variable(name, "given", tuple(map(self.size, own)), own, plates, integer=self.is_integer(name))
        if earlier.plates != plates:
            raise DeclarationError(
                f"fd.given({name!r}) is called in the plates {earlier.plates} and again in {plates}. Call it once, "
                "outside the plates, and inside index its value with the plate's index."
            )
        return earlier

    def given(self, name: str) -> Any:
        variable = self.describe_given(name, self.open_plates)
        return self._placeholder(variable) if variable is self.variables.get(name) else self._add(variable)

    def variable(self, role: str, name: str, distribution: Any, then: Any) -> Any:
        base, shape = unwrap(name, distribution)
        if then is not None and not (self.open_plates and callable(then)):
            raise DeclarationError(f"then= of {name!r} must be a function of `last`, used inside `with fd.plate(...)`.")
        axes, counts = _numbered(name, shape), False
        if role == "observed":
            axes, shape = self._own_axes(name, shape)
            counts = self.declaration.axes(name).counts
        states, support = count_states(name, role, base), value_support(role, base)
        return self._add(
            Variable(name, role, shape, axes, self.open_plates, states, support, len(base.event_shape), counts=counts)
        )

    def _own_axes(self, name: str, shape: tuple[int, ...]) -> tuple[tuple[str, ...], tuple[int, ...]]:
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
                self.sizes.setdefault(axis, int(self.data.size(axis)))
            except KeyError:
                self.sizes[axis] = length
        return own, tuple(map(self.size, own))


def dtype_of(variable: Variable) -> Any:
    return np.int32 if variable.states or variable.integer else np.float64


def _numbered(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(f"{name}.{i}" for i in range(len(shape)))


def _constant(name: str, option: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(value, np.float64), shape)
    except (ValueError, jax.errors.TracerArrayConversionError) as error:
        raise NotConstant(f"{option}= of {name!r} must be a constant array that fits the shape {shape}.") from error


def _checked_mask(name: str, mask: np.ndarray, support: Any) -> np.ndarray:
    if support is constraints.simplex and not mask.any(-1).all():
        raise DeclarationError(f"mask= of {name!r} holds a whole row at zero, so the row cannot sum to 1.")
    if support.event_dim and support is not constraints.simplex:
        raise DeclarationError(f"mask= of {name!r} needs a simplex or an elementwise constraint; got {support}.")
    return mask


class _Last:
    """The `last` of `then=`."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.__read = read

    def __getitem__(self, name: str) -> Any:
        return self.__read(name)

    __getattr__ = __getitem__


class Recording(_Listener):
    """The second run: hands out the traced inputs, and collects each distribution's arguments."""

    def __init__(self, found: Discovery, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self.found, self.inputs = found, inputs
        self.readings: list[Reading] = []
        self.draws: dict[tuple[str, str], Any] = {}
        self.declared: set[str] = set()
        self._stepping: str | None = None
        self._trace = get_opaque_trace_state()

    def size(self, name: str) -> int:
        return self.found.size(name)

    def plate(self, name: str, size: int | None) -> Any:
        self._check_statement(f"fd.plate({name!r})", name in self.found.plates)
        return self._inside(name, self._widened(self.inputs[plate_dim(name)]))

    def _widened(self, value: Any) -> Any:
        return value.astype(np.int64) if self.found.wide and value.dtype == np.int32 else value

    def _check_statement(self, statement: str, expected: bool) -> None:
        if self._stepping is not None:
            raise DeclarationError(
                f"{statement} stands inside then= of {self._stepping!r}, where only fd.given and fd.size can. "
                f"Move it above the statement for {self._stepping!r}, and use its value inside then=."
            )
        if not expected:
            raise DeclarationError(f"{statement} appeared only when the body ran again. {SAME_RUNS}")

    def _declare(self, statement: str, name: str) -> Any:
        self._check_statement(f"fd.{statement}({name!r})", name in self.found.variables)
        self.declared.add(name)
        return self._value(name)

    def _value(self, name: str, rename: Callable[[str], str] = str) -> Any:
        variable = self.found.variables[name]
        copies = [self.inputs[rename(copy.name)] for copy in variable.copies()]
        value = copies[0] if copies[0].shape == variable.shape else jnp.stack(copies).reshape(variable.shape)
        return value != 0 if name in self.found.booleans else self._widened(value)

    def _last(self, name: str) -> Any:
        same = [n for n, variable in self.found.variables.items() if variable.plates == self.open_plates]
        if name not in same:
            raise DeclarationError(
                f"{lagged(name)}: the plate {self.open_plates[-1]!r} has no variable {name!r}. It has {same}. "
                "Use one of those, or declare it in the plate, outside then=."
            )
        return self._value(name, lagged)

    def given(self, name: str) -> Any:
        if self._stepping is None:
            return self._declare("given", name)
        if self.found.describe_given(name, self.open_plates) is self.found.variables.get(name):
            self.declared.add(name)
            return self._value(name)
        self.found.late[name] = self.open_plates
        raise LateGiven

    def param(self, name: str, shape: Any, constraint: Any, prior: Any, *_: Any) -> Any:
        if self._stepping is not None and name in self.found.variables and self.found.variables[name].role == "param":
            return self._value(name)
        value = self._declare("param", name)
        if prior is not None:
            self._factor(name, "", prior, value)
        return value

    def variable(self, role: str, name: str, distribution: Any, then: Any) -> Any:
        value = self._declare("latent" if role == "latent" else "observe", name)
        self._factor(name, "" if then is None else "first", distribution, value)
        if then is not None:
            self._stepping = name
            later = then(_Last(self._last))
            self._stepping = None
            self._factor(name, "rest", later, value)
        return value

    def _factor(self, name: str, step: str, distribution: Any, value: Any) -> None:
        if get_opaque_trace_state() != self._trace:
            raise DeclarationError(
                f"{name!r} is declared inside a function under jit, vmap, cond or scan. Compute the arguments of its "
                "distribution there, and declare it outside. To repeat a variable, use fd.plate."
            )
        variable = self.found.variables[name]
        base, shape = unwrap(name, distribution)
        pairs = zip(reversed(shape), reversed(variable.shape), strict=False)
        fits = len(shape) <= len(variable.shape) and all(a in (1, b) for a, b in pairs)
        if not fits or tuple(base.event_shape) != variable.shape[len(variable.shape) - len(base.event_shape) :]:
            which = "then= distribution" if step == "rest" else "distribution"
            raise DeclarationError(
                f"{name!r} has shape {variable.shape} (axes {variable.axes}), but its {which} "
                f"has shape {shape}. Make them agree; fd.size gives the length of an axis."
            )
        if (states := count_states(name, variable.role, base)) != variable.states:
            raise DeclarationError(
                f"{name!r} has {variable.states} states at first, but {states} under then=. Give both the same."
            )
        self.readings += read(variable, step, base, value)
        if KEY in self.inputs:
            batch = variable.shape[: len(variable.shape) - len(base.event_shape)]
            self.draws[name, step] = draw(base, batch, jax.random.wrap_key_data(self.inputs[KEY]))
