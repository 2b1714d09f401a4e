"""The weighted mean and variance of an input's values, in one pass over the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.data.sketches import Sketch
from fedecomp.data.slabs import Rows, pick, slabs
from fedecomp.data.values import Values, first_known


class Moments(NamedTuple):
    """Summaries of an input, each in the shape of its own axes. All are 0 for a cell that has no value."""

    weight: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class Fence(NamedTuple):
    """For each cell of an element, the bounds of the values that count."""

    low: np.ndarray
    high: np.ndarray


class _Summary(NamedTuple):
    """For each column: sum w, the weighted mean m, and sum w (x - m)^2."""

    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray


def moments(
    values: Values, rows: Rows, weights: np.ndarray | None, sketch: Sketch | None, fence: Fence | None
) -> Moments:
    """The moments over all elements of these samples. `weights` are positive, one for each of `rows`.

    The elements are also added to the `sketch`. Values outside the `fence` count as missing.
    """
    shape = values.spec.shape
    total = _Summary(*np.zeros((3, math.prod(shape))))
    # Deviations from one of the values are exact for a constant, and small for data far from zero.
    origin = np.full(math.prod(shape), np.nan)
    done = 0
    for slab in slabs(rows, values.store.cells()):
        by_sample = np.ones(len(slab)) if weights is None else weights[done : done + len(slab)]
        by_element = by_sample.repeat(pick(values.elements, slab))
        done += len(slab)
        if not len(by_element):
            continue
        table = values.numbers(slab).reshape(len(by_element), -1)
        if sketch is not None:
            sketch.add(table, by_element)
        if fence is not None:
            table = np.where((table < fence.low) | (table > fence.high), np.nan, table)
        origin = first_known(origin, table)
        total = _pooled(total, _summarise(table - origin, by_element, has_gaps=bool(values.missing or fence)))
    mean = np.nan_to_num(origin) + total.mean
    variance = _ratio(total.scatter, total.weight)
    return Moments(total.weight.reshape(shape), mean.reshape(shape), variance.reshape(shape))


def pooled(parts: Sequence[Sequence[ArrayLike]]) -> Moments:
    """The moments of the whole, from those of parts with the shares p of the weight.

    mean = Σ p meanᵢ, and variance = Σ p (varianceᵢ + (meanᵢ - mean)²).
    """
    counts, means, variances = np.moveaxis(np.array(parts, np.float64), 1, 0)
    shares = counts / np.maximum(counts.sum(0), 1e-300)
    # Means are measured from the largest part's, so that a constant channel's variance is exactly zero.
    origin = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]
    offset = (shares * (means - origin)).sum(0)
    variance = (shares * (variances + (means - origin - offset) ** 2)).sum(0)
    return Moments(counts.sum(0), origin + offset, variance)


def _summarise(table: np.ndarray, weights: np.ndarray, has_gaps: bool) -> _Summary:
    """Summarise an (elements, cells) table, and overwrite it."""
    if has_gaps:
        absent = np.isnan(table)
        table[absent] = 0
        weight = weights @ ~absent
    else:
        weight = np.full(table.shape[1], weights.sum())
    mean = _ratio(weights @ table, weight)
    table -= mean
    if has_gaps:
        table[absent] = 0
    return _Summary(weight, mean, weights @ np.square(table, out=table))


def _pooled(a: _Summary, b: _Summary) -> _Summary:
    """The summary of two parts together. The scatters add, plus (m_b - m_a)^2 w_a w_b / (w_a + w_b)."""
    weight = a.weight + b.weight
    share = _ratio(b.weight, weight)
    shift = b.mean - a.mean
    return _Summary(weight, a.mean + shift * share, a.scatter + (b.scatter + shift**2 * a.weight * share))


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or 0 where the denominator is 0."""
    return np.divide(numerator, denominator, out=np.zeros_like(denominator), where=denominator > 0)
