"""Seeded data from known models, in which states overlap enough for EM to have work to do."""

import numpy as np
from scipy import sparse


def clusters(samples: int, channels: int, components: int) -> np.ndarray:
    """(samples, channels) from a mixture of diagonal Gaussians."""
    rng = np.random.default_rng(0)
    return _emit(rng, rng.integers(components, size=samples), channels, components)


def sequences(samples: int, steps: int, channels: int, states: int, seed: int = 0) -> np.ndarray:
    """(samples, steps, channels) from a Gaussian HMM that draws its state anew at one step in five."""
    rng = np.random.default_rng(seed)
    return _emit(rng, _paths(rng, samples, steps, states), channels, states)


def symbols(samples: int, steps: int, categories: int, states: int) -> np.ndarray:
    """(samples, steps) codes from a categorical HMM with the chain of `sequences`."""
    rng = np.random.default_rng(0)
    emission = rng.dirichlet(np.ones(categories), states)
    return rng.multinomial(1, emission[_paths(rng, samples, steps, states)]).argmax(-1)


def _paths(rng: np.random.Generator, samples: int, steps: int, states: int) -> np.ndarray:
    last_draw = np.maximum.accumulate(np.where(rng.random((samples, steps)) < 0.2, np.arange(steps), 0), axis=1)
    return np.take_along_axis(rng.integers(states, size=(samples, steps)), last_draw, 1)


def _emit(rng: np.random.Generator, state: np.ndarray, channels: int, states: int) -> np.ndarray:
    mean = rng.normal(size=(states, channels)) * 4 / np.sqrt(channels)
    scale = rng.uniform(0.6, 1.4, (states, channels))
    return mean[state] + scale[state] * rng.normal(size=(*state.shape, channels))


def skewed_lengths(samples: int, mean: float) -> np.ndarray:
    """Log-normal lengths, of which the longest in a thousand is about 15 times the mean."""
    return np.ceil(mean * np.random.default_rng(1).lognormal(-0.5, 1, samples)).astype(int)


def ragged_sequences(samples: int, steps: int, channels: int, states: int) -> list[np.ndarray]:
    """`sequences` with skewed lengths whose mean is `steps`."""
    ends = skewed_lengths(samples, steps).cumsum()
    return np.split(sequences(1, ends[-1], channels, states)[0], ends[:-1])


def factors(samples: int, channels: int, dimensions: int) -> np.ndarray:
    """(samples, channels) from probabilistic PCA."""
    rng = np.random.default_rng(0)
    loading = rng.normal(size=(dimensions, channels)) * np.geomspace(1, 0.2, dimensions)[:, None]
    return rng.normal(size=(samples, dimensions)) @ loading + rng.normal(size=(samples, channels))


def corpus(lengths: np.ndarray, words: int, topics: int, zipf: bool = False) -> sparse.csr_matrix:
    """Counts of (documents, words) from LDA, for documents with these numbers of tokens.

    Words are equally common on average, or with `zipf` in proportion to 1 / rank, in a random order.
    """
    rng = np.random.default_rng(0)
    popularity = np.full(words, 0.05)
    if zipf:
        popularity = 500 / rng.permutation(np.arange(1, words + 1))
    tokens = rng.multinomial(lengths, rng.dirichlet(np.full(topics, 0.2), len(lengths))).T
    documents = np.concatenate([np.arange(len(lengths)).repeat(counts) for counts in tokens])
    drawn = [rng.choice(words, counts.sum(), p=rng.dirichlet(popularity)) for counts in tokens]
    return sparse.csr_matrix((np.ones(len(documents)), (documents, np.concatenate(drawn))), (len(lengths), words))


def network(nodes: int, rows: int) -> tuple[list[tuple[str, str]], dict[str, np.ndarray]]:
    """The edges of a random network, and a table from it with a tenth of the cells empty.

    A node has 2 to 4 states, and up to 3 parents among the 5 nodes before it.
    """
    rng = np.random.default_rng(0)
    sizes, edges, values = rng.integers(2, 5, nodes), [], []
    for node in range(nodes):
        parents = rng.permutation(np.arange(max(0, node - 5), node))[: rng.integers(1, 4)]
        table = rng.dirichlet(np.ones(sizes[node]), sizes[parents])
        chances = np.broadcast_to(table[tuple(values[parent] for parent in parents)], (rows, sizes[node]))
        values.append(rng.multinomial(1, chances).argmax(-1))
        edges += [(f"n{parent}", f"n{node}") for parent in parents]
    return edges, {f"n{node}": np.where(rng.random(rows) < 0.1, np.nan, x) for node, x in enumerate(values)}
