"""What the default priors and the starts know of a real input: where its bulk lies, and how finely it is resolved.

The moments and extremes of all elements are exact, however the data is ordered or divided. A sketch only decides
whether they mislead, and by what power of 4. So the choice of its elements matters only at those thresholds.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedecomp.data.moments import Fence, Moments
from fedecomp.data.sketches import Distinct, Sketch

# A value is wild if it lies this many interquartile ranges beyond a quartile.
_FENCE = 10
# Wild values are set aside if they have at most this share of the weight, and multiply the variance by this much.
_WILD_SHARE = 0.1
_WILD_EXCESS = 4
# A channel is clipped if its two extremes hold more than this share of the weight.
_PILE = 0.2
# The elements that stand for the data where densities are compared.
_EXAMPLES = 32


class Profile(NamedTuple):
    """Arrays in the shape of the input's own axes. A constant channel takes its spreads and step from the others.

    Attributes:
        mean, variance: Of the bulk: all values but a few wild ones.
        whole_mean, whole_variance: Of all values.
        local_variance: That which the values' density suggests. It is below `variance` if they crowd into clusters.
        is_crowded: Whether `local_variance` is below `whole_variance`.
        step: The step of the grid that the values lie on, or 0.
        is_clipped: Whether many values pile up at the extremes, as those of black or saturated pixels do.
        is_constant: Whether all values are equal.
        low, high: The least and the greatest value.
        examples: Some elements, along a first axis. The mean stands in for missing values.
    """

    mean: np.ndarray
    variance: np.ndarray
    whole_mean: np.ndarray
    whole_variance: np.ndarray
    local_variance: np.ndarray
    is_crowded: np.ndarray
    step: np.ndarray
    is_clipped: np.ndarray
    is_constant: np.ndarray
    low: np.ndarray
    high: np.ndarray
    examples: np.ndarray


def fence_around(whole: Moments, sketch: Sketch, distinct: Distinct) -> Fence | None:
    """The bounds of each channel's bulk; None if no values beyond them can have swollen a variance."""
    lower, upper = distinct.quartiles()
    spread = upper - lower
    low, high = lower - _FENCE * spread, upper + _FENCE * spread
    is_suspect = ((sketch.low < low) | (sketch.high > high)) & (whole.variance.ravel() > spread**2)
    if not is_suspect.any():
        return None
    return Fence(np.where(is_suspect, low, -np.inf), np.where(is_suspect, high, np.inf))


def profile(whole: Moments, fenced: Moments, sketch: Sketch, distinct: Distinct) -> Profile:
    """From the moments of all values, and of those inside `fence_around`."""
    shape = whole.mean.shape
    is_few = fenced.weight >= (1 - _WILD_SHARE) * whole.weight
    is_wild = is_few & (fenced.variance > 0) & (whole.variance > _WILD_EXCESS * fenced.variance)
    mean = np.where(is_wild, fenced.mean, whole.mean)
    variance = np.where(is_wild, fenced.variance, whole.variance)

    varies = variance > 0
    ratio = np.divide(distinct.width().reshape(shape) ** 2, variance, out=np.ones(shape), where=varies)
    crowding = 4 ** np.ceil(np.log2(np.where(ratio > 0, np.minimum(ratio, 1), 1)) / 2)

    # Only values that recur show a grid. Others may be evenly spaced by a steep trend.
    is_known = ~np.isnan(sketch.rows)
    step = distinct.step(np.maximum(sketch.weights, 1) @ is_known > distinct.counts).reshape(shape)
    is_extreme = (sketch.rows == sketch.low) | (sketch.rows == sketch.high)
    is_clipped = sketch.weights @ is_extreme > _PILE * (sketch.weights @ is_known)

    def borrowing(values: np.ndarray, default: float) -> np.ndarray:
        return np.where(varies, values, np.median(values[varies]) if varies.any() and not varies.all() else default)

    examples = np.resize(sketch.rows[:_EXAMPLES], (_EXAMPLES, *shape))
    return Profile(
        mean=mean,
        variance=borrowing(variance, 1.0),
        whole_mean=whole.mean,
        whole_variance=borrowing(whole.variance, 1.0),
        local_variance=borrowing(variance * crowding, 1.0),
        is_crowded=np.asarray(is_wild | (crowding < 1)),
        step=borrowing(step, 0.0),
        is_clipped=is_clipped.reshape(shape),
        is_constant=np.asarray(~varies),
        low=np.nan_to_num(sketch.low).reshape(shape),
        high=np.nan_to_num(sketch.high).reshape(shape),
        examples=np.where(np.isnan(examples), mean, examples),
    )
