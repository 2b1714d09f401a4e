"""A file is whole or refused, keeps its mode, and opens only for the body that was fitted."""

import io
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import interval, simplex

import fedecomp as fd
from fedecomp import storage
from fedecomp.storage import replacing

FILES = Path(__file__).with_name("files")
ARRAYS = storage.Arrays([np.arange(6.0).reshape(2, 3), np.array([1, 2], np.int32)])
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither modes nor SIGKILL.")


def flips(content, positions, monkeypatch):
    """Yields once for each bit of these bytes, while every path opens as the content with that bit flipped."""
    for position in positions:
        for bit in range(8):
            damaged = bytearray(content)
            damaged[position] ^= 1 << bit
            monkeypatch.setattr(Path, "open", lambda *_, damaged=damaged: io.BytesIO(damaged))
            yield


def test_any_flipped_bit_is_found(tmp_path, monkeypatch):
    storage.write(tmp_path / "file", {}, ARRAYS)
    assert_array_equal(storage.read(tmp_path / "file")[1][0], ARRAYS[0])
    content = (tmp_path / "file").read_bytes()
    for _ in flips(content, range(len(content)), monkeypatch):
        with pytest.raises(fd.FormatError):
            fd.load(tmp_path / "file")


def test_a_flipped_bit_in_an_array_of_version_1_is_found(monkeypatch):
    content = (FILES / "version1.fedecomp").read_bytes()
    start = content.index(b"\x93NUMPY")
    for _ in flips(content, range(start, start + 140), monkeypatch):
        with pytest.raises(fd.FormatError):
            fd.load("file")


@posix
@pytest.mark.parametrize("unnamed", [True, False])
def test_saving_over_a_file_keeps_its_mode_and_its_links(tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(replacing, "_open_unnamed", lambda *_: None)
    path, link, plain = tmp_path / "file", tmp_path / "link", tmp_path / "plain"
    plain.touch()
    storage.write(path, {}, ARRAYS)
    assert path.stat().st_mode == plain.stat().st_mode
    link.symlink_to(path)
    for mode in (0o600, 0o664):
        path.chmod(mode)
        storage.write(link, {"mode": mode}, ARRAYS)
        assert stat.S_IMODE(path.stat().st_mode) == storage.read(path)[0]["mode"]
    assert link.is_symlink() and sorted(tmp_path.iterdir()) == [path, link, plain]


KILLED_WRITE = """
import os, runpy, signal, sys
if sys.argv[3] == "named" and hasattr(os, "O_TMPFILE"):
    del os.O_TMPFILE
with runpy.run_path(sys.argv[1])["replacing"](sys.argv[2]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@posix
@pytest.mark.parametrize("kind", ["unnamed", "named"])
def test_a_killed_write_leaves_no_litter(tmp_path, kind):
    path = tmp_path / "file[1]"
    path.write_bytes(b"old")
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITE, replacing.__file__, path, kind], timeout=60)
    assert killed.returncode == -signal.SIGKILL and path.read_bytes() == b"old"
    if kind == "unnamed" and (descriptor := replacing._open_unnamed(tmp_path, 0o600)) is not None:
        os.close(descriptor)
        assert list(tmp_path.iterdir()) == [path]
    storage.write(path, {}, ARRAYS)
    assert list(tmp_path.iterdir()) == [path]


@posix
def test_a_write_under_way_is_no_litter(tmp_path, monkeypatch):
    monkeypatch.setattr(replacing, "_open_unnamed", lambda *_: None)
    with replacing.replacing(tmp_path / "file") as file:
        storage.write(tmp_path / "file", {}, ARRAYS)
        file.write(b"last")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"last"]


def changed(table, at, value):
    table = np.array(table)
    table[at] = value
    return table


CONSTANTS = {
    "table": np.arange(5.0),
    "pairs": np.cos(np.arange(6400.0)).reshape(80, 80),
    "season": np.arange(7.0),
    "allowed": np.array([True, True, False, True, True]),
    "mask": np.array([True, True, True, False, True]),
    "threshold": 1000.0,
    "beyond": 2.0,
    "top": 3.0,
    "floor": -1e30,
}


@fd.model(data={"x": "time", "u": "time"})
def constants(table, pairs, season, allowed, mask, threshold, beyond, top, floor, respelled=False):
    weight = fd.param("weight", (5,), simplex, mask=mask)
    scale = fd.param("scale", (), interval(0.0, top))
    pick = fd.latent("pick", Categorical(logits=jnp.where(allowed, table, floor)))
    a, b = (fd.observe(name, Categorical(jnp.full(80, 1 / 80))) for name in "ab")
    fd.observe("y", Normal(jnp.asarray(pairs)[a, b], 1.0))
    with fd.plate("time") as t:
        z, u = fd.latent("z", Categorical(weight)), fd.given("u")
        parts = [jnp.asarray(table)[z], jnp.asarray(season)[t % 7], jnp.where(u > threshold, beyond, u), pick]
        fd.observe("x", Normal(sum(parts[::-1] if respelled else parts), scale))


SAMPLES = {"x": np.ones((2, 3)), "u": np.full((2, 3), 0.5), "a": [0, 79], "b": [0, 79], "y": [0.5, 1.5]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("constants") / "fit"
    known = constants(**CONSTANTS).with_params({"weight": [0.5, 0.0, 0.25, 0.0, 0.25], "scale": 1.0})
    energy = known.free_energy(SAMPLES)
    known.save(path)
    return path, energy


@pytest.mark.parametrize(
    "change",
    [
        {"table": changed(CONSTANTS["table"], 2, 2.00001)},
        {"table": CONSTANTS["table"][[0, 3, 2, 1, 4]]},
        {"pairs": changed(CONSTANTS["pairs"], (41, 17), 0.0)},
        {"season": changed(CONSTANTS["season"], 5, 0.0)},
        {"allowed": np.array([True, False, True, True, True])},
        {"mask": np.array([True, False, True, False, True])},
        {"threshold": 1001.0},
        {"beyond": 3.0},
        {"top": 4.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_body_with_another_constant_is_refused(saved, change):
    with pytest.raises(fd.FormatError, match="another model"):
        fd.load(saved[0], model=constants(**CONSTANTS | change))


def test_a_body_that_computes_the_same_is_accepted(saved):
    """The stored file is a copy of `saved`, so it also fails if the probes of format version 2 change."""
    for path in (saved[0], FILES / "version2-constants.fedecomp"):
        assert_allclose(fd.load(path, model=constants(**CONSTANTS, respelled=True)).free_energy(SAMPLES), saved[1])


def test_classes_that_are_dates_come_back_as_text(tmp_path):
    days = np.array(["2020-01-01", "2020-01-02"], "datetime64[D]").repeat(5)
    classifier = fd.GenerativeClassifier(fd.models.gaussian_mixture(1)).fit(np.arange(10.0)[:, None], days)
    classifier.save(tmp_path / "days")
    means = {day: fit.params["mean"].item() for day, fit in fd.load(tmp_path / "days").items()}
    assert means == pytest.approx({"2020-01-01": 2, "2020-01-02": 7})
