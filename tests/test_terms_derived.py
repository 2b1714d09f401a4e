"""Terms of pLSA, LDA and PIM, against derivations by hand.

Each test takes Q from `posterior`, derives every term from it, and checks that it is a fixed point of the textbook
updates.
"""

import numpy as np
import pytest
from checks import GRANULARITIES, assert_terms, fit, simplex, splits
from fedecomp.models import lda, pim, plsa
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, constraints
from oracles import Tables
from scipy import sparse, stats
from scipy.special import digamma, gammaln, softmax, xlogy

import fedecomp as fd

rng = np.random.default_rng(0)
WORDS = simplex(rng, 3, 7, concentration=0.5) * 0.95 + 0.05 / 7
COUNTS = np.array([rng.multinomial(length, simplex(rng, 3) @ WORDS) for length in (40, 9, 25, 60, 31)])


def token_tables(counts, log_mix, q):
    """The terms of the tokens, from E[log mix] and Q(topic) as (words, topics)."""
    q = q.T
    assert_allclose(counts * q, counts * softmax(log_mix[:, None] + np.log(WORDS), axis=0), atol=0.02)
    return {
        ("entropy", "topic"): ("topic word", counts * xlogy(q, q)),
        ("cross_entropy", "topic"): ("topic word", -counts * q * log_mix[:, None]),
        ("cross_entropy", "word"): ("topic word", -counts * q * np.log(WORDS)),
    }


def best_mix(counts):
    mix = np.full(3, 1 / 3)
    for _ in range(3000):
        mix = mix * (WORDS @ (counts / (mix @ WORDS))) / counts.sum()
    return mix


def test_plsa_terms():
    fitted = plsa(3).with_params({"words": WORDS})
    q = fitted.posterior(COUNTS)
    oracles = [Tables(token_tables(*row)) for row in zip(COUNTS, np.log(q["mix"]), q["topic"], strict=True)]
    for granularity in GRANULARITIES[2:]:
        assert_terms(fitted.decompose(COUNTS, granularity), oracles)
    terms = fitted.decompose(sparse.csr_array(COUNTS), "configuration")
    assert_terms(terms, oracles)
    assert splits(terms)["cross_entropy", "word"] == {"topic", "word"}
    optimum = [-counts @ np.log(best_mix(counts) @ WORDS) for counts in COUNTS]
    assert_allclose(terms.values.sum(1), optimum, rtol=1e-4)


def test_plsa_steps_are_hofmanns():
    fitted = fit(plsa(3), COUNTS, smoothing=0, max_iter=2000, tol=1e-12)
    words, mixes = fitted.params["words"], fitted.posterior(COUNTS)["mix"]
    expected = words * (mixes.T @ (COUNTS / np.maximum(mixes @ words, 1e-300)))
    assert_allclose(words, expected / expected.sum(1, keepdims=True), atol=5e-3)


def test_lda_terms():
    prior = 0.7
    fitted = lda(3, prior).with_params({"words": WORDS})
    posterior = fitted.posterior(COUNTS, distributions=True)
    gammas, topics = np.asarray(posterior["mix"].concentration), np.asarray(posterior["topic"].probs)
    oracles = []
    for counts, gamma, q in zip(COUNTS, gammas, topics, strict=True):
        log_mix = digamma(gamma) - digamma(gamma.sum())
        tables = token_tables(counts, log_mix, q)
        assert_allclose(gamma, prior + counts @ q, atol=0.05)
        log_prior = gammaln(3 * prior) - 3 * gammaln(prior) + (prior - 1) * log_mix.sum()
        tables["entropy", "mix"] = ("", np.array(-stats.dirichlet(gamma).entropy()))
        tables["cross_entropy", "mix"] = ("", np.array(-log_prior))
        oracles.append(Tables(tables))
    for granularity in GRANULARITIES[3:]:
        assert_terms(fitted.decompose(COUNTS, granularity), oracles)
    assert_allclose(fitted.posterior(COUNTS)["mix"], gammas / gammas.sum(1, keepdims=True))


@fd.model(data={"word": fd.counts("region token")})
def regional_topics():
    words = fd.param("words", (3, fd.size("word")), constraints.simplex)
    mix = fd.param("mix", (fd.size("region"), 3), constraints.simplex)
    with fd.plate("region") as region, fd.plate("token"):
        topic = fd.latent("topic", Categorical(mix[region]))
        fd.observe("word", Categorical(words[topic]))


def test_counts_with_regions():
    rng = np.random.default_rng(1)
    X, mix = rng.poisson(2, size=(5, 4, 7)), simplex(rng, 4, 3)
    oracles = []
    for sample in X:
        q = softmax(np.log(mix[:, None] * WORDS.T), axis=-1)
        regions = [token_tables(*region) for region in zip(sample, np.log(mix), q, strict=True)]
        stacked = {key: ("region topic word", np.array([tables[key][1] for tables in regions])) for key in regions[0]}
        oracles.append(Tables(stacked))
    fitted = regional_topics().with_params({"words": WORDS, "mix": mix})
    terms = fitted.decompose(X, "configuration", keep={"region": 2})
    assert_terms(terms, oracles, {"region": 2})
    assert splits(terms)["cross_entropy", "word"] == {"region", "topic", "word"}
    assert_allclose(terms.values.sum(1), -(X * np.log(mix @ WORDS)).sum((1, 2)), rtol=1e-10)


