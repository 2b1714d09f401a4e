"""Probability zero, in every form and for every result, against enumeration with SciPy's densities."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as d
import pytest
from checks import GRANULARITIES, assert_sums_to, fit
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.constraints import positive, simplex, unit_interval
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import fedecomp as fd

FORWARD = np.triu(np.ones((3, 3), bool))
ALLOWED = ~np.eye(3, dtype=bool)
LOW = np.array([0.0, 0.3, 0.6])
OBSERVED = ("hits", "wins", "bag", "code", "bit", "place", "events", "extra")


@fd.model(data=dict.fromkeys(("tries", *OBSERVED), "time") | {"bag": "time kind"})
def forbidding():
    """A left-to-right chain, each of whose emissions is impossible in some state."""
    move, taste, odds = fd.param("move", (3, 3)), fd.param("taste", (3, 3)), fd.param("odds", (3,))
    chance, rate = fd.param("chance", (3,), unit_interval), fd.param("rate", (3,), positive)
    liking, busy = fd.param("liking", (3,), simplex), fd.param("busy", ())
    with fd.plate("time"):
        z = fd.latent(
            "z",
            d.Categorical(np.array([0.5, 0.5, 0.0])),
            then=lambda last: d.Categorical(logits=jnp.where(FORWARD, move, -jnp.inf)[last.z]),
        )
        tries, certain = fd.given("tries"), jnp.array([-jnp.inf, 0, jnp.inf])[z]
        fd.observe("hits", d.Binomial(tries + z, chance[z]))
        fd.observe("wins", d.Binomial(tries, logits=odds[z] + jnp.minimum(certain, 0)))
        fd.observe("bag", d.Multinomial(tries, logits=jnp.where(ALLOWED, taste, -jnp.inf)[z]))
        fd.observe("code", d.Categorical(logits=jnp.log(liking * jnp.asarray(ALLOWED)[z])))
        fd.observe("bit", d.Bernoulli(logits=odds[z] + certain))
        fd.observe("place", d.Uniform(jnp.asarray(LOW)[z], jnp.asarray(LOW)[z] + 1))
        fd.observe("events", d.Poisson(rate[z]))
        fd.observe("extra", d.ZeroInflatedDistribution(d.Poisson(jnp.exp(busy) * z), gate=0.3))


RNG = np.random.default_rng(0)
PARAMS = {
    "move": RNG.normal(size=(3, 3)),
    "taste": RNG.normal(size=(3, 3)),
    "odds": np.array([0.3, -2.0, -1.0]),
    "chance": np.array([0.0, 0.3, 1.0]),
    "rate": np.array([0.0, 0.4, 0.7]),
    "liking": np.array([0.2, 0.3, 0.5]),
    "busy": np.array(-0.5),
}


def emissions(p, x, t, z):
    """log p of each of a step's values in the state z; 0 for a missing one."""
    at = {name: values[t] for name, values in x.items()}
    liking = p["liking"] * ALLOWED[z]
    with np.errstate(all="ignore"):
        logs = {
            "hits": stats.binom.logpmf(at["hits"], at["tries"] + z, p["chance"][z]),
            "wins": stats.binom.logpmf(at["wins"], at["tries"], expit(p["odds"][z]) * (z > 0)),
            "bag": stats.multinomial.logpmf(
                np.nan_to_num(at["bag"]), at["tries"], softmax(np.where(ALLOWED[z], p["taste"][z], -np.inf))
            ),
            "code": np.log(liking / liking.sum())[int(np.nan_to_num(at["code"]))],
            "bit": stats.bernoulli.logpmf(at["bit"], [0, expit(p["odds"][1]), 1][z]),
            "place": stats.uniform.logpdf(at["place"], LOW[z]),
            "events": stats.poisson.logpmf(at["events"], p["rate"][z]),
            "extra": np.log(0.3 * (at["extra"] == 0) + 0.7 * stats.poisson.pmf(at["extra"], np.exp(p["busy"]) * z)),
        }
    return [0.0 if np.isnan(at[name]).any() else logs[name] for name in OBSERVED]


