"""Saving fits, and restoring them for a model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from fedecomp import storage
from fedecomp.api.results import FitState
from fedecomp.api.schema import KnownSizes, Schema, plan_for
from fedecomp.data import Input
from fedecomp.errors import DeclarationError, FormatError, LimitError
from fedecomp.inference.infer import Accuracy
from fedecomp.language import Block, MeanField
from fedecomp.plan import Plan
from fedecomp.settings import engine_settings
from fedecomp.storage import migrations

if TYPE_CHECKING:
    from fedecomp.api.model import Model

Path = str | os.PathLike[str]


def _blocks(q: MeanField | None) -> list[Any] | None:
    return None if q is None else [[block.kind, list(block.names)] for block in q.blocks]


def stored_q(blocks: Sequence[Any] | None) -> MeanField | None:
    return None if blocks is None else MeanField(tuple(Block(kind, tuple(names)) for kind, names in blocks))


def header_of(
    model: Model, bounds: Sequence[FitState], arrays: storage.Arrays, classes: Sequence[Any] | None = None
) -> dict[str, Any]:
    """Of fits that share a schema: one, or one for each class."""
    bound = bounds[0]
    schema, plan = bound.schema, bound.schema.plan
    with engine_settings():
        fingerprint = storage.fingerprint(plan, bound.run.params, arrays)
    return {
        "version": storage.VERSION,
        "model": {
            "name": model.name,
            "module": model.declaration.body.__module__,
            "arguments": {name: storage.encode_value(value, arrays) for name, value in model.arguments.items()},
            "q": _blocks(model.q),
        },
        "graph": storage.signature(plan.graph),
        "fingerprint": fingerprint,
        "q": _blocks(plan.q),
        "order": [list(block.discrete) for block in plan.blocks],
        "sizes": dict(plan.graph.sizes),
        "whole": list(schema.sizes.whole),
        "inputs": [asdict(spec) for spec in schema.inputs],
        "lengths": None if schema.lengths is None else dict(schema.lengths),
        "dtype": bound.dtype.name,
        "accuracy": asdict(bound.accuracy),
        "fits": [storage.encode_run(fit.run, arrays) for fit in bounds],
        "classes": storage.encode_value(classes, arrays),
    }


def save(path: Path, model: Model, bounds: Sequence[FitState], classes: Sequence[Any] | None = None) -> None:
    arrays = storage.Arrays()
    storage.write(path, header_of(model, bounds, arrays, classes), arrays)


def check_model(header: Mapping[str, Any], arrays: storage.Arrays, plan: Plan, path: Path) -> None:
    stored, found = header["graph"], storage.signature(plan.graph)
    for name in {**stored, **found}:
        if stored.get(name) != found.get(name) or list(stored).index(name) != list(found).index(name):
            raise FormatError(
                f"{path} holds a fit of another model than {plan.graph.name}: there {name!r} is "
                f"{stored.get(name, 'absent')}, and here it is {found.get(name, 'absent')}, or it is "
                "declared in another "
                "place. Pass the model that was fitted, with the same arguments."
            )
    params = storage.decode_run(header["fits"][0], arrays).params
    if header["version"] == 1:
        difference = migrations.checksum_difference(arrays[header["checksums"]], plan, params)
    else:
        difference = storage.difference(header["fingerprint"], arrays, plan, params)
    if difference is not None:
        raise FormatError(
            f"{path} holds a fit of another model: {plan.graph.name} {difference}. "
            "Pass the model that was fitted, with the same arguments."
        )


def _stored_plan(sizes: KnownSizes, header: Mapping[str, Any], path: Path) -> Plan:
    try:
        plan = plan_for(sizes, stored_q(header["q"]))
    except (DeclarationError, LimitError):
        if not migrations.may_hold_invalid_q(header):
            raise
        return plan_for(sizes, None)
    if sorted(list(block.discrete) for block in plan.blocks) != sorted(header["order"]):
        raise FormatError(f"{path} splits the entropy in the order {header['order']}, which this model does not give.")
    return plan


def restore(model: Model, header: Mapping[str, Any], arrays: storage.Arrays, path: Path) -> list[FitState]:
    """The stored fits, under the stored Q."""
    with engine_settings():
        sizes = KnownSizes(model.declaration, header["sizes"], header["whole"])
        inputs = tuple(Input(**spec) for spec in header["inputs"])
        check_model(header, arrays, plan_for(sizes, model.q), path)
        plan = _stored_plan(sizes, header, path)
    schema, accuracy = Schema(model.declaration, plan, inputs, header["lengths"]), Accuracy(**header["accuracy"])
    return [
        FitState(schema, storage.decode_run(fit, arrays), accuracy, np.dtype(header["dtype"])) for fit in header["fits"]
    ]


def pickled(model: Model, bound: FitState) -> tuple[dict[str, Any], list[np.ndarray]]:
    """A pickle holds what a saved file holds, so it too outlives changes to the engine."""
    arrays = storage.Arrays()
    return header_of(model, [bound], arrays), list(arrays)


def unpickled(model: Model, header: Mapping[str, Any], arrays: Sequence[np.ndarray]) -> FitState:
    source = "The pickle"
    return restore(model, migrations.upgrade_header(header, arrays, source), storage.Arrays(arrays), source)[0]
