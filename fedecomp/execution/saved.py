"""Executables as the bytes of a file. One that cannot be written, or read back, is simply compiled again.

JAX's serialiser does not cover host callbacks, such as the search of `inference/support.py`. So they are taken off the
executable, pickled beside it, and given to the backend when it loads the code. That needs JAX's private attributes.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from fedecomp.execution import compiler
from fedecomp.execution.disk import Folder


class Code(NamedTuple):
    """An executable, and what it occupies in memory."""

    executable: jax.stages.Compiled
    footprint: np.ndarray


class _Callbacks(NamedTuple):
    """The Python functions that an executable calls, and the backend's own serialised form of that executable."""

    functions: Sequence[object]
    machine_code: bytes


class _Record(NamedTuple):
    """What a file holds. `devices` are the numbers of those that the code runs on."""

    serialised: bytes
    results: PyTreeDef
    callbacks: _Callbacks | None
    devices: list[int]
    footprint: np.ndarray


def save(folder: Folder, key: str, code: Code, covers_callbacks: bool) -> None:
    """Unless the key `covers_callbacks`, code that has any is not saved. No other thread may hold the code yet."""
    try:
        record = _record(code.executable, code.footprint)
        # A static field that is compared by identity would come back as another object.
        comes_back = pickle.loads(pickle.dumps(record.results)) == record.results
        if comes_back and (covers_callbacks or record.callbacks is None):
            folder.write(key, cloudpickle.dumps(record))
    except Exception:  # Each backend, and each class among the results, has its own way to refuse.
        return


def _record(executable: Any, footprint: np.ndarray) -> _Record:
    unloaded, runtime = executable._executable._unloaded_executable, executable.runtime_executable()
    functions, unloaded.host_callbacks = unloaded.host_callbacks, []
    try:
        serialised, _, results = serialize_executable.serialize(executable)
    finally:
        unloaded.host_callbacks = functions
    callbacks = _Callbacks(functions, runtime.serialize()) if functions else None
    return _Record(serialised, results, callbacks, [device.id for device in runtime.local_devices()], footprint)


def load(folder: Folder, key: str, arguments: Sequence[Any]) -> Code | None:
    content = folder.read(key)
    if content is None:
        return None
    try:
        record: _Record = pickle.loads(content)
        return Code(_executable(record, arguments), record.footprint)
    except Exception:  # The file is whole, but this process cannot use it. Compiling replaces it.
        return None


def _executable(record: _Record, arguments: Sequence[Any]) -> jax.stages.Compiled:
    by_number = {device.id: device for device in jax.local_devices()}
    devices = [by_number[number] for number in record.devices]
    structure = jax.tree.structure((tuple(arguments), {}))
    compiler.prepare_to_load()
    executable = serialize_executable.deserialize_and_load(
        record.serialised, structure, record.results, devices[0].client, devices
    )
    return executable if record.callbacks is None else _with_callbacks(executable, record.callbacks)


def _with_callbacks(executable: Any, callbacks: _Callbacks) -> jax.stages.Compiled:
    unloaded = executable._executable._unloaded_executable
    unloaded.host_callbacks = callbacks.functions
    unloaded.xla_executable = unloaded.backend.deserialize_executable(
        callbacks.machine_code, unloaded.device_list, host_callbacks=callbacks.functions
    )
    return jax.stages.Compiled(unloaded.load(), [], executable.args_info, executable.out_tree)
