"""Every option that execution gives XLA, and every workaround for the way JAX compiles and caches."""

from __future__ import annotations

import enum
import gc
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src.config import trace_context
from jaxlib import lapack, xla_client

Options = Mapping[str, bool | int | str]

_CACHE_LINE = 64
# The options of JAX that it hands on to XLA.
_FOR_XLA = re.compile("optimization|memory_fitting")


class Effort(enum.Enum):
    """How hard the compiler works. Small jobs take longer to optimise for than to compute."""

    LEAST = 0
    LOW = 1
    FULL = 2


def options(effort: Effort, one_thread: bool = False) -> Options:
    """XLA's options.

    Args:
        one_thread: No loop is split between cores. That suits small loops while other stacks keep all cores busy:
            handing half of such a loop to another thread costs more than the loop.
    """
    chosen: dict[str, bool | int | str] = {}
    if effort is Effort.FULL:
        chosen["xla_cpu_prefer_vector_width"] = 512
    elif jax.default_backend() == "cpu":
        chosen["xla_backend_optimization_level"] = effort.value
        if jax.__version_info__ < (0, 11):
            # The older code generator, where it still exists, compiles in half the time and gives slower loops.
            chosen["xla_cpu_use_fusion_emitters"] = False
    if one_thread:
        chosen["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        chosen["xla_cpu_multi_thread_eigen"] = False
    return chosen


def lower_unshared(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    static: Mapping[str, Any],
    xla_options: Options,
    donated: Sequence[int],
    keep_unused: bool = False,
) -> jax.stages.Lowered:
    """A program for these arguments, whose executable only the caller will hold, and so can free.

    JAX's caches keep code for as long as the jitted function lives, so this jits a wrapper and discards it.
    """

    def discarded(*arguments: Any) -> Any:
        return function(*arguments, **static)

    discarded.__name__ = getattr(function, "__name__", "compiled")
    jitted = jax.jit(discarded, donate_argnums=donated, keep_unused=keep_unused, compiler_options=dict(xla_options))
    return jitted.lower(*arguments)


def jax_settings() -> str:
    """Those that `jax.jit` would trace or compile again for, as they stand in this thread."""
    for_xla = sorted((name, value) for name, value in jax.config.values.items() if _FOR_XLA.search(name))
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr((trace_context(), jax.default_device.value, for_xla)))


def describe_devices() -> list[object]:
    """The backend and its devices. The fingerprint of their topology covers a processor's features."""
    devices = jax.local_devices()
    client = devices[0].client
    described = [client.platform, client.platform_version, [(device.id, device.device_kind) for device in devices]]
    with suppress(jax.errors.JaxRuntimeError):  # Not every backend has one.
        described.append(xla_client.get_topology_for_devices(devices).fingerprint())
    return described


def prepare_to_load() -> None:
    """JAX finds LAPACK's routines when it lowers a call to one. Code that was lowered elsewhere would crash without."""
    lapack.prepare_lapack_call("potrf_ffi", np.dtype(np.float64))


def forget_traces() -> None:
    """Free the traces that JAX keeps of its own jitted functions, such as `jnp.where`, for every shape it has met.

    `jax.clear_caches` would free those, but the user's compiled functions with them.
    """
    jitted = type(jax.jit(abs))
    for function in gc.get_objects():
        if type(function) is jitted and str(function.__module__).startswith(("jax.", "fedecomp.")):
            function.clear_cache()  # type: ignore[attr-defined]


def get_row(array: jax.Array, i: jax.Array | int) -> jax.Array:
    """`array[i]`, without the code that would wrap a negative index."""
    return lax.dynamic_index_in_dim(array, i, 0, keepdims=False, allow_negative_indices=False)


def set_row(array: jax.Array, i: jax.Array | int, row: jax.Array) -> jax.Array:
    """`array.at[i].set(row)`, as an update in place and not a scatter."""
    return lax.dynamic_update_index_in_dim(array, row, i, 0, allow_negative_indices=False)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` that starts on a cache line. JAX takes such an array without copying it."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
