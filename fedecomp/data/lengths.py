"""The lengths of axes, on which the inputs, the model and the fit must agree."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedecomp.data.inputs import Input
from fedecomp.data.slabs import UNKNOWN, Length, without_unknown
from fedecomp.data.stores import Store
from fedecomp.errors import DataError, DeclarationError


def common_length(name: str, axis: str, length: Length) -> int:
    """The one length that input `name` has along `axis`, or UNKNOWN if no sample shows it."""
    if isinstance(length, int):
        return length
    first = int((length != UNKNOWN).argmax())
    differs = (length != length[first]) & (length != UNKNOWN)
    if differs.any():
        other = differs.argmax()
        raise DataError(
            f"Input {name!r} has length {length[first]} along {axis!r} in sample {first}, but {length[other]} in "
            f"sample {other}. Only a plate whose fd.size the model does not ask for may vary: give all samples one "
            "length, padding with NaN if need be."
        )
    return int(length[first])


def agreed_lengths(inputs: Sequence[Input], stores: Sequence[Store], fixed: Mapping[str, int]) -> dict[str, Length]:
    """The length of every axis but the bags' plates. A sample that no input shows has length 0."""
    lengths: dict[str, Length] = {plate: int(length) for plate, length in fixed.items()}
    for spec in inputs:
        lengths.update(zip(spec.own_axes, spec.shape, strict=True))
    # By axis, who set its length, for a message.
    origins = dict.fromkeys(lengths, "the model expects")
    for spec, store in zip(inputs, stores, strict=True):
        axes = spec.axes[:-1] if spec.counts else spec.axes
        for axis, length in zip(axes, store.lengths, strict=False):
            if axis in lengths:
                length = _merge(spec.name, axis, length, lengths[axis], origins[axis])
            lengths[axis] = length
            origins.setdefault(axis, f"input {spec.name!r} has")
    bags = [spec.axes[-1] for spec in inputs if spec.counts]
    for plate in bags:
        if plate in lengths or bags.count(plate) > 1:
            raise DeclarationError(
                f"The plate {plate!r} runs over a bag of counts, whose elements have no order or fixed number, so it "
                "cannot have a size or hold a second input. Give each counts input a plate of its own."
            )
    return {axis: without_unknown(length) for axis, length in lengths.items()}


def _merge(name: str, axis: str, found: Length, expected: Length, origin: str) -> Length:
    """The length that both sides show, where either does. Refuses a sample in which they differ."""
    if isinstance(found, int) and isinstance(expected, int) and found == expected:
        return found
    ours, theirs = np.broadcast_arrays(np.atleast_1d(found), expected)
    differs = (ours != theirs) & (ours != UNKNOWN) & (theirs != UNKNOWN)
    if differs.any():
        row = differs.argmax()
        raise DataError(
            f"Input {name!r} has length {ours[row]} along {axis!r} in sample {row}, but {origin} {theirs[row]}. "
            "Make the lengths equal, padding with NaN if need be, and check the order of the axes."
        )
    if isinstance(expected, int):
        return expected
    return found if isinstance(found, int) else np.maximum(ours, theirs)
