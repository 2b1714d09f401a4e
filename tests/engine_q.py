"""Reads Q off the engine, in the form that the judge takes. No other part of the judge knows the engine's insides."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from judge import engine_settings
from judged_joint import Gaussian, Q, Site, Table

from fedecomp.api.results import ask, features_for
from fedecomp.graph import current, is_lagged, lagged
from fedecomp.inference.blocks.gaussian import GaussianBlock
from fedecomp.inference.blocks.quadrature import QuadratureBlock
from fedecomp.plan import is_temporal
from fedecomp.tensors import SAMPLE, plate_dim


class Reading(NamedTuple):
    """One sample's results."""

    free_energy: float
    terms: np.ndarray
    q: Q
    lengths: dict[str, int]  # Of the plates that Q covers. Steps after the last observation may be cut off.
    is_exact: bool  # The engine takes its Q for the posterior itself.


class _Conditional(NamedTuple):
    """q(own | parents, given) in the engine's names, for "all" elements or the "first" or "rest" of a chain."""

    kind: str
    own: tuple[str, ...]
    parents: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    step: str = "all"


def _array(scope, tensor, name, states=(), axes=()):
    """(samples, the plates of `name`, states, axes)."""
    sizes = {dim: scope.sizes[dim] for dim in (SAMPLE, *map(plate_dim, scope.graph[name].plates))}
    sizes |= {state: scope.graph[state].states for state in states}
    return tensor.expand(sizes | dict(axes)).data


def _by_step(kind, own, parents, given=()):
    """A conditional whose parents may be of the step before, which the first step lacks."""
    present = tuple(name for name in parents if not is_lagged(name))
    if present == parents:
        return [_Conditional(kind, own, parents, given)]
    return [_Conditional(kind, own, present, given, "first"), _Conditional(kind, own, parents, given, "rest")]


def _tables(scope, block):
    for step in block.steps:
        past = tuple(map(lagged, step.names)) if step.chain else ()
        for key in _by_step("table", step.names, past + step.separator):
            names = key.parents + key.own
            yield key, _array(scope, scope.joint(names), key.own[0], names)


def _moments(scope, key):
    graph, names, first = scope.graph, key.parents + key.own, key.own[0]

    def mean(name):
        return _array(scope, scope.mean(name), first, key.given, {"%0": graph[name].size}) + scope.origin(name).ravel()

    def covariance(a, b):
        return _array(scope, scope.covariance(a, b), first, key.given, {"%0": graph[a].size, "%1": graph[b].size})

    return jnp.concatenate(list(map(mean, names)), -1), jnp.block([[covariance(a, b) for b in names] for a in names])


def _gaussians(scope, inner):
    """The variables of one plate depend on those of enclosing plates, or on their own step before."""
    graph, given = scope.graph, tuple(filter(scope.is_hidden, inner.given))
    for plates in dict.fromkeys(graph[name].plates for name in inner.names):
        own = tuple(name for name in inner.names if graph[name].plates == plates)
        outer = tuple(name for name in inner.names if set(graph[name].plates) < set(plates))
        past = tuple(map(lagged, own)) if is_temporal(graph, own) else ()
        for key in _by_step("gaussian", own, past + outer, given):
            yield key, _moments(scope, key)


def _continuous(scope, inner):
    name = inner.names[0]
    variable, belief = scope.graph[name], scope.posterior.continuous[name]

    def flat(tensor):
        array = _array(scope, tensor, name, axes=zip(variable.dims, variable.shape, strict=True))
        return array.reshape(*array.shape[: 1 + len(variable.plates)], -1)

    if inner.point and isinstance(inner, GaussianBlock):
        yield _Conditional("point", inner.names), _moments(scope, _Conditional("point", inner.names))[0]
    elif inner.point:
        yield _Conditional("point", inner.names), flat(scope.value(name))
    elif isinstance(inner, GaussianBlock):
        yield from _gaussians(scope, inner)
    elif isinstance(inner, QuadratureBlock):
        variance = jnp.exp(2 * flat(belief["log scale"]))
        yield (
            _Conditional("gaussian", inner.names),
            (flat(belief["location"]), variance[..., None] * np.eye(variable.size)),
        )
    else:
        # A Normal whose coordinates are independent.
        given = tuple(filter(scope.is_hidden, inner.given))
        axes = dict(zip(variable.dims, variable.shape, strict=True))
        natural = tuple(_array(scope, eta, name, given, axes) for eta in belief["natural"])
        normal = scope.plan.conjugates[name].distribution(natural)
        shape = (*natural[0].shape[: 1 + len(variable.plates) + len(given)], -1)
        mean, variance = normal.mean.reshape(shape), normal.variance.reshape(shape)
        yield _Conditional("gaussian", inner.names, (), given), (mean, variance[..., None] * np.eye(variable.size))


