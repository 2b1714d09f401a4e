"""Every sample gets its own right result, whichever way the call is carried out."""

import numpy as np
import pytest
from checks import assert_sums_to, covariances
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Normal
from numpyro.distributions.constraints import simplex
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import fedecomp as fd
from fedecomp import models
from fedecomp.api import results
from fedecomp.api.schema import network_for
from fedecomp.execution.layout import Layout
from fedecomp.execution.stacks import Stacks


@fd.model(data={"x": "time", "y": ""})
def sequence_and_scalar():
    weight, mean = fd.param("weight", (2,), simplex), fd.param("mean", (2,))
    z = fd.latent("z", Categorical(weight))
    fd.observe("y", Normal(mean[z], 1.0))
    with fd.plate("time"):
        fd.observe("x", Normal(mean[z], 2.0))


def test_an_empty_sequence_keeps_the_terms_and_scores_of_its_scalar():
    weight, mean, y = np.array([0.3, 0.7]), np.array([-1.0, 2.0]), 0.8
    fitted = sequence_and_scalar().with_params({"weight": weight, "mean": mean})
    X = {"x": [np.array([0.5, 1.0]), np.array([])], "y": np.array([0.1, y])}
    log_joint = np.log(weight) + norm.logpdf(y, mean)
    q = np.exp(log_joint - logsumexp(log_joint))

    energy, terms, scores = fitted.free_energy(X), fitted.decompose(X), fitted.scores(X)
    assert_allclose(energy[1], -logsumexp(log_joint), rtol=1e-12)
    assert_sums_to(terms, energy)
    of_y = [column.factor == "y" for column in terms.columns]
    assert_allclose(terms.values[1, of_y], -q * norm.logpdf(y, mean), rtol=1e-12)
    of_mean = [column.factor == "mean" for column in scores.columns]
    assert_allclose(scores.values[1, of_mean], q * (y - mean), rtol=1e-12)


def test_a_sample_without_any_observation_has_no_energy_terms_or_scores():
    params = {"start": [0.3, 0.7], "transition": [[0.9, 0.1], [0.2, 0.8]], "mean": [[0.0], [2.0]], "scale": 1.0}
    fitted, X = models.gaussian_hmm(2).with_params(params), [np.ones((3, 1)), np.ones((0, 1))]
    for values in (fitted.free_energy(X), fitted.decompose(X).values, fitted.scores(X).values):
        assert np.abs(values[0]).max() > 0.1
        assert_allclose(values[1], 0, atol=1e-14)


@pytest.mark.parametrize("limit", ["_FEW_COLUMNS", "_FEW_TERMS"])
@pytest.mark.parametrize("granularity", ["total", "kind", "factor"])
def test_coarse_terms_that_are_added_up_from_states_are_those_read_directly(granularity, limit, monkeypatch):
    fitted = sequence_and_scalar().with_params({"weight": [0.3, 0.7], "mean": [-1.0, 2.0]})
    X = {"x": [np.array([0.5, 1.0]), np.array([])], "y": np.array([0.1, 0.8])}
    added = fitted.decompose(X, granularity)
    monkeypatch.setattr(results, limit, 0)
    direct = fitted.decompose(X, granularity)
    assert list(added.columns) == list(direct.columns)
    assert_allclose(added.values, direct.values, rtol=1e-12, atol=1e-14)


def full_mixture(rng, components, channels):
    params = {
        "weight": np.full(components, 1 / components),
        "mean": rng.normal(size=(components, channels)),
        "covariance": covariances(rng, components, channels),
    }
    return models.gaussian_mixture(components, "full").with_params(params), params


def test_only_samples_with_a_partly_missing_vector_get_a_mask_for_each_cell():
    rng = np.random.default_rng(0)
    (fitted, params), X = full_mixture(rng, 3, 4), rng.normal(size=(300, 4))
    X[7, 1] = X[250, :3] = X[20] = np.nan

    def energy(x):
        known = ~np.isnan(x)
        parts = zip(params["mean"][:, known], params["covariance"][:, known][:, :, known], strict=True)
        return np.log(3) - logsumexp([multivariate_normal.logpdf(x[known], *p) for p in parts]) if known.any() else 0

    assert_allclose(fitted.free_energy(X), list(map(energy, X)), rtol=1e-10, atol=1e-12)
    schema = fitted.state(X).schema
    data = schema.encode(X)
    batches = Stacks(Layout(network_for(schema.plan, data.missing, np.float64), data))
    by_cell = [s for i, (_, s) in enumerate(batches.slots) if batches.on_host(i).present["x"].data.ndim == 2]
    assert np.concatenate(by_cell).tolist() == [7, 250]
