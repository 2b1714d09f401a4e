"""The judge against closed forms and peers."""

import numpy as np
import pytest
from checks import covariances, simplex
from hmmlearn.hmm import GaussianHMM
from judge import Judge
from judged_joint import Gaussian, Q, Site, Table
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Gamma, MultivariateNormal, Normal, Poisson, constraints
from scipy import stats
from scipy.special import logsumexp

import fedecomp as fd


@fd.model(data={"x": "time channel"})
def hmm():
    first = fd.param("first", (3,), constraints.simplex)
    move = fd.param("move", (3, 3), constraints.simplex)
    mean = fd.param("mean", (3, fd.size("channel")))
    covariance = fd.param("covariance", (3, 2, 2), constraints.positive_definite)
    with fd.plate("time"):
        z = fd.latent("z", Categorical(first), then=lambda last: Categorical(move[last.z]))
        fd.observe("x", MultivariateNormal(mean[z], covariance[z]))


@fd.model(data={"x": "time"})
def walk():
    with fd.plate("time"):
        level = fd.latent("level", Normal(1.0, 2.0), then=lambda last: Normal(last.level, 0.5))
        fd.observe("x", Normal(level, 0.3))


@fd.model(data={"x": "row column", "a": "row", "exposure": "column"})
def crossed():
    rate = fd.param("rate", (2, 2), constraints.positive, prior=Normal(1.0, 3.0))
    with fd.plate("row"):
        a = fd.observe("a", Categorical(np.array([0.3, 0.7])))
    with fd.plate("column"):
        b = fd.latent("b", Categorical(np.array([0.6, 0.4])))
        exposure = fd.given("exposure")
    with fd.plate("row"), fd.plate("column"):
        fd.observe("x", Poisson(exposure * rate[a, b]))


def hmm_params(rng):
    move = np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.2, 0.2, 0.6]])
    return {
        "first": simplex(rng, 3),
        "move": move,
        "mean": rng.normal(size=(3, 2)),
        "covariance": covariances(rng, 3, 2),
    }


def walk_covariance(steps):
    return 4 + 0.25 * np.minimum.outer(np.arange(steps), np.arange(steps))


def test_a_chain_with_zeros_agrees_with_hmmlearn():
    rng = np.random.default_rng(0)
    params, X = hmm_params(rng), [{"x": rng.normal(size=(n, 2))} for n in (5, 1, 3)]
    peer = GaussianHMM(3, "full")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = params.values()
    assert_allclose(Judge(hmm(), X).evidence(params), [-peer.score(x["x"]) for x in X], rtol=1e-12)


def test_a_partly_missing_vector_gives_its_marginal_and_an_empty_sample_nothing():
    params = hmm_params(np.random.default_rng(1))
    X = [{"x": np.array([[np.nan, 0.4], [np.nan, np.nan]])}, {"x": np.zeros((0, 2))}]
    densities = stats.norm.pdf(0.4, params["mean"][:, 1], np.sqrt(params["covariance"][:, 1, 1]))
    assert_allclose(Judge(hmm(), X).evidence(params), [-np.log(params["first"] @ densities), 0], atol=1e-12)


def test_a_gaussian_chain_with_a_gap_agrees_with_scipy():
    x = np.array([0.5, np.nan, 1.5, 0.2])
    seen = ~np.isnan(x)
    covariance = (walk_covariance(4) + 0.09 * np.eye(4))[np.ix_(seen, seen)]
    expected = -stats.multivariate_normal.logpdf(x[seen], np.ones(3), covariance)
    assert_allclose(Judge(walk(), [{"x": x}]).evidence({}), [expected], rtol=1e-12)


def test_crossed_plates_with_a_missing_parent_agree_with_a_sum_by_hand():
    rate, exposure, x = np.array([[0.5, 2.0], [3.0, 1.0]]), np.array([1.0, 2.5, 0.5]), np.array([[1, 4, 0], [2, 0, 3]])
    summands = [
        np.log(0.7 * [0.3, 0.7][a] * np.array([0.6, 0.4])[list(b)].prod())
        + stats.poisson.logpmf(x, exposure * rate[np.ix_([1, a], b)]).sum()
        for a in range(2)
        for b in np.ndindex(2, 2, 2)
    ]
    judge = Judge(crossed(), [{"a": np.array([1, np.nan]), "x": x, "exposure": exposure}])
    assert_allclose(judge.evidence({"rate": rate}), [-logsumexp(summands)], rtol=1e-12)
    assert_allclose(judge.log_prior({"rate": rate}), stats.norm.logpdf(rate, 1, 3).sum(), rtol=1e-12)


def test_the_free_energy_of_a_discrete_q_is_its_divergence_less_the_log_likelihood():
    rng = np.random.default_rng(2)
    params, x = hmm_params(rng) | {"move": simplex(rng, 3, 3)}, rng.normal(size=(2, 2))
    pairs = zip(params["mean"], params["covariance"], strict=True)
    emissions = np.array([stats.multivariate_normal.pdf(x, *pair) for pair in pairs]).T
    p = (params["first"] * emissions[0])[:, None] * params["move"] * emissions[1]
    pair, (first, second) = simplex(rng, 9).reshape(3, 3), (Site("z", (t,)) for t in range(2))
    q = Q([Table([first], [], pair.sum(1)), Table([second], [first], pair)], [], {})
    found = Judge(hmm(), [{"x": x}]).joint(params, {"x": x}).free_energy(q)
    assert_allclose(found, stats.entropy(pair.ravel(), p.ravel()) - np.log(p.sum()), rtol=1e-12)


def test_the_free_energy_of_a_gaussian_q_is_its_divergence_less_the_log_likelihood():
    rng = np.random.default_rng(3)
    x, mean, covariance, prior = rng.normal(size=2), rng.normal(size=2), covariances(rng, 2), walk_covariance(2)
    precision = np.linalg.inv(prior) + np.eye(2) / 0.09
    error = mean - 1 - np.linalg.solve(precision, (x - 1) / 0.09)
    divergence = np.trace(precision @ covariance) + error @ precision @ error - 2
    divergence = (divergence - np.linalg.slogdet(precision @ covariance)[1]) / 2
    first, second = (Site("level", (t,)) for t in range(2))
    parts = [Gaussian([first], [], [], mean[:1], covariance[:1, :1]), Gaussian([second], [first], [], mean, covariance)]
    found = Judge(walk(), [{"x": x}]).joint({}, {"x": x}).free_energy(Q([], parts, {}))
    assert_allclose(found, divergence - stats.multivariate_normal.logpdf(x, [1, 1], prior + 0.09 * np.eye(2)))


def test_a_point_estimate_gives_the_joint_density_there():
    sample, points = {"x": np.array([0.5])}, {Site("level", (0,)): 0.8}
    found = Judge(walk(), [sample]).joint({}, sample, points).free_energy(Q([], [], points))
    assert_allclose(found, -stats.norm.logpdf(0.8, 1, 2) - stats.norm.logpdf(0.5, 0.8, 0.3), rtol=1e-12)


@pytest.mark.parametrize("family", [Normal, Gamma])
def test_a_latent_that_is_not_gaussian_is_refused(family):
    @fd.model
    def squared():
        fd.observe("x", Normal(fd.latent("u", family(2.0, 1.0)) ** 2, 1.0))

    with pytest.raises(NotImplementedError, match="Gaussian"):
        Judge(squared(), [{"x": 1.0}]).evidence({})
