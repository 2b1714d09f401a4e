"""The categories that a fit takes from its data: numbers as labels, spellings, and inputs that share a table."""

import datetime
import json
import unicodedata
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpyro.distributions import Bernoulli, Binomial, Categorical, Normal
from numpyro.distributions.constraints import simplex, unit_interval
from scipy.special import log_expit

import fedecomp as fd
from fedecomp import models
from fedecomp.api.reading import read
from fedecomp.data import slabs
from fedecomp.errors import DataError, DeclarationError
from fedecomp.execution.processes import Team


@fd.model()
def die(sides=None):
    fd.observe("x", Categorical(fd.param("chance", (sides or fd.size("x"),), simplex)))


def schema_of(model, X):
    return read(model.declaration, X)[0]


def categories(schema):
    return {spec.name: spec.labels or spec.size for spec in schema.inputs if spec.kind == "category"}


def codes(schema, X, name="x"):
    """The codes as the engine gets them, with -1 where one is missing."""
    data = schema.encode(X).untrimmed()
    block = data.padded(np.arange(len(data)), {plate: int(n.max()) for plate, n in data.lengths.items()})
    return np.where(block.present.get(name, True), block.values[name], -1).T.tolist()


@pytest.mark.parametrize("repeats", [1, 50])
@pytest.mark.parametrize("dtype", [np.int64, float, object])
@pytest.mark.parametrize(
    "values",
    [[2003, 2001, 2002], [3, 1, 2], [99950, 501, 10001], [2, -2, 0], [1, -1, 0], [10, 0, 5], [2**45 + 1, 7, 2**45]],
)
def test_whole_numbers_are_labels(values, dtype, repeats, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_CELLS", 40)
    X = np.array(values, dtype).repeat(repeats)
    schema = schema_of(die(), X)
    assert categories(schema) == {"x": tuple(sorted(values))}
    assert codes(schema, X) == np.repeat([2, 0, 1], repeats).tolist()
    assert codes(schema, list(map(str, values))) == [2, 0, 1]
    with pytest.warns(UserWarning, match="2 value"):
        assert codes(schema, np.array([-9, *X, 10**6], dtype))[:: len(X) + 1] == [-1, -1]


@pytest.mark.parametrize(("X", "size"), [([0, 2, 1], 3), ([0, 1, 3], 4), ([1, 1], 2), ([False], 2), ([0, None], 1)])
def test_numbers_that_look_like_positions_are_codes(X, size):
    assert categories(schema_of(die(), X)) == {"x": size}


@pytest.mark.parametrize("X", [[0, 1, 2, -1], [0, 1, -99]])
def test_a_negative_mark_beside_codes_is_refused(X):
    with pytest.raises(DataError, match=f"holds {X[-1]} in sample"):
        schema_of(die(), X)


def test_a_table_of_fixed_length_takes_codes_or_one_label_for_each_entry():
    assert codes(schema_of(die(6), [5, 1, 3]), [5, 1, 3]) == [5, 1, 3]
    assert categories(schema_of(die(3), [3, 1, 2])) == {"x": (1, 2, 3)}
    for X in ([1, 3], [0, 1, 7]):
        with pytest.raises(DataError, match="from 0 to 2"):
            schema_of(die(3), X)


def test_years_fit_and_sample_as_years():
    years = np.random.default_rng(0).integers(2001, 2021, 300)
    fit = die().fit(years, smoothing=0)
    expected = -np.log(np.bincount(years)[years] / 300)
    np.testing.assert_allclose(fit.free_energy(years), expected)
    np.testing.assert_allclose(die().with_params(fit.params).free_energy(years), expected)
    np.testing.assert_allclose(
        die().with_params(fit.params).free_energy([3, 19]), -np.log(fit.params["chance"][[3, 19]])
    )
    assert set(fit.sample(500, random_state=0)["x"]) <= set(years)


@pytest.mark.parametrize(
    "mean",
    [
        lambda table, k: table[k] + k,
        lambda table, k: table[k - 1],
        lambda table, k: table[k] * (k == 2),
        lambda table, k: table[0] * jnp.arange(len(table))[k],
    ],
)
def test_a_number_that_the_body_computes_with_keeps_its_value(mean):
    def body():
        fd.observe("y", Normal(mean(fd.param("table", (fd.size("k"),)), fd.given("k")), 1.0))

    X = {"k": [2, 5, 3], "y": [0.0, 1.0, 2.0]}
    assert codes(schema_of(fd.model(body)(), X), X, "k") == [2, 5, 3]


def test_a_count_whose_largest_value_is_asked_for_keeps_its_value():
    model = fd.model(lambda: fd.observe("x", Binomial(fd.size("x") - 1, fd.param("p", (), unit_interval))))()
    assert schema_of(model, [2, 7]).plan.graph.sizes == {"x": 8}
    with pytest.raises(DataError, match=r"0\.5 in sample 1"):
        schema_of(model, [2, 0.5])


DAY = ["2020-01-02", datetime.date(2020, 1, 2), pd.Timestamp("2020-01-02"), np.datetime64("2020-01-02", "ns")]
NOON = ["2020-01-02T12:00", datetime.datetime(2020, 1, 2, 12), np.datetime64("2020-01-02T12", "ns")]
ZONED = ["2020-01-02T12:00:00Z", pd.Timestamp("2020-01-02 13:00", tz="Europe/Paris")]


@pytest.mark.parametrize("spellings", [["north", "north ", "\tnorth\xa0"], ["café", "cafe\u0301"], DAY, NOON, ZONED])
def test_spellings_of_one_label(spellings):
    assert len(categories(schema_of(die(), [*spellings, " ", "zulu"]))["x"]) == 2
    for first in spellings:
        schema = schema_of(die(), [first, "zulu"])
        for other in spellings:
            assert (
                codes(schema, [other]) == codes(schema, np.array([other])) == codes(schema, pd.Series([other])) == [0]
            )
    assert codes(schema, ["zulu", " "]) == [1, -1]


def test_labels_that_a_fit_holds_apart_stay_apart():
    schema = schema_of(die(), list("abc"))
    held = replace(schema, inputs=(replace(schema.inputs[0], labels=("2020-01-02 00:00:00", "north", "north ")),))
    assert codes(held, ["north ", "north", DAY[2], DAY[0]]) == [2, 1, 0, 0]


def test_a_sequence_keeps_its_spaces_and_joins_its_accents():
    apart = unicodedata.normalize("NFD", "é a")
    schema = schema_of(models.categorical_hmm(2), [apart])
    assert categories(schema) == {"x": (" ", "a", "é")} and codes(schema, ["é a", apart]) == [[2, 0, 1]] * 2
    assert codes(schema_of(models.categorical_hmm(2, categories=apart), [apart]), [apart]) == [[0, 1, 2, 3]]


def test_labels_that_differ_in_case_are_named():
    with pytest.warns(UserWarning, match=r"differ only in case, \['North', 'north'\]"):
        schema_of(die(), ["north", "North", "south"])
    with pytest.warns(UserWarning, match="'North' and 'north' differ only in case"):
        assert codes(schema_of(die(), ["north", "south"]), ["North"]) == [-1]
    with warnings.catch_warnings(action="error"):
        schema_of(models.categorical_hmm(2, categories="aA"), ["aAa"])


def test_an_input_that_is_mostly_unknown_is_refused():
    schema = schema_of(models.categorical_hmm(2), ["ACGT"])
    with pytest.raises(DataError, match=r"Most of input 'x' is unknown: 5 of its 6.*'a' and 'A' differ only in case"):
        schema.encode(["acg", "tAa", None])
    with pytest.warns(UserWarning, match="2 value"):
        assert codes(schema, ["ANNT"]) == [[0, -1, -1, 3]]


def test_codes_stand_for_labels_only_in_an_order_that_was_chosen():
    levels = ["low", "mid", "high"]
    for X in (levels, pd.Categorical(levels)):
        with pytest.raises(DataError, match=r"holds 0 in sample 0, but expected one of \['high', 'low', 'mid'\]"):
            schema_of(die(), X).encode([0, 1, 2])
    assert codes(schema_of(die(), levels), [np.nan]) == [-1]
    assert codes(schema_of(die(), pd.Categorical(levels, levels)), [0, 2]) == [0, 2]
    assert codes(schema_of(models.latent_class(2, levels), [levels]), [[2, 1, 0]]) == [[2, 1, 0]]


GAMES = {"a": ["ann", "cy", "bo", "cy"], "b": ["cy", "dee", "dee", "ann"], "won": [1, 0, 1, 1]}
PLAYERS = ("ann", "bo", "cy", "dee")


def duel(margin, shape=(), size=None, **options):
    def body():
        skill = fd.param("skill", (size or fd.size("a"), *shape))
        fd.observe("won", Bernoulli(logits=margin(skill, fd.given("a"), fd.given("b"))))

    return fd.model(body, **options)()


def difference(skill, a, b):
    return skill[a] - skill[b]


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    ("margin", "shape"),
    [
        (difference, ()),
        (lambda s, a, b: jax.lax.cond(s[0] > 0, lambda: s[a], lambda: -s[b]), ()),
        (lambda s, a, b: jnp.exp(s)[a] - (s - s.mean())[b], ()),
        (lambda s, a, b: s[a, 0] - s.T[1, b], (2,)),
        (lambda s, a, b: (s @ s.T)[a, b], (2,)),
        (lambda s, a, b: s[a].sum() - s.sum(1)[b], (4,)),
        (lambda s, a, b: jnp.diff(s[jnp.stack([a, b])])[0], ()),
        (lambda s, a, b: jnp.take(s, a) - jax.nn.softmax(s)[b], ()),
        (lambda s, a, b: jnp.stack(list(s))[jnp.array([a, b])].sum(), ()),
    ],
)
def test_inputs_that_pick_from_one_axis_share_their_labels(margin, shape, size):
    schema = schema_of(duel(margin, shape, size), GAMES)
    assert categories(schema) == {"a": PLAYERS, "b": PLAYERS, "won": 2}
    assert codes(schema, GAMES, "b") == [2, 3, 3, 0]


