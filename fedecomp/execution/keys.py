"""The keys of compiled code on disk. Two calls with one key compile to the same code, in whichever process.

`key_by_content` needs no tracing. It reads the function as data: its code, and all that it closes over, is bound to or
holds, down to the model's program. So any function of this package gets a key, as long as it keeps to three rules:

- Tracing it has no effect that is needed later, since it may never be traced.
- What it holds does not change once it is built. A `cached_property` may be filled in, and is left out.
- The order of its lists and dicts does not come from a set, which would give each process another key.

Whatever may hide code that the key does not cover, such as a user's function, has no such key. `key_by_text` then takes
the lowered program, which saves XLA's work but not the tracing.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import pickle
import sys
import weakref
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from fedecomp.density.network import Network
from fedecomp.execution import provenance
from fedecomp.graph import Graph
from fedecomp.graph.hashing import Hasher, NotPortable
from fedecomp.graph.operations import Op
from fedecomp.graph.program import Program
from fedecomp.plan import Plan

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
# No module holds these classes under their own names.
_UNNAMED = (type(None), BuiltinFunctionType)
# Most functions of a model hold these, so each is read once.
_LARGE = (Program, Graph, Plan, Network)
_DIGESTS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def key_by_content(recipe: object, arguments: Sequence[Any]) -> str | None:
    """`recipe` holds the function, and all that it is compiled with."""
    source = provenance.source_digest()
    if source is None:
        return None
    leaves, structure = jax.tree.flatten(arguments)
    types = [repr((typed.shape, typed.dtype, typed.weak_type)) for typed in map(jax.typeof, leaves)]
    try:
        content = digest((recipe, structure))
    except (NotPortable, RecursionError):
        return None
    return _hash([source, content, *types, *_placement(leaves), provenance.surroundings()])


def key_by_text(lowered: jax.stages.Lowered, options: object, arguments: Sequence[Any]) -> str:
    """The program must keep its unused arguments, or its text would not say which of them it reads."""
    placement = _placement(jax.tree.leaves(arguments))
    return _hash([lowered.as_text(), str(lowered.out_tree), repr(options), *placement, provenance.surroundings()])


def _placement(leaves: Iterable[Any]) -> list[str]:
    """The devices that the arguments tie the code to. With one device there is no choice."""
    if jax.local_device_count() == 1:
        return []
    return sorted({repr(leaf.sharding) for leaf in leaves if getattr(leaf, "committed", False)})


def _hash(words: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()


def digest(value: object) -> str:
    """A hash of all that can be reached from the value, or `NotPortable`."""
    reader = _Reader()
    reader.add(value)
    return _hash(reader.words)


def _digest_once(large: object) -> str:
    if large not in _DIGESTS:
        if isinstance(large, Program):
            _DIGESTS[large] = large.digest(portable=True) + digest(large.limits)
        else:
            reader = _Reader()
            reader.add_object(large)
            _DIGESTS[large] = _hash(reader.words)
    return _DIGESTS[large]


class _Reader:
    """Writes values out as words. An object that it meets again is written as its number, which ends circles."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self._numbers: dict[int, int] = {}
        self._alive: list[object] = []

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self.words.append(repr(value))
        elif kind is tuple:
            self._add_all("tuple", value)
        elif kind in (set, frozenset):
            are_names = all(type(item) is str for item in value)
            self._add_all("set", sorted(value, key=None if are_names else digest))
        elif id(value) in self._numbers:
            self.words.append(f"again {self._numbers[id(value)]}")
        elif isinstance(value, _LARGE):
            self.words.append(_digest_once(value))
        elif isinstance(value, type | ModuleType):
            self.words.append(_known_name(value))
        elif kind is CodeType:
            place = (value.co_qualname, value.co_firstlineno)
            self._add_all("code", (*place, value.co_code, value.co_names, value.co_consts))
        elif kind is MethodType:
            self._add_all("method", (value.__func__, value.__self__))
        elif kind is PyTreeDef:
            self._add_all("tree", (value.node_data(), *value.children()))
        elif isinstance(value, np.dtype):
            self.words.append(repr(value))
        elif isinstance(value, np.ndarray | np.generic | jax.Array | Op):
            self.words.append(_traced_digest(value))
        else:
            self.add_object(value)

    def _add_all(self, label: str, values: Sequence[object]) -> None:
        self.words.append(f"{label} {len(values)}")
        for value in values:
            self.add(value)

    def add_object(self, value: Any) -> None:
        self._numbers[id(value)] = len(self._numbers)
        self._alive.append(value)
        kind = type(value)
        if kind is list:
            self._add_all("list", value)
        elif kind in (dict, MappingProxyType):
            self._add_all("dict", list(value.items()))
        elif kind is FunctionType:
            self._add_function(value)
        elif callable(value) and (name := _name(value)):
            self.words.append(name)
        else:
            self._add_all("object", (kind, *_parts(value)))

    def _add_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")  # `functools.wraps` overwrites `__module__`.
        if not provenance.is_known(module):
            raise NotPortable
        try:
            cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError as error:  # A variable has no value yet.
            raise NotPortable from error
        self._add_all("function", (module, function.__code__, function.__defaults__, function.__kwdefaults__, cells))


def _traced_digest(value: object) -> str:
    """Of an array, or of one operation of a program."""
    hasher = Hasher(portable=True)
    if isinstance(value, Op):
        hasher.add((value.inputs, value.outputs, value.may_leave_table))
        hasher.add_operation(value.primitive, value.params)
    else:
        hasher.add(value)
    return hasher.hexdigest()


def _name(value: object) -> str | None:
    """The name under which a known module holds this class or callable, if one does."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and provenance.is_known(module)):
        return None
    try:
        found = operator.attrgetter(name)(sys.modules.get(module))
    except AttributeError:
        return None
    return f"{module}:{name}" if found is value else None


def _known_name(value: Any) -> str:
    """Of a class or a module."""
    if isinstance(value, ModuleType):
        name = value.__name__ if provenance.is_known(value.__name__) else None
    elif value in _UNNAMED:
        name = value.__name__
    else:
        name = _name(value)
    if name is None:
        raise NotPortable
    return name


def _parts(value: Any) -> tuple[object, ...]:
    """What pickle would store of an object. It refuses one with hidden state, such as a lock."""
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, pickle.PicklingError) as error:
        raise NotPortable from error
    if isinstance(reduced, str):
        raise NotPortable
    rebuild, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(state, dict):
        derived = _cached_properties(value.__class__)
        state = tuple(item for item in list(state.items()) if item[0] not in derived)
    return rebuild, arguments, state, tuple(items or ()), tuple(pairs or ())


@functools.cache
def _cached_properties(kind: type) -> frozenset[str]:
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return frozenset(name for name, member in members if isinstance(member, functools.cached_property))
