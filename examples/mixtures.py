"""One mixture of local descriptors for all the classes, with its terms and Fisher scores pooled in cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from fedecomp.models import grid_mixture
from methods import root_distances
from protocol import Split
from sklearn.decomposition import PCA

from fedecomp.api import Fitted

FITTED_DESCRIPTORS = 60_000
BATCH_DESCRIPTORS = 200_000
BY_CHANNEL = {"x": ("z", "channel"), "*": "state"}
OCCUPANCY_WEIGHT = 0.3

# Descriptors of the images with the given indices: (images, rows, columns, channels).
Describe = Callable[[np.ndarray], np.ndarray]


def reduced_sift(sift: np.ndarray, channels: int, split: Split) -> Describe:
    """SIFT's leading principal components over the training images, then the place as the last two channels."""
    random = np.random.default_rng(split.seed)
    where = [random.choice(among, FITTED_DESCRIPTORS) for among in (split.train, *sift.shape[1:3])]
    pca = PCA(channels - 2).fit(sift[tuple(where)].astype(np.float32))
    projection = np.pad(pca.components_.T / np.sqrt(pca.explained_variance_[0]), ((0, 0), (0, 2)))
    offset = np.tile(-pca.mean_ @ projection, (*sift.shape[1:3], 1))
    offset[..., -2:] = np.stack(np.meshgrid(*(np.linspace(-0.5, 0.5, n) for n in sift.shape[1:3]), indexing="ij"), -1)
    return lambda images: np.stack([np.tensordot(sift[image], projection, 1) + offset for image in images])


@dataclass
class SharedMixture:
    """A `grid_mixture` fitted on descriptors drawn from all of a split's training images."""

    describe: Describe
    components: int
    cells: dict[str, int]
    split: Split

    def __post_init__(self) -> None:
        self.batch = BATCH_DESCRIPTORS // self.describe(self.split.train[:1])[..., 0].size
        random = np.random.default_rng(self.split.seed)
        each = FITTED_DESCRIPTORS // len(self.split.train)

        def draw(grids: np.ndarray) -> np.ndarray:
            rows, columns = (random.integers(n, size=(len(grids), 1, each)) for n in grids.shape[1:3])
            return grids[np.arange(len(grids))[:, None, None], rows, columns]

        sample = self._map(draw, self.split.train)
        model = grid_mixture(self.components)
        self.fit: Fitted = model.fit(sample, max_iter=15, tol=0, dtype="float32", random_state=self.split.seed)

    def term_distances(self, by_channel: bool) -> np.ndarray:
        """Distances between the images' terms, split by component and cell, and by channel if asked."""
        granularity = BY_CHANNEL if by_channel else "state"
        terms = self._map(lambda X: self.fit.decompose(X, granularity, self.cells).values, self.split.both)
        columns = self.fit.columns(granularity, self.cells)
        occupancy, misfit = (self._arrange(terms, columns, factor) for factor in "zx")
        # A term of x is the component's occupancy times the mean cost of its descriptors. Taking away what that
        # occupancy costs in training leaves how unusually well or badly they fit.
        train = slice(len(self.split.train))
        misfit -= occupancy * (misfit[train].sum(axis=0) / (occupancy[train].sum(axis=0) + 1e-6))
        if by_channel:
            return self._distances(misfit) + OCCUPANCY_WEIGHT * self._distances(occupancy)
        return self._distances(occupancy) + OCCUPANCY_WEIGHT * self._distances(misfit)

    def score_distances(self) -> np.ndarray:
        """Distances between the images' improved Fisher vectors, in the same cells."""
        scores = self._map(lambda X: self.fit.scores(X, self.cells).values, self.split.both)
        cells = self._cells(self.fit.scores(self.describe(self.split.train[:1]), self.cells).columns)
        scores = scores.take(np.argsort(cells, kind="stable"), axis=1).reshape(len(scores), cells.max() + 1, -1)
        train = scores[: len(self.split.train)]
        scores /= np.sqrt(np.einsum("icp,icp->p", train, train)) + 1e-6
        return self._distances(scores)

    def _map(self, function: Callable[[np.ndarray], np.ndarray], images: np.ndarray) -> np.ndarray:
        batches = (self.describe(images[start : start + self.batch]) for start in range(0, len(images), self.batch))
        return np.concatenate([function(batch).astype(np.float32, copy=False) for batch in batches])

    def _cells(self, columns: list) -> np.ndarray:
        places = [[column.at[axis] for column in columns] for axis in self.cells]
        return np.ravel_multi_index(places, tuple(self.cells.values()))

    def _arrange(self, terms: np.ndarray, columns: list, factor: str) -> np.ndarray:
        """A factor's cross-entropy terms as (images, cells, components, channels or 1)."""
        chosen = np.flatnonzero([column.kind == "cross_entropy" and column.factor == factor for column in columns])
        own = [columns[index] for index in chosen]
        order = np.lexsort(([column.at["z"] for column in own], self._cells(own)))
        return terms.take(chosen[order], axis=1).reshape(
            len(terms), np.prod([*self.cells.values()]), self.components, -1
        )

    def _distances(self, pooled: np.ndarray) -> np.ndarray:
        """Distances over the cells and the whole image, which is their sum."""
        pyramid = np.concatenate([pooled, pooled.sum(axis=1, keepdims=True)], axis=1)
        return root_distances(pyramid.reshape(len(pyramid), -1), self.split)
