"""The kinds of guess at a discrete latent: ways to divide the rows of its observations among `count` states.

Each kind suits another way in which states can differ, and none knows whether they do. `kinds_for` lists them from the
most promising down, and the search lets EM decide.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedecomp.learning.initialise.clustering import (
    deviations,
    kmeans,
    lloyd,
    means_by,
    nearest,
    one_hot,
    principal_axes,
    sampled,
    spread_out,
    widths,
)
from fedecomp.learning.initialise.elements import neighbours
from fedecomp.learning.initialise.features import Observations

# Clusters of categories are rough, so only this share of the probability goes to the nearest one.
_TRUST_IN_CATEGORIES = 0.8
# A value is wild if it lies beyond the central nine tenths of its column by more than their range.
_CENTRAL = (0.05, 0.95)
# Beside patches, all other rows together count for this share as much.
_BACKGROUND = 0.05
_PROJECTIONS = 48
# The columns whose products with each other, or with the regressors, describe a window.
_MULTIPLIED = 6


class Guess(NamedTuple):
    """Probabilities (rows, states), and how much each row counts. With `is_blind` the states do not differ yet."""

    probabilities: np.ndarray
    emphasis: np.ndarray | None = None
    is_blind: bool = False


Kind = Callable[[Observations, int, Generator], Guess]


def _labelled(seen: Observations, labels: np.ndarray, count: int) -> Guess:
    trust = 1.0 if seen.is_real.any() else _TRUST_IN_CATEGORIES
    return Guess(trust * one_hot(labels, count) + (1 - trust) / count)


def _clustered(seen: Observations, rows: np.ndarray, count: int, rng: Generator) -> Guess:
    return _labelled(seen, nearest(rows, kmeans(rows, count, rng)), count)


def by_width(seen: Observations, rng: Generator) -> np.ndarray:
    """The values in units of their `widths`. A channel that shows clusters then counts for more than one of noise."""
    if not seen.is_real.any():
        return seen.values
    return seen.values / np.where(seen.is_real, widths(seen.values, rng), 1)


def _tamed(values: np.ndarray, rng: Generator) -> np.ndarray:
    """With wild values pulled in."""
    low, high = np.quantile(sampled(values, 1024, rng), _CENTRAL, axis=0)
    reach = np.where(high > low, high - low, np.inf)
    return np.clip(values, low - reach, high + reach)


def standardised(seen: Observations, rng: Generator) -> np.ndarray:
    """The tamed values, centred. Real ones have the variance 1."""
    values = _tamed(seen.values, rng) if seen.is_real.any() else seen.values
    return (values - values.mean(0)) / np.where(seen.is_real, deviations(values), 1)


def _sphered(seen: Observations, rng: Generator) -> np.ndarray:
    values = standardised(seen, rng)
    axes, variances = principal_axes(values, rng)
    return values @ axes / np.sqrt(variances) if len(variances) else values


def _residuals(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Of least squares, with an offset."""
    values, regressors = values - values.mean(0), regressors - regressors.mean(0)
    gram = regressors.T @ regressors
    ridge = 1e-9 * np.diag(np.diag(gram) + 1e-12)
    return values - regressors @ np.linalg.solve(gram + ridge, regressors.T @ values)


def without_regressors(seen: Observations) -> Observations:
    """What one regression for all rows leaves of them."""
    return seen._replace(values=_residuals(seen.values, seen.regressors)) if seen.regressors.size else seen


def clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means, in which each channel counts by how clustered it looks."""
    return _clustered(seen, by_width(seen, rng), count, rng)


def raw_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means in the data's own units."""
    units = np.where(seen.is_real, seen.units / max(seen.units.max(), 1e-300), 1)
    return _clustered(seen, seen.values * units, count, rng)


def robust_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means of standardised values. A row with a wild value gets no cluster of its own, and does not count."""
    is_tame = ((_tamed(seen.values, rng) == seen.values) | ~seen.is_real).all(1)
    guess = _clustered(seen, standardised(seen, rng), count, rng)
    return guess._replace(emphasis=is_tame.astype(float)) if is_tame.mean() > 0.5 else guess


def sphered_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means without the channels' correlations, for long clusters that lie side by side."""
    return _clustered(seen, _sphered(seen, rng), count, rng)


