"""Gaussian results keep their digits far from the origin, and where precisions differ by many orders."""

import itertools
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same_params, assert_sums_to, fit
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Gamma, MultivariateNormal, Normal
from numpyro.distributions.constraints import positive, positive_definite, simplex
from precise import misfit, observe, precise, rounded, smooth
from scipy import linalg, stats
from scipy.special import logsumexp, softmax

import fedecomp as fd
from fedecomp import models
from fedecomp.learning import em
from fedecomp.learning.descent import Snapshot

rng = np.random.default_rng(0)
STEPS = np.arange(40.0)[:, None]
WALK = np.cumsum(rng.normal(0, 0.01, (40, 1)), 0) + rng.normal(0, 0.02, (40, 1))
RIVER = 1000 - 3 * STEPS + 6000 * WALK


def trend(level=38.0, slope=1.0, scale=123.0, wide=1e3, **others):
    """A local linear trend with these deviations."""
    return {
        "first_mean": np.zeros(2),
        "first_noise": wide**2 * np.eye(2),
        "dynamics": np.array([[1.0, 1.0], [0.0, 1.0]]),
        "noise": np.diag([level**2, slope**2]),
        "loading": np.array([[1.0, 0.0]]),
        "mean": np.zeros(1),
        "scale": np.array([scale]),
    } | others


def kalman(x, params):
    return smooth(x, **{name: precise(value) for name, value in params.items()})


def with_gaps(x):
    return np.where(np.isin(STEPS, [0, 5, 6]), np.nan, x)


def cross_entropies(terms, *factors):
    columns = [(column.kind, column.factor) for column in terms.columns]
    return terms.values[:, [columns.index(("cross_entropy", factor)) for factor in factors]]


