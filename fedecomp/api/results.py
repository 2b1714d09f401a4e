"""Free energies, terms and scores of new samples, under one fit or under several that share a schema.

Each takes the same way: encode a batch, lay it out, infer Q, and let a *reader* take its result off Q.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from fedecomp.api.reading import map_batches
from fedecomp.api.schema import Schema, network_for
from fedecomp.api.state import FitState
from fedecomp.api.summaries import common_lengths
from fedecomp.data import ELEMENTS_MISSING, NONE_MISSING, PARTLY_MISSING, Dataset
from fedecomp.density.network import Network, Tables
from fedecomp.density.state import Parameters
from fedecomp.errors import DataError, LimitError, NumericalError
from fedecomp.execution.cache import cached
from fedecomp.execution.costs import LARGEST_SAMPLE, sweep_cost
from fedecomp.execution.layout import Layout
from fedecomp.execution.queries import Join, Reader, Receiver, run_query, summed, tabulate
from fedecomp.execution.stacks import Stacks
from fedecomp.plan import Plan
from fedecomp.settings import engine_settings
from fedecomp.terms import Column, Decomposition, Scores, Terms
from fedecomp.terms.axes import Keep
from fedecomp.terms.granularity import Granularity, resolve

# The arguments of `Fitted.decompose`. A granularity's keys are factors, pairs of a kind and a factor, or "*".

MAX_RESULT_BYTES = 2**34
# These granularities are added up from the terms by state, if those have few columns and few terms in all.
_COARSE = ("total", "kind", "factor")
_FEW_COLUMNS = 256
_FEW_TERMS = 2**20
# How often a result is taken to be asked for, in judging whether faster code repays its compiling.
_USUAL_CALLS = 30
# The sweeps that an iterative Q is taken to need.
_USUAL_SWEEPS = 20
# The cells that are computed in the time that a factor compiles.
_CELLS_PER_FACTOR = 2**22
# The patterns of missing data for which a fit keeps its tables.
_KEPT_PATTERNS = 4

# By fit and network, the parameters and their tables on the device. They can be large, so they go when the fit goes.
_ON_DEVICE: weakref.WeakKeyDictionary[FitState, dict[Network, tuple[Parameters, Tables]]] = weakref.WeakKeyDictionary()


def free_energies_under(states: Sequence[FitState], X: Any) -> np.ndarray:
    """(samples, fits)."""
    schema = _shared_schema(states)
    with engine_settings():
        by_batch = list(map_batches(X, lambda batch: _free_energies(states, schema.encode(batch))))
    return by_batch[0] if len(by_batch) == 1 else np.concatenate(by_batch)


def terms_under(states: Sequence[FitState], X: Any, granularity: Granularity, keep: Keep) -> list[Terms]:
    """Each fit's terms."""
    return _over_batches(states, X, lambda data: _terms(states, data, granularity, keep))


def scores_under(states: Sequence[FitState], X: Any, keep: Keep) -> list[Terms]:
    """Each fit's Fisher scores."""

    def of_batch(data: Dataset) -> list[Terms]:
        schema = states[0].schema
        return _read_features(states, data, scores_for(schema.plan, keep, plate_lengths(schema, data)))

    return _over_batches(states, X, of_batch)


def _shared_schema(states: Sequence[FitState]) -> Schema:
    schema = states[0].schema
    if not all(state.schema is schema or state.schema.reads_like(schema) for state in states):
        raise ValueError(
            "These fits differ in their model, sizes or categories. Make them with one call of fit_groups."
        )
    return schema


def _over_batches(states: Sequence[FitState], X: Any, of_batch: Callable[[Dataset], list[Terms]]) -> list[Terms]:
    """Each fit's features of all the batches of `X`."""
    schema = _shared_schema(states)
    with engine_settings():
        by_batch = list(map_batches(X, lambda batch: of_batch(schema.encode(batch))))
    if len(by_batch) == 1:
        return by_batch[0]
    by_fit = zip(*by_batch, strict=True)
    return [Terms(np.concatenate([part.values for part in parts]), parts[0].columns) for parts in by_fit]


def _free_energies(states: Sequence[FitState], data: Dataset) -> np.ndarray:
    result = np.empty((len(data), len(states)), states[0].dtype)

    def receive(fit: int, samples: np.ndarray, energy: np.ndarray, _: None) -> None:
        result[samples, fit] = energy

    ask(states, data, None, receive)
    return result


def _terms(states: Sequence[FitState], data: Dataset, granularity: Granularity, keep: Keep) -> list[Terms]:
    schema = states[0].schema
    features = features_for(schema.plan, granularity, keep, plate_lengths(schema, data))
    if keep or granularity not in _COARSE:
        return _read_features(states, data, features)

    # Adding up the terms by state saves compiling a coarser reader, wherever they are few.
    by_state = features_for(schema.plan, "state", (), {})
    assert isinstance(by_state.reader, Decomposition) and isinstance(features.reader, Decomposition)
    width = sum(math.prod(axis.size for axis in split.axes) for split in by_state.reader.splits)
    if width > _FEW_COLUMNS or width * len(states) * len(data) > _FEW_TERMS:
        return _read_features(states, data, features)
    adding = by_state.reader.coarsened(features.reader).astype(states[0].dtype)
    return [Terms(fine.values @ adding, features.columns) for fine in _read_features(states, data, by_state)]


def plate_lengths(schema: Schema, data: Dataset) -> Mapping[str, int]:
    """The lengths of the plates that can be kept whole: those of the fit, or under known parameters the data's."""
    return common_lengths(data) if schema.lengths is None else schema.lengths


