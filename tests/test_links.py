"""Links that resemble a closed form but have none, givens of every type, control flow, and errors from a body."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import fit
from jax import lax
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Exponential, MultivariateNormal, Normal, constraints
from scipy.special import logsumexp
from scipy.stats import norm

import fedecomp as fd
from fedecomp.api.reading import read
from fedecomp.errors import DataError, DeclarationError

X = np.array([0.3, -1.0, 2.0, 1.2])
MEAN = np.array([-1.0, 0.5, 3.0])
WEIGHT = np.array([0.2, 0.3, 0.5])


def graph_of(model, data=X):
    return read(model.declaration, data)[0].plan.graph


@fd.model
def two_states(link):
    a, b = (fd.latent(name, Categorical(WEIGHT)) for name in "ab")
    fd.observe("x", Normal(link(fd.param("mean", (3,)), a, b), 1.0))


def log_joint(means):
    """(samples, a, b)."""
    table = np.reshape([means(a, b) for a, b in itertools.product(range(3), repeat=2)], (3, 3))
    return norm.logpdf(X[:, None, None], table) + np.log(np.outer(WEIGHT, WEIGHT))


@pytest.mark.parametrize(
    ("link", "means"),
    [
        (lambda t, a, b: t[0] * (a + b).astype(bool), lambda a, b: MEAN[0] * bool(a + b)),
        (lambda t, a, b: t[2] * lax.div(a + b, np.int32(2)), lambda a, b: MEAN[2] * ((a + b) // 2)),
    ],
)
def test_a_rounded_sum_of_states_is_enumerated(link, means):
    known = two_states(link).with_q(fd.mean_field()).with_params({"mean": MEAN})
    q = np.einsum("na,nb->nab", *known.posterior(X).values())
    assert_allclose(known.free_energy(X), (q * (np.log(q) - log_joint(means))).sum((1, 2)), rtol=1e-8)


def test_arithmetic_on_states_has_double_precision():
    known = two_states(lambda t, a, b: t[2] * jnp.sqrt(a + 1) + b / 3).with_params({"mean": MEAN})
    expected = -logsumexp(log_joint(lambda a, b: MEAN[2] * np.sqrt(a + 1) + b / 3), (1, 2))
    assert_allclose(known.free_energy(X), expected, rtol=1e-12)


def test_a_fill_value_is_no_entry_of_the_table():
    @fd.model
    def model():
        rate = fd.param("rate", (2,), constraints.positive)
        z = fd.latent("z", Categorical(WEIGHT))
        fd.observe("x", Exponential(rate.at[z].get(mode="fill", fill_value=4.0)))

    rates, x = np.array([0.5, 2.0, 4.0]), np.abs(X)
    expected = -np.log(WEIGHT * rates * np.exp(-np.outer(x, rates)) @ np.ones(3))
    assert_allclose(model().with_params({"rate": rates[:2]}).free_energy(x), expected, rtol=1e-10)


def test_the_root_of_a_square_is_an_absolute_value():
    model = fd.model(lambda: fd.observe("x", Normal(jnp.sqrt(fd.param("m") ** 2), 1.0)))()
    assert_allclose(model.with_params({"m": -2.0}).free_energy(X), -norm.logpdf(X, 2.0), rtol=1e-10)


def test_entries_from_several_covariances_have_no_wishart_update():
    @fd.model(data={"x": "channel"})
    def model(select):
        covariance = fd.param("covariance", (2, 2, 2), constraints.positive_definite)
        fd.observe(
            "x", MultivariateNormal(np.zeros(2), select(covariance, fd.latent("z", Categorical(WEIGHT[:2] * 2))))
        )

    def method(select):
        return read(model(select).declaration, X.reshape(2, 2))[0].plan.rule_of["covariance"].method

    assert (method(lambda c, z: c[z]), method(lambda c, z: c[:, z])) == ("conjugate", "gradient")


def newton_root(m):
    return lax.while_loop(lambda r: abs(r * r - m) > 1e-13, lambda r: (r + m / r) / 2, 1.0)


@pytest.mark.parametrize(
    ("link", "best"),
    [
        (newton_root, X.mean() ** 2),
        (lambda m: lax.cond(m > 0, newton_root, jnp.negative, m), X.mean() ** 2),
        (lambda m: lax.scan(lambda c, k: (c + k * m, None), 0.0, np.arange(3.0))[0], X.mean() / 3),
        (lambda m: (lambda v: jnp.sort(v)[1] + v[jnp.argmax(v)])(jnp.stack([m, 3 * m, -m])), X.mean() / 4),
    ],
)
def test_a_parameter_is_learned_through_control_flow(link, best):
    model = fd.model(lambda: fd.observe("x", Normal(link(fd.param("m", (), constraints.positive)), 1.0)))()
    assert_allclose(fit(model, X, smoothing=0, tol=0, max_iter=10).params["m"], best, rtol=1e-5)


@fd.model
def covariates(link):
    fd.observe("x", Normal(link(fd.param("mean", (3,)), fd.given("u"), fd.given("v")), 1.0))


WHOLE = {"x": X, "u": np.array([1, 2, 2, 1]), "v": np.array([1, 0, 1, 1])}


@pytest.mark.parametrize(
    ("link", "kinds"),
    [
        (lambda t, u, v: t[0] * u**-2 + v, ("real", "real")),
        (lambda t, u, v: t[v] * u**-2, ("real", "category")),
        (lambda t, u, v: t[u] + u * v, ("category", "real")),
        (lambda t, u, v: t[u.astype(np.int32)] + u + t[v], ("real", "category")),
        (lambda t, u, v: t[u // 2] + jnp.where(v, 1.0, 0.0), ("integer", "real")),
        (lambda t, u, v: t[0] * (u & 1) + lax.cond(v, lambda: t[0], lambda: t[1]), ("integer", "real")),
        (lambda t, u, v: lax.switch(v, [lambda: t[u], lambda: t[0]]), ("category", "integer")),
        (lambda t, u, v: jax.nn.one_hot(u, fd.size("u"))[1] * t[0] + v, ("category", "real")),
    ],
)
def test_a_given_has_the_type_that_its_use_needs(link, kinds):
    for dtype in (int, float):
        data = {name: values if name == "x" else values.astype(dtype) for name, values in WHOLE.items()}
        inputs = {spec.name: spec.kind for spec in read(covariates(link).declaration, data)[0].inputs}
        assert (inputs["u"], inputs["v"]) == kinds


@pytest.mark.parametrize("count", [3, 10])
def test_any_number_of_givens_are_told_apart(count):
    @fd.model
    def model():
        effects = [fd.param(f"t{i}", (3,))[fd.given(f"g{i}")] for i in range(count)]
        fd.observe("x", Normal(effects[0] * fd.given("u") ** -2 + sum(effects[1:]) * fd.given("v"), 1.0))

    graph = graph_of(model(), WHOLE | {f"g{i}": WHOLE["u"] for i in range(count)})
    types = {name: (v.states, v.integer) for name, v in graph.declared.items() if v.role == "given"}
    assert types == {f"g{i}": (3, False) for i in range(count)} | dict.fromkeys("uv", (0, False))


def test_a_fit_on_whole_numbers_takes_fractions():
    fitted = fit(covariates(lambda t, u, v: t[u.astype(int)] * u**-2 + v), WHOLE, max_iter=1)
    u = np.array([0.5, 1.5, 2.25, 1.0])
    means = fitted.params["mean"][u.astype(int)] * u**-2 + WHOLE["v"]
    assert_allclose(fitted.free_energy(WHOLE | {"u": u}), -norm.logpdf(X, means), rtol=1e-10)


def test_an_index_is_also_a_number_and_a_flag_can_be_negated():
    known = covariates(lambda t, u, v: t[u - 2000] + u**3 / 7e9 + jnp.where(~v, 1.0, 0.0)).with_params({"mean": MEAN})
    year, flag = WHOLE["u"] + 2000, WHOLE["v"] == 1
    means = MEAN[WHOLE["u"]] + year**3 / 7e9 + ~flag
    assert_allclose(known.free_energy({"x": X, "u": year, "v": flag}), -norm.logpdf(X, means), rtol=1e-12)


def test_a_given_with_declared_labels_stands_for_their_codes():
    @fd.model(categories={"g": ["low", "mid", "high"]})
    def model():
        g = fd.given("g")
        fd.observe("x", Normal(fd.param("mean", (2,))[g // 2] + jnp.where(g == 0, 5.0, 0.0), 1.0))

    found = model().with_params({"mean": MEAN[:2]}).free_energy({"x": X, "g": ["mid", "high", "low", "mid"]})
    assert_allclose(found, -norm.logpdf(X, [-1.0, 0.5, 4.0, -1.0]), rtol=1e-10)


def test_a_fraction_in_an_index_is_named():
    with pytest.raises(DataError, match=r"'u' holds 1\.5"):
        covariates(lambda t, u, v: t[u] + v).explain(WHOLE | {"u": [1, 1.5, 0, 0]})


def test_a_given_can_stand_inside_then_and_be_named_twice():
    @fd.model(data={"x": "time", "u": "time", "g": "time"})
    def model():
        mean = fd.param("mean", (3,))

        def step(last):
            return Normal(last.x + mean[fd.given("g")] * fd.given("u") + fd.given("u") + fd.given("c"), 1.0)

        with fd.plate("time"):
            fd.observe("x", Normal(fd.given("c") * fd.given("c"), 1.0), then=step)

    u, g = np.array([0.5, 1.5, -1.0, 2.0]), WHOLE["u"]
    means = np.r_[4.0, (MEAN[g] * u + u + 2)[1:] + X[:-1]]
    data = {"x": X[None], "u": u[None], "g": g[None], "c": [2]}
    assert_allclose(model().with_params({"mean": MEAN}).free_energy(data), -norm.logpdf(X, means).sum(), rtol=1e-10)


@fd.model(data={"u": "column", "x": "time"})
def regression(first, then=None):
    slope, u = fd.param("slope", (3,)), fd.given("u")
    z = fd.latent("z", Categorical(WEIGHT))
    with fd.plate("time"):
        fd.observe("x", Normal(first(slope, u, z), 1.0), then=then)


def numpy_sine(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x)


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        (lambda s, u, z: s @ u, None, r"line \d+.*s @ u.*'slope' has shape \(3,\).*'u' has.*fd.size\('column'\)"),
        (lambda s, u, z: (s * u).sum(), None, r"line \d+.*'slope' has shape \(3,\).*fd.size\('column'\)"),
        (lambda s, u, z: s[z, z], None, r"line \d+.*'slope' has shape \(3,\).*shapes agree"),
        (lambda s, u, z: s[s[0]], None, r"line \d+.*astype\(int\)"),
        (lambda s, u, z: s[u[0]] * u[0] ** -2, None, r"line \d+.*(astype\(int\)|1.0 \* k)"),
        (lambda s, u, z: (z + 1) ** -2, None, r"line \d+.*1.0 \* k"),
        (lambda s, u, z: s[:z].sum(), None, r"line \d+.*jnp.arange"),
        (lambda s, u, z: s[s > 0].sum(), None, r"line \d+.*jnp.where"),
        (lambda s, u, z: {0: 1.0}[z], None, r"line \d+.*jnp.asarray"),
        (lambda s, u, z: numpy_sine(s[0]), None, r"'slope'.*callback.*custom_jvp"),
        (lambda s, u, z: s[z], lambda last: Normal(fd.param("drift"), 1.0), r"'drift'.*then=.*Move it above"),
        (lambda s, u, z: s[z], lambda last: Normal(fd.latent("z", Normal()), 1.0), r"'z'.*then=.*Move it above"),
        (lambda s, u, z: s[z], lambda last: Normal(last.x[0], 1.0), r"line \d+.*'x' has shape \(\)"),
        (lambda s, u, z: s[z], lambda last: Normal(fd.size("colour"), 1.0), "colour"),
        (lambda s, u, z: lax.cond(z > 0, lambda: fd.latent("h", Normal()), lambda: 0.0), None, r"'h'.*cond.*outside"),
        (lambda s, u, z: s[z] + fd.given("z"), None, "'z' is used twice"),
    ],
)
def test_an_error_from_the_body_gives_the_place_the_cause_and_a_fix(first, then, words):
    with pytest.raises(DeclarationError, match=f"(?s){words}"):
        regression(first, then).explain({"u": np.ones((2, 2)), "x": X.reshape(2, 2)})


def test_the_step_before_cannot_be_used_outside_then():
    @fd.model(data={"x": "time"})
    def model():
        kept = [0.0]
        with fd.plate("time"):
            fd.latent("d", Normal(), then=lambda last: kept.append(last.d) or Normal(last.d))
            fd.observe("x", Normal(kept[-1], 1.0))

    with pytest.raises(DeclarationError, match=r"'x' uses last\.d"):
        model().explain(X[None])


def test_an_invalid_constant_is_named():
    model = fd.model(lambda: fd.observe("x", Normal(fd.param("m"), -1.0)))()
    with pytest.raises(DeclarationError, match="scale of 'x'"):
        model.fit(X)


def test_the_users_own_error_passes_unchanged():
    def refuse(*_):
        raise TypeError("mine")

    with pytest.raises(TypeError, match="mine"):
        regression(refuse).explain({"u": np.ones((2, 2)), "x": X.reshape(2, 2)})


def shifted(c):
    table = np.full(2000, 1.0)
    table[1000] = c
    return jax.jit(lambda x: x + (table * x).sum())


def with_jvp(c):
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvp(lambda x, t: (function(*x), c * jnp.cos(*x) * t[0]))
    return function


def with_vjp(c):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (function(x), x), lambda x, g: (c * jnp.cos(x) * g,))
    return function


def with_key(c):
    with jax.ensure_compile_time_eval():
        key = jax.random.key(int(c))
    return lambda x: x + jax.random.normal(key)


def with_callback(c):
    return lambda k: jax.pure_callback(lambda x: c * x, jax.ShapeDtypeStruct((), np.float32), k.astype(np.float32))


@pytest.mark.parametrize(
    "link",
    [
        lambda c, m, k: lax.cond(k > 0, shifted(c), jnp.negative, m),
        lambda c, m, k: lax.scan(lambda x, _: (shifted(c)(x), None), m, length=2)[0],
        lambda c, m, k: lax.while_loop(lambda x: x < 1, lambda x: jax.checkpoint(shifted(c))(x), m),
        lambda c, m, k: with_jvp(c)(m),
        lambda c, m, k: with_vjp(c)(m),
        lambda c, m, k: lax.cond(k > 0, with_jvp(c), jax.nn.softplus, m),
        lambda c, m, k: with_key(c)(m),
        lambda c, m, k: m * with_callback(c)(k),
        lambda c, m, k: jnp.linalg.solve(jnp.eye(2) * c + m, np.ones(2))[0],
    ],
)
def test_models_share_code_exactly_when_they_compute_the_same(link):
    graphs = [graph_of(two_states(lambda t, a, b, c=c: link(c, t[b], a))) for c in (1.0, 1.0, 2.0)]
    assert graphs[0] is graphs[1] is not graphs[2]


def test_a_model_that_differs_only_inside_a_branch_gets_its_own_result():
    for c in (0.0, 1e3):
        model = two_states(lambda t, a, b, c=c: lax.cond(a > 0, shifted(c), jnp.negative, t[b]) / 2000)
        expected = log_joint(lambda a, b, c=c: MEAN[b] * (2000 + c if a else -1) / 2000)
        assert_allclose(model.with_params({"mean": MEAN}).free_energy(X), -logsumexp(expected, (1, 2)), rtol=1e-10)
