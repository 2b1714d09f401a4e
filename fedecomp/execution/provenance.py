"""What compiled code depends on besides its function and arguments: this package's source, the libraries, the machine.

A function of this package can be known by its name only while the code that runs is the code that was imported. So
`record_import` notes the source and every attribute, and `source_digest` vouches for them while none has changed.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import os
import platform
import re
import sys
from collections.abc import Iterable, Sized
from contextlib import suppress
from pathlib import Path
from types import ModuleType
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
_STANDARD = ("builtins", "collections", "contextlib", "copyreg", "enum", "functools", "math", "_operator")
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
        # `holder[key]` was `value`. The lists are parallel, so that the thousands of checks run without a Python loop.
        self._holders: list[Any] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._lengths: list[tuple[Sized, int]] = []

    def record(self) -> None:
        self.modules = {name for name in list(sys.modules) if name.startswith(_PACKAGE + ".")}
        for name in self.modules:
            self._note_module(sys.modules[name])
        with suppress(OSError):
            files = sorted(Path(__file__).parents[1].rglob("*.py"))
            if Path(__file__) in files:
                self.digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()

    def _note(self, holder: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            self._holders.append(holder)
            self._keys.append(key)
            self._values.append(holder[key])

    def _note_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        names = [name for name in namespace if not name.startswith("__")]
        self._note(namespace, names)
        for value in map(namespace.get, names):
            if isinstance(value, type) and value.__module__ == module.__name__:
                self._note(vars(value), vars(value))
            else:
                self._note_table(value)

    def _note_table(self, value: Any) -> None:
        """A dict or list of thresholds, families or kinds. One that starts empty is a cache, and free to change."""
        if type(value) in (dict, list) and value:
            keys = list(value) if isinstance(value, dict) else range(len(value))
            self._note(value, keys)
            self._lengths.append((value, len(value)))
            for key in keys:
                self._note_table(value[key])

    def is_intact(self) -> bool:
        if any(len(table) != length for table, length in self._lengths):
            return False
        try:
            return all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values))
        except LookupError:
            return False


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
    return module in _IMPORTED.modules or is_library or package in _STANDARD


def surroundings() -> str:
    """The versions, the machine, and the settings that JAX and XLA now compile under."""
    flags = sorted((name, value) for name, value in os.environ.items() if name.startswith(("XLA_", "LIBTPU_")))
    versions = [sys.version, *(library.__version__ for library in _LIBRARIES)]
    return repr((versions, _machine(), flags, compiler.jax_settings()))


@functools.cache
def _machine() -> list[object]:
    """Code is compiled for the processor's instructions, and its loops are split for the number of cores."""
    processor = []
    with suppress(OSError), open("/proc/cpuinfo") as file:
        processor = _PROCESSOR.findall("".join(itertools.takewhile(str.strip, file)))
    return [sys.platform, platform.machine(), processor, CORES, compiler.describe_devices()]
