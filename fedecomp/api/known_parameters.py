"""The parameters that `with_params` is given, and the state of a fit that they lead to.

A state needs the data's sizes and categories too, so the first data settles it. Until then, the sizes that the body
asks for are read off the parameters' shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedecomp.api.reading import read
from fedecomp.api.schema import KnownSizes, Schema, plan_for
from fedecomp.api.state import FitState
from fedecomp.data import Source
from fedecomp.density.state import Parameters
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.graph import parameter_shapes, trace
from fedecomp.language import Declaration
from fedecomp.learning.initialise.scales import from_parameters
from fedecomp.learning.m_step.step import at_points
from fedecomp.learning.options import Options, ParameterValues
from fedecomp.learning.run import Run
from fedecomp.learning.validity import check_arguments, checked_values
from fedecomp.plan import Plan


@dataclass(frozen=True, eq=False)
class KnownParameters:
    """The arguments of `with_params`, with the `sizes` that the shapes of the `values` give."""

    declaration: Declaration
    values: dict[str, np.ndarray]
    sizes: dict[str, int]
    options: Options

    @classmethod
    def checked(cls, declaration: Declaration, params: ParameterValues, options: Options) -> KnownParameters:
        """If the body needs more sizes than the parameters tell, they are only checked when the first data comes."""
        values = {name: np.array(value, np.float64) for name, value in params.items()}
        sizes = _sizes_from_shapes(declaration, values)
        try:
            plan = plan_for(trace(declaration, KnownSizes(sizes)), declaration.q)
        except (ValueError, TypeError):
            return cls(declaration, values, sizes, options)
        return cls(declaration, _completed(plan, values), sizes, options)

    @property
    def run(self) -> Run:
        """The values, as the result of no EM steps."""
        return Run(Parameters(dict(self.values), {}, {}, {}, {}), stop_reason="with_params")

    def state_for(self, X: Any) -> FitState:
        """The state with the sizes and categories of `X`."""
        schema, _ = read(self.declaration, X, sizes=self.sizes, allow_new_categories=False)
        for spec in schema.inputs:
            lacks_labels = spec.labels is not None and len(spec.labels) < spec.size
            if lacks_labels and spec.name not in self.declaration.categories:
                raise DataError(
                    f"Input {spec.name!r} shows {len(spec.labels or ())} labels for {spec.size} categories, so their "
                    "order is unknown. List them in fd.model(categories=...)."
                )
        return self._state(schema)

    def state_without_data(
        self, sizes: Mapping[str, int] | None = None, given: Any = None, settled: FitState | None = None
    ) -> FitState:
        """The state under the `sizes` and `given` of a call of `sample`, with the labels of the `settled` state."""
        declaration, source = self.declaration, None
        is_named = isinstance(given, Mapping)
        if given is not None and not (is_named and len(given) == 0):
            axes = {name: found for name, found in declaration.data.items() if not is_named or name in given}
            source = Source(given, axes, declaration.categories)
        graph = trace(declaration, KnownSizes({**(sizes or {}), **self.sizes}, source=source))
        plan = plan_for(graph, declaration.q)
        inputs = settled.schema.inputs if settled is not None else ()
        labelled = tuple(spec for spec in inputs if spec.labels and spec.size == graph[spec.name].states)
        lengths = {plate: length for plate, length in graph.plates.items() if length}
        return self._state(Schema(declaration, plan, labelled, lengths))

    def _state(self, schema: Schema) -> FitState:
        params = _as_parameters(schema.plan)(_completed(schema.plan, self.values))
        check_arguments(schema.plan, params)
        run = Run(jax.device_get(params), stop_reason="with_params")
        return FitState(schema, run, self.options.accuracy, np.dtype(self.options.dtype))


def _completed(plan: Plan, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The checked value of every shared parameter. One that is not among `values` takes its declared `init`."""
    shared = {name: variable for name, variable in plan.graph.variables.items() if variable.shared}
    declared = {name: variable.init for name, variable in shared.items() if variable.init is not None}
    completed = checked_values(plan.graph, declared | dict(values), "with_params")
    absent = [name for name in shared if name not in completed]
    if absent:
        raise DeclarationError(f"with_params needs every shared parameter, but lacks {absent}.")
    return completed


@cached
def _as_parameters(plan: Plan) -> Callable[[Mapping[str, np.ndarray]], Parameters]:
    """From values to `Parameters`. With no data to measure, their locations and scales come from the values."""
    return parameter_jit(plan, lambda values: at_points(plan, values, *from_parameters(plan, values)))


class _DistinctSizes:
    """Answers each new question of a body with a size that no other has."""

    def __init__(self, first: int, known: Mapping[str, int]) -> None:
        self.first, self.sizes = first, dict(known)

    def size(self, name: str) -> int:
        return self.sizes.setdefault(name, self.first + 2 * len(self.sizes))

    def is_whole(self, name: str) -> bool:
        return True


def _sizes_from_shapes(declaration: Declaration, values: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The sizes that the declared categories and the parameters' shapes give.

    A body may fail under made-up sizes, before it has declared all parameters. So it is run until nothing is found.
    """
    sizes = {name: len(labels) for name, labels in declaration.categories.items()}
    while found := _further_sizes(declaration, values, sizes):
        sizes |= found
    return sizes


def _further_sizes(
    declaration: Declaration, values: Mapping[str, np.ndarray], known: Mapping[str, int]
) -> dict[str, int]:
    """Run the body under two sets of made-up sizes. A parameter's axis that follows one size in both is that size."""
    first, second = _DistinctSizes(101, known), _DistinctSizes(211, known)
    first_shapes, second_shapes = parameter_shapes(declaration, first), parameter_shapes(declaration, second)
    size_with_answers = {(first.sizes[size], second.sizes.get(size)): size for size in first.sizes.keys() - known}
    found = {}
    for name, value in values.items():
        axes = zip(first_shapes.get(name, ()), second_shapes.get(name, ()), value.shape, strict=False)
        for in_first, in_second, length in axes:
            if (in_first, in_second) in size_with_answers:
                found[size_with_answers[in_first, in_second]] = length
    return found
