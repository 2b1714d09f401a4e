"""`sample(given=)` honours what it is given, or refuses it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as d
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedecomp as fd


@fd.model(data={"x": "time", "y": "time"}, categories={"group": ["b", "a"]})
def story():
    group = fd.observe("group", d.Categorical(np.array([0.9, 0.1])))
    flags = fd.latent("flags", d.Bernoulli(0.5).expand([2]))
    with fd.plate("time"):
        z = fd.latent("z", d.Bernoulli(0.5), then=lambda last: d.Bernoulli(0.1 + 0.8 * last.z))
        mean = fd.param("gap", ()) * z + 100.0 * group + 1000.0 * flags[1]
        fd.observe("x", d.Normal(mean, 1e-3))
        fd.observe("y", d.Normal(0.0, 1e-3), then=lambda last: d.Normal(last.y + last.z, 1e-3))


STORY = story().with_params({"gap": 10.0})
Z = np.array([[0, 1, 1, 0], [1, 1, 0, 1]])


def test_children_follow_the_held_values():
    given = {"z": Z, "group": ["a", "b"], "flags": [[0, 1], [1, 0]]}
    drawn = STORY.sample(2, given=given, random_state=0)
    for name, values in given.items():
        assert_array_equal(drawn[name], values)
    assert_allclose(drawn["x"], 10 * Z + [[1100], [0]], atol=0.01)
    assert_allclose(drawn["y"], Z.cumsum(1) - Z, atol=0.01)


def test_a_table_holds_its_columns_and_the_rest_is_drawn():
    drawn = STORY.sample(2000, sizes={"time": 2}, given=pd.DataFrame({"group": ["a"] * 2000}), random_state=0)
    assert_allclose(drawn["x"], 100 + 10 * drawn["z"] + 1000 * drawn["flags"][:, 1:], atol=0.01)
    assert abs((drawn["z"][:, 0] == drawn["z"][:, 1]).mean() - 0.9) < 0.03


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": np.zeros((2, 4))}, r"'x' but not \['flags', 'group', 'z'\]"),
        ({"y": np.zeros((2, 4))}, r"'y' but not \['z'\]"),
        ({"Z": Z}, r"\['Z'\].*variables of a sample"),
        ({"gap": [1.0, 2.0]}, "with_params"),
        (Z, "which variable"),
        ({"z": Z[:1]}, "it has 1"),
        ({"z": Z + 1}, r"'z' holds 2"),
        ({"z": np.where(Z, np.nan, 0)}, "missing"),
        ({"z": np.where(Z, "on", "off")}, "order is unknown"),
        ({"z": Z[:, :3]}, "length 4, but given= has 3"),
        ({"z": [Z[0], Z[1, :2]]}, "several lengths"),
        ({"group": ["a", "c"]}, "'c'"),
        ({"flags": np.zeros((2, 3), int)}, "shape"),
    ],
)
def test_what_cannot_be_honoured_is_refused(given, message):
    with pytest.raises(fd.DataError, match=message):
        STORY.sample(2, sizes={"time": 4}, given=given)


def test_counts_add_up_to_a_given_total():
    @fd.model(data={"a": "kind", "b": "kind"})
    def bags():
        share, total = jnp.array([0.2, 0.0, 0.8]), fd.given("total")
        fd.observe("a", d.Multinomial(total, share, total_count_max=3))
        fd.observe("b", d.DirichletMultinomial(np.array([1.0, 1.0, 2.0]), total))

    total = np.tile([0, 2, 50, 1000], 500)
    drawn = bags().with_params({}).sample(2000, sizes={"kind": 3}, given={"total": total}, random_state=0)
    for name, share in (("a", [0.2, 0, 0.8]), ("b", [0.25, 0.25, 0.5])):
        assert_array_equal(drawn[name].sum(1), total)
        assert_allclose(drawn[name].sum(0) / total.sum(), share, atol=0.03)


def test_drawing_again_compiles_nothing():
    first = STORY.sample(3, sizes={"time": 2}, random_state=0)
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        again = story().with_params({"gap": 20.0}).sample(3, sizes={"time": 2}, random_state=0)
        assert not compiled
        STORY.sample(4, sizes={"time": 2})
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert_allclose(again["x"] - first["x"], 10 * first["z"], atol=1e-9)
