"""Which closed forms a continuous variable has, read off the links that it stands in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedecomp.families import (
    LOG,
    VALUE,
    Conjugate,
    Statistic,
    find_conjugate,
    log_determinant,
    power,
    precision_matrix,
    support_of,
)
from fedecomp.families.builtin import SPREADS
from fedecomp.families.family import Product
from fedecomp.graph import Factor, Graph, Link, Variable, current, form_of, interacts, lagged, selection
from fedecomp.tensors import is_plate


def spread_of(factor: Factor) -> tuple[Link, Statistic, Statistic]:
    """A Gaussian factor's spread, and the statistics of it that give the precision and (a multiple of) its log."""
    name = next(name for name in factor.arguments if name != "loc")
    if factor.event_dims:
        return factor.arguments[name], precision_matrix(SPREADS[name]), log_determinant(SPREADS[name])
    return factor.arguments[name], power(SPREADS[name]), LOG


def products_of(factor: Factor) -> Sequence[Product]:
    assert factor.family is not None
    return factor.family.products


def statistic_through(statistic: Statistic, link: Link, variable: Variable) -> Statistic | None:
    """The statistic of a variable that this statistic of the link is linear in, if there is one."""
    form = form_of(link, variable.name)
    if form is None or form.exponent is None:
        return None
    if not form.plain and not link.program.is_nonnegative(variable.name) and variable.support.event_dim < 2:
        # Logarithms and roots of a product only split where its factors are not negative.
        is_integer_power = statistic.name == "power" and statistic.exponent.is_integer()
        return power(statistic.exponent * form.exponent) if is_integer_power else None
    if statistic.name in ("precision", "logdet"):
        if variable.support.event_dim == 2:
            whole = form.exponent == 1 and form.uniform and form.whole_axes >= 2
            return statistic if whole else None
        if not set(selection(link, variable.name)[0].shape[-2:]) <= {1}:
            return None
        return LOG if statistic.name == "logdet" else power(statistic.exponent * form.exponent)
    if statistic.name == "power":
        return power(statistic.exponent * form.exponent)
    if statistic == LOG:
        return statistic
    return statistic if form.plain and form.whole_axes >= statistic.reduces else None


def _demands(factor: Factor, variable: Variable) -> Iterator[Statistic | None]:
    """The statistics of the variable in this factor's log density; None wherever it enters some other way."""
    name = variable.name
    if factor.family is None or lagged(name) in factor.parents:
        yield None
    elif factor.gaussian:
        spread, *statistics = spread_of(factor)
        if factor.variable is variable or name in factor.arguments["loc"].inputs:
            yield None
        yield from (statistic_through(statistic, spread, variable) for statistic in statistics)
    else:
        holders = {key for key, link in factor.arguments.items() if name in link.inputs}
        holders |= {VALUE} if factor.variable is variable else set()
        for _, product in products_of(factor):
            keys = [key for key in product if holders.intersection([key] if isinstance(key, str) else key)]
            for key in keys:
                if len(keys) > 1 or not isinstance(key, str):
                    yield None
                else:
                    yield (
                        product[key]
                        if key == VALUE
                        else statistic_through(product[key], factor.arguments[key], variable)
                    )


def _conjugate(graph: Graph, variable: Variable) -> Conjugate | None:
    statistics: dict[Statistic, None] = {}
    for demand in (demand for factor in graph.touching[variable.name] for demand in _demands(factor, variable)):
        if demand is None:
            return None
        statistics[demand] = None
    return find_conjugate(variable.support, statistics)


def _steps_in(link: Link, name: str) -> list[str]:
    return [step for step in (name, lagged(name)) if step in link.inputs]


def _is_gaussian(graph: Graph, variable: Variable) -> bool:
    """Whether E[log P] is quadratic in the variable."""
    if not support_of(variable.support).is_real or (variable.mask is not None and not variable.shared):
        return False
    for factor in graph.touching[variable.name]:
        if not factor.gaussian or _steps_in(spread_of(factor)[0], variable.name):
            return False
        loc = factor.arguments["loc"]
        steps = _steps_in(loc, variable.name)
        forms = [form_of(loc, step) for step in steps]
        if not all(form and form.affine for form in forms) or (len(steps) == 2 and interacts(loc, *steps)):
            return False
    return True


def _is_elementwise(graph: Graph, name: str) -> bool:
    """Whether a Gaussian variable's elements are independent given all other variables."""
    for factor in graph.touching[name]:
        loc = factor.arguments["loc"]
        form = form_of(loc, name)
        if factor.event_dims or lagged(name) in loc.inputs or (form is not None and not form.plain):
            return False
    return True


def multiplied(graph: Graph, a: str, b: str) -> bool:
    """Whether two Gaussian variables are multiplied in some mean, so that they are not jointly Gaussian."""
    locs = [factor.arguments["loc"] for factor in graph.touching[a] if b in map(current, factor.parents)]
    return any(interacts(loc, x, y) for loc in locs for x in _steps_in(loc, a) for y in _steps_in(loc, b))


def is_local(graph: Graph, name: str) -> bool:
    """Whether an input of a link has a value of its own in each sample. States and fixed plates have not."""
    if is_plate(name):
        return name[1:] not in graph.capacities
    return not graph[name].shared and not graph[name].enumerated


def regressors(graph: Graph, loc: Link, first: Sequence[str] = ()) -> list[str]:
    """Local real variables that the mean is jointly affine in, starting with `first`."""
    found = list(first)
    for name in graph.ordered(n for n in loc.inputs.difference(first) if not is_plate(n) and is_local(graph, n)):
        form = None if graph[name].integer or graph[name].states else form_of(loc, name)
        if form and form.affine and not any(interacts(loc, name, other) for other in found):
            found.append(name)
    return found


@dataclass(frozen=True)
class Conjugacy:
    """The closed forms that the graph allows, whatever Q is."""

    conjugates: Mapping[str, Conjugate]
    gaussian: frozenset[str]
    elementwise: frozenset[str]

    @classmethod
    def of(cls, graph: Graph) -> Conjugacy:
        continuous = [v for v in graph.variables.values() if not v.is_data and not v.states]
        gaussian = {v.name for v in continuous if v.shared and _is_gaussian(graph, v)}
        local: list[str] = []
        # Of two local Gaussians that are multiplied, one must be taken by value; a latent has first claim to a closed
        # form.
        for variable in sorted((v for v in continuous if not v.shared), key=lambda v: v.role == "param"):
            if _is_gaussian(graph, variable) and not any(multiplied(graph, variable.name, other) for other in local):
                local.append(variable.name)
        gaussian.update(local)
        conjugates = {v.name: found for v in continuous if (found := _conjugate(graph, v))}
        return cls(conjugates, frozenset(gaussian), frozenset(n for n in gaussian if _is_elementwise(graph, n)))
