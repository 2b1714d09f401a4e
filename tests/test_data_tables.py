"""Tables of pandas, polars and pyarrow, and every sparse format, read as the plain array that they stand for."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fedecomp.models import discrete_network, gaussian_hmm, gaussian_mixture
from numpyro.distributions import Normal, constraints
from scipy import sparse
from test_data import TABLE, encode, source, whole
from test_data_categories import check_counts, codes, settle

import fedecomp as fd
from fedecomp.data import count_samples, take_samples
from fedecomp.errors import DataError

LIBRARIES = {
    "pandas": lambda columns: pa.table(columns).to_pandas(),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda columns: pl.from_arrow(pa.table(columns)),
    "pyarrow": pa.table,
    "record batch": pa.record_batch,
}


@pytest.fixture(params=LIBRARIES)
def table(request):
    return LIBRARIES[request.param]


def cells(data):
    """The samples' values, with NaN where they are missing or padded."""
    block = whole(data)
    return np.moveaxis(np.where(block.present.get("x", True), block.values["x"], np.nan), -1, 0)


def test_columns_are_matched_by_name(table):
    spec = source(table(dict(zip("abc", TABLE.T, strict=True))), "f").settle("x", plates=(), kind="real")
    shuffled = table({"c": TABLE[:, 2], "a": TABLE[:, 0].astype(int), "b": TABLE[:, 1]})
    assert count_samples(shuffled) == 4
    for rows in ([3, 0, 3], slice(1, 3), np.array([True, False, True, True])):
        np.testing.assert_array_equal(
            cells(source(take_samples(shuffled, rows), "f").encode([spec], {}, {})), TABLE[rows]
        )
    assert count_samples(take_samples(shuffled, [])) == 0
    with pytest.raises(DataError, match="lacks the column 'b'"):
        source(table({"a": [1], "c": [2]}), "f").encode([spec], {}, {})


def test_a_fit_gives_one_free_energy_for_every_library():
    X = np.random.default_rng(0).normal([0, 10, 100], size=(30, 3))
    fit = gaussian_mixture(2).fit(pl.DataFrame(X, schema=list("abc")), random_state=0)
    for table in LIBRARIES.values():
        shuffled = table({"c": X[:, 2], "a": X[:, 0], "b": X[:, 1]})
        np.testing.assert_allclose(fit.free_energy(shuffled), fit.free_energy(X))


@pytest.mark.parametrize("other", [[0.5, 1.5, 2.5], [4, None, 6], [True, None, False], ["4", None, "6"]])
@pytest.mark.parametrize("column", [[1, None, 0], [True, None, False], [Decimal(1), None, Decimal(0)], [None] * 3])
def test_nulls_are_missing(table, column, other):
    expected = np.array([column, other], dtype=float).T
    np.testing.assert_array_equal(cells(encode(table({"a": column, "b": other}), "f")), expected)
    np.testing.assert_array_equal(cells(encode(table({"x": column, "b": other}), "")), expected[:, 0])


@pytest.mark.parametrize(
    "column",
    [
        ["b", "a", None, "b"],
        [1, 0, None, 1],
        [True, False, None, True],
        [datetime.date(2021, 1, 1), datetime.date(2020, 1, 1), None, datetime.date(2021, 1, 1)],
        pa.array([datetime.datetime(2021, 1, 1, 5), 0, None, datetime.datetime(2021, 1, 1, 5)], pa.timestamp("ns")),
        pa.DictionaryArray.from_arrays([1, 0, None, 1], ["a", "b"]),
    ],
    ids=["text", "integers", "booleans", "dates", "times", "dictionary"],
)
def test_a_column_of_labels(table, column):
    X = table({"x": column, "other": [0.5] * 4})
    for form in (X, X["x"], {"x": X["x"]}):
        assert codes(form, settle(X)) == [1, 0, -1, 1]
        assert codes(take_samples(form, [2, 0]), settle(X)) == [-1, 1]
    items = table({"a": column, "b": column})
    assert codes(items, settle(items, "item")) == [[1, 1], [0, 0], [-1, -1], [1, 1]]


def test_stated_categories_keep_their_order():
    values, order = ["mid", "low", None], ("low", "mid", "high")
    for column in (
        pd.Series(pd.Categorical(values, order, ordered=True)),
        pl.Series(values, dtype=pl.Enum(order)),
        pa.array(pd.Categorical(values, order)),
    ):
        assert settle(column).labels == order and codes(column, settle(column)) == [1, 0, -1]
    elsewhere = pl.Series(["other", "words"], dtype=pl.Categorical)
    assert settle(pl.Series(values, dtype=pl.Categorical)).labels == ("low", "mid")
    assert settle(elsewhere).labels == ("other", "words")


