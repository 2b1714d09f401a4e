"""From some samples of a data set to a `Batch`, on the host."""

from __future__ import annotations

import numpy as np

from fedecomp.data import PARTLY_MISSING, PaddedArrays
from fedecomp.density.network import Network
from fedecomp.density.state import Batch, Excerpt
from fedecomp.errors import DataError
from fedecomp.execution.buckets import Bucket
from fedecomp.execution.layout import Layout
from fedecomp.tensors import SAMPLE, Array, Tensor, plate_dim, plate_dims


def make_batch(layout: Layout, bucket: Bucket, samples: np.ndarray, sample_weights: np.ndarray) -> Batch:
    """These samples, padded to the bucket's lengths."""
    network, graph = layout.network, layout.network.graph
    arrays = layout.data.padded(samples, bucket.lengths, bucket.dense)
    values = {
        name: Tensor(array, (*graph[name].dims, *plate_dims(graph[name].plates)))
        for name, array in arrays.values.items()
    }
    present = {name: _present(network, name, arrays, samples, bucket.gaps) for name in network.missing}
    excerpt = None if layout.windows is None else layout.windows.excerpt(samples, padded=not bucket.unpadded)
    weights = {
        SAMPLE: Tensor(sample_weights.astype(network.dtype), (SAMPLE,)),
        **_element_weights(layout, bucket, samples, arrays, excerpt),
    }
    plates = [(plate_dim(plate), length) for plate, length in sorted(bucket.lengths.items())]
    batch = Batch(values, present, weights, (*plates, (SAMPLE, len(samples))), excerpt)
    return network.tabulation.packed(batch) if network.tabulation else batch


def _element_weights(
    layout: Layout, bucket: Bucket, samples: np.ndarray, arrays: PaddedArrays, excerpt: Excerpt | None
) -> dict[str, Tensor]:
    """By a plate's dimension: a bag's counts, or a mask that is 0 in padding and in the margins of windows."""
    dtype = layout.network.dtype
    weights = {}
    for variable in layout.network.graph.variables.values():
        if variable.counts:
            counts = arrays.counts[variable.plates[-1]]
            weights[variable.time] = Tensor(counts.astype(dtype, copy=False), plate_dims(variable.plates))

    def mask(plate: str, begin: Array | int, end: Array) -> Tensor:
        steps = np.arange(bucket.lengths[plate])[:, None]
        return Tensor(((begin <= steps) & (steps < end)).astype(dtype), plate_dims([plate]))

    for plate in bucket.lengths:
        if excerpt is not None:
            weights[plate_dim(plate)] = mask(plate, excerpt.begin.data, excerpt.end.data)
        elif plate not in bucket.unpadded and plate_dim(plate) not in weights:
            weights[plate_dim(plate)] = mask(plate, 0, layout.data.lengths[plate][samples])
    return weights


def _present(network: Network, name: str, arrays: PaddedArrays, samples: np.ndarray, gaps: bool) -> Tensor:
    """The mask of an input's known cells, or of its known elements where none can be partly missing."""
    variable = network.graph[name]
    known = arrays.present[name] if name in arrays.present else np.ones(arrays.values[name].shape, bool)
    gaps_are_elsewhere = name in network.gapped_vectors and not gaps
    if network.missing[name] != PARTLY_MISSING or gaps_are_elsewhere:
        first_cell = (0,) * len(variable.shape)
        return Tensor(known[first_cell], plate_dims(variable.plates))
    _check_has_marginals(network, name, known, samples)
    return Tensor(known, (*variable.dims, *plate_dims(variable.plates)))


def _check_has_marginals(network: Network, name: str, known: np.ndarray, samples: np.ndarray) -> None:
    """Of the distributions over vectors, only a Normal can observe a part of one."""
    variable = network.graph[name]
    own_axes = len(variable.shape)
    for factor in network.graph.touching[name]:
        if factor.variable is not variable or not factor.event_dims or factor.gaussian:
            continue
        event = tuple(range(own_axes - factor.event_dims, own_axes))
        partly = np.argwhere(known.any(event) & ~known.all(event))
        if partly.size:
            raise DataError(
                f"Input {name!r} is partly missing in sample {samples[partly[0, -1]]}, and {factor.distribution} has "
                "no marginal for that. Fill the gap, or mark the whole vector as missing."
            )
