"""The JAX settings that the engine runs under. They hold for one thread, and the user's come back afterwards."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import jax
from jax._src.xla_bridge import backends_are_initialized

if TYPE_CHECKING:
    from jax._src.config import State

_Settings = Mapping["State", object]
"""A value for each of some JAX options."""

# The engine broadcasts and mixes types freely, and computes NaN and infinity in cells that it then masks.
_ENGINE: _Settings = {
    jax.enable_x64: True,
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.check_tracer_leaks: False,
}
# The user's settings while the engine's are in force, and None at other times.
_USERS: ContextVar[_Settings | None] = ContextVar("user's settings", default=None)
_forked_from_jax = False


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = _forked_from_jax or backends_are_initialized()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def _switched(settings: _Settings, users: _Settings | None) -> Iterator[None]:
    """Put `settings` in force, and keep `users` for `users_settings` to return to."""
    token = _USERS.set(users)
    try:
        with ExitStack() as stack:
            for setting, value in settings.items():
                stack.enter_context(setting(value))
            yield
    finally:
        _USERS.reset(token)


@contextmanager
def engine_settings() -> Iterator[None]:
    """Every public call, and every thread that it starts, does its JAX work inside this."""
    if _forked_from_jax:
        raise RuntimeError(
            "This process was forked from one that had already used JAX, whose threads do not survive a fork, so it "
            'would hang. Start processes with multiprocessing.get_context("spawn"), or use joblib.'
        )
    users = _USERS.get() or {setting: setting.value for setting in _ENGINE}
    with _switched(_ENGINE, users):
        yield


@contextmanager
def users_settings() -> Iterator[None]:
    """Return to the user's settings, for their own code that the engine calls, such as a source of batches."""
    with _switched(_USERS.get() or {}, None):
        yield
