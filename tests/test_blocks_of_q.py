"""Blocks that cannot be exact are not built, and a factorised Q is right on vectors of latents and among zeros."""

import itertools
import pickle
from contextlib import ExitStack

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_sums_to, fit, simplex
from numpy.testing import assert_allclose
from numpyro.distributions import Bernoulli, Categorical, Normal, constraints
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import fedecomp as fd
from fedecomp import models


@fd.model(data={"x": "copy"}, q=fd.mean_field())
def copies_of_a_switch():
    mean, weight = fd.param("mean", (2,)), fd.param("weight", (2,), constraints.simplex)
    z = fd.latent("z", Categorical(weight).expand([fd.size("copy")]))
    fd.observe("x", Normal(mean[z], 0.5))


@pytest.mark.parametrize("copies", [3, 30])
def test_copies_that_read_one_table_are_a_mixture_each(copies):
    rng = np.random.default_rng(0)
    X = rng.normal(2.0 * (rng.random((900 // copies, copies)) < 0.6), 0.5)
    fitted = fit(copies_of_a_switch(), X, tol=1e-8)
    mean, weight = fitted.params["mean"], fitted.params["weight"]
    assert_allclose(np.sort(mean), [0, 2], atol=0.1)
    exact = -logsumexp(norm.logpdf(X[..., None], mean, 0.5) + np.log(weight), axis=-1).sum(1)
    assert_allclose(fitted.decompose(X).values.sum(1), exact, rtol=1e-10)


MOVES = simplex(np.random.default_rng(0), 2, 2, 2, concentration=0.7)


@fd.model(data={"x": "unit time"})
def driven_chains():
    with fd.plate("time"):
        d = fd.latent("d", Bernoulli(0.3))
    with fd.plate("unit"), fd.plate("time"):
        z = fd.latent("z", Bernoulli(0.5), then=lambda last: Categorical(jnp.asarray(MOVES)[d, last.z]))
        fd.observe("x", Normal(2.0 * z, 1.0))


def evidence_of_driven_chains(x):
    totals = []
    for d in itertools.product((0, 1), repeat=x.shape[1]):
        emission = norm.pdf(x[..., None], [0, 2])
        alpha = 0.5 * emission[:, 0]
        for t in range(1, x.shape[1]):
            alpha = alpha @ MOVES[d[t]] * emission[:, t]
        totals.append(np.log(alpha.sum(1)).sum() + np.log(np.where(d, 0.3, 0.7)).sum())
    return logsumexp(totals)


def test_chains_that_share_a_changing_latent_get_a_valid_q():
    X = np.random.default_rng(0).normal(1, 1.5, (6, 3, 5))
    known = driven_chains().with_params({})
    free_energy, gap = known.free_energy(X), known.free_energy(X) + list(map(evidence_of_driven_chains, X))
    assert (gap > 0).all()
    assert (gap < 2).all()
    assert_sums_to(known.decompose(X), free_energy)
    with pytest.raises(fd.DeclarationError, match=r"'d'.*plate 'time'.*fd.mean_field\(fd.chain\('z'\)\)"):
        driven_chains().with_q(fd.chain("d", "z")).explain(X)


@fd.model(data={"x": "unit time"})
def looking_back(outer):
    with ExitStack() as plates:
        for plate in outer:
            plates.enter_context(fd.plate(plate))
        d = fd.latent("d", Bernoulli(0.3))
    with fd.plate("unit"), fd.plate("time"):
        fd.latent("z", Bernoulli(0.6))
        fd.observe("x", Normal(0.0, 1.0), then=lambda last: Normal(2.0 * (last.z ^ d), 1.0))


@pytest.mark.parametrize("outer", [("time",), ("time", "unit")])
def test_a_step_back_is_not_joined_with_a_latent_of_other_plates(outer):
    X = np.random.default_rng(0).normal(1, 1.5, (6, 1, 4))
    differ = 0.6 * 0.7 + 0.4 * 0.3
    later = np.log((1 - differ) * norm.pdf(X[:, 0, 1:]) + differ * norm.pdf(X[:, 0, 1:], 2))
    exact = -norm.logpdf(X[:, 0, 0]) - later.sum(1)
    known = looking_back(outer).with_params({})
    assert_allclose(known.free_energy(X), exact + 1, atol=1)
    assert_sums_to(known.decompose(X), known.free_energy(X))
    with pytest.raises(fd.DeclarationError, match="different plates"):
        looking_back(outer).with_q(fd.joint("d", "z")).explain(X)


def parity_network(rng, nodes):
    """Each later node is the exclusive or of two earlier ones, which no update of a single variable can mend."""
    parents = {f"n{i}": [f"n{j}" for j in rng.choice(i, 2, replace=False)] if i > 3 else [] for i in range(nodes)}
    tables = {f"{n}_table": np.eye(2)[[[0, 1], [1, 0]]] if p else simplex(rng, 2) for n, p in parents.items()}
    edges = [(parent, node) for node in parents for parent in parents[node]]
    rows = []
    for roots in itertools.product((0, 1), repeat=4):
        row = {f"n{i}": value for i, value in enumerate(roots)}
        for node in list(parents)[4:]:
            row[node] = row[parents[node][0]] ^ row[parents[node][1]]
        rows.append(list(row.values()))
    log_p = sum(np.log(tables[f"n{i}_table"])[np.array(rows)[:, i]] for i in range(4))
    model = models.discrete_network(edges, categories=dict.fromkeys(parents, (0, 1)))
    return model.with_q(fd.mean_field()), tables, np.array(rows, float), log_p


def test_a_factorised_q_starts_inside_the_support():
    rng = np.random.default_rng(1)
    model, tables, rows, log_p = parity_network(rng, 10)
    seen = np.where(rng.random(rows.shape) < 0.6, np.nan, rows)
    agree = ((seen[:, None] == rows) | np.isnan(seen[:, None])).all(-1)
    X = {f"n{i}": column for i, column in enumerate(seen.T)}
    known = model.with_params(tables)
    free_energy = known.free_energy(X)
    assert (free_energy >= -np.log(agree @ np.exp(log_p)) - 1e-9).all()
    best = np.where(agree, log_p, -np.inf).max(1)
    assert (free_energy <= -best * 1.12).all()
    impossible = {name: column[:1] for name, column in zip(X, rows.T, strict=True)}
    with pytest.raises(fd.NumericalError, match="no probability"):
        known.free_energy(impossible | {"n9": 1 - impossible["n9"]})


@fd.model(data={"x": "time"}, q=fd.mean_field())
def cycle():
    move = fd.param("move", (3, 3), constraints.simplex, mask=np.eye(3) + np.roll(np.eye(3), 1, 1))
    mean = fd.param("mean", (3,))
    with fd.plate("time"):
        z = fd.latent("z", Categorical(np.eye(3)[0]), then=lambda last: Categorical(move[last.z]))
        fd.observe("x", Normal(mean[z], 1.0))


def test_a_factorised_chain_with_forbidden_moves_is_fitted():
    rng = np.random.default_rng(0)
    paths = [np.cumsum(np.r_[0, rng.random(n) < 0.4]) % 3 for n in (7, 20, 12, 30)]
    X = [rng.normal(4.0 * path, 1.0) for path in paths]
    fitted = fit(cycle(), X, init={"mean": [1.0, 3.0, 7.0]})
    assert_allclose(fitted.params["mean"], [0, 4, 8], atol=0.6)
    free_energy = fitted.free_energy(X)
    exact = cycle().with_q(fd.chain("z")).with_params(fitted.params).free_energy(X)
    assert_allclose(free_energy, exact + 1, atol=1)
    assert_allclose(fitted.free_energy(X[:1]), free_energy[:1], rtol=1e-10)


@fd.model(data={"x": "copy"})
def many_parents(link):
    z = fd.latent("z", Bernoulli(0.5).expand([30]))
    fd.observe("x", link(z))


@pytest.mark.parametrize(
    ("link", "q", "advice"),
    [
        (lambda z: Normal(1.0 * z, 1.0 + z), fd.mean_field(), "in an fd.plate"),
        (lambda z: Normal(1.0 * z, 1.0), fd.mean_field(fd.joint("z[0]", "z[1]")), r"q=fd.mean_field\(\) needs no"),
    ],
)
def test_a_limit_advises_only_a_q_that_helps(link, q, advice):
    with pytest.raises(fd.LimitError, match=advice):
        many_parents(link).with_q(q).explain(np.zeros((2, 30)))


def test_a_sum_of_many_selections_is_not_split_by_their_joint_states():
    known = many_parents(lambda z: Normal(1.0 * z, 1.0)).with_q(fd.mean_field()).with_params({})
    with pytest.raises(fd.LimitError, match="To split by states, the factor 'x'"):
        known.decompose(np.zeros((2, 30)), {"x": ("z[0]",)})


def test_a_column_cannot_be_changed():
    column = driven_chains().with_params({}).columns()[0]
    for copy in (column, pickle.loads(pickle.dumps(column))):
        assert copy.at == {"d": 0}
        with pytest.raises(TypeError, match="cannot be changed"):
            copy.at["d"] = 1


def test_a_narrow_state_does_not_capture_a_gaussian_chain():
    """The walk rests and jumps in turn. On that path, p(x) is one dense Gaussian."""
    steps, deviations, move = 12, np.array([1e-3, 5.0]), np.array([[0.01, 0.99], [0.99, 0.01]])

    @fd.model(data={"x": "time"}, q=fd.mean_field(fd.chain("z"), fd.chain("h")))
    def walk():
        with fd.plate("time"):
            z = fd.latent(
                "z", Categorical(jnp.array([0.01, 0.99])), then=lambda last: Categorical(jnp.array(move)[last.z])
            )
            h = fd.latent("h", Normal(0.0, 5.0), then=lambda last: Normal(last.h, jnp.array(deviations)[z]))
            fd.observe("x", Normal(h, 0.1))

    rng, path = np.random.default_rng(0), 1 - np.arange(steps) % 2
    X = (deviations[path] * rng.normal(size=(4, steps))).cumsum(1) + 0.1 * rng.normal(size=(4, steps))
    variances = (deviations[path] ** 2).cumsum()
    covariance = np.minimum.outer(variances, variances) + 0.01 * np.eye(steps)
    on_path = -multivariate_normal(cov=covariance).logpdf(X) - steps * np.log(0.99)
    assert_allclose(walk().with_params({}).free_energy(X), on_path, atol=0.1)
