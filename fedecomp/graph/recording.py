"""The second run of a model's body, in which each variable is a traced input and each distribution becomes a factor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint

from fedecomp.errors import DeclarationError
from fedecomp.families.draws import draw
from fedecomp.graph.discovery import Discovery, PlateTracker
from fedecomp.graph.distributions import count_states, unwrap
from fedecomp.graph.factors import TracedFactor, traced_factors
from fedecomp.graph.references import lagged
from fedecomp.graph.structure import Variable
from fedecomp.language import Then
from fedecomp.tensors import Array, plate_dim

# The input that holds the random key, in a trace that is made for sampling.
KEY = "~key"
SAME_RUNS = "It must declare the same variables on each run, and none inside a function under jit, cond or scan."


class LateGiven(Exception):
    """The second run met a `given` inside `then=`, which the first does not call. Both must run again."""


class _Last:
    """The `last` of `then=`. Its attributes and items are the plate's variables one step back."""

    def __init__(self, read: Callable[[str], jax.Array]) -> None:
        self.__read = read

    def __getitem__(self, name: str) -> jax.Array:
        return self.__read(name)

    def __getattr__(self, name: str) -> jax.Array:
        return self.__read(name)


class Recording(PlateTracker):
    """Listens to the second run. Each statement is answered with its traced input.

    Attributes:
        found: What the first run found.
        inputs: The tracer of each variable, reference and plate index.
        factors: The factors so far.
        draws: A draw of each variable by its name and step, if `inputs` has a KEY.
        declared: The variables that this run has met.
    """

    def __init__(self, found: Discovery, inputs: Mapping[str, jax.Array]) -> None:
        super().__init__()
        self.found = found
        self.inputs = inputs
        self.factors: list[TracedFactor] = []
        self.draws: dict[tuple[str, str], Array] = {}
        self.declared: set[str] = set()
        self._inside_then: str | None = None  # The variable whose `then=` is running.
        self._trace = get_opaque_trace_state()

    def size(self, name: str) -> int:
        return self.found.size(name)

    def plate(self, name: str, size: int | None) -> AbstractContextManager[jax.Array]:
        self._check_statement(f"fd.plate({name!r})", name in self.found.plates)
        return self._inside(name, self._widened(self.inputs[plate_dim(name)]))

    def given(self, name: str) -> jax.Array:
        if self._inside_then is None:
            return self._declare("given", name)
        self.found.describe_given(name, self.open_plates)  # Refuses a name or plates that clash with earlier ones.
        if name not in self.found.variables:
            self.found.late[name] = self.open_plates
            raise LateGiven
        self.declared.add(name)
        return self._value(name)

    def param(
        self, name: str, shape: int | Sequence[int], constraint: Constraint, prior: Distribution | None, *_: object
    ) -> jax.Array:
        earlier = self.found.variables.get(name)
        if self._inside_then is not None and earlier is not None and earlier.role == "param":
            # `then=` may call a helper that has declared its parameters outside it already.
            return self._value(name)
        value = self._declare("param", name)
        if prior is not None:
            self._add_factor(name, "", prior, value)
        return value

    def variable(self, role: str, name: str, distribution: Distribution, then: Then | None) -> jax.Array:
        value = self._declare("latent" if role == "latent" else "observe", name)
        if then is None:
            self._add_factor(name, "", distribution, value)
            return value
        self._add_factor(name, "first", distribution, value)
        self._inside_then = name
        later = then(_Last(self._last))
        self._inside_then = None
        self._add_factor(name, "rest", later, value)
        return value

    def _check_statement(self, statement: str, was_in_first_run: bool) -> None:
        if self._inside_then is not None:
            raise DeclarationError(
                f"{statement} stands inside then= of {self._inside_then!r}, where only fd.given and fd.size can. "
                f"Move it above the statement for {self._inside_then!r}, and use its value inside then=."
            )
        if not was_in_first_run:
            raise DeclarationError(f"{statement} appeared only when the body ran again. {SAME_RUNS}")

    def _declare(self, statement: str, name: str) -> jax.Array:
        self._check_statement(f"fd.{statement}({name!r})", name in self.found.variables)
        self.declared.add(name)
        return self._value(name)

    def _value(self, name: str, reference: Callable[[str], str] | None = None) -> jax.Array:
        """A variable as the body sees it, put together from its copies. With `reference`, in a related element."""
        variable = self.found.variables[name]
        names = [copy.name if reference is None else reference(copy.name) for copy in variable.copies()]
        value = self.inputs[names[0]]
        if value.shape != variable.shape:
            value = jnp.stack([self.inputs[copy] for copy in names]).reshape(variable.shape)
        if name in self.found.booleans:
            return value != 0
        return self._widened(value)

    def _widened(self, value: jax.Array) -> jax.Array:
        return value.astype(np.int64) if self.found.wide and value.dtype == np.int32 else value

    def _last(self, name: str) -> jax.Array:
        in_plate = [other for other, variable in self.found.variables.items() if variable.plates == self.open_plates]
        if name not in in_plate:
            raise DeclarationError(
                f"{lagged(str(name))}: the plate {self.open_plates[-1]!r} has no variable {name!r}. It has {in_plate}. "
                "Use one of those, or declare it in the plate, outside then=."
            )
        return self._value(name, lagged)

    def _add_factor(self, name: str, step: str, distribution: Distribution, value: jax.Array) -> None:
        if get_opaque_trace_state() != self._trace:
            raise DeclarationError(
                f"{name!r} is declared inside a function under jit, vmap, cond or scan. Compute the arguments of its "
                "distribution there, and declare it outside. To repeat a variable, use fd.plate."
            )
        variable = self.found.variables[name]
        base, shape = unwrap(name, distribution)
        _check_fits(variable, step, base, shape)
        self.factors += traced_factors(variable, step, base, value)
        if KEY in self.inputs:
            batch_shape = variable.shape[: len(variable.shape) - len(base.event_shape)]
            self.draws[name, step] = draw(base, batch_shape, jax.random.wrap_key_data(self.inputs[KEY]))


def _check_fits(variable: Variable, step: str, base: Distribution, shape: tuple[int, ...]) -> None:
    """A distribution's batch axes may broadcast to the variable's shape. Its event axes and states must be equal."""
    name, rank = variable.name, len(variable.shape)
    last_axes = zip(reversed(shape), reversed(variable.shape), strict=False)
    broadcasts = len(shape) <= rank and all(length in (1, own) for length, own in last_axes)
    if not broadcasts or tuple(base.event_shape) != variable.shape[rank - len(base.event_shape) :]:
        which = "then= distribution" if step == "rest" else "distribution"
        raise DeclarationError(
            f"{name!r} has shape {variable.shape} (axes {variable.axes}), but its {which} "
            f"has shape {shape}. Make them agree; fd.size gives the length of an axis."
        )
    states = count_states(name, variable.role, base)
    if states != variable.states:
        raise DeclarationError(
            f"{name!r} has {variable.states} states at first, but {states} under then=. Give both the same."
        )
