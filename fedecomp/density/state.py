"""The numbers that compiled code takes and returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from fedecomp.tensors import Tensor

Cliques = dict[tuple[str, ...], tuple[Tensor, ...]]


class Parameters(NamedTuple):
    """What all samples have in common. Every array has its variable's own shape and is float64.

    Attributes:
        values: Each shared parameter's mode, or its posterior mean.
        moments: For a conjugate posterior, the expectation of each statistic.
        deviations: For a regression's posterior, a square root of the covariance, along one more axis.
        locations: For every continuous variable, a value on the data's scale. Real variables are centred on it.
        scales: For every continuous variable, the size of a large change; 0 for a positive one of unknown scale.
    """

    values: dict[str, Any]
    moments: dict[str, tuple[Any, ...]]
    deviations: dict[str, Any]
    locations: dict[str, Any]
    scales: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Some samples, padded to one shape.

    Attributes:
        present: Where an input that has missing values is known.
        weights: By dimension: the sample weights, a ragged plate's mask or a window's core, a bag's counts.
        shape: The length of each plate and of the sample dimension.
        window: If the samples are `Windows`: their "core", "start", "total" and, if some are padded, "length".
    """

    values: dict[str, Tensor]
    present: dict[str, Tensor]
    weights: dict[str, Tensor]
    shape: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    window: dict[str, Tensor] = field(default_factory=dict)


class Posterior(NamedTuple):
    """Q for one chunk.

    Attributes:
        continuous: By variable: "value", or "natural" and "moments", or "mean" and "covariance with NAME".
        discrete: By block: for sets of states, tensors whose product is their marginal.
    """

    continuous: dict[str, dict[str, Any]]
    discrete: dict[int, Cliques]
