"""`Fitted.terms_function`: the terms of fixed samples as a function that the user's own JAX code can call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedecomp.api.results import Granularity, Keep, plate_lengths, with_whole_plates
from fedecomp.api.schema import network_for
from fedecomp.api.state import FitState
from fedecomp.data import Dataset, Stream
from fedecomp.density.network import Network
from fedecomp.density.state import Batch, Parameters
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.executor import in_residual_form
from fedecomp.execution.layout import Layout
from fedecomp.execution.stacks import Stacks
from fedecomp.inference.infer import Accuracy
from fedecomp.settings import engine_settings
from fedecomp.tensors import LOG_ZERO, Array
from fedecomp.terms import Column, Decomposition
from fedecomp.terms.function import at_values, needs_residuals, terms_of_batches
from fedecomp.terms.granularity import resolve

# A function that is differentiated is called so often that its shapes are chosen for speed, not for reuse.
_PASSES = 10**9
# A term above this holds the stand-in for log 0.
_IMPOSSIBLE = -LOG_ZERO * 1e-6

Values = dict[str, Array]


class _Samples(NamedTuple):
    """All samples, as arguments of compiled code.

    Attributes:
        batches: For each shape, its batches along a first axis.
        elements: For each shape, (batches, samples): the number of elements in each sample.
        rows: For each sample, its position among those of all batches, end to end.
    """

    batches: list[Batch]
    elements: list[Array]
    rows: Array


class TermsFunction:
    """From a dict of parameters to terms of (samples, columns). Parameters that the dict lacks are the fit's.

    Attributes:
        columns: What each column is, as in `Terms.columns`.
    """

    def __init__(self, state: FitState, X: Any, granularity: Granularity, keep: Keep) -> None:
        if isinstance(X, Stream):
            raise DataError("terms_function holds its samples in memory. Make one function for each batch of a stream.")
        schema, params, accuracy = state.schema, state.run.params, state.accuracy
        data = schema.encode(X)
        reader = Decomposition(resolve(schema.plan, granularity, keep, plate_lengths(schema, data)))
        data = with_whole_plates(data, reader.whole_plates)
        network = network_for(schema.plan, data.missing, state.dtype)
        self._params, self._reader, self._samples = params, reader, _laid_out(network, data, reader.width)
        if any(factor.gaussian for factor in network.graph.factors):
            check = jax.jit(functools.partial(needs_residuals, network))
            if any(check(params, batches) for batches in self._samples.batches):
                network = in_residual_form(network)
        self._terms = jax.jit(functools.partial(_terms, network, reader, accuracy))

    @property
    def columns(self) -> Sequence[Column]:
        return self._reader.columns()

    def __call__(self, params: Mapping[str, ArrayLike]) -> Array:
        users_float = jax.dtypes.canonicalize_dtype(np.float64)
        with engine_settings():
            values = self._checked(params)

            def terms(values: Values) -> Array:
                return self._terms(values, self._params, self._samples)

            found = terms(values) if users_float == np.float64 else _with_own_gradient(terms)(values)
            if not isinstance(found, jax.core.Tracer):
                return np.asarray(found)
            return found if users_float == np.float64 else found.astype(users_float)

    def _checked(self, params: Mapping[str, ArrayLike]) -> Values:
        known, values = self._params.values, {}
        if not isinstance(params, Mapping):
            raise TypeError(f"Expected a dict of parameters, such as fitted.params; got {type(params).__name__}.")
        for name, value in params.items():
            if name not in known:
                raise DeclarationError(f"{name!r} is not a shared parameter. Those are {list(known)}.")
            if value is None or isinstance(value, str) or jnp.iscomplexobj(value):
                raise DeclarationError(f"{name!r} must be an array of real numbers; got {value!r}.")
            values[name] = jnp.asarray(value)
            if not jnp.issubdtype(values[name].dtype, jnp.floating):
                values[name] = values[name].astype(np.float64)
            if values[name].shape != known[name].shape:
                raise DeclarationError(f"{name!r} must have the shape {known[name].shape}; got {values[name].shape}.")
        return dict(values)


def _terms(
    network: Network, reader: Decomposition, accuracy: Accuracy, values: Values, fitted: Parameters, samples: _Samples
) -> Array:
    params = at_values(network.plan, fitted, {name: value.astype(np.float64) for name, value in values.items()})
    parts = [
        terms_of_batches(network, reader, accuracy, params, batches, elements).reshape(-1, reader.width)
        for batches, elements in zip(samples.batches, samples.elements, strict=True)
    ]
    terms = jnp.concatenate(parts)[samples.rows]
    return jnp.where(terms > _IMPOSSIBLE, np.inf, terms)


def _with_own_gradient(function: Callable[[Values], Array]) -> Callable[[Values], Array]:
    """JAX builds a gradient after the function has returned, under the user's settings, which may forbid float64."""

    def forward(values: Values) -> tuple[Array, Callable[[Array], tuple[Values]]]:
        with engine_settings():
            return jax.vjp(function, values)

    def backward(pull_back: Callable[[Array], tuple[Values]], cotangent: Array) -> tuple[Values]:
        with engine_settings():
            return pull_back(cotangent)

    guarded = jax.custom_vjp(function)
    guarded.defvjp(forward, backward)
    return guarded


def _laid_out(network: Network, data: Dataset, columns: int) -> _Samples:
    stacks = Stacks(Layout(network, data, passes=_PASSES, extra=columns))
    lengths, rows = np.maximum(data.sample_lengths(), 1), np.zeros(len(data), np.int32)
    batches, elements, done = [], [], 0
    for bucket in stacks.buckets:
        parts = []
        for i, (owner, samples) in enumerate(stacks.slots):
            if owner is bucket:
                stacked = (stacks.stack(i).chunks, stacks.cut(lengths[stacks.padded(i)], i))
                filled = slice(bucket.chunks(samples))
                parts.append(jax.tree.map(lambda array, filled=filled: array[filled], stacked))
                rows[samples] = done + np.arange(len(samples))
                done += len(stacks.padded(i))
        of_shape = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        batches.append(of_shape[0])
        elements.append(of_shape[1])
    return jax.device_put(_Samples(batches, elements, rows))
