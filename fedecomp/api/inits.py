"""The `init` of a fit, checked: starts for shared parameters, and values of latents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from fedecomp.data import Dataset
from fedecomp.errors import DataError, DeclarationError
from fedecomp.families import support_of
from fedecomp.graph import Graph, Variable
from fedecomp.inference.seeded import can_be_seeded
from fedecomp.learning.initialise.known import element_counts
from fedecomp.learning.validity import checked_values
from fedecomp.plan import Plan

# How far the probabilities of an element's states may be from summing to 1.
_SUM_TOLERANCE = 1e-3


def given_starts(
    plan: Plan, init: Mapping[str, Any] | None, fixed: Sequence[str], data: Dataset | None = None
) -> dict[str, np.ndarray]:
    """The starts that the declaration and the call give. The call's take precedence.

    A latent's values come as rows, one for each element of its plates in each sample of `data`, which is None for
    batches. The row of an unknown state is all 0, and an unknown value is NaN.
    """
    graph, init = plan.graph, dict(init or {})
    shared = {name: variable for name, variable in graph.variables.items() if variable.shared}
    latents = {name: one for name, one in graph.declared.items() if not one.shared and not one.is_data}
    for name in init:
        if name not in shared and name not in latents:
            raise DeclarationError(
                f"init names {name!r}, which is not a shared parameter or a latent. Those are {list(shared)} and "
                f"{list(latents)}."
            )
    declared = {name: variable.init for name, variable in shared.items() if variable.init is not None}
    given = checked_values(graph, declared | {name: init[name] for name in init if name in shared}, "init")
    for name in fixed:
        if name not in shared:
            raise DeclarationError(f"fixed names {name!r}, which is not a shared parameter. Those are {list(shared)}.")
        if name not in given:
            raise DeclarationError(f"fixed names {name!r}, which has no value. Give it one in init=.")

    for name in init:
        if name in latents:
            given |= _of_latent(plan, latents[name], init[name], data)
    return given


def _of_latent(plan: Plan, latent: Variable, values: Any, data: Dataset | None) -> dict[str, np.ndarray]:
    """By copy of the latent, its rows. One of which nothing is known is left out."""
    name, copies = latent.name, latent.copies()
    if data is None:
        raise DataError(f"init gives the latent {name!r}, but X comes in batches. Fit one batch, and pass its params.")
    if not can_be_seeded(plan, copies[0].name):
        raise DeclarationError(f"init gives the latent {name!r}, but its kind of block cannot be held at a value.")
    rows = _by_element(plan.graph, latent, values, data)
    if not latent.states:
        _check_support(latent, rows)
        return {name: rows.reshape(len(rows), -1)} if np.isfinite(rows.reshape(len(rows), -1)).all(1).any() else {}
    are_states = rows.shape[1:] == latent.shape
    probabilities = _from_states(latent, rows) if are_states else _from_probabilities(latent, rows)
    by_copy = {copy.name: np.moveaxis(probabilities, 0, -2)[copy.copy] for copy in copies}
    return {copy: known for copy, known in by_copy.items() if known.any()}


def _as_floats(name: str, values: Any) -> np.ndarray:
    """None, and a masked entry, become NaN."""
    try:
        return np.ma.filled(np.ma.asarray(values).astype(np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"init gives the latent {name!r} something that is no array of numbers: {error}") from None


def _by_element(graph: Graph, latent: Variable, values: Any, data: Dataset) -> np.ndarray:
    """(elements of all samples, own axes...), with one more axis if a discrete latent comes as probabilities."""
    name = latent.name
    count = len(values) if isinstance(values, Sized) and np.iterable(values) else 1
    if count != len(data) or not np.iterable(values):
        raise DataError(f"init gives the latent {name!r} for {count} samples, but X has {len(data)}.")
    if not latent.plates:
        rows = _as_floats(name, values)
        _check_shape(latent, rows.shape[1:], (), 0)
        return rows

    bag = next((one for one in graph.variables.values() if one.counts and one.plates == latent.plates), None)
    counts, by_sample = element_counts(graph, data, latent.plates), []
    for i, sample in enumerate(values):
        array = _as_floats(name, sample)
        kept = tuple(int(data.lengths[plate][i]) for plate in latent.plates)
        passed = tuple(int(data.passed_lengths[plate][i]) for plate in latent.plates)
        if bag is not None and array.shape[: len(kept)] == (*kept[:-1], bag.states):
            lengths = {plate: int(own[i]) for plate, own in data.lengths.items()}
            is_counted = data.padded([i], lengths, dense=True).counts[bag.plates[-1]][..., 0] > 0
            _check_shape(latent, array.shape, is_counted.shape, i)
            by_sample.append(array[is_counted])
            continue
        _check_shape(latent, array.shape, kept if array.shape[: len(kept)] == kept else passed, i)
        array = array[tuple(map(slice, kept))]
        if bag is not None and len(kept) > 1:
            raise DataError(f"init must give the latent {name!r} a row for each of the {bag.states} categories.")
        by_sample.append(array.reshape(counts[i], *array.shape[len(kept) :]))
    if len({rows.shape[1:] for rows in by_sample}) > 1:
        raise DataError(f"init gives the latent {name!r} as states in some samples, and as probabilities in others.")
    return np.concatenate(by_sample)


def _check_shape(latent: Variable, shape: tuple[int, ...], lengths: tuple[int, ...], sample: int) -> None:
    expected = (*lengths, *latent.shape)
    if shape == expected or (latent.states and shape == (*expected, latent.states)):
        return
    wanted = f"{expected} for its states, or {(*expected, latent.states)} for their probabilities"
    raise DataError(
        f"init gives the latent {latent.name!r} the shape {shape} in sample {sample}, but expected "
        f"{wanted if latent.states else expected}."
    )


def _from_states(latent: Variable, states: np.ndarray) -> np.ndarray:
    is_known = ~np.isnan(states) & (states != -1)
    is_state = states[..., None] == np.arange(latent.states)
    wrong = states[is_known & ~is_state.any(-1)]
    if wrong.size:
        raise DataError(
            f"init gives the latent {latent.name!r} the state {wrong[0]:g}, but its states are 0 to "
            f"{latent.states - 1}. Write -1 or NaN for one that is unknown."
        )
    return is_state.astype(np.float64)


def _from_probabilities(latent: Variable, probabilities: np.ndarray) -> np.ndarray:
    known = np.where(np.isnan(probabilities).any(-1, keepdims=True), 0, probabilities)
    totals = known.sum(-1, keepdims=True)
    if (known < 0).any() or (np.abs(totals[totals != 0] - 1) > _SUM_TOLERANCE).any():
        raise DataError(
            f"init gives the latent {latent.name!r} probabilities that are negative, or do not sum to 1 along the last "
            "axis. Write NaN for an element whose state is unknown."
        )
    return known / np.where(totals > 0, totals, 1)


def _check_support(latent: Variable, rows: np.ndarray) -> None:
    known = rows[~np.isnan(rows.reshape(len(rows), -1)).any(1)]
    support = support_of(latent.support)
    if not np.isfinite(known).all() or not (support.is_real or np.all(support.constraint(known))):
        raise DataError(
            f"init gives the latent {latent.name!r} a value outside its support: each must be {support.description}. "
            "Write NaN for one that is unknown."
        )
