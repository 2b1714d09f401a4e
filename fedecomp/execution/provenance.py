"""What compiled code depends on besides its function and arguments: this package's source, the libraries, the machine.

A function of this package can be known by its name only while the code that runs is the code that was imported. So
`record_import` notes the source and every attribute, and `source_digest` vouches for them while none has changed.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import itertools
import operator
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import numpyro
import scipy

from fedecomp.execution import compiler
from fedecomp.execution.threads import CORES

_PACKAGE = "fedecomp"
# Their versions are part of every key, so their functions and classes are known by name.
_LIBRARIES = (jax, jaxlib, np, numpyro, scipy)
_OTHER_KNOWN = ("optax", "builtins", "collections", "contextlib", "copyreg", "enum", "functools", "math", "_operator")
_PROCESSOR = re.compile(r"^(?:model name|flags|Features|CPU implementer|CPU part)\s*:.*", re.MULTILINE)


class _Imported:
    """The package as it was imported.

    Attributes:
        modules: Their names.
        digest: Of the source files. None if they cannot be read, or once anything has been replaced.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.digest: str | None = None
        self._namespaces: list[tuple[Mapping[Any, object], dict[Any, object]]] = []
        self._collections: list[tuple[dict[Any, object] | list[object], list[object]]] = []

    def record(self) -> None:
        self.modules = {name for name in list(sys.modules) if name.startswith(_PACKAGE + ".")}
        for name in self.modules:
            self._note_namespace(vars(sys.modules[name]), name)
        with suppress(OSError):
            files = sorted(Path(__file__).parents[1].rglob("*.py"))
            if Path(__file__) in files:
                self.digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()

    def _note_namespace(self, namespace: Mapping[str, object], module: str) -> None:
        attributes = {name: value for name, value in namespace.items() if name != "__builtins__"}
        self._namespaces.append((namespace, attributes))
        for value in attributes.values():
            if isinstance(value, type) and value.__module__ == module:
                self._namespaces.append((vars(value), dict(vars(value))))
            else:
                self._note_collection(value)

    def _note_collection(self, value: Any) -> None:
        """A table of thresholds, or a register of families. One that starts empty is a cache, and free to change."""
        if type(value) in (dict, list) and value:
            items = _items(value)
            self._collections.append((value, items))
            for item in items:
                self._note_collection(item)

    def is_intact(self) -> bool:
        for namespace, before in self._namespaces:
            if any(map(operator.is_not, map(namespace.get, before), before.values())):
                return False
        for collection, items in self._collections:
            if any(itertools.starmap(operator.is_not, itertools.zip_longest(_items(collection), items))):
                return False
        return True


def _items(collection: dict[Any, object] | list[object]) -> list[object]:
    return list(collection.values() if isinstance(collection, dict) else collection)


_IMPORTED = _Imported()


def record_import() -> None:
    """Call it when the engine has been imported. The files may be edited later, while the process runs the old code."""
    _IMPORTED.record()


def source_digest() -> str | None:
    """None from the time that anything was patched or registered: its effects may linger in caches."""
    if _IMPORTED.digest is not None and not _IMPORTED.is_intact():
        _IMPORTED.digest = None
    return _IMPORTED.digest


def is_known(module: str) -> bool:
    """Whether the source's digest and the versions settle all that a module does."""
    package = module.partition(".")[0]
    is_library = any(package == library.__name__ for library in _LIBRARIES)
    return module in _IMPORTED.modules or is_library or package in _OTHER_KNOWN


def surroundings() -> str:
    """The versions, the machine, and the settings that JAX and XLA now compile under."""
    flags = sorted((name, value) for name, value in os.environ.items() if name.startswith(("XLA_", "LIBTPU_")))
    return repr((_versions(), _machine(), flags, compiler.jax_settings()))


@functools.cache
def _versions() -> list[str]:
    versions = [sys.version, *(library.__version__ for library in _LIBRARIES)]
    with suppress(importlib.metadata.PackageNotFoundError):
        versions.append(importlib.metadata.version("optax"))  # It is imported only when it is traced.
    return versions


@functools.cache
def _machine() -> list[object]:
    """Code is compiled for the processor's instructions, and its loops are split for the number of cores."""
    processor = []
    with suppress(OSError), open("/proc/cpuinfo") as file:
        processor = _PROCESSOR.findall("".join(itertools.takewhile(str.strip, file)))
    return [sys.platform, platform.machine(), processor, CORES, compiler.describe_devices()]
