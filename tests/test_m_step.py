"""The M-step as a pure function, and the pieces that a start is made from."""

import jax
import numpy as np
import pytest
from checks import fit
from numpy.testing import assert_allclose
from numpyro.distributions import Categorical, Normal, constraints
from scipy.spatial.distance import cdist

import fedecomp as fd
from fedecomp.api.schema import network_for
from fedecomp.families import support_of
from fedecomp.learning.initialise.clustering import kmeans, principal_scores
from fedecomp.learning.m_step.priors import Smoothing
from fedecomp.learning.m_step.step import MStep
from fedecomp.learning.m_step.update import Updated
from fedecomp.settings import engine_settings


@fd.model()
def lines():
    """It has a parameter for each of the three rules."""
    z = fd.latent("z", Categorical(fd.param("weight", (2,), constraints.simplex)))
    mean = fd.param("slope", (2,))[z] * fd.given("u") + fd.param("offset", (2,))[z]
    fd.observe("y", Normal(mean, 0.1 + fd.param("spread", (), constraints.positive)))


def test_the_m_step_can_stand_inside_a_compiled_loop():
    rng = np.random.default_rng(0)
    u = rng.normal(size=50)
    X = {"u": u, "y": np.where(rng.random(50) < 0.5, 3 + u, -u) + 0.5 * rng.normal(size=50)}
    state = fit(lines(), X, max_iter=1, tol=0).state(X)
    plan, run = state.schema.plan, state.run
    assert {rule.method for rule in plan.rules} == {"conjugate", "regression", "gradient"}
    with engine_settings():
        m_step = MStep(network_for(plan, {}, float))
        smoothing = Smoothing.of(run.smoothing, run.extent)
        first = Updated(run.params, {}, m_step.first_memory())
        found = jax.lax.fori_loop(
            0, 2, lambda _, last: m_step.update(last.params, run.statistics, smoothing, last.memory), first
        )
    for name, expected in fit(lines(), X, max_iter=2, tol=0).params.items():
        assert_allclose(found.params.values[name], expected, rtol=1e-3)


@pytest.mark.parametrize(
    "constraint",
    [
        constraints.real,
        constraints.positive,
        constraints.nonnegative,
        constraints.unit_interval,
        constraints.simplex,
        constraints.positive_definite,
        constraints.lower_cholesky,
        constraints.interval(2.0, 5.0),
    ],
    ids=str,
)
def test_a_support_keeps_its_starts_and_steps_inside_its_constraint(constraint):
    support, shape, rng = support_of(constraint), (2, 2), np.random.default_rng(0)
    with engine_settings():
        neutral = np.asarray(support.neutral(shape, None))
        start = support.perturbed(neutral, neutral, rng.exponential(size=shape))
        step = rng.normal(size=support.step_shape(shape))
        moved = support.moved(start, step, None)
        assert all(np.all(constraint(value)) for value in (neutral, start, moved))
        assert not np.allclose(moved, start)
        assert_allclose(support.moved(moved, -step, None), start, atol=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("count", "rank"), [(1, 0), (30, 0), (2, 1), (30, 1), (30, 3)])
def test_principal_scores_explain_rows_of_any_rank(count, rank):
    rng = np.random.default_rng(0)
    rows = 5 + rng.normal(size=(count, rank)) @ rng.normal(size=(rank, 4))
    scores, variances, unexplained = principal_scores(rows, 5, rng)
    assert scores.shape == (count, 5) and np.isfinite(scores).all()
    assert_allclose(scores[:, :rank].T @ scores[:, :rank] / count, np.diag(1 - variances[:rank]), atol=1e-9)
    assert_allclose(unexplained, 0, atol=1e-9)


@pytest.mark.filterwarnings("error")
def test_kmeans_with_more_clusters_than_distinct_rows():
    distinct = np.array([[0.0, 1.0], [4.0, 2.0]])
    distances = cdist(distinct, kmeans(np.tile(distinct, (10, 1)), 5, np.random.default_rng(0)))
    assert_allclose([distances.min(1).max(), distances.min(0).max()], 0, atol=1e-12)