def test_one_hot_codes_share_their_labels():
    def body():
        n = max(fd.size("a"), fd.size("b"))
        sides = jax.nn.one_hot(fd.given("a"), n) - jax.nn.one_hot(fd.given("b"), n)
        fd.observe("won", Bernoulli(logits=sides @ fd.param("skill", (n,))))

    assert codes(schema_of(fd.model(body)(), GAMES), GAMES, "b") == [2, 3, 3, 0]


def test_inputs_that_pick_from_different_axes_do_not():
    def body():
        left, right = fd.param("left", (fd.size("a"), 3)), fd.param("right", (fd.size("b"), 3))
        fd.observe("won", Bernoulli(logits=(left @ right.T)[fd.given("a"), fd.given("b")]))

    found = categories(schema_of(fd.model(body)(), GAMES))
    assert (found["a"], found["b"]) == (("ann", "bo", "cy"), ("ann", "cy", "dee"))


def test_the_free_energy_of_games_between_names():
    skill = dict(zip(PLAYERS, [0.3, -1.0, 2.0, 0.7], strict=True))
    margins = np.array([skill[a] - skill[b] for a, b in zip(GAMES["a"], GAMES["b"], strict=True)])
    fit = duel(difference).fit(GAMES, init={"skill": list(skill.values())}, max_iter=0)
    for fitted in (fit, duel(difference).with_params(fit.params)):
        np.testing.assert_allclose(fitted.free_energy(GAMES), -log_expit(margins * [1, -1, 1, 1]))


