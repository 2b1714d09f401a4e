"""A declared model with its arguments."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import joblib
import numpy as np

from fedecomp.api.fitted import Fitted
from fedecomp.api.fitting import fit_batch, fit_groups
from fedecomp.api.known import Known
from fedecomp.api.schema import Schema
from fedecomp.language import Declaration, MeanField
from fedecomp.language.declaration import as_q
from fedecomp.learning.options import Options
from fedecomp.plan import Explanation, explain


def model(body: Callable[..., Any] | None = None, /, *, data: Any = None, q: Any = None, categories: Any = None) -> Any:
    """Declare a model. Calling the decorated function with its arguments gives a `Model`.

    Args:
        data: By input, the names of its axes without the sample axis, or `fd.counts(...)`. Scalars need no entry.
        q: `fd.mean_field(...)`. Without it, the most exact Q that is cheap.
        categories: By discrete input, its labels in order.

    Each option may be a function of the model's arguments.
    """
    if body is None:
        return functools.partial(model, data=data, q=q, categories=categories)
    options = {"data": data, "q": q, "categories": categories}

    @functools.wraps(body)
    def factory(*args: Any, **kwargs: Any) -> Model:
        bound = inspect.signature(body).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)
        return Model(factory, Declaration.of(body, copy.deepcopy(arguments), options), False)

    return factory


def _rebuild(factory: Callable[..., Model], arguments: Mapping[str, Any], *q: MeanField | None) -> Model:
    built = factory(**arguments)
    return built.with_q(*q) if q else built


class Model:
    """An immutable model: a body, its arguments, and Q."""

    def __init__(self, factory: Callable[..., Model], declaration: Declaration, swapped: bool) -> None:
        self._factory, self._declaration, self._swapped = factory, declaration, swapped

    @property
    def declaration(self) -> Declaration:
        return self._declaration

    @property
    def name(self) -> str:
        return self._declaration.name

    @property
    def arguments(self) -> Mapping[str, Any]:
        return MappingProxyType(dict(self._declaration.arguments))

    @property
    def q(self) -> MeanField | None:
        """None if it is chosen automatically."""
        return self._declaration.q

    def with_q(self, q: MeanField | None) -> Model:
        """The same P under another Q."""
        return Model(self._factory, replace(self._declaration, q=as_q(q)), True)

    def with_arguments(self, **changes: Any) -> Model:
        factory, arguments, *q = self.__reduce__()[1]
        return _rebuild(factory, arguments | changes, *q)

    def explain(self, X: Any) -> Explanation:
        """The factors, plates and Q for this data, the update that each variable gets, and its cost."""
        return explain(Schema.settle(self._declaration, X)[0].plan)

    def fit(self, X: Any, **options: Any) -> Fitted:
        """Learn the parameters by variational EM.

        Args:
            max_iter: The most EM steps; 100.
            tol: Stop when a step gains less than this many nats for each element of the data; 1e-4. With 0, never.
            n_init: The number of starts, of which the best is kept.
            random_state: A seed or a NumPy generator.
            init: Starts for some or all parameters, by name.
            fixed: Names of parameters that stay at their start.
            sample_weight: How many times each sample counts.
            smoothing: The pseudo-count of the default priors; 0.01. With 0, plain maximum likelihood.
            dtype: "float64", or "float32" for the work on the samples. Parameters are always float64.
            progress: Show a bar. By default, on a terminal once a fit has run for some seconds.
            sweeps: Passes over the blocks of a factorised Q in each EM step; 1.
            infer_sweeps: The most such passes when the fit infers Q for new samples; 200.
            infer_tol: A new sample is done when a pass gains less than this for each of its elements; 1e-8.
            checkpoint: A file that the fit's progress is written to, and resumed from if it exists.
            checkpoint_every: The seconds between checkpoints; 60. One is also written when the fit ends or is stopped.
            distributed: Under `jax.distributed`, fit one model to all processes' X; true. If false, each fits its own.
        """
        return Fitted(self, fit_groups(self, X, None, Options.of(options))[0])

    def fit_groups(self, X: Any, groups: Sequence[np.ndarray], **options: Any) -> list[Fitted]:
        """One fit for each array of sample indices. They share categories, sizes, Q and compiled code.

        A group picks samples as `X[group]` does, so it may be a mask, and an index that is repeated counts as often.
        `init` may be a list with one dict for each group.
        """
        return [Fitted(self, bound) for bound in fit_groups(self, X, list(groups), Options.of(options))]

    def partial_fit(self, X: Any, decay: float = 0.7, sweeps: int = 20, **options: Any) -> Fitted:
        """Start stepwise EM on a first batch, which settles sizes, categories and scale.

        It takes `Fitted.partial_fit`'s options, and `init`, `random_state`, `dtype`, `infer_sweeps` and `infer_tol`.
        """
        checked = Options.of(options | {"sweeps": sweeps}, "Model.partial_fit")
        (start,) = fit_groups(self, X, None, replace(checked, max_iter=0, sweeps=1))
        nothing_seen = replace(start.run, extent=(0.0, 0.0))
        return Fitted(self, fit_batch(replace(start, run=nothing_seen), X, checked, decay))

    def with_params(self, params: Mapping[str, Any], **options: Any) -> Fitted:
        """A `Fitted` with these parameters. Of `fit`'s options, it takes `dtype`, `infer_sweeps` and `infer_tol`."""
        return Known(self, params, Options.of(options, "with_params"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._factory, dict(self.arguments), *[self.q] * self._swapped)

    def __deepcopy__(self, _: Any) -> Model:
        return self

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Model) and (self._factory, self.q) == (other._factory, other.q)
        return same and joblib.hash(dict(self.arguments)) == joblib.hash(dict(other.arguments))  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self._factory, self.q))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.name}({arguments})" + f".with_q({self.q})" * self._swapped
