"""New patterns of gaps compile nothing, and compiled code is bounded and freed."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from checks import simplex
from numpy.testing import assert_allclose, assert_array_equal

import fedecomp as fd
from fedecomp import models
from fedecomp.api import results
from fedecomp.execution import executables
from fedecomp.execution.executables import Compiled

NODES = list("abcdef")
EDGES = [tuple(edge) for edge in ("ab", "ac", "bd", "cd", "de", "cf", "ef")]


@contextmanager
def compilations():
    found = []

    def count(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


@pytest.fixture(scope="module")
def network():
    """A fit, its joint table, and rows that each have a gap above the leaf f."""
    rng = np.random.default_rng(0)
    parents = {node: "".join(a for a, b in EDGES if b == node) + node for node in NODES}
    tables = {f"{node}_table": simplex(rng, *[3] * len(axes)) for node, axes in parents.items()}
    joint = np.einsum(",".join(parents.values()) + "->abcdef", *tables.values())
    rows = np.where(rng.random((25, 6)) < 0.3, np.nan, rng.integers(3, size=(25, 6)))
    rows[np.arange(25), np.arange(25) % 5] = np.nan
    return models.discrete_network(EDGES).with_params(tables), joint, rows


def table(rows):
    return dict(zip(NODES, np.atleast_2d(rows).T, strict=True))


def allowed(joint, row):
    """The joint table's part that agrees with the row, with an axis for each gap."""
    return joint[tuple(slice(None) if np.isnan(x) else int(x) for x in row)]


def test_rows_with_new_gaps_compile_nothing_and_agree_with_enumeration(network):
    fitted, joint, rows = network

    def check(row):
        X, part = table(row), allowed(joint, row)
        part = part.sum(-1) if np.isnan(row[-1]) else part  # Q does not cover a leaf.
        gaps = [node for node, x in zip(NODES[:-1], row[:-1], strict=True) if np.isnan(x)]
        assert_allclose(fitted.free_energy(X), -np.log(part.sum()), rtol=1e-12)
        assert_allclose(fitted.decompose(X).values.sum(), -np.log(part.sum()), rtol=1e-12)
        assert list(fitted.posterior(X)) == gaps
        first = fitted.posterior(X, variables=gaps[:1])[gaps[0]][0]
        assert_allclose(first, part.reshape(3, -1).sum(1) / part.sum(), rtol=1e-12)
        best = fitted.most_probable(X)
        assert_array_equal([best[node][0] for node in gaps], np.unravel_index(part.argmax(), part.shape))

    check(rows[0])
    with compilations() as found:
        for row in rows[1:]:
            check(row)
    assert found == []


def test_a_patterns_own_network_gives_what_the_general_one_gives(network, monkeypatch):
    fitted, _, rows = network
    X = table(np.where([True, False, False, True, False, False], rows, np.nan_to_num(rows)))
    data = fitted.state(X).schema.encode(X)
    assert len(results.query_network([fitted.state(X)], data).missing) == 6
    general = [fitted.decompose(X).values, fitted.scores(X).values]
    monkeypatch.setattr(results, "_CELLS_PER_FACTOR", 0)
    assert len(results.query_network([fitted.state(X)], data).missing) == 2
    for ours, own in zip(general, [fitted.decompose(X).values, fitted.scores(X).values], strict=True):
        assert_allclose(ours, own, rtol=1e-11, atol=1e-13)


def test_an_estimator_compiles_nothing_for_new_gaps():
    rng = np.random.default_rng(0)
    X = {"a": rng.integers(3, size=60), "b": rng.integers(3, size=60), "c": rng.integers(3, size=60)}
    model = models.discrete_network([("a", "b"), ("b", "c")])
    classifier = fd.GenerativeClassifier(model, random_state=0).fit(X, np.arange(60) % 2)
    rows = np.where(np.eye(3, dtype=bool), np.nan, 1.0)
    together = classifier.predict_proba(dict(zip("abc", rows.T, strict=True)))
    classifier.predict_proba(dict(zip("abc", rows[:1].T, strict=True)))
    with compilations() as found:
        alone = [classifier.predict_proba(dict(zip("abc", row[:, None], strict=True)))[0] for row in rows]
    assert found == []
    assert_allclose(alone, together, rtol=1e-12)


