"""One small problem for each shipped model: true parameters, data drawn from them, and a fit.

All data sets of a case have one shape, so that the tests that use it share compiled code.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from checks import covariances, fit, simplex

from fedecomp import models


@dataclass
class Case:
    model: object
    params: dict
    sizes: dict = field(default_factory=dict)
    inputs: tuple = ("x",)
    samples: int = 64
    continuous: bool = True
    exact: bool = True
    source: object = None  # the model that the data is drawn from, if it is not `model`

    @cached_property
    def truth(self):
        return (self.source or self.model).with_params(self.params)

    def draw(self, seed):
        """A dict with an array for each input."""
        drawn = self.truth.sample(self.samples, sizes=self.sizes, random_state=seed)
        return {name: drawn[name] for name in self.inputs}

    @cached_property
    def train(self):
        return self.draw(0)

    @cached_property
    def test(self):
        return self.draw(1)

    @cached_property
    def fitted(self):
        return fit(self.model, self.train, n_init=4, max_iter=200, tol=1e-6)

    def changed(self, X, change):
        """`X` with `change` applied to a float copy of each modelled input."""
        return X | {name: change(np.array(X[name], float)) for name in self.inputs}


class DrivenCase(Case):
    """The input-output HMM, drawn in NumPy along with its inputs."""

    def draw(self, seed):
        rng, p = np.random.default_rng(seed), self.params
        u = rng.normal(size=(self.samples, self.sizes["time"], 1))
        logits, x = np.log(p["start"]), np.zeros((*u.shape[:2], 2))
        for t in range(u.shape[1]):
            z = np.argmax(logits + (t > 0) * u[:, t] @ p["push"].T + rng.gumbel(size=(self.samples, 2)), axis=1)
            x[:, t] = rng.normal(p["slope"][z, :, 0] * u[:, t] + p["offset"][z], p["scale"][z])
            logits = p["logits"][z]
        return {"x": x, "u": u}


rng = np.random.default_rng(0)


def sticky(states):
    return {"start": simplex(rng, states, concentration=9), "transition": 0.7 * np.eye(states) + 0.3 / states}


def scales(*shape):
    return rng.uniform(0.4, 0.8, shape)


def peaked(rows, columns):
    """Rows that each favour their own columns."""
    table = 0.05 + (np.arange(columns) % rows == np.arange(rows)[:, None])
    return table / table.sum(1, keepdims=True)


def rotation(angle):
    return 0.9 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def numbered(chains):
    return {f"{name}{c}": value for c, params in enumerate(chains) for name, value in params.items()}


MEANS = np.array([[-3.0, 0.0], [0.0, 3.0], [3.0, -1.0]])
BLOBS = {"weight": np.array([0.2, 0.3, 0.5]), "mean": MEANS, "scale": scales(3, 2)}
ELLIPSES = {"weight": BLOBS["weight"], "mean": 2 * MEANS, "covariance": covariances(rng, 3, 2)}
STEPS = {"time": 16, "channel": 2}
VIEW = {"loading": rng.normal(size=(3, 2)), "mean": rng.normal(size=3), "scale": scales(3) / 2}
SYSTEM = VIEW | {"first_mean": np.ones(2), "first_noise": np.eye(2)}
TOPICS = {"sizes": {"token": 40, "word": 9}, "inputs": ("word",), "continuous": False, "exact": False}
EDGES = [("cause", "a"), ("cause", "b"), ("cause", "c"), ("a", "c")]

CASES = {
    "gaussian_mixture": Case(models.gaussian_mixture(3), BLOBS, {"channel": 2}, samples=256),
    "gaussian_mixture-full": Case(models.gaussian_mixture(3, "full"), ELLIPSES, {"channel": 2}, samples=256),
    "bayesian_gaussian_mixture": Case(
        models.bayesian_gaussian_mixture(3),
        ELLIPSES,
        {"channel": 2},
        samples=256,
        exact=False,
        source=models.gaussian_mixture(3, "full"),
    ),
    "student_t_mixture": Case(models.student_t_mixture(3), BLOBS, {"channel": 2}, samples=256),
    "latent_class": Case(
        models.latent_class(2),
        {"weight": np.array([0.4, 0.6]), "answers": np.stack([peaked(2, 3)] * 4, axis=1)},
        {"item": 4, "x": 3},
        samples=256,
        continuous=False,
    ),
    "grid_mixture": Case(models.grid_mixture(3), BLOBS, {"row": 3, "column": 4, "channel": 2}),
    "pim": Case(
        models.pim(3),
        {"layout": np.stack([peaked(3, 3)] * 4), "hue": MEANS, "spread": scales(3, 2)}
        | {"shape": np.full((3, 2), 8.0), "rate": np.full((3, 2), 2.0)},
        {"row": 4, "column": 3, "channel": 2},
        exact=False,
    ),
    "plsa": Case(models.plsa(3), {"words": peaked(3, 9)}, source=models.lda(3), **TOPICS),
    "lda": Case(models.lda(3), {"words": peaked(3, 9)}, **TOPICS),
    "gaussian_hmm": Case(models.gaussian_hmm(3), sticky(3) | {"mean": MEANS, "scale": scales(3, 2)}, STEPS),
    "categorical_hmm": Case(
        models.categorical_hmm(2), sticky(2) | {"emission": peaked(2, 4)}, {"time": 16, "x": 4}, continuous=False
    ),
    "mixture_hmm": Case(
        models.mixture_hmm(2, 2),
        sticky(2)
        | {"weight": simplex(rng, 2, 2, concentration=9), "scale": scales(2, 2, 2)}
        | {"mean": np.array([[[-4.0, -1.5], [-4.0, 1.5]], [[3.0, 0.0], [6.0, 0.0]]])},
        STEPS,
    ),
    "autoregressive_hmm": Case(
        models.autoregressive_hmm(2),
        sticky(2)
        | {"first_mean": np.zeros(2), "first_scale": np.ones(2), "offset": MEANS[:2] / 3, "scale": scales(2, 2)}
        | {"dynamics": np.stack([rotation(0.3), rotation(-1.2)])},
        STEPS,
    ),
    "input_output_hmm": DrivenCase(
        models.input_output_hmm(2),
        {"start": np.array([0.4, 0.6]), "logits": 1.5 * np.eye(2), "push": np.array([[1.0], [-1.0]])}
        | {"slope": rng.normal(size=(2, 2, 1)), "offset": MEANS[:2], "scale": scales(2, 2)},
        STEPS,
    ),
    "factorial_hmm": Case(
        models.factorial_hmm(2, 2),
        numbered(sticky(2) | {"mean": np.outer([-1.5, 1.5], axis)} for axis in np.eye(2)) | {"scale": scales(2)},
        STEPS,
        exact=False,
    ),
    "coupled_hmm": Case(
        models.coupled_hmm(2, 2),
        numbered(
            sticky(2) | {"transition": simplex(rng, 2, 2, 2), "mean": MEANS[c : c + 2], "scale": scales(2, 2)}
            for c in range(2)
        ),
        {"time": 16, "channel0": 2, "channel1": 2},
        inputs=("x0", "x1"),
    ),
    "ppca": Case(models.ppca(2), VIEW | {"scale": np.array(0.3)}, {"channel": 3}, samples=256),
    "factor_analyser_mixture": Case(
        models.factor_analyser_mixture(2, 1),
        {"weight": np.array([0.4, 0.6]), "loading": rng.normal(size=(2, 3, 1)), "scale": scales(3)}
        | {"mean": np.array([[-3.0, 0.0, 2.0], [3.0, 2.0, -2.0]])},
        {"channel": 3},
        samples=256,
    ),
    "linear_dynamical_system": Case(
        models.linear_dynamical_system(2),
        SYSTEM | {"dynamics": rotation(0.5), "noise": 0.3 * np.eye(2)},
        {"time": 16, "channel": 3},
    ),
    "switching_dynamical_system": Case(
        models.switching_dynamical_system(2, 2),
        SYSTEM
        | sticky(2)
        | {"dynamics": np.stack([rotation(0.3), rotation(-0.6)]), "drift": MEANS[:2] / 3}
        | {"noise": np.stack([0.1 * np.eye(2)] * 2)},
        {"time": 16, "channel": 3},
        exact=False,
    ),
    "discrete_network": Case(
        models.discrete_network(EDGES, {"cause": 2}),
        {"cause_table": np.array([0.4, 0.6]), "a_table": peaked(2, 3), "b_table": peaked(2, 4)}
        | {"c_table": simplex(rng, 2, 3, 2)},
        {"a": 3, "b": 4, "c": 2},
        inputs=("a", "b", "c"),
        samples=256,
        continuous=False,
    ),
}
CONTINUOUS = [name for name, case in CASES.items() if case.continuous]
BAGS = ["plsa", "lda"]
CODED = [name for name, case in CASES.items() if not case.continuous and name not in BAGS]


def rows(X, indices):
    return {name: values[indices] for name, values in X.items()}