def projected_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means along the one channel, principal axis or random direction that looks least like a Normal."""
    sphered = _sphered(seen, rng)
    at_random = sphered @ rng.standard_normal((sphered.shape[1], _PROJECTIONS))
    candidates = np.hstack([standardised(seen, rng), sphered, at_random])
    some = sampled(candidates, 512, rng)
    return _clustered(seen, candidates[:, [np.argmin(widths(some, rng) / deviations(some))]], count, rng)


def residual_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """For regressions that differ in their offsets."""
    return clusters(without_regressors(seen), count, rng)


def joint_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """For regressions that hold in different regions of their regressors."""
    regressors = _tamed(seen.regressors, rng)
    return _clustered(seen, np.hstack([standardised(seen, rng), regressors / deviations(regressors)]), count, rng)


def shells(seen: Observations, count: int, rng: Generator) -> Guess:
    """By the distance from the centre, for states that differ in their spread."""
    values = by_width(without_regressors(seen), rng)
    squares = ((values - np.median(sampled(values, 512, rng), axis=0)) ** 2).sum(1, keepdims=True)
    return _clustered(seen, np.log(squares + 0.3 * np.median(squares) + 1e-300), count, rng)


def tilts(seen: Observations, count: int, rng: Generator) -> Guess:
    """Odds that are a random smooth function of the observations, for states that overlap."""
    values = _with_products(seen, rng) if seen.regressors.size else standardised(seen, rng)
    logits = values @ rng.standard_normal((values.shape[1], count))
    logits *= rng.uniform(1, 3) / deviations(logits)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return Guess(odds / odds.sum(1, keepdims=True))


def patches(seen: Observations, count: int, rng: Generator) -> Guess:
    """Each state is fitted to a few rows: a stretch of a chain, the neighbours of a row, or for a regression any."""
    rows = len(seen.values)
    values = by_width(seen, rng)
    least = 2 + seen.regressors.shape[1]
    size = int(np.clip(rows / count * rng.uniform(0.05, 0.4), least, 50 * least))
    probabilities = np.zeros((rows, count))
    for state, centre in enumerate(rng.integers(rows, size=count)):
        if seen.runs is not None:
            members = np.arange(centre, centre + size) % rows
        elif seen.regressors.size:
            members = rng.integers(rows, size=least)
        else:
            members = np.argsort(((values - values[centre]) ** 2).sum(1), kind="stable")[:size]
        probabilities[members, state] = 1
    is_member = probabilities.any(1)
    probabilities[~is_member] = (
        1 if seen.regressors.size else one_hot(nearest(values[~is_member], means_by(probabilities, values)), count)
    )
    emphasis = np.where(is_member, 1, _BACKGROUND * is_member.mean())
    return Guess(probabilities / probabilities.sum(1, keepdims=True), emphasis)


def blind(seen: Observations, count: int, rng: Generator) -> Guess:
    """States that are all alike, and along a chain last some steps. Noise in the parameters must tell them apart."""
    rows = len(seen.values)
    if seen.runs is None:
        return Guess(np.full((rows, count), 1 / count), is_blind=True)
    labels = rng.integers(count, size=rows).repeat(rng.integers(3, 12))[:rows]
    return Guess(0.9 * one_hot(labels, count) + 0.1 / count, is_blind=True)


def _with_products(seen: Observations, rng: Generator) -> np.ndarray:
    """Standardised columns whose means tell regimes apart: residuals, their sizes, and products with the regressors.

    The step before stands in for regressors that a chain lacks. The products are the scores of a local regression.
    """
    values, regressors = standardised(seen, rng), _tamed(seen.regressors, rng)
    if not seen.is_real.any():
        return values / deviations(values)
    if regressors.size:
        residuals = _residuals(values, regressors)
    else:
        assert seen.runs is not None
        regressors = values[neighbours(seen.runs, -1)]
        residuals = _residuals(values, regressors)
    left, right = residuals[:, :_MULTIPLIED], (regressors - regressors.mean(0))[:, :_MULTIPLIED]
    first, second = np.triu_indices(left.shape[1], 1)
    products = [(left[:, :, None] * right[:, None]).reshape(len(left), -1), left[:, first] * left[:, second]]
    # Square roots keep a few large products from deciding a window.
    roots = [np.sign(product) * np.sqrt(np.abs(product)) for product in products]
    columns = np.hstack([residuals, np.sqrt(np.abs(residuals)), *roots])
    return (columns - columns.mean(0)) / deviations(columns)


def window_means(values: np.ndarray, runs: np.ndarray, reach: int) -> np.ndarray:
    """Each row's mean over those of its run that are at most `reach` steps away."""
    first, last = neighbours(runs, -reach), neighbours(runs, reach)
    sums = np.concatenate([np.zeros_like(values[:1]), values.cumsum(0)])
    return (sums[last + 1] - sums[first]) / (last + 1 - first)[:, None]


def windows(reach: int, seen: Observations, count: int, rng: Generator) -> Guess:
    """For regimes that last, and differ in their frequencies, spreads or dynamics: k-means of local means.

    Noise averages out in a window, so the strongest components of the means are those along which regimes differ.
    """
    assert seen.runs is not None
    means = window_means(_with_products(seen, rng), seen.runs, reach)
    axes = principal_axes(means - means.mean(0), rng).axes[:, : max(count - 1, 1)]
    rows = means @ axes if axes.size else means
    return Guess(one_hot(nearest(rows, kmeans(rows, count, rng)), count))


