"""Hashing what a traced program computes, derivative rules and closed-over arrays included."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.random import threefry_prng_impl

from fedecomp.graph.calls import in_library, may_leave_table

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.dtype)
# By primitive, the parameter that holds a custom derivative rule.
_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "fwd_jaxpr_thunk"}
# The rules in these files of JAX's call the user's, as with `defjvps`, `custom_gradient`, `custom_root` and `odeint`.
_WRAPPERS = ("custom_derivatives.py", "solves.py", "ode.py")
# A rule usually calls its own function, so following rules within rules would never end.
_DERIVATIVES = 2


class NotPortable(Exception):
    """A value has no hash that holds in another process."""


class Hasher:
    """Values are hashed by content. One that cannot be read is hashed by identity, so it equals only itself.

    Args:
        portable: The hash must hold in other processes too, so such a value raises `NotPortable`.
    """

    def __init__(self, portable: bool = False) -> None:
        self._hash = hashlib.sha256()
        self._portable = portable

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _write(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _identity(self, value: object) -> int:
        if self._portable:
            raise NotPortable
        return id(value)

    def add(self, value: Any, order: int = 0) -> None:
        """`order` counts the derivative rules that the value was found inside."""
        if isinstance(value, _PLAIN):
            self._write(value)
        elif value is threefry_prng_impl:
            self._write("JAX's random numbers")
        elif isinstance(value, tuple | list):
            self._write("sequence", len(value))
            for item in value:
                self.add(item, order)
        elif isinstance(value, Mapping):
            self.add(list(value.items()), order)
        elif isinstance(value, core.ClosedJaxpr):
            self.add(list(value.consts), order)
            self._add_jaxpr(value.jaxpr, order)
        elif isinstance(value, core.Jaxpr):
            self._add_jaxpr(value, order)
        elif hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, type):
            self._add_array(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords), order)
        elif not type(value).__module__.startswith("jax") or isinstance(value, type):
            self._write("object", self._identity(value))
        elif dataclasses.is_dataclass(value):
            self.add([getattr(value, field.name) for field in dataclasses.fields(value)], order)
        elif callable(value) and not isinstance(value, jax.sharding.Mesh):  # A mesh is one only as a decorator.
            self._write("object", self._identity(value))
        else:
            self._write(value)

    def _add_array(self, value: Any) -> None:
        if isinstance(value, jax.core.Tracer):
            self._write("object", self._identity(value))
            return
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        self._write(value.dtype, array.shape)
        self._hash.update(array.tobytes())

    def _add_function(self, function: FunctionType) -> None:
        """A callback reads its variables when it runs, so only their identity tells that two will always agree."""
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        held = [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._write(self._identity(function.__code__), self._identity(function.__globals__))
        self._write([repr(value) if isinstance(value, _PLAIN) else id(value) for value in held])

    def _add_jaxpr(self, jaxpr: core.Jaxpr, order: int) -> None:
        numbers: dict[core.Var, int] = {}

        def add_variables(variables: Sequence[core.Var | core.Literal]) -> None:
            self._write(len(variables))
            for var in variables:
                if isinstance(var, core.Literal):
                    self.add((var.aval, np.asarray(var.val)))
                else:
                    self._write(numbers.setdefault(var, len(numbers)), var.aval)

        add_variables([*jaxpr.constvars, *jaxpr.invars])
        for eqn in jaxpr.eqns:
            add_variables([*eqn.invars, *eqn.outvars])
            self._write(may_leave_table(eqn))
            self.add_operation(eqn.primitive, eqn.params, order)
        add_variables(jaxpr.outvars)

    def add_operation(self, primitive: core.Primitive, params: Mapping[str, Any], order: int = 0) -> None:
        self._write(primitive.name)
        if self._portable and primitive not in _primitives_of_jax():
            raise NotPortable  # Its name does not say what its author's rules do.
        if primitive.name not in _RULES:
            self.add(params, order)
            return
        self.add(params["call_jaxpr"], order)
        rule = params[_RULES[primitive.name]]
        file = rule.debug_info.func_filename
        if in_library(file) and not file.endswith(_WRAPPERS):
            self._write(rule.debug_info.func_src_info)
        elif self._portable and not in_library(params["call_jaxpr"].jaxpr.debug_info.func_filename):
            raise NotPortable  # The user's rule runs anew in each trace, and may read anything.
        elif order < _DERIVATIVES:
            try:
                pullback = _trace_pullback(primitive, params)
            except Exception:  # The fit may never need this derivative. If it does, JAX says what is wrong with it.
                pullback = rule
            self.add(pullback, order + 1)


@functools.cache
def _primitives_of_jax() -> frozenset[core.Primitive]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    members = [member for module in modules for name, member in list(vars(module).items()) if name.endswith("_p")]
    return frozenset(member for member in members if isinstance(member, core.Primitive))


def _trace_pullback(primitive: core.Primitive, params: Mapping[str, Any]) -> core.ClosedJaxpr:
    """The jaxpr of a custom call's vector-Jacobian product."""
    avals = params["call_jaxpr"].in_avals
    real = [i for i, aval in enumerate(avals) if i >= params["num_consts"] and jnp.issubdtype(aval.dtype, jnp.inexact)]

    def pullback(*arguments: jax.Array) -> object:
        def call(changed: Mapping[int, jax.Array]) -> list[jax.Array]:
            operands = [changed.get(i, x) for i, x in enumerate(arguments)]
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        results, back = jax.vjp(call, {i: arguments[i] for i in real})
        return results, back(results)

    return jax.make_jaxpr(pullback)(*avals)
