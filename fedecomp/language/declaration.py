"""A model's body with its arguments and options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedecomp.data import SCALAR, Axes
from fedecomp.errors import DeclarationError
from fedecomp.language.q import Block, MeanField, mean_field


def counts(axes: str) -> Axes:
    """Declare an input as a bag of categories along the last plate named, given as dense or sparse counts."""
    return _parse_axes("fd.counts", axes, is_counts=True)


def _parse_axes(owner: str, axes: object, is_counts: bool = False) -> Axes:
    """Read a declaration such as "time channel". `owner` says whose axes they are, for a message."""
    if isinstance(axes, Axes):
        return axes
    if isinstance(axes, str):
        names = tuple(axes.split())
        are_distinct = len(set(names)) == len(names)
        if are_distinct and (names or not is_counts):
            return Axes(names, is_counts)
    raise DeclarationError(
        f'The axes of {owner} must be distinct names in one string, such as "time channel"; got {axes!r}.'
    )


def as_q(q: object) -> MeanField | None:
    """The value of `q=` as a product of blocks. None leaves the choice of Q to the planner."""
    if isinstance(q, Block):
        return mean_field(q)
    if q is None or isinstance(q, MeanField):
        return q
    raise DeclarationError(f'Q must be fd.mean_field(...), such as fd.mean_field(fd.chain("z")); got {q!r}.')


@dataclass(frozen=True, eq=False)
class Declaration:
    """Everything that a user said about a model.

    Attributes:
        body: The function under `@fd.model`.
        arguments: What it is called with, by name.
        data: The axes of each input that has any.
        categories: The labels of each input that declares them.
        q: The variational family, or None for the automatic one.
    """

    body: Callable[..., object]
    arguments: Mapping[str, Any]
    data: Mapping[str, Axes]
    categories: Mapping[str, Sequence[Any]]
    q: MeanField | None

    @classmethod
    def of(cls, body: Callable[..., object], arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Declaration:
        """Resolve the options (`data`, `categories`, `q`), each of which may be a function of the arguments."""
        data = _resolve_by_input("data", options, arguments)
        categories = _resolve_by_input("categories", options, arguments)
        return cls(
            body,
            arguments,
            data={name: _parse_axes(repr(name), axes) for name, axes in data.items()},
            categories={name: tuple(labels) for name, labels in categories.items()},
            q=as_q(_resolve(options["q"], arguments)),
        )

    @property
    def name(self) -> str:
        return self.body.__name__

    def axes(self, name: str) -> Axes:
        """The declared axes of an input. One that `data` does not name is a scalar."""
        return self.data.get(name, SCALAR)


def _resolve_by_input(name: str, options: Mapping[str, Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """An option that has an entry for each of some inputs."""
    option = _resolve(options[name], arguments)
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        raise DeclarationError(f"{name}= must be a dict keyed by the inputs' names; got {option!r}.")
    return option


def _resolve(option: object, arguments: Mapping[str, Any]) -> object:
    """The value of an option. A function is called with the arguments that it names, or else with all in order."""
    if not callable(option):
        return option
    parameters = inspect.signature(option).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return option(**arguments)
    if all(name in arguments or p.default is not p.empty for name, p in parameters.items()):
        return option(**{name: arguments[name] for name in parameters if name in arguments})
    return option(*arguments.values())
