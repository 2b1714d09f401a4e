"""Real values: every form of X, the layout of blocks, missing values and moments."""

import dataclasses
import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedecomp.data import Axes, Input, Source, count_samples, slabs, take_samples
from fedecomp.errors import DataError

POSITIVE = (lambda x: x > 0, "a positive number")
SIMPLEX = (lambda x: np.isclose(x.sum(-1), 1), "a vector that sums to 1")


@pytest.fixture(params=[5, slabs.SLAB_CELLS], ids=["small slabs", "one slab"])
def any_slabs(request, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_CELLS", request.param)


def source(X, axes):
    return Source(X, {"x": Axes(tuple(axes.split()))}, {})


def encode(X, axes, plates="", support=None, fixed=None, **options):
    data = source(X, axes)
    spec = data.settle("x", plates=tuple(plates.split()), **{"kind": "real", **options})
    return data.encode([spec], fixed or {}, {"x": support} if support else {})


def whole(data):
    return data.padded(np.arange(len(data)), {plate: int(n.max()) for plate, n in data.lengths.items()})


@pytest.mark.parametrize("seed", range(60))
def test_blocks_and_moments_equal_a_loop_over_samples(seed, any_slabs):
    rng = np.random.default_rng(seed)
    names = list("abc"[: rng.integers(4)])
    plates = [str(name) for name in rng.permutation(names)[: rng.integers(len(names) + 1)]]
    own = [name for name in names if name not in plates]
    sizes, ragged = {name: rng.integers(1, 4) for name in names}, seed % 2
    X = [rng.normal(size=[rng.integers(4) if ragged and n in plates else sizes[n] for n in names]) for _ in range(9)]
    X = [np.where(rng.random(x.shape) < 0.3 * (seed % 3 == 0), np.nan, x) for x in X]
    data = encode(X if ragged else np.array(X), " ".join(names), " ".join(plates))
    kept, picked = rng.permutation(9)[:7], rng.integers(7, size=6)
    block = data.subset(kept).padded(picked, dict.fromkeys(plates, 4))
    values = block.values["x"]
    assert values.shape == (*(sizes[n] for n in own), *[4] * len(plates), 6)
    assert np.isfinite(values).all()
    X = [x.transpose([names.index(name) for name in own + plates]) for x in X]
    expected = np.full(values.shape, np.nan)
    for column, row in enumerate(kept[picked]):
        expected[*map(slice, X[row].shape), column] = X[row]
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(values[known], expected[known])
    assert ("x" in block.present) == any(np.isnan(x).any() for x in X)
    np.testing.assert_array_equal(block.present.get("x", known), known)
    for axis, plate in enumerate(plates, len(own)):
        assert data.subset(kept).lengths[plate].tolist() == [X[row].shape[axis] for row in kept]
    assert data.sample_lengths().tolist() == [
        (~np.isnan(x)).any(tuple(range(len(own)))).sum() if plates else 1 for x in X
    ]

    weights = rng.integers(3, size=7)
    cells = int(np.prod(values.shape[: len(own)]))
    table = np.ma.masked_invalid(np.hstack([X[row].reshape(cells, -1) for row in kept.repeat(weights)]))
    wanted = table.count(axis=1), table.mean(axis=1).filled(0), table.var(axis=1).filled(0)
    for found, expected in zip(data.subset(kept).moments("x", weights), wanted, strict=True):
        assert found.shape == values.shape[: len(own)]
        np.testing.assert_allclose(found.ravel(), expected, atol=1e-12)


TABLE = np.array([[1.0, 0, 2], [0, 3, 0], [4, 5, 0], [0, 0, 6]])
FORMS = {
    "array": TABLE,
    "fortran": np.asfortranarray(TABLE),
    "integers": TABLE.astype(np.uint8),
    "half": TABLE.astype(np.float16),
    "objects": TABLE.astype(object),
    "jax": jnp.asarray(TABLE),
    "bfloat": jnp.asarray(TABLE, jnp.bfloat16),
    "lists": TABLE.tolist(),
    "tuple": tuple(TABLE),
    "trailing": TABLE[..., None],
    "csr": sparse.csr_matrix(TABLE),
    "coo": sparse.coo_array(TABLE),
    "sparse rows": list(sparse.csr_matrix(TABLE)),
    "dict": {"x": TABLE, "unused": list("abcd")},
    "records": [{"x": row} for row in TABLE],
    "table": pd.DataFrame(TABLE, index=[7, 5, 3, 1]),
    "table with a column x": pd.DataFrame(TABLE, columns=list("xyz")),
    "mixed table": pd.DataFrame(TABLE).astype({0: "Int64", 1: "float32"}),
    "cells": pd.DataFrame({"x": list(TABLE), "unused": 1}),
    "series": pd.Series(list(TABLE), index=[7, 5, 3, 1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_counts_and_takes_alike(form):
    X = FORMS[form]
    assert count_samples(X) == len(source(X, "f")) == 4
    assert source(X, "f").size("f") == 3
    np.testing.assert_array_equal(whole(encode(X, "f")).values["x"], TABLE.T)
    taken = take_samples(X, [3, 0, 3])
    assert type(taken) is type(X)
    np.testing.assert_array_equal(whole(encode(taken, "f")).values["x"], TABLE[[3, 0, 3]].T)


@pytest.mark.parametrize(
    "X",
    [
        [[1, None], [3, 4]],
        [[1, pd.NA], [3, 4]],
        [[1, ""], [3, 4]],
        np.ma.array([[1, 9], [3, 4]], mask=[[0, 1], [0, 0]]),
        list(np.ma.array([[1, 9], [3, 4]], mask=[[0, 1], [0, 0]])),
        pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4], "Int64")}),
        pd.DataFrame({"a": [True, 3], "b": ["", "4"]}),
    ],
)
def test_every_spelling_of_missing(X):
    data = encode(X, "f")
    assert data.missing == {"x": 2}
    assert whole(data).present["x"].tolist() == [[True, True], [False, True]]
    assert whole(data).values["x"].tolist() == [[1, 3], [4, 4]]


