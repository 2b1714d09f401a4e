"""Executables as the bytes of a file. One that cannot be written, or read back, is simply compiled again."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class _Record(NamedTuple):
    """What a file holds. `devices` are the numbers of those that the code runs on."""

    serialised: bytes
    results: PyTreeDef
    devices: list[int]
    footprint: np.ndarray


def save(folder: Folder, key: str, code: Code) -> None:
    try:
        if compiler.calls_python(code.executable):
            return
        serialised, _, results = serialize_executable.serialize(code.executable)
        # A static field that is compared by identity would come back as another object.
        if pickle.loads(pickle.dumps(results)) != results:
            return
        content = pickle.dumps(_Record(serialised, results, compiler.device_numbers(code.executable), code.footprint))
    except Exception:  # Each backend, and each class among the results, has its own way to refuse.
        return
    folder.write(key, content)


def load(folder: Folder, key: str, arguments: Sequence[Any]) -> Code | None:
    content = folder.read(key)
    if content is None:
        return None
    try:
        record: _Record = pickle.loads(content)
        by_number = {device.id: device for device in jax.local_devices()}
        devices = [by_number[number] for number in record.devices]
        structure = jax.tree.structure((tuple(arguments), {}))
        compiler.prepare_to_load()
        executable = serialize_executable.deserialize_and_load(
            record.serialised, structure, record.results, devices[0].client, devices
        )
    except Exception:  # The file is whole, but this process cannot use it. Compiling replaces it.
        return None
    return Code(executable, record.footprint)
