"""Cutting off the missing values that pad a sample's end.

An element without an observation still has latents, and those have terms. Where samples are compared by their terms,
the padding has to go before the model sees it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedecomp.data.inputs import Input
from fedecomp.data.stores import Length, Store, slabs


@dataclass(frozen=True, eq=False)
class Unpadded:
    """`X` in any form, marked to be read without its padding, except along the plates `kept`."""

    X: Any
    kept: tuple[str, ...] = ()


def without_padding(
    inputs: Sequence[Input],
    stores: Sequence[Store],
    lengths: Mapping[str, Length],
    kept: Collection[str],
    covariates: Collection[str],
) -> tuple[list[Store], dict[str, Length]]:
    """The stores and the axes' lengths, with each sample ending at its last observation along each plate.

    Args:
        kept: The plates that are left as they are.
        covariates: The inputs that are no observations. They are cut where the observations end.
    """
    cut, lengths = list(stores), dict(lengths)
    plates = dict.fromkeys(plate for spec in inputs for plate in spec.plates if plate not in kept)
    for plate in plates:
        inside = {index: spec for index, spec in enumerate(inputs) if plate in spec.plates}
        observed = [index for index, spec in inside.items() if spec.name not in covariates]
        if not observed or any(spec.counts for spec in inside.values()):
            continue
        for index, spec in inside.items():
            cut[index] = cut[index].completed([lengths[axis] for axis in spec.axes])
        ends = np.max([_ends(cut[index], inside[index].axes.index(plate)) for index in observed], axis=0)
        if np.all(ends == lengths[plate]):
            continue
        for index, spec in inside.items():
            cut[index] = cut[index].cut(np.arange(len(ends)), spec.axes.index(plate), np.zeros_like(ends), ends)
        lengths[plate] = ends
    return cut, lengths


def _ends(store: Store, axis: int) -> np.ndarray:
    """For each sample, one more than the last index along `axis` that holds a value: (samples,)."""
    ends = np.array(np.broadcast_to(store.lengths[axis], store.count), np.int64)
    axes = tuple(range(len(store.lengths)))
    others = axes[:axis] + axes[axis + 1 :]
    for rows in slabs(range(store.count), store.cells()):
        if _present(store, store.flat(rows, axes)).all():
            continue
        for row in rows:
            filled = np.flatnonzero(_present(store, store.sample(row)).any(axis=others))
            ends[row] = filled[-1] + 1 if len(filled) else 0
    return ends


def _present(store: Store, cells: np.ndarray) -> np.ndarray:
    return ~np.isnan(cells) if store.labels is None else cells >= 0