def enumerated(p, x):
    """All paths, each one's log p(path, x), and the emissions' terms as (steps, states, emissions)."""
    steps = len(x["tries"])
    paths = np.array(list(itertools.product(range(3), repeat=steps)))
    terms = np.array([[emissions(p, x, t, z) for z in range(3)] for t in range(steps)])
    with np.errstate(divide="ignore"):
        move = np.log(softmax(np.where(FORWARD, p["move"], -np.inf), 1))
        prior = np.log([0.5, 0.5, 0.0])[paths[:, 0]] + move[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, prior + terms.sum(2)[np.arange(steps), paths].sum(1), terms


def energy(p, X):
    return np.array([-logsumexp(enumerated(p, x)[1]) for x in X])


@pytest.fixture(scope="module")
def known():
    return forbidding().with_params(PARAMS)


@pytest.fixture(scope="module")
def X(known):
    """Drawn from the model, with most values then missing, so that states stay uncertain, and of two lengths."""
    rng = np.random.default_rng(1)
    tries = rng.choice([0, 1, 2, 14], (12, 4))
    drawn = known.sample(12, given={"tries": tries}, random_state=0)
    assert_array_equal(drawn["bag"].sum(-1), tries)
    data = {name: drawn[name].astype(float) for name in ("tries", *OBSERVED)}
    for name in OBSERVED:
        data[name][rng.random((12, 4)) < 0.7] = np.nan
    data["place"] = drawn["place"]
    return [{name: values[i, : 3 + i % 2] for name, values in data.items()} for i in range(12)]


def test_free_energy_posterior_and_best_path(known, X):
    assert_allclose(known.free_energy(X), energy(PARAMS, X), rtol=1e-10)
    for x, marginals, best in zip(X, known.posterior(X)["z"], known.most_probable(X)["z"], strict=True):
        paths, log, _ = enumerated(PARAMS, x)
        assert_allclose(marginals, np.einsum("p,pts->ts", softmax(log), np.eye(3)[paths]), atol=1e-12)
        assert_array_equal(best, paths[log.argmax()])


def test_validation_makes_no_difference(X):
    with numpyro.validation_enabled(False):
        assert_allclose(forbidding().with_params(PARAMS).free_energy(X), energy(PARAMS, X), rtol=1e-10)


def test_terms_give_impossible_states_nothing(known, X):
    for granularity in GRANULARITIES:
        assert_sums_to(known.decompose(X, granularity), energy(PARAMS, X))
    terms = known.decompose(X)
    for x, row in zip(X, terms.values, strict=True):
        paths, log, logs = enumerated(PARAMS, x)
        q = np.einsum("p,pts->ts", softmax(log), np.eye(3)[paths])[..., None]
        expected = -(q * np.where(q > 0, logs, 0)).sum(0)
        for i, name in enumerate(OBSERVED):
            found = [
                sum(v for c, v in zip(terms.columns, row, strict=True) if c.factor == name and c.at["z"] == z)
                for z in range(3)
            ]
            assert_allclose(found, expected[:, i], atol=1e-10, err_msg=name)


def test_scores_are_the_gradient(known, X):
    scores = known.scores(X)
    rng = np.random.default_rng(2)
    steps = {name: rng.normal(size=value.shape) for name, value in PARAMS.items()}

    def moved(size):
        p = {name: value + size * steps[name] for name, value in PARAMS.items()}
        scaled = {name: PARAMS[name] * np.exp(size * steps[name]) for name in ("rate", "liking", "chance")}
        return p | scaled | {"chance": scaled["chance"] / (scaled["chance"] + (1 - PARAMS["chance"]))}

    direction = [steps[column.factor][tuple(column.at.values())] for column in scores.columns]
    assert_allclose(scores.values @ direction, (energy(moved(-1e-6), X) - energy(moved(1e-6), X)) / 2e-6, atol=1e-6)


def test_a_fit_moves_every_parameter(X):
    fitted = fit(forbidding(), X, max_iter=4, tol=0)
    further = fit(forbidding(), X, max_iter=4, tol=0, init=PARAMS, smoothing=0)
    assert_allclose(fitted.free_energy(X), energy(fitted.params, X), rtol=1e-9)
    assert fitted.history[-1] < fitted.history[0] - 0.1
    assert further.history[-1] < energy(PARAMS, X).sum() - 1
    assert all(np.abs(further.params[name] - value).max() > 0.01 for name, value in PARAMS.items())
    assert further.params["rate"][0] == 0 and further.params["chance"][0] == 0


@fd.model(data={"bag": "kind"})
def unknown_count():
    count = fd.latent("count", d.Categorical(fd.param("weight", (16,), simplex)))
    fd.observe("hits", d.Binomial(count, fd.param("chance", (), unit_interval)))
    fd.observe("bag", d.Multinomial(count, fd.param("share", (2,), simplex)))


@pytest.mark.parametrize("chance", [0.4, 1.0])
def test_a_latent_count_is_never_below_what_was_counted(chance):
    known = unknown_count().with_params({"weight": np.full(16, 1 / 16), "chance": chance, "share": [0.3, 0.7]})
    hits, bag = np.array([0, 3, 12, 15, np.nan]), np.array([[np.nan] * 2] * 3 + [[5, 10], [1, 11]])
    joint = np.nan_to_num(stats.binom.pmf(hits[:, None], np.arange(16), chance), nan=1) / 16
    joint[3:] *= [[stats.multinomial.pmf(x, n, [0.3, 0.7]) for n in range(16)] for x in bag[3:]]
    assert_allclose(known.free_energy({"hits": hits, "bag": bag}), -np.log(joint.sum(1)), rtol=1e-10)
    assert_allclose(known.posterior({"hits": hits, "bag": bag})["count"], joint / joint.sum(1)[:, None], atol=1e-12)
    with pytest.raises(fd.NumericalError, match=r"sample 2 .*no probability.*'hits'"):
        known.free_energy({"hits": [0, 3, 16, 15, np.nan], "bag": bag})
    with pytest.raises(fd.DataError, match=r"'hits'.*whole number from 0"):
        known.free_energy({"hits": [0, 3, -1, 15, np.nan], "bag": bag})


def test_a_mixture_of_uniforms_learns_its_weights():
    @fd.model()
    def uniforms():
        z = fd.latent("z", d.Categorical(fd.param("weight", (2,), simplex)))
        fd.observe("x", d.Uniform(2.0 * z, 3.0 * z + 1))

    with numpyro.validation_enabled(False):
        fitted = fit(uniforms(), [0.1, 0.5, 0.9, 2.5], smoothing=0)
    assert_allclose(fitted.params["weight"], [0.75, 0.25])


def test_the_start_is_fitted_although_its_seeds_are_impossible():
    """The clusters that seed z know nothing of which code each state forbids."""

    @fd.model()
    def coded():
        z = fd.latent("z", d.Categorical(np.ones(2) / 2))
        fd.observe("x", d.Logistic(fd.param("centre", (2,))[z], 1.0))
        fd.observe("code", d.Categorical(logits=jnp.where(np.arange(3) == z, -jnp.inf, fd.param("taste", (3,)))))

    X = {"x": np.repeat([-10.0, 10.0], 20), "code": np.tile([0, 1] + [2] * 18, 2)}
    assert_allclose(np.sort(coded().fit(X, max_iter=0, random_state=0).params["centre"]), [-10, 10], atol=1)


def test_a_masked_categorical_has_labels_and_a_closed_form():
    @fd.model()
    def asked():
        share = fd.param("share", (fd.size("answer"),), simplex)
        fd.observe("answer", d.Categorical(share).mask(fd.given("asked") > 0))

    X = {"answer": ["no", "yes", "yes", "no", "yes"], "asked": [1, 1, 1, 0, 1]}
    fitted = fit(asked(), X, smoothing=0)
    assert_allclose(fitted.params["share"], [0.25, 0.75])
    assert_allclose(fitted.free_energy(X), -np.log([0.25, 0.75, 0.75, 1, 0.75]))


def test_a_scale_of_zero_is_refused():
    @fd.model()
    def narrow():
        fd.observe("x", d.Normal(0.0, fd.param("scale", (), positive)))

    with pytest.raises(fd.DeclarationError, match="outside its constraint"):
        narrow().with_params({"scale": 0.0})


@pytest.mark.parametrize(
    ("distribution", "argument"),
    [
        (lambda m: d.Normal(m, 0.0), "scale"),
        (lambda m: d.Normal(m, -1.0).mask(True), "scale"),
        (lambda m: d.TruncatedNormal(m, -1.0, low=0.0), "scale"),
        (lambda m: d.ZeroInflatedDistribution(d.Categorical(np.array([0.5, 0.6])), gate_logits=m), "probs"),
        (lambda m: d.Categorical(fd.param("share", (2,), simplex, init=[0.2, 0.8])[np.array([0, 0])]), "probs"),
    ],
)
def test_an_invalid_argument_is_refused(distribution, argument):
    @fd.model()
    def invalid():
        fd.observe("x", distribution(fd.param("m", (), init=0.0)))

    with pytest.raises(fd.DeclarationError, match=f"The {argument} of 'x'"):
        invalid().with_params({}).free_energy([0, 1])


def test_constants_may_have_probability_zero():
    @fd.model()
    def constant():
        fd.observe("code", d.Categorical(logits=np.array([0.0, -np.inf, 0.0])))
        fd.observe("count", d.ZeroInflatedPoisson(0.5, 0.0))

    assert_allclose(constant().with_params({}).free_energy({"code": [0, 2], "count": [0, 0]}), np.log(2))
