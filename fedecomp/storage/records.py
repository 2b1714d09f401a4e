"""Runs and plain values as JSON that refers to arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.learning.em import Run
from fedecomp.learning.m_step.updates import Uncertainty
from fedecomp.storage.archive import Arrays
from fedecomp.tensors import Tensor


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


def encode_run(run: Run, arrays: Arrays) -> dict[str, Any]:
    def each(named: Mapping[str, Any]) -> dict[str, int]:
        return {name: arrays.add(array) for name, array in named.items()}

    params = run.params
    return {
        "params": each(params.values),
        "typical": each(params.locations),
        "units": each(params.scales),
        "deviations": each(params.deviations),
        "moments": {name: list(map(arrays.add, moments)) for name, moments in params.moments.items()},
        "posteriors": {
            name: [float(p.expected_log_q), list(map(arrays.add, p.arrays))] for name, p in run.posteriors.items()
        },
        "history": arrays.add(np.array(run.history, np.float64)),
        "stop_reason": run.stop_reason,
        "statistics": [[list(tensor.dims), arrays.add(tensor.data)] for tensor in run.statistics],
        "extent": list(map(float, run.extent)),
        "missing": dict(run.missing),
        "fixed": list(run.fixed),
        "smoothing": run.smoothing,
    }


def decode_run(record: Mapping[str, Any], arrays: Arrays) -> Run:
    values, typical, units, deviations = (
        {name: arrays[i] for name, i in record[key].items()} for key in ("params", "typical", "units", "deviations")
    )
    moments = {name: tuple(arrays[i] for i in found) for name, found in record["moments"].items()}
    return Run(
        Parameters(values, moments, deviations, typical, units),
        {
            name: Uncertainty(entropy, tuple(arrays[i] for i in found))
            for name, (entropy, found) in record["posteriors"].items()
        },
        tuple(arrays[record["history"]].tolist()),
        record["stop_reason"],
        [Tensor(arrays[i], tuple(dims)) for dims, i in record["statistics"]],
        tuple(record["extent"]),
        record["missing"],
        tuple(record["fixed"]),
        record["smoothing"],
    )
