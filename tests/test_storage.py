"""Saved fits and checkpoints."""

import functools
import json
import pickle
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import positive, simplex
from scipy.special import logsumexp
from stepping import count_steps

import fedecomp as fd
from fedecomp import models

VERSION_1 = Path(__file__).with_name("files") / "version1.fedecomp"
WORDS = ["abba", "cab", "abcabc", "bb", "acca"]
POINTS = np.random.default_rng(0).normal(size=(60, 2)) + 3 * (np.arange(60) % 2)[:, None]
COUNTS = np.random.default_rng(1).poisson(2.0, size=(20, 9))


@fd.model(data={"x": "channel"})
def mine(parts, tied=False):
    mean = fd.param("mean", (parts, fd.size("channel")))
    scale = fd.param("scale", (parts,), positive)
    z = fd.latent("z", Categorical(fd.param("weight", (parts,), simplex)))
    fd.observe("x", Normal(mean[0] if tied else mean[z], scale[z]))


@functools.cache
def hmm():
    return models.categorical_hmm(2).fit(WORDS, max_iter=5, tol=0, random_state=0)


def assert_same(a, b, X):
    assert a.model == b.model and a.converged == b.converged
    assert_array_equal(a.history, b.history)
    assert a.params.keys() == b.params.keys()
    for name, value in a.params.items():
        assert_array_equal(value, b.params[name])
    assert a.decompose(X).columns == b.decompose(X).columns
    assert_allclose(a.decompose(X).values, b.decompose(X).values, rtol=1e-12)


def test_a_shipped_model_comes_back_with_its_categories(tmp_path):
    hmm().save(tmp_path / "fit")
    assert_same(hmm(), fd.load(tmp_path / "fit"), ["cb", "c"])
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_pickle_and_joblib(tmp_path):
    joblib.dump(hmm(), tmp_path / "fit")
    for copy in (pickle.loads(pickle.dumps(hmm())), joblib.load(tmp_path / "fit")):
        assert_same(hmm(), copy, WORDS)


def test_q_and_parameter_posteriors_are_stored(tmp_path):
    model = mine(2).with_q(fd.mean_field(fd.posterior("mean", "weight")))
    fit = model.fit(POINTS, max_iter=4, tol=0, random_state=0)
    fit.save(tmp_path / "fit")
    loaded = fd.load(tmp_path / "fit", model=mine)
    assert_same(fit, loaded, POINTS)
    assert_array_equal(loaded.param_posteriors["mean"].scale, fit.param_posteriors["mean"].scale)
    assert_same(fit.partial_fit(POINTS), loaded.partial_fit(POINTS), POINTS)


def test_a_users_model_is_asked_for_and_checked(tmp_path):
    mine(2).fit(POINTS, max_iter=2, tol=0).save(tmp_path / "fit")
    with pytest.raises(fd.FormatError, match="model=mine"):
        fd.load(tmp_path / "fit")
    for other, name in ((mine(3), "'mean'"), (models.gaussian_mixture(2), "'mean'")):
        with pytest.raises(fd.FormatError, match=name):
            fd.load(tmp_path / "fit", model=other)


def test_a_body_that_computes_something_else_is_refused(tmp_path):
    mine(2).fit(POINTS, max_iter=2, tol=0).save(tmp_path / "fit")
    with pytest.raises(fd.FormatError, match="'x'"):
        fd.load(tmp_path / "fit", model=mine(2, tied=True))


def test_an_estimators_models_come_back_by_class(tmp_path):
    classifier = fd.GenerativeClassifier(models.categorical_hmm(2), priors="equal", max_iter=3, tol=0)
    classifier.fit(WORDS, list("xyxyx"))
    classifier.save(tmp_path / "fits")
    loaded = fd.load(tmp_path / "fits")
    assert list(loaded) == ["x", "y"]
    assert_allclose(np.column_stack([-fit.free_energy(WORDS) for fit in loaded.values()]), classifier.logits(WORDS))


def test_truncated_damaged_foreign_and_newer_files(tmp_path):
    path, whole = tmp_path / "fit", VERSION_1.read_bytes()
    flipped = whole.index(b"\x93NUMPY") + 130
    damaged = whole[:flipped] + bytes([whole[flipped] ^ 1]) + whole[flipped + 1 :]
    for content in (b"", whole[:40], whole[: len(whole) // 2], whole[:-1], damaged, pickle.dumps({"a": 1})):
        path.write_bytes(content)
        with pytest.raises(fd.FormatError, match="truncated, damaged"):
            fd.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "fedecomp", "version": 99}))
    with pytest.raises(fd.FormatError, match="version 99"):
        fd.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "fit"
    path.write_bytes(b"old")

    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="No space"):
        hmm().save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_version_1_opens():
    fit = fd.load(VERSION_1)
    start, transition, emission = (np.log(fit.params[name]) for name in ("start", "transition", "emission"))
    expected = -logsumexp((start + emission[:, 2])[:, None] + transition + emission[:, 0])
    assert fit.model == models.categorical_hmm(2) and len(fit.history) == 5
    assert_allclose(fit.free_energy(["ca"]), [expected], rtol=1e-12)
    assert [str(column) for column in fit.columns("factor")][:2] == ["entropy(z.first)", "entropy(z)"]


@pytest.mark.parametrize("stop", [3, 9])
def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path, monkeypatch, stop):
    options = {"max_iter": 6, "tol": 0, "n_init": 2, "random_state": 0}
    whole, path = models.lda(2).fit(COUNTS, **options), tmp_path / "checkpoint"
    steps = count_steps(monkeypatch, interrupt_at=stop)
    with pytest.raises(KeyboardInterrupt):
        models.lda(2).fit(COUNTS, checkpoint=path, **options)
    assert fd.load(path).n_iter == 3
    resumed = models.lda(2).fit(COUNTS, checkpoint=path, **options)
    assert len(steps) == 12
    assert_allclose(resumed.history, whole.history, rtol=1e-12)
    assert_allclose(resumed.params["words"], whole.params["words"], rtol=1e-10)


def test_a_checkpoint_of_other_data_is_left_alone(tmp_path):
    path = tmp_path / "checkpoint"
    models.lda(2).fit(COUNTS, checkpoint=path, max_iter=2, tol=0)
    before = path.read_bytes()
    with pytest.raises(fd.FormatError, match="no checkpoint of this fit"):
        models.lda(2).fit(COUNTS[::-1], checkpoint=path, max_iter=2, tol=0)
    assert path.read_bytes() == before