def smoothed_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """For levels that last, under much noise."""
    assert seen.runs is not None
    values = standardised(seen, rng)
    return _clustered(seen, values / 2 + window_means(values, seen.runs, 2), count, rng)


def successors(seen: Observations, count: int, rng: Generator) -> Guess:
    """Many small clusters, joined by what comes before and after them. It finds states that do not last, too."""
    assert seen.runs is not None
    values = by_width(seen, rng)
    many = max(4 * count, 0 if seen.is_real.any() else min(values.shape[1], 64))
    some = sampled(values, 2048, rng)
    members = one_hot(nearest(values, lloyd(some, spread_out(some, many, rng), steps=2)), many)
    roots = np.sqrt(np.maximum(members.mean(0), 1e-9))
    around = np.hstack([members[neighbours(seen.runs, offset)] / roots for offset in (-1, 1)])
    return _clustered(seen, members @ means_by(members, around), count, rng)


def relative_time(runs: np.ndarray) -> np.ndarray:
    """Each row's place in its run, between 0 and 1."""
    first, end = runs.searchsorted(runs), runs.searchsorted(runs, "right")
    return (np.arange(len(runs)) - first + 0.5) / (end - first)


def segments(seen: Observations, count: int, rng: Generator) -> Guess:
    """Equal parts of each sequence, for a chain that only moves forward."""
    assert seen.runs is not None
    return _labelled(seen, (relative_time(seen.runs) * count).astype(int), count)


def timed_clusters(seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means with the time as one more channel, for such a chain that comes back to a level."""
    assert seen.runs is not None
    values = window_means(standardised(seen, rng), seen.runs, 1)
    time = relative_time(seen.runs) * np.sqrt(12 * values.var(0).sum()) * rng.uniform(0.5, 2)
    return _clustered(seen, np.column_stack([values, time]), count, rng)


def around_labels(known: np.ndarray, seen: Observations, count: int, rng: Generator) -> Guess:
    """k-means from the rows whose probabilities are `known`, which keep their states. The others' are all 0."""
    values, has_rows = by_width(seen, rng), known.any(0)
    centres = means_by(known, values)
    centres[~has_rows] = spread_out(values, int(count - has_rows.sum()), rng, centres[has_rows])
    pinned = np.where(known.any(1), known.argmax(1), -1)
    return _labelled(seen, nearest(values, lloyd(values, centres, pinned=pinned)), count)


def labels_alone(known: np.ndarray, seen: Observations, count: int, rng: Generator) -> Guess:
    """The rows that are not `known` have even odds, and together count as one row for each state."""
    is_known = known.sum(1) > 0
    return Guess(np.where(is_known[:, None], known, 1 / count), np.where(is_known, 1, min(count / len(known), 1)))


def _lasts(seen: Observations) -> bool:
    """Whether a row resembles the next more than it does any other."""
    centred = seen.values - seen.values.mean(0)
    return bool(np.vdot(centred[1:], centred[:-1]) > 0)


def kinds_for(seen: Observations, shared_noise: bool, moves_forward: bool) -> list[Kind]:
    """The kinds that apply. Those that come first are the most promising, and differ most from each other."""
    short, medium, long = (functools.partial(windows, reach) for reach in (2, 6, 20))
    is_real, is_wide = seen.is_real.any(), seen.values.shape[1] > 1
    by_place: list[Kind] = [raw_clusters, clusters] if shared_noise else [clusters, raw_clusters]
    first, second = by_place
    other_scalings: list[Kind] = [sphered_clusters, second, projected_clusters] if is_wide else []

    kinds: list[Kind]
    if seen.runs is None and not is_real:
        kinds = [clusters, tilts, patches]
    elif seen.runs is None and seen.regressors.size:
        kinds = [residual_clusters, tilts, patches, joint_clusters, shells, first, patches, blind]
    elif seen.runs is None:
        kinds = [first, robust_clusters, patches, shells, *other_scalings, tilts]
    elif not is_real:
        kinds = [medium, successors] if _lasts(seen) else [successors, medium]
        kinds += [tilts, smoothed_clusters, short, patches, long, clusters, blind]
    elif seen.regressors.size:
        kinds = [medium, residual_clusters, first, blind, patches, short, long, joint_clusters, shells, tilts]
    else:
        kinds = [first, robust_clusters, medium, successors, patches, smoothed_clusters, *other_scalings, shells, long]
        kinds += [blind]
    if moves_forward:
        kinds[1:1] = [segments, timed_clusters]
    return kinds
