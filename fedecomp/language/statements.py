"""The statements of a model's body. Each is passed on to whoever is running the body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol

import jax
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from fedecomp.errors import DeclarationError


class Last(Protocol):
    """The argument of `then=`. `last.z` or `last["z"]` is the variable z in the plate's previous element."""

    def __getattr__(self, name: str) -> jax.Array: ...

    def __getitem__(self, name: str) -> jax.Array: ...


Then = Callable[[Last], Distribution]


class Listener(Protocol):
    """Whoever runs a body, and answers its statements. `variable` gets the role "latent" or "observed"."""

    def param(
        self,
        name: str,
        shape: int | Sequence[int],
        constraint: constraints.Constraint,
        prior: Distribution | None,
        init: ArrayLike | None,
        mask: ArrayLike | None,
        per_sample: bool,
        /,
    ) -> jax.Array: ...

    def variable(self, role: str, name: str, distribution: Distribution, then: Then | None) -> jax.Array: ...

    def given(self, name: str) -> jax.Array: ...

    def plate(self, name: str, size: int | None) -> AbstractContextManager[jax.Array]: ...

    def size(self, name: str) -> int: ...


_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's statements to `listener`."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def _listener(statement: str) -> Listener:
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
    init: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    per_sample: bool = False,
) -> jax.Array:
    """A learned parameter.

    Args:
        constraint: The values that it may take, as a NumPyro constraint.
        prior: Its prior. Without one, a shared parameter gets a weak prior scaled to the data.
        init: Its start, broadcast to `shape`.
        mask: Booleans; entries that are false are held at zero.
        per_sample: Estimate it anew for every sample, also for new ones.
    """
    return _listener("param").param(name, shape, constraint, prior, init, mask, per_sample)


def latent(name: str, dist: Distribution, then: Then | None = None) -> jax.Array:
    """A hidden variable. With `then`, `dist` holds for the plate's first element and `then(last)` for the rest."""
    return _listener("latent").variable("latent", name, dist, then)


def observe(name: str, dist: Distribution, then: Then | None = None) -> jax.Array:
    """An observed variable. It returns its value, so it can be a parent."""
    return _listener("observe").variable("observed", name, dist, then)


def given(name: str) -> jax.Array:
    """An input that is conditioned on and not modelled."""
    return _listener("given").given(name)


def plate(name: str, size: int | None = None) -> AbstractContextManager[jax.Array]:
    """Repeat the body of a `with` along a data axis, or `size` times. It yields the index."""
    return _listener("plate").plate(name, size)


def size(name: str) -> int:
    """The length of a data axis, or the number of categories of a discrete input."""
    return _listener("size").size(name)
