"""Whatever the tracer claims of a link holds numerically. Links are drawn at random, and no model is compiled."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from fedecomp.graph import Link, form_of, interacts, is_additive, selection
from fedecomp.graph.bounds import bounds
from fedecomp.graph.elements import without_unused
from fedecomp.graph.program import Program
from fedecomp.settings import engine_settings

STATES = ("a", "b", "c")
NAMES = ("m", "w", "s", *STATES)
LIMITS = {"s": (0, np.inf)} | dict.fromkeys(STATES, (0, 2))
MATRIX = np.array([[1.0, -2.0, 0.5], [0.0, 3.0, 1.0], [2.0, 1.0, -1.0]])
SIGNS = np.array([2.0, -1.0, 0.5])

# Every expression is three numbers, and `k` is one of the states.
SELECTIONS = [
    lambda x, k: x[::-1],
    lambda x, k: jnp.broadcast_to(x[k], (3,)),
    lambda x, k: x[np.array([0, 0, 2])],
    lambda x, k: jnp.take(x, (k + np.arange(3)) % 3),
    lambda x, k: jnp.take(x, k + np.arange(3), mode="clip"),
    lambda x, k: jnp.take(x, k + np.arange(3), mode="fill", fill_value=2),
    lambda x, k: jnp.broadcast_to(x, (3, 3)).T.reshape(9)[1::3],
]
POWERS = [
    lambda x, k: x**2,
    lambda x, k: x * x,
    lambda x, k: jnp.sqrt(x**2),
    lambda x, k: (x**-2) ** -0.5,
    lambda x, k: x**3,
    lambda x, k: jnp.sqrt(x),
    lambda x, k: lax.rsqrt(x),
    lambda x, k: 1 / x,
    lambda x, k: x * SIGNS,
    lambda x, k: x / (k + 1.0),
    lambda x, k: x ** (k + 1.0),
]
OTHERS = [
    lambda x, k: -x,
    lambda x, k: MATRIX @ x,
    lambda x, k: jnp.cumsum(x),
    lambda x, k: jnp.pad(x[1:], (0, 1), constant_values=4),
    lambda x, k: jnp.stack([x[0], 1.5, x[2]]),
    lambda x, k: jnp.where(k == 1, x, 0.0),
    lambda x, k: jnp.where(x > 0, x, 0.0),
    lambda x, k: x[jnp.argsort(x)],
    lambda x, k: x.astype(int) * 1.0,
    lambda x, k: x.astype(bool) * 1.0,
    lambda x, k: x.astype(np.float16).astype(float),
    lambda x, k: x.at[k].set(0.0),
    lambda x, k: jax.nn.relu(x),
    lambda x, k: lax.stop_gradient(x),
    lambda x, k: lax.cond(k > 0, jnp.sin, jnp.negative, x),
]
PAIRS = [jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, lambda x, y: (x @ y) * np.ones(3)]
WHOLE = [
    lambda i, j: i + j,
    lambda i, j: i + j,
    lambda i, j: 2 * i - j,
    lambda i, j: i * j,
    lambda i, j: lax.div(i - j, np.int32(2)),
    lambda i, j: (i + j) // 2,
    lambda i, j: (i - j) % 3,
    lambda i, j: (i + j).astype(bool).astype(np.int32),
    lambda i, j: ((i + j) * 0.7).astype(np.int32),
    lambda i, j: ((i + j) * 60).astype(np.int8).astype(np.int32),
    lambda i, j: (i + j) * 2**30,
    lambda i, j: jnp.where(i < j, i, -j),
    lambda i, j: jnp.clip(abs(i - j) ** 2, 1, 3),
    lambda i, j: (i == j) & (j != 1),
    lambda i, j: jnp.stack([i[0], j[1], i[2]]),
    lambda i, j: jnp.cumsum(i) + j.sum().astype(np.int32),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def whole_expression(rng, depth):
    if depth == 0:
        names = rng.choice(STATES, 3) if rng.random() < 0.4 else [pick(rng, STATES)] * 3
        return lambda v: jnp.stack([v[name] for name in names])
    join, left, right = pick(rng, WHOLE), whole_expression(rng, depth - 1), whole_expression(rng, rng.integers(depth))
    return lambda v: join(left(v), right(v)).astype(np.int32)


def real_expression(rng, depth):
    if depth == 0:
        name = pick(rng, "mmwssk")
        whole = whole_expression(rng, rng.integers(3))
        return lambda v: whole(v) * 1.0 if name == "k" else v[name]
    inner = real_expression(rng, depth - 1)
    if rng.random() < 0.25:
        join, other = pick(rng, PAIRS), real_expression(rng, rng.integers(depth))
        return lambda v: join(inner(v), other(v))
    step, state = pick(rng, pick(rng, [SELECTIONS, POWERS, OTHERS])), pick(rng, STATES)
    return lambda v: step(inner(v), v[state])


@pytest.fixture(autouse=True)
def settings():
    with engine_settings():
        yield


def draw(rng):
    reals = {"m": rng.normal(size=3) * 2, "w": rng.normal(size=3), "s": rng.uniform(0.5, 2, 3)}
    return reals | {name: np.int32(rng.integers(3)) for name in STATES}


def link_of(expression, example=None, limits=LIMITS):
    example = example or draw(np.random.default_rng(0))
    closed = jax.make_jaxpr(lambda *values: expression(dict(zip(example, values, strict=True))))(*example.values())
    program = Program(closed, list(example), limits)
    return Link(program, program.outputs[0], program.names(program.outputs))


def assert_close(actual, expected):
    defined = np.isfinite(expected)
    assert_allclose(np.broadcast_to(actual, expected.shape)[defined], expected[defined], rtol=1e-7, atol=1e-7)


def check_forms(expression, rng):
    """Returns the claims that were checked."""
    link, x, y = link_of(expression), draw(rng), draw(rng)
    claims = set()

    def at(**changes):
        return np.asarray(expression({name: jnp.asarray(value) for name, value in (x | changes).items()}))

    assert_close(np.asarray(link.program.run(link.node, x, {})), at())
    forms = {name: form for name in "mws" if (form := form_of(link, name))}
    for name, form in forms.items():
        if form.exponent is not None:
            short, run = selection(link, name)
            multiplier = at(**{name: np.ones(3)}) if form.scaled else 1
            assert_close(multiplier * np.asarray(run(short.node, x, {})) ** form.exponent, at())
            claims.add("power" if form.raised else "selection")
    affine = [name for name, form in forms.items() if form.affine]
    for names in itertools.chain(*(itertools.combinations(affine, size) for size in (1, 2))):
        if len(names) == 1 or not interacts(link, *names):
            between = at(**{name: 0.3 * x[name] + 0.7 * y[name] for name in names})
            assert_close(between, 0.3 * at() + 0.7 * at(**{name: y[name] for name in names}))
            claims.add("affine" if len(names) == 1 else "jointly affine")
    return claims


def check_states(expression, rng):
    link, x = link_of(expression), draw(rng)
    table = np.reshape(
        [
            expression({name: jnp.asarray(value) for name, value in (x | dict(zip(STATES, k, strict=True))).items()})
            for k in np.indices((3, 3, 3), np.int32).reshape(3, -1).T
        ],
        (3, 3, 3, -1),
    ).astype(float)
    low, high = bounds(link.program, [link.node])[link.node]
    assert not (table < low).any() and not (table > high).any()
    claims, used = set(), without_unused(link, STATES).inputs
    for axis, name in enumerate(STATES):
        if name in link.inputs - used:
            assert_array_equal(table, np.broadcast_to(table.take([0], axis), table.shape))
            claims.add("unused")
    if len(used.intersection(STATES)) > 1 and is_additive(link, STATES):
        assert_close(table, table[:, :1, :1] + table[:1, :, :1] + table[:1, :1, :] - 2 * table[0, 0, 0])
        claims.add("additive")
    return claims


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_claimed_form_of_a_random_link_holds():
    rng = np.random.default_rng(0)
    claims = [check_forms(real_expression(rng, rng.integers(1, 5)), rng) for _ in range(200)]
    assert set().union(*claims) == {"selection", "power", "affine", "jointly affine"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_claim_about_the_states_of_a_random_link_holds():
    rng, claims = np.random.default_rng(1), set()
    for number in range(120):
        expression = (whole_expression if number % 2 else real_expression)(rng, rng.integers(1, 3))
        part = pick(rng, [slice(None), slice(1)])
        claims |= check_states(lambda v, expression=expression, part=part: expression(v)[part], rng)
    assert claims == {"unused", "additive"}


@pytest.mark.parametrize("join", WHOLE)
def test_each_operation_on_two_states_is_classed_rightly(join):
    check_states(lambda v: join(jnp.full(3, v["a"]), jnp.full(3, v["b"])) * 1.0, np.random.default_rng(0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("step", SELECTIONS + POWERS + OTHERS)
def test_each_operation_on_a_variable_is_classed_rightly(step):
    rng = np.random.default_rng(2)
    for name in "mmss":
        check_forms(lambda v, name=name: step(v[name], v["a"]), rng)


def test_what_can_be_proved_keeps_its_closed_form():
    assert form_of(link_of(lambda v: jnp.sqrt(v["s"] ** -2 * v["w"])), "s").exponent == -1
    assert form_of(link_of(lambda v: jnp.take(v["m"], v["a"])), "m").plain
    assert form_of(link_of(lambda v: jnp.take(v["m"], v["a"], fill_value=0.0)), "m").plain
    assert is_additive(link_of(lambda v: v["m"][v["a"]] + v["w"] * (2 * v["b"] - v["c"])), STATES)
    assert is_additive(link_of(lambda v: MATRIX @ jnp.stack([v[name] for name in STATES])), STATES)


@pytest.mark.parametrize(
    ("select", "whole"),
    [
        (lambda x, k: x[k], True),
        (lambda x, k: 2 * jnp.take(x, k, axis=0), True),
        (lambda x, k: x[np.array([2, 0])][:, None], True),
        (lambda x, k: x[::-1].reshape(1, 3, 3, 3)[0, 1], True),
        (lambda x, k: x[:, k], False),
        (lambda x, k: x[..., k], False),
        (lambda x, k: x[k].T, False),
        (lambda x, k: x[k, ::-1], False),
        (lambda x, k: x[k][np.array([0, 0, 1])], False),
        (lambda x, k: jnp.broadcast_to(x[k, :1], (3, 3)), False),
    ],
)
def test_a_matrix_is_whole_only_if_its_entries_keep_their_places(select, whole):
    link = link_of(lambda v: select(v["x"], v["a"]), {"x": np.zeros((3, 3, 3)), "a": np.int32(0)})
    assert (form_of(link, "x").whole_axes >= 2) == whole


@pytest.mark.parametrize(
    ("index", "is_lookup"),
    [
        (lambda v: v["a"], True),
        (lambda v: v["a"].astype(np.uint8), True),
        (lambda v: v["g"].astype(np.int64), True),
        (lambda v: v["g"].astype(np.int8), False),
        (lambda v: v["a"].astype(bool).astype(int), False),
        (lambda v: v["x"].astype(int), False),
        (lambda v: jnp.where(v["g"] < 0, 0, v["g"]), False),
    ],
)
def test_an_index_is_an_input_only_through_casts_that_lose_nothing(index, is_lookup):
    example = {"table": np.zeros(3), "a": np.int32(0), "g": np.int32(0), "x": np.float64(0)}
    assert bool(link_of(lambda v: v["table"][index(v)], example).lookups) == is_lookup


@pytest.mark.parametrize(
    "constant",
    [
        lambda: lax.div(np.array([7, -7, 2**60 + 1]), np.array([2, 2, 1])),
        lambda: lax.div(np.array([7, -7]), np.array([0, 0])),
        lambda: lax.rem(np.array([7, -7]), np.array([0, 2])),
        lambda: lax.convert_element_type(lax.neg(np.array([-1e30, np.nan, 2.7])), np.int32),
        lambda: lax.convert_element_type(lax.neg(np.array([-300.0, 1.0])), np.uint8),
        lambda: lax.select_n(np.int32(70), *np.arange(80.0)),
    ],
)
def test_folded_constants_are_those_of_xla(constant):
    link = link_of(lambda v: constant())
    assert_array_equal(link.program.run(link.node, {}, {}), constant())
