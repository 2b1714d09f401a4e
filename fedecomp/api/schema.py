"""What a fit settles about its data: sizes, categories and Q."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from fedecomp.api.vocabularies import Role, decide_categories, draft_graph, roles_in, source_to_fit
from fedecomp.data import Categories, Dataset, Input, Source, Support
from fedecomp.density.network import Network
from fedecomp.execution.cache import cached
from fedecomp.graph import Graph, Variable, check_indices, trace
from fedecomp.inference.kinds import KINDS
from fedecomp.language import Declaration, MeanField
from fedecomp.plan import BlockPlan, Plan, make_plan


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


@cached
def _plan(traced: _Traced, q: MeanField | None, kinds: tuple[type[BlockPlan], ...]) -> Plan:
    return make_plan(traced.graph, q, kinds)


def plan_for(sizes: KnownSizes, q: MeanField | None) -> Plan:
    """The body is traced on every call, and plans are shared by what it computes, so none is ever stale."""
    return _plan(_Traced(trace(sizes.declaration, sizes)), q, tuple(KINDS))


@cached
def _network(plan: Plan, missing: tuple[tuple[str, int], ...], dtype: np.dtype) -> Network:
    return Network(plan, dict(missing), dtype)


def network_for(plan: Plan, missing: Mapping[str, int], dtype: Any) -> Network:
    return _network(plan, tuple(sorted((name, level) for name, level in missing.items() if level)), np.dtype(dtype))


def _support(variable: Variable) -> Support | None:
    support = variable.support
    if support is None or support is constraints.real or variable.states:
        return None
    if support is constraints.nonnegative_integer:
        return Support(support, "a whole number from 0")
    return Support(support, "a number above 0" if support is constraints.positive else f"within {support}")


def settle_input(graph: Graph, source: Source, variable: Variable, role: Role | None = None) -> Input:
    name, size = variable.name, variable.states
    if variable.integer and role is not None and role.table and source.has_labels(name):
        # A given that is one index among others, as in table[team, 0], has no states, yet its values are labels.
        size = role.table
    kind = "category" if size else "integer" if variable.integer else "real"
    optional = variable.role == "observed" and (variable.enumerated or not graph.children(name))
    return source.settle(
        name,
        plates=variable.plates,
        kind=kind,
        size=size,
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
        cls,
        declaration: Declaration,
        X: Any,
        sizes: Mapping[str, int] | None = None,
        infer: bool = True,
        categories: Mapping[str, Categories] | None = None,
    ) -> tuple[Schema, Dataset]:
        """The schema that `X` gives a model, and `X` as it reads it.

        Args:
            sizes: Overrides what the data says.
            infer: Whether a category that `X` does not show will count as missing. Otherwise it is an error.
            categories: Those of the whole data, if `X` is a part of it.
        """
        source, sizes = source_to_fit(declaration, X), sizes or {}
        known = KnownSizes(declaration, sizes, source=source)
        if categories is None:
            draft = draft_graph(declaration, source, sizes)
            roles = roles_in(draft, sizes)
            seen = {name: source.seen(name) for name in roles if name not in declaration.categories}
            source.decided = decide_categories(declaration, roles, seen)
            holds = all(known.size(name) == size for name, size in draft.sizes.items() if source.shows_categories(name))
        else:
            source.decided, holds = categories, False
        graph = draft if holds else trace(declaration, known)
        roles = roles if holds else roles_in(graph, sizes)
        plan = _plan(_Traced(graph), declaration.q, tuple(KINDS))
        inputs = tuple(settle_input(graph, source, v, roles.get(v.name)) for v in graph.declared.values() if v.is_data)
        inputs = inputs if infer else tuple(replace(spec, inferred=False) for spec in inputs)
        data = cls(declaration, plan, inputs, {})._encode(source)
        return cls(declaration, plan, inputs, common_lengths(data)), data

    @property
    def sizes(self) -> KnownSizes:
        graph = self.plan.graph
        whole = [name for name, v in graph.declared.items() if v.role == "given" and v.states]
        return KnownSizes(self.declaration, graph.sizes, whole)

    def encode(self, X: Any) -> Dataset:
        plates = self.plan.graph.plates
        declared, categories = self.declaration.data, self.declaration.categories
        return self._encode(Source(X, declared, categories, lambda axis: axis in plates and not plates[axis]))

    def _encode(self, source: Source) -> Dataset:
        graph = self.plan.graph
        supports = {spec.name: support for spec in self.inputs if (support := _support(graph.declared[spec.name]))}
        fixed = {plate: length for plate, length in graph.plates.items() if length}
        covariates = [spec.name for spec in self.inputs if graph.declared[spec.name].role == "given"]
        padded = graph.plates.keys() - fixed if all(spec.skips_gaps for spec in self.inputs) else ()
        data = source.encode(self.inputs, fixed, supports, covariates, padded)
        check_indices(graph, data)
        return data
