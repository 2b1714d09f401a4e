"""Affine Gaussian links, against the dense Gaussian and least squares."""

import numpy as np
import pytest
from checks import assert_same_params, assert_terms, covariances, fit, simplex
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, MultivariateNormal, Normal, constraints
from oracles import Tables, condition, forward, linear_gaussian, log_marginal
from scipy import linalg, stats
from scipy.special import logsumexp, softmax

import fedecomp as fd
from fedecomp import models

rng = np.random.default_rng(0)
SYSTEM = {
    "first_mean": rng.normal(size=2),
    "first_noise": covariances(rng, 2),
    "dynamics": np.array([[0.8, 0.3], [-0.4, 0.6]]),
    "noise": covariances(rng, 2),
    "loading": rng.normal(size=(3, 2)),
    "mean": rng.normal(size=3),
    "scale": rng.uniform(0.5, 1, 3),
}
SEQUENCES = [rng.normal(size=(length, 3)) for length in (6, 1, 4, 7)]
GAPPY = [x.copy() for x in SEQUENCES]
GAPPY[0][2] = GAPPY[2][0, 1] = GAPPY[3][-2] = np.nan


def dense_system(x, params=SYSTEM):
    """The vector (h_0 ... h_T, x_0 ... x_T) with NaN for h, and its mean and covariance."""
    steps, hidden = len(x), 2 * len(x)
    links = np.zeros((5 * steps, 5 * steps))
    links[:hidden, :hidden] = np.kron(np.eye(steps, k=-1), params["dynamics"])
    links[hidden:, :hidden] = np.kron(np.eye(steps), params["loading"])
    offset = np.concatenate([params["first_mean"], np.zeros(hidden - 2), np.tile(params["mean"], steps)])
    noises = [params["first_noise"], *[params["noise"]] * (steps - 1), *[np.diag(params["scale"] ** 2)] * steps]
    return np.append(np.full(hidden, np.nan), x), *linear_gaussian(links, offset, linalg.block_diag(*noises))


def expected_misfit(picker, offset, noise, mean, covariance):
    """-E log N(picker @ h; offset, noise) for a Gaussian h."""
    spread = np.trace(np.linalg.solve(noise, picker @ covariance @ picker.T))
    return -log_marginal(picker @ mean, offset, noise) + 0.5 * spread


def system_tables(x):
    mean, covariance = condition(*dense_system(x))
    pickers = np.eye(len(mean))[: 2 * len(x)].reshape(len(x), 2, -1)
    prefixes = [stats.multivariate_normal(cov=covariance[: 2 * t, : 2 * t]).entropy() for t in range(1, len(x) + 1)]
    moves, views = np.zeros(len(x)), np.zeros(x.shape)
    for t in range(1, len(x)):
        picker = pickers[t] - SYSTEM["dynamics"] @ pickers[t - 1]
        moves[t] = expected_misfit(picker, np.zeros(2), SYSTEM["noise"], mean, covariance)
    for t, c in np.argwhere(~np.isnan(x)):
        picker, noise = SYSTEM["loading"][[c]] @ pickers[t], SYSTEM["scale"][c] ** 2 * np.eye(1)
        views[t, c] = expected_misfit(picker, x[t, [c]] - SYSTEM["mean"][c], noise, mean, covariance)
    at_start = np.eye(len(x))[0]
    first = expected_misfit(pickers[0], SYSTEM["first_mean"], SYSTEM["first_noise"], mean, covariance)
    return {
        ("entropy", "h.first"): ("time", -prefixes[0] * at_start),
        ("entropy", "h"): ("time", -np.diff(prefixes, prepend=prefixes[0])),
        ("cross_entropy", "h.first"): ("time", first * at_start),
        ("cross_entropy", "h"): ("time", moves),
        ("cross_entropy", "x"): ("time channel", views),
    }


