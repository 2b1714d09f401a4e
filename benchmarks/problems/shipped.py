"""Problems for the shipped models of vectors, images, documents and tables."""

from functools import partial

import numpy as np

from benchmarks.problems import peers
from benchmarks.problems.draws import Draw, Problem
from fedecomp import models


def diagonal_mixture(draw: Draw, samples: int = 500, sizes: tuple[int, ...] = (3, 4, 6)) -> Problem:
    components, channels = draw.size(*sizes), draw.size(2, 3, 6)
    weight, (mean, scale) = draw.shares(components), draw.gaussians(components, channels)
    z = draw.states(weight, draw.count(samples))
    X = draw.measured(mean[z], scale[z])
    rivals = {"scikit-learn": partial(peers.gaussian_mixture, X, components)}
    return Problem(models.gaussian_mixture(components), X, {"weight": weight, "mean": mean, "scale": scale}, rivals)


def _correlated_clusters(draw: Draw) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Data, and the weights, means and covariances that made it."""
    components, channels = draw.size(3, 4, 5), draw.size(2, 3, 4)
    weight, (mean, scale) = draw.shares(components), draw.gaussians(components, channels)
    covariance = draw.covariances(scale)
    z = draw.states(weight, draw.count(600))
    return mean[z] + draw.correlated(covariance[z]), weight, mean, covariance


def full_mixture(draw: Draw, gaps: bool = False) -> Problem:
    X, weight, mean, covariance = _correlated_clusters(draw)
    model = models.gaussian_mixture(len(weight), "full")
    truth = {"weight": weight, "mean": mean, "covariance": covariance}
    if gaps:
        return Problem(model, draw.with_gaps(X, 0.2), truth)
    rivals = {
        "scikit-learn": partial(peers.gaussian_mixture, X, len(weight), "full"),
        "mlpack": partial(peers.mlpack_mixture, X, len(weight)),
    }
    return Problem(model, X, truth, rivals)


def bayesian_mixture(draw: Draw) -> Problem:
    X, weight, mean, covariance = _correlated_clusters(draw)
    precision = np.linalg.inv(covariance)
    truth = {"weight": weight, "mean": mean, "precision": (precision + precision.swapaxes(1, 2)) / 2}
    rivals = {"scikit-learn": partial(peers.bayesian_mixture, X, len(weight))}
    return Problem(models.bayesian_gaussian_mixture(len(weight)), X, truth, rivals, q="posterior")


def student_mixture(draw: Draw) -> Problem:
    components, channels = draw.size(3, 4, 5), draw.size(2, 4)
    weight, (mean, scale) = draw.shares(components), draw.gaussians(components, channels)
    z = draw.states(weight, draw.count(500))
    X = draw.measured(mean[z], scale[z] / draw.rng.gamma(2, 1 / 2, (len(z), 1)) ** 0.5)
    return Problem(models.student_t_mixture(components), X, {"weight": weight, "mean": mean, "scale": scale})


def latent_class(draw: Draw) -> Problem:
    classes, items, categories = draw.size(3, 4), draw.size(6, 10), draw.size(3, 4)
    weight, answers = draw.shares(classes), draw.tables(classes, items, categories)
    X = draw.choose(answers[draw.states(weight, draw.count(800))])
    rivals = {"StepMix": partial(peers.latent_class, X, classes)}
    return Problem(models.latent_class(classes, range(categories)), X, {"weight": weight, "answers": answers}, rivals)


def ppca(draw: Draw) -> Problem:
    factors, channels, unit = draw.size(2, 3, 4), draw.size(8, 20), draw["unit"]
    strengths = draw["separation"] * np.geomspace(1, 1 / draw["imbalance"], factors)
    loading = draw.rng.normal(size=(channels, factors)) * strengths * unit
    mean = draw.rng.normal(0, 20, channels) * unit
    X = draw.measured(draw.rng.normal(size=(draw.count(400), factors)) @ loading.T + mean, unit)
    rivals = {"scikit-learn": partial(peers.ppca, X, factors)}
    return Problem(models.ppca(factors), X, {"loading": loading, "mean": mean, "scale": unit}, rivals)


def factor_analysers(draw: Draw) -> Problem:
    components, factors, channels = draw.size(2, 3), draw.size(1, 2), draw.size(6, 8)
    weight, (mean, scales) = draw.shares(components), draw.gaussians(components, channels)
    loading = draw.rng.normal(size=(components, channels, factors)) * scales[0, :, None]
    z = draw.states(weight, draw.count(600))
    X = draw.measured(np.einsum("ncf,nf->nc", loading[z], draw.rng.normal(size=(len(z), factors))) + mean[z], scales[0])
    truth = {"weight": weight, "loading": loading, "mean": mean, "scale": scales[0]}
    return Problem(models.factor_analyser_mixture(components, factors), X, truth)


def grid_mixture(draw: Draw) -> Problem:
    components, channels = draw.size(4, 6, 8), draw.size(3, 5)
    weight, (mean, scale) = draw.shares(components), draw.gaussians(components, channels)
    z = draw.states(weight, draw.count(30), 6, 6)
    X = draw.measured(mean[z], scale[z])
    rivals = {"scikit-learn": partial(peers.gaussian_mixture, X.reshape(-1, channels), components)}
    return Problem(models.grid_mixture(components), X, {"weight": weight, "mean": mean, "scale": scale}, rivals)


def pim(draw: Draw) -> Problem:
    """The parts are stripes. A part's colour varies between images by twice the noise within one."""
    parts, channels, side, images = draw.size(2, 3), draw.size(1, 3), 6, draw.count(40)
    stripes = np.eye(parts)[np.arange(side) * parts // side]
    layout = np.tile(0.9 * stripes + 0.1 / parts, (side, 1, 1))
    hue, scale = draw.gaussians(parts, channels)
    truth = {"layout": layout, "hue": hue, "spread": 2 * scale, "shape": np.full_like(hue, 8), "rate": 8 * scale**2}
    colour = draw.rng.normal(hue, truth["spread"], (images, parts, channels))
    precision = draw.rng.gamma(truth["shape"], 1 / truth["rate"], colour.shape)
    cell = np.arange(images)[:, None, None], draw.choose(np.tile(layout, (images, 1, 1, 1)))
    return Problem(models.pim(parts), draw.rng.normal(colour[cell], precision[cell] ** -0.5), truth, q="factorised")


def topics(draw: Draw, kind: str) -> Problem:
    count, vocabulary = draw.size(3, 5), draw.size(60, 300)
    words = 0.99 * draw.rng.dirichlet(np.full(vocabulary, 0.5 / draw["separation"]), count) + 0.01 / vocabulary
    mix = draw.rng.dirichlet(draw.shares(count), draw.count(100))
    X = draw.rng.multinomial(draw.rng.integers(40, 160, len(mix)), mix @ words)
    rivals = {"scikit-learn": partial(getattr(peers, kind), X, count)}
    return Problem(getattr(models, kind)(count), X, {"words": words}, rivals, q="factorised")


def discrete_network(draw: Draw) -> Problem:
    """Two hidden causes, one the parent of the other, with five signs."""
    hidden, rows = {"a": draw.size(2, 3), "b": 2}, draw.count(1000)
    parents = {"b": "a", "p": "a", "q": "a", "r": "ab", "s": "b", "t": "b"}
    sizes = {"p": 2, "q": 3, "r": 3, "s": 2, "t": 2} | hidden
    truth = {"a_table": draw.shares(sizes["a"])}
    values = {"a": draw.states(truth["a_table"], rows)}
    for node, above in parents.items():
        table = truth[f"{node}_table"] = draw.tables(*(sizes[name] for name in above + node))
        values[node] = draw.choose(table[tuple(values[name] for name in above)])
    edges = [(parent, node) for node, above in parents.items() for parent in above]
    X = {node: values[node] for node in "pqrst"}
    model = models.discrete_network(edges, hidden, {node: range(sizes[node]) for node in X})
    return Problem(model, X, truth, {"pgmpy": partial(peers.discrete_network, X, edges, hidden)})


PROBLEMS = {
    "gaussian_mixture": diagonal_mixture,
    "gaussian_mixture-large": partial(diagonal_mixture, samples=50_000, sizes=(10, 12)),
    "gaussian_mixture-full": full_mixture,
    "gaussian_mixture-gaps": partial(full_mixture, gaps=True),
    "bayesian_gaussian_mixture": bayesian_mixture,
    "student_t_mixture": student_mixture,
    "latent_class": latent_class,
    "ppca": ppca,
    "factor_analyser_mixture": factor_analysers,
    "grid_mixture": grid_mixture,
    "pim": pim,
    "plsa": partial(topics, kind="plsa"),
    "lda": partial(topics, kind="lda"),
    "discrete_network": discrete_network,
}
