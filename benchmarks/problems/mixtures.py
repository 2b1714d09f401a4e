"""Mixtures that are not shipped: each declaration, and then its problem."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive, simplex, unit_interval
from scipy.special import softmax

import fedecomp as fd
from benchmarks.problems import peers
from benchmarks.problems.draws import Draw, Problem


def _component(components: int):
    return fd.latent("z", dist.Categorical(fd.param("weight", (components,), simplex)))


@fd.model(data={"x": "channel"})
def poisson_mixture(components: int) -> None:
    rate = fd.param("rate", (components, fd.size("channel")), positive)
    fd.observe("x", dist.Poisson(fd.given("exposure") * rate[_component(components)]))


def counts_with_exposure(draw: Draw) -> Problem:
    """The root of a count has a standard deviation of 1/2."""
    components, channels = draw.size(3, 4, 5), draw.size(2, 4)
    weight, centres = draw.shares(components), draw.centres(components, channels)
    rate = (1 + (centres - centres.min(0)) / 2) ** 2
    z = draw.states(weight, draw.count(500))
    exposure = draw.rng.lognormal(0, 0.7, len(z))
    X = {"x": draw.rng.poisson(exposure[:, None] * rate[z]), "exposure": exposure}
    return Problem(poisson_mixture(components), X, {"weight": weight, "rate": rate})


@fd.model(data={"x": "item"})
def bernoulli_mixture(components: int) -> None:
    chance = fd.param("chance", (components, fd.size("item")), unit_interval)
    fd.observe("x", dist.Bernoulli(chance[_component(components)]))


def binary_items(draw: Draw) -> Problem:
    components, items = draw.size(3, 5), draw.size(12, 24)
    weight, chance = draw.shares(components), draw.tables(components, items, 2)[..., 0]
    X = draw.rng.binomial(1, chance[draw.states(weight, draw.count(600))])
    rivals = {"StepMix": partial(peers.bernoulli_mixture, X, components)}
    return Problem(bernoulli_mixture(components), X, {"weight": weight, "chance": chance}, rivals)


@fd.model()
def gamma_mixture(components: int) -> None:
    shape, rate = fd.param("shape", (components,), positive), fd.param("rate", (components,), positive)
    z = _component(components)
    fd.observe("x", dist.Gamma(shape[z], rate[z]))


def waiting_times(draw: Draw) -> Problem:
    components = draw.size(2, 3)
    weight, shape = draw.shares(components), draw.rng.uniform(5, 15, components)
    rate = shape / (np.exp(draw.levels(components) / 3) * draw["unit"])
    z = draw.states(weight, draw.count(600))
    X = draw.rng.gamma(shape[z], 1 / rate[z])
    return Problem(gamma_mixture(components), X, {"weight": weight, "shape": shape, "rate": rate})


@fd.model()
def negative_binomial_mixture(components: int) -> None:
    mean, shape = fd.param("mean", (components,), positive), fd.param("shape", (components,), positive)
    z = _component(components)
    fd.observe("x", dist.NegativeBinomial2(mean[z], shape[z]))


def overdispersed_counts(draw: Draw) -> Problem:
    components = draw.size(2, 3)
    weight, shape = draw.shares(components), draw.rng.uniform(4, 12, components)
    mean = 4 * np.exp(draw.levels(components) / 3)
    z = draw.states(weight, draw.count(600))
    X = draw.rng.negative_binomial(shape[z], shape[z] / (shape[z] + mean[z]))
    return Problem(negative_binomial_mixture(components), X, {"weight": weight, "mean": mean, "shape": shape})


@fd.model()
def von_mises_mixture(components: int) -> None:
    direction = fd.param("direction", (components,))
    concentration = fd.param("concentration", (components,), positive)
    z = _component(components)
    fd.observe("x", dist.VonMises(direction[z], concentration[z]))


def directions(draw: Draw) -> Problem:
    """One component lies across the cut at pi."""
    components = draw.size(2, 3, 4)
    gap, weight = 2 * np.pi / components, draw.shares(components)
    direction = np.pi - 0.05 - gap * np.arange(components)
    concentration = (draw["separation"] / gap) ** 2 * draw.rng.uniform(1, 2, components)
    z = draw.states(weight, draw.count(500))
    truth = {"weight": weight, "direction": direction, "concentration": concentration}
    return Problem(von_mises_mixture(components), draw.rng.vonmises(direction[z], concentration[z]), truth)


@fd.model(data={"x": "input"})
def regression_mixture(components: int, gated: bool) -> None:
    """If `gated`, the inputs also pick the component: a mixture of experts."""
    x, shape = fd.given("x"), (components, fd.size("input"))
    slope, offset = fd.param("slope", shape), fd.param("offset", (components,))
    scale = fd.param("scale", (components,), positive)
    if gated:
        z = fd.latent("z", dist.Categorical(logits=fd.param("gate", shape) @ x + fd.param("bias", (components,))))
    else:
        z = _component(components)
    fd.observe("y", dist.Normal(slope[z] @ x + offset[z], scale[z]))


def regressions(draw: Draw, gated: bool) -> Problem:
    components, inputs, unit = draw.size(2, 3), draw.size(1, 3), draw["unit"]
    lines, scale = draw.centres(components, inputs + 1) * unit, draw.rng.uniform(0.6, 1.4, components) * unit
    weight, gate = draw.shares(components), gated * draw.rng.normal(0, 2, (components, inputs))
    x, input_units = draw.rng.normal(size=(draw.count(500), inputs)), draw.units(inputs)
    z = draw.choose(softmax(x @ gate.T + np.log(weight), axis=-1))
    y = draw.measured((lines[z, 1:] * x).sum(-1) + lines[z, 0], scale[z])
    truth = {"slope": lines[:, 1:] / input_units, "offset": lines[:, 0], "scale": scale}
    truth |= {"gate": gate / input_units, "bias": np.log(weight)} if gated else {"weight": weight}
    return Problem(regression_mixture(components, gated), {"x": x * input_units, "y": y}, truth)


@fd.model(data={"x": "input"})
def zero_inflated_poisson() -> None:
    rate = jnp.exp(fd.param("slope", (fd.size("input"),)) @ fd.given("x") + fd.param("offset", ()))
    z = fd.latent("z", dist.Bernoulli(fd.param("idle", (), unit_interval)))
    fd.observe("y", dist.Poisson(jnp.where(z, 0.0, rate)))


def excess_zeros(draw: Draw) -> Problem:
    inputs, idle, offset = draw.size(2, 3), draw.shares(2)[0], np.log(draw["separation"] / 2)
    x, slope = draw.rng.normal(size=(draw.count(800), inputs)), draw.rng.normal(0, 0.4, inputs)
    y = draw.rng.poisson(np.exp(x @ slope + offset)) * (draw.rng.random(len(x)) > idle)
    units = draw.units(inputs)
    truth = {"idle": idle, "offset": offset, "slope": slope / units}
    rivals = {"statsmodels": partial(peers.zero_inflated, y, x * units)}
    return Problem(zero_inflated_poisson(), {"x": x * units, "y": y}, truth, rivals)


@fd.model(data={"x": "channel"}, categories=lambda classes: {"label": range(classes)})
def naive_bayes(classes: int) -> None:
    shape = (classes, fd.size("channel"))
    mean, scale = fd.param("mean", shape), fd.param("scale", shape, positive)
    label = fd.observe("label", dist.Categorical(fd.param("weight", (classes,), simplex)))
    fd.observe("x", dist.Normal(mean[label], scale[label]))


def partly_labelled(draw: Draw) -> Problem:
    classes, channels = draw.size(4, 6), draw.size(2, 4)
    weight, (mean, scale) = draw.shares(classes), draw.gaussians(classes, channels)
    z = draw.states(weight, draw.count(600))
    X = {"x": draw.measured(mean[z], scale[z]), "label": draw.with_gaps(z, 0.96)}
    return Problem(naive_bayes(classes), X, {"weight": weight, "mean": mean, "scale": scale})


@fd.model(data={"vote": "rater"}, categories=lambda classes: {"vote": range(classes)})
def dawid_skene(classes: int) -> None:
    confusion = fd.param("confusion", (fd.size("rater"), classes, classes), simplex)
    z = _component(classes)
    with fd.plate("rater") as rater:
        fd.observe("vote", dist.Categorical(confusion[rater, z]))


def crowd(draw: Draw) -> Problem:
    """Each rater sees half of the items."""
    classes, raters = draw.size(3, 4), draw.size(8, 12)
    weight, skill = draw.shares(classes), draw.rng.beta(draw["separation"], 4, (raters, 1, 1))
    confusion = skill * np.eye(classes) + (1 - skill) * draw.rng.dirichlet(np.full(classes, 3), (raters, classes))
    votes = draw.choose(confusion.swapaxes(0, 1)[draw.states(weight, draw.count(600))])
    return Problem(dawid_skene(classes), draw.with_gaps(votes, 0.5), {"weight": weight, "confusion": confusion})


@fd.model(data={"x": "visit"})
def growth_mixture(components: int) -> None:
    """Each class has a line in time. All share one noise."""
    level, slope = fd.param("level", (components,)), fd.param("slope", (components,))
    scale, z = fd.param("scale", (), positive), _component(components)
    with fd.plate("visit") as visit:
        fd.observe("x", dist.Normal(level[z] + slope[z] * visit, scale))


def growth_curves(draw: Draw) -> Problem:
    components, visits, unit = draw.size(3, 4), draw.size(5, 8), draw["unit"]
    weight, lines = draw.shares(components), draw.centres(components, 2) * unit / 2
    level, slope = lines[:, 0] + 50 * unit, lines[:, 1] / visits
    z = draw.states(weight, draw.count(200), 1)
    X = draw.measured(level[z] + slope[z] * np.arange(visits), unit)
    return Problem(growth_mixture(components), X, {"weight": weight, "level": level, "slope": slope, "scale": unit})


@fd.model(data={"link": "sender receiver"}, q=fd.mean_field(fd.joint("speaks", "listens")))
def block_model(blocks: int) -> None:
    """Mixed membership: for every pair, each of the two nodes draws a block from its own `mix`."""
    mix = fd.param("mix", (fd.size("sender"), blocks), simplex)
    chance = fd.param("chance", (blocks, blocks), unit_interval)
    with fd.plate("sender") as i, fd.plate("receiver", size=fd.size("sender")) as j:
        speaks = fd.latent("speaks", dist.Categorical(mix[i]))
        listens = fd.latent("listens", dist.Categorical(mix[j]))
        fd.observe("link", dist.Bernoulli(chance[speaks, listens]))


def planted_blocks(draw: Draw, block: np.ndarray, within: float, between: float) -> Problem:
    """One directed graph, whose nodes lie in these blocks."""
    blocks = block.max() + 1
    chance = np.where(np.eye(blocks), within, between)
    links = draw.rng.binomial(1, chance[block[:, None], block])
    mix = 0.999 * np.eye(blocks)[block] + 0.001 / blocks
    return Problem(block_model(int(blocks)), links[None], {"mix": mix, "chance": chance})


def communities(draw: Draw) -> Problem:
    block = draw.rng.permutation(np.arange(draw.size(36, 48)) % draw.size(2, 3))
    return planted_blocks(draw, block, 0.7, 0.4 / draw["separation"])


PROBLEMS = {
    "poisson_mixture": counts_with_exposure,
    "bernoulli_mixture": binary_items,
    "gamma_mixture": waiting_times,
    "negative_binomial_mixture": overdispersed_counts,
    "von_mises_mixture": directions,
    "regression_mixture": partial(regressions, gated=False),
    "mixture_of_experts": partial(regressions, gated=True),
    "zero_inflated_poisson": excess_zeros,
    "partly_labelled": partly_labelled,
    "dawid_skene": crowd,
    "growth_mixture": growth_curves,
    "block_model": communities,
}
