"""A discrete Bayesian network from a BIF file, beside pgmpy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Row, Settings, comparison, figure, measurement, our_iteration, per_iteration, timed
from fedecomp import models


def alarm(settings: Settings) -> Iterator[Row]:
    """A third of the nodes hidden and a tenth of the other values missing; then data that pgmpy's EM accepts."""
    if settings.bif is None:
        yield {"Skipped case": "alarm", "Reason": "needs --bif"}
        return
    from pgmpy.readwrite import BIFReader
    from pgmpy.sampling import BayesianModelSampling

    network, rng = BIFReader(settings.bif).get_model(), np.random.default_rng(0)
    table = BayesianModelSampling(network).forward_sample(settings.size(100_000, 50), seed=0, show_progress=False)
    nodes = rng.permutation(sorted(network)).tolist()
    hidden = nodes[: len(nodes) // 3]
    X = table[nodes[len(hidden) :]]
    X = X.mask(rng.random(X.shape) < 0.1)
    work = f"Network: {len(hidden)} of {len(nodes)} nodes hidden, 10% missing"
    seconds = our_iteration(_declare(network, hidden), X, settings)
    yield measurement(f"{work}, EM iteration on {len(X):,} rows", seconds)
    if settings.peers == "none":
        return
    yield from _marginals(network, hidden, X[: settings.size(100)], work)
    yield _em(network, [node for node in nodes if network.get_children(node)][:2], table[:200], settings)


def _declare(network: Any, hidden: list[str]) -> Any:
    edges = [(parent, cpd.variable) for cpd in network.cpds for parent in cpd.variables[1:]]
    labels = {cpd.variable: cpd.state_names[cpd.variable] for cpd in network.cpds}
    return models.discrete_network(edges, {node: len(labels.pop(node)) for node in hidden}, labels)


def _marginals(network: Any, hidden: list[str], X: Any, work: str) -> Iterator[Row]:
    from pgmpy.inference import VariableElimination

    tables = {f"{cpd.variable}_table": np.moveaxis(cpd.values, 0, -1) for cpd in network.cpds}
    # The file's rounded rows do not sum to exactly 1.
    known = _declare(network, hidden).with_params({name: t / t.sum(-1, keepdims=True) for name, t in tables.items()})
    known.posterior(X)
    seconds, ours = timed(known.posterior, X)
    query, rows = VariableElimination(network).query, [row.dropna().to_dict() for _, row in X.iterrows()]
    their_seconds, theirs = timed(
        lambda: {node: [query([node], row, show_progress=False).values for row in rows] for node in hidden}
    )
    difference = max(np.abs(ours[node] - theirs[node]).max() for node in hidden)
    yield measurement(f"{work}, largest difference from pgmpy's marginals", difference, figure)
    yield comparison(f"{work}, marginals of {len(X)} rows once compiled", seconds, {"pgmpy": their_seconds})


def _em(network: Any, hidden: list[str], table: Any, settings: Settings) -> Row:
    """pgmpy drops rows with missing values and enumerates the hidden nodes jointly, so it gets few and none missing."""
    from pgmpy.models import DiscreteBayesianNetwork
    from pgmpy.parameter_estimator import DiscreteEM

    X, graph = table.drop(columns=hidden), DiscreteBayesianNetwork(network.edges, latents=set(hidden))
    options = {"latent_card": {node: network.get_cardinality(node) for node in hidden}, "atol": 0, "seed": 0}
    theirs = per_iteration(lambda n: DiscreteEM(max_iter=n, show_progress=False, **options).fit(graph, X), settings)
    work = f"Network: {len(hidden)} nodes hidden, none missing, EM iteration on {len(X)} rows"
    return comparison(work, our_iteration(_declare(network, hidden), X, settings), {"pgmpy": theirs})
