"""The states of fits as a file's header and arrays, and back. docs/saving.md describes the header."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from fedecomp import storage
from fedecomp.api.schema import KnownSizes, Schema, plan_for
from fedecomp.api.state import FitState
from fedecomp.data import Input
from fedecomp.data.inputs import Label
from fedecomp.errors import DeclarationError, FormatError, LimitError
from fedecomp.graph import Graph, trace
from fedecomp.inference.infer import Accuracy
from fedecomp.language import Declaration
from fedecomp.plan import Plan
from fedecomp.settings import engine_settings
from fedecomp.storage import Arrays, FilePath, Record
from fedecomp.storage.migrations import may_hold_invalid_q, upgrade_header


def save_fits(path: FilePath, states: Sequence[FitState], classes: Sequence[Label | None] | None = None) -> None:
    arrays = Arrays()
    storage.write(path, encode_fits(states, arrays, classes), arrays)


def encode_fits(states: Sequence[FitState], arrays: Arrays, classes: Sequence[Label | None] | None = None) -> Record:
    """The header for one fit, or for one fit for each class. The fits must share their schema."""
    first = states[0]
    schema = first.schema
    declaration, plan = schema.declaration, schema.plan
    with engine_settings():
        fingerprint = storage.encode_fingerprint(plan, first.run.params, arrays)
    return {
        "version": storage.VERSION,
        "model": {
            "name": declaration.name,
            "module": declaration.body.__module__,
            "arguments": {name: storage.encode_value(value, arrays) for name, value in declaration.arguments.items()},
            "q": storage.encode_q(declaration.q),
        },
        **fingerprint,
        "q": storage.encode_q(plan.q),
        "order": _chain_rule_order(plan),
        "sizes": dict(plan.graph.sizes),
        "whole": list(schema.sizes.whole),
        "inputs": [asdict(spec) for spec in schema.inputs],
        "lengths": None if schema.lengths is None else dict(schema.lengths),
        "dtype": first.dtype.name,
        "accuracy": asdict(first.accuracy),
        "fits": [storage.encode_run(state.run, arrays) for state in states],
        "classes": storage.encode_value(classes, arrays),
    }


def decode_fits(declaration: Declaration, header: Record, arrays: Arrays, path: FilePath) -> list[FitState]:
    """The stored fits, under the stored Q. The declaration is checked against the stored fingerprint."""
    with engine_settings():
        graph = trace(declaration, KnownSizes(header["sizes"], header["whole"]))
        # Another model may not even allow the stored Q, so the check uses its own.
        storage.check_fingerprint(header, arrays, plan_for(graph, declaration.q), path)
        plan = _stored_plan(graph, header, path)
    as_fitted = replace(declaration, q=storage.decode_q(header["model"]["q"]))
    schema = Schema(as_fitted, plan, tuple(Input(**spec) for spec in header["inputs"]), header["lengths"])
    accuracy, dtype = Accuracy(**header["accuracy"]), np.dtype(header["dtype"])
    return [FitState(schema, storage.decode_run(record, arrays), accuracy, dtype) for record in header["fits"]]


def _chain_rule_order(plan: Plan) -> list[list[str]]:
    """By block of Q, the order of the discrete variables, which decides how its entropy is split into terms."""
    return [list(block.discrete) for block in plan.blocks]


def _stored_plan(graph: Graph, header: Record, path: FilePath) -> Plan:
    try:
        plan = plan_for(graph, storage.decode_q(header["q"]))
    except (DeclarationError, LimitError):
        if not may_hold_invalid_q(header):
            raise
        return plan_for(graph, None)
    if sorted(_chain_rule_order(plan)) != sorted(header["order"]):
        raise FormatError(f"{path} splits the entropy in the order {header['order']}, which this model does not give.")
    return plan


def pickled(state: FitState) -> tuple[Record, list[np.ndarray]]:
    """A pickle holds what a saved file holds, so it too outlives changes to the engine."""
    arrays = Arrays()
    return encode_fits([state], arrays), list(arrays)


def unpickled(declaration: Declaration, header: Record, arrays: Sequence[np.ndarray]) -> FitState:
    source = "The pickle"
    (state,) = decode_fits(declaration, upgrade_header(header, arrays, source), Arrays(arrays), source)
    return state
