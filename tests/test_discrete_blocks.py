"""`joint` and `chain` blocks over discrete variables, term by term against enumeration."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_terms, fit, simplex, splits
from fedecomp.models import coupled_hmm, discrete_network, factorial_hmm, input_output_hmm, mixture_hmm
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Bernoulli, Categorical, Normal, constraints
from oracles import Enumeration, add_chain, add_normal
from scipy import stats
from scipy.special import log_softmax

import fedecomp as fd

SEQUENCES = [np.random.default_rng(length).normal(size=(length, 2)) for length in (3, 1, 4, 2)]
EDGES = [("a", "c"), ("b", "c"), ("c", "d"), ("a", "e")]
PARENTS = {"a": "", "b": "", "c": "ab", "d": "c", "e": "a"}
SIZES = {"a": 2, "b": 3, "c": 4, "d": 3, "e": 2}


def enumerate_network(params, row):
    """The network of EDGES on one row, where a node that is absent or NaN is hidden."""
    known = {node: int(value) for node, value in row.items() if not np.isnan(value)}
    oracle = Enumeration({node: SIZES[node] for node in "abc" if node not in known})
    values = known | oracle.states
    for node in values:
        at = {name: values[name] for name in PARENTS[node] + node}
        oracle.add(node, np.log(params[f"{node}_table"][tuple(at.values())]), at, None if node in known else node)
    return oracle


def network_case(observed):
    rng = np.random.default_rng(0)
    params = {f"{node}_table": simplex(rng, *(SIZES[name] for name in PARENTS[node] + node)) for node in SIZES}
    X = {node: rng.integers(SIZES[node], size=40).astype(float) for node in observed}
    for column in X.values():
        column[rng.random(40) < 0.25] = np.nan
    return params, X, [enumerate_network(params, {node: X[node][n] for node in X}) for n in range(40)]


def test_parents_of_unequal_sizes_with_entropy_by_the_chain_rule():
    params, X, oracles = network_case("de")
    model = discrete_network(EDGES, {"a": 2, "b": 3, "c": 4}).with_q(fd.mean_field(fd.joint("a", "b", "c")))
    fitted = model.with_params(params)
    terms = fitted.decompose(X, "configuration")
    assert_terms(terms, oracles)
    assert splits(terms)["cross_entropy", "c"] == {"a", "b", "c"}
    posterior, best = fitted.posterior(X), fitted.most_probable(X)
    for node in "abc":
        assert_allclose(posterior[node], [oracle.marginal(node) for oracle in oracles], atol=1e-10)
        assert_array_equal(best[node], [oracle.most_probable(node) for oracle in oracles])


def test_missing_parents_are_latent_where_they_are_missing():
    params, X, oracles = network_case("abcde")
    fitted = discrete_network(EDGES).with_params(params)
    assert_allclose(fitted.free_energy(X), [oracle.free_energy for oracle in oracles], rtol=1e-10, atol=1e-12)
    terms = fitted.decompose(X, "state")
    assert_terms(terms, oracles)
    assert {factor for kind, factor in splits(terms) if kind == "entropy"} == set("abc")
    complete = {node: np.nan_to_num(column) for node, column in X.items()}
    assert list(fitted.decompose(complete, "state").columns) == list(terms.columns)


def test_a_step_on_a_network_normalises_the_expected_counts():
    params, X, oracles = network_case("abcde")
    counts = {name: np.zeros_like(table) for name, table in params.items()}
    for oracle in oracles:
        for node, _, at, _ in oracle.factors:
            np.add.at(counts[f"{node}_table"], tuple(np.broadcast_arrays(*at.values(), oracle.q)[:-1]), oracle.q)
    fitted = fit(discrete_network(EDGES), X, init=params, smoothing=0, max_iter=1, tol=0)
    for name, table in counts.items():
        assert_allclose(fitted.params[name], table / table.sum(-1, keepdims=True), atol=1e-10, err_msg=name)


def test_a_chain_with_a_steps_other_latent():
    rng = np.random.default_rng(1)
    params = {"start": simplex(rng, 2), "transition": simplex(rng, 2, 2), "weight": simplex(rng, 2, 3)}
    params |= {"mean": rng.normal(size=(2, 3, 2)), "scale": rng.uniform(0.5, 1.5, (2, 3, 2))}
    oracles = []
    for x in SEQUENCES:
        oracle = Enumeration({(name, t): size for t in range(len(x)) for name, size in [("z", 2), ("component", 3)]})
        for t in range(len(x)):
            z, c = add_chain(oracle, "z", params["start"], params["transition"], t), oracle["component", t]
            oracle.add("component", np.log(params["weight"][z, c]), {"z": z, "component": c}, ("component", t))
            add_normal(oracle, x[t], params["mean"][z, c], params["scale"][z, c], {"z": z, "component": c})
        oracles.append(oracle)
    fitted = mixture_hmm(2, 3).with_params(params)
    assert_terms(fitted.decompose(SEQUENCES, "configuration"), oracles)
    assert splits(fitted.decompose(SEQUENCES, "state"))["cross_entropy", "x"] == set()


def test_one_chain_over_several_variables():
    rng = np.random.default_rng(2)
    params = {}
    for c in range(2):
        params |= {f"start{c}": simplex(rng, 2), f"transition{c}": simplex(rng, 2, 2, 2)}
        params |= {f"mean{c}": rng.normal(size=(2, 1)), f"scale{c}": rng.uniform(0.5, 1.5, (2, 1))}
    oracles = []
    for x in SEQUENCES:
        oracle = Enumeration({(c, t): 2 for t in range(len(x)) for c in range(2)})
        for (c, t), z in oracle.states.items():
            now = {"z0": oracle[0, t], "z1": oracle[1, t]}
            if t == 0:
                oracle.add(f"z{c}.first", np.log(params[f"start{c}"][z]), now, (c, t))
            else:
                last = {"last.z0": oracle[0, t - 1], "last.z1": oracle[1, t - 1]}
                oracle.add(f"z{c}", np.log(params[f"transition{c}"][*last.values(), z]), now | last, (c, t))
            add_normal(oracle, x[t, [c]], params[f"mean{c}"][z], params[f"scale{c}"][z], {f"z{c}": z}, f"x{c}")
        oracles.append(oracle)
    X = {f"x{c}": [x[:, [c]] for x in SEQUENCES] for c in range(2)}
    assert_terms(coupled_hmm(2, 2).with_params(params).decompose(X, "configuration"), oracles)


@pytest.mark.parametrize("exact", [True, False])
def test_a_sum_of_chains_exactly_and_by_structured_mean_field(exact):
    rng = np.random.default_rng(3)
    params = {"scale": np.array([1.0, 1.3])}
    for c in range(2):
        params |= {f"start{c}": simplex(rng, 3), f"transition{c}": simplex(rng, 3, 3)}
        params[f"mean{c}"] = rng.normal(0, 0.6, (3, 2))
    oracles = []
    for x in SEQUENCES:
        oracle = Enumeration({(f"z{c}", t): 3 for t in range(len(x)) for c in range(2)})
        for t in range(len(x)):
            z0, z1 = (add_chain(oracle, f"z{c}", params[f"start{c}"], params[f"transition{c}"], t) for c in range(2))
            add_normal(oracle, x[t], params["mean0"][z0] + params["mean1"][z1], params["scale"], {"z0": z0, "z1": z1})
        oracles.append(oracle if exact else oracle.factorise([[(z, t) for t in range(len(x))] for z in ("z0", "z1")]))
    model = factorial_hmm(2, 3).with_q(fd.mean_field(fd.chain("z0", "z1"))) if exact else factorial_hmm(2, 3)
    assert_terms(model.with_params(params).decompose(SEQUENCES, "state"), oracles, atol=1e-8 if exact else 2e-3)


@fd.model(data={"x": "time channel"}, q=fd.mean_field(fd.chain("group", "z")))
def hmm_mixture():
    weight = fd.param("weight", (2,), constraints.simplex)
    start = fd.param("start", (2, 3), constraints.simplex)
    transition = fd.param("transition", (2, 3, 3), constraints.simplex)
    mean = fd.param("mean", (3, fd.size("channel")))
    group = fd.latent("group", Categorical(weight))
    with fd.plate("time"):
        z = fd.latent("z", Categorical(start[group]), then=lambda last: Categorical(transition[group, last.z]))
        fd.observe("x", Normal(mean[z], 1.0))


def test_a_chain_under_a_sample_level_latent():
    rng = np.random.default_rng(4)
    params = {"weight": simplex(rng, 2), "start": simplex(rng, 2, 3), "transition": simplex(rng, 2, 3, 3)}
    params["mean"] = rng.normal(size=(3, 2))
    oracles = []
    for x in SEQUENCES:
        oracle = Enumeration({"group": 2} | dict.fromkeys(range(len(x)), 3))
        group = oracle["group"]
        oracle.add("group", np.log(params["weight"][group]), {"group": group}, "group")
        oracle.add("z.first", np.log(params["start"][group, oracle[0]]), {"group": group, "z": oracle[0]}, 0)
        for t in range(len(x)):
            if t:
                at = {"group": group, "last.z": oracle[t - 1], "z": oracle[t]}
                oracle.add("z", np.log(params["transition"][tuple(at.values())]), at, t)
            add_normal(oracle, x[t], params["mean"][oracle[t]], 1.0, {"z": oracle[t]})
        oracles.append(oracle)
    fitted = hmm_mixture().with_params(params)
    assert_terms(fitted.decompose(SEQUENCES, "configuration"), oracles)
    best = fitted.most_probable(SEQUENCES)
    assert_array_equal(best["group"], [oracle.most_probable("group") for oracle in oracles])
    assert_array_equal(best["z"][2], [oracles[2].most_probable(t) for t in range(4)])


def test_transitions_that_depend_on_an_input():
    rng = np.random.default_rng(5)
    shapes = {"logits": (3, 3), "push": (3, 4), "slope": (3, 2, 4), "offset": (3, 2)}
    params = {name: rng.normal(0, 0.7, shape) for name, shape in shapes.items()}
    params |= {"start": simplex(rng, 3), "scale": rng.uniform(1, 2, (3, 2))}
    inputs, oracles = [rng.normal(size=(len(x), 4)) for x in SEQUENCES], []
    for x, u in zip(SEQUENCES, inputs, strict=True):
        oracle = Enumeration({("z", t): 3 for t in range(len(x))})
        for t in range(len(x)):
            transition = np.exp(log_softmax(params["logits"] + params["push"] @ u[t], axis=1))
            z = add_chain(oracle, "z", params["start"], transition, t)
            add_normal(oracle, x[t], params["slope"][z] @ u[t] + params["offset"][z], params["scale"][z], {"z": z})
        oracles.append(oracle)
    fitted = input_output_hmm(3).with_params(params)
    assert_terms(fitted.decompose({"x": SEQUENCES, "u": inputs}, "configuration"), oracles)


@fd.model(data={"x": "channel"})
def binary_causes():
    on = fd.latent("on", Bernoulli(fd.param("chance", (3,), constraints.unit_interval)))
    effect = fd.param("effect", (fd.size("channel"), 3))
    fd.observe("x", Normal(effect @ on.astype(effect.dtype), 1.0))


@pytest.mark.parametrize("exact", [True, False])
def test_a_discrete_latent_with_copies(exact):
    rng = np.random.default_rng(6)
    params = {"chance": np.array([0.2, 0.5, 0.7]), "effect": rng.normal(0, 0.7, (2, 3))}
    X, oracles = rng.normal(size=(5, 2)), []
    for x in X:
        oracle = Enumeration(dict.fromkeys(range(3), 2))
        for copy, on in oracle.states.items():
            oracle.add("on", stats.bernoulli.logpmf(on, params["chance"][copy]), {"on": on, "on.0": copy}, copy)
        add_normal(oracle, x, np.stack(list(oracle.states.values()), 1) @ params["effect"].T, 1.0, {})
        oracles.append(oracle if exact else oracle.factorise([[0], [1], [2]]))
    q = fd.mean_field(fd.joint("on")) if exact else fd.mean_field()
    terms = binary_causes().with_q(q).with_params(params).decompose(X, {"on": ("on", "on.0"), "*": "factor"})
    assert_terms(terms, oracles, atol=1e-8 if exact else 2e-3)


@fd.model(data={"x": "channel"})
def one_state_per_channel():
    weight = fd.param("weight", (3,), constraints.simplex)
    z = fd.latent("z", Categorical(weight).expand((fd.size("channel"),)))
    fd.observe("x", Normal(fd.param("mean", (3,))[z], 1.0))


def test_copies_that_each_select_for_their_own_channel():
    rng = np.random.default_rng(7)
    params, X = {"weight": simplex(rng, 3), "mean": np.array([-2.0, 0.0, 1.5])}, rng.normal(size=(30, 4))
    joint = params["weight"] * stats.norm.pdf(X[..., None], params["mean"])
    q = joint / joint.sum(-1, keepdims=True)
    known = one_state_per_channel().with_params(params)
    assert_allclose(known.free_energy(X), -np.log(joint.sum(-1)).sum(1), rtol=1e-10)
    assert_allclose(known.posterior(X)["z"], q, atol=1e-10)
    stepped = fit(one_state_per_channel(), X, init=params, smoothing=0, max_iter=1, tol=0).params
    assert_allclose(stepped["weight"], q.mean((0, 1)))
    assert_allclose(stepped["mean"], np.einsum("nck,nc->k", q, X) / q.sum((0, 1)))


@fd.model(q=fd.mean_field(fd.joint("a", "b")))
def any_function_of_states():
    a = fd.latent("a", Categorical(fd.param("first", (2,), constraints.simplex)))
    b = fd.latent("b", Categorical(fd.param("second", (3,), constraints.simplex)))
    fd.observe("x", Normal(jnp.where(a == b, 2.0, jnp.sin(a + 2.0 * b)), 1.0 + a * b))


def test_any_function_of_discrete_parents_is_exact():
    rng = np.random.default_rng(8)
    first, second, X = simplex(rng, 2), simplex(rng, 3), rng.normal(size=6)
    density = sum(
        first[a] * second[b] * stats.norm.pdf(X, 2.0 if a == b else np.sin(a + 2 * b), 1 + a * b)
        for a, b in itertools.product(range(2), range(3))
    )
    fitted = any_function_of_states().with_params({"first": first, "second": second})
    assert_allclose(fitted.free_energy(X), -np.log(density), rtol=1e-10)


def test_a_joint_block_costs_its_treewidth_not_its_table():
    rng = np.random.default_rng(9)
    hidden = [f"h{i}" for i in range(14)]
    edges = [*itertools.pairwise(hidden), (hidden[-1], "x")]
    params = {f"{node}_table": simplex(rng, 8, 8, concentration=0.1) for node in hidden[1:]}
    params |= {"h0_table": simplex(rng, 8), "x_table": simplex(rng, 8, 3)}
    model = discrete_network(edges, dict.fromkeys(hidden, 8)).with_q(fd.mean_field(fd.joint(*hidden)))
    marginal = np.linalg.multi_dot([params[f"{node}_table"] for node in [*hidden, "x"]])
    assert_allclose(model.with_params(params).free_energy({"x": np.arange(3)}), -np.log(marginal), rtol=1e-10)
