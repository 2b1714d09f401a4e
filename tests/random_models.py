"""Random networks from a seed: their declaration, parameters, data, Qs and exact -log p(x).

A network has discrete, Poisson and Gaussian nodes, some of them in the plate "time", where they may depend on the
step before. Discrete parents select a node's parameters, and Gaussian parents shift its mean.
"""

import itertools
from typing import NamedTuple

import numpy as np
from checks import covariances, simplex
from numpyro.distributions import Categorical, MultivariateNormal, Normal, Poisson, constraints
from oracles import Enumeration, linear_gaussian, log_marginal
from scipy import stats
from scipy.special import logsumexp

import fedecomp as fd

ROLES = {
    "table": (constraints.simplex, simplex),
    "rate": (constraints.positive, lambda rng, *shape: rng.uniform(0.5, 4, shape)),
    "offset": (constraints.real, lambda rng, *shape: rng.normal(size=shape)),
    "slope": (constraints.real, lambda rng, *shape: rng.normal(0, 0.5, shape)),
    "scale": (constraints.positive, lambda rng, *shape: rng.uniform(0.6, 1.5, shape)),
    "covariance": (constraints.positive_definite, covariances),
}


class Node(NamedTuple):
    name: str
    kind: str  # "discrete", "poisson", "normal" (diagonal) or "multivariate"
    size: int
    hidden: bool
    in_plate: bool
    parents: tuple = ()  # of (index, lag); those with a lag of 1 are left out at the first step

    @property
    def gaussian(self):
        return self.kind in ("normal", "multivariate")

    @property
    def chained(self):
        return any(lag for _, lag in self.parents)

    def links(self, later):
        return [(parent, lag) for parent, lag in self.parents if later or not lag]


def draw_network(seed):
    """Three to five nodes; the seed's remainder by 3 makes the latents discrete, Gaussian or either."""
    rng = np.random.default_rng(seed)
    count, layout = int(rng.integers(3, 6)), rng.choice(["flat", "plate", "chain"], p=[0.3, 0.2, 0.5])
    outside = count if layout == "flat" else int(rng.integers(count - 1))
    latent_kinds = [["discrete"], ["normal", "multivariate"], ["discrete", "discrete", "normal", "multivariate"]]
    nodes = []
    for i in range(count):
        hidden = i == 0 or (i < count - 1 and bool(rng.random() < 0.6))
        kinds = latent_kinds[seed % 3] + ([] if hidden else ["normal", "multivariate"])
        kind = str(rng.choice(kinds + (["discrete", "poisson"] if not hidden and seed % 3 != 1 else [])))
        size = int(rng.integers(2, 4 if hidden else 5) if kind == "discrete" else rng.integers(1, 4))
        nodes.append(Node(f"v{i}", kind, size, hidden, i >= outside))
    for i, node in enumerate(nodes):
        usable = [j for j, other in enumerate(nodes) if other.kind == "discrete" or (node.gaussian and other.gaussian)]
        parents = [(j, 0) for j in usable if j < i and rng.random() < 0.7][-2:]
        if layout == "chain" and node.in_plate:
            parents += [(j, 1) for j in usable if nodes[j].in_plate and rng.random() < (0.7 if j == i else 0.2)][:2]
        nodes[i] = node._replace(parents=tuple(parents))
    return tuple(nodes)


def has_children(network, i):
    return any(parent == i for node in network for parent, _ in node.parents)


def parameter_shapes(network):
    """The shape of each parameter, by the key (node, whether after the first step, role, link)."""
    shapes = {}
    for i, node in enumerate(network):
        for later in (False, True)[: 1 + node.chained]:
            links = node.links(later)
            rows = tuple(network[parent].size for parent, _ in links if not network[parent].gaussian)
            roles = {"discrete": ["table"], "poisson": ["rate"], "normal": ["offset", "scale"]}
            for role in roles.get(node.kind, ["offset", "covariance"]):
                shapes[i, later, role, ()] = rows + (node.size,) * {"rate": 0, "covariance": 2}.get(role, 1)
            for link in links:
                if network[link[0]].gaussian:
                    shapes[i, later, "slope", link] = (*rows, node.size, network[link[0]].size)
    return shapes


def parameter_name(i, later, role, link=()):
    return "_".join(map(str, [f"v{i}", "then" if later else "first", role, *link]))


def data_axes(network):
    axes = {n.name: ["time"] * n.in_plate + [f"{n.name}_axis"] * n.gaussian for n in network if not n.hidden}
    return {name: " ".join(names) for name, names in axes.items() if names}


@fd.model(data=data_axes)
def random_model(network):
    shapes, values = parameter_shapes(network), {}
    params = {key: fd.param(parameter_name(*key), shape, ROLES[key[2]][0]) for key, shape in shapes.items()}

    def distribution(i, last=None):
        node, later = network[i], last is not None
        parents = {(j, lag): last[f"v{j}"] if lag else values[j] for j, lag in node.links(later)}
        row = tuple(value for (j, _), value in parents.items() if not network[j].gaussian)
        own = {key[2:]: value[row] for key, value in params.items() if key[:2] == (i, later)}
        if not node.gaussian:
            return Categorical(own["table", ()]) if node.kind == "discrete" else Poisson(own["rate", ()])
        mean = sum(
            (own["slope", link] @ parents[link] for link in parents if ("slope", link) in own), own["offset", ()]
        )
        if node.kind == "normal":
            return Normal(mean, own["scale", ()])
        return MultivariateNormal(mean, own["covariance", ()])

    def declare(in_plate):
        for i, node in enumerate(network):
            if node.in_plate == in_plate:
                then = (lambda last, i=i: distribution(i, last)) if node.chained else None
                values[i] = (fd.latent if node.hidden else fd.observe)(node.name, distribution(i), then=then)

    declare(in_plate=False)
    if network[-1].in_plate:
        with fd.plate("time"):
            declare(in_plate=True)


