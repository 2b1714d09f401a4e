"""What a fit settles about its data: sizes, categories and Q."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from fedecomp.data import Dataset, Input, Source, Support
from fedecomp.graph import Graph, Variable, check_indices, trace
from fedecomp.inference.network import Network
from fedecomp.language import Declaration, MeanField
from fedecomp.plan import Plan, make_plan


@dataclass(frozen=True)
class KnownSizes:
    """Answers for tracing. What is not in `sizes` is asked of `source`, if there is one."""

    declaration: Declaration
    sizes: Mapping[str, int] = field(default_factory=dict)
    whole: Collection[str] = ()
    source: Source | None = None

    def size(self, name: str) -> int:
        return self.sizes[name] if name in self.sizes or self.source is None else self.source.size(name)

    def is_whole(self, name: str) -> bool:
        return name in self.whole or (self.source is not None and self.source.is_labelled(name))


class _Traced:
    """A graph that is equal to any other that computes the same."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __hash__(self) -> int:
        return hash(self.graph.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and other.graph.digest == self.graph.digest


@functools.lru_cache(maxsize=64)
def _plan(traced: _Traced, q: MeanField | None) -> Plan:
    return make_plan(traced.graph, q)


def plan_for(sizes: KnownSizes, q: MeanField | None) -> Plan:
    """The body is traced on every call, and plans are shared by what it computes, so none is ever stale."""
    return _plan(_Traced(trace(sizes.declaration, sizes)), q)


@functools.lru_cache(maxsize=64)
def _network(plan: Plan, missing: tuple[tuple[str, int], ...], dtype: np.dtype) -> Network:
    return Network(plan, dict(missing), dtype)


def network_for(plan: Plan, missing: Mapping[str, int], dtype: Any) -> Network:
    return _network(plan, tuple(sorted((name, level) for name, level in missing.items() if level)), np.dtype(dtype))


def _support(variable: Variable) -> Support | None:
    support = variable.support
    if support is None or support is constraints.real or variable.states:
        return None
    if support is constraints.nonnegative_integer:
        return support, "a whole number from 0"
    return support, "a number above 0" if support is constraints.positive else f"within {support}"


def settle_input(graph: Graph, source: Source, variable: Variable) -> Input:
    name = variable.name
    kind = "category" if variable.states else "integer" if variable.integer else "real"
    optional = variable.role == "observed" and (variable.enumerated or not graph.children(name))
    return source.settle(
        name,
        plates=variable.plates,
        kind=kind,
        size=variable.states,
        sized_by_data=name in graph.sizes,
        optional=optional,
    )


def common_lengths(data: Dataset) -> dict[str, int]:
    return {plate: int(n[0]) for plate, n in data.passed_lengths.items() if 0 < n.min() == n.max()}


@dataclass(frozen=True, eq=False)
class Schema:
    """A plan, with what it expects of the data.

    Attributes:
        lengths: The plates that had one length in all the samples of the fit; None if there was no fit.
    """

    declaration: Declaration
    plan: Plan
    inputs: tuple[Input, ...]
    lengths: Mapping[str, int] | None

    @classmethod
    def settle(
        cls, declaration: Declaration, X: Any, sizes: Mapping[str, int] | None = None, infer: bool = True
    ) -> tuple[Schema, Dataset]:
        """`sizes` overrides what the data says. Unless categories are to be inferred, a new one is an error."""
        source = Source(X, declaration.data, declaration.categories)
        plan = plan_for(KnownSizes(declaration, sizes or {}, source=source), declaration.q)
        inputs = tuple(settle_input(plan.graph, source, v) for v in plan.graph.declared.values() if v.is_data)
        inputs = inputs if infer else tuple(replace(spec, inferred=False) for spec in inputs)
        data = cls(declaration, plan, inputs, {})._encode(source)
        return cls(declaration, plan, inputs, common_lengths(data)), data

    @property
    def sizes(self) -> KnownSizes:
        graph = self.plan.graph
        whole = [name for name, v in graph.declared.items() if v.role == "given" and v.states]
        return KnownSizes(self.declaration, graph.sizes, whole)

    def encode(self, X: Any) -> Dataset:
        return self._encode(Source(X, self.declaration.data, self.declaration.categories))

    def _encode(self, source: Source) -> Dataset:
        graph = self.plan.graph
        supports = {spec.name: support for spec in self.inputs if (support := _support(graph[spec.name]))}
        fixed = {plate: length for plate, length in graph.plates.items() if length}
        covariates = [spec.name for spec in self.inputs if graph[spec.name].role == "given"]
        data = source.encode(self.inputs, fixed, supports, covariates, padded=graph.plates.keys() - fixed)
        check_indices(graph, data)
        return data
