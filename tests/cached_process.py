"""A user's program, for `test_disk_cache.py`. It prints its results, what JAX did for them, and what it imported."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Categorical, Normal

import fedecomp as fd
from fedecomp.execution.executables import Compiled

work = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: work.append(event.rpartition("/")[2]))


@fd.model(data={"x": "time"})
def two_levels():
    level = fd.param("level", (2,))
    move = jnp.array([[0.9, 0.1], [0.2, 0.8]])
    with fd.plate("time"):
        z = fd.latent("z", Categorical(move[0]), then=lambda last: Categorical(move[last.z]))
        fd.observe("x", Normal(level[z], 1.0))


@fd.model(q=fd.mean_field())
def agreeing():
    """Even odds are impossible, so Q starts with a search on the host."""
    a = fd.latent("a", Categorical(jnp.array([0.3, 0.7])))
    b = fd.latent("b", Categorical(jnp.eye(2)[a]))
    fd.observe("x", Categorical(jnp.full((2, 2), 0.5)[b]))


# This comes first: code that calls LAPACK must load in a process that has not yet needed it.
results = Compiled(jnp.linalg.cholesky)(np.array([[4.0, 2.0], [2.0, 10.0]], np.float32)).tolist()
modules = []
if "fit" in sys.argv:
    X = np.random.default_rng(0).normal(size=(6, 10)) + np.repeat([0, 6], 5)
    fitted = two_levels().fit(X, random_state=0)
    results += [sorted(fitted.params["level"]), fitted.decompose(X, "state").values.tolist()]
    modules = list(sys.modules)
    results.append(agreeing().with_params({}).free_energy(np.array([1])).tolist())

report = {
    "results": results,
    "lowered": work.count("jaxpr_to_mlir_module_duration"),
    "compiled": work.count("backend_compile_duration"),
    "modules after the fit": modules,
    "package": fd.__file__,
}
print(json.dumps(report))