def test_observed_inputs_share_their_labels():
    def draws():
        chance = fd.param("chance", (fd.size("a"),), simplex)
        fd.observe("a", Categorical(chance))
        fd.observe("b", Categorical(chance))

    def parents():
        a, b = (fd.observe(name, Categorical(fd.param(name + "s", (fd.size(name),), simplex))) for name in "ab")
        fd.observe("won", Bernoulli(logits=difference(fd.param("skill", (fd.size("a"),)), a, b)))

    X = GAMES | {"a": ["bo"] * 4}
    for body in (draws, parents):
        found = categories(schema_of(fd.model(body)(), X))
        assert found["a"] == found["b"] == PLAYERS


def test_shared_labels_follow_a_declaration_numbers_and_their_table():
    declared = duel(difference, categories={"a": PLAYERS[::-1]})
    assert codes(schema_of(declared, GAMES), GAMES, "b") == [1, 0, 0, 3]
    assert categories(schema_of(duel(difference), GAMES | {"a": [7, 9, 7, 7], "b": [9, 30, 9, 9]}))["a"] == (7, 9, 30)
    assert categories(schema_of(duel(difference), GAMES | {"a": [0, 1, 0, 0], "b": [3, 2, 3, 3]}))["a"] == 4
    with pytest.raises(DataError, match=r"\['a', 'b'\] pick from one table.*have 4.*has 3"):
        schema_of(duel(difference, size=3), GAMES)
    with pytest.raises(DataError, match="first holds labels such as 'ann' and the second numbers"):
        schema_of(duel(difference), GAMES | {"b": [0, 1, 2, 0]})


class TwoProcesses(Team):
    """The first of two processes. What the second would send has been computed before."""

    heard: tuple = ()

    def gather(self, compute):
        TwoProcesses.heard = (json.loads(json.dumps(compute())), *TwoProcesses.heard)
        return list(TwoProcesses.heard)

    def together(self, compute):
        return compute()


@pytest.mark.parametrize(
    "X", [GAMES, GAMES | {"a": [0, 5, 1, 1], "b": [1, 0, 40, 2]}, GAMES | {"a": [1, 2, 0, 0], "b": [2, 1, 3, 1]}]
)
def test_batches_and_processes_settle_what_the_whole_does(X, monkeypatch):
    model, parts = (
        duel(difference),
        [{name: column[rows] for name, column in X.items()} for rows in (slice(2), slice(2, 4))],
    )
    expected = schema_of(model, X).inputs
    assert read(model.declaration, fd.batches(parts), Team())[0].inputs == expected
    monkeypatch.setattr(TwoProcesses, "heard", ())
    read(model.declaration, parts[1], TwoProcesses())
    assert read(model.declaration, parts[0], TwoProcesses())[0].inputs == expected


