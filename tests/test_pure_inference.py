"""Inference as a pure function: `infer` by itself, relations other than one step back, and a new kind of block."""

import itertools
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grid_block import Grid
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Normal, Poisson
from scipy import integrate, optimize, stats
from scipy.special import logsumexp

import fedecomp as fd
from fedecomp import models
from fedecomp.density.network import Network
from fedecomp.density.state import Batch
from fedecomp.inference import kinds
from fedecomp.inference.free_energy import cross_entropy_term, entropy_terms
from fedecomp.inference.infer import Accuracy, infer
from fedecomp.settings import engine_settings
from fedecomp.tensors import SAMPLE, Tensor, add
from fedecomp.tensors.relations import IndexMap, Shift

TIME = "@time"


def prepared(fitted, X):
    """The network, parameters and batch of a model whose one input `x` is (samples, time, own axes...)."""
    state = fitted.state(X)
    plan, (samples, steps, *_) = state.schema.plan, X.shape
    x = Tensor(X.T, (*plan.graph["x"].dims, TIME, SAMPLE))
    batch = Batch({"x": x}, {}, {SAMPLE: Tensor(np.ones(samples), (SAMPLE,))}, ((TIME, steps), (SAMPLE, samples)))
    return Network(plan, {}, np.float64), state.run.params, batch


def free_energy(network, params, batch, posterior):
    """By its definition, term by term."""
    scope = network.scope(params, network.tables(params), batch).under(posterior)
    cross_entropies = [cross_entropy_term(scope, density.terms) for density in network.densities.values()]
    return np.asarray(add([*entropy_terms(scope, network.hidden), *cross_entropies]).data)


def test_a_posterior_is_a_value_that_leaves_compiled_code():
    params = {
        "start": [0.6, 0.4],
        "transition": [[0.8, 0.2], [0.3, 0.7]],
        "mean": [[0.0], [2.0]],
        "scale": [[1], [0.5]],
    }
    X = np.random.default_rng(0).normal(1, size=(3, 4, 1))
    paths = np.array(list(itertools.product(range(2), repeat=4)))
    start, transition, mean, scale = (np.array(value, float) for value in params.values())
    log_prior = np.log(start[paths[:, 0]]) + np.log(transition[paths[:, :-1], paths[:, 1:]]).sum(1)
    evidence = logsumexp(log_prior + stats.norm.logpdf(X[:, None], mean[paths], scale[paths]).sum((2, 3)), 1)
    with engine_settings():
        network, numbers, batch = prepared(models.gaussian_hmm(2).with_params(params), X)
        posterior = jax.jit(lambda numbers, batch: infer(network, numbers, batch, Accuracy()))(numbers, batch)
        copy = pickle.loads(pickle.dumps(jax.device_get(posterior)))
        assert_allclose(free_energy(network, numbers, batch, copy), -evidence, rtol=1e-12)


def test_a_shift_is_the_index_map_to_the_step_before():
    tensor = Tensor(np.random.default_rng(0).normal(size=(2, 5, 3)), ("z", TIME, SAMPLE))
    shift, general = Shift(TIME, 5), IndexMap(TIME, Tensor(np.arange(5) - 1, (TIME,)))
    with engine_settings():
        assert_allclose(general.read(tensor).array(tensor.dims), shift.read(tensor).data)
        assert_allclose(general.send(tensor).array(tensor.dims), shift.send(tensor).data)
        assert_allclose(general.at_roots(tensor).sum([TIME]).data, shift.at_roots(tensor).data)


def test_last_follows_the_batchs_index_map():
    """On a forest of its own in each sample, x depends on its parent's state and value. The states are independent."""
    weight, mean = np.array([0.3, 0.7]), np.array([-1.0, 2.0])

    @fd.model(data={"x": "time"})
    def inherited():
        with fd.plate("time"):
            fd.latent("z", Categorical(weight))
            fd.observe("x", Normal(0.0, 2.0), then=lambda last: Normal(jnp.array(mean)[last.z] + 0.5 * last.x, 1.0))

    X = np.random.default_rng(0).normal(size=(2, 5))
    parents = np.array([[-1, 0, 0, 1, 1], [3, -1, 1, -1, 3]])
    states, expected = np.array(list(itertools.product(range(2), repeat=5))), []
    for x, up in zip(X, parents, strict=True):
        logs = np.where(up < 0, stats.norm.logpdf(x, 0, 2), stats.norm.logpdf(x, mean[states[:, up]] + 0.5 * x[up]))
        expected.append(-logsumexp((logs + np.log(weight[states])).sum(1)))
    with engine_settings():
        network, params, batch = prepared(inherited().with_params({}), X)
        batch = replace(batch, relations={TIME: IndexMap(TIME, Tensor(parents.T, (TIME, SAMPLE)))})
        found = free_energy(network, params, batch, infer(network, params, batch, Accuracy()))
    assert_allclose(found, expected, rtol=1e-12)


@fd.model(data={"x": "time"}, q=fd.mean_field(Grid.over("h")))
def overdispersed():
    level = fd.param("level", ())
    with fd.plate("time"):
        h = fd.latent("h", Normal(0.0, 1.0))
        fd.observe("x", Poisson(jnp.exp(level + 0.5 * h)))


def test_a_kind_of_block_from_outside_the_package(request):
    X = [[0, 3, 1], [5, 2], [1, 1, 0, 7]]
    with pytest.raises(fd.DeclarationError, match="'grid' block over 'h'"):
        overdispersed().fit(X)
    kinds.register(Grid)
    request.addfinalizer(lambda: kinds.KINDS.remove(Grid))

    with pytest.raises(fd.DeclarationError, match="'z' is discrete"):
        models.latent_class(2).with_q(Grid.over("z")).fit([[0, 1], [1, 0]])

    def integral(function, count, level):
        def joint(h):
            return function(h) * stats.norm.pdf(h) * stats.poisson.pmf(count, np.exp(level + 0.5 * h))

        return integrate.fixed_quad(joint, -8, 8, n=100)[0]

    def energies(level):
        return [-sum(np.log(integral(np.ones_like, count, level)) for count in x) for x in X]

    fitted = overdispersed().fit(X, tol=1e-10, smoothing=0, random_state=0)
    level = fitted.params["level"]
    assert_allclose(level, optimize.minimize_scalar(lambda level: sum(energies(level))).x, atol=1e-4)
    assert_allclose(fitted.decompose(X).values.sum(1), energies(level), rtol=1e-9)
    means = [integral(lambda h: h, count, level) / integral(np.ones_like, count, level) for count in X[0]]
    assert_allclose(fitted.posterior(X)["h"][0], means, rtol=1e-8)
    assert "grid" in overdispersed().explain(X)
