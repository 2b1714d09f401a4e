"""The type of each `given`, which follows from what the body does with it and not from what one data set holds.

A given is real if the body runs with it real. Otherwise it is an integer, or a category if it is itself the index of a
table. One that `~` negates is a boolean.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.messages import is_about_types
from fedecomp.graph.recording import Discovery
from fedecomp.graph.references import current
from fedecomp.graph.structure import Graph, Variable

Result = TypeVar("Result")

# The most assignments of types that are tried before the body is taken to be at fault.
_ATTEMPTS = 64
# With more givens than this that are themselves indices, the body is not run again to see whether it casts them.
MAX_RETRIED = 8


def _givens(found: Discovery) -> list[str]:
    return [name for name, variable in found.variables.items() if variable.role == "given"]


def _integers(found: Discovery) -> set[str]:
    return {name for name in _givens(found) if found.variables[name].integer}


def _is_integer(found: Discovery, whole: bool, exceptions: Collection[str], name: str) -> bool:
    return (whole or found.is_category(name)) != (name in exceptions)


def first_that_runs(found: Discovery, run: Callable[[], Result]) -> Result:
    """Run the body with real givens, then with integers, and then with more and more exceptions to either."""
    queue = deque((whole, frozenset[str]()) for whole in (False, True))
    seen = set(queue)
    failures: list[tuple[Exception, dict[str, Variable]]] = []
    while queue and len(failures) < _ATTEMPTS:
        whole, exceptions = queue.popleft()
        found.is_integer = functools.partial(_is_integer, found, whole, exceptions)
        try:
            return run()
        except Exception as error:
            if not _givens(found) or not is_about_types(error):
                raise
            failures.append((error, dict(found.variables)))
        for name in _givens(found):
            if (assignment := (whole, exceptions | {name})) not in seen:
                seen.add(assignment)
                queue.append(assignment)
    # The run that came furthest shows the real mistake. Of equals, the one with integers passes every index.
    furthest, variables = max([failures[1], *failures], key=lambda failure: len(failure[1]))
    found.variables.update(variables)
    raise furthest


def with_fewest_integers(found: Discovery, graph: Graph, run: Callable[[], Graph]) -> Graph:
    """Make real each integer given that the body also runs with as a real number."""
    integers, settled = _integers(found), dict(found.variables)
    if not integers:
        return graph
    indices = {current(name) for read in graph.reads for name in read.index_inputs}
    direct = {current(name) for read in graph.reads for name in read.program.lookup(read.op).values()}
    kept = {name for name in integers if found.is_sized(name) or found.count_labels(name)}
    kept |= {name for name in integers & indices if found.is_category(name)}
    if len(direct & integers) > MAX_RETRIED:
        kept |= direct

    def make_real(names: Sequence[str]) -> None:
        nonlocal graph, integers, settled
        found.is_integer = integers.difference(names).__contains__
        try:
            graph = run()
            integers, settled = _integers(found), dict(found.variables)
        except Exception:
            if len(names) > 1:
                make_real(names[: len(names) // 2])
                make_real(names[len(names) // 2 :])

    if others := sorted(integers - indices - kept):
        make_real(others)
    for name in sorted(integers & indices - kept):
        make_real([name])
    found.variables.clear()
    found.variables.update(settled)
    return graph


def _categories(found: Discovery, graph: Graph, given: Variable) -> int:
    """The number that fd.size gave, else the shortest table that confines the given, else its labels; or 0."""
    if found.is_sized(given.name):
        return found.sizes[given.name]
    sizes = []
    for read in graph.reads:
        for axis, name in read.program.lookup(read.op).items():
            size = read.shape[axis]
            if current(name) == given.name and (found.is_category(given.name) or read.confines(name, size)):
                sizes.append(size)
    return min(sizes, default=found.count_labels(given.name))


def _negated(graph: Graph, names: Collection[str]) -> set[str]:
    """Those of these integers that `~` is applied to, alone or after `&`, `|` and `^`."""
    program = graph.opened
    nodes = [op.inputs[0] for op in program.ops if op.name == "not" and program.dtypes[op.inputs[0]] != np.bool_]
    found = set()
    while nodes:
        node = nodes.pop()
        op = program.producers.get(node)
        if op is None:
            found.add(current(program.inputs.get(node, "")))
        elif op.name in MOVES or op.name in ("and", "or", "xor"):
            nodes += op.inputs
    return found.intersection(names)


def settle_types(found: Discovery, graph: Graph) -> bool:
    """Mark the categories and the booleans among the givens, and tell whether there are any."""
    integers, changed = _integers(found), False
    found.booleans = _negated(graph, integers) if integers else set()
    for name in _givens(found):
        given = found.variables[name]
        if given.integer and (states := _categories(found, graph, given)):
            found.variables[name], changed = replace(given, states=states, integer=False), True
    return changed or bool(found.booleans)