def draw_params(network, rng):
    return {
        parameter_name(*key): ROLES[key[2]][1](rng, *(shape[:-1] if key[2] == "covariance" else shape))
        for key, shape in parameter_shapes(network).items()
    }


def draw_data(network, rng, lengths, missing=0.2):
    """One dict of arrays for each length. Anything may be missing except a Gaussian parent."""
    samples = [{} for _ in lengths]
    for i, node in enumerate(network):
        for sample, length in zip(samples, lengths, strict=True):
            if not node.hidden:
                shape = (length,) * node.in_plate + (node.size,) * node.gaussian
                values = rng.normal(size=shape) if node.gaussian else rng.integers(max(node.size, 2), size=shape)
                may_miss = not (node.gaussian and has_children(network, i))
                sample[node.name] = np.where(may_miss & (rng.random(shape) < missing), np.nan, values)
    return samples


def block_members(network):
    """The discrete nodes that can be hidden, and the hidden Gaussian ones."""
    discrete = [n for i, n in enumerate(network) if n.kind == "discrete" and (n.hidden or has_children(network, i))]
    return discrete, [node for node in network if node.gaussian and node.hidden]


def block(network, members):
    lagged = {network[parent] for node in network for parent, lag in node.parents if lag}
    along_chain = any(node.chained or node in lagged for node in members)
    return (fd.chain if along_chain else fd.joint)(*(node.name for node in members))


def exact_q(network):
    """One block over every latent, or None where the language has no such block."""
    discrete, gaussian = block_members(network)
    one_level = len({node.in_plate for node in discrete + gaussian}) == 1
    conjugate = not discrete or (len(gaussian) == 1 and not any(node.chained for node in network))
    return fd.mean_field(block(network, discrete + gaussian)) if not gaussian or (one_level and conjugate) else None


def draw_q(network, rng):
    """A random partition of the latents into blocks; some latents are left to their own factors."""
    groups = {}
    for node in itertools.chain(*block_members(network)):
        if group := int(rng.integers(3)):
            groups.setdefault((group, node.gaussian, node.gaussian and node.in_plate), []).append(node)
    return fd.mean_field(*(block(network, members) for members in groups.values()))


def exact_free_energy(network, params, sample):
    """-log p(x): enumerate the discrete variables, and for each configuration write out the dense Gaussian."""
    steps = len(sample[network[-1].name]) if network[-1].in_plate else 1
    values = {}
    for i, node in enumerate(network):
        for t in range(steps if node.in_plate else 1):
            seen = np.nan if node.hidden else sample[node.name][t] if node.in_plate else sample[node.name]
            values[i, t] = np.broadcast_to(seen, (node.size,)) if node.gaussian else seen
    counted = [key for key in values if not network[key[0]].gaussian]
    unknown = [(i, t) for i, t in counted if np.isnan(values[i, t]) and has_children(network, i)]
    oracle = Enumeration({key: network[key[0]].size for key in unknown})
    states = {key: int(values[key]) for key in counted if not np.isnan(values[key])} | oracle.states
    slices, width = {}, 0
    for key in [key for key in values if key not in counted]:
        slices[key], width = slice(width, width + len(values[key])), width + len(values[key])
    offset = np.zeros((oracle.count, width))
    slopes, noise = np.zeros((2, oracle.count, width, width))

    for i, t in [*states, *slices]:
        node, later = network[i], t > 0 and network[i].chained
        keys = {(j, lag): (j, t - lag if network[j].in_plate else 0) for j, lag in node.links(later)}
        row = tuple(states[key] for key in keys.values() if key in states)
        names = {key[2:]: parameter_name(*key) for key in parameter_shapes(network) if key[:2] == (i, later)}
        if node.kind == "discrete":
            oracle.add(node.name, np.log(params[names["table", ()]][(*row, states[i, t])]), {})
            continue
        own = {key: params[name][row] for key, name in names.items()}
        if node.kind == "poisson":
            oracle.add(node.name, stats.poisson.logpmf(states[i, t], own["rate", ()]), {})
            continue
        here, diagonal = slices[i, t], node.kind == "normal"
        offset[:, here] = own["offset", ()]
        noise[:, here, here] = (
            own["scale", ()][..., None] ** 2 * np.eye(node.size) if diagonal else own["covariance", ()]
        )
        for link, key in keys.items():
            if key in slices:
                slopes[:, here, slices[key]] += own["slope", link]
    vector = np.concatenate([np.zeros(0), *(values[key] for key in slices)])
    return -logsumexp(oracle.log_joint + log_marginal(vector, *linear_gaussian(slopes, offset, noise)))
