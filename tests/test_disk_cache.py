"""Compiled code on disk: later processes reuse it, it is never stale, and no state of the folder breaks a fit."""

import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import Normal, Poisson
from test_compiled_code import compilations

import fedecomp as fd
from fedecomp.api.reading import read
from fedecomp.api.schema import network_for
from fedecomp.density.state import Parameters
from fedecomp.execution import compiler, disk, keys, provenance, shapes
from fedecomp.execution.executables import Compiled
from fedecomp.graph.hashing import NotPortable
from fedecomp.inference import kinds
from fedecomp.settings import engine_settings
from fedecomp.tensors import numerics

X = np.array([0.5, 1.0], np.float32)
posix = pytest.mark.skipif(os.name != "posix", reason="owners and modes")


def start_process(folder, *arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("cached_process.py"), *arguments]
    environment = os.environ | {"FEDECOMP_CACHE": str(folder)} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def report_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(output)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A folder that two processes filled at once, and their reports."""
    folder = tmp_path_factory.mktemp("cache")
    processes = [start_process(folder, "fit", PYTHONHASHSEED="1"), start_process(folder, PYTHONHASHSEED="2")]
    return folder, *map(report_of, processes)


@pytest.fixture(scope="module")
def later(filled):
    return report_of(start_process(filled[0], "fit", PYTHONHASHSEED="3"))


def test_a_later_process_lowers_and_compiles_nothing_for_the_same_results(filled, later):
    _, first, beside = filled
    assert first["compiled"] > 2
    assert (later["lowered"], later["compiled"]) == (0, 0)
    assert later["results"] == first["results"]
    assert later["results"][:2] == beside["results"] == [[2, 0], [1, 3]]
    assert_allclose(later["results"][2], [0, 6], atol=0.5)
    assert_allclose(later["results"][-1], [-np.log(0.7 * 0.5)], rtol=1e-9)


def test_a_plain_fit_imports_no_slow_library(later):
    slow = {"sklearn", "matplotlib", "pandas", "scipy.stats", "scipy.optimize", "fedecomp.estimators"}
    assert slow.intersection(later["modules after the fit"]) == set()


def test_edited_source_gets_new_code(filled, tmp_path):
    copy = tmp_path / "fedecomp"
    shutil.copytree(Path(fd.__file__).parent, copy)
    with (copy / "tensors" / "numerics.py").open("a") as file:
        file.write("EDITED = True\n")
    report = report_of(start_process(filled[0], PYTHONPATH=str(tmp_path)))
    assert (Path(report["package"]).parent, report["compiled"]) == (copy, 1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and the package taken as it is now: other tests may have registered things."""
    monkeypatch.setenv("FEDECOMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(provenance, "_IMPORTED", provenance._Imported())
    monkeypatch.setattr(disk, "_written_since_trim", {})
    provenance.record_import()
    return tmp_path / "cache" / "compiled"


def call(function, *arguments, **static):
    """The result with no code in memory, and the number of compilations that it took."""
    with compilations() as found:
        return Compiled(function)(*arguments, **static), len(found)


def compilations_for_sine():
    result, count = call(jnp.sin, X)
    assert_allclose(result, np.sin(X), rtol=1e-6)
    return count


def network_of(link):
    @fd.model()
    def counts():
        fd.observe("n", Poisson(link(fd.param("a", ()))))

    with engine_settings():
        return network_for(read(counts().declaration, np.arange(3))[0].plan, {}, float)


def test_an_edited_model_gets_its_own_code_and_an_unedited_one_the_old(folder):
    def tables(link):
        with engine_settings():
            found, count = call(network_of(link).tables, Parameters({"a": np.array(1.0)}, {}, {}, {}, {}))
        return min(float(table.data) for table in found.logs), count

    def with_constants(constants):
        return lambda a: jnp.sum(constants * jnp.exp(a))

    constants = np.zeros(5000)
    constants[0] = 2
    assert tables(with_constants(constants)) == (pytest.approx(-2 * np.e), 1)
    assert tables(with_constants(constants)) == (pytest.approx(-2 * np.e), 0)
    constants[2500] = 1
    assert tables(with_constants(constants)) == (pytest.approx(-3 * np.e), 1)
    assert tables(lambda a: jnp.sum(constants * jnp.cosh(a))) == (pytest.approx(-3 * np.cosh(1)), 1)


def test_arguments_static_values_and_options_are_told_apart(folder):
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    for expected in (1, 0):
        for array, axis in [(matrix, 0), (matrix, 1), (matrix[:1], 0), (matrix.astype(np.int32), 0)]:
            result, count = call(jnp.sum, array, axis=axis)
            assert (result.tolist(), result.dtype, count) == (array.sum(axis).tolist(), array.dtype, expected)
    with compilations() as found:
        Compiled(jnp.sum, compiler.options(compiler.Effort.FULL))(matrix, axis=0)
    assert len(found) == 1


def test_other_versions_machines_and_settings_get_their_own_code(folder, monkeypatch):
    assert [compilations_for_sine(), compilations_for_sine()] == [1, 0]
    with jax.default_matmul_precision("highest"):
        assert compilations_for_sine() == 1
    with monkeypatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
        assert compilations_for_sine() == 1
    with monkeypatch.context() as patch:
        patch.setattr(numpyro, "__version__", "0.0.1")
        assert compilations_for_sine() == 1
    with monkeypatch.context() as patch:
        patch.setattr(platform, "machine", lambda: "abacus")
        provenance._machine.cache_clear()
        count = compilations_for_sine()
    provenance._machine.cache_clear()
    assert count == 1
    with jax.log_compiles():
        assert compilations_for_sine() == 0


def test_the_users_functions_are_known_by_their_lowered_text(folder):
    """The last two have one text, once the unused argument is dropped."""
    table = np.ones(5000, np.float32)
    functions = [lambda a, b: a * jnp.sum(table), lambda a, b: 2 * a, lambda a, b: 2 * b]
    for expected in (1, 0):
        found = [call(function, X, -X) for function in functions]
        assert [(result[1], count) for result, count in found] == [(5000, expected), (2, expected), (-2, expected)]
    table = np.where(np.arange(5000) == 2500, 2, table)
    assert call(functions[0], X, -X)[0][1] == 5001


def test_code_that_calls_the_users_python_is_not_kept(folder):
    for step in (1, 2):
        result, count = call(
            partial(lambda x, step: jax.pure_callback(lambda x: np.asarray(x) + step, x, x), step=step), X
        )
        assert (result[1], count) == (1 + step, 1)
    assert list(folder.iterdir()) == []


def with_rule(slope):
    function = jax.custom_jvp(lambda a: jnp.exp(a))
    function.defjvps(lambda tangent, result, a: slope * tangent)
    return function


def test_what_may_hide_code_has_no_key_by_content():
    class Users(Normal):
        pass

    def calls_back(a):
        return jnp.exp(a + jax.pure_callback(np.sin, np.zeros(()), np.zeros(())))

    for value in (
        lambda: 1,
        Users,
        partial(jnp.sin, threading.Lock()),
        network_of(with_rule(1)),
        network_of(calls_back),
    ):
        with pytest.raises(NotPortable), engine_settings():
            keys.digest(value)
    with engine_settings():
        assert keys.digest(network_of(jax.nn.softplus)) != keys.digest(network_of(lambda a: 1 + jax.nn.relu(a)))


def test_models_that_differ_only_in_a_rule_of_defjvps_share_no_plan():
    assert network_of(with_rule(1)).plan is network_of(with_rule(1)).plan
    assert network_of(with_rule(1)).plan is not network_of(with_rule(2)).plan


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(shapes, "_CHUNK", {}),
        lambda patch: patch.setitem(shapes._CHUNK, "cpu", 1),
        lambda patch: patch.setattr(fd.Model, "fit", None),
        lambda patch: patch.delattr(fd.Model, "fit"),
        lambda patch: patch.setattr(kinds, "KINDS", []),
    ],
)
def test_a_patched_package_is_not_known_by_its_source(folder, monkeypatch, change):
    assert keys.key_by_content(jnp.sin, [X]) is not None
    with monkeypatch.context() as patch:
        change(patch)
        assert keys.key_by_content(jnp.sin, [X]) is None
    assert keys.key_by_content(jnp.sin, [X]) is None