def test_kalman_smoothing_equals_the_dense_gaussian():
    fitted = models.linear_dynamical_system(2).with_params(SYSTEM)
    terms = fitted.decompose(GAPPY, "factor", keep={"time": 2})
    assert_terms(terms, [Tables(system_tables(x)) for x in GAPPY], {"time": 2})
    assert_allclose(terms.values.sum(1), [-log_marginal(*dense_system(x)) for x in GAPPY], rtol=1e-10)
    for x, smoothed in zip(GAPPY, fitted.posterior(GAPPY)["h"], strict=True):
        assert_allclose(smoothed.ravel(), condition(*dense_system(x))[0][: 2 * len(x)], atol=1e-9)


def regress(moments, inputs):
    """Least squares from summed second moments of (inputs, outputs): the slopes and the summed squared residuals."""
    slope = np.linalg.solve(moments[:inputs, :inputs], moments[:inputs, inputs:]).T
    return slope, moments[inputs:, inputs:] - slope @ moments[:inputs, inputs:]


def test_a_step_of_a_dynamical_system_is_shumway_and_stoffers():
    firsts, moves, views = np.zeros((3, 3)), np.zeros((4, 4)), np.zeros((6, 6))
    for x in SEQUENCES:
        mean, covariance = condition(*dense_system(x))
        mean = np.append(mean, 1.0)
        moments = np.pad(covariance, (0, 1)) + np.outer(mean, mean)
        firsts += moments[np.ix_([-1, 0, 1], [-1, 0, 1])]
        for t in range(len(x)):
            view = [2 * t, 2 * t + 1, -1, *range(2 * len(x) + 3 * t, 2 * len(x) + 3 * t + 3)]
            views += moments[np.ix_(view, view)]
            moves += moments[2 * t - 2 : 2 * t + 2, 2 * t - 2 : 2 * t + 2] if t else 0
    steps, count = sum(map(len, SEQUENCES)), len(SEQUENCES)
    (first_mean, first_noise), (dynamics, noise), (view, residual) = map(regress, (firsts, moves, views), (1, 2, 3))
    expected = {"first_mean": first_mean[:, 0], "first_noise": first_noise / count}
    expected |= {"dynamics": dynamics, "noise": noise / (steps - count)}
    expected |= {"loading": view[:, :2], "mean": view[:, 2], "scale": np.sqrt(np.diag(residual) / steps)}
    fitted = fit(models.linear_dynamical_system(2), SEQUENCES, init=SYSTEM, smoothing=0, max_iter=1, tol=0)
    assert_same_params(fitted.params, expected, rtol=1e-7)


def test_a_switching_system_with_identical_states_is_the_plain_one():
    rng = np.random.default_rng(1)
    params = SYSTEM | {name: np.stack([SYSTEM[name]] * 3) for name in ("dynamics", "noise")}
    params |= {"drift": np.zeros((3, 2)), "start": simplex(rng, 3), "transition": simplex(rng, 3, 3)}
    free_energy = models.switching_dynamical_system(3, 2).with_params(params).free_energy(GAPPY)
    assert_allclose(free_energy, [-log_marginal(*dense_system(x)) for x in GAPPY], rtol=1e-9)


def test_a_mixture_of_factor_analysers_is_exact():
    rng = np.random.default_rng(2)
    params = {"weight": simplex(rng, 3), "loading": rng.normal(size=(3, 4, 2)), "mean": rng.normal(size=(3, 4))}
    params["scale"] = rng.uniform(0.5, 1, 4)
    X = rng.normal(size=(6, 4))
    X[1, 2] = X[4, :3] = np.nan
    dense = params["loading"] @ params["loading"].swapaxes(1, 2) + np.diag(params["scale"] ** 2)
    log_joint = np.log(params["weight"]) + [log_marginal(x, params["mean"], dense) for x in X]
    fitted = models.factor_analyser_mixture(3, 2).with_params(params)
    assert_allclose(fitted.free_energy(X), -logsumexp(log_joint, axis=1), rtol=1e-10)
    posterior, q = fitted.posterior(X), softmax(log_joint, axis=1)
    assert_allclose(posterior["z"], q, atol=1e-10)
    factors = params["loading"].swapaxes(1, 2) @ np.linalg.solve(dense, (X[0] - params["mean"])[..., None])
    assert_allclose(posterior["h"][0], q[0] @ factors[..., 0], atol=1e-10)


