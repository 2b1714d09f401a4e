"""A distribution whose log density is a polynomial in statistics, and the register of such distributions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from numpyro.distributions import Distribution

from fedecomp.families.statistics import IDENTITY, Statistic
from fedecomp.tensors import Array

VALUE = "value"

Product = tuple[float, Mapping[str | tuple[str, ...], Statistic]]


@dataclass(frozen=True, eq=False)
class Family:
    """log p(value | arguments) = sum of coefficient * product of statistics.

    Attributes:
        distribution: The NumPyro class.
        arguments: Each argument's name, and how many trailing axes belong to one event.
        products: `(coefficient, {argument: statistic})`. A key is an argument's name, `VALUE`, or a tuple of these
            for a function of several, which is elementwise unless it `reduces` the event. The Normal families have
            none: their density is a quadratic form.
        typical: Given the value's mean and variance, arguments that would produce them. It sets starts and the
            scale of default priors.
        read: The arguments of a distribution, if they are not simply its attributes.
    """

    distribution: type
    arguments: Mapping[str, int]
    products: Sequence[Product] = ()
    typical: Callable[[Array, Array], Mapping[str, Array]] | None = None
    read: Callable[[Distribution], Mapping[str, Array]] | None = None


_FAMILIES: dict[type, list[Family]] = {}


def register_family(family: Family) -> None:
    """Give a NumPyro distribution closed-form updates wherever its statistics match a conjugate posterior."""
    _FAMILIES.setdefault(family.distribution, []).append(family)


def find_family(distribution: Distribution) -> tuple[Family, dict[str, Array]] | None:
    """The family of exactly this class (a subclass may change the density), and the arguments."""
    for family in _FAMILIES.get(type(distribution), ()):
        if family.read is not None:
            return family, dict(family.read(distribution))
        if all(name in vars(distribution) for name in family.arguments):
            return family, {name: getattr(distribution, name) for name in family.arguments}
    return None


@functools.cache
def with_mask(family: Family) -> Family:
    """The family whose log density is this one's times one more argument, "mask"."""
    products = [(coefficient, {**statistics, "mask": IDENTITY}) for coefficient, statistics in family.products]
    return replace(family, arguments={**family.arguments, "mask": 0}, products=products)
