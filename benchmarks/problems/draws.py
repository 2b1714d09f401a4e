"""What a problem is, and the seeded draws that its parameters and data are made of. All of it is plain NumPy."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist

Params = dict[str, Any]

CONDITIONS = {
    "separation": (2, 3, 5, 10),  # between the two nearest states, in standard deviations
    "unit": (0.001, 1, 1, 1000),
    "uneven units": (False, True),  # channels differ in unit by a factor of up to 100
    "length": (0.5, 1, 2, 4),  # a factor on the amount of data
    "imbalance": (1, 1, 4, 20),  # the commonest state's share over the rarest's
    "outliers": (False, False, False, True),
}


@dataclass(frozen=True)
class Problem:
    """A declaration, its data, and the parameters that made the data.

    Attributes:
        peers: By library, its default fit, which returns parameters under our names.
        q: "exact" if F is -log p(x); "factorised" if it comes from sweeps; "posterior" under `fd.posterior`.
    """

    model: Any
    X: Any
    truth: Params
    peers: dict[str, Callable[[], Params]] = field(default_factory=dict)
    q: str = "exact"


class Draw:
    """The random choices of one problem. `conditions` replace drawn ones; `used` holds those that it has read."""

    def __init__(self, name: str, half: str, number: int, conditions: dict[str, Any] | None = None) -> None:
        family = zlib.crc32(f"{name} {half}".encode())
        self._sizes = np.random.default_rng(family)
        self.rng = np.random.default_rng([family, number + 1])
        self._conditions = {key: values[self.rng.integers(len(values))] for key, values in CONDITIONS.items()}
        self._conditions |= conditions or {}
        self.used: dict[str, Any] = {}

    def __getitem__(self, condition: str) -> Any:
        return self.used.setdefault(condition, self._conditions[condition])

    def size(self, *options: int) -> int:
        """A size of the model. The problems of one declaration and half share it, and so their compiled code."""
        return int(self._sizes.choice(options))

    def count(self, usual: int) -> int:
        """A number of samples or steps."""
        return round(usual * self["length"])

    def units(self, channels: int) -> np.ndarray:
        """Each channel's unit of measurement."""
        spread = 10 ** self.rng.uniform(-1, 1, channels)
        return self["unit"] * (spread if self["uneven units"] else np.ones(channels))

    def shares(self, states: int) -> np.ndarray:
        """The probabilities of states."""
        shares = self.rng.permutation(np.geomspace(1, self["imbalance"], states))
        return shares / shares.sum()

    def centres(self, states: int, channels: int) -> np.ndarray:
        """(states, channels) points whose nearest two are `separation` apart."""
        points = self.rng.normal(size=(states, channels))
        return points * self["separation"] / pdist(points).min()

    def levels(self, states: int) -> np.ndarray:
        """Rising numbers from 0, about `separation` apart."""
        return np.r_[0, self.rng.uniform(1, 1.5, states - 1)].cumsum() * self["separation"]

    def gaussians(self, states: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """Means and standard deviations, each (states, channels)."""
        units = self.units(channels)
        mean = self.centres(states, channels) + self.rng.normal(0, 20, channels)
        return mean * units, self.rng.uniform(0.6, 1.4, (states, channels)) * units

    def covariances(self, scale: np.ndarray) -> np.ndarray:
        """Random covariances (..., channels, channels) with the standard deviations (..., channels)."""
        root = self.rng.normal(size=(*scale.shape, scale.shape[-1] + 2))
        root *= (scale / np.linalg.norm(root, axis=-1))[..., None]
        return root @ root.swapaxes(-1, -2)

    def tables(self, *shape: int) -> np.ndarray:
        """Probabilities along the last axis. The greater the separation, the more the rows differ."""
        rows = self.rng.dirichlet(np.full(shape[-1], 2 / self["separation"]), shape[:-1])
        return 0.98 * rows + 0.02 / shape[-1]

    def chain(self, states: int) -> Params:
        """`start` and `transition` of a chain that draws its state anew at 3 to 30 steps in 100."""
        shares, renewal = self.shares(states), 0.3 * 10 ** self.rng.uniform(-1, 0)
        return {"start": shares, "transition": (1 - renewal) * np.eye(states) + renewal * shares}

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """One category for each row of (..., categories)."""
        thresholds = probabilities.cumsum(-1)[..., :-1]
        return (self.rng.random((*probabilities.shape[:-1], 1)) > thresholds).sum(-1)

    def states(self, shares: np.ndarray, *shape: int) -> np.ndarray:
        """Independent states."""
        return self.rng.choice(len(shares), shape, p=shares)

    def paths(self, chain: Params, samples: int, steps: int) -> np.ndarray:
        """(samples, steps) states of a Markov chain."""
        path = [self.states(chain["start"], samples)]
        for _ in range(steps - 1):
            path.append(self.choose(chain["transition"][path[-1]]))
        return np.stack(path, axis=1)

    def correlated(self, covariance: np.ndarray) -> np.ndarray:
        """One centred Gaussian vector for each matrix of (..., channels, channels)."""
        return np.einsum(
            "...ij,...j->...i", np.linalg.cholesky(covariance), self.rng.normal(size=covariance.shape[:-1])
        )

    def measured(self, mean: np.ndarray, scale: Any) -> np.ndarray:
        """Gaussian noise around `mean`. With outliers, one value in 500 is off by 8 to 30 standard deviations."""
        noise = self.rng.normal(size=mean.shape)
        if self["outliers"]:
            wild = self.rng.choice(noise.size, 1 + noise.size // 500, replace=False)
            noise.flat[wild] = self.rng.choice([-1, 1], len(wild)) * self.rng.uniform(8, 30, len(wild))
        return mean + scale * noise

    def with_gaps(self, X: np.ndarray, share: float) -> np.ndarray:
        """A copy in which that share of the values is missing."""
        return np.where(self.rng.random(X.shape) < share, np.nan, X)
