"""Which closed forms a continuous variable has, read off the links that it stands in.

A variable is *conjugate* if log P is linear in a few statistics of it, and these are those of a known family. It is
*Gaussian* if log P is quadratic in it: it stands only in Gaussian factors, as their value or affinely in their mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from fedecomp.graph import (
    Factor,
    Graph,
    Link,
    Variable,
    current,
    form_of,
    interacts,
    lagged,
    selection,
    with_references,
)
from fedecomp.tensors import is_plate


class Spread(NamedTuple):
    """The argument of a Gaussian factor that is not its mean.

    Attributes:
        argument: NumPyro's name for it, such as "scale" or "covariance_matrix".
        precision: The statistic of the link that is the precision.
        log: The statistic that is the log determinant of a vector's precision, or the logarithm of a scalar's scale.
    """

    link: Link
    argument: str
    precision: Statistic
    log: Statistic


def spread_of(factor: Factor) -> Spread:
    argument = next(name for name in factor.arguments if name != "loc")
    link, exponent = factor.arguments[argument], SPREADS[argument]
    if factor.event_dims:
        return Spread(link, argument, precision_matrix(exponent), log_determinant(exponent))
    return Spread(link, argument, power(exponent), LOG)


def is_of_matrix(statistic: Statistic) -> bool:
    """Whether it is a statistic of a multivariate Normal's spread."""
    return statistic.name in ("precision", "logdet")


def products_of(factor: Factor) -> Sequence[Product]:
    assert factor.family is not None
    return factor.family.products


def statistic_through(statistic: Statistic, link: Link, variable: Variable) -> Statistic | None:
    """The statistic of a variable that this statistic of the link is linear in, if there is one.

    For the link c * sqrt(u), the power -2 is linear in u ** -1, and the logarithm in log u.
    """
    form = form_of(link, variable.name)
    if form is None or form.exponent is None:
        return None
    if not form.plain and not link.program.is_nonnegative(variable.name) and variable.support.event_dim < 2:
        # Logarithms and roots of a product only split where its factors are not negative.
        is_integer_power = statistic.name == "power" and statistic.exponent.is_integer()
        return power(statistic.exponent * form.exponent) if is_integer_power else None
    if is_of_matrix(statistic):
        if variable.support.event_dim == 2:
            # The variable must be the matrix itself, times a scalar at most.
            is_whole = form.exponent == 1 and form.uniform and form.whole_axes >= 2
            return statistic if is_whole else None
        selected, _ = selection(link, variable.name)
        if not set(selected.shape[-2:]) <= {1}:
            return None
        # It is a scalar that multiplies the matrix.
        return LOG if statistic.name == "logdet" else power(statistic.exponent * form.exponent)
    if statistic.name == "power":
        return power(statistic.exponent * form.exponent)
    if statistic == LOG:
        return statistic
    return statistic if form.plain and form.whole_axes >= statistic.reduces else None


def _statistics_in(factor: Factor, variable: Variable) -> Sequence[Statistic | None]:
    """The statistics of the variable that the factor's log density is linear in; None for any other dependence."""
    if factor.family is None or lagged(variable.name) in factor.parents:
        return [None]
    if not factor.gaussian:
        return [found for product in products_of(factor) for found in _statistics_in_product(product, factor, variable)]
    if factor.variable is variable or variable.name in factor.arguments["loc"].inputs:
        return [None]
    spread = spread_of(factor)
    return [statistic_through(statistic, spread.link, variable) for statistic in (spread.precision, spread.log)]


def _statistics_in_product(product: Product, factor: Factor, variable: Variable) -> list[Statistic | None]:
    """A product is linear in a statistic only if the variable stands in one of its factors, and there alone."""

    def reads(key: str | tuple[str, ...]) -> bool:
        if not isinstance(key, str):
            return any(map(reads, key))
        return factor.variable is variable if key == VALUE else variable.name in factor.arguments[key].inputs

    _, statistics = product
    keys = list(filter(reads, statistics))
    if not keys:
        return []
    key = keys[0]
    if len(keys) > 1 or not isinstance(key, str):
        return [None]
    if key == VALUE:
        return [statistics[key]]
    return [statistic_through(statistics[key], factor.arguments[key], variable)]


def _conjugate(graph: Graph, variable: Variable) -> Conjugate | None:
    statistics: dict[Statistic, None] = {}
    for factor in graph.touching[variable.name]:
        for statistic in _statistics_in(factor, variable):
            if statistic is None:
                return None
            statistics[statistic] = None
    return find_conjugate(variable.support, statistics)


def _steps_in(link: Link, name: str) -> list[str]:
    """The names by which the link reads a variable: in the present, at the step before, both or neither."""
    return [reference for reference in with_references(name) if reference in link.inputs]


def _is_gaussian(graph: Graph, variable: Variable) -> bool:
    """Whether E[log P] is quadratic in the variable."""
    if not support_of(variable.support).is_real or (variable.mask is not None and not variable.shared):
        return False
    for factor in graph.touching[variable.name]:
        if not factor.gaussian or _steps_in(spread_of(factor).link, variable.name):
            return False
        loc = factor.arguments["loc"]
        steps = _steps_in(loc, variable.name)
        forms = [form_of(loc, step) for step in steps]
        if not all(form and form.affine for form in forms):
            return False
        if len(steps) == 2 and interacts(loc, *steps):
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
    candidates = [name for name in loc.inputs.difference(first) if not is_plate(name) and is_local(graph, name)]
    for name in graph.ordered(candidates):
        if graph[name].integer or graph[name].states:
            continue
        form = form_of(loc, name)
        if form and form.affine and not any(interacts(loc, name, other) for other in found):
            found.append(name)
    return found


@dataclass(frozen=True)
class Conjugacy:
    """The closed forms that the graph allows, whatever Q is.

    Attributes:
        conjugates: The posterior family of each conjugate variable.
        gaussian: The Gaussian variables. No two local ones are multiplied with each other.
        elementwise: Those among them whose elements are independent given all else, and so need no linear solve.
    """

    conjugates: Mapping[str, Conjugate]
    gaussian: frozenset[str]
    elementwise: frozenset[str]

    @classmethod
    def of(cls, graph: Graph) -> Conjugacy:
        continuous = [v for v in graph.variables.values() if not v.is_data and not v.states]
        gaussian = {v.name for v in continuous if v.shared and _is_gaussian(graph, v)}
        local: list[str] = []
        # Of two local Gaussians that are multiplied, only one has a closed form. Latents have the first claim to it.
        candidates = [v for v in continuous if not v.shared and _is_gaussian(graph, v)]
        for variable in sorted(candidates, key=lambda v: v.role == "param"):
            if not any(multiplied(graph, variable.name, other) for other in local):
                local.append(variable.name)
        gaussian.update(local)
        conjugates = {v.name: family for v in continuous if (family := _conjugate(graph, v))}
        elementwise = {name for name in gaussian if _is_elementwise(graph, name)}
        return cls(conjugates, frozenset(gaussian), frozenset(elementwise))
