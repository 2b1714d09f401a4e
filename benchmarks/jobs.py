"""Large whole jobs: time against held-out log likelihood, with checks, the start and compiling counted.

A peer runs until it stops or its time budget ends, and is timed to the first point within 0.01 nats (per vector or
token) of its best score. fedecomp is timed after imports: in a first process, which compiles, and in a later one, which
finds the code on disk. The first table has its default fit. The second has the same fit cut short by `max_iter`, at
the first of a few values that comes within 0.001 nats of the peer's score. Ratios are the peer's time over those two.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.mixture import GaussianMixture

import fedecomp as fd
from benchmarks import network, scores, synthetic
from benchmarks import peer_fits as peer
from benchmarks.harness import Row, Settings, comparison, duration, first_and_later, in_new_process, ratio, timed
from fedecomp import models

LADDER = (1, 3, 6, 12, 25, 50, 100, 200)
# A score this close under the peer's, in nats for each vector or token, counts as the same.
EQUAL = 0.001


@dataclass(frozen=True)
class Race:
    """A model, its data and its peers. `data` makes a number of samples, of which the last `held_out` are scored.

    The peer that reaches its score soonest comes first.
    """

    work: str
    model: Callable[[int], Any]
    states: int
    data: Callable[[int], Any]
    samples: int
    held_out: int
    score: Callable[[dict[str, Any], Any], float]
    peers: Mapping[str, Callable[[Any, int], peer.Fit]]
    budget: float = 15

    def split(self, settings: Settings) -> tuple[Any, Any]:
        X = self.data(settings.size(self.samples) + self.held_out)
        return X[: -self.held_out], X[-self.held_out :]

    def fit(self, X: Any, **options: Any) -> Any:
        return self.model(self.states).fit(X, random_state=0, progress=False, **options)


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


def run_race(name: str, settings: Settings) -> Iterator[Row]:
    """Every fit runs in a fork of this process, which holds the data."""
    race = RACES[name]
    X, held_out = race.split(settings)
    work, score = race.work.format(X.shape[0]), partial(race.score, X=held_out)

    def our_fit(options: dict[str, Any]) -> Iterator:
        seconds, fit = timed(race.fit, X, **options)
        yield from (seconds, score(fit.params))

    @cache
    def ours(**options: Any) -> tuple[float, float, float]:
        """The seconds in a first and in a later process, and the score."""
        (first, reached), (later, _) = first_and_later(settings, our_fit, options)
        return first, later, reached

    def theirs(rival: str) -> Iterator[float]:
        yield from _peer_result(race.peers[rival](X, race.states), score, race.budget * settings.scale)

    def steps_to(level: float) -> Iterator[int]:
        yield next((count for count in LADDER if score(race.fit(X, max_iter=count).params) >= level), LADDER[-1])

    if settings.peers == "none":
        yield {"Work": work, **_times(*ours()[:2]), "Our score": f"{ours()[2]:.3f}"}
        return
    for rival in list(race.peers)[: 1 if settings.peers == "fastest" else None]:
        seconds, level = in_new_process(settings, theirs, rival)
        cells = {"Peer": f"{rival} {duration(seconds)}", "Peer's score": f"{level:.3f}"}
        yield {"Work": work, **cells, **_against(seconds, level, *ours())}
        if ours()[2] >= level - EQUAL:
            (steps,) = in_new_process(settings, steps_to, level - EQUAL)
            yield {"Work": work, **cells, "`max_iter`": str(steps), **_against(seconds, level, *ours(max_iter=steps))}


def _times(first: float, later: float) -> Row:
    return {"First process": duration(first), "Later process": duration(later)}


def _against(seconds: float, level: float, first: float, later: float, score: float) -> Row:
    """Our score and times, beside a peer that reached `level` in `seconds`."""
    shown = f"{score:.3f}" if score >= level - EQUAL else f"**{score:.3f}**"
    return {"Our score": shown, **_times(first, later), "Ratios": f"{ratio(seconds, first)}; {ratio(seconds, later)}"}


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
    yield comparison(f"{work}, fit and encode", our_fit + our_first, whole_job)
    yield comparison(f"{work}, encode once compiled", our_next, encoding)


_MIXTURE = partial(Race, model=models.gaussian_mixture, held_out=4000, score=scores.mixture)
_HMM = partial(Race, model=models.gaussian_hmm, held_out=32, score=scores.hmm)
_TOPICS = partial(
    Race,
    states=40,
    data=lambda documents: synthetic.corpus(np.full(documents, 150), 20_000, 40),
    samples=8192,
    held_out=200,
    score=scores.topics,
)
RACES = {
    "fit-mixture": _MIXTURE(
        "Mixture: {:,} × 32, 64 components",
        states=64,
        data=lambda samples: synthetic.clusters(samples, 32, 64),
        samples=400_000,
        peers={"scikit-learn": peer.sklearn_mixture},
    ),
    "fit-hmm": _HMM(
        "HMM: {:,} × 200 × 12, 16 states",
        states=16,
        data=lambda samples: synthetic.sequences(samples, 200, 12, 16),
        samples=2048,
        peers={"hmmlearn": peer.hmmlearn_hmm},
    ),
    "fit-plsa": _TOPICS("pLSA: {:,} × 20,000, 40 topics", models.plsa, peers={"scikit-learn NMF": peer.sklearn_plsa}),
    "fit-lda": _TOPICS(
        "LDA: {:,} × 20,000, 40 topics",
        models.lda,
        peers={"scikit-learn": peer.sklearn_lda, "tomotopy": peer.tomotopy_lda, "gensim": peer.gensim_lda},
        budget=12,
    ),
    "general-mixture": _MIXTURE(
        "Mixture: {:,} × 8, 16 components",
        states=16,
        data=lambda samples: synthetic.clusters(samples, 8, 16),
        samples=200_000,
        peers={"NumPyro SVI": peer.svi_mixture, "BayesPy": peer.bayespy_mixture},
    ),
    "general-hmm": _HMM(
        "HMM: {:,} × 200 × 4, 8 states",
        states=8,
        data=lambda samples: synthetic.sequences(samples, 200, 4, 8),
        samples=1024,
        peers={"NumPyro SVI": peer.svi_hmm, "BayesPy": peer.bayespy_hmm},
    ),
    "general-ppca": Race(
        "Probabilistic PCA: {:,} × 64, 8 factors",
        models.ppca,
        states=8,
        data=lambda samples: synthetic.factors(samples, 64, 8),
        samples=100_000,
        held_out=4000,
        score=scores.ppca,
        peers={"NumPyro SVI": peer.svi_ppca, "BayesPy": peer.bayespy_ppca},
    ),
}
CASES = {**{name: partial(run_race, name) for name in RACES}, "fisher": fisher_vectors, "alarm": network.alarm}