# Each has a tolerance in nats and posterior deviations. Far out, it is that of the data's own last bit.
SYSTEMS = {
    "ordinary": (trend(), RIVER, 1e-10),
    "just short of the switch": (trend(slope=0.01), RIVER, 1e-7),
    "just past the switch": (trend(slope=0.001), RIVER, 1e-10),
    "stiff slope": (trend(slope=1e-6), RIVER, 1e-10),
    "a straight line": (trend(1e-9, 1e-12), RIVER, 1e-10),
    "exact observations": (trend(scale=1e-9), RIVER, 1e-10),
    "diffuse start": (trend(wide=1e12), RIVER, 1e-10),
    "noise of nearly rank one": (trend(noise=np.outer([0.5, 1], [0.5, 1]) + 1e-14 * np.eye(2)), RIVER, 1e-9),
    "far from zero": (trend(0.01, 1e-3, 0.02, 1e7), WALK + 5e6, 2e-6),
    "steep": (trend(0.01, 1e-3, 0.02, 1e7), WALK + 12345.678 * STEPS, 2e-6),
    "steps finer than a float": (trend(1e-11, 1e-11, 0.02, 1e7), WALK + 5e6 + 1234.567 * STEPS, 1e-5),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_a_chain_is_the_kalman_smoother(name):
    params, x, tolerance = SYSTEMS[name]
    known, X = models.linear_dynamical_system(2).with_params(params), [x, with_gaps(x)[:23], x[:1]]
    exact = [kalman(x, params) for x in X]
    terms = known.decompose(X, "factor")
    assert_allclose(terms.values.sum(1), [float(e.energy) for e in exact], 0, tolerance)
    assert_allclose(cross_entropies(terms, "h.first", "h", "x"), [e[3:] for e in exact], 0, tolerance)
    for q, e in zip(known.posterior(X, distributions=True)["h"], exact, strict=True):
        deviations = np.sqrt(np.einsum("tii->ti", e.covariances))
        assert_allclose((np.asarray(q.mean) - e.means) / deviations, 0, 0, tolerance)
        errors = np.asarray(q.covariance_matrix) - e.covariances
        assert_allclose(errors / deviations[:, None] / deviations[..., None], 0, 0, tolerance)


@fd.model(data={"x": "time channel"})
def local_level():
    step, noise = (fd.param(name, (), positive) for name in ("step", "noise"))
    with fd.plate("time"):
        level = fd.latent("level", Normal(0.0, 1e7), then=lambda last: Normal(last.level, step))
        fd.observe("x", Normal(level * jnp.ones(1), noise))


def level_energy(x, step, noise):
    one = precise([[1]])
    step, noise = Decimal(step), Decimal(noise)
    return smooth(x, 0 * one[0], one * 10**14, one, one * step**2, one, 0 * one[0], one[0] * noise).energy


def test_a_fit_far_from_zero_holds_for_its_parameters_and_for_other_levels():
    fitted = fit(local_level(), [WALK + 5e6], max_iter=5)
    step, noise = (float(fitted.params[name]) for name in ("step", "noise"))
    X = [WALK + level for level in (5e6, 5.1e6, 0)]
    expected = [float(level_energy(x, step, noise)) for x in X]
    assert_allclose(fitted.free_energy(X), expected, 0, 1e-6)
    assert_allclose(local_level().with_params(fitted.params).free_energy(X), expected, 0, 1e-6)

    nudge = 1 + Decimal("1e-30")
    nudged = [(Decimal(step) * nudge, noise), (step, Decimal(noise) * nudge)]
    slopes = [[float((level_energy(x, step, noise) - level_energy(x, *p)) / (nudge - 1)) for p in nudged] for x in X]
    assert_allclose(fitted.scores(X).values, slopes, 0, 1e-6)


def test_em_under_a_nearly_deterministic_step_reaches_the_maximum():
    options = {"init": {"step": 1e-9}, "fixed": "step", "smoothing": 0, "tol": 1e-12}
    fitted = fit(local_level(), [RIVER], **options)
    assert fitted.converged
    assert_allclose(fitted.params["noise"], RIVER.std(ddof=1), 1e-6)
    assert_allclose(fitted.history[-1], float(level_energy(RIVER, 1e-9, float(fitted.params["noise"]))), 0, 1e-9)


@fd.model(data={"x": "group member"})
def hierarchy():
    wide, between, within = (fd.param(name, (), positive) for name in ("wide", "between", "within"))
    centre = fd.latent("centre", Normal(0.0, wide))
    with fd.plate("group"):
        effect = fd.latent("effect", Normal(centre, between))
        with fd.plate("member"):
            fd.observe("x", Normal(effect, within))


@pytest.mark.parametrize(
    ("wide", "between", "within", "level"), [(3, 1, 1, 0), (3, 1e-9, 1, 0), (1e9, 1e-9, 1, 1e5), (1e7, 1, 1e-6, 10)]
)
def test_a_hierarchy_is_the_dense_gaussian(wide, between, within, level):
    X = level + between * rng.normal(size=(2, 3, 1)) + within * rng.normal(size=(2, 3, 2))
    known = hierarchy().with_params({"wide": wide, "between": between, "within": within})
    prior = precise(np.full((4, 4), wide)) ** 2 + precise(np.diag([0, between, between, between])) ** 2
    loading, noise = precise(np.eye(4)[1:].repeat(2, 0)), precise(within * np.eye(6)) ** 2
    means, covariances, energies = zip(
        *(observe(0 * prior[0], prior, loading, noise, precise(x.ravel())) for x in X), strict=True
    )
    terms, q = known.decompose(X, "factor"), known.posterior(X, distributions=True)
    assert_allclose(terms.values.sum(1), rounded(energies), 0, 1e-8)
    differences = precise(np.eye(4)[1:] - np.eye(4)[0])
    spread = differences @ covariances[0] @ differences.T
    expected = [misfit(differences @ mean, spread, precise(between * np.eye(3)) ** 2) for mean in means]
    assert_allclose(cross_entropies(terms, "effect")[:, 0], rounded(expected), 0, 1e-8)
    assert_allclose(np.column_stack([q["centre"].loc, q["effect"].loc]), rounded(means), 1e-13, 1e-12)
    assert_allclose(
        np.append(q["centre"].scale[0], q["effect"].scale[0]) ** 2, rounded(covariances[0].diagonal()), 1e-9
    )


def test_narrow_components_far_apart_with_gaps():
    mean = np.array([[0.0, 0.0], [2e-6, 0.0], [1e9, -1e8]])
    covariance = np.array([1e-12, 2e-12, 1e-2])[:, None, None] * np.array([[1, 0.6], [0.6, 2]])
    weight, z = np.array([0.2, 0.3, 0.5]), np.arange(9) % 3
    X = mean[z] + np.sqrt(covariance[z, 0, :1]) * rng.normal(size=(9, 2))
    X[[0, 5], [1, 0]] = np.nan
    logs = np.log(weight) + [
        [
            stats.multivariate_normal(cov=c[np.ix_(seen, seen)]).logpdf((x - m)[seen])
            for m, c in zip(mean, covariance, strict=True)
        ]
        for x, seen in zip(X, ~np.isnan(X), strict=True)
    ]
    known = models.gaussian_mixture(3, "full").with_params({"weight": weight, "mean": mean, "covariance": covariance})
    assert_allclose(known.decompose(X).values.sum(1), -logsumexp(logs, 1), 0, 1e-10)
    assert_allclose(known.posterior(X)["z"], softmax(logs, 1), 0, 1e-10)


@fd.model(data={"x": "time", "u": "time"})
def switching_regression():
    move, slope = fd.param("move", (2, 2), simplex), fd.param("slope", (2,))
    with fd.plate("time"):
        z = fd.latent("z", Categorical(jnp.array([0.5, 0.5])), then=lambda last: Categorical(move[last.z]))
        u = fd.given("u")
        fd.observe("x", Normal(0.0, 1e7), then=lambda last: Normal(last.x + slope[z] * u, 0.01))


def test_a_switching_autoregression_on_a_given_far_from_zero():
    move, slope = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([1, 1 + 2.0**-27])
    u = 2.0**20 + rng.integers(9, size=(2, 5)) / 4
    x = np.cumsum(u + rng.normal(0, 0.01, u.shape), 1)
    paths = np.array(list(itertools.product(range(2), repeat=5)))
    residuals = np.diff(x)[:, None] - slope[paths[:, 1:]] * u[:, None, 1:]
    logs = (stats.norm(0, 0.01).logpdf(residuals) + np.log(move[paths[:, :-1], paths[:, 1:]])).sum(-1)
    logs += np.log(0.5) + stats.norm(0, 1e7).logpdf(x[:, :1])
    known, X = switching_regression().with_params({"move": move, "slope": slope}), {"x": x, "u": u}
    assert_allclose(known.free_energy(X), -logsumexp(logs, 1), 0, 1e-6)
    pulls = [(residuals * u[:, None, 1:] / 0.01**2 * (paths[:, 1:] == k)).sum(-1) for k in range(2)]
    assert_allclose(known.scores(X).values[:, -2:], (softmax(logs, 1) * pulls).sum(-1).T, 1e-6)


@fd.model(data={"x": "channel"})
def offset_pair():
    offset, scale = fd.param("offset", (), per_sample=True), fd.param("scale", (), positive)
    h = fd.latent("h", MultivariateNormal(jnp.zeros(2), scale_tril=jnp.array([[1.0, 0.0], [-1.0, 1e-9]])))
    fd.observe("x", Normal(jnp.concatenate([h, jnp.zeros(1)]) + offset, scale))


def test_offsets_of_each_sample_at_very_different_levels():
    X = rng.normal(size=3) + np.array([[0], [1e4], [-3e7]])
    known = offset_pair().with_params({"scale": 0.5}, infer_tol=0)
    covariance = linalg.block_diag([[1, -1], [-1, 1]], 0) + 0.25 * np.eye(3)
    expected = -stats.multivariate_normal(cov=covariance).logpdf(X[0] - X[0].mean())
    assert_allclose(known.free_energy(X), expected, 0, 1e-6)


def test_a_sum_of_selections_far_apart():
    means = [np.array([[0.0], [1e8]]), np.array([[0.0], [3.0]])]
    chain = {"start": np.full(2, 0.5), "transition": np.full((2, 2), 0.5)}
    params = {f"{name}{c}": x for c in range(2) for name, x in (chain | {"mean": means[c]}).items()}
    X = means[0][rng.integers(2, size=(2, 6))] + rng.normal(1.5, 1, (2, 6, 1))
    logs = stats.norm.logpdf(X - (means[0] + means[1].T).ravel()) - np.log(4)
    known = models.factorial_hmm(2, 2).with_params(params | {"scale": np.ones(1)})
    # The first chain is certain, which makes the factorised Q exact.
    energy = known.free_energy(X)
    assert_allclose(energy, -logsumexp(logs, -1).sum(1), 0, 1e-6)
    assert_sums_to(known.decompose(X, "factor"), energy)


def test_a_switching_system_with_identical_stiff_states_is_the_plain_one():
    params = trend(slope=1e-9)
    twice = {name: np.stack([params[name]] * 2) for name in ("dynamics", "noise")} | {"drift": np.zeros((2, 2))}
    chain = {"start": np.array([0.3, 0.7]), "transition": np.array([[0.9, 0.1], [0.2, 0.8]])}
    known = models.switching_dynamical_system(2, 2).with_params(params | twice | chain)
    assert_allclose(known.free_energy([RIVER]), float(kalman(RIVER, params).energy), 0, 1e-8)


def test_a_nearly_singular_cholesky_factor():
    root = np.array([[1.0, 0.0], [2.0, 2.0**-30]])
    draws = rng.integers(-8, 8, (4, 2)) / 4

    @fd.model(data={"x": "channel"})
    def collinear():
        fd.observe("x", MultivariateNormal(fd.param("mean", (2,)), scale_tril=root))

    expected = np.log(root[1, 1]) - stats.norm.logpdf(draws).sum(1)
    # The data's last bit is 1e-6 of the narrow deviation.
    assert_allclose(collinear().with_params({"mean": np.zeros(2)}).free_energy(draws @ root.T), expected, 0, 1e-6)


def test_em_learns_a_small_noise_on_a_steep_trend():
    """With the trend known but for its two coefficients, the best noise is that of least squares."""
    time = np.arange(700.0)[:, None]
    noise = rng.normal(0, 0.01, time.shape)
    start = trend(1e-12, 1e-12, 1.0, 1e9)
    options = {"init": start, "fixed": [name for name in start if name != "scale"], "smoothing": 0, "tol": 1e-10}
    fitted = fit(models.linear_dynamical_system(2), [1e4 * time + noise], **options)
    squares = np.linalg.lstsq(time ** [0, 1], noise)[1]
    # So far from zero the objective rounds at 1e-5 nats, which is an error of 1e-4 in the scale.
    assert_allclose(fitted.params["scale"], np.sqrt(squares / (len(time) - 2)), 2e-4)


def test_a_long_chain_far_from_zero_in_windows():
    X = [5e6 + np.cumsum(rng.normal(0, 0.02, (length, 1)), 0) for length in (700, 40, 257, 1, 520)]
    for step in (0.01, 1e-9):  # Windows forget their ends under the first, and never under the second.
        energy = local_level().with_params({"step": step, "noise": 0.02}).free_energy(X)
        assert_allclose(energy, [float(level_energy(x, step, 0.02)) for x in X], 0, 1e-8)


@fd.model(data={"u": "input", "y": "output"}, q=fd.mean_field(fd.posterior("slope", "covariance")))
def robust_regression():
    slope, covariance = fd.param("slope", (3, 2)), fd.param("covariance", (3, 3), positive_definite)
    weight = fd.latent("weight", Gamma(3.0, 3.0))
    fd.observe("y", MultivariateNormal(slope @ fd.given("u"), covariance / weight))


def test_the_residual_form_takes_the_same_steps_as_expanded_squares(monkeypatch):
    X = {"u": rng.normal(size=(20, 2)), "y": rng.normal(size=(20, 3))}
    X["y"][np.arange(20), np.arange(20) % 3] = np.nan
    expanded = fit(robust_regression(), X, max_iter=3, tol=0)
    monkeypatch.setattr(em, "Snapshot", lambda beliefs: Snapshot(beliefs, residual=True))
    residual = fit(robust_regression(), X, max_iter=3, tol=0)
    assert_allclose(residual.history, expanded.history, 1e-9)
    assert_same_params(residual.params, expanded.params, 1e-7)


def test_a_prior_far_from_the_data():
    @fd.model()
    def held_back():
        fd.observe("x", Normal(fd.param("mean", (), prior=Normal(0.0, 2.0)), 1e9))

    X = 1e9 + rng.normal(size=5)
    fitted = fit(held_back(), X, max_iter=2, tol=0)
    mean = fitted.params["mean"]
    assert_allclose(fitted.history[-1], -stats.norm(0, 2).logpdf(mean) - stats.norm(mean, 1e9).logpdf(X).sum(), 0, 1e-9)