PIM = {
    "layout": simplex(rng, 4, 5, 3),
    "hue": np.array([[-2.0, 0.0], [0.0, 2.0], [2.0, -1.0]]),
    "spread": rng.uniform(0.3, 0.6, (3, 2)),
    "shape": rng.uniform(4, 6, (3, 2)),
    "rate": rng.uniform(2, 3, (3, 2)),
}
IMAGES = PIM["hue"][rng.integers(3, size=(4, 4, 5))] + rng.normal(0, 0.7, (4, 4, 5, 2))


def pim_tables(x, q, colour, variance, precision, log_precision):
    """Eq. 9-12 for one image, from Q(s) and the moments of its palette."""
    square = (x[:, :, None] - colour) ** 2 + variance
    misfit = 0.5 * (precision * square - log_precision + np.log(2 * np.pi))
    shape, rate = PIM["shape"], PIM["rate"]
    colour_prior = stats.norm.logpdf(colour, PIM["hue"], PIM["spread"]) - 0.5 * variance / PIM["spread"] ** 2
    precision_prior = shape * np.log(rate) - gammaln(shape) + (shape - 1) * log_precision - rate * precision
    assert_allclose(q, softmax(np.log(PIM["layout"]) - misfit.sum(-1), axis=-1), atol=5e-3)
    weight, total = q.sum((0, 1))[:, None], np.einsum("ijs,ijc->sc", q, x)
    best = (PIM["hue"] / PIM["spread"] ** 2 + precision * total) / (PIM["spread"] ** -2 + precision * weight)
    assert_allclose(colour, best, atol=5e-3)
    return {
        ("entropy", "s"): ("row column s", xlogy(q, q)),
        ("cross_entropy", "x"): ("row column s channel", q[..., None] * misfit),
        ("cross_entropy", "s"): ("row column s", -q * np.log(PIM["layout"])),
        ("cross_entropy", "colour"): ("s colour.1", -colour_prior),
        ("cross_entropy", "precision"): ("s precision.1", -precision_prior),
    }


@pytest.fixture(scope="module")
def pim_and_oracles():
    fitted = pim(3).with_params(PIM)
    q = fitted.posterior(IMAGES, distributions=True)
    parts = (q["s"].probs, q["colour"].loc, q["colour"].scale, q["precision"].concentration, q["precision"].rate)
    oracles = []
    for x, s, colour, spread, shape, rate in zip(IMAGES, *map(np.asarray, parts), strict=True):
        tables = pim_tables(x, s, colour, spread**2, shape / rate, digamma(shape) - np.log(rate))
        assert_allclose(shape, PIM["shape"] + s.sum((0, 1))[:, None] / 2, atol=0.02)
        tables["entropy", "colour"] = ("s colour.1", -stats.norm.entropy(colour, spread))
        tables["entropy", "precision"] = ("s precision.1", -stats.gamma.entropy(shape, scale=1 / rate))
        oracles.append(Tables(tables))
    return fitted, oracles


def test_pim_terms_are_split_by_part(pim_and_oracles):
    fitted, oracles = pim_and_oracles
    terms = fitted.decompose(IMAGES, "state")
    assert_terms(terms, oracles)
    assert all(split == {"s"} for split in splits(terms).values())
    palette = ("colour", "precision")
    paper = terms.group(lambda c: ("palette" if c.factor in palette else (c.kind, c.factor), c.at["s"]))
    assert len(paper.columns) == 4 * 3


@pytest.mark.parametrize("keep", [("row", "column"), {"row": 3, "column": 2}])
def test_pim_maps(pim_and_oracles, keep):
    fitted, oracles = pim_and_oracles
    terms = fitted.decompose(IMAGES, "state", keep=keep)
    assert_terms(terms, oracles, keep if isinstance(keep, dict) else None)
    assert splits(terms)["cross_entropy", "s"] == {"s", "row", "column"}
    assert splits(terms)["cross_entropy", "colour"] == {"s"}


def test_a_point_palette_gives_the_papers_terms():
    model = pim(3).with_q(fd.mean_field(fd.point("colour", "precision")))
    fitted = model.with_params(PIM)
    q = fitted.posterior(IMAGES)
    oracles = [
        Tables(pim_tables(x, s, colour, 0.0, precision, np.log(precision)))
        for x, s, colour, precision in zip(IMAGES, q["s"], q["colour"], q["precision"], strict=True)
    ]
    terms = fitted.decompose(IMAGES, "state")
    assert_terms(terms, oracles)
    assert set(splits(terms)) == set(oracles[0].tables)


def test_the_prior_of_a_point_does_not_collapse():
    model = pim(3).with_q(fd.mean_field(fd.point("colour", "precision")))
    fitted = fit(model, IMAGES, max_iter=500, tol=0)
    assert fitted.params["spread"].min() > 1e-3
    assert fitted.params["shape"].max() < 1e6
