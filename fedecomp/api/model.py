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
from numpy.typing import ArrayLike, DTypeLike

from fedecomp.api.corpora import Group
from fedecomp.api.fitted import Fitted
from fedecomp.api.fitting import fit_first_batch, fit_groups
from fedecomp.api.known_parameters import KnownParameters
from fedecomp.api.reading import read
from fedecomp.data import Axes
from fedecomp.language import Block, Declaration, MeanField
from fedecomp.language.declaration import as_q
from fedecomp.learning.options import (
    STEPWISE_DECAY,
    STEPWISE_SWEEPS,
    Options,
    ParameterValues,
    Seed,
    lists_its_options,
)
from fedecomp.plan import Explanation, explain
from fedecomp.settings import engine_settings
from fedecomp.storage import FilePath


def model(
    body: Callable[..., object] | None = None,
    /,
    *,
    data: Mapping[str, str | Axes] | Callable[..., object] | None = None,
    q: MeanField | Block | Callable[..., object] | None = None,
    categories: Mapping[str, Sequence[Any]] | Callable[..., object] | None = None,
) -> Any:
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
        arguments = copy.deepcopy(_arguments_by_name(body, args, kwargs))
        return Model(factory, Declaration.of(body, arguments, options), q_replaced=False)

    return factory


def _arguments_by_name(body: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of a call of `body`, with its defaults."""
    signature = inspect.signature(body)
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    arguments = dict(call.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name)
    return arguments


def _rebuild(factory: Callable[..., Model], arguments: Mapping[str, Any], *q: MeanField | None) -> Model:
    """Pickles name this function. They pass a `q`, which may be None, only for a model from `with_q`."""
    built = factory(**arguments)
    return built.with_q(*q) if q else built


class Model:
    """An immutable model: a body, its arguments, and Q."""

    def __init__(self, factory: Callable[..., Model], declaration: Declaration, q_replaced: bool) -> None:
        """`factory` is the decorated function. `q_replaced` tells that Q came from `with_q`, and not from that."""
        self._factory, self._declaration, self._q_replaced = factory, declaration, q_replaced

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

    def with_q(self, q: MeanField | Block | None) -> Model:
        """The same P under another Q."""
        return Model(self._factory, replace(self._declaration, q=as_q(q)), q_replaced=True)

    def with_arguments(self, **changes: Any) -> Model:
        """The same model with other values for some of its body's arguments."""
        changed = self._factory(**{**self.arguments, **changes})
        return changed.with_q(self.q) if self._q_replaced else changed

    def explain(self, X: Any) -> Explanation:
        """The factors, plates and Q for this data, the update that each variable gets, and its cost."""
        schema, _ = read(self._declaration, X)
        return explain(schema.plan)

    @lists_its_options("fit")
    def fit(
        self,
        X: Any,
        *,
        max_iter: int | None = Options.max_iter,
        tol: float = Options.tol,
        n_init: int | None = Options.n_init,
        random_state: Seed = None,
        init: ParameterValues | None = None,
        fixed: Sequence[str] = (),
        sample_weight: ArrayLike | None = None,
        smoothing: float = Options.smoothing,
        dtype: DTypeLike = Options.dtype,
        progress: bool | None = None,
        sweeps: int = Options.sweeps,
        infer_sweeps: int = Options.infer_sweeps,
        infer_tol: float = Options.infer_tol,
        checkpoint: FilePath | None = None,
        checkpoint_every: float = Options.checkpoint_every,
        distributed: bool = Options.distributed,
    ) -> Fitted[Model]:
        """Learn the parameters by variational EM.

        Args:
            max_iter: The most EM steps. By default they follow the job's size.
            tol: Stop when less than this many nats are left to gain; 0.001. With 0, take `max_iter` plain steps.
            n_init: The number of starts, each run to its end, of which the best is kept. By default several are raced.
            random_state: A seed or a NumPy generator.
            init: Starts for some or all parameters, and values of latents as `posterior` or `most_probable` gives them.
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
        options = Options.among(locals())
        (state,) = fit_groups(self._declaration, X, None, options)
        return Fitted(self, state)

    @lists_its_options("fit_groups")
    def fit_groups(
        self,
        X: Any,
        groups: Sequence[Group],
        *,
        max_iter: int | None = Options.max_iter,
        tol: float = Options.tol,
        n_init: int | None = Options.n_init,
        random_state: Seed = None,
        init: ParameterValues | Sequence[ParameterValues] | None = None,
        fixed: Sequence[str] = (),
        sample_weight: ArrayLike | None = None,
        smoothing: float = Options.smoothing,
        dtype: DTypeLike = Options.dtype,
        progress: bool | None = None,
        sweeps: int = Options.sweeps,
        infer_sweeps: int = Options.infer_sweeps,
        infer_tol: float = Options.infer_tol,
        checkpoint: FilePath | None = None,
        checkpoint_every: float = Options.checkpoint_every,
        distributed: bool = Options.distributed,
    ) -> list[Fitted[Model]]:
        """One fit for each array of sample indices. They share categories, sizes, Q and compiled code.

        A group picks samples as `X[group]` does, so it may be a mask, and an index that is repeated counts as often.
        The options are those of `fit`, and `init` may be a list with one dict for each group.
        """
        options = Options.among(locals())
        return [Fitted(self, state) for state in fit_groups(self._declaration, X, list(groups), options)]

    @lists_its_options("Model.partial_fit")
    def partial_fit(
        self,
        X: Any,
        decay: float = STEPWISE_DECAY,
        sweeps: int = STEPWISE_SWEEPS,
        *,
        random_state: Seed = None,
        init: ParameterValues | None = None,
        fixed: Sequence[str] = (),
        sample_weight: ArrayLike | None = None,
        smoothing: float = Options.smoothing,
        dtype: DTypeLike = Options.dtype,
        infer_sweeps: int = Options.infer_sweeps,
        infer_tol: float = Options.infer_tol,
        distributed: bool = Options.distributed,
    ) -> Fitted[Model]:
        """Start stepwise EM on a first batch, which settles sizes, categories and scale.

        `Fitted.partial_fit` takes the further batches, and describes `decay`. The other options are those of `fit`.
        """
        options = Options.among(locals())
        return Fitted(self, fit_first_batch(self._declaration, X, options, decay))

    @lists_its_options("with_params")
    def with_params(
        self,
        params: ParameterValues,
        *,
        dtype: DTypeLike = Options.dtype,
        infer_sweeps: int = Options.infer_sweeps,
        infer_tol: float = Options.infer_tol,
    ) -> Fitted[Model]:
        """A `Fitted` with these parameters. The first data that it sees settles its categories.

        The options are those of `fit`.
        """
        options = Options.among(locals())
        with engine_settings():
            return Fitted(self, None, KnownParameters.checked(self._declaration, params, options))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._q_replaced:
            return _rebuild, (self._factory, dict(self.arguments), self.q)
        return _rebuild, (self._factory, dict(self.arguments))

    def __deepcopy__(self, memo: dict[int, object]) -> Model:
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Model) or (self._factory, self.q) != (other._factory, other.q):
            return False
        # Arguments may be arrays, which `==` does not compare as wholes.
        return joblib.hash(dict(self.arguments)) == joblib.hash(dict(other.arguments))

    def __hash__(self) -> int:
        return hash((self._factory, self.q))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        call = f"{self.name}({arguments})"
        return f"{call}.with_q({self.q})" if self._q_replaced else call