def test_a_gamma_scale_mixture_is_students_t():
    rng = np.random.default_rng(3)
    params = {"weight": simplex(rng, 3), "mean": rng.normal(size=(3, 2)), "scale": rng.uniform(0.5, 1.5, (3, 2))}
    X = rng.standard_t(2, size=(8, 2))
    components = zip(params["weight"], params["mean"], params["scale"], strict=True)
    density = sum(w * stats.multivariate_t(mean, np.diag(scale**2), df=5).pdf(X) for w, mean, scale in components)
    assert_allclose(models.student_t_mixture(3, 5.0).with_params(params).free_energy(X), -np.log(density), rtol=1e-10)


def test_autoregression_on_the_last_value():
    rng = np.random.default_rng(4)
    params = {"start": simplex(rng, 2), "transition": simplex(rng, 2, 2), "dynamics": rng.normal(0, 0.4, (2, 3, 3))}
    params |= {"offset": rng.normal(size=(2, 3)), "scale": rng.uniform(0.5, 1.5, (2, 3))}
    params |= {"first_mean": rng.normal(size=3), "first_scale": rng.uniform(0.5, 1.5, 3)}
    expected = []
    for x in SEQUENCES:
        means = np.einsum("kij,tj->tki", params["dynamics"], x[:-1]) + params["offset"]
        later = stats.norm.logpdf(x[1:, None], means, params["scale"]).sum(-1)
        first = stats.norm.logpdf(x[0], params["first_mean"], params["first_scale"]).sum()
        expected.append(forward(params["start"], params["transition"], np.vstack([[first, first], later])))
    assert_allclose(models.autoregressive_hmm(2).with_params(params).free_energy(SEQUENCES), expected, rtol=1e-10)


@fd.model(data={"u": "input", "y": "output"})
def regression(spelling: str):
    outputs = fd.size("output")
    mean = fd.param("slope", (outputs, fd.size("input"))) @ fd.given("u") + fd.param("offset", (outputs,))
    constraint = constraints.lower_cholesky if spelling == "scale_tril" else constraints.positive_definite
    fd.observe("y", MultivariateNormal(mean, **{spelling: fd.param("noise", (outputs, outputs), constraint)}))


@pytest.mark.parametrize(
    ("spelling", "convert"),
    [("covariance_matrix", np.array), ("precision_matrix", np.linalg.inv), ("scale_tril", np.linalg.cholesky)],
)
def test_a_regression_is_least_squares_in_one_step(spelling, convert):
    rng = np.random.default_rng(5)
    u = rng.normal(2, 1, (50, 3))
    y = u @ rng.normal(size=(3, 2)) + rng.multivariate_normal([1, -1], covariances(rng, 2), 50)
    design = np.column_stack([u, np.ones(50)])
    solution = np.linalg.lstsq(design, y)[0]
    noise = np.cov((y - design @ solution).T, bias=True)
    fitted = fit(regression(spelling), {"u": u, "y": y}, smoothing=0, max_iter=1, tol=0)
    assert_same_params(fitted.params, {"slope": solution[:3].T, "offset": solution[3], "noise": convert(noise)})
    assert_allclose(fitted.history[-1], -stats.multivariate_normal(cov=noise).logpdf(y - design @ solution).sum())


@fd.model(data={"x": "channel"})
def two_layers():
    top = fd.latent("top", Normal(0.5, 1.5))
    middle = fd.latent("middle", Normal(fd.param("fan", (2,)) * top, 0.8))
    fd.observe("x", Normal(fd.param("loading", (fd.size("channel"), 2)) @ middle + top, 0.7))