def _read_features(states: Sequence[FitState], data: Dataset, features: Features) -> list[Terms]:
    reader, dtype = features.reader, states[0].dtype
    size = len(states) * len(data) * reader.width * dtype.itemsize
    if size > MAX_RESULT_BYTES:
        raise LimitError(
            f"{len(data):,} samples with {len(states) * reader.width:,} columns take {size / 2**30:,.0f} GiB; the "
            f"limit is {MAX_RESULT_BYTES >> 30}. Pass fewer samples at a time, or use a coarser granularity such as "
            '"state".'
        )
    data = with_whole_plates(data, reader.whole_plates)
    results = np.empty((len(states), len(data), reader.width), dtype)

    def receive(fit: int, samples: np.ndarray, _: np.ndarray, values: np.ndarray) -> None:
        if not np.isfinite(values.sum()):
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise NumericalError(f"The term {features.columns()[column]} of sample {samples[row]} is not finite.")
        results[fit, samples] = values

    ask(states, data, reader, receive, None if reader.whole_plates else summed, extra=reader.width)
    return [Terms(values, features.columns) for values in results]


def with_whole_plates(data: Dataset, kept: Mapping[str, int]) -> Dataset:
    """The data with the missing steps at the ends of the `kept` plates, which must have these lengths."""
    if not kept:
        return data
    data = data.untrimmed(kept)
    for plate, length in kept.items():
        differing = np.flatnonzero(data.lengths[plate] != length)
        if differing.size:
            raise DataError(
                f"Sample {differing[0]} has {data.lengths[plate][differing[0]]} elements along {plate!r}, but the fit "
                f'keeps {length}. Pool the plate into runs, as in keep={{"{plate}": 4}}.'
            )
    return data


class Features(NamedTuple):
    """What reads (samples, columns) off Q, and a function that lists those columns when they are first needed."""

    reader: Decomposition | Scores
    columns: Callable[[], Sequence[Column]]


def features_for(plan: Plan, granularity: Granularity, keep: Keep, lengths: Mapping[str, int]) -> Features:
    """The terms at a granularity. `lengths` are those of the plates that can be kept whole."""
    key = _hashable(["terms", granularity, keep, lengths if keep else None])
    return _features(_Request(plan, key, lambda: Decomposition(resolve(plan, granularity, keep, lengths))))


def scores_for(plan: Plan, keep: Keep, lengths: Mapping[str, int]) -> Features:
    key = _hashable(["scores", keep, lengths if keep else None])
    return _features(_Request(plan, key, lambda: Scores.of(plan, keep, lengths)))


@dataclass(frozen=True)
class _Request:
    """Equal requests share their reader, and with it compiled code and column names."""

    plan: Plan
    key: Hashable
    build: Callable[[], Decomposition | Scores] = field(compare=False)


@cached
def _features(request: _Request) -> Features:
    reader = request.build()
    return Features(reader, functools.cache(reader.columns))


def _hashable(request: object) -> Hashable:
    if isinstance(request, Mapping):
        return tuple((key, _hashable(value)) for key, value in request.items()), "mapping"
    if isinstance(request, list | tuple):
        return tuple(map(_hashable, request))
    return repr(request)


def ask(
    states: Sequence[FitState],
    data: Dataset,
    reader: Reader | None,
    receive: Receiver,
    join: Join | None = summed,
    extra: int = 0,
    dense: bool | None = None,
) -> None:
    """Infer Q for every sample under each of the fits; see `run_query`. `extra` and `dense` are `Layout`'s."""
    network, accuracy = query_network(states, data), states[0].accuracy
    passes = max(_USUAL_CALLS, accuracy.sweeps) if network.iterative else _USUAL_CALLS
    batches = Stacks(Layout(network, data, passes=passes * len(states), extra=extra, dense=dense))
    run_query(batches, [_on_device(state, network) for state in states], accuracy, reader, receive, join=join)


def _on_device(state: FitState, network: Network) -> tuple[Parameters, Tables]:
    by_network = _ON_DEVICE.setdefault(state, {})
    found = by_network.get(network)
    if found is None:
        if len(by_network) >= _KEPT_PATTERNS:
            by_network.clear()
        found = by_network[network] = jax.device_put(state.run.params), tabulate(network, state.run.params)
    return found


def query_network(states: Sequence[FitState], data: Dataset) -> Network:
    """The network that answers for this data.

    Each pattern of inputs with gaps has its own, which is compiled. So data with any gap takes the one in which every
    input may be missing, unless there is so much of it that compiling for its own pattern pays.
    """
    schema, dtype = states[0].schema, states[0].dtype
    if any(data.missing.values()):
        general = network_for(schema.plan, _every_gap(schema, data.missing), dtype)
        cost = sweep_cost(general, data) * len(states) * (_USUAL_SWEEPS if general.iterative else 1)
        if cost <= min(_CELLS_PER_FACTOR * len(general.densities), LARGEST_SAMPLE):
            return general
    return network_for(schema.plan, data.missing, dtype)


def _every_gap(schema: Schema, missing: Mapping[str, int]) -> dict[str, int]:
    """The pattern in which all is missing that may be."""
    graph, levels = schema.plan.graph, dict(missing)
    # A partly missing vector joins the summands of its mean, at a cost that is exponential in their number.
    has_summands = {f.variable.name for f in graph.factors if f.event_dims and schema.plan.summands(f)}
    for spec in schema.inputs:
        if not spec.optional or graph.declared[spec.name].counts:
            continue
        if math.prod(spec.shape) > 1 and spec.name not in has_summands:
            levels[spec.name] = PARTLY_MISSING
        else:
            levels[spec.name] = max(levels.get(spec.name, NONE_MISSING), ELEMENTS_MISSING)
    return levels
