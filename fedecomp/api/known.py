"""A fit from known parameters. Without data, the sizes that the body asks for are read off the parameters' shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fedecomp.api.fitted import Fitted, unless_forked
from fedecomp.api.results import FitState
from fedecomp.api.saving import Path, pickled, unpickled
from fedecomp.api.schema import KnownSizes, Schema, plan_for
from fedecomp.density.state import Parameters
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.cache import cached
from fedecomp.execution.kernels import parameter_jit
from fedecomp.graph import parameter_shapes
from fedecomp.language import Declaration
from fedecomp.learning.em import Run
from fedecomp.learning.initialise import scales as typical
from fedecomp.learning.m_step.maximisation import at_points
from fedecomp.learning.options import Options
from fedecomp.learning.validity import check_arguments, checked_values
from fedecomp.plan import Plan
from fedecomp.settings import engine_settings

if TYPE_CHECKING:
    from fedecomp.api.model import Model


class _Probe:
    """Answers each new question with a size that no other has."""

    def __init__(self, first: int, known: Mapping[str, int]) -> None:
        self.first, self.sizes = first, dict(known)

    def size(self, name: str) -> int:
        return self.sizes.setdefault(name, self.first + 2 * len(self.sizes))

    def is_whole(self, name: str) -> bool:
        return True


def _sizes_from(declaration: Declaration, params: Mapping[str, np.ndarray]) -> dict[str, int]:
    """A parameter's axis gives a size if it follows that size through two runs.

    A run that fails may leave more to find.
    """
    sizes = {name: len(labels) for name, labels in declaration.categories.items()}
    while True:
        probes = [_Probe(first, sizes) for first in (101, 211)]
        shapes = [parameter_shapes(declaration, probe) for probe in probes]
        found = {
            size: length
            for name in shapes[0].keys() & shapes[1].keys() & params.keys()
            for *lengths, length in zip(shapes[0][name], shapes[1][name], params[name].shape, strict=False)
            for size in probes[0].sizes.keys() - sizes.keys()
            if lengths == [probe.sizes.get(size) for probe in probes]
        }
        if not found:
            return sizes
        sizes |= found


@cached
def _centring(plan: Plan) -> Any:
    return parameter_jit(plan, lambda values: at_points(plan, values, *typical.from_parameters(plan, values)))


class Known(Fitted):
    """Its sizes and categories are settled by the first data that it sees."""

    def __init__(self, model: Model, params: Mapping[str, Any], options: Options) -> None:
        self.model, self.options = model, options
        self._params = {name: np.array(value, np.float64) for name, value in params.items()}
        self._settled: FitState | None = None
        with engine_settings():
            self._sizes = _sizes_from(model.declaration, self._params)
            plan = None
            # If the body needs more than the parameters tell, they are checked when the first data comes.
            with contextlib.suppress(ValueError, TypeError):
                plan = plan_for(KnownSizes(model.declaration, self._sizes), model.q)
            if plan is not None:
                self._params = self._checked(plan)

    def _checked(self, plan: Plan) -> dict[str, np.ndarray]:
        declared = {name: v.init for name, v in plan.graph.variables.items() if v.shared}
        values = checked_values(
            plan.graph, {n: x for n, x in declared.items() if x is not None} | self._params, "with_params"
        )
        if absent := [name for name in declared if name not in values]:
            raise DeclarationError(f"with_params needs every shared parameter, but lacks {absent}.")
        return values

    def _bind(self, schema: Schema) -> FitState:
        params = _centring(schema.plan)(self._checked(schema.plan))
        check_arguments(schema.plan, params)
        run = Run(jax.device_get(params), stop_reason="with_params")
        return FitState(schema, run, self.options.accuracy, np.dtype(self.options.dtype))

    def bound(self, X: Any = None, sizes: KnownSizes | None = None) -> FitState:
        declaration = self.model.declaration
        if X is None and (self._settled is None or sizes is not None):
            sizes = sizes or KnownSizes(declaration)
            plan = plan_for(replace(sizes, sizes={**sizes.sizes, **self._sizes}), declaration.q)
            seen = () if self._settled is None else self._settled.schema.inputs
            labelled = tuple(spec for spec in seen if spec.labels and spec.size == plan.graph[spec.name].states)
            lengths = {plate: n for plate, n in plan.graph.plates.items() if n}
            return self._bind(Schema(declaration, plan, labelled, lengths))
        if self._settled is None:
            schema = Schema.settle(declaration, X, self._sizes, infer=False)[0]
            for spec in schema.inputs:
                if spec.labels is not None and len(spec.labels) < spec.size and spec.name not in declaration.categories:
                    raise DataError(
                        f"Input {spec.name!r} shows {len(spec.labels)} labels for {spec.size} "
                        "categories, so their order "
                        "is unknown. List them in fd.model(categories=...)."
                    )
            self._settled = self._bind(replace(schema, lengths=None))
        return self._settled

    @property
    def run(self) -> Run:
        return Run(Parameters(self._params, {}, {}, {}, {}), stop_reason="with_params")

    def save(self, path: Path) -> None:
        if self._settled is None:
            raise DataError(
                "Known parameters have no categories or sizes to save until they have seen data. "
                "Call free_energy(X) first."
            )
        super().save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"dtype": np.dtype(self.options.dtype).name}
        options |= {name: getattr(self.options, name) for name in ("infer_sweeps", "infer_tol")}
        settled = None if self._settled is None else pickled(self.model, self._settled)
        return _restore, (self.model, self._params, options, settled)


def _restore(model: Model, params: Mapping[str, Any], options: Mapping[str, Any], settled: Any) -> Fitted:
    """Pickles name this function. Those of format version 1 call `Known` itself."""

    def restore() -> Known:
        known = Known(model, params, Options.of(options))
        known._settled = None if settled is None else unpickled(model, *settled)
        return known

    return unless_forked(model, restore)