def test_a_patched_constant_gets_no_stale_code_and_leaves_none(folder, monkeypatch):
    def log_of_zero():
        with engine_settings():
            return float(Compiled(numerics.safe_log)(np.zeros(())))

    usual = log_of_zero()
    with monkeypatch.context() as patch:
        patch.setattr(numerics, "LOG_ZERO", -7.0)
        assert log_of_zero() == -7 != usual
    assert log_of_zero() == usual


def test_a_damaged_file_is_compiled_again_and_replaced(folder):
    call(jnp.cos, X)
    (cosine,) = folder.iterdir()
    compilations_for_sine()
    (path,) = set(folder.iterdir()) - {cosine}
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for damaged in (b"", whole[:middle], flipped, cosine.read_bytes()):
        path.write_bytes(damaged)
        assert [compilations_for_sine(), compilations_for_sine()] == [1, 0]
    disk.open_folder().write(path.stem, b"whole, but no executable")
    assert [compilations_for_sine(), compilations_for_sine()] == [1, 0]


@posix
def test_the_folder_is_private_and_what_others_could_write_is_ignored(folder, monkeypatch):
    compilations_for_sine()
    (path,) = folder.iterdir()
    assert [each.stat().st_mode & 0o777 for each in (folder.parent, folder, path)] == [0o700, 0o700, 0o600]
    path.chmod(0o660)
    assert [compilations_for_sine(), compilations_for_sine()] == [1, 0]
    folder.chmod(0o707)
    assert [compilations_for_sine(), compilations_for_sine()] == [1, 1]
    folder.chmod(0o700)
    opened, user = disk.open_folder(), os.geteuid()
    assert opened.read(path.stem) is not None
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    assert (opened.read(path.stem), disk.open_folder()) == (None, None)


