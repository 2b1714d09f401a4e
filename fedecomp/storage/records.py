"""Runs, Q and plain values as JSON that refers to arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.language import Block, MeanField
from fedecomp.learning.m_step.update import Uncertainty
from fedecomp.learning.run import Run
from fedecomp.storage.archive import Arrays, Record
from fedecomp.tensors import Array, Tensor


def encode_value(value: Any, arrays: Arrays) -> Any:
    """A model's argument or a class label. Of anything but plain data, only the type's name is kept."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[encode_value(k, arrays), encode_value(v, arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [encode_value(item, arrays) for item in value]}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return encode_value(array.tolist(), arrays) if array.dtype == object else {"array": arrays.add(array)}
    return {"opaque": type(value).__name__}


def decode_value(record: Any, arrays: Arrays) -> Any:
    """Raises LookupError for a value that could not be kept."""
    if not isinstance(record, dict):
        return record
    ((kind, content),) = record.items()
    if kind == "dict":
        return {decode_value(key, arrays): decode_value(value, arrays) for key, value in content}
    if kind == "array":
        return arrays[content]
    return {"list": list, "tuple": tuple}[kind](decode_value(item, arrays) for item in content)


def encode_q(q: MeanField | None) -> list[Any] | None:
    return None if q is None else [[block.kind, list(block.names)] for block in q.blocks]


def decode_q(record: Sequence[Any] | None) -> MeanField | None:
    return None if record is None else MeanField(tuple(Block(kind, tuple(names)) for kind, names in record))


def encode_run(run: Run, arrays: Arrays) -> Record:
    def by_name(named: Mapping[str, Array]) -> dict[str, int]:
        return {name: arrays.add(array) for name, array in named.items()}

    def in_order(listed: Sequence[Array]) -> list[int]:
        return [arrays.add(array) for array in listed]

    params = run.params
    return {
        "params": by_name(params.values),
        "typical": by_name(params.locations),
        "units": by_name(params.scales),
        "floors": by_name(params.floors),
        "deviations": by_name(params.deviations),
        "moments": {name: in_order(moments) for name, moments in params.moments.items()},
        "posteriors": {
            name: [float(posterior.expected_log_q), in_order(posterior.arrays)]
            for name, posterior in run.posteriors.items()
        },
        "history": arrays.add(np.array(run.history, np.float64)),
        "stop_reason": run.stop_reason,
        "statistics": [[list(tensor.dims), arrays.add(tensor.data)] for tensor in run.statistics],
        "extent": list(map(float, run.extent)),
        "missing": dict(run.missing),
        "fixed": list(run.fixed),
        "smoothing": run.smoothing,
    }


def decode_run(record: Record, arrays: Arrays) -> Run:
    def by_name(key: str) -> dict[str, Array]:
        return {name: arrays[position] for name, position in record[key].items()}

    def in_order(positions: Sequence[int]) -> tuple[Array, ...]:
        return tuple(arrays[position] for position in positions)

    params = Parameters(
        values=by_name("params"),
        moments={name: in_order(positions) for name, positions in record["moments"].items()},
        deviations=by_name("deviations"),
        locations=by_name("typical"),
        scales=by_name("units"),
        floors=by_name("floors") if "floors" in record else {},
    )
    posteriors = {
        name: Uncertainty(expected_log_q, in_order(positions))
        for name, (expected_log_q, positions) in record["posteriors"].items()
    }
    return Run(
        params,
        posteriors,
        history=tuple(arrays[record["history"]].tolist()),
        stop_reason=record["stop_reason"],
        statistics=[Tensor(arrays[position], tuple(dims)) for dims, position in record["statistics"]],
        extent=tuple(record["extent"]),
        missing=record["missing"],
        fixed=tuple(record["fixed"]),
        smoothing=record["smoothing"],
    )
