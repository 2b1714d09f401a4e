"""Checks on concrete parameters. Under tracing NumPyro checks no constraint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.errors import DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.families import Support, support_of
from fedecomp.graph import Factor, Graph, Link, Variable, form_of
from fedecomp.plan import Plan
from fedecomp.tensors import Array, is_plate


def checked_values(graph: Graph, values: Mapping[str, ArrayLike], what: str) -> dict[str, np.ndarray]:
    """The user's values for shared parameters, as float64 arrays that have the right shapes and constraints.

    `what` says where they come from, for error messages.
    """
    shared = [name for name, variable in graph.variables.items() if variable.shared]
    checked = {}
    for name, value in values.items():
        if name not in shared:
            raise DeclarationError(f"{what} names {name!r}, which is not a shared parameter. Those are {shared}.")
        checked[name] = _checked_value(graph, graph[name], np.array(value, np.float64), what)
    return checked


def _checked_value(graph: Graph, variable: Variable, value: np.ndarray, what: str) -> np.ndarray:
    name = variable.name
    if value.ndim and value.shape != variable.shape:
        raise DeclarationError(
            f"{what} gives {name!r} the shape {value.shape}, but it is declared as {variable.shape}."
        )
    value = np.broadcast_to(value, variable.shape).copy()
    if not (np.isfinite(value).all() and _is_in_support(graph, variable, value)):
        raise DeclarationError(f"{what} gives {name!r} a value outside its constraint, {variable.support}.")
    if variable.mask is not None:
        value *= variable.mask
    if support_of(variable.support).is_simplex:
        if not value.sum(-1).all():
            raise DeclarationError(f"{what} gives a row of {name!r} weight only where mask= holds it at zero.")
        value /= value.sum(-1, keepdims=True)
    return value


def _is_in_support(graph: Graph, variable: Variable, value: np.ndarray) -> bool:
    """Masked numbers may be anything. A positive one may be 0 where all that reads it allows that."""
    support = support_of(variable.support)
    is_ignored = ~variable.mask if variable.mask is not None and not variable.support.event_dim else False
    if np.all(support.constraint(value) | is_ignored):
        return True
    return bool(np.all(support.admits(value) | is_ignored)) and _may_be_zero(graph, variable.name)


def _may_be_zero(graph: Graph, name: str) -> bool:
    """Whether a parameter stands only in arguments that allow 0, as a Poisson's rate does."""
    for factor in graph.children(name):
        limits = [factor.constraints.get(key) for key, link in factor.arguments.items() if name in link.inputs]
        if not limits or any(limit is None or limit.event_dim or not np.all(limit(0.0)) for limit in limits):
            return False
    return True


class _Argument(NamedTuple):
    """An argument of a factor, and the support that it must lie in."""

    factor: Factor
    name: str
    link: Link
    support: Support


def check_arguments(plan: Plan, params: Parameters) -> None:
    """Raise if these parameters give a distribution an invalid argument, such as probabilities that do not sum to 1."""
    arguments, check = _checker(plan)
    if not arguments:
        return
    for argument, is_valid in zip(arguments, check(params), strict=True):
        if not is_valid:
            names = sorted(name for name in argument.link.inputs if not is_plate(name) and plan.graph[name].shared)
            raise DeclarationError(
                f"The {argument.name} of {argument.factor.variable.source!r}, computed from {names or 'constants'}, "
                f"must satisfy {argument.support.constraint}, but does not. Check their constraints and the order of "
                "their axes; a simplex sums to 1 along its last axis."
            )


@cached
def _checker(plan: Plan) -> tuple[list[_Argument], Callable[[Parameters], list[Array]]]:
    """The arguments that need a check, and a compiled function that says whether each is valid."""
    arguments = []
    for factor in plan.graph.factors:
        for name, link in factor.arguments.items():
            argument = _Argument(factor, name, link, support_of(factor.constraints.get(name)))
            if _needs_check(plan, argument):
                arguments.append(argument)

    def check(params: Parameters) -> list[Array]:
        scope = Scope(plan, params)
        return [_is_valid(scope, argument) for argument in arguments]

    return arguments, parameter_jit(plan, check)


def _needs_check(plan: Plan, argument: _Argument) -> bool:
    """Whether it is constrained, is determined by parameters alone, and is not valid by its very form."""
    graph, link, support = plan.graph, argument.link, argument.support
    if support.constraint is None or support.is_real or any(map(plan.is_local, link.inputs)):
        return False
    names = [name for name in link.inputs if not is_plate(name) and not graph[name].enumerated]
    if not names:
        constant = link.program.constants.get(link.node)
        return constant is None or not support.admits(constant).all()
    form = form_of(link, names[0])
    selects_whole_draws = form is not None and form.plain and form.whole_axes >= support.constraint.event_dim
    return not (selects_whole_draws and graph[names[0]].support is support.constraint)


def _is_valid(scope: Scope, argument: _Argument) -> jax.Array:
    """For all states of the argument's discrete inputs."""
    return jnp.all(scope.evaluate(argument.link, (), (), lambda run: jnp.all(argument.support.admits(run()))).data)