def test_whole_missing_elements_and_padding_hold_a_valid_vector():
    X = [np.array([[np.nan, np.nan], [0.2, 0.8]]), np.array([[0.6, 0.4]]), [], None]
    data = encode(X, "time f", "time", SIMPLEX)
    assert data.missing == data.subset([1]).missing == {"x": 1}
    assert data.lengths["time"].tolist() == [2, 1, 0, 0]
    np.testing.assert_allclose(whole(data).values["x"].sum(0), 1)


@pytest.mark.parametrize("support", [POSITIVE, SIMPLEX, (lambda x: x == np.floor(x), "whole")])
def test_data_without_any_value_is_filled_inside_the_support(support):
    assert support[0](whole(encode(np.full((2, 3), np.nan), "f", support=support)).values["x"].T).all()


def test_an_input_left_out_of_a_sample_takes_the_other_inputs_length():
    data = Source([{"x": [1, 2], "y": [5, 6]}, {"x": [1, 2, 3]}], dict.fromkeys("xy", Axes(("time",))), {})
    block = whole(data.encode([data.settle(name, plates=("time",), kind="real") for name in "yx"], {}, {}))
    assert block.present["y"].tolist() == [[True, False], [True, False], [False, False]]
    assert "x" not in block.present


def test_a_last_axis_of_one_may_be_left_out():
    assert whole(encode([np.ones(2), np.ones(3)], "time channel", "time")).values["x"].shape == (1, 3, 2)
    assert whole(encode(np.ones((5, 2, 3)), "row column channel", "row column")).values["x"].shape == (1, 2, 3, 5)


def test_float32_stays_and_other_types_widen():
    for dtype, expected in [("f4", "f4"), ("f2", "f8"), ("i8", "f8"), ("?", "f8")]:
        X = np.ones((2, 2), dtype)
        assert whole(encode(X, "f")).values["x"].dtype == whole(encode([*X, None], "f")).values["x"].dtype == expected


def test_moments_are_accurate_far_from_zero_and_exact_for_a_constant(any_slabs):
    noise = np.random.default_rng(0).integers(-1, 2, 300)
    X = np.column_stack([1e9 + noise, np.r_[7.0, np.full(299, 0.1)]])
    _, mean, variance = encode(X, "f").moments("x", np.r_[0, np.full(299, 0.3)])
    assert variance[0] == pytest.approx(noise[1:].var(), rel=1e-12)
    assert (mean[1], variance[1]) == (0.1, 0)


