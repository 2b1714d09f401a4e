"""All compiled code, in one store that drops what was used least recently.

`jax.jit` keeps an executable for every shape that it has seen. On a CPU each takes megabytes, and three memory mappings
for each of its loops; once a process has the 65,530 mappings that Linux allows, the next compilation crashes it. So a
`Compiled` function compiles ahead of time, and the store holds the only reference to each executable. What is not
in the store is looked for on disk, under a key from `keys.py`, before it is compiled.

A *footprint* is an array of two numbers: memory mappings, and bytes.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fedecomp.execution import compiler, disk, keys, saved
from fedecomp.execution.saved import Code

# What the store holds as a rule, and the most that it grows to for one job.
_USUAL = np.array([12_000, 2**29])
_MOST = np.array([40_000, 2**32])
# An executable that is asked for again within this many evictions is taken to belong to the job at hand.
_RECENT = 64
# JAX's own traces are freed after each this many evictions.
_TRACES_LAST = 100
# What an executable occupies by itself, for each loop, and for each character of its program's text.
_BASE = np.array([12, 2**19])
_PER_LOOP = np.array([3, 2**13])
_PER_CHARACTER = np.array([0, 16])
# The text leaves large constants out. Each of their cells is held twice, in the program and in the code.
_PER_CELL = np.array([0, 16])
_LARGE_CONSTANT = re.compile(r"\[([\d,]+)\]\S* constant\(\{\.\.\.\}\)")


def footprint(executable: jax.stages.Compiled) -> np.ndarray:
    """An estimate, from the optimised program."""
    text = executable.as_text() or ""
    loops = text.count(" fusion(")
    cells = sum(math.prod(map(int, shape.split(","))) for shape in _LARGE_CONSTANT.findall(text))
    return _BASE + _PER_LOOP * loops + _PER_CHARACTER * len(text) + _PER_CELL * cells


@dataclass(eq=False)
class _Entry:
    executable: jax.stages.Compiled
    footprint: np.ndarray
    last_used: int


class _Held(NamedTuple):
    """`function.entries[key]` is `entry`."""

    function: Compiled
    key: Hashable
    entry: _Entry


class Store:
    """Bounds the executables of all live `Compiled` functions together.

    A job that needs more code than is usual would evict and compile the same executables in every pass. So the room
    grows by each executable that comes back soon after its eviction, and shrinks again with each new one.
    """

    def __init__(self) -> None:
        self.clock = itertools.count()
        self._functions: weakref.WeakSet[Compiled] = weakref.WeakSet()
        self._evicted: deque[int] = deque(maxlen=_RECENT)
        self._evictions = 0
        self._extra_room = np.zeros(2, np.int64)
        self._lock = threading.RLock()

    def _held(self) -> list[_Held]:
        return [_Held(function, key, entry) for function in self._functions for key, entry in function.entries.items()]

    def occupied(self) -> np.ndarray:
        """The footprint of all that it holds."""
        with self._lock:
            return sum((held.entry.footprint for held in self._held()), np.zeros(2, np.int64))

    def add(self, function: Compiled, key: Hashable, code: Code) -> _Entry:
        """Make room, and put the executable in `function.entries`."""
        new = _Entry(code.executable, code.footprint, next(self.clock))
        with self._lock:
            came_back = hash((function.number, key)) in self._evicted
            change = new.footprint if came_back else -new.footprint
            self._extra_room = np.clip(self._extra_room + change, 0, _MOST - _USUAL)
            self._shrink_to(_USUAL + self._extra_room - new.footprint)
            function.entries[key] = new
            self._functions.add(function)
        return new

    def _shrink_to(self, room: np.ndarray) -> None:
        excess = self.occupied() - room
        for function, key, entry in sorted(self._held(), key=lambda held: held.entry.last_used):
            if (excess <= 0).all():
                break
            del function.entries[key]
            self._evicted.append(hash((function.number, key)))
            excess -= entry.footprint
            self._evictions += 1
            if self._evictions % _TRACES_LAST == 0:
                compiler.forget_traces()


STORE = Store()


def _signature(arguments: Sequence[Any]) -> tuple[object, ...]:
    """All that an executable is specialised to: structure, shapes, types and device."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple([(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf) for leaf in leaves])
    devices = None
    if jax.local_device_count() > 1:
        devices = frozenset(leaf.sharding for leaf in leaves if getattr(leaf, "committed", False))
    return structure, types, devices, jax.default_device.value


class Compiled:
    """A function as `jax.jit` would compile it, with its code in the store. Keyword arguments are static.

    Threads that meet a new shape together compile it once. It cannot be called on tracers.

    Args:
        options: For XLA.
        donated: The positions of arguments whose buffers it may reuse.
    """

    def __init__(
        self, function: Callable[..., Any], options: compiler.Options | None = None, donated: Sequence[int] = ()
    ) -> None:
        self._function = function
        self._options = options or {}
        self._donated = tuple(donated)
        self.number = next(STORE.clock)
        self.entries: dict[Hashable, _Entry] = {}
        self._locks_by_key: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **static: Hashable) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._function(*arguments, **static)
        key = _signature(arguments), *static.items()
        entry = self.entries.get(key) or self._compile(key, arguments, static)
        entry.last_used = next(STORE.clock)
        return entry.executable(*arguments)

    def _compile(self, key: Hashable, arguments: Sequence[Any], static: Mapping[str, Hashable]) -> _Entry:
        with self._lock:
            lock_of_key = self._locks_by_key.setdefault(key, threading.RLock())
        with lock_of_key:
            if compiled_meanwhile := self.entries.get(key):
                return compiled_meanwhile
            return STORE.add(self, key, self._load_or_compile(arguments, static))

    def _load_or_compile(self, arguments: Sequence[Any], static: Mapping[str, Hashable]) -> Code:
        lower = functools.partial(
            compiler.lower_unshared, self._function, arguments, static, self._options, self._donated
        )
        folder = disk.open_folder()
        if folder is None:
            return _compiled(lower())

        lowered = None
        key = keys.key_by_content((self, static), arguments)
        if key is None:
            lowered = lower(keep_unused=True)
            key = keys.key_by_text(lowered, self._options, arguments)
        code = saved.load(folder, key, arguments)
        if code is None or (lowered and lowered.out_tree != code.executable.out_tree):  # type: ignore[operator]
            code = _compiled(lowered or lower())
            saved.save(folder, key, code, covers_callbacks=lowered is None)
        return code

    def __reduce__(self) -> tuple[type[Compiled], tuple[object, ...]]:
        """What it is made from, without its code and locks. The key of a function that holds it reads this."""
        return Compiled, (self._function, self._options, self._donated)


def _compiled(lowered: jax.stages.Lowered) -> Code:
    executable = lowered.compile()
    return Code(executable, footprint(executable))
