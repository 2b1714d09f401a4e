"""Results for new samples, from one fit or from several that share a schema."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fedecomp.api.schema import Schema, common_lengths, network_for
from fedecomp.data import Dataset, Stream, count_samples
from fedecomp.density.network import PARTLY_MISSING, Network, Tables
from fedecomp.errors import DataError, LimitError, NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.layout import LARGEST_SAMPLE, Layout, sweep_cost
from fedecomp.execution.queries import Join, Reader, Receiver, run_query, summed, tabulate
from fedecomp.execution.stacks import Stacks
from fedecomp.inference.infer import Accuracy
from fedecomp.learning.em import Run
from fedecomp.plan import Plan
from fedecomp.settings import engine_settings
from fedecomp.terms import Decomposition, Scores, Terms
from fedecomp.terms.granularity import LEVELS, resolve

if TYPE_CHECKING:
    from fedecomp.api.fitted import Fitted

MAX_RESULT_BYTES = 2**34
_FEW_COLUMNS, _FEW_TERMS = 256, 2**20
# How often a result is taken to be asked for, in judging whether faster code repays its compiling.
_USUAL_CALLS = 30
# The sweeps that an iterative Q is taken to need, and the cells that are computed in the time that a factor compiles.
_USUAL_SWEEPS, _CELLS_PER_FACTOR = 20, 2**22
# The patterns of missing data for which a fit keeps its tables.
_KEPT_PATTERNS = 4

Features = Decomposition | Scores


@dataclass(frozen=True, eq=False)
class FitState:
    """Parameters together with the schema that they belong to."""

    schema: Schema
    run: Run
    accuracy: Accuracy
    dtype: np.dtype
    _numbers: dict[Network, tuple[Any, Tables]] = field(default_factory=dict, init=False)

    def numbers(self, network: Network) -> tuple[Any, Tables]:
        """The parameters and their tables, on the device."""
        found = self._numbers.get(network)
        if found is None:
            if len(self._numbers) >= _KEPT_PATTERNS:
                self._numbers.clear()
            found = self._numbers[network] = jax.device_put(self.run.params), tabulate(network, self.run.params)
        return found


def _every_gap(schema: Schema, missing: Mapping[str, int]) -> dict[str, int]:
    """The pattern in which all is missing that may be."""
    graph, levels = schema.plan.graph, dict(missing)
    # A partly missing vector joins the summands of its mean, at a cost that is exponential in their number.
    summed = {f.variable.name for f in graph.factors if f.event_dims and schema.plan.summands(f)}
    for spec in schema.inputs:
        if spec.optional and not graph.declared[spec.name].counts:
            has_parts = math.prod(spec.shape) > 1 and spec.name not in summed
            levels[spec.name] = PARTLY_MISSING if has_parts else max(levels.get(spec.name, 0), 1)
    return levels


def query_network(bounds: Sequence[FitState], data: Dataset) -> Network:
    """The network that answers for this data.

    Each pattern of inputs with gaps has its own, which is compiled. So data with any gap takes the one in which every
    input may be missing, unless there is so much of it that compiling for its own pattern pays.
    """
    schema, dtype = bounds[0].schema, bounds[0].dtype
    if any(data.missing.values()):
        general = network_for(schema.plan, _every_gap(schema, data.missing), dtype)
        cost = sweep_cost(general, data) * len(bounds) * (_USUAL_SWEEPS if general.iterative else 1)
        if cost <= min(_CELLS_PER_FACTOR * len(general.densities), LARGEST_SAMPLE):
            return general
    return network_for(schema.plan, data.missing, dtype)


def ask(
    bounds: Sequence[FitState],
    data: Dataset,
    reader: Reader | None,
    receive: Receiver,
    join: Join | None = summed,
    **layout: Any,
) -> None:
    """Infer Q for every sample under each of the fits; see `run_query`."""
    network = query_network(bounds, data)
    passes = len(bounds) * max(_USUAL_CALLS, bounds[0].accuracy.sweeps * network.iterative)
    batches = Stacks(Layout(network, data, passes=passes, **layout))
    run_query(batches, [bound.numbers(network) for bound in bounds], bounds[0].accuracy, reader, receive, join=join)


def _read(fits: Sequence[Fitted], X: Any) -> tuple[list[FitState], Dataset]:
    bounds = [fit.bound(X) for fit in fits]
    first = bounds[0].schema
    if any((b.schema.plan.graph.digest, b.schema.inputs) != (first.plan.graph.digest, first.inputs) for b in bounds):
        raise ValueError(
            "These fits differ in their model, sizes or categories. Make them with one call of fit_groups."
        )
    return bounds, first.encode(X)


def free_energy_all(fits: Sequence[Fitted], X: Any) -> np.ndarray:
    """(samples, fits), for fits that one call of `fit_groups` made."""
    if isinstance(X, Stream):
        return np.concatenate(list(X.map(lambda batch: free_energy_all(fits, batch))))
    with engine_settings():
        bounds, data = _read(fits, X)
        result = np.empty((len(data), len(fits)), bounds[0].dtype)

        def receive(which: int, samples: np.ndarray, energy: np.ndarray, _: None) -> None:
            result[samples, which] = energy

        ask(bounds, data, None, receive)
    return result


def _frozen(request: Any) -> Any:
    if isinstance(request, Mapping):
        return tuple((key, _frozen(value)) for key, value in request.items()), "mapping"
    return tuple(map(_frozen, request)) if isinstance(request, list | tuple) else repr(request)


@dataclass(frozen=True)
class _Request:
    """Equal requests share their reader, and with it compiled code and column names."""

    plan: Plan
    key: Any
    build: Callable[[], Features] = field(compare=False)


@cached
def _reader(request: _Request) -> tuple[Features, Callable[[], Sequence[Any]]]:
    reader = request.build()
    return reader, functools.cache(reader.columns)


def features_for(
    plan: Plan, granularity: Any, keep: Any, lengths: Mapping[str, int]
) -> tuple[Features, Callable[[], Sequence[Any]]]:
    """The reader of a decomposition, or with no granularity of the scores, and a function that lists its columns."""

    def build() -> Features:
        return (
            Scores.of(plan, keep, lengths)
            if granularity is None
            else Decomposition(resolve(plan, granularity, keep, lengths))
        )

    return _reader(_Request(plan, _frozen([granularity, keep, lengths if keep else ()]), build))


def _check_lengths(data: Dataset, kept: Mapping[str, int]) -> None:
    for plate, length in kept.items():
        differing = np.flatnonzero(data.lengths[plate] != length)
        if differing.size:
            raise DataError(
                f"Sample {differing[0]} has {data.lengths[plate][differing[0]]} elements along {plate!r}, but the fit "
                f'keeps {length}. Pool the plate into runs, as in keep={{"{plate}": 4}}.'
            )


def _features(fits: Sequence[Fitted], X: Any, granularity: Any, keep: Any) -> list[Terms]:
    if isinstance(X, Stream):
        by_fit = zip(*X.map(lambda batch: _features(fits, batch, granularity, keep)), strict=True)
        return [Terms(np.concatenate([part.values for part in parts]), parts[0].columns) for parts in by_fit]
    with engine_settings():
        bounds, data = _read(fits, X)
        schema, dtype = bounds[0].schema, bounds[0].dtype
        reader, columns = features_for(
            schema.plan, granularity, keep, common_lengths(data) if schema.lengths is None else schema.lengths
        )
        if (size := len(fits) * len(data) * reader.width * dtype.itemsize) > MAX_RESULT_BYTES:
            raise LimitError(
                f"{len(data):,} samples with {len(fits) * reader.width:,} columns take "
                f"{size / 2**30:,.0f} GiB; the limit is "
                f'{MAX_RESULT_BYTES >> 30}. Pass fewer samples at a time, or use a coarser granularity such as "state".'
            )
        if reader.whole_plates:
            data = data.untrimmed(reader.whole_plates)
            _check_lengths(data, reader.whole_plates)
        results = np.empty((len(fits), len(data), reader.width), dtype)

        def receive(which: int, samples: np.ndarray, _: np.ndarray, values: np.ndarray) -> None:
            if not np.isfinite(values.sum()):
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise NumericalError(f"The term {columns()[column]} of sample {samples[row]} is not finite.")
            results[which, samples] = values

        ask(bounds, data, reader, receive, None if reader.whole_plates else summed, extra=reader.width)
    return [Terms(values, columns) for values in results]


def decompose_all(fits: Sequence[Fitted], X: Any, granularity: Any = "state", keep: Any = ()) -> list[Terms]:
    """Each fit's terms, for fits that one call of `fit_groups` made."""
    if not isinstance(granularity, str) or granularity not in LEVELS[:3] or keep or isinstance(X, Stream):
        return _features(fits, X, "None" if granularity is None else granularity, keep)
    # Adding up the terms by state saves compiling a coarser reader, wherever they are few.
    with engine_settings():
        plan = fits[0].bound(X).schema.plan
        by_state, coarse = (features_for(plan, level, (), {})[0] for level in ("state", granularity))
    assert isinstance(by_state, Decomposition)
    width = sum(math.prod(axis.size for axis in split.axes) for split in by_state.splits)
    if width > _FEW_COLUMNS or width * len(fits) * count_samples(X) > _FEW_TERMS:
        return _features(fits, X, granularity, keep)
    members, columns = by_state.coarsened(coarse), coarse.columns
    return [
        Terms(terms.values @ members.astype(terms.values.dtype), columns) for terms in _features(fits, X, "state", ())
    ]


def scores_all(fits: Sequence[Fitted], X: Any, keep: Any = ()) -> list[Terms]:
    """Each fit's Fisher scores, for fits that one call of `fit_groups` made."""
    return _features(fits, X, None, keep)
