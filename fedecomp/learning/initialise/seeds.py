"""Seeds: first guesses at the latents, from the observations below them in the graph.

A discrete latent gets the k-means clusters of those observations, and a Gaussian one that a parameter multiplies gets
their principal components. Latents with the same children take turns on what the earlier ones left unexplained.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedecomp.density.state import Parameters
from fedecomp.execution.corpus import Corpus
from fedecomp.graph import Graph, Variable, current, interacts
from fedecomp.learning.initialise.clustering import kmeans, nearest, principal_scores
from fedecomp.learning.initialise.features import Features, Rows
from fedecomp.plan import Plan, is_temporal, spread_of
from fedecomp.tensors import Tensor, is_plate

# Clusters of categories are rough, so only this share of the probability goes to the nearest one.
_TRUST_IN_CATEGORIES = 0.8


class _View(NamedTuple):
    """The rows that a latent is guessed from. Latents with equal views take turns on the same rows.

    Attributes:
        inputs, plates, in_context: See `Features.rows`.
        owner: The latent, if it is no parent of the inputs. It then explains other latents, and has the rows to itself.
    """

    inputs: tuple[str, ...]
    plates: tuple[str, ...]
    in_context: bool
    owner: str | None


def make_seeds(
    corpus: Corpus, params: Parameters, given: Collection[str], rng: np.random.Generator
) -> list[dict[str, Tensor]]:
    """For each stack: probabilities of discrete latents, and means of Gaussian ones.

    `given` names the parameters whose starts the user chose.
    """
    plan, graph = corpus.network.plan, corpus.network.graph
    features = Features(corpus, params, rng)
    seeds: list[dict[str, Tensor]] = [{} for _ in features.chunks]
    unexplained: dict[_View, Rows] = {}
    latents = [graph[name] for name in graph.ordered(plan.block_of) if _needs_seed(plan, name, given)]
    discrete_first = sorted(latents, key=lambda latent: not latent.states)
    for latent in discrete_first:
        view = _view_of(graph, latent)
        if view is None:
            continue
        if view not in unexplained:
            unexplained[view] = features.rows(view.inputs, view.plates, view.in_context, latent.states or latent.size)
        rows = unexplained[view]
        if not len(rows.real):
            continue
        if latent.states:
            trust = _TRUST_IN_CATEGORIES if all(graph[name].states for name in view.inputs) else 1.0
            probabilities, unexplained[view] = _guess_states(rows, latent.states, trust, rng)
            tensors = features.tensors(probabilities, latent.name, view.plates, corpus.network.dtype)
        else:
            means, unexplained[view] = _guess_means(rows, latent.size, rng)
            tensors = features.tensors(means, "%0", view.plates, np.dtype(np.float64))
        for seed, tensor in zip(seeds, tensors, strict=True):
            seed[latent.name] = tensor
    return seeds


def _needs_seed(plan: Plan, name: str, given: Collection[str]) -> bool:
    """No seed is needed where the user's start already tells the states apart, or where inference finds the scale."""
    graph = plan.graph
    children = [factor for factor in graph.children(name) if factor.variable.name != name]
    for factor in children:
        telling = factor.parents - spread_of(factor).link.inputs if factor.gaussian else factor.parents
        if telling.intersection(given):
            return False
    if not plan.is_gaussian(name):
        return graph[name].states > 1 and graph[name].role == "latent"
    for factor in children:
        loc = factor.arguments["loc"]
        parameters = [other for other in loc.inputs if not is_plate(other) and graph[other].shared]
        if any(interacts(loc, name, parameter) for parameter in parameters):
            return True
    return False


def _observed_below(graph: Graph, name: str) -> tuple[str, ...]:
    """The inputs that a variable reaches through latents alone."""
    seen: set[str] = set()
    waiting = [name]
    while waiting:
        children = {factor.variable.name for factor in graph.children(waiting.pop())} - seen
        seen |= children
        waiting += [child for child in children if not graph[child].is_data]
    return graph.ordered(other for other in seen if graph[other].is_data and other != name)


def _view_of(graph: Graph, latent: Variable) -> _View | None:
    """None if nothing below the latent is observed."""
    names = _observed_below(graph, latent.name)
    if not names:
        return None
    first = graph[names[0]]
    # One category says little about its cause. A chain's neighbours say more, and else the rest of the sample.
    is_one_category = len(names) == 1 and first.enumerated and first.plates == latent.plates
    if is_temporal(graph, [latent.name]):
        plates = latent.plates
        in_context = is_one_category or latent.size > sum(graph[name].size for name in names)
    else:
        plates = latent.plates[:-1] if is_one_category else latent.plates
        in_context = False
    is_parent = any(latent.name in map(current, factor.parents) for name in names for factor in graph.touching[name])
    return _View(names, plates, in_context, None if is_parent else latent.name)


def _guess_states(rows: Rows, states: int, trust: float, rng: np.random.Generator) -> tuple[np.ndarray, Rows]:
    """Probabilities (rows, states) that favour the nearest cluster, and each row less that cluster's centre."""
    centres = kmeans(rows.values[rows.real], states, rng)
    labels = nearest(rows.values, centres)
    probabilities = trust * np.eye(states)[labels] + (1 - trust) / states
    return probabilities, Rows(rows.values - centres[labels], rows.real)


def _guess_means(rows: Rows, size: int, rng: np.random.Generator) -> tuple[np.ndarray, Rows]:
    """Principal scores (rows, size), and what they leave unexplained."""
    means, residuals = np.zeros((len(rows.values), size)), rows.values.copy()
    means[rows.real], residuals[rows.real] = principal_scores(rows.values[rows.real], size, rng)
    return means, Rows(residuals, rows.real)
