"""The type of each `given`, which follows from what the body does with it and not from what one data set holds.

A given is real if the body runs with it real. Otherwise it is an integer, or a category if it is itself the index of a
table. One that `~` negates is a boolean.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from fedecomp.graph.concrete import MOVES
from fedecomp.graph.discovery import Discovery
from fedecomp.graph.lookups import lookup
from fedecomp.graph.messages import is_about_types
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


class _Attempt(NamedTuple):
    """One assignment of types to the givens.

    Attributes:
        all_integers: Whether givens are integers by default. Otherwise only the known categories are.
        exceptions: The givens that have the other type.
    """

    all_integers: bool
    exceptions: frozenset[str]

    def is_integer(self, found: Discovery, name: str) -> bool:
        by_default = self.all_integers or found.is_category(name)
        return not by_default if name in self.exceptions else by_default


class _Failure(NamedTuple):
    """The error that ended a run of the body, and the variables that the run had declared."""

    error: Exception
    variables: dict[str, Variable]


def first_that_runs(found: Discovery, run: Callable[[], Result]) -> Result:
    """Run the body with real givens, then with integers, and then with more and more exceptions to either."""
    queue = deque([_Attempt(False, frozenset()), _Attempt(True, frozenset())])
    seen = set(queue)
    failures: list[_Failure] = []
    while queue and len(failures) < _ATTEMPTS:
        attempt = queue.popleft()
        found.is_integer = partial(attempt.is_integer, found)
        try:
            return run()
        except Exception as error:
            if not _givens(found) or not is_about_types(error):
                raise
            failures.append(_Failure(error, dict(found.variables)))
        for name in _givens(found):
            variant = _Attempt(attempt.all_integers, attempt.exceptions | {name})
            if variant not in seen:
                seen.add(variant)
                queue.append(variant)
    # The run that came furthest shows the real mistake. In a tie the one with integers wins, since its indices work.
    with_integers = failures[1]
    furthest = max([with_integers, *failures], key=lambda failure: len(failure.variables))
    found.variables.update(furthest.variables)
    raise furthest.error


def with_fewest_integers(found: Discovery, graph: Graph, run: Callable[[], Graph]) -> Graph:
    """Make real each integer given that the body also runs with as a real number."""
    integers = _integers(found)
    if not integers:
        return graph
    variables = dict(found.variables)

    def make_real(names: Sequence[str]) -> None:
        """Try all of these at once, and if the body then fails, each half in turn."""
        nonlocal graph, integers, variables
        remaining = integers.difference(names)
        found.is_integer = lambda name: name in remaining
        try:
            graph = run()
        except Exception:
            if len(names) > 1:
                make_real(names[: len(names) // 2])
                make_real(names[len(names) // 2 :])
        else:
            integers, variables = _integers(found), dict(found.variables)

    in_indices = {current(name) for read in graph.reads for name in read.index_inputs}
    candidates = integers - _stay_integers(found, graph, in_indices)
    if others := sorted(candidates - in_indices):
        make_real(others)
    for name in sorted(candidates & in_indices):
        make_real([name])
    found.variables.clear()
    found.variables.update(variables)
    return graph


def _stay_integers(found: Discovery, graph: Graph, in_indices: set[str]) -> set[str]:
    """The integer givens that are not tried as real numbers."""
    integers = _integers(found)
    kept = {name for name in integers if found.is_sized(name) or found.count_labels(name)}
    kept |= {name for name in integers & in_indices if found.is_category(name)}
    are_indices = {current(name) for read in graph.reads for name in lookup(read.program, read.op).values()}
    if len(are_indices & integers) > MAX_RETRIED:
        kept |= are_indices
    return kept


def _count_categories(found: Discovery, graph: Graph, given: Variable) -> int:
    """The number of categories of an integer given, or 0 if it has none.

    That is what `fd.size` gave, or else the length of the shortest table that it must stay inside, or else the number
    of its declared labels.
    """
    if found.is_sized(given.name):
        return found.sizes[given.name]
    sizes = []
    for read in graph.reads:
        for axis, name in lookup(read.program, read.op).items():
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
    integers = _integers(found)
    if not integers:
        return False
    found.booleans = _negated(graph, integers)
    has_categories = False
    for name in sorted(integers):
        given = found.variables[name]
        if states := _count_categories(found, graph, given):
            found.variables[name] = replace(given, states=states, integer=False)
            has_categories = True
    return has_categories or bool(found.booleans)