def test_a_folder_that_cannot_be_written_is_read_or_skipped(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError  # A mode would not stop the superuser.

    compilations_for_sine()
    (path,) = folder.iterdir()
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compilations_for_sine(), call(jnp.cos, X)[1], call(jnp.cos, X)[1]] == [0, 1, 1]
    assert list(folder.iterdir()) == [path]
    monkeypatch.setenv("FEDECOMP_CACHE", str(path / "inside a file"))
    assert compilations_for_sine() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="XDG")
def test_the_default_place_and_the_switch(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FEDECOMP_CACHE", "off")
    assert [compilations_for_sine(), compilations_for_sine(), *tmp_path.iterdir()] == [1, 1]
    monkeypatch.delenv("FEDECOMP_CACHE")
    assert [compilations_for_sine(), compilations_for_sine(), *tmp_path.iterdir()] == [1, 0, tmp_path / "fedecomp"]
    monkeypatch.setenv("FEDECOMP_CACHE_MB", "lots")
    with pytest.raises(ValueError, match=r"FEDECOMP_CACHE_MB must be a number.*'lots'"):
        compilations_for_sine()


def test_the_size_is_bounded_and_the_least_recently_used_goes_first(folder, monkeypatch):
    monkeypatch.setenv("FEDECOMP_CACHE_MB", "0.1")
    opened = disk.open_folder()
    (folder / "notes.txt").write_text("not ours")
    for i in range(60):
        opened.write(str(i), bytes(3000))
        os.utime(folder / f"{i}.executable", (i, i))
        assert opened.read("0") is not None
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 0.1 * 2**20
    opened.write("huge", bytes(2**20))
    kept = [i for i in range(1, 60) if opened.read(str(i))]
    assert kept == list(range(kept[0], 60)) and 25 < len(kept) < 35
    assert (folder / "notes.txt").exists() and opened.read("huge") is None


def test_a_reader_sees_a_whole_file_or_none_while_others_write_and_trim(folder, monkeypatch):
    monkeypatch.setenv("FEDECOMP_CACHE_MB", "0.3")

    def write_and_read(i):
        opened, key = disk.open_folder(), str(i % 5)
        opened.write(key, key.encode() * 100_000)
        content = opened.read(key)
        assert content in (None, key.encode() * 100_000)
        return content is not None

    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(write_and_read, range(200))))
    assert not list(folder.glob("partial*"))
