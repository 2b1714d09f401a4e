"""Loops that run as one kernel, and the shapes of small fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from fedecomp import models
from fedecomp.api.fitting import _prepare
from fedecomp.execution.processes import Team
from fedecomp.inference.information import _smooth
from fedecomp.learning.options import Options
from fedecomp.settings import engine_settings
from fedecomp.tensors import LOG_ZERO, Tensor, exp_of_negative
from fedecomp.tensors.linear import MATRIX
from fedecomp.tensors.loops import fused_scan, sum_of_rows


def decayed(carry, row):
    carry = carry / sum_of_rows(carry) + row
    return carry, carry


def multiplied(carry, row):
    carry = np.full((4, 4), 0.2) @ carry / carry.sum(0) + row
    return carry, carry


@pytest.mark.parametrize(("step", "is_one_kernel"), [(decayed, True), (multiplied, False)])
def test_a_fused_scan_is_a_scan_also_when_batched_and_differentiated(step, is_one_kernel):
    """The rows are long enough for XLA to split other loops between cores, and to hand sums to a library."""
    rows = np.random.default_rng(0).uniform(1, 2, (2, 5, 4, 2**15))

    def results(scan, rows):
        def run(rows):
            return scan(step, jnp.ones_like(rows[0]), rows, reverse=True)[1]

        gradient = jax.grad(lambda rows: run(rows).sum())(rows[0])
        return run(rows[0]), jax.vmap(run)(rows), jax.jvp(run, [rows[0]], [rows[1]]), gradient

    with engine_settings():
        compiled = jax.jit(lambda rows: results(fused_scan, rows)).lower(rows).compile()
        expected = jax.jit(lambda rows: results(lax.scan, rows))(rows)
        for ours, plain in zip(jax.tree.leaves(compiled(rows)), jax.tree.leaves(expected), strict=True):
            assert_allclose(ours, plain, rtol=1e-10, atol=1e-13)
    assert ("xla_cpu_small_call" in compiled.as_text()) == (is_one_kernel and jax.default_backend() == "cpu")


@pytest.mark.parametrize("steps", [1, 3])
def test_a_fused_scan_may_ignore_its_operands(steps):
    def run(start, rows, unread):
        return fused_scan(lambda carry, row: (row[0] + 1, carry * 2), start, (rows, unread))[0]

    rows = np.arange(steps * 600.0).reshape(steps, 600)
    assert_allclose(jax.jit(run)(rows[0], rows, -rows), rows[-1] + 1)


@pytest.mark.parametrize("count", [20, 20_000])
def test_the_exponential_is_right_to_rounding_and_keeps_zeros_and_nan(count):
    x = np.r_[-np.geomspace(1e-20, 708, count), 0, -709.5, -746, LOG_ZERO, -np.inf, np.nan]
    with engine_settings():
        found, slope = jax.device_get(jax.jit(lambda x: jax.jvp(exp_of_negative, [x], [jnp.ones_like(x)]))(x))
    assert_allclose([found[:count], slope[:count]], [np.exp(x[:count])] * 2, rtol=1e-15)
    assert_allclose(found[count:], [1, 0, 0, 0, 0, np.nan], rtol=0, atol=1e-308)
    assert not found[-4:-1].any()


@pytest.mark.parametrize("size", [1, 8, 9])
def test_a_smoother_is_dense_algebra_on_both_sides_of_written_out_products(size):
    """The chain's precision is block tridiagonal. It has a mean for each of three samples, and one covariance."""
    rng, steps = np.random.default_rng(0), 4
    own, coupling = 4 * size * np.eye(size), rng.normal(size=(size, size))
    below = np.kron(np.eye(steps, k=-1), coupling)
    covariance = np.linalg.inv(np.kron(np.eye(steps), own) + below + below.T)
    information = rng.normal(size=(steps, size, 3))

    def smooth(own, coupling, information):
        system = Tensor(own, MATRIX), Tensor(coupling, MATRIX), Tensor(information, ("@time", "%0", "@"))
        along = [tensor.expand({"@time": steps} | tensor.sizes) for tensor in system]
        marginal, _ = _smooth(("time",), *along)
        return marginal.mean.array(("@time", "%0", "@")), marginal.covariances["time",].array(("@time", *MATRIX))

    with engine_settings():
        mean, covariances = jax.jit(smooth)(own, coupling, information)
    assert_allclose(np.reshape(mean, (-1, 3)), covariance @ information.reshape(-1, 3), rtol=1e-10)
    assert_allclose(covariances, np.einsum("titj->tij", covariance.reshape(steps, size, steps, size)), atol=1e-14)


def stacks_of(model, X, groups=None):
    """For each group's fit."""
    with engine_settings():
        corpora = _prepare(model._declaration, X, groups, Options(), Team()).by_group
        return [part for corpus in corpora for part in corpus.parts()]


def shape_of(stacks):
    ((bucket, _),) = stacks.slots
    return bucket.size, bucket.depth, dict(bucket.lengths), bucket.unpadded


def sequences(*lengths):
    return [np.arange(length) % 3 for length in lengths]


@pytest.mark.parametrize("lengths", [[100] * 20, [2000], [700] * 2, [200] * 250, range(40, 70), [3000] + [100] * 20])
def test_a_small_fit_has_one_stack_in_each_bucket_and_little_padding(lengths):
    (stacks,) = stacks_of(models.categorical_hmm(4), sequences(*lengths))
    assert len(stacks.slots) == len(stacks.buckets) and all(bucket.small_job for bucket in stacks.buckets)
    assert sum(slot.chunks * slot.bucket.size * slot.bucket.lengths["time"] for slot in stacks.slots) < 2 * sum(lengths)


def test_tiny_fits_other_counts_and_groups_share_their_shapes():
    model = models.categorical_hmm(4)
    tiny = [stacks_of(model, sequences(*lengths))[0] for lengths in ([3, 4], [9] * 5, range(1, 30))]
    assert shape_of(tiny[0]) == shape_of(tiny[1]) == shape_of(tiny[2])
    counts = [stacks_of(model, sequences(*[100] * count))[0] for count in (15, 20, 50)]
    assert shape_of(counts[0]) == shape_of(counts[1]) == shape_of(counts[2])
    first, second = stacks_of(model, sequences(*range(40, 100)), [slice(3), slice(3, None)])
    assert shape_of(first) == shape_of(second)
