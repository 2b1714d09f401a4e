"""The library leaves JAX, other threads and the user's arrays as it found them, and reuses compiled code."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from cases import CASES
from checks import assert_same_params, fit
from numpy.testing import assert_allclose, assert_array_equal

from fedecomp import models

HMM = CASES["gaussian_hmm"]
STEPS = {"max_iter": 5, "tol": 0}
SCRIPT = """
import sys
import jax, numpy as np
before = dict(jax.config.values)
import fedecomp
assert "fedecomp.models" not in sys.modules
from fedecomp.models import gaussian_mixture
X = np.random.default_rng(0).normal(size=(20, 2))
assert gaussian_mixture(2).fit(X, max_iter=2, tol=0).free_energy(X).dtype == np.float64
assert {name: jax.config.values[name] for name in before} == before
assert jax.numpy.ones(1).dtype == np.float32
"""


def test_importing_and_fitting_leave_jax_settings_alone():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_fits_in_threads_equal_fits_in_turn():
    chosen = [CASES[name] for name in ("gaussian_hmm", "gaussian_mixture", "lda", "gaussian_hmm")]
    jobs = [(case.model, case.train, seed) for seed, case in enumerate(chosen)]
    jobs.append((models.gaussian_mixture(4), CASES["gaussian_mixture"].train, 0))
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(model.fit, X, random_state=seed, **STEPS) for model, X, seed in jobs]
        assert jnp.ones(1).dtype == jnp.float32
        with numpyro.handlers.trace() as trace, numpyro.handlers.seed(rng_seed=0):
            numpyro.sample("mine", numpyro.distributions.Normal())
            fits = [future.result() for future in futures]
    assert list(trace) == ["mine"]
    for (model, X, seed), fitted in zip(jobs, fits, strict=True):
        assert_same_params(fitted.params, fit(model, X, random_state=seed, **STEPS).params, rtol=1e-12)


def test_the_callers_precision_does_not_change_a_result():
    expected = HMM.truth.free_energy(HMM.test)
    with jax.enable_x64(True):
        assert_allclose(HMM.truth.free_energy(HMM.test), expected, rtol=1e-13)
        assert jnp.ones(1).dtype == jnp.float64


def test_the_users_arrays_and_global_random_state_are_untouched():
    X, init = HMM.train["x"].copy(), {name: value.copy() for name, value in HMM.params.items()}
    X[0, 0, 0] = np.nan
    before, state = X.copy(), np.random.get_state()[1:3]
    fit(HMM.model, X, init=init, **STEPS).decompose(X, "state")
    assert_array_equal(X, before)
    assert_same_params(init, HMM.params, rtol=0, atol=0)
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_a_second_fit_on_other_data_compiles_nothing(caplog):
    fit(models.gaussian_hmm(3), HMM.train, **STEPS).decompose(HMM.train, "state")
    other = HMM.test["x"][:61, :15] + 5
    with jax.log_compiles():
        fit(models.gaussian_hmm(3), other, random_state=1, **STEPS).decompose(other, "state")
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
    assert "Compiling" in caplog.text
