"""Free-energy terms of one sample, computed the slow way in NumPy.

An oracle has `term(column, runs)`: the value that a column must hold, where `runs` gives the pooled axes.
"""

import numpy as np
from checks import covers
from scipy import stats
from scipy.special import logsumexp


class Enumeration:
    """Every configuration of a sample's hidden discrete variables, side by side along one axis.

    `sizes` lists the variables in the order of the chain rule; `self[key]` is a variable's state in each
    configuration. Q is the exact posterior unless `factorise` is called.
    """

    def __init__(self, sizes, **lengths):
        self.sizes, self.lengths = sizes, lengths
        self.shape = tuple(sizes.values())
        self.count = int(np.prod(self.shape))
        self.states = dict(zip(sizes, np.indices(self.shape).reshape(len(sizes), self.count), strict=True))
        self.factors, self.log_joint, self.chosen_q = [], np.zeros(self.count), None

    def __getitem__(self, key):
        return self.states[key]

    def add(self, factor, log_p, at, hidden=None):
        """Add one element of a factor. `at` holds what it can be split by; `hidden` is its child's key, if hidden."""
        self.factors.append((factor, log_p, at, hidden))
        self.log_joint = self.log_joint + log_p

    @property
    def free_energy(self):
        """-log p(x)."""
        return -logsumexp(self.log_joint)

    @property
    def q(self):
        return np.exp(self.log_joint + self.free_energy) if self.chosen_q is None else self.chosen_q

    def marginal(self, key):
        return np.bincount(self[key], self.q, self.sizes[key])

    def most_probable(self, key):
        return self[key][self.log_joint.argmax()]

    def factorise(self, blocks):
        """Make Q the product over `blocks` (lists of keys) that coordinate ascent reaches from a uniform start."""
        codes = [np.ravel_multi_index([self[k] for k in block], [self.sizes[k] for k in block]) for block in blocks]
        parts = [np.full(self.count, 1 / (code.max() + 1)) for code in codes]
        for _ in range(200):
            for b, code in enumerate(codes):
                others = np.prod(parts[:b] + parts[b + 1 :], axis=0)
                logits = np.bincount(code, others * self.log_joint)
                parts[b] = np.exp(logits - logsumexp(logits))[code]
        self.chosen_q = np.prod(parts, axis=0)
        return self

    def log_conditional(self, key):
        """log Q(this variable | the variables before it), in each configuration."""
        axis = list(self.sizes).index(key)
        prefix = self.q.reshape(self.shape).sum(tuple(range(axis + 1, len(self.shape))), keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.broadcast_to(np.log(prefix / prefix.sum(axis, keepdims=True)), self.shape).ravel()

    def term(self, column, runs):
        total, q = 0.0, self.q
        for factor, log_p, at, hidden in self.factors:
            parts = [-log_p] if covers(column, "cross_entropy", factor) else []
            if hidden is not None and covers(column, "entropy", factor):
                parts.append(self.log_conditional(hidden))
            at = self.states | at  # An entropy is split by what the chain rule conditions it on.
            for part in parts:
                inside = q > 0
                for name, index in column.at.items():
                    inside &= (at[name] * runs[name] // self.lengths[name] if name in runs else at[name]) == index
                total += q[inside] @ np.broadcast_to(part, q.shape)[inside]
        return total


class Tables:
    """Terms derived by hand: a dict from (kind, factor) to the names of an array's axes and the array."""

    def __init__(self, tables):
        self.tables = tables

    def term(self, column, runs):
        total = 0.0
        for (kind, factor), (axes, values) in self.tables.items():
            if covers(column, kind, factor):
                for name, index in column.at.items():
                    axis = axes.split().index(name)
                    length = values.shape[axis]
                    values = values.compress(np.arange(length) * runs.get(name, length) // length == index, axis)
                total += values.sum()
        return total


def log(p):
    with np.errstate(divide="ignore"):
        return np.log(p)


def add_chain(oracle, name, start, transition, t):
    """Add step `t` of a first-order chain whose keys are (name, t), and return its states."""
    z = oracle[name, t]
    if t == 0:
        oracle.add(f"{name}.first", log(start[z]), {name: z, "time": t}, (name, t))
    else:
        last = oracle[name, t - 1]
        oracle.add(name, log(transition[last, z]), {name: z, f"last.{name}": last, "time": t}, (name, t))
    return z


def add_normal(oracle, x, mean, scale, at, factor="x"):
    """Add the channels of `x` that are present; `mean` and `scale` broadcast to (configurations, channels)."""
    log_p = stats.norm.logpdf(x, mean, scale)
    for channel in np.flatnonzero(~np.isnan(x)):
        oracle.add(factor, log_p[..., channel], {**at, "channel": channel})


def enumerate_hmm(params, x):
    """A hidden Markov model with diagonal Gaussian or categorical emissions, on one sequence."""
    oracle = Enumeration({("z", t): len(params["start"]) for t in range(len(x))}, time=len(x))
    for t in range(len(x)):
        z = add_chain(oracle, "z", params["start"], params["transition"], t)
        if "emission" not in params:
            add_normal(oracle, x[t], params["mean"][z], params["scale"][z], {"z": z, "time": t})
        elif not np.isnan(x[t]):
            oracle.add("x", log(params["emission"][z, int(x[t])]), {"z": z, "x": int(x[t]), "time": t})
    return oracle


def forward(start, transition, log_emission):
    """-log p(x) of a chain by the forward recursion in log space; `log_emission` is (time, states)."""
    log_transition, alpha = log(transition), log(start) + log_emission[0]
    for step in log_emission[1:]:
        alpha = np.logaddexp.reduce(alpha[:, None] + log_transition, axis=0) + step
    return -logsumexp(alpha)


def forward_gaussian(params, x):
    log_emission = np.nansum(stats.norm.logpdf(x[:, None], params["mean"], params["scale"]), axis=-1)
    return forward(params["start"], params["transition"], log_emission)


def log_marginal(x, mean, covariance):
    """The Gaussian log density of the entries of `x` that are present; `mean` and `covariance` may be batches."""
    present = ~np.isnan(x)
    gap, covariance = (x - mean)[..., present], covariance[..., present, :][..., present]
    distance = (gap * np.linalg.solve(covariance, gap[..., None])[..., 0]).sum(-1)
    return -0.5 * (distance + np.linalg.slogdet(covariance)[1] + present.sum() * np.log(2 * np.pi))


def condition(x, mean, covariance):
    """The mean and covariance of a Gaussian vector, given the entries of `x` that are present."""
    present = ~np.isnan(x)
    gain = np.linalg.solve(covariance[np.ix_(present, present)], covariance[present]).T
    return mean + gain @ (x - mean)[present], covariance - gain @ covariance[present]


def linear_gaussian(links, offset, noise):
    """The mean and covariance of v = links @ v + offset + e, where e has covariance `noise`. Takes batches."""
    inverse = np.linalg.inv(np.eye(offset.shape[-1]) - links)
    return (inverse @ offset[..., None])[..., 0], inverse @ noise @ inverse.swapaxes(-1, -2)