def test_cells_that_are_lists(table):
    X = table({"x": [[1.0, None, 3.0], None, [], [4.0]], "other": list("abcd")})
    assert encode(X, "time", "time").lengths["time"].tolist() == [3, 0, 0, 1]
    np.testing.assert_array_equal(cells(encode(X, "time", "time"))[0], [1, np.nan, 3])
    nested = table({"x": [[[1, 2], [3, 4]], [[5, 6], [None, 8]]]})
    np.testing.assert_array_equal(cells(encode(nested, "f g")), [[[1, 2], [3, 4]], [[5, 6], [np.nan, 8]]])
    fixed = table({"x": pa.array(TABLE.tolist(), pa.list_(pa.float64(), 3)), "other": [1] * 4})
    np.testing.assert_array_equal(cells(encode(take_samples(fixed, [2, 1]), "f")), TABLE[[2, 1]])
    words = table({"x": [["to", "be"], ["be", None]]})
    assert codes(words, settle(words, "time")) == [[1, 0], [0, -1]]
    structs = table({"row": [{"x": 2.0}, {"x": 3.0}]})["row"]
    assert cells(encode(structs, "")).tolist() == [2, 3]


def test_a_list_of_tables(table):
    X = [table({"a": [1, 2], "b": [3.5, 4.5]}), table({"b": [7.5, 8.5], "a": [5, 6]})]
    X += [table({"b": [0.5, None], "a": [9, 0]}), table({"b": [0.5, 1.5], "a": [None, 1]})]
    expected = [[[1, 3.5], [2, 4.5]], [[5, 7.5], [6, 8.5]], [[9, 0.5], [0, np.nan]], [[np.nan, 0.5], [1, 1.5]]]
    np.testing.assert_array_equal(cells(encode(X, "time f", "time")).swapaxes(1, 2), expected)


def test_row_labels_and_repeated_names():
    stored = pa.Table.from_pandas(pd.DataFrame(TABLE, index=[7, 5, 3, 0]))
    repeated = pd.DataFrame(TABLE, columns=list("aab"))
    for X in (stored, pl.from_arrow(stored), repeated, pa.table(list(TABLE.T), names=list("aab"))):
        np.testing.assert_array_equal(cells(encode(take_samples(X, [1, 0]), "f")), TABLE[[1, 0]])
    with pytest.raises(DataError, match="several columns named 'x'"):
        encode(pd.DataFrame(TABLE, columns=list("xxb")), "")


def test_a_lazy_table_is_refused():
    lazy = pl.LazyFrame({"x": [1.0]})
    for X in (lazy, {"x": lazy}, [lazy]):
        with pytest.raises(DataError, match=r"LazyFrame.*collect\(\)"):
            encode(X, "f")


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("layout", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_every_sparse_format(kind, layout):
    X = kind(TABLE).asformat(layout)
    check_counts(X, TABLE, "token", "token")
    check_counts({"x": take_samples(X, [3, 0, 3, 1])}, TABLE[[3, 0, 3, 1]], "token", "token")
    check_counts([X] * 4, [TABLE] * 4, "region token", "region token")
    np.testing.assert_array_equal(cells(encode(X, "f")), TABLE)


@pytest.mark.parametrize("column", [pl.Series, list, lambda cells: pd.array(cells, "Int64")])
def test_long_ids_are_never_rounded_to_one_label(column):
    model, ids = discrete_network([], nodes=["id"]), [2**60 + 1, 2**60 + 2, 2**60 + 3]
    assert "3 states" in model.explain({"id": column(ids)})
    assert "3 states" in model.explain({"id": [*map(str, ids), None]})
    with pytest.raises(DataError, match="more digits than float64 holds"):
        model.explain({"id": column([*ids, None])})


def test_a_row_of_a_table_is_matched_by_name():
    table = pd.DataFrame(np.random.default_rng(0).normal([0, 9], size=(20, 2)), columns=["a", "b"])
    fitted = gaussian_mixture(1).fit(table)
    assert fitted.free_energy([table[["b", "a"]].iloc[0]]) == pytest.approx(fitted.free_energy(table.to_numpy())[:1])


def test_records_inside_a_column_are_refused():
    with pytest.raises(DataError, match="records with named fields"):
        gaussian_hmm(2).explain(pl.DataFrame({"x": [[{"a": 0.5, "b": 1.5}] * 3]}))
    with pytest.raises(DataError, match="records with named fields"):
        discrete_network([], nodes=["a"]).explain(pa.Table.from_pandas(pd.DataFrame({"a": pd.cut([1, 2, 3], 2)})))


@fd.model()
def doses():
    dose, scale = fd.given("dose"), fd.param("scale", fd.size("dose"), constraints.positive)
    fd.observe("y", Normal(fd.param("slope") * dose, scale[dose]))


def test_a_body_never_computes_with_the_codes_of_numbers():
    with pytest.raises(DataError, match="categorical column of the numbers"):
        doses().explain({"dose": pd.Categorical([2, 4, 8]), "y": [6.0, 12.0, 24.0]})


def test_lists_that_a_csv_file_made_text_are_named():
    with pytest.raises(DataError, match="lists that are written as text"):
        gaussian_hmm(2).explain(pd.DataFrame({"x": ["[1.25, 2.5]", "[0.5]"]}))
