"""A model's body with its arguments and options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedecomp.data import Axes
from fedecomp.errors import DeclarationError
from fedecomp.language.q import Block, MeanField, mean_field


def counts(axes: str) -> Axes:
    """Declare an input as a bag of categories along the last plate named, given as dense or sparse counts."""
    return _axes("fd.counts", axes, bag=True)


def _axes(name: str, axes: Any, bag: bool = False) -> Axes:
    if isinstance(axes, Axes):
        return axes
    names = tuple(axes.split()) if isinstance(axes, str) else None
    if names is None or len(set(names)) < len(names) or (bag and not names):
        raise DeclarationError(
            f'The axes of {name} must be distinct names in one string, such as "time channel"; got {axes!r}.'
        )
    return Axes(names, bag)


def as_q(q: Any) -> MeanField | None:
    if isinstance(q, Block):
        return mean_field(q)
    if q is None or isinstance(q, MeanField):
        return q
    raise DeclarationError(f'Q must be fd.mean_field(...), such as fd.mean_field(fd.chain("z")); got {q!r}.')


@dataclass(frozen=True, eq=False)
class Declaration:
    """Everything that a user said about a model."""

    body: Callable[..., Any]
    arguments: Mapping[str, Any]
    data: Mapping[str, Axes]
    categories: Mapping[str, Sequence[Any]]
    q: MeanField | None

    @classmethod
    def of(cls, body: Callable[..., Any], arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Declaration:
        """Resolve the options (`data`, `categories`, `q`), each of which may be a function of the arguments."""
        data, categories, q = (_resolve(options[name], arguments) for name in ("data", "categories", "q"))
        for name, option in (("data", data), ("categories", categories)):
            if not isinstance(option, Mapping | None):
                raise DeclarationError(f"{name}= must be a dict keyed by the inputs' names; got {option!r}.")
        axes = {name: _axes(repr(name), spec) for name, spec in (data or {}).items()}
        return cls(body, arguments, axes, {name: tuple(labels) for name, labels in (categories or {}).items()}, as_q(q))

    @property
    def name(self) -> str:
        return self.body.__name__

    def axes(self, name: str) -> Axes:
        return self.data.get(name, Axes(()))


def _resolve(option: Any, arguments: Mapping[str, Any]) -> Any:
    """Call an option with the arguments that it names, or else with all of them in order."""
    if not callable(option):
        return option
    parameters = inspect.signature(option).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return option(**arguments)
    if all(name in arguments or p.default is not p.empty for name, p in parameters.items()):
        return option(**{name: arguments[name] for name in parameters if name in arguments})
    return option(*arguments.values())
