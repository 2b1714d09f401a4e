"""The judge's algebra: one sample's joint density written out in full, and a Q to hold against it. NumPy only."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, xlogy

MAX_CONFIGURATIONS = 2**18


class Site(NamedTuple):
    """One scalar of a sample: a variable, the position in its plates, and the flat position in its own shape."""

    name: str
    element: tuple[int, ...] = ()
    index: int = 0


class Table(NamedTuple):
    """q(own | parents) over discrete sites, as their joint probabilities, with axes (*parents, *own)."""

    own: list[Site]
    parents: list[Site]
    probabilities: np.ndarray


class Gaussian(NamedTuple):
    """q(own | parents, given) over real sites, as the moments of (*parents, *own) for each state of `given`."""

    own: list[Site]
    parents: list[Site]
    given: list[Site]
    mean: np.ndarray  # (*given, sites)
    covariance: np.ndarray  # (*given, sites, sites)


class Q(NamedTuple):
    """A product of conditionals, and the real sites that are point estimates."""

    tables: list[Table]
    gaussians: list[Gaussian]
    points: dict[Site, float]


class Joint:
    """log p(x, z, u) = constant[z] + linear[z] u - u' precision[z] u / 2, with a row for each configuration z.

    Attributes:
        states: The number of states of each site of z.
        real: The position of each site of u.
        known: The value of each site of x.
    """

    def __init__(self, states, real, known):
        self.states, self.real, self.known = states, {site: i for i, site in enumerate(real)}, known
        self.count, size = math.prod(states.values()), len(real)
        if self.count > MAX_CONFIGURATIONS:
            raise NotImplementedError(f"{self.count} configurations are too many to enumerate.")
        self.configurations = dict(zip(states, np.indices(states.values()).reshape(-1, self.count), strict=True))
        self.constant = np.zeros(self.count)
        self.linear = np.zeros((self.count, size))
        self.precision = np.zeros((self.count, size, size))

    def _at(self, array, sites):
        """For each configuration, the entry of an array whose first axes are these discrete sites."""
        index = tuple(self.configurations[s] if s in self.states else int(self.known[s]) for s in sites)
        return np.broadcast_to(array[index], (self.count, *array.shape[len(sites) :]))

    def _positions(self, sites):
        return np.array([self.real[site] for site in sites], int)

    def add(self, discrete, real, constant, linear, precision):
        """Multiply by a factor over some sites, whose parts have a row for each configuration of `discrete`."""
        shape, here = [self.states[site] for site in discrete], self._positions(real)
        row = self._at(np.arange(len(constant)).reshape(shape), discrete)
        self.constant += constant[row]
        self.linear[:, here] += linear[row]
        self.precision[:, here[:, None], here] += precision[row]

    def log_marginals(self):
        """log p(x, z) = constant + linear' precision^-1 linear / 2 - log det(precision / 2 pi) / 2."""
        mean = np.linalg.solve(self.precision, self.linear[..., None])[..., 0]
        return self.constant + (self.linear * mean).sum(1) / 2 - np.linalg.slogdet(self.precision / (2 * np.pi))[1] / 2

    def evidence(self):
        """-log p(x)."""
        return -logsumexp(self.log_marginals())

    def probabilities(self, tables):
        """q(z) for each configuration."""
        covered = [site for table in tables for site in table.own if site not in self.known]
        assert sorted(covered) == sorted(self.states), "Q does not cover each discrete site once"
        q = np.ones(self.count)
        for own, parents, joint in tables:
            total = joint.sum(tuple(range(len(parents), joint.ndim)), keepdims=True)
            q *= self._at(joint / np.where(total > 0, total, 1), parents + own)
        assert (q >= 0).all() and abs(q.sum() - 1) < 1e-9, f"Q sums to {q.sum()}"
        return q

    def moments(self, gaussians):
        """The mean and covariance of q(u | z), from its regressions: u = slopes u + offset + noise."""
        covered = [site for gaussian in gaussians for site in gaussian.own]
        assert sorted(covered) == sorted(self.real), "Q does not cover each real site once"
        offset, (slopes, noise) = np.zeros(self.linear.shape), np.zeros((2, *self.precision.shape))
        for own, parents, given, mean, covariance in gaussians:
            n, here, before = len(parents), self._positions(own), self._positions(parents)
            slope = np.linalg.solve(covariance[..., :n, :n], covariance[..., :n, n:]).mT
            slopes[:, here[:, None], before] = self._at(slope, given)
            offset[:, here] = self._at(mean[..., n:] - (slope @ mean[..., :n, None])[..., 0], given)
            noise[:, here[:, None], here] = self._at(covariance[..., n:, n:] - slope @ covariance[..., :n, n:], given)
        spread = np.linalg.inv(np.eye(len(self.real)) - slopes)
        return (spread @ offset[..., None])[..., 0], spread @ noise @ spread.mT

    def free_energy(self, q):
        """F = E_q[log q(z) + log q(u | z) - log p(x, z, u)]."""
        weights, (mean, covariance) = self.probabilities(q.tables), self.moments(q.gaussians)
        second_moment = covariance + mean[:, :, None] * mean[:, None]
        log_p = self.constant + (self.linear * mean).sum(1) - (self.precision * second_moment).sum((1, 2)) / 2
        entropy = np.linalg.slogdet(2 * np.pi * np.e * covariance)[1] / 2
        held = weights > 0
        return xlogy(weights, weights).sum() - weights[held] @ (log_p + entropy)[held]
