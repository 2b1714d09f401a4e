"""What is known of a latent before the fit, as one row for each element: the values in `init`, or observed labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedecomp.data import Dataset
from fedecomp.execution.stacks import Stacks
from fedecomp.graph import Graph, Variable
from fedecomp.learning.initialise.clustering import one_hot
from fedecomp.learning.initialise.elements import Elements, HostStack, aligned, element_weights
from fedecomp.tensors import plate_dims


def is_mostly_missing(stacks: Sequence[HostStack], variable: Variable) -> bool:
    """Otherwise its observed values start EM well enough."""
    dims, balance = plate_dims(variable.plates), 0.0
    for batch, _ in stacks:
        balance += (
            (element_weights(batch, dims) > 0) * np.where(aligned(batch.present[variable.name], dims), 1, -1)
        ).sum()
    return balance < 0


def labelled_rows(stacks: Sequence[HostStack], elements: Elements, variable: Variable) -> np.ndarray:
    """(elements, states): 1 for an observed value."""
    codes = elements.rows([stack.batch.values[variable.name] for stack in stacks], ())[:, 0]
    present = elements.rows([stack.batch.present[variable.name] for stack in stacks], ())
    return one_hot(codes, variable.states) * present


def element_counts(graph: Graph, data: Dataset, plates: tuple[str, ...]) -> np.ndarray:
    """Each sample's number of elements in these plates. Those of a bag are its non-zeros."""
    for variable in graph.variables.values():
        if variable.counts and variable.plates == plates:
            return data.nonzeros(variable.name)
    return np.prod([np.ones(len(data), np.int64), *(data.lengths[plate] for plate in plates)], axis=0)


def given_rows(parts: Sequence[Stacks], elements: Elements, latent: Variable, given: np.ndarray) -> np.ndarray:
    """`given` has a row for each element of every sample in X. Of those, the rows of the samples that are fitted."""
    (part,) = parts
    counts = element_counts(part.network.graph, part.data, latent.plates)
    within_sample = np.arange(len(elements)) - elements.samples.searchsorted(elements.samples)
    return given[(counts.cumsum() - counts)[elements.samples] + within_sample]
