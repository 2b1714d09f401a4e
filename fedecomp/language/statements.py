"""The statements of a model's body. Each is passed on to whoever is running the body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from numpyro.distributions import Distribution, constraints

from fedecomp.errors import DeclarationError

Then = Callable[[Any], Distribution]

_LISTENER: ContextVar[Any] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Any) -> Iterator[None]:
    """Send this thread's statements to the like-named methods of `listener`."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def _listener(statement: str) -> Any:
    listener = _LISTENER.get()
    if listener is None:
        raise DeclarationError(f"fd.{statement} was called outside a model. Call it in a function under @fd.model.")
    return listener


def param(
    name: str,
    shape: int | Sequence[int] = (),
    constraint: constraints.Constraint = constraints.real,
    *,
    prior: Distribution | None = None,
    init: Any = None,
    mask: Any = None,
    per_sample: bool = False,
) -> Any:
    """A learned parameter.

    Args:
        prior: Its prior. Without one, a shared parameter gets a weak prior scaled to the data.
        init: Its start, broadcast to `shape`.
        mask: Booleans; entries that are false are held at zero.
        per_sample: Estimate it anew for every sample, also for new ones.
    """
    return _listener("param").param(name, shape, constraint, prior, init, mask, per_sample)


def latent(name: str, dist: Distribution, then: Then | None = None) -> Any:
    """A hidden variable. With `then`, `dist` holds for the plate's first element and `then(last)` for the rest."""
    return _listener("latent").variable("latent", name, dist, then)


def observe(name: str, dist: Distribution, then: Then | None = None) -> Any:
    """An observed variable. It returns its value, so it can be a parent."""
    return _listener("observe").variable("observed", name, dist, then)


def given(name: str) -> Any:
    """An input that is conditioned on and not modelled."""
    return _listener("given").given(name)


def plate(name: str, size: int | None = None) -> AbstractContextManager[Any]:
    """Repeat the body of a `with` along a data axis, or `size` times. It yields the index."""
    return _listener("plate").plate(name, size)


def size(name: str) -> int:
    """The length of a data axis, or the number of categories of a discrete input."""
    return _listener("size").size(name)
