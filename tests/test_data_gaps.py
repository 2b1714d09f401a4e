"""Missing values: which samples have partial ones, and sequences padded with them."""

import numpy as np
import pytest
from numpyro.distributions import Normal

import fedecomp as fd
from fedecomp import models
from fedecomp.data import Axes, Source, slabs
from fedecomp.errors import DataError


def encoded(X):
    source = Source(X, {"x": Axes(("time", "channel"))}, {})
    return source.encode([source.settle("x", plates=("time",), kind="real")], {}, {})


def test_partly_missing_samples_in_views_and_stretches():
    X = [np.ones((length, 2)) for length in (4, 0, 6, 3)]
    X[0][1] = np.nan
    X[2][4, 0] = np.nan
    data = encoded(X)
    assert data.partly_missing().tolist() == [False, False, True, False]
    assert data.subset([2, 0, 2]).partly_missing().tolist() == [True, False, True]
    stretches = data.cut(np.array([2, 2, 0]), np.array([0, 3, 0]), np.array([3, 3, 4]))
    assert stretches.partly_missing().tolist() == [False, True, False]
    assert not encoded(X[:2]).partly_missing().any()


@pytest.mark.parametrize("slab", [7, slabs.SLAB_CELLS])
@pytest.mark.parametrize("form", [np.asarray, list, np.ma.masked_invalid])
@pytest.mark.parametrize("plates", ["a", "b", "ab", "ba", "cab"])
def test_padding_is_cut_off_as_by_a_loop(plates, form, slab, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_CELLS", slab)
    rng = np.random.default_rng(0)
    X = np.full((12, 4, 3, 2), np.nan)
    for x in X:
        corner = x[: rng.integers(5), : rng.integers(1, 4)]
        corner[...] = np.where(rng.random(corner.shape) < 0.3, np.nan, rng.normal(size=corner.shape))
    source = Source(form(X), {"x": Axes(tuple("abc"))}, {})
    data = source.encode([source.settle("x", plates=tuple(plates), kind="real")], {}, {}, padded=plates)

    order = ["abc".index(axis) + 1 for axis in (*(axis for axis in "abc" if axis not in plates), *plates)]
    expected = X.transpose(*order, 0)
    observed = ~np.isnan(expected).all(axis=tuple(range(3 - len(plates))))
    assert data.sample_lengths().tolist() == observed.reshape(-1, 12).sum(0).tolist()
    for axis, plate in enumerate(plates):
        assert data.lengths[plate].tolist() == [
            np.nonzero(observed[..., i])[axis].max(initial=-1) + 1 for i in range(12)
        ]
    whole = dict(zip("abc", X.shape[1:], strict=True))
    for view in (data, data.untrimmed(), data.untrimmed(plates[0])):
        for rows in ([5, 0, 5, 9], np.arange(12)):
            block = view.padded(rows, whole)
            np.testing.assert_array_equal(np.where(block.present["x"], block.values["x"], np.nan), expected[..., rows])
    assert all((data.untrimmed().lengths[plate] == whole[plate]).all() for plate in plates)


def padded(sequences, length=30):
    return np.array([np.pad(x, [(0, length - len(x)), (0, 0)], constant_values=np.nan) for x in sequences])


SEQUENCES = [np.random.default_rng(n).normal(size=(n, 2)) for n in (8, 5, 8, 7, 6, 8)]


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("model", [models.gaussian_hmm(2), models.autoregressive_hmm(2)], ids=repr)
def test_a_padded_sequence_gives_what_the_sequence_gives(model):
    fit, plain = (model.fit(X, max_iter=3, random_state=0) for X in (padded(SEQUENCES), SEQUENCES))
    np.testing.assert_allclose(fit.history, plain.history)
    assert fit.lengths(padded(SEQUENCES)).tolist() == list(map(len, SEQUENCES))
    found, expected = (fit.decompose(X, keep={"time": 2}).values for X in (padded(SEQUENCES), SEQUENCES))
    np.testing.assert_allclose(found, expected)


def test_results_for_each_step_cover_the_padding():
    X = padded(SEQUENCES, 10)
    fit = models.gaussian_hmm(2).fit(X, max_iter=0, random_state=0)
    posterior = fit.posterior(X)["z"]
    assert posterior.shape == (6, 10, 2)
    np.testing.assert_allclose(posterior[:, 9], posterior[:, 8] @ fit.params["transition"])
    by_step = fit.decompose(X, "total", keep=["time"]).values
    assert by_step.shape == (6, 10)
    np.testing.assert_allclose(by_step.sum(1), fit.free_energy(SEQUENCES))


@fd.model(data={"x": "time", "u": "time"})
def regression(size=None):
    slope = fd.param("slope")
    with fd.plate("time", size):
        fd.observe("x", Normal(slope * fd.given("u"), 1.0))


@pytest.mark.parametrize("size", [None, 4])
def test_length_counts_observations_and_not_covariates(size):
    fit = regression(size).with_params({"slope": 2.0})
    X = {"x": [[1, np.nan, 3, np.nan], [np.nan] * 4], "u": np.ones((2, 4))}
    assert fit.lengths(X).tolist() == [2, 0]
    np.testing.assert_allclose(fit.free_energy(X), [np.log(2 * np.pi) + 1, 0])
    with pytest.raises(DataError, match=r"'u' holds nan in sample 0 \(time 1\)"):
        fit.lengths(X | {"u": X["x"]})


def test_a_result_for_each_step_needs_a_covariate_at_each():
    fit, X = regression().with_params({"slope": 2.0}), {"x": [[1, np.nan]], "u": [[1, np.nan]]}
    assert fit.lengths(X).tolist() == [1]
    with pytest.raises(DataError, match="without its padding"):
        fit.decompose(X, "total", keep=["time"])
