"""What a fit reads off its data before it starts: the bulk, the density and the grid."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedecomp import models
from fedecomp.api.reading import read
from fedecomp.api.summaries import summarise
from fedecomp.data.sketches import Sketch
from fedecomp.execution.processes import Team
from fedecomp.settings import engine_settings

# Below and above what a sketch holds.
SIZES = [500, 20_000]


def profile_of(X, weights=None, parts=1):
    with engine_settings():
        schema, _ = read(models.gaussian_mixture(1).declaration, X)
    return summarise(schema, [schema.encode(part) for part in np.array_split(X, parts)], weights, Team()).profiles["x"]


def mixed(count):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=count)
    columns = {
        "normal": normal,
        "wild": np.r_[normal[:-2], -9999, 1e20],
        "clusters": normal + 1e6 * (np.arange(count) % 2),
        "zeros": np.where(rng.random(count) < 0.9, 0, 100 + normal),
        "tenths": (3 * normal).round(1) + 1e4,
        "differences": np.diff((100 + normal).round(2), prepend=100),
        "sparse grid": rng.choice([0, 9, 16], count),
        "single": (rng.integers(256, size=count) / 255).astype(np.float32),
        "trend": 1e4 * np.arange(count) + 0.01 * normal,
        "gaps": np.where(rng.random(count) < 0.5, np.nan, normal.round()),
    }
    return columns, np.column_stack(list(columns.values()))


@pytest.mark.parametrize("count", SIZES)
def test_the_bulk_the_density_and_the_grid(count):
    columns, X = mixed(count)
    profile = profile_of(X)
    of = {
        name: SimpleNamespace(**{k: v[..., i] for k, v in profile._asdict().items()}) for i, name in enumerate(columns)
    }
    for name, x in columns.items():
        bulk = x[:-2] if name == "wild" else x.astype(float)
        assert_allclose([of[name].mean, of[name].variance], [np.nanmean(bulk), np.nanvar(bulk)], rtol=1e-9, atol=1e-12)
        assert (of[name].low, of[name].high) == (np.nanmin(x), np.nanmax(x))
    assert of["normal"].local_variance == of["normal"].variance
    assert 2 < of["clusters"].local_variance < 32
    steps = {"tenths": 0.1, "differences": 0.01, "sparse grid": 1, "single": 1 / 255, "gaps": 1}
    for name in columns:
        assert of[name].step == pytest.approx(steps.get(name, 0), rel=1e-4, abs=1e-4), name


@pytest.mark.parametrize("count", SIZES)
def test_batches_give_the_profile_of_memory(count):
    _, X = mixed(count)
    for in_batches, in_memory in zip(profile_of(X, parts=7), profile_of(X), strict=True):
        assert_allclose(in_batches, in_memory, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("count", SIZES)
def test_weights_give_the_profile_of_repeats(count):
    X = mixed(count)[1][:, :8]
    weights = np.tile([2, 0, 1, 1], count // 4)
    weighted, repeated = profile_of(X, weights), profile_of(X.repeat(weights, 0))
    # Two sketches of a large set hold other elements, which may put a crowded channel on the next power of 4.
    assert_allclose(np.log2(weighted.local_variance / repeated.local_variance), 0, atol=1e-9 + 2 * (count > 2048))
    for field in ("mean", "variance", "is_crowded", "step", "is_clipped"):
        assert_allclose(getattr(weighted, field), getattr(repeated, field), rtol=1e-4, atol=1e-4, err_msg=field)


def test_a_sketch_passes_between_processes():
    sketch = Sketch.empty(10)
    sketch.add(mixed(3000)[1], np.ones(3000))
    for sent in (sketch, Sketch.empty(10)):
        received = Sketch.from_lists(json.loads(json.dumps(sent.as_lists())))
        for field, value in vars(sent).items():
            assert_array_equal(vars(received)[field], value, strict=True)
