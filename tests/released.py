"""What users saved with a release: files, checkpoints and pickles, each with the results that it gave then.

`write(folder)` makes them with whichever fedecomp is imported. `tests/files/0.1.0` came from commit 5d13f05, by
`python -c "import released; released.write('files/0.1.0')"`. Never write a release's folder again: add one beside it.
The pickles name the models of this module, so those must keep their names and bodies.
"""

import lzma
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import Bernoulli, Binomial, Categorical, Normal, Poisson
from numpyro.distributions.constraints import positive, simplex, unit_interval
from sklearn.linear_model import LogisticRegression

import fedecomp as fd
from fedecomp import models

# The legacy generator's streams are the same in every version of NumPy.
rng = np.random.RandomState(0)


def points(samples, channels):
    return rng.normal(size=(samples, channels)) + 3.0 * (np.arange(samples) % 2)[:, None]


def series(lengths, channels):
    return [points(length, channels)[np.argsort(np.arange(length) % 2, kind="stable")] for length in lengths]


def with_gaps(values, share=0.15):
    return np.where(rng.uniform(size=values.shape) < share, np.nan, values)


POINTS, GAPPY = points(24, 3), with_gaps(points(24, 3))
TABLE = pd.DataFrame(POINTS, columns=["length", "width", "depth"])
SERIES, RAGGED = np.array(series([6] * 8, 2)), series([3, 9, 5, 12, 7, 4], 2)
IMAGES = np.array(series([6] * 8, 2)).reshape(8, 2, 3, 2)
COUNTS = rng.poisson(2.0, size=(12, 7))
WORDS = ["abba", "cab", "abcabc", "bb", "acca", "ccb", "aab", "cbcb"]
CODES = rng.choice([0, 1, 2, 4], size=(8, 6))
LIKERT = rng.randint(1, 6, size=(24, 3))
SURVEY = pd.DataFrame(
    {
        "region": rng.choice(["north", "north ", "South", "south"], 24),
        "level": pd.Categorical(rng.choice(["low", "mid", "high", None], 24), ["low", "mid", "high"]),
        "year": rng.randint(3, 6, 24),
        "day": pd.to_datetime(rng.choice(["2020-01-01", "2020-01-02"], 24)),
        "owner": rng.uniform(size=24) < 0.5,
    }
)
EDGES = [("cause", "region"), ("cause", "level"), ("level", "year"), ("cause", "day"), ("cause", "owner")]
DRIVEN = {"x": SERIES, "u": rng.normal(size=(8, 6, 1))}
TEAMS = np.array(["ants", "bees", "cats"])
MATCHES = {"a": TEAMS[np.arange(24) % 3], "b": TEAMS[(np.arange(24) + 1) % 3], "won": rng.randint(2, size=24)}
DOSES = {"dose": rng.uniform(1, 2, 24), "site": rng.randint(3, size=24), "y": POINTS[:, 0]}
DOSES |= {"events": rng.poisson(3, 24), "hits": rng.binomial(5, 0.4, 24)}
MANY_COUNTS = rng.poisson(2.0, size=(300, 5))
UNEQUAL_SERIES = series([3] * 100 + [900] + [2] * 100, 1)
CLASSES = np.array(["low", "high"])[np.arange(24) % 2]
UNEVEN = np.where(np.arange(24) % 4 == 0, 7, 3)


@fd.model
def matches():
    skill = fd.param("skill", (fd.size("a"),))
    fd.observe("won", Bernoulli(logits=skill[fd.given("a")] - skill[fd.given("b")]))


@fd.model
def doses(parts):
    """Arguments of several kinds: affine, a power, a table of constants, and one that is none of these."""
    z = fd.latent("z", Categorical(fd.param("weight", (parts,), simplex)))
    dose, site = fd.given("dose"), fd.given("site")
    mean = fd.param("slope", (parts,))[z] * dose + fd.param("offset", (fd.size("site"),))[site]
    fd.observe("y", Normal(mean, jnp.sqrt(fd.param("variance", (), positive))))
    fd.observe("events", Poisson(fd.param("rate", (parts,), positive)[z] * jnp.linspace(1.0, 2.0, parts)[z]))
    fd.observe("hits", Binomial(5, fd.param("chance", (parts,), unit_interval)[z]))