def test_a_memory_map_is_not_copied(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (4000, 250, 4))
    X[::2] = 1
    tracemalloc.start()
    data = encode(X, "time channel", "time", (lambda x: x >= 0, "a number from 0"))
    assert data.moments("x")[1] == pytest.approx(0.5)
    assert data.padded([0, 1], {"time": 256}).values["x"][0, 0].tolist() == [1, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 5


def test_columns_are_matched_by_name_through_json():
    table = pd.DataFrame(TABLE, columns=list("abc"))
    spec = source(table, "f").settle("x", plates=(), kind="real")
    restored = Input(**json.loads(json.dumps(dataclasses.asdict(spec))))
    assert restored == spec and hash(restored) == hash(spec)
    for X in (table[list("cab")], {"x": table[list("bca")]}, TABLE):
        np.testing.assert_array_equal(whole(source(X, "f").encode([spec], {}, {})).values["x"], TABLE.T)
    for X, message in [(table[list("ab")], "lacks the column 'c'"), (table.assign(d=1), "unexpected column 'd'")]:
        with pytest.raises(DataError, match=message):
            source(X, "f").encode([spec], {}, {})
    sequences = whole(encode([table, table[list("cba")]], "time f", "time")).values["x"]
    np.testing.assert_array_equal(sequences[..., 0], sequences[..., 1])


@pytest.mark.parametrize(
    ("X", "axes", "options", "message"),
    [
        ([], "f", {}, "no samples"),
        ("ACGT", "f", {}, r"pass \[sample\]"),
        ({"y": TABLE}, "f", {}, r"'x', but X has only \['y'\]"),
        ({"x": TABLE, "y": [1]}, "f", {}, "'x' has 4, 'y' has 1"),
        ([{"x": [1]}, [1]], "f", {}, "sample 1 is not"),
        (TABLE, "time f", {"plates": "time"}, r"ambiguous.*X\[None\].*X\[\.\.\., None\]"),
        (np.ones((2, 3, 4)), "f", {}, r"\(samples, f\), but each sample has shape \(3, 4\)"),
        (pd.DataFrame({"x": list(TABLE)}), "", {}, "holds arrays"),
        (pd.DataFrame({"x": [1101], "class": ["a"]}), "f", {}, "ambiguous"),
        ([[1, 2], [1, 2], [1]], "f", {}, "length 2 along 'f' in sample 0, but 1 in sample 2"),
        ([[[1]], [[1], [1, 2]]], "a b", {}, "different lengths in sample 1"),
        ([[], []], "f", {}, "empty along 'f'"),
        ([[1, 2], [1]], "t", {"plates": "t", "fixed": {"t": 2}}, "length 1 along 't' in sample 1.*model expects 2"),
        ([[[1, 2]], [], [[1, 2], [3, -np.inf]]], "t f", {"plates": "t"}, r"'x' holds -inf in sample 2 \(t 1, f 1\)"),
        (TABLE, "f", {"support": POSITIVE}, r"holds 0 in sample 0 \(f 1\), but expected a positive number"),
        ([[0.5, np.nan], [0.5, 0.5], [0.5, 1]], "f", {"support": SIMPLEX}, r"\[0.5, 1\] in sample 2, but"),
        (pd.DataFrame({"a": [1, 2], "b": ["1.5", "?"]}), "f", {}, r"'\?' in sample 1 \(column 'b'\)"),
        (np.array([[1j]]), "f", {}, "'1j' in sample 0"),
        ([1, None], "", {"optional": False}, "nan in sample 1.*cannot be missing"),
        ([1, 2.5], "", {"kind": "integer"}, "2.5 in sample 1, but expected a whole number"),
        ([1, 2**40], "", {"kind": "integer"}, f"{2**40} in sample 1"),
    ],
)
def test_bad_data_is_named(X, axes, options, message, any_slabs):
    with pytest.raises(DataError, match=message):
        encode(X, axes, **options)


def test_inputs_must_agree_and_be_named():
    declared = dict.fromkeys("xy", Axes(("time",)))
    specs = [Input(name, ("time",), plates=("time",)) for name in "xy"]
    with pytest.raises(DataError, match=r"'y' has length 3 along 'time' in sample 1, but input 'x' has 2"):
        Source({"x": np.ones((2, 2)), "y": [[1, 2], [1, 2, 3]]}, declared, {}).encode(specs, {}, {})
    with pytest.raises(DataError, match=r"\['x', 'y'\], but X holds only one"):
        Source(np.ones(3), {}, {}).encode([Input("x"), Input("y")], {}, {})
    with pytest.raises(DataError, match="length 3 along 'f' in sample 0, but the model expects 2"):
        source(TABLE, "f").encode([Input("x", ("f",), shape=(2,))], {}, {})


def test_questions_about_the_data():
    data = source({"x": [[0.5], [1, 2]], "u": [3, 1]}, "time")
    assert data.has("u") and not data.has("v")
    assert not data.is_labelled("u")
    assert data.encode([data.settle("u", plates=(), kind="integer")], {}, {}).extent == {"u": (1, 3)}
    with pytest.raises(DataError, match="along 'time'"):
        data.size("time")
    for other in (data, source(TABLE, "f")):
        with pytest.raises(KeyError):
            other.size("chanel")