@dataclass(frozen=True)
class _Reader:
    """The terms, Q's conditionals, and whether Q is exact, all from one compiled call."""

    terms: Any

    def __call__(self, network, scope):
        conditionals, exact = {}, not network.iterative
        for block in network.blocks:
            conditionals.update(_tables(scope, block))
            for inner in block.continuous:
                conditionals.update(_continuous(scope, inner))
            exact = (
                exact
                and not block.point
                and not any(inner.point or getattr(inner, "factorised", False) for inner in block.continuous)
            )
        return self.terms(network, scope), conditionals, jnp.full(scope.sizes[SAMPLE], exact)


def _sites(graph, names, at):
    sites = []
    for name in names:
        variable = graph[current(name)]
        element = tuple(at[plate] for plate in variable.plates)
        if is_lagged(name):
            element = (*element[:-1], element[-1] - 1)
        if variable.copy:
            indices = [int(np.ravel_multi_index(variable.copy, graph.declared[variable.source].shape))]
        else:
            indices = range(variable.size)
        sites += [Site(variable.source, element, index) for index in indices]
    return sites


def _unrolled(graph, conditionals, lengths):
    """One sample's Q, with a conditional for each element of the plates."""
    q = Q([], [], {})
    for key, arrays in conditionals.items():
        plates = graph[key.own[0]].plates
        for element in np.ndindex(*(lengths[plate] for plate in plates)):
            if key.step != "all" and (key.step == "first") != (element[-1] == 0):
                continue
            at = dict(zip(plates, element, strict=True))
            own, parents, given = (_sites(graph, names, at) for names in (key.own, key.parents, key.given))
            if key.kind == "table":
                q.tables.append(Table(own, parents, arrays[element]))
            elif key.kind == "point":
                q.points.update(zip(own, arrays[element], strict=True))
            else:
                # Before the first step there is no state, and any will do.
                exists = [min(site.element, default=0) >= 0 for site in given]
                index = (*element, *(slice(None) if found else 0 for found in exists))
                given = [site for site, found in zip(given, exists, strict=True) if found]
                q.gaussians.append(Gaussian(own, parents, given, arrays[0][index], arrays[1][index]))
    return q


def chosen_q(fitted, X):
    """The declared Q, or the automatic one."""
    with engine_settings():
        return fitted.state(X).schema.plan.q


def free_energy_beside_terms(fitted, X, granularity):
    """The F that `decompose` computes along with its terms. It takes no further compiled code."""
    energies = np.full(len(X), np.nan)

    def receive(_, samples, found, terms):
        energies[samples] = found

    with engine_settings():
        state = fitted.state(X)
        reader = features_for(state.schema.plan, "state" if granularity == "factor" else granularity, (), {})[0]
        ask([state], state.schema.encode(X), reader, receive, extra=reader.width)
    return energies


def read(fitted, X, granularity="state"):
    """A `Reading` for each sample."""
    readings = {}
    with engine_settings():
        state = fitted.state(X)
        graph, data = state.schema.plan.graph, state.schema.encode(X)

        def receive(_, samples, energies, results):
            for row, sample in enumerate(samples):
                terms, conditionals, exact = jax.tree.map(lambda x, row=row: x[row], results)
                lengths = {plate: size or data.lengths[plate][sample] for plate, size in graph.plates.items()}
                q = _unrolled(graph, conditionals, lengths)
                readings[sample] = Reading(energies[row], terms, q, lengths, bool(exact))

        ask([state], data, _Reader(features_for(state.schema.plan, granularity, (), {})[0]), receive, None)
    return [readings[sample] for sample in range(len(data))]
