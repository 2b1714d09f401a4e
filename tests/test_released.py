"""Whatever a release saved opens whole, and gives the results that it gave then. `released.py` made the files."""

import lzma
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import released
import released_0_2_0
from numpy.testing import assert_allclose, assert_array_equal
from released import CHECKPOINTS, ESTIMATORS, FITS, KNOWN, PICKLED_FITS
from sklearn.base import clone

import fedecomp as fd

FOLDER = Path(__file__).with_name("files") / "0.1.0"
FOLDER_0_2_0 = FOLDER.with_name("0.2.0")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_as_released(results, name, folder=FOLDER):
    with np.load(folder / "results.npz") as stored:
        expected = {key.removeprefix(f"{name}/"): stored[key] for key in stored if key.startswith(f"{name}/")}
    assert results.keys() == expected.keys()
    for key, value in expected.items():
        if value.dtype.kind == "f":
            tolerance = 1e-4 if value.dtype == np.float32 else 1e-8
            if name == "resumed-factorial_hmm" and key.startswith("params.mean"):
                tolerance = 1e-6  # Only the sum of the chains' means is determined; rounding moves the rest.
            assert_allclose(results[key], value, rtol=tolerance, atol=tolerance, err_msg=key)
        else:
            assert_array_equal(results[key], value, err_msg=key)


def unpickled(name, folder=FOLDER):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", FITS)
def test_a_saved_fit(name):
    case = FITS[name]
    fitted = fd.load(FOLDER / f"{name}.fedecomp", model=getattr(released, name, None))
    assert fitted.model == case.model
    assert_as_released(released.fit_results(fitted, case.X, case.goes_on), name)


@pytest.mark.parametrize("name", PICKLED_FITS)
def test_a_pickled_fit(name):
    case = FITS[name]
    assert_as_released(released.fit_results(unpickled(name), case.X, case.goes_on), name)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path):
    path = tmp_path / "checkpoint"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.checkpoint.xz").read_bytes()))
    stored = fd.load(path).history
    resumed = FITS[name].make(max_iter=6, checkpoint=path)
    assert_array_equal(resumed.history[:3], stored)
    assert_as_released(released.learned(resumed), f"resumed-{name}")


@pytest.mark.parametrize("name", KNOWN)
def test_known_parameters(name):
    for fitted in (unpickled(f"known-{name}"), fd.load(FOLDER / f"known-{name}.fedecomp")):
        assert_as_released(released.fit_results(fitted, KNOWN[name][2]), f"known-{name}")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickled_estimator(name):
    estimator, X = unpickled(name), ESTIMATORS[name].X
    assert_as_released(released.estimator_results(estimator, X), name)
    assert_as_released(released.estimator_results(pickle.loads(pickle.dumps(estimator)), X), name)
    if "classifier" in estimator.get_params(deep=False):
        estimator.classifier = None  # One of scikit-learn's can be cloned only by the version that pickled it.
    assert repr(clone(estimator)) == repr(estimator)


@pytest.mark.parametrize("name", released_0_2_0.PICKLED_FITS)
def test_a_fit_that_release_0_2_0_pickled(name):
    case, fitted = released_0_2_0.PICKLED_FITS[name], unpickled(name, FOLDER_0_2_0)
    for each in (pickle.loads(pickle.dumps(fitted)), fitted):
        assert_as_released(released.fit_results(each, case.X, case.goes_on), name, FOLDER_0_2_0)


@pytest.mark.parametrize("name", released_0_2_0.PICKLED_ESTIMATORS)
def test_an_estimator_that_release_0_2_0_pickled(name):
    estimator, X = unpickled(name, FOLDER_0_2_0), released_0_2_0.PICKLED_ESTIMATORS[name].X
    assert_as_released(released.estimator_results(estimator, X), name, FOLDER_0_2_0)


def test_a_fit_with_an_invalid_automatic_q_opens_under_a_valid_one():
    fitted, X = fd.load(FOLDER / "invalid-q.fedecomp", model=released.driven_units), released.SERIES.swapaxes(1, 2)
    assert_allclose(fitted.free_energy(X), fitted.model.with_params(fitted.params).free_energy(X), rtol=1e-9)


def test_format_version_2(tmp_path):
    """The release's fit of `doses`, saved again, and its checkpoint of `factorial_hmm` after one more step."""
    fitted = fd.load(FOLDER.parent / "version2.fedecomp", model=released.doses)
    assert_as_released(released.fit_results(fitted, FITS["doses"].X), "doses")
    path = shutil.copy(FOLDER.parent / "version2.checkpoint", tmp_path)
    assert fd.load(path).n_iter == 4
    assert_as_released(
        released.learned(FITS["factorial_hmm"].make(max_iter=6, checkpoint=path)), "resumed-factorial_hmm"
    )


def test_an_estimators_saved_models():
    fits = fd.load(FOLDER / "classes.fedecomp")
    assert_as_released({str(label): fit.free_energy(released.TABLE) for label, fit in fits.items()}, "classes")


def test_format_version_3_keeps_the_number_of_starts(tmp_path):
    """The file holds the parameters of the release's `factorial_hmm`, for which the second start helps two samples."""
    X, old = FITS["factorial_hmm"].X, fd.load(FOLDER / "factorial_hmm.fedecomp")
    old.save(tmp_path / "again")
    assert_array_equal(fd.load(tmp_path / "again").free_energy(X), old.free_energy(X))
    gains = old.free_energy(X) - fd.load(FOLDER.parent / "version3.fedecomp").free_energy(X)
    assert np.flatnonzero(gains > 0.1).tolist() == [100, 101]
    assert gains.min() > -1e-6


def test_format_version_4_opens_and_goes_on(tmp_path):
    """A checkpoint of `gaussian_hmm` after five accelerated steps, which is also a fit with floors."""
    case, path = FITS["gaussian_hmm"], shutil.copy(FOLDER.parent / "version4.checkpoint", tmp_path)
    stored = fd.load(path)
    assert_allclose(stored.free_energy(case.X).sum(), 93.66544932066905, rtol=1e-10)
    resumed = case.model.fit(case.X, n_init=1, random_state=0, checkpoint=path)
    assert_array_equal(resumed.history[:5], stored.history)
    assert resumed.converged and abs(resumed.history[-1] - 93.8159554) < 1e-3
