"""Whole jobs: the time to the same held-out log likelihood, with checks, the start and compiling counted.

A peer runs until it stops or its time budget ends, and is timed to the first point within 0.01 nats (per vector or
token) of its best score. fedecomp is timed in a new process, after imports, on a fit with enough iterations to come
within 0.001 nats of that point or pass it. "Warm" is the same fit once compiled.
Without peers, a fit has 12 iterations.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.mixture import GaussianMixture

import fedecomp as fd
from benchmarks import network, scores, synthetic
from benchmarks import peer_fits as peer
from benchmarks.harness import Row, Settings, best_time, comparison, duration, fit_steps, in_new_process, timed
from fedecomp import models

LADDER = (3, 6, 12, 20, 32, 50, 100, 200)
ITERATIONS_ALONE = 12


@dataclass(frozen=True)
class Race:
    """A model, its data and its peers. `data` makes a number of samples, of which the last `held_out` are scored."""

    work: str
    model: Callable[[int], Any]
    states: int
    data: Callable[[int], Any]
    samples: int
    held_out: int
    score: Callable[[dict[str, Any], Any], float]
    peers: Mapping[str, Callable[[Any, int], peer.Fit]]
    target: float
    budget: float = 15

    def split(self, settings: Settings) -> tuple[Any, Any]:
        X = self.data(settings.size(self.samples) + self.held_out)
        return X[: -self.held_out], X[-self.held_out :]

    def fit(self, X: Any, iterations: int) -> Any:
        return fit_steps(self.model(self.states), X)(iterations)


def _peer_result(fit: peer.Fit, score: Callable[[dict[str, Any]], float], budget: float) -> tuple[float, float]:
    """The time and score of the first stage that is nearly as good as the best."""
    elapsed, trace = 0.0, []
    while elapsed < budget:
        seconds, read = timed(next, fit, None)
        if read is None:
            break
        elapsed += seconds
        # Scoring takes time too, so stages that follow closely are skipped.
        if not trace or elapsed > min(1.1 * trace[-1][0], budget):
            trace.append((elapsed, score(read())))
    best = np.nanmax([value for _, value in trace])
    return next(point for point in trace if point[1] >= best - 0.01)


def _iterations_to(level: float, score: Callable[[int], float]) -> int:
    """The first rung of the ladder that reaches `level`, or else the one at which the score has stopped rising."""
    for last, count in pairwise((0, *LADDER)):
        if score(count) >= level or (last >= 20 and score(count) < score(last) + 1e-4):
            break
    return count


def _cold_and_warm(name: str, iterations: int, settings: Settings) -> Iterator[float]:
    X, _ = RACES[name].split(settings)
    yield from (timed(RACES[name].fit, X, iterations)[0] for _ in range(2))


def run_race(name: str, settings: Settings) -> Iterator[Row]:
    race = RACES[name]
    X, held_out = race.split(settings)
    if settings.peers == "none":
        cold, _ = timed(race.fit, X, ITERATIONS_ALONE)
        warm = best_time(race.fit, X, ITERATIONS_ALONE)
        yield {"Work": race.work.format(X.shape[0]), "fedecomp": duration(cold), "Warm": duration(warm)}
        return
    our_score = cache(lambda count: race.score(race.fit(X, count).params, held_out))
    our_times = cache(lambda count: list(in_new_process(settings.limit, _cold_and_warm, name, count, settings)))
    for rival, prepare in race.peers.items():
        fit = prepare(X, race.states)
        seconds, level = _peer_result(fit, lambda params: race.score(params, held_out), race.budget * settings.scale)
        iterations = _iterations_to(level - 0.001, our_score)
        cold, warm = our_times(iterations)
        yield {
            **comparison(race.work.format(X.shape[0]), cold, {rival: seconds}, race.target),
            **({} if our_score(iterations) >= level - 0.001 else {"Ratio": "", "Met": "**no**: score not reached"}),
            "Warm": duration(warm),
            "Iterations": str(iterations),
            "Our score": f"{our_score(iterations):.3f}",
            "Peer's score": f"{level:.3f}",
        }


def fisher_vectors(settings: Settings) -> Iterator[Row]:
    """Both fit a mixture for 20 iterations and then encode every image, here a grid of descriptors."""
    images = settings.size(400)
    points = synthetic.clusters(images * 400, 64, 64)
    grids = points.reshape(images, 20, 20, 64)
    features = fd.FisherFeatures(models.grid_mixture(64), per_class=False, max_iter=20, tol=0, random_state=0)
    our_fit, our_first, our_next = (timed(f, grids)[0] for f in (features.fit, features.transform, features.transform))
    whole_job, encoding = {}, {}
    if settings.peers != "none":
        from skimage.feature import fisher_vector

        mixture = GaussianMixture(64, covariance_type="diag", max_iter=20, tol=0, random_state=0)
        their_fit = timed(mixture.fit, points)[0]
        theirs = timed(lambda: [fisher_vector(grid.reshape(-1, 64), mixture, improved=True) for grid in grids])[0]
        whole_job, encoding = {"scikit-image": their_fit + theirs}, {"scikit-image": theirs}
    work = f"Fisher vectors: {images} × 400 × 64, 64 components"
    yield comparison(f"{work}, fit and encode", our_fit + our_first, whole_job, 2)
    yield comparison(f"{work}, encode once compiled", our_next, encoding, None)


_MIXTURE = partial(Race, model=models.gaussian_mixture, held_out=4000, score=scores.mixture)
_HMM = partial(Race, model=models.gaussian_hmm, held_out=32, score=scores.hmm)
_TOPICS = partial(
    Race,
    states=40,
    data=lambda documents: synthetic.corpus(np.full(documents, 150), 20_000, 40),
    samples=8192,
    held_out=200,
    score=scores.topics,
    target=2,
)
RACES = {
    "fit-mixture": _MIXTURE(
        "Mixture: {:,} × 32, 64 components",
        states=64,
        data=lambda samples: synthetic.clusters(samples, 32, 64),
        samples=400_000,
        peers={"scikit-learn": peer.sklearn_mixture},
        target=2,
    ),
    "fit-hmm": _HMM(
        "HMM: {:,} × 200 × 12, 16 states",
        states=16,
        data=lambda samples: synthetic.sequences(samples, 200, 12, 16),
        samples=2048,
        peers={"hmmlearn": peer.hmmlearn_hmm},
        target=2,
    ),
    "fit-plsa": _TOPICS("pLSA: {:,} × 20,000, 40 topics", models.plsa, peers={"scikit-learn NMF": peer.sklearn_plsa}),
    "fit-lda": _TOPICS(
        "LDA: {:,} × 20,000, 40 topics",
        models.lda,
        peers={"tomotopy": peer.tomotopy_lda, "gensim": peer.gensim_lda, "scikit-learn": peer.sklearn_lda},
        budget=12,
    ),
    "general-mixture": _MIXTURE(
        "Mixture: {:,} × 8, 16 components",
        states=16,
        data=lambda samples: synthetic.clusters(samples, 8, 16),
        samples=200_000,
        peers={"BayesPy": peer.bayespy_mixture, "NumPyro SVI": peer.svi_mixture},
        target=10,
    ),
    "general-hmm": _HMM(
        "HMM: {:,} × 200 × 4, 8 states",
        states=8,
        data=lambda samples: synthetic.sequences(samples, 200, 4, 8),
        samples=1024,
        peers={"BayesPy": peer.bayespy_hmm, "NumPyro SVI": peer.svi_hmm},
        target=10,
    ),
    "general-ppca": Race(
        "Probabilistic PCA: {:,} × 64, 8 factors",
        models.ppca,
        states=8,
        data=lambda samples: synthetic.factors(samples, 64, 8),
        samples=100_000,
        held_out=4000,
        score=scores.ppca,
        peers={"BayesPy": peer.bayespy_ppca, "NumPyro SVI": peer.svi_ppca},
        target=10,
    ),
}
CASES = {**{name: partial(run_race, name) for name in RACES}, "fisher": fisher_vectors, "alarm": network.alarm}
