"""What a fit settles about its data: sizes, categories and Q. All later data is checked against that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fedecomp.data import Dataset, Input, Source, ValueCheck
from fedecomp.density.network import Network
from fedecomp.execution.cache import cached
from fedecomp.families import support_of
from fedecomp.graph import Fingerprint, Graph, check_indices
from fedecomp.inference.kinds import KINDS
from fedecomp.language import Declaration, MeanField
from fedecomp.plan import BlockPlan, Plan, make_plan


@dataclass(frozen=True)
class KnownSizes:
    """Answers to a body's questions while it is traced. What they leave open is asked of `source`, if there is one.

    Attributes:
        whole: The `fd.given` inputs that are indices, and not real numbers.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    whole: Collection[str] = ()
    source: Source | None = None

    def size(self, name: str) -> int:
        if name in self.sizes or self.source is None:
            return self.sizes[name]
        return self.source.size(name)

    def is_whole(self, name: str) -> bool:
        return name in self.whole or (self.source is not None and self.source.is_labelled(name))


@dataclass(frozen=True, eq=False)
class Schema:
    """A model's plan, with what it expects of the data.

    Attributes:
        inputs: How each observed or given variable is read: its axes, kind and categories.
        lengths: The plates that had one length in all the samples of the fit; None if nothing has been fitted.
    """

    declaration: Declaration
    plan: Plan
    inputs: tuple[Input, ...]
    lengths: Mapping[str, int] | None = None

    @property
    def sizes(self) -> KnownSizes:
        """The answers under which the body gives this plan's graph again."""
        graph = self.plan.graph
        whole = [name for name, variable in graph.declared.items() if variable.role == "given" and variable.states]
        return KnownSizes(graph.sizes, whole)

    def reads_like(self, other: Schema) -> bool:
        """Whether both have the same model, sizes and categories."""
        return Fingerprint(self.plan.graph) == Fingerprint(other.plan.graph) and self.inputs == other.inputs

    def encode(self, X: Any) -> Dataset:
        """Check the user's `X`, and turn it into numbers."""
        plates = self.plan.graph.plates

        def varies(axis: str) -> bool:
            return axis in plates and not plates[axis]

        return self.encode_source(Source(X, self.declaration.data, self.declaration.categories, varies))

    def encode_source(self, source: Source) -> Dataset:
        graph = self.plan.graph
        fixed = {plate: length for plate, length in graph.plates.items() if length}
        covariates = [spec.name for spec in self.inputs if graph.declared[spec.name].role == "given"]
        trims_padding = all(spec.skips_gaps for spec in self.inputs)
        padded = graph.plates.keys() - fixed if trims_padding else set()
        data = source.encode(self.inputs, fixed, self._supports(), covariates, padded)
        check_indices(graph, data)
        return data

    def _supports(self) -> dict[str, ValueCheck]:
        """What each input's values must satisfy, where its kind and categories do not say it all."""
        supports = {}
        for spec in self.inputs:
            variable = self.plan.graph.declared[spec.name]
            row = support_of(variable.support)
            if variable.support is not None and not row.is_real and not variable.states:
                supports[spec.name] = ValueCheck(variable.support, row.description)
        return supports


def plan_for(graph: Graph, q: MeanField | None) -> Plan:
    """Graphs that compute the same share their plan. The body is traced on every call, so no plan is ever stale."""
    return _plan(Fingerprint(graph), q, tuple(KINDS))


@cached
def _plan(fingerprint: Fingerprint, q: MeanField | None, kinds: tuple[type[BlockPlan], ...]) -> Plan:
    return make_plan(fingerprint.graph, q, kinds)


def network_for(plan: Plan, missing: Mapping[str, int], dtype: DTypeLike) -> Network:
    """The plan's network for a pattern of missing data, as `Dataset.missing` gives it."""
    pattern = sorted((name, level) for name, level in missing.items() if level)
    return _network(plan, tuple(pattern), np.dtype(dtype))


@cached
def _network(plan: Plan, missing: tuple[tuple[str, int], ...], dtype: np.dtype) -> Network:
    return Network(plan, dict(missing), dtype)
