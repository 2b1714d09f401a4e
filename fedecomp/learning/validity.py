"""Checks on concrete parameters. Under tracing NumPyro checks no constraint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from fedecomp.density.scope import Scope
from fedecomp.density.state import Parameters
from fedecomp.errors import DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.graph import Factor, Graph, form_of
from fedecomp.plan import Plan
from fedecomp.tensors import is_plate


def checked_values(graph: Graph, values: Mapping[str, Any], what: str) -> dict[str, np.ndarray]:
    """The user's values for shared parameters, as float64 arrays that have the right shapes and constraints."""
    names = [name for name, variable in graph.variables.items() if variable.shared]
    checked = {}
    for name, value in values.items():
        if name not in names:
            raise DeclarationError(f"{what} names {name!r}, which is not a shared parameter. Those are {names}.")
        variable, array = graph[name], np.array(value, np.float64)
        if array.shape != variable.shape and array.ndim:
            raise DeclarationError(
                f"{what} gives {name!r} the shape {array.shape}, but it is declared as {variable.shape}."
            )
        array = np.broadcast_to(array, variable.shape).copy()
        inside = variable.support(array)
        if variable.mask is not None and not variable.support.event_dim:
            inside = inside | ~variable.mask
        if variable.support is constraints.positive and _may_be_zero(graph, name):
            inside = inside | (array == 0)
        if not (np.isfinite(array).all() and np.all(inside)):
            raise DeclarationError(f"{what} gives {name!r} a value outside its constraint, {variable.support}.")
        if variable.mask is not None:
            array *= variable.mask
        if variable.support is constraints.simplex:
            if not array.sum(-1).all():
                raise DeclarationError(f"{what} gives a row of {name!r} weight only where mask= holds it at zero.")
            array /= array.sum(-1, keepdims=True)
        checked[name] = array
    return checked


def _may_be_zero(graph: Graph, name: str) -> bool:
    """Whether a positive parameter stands only in arguments that allow 0, as a Poisson's rate does."""
    for factor in graph.children(name):
        limits = [factor.constraints.get(key) for key, link in factor.arguments.items() if name in link.inputs]
        if not limits or any(limit is None or limit.event_dim or not np.all(limit(0.0)) for limit in limits):
            return False
    return True


def _doubtful(plan: Plan) -> list[tuple[Factor, str]]:
    """The arguments that parameters alone determine, except whole rows of one that has the needed constraint."""
    graph, found = plan.graph, []
    for factor in graph.factors:
        for argument, link in factor.arguments.items():
            needed = factor.constraints.get(argument)
            names = [name for name in link.inputs if not is_plate(name) and not graph[name].enumerated]
            if needed is None or needed is constraints.real or any(map(plan.is_local, link.inputs)):
                continue
            if not names:
                constant = link.program.constants.get(link.node)
                found += [] if constant is not None and _holds(needed, constant) else [(factor, argument)]
                continue
            form, variable = form_of(link, names[0]), graph[names[0]]
            if not (form and form.plain and variable.support is needed and form.whole_axes >= needed.event_dim):
                found.append((factor, argument))
    return found


@cached
def _checker(plan: Plan) -> tuple[list[tuple[Factor, str]], Any]:
    doubtful = _doubtful(plan)

    def check(params: Parameters) -> list[Any]:
        scope = Scope(plan, params)
        cases = ((factor.arguments[argument], factor.constraints[argument]) for factor, argument in doubtful)
        return [scope.evaluate(link, (), (), lambda run, ok=ok: _holds(ok, run())).data.all() for link, ok in cases]  # type: ignore[misc]

    return doubtful, parameter_jit(plan, check)


def _holds(constraint: Any, value: Any) -> Any:
    return (value >= 0 if constraint is constraints.positive else constraint(value)).all()


def check_arguments(plan: Plan, params: Parameters) -> None:
    """Raise if these parameters give a distribution an invalid argument, such as probabilities that do not sum to 1."""
    doubtful, check = _checker(plan)
    for (factor, argument), valid in zip(doubtful, check(params) if doubtful else (), strict=True):
        if not valid:
            names = sorted(
                name for name in factor.arguments[argument].inputs if not is_plate(name) and plan.graph[name].shared
            )
            raise DeclarationError(
                f"The {argument} of {factor.variable.source!r}, computed from {names or 'constants'}, must satisfy "
                f"{factor.constraints[argument]}, but does not. Check their constraints and the order of their axes; "
                "a simplex sums to 1 along its last axis."
            )