def test_a_gaussian_joint_is_exact_and_mean_field_pays_the_known_gap():
    rng = np.random.default_rng(6)
    params, X = {"fan": rng.normal(0, 0.5, 2), "loading": rng.normal(0, 0.5, (3, 2))}, rng.normal(size=(5, 3))
    links = np.zeros((6, 6))
    links[1:3, 0], links[3:, 1:3], links[3:, 0] = params["fan"], params["loading"], 1
    dense = linear_gaussian(links, 0.5 * np.eye(6)[0], np.diag([1.5, 0.8, 0.8, 0.7, 0.7, 0.7]) ** 2)
    rows = np.column_stack([np.full((5, 3), np.nan), X])
    exact = np.array([-log_marginal(row, *dense) for row in rows])
    joint = two_layers().with_q(fd.mean_field(fd.joint("top", "middle"))).with_params(params)
    assert_allclose(joint.free_energy(X), exact, rtol=1e-10)
    assert_allclose(joint.posterior(X)["middle"], [condition(row, *dense)[0][1:3] for row in rows], atol=1e-10)

    precision = np.linalg.inv(dense[1])[:3, :3]
    gap = 0.5 * (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1])
    assert_allclose(two_layers().with_q(fd.mean_field()).with_params(params).free_energy(X), exact + gap, atol=1e-3)


def test_a_gaussian_fitted_to_partly_missing_vectors_is_the_maximum_of_its_likelihood():
    rng = np.random.default_rng(7)
    X = rng.multivariate_normal([1, -2], [[1, 0.8], [0.8, 2]], 60)
    X[X[:, 0] > 1.3, 1] = np.nan
    # With one channel always present, the likelihood factors into that channel's and a regression's.
    complete = X[~np.isnan(X[:, 1])]
    slope, offset = np.polyfit(*complete.T, 1)
    residual, variance = np.var(complete[:, 1] - slope * complete[:, 0]), X[:, 0].var()
    params = fit(models.gaussian_mixture(1, "full"), X, smoothing=0, max_iter=500, tol=0).params
    assert_allclose(params["mean"][0], [X[:, 0].mean(), slope * X[:, 0].mean() + offset], rtol=1e-6)
    assert_allclose(params["covariance"][0], variance * np.outer([1, slope], [1, slope]) + np.diag([0, residual]), 1e-6)


@fd.model(data={"x": "time"}, q=fd.mean_field(fd.chain("z", "h")))
def delayed():
    transition, level = fd.param("transition", (2, 2), constraints.simplex), fd.param("level", (2,))
    spread = fd.param("spread", (2,), constraints.positive)
    with fd.plate("time"):
        fd.latent("z", Categorical(np.array([0.3, 0.7])), then=lambda last: Categorical(transition[last.z]))
        h = fd.latent("h", Normal(0.5, 2.0), then=lambda last: Normal(level[last.z], spread[last.z]))
        fd.observe("x", Normal(h, 1.0))


def test_a_gaussian_that_is_conditioned_only_on_the_step_before():
    params = {"transition": np.array([[0.8, 0.2], [0.4, 0.6]]), "level": [-1.0, 2.0], "spread": np.array([0.5, 1.5])}
    X, fitted = [x[:, 0] for x in SEQUENCES], delayed().with_params(params)

    def exact(x):
        later = stats.norm.logpdf(x[1:, None], params["level"], np.hypot(params["spread"], 1))
        chain = forward([0.3, 0.7], params["transition"], np.vstack([later, np.zeros(2)]))
        return chain - stats.norm.logpdf(x[0], 0.5, np.hypot(2, 1))

    assert_allclose(fitted.free_energy(X), list(map(exact, X)))
    assert_allclose(fitted.decompose(X, "configuration").values.sum(1), list(map(exact, X)))
    assert fit(delayed(), X, max_iter=20, tol=0).n_iter == 20