def test_a_batch_of_digits_joins_a_batch_of_text():
    schema = read(die().declaration, fd.batches([[1, 3], ["1", "many"], [None]]), Team())[0]
    assert categories(schema) == {"x": ("1", "3", "many")}
    with pytest.raises(DataError, match=r"In batch 1.*0\.5"):
        read(die().declaration, fd.batches([[1, 3], [0.5]]), Team())


def test_a_source_of_batches_runs_under_the_users_settings():
    drawn = []

    def draw():
        assert not jax.config.jax_enable_x64
        for seed in range(2):
            drawn.append(np.asarray(jax.random.randint(jax.random.key(seed), (20,), 0, 3)))
            yield drawn[-1]

    with jax.enable_x64(False):
        expected = np.bincount(np.concatenate(list(draw()))) / 40
        np.testing.assert_allclose(die().fit(fd.batches(draw), smoothing=0).params["chance"], expected)
    assert {batch.dtype for batch in drawn} == {np.dtype(np.int32)}


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "columns",
    [
        [list("abab"), list("bbaa"), list("aaab")],
        [list("abab"), list("ccdd"), list("eeef")],
        [["yes", "no"] * 2, ["no", "no", "yes", "yes"], ["no"] * 4],
        [["low", "mid"] * 2, ["red", "blue"] * 2, ["big"] * 4],
        [[1, 2, 1, 2], ["red", "blue"] * 2, [True] * 4],
    ],
)
def test_a_table_of_answers_is_the_input_even_with_a_column_of_its_name(table, columns):
    X = table(dict(zip("xyz", columns, strict=True)))
    schema = schema_of(models.latent_class(2), X)
    assert schema.inputs[0].columns == ("x", "y", "z")
    assert codes(schema, X[["z", "x", "y"]][:1]) == codes(schema, np.array(columns, object).T)[:1]


@pytest.mark.parametrize("model", [models.latent_class(2), models.categorical_hmm(2)], ids=repr)
def test_a_column_of_strings_is_the_input(model):
    X = pd.DataFrame({"x": ["ACG", "GGA", "CAC", "AAA"], "species": ["ape", "cat"] * 2})
    schema = schema_of(model, X)
    assert codes(schema, X[:1]) == codes(schema, X[["x"]][:1]) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("model", "X", "message"),
    [
        (models.discrete_network([("rain", "wet")]), pd.DataFrame({"Rain ": [0], "wet": [1]}), "'rain'.*If 'Rain ' is"),
        (models.categorical_hmm(2), pd.DataFrame({"dna": ["ACGT", "AC"]}), r"'x', but X has only \['dna'\]"),
        (models.categorical_hmm(2), pl.DataFrame({"seq": [[0, 1]], "y": [1]}), r"'x', but X has only \['seq', 'y'\]"),
        (models.gaussian_hmm(2), pd.DataFrame({"u": [0.5], "v": [1.5]}), r"pass \[X\]"),
    ],
)
def test_a_misnamed_column_is_named(model, X, message):
    with pytest.raises(DataError, match=message):
        model.explain(X)


@pytest.mark.parametrize(
    ("data", "X", "error", "message"),
    [
        ({"x": "channel"}, np.ones((3, 2)), DeclarationError, "'chanel'.*Did you mean 'channel'"),
        ({"x": "channel"}, {"x": np.ones((3, 2))}, DeclarationError, "'chanel'.*Did you mean 'channel'"),
        (None, np.ones((3, 2)), DataError, r"fd.size\('chanel'\).*data=\{\"x\": \"chanel\"\}"),
        (None, np.arange(3), DeclarationError, r"fd.size\('chanel'\).*fd.size\('x'\)"),
    ],
)
def test_a_misspelt_size_is_named(data, X, error, message):
    model = fd.model(lambda: fd.observe("x", Categorical(fd.param("p", (fd.size("chanel"),), simplex))), data=data)()
    with pytest.raises(error, match=message):
        model.explain(X)


def test_a_network_with_numbered_and_isolated_nodes():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 3)))
    fit = models.discrete_network([(0, 1)], nodes=[2]).fit(X, smoothing=0)
    pair, alone = (X.groupby(nodes)[0].transform("size") / 40 for nodes in ([0, 1], [2]))
    np.testing.assert_allclose(fit.free_energy(X), -np.log(pair * alone))
    network = models.discrete_network([(7, 0)], hidden={7: 3}, categories={2: [1, 0]})
    assert categories(schema_of(network, X)) == {"0": 2, "2": (1, 0)}