@fd.model(data={"x": "unit time"})
def driven_units():
    """The release chose a block for `d` and `z` that is not exact, so its results for this model were wrong."""
    start, move = fd.param("start", (2,), simplex), fd.param("move", (2, 2, 2), simplex)
    mean = fd.param("mean", (2,))
    with fd.plate("time"):
        d = fd.latent("d", Categorical(start))
    with fd.plate("unit"), fd.plate("time"):
        z = fd.latent("z", Categorical(start), then=lambda last: Categorical(move[d, last.z]))
        fd.observe("x", Normal(mean[z], 1.0))


class Fit(NamedTuple):
    """A fit of three steps. With `goes_on`, its next `partial_fit` is among the results."""

    model: fd.Model
    X: Any
    options: tuple = ()
    goes_on: bool = False

    def make(self, **changes):
        return self.model.fit(self.X, **{"max_iter": 3, "tol": 0, "random_state": 0, **dict(self.options), **changes})


FITS = {
    "autoregressive_hmm": Fit(models.autoregressive_hmm(2), SERIES),
    "bayesian_gaussian_mixture": Fit(models.bayesian_gaussian_mixture(2), POINTS),
    "categorical_hmm": Fit(models.categorical_hmm(2), WORDS, goes_on=True),
    "categorical_hmm-codes": Fit(models.categorical_hmm(2), CODES, (("dtype", "float32"),)),
    "coupled_hmm": Fit(models.coupled_hmm(2, 2), {"x0": SERIES, "x1": SERIES[::-1, :, :1]}),
    "discrete_network": Fit(models.discrete_network(EDGES, {"cause": 2}), SURVEY),
    "doses": Fit(doses(2), DOSES),
    "factor_analyser_mixture": Fit(models.factor_analyser_mixture(2, 1), POINTS),
    "factorial_hmm": Fit(models.factorial_hmm(2, 2), UNEQUAL_SERIES),
    "gaussian_hmm": Fit(models.gaussian_hmm(2), [with_gaps(x) for x in RAGGED]),
    "gaussian_mixture": Fit(models.gaussian_mixture(2), TABLE, goes_on=True),
    "gaussian_mixture-gaps": Fit(models.gaussian_mixture(2, "full"), GAPPY, goes_on=True),
    "grid_mixture": Fit(models.grid_mixture(2), IMAGES),
    "input_output_hmm": Fit(models.input_output_hmm(2), DRIVEN),
    "latent_class": Fit(models.latent_class(2), LIKERT, goes_on=True),
    "lda": Fit(models.lda(2), MANY_COUNTS),
    "linear_dynamical_system": Fit(models.linear_dynamical_system(2), SERIES),
    "matches": Fit(matches(), MATCHES),
    "mixture_hmm": Fit(models.mixture_hmm(2, 2), SERIES),
    "pim": Fit(models.pim(2), IMAGES),
    "plsa": Fit(models.plsa(2), COUNTS),
    "ppca": Fit(models.ppca(1), POINTS),
    "student_t_mixture": Fit(models.student_t_mixture(2), POINTS),
    "switching_dynamical_system": Fit(models.switching_dynamical_system(2, 1), SERIES),
}
# These are also stored as checkpoints, from which they go on to six steps.
CHECKPOINTS = [
    "bayesian_gaussian_mixture",
    "categorical_hmm",
    "factorial_hmm",
    "gaussian_mixture-gaps",
    "latent_class",
    "lda",
]
PICKLED_FITS = ["categorical_hmm", "gaussian_mixture", "gaussian_mixture-gaps", "doses"]

