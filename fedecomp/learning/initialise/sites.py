"""Which latents a start guesses, and from which observations. This reads the graph, and no data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedecomp.density.network import Network
from fedecomp.graph import Factor, Graph, Link, Variable, current, form_of, interacts, selection, with_references
from fedecomp.plan import Plan, is_temporal, spread_of
from fedecomp.tensors import is_plate, plate_dim


class View(NamedTuple):
    """The rows that a latent is guessed from. Latents with equal views take turns on the same rows.

    Attributes:
        inputs: The observations below the latent.
        plates: There is a row for each of their elements.
        regressors: The real data, or references to it, that the inputs are conditioned on.
        crossed: Further plates of the inputs whose elements have latents of their own, as the columns of a matrix do.
        is_chain: Whether the rows follow each other in time.
        owner: The latent, if it is no parent of the inputs. It then explains other latents, and has the rows to itself.
    """

    inputs: tuple[str, ...]
    plates: tuple[str, ...]
    regressors: tuple[str, ...] = ()
    crossed: tuple[str, ...] = ()
    is_chain: bool = False
    owner: str | None = None


class Site(NamedTuple):
    """A latent that gets a seed."""

    latent: Variable
    view: View

    @property
    def name(self) -> str:
        return self.latent.name


def find_sites(network: Network, given: Mapping[str, np.ndarray]) -> list[Site]:
    """The discrete latents first, each kind in the order of declaration.

    `given` holds the user's starts. A latent among them is a site whatever it is. Another is none if they already tell
    its states apart, or if nothing below it is observed.
    """
    plan, graph = network.plan, network.graph
    sites = []
    for latent in sorted((graph[name] for name in graph.ordered(network.hidden)), key=lambda one: not one.states):
        view = _view_of(graph, latent, pool=latent.name not in given and not latent.is_data)
        if latent.name in given or (view.inputs and _needs_seed(plan, latent, given)):
            sites.append(Site(latent, view))
    return [site._replace(view=_with_crossings(graph, site.view, sites)) for site in sites]


def following(graph: Graph, given: Mapping[str, np.ndarray]) -> frozenset[str]:
    """The discrete latents whose odds are set by a continuous latent that the user has given."""
    causes = [name for name in given if not graph[name].shared and not graph[name].states]
    children = (factor.variable for name in causes for factor in graph.children(name))
    return frozenset(child.name for child in children if child.role == "latent" and child.states)


def held_at_origin(plan: Plan, given: Mapping[str, np.ndarray], sites: Sequence[Site]) -> list[str]:
    """The Gaussian latents that a start holds at their origins, with a wide variance.

    They are those that are only added to free parameters, as b is in `beta + b`, so that least squares gives the whole
    mean to the parameters. And they are those that cannot follow, since a part of their block is held.
    """
    graph, seeded = plan.graph, {site.name for site in sites}
    others = [name for name in plan.continuous if plan.is_gaussian(name) and name not in seeded]

    def is_random_effect(name: str) -> bool:
        means = [factor.arguments["loc"] for factor in _children(graph, name)]
        has_partner = any(other not in given for mean in means for other in _parameters(graph, mean))
        return has_partner and not _is_multiplied(graph, name) and not is_temporal(graph, plan.continuous[name].names)

    held = seeded.union(filter(is_random_effect, others))
    return [name for name in others if held.intersection(plan.continuous[name].names)]


def has_shared_noise(graph: Graph, view: View) -> bool:
    """Whether one deviation serves all channels of the inputs, so that their own units are the model's."""
    factors = [factor for name in view.inputs for factor in graph.touching[name] if factor.variable.name == name]
    if len(view.inputs) != 1 or not all(factor.gaussian for factor in factors):
        return False
    return all(np.prod(spread_of(factor).link.shape) == 1 for factor in factors)


def parents_of(graph: Graph, site: Site) -> frozenset[str]:
    """The other variables that the latent's own distribution reads, at either step."""
    own = [factor for factor in graph.touching[site.name] if factor.variable is site.latent]
    return frozenset(current(name) for factor in own for name in factor.parents) - {site.name}


def selects_loading(graph: Graph, site: Site) -> bool:
    """Whether a discrete latent picks the parameters that multiply this Gaussian one."""
    means = [factor.arguments["loc"] for factor in _children(graph, site.name)]
    return any(interacts(mean, site.name, state) for mean in means for state in graph.states(mean.inputs))


def _children(graph: Graph, name: str) -> list[Factor]:
    return [factor for factor in graph.children(name) if factor.variable.name != name]


def _parameters(graph: Graph, link: Link) -> list[str]:
    return [name for name in link.inputs if not is_plate(name) and graph[name].shared]


