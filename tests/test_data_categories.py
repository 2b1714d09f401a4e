"""Codes, labels and counts."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedecomp.data import Axes, Source, slabs, take_samples
from fedecomp.errors import DataError, DeclarationError


def source(X, axes="", categories=None, counts=False):
    return Source(X, {"x": Axes(tuple(axes.split()), counts)}, {} if categories is None else {"x": categories})


def settle(X, axes="", categories=None, counts=False, plates=None, size=None):
    data = source(X, axes, categories, counts)
    plates = tuple((plates or axes).split())
    return data.settle("x", plates=plates, kind="category", size=size or data.size("x"), sized_by_data=size is None)


def encode(X, spec):
    return source(X, " ".join(spec.axes), counts=spec.counts).encode([spec], {}, {})


def codes(X, spec):
    """The codes by sample, with -1 where one is missing."""
    data = encode(X, spec)
    block = data.padded(np.arange(len(data)), {plate: int(n.max()) for plate, n in data.lengths.items()})
    values, present = block.values["x"], block.present.get("x", True)
    assert values.dtype == np.int32 and not np.where(present, 0, values).any()
    return np.moveaxis(np.where(present, values, -1), -1, 0).tolist()


@pytest.mark.parametrize(
    "X",
    [
        [1, 0, None, 1],
        np.array([1, 0, np.nan, 1]),
        [True, False, None, True],
        ["b", "a", np.nan, "b"],
        np.array(["yes", "no", "", "yes"]),
        np.array([b"b", b"a", b"", b"b"]),
        np.ma.array(list("bazb"), mask=[0, 0, 1, 0]),
        ["x", 7, pd.NA, "x"],
        pd.Series(["b", "a", None, "b"], dtype="string"),
        pd.Series([1, 0, None, 1], dtype="Int8"),
        pd.Series([True, False, None, True], dtype="boolean"),
        pd.Series(pd.to_datetime(["2021", "2020", None, "2021"])),
        pd.Categorical(["a", "z", None, "a"], categories=["z", "a"]),
        pd.DataFrame({"x": pd.Categorical([10, 30, None, 10], categories=[30, 10])}),
        [{"x": "b"}, {"x": "a"}, {}, {"x": np.array("b")}],
    ],
)
def test_every_spelling_gives_the_clean_codes(X):
    spec = settle(X)
    assert spec.size == 2
    assert codes(X, spec) == [1, 0, -1, 1]


@pytest.mark.parametrize(
    "X",
    [
        ["GAé", "AAG"],
        np.array(["GAé", "AAG"]),
        pd.Series(["GAé", "AAG"]),
        pd.DataFrame({"x": ["GAé", "AAG"]}),
        ["GAé", list("AAG")],
        np.array([list("GAé"), list("AAG")]),
        pd.DataFrame([list("GAé"), list("AAG")]),
    ],
)
def test_a_string_along_an_axis_is_its_characters(X):
    spec = settle(X, "time")
    assert spec.labels == ("A", "G", "é") and source(X, "time").is_labelled("x")
    assert codes(X, spec) == [[1, 0, 2], [0, 0, 1]]


def test_words_grids_and_empty_strings():
    words = [["to", "be"], ["be", None]]
    assert codes(words, settle(words, "time")) == [[1, 0], [0, -1]]
    for grid in ([["ab", "bb"]], np.array([["ab", "bb"]])):
        assert codes(grid, settle(grid, "row column")) == [[[0, 1], [1, 1]]]
    X = ["ab", "", np.nan, []]
    assert encode(X, settle(X, "time")).lengths["time"].tolist() == [2, 0, 0, 0]


def test_the_order_of_labels():
    X = pd.Series(["b", "a"], dtype=pd.CategoricalDtype(["c", "b", "a"]))
    assert settle(X).labels == ("c", "b", "a")
    assert settle([X, X[:1]], "time").labels == ("c", "b", "a")
    assert codes(X, settle(X, categories="bad")) == [0, 1]
    assert codes(X.astype(pd.CategoricalDtype(["a", "b"])), settle(X)) == [1, 2]
    assert codes([2, 0], settle(X)) == [2, 0]
    assert codes(np.float32([0.1, 5]), settle([5], categories=[5, 0.1])) == [1, 0]
    assert source(np.zeros(3, bool)).size("x") == 2


@pytest.mark.parametrize("labels", [[30, 10, 20], ["30", "10", "many"], [True, False, "maybe"], ["True", "False"]])
def test_labels_survive_a_csv_file(labels):
    table = pd.DataFrame({"x": [labels[1], None, labels[0]], "other": 1}, dtype=object)
    read = pd.read_csv(io.StringIO(table.to_csv()))
    assert codes(read, settle(table, categories=labels)) == [1, -1, 0]


@pytest.mark.parametrize(("seen", "X"), [(["a", "b"], ["b", "c"]), ([0, 1], [1, 2]), (pd.Categorical([4, 6]), [6, 5])])
def test_a_new_value_is_missing_where_categories_were_inferred(seen, X):
    with pytest.warns(UserWarning, match=f"1 value.*{X[1]!r} in sample 1"):
        assert codes(X, settle(seen)) == [1, -1]


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (["AC", "AN"], {"categories": "ACGT"}, r"'x' holds 'N' in sample 1 \(time 1\), but expected one of \['A', "),
        ([[10], [15]], {"categories": [10, 20]}, "15 in sample 1"),
        ([[10], [np.inf]], {"categories": [10, 20]}, "inf in sample 1"),
        ([[0], [1, 3]], {"size": 3}, "3 in sample 1.*from 0 to 2"),
        ([[0], [1, -1]], {}, "-1 in sample 1"),
        ([[0], [0.5]], {}, "0.5 in sample 1"),
        ([[0], [np.inf]], {}, "inf in sample 1"),
        ([[0], [2**40]], {}, f"{2**40} in sample 1"),
        (["abc"], {"size": 2}, "3 categories.*table has 2"),
        ([[None]], {}, "categories are unknown"),
    ],
)
def test_a_bad_category_is_named(X, options, message):
    with pytest.raises(DataError, match=message):
        encode(X, settle(X, "time", **options))


def test_declared_categories_are_distinct():
    with pytest.raises(DeclarationError, match="distinct"):
        settle([1], categories=[1, 1.0])


def check_counts(X, samples, axes, plates):
    """Compare the dataset of X with `samples`, dense arrays of (*outer plates, categories)."""
    spec = settle(X, axes, counts=True, plates=plates)
    *outer, bag = spec.plates
    samples = [x.transpose([spec.axes.index(plate) for plate in spec.plates]) for x in samples]
    data = encode(X, spec)
    assert data.lengths[bag].tolist() == [(x > 0).sum(-1).max(initial=0) for x in samples]
    np.testing.assert_allclose(data.sample_lengths(), [x.sum() for x in samples])
    assert data.density("x") == pytest.approx(np.mean(np.concatenate(samples, axis=None) > 0))
    picked, lengths = [3, 0, 0, 2, 1], dict.fromkeys(outer, 4)
    expected = np.zeros((*lengths.values(), spec.size, len(picked)))
    for column, row in enumerate(picked):
        expected[*map(slice, samples[row].shape), column] = samples[row]
    dense = data.padded(picked, lengths, dense=True)
    assert not dense.values and not dense.present
    np.testing.assert_array_equal(dense.counts[bag], expected)
    block = data.padded(picked, {**lengths, bag: int(data.lengths[bag].max())})
    one_hot = np.eye(spec.size)[block.values["x"]]
    np.testing.assert_array_equal(np.einsum("...ts,...tsc->...cs", block.counts[bag], one_hot), expected)


def random_counts(rng, *shape):
    return rng.poisson(0.7, shape) / 2


@pytest.mark.parametrize("slab", [3, slabs.SLAB_CELLS])
@pytest.mark.parametrize(
    "form", [np.asarray, list, pd.DataFrame, sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix]
)
def test_counts_in_every_form(form, slab, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_CELLS", slab)
    table = random_counts(np.random.default_rng(0), 5, 6)
    table[2] = 0
    check_counts(form(table), table, "token", "token")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_counts_with_ragged_regions(form):
    rng = np.random.default_rng(1)
    samples = [random_counts(rng, regions, 6) for regions in (2, 0, 4, 1)]
    check_counts([form(x) for x in samples], samples, "region token", "region token")


def test_counts_with_outer_plates_in_another_order():
    table = random_counts(np.random.default_rng(2), 4, 2, 3, 5)
    for X in (table, sparse.coo_array(table)):
        check_counts(X, table, "row column token", "column row token")
        check_counts(take_samples(X, slice(None, None, -1)), table[::-1], "row column token", "row column token")


def test_untidy_counts_are_tidied_in_a_copy():
    expected = np.array([[0, 0, 200], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    values = np.int8([100, 0, 100, 1])
    coo = sparse.coo_array((values, ([0, 0, 0, 2], [2, 1, 2, 0])), shape=(4, 3))
    for X in (coo, sparse.csr_matrix((values, [2, 1, 2, 0], [0, 3, 3, 4, 4]), shape=(4, 3))):
        before = copy.deepcopy(X)
        check_counts(X, expected, "token", "token")
        np.testing.assert_array_equal(X.data, before.data)
    check_counts([[0, np.nan, 200], None, [1, 0, None], [0, 0, 0]], expected, "token", "token")


def test_a_wide_sparse_matrix_is_never_dense():
    X = sparse.csr_array(([2.0], ([1], [10**9 - 1])), shape=(1000, 10**9))
    block = encode(X, settle(X, "token", counts=True)).padded([1, 0], {"token": 1})
    assert block.values["x"].tolist() == [[10**9 - 1, 0]] and block.counts["token"].tolist() == [[2, 0]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.csr_array([[1, 0, 0], [0, 2, -1]]), r"'x' holds -1 in sample 1 \(column 2\)"),
        (np.array([[1, np.inf, 0]]), "inf in sample 0"),
        (np.ones((2, 2)), "2 columns of counts, but the model has 3"),
        (np.ones((2, 4)), "4 columns of counts"),
        ([["to", "be", "or"]], "holds labels"),
    ],
)
def test_bad_counts_are_named(X, message):
    with pytest.raises(DataError, match=message):
        encode(X, settle(np.ones((1, 3)), "token", counts=True))


def test_a_bag_has_no_size():
    data = source(np.ones((1, 3)), "token", counts=True)
    with pytest.raises(DeclarationError, match=r"fd.size\('x'\)"):
        data.size("token")
    with pytest.raises(DeclarationError, match="cannot have a size"):
        data.encode([data.settle("x", plates=("token",), kind="category")], {"token": 3}, {})
