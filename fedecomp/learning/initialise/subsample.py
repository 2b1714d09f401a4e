"""The part of a corpus that starts are made and raced on: random samples or excerpts, and the most unusual ones.

Without the unusual ones, a state too rare for the random ones would be lost for good. They get the small weight that
is their due.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedecomp.execution.corpus import Corpus
from fedecomp.execution.processes import Team
from fedecomp.execution.stacks import Stacks
from fedecomp.execution.windows import divisible_plate
from fedecomp.learning.initialise.clustering import remoteness, sampled, spread_out, widths
from fedecomp.learning.initialise.elements import Elements, HostStack, on_host
from fedecomp.learning.initialise.features import Features
from fedecomp.learning.initialise.known import labelled_rows
from fedecomp.learning.initialise.scales import Scaling
from fedecomp.learning.initialise.sites import Site, find_sites

# For each state of a latent, a subsample has at least this many of the rows that it is guessed from.
_ROWS_PER_STATE = 40
_FEWEST_SAMPLES = 16
# The unusual samples, as a share of the random ones.
_UNUSUAL_SHARE = 1 / 16
# The rows among which the centres are chosen that tell what is unusual.
_PILOT_ROWS = 2048


class Subsample(NamedTuple):
    """Samples of this process, in memory. If it `is_whole`, they are all that the fit has."""

    corpus: Corpus
    is_whole: bool


def subsample(
    corpus: Corpus, elements: float, scaling: Scaling, given: Mapping[str, np.ndarray], may_cut: bool, rng: Generator
) -> Subsample:
    """About this many elements, or all if those are not twice as many. With `may_cut`, of long chains only excerpts."""
    graph = corpus.network.graph
    elements = max(elements, *(variable.size for variable in graph.variables.values()))
    has_latents = any(not graph[name].shared for name in given)
    if has_latents or corpus.count * corpus.length <= 2 * elements:
        return Subsample(Corpus.in_memory(corpus.pick(np.arange(corpus.count)), Team()), corpus.team.size == 1)

    sites = [site for site in find_sites(corpus.network, given) if site.latent.states]
    found = _thinned(corpus, elements, sites, scaling, rng)
    is_whole = found.count == corpus.count and corpus.team.size == 1
    if may_cut and divisible_plate(corpus.network) and found.count * found.length > 2 * elements:
        excerpts = Corpus.in_memory([part.in_excerpts() for part in found.parts()], Team())
        if excerpts.count > found.count:
            return Subsample(_thinned(excerpts, elements, sites, scaling, rng), False)
    return Subsample(found, is_whole)


def _thinned(corpus: Corpus, elements: float, sites: Sequence[Site], scaling: Scaling, rng: Generator) -> Corpus:
    length = max(corpus.length, 1)
    for_states = [_ROWS_PER_STATE * site.latent.states / (length if site.view.plates else 1) for site in sites]
    wanted = math.ceil(max(elements / length, _FEWEST_SAMPLES, *for_states))
    if 2 * wanted >= corpus.count:
        return Corpus.in_memory(corpus.pick(np.arange(corpus.count)), Team())

    at_random = np.sort(rng.choice(corpus.count, wanted, replace=False))
    parts = corpus.pick(at_random)
    graph = corpus.network.graph
    of_real_inputs = [site for site in sites if not any(graph[name].states for name in site.view.inputs)]
    site = next((site for site in of_real_inputs if not site.view.crossed), None)
    if site is None:
        return Corpus.in_memory(parts, Team())

    ranking = np.argsort(-_novelty(corpus, parts, site, scaling, rng), kind="stable")
    unusual = ranking[: math.ceil(_UNUSUAL_SHARE * wanted)]
    chosen = np.union1d(at_random, unusual)
    factors = np.where(np.isin(chosen, unusual), wanted / corpus.count, 1)
    parts = corpus.pick(chosen)
    by_part = np.split(factors, np.cumsum([len(part.samples) for part in parts])[:-1])
    return Corpus.in_memory([part.reweighted(own) for part, own in zip(parts, by_part, strict=True)], Team())


def _novelty(corpus: Corpus, usual: Sequence[Stacks], site: Site, scaling: Scaling, rng: Generator) -> np.ndarray:
    """For each sample, how far its most remote row lies from centres among the `usual` ones. A label is rare too."""
    features = Features(corpus.network.graph, scaling, rng)
    view = site.view._replace(regressors=(), is_chain=False)

    def rows_of(stacks: Sequence[HostStack]) -> tuple[Elements, np.ndarray]:
        elements = Elements(stacks, view.plates)
        return elements, features.observations(stacks, elements, view, site.latent.states).values

    pilot = sampled(rows_of(on_host(usual))[1], _PILOT_ROWS, rng)
    origin, scale = np.median(pilot, axis=0), widths(pilot, rng)
    centres = spread_out((pilot - origin) / scale, 2 * site.latent.states, rng)

    by_part = []
    for part in corpus.parts():
        novelty = np.zeros(len(part.data))
        for i in range(len(part.slots)):
            stacks = [HostStack(part.on_host(i), part.padded(i))]
            elements, rows = rows_of(stacks)
            distances = remoteness((rows - origin) / scale, centres)
            if site.latent.is_data:
                distances[labelled_rows(stacks, elements, site.latent).any(1)] = np.inf
            np.maximum.at(novelty, elements.samples, distances)
        by_part.append(novelty[part.samples])
    return np.concatenate(by_part)
