"""An index that can leave its table is an error, unless the model says what happens then."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from numpyro.distributions import Bernoulli, Categorical, Normal, Poisson
from scipy.stats import norm

import fedecomp as fd
from fedecomp.errors import DataError, DeclarationError

MEAN = np.array([-1.0, 0.5, 3.0])
X = np.array([0.3, -1.0, 2.0])


@fd.model
def two_states(link):
    a, b = (fd.latent(name, Categorical(np.full(3, 1 / 3))) for name in "ab")
    fd.observe("x", Normal(link(fd.param("mean", (3,)), a, b), 1.0))


@pytest.mark.parametrize(
    "link",
    [
        lambda t, a, b: t[a - b + 1],
        lambda t, a, b: t[a - 2 * b],
        lambda t, a, b: t[3 * a * (2 - a)],
        lambda t, a, b: t[jnp.array([0, 5, 1])[a]],
        lambda t, a, b: t[jnp.floor(3.5 * jnp.sin(a * 1.5)).astype(int)],
        lambda t, a, b: t[jnp.stack([a, b]).sum()],
        lambda t, a, b: t[jnp.stack([a, b + 1])].sum(),
        lambda t, a, b: t[np.array([0, 3])].sum(),
        lambda t, a, b: jnp.outer(t, t)[jnp.stack([a, a]), jnp.stack([b, b + 1])].sum(),
        lambda t, a, b: jnp.take(t, a + b),
        lambda t, a, b: t.at[a + b].get(),
        lambda t, a, b: t.at[a + b].set(0.0).sum(),
        lambda t, a, b: t.at[jnp.stack([a, b + 1])].add(1.0).sum(),
        lambda t, a, b: lax.dynamic_slice(t, (a,), (2,)).sum(),
        lambda t, a, b: jnp.where(a + b < 4, t[a + b], 0.0),
        lambda t, a, b: jnp.where(t[0] > 0, t[a + b], 0.0),
        lambda t, a, b: lax.cond(a > 0, lambda: t[a + b], lambda: t[b]),
        lambda t, a, b: lax.switch(a, [lambda: t[b], lambda: t[b + 1], lambda: t[0]]),
        lambda t, a, b: lax.fori_loop(0, 2, lambda i, total: total + t[a + i], 0.0),
        lambda t, a, b: jax.checkpoint(lambda k: t[k])(a + b),
    ],
)
def test_an_index_that_some_states_take_out_of_range_is_refused(link):
    with pytest.raises(DeclarationError, match="'mean' has 3 entries"):
        two_states(link).explain(X)


def guarded_elements(t, a, b):
    index = a + np.arange(3)
    return jnp.where(index < 3, jnp.exp(t[index]), 0.0).sum()


@pytest.mark.parametrize(
    "link",
    [
        lambda t, a, b: t[a - b],
        lambda t, a, b: t[abs(a - b)] + t[(a + b) % 3] + t[(a + b) // 2] + t[a * (2 - a)],
        lambda t, a, b: jnp.take(t, a + b, mode="clip") + jnp.take(t, a + b, mode="wrap"),
        lambda t, a, b: t.at[a + b].get(mode="clip"),
        lambda t, a, b: t.at[a + b].get(mode="fill", fill_value=0.0),
        lambda t, a, b: jnp.nan_to_num(t.at[a + b].get(mode="fill")),
        lambda t, a, b: t.at[a + b].set(0.0, mode="drop").sum(),
        lambda t, a, b: jax.ops.segment_sum(t, a + np.arange(3), 2)[0],
        lambda t, a, b: t[jnp.where(a + b < 3, a + b, 0)],
        lambda t, a, b: jnp.where(a + b < 3, 2 * t[a + b], 0.0),
        lambda t, a, b: jnp.where(a + b < 3, jnp.take(t, a + b), 0.0),
        lambda t, a, b: t[a + b] * (a + b < 3),
        lambda t, a, b: lax.cond(a + b < 3, lambda: t[a + b], lambda: t[b]),
        lambda t, a, b: lax.switch(a, [lambda: t[a + 2], lambda: t[a + 1], lambda: t[a]]),
        lambda t, a, b: lax.fori_loop(0, 3, lambda i, total: total + t[i - a], 0.0),
        lambda t, a, b: t[jnp.searchsorted(np.array([0.5, 2.5]), a + b)] + jnp.interp(a * 2.0, MEAN, t),
        guarded_elements,
    ],
)
def test_an_index_that_is_in_range_or_guarded_is_accepted(link):
    assert "mean" in str(two_states(link).explain(X))


@pytest.mark.parametrize("copies", [4, 24])
def test_combinations_are_checked_whether_or_not_all_can_be_listed(copies):
    @fd.model
    def model(limit):
        z = fd.latent("z", Bernoulli(np.full(copies, 0.5)))
        fd.observe("x", Normal(fd.param("mean", (2,))[jnp.where(z + 1 < limit, z + 1, 0)].sum(), 1.0))

    with pytest.raises(DeclarationError, match="reads entry 2"):
        model(3).explain(X)


@fd.model(data={"g": "time", "h": "time", "x": "time"})
def two_inputs(link):
    table = fd.param("mean", (3,))
    with fd.plate("time") as i:
        fd.observe("x", Normal(link(table, fd.given("g"), fd.given("h"), i), 1.0))


def sequences(g, h):
    return {"g": g, "h": h, "x": [np.zeros(len(row)) for row in g]}


@pytest.mark.parametrize(
    ("link", "good", "bad"),
    [
        (lambda t, g, h, i: t[g + h], ([[2, 0], [1]], [[0, 2], [1]]), ([[2, 0], [1]], [[0, 2], [2]])),
        (lambda t, g, h, i: t[g - h + 1], ([[0, 2], [1]], [[0, 2], [0]]), ([[0, 2], [2]], [[0, 2], [0]])),
        (lambda t, g, h, i: t[g + i] * h, ([[2, 1, 0], [2]], [[1, 1, 1], [1]]), ([[0, 2, 0], [0]], [[1, 1, 1], [1]])),
        (lambda t, g, h, i: t[g + 1] - t[g] + h, ([[0, 1]], [[0, 0]]), ([[0, 2]], [[0, 0]])),
        (lambda t, g, h, i: t[g.astype(int)] + h, ([[0.5, 2.9]], [[0, 0]]), ([[0.5, 3.1]], [[0, 0]])),
        (lambda t, g, h, i: jnp.where(h > 0, t[g + 0], 0), ([[9, 1]], [[0.0, 0.5]]), ([[9, 1]], [[0.5, 0.5]])),
        (lambda t, g, h, i: t[i] + g + h, ([[0] * 3],) * 2, ([[0] * 4],) * 2),
    ],
)
def test_an_index_is_checked_on_the_elements_that_the_data_holds(link, good, bad):
    two_inputs(link).explain(sequences(*good))
    with pytest.raises(DataError, match="'mean' has 3 entries"):
        two_inputs(link).explain(sequences(*bad))


def test_an_index_from_the_step_before_is_checked():
    @fd.model(data={"n": "time"})
    def model():
        rate = jnp.exp(fd.param("rate", (3,)))
        with fd.plate("time"):
            fd.observe("n", Poisson(1.0), then=lambda last: Poisson(rate[last.n.astype(int)]))

    model().explain([[2, 0, 7], [9]])
    with pytest.raises(DataError, match=r"'last.n' is 7"):
        model().explain([[2, 7, 0], [9]])


@pytest.mark.parametrize(
    ("link", "means"),
    [
        (lambda t, g, h, i: jnp.where(g < 3, t[g], 0.0) + h, [3.0, 0.0, -1.0, 0.0, 0.5]),
        (lambda t, g, h, i: t.at[g].get(mode="clip") + jnp.where(i < 3, t[i], h), [2.0, 3.5, 2.0, 3.0, 0.5]),
    ],
)
def test_a_guarded_input_or_plate_may_run_past_its_table(link, means):
    known = two_inputs(link).with_params({"mean": MEAN})
    assert_allclose(known.free_energy(sequences([[2, 7, 0, 3, 1]], [[0] * 5])), -norm.logpdf(means).sum())
