"""A fit that resumes ends where the same call ends without a checkpoint, or the checkpoint is refused."""

import lzma
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import released
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from stepping import count_steps

import fedecomp as fd
from fedecomp import models
from fedecomp.execution import buckets, corpus, shapes, stacks

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
POINTS = rng.normal(size=(60, 2)) + 2 * (np.arange(60) % 2)[:, None]
MIXTURE = models.gaussian_mixture(2)
WRITTEN = {"max_iter": 9, "tol": 0, "n_init": 2, "random_state": 0}
# With the words' block first, each token's topic is carried from step to step.
TOKENS = models.lda(2).with_q(fd.mean_field(fd.joint("mix"), fd.joint("topic")))
FACTORISED = {
    "bags": (TOKENS, csr_array(rng.poisson(0.7, size=(300, 6)))),
    "chains": (models.factorial_hmm(2, 2), [rng.normal(size=(n, 1)) for n in rng.integers(0, 9, 70)]),
}


def assert_same_fit(actual, expected):
    assert actual.stop_reason == expected.stop_reason
    assert_allclose(actual.history, expected.history, rtol=1e-10)
    for name, value in expected.params.items():
        # Means that are added up are determined only in their sum, and rounding shifts them against each other.
        assert_allclose(actual.params[name], value, rtol=1e-6, atol=1e-12)


@pytest.fixture
def steps(monkeypatch):
    """Gains an entry for each EM step."""
    return count_steps(monkeypatch)


@pytest.mark.parametrize("starts", [1, 3])
@pytest.mark.parametrize("change", [{}, {"tol": 1e-7}, {"max_iter": 60}, {"n_init": 4}])
def test_a_longer_fit_goes_on(tmp_path, steps, starts, change):
    options = {"max_iter": 40, "tol": 0.1, "n_init": starts, "random_state": 0}
    first = MIXTURE.fit(POINTS, checkpoint=tmp_path / "fit", **options)
    assert_same_fit(fd.load(tmp_path / "fit"), first)
    resumed = MIXTURE.fit(POINTS, checkpoint=tmp_path / "fit", **options | change)
    in_two_calls = len(steps)
    assert_same_fit(resumed, MIXTURE.fit(POINTS, **options | change))
    if starts == 1 or "tol" not in change:
        assert len(steps) == 2 * in_two_calls


def test_starts_that_ran_out_of_steps_all_get_more(tmp_path):
    options = {"tol": 0, "n_init": 3, "random_state": 1}
    MIXTURE.fit(POINTS, checkpoint=tmp_path / "fit", max_iter=1, **options)
    resumed = MIXTURE.fit(POINTS, checkpoint=tmp_path / "fit", max_iter=7, **options | {"random_state": None})
    assert_same_fit(resumed, MIXTURE.fit(POINTS, max_iter=7, **options))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"random_state": 1}, "random_state"),
        ({"tol": 10.0}, "max_iter and tol"),
        ({"max_iter": 1}, "max_iter and tol"),
        ({"n_init": 1}, "n_init"),
        ({"smoothing": 1.0}, "smoothing"),
        ({"dtype": "float32"}, "dtype"),
        ({"init": {"weight": [0.5, 0.5]}}, "init"),
        ({"sample_weight": np.arange(1, 61)}, "sample_weight"),
        ({"X": POINTS[::-1]}, "data"),
        ({"X": POINTS[:, :1]}, "data"),
        ({"X": np.where(POINTS[31, 1] == POINTS, np.nan, POINTS)}, "data"),
        ({"model": MIXTURE.with_q(fd.point("z"))}, "another Q"),
        ({"model": models.gaussian_mixture(3)}, "another model"),
    ],
)
def test_any_other_fit_is_refused(tmp_path, change, reason):
    path, options = tmp_path / "fit", WRITTEN | change
    MIXTURE.fit(POINTS, checkpoint=path, **WRITTEN)
    before = path.read_bytes()
    with pytest.raises(fd.FormatError, match=reason):
        options.pop("model", MIXTURE).fit(options.pop("X", POINTS), checkpoint=path, **options)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", FACTORISED)
def test_a_checkpoint_resumes_in_any_layout(tmp_path, monkeypatch, steps, name):
    (model, X), options = FACTORISED[name], {"tol": 0, "random_state": 0, "checkpoint": tmp_path / "fit"}
    whole = model.fit(X, max_iter=5, tol=0, random_state=0)
    model.fit(X, max_iter=2, **options)
    monkeypatch.setattr(stacks, "CORES", 1)
    model.fit(fd.batches([X[:7], X[7:50], X[50:]]), max_iter=3, **options)
    monkeypatch.setattr(stacks, "CORES", 5)
    monkeypatch.setattr(corpus, "_SLAB", 50)
    monkeypatch.setattr(shapes, "_CHUNK", {"cpu": 2**11, "other": 2**11})
    monkeypatch.setattr(buckets, "_DENSE_SHARE", 1.0)
    assert_same_fit(model.fit(X, max_iter=5, **options), whole)
    assert len(steps) == 10


def test_each_group_has_its_own_checkpoint(tmp_path, steps):
    groups, options = [[0, 0, 1, 2, 3, 4], range(20, 60)], {"tol": 0, "random_state": 0}
    MIXTURE.fit_groups(POINTS, groups, max_iter=2, checkpoint=tmp_path / "fit", **options)
    (tmp_path / "fit.1").unlink()
    resumed = MIXTURE.fit_groups(POINTS, groups, max_iter=3, checkpoint=tmp_path / "fit", **options)
    assert len(steps) == 8
    for actual, expected in zip(resumed, MIXTURE.fit_groups(POINTS, groups, max_iter=3, **options), strict=True):
        assert_same_fit(actual, expected)
    with pytest.raises(fd.FormatError, match="other data"):
        MIXTURE.fit_groups(POINTS, [range(5), groups[1]], max_iter=3, checkpoint=tmp_path / "fit", **options)


def version_1(name, folder):
    stored = Path(__file__).with_name("files") / "0.1.0" / f"{name}.checkpoint.xz"
    (folder / name).write_bytes(lzma.decompress(stored.read_bytes()))
    return folder / name


def test_version_1_resumes_on_other_cores_and_then_again(tmp_path, monkeypatch):
    case, path = released.FITS["lda"], version_1("lda", tmp_path)
    expected = case.make(max_iter=6, checkpoint=path)
    path = version_1("lda", tmp_path)
    monkeypatch.setattr(stacks, "CORES", 1)
    case.make(max_iter=4, checkpoint=path)
    assert_same_fit(case.make(max_iter=6, checkpoint=path), expected)


def test_version_1_is_refused_for_any_other_fit(tmp_path):
    case, path = released.FITS["lda"], version_1("lda", tmp_path)
    words, changed = fd.load(path).params["words"], case.X.copy()
    changed[17, 2] += 1
    others = [{"smoothing": 0.02}, {"sample_weight": np.full(300, 2.0)}, {"random_state": 1}, {"sweeps": 2}]
    others += [{"init": {"words": words[::-1]}, "fixed": "words"}, {"init": {"words": words}, "fixed": "words"}]
    for other in others:
        with pytest.raises(fd.FormatError, match="no checkpoint of this fit"):
            case.make(max_iter=6, checkpoint=path, **other)
    with pytest.raises(fd.FormatError, match="do not give its objective"):
        case._replace(X=changed).make(max_iter=6, checkpoint=path)


def test_processes_share_one_step_and_one_error(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("teams.py"), tmp_path, address]
    workers = [subprocess.Popen([*command, rank], env=os.environ | {"JAX_PLATFORMS": "cpu"}) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