CHAIN = {"start": [0.6, 0.4], "transition": [[0.8, 0.2], [0.3, 0.7]], "emission": [[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]}
BLOBS = {"weight": [0.5, 0.5], "mean": [[0.0] * 3, [3.0] * 3], "scale": np.ones((2, 3))}
KNOWN = {
    "words": (models.categorical_hmm(2), CHAIN, WORDS),
    "points": (models.gaussian_mixture(2), BLOBS, TABLE),
}


class Estimator(NamedTuple):
    build: Callable[[], Any]
    X: Any
    y: Any


MIXTURE, QUICK = models.gaussian_mixture(2), {"max_iter": 3, "tol": 0, "random_state": 0}
ESTIMATORS = {
    "generative": Estimator(lambda: fd.GenerativeClassifier(MIXTURE, **QUICK), TABLE, UNEVEN),
    "features": Estimator(lambda: fd.FreeEnergyFeatures(MIXTURE, power=0.5, **QUICK), TABLE, CLASSES),
    "features-gaps": Estimator(
        lambda: fd.FreeEnergyFeatures(models.gaussian_hmm(2), per_class=False, **QUICK), FITS["gaussian_hmm"].X, None
    ),
    "classifier": Estimator(lambda: fd.FreeEnergyClassifier(MIXTURE, **QUICK), TABLE, CLASSES),
    "classifier-logistic": Estimator(
        lambda: fd.FreeEnergyClassifier(models.categorical_hmm(2), LogisticRegression(), **QUICK), WORDS, CLASSES[:8]
    ),
    "fisher": Estimator(lambda: fd.FisherFeatures(MIXTURE, **QUICK), TABLE, None),
    "top": Estimator(lambda: fd.TOPFeatures(MIXTURE, **QUICK), TABLE, UNEVEN),
    "ridge": Estimator(lambda: fd.StackedRidgeClassifier(random_state=0), POINTS, CLASSES),
}


def learned(fitted):
    return {"history": fitted.history} | {f"params.{name}": value for name, value in fitted.params.items()}


def fit_results(fitted, X, goes_on=False):
    terms = fitted.decompose(X)
    results = learned(fitted) | {"free_energy": fitted.free_energy(X), "terms": terms.values[:12]}
    results["columns"] = np.array([str(column) for column in terms.columns])
    if goes_on:
        results |= {f"next.{name}": value for name, value in learned(fitted.partial_fit(X)).items()}
    return results


def estimator_results(estimator, X):
    methods = [name for name in ("predict", "predict_proba", "transform") if hasattr(estimator, name)]
    results = {name: getattr(estimator, name)(X) for name in methods}
    if hasattr(estimator, "transform"):
        results["names"] = estimator.get_feature_names_out().astype(str)
    return results


def write_invalid_q(folder):
    driven_units().fit(SERIES.swapaxes(1, 2), max_iter=0, random_state=0).save(Path(folder) / "invalid-q.fedecomp")


def write(folder):
    folder, results = Path(folder), {}
    folder.mkdir()
    warnings.simplefilter("error")
    for name, case in FITS.items():
        fitted = case.make()
        fitted.save(folder / f"{name}.fedecomp")
        results[name] = fit_results(fitted, case.X, case.goes_on)
        if name in PICKLED_FITS:
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(fitted))
        if name in CHECKPOINTS:
            path = folder / f"{name}.checkpoint"
            case.make(checkpoint=path)
            path.with_suffix(".checkpoint.xz").write_bytes(lzma.compress(path.read_bytes()))  # Q is mostly padding.
            path.unlink()
            results[f"resumed-{name}"] = learned(case.make(max_iter=6))
    for name, (model, params, X) in KNOWN.items():
        known = model.with_params(params, infer_sweeps=50)
        results[f"known-{name}"] = fit_results(known, X)
        known.save(folder / f"known-{name}.fedecomp")
        (folder / f"known-{name}.pickle").write_bytes(pickle.dumps(known))
    for name, case in ESTIMATORS.items():
        estimator = case.build().fit(case.X, case.y)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        results[name] = estimator_results(estimator, case.X)
        if name == "generative":
            estimator.save(folder / "classes.fedecomp")
            results["classes"] = {
                str(label): fitted.free_energy(case.X)
                for label, fitted in zip(estimator.classes_, estimator.models_, strict=True)
            }
    write_invalid_q(folder)
    flat = {f"{name}/{key}": value for name, found in results.items() for key, value in found.items()}
    np.savez_compressed(folder / "results.npz", allow_pickle=False, **flat)
