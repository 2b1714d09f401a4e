"""Time per EM iteration, without compiling: the difference between a longer fit and a fit of one iteration.

Work is in float64 unless marked. The ratio is the fastest peer's time over ours. "Respelled" is the same model
declared with other names, statement order and parameter layout.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peer_steps as peer
from benchmarks import respelled, synthetic
from benchmarks.harness import (
    Row,
    Settings,
    Steps,
    comparison,
    figure,
    fit_steps,
    measurement,
    our_iteration,
    per_iteration,
)
from fedecomp import models

Peers = Mapping[str, Callable[[Any, int], Steps]]


def compare(
    settings: Settings,
    work: str,
    model: Callable[[int], Any],
    X: Any,
    states: int,
    fast: Peers,
    *,
    slow: Peers | None = None,
    respelling: Callable[[int], Any] | None = None,
    **options: Any,
) -> Iterator[Row]:
    """One row for `model`, and one for its respelling. `--peers fastest` leaves out the `slow` peers."""
    ours = our_iteration(model(states), X, settings, **options)
    peers = {"all": {**fast, **(slow or {})}, "fastest": fast, "none": {}}[settings.peers]
    times = {}
    for name, prepare in peers.items():
        try:
            times[name] = per_iteration(prepare(X, states), settings)
        except ModuleNotFoundError:
            yield {"Work": work, "Peer that is not installed": name}
    yield comparison(work, ours, times)
    if respelling:
        yield comparison(f"{work}, respelled", our_iteration(respelling(states), X, settings, **options), times)


def mixture(
    samples: int, channels: int, components: int, settings: Settings, *, kind: str = "diag", **options: Any
) -> Iterator[Row]:
    X = synthetic.clusters(settings.size(samples, 64 * components), channels, components)
    fast: dict = {"scikit-learn": partial(peer.sklearn_mixture, covariance=kind)}
    pomegranate = {"pomegranate": partial(peer.pomegranate_mixture, covariance=kind)}
    mlpack = {"mlpack": partial(peer.mlpack_mixture, covariance=kind)}
    work = f"Mixture, {kind}: {len(X):,} × {channels}, {components} components"
    if "dtype" in options:
        X, work, fast["gmmx"] = X.astype(np.float32), f"{work}, float32", peer.gmmx_mixture
    elif kind == "full":
        fast |= pomegranate | mlpack
    else:
        fast |= mlpack
        options["slow"] = pomegranate
    return compare(settings, work, partial(models.gaussian_mixture, covariance=kind), X, components, fast, **options)


def _sequences(samples: int, steps: int, channels: int, states: int, settings: Settings) -> np.ndarray:
    samples, steps = (settings.size(samples), steps) if samples > 1 else (1, settings.size(steps, 500))
    return synthetic.sequences(samples, steps, channels, states)


def hmm(samples: int, steps: int, channels: int, states: int, settings: Settings, **options: Any) -> Iterator[Row]:
    X = _sequences(samples, steps, channels, states, settings)
    work = f"HMM: {len(X):,} × {X.shape[1]:,} × {channels}, {states} states"
    fast = {"hmmlearn": peer.hmmlearn_hmm, "dynamax": peer.dynamax_hmm}
    return compare(settings, work, models.gaussian_hmm, X, states, fast, **options)


def categorical_hmm(samples: int, steps: int, symbols: int, states: int, settings: Settings) -> Iterator[Row]:
    X = synthetic.symbols(settings.size(samples) if samples > 1 else 1, steps, symbols, states)
    work = f"Categorical HMM: {len(X):,} × {steps:,}, {symbols} symbols, {states} states"
    fast = {"deeptime": peer.deeptime_hmm, "hmmlearn": peer.hmmlearn_categorical}
    return compare(settings, work, models.categorical_hmm, X, states, fast)


def input_output_hmm(settings: Settings) -> Iterator[Row]:
    """Its transitions have no closed form. The plain HMM reads the same inputs as four more channels."""
    X = _sequences(256, 200, 8, 8, settings)
    plain = our_iteration(models.gaussian_hmm(8), X, settings)
    steered = our_iteration(models.input_output_hmm(8), {"x": X[..., :4], "u": X[..., 4:]}, settings)
    work = f"Input-output HMM: {len(X)} × 200 × 4, 4 inputs, 8 states"
    yield measurement(work, steered)
    yield measurement(f"A plain HMM: {len(X)} × 200 × 8, 8 states", plain)
    yield measurement("The input-output HMM, in iterations of the plain one", steered / plain, figure)


def ragged_hmm(settings: Settings) -> Iterator[Row]:
    X = synthetic.ragged_sequences(settings.size(1024), 200, 4, 8)
    work = f"HMM: {len(X):,} × ({min(map(len, X))} to {max(map(len, X)):,}) × 4, 8 states"
    return compare(settings, work, models.gaussian_hmm, X, 8, {"hmmlearn": peer.hmmlearn_hmm})


def hmm_on_logarithms(settings: Settings) -> Iterator[Row]:
    """A left-to-right chain on data that goes back and forth. Its scaled probabilities leave their range."""
    X = _sequences(1024, 200, 4, 8, settings)
    forward = np.triu(np.ones((8, 8)))
    init = {"transition": forward / forward.sum(1, keepdims=True), "mean": X[0, ::25], "scale": 0.2}
    work = f"HMM: {len(X):,} × 200 × 4, 8 states, on logarithms"
    return compare(settings, work, models.gaussian_hmm, X, 8, {}, init=init, fixed=list(init))


def long_factorial_hmm(settings: Settings) -> Iterator[Row]:
    """Structured mean field cannot be cut into windows, so its chains run in segments."""
    X = _sequences(1, 50_000, 8, 8, settings)
    work = f"Factorial HMM: 1 × {X.shape[1]:,} × 8, 3 chains of 8 states"
    return compare(settings, work, partial(models.factorial_hmm, 3), X, 8, {})


def mixture_with_gaps(settings: Settings) -> Iterator[Row]:
    """Only the vectors that have a gap should pay for a matrix inverse."""
    X = synthetic.clusters(settings.size(51_200, 512), 8, 8)
    X[::100, 3] = np.nan
    work = f"Mixture, full: {len(X):,} × 8, 8 components, a gap in one vector of 100"
    return compare(settings, work, partial(models.gaussian_mixture, covariance="full"), X, 8, {})


def dynamical_system(samples: int, steps: int, settings: Settings) -> Iterator[Row]:
    X = _sequences(samples, steps, 8, 4, settings)
    work = f"Linear dynamical system: {len(X)} × {X.shape[1]:,} × 8, 4 dimensions"
    return compare(settings, work, models.linear_dynamical_system, X, 4, {"dynamax": peer.dynamax_lds})


def dense_plsa(settings: Settings) -> Iterator[Row]:
    X = synthetic.corpus(np.full(settings.size(4096), 1000), 175, 40).toarray()
    work = f"pLSA, dense: {len(X):,} × 175, 40 topics"
    return compare(settings, work, models.plsa, X, 40, {"scikit-learn NMF": peer.sklearn_plsa})


def _corpus(settings: Settings, skewed: bool = False) -> tuple[Any, str]:
    documents = settings.size(8192)
    X = synthetic.corpus(synthetic.skewed_lengths(documents, 150) if skewed else np.full(documents, 150), 20_000, 40)
    work = f"{documents:,} × 20,000, {X.nnz:,} entries, 40 topics"
    return X, f"{work}, skewed lengths" if skewed else work


def sparse_plsa(settings: Settings, *, skewed: bool = False, **options: Any) -> Iterator[Row]:
    X, work = _corpus(settings, skewed)
    fast = {"scikit-learn NMF": peer.sklearn_plsa}
    if "dtype" in options:
        X, work, fast["enstop"] = X.astype(np.float32), f"{work}, float32", peer.enstop_plsa
    return compare(settings, f"pLSA, sparse: {work}", models.plsa, X, 40, fast, **options)


def zipf_plsa(settings: Settings) -> Iterator[Row]:
    """Word counts as in real text. The second row shows what earlier work in the process does to the time."""
    X = synthetic.corpus(np.full(settings.size(8192), 220), 20_000, 40, zipf=True)
    work = f"pLSA, sparse: {X.shape[0]:,} × 20,000, {X.nnz:,} entries, 40 topics, Zipf's law"
    alone = our_iteration(models.plsa(40), X, settings)
    fit_steps(models.gaussian_mixture(16), synthetic.clusters(settings.size(102_400, 500), 16, 16))(3)
    fit_steps(models.gaussian_hmm(8), _sequences(512, 200, 4, 8, settings))(3)
    after = our_iteration(models.plsa(40), X, settings)
    peers = {} if settings.peers == "none" else {"scikit-learn NMF": per_iteration(peer.sklearn_plsa(X, 40), settings)}
    yield comparison(work, alone, peers)
    yield comparison(f"{work}, after other fits", after, peers)


def lda(settings: Settings) -> Iterator[Row]:
    X, work = _corpus(settings)
    fast = {"scikit-learn": peer.sklearn_lda}
    return compare(settings, f"LDA: {work}, 20 inner steps", models.lda, X, 40, fast, sweeps=20)


_POMEGRANATE = {"pomegranate": peer.pomegranate_hmm}
CASES = {
    "mixture": partial(mixture, 204_800, 32, 32, respelling=respelled.mixture),
    "mixture-float32": partial(mixture, 204_800, 32, 32, dtype="float32"),
    "mixture-full": partial(mixture, 102_400, 16, 16, kind="full"),
    "mixture-odd": partial(mixture, 150_001, 29, 23),
    "mixture-gaps": mixture_with_gaps,
    "hmm": partial(hmm, 1024, 200, 4, 8, slow={**_POMEGRANATE, "BayesPy": peer.bayespy_hmm}, respelling=respelled.hmm),
    "hmm-32": partial(hmm, 256, 200, 12, 32, slow=_POMEGRANATE),
    "hmm-long-4": partial(hmm, 1, 200_000, 4, 4),
    "hmm-long-16": partial(hmm, 1, 200_000, 4, 16),
    "hmm-odd": partial(hmm, 1001, 197, 5, 7),
    "hmm-categorical": partial(categorical_hmm, 1024, 200, 12, 8),
    "hmm-input-output": input_output_hmm,
    "hmm-ragged": ragged_hmm,
    "hmm-logarithms": hmm_on_logarithms,
    "factorial-long": long_factorial_hmm,
    "lds": partial(dynamical_system, 256, 200),
    "lds-long": partial(dynamical_system, 1, 200_000),
    "plsa-dense": dense_plsa,
    "plsa": partial(sparse_plsa, respelling=respelled.plsa),
    "plsa-float32": partial(sparse_plsa, dtype="float32"),
    "plsa-skewed": partial(sparse_plsa, skewed=True),
    "plsa-zipf": zipf_plsa,
    "lda": lda,
}
