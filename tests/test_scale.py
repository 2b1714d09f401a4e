"""Data larger than memory, several devices and several processes all give the plain fit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import shares
from numpy.testing import assert_allclose

import fedecomp as fd
from fedecomp import models

POINTS = np.random.default_rng(0).normal(size=(900, 2)) + 4 * np.random.default_rng(1).integers(3, size=(900, 1))
OPTIONS = {"max_iter": 5, "tol": 0, "random_state": 0}


def assert_same_fit(a, b):
    assert_allclose(a.history, b.history, rtol=1e-9)
    for name, value in a.params.items():
        assert_allclose(value, b.params[name], rtol=1e-9, atol=1e-12)


def test_memory_maps_and_batches(tmp_path):
    X = POINTS.copy()
    X[700:710, 0] = np.nan
    np.save(tmp_path / "x.npy", X)
    model, stream = models.gaussian_mixture(3), fd.batches(lambda: iter(np.split(X, [1, 400])))
    plain = model.fit(X, **OPTIONS)
    assert_same_fit(model.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), **OPTIONS), plain)
    assert_same_fit(model.fit(stream, **OPTIONS), plain)
    assert_allclose(plain.decompose(stream).values, plain.decompose(X).values, rtol=1e-9, atol=1e-12)
    features = fd.FreeEnergyFeatures(model, per_class=False, **OPTIONS).fit(X)
    assert_allclose(features.transform(stream), features.transform(X), rtol=1e-9, atol=1e-12)


def test_batches_pool_their_categories_and_carry_q():
    words = ["bb", "bcb", "abca", "dada", "cccd"]
    model = models.categorical_hmm(2).with_q(fd.mean_field())
    init = model.fit(words, max_iter=0, random_state=0).params
    assert_same_fit(
        model.fit(fd.batches([words[:2], words[2:]]), init=init, **OPTIONS), model.fit(words, init=init, **OPTIONS)
    )


def test_faulty_batches():
    model = models.gaussian_mixture(3)
    with pytest.raises(fd.DataError, match="many times"):
        fd.batches(iter([POINTS]))
    with pytest.raises(fd.DataError, match=r"In batch 1.*sample 0"):
        model.fit(fd.batches([POINTS, np.array([[np.inf, 0.0]])]))
    sizes = iter(range(800, 0, -1))
    with pytest.raises(fd.DataError, match="changed between passes"):
        model.fit(fd.batches(lambda: [POINTS[: next(sizes)]]))


def test_partial_fit_that_forgets_nothing_gives_the_whole_datas_moments():
    model = models.gaussian_mixture(1)
    first, *rest = np.split(POINTS, [100, 150, 600])
    fit = model.partial_fit(first, smoothing=0)
    for batch in rest:
        fit = fit.partial_fit(batch, decay=1, smoothing=0)
    assert_allclose(fit.params["mean"][0], POINTS.mean(0), rtol=1e-10)
    assert_allclose(fit.params["scale"][0], POINTS.std(0), rtol=1e-10)


def test_partial_fit_comes_close_to_the_batch_fit():
    model = models.gaussian_mixture(3)
    fit = model.partial_fit(POINTS[:60], random_state=0)
    for batch in np.split(POINTS, 9):
        fit = fit.partial_fit(batch)
    assert fit.free_energy(POINTS).mean() < model.fit(POINTS, random_state=0).free_energy(POINTS).mean() + 0.01


def test_a_second_small_fit_compiles_nothing():
    compilations, rng = [], np.random.default_rng(0)
    models.gaussian_hmm(3).fit(rng.normal(size=(32, 50, 2)), **OPTIONS)

    def count(event, duration, **details):
        compilations.extend([details] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        models.gaussian_hmm(3).fit(rng.normal(size=(27, 50, 2)), **OPTIONS)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert compilations == []


def test_a_long_chain_in_segments_is_exact_even_if_it_never_forgets():
    x, means = np.random.default_rng(0).normal(size=3000) * 0.5, np.linspace(-0.01, 0.01, 8)
    for transition in (0.6 * np.eye(8) + 0.05, np.eye(8)):
        params = {"start": np.arange(1, 9) / 36, "transition": transition, "mean": means[:, None], "scale": 0.5}
        emission = np.exp(-2 * (x[:, None] - means) ** 2) / np.sqrt(np.pi / 2)
        alpha, beta, log_p = [np.array(params["start"]) * emission[0]], [np.ones(8)], 0.0
        for now, later in zip(emission[1:], emission[:0:-1], strict=True):
            log_p += np.log(alpha[-1].sum())
            alpha.append(alpha[-1] / alpha[-1].sum() @ transition * now)
            beta.append(transition @ (later * beta[-1]) / (later * beta[-1]).sum())
        posterior = np.array(alpha) * beta[::-1]
        fit = models.gaussian_hmm(8).with_params(params)
        assert_allclose(fit.free_energy([x]), [-log_p - np.log(alpha[-1].sum())], rtol=1e-11)
        assert_allclose(fit.posterior([x])["z"][0], posterior / posterior.sum(1, keepdims=True), rtol=1e-9)


def run_workers(tmp_path, arguments, flags=""):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    command = [sys.executable, str(Path(shares.__file__))]
    workers = [
        subprocess.Popen([*command, str(tmp_path / f"fit{i}"), *a], env=environment) for i, a in enumerate(arguments)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()
    return [fd.load(tmp_path / f"fit{i}") for i in range(len(workers))]


def test_four_devices(tmp_path):
    (fit,) = run_workers(tmp_path, [[]], "--xla_force_host_platform_device_count=4")
    assert_same_fit(fit, shares.fit(shares.SEQUENCES))


def test_two_processes_with_unequal_shares(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for fit in run_workers(tmp_path, [[address, "0"], [address, "1"]]):
        assert_same_fit(fit, shares.fit(shares.SEQUENCES))