def _is_multiplied(graph: Graph, name: str) -> bool:
    """Whether a parameter multiplies this Gaussian latent in the mean of a child."""
    means = [factor.arguments["loc"] for factor in _children(graph, name)]
    return any(interacts(mean, name, other) for mean in means for other in _parameters(graph, mean))


def _needs_seed(plan: Plan, latent: Variable, given: Mapping[str, np.ndarray]) -> bool:
    graph, name = plan.graph, latent.name
    links = [link for factor in _children(graph, name) for link in factor.links]
    for link in links:
        for reference in link.inputs.intersection(with_references(name)):
            parameters = given.keys() & _parameters(graph, link)
            if any(_tells_apart(graph, link, parameter, given[parameter], reference) for parameter in parameters):
                return False
    if plan.is_gaussian(name):
        return _is_multiplied(graph, name)
    return latent.states > 1 and name not in following(graph, given)


def _tells_apart(graph: Graph, link: Link, parameter: str, value: np.ndarray, latent: str) -> bool:
    """Whether this value of a parameter gives the latent's states, or its entries, a meaning of their own."""
    if not graph[latent].states:
        return interacts(link, parameter, latent)
    for op, indices in link.lookups:
        axes = [axis for axis, index in indices.items() if index == latent]
        if axes and link.program.inputs.get(op.inputs[0]) == parameter:
            return bool(np.ptp(value, axes[0]).any())
    if form_of(link, parameter) is not None and latent not in selection(link, parameter).link.inputs:
        return value.size > 1 and interacts(link, parameter, latent) and bool(np.ptp(value))
    return bool(np.ptp(value))


def _observed_below(graph: Graph, name: str) -> tuple[str, ...]:
    """The inputs that a variable reaches through latents alone."""
    seen: set[str] = set()
    waiting = [name]
    while waiting:
        children = {factor.variable.name for factor in graph.children(waiting.pop())} - seen
        seen |= children
        waiting += [child for child in children if not graph[child].is_data]
    return graph.ordered(other for other in seen if graph[other].is_data and other != name)


def _prior_plates(graph: Graph, latent: Variable) -> tuple[str, ...]:
    """Those of the latent's plates along which its odds change."""
    inputs = {name for factor in graph.touching[latent.name] if factor.variable is latent for name in factor.inputs}
    parents = [graph[name] for name in inputs if not is_plate(name) and name != latent.name]
    return tuple(
        plate
        for plate in latent.plates
        if plate_dim(plate) in inputs or any(plate in parent.plates for parent in parents)
    )


def _view_of(graph: Graph, latent: Variable, pool: bool) -> View:
    """With `pool`, the elements that have the same odds share a row where one alone would say too little."""
    names = _observed_below(graph, latent.name)
    is_chain = is_temporal(graph, [latent.name])
    plates = latent.plates
    if pool and latent.states and names and not is_chain:
        first, of_prior = graph[names[0]], _prior_plates(graph, latent)
        is_one_category = len(names) == 1 and first.enumerated and first.plates == plates
        if (is_one_category or _has_mixed_membership(graph, latent)) and of_prior != plates:
            plates = of_prior if of_prior else plates[:-1]

    factors = [factor for name in names for factor in graph.touching[name] if factor.variable.name == name]
    parents = {parent for factor in factors for parent in factor.parents}
    data = [graph[name] for name in parents if graph[name].is_data]
    in_rows = {one.name for one in data if one.plates == plates and not one.states}
    regressors = graph.ordered(name for name in parents if current(name) in in_rows and name not in names)
    owner = None if latent.name in map(current, parents) else latent.name
    # A latent in a chain's plate that is drawn by the chain's state has the chain's rows.
    own_parents = [
        name for factor in graph.touching[latent.name] if factor.variable is latent for name in factor.parents
    ]
    is_chain |= any(graph[name].plates == plates and is_temporal(graph, [current(name)]) for name in own_parents)
    return View(names, plates, regressors, (), is_chain, owner)


def _has_mixed_membership(graph: Graph, latent: Variable) -> bool:
    """Whether it has a child in common with a latent whose odds change along other plates than its own do."""
    own = set(_prior_plates(graph, latent))
    others = {name for factor in _children(graph, latent.name) for name in factor.parents}
    theirs = [set(_prior_plates(graph, graph[name])) for name in others if graph[name].role == "latent"]
    return any(own - plates and plates - own for plates in theirs)


def _with_crossings(graph: Graph, view: View, sites: list[Site]) -> View:
    """The view with the plates of its inputs that another site's rows run over, across its own."""
    own = set(view.plates)
    if not own:
        return view
    across = {plate for site in sites if not own <= set(site.view.plates) for plate in site.view.plates}
    inner = {plate for name in view.inputs for plate in graph[name].plates} - own
    return view._replace(crossed=tuple(sorted(inner & across)))
