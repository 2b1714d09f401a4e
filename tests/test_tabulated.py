"""Large discrete networks, which are packed and run as a circuit, against closed forms and against the plain path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same_params, assert_sums_to, fit
from fedecomp.models import discrete_network
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Beta, Categorical, Dirichlet, Normal
from numpyro.distributions.constraints import simplex, unit_interval
from scipy.special import logsumexp, softmax, xlogy

import fedecomp as fd
from fedecomp.api.schema import network_for
from fedecomp.density import tabulation
from fedecomp.settings import engine_settings
from fedecomp.tensors.circuits import Circuit


def is_tabulated(fitted):
    return bool(network_for(fitted.state().schema.plan, {}, np.float64).packs)


def test_a_circuit_computes_what_einsum_does():
    rng = np.random.default_rng(0)
    sizes = {"a": 2, "b": 7, "c": 3, "d": 5}
    scopes = ["ab", "cb", "d", "dca", "b"]
    arrays = [rng.random((*map(sizes.get, scope), 6)) for scope in scopes]
    inputs = np.concatenate([array.reshape(-1, 6) for array in arrays])
    circuit, cells, first = Circuit(len(inputs)), [], 0
    for scope, array in zip(scopes, arrays, strict=True):
        cells.append(circuit.input(first + np.arange(array[..., 0].size).reshape(array.shape[:-1]), scope))
        first += array[..., 0].size
    wanted = [circuit.contract(cells, "ca"), circuit.contract(cells, "ca", "max"), circuit.add(cells[:2])]
    tiles = circuit.tiled([result.over({dim: sizes[dim] for dim in sorted(result.dims)}) for result in wanted])
    with engine_settings():
        (total, most, added), _ = jax.jit(tiles.run)(inputs)
    product = np.einsum("abn,cbn,dn,dcan,bn->abcdn", *arrays)
    assert_allclose(total, product.sum((1, 3)).reshape(-1, 6))
    assert_allclose(most, product.max((1, 3)).reshape(-1, 6))
    assert_allclose(added, (arrays[0][:, :, None] + arrays[1].swapaxes(0, 1)).reshape(-1, 6))


def assorted(name, q=None):
    """Every way to be packed, beside factors that cannot be. Models of different names share no plan."""

    def body():
        z = fd.latent("z", Categorical(fd.param("z_table", (3,), simplex)))
        group = fd.given("group")
        a = fd.observe("a", Categorical(fd.param("a_table", (2, 3, 2), simplex)[group][z]))
        both = fd.param("both", (2, 6, 3), simplex, prior=Dirichlet(jnp.array([1.5, 2.0, 3.0])))
        b = fd.observe("b", Categorical(both[0, 3 * a + z]))
        c = fd.observe("c", Bernoulli(fd.param("c_rate", (3, 2), unit_interval, prior=Beta(2.0, 3.0))[b, a]))
        y = fd.latent("y", Categorical(fd.param("y_table", (3, 2, 2), simplex)[z, c]))
        fd.observe("d", Categorical(both[1, 2 * b + y]))
        fd.observe("e", Categorical(fd.param("e_table", (2, 2, 2), simplex)[y, a]))
        fd.observe("x", Normal(fd.param("mean", (2, 3))[y, b], 1.0))

    body.__name__ = name
    return fd.model(q=q)(body)()


def assorted_data(rng, count=40):
    X = {name: rng.integers(states, size=count) * 1.0 for name, states in zip("abcde", (2, 3, 2, 3, 2), strict=True)}
    X["x"] = rng.normal(size=count) + X["b"]
    for name in "abdx":
        X[name][rng.random(count) < 0.3] = np.nan
    return X | {"group": rng.integers(2, size=count)}


def assorted_start(rng):
    shapes = {"z_table": (3,), "a_table": (2, 3, 2), "both": (2, 6, 3), "y_table": (3, 2, 2), "e_table": (2, 2, 2)}
    tables = {name: rng.dirichlet(np.ones(shape[-1]), shape[:-1]) for name, shape in shapes.items()}
    return tables | {"c_rate": rng.random((3, 2)), "mean": rng.normal(size=(2, 3))}


def test_an_exact_fit_and_its_results_are_those_of_the_plain_path(monkeypatch):
    rng = np.random.default_rng(0)
    X, start = assorted_data(rng), assorted_start(rng)
    fits, terms = [], []
    for name, many in (("plain", 100), ("tabulated", 1)):
        monkeypatch.setattr(tabulation, "MANY_FACTORS", many)
        model = assorted(name, fd.mean_field(fd.joint("z", "y", "a", "b", "c"), fd.posterior("both", "y_table")))
        fits.append(fit(model, X, init=start, fixed=["e_table"], max_iter=3, tol=0))
        terms.append(fits[-1].decompose(X, "configuration"))
        assert is_tabulated(fits[-1]) == (name == "tabulated")
        if name == "plain":
            stored = fits[0].state().run.statistics

    plain, tabulated = fits
    assert_allclose(tabulated.history, plain.history, rtol=1e-11)
    assert_same_params(tabulated.params, plain.params)
    assert_allclose(*(fitted.param_posteriors["both"].concentration for fitted in fits))
    assert terms[1].columns == terms[0].columns
    assert_allclose(terms[1].values, terms[0].values, atol=1e-10)

    # Files of earlier releases hold a statistic for each factor.
    network = network_for(tabulated.state().schema.plan, {}, np.float64)
    for packed, expected in zip(network.as_counted(stored), tabulated.state().run.statistics, strict=True):
        assert packed.dims == expected.dims
        assert_allclose(packed.data, expected.data, atol=1e-10)


def chain(length, rng):
    """A chain of nodes with 2 to 4 states, and its tables."""
    states = rng.integers(2, 5, length)
    tables = [rng.dirichlet(np.ones(k), states[max(i - 1, 0) : i]) for i, k in enumerate(states)]
    edges = [(i, i + 1) for i in range(length - 1)]
    model = discrete_network(edges, categories={i: list(range(k)) for i, k in enumerate(states)})
    return model.with_params({f"{i}_table": table for i, table in enumerate(tables)}), tables


def forward(tables, codes, reduce=np.sum):
    """The probability of the codes that are not NaN, or with `np.max` that of their best completion."""
    alpha = np.ones(())
    for table, code in zip(tables, codes, strict=True):
        alpha = table if table.ndim == 1 else reduce(alpha[:, None] * table, 0)
        alpha = alpha * (np.isnan(code) | (np.arange(len(alpha)) == code))
    return reduce(alpha)


def chain_data(tables, rng, count=12):
    codes = np.stack([rng.integers(table.shape[-1], size=count) for table in tables], 1).astype(float)
    codes[rng.random(codes.shape) < 0.4] = np.nan
    return codes, {str(i): column for i, column in enumerate(codes.T)}


@pytest.mark.parametrize("length", [tabulation.MANY_FACTORS - 1, tabulation.MANY_FACTORS])
def test_a_chain_has_its_likelihood_on_both_sides_of_the_threshold(length):
    rng = np.random.default_rng(length)
    fitted, tables = chain(length, rng)
    codes, X = chain_data(tables, rng)
    assert_allclose(fitted.free_energy(X), [-np.log(forward(tables, row)) for row in codes])
    assert is_tabulated(fitted) == (length == tabulation.MANY_FACTORS)


def test_a_long_chain_has_its_marginals_and_its_best_completion():
    rng = np.random.default_rng(2)
    fitted, tables = chain(40, rng)
    codes, X = chain_data(tables, rng)
    marginals, best = fitted.posterior(X), fitted.most_probable(X, list(X)[:-1])
    for row, sample in enumerate(codes):
        for node in (0, 17, 38):
            filled = [np.where(np.arange(40) == node, state, sample) for state in range(tables[node].shape[-1])]
            joint = [forward(tables, each) * (np.isnan(sample[node]) or each[node] == sample[node]) for each in filled]
            assert_allclose(marginals[str(node)][row], joint / np.sum(joint))
        if not np.isnan(sample[-1]):
            completed = [*(best[str(node)][row] for node in range(39)), sample[-1]]
            assert_allclose(forward(tables, completed), forward(tables, sample, np.max))


def test_a_fully_observed_network_is_fitted_by_counting_and_drawn_from_its_tables():
    rng = np.random.default_rng(3)
    known, tables = chain(30, rng)
    X = known.sample(20_000, random_state=0)
    fitted = fit(known.model, X, smoothing=0)
    for node in (1, 12, 29):
        counts = np.zeros(tables[node].shape)
        np.add.at(counts, (X[str(node - 1)], X[str(node)]), 1)
        totals = counts.sum(1, keepdims=True)
        assert_allclose(fitted.params[f"{node}_table"], counts / totals)
        assert (np.abs(counts / totals - tables[node]) < 2.5 / np.sqrt(totals)).all()
    held = known.sample(2000, random_state=0, given={"0": np.ones(2000, int)})
    assert_array_equal(held["0"], 1)
    assert_allclose(np.bincount(held["1"], minlength=tables[1].shape[1]) / 2000, tables[1][1], atol=0.05)


def test_a_state_that_underflows_on_the_way_still_wins():
    """Half of the items make the second class 1e-450 times as probable as the first, and the rest reverse that."""
    items = 30
    tables = np.array([[[1, 1e-30], [1e-30, 1]]] * 15 + [[[1, 1e-31], [1e-31, 1]]] * 15)
    model = discrete_network([("class", i) for i in range(items)], {"class": 2}, {i: [0, 1] for i in range(items)})
    fitted = model.with_params({"class_table": [0.5, 0.5]} | {f"{i}_table": table for i, table in enumerate(tables)})
    codes = np.array([[0] * 15 + [1] * 15, [1] * 15 + [0] * 15, [0] * 30])
    X = {str(i): column for i, column in enumerate(codes.T)}
    log_joint = np.log(0.5) + np.log(tables[np.arange(items), :, codes]).sum(1)
    terms = fitted.decompose(X)
    assert_sums_to(terms, -logsumexp(log_joint, 1))


def test_a_factorised_q_keeps_off_zeros_and_ends_where_no_block_can_gain():
    rng = np.random.default_rng(4)
    known, tables = chain(26, rng)
    tables[7][0] = np.eye(tables[7].shape[1])[0]
    model = known.model.with_q(fd.mean_field())
    fitted = model.with_params({f"{i}_table": table for i, table in enumerate(tables)}, infer_tol=1e-15)
    codes, X = chain_data(tables, rng)
    X["6"][:] = X["7"][:] = X["25"][:] = np.nan
    q = list(fitted.posterior(X, variables=list(X)[:-1]).values())
    logs = [np.log(np.maximum(table, 1e-300)) + (table == 0) * -1e20 for table in tables]
    for node in range(1, 24):
        best = softmax(q[node - 1] @ logs[node] + q[node + 1] @ logs[node + 1].T, 1)
        is_open = np.isnan(codes[:, node])
        assert_allclose(q[node][is_open], best[is_open], atol=1e-6)
    expected = q[0] @ logs[0] + sum(((q[i - 1] @ logs[i]) * q[i]).sum(1) for i in range(1, 25))
    assert_allclose(fitted.free_energy(X), sum(xlogy(each, each).sum(1) for each in q) - expected)