@pytest.fixture
def store(monkeypatch):
    """A store of its own, with room for three small executables."""
    small = executables.footprint(jax.jit(jnp.sin).lower(np.ones(3)).compile())
    monkeypatch.setattr(executables, "STORE", executables.Store())
    monkeypatch.setattr(executables, "_USUAL", small * 7 // 2)
    return executables.STORE


def live_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def test_the_least_recently_used_code_is_freed_and_the_users_is_kept(store):
    users, sine = jax.jit(jnp.cos), Compiled(jnp.sin)
    users(np.ones(2))
    before = live_executables()
    with compilations() as found:
        for n in range(3, 12):
            sine(np.ones(2))
            assert_allclose(sine(np.ones(n)), np.sin(1), rtol=1e-6)
        users(np.ones(2))
    assert len(found) == 1 + 9
    assert live_executables() == before + 3


def test_jaxs_own_traces_are_freed_and_the_users_are_kept(store, monkeypatch):
    traced = []
    users, sine = jax.jit(lambda x: traced.append(x) or jnp.cos(x)), Compiled(jnp.sinc)
    users(np.ones(2))

    def programs_left(sizes):
        for n in sizes:
            sine(np.ones(n))
        gc.collect()
        return sum(type(x) is jax.extend.core.Jaxpr for x in gc.get_objects())

    monkeypatch.setattr(executables, "_TRACES_LAST", 4)
    early = programs_left(range(3, 12))
    assert programs_left(range(12, 32)) < early + 20
    users(np.ones(2))
    assert len(traced) == 1


def test_a_job_that_needs_more_than_the_usual_room_gets_it_for_a_while(store):
    sine = Compiled(jnp.sin)
    counts = []
    for _ in range(3):
        with compilations() as found:
            for n in range(2, 8):
                sine(np.ones(n))
        counts.append(len(found))
    assert counts == [6, 3, 0]
    for n in range(8, 12):
        sine(np.ones(n))
    assert len(sine.entries) == 3


def test_with_jit_disabled_nothing_is_compiled_ahead_of_time(store):
    with jax.disable_jit():
        assert_allclose(Compiled(jnp.sin)(np.ones(2)), np.sin(1), rtol=1e-6)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="Constants are arguments, and no part of the code.")
def test_large_constants_count_toward_the_bytes(store):
    constant = np.random.default_rng(0).random(2**18, np.float32)
    scale = Compiled(lambda x: x * constant)
    scale(constant)
    assert store.occupied()[1] > constant.nbytes + executables._BASE[1]


def test_threads_compile_a_shape_once_and_get_right_results_while_code_is_evicted(store):
    sine = Compiled(jnp.sin)
    with ThreadPoolExecutor(8) as pool:
        with compilations() as found:
            list(pool.map(sine, [np.ones(2)] * 16))
        assert len(found) == 1
        inputs = [np.arange(2 + i % 7, dtype=np.float32) for i in range(100)]
        for x, y in zip(inputs, pool.map(sine, inputs), strict=True):
            assert_allclose(y, np.sin(x), rtol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_fits_of_many_shapes_stay_level_in_mappings(store, monkeypatch):
    monkeypatch.setattr(executables, "_USUAL", np.array([300, 2**29]))
    mappings, rng = [], np.random.default_rng(0)
    for channels in range(11, 16):
        models.gaussian_mixture(2).fit(rng.normal(size=(20, channels)), max_iter=1, tol=0, random_state=0)
        assert store.occupied()[0] <= 300
        mappings.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert mappings[-1] - mappings[1] < 200  # Each fit makes more than 200.
