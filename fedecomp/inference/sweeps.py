"""Coordinate descent on the free energy, one block of Q at a time."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.energy import (
    Potential,
    expected_log_density,
    expected_log_q,
    plates_of,
    potentials,
    without_lag,
)
from fedecomp.density.monomials import Density, Term
from fedecomp.density.network import Network
from fedecomp.density.scope import Scope
from fedecomp.density.state import Posterior
from fedecomp.graph import current, lagged
from fedecomp.inference import recursions
from fedecomp.inference.conjugate import update_conjugate
from fedecomp.inference.descent import start_descent, update_descent
from fedecomp.inference.discrete import Elimination, log_of
from fedecomp.inference.gaussian import update_gaussian
from fedecomp.inference.support import start_in_support
from fedecomp.plan import Block, Unit, is_temporal, settle_lag
from fedecomp.tensors import SAMPLE, Tensor, add, is_axis, lift, multiply, reciprocal, safe_log, sharing

_UPDATES = {
    "conjugate": update_conjugate,
    "gaussian": update_gaussian,
    "quadrature": update_descent,
    "gradient": update_descent,
}
# In the first sweeps from a sample's second start, how much its discrete blocks heed their children in other blocks.
_ANNEALING = np.array([1e-6, 0.01, 0.1, 1, 1])
# The second start has to win by this many tolerances, or else both have only found the same optimum.
_CLEAR_GAIN = 1e4


class Sweep(NamedTuple):
    """Each sample's free energy, and whether the scaled probabilities that led to it stayed in range."""

    energy: Any
    exact: Any


def evidence(scope: Scope, name: str) -> Tensor:
    """1 for each state that a discrete variable may have, 0 for those that the data rules out."""
    variable = scope.graph[name]
    states = Tensor(np.arange(variable.states, dtype=np.int32), (name,))
    if not variable.is_data:
        return Tensor(np.ones(variable.states, scope.dtype), (name,))
    return lift(lambda s, x, known: (s == x) | ~known, states, scope.value(name), scope.batch.present[name]).astype(
        scope.dtype
    )


def start(network: Network, scope: Scope) -> None:
    """A Q that depends only on each sample and the parameters: even odds, and continuous latents at their priors."""
    units = [unit for block in network.blocks.values() for unit in block.units]
    for i, block in network.blocks.items():
        odds = {name: evidence(scope, name) for name in block.discrete}
        scope.posterior.discrete[i] = {(n,): (multiply([t, t.sum([n]).map(reciprocal)]),) for n, t in odds.items()}
    for unit in units:
        for variable in (scope.graph[name] for name in unit.names):
            if unit.method == "gaussian":
                scope.posterior.continuous[variable.name] = {"mean": Tensor(np.zeros(variable.size), ("%0",))}
            elif unit.method == "conjugate":
                scope.posterior.continuous[variable.name] = {
                    "value": Tensor(scope.origin(variable.name), variable.dims)
                }
            else:
                start_descent(scope, unit)
    for unit in sorted(units, key=lambda u: list(scope.graph.variables).index(u.names[0])) if network.iterative else ():
        own = [density for density in network.touching(unit.names) if density.factor.variable.name in unit.names]
        if own and unit.method == "conjugate":
            update_conjugate(scope, unit, own, starting=True)
        elif own:
            _UPDATES[unit.method](scope, unit, own)
    start_in_support(network, scope, functools.partial(evidence, scope))


def update_unit(network: Network, scope: Scope, unit: Unit) -> None:
    _UPDATES[unit.method](scope, unit, network.touching(unit.names))


def _entropies(scope: Scope, names: Sequence[str]) -> list[Tensor]:
    return [expected_log_q(scope, scope.graph[name]) for name in names if scope.plan.has_entropy(name)]


def _from_below(network: Network, block: Block) -> list[Density]:
    """The densities by which the block's children bring it the beliefs of other blocks."""
    touching = network.touching(block.discrete)
    return [d for d in touching if d.factor.variable.name not in block.names and len(network.blocks_in(d.factor)) > 1]


def _tempered(found: Sequence[Potential], heed: Any) -> list[Potential]:
    """The potentials to the power `heed`. A zero stays a zero."""
    return [replace(p, log=log_of(p).map(lambda log: log * heed.astype(log.dtype)), scaled=None) for p in found]


def _alternate(network: Network, scope: Scope, i: int, mode: str, heed: Any) -> None:
    """Given the odd steps of a factorised chain the even ones are independent, and the other way round."""
    (name,) = network.blocks[i].discrete
    variable = scope.graph[name]
    shape = scope.shape([name], variable.plates)
    for parity in (0, 1):
        found = []
        for density in network.touching([name]):
            own = [p for step in (name, lagged(name)) for p in potentials(scope, density, {step}, (), False)]
            found += (
                _tempered(own, heed) if heed is not None and density in _from_below(network, network.blocks[i]) else own
            )
        log = add([*map(log_of, found), evidence(scope, name).map(safe_log)]).expand(shape)
        turn = Tensor(np.arange(shape[variable.time]) % 2 == parity, (variable.time,))
        q = lift(
            jnp.where, turn, Tensor(recursions.normalise(log.data, 0, mode == "best")[0], log.dims), scope.joint([name])
        )
        scope.posterior.discrete[i] = {(name,): (q,)}
    scope.log_q[name] = lambda: [(q.map(safe_log), "")]


def _eliminate(network: Network, scope: Scope, i: int, mode: str, checks: list[Any], heed: Any) -> list[Tensor]:
    """Returns the block's entropy less its internal densities: -log Z, plus what the other densities put in."""
    block, graph = network.blocks[i], scope.graph
    found = {density: network.potentials(scope, i, density) for density in network.touching(block.names)}
    if heed is not None:
        found |= {density: _tempered(found[density], heed) for density in _from_below(network, block)}
    pool = [potential for group in found.values() for potential in group]
    pool += [
        Potential(None, graph[name].plates, evidence(scope, name)) for name in block.discrete if graph[name].is_data
    ]
    elimination = Elimination(scope, i, pool, "best" if block.point else mode)
    for unit in block.units:
        for name in unit.names:
            for log_q, _ in scope.log_q[name]():
                for part in without_lag(scope, log_q.sum(filter(is_axis, log_q.dims)).scale(-1).astype(scope.dtype)):
                    elimination.send(part, graph[name].plates)
    parts = [elimination.run(block.steps).scale(-1)]
    checks += elimination.checks
    for density in (density for density in found if density not in network.internal[i]):
        for potential in found[density]:
            masks = scope.step_mask(density.factor.variable, "rest" if potential.pair else "")
            parts.append(scope.expect([log_of(potential), *masks, *scope.outside(potential.plates, ())]))
    return parts


def _update(network: Network, scope: Scope, i: int, mode: str, checks: list[Any], heed: Any = None) -> list[Tensor]:
    """Update one block, and return its parts of the free energy."""
    block = network.blocks[i]
    for unit in block.units:
        update_unit(network, scope, unit)
    if block.alternating:
        _alternate(network, scope, i, mode, heed)
    exact = bool(block.steps) and not block.alternating
    return _eliminate(network, scope, i, mode, checks, heed) if exact else _entropies(scope, block.names)


def sweep(
    network: Network, scope: Scope, mode: str, closing: bool = False, omit: Collection[Term] = (), heed: Any = None
) -> Sweep:
    """Update every block once.

    A `closing` sweep ends with the first block again, which makes it the best given the rest.
    The free energy lacks the loose terms in `omit`.
    Discrete blocks raise what their children bring from other blocks to the power `heed`.
    """
    order, checks = list(network.blocks), list[Any]()
    if closing and len(order) > 1 and network.iterative:
        _update(network, scope, order[0], mode, checks)
        order = [*order[1:], order[0]]
    parts = [Tensor(np.zeros(scope.sizes[SAMPLE]), (SAMPLE,))]
    parts += [part for i in order for part in _update(network, scope, i, mode, checks, heed)]
    parts.append(
        expected_log_density(
            scope, [term for density in network.external for term in density.terms if term not in omit]
        ).scale(-1)
    )
    return Sweep(add(parts).data, jnp.all(jnp.array(checks, bool)))


def _needed(network: Network, block: Block) -> set[tuple[str, ...]]:
    """The sets of a block's states that other blocks average over."""
    graph, needed = network.graph, set()
    if block.alternating:
        return {block.discrete}
    for density in set(network.touching(block.names)).intersection(network.external):
        given = [name for unit in block.units if density in network.touching(unit.names) for name in unit.given]
        states = {name for name in (*density.factor.scope, *given) if current(name) in block.discrete}
        moved = settle_lag(graph, states)
        needed.add(graph.ordered(moved.get(name, name) for name in states))
    return needed - {()}


def carried(network: Network, scope: Scope) -> Posterior:
    """The part of Q that the next sweep reads before it writes, with every dimension that it can have."""
    kept = Posterior({}, {})
    for position, (i, block) in enumerate(network.blocks.items()):
        if position or block.alternating:
            shapes = {s: scope.shape(s, plates_of(scope, s)) for s in _needed(network, block)}
            kept.discrete[i] = {states: (scope.joint(states).expand(shape),) for states, shape in shapes.items()}
        for unit, name in ((u, n) for u in block.units for n in u.names):
            belief = scope.posterior.continuous[name]
            if unit.method == "gaussian" or unit.point:
                belief = _complete(scope, unit, name)
            kept.continuous[name] = belief
    return kept


def _complete(scope: Scope, unit: Unit, name: str) -> dict[str, Tensor]:
    graph, belief = scope.graph, dict(scope.posterior.continuous[name])
    plates = graph[name].plates
    named = scope.shape(filter(scope.is_hidden, unit.given), plates)
    if unit.method != "gaussian":
        return {
            key: t.expand(named | {dim: n for dim, n in t.sizes.items() if is_axis(dim)}) for key, t in belief.items()
        }
    others = (
        []
        if unit.point
        else [other for other in unit.names if plates[: len(graph[other].plates)] == graph[other].plates]
    )
    if not unit.factorised and is_temporal(graph, unit.names):
        others += [lagged(other) for other in others if plates and graph[other].plates == plates]
    belief |= {f"covariance with {other}": scope.covariance(name, other) for other in others}
    return {
        key: t.expand({d: t.sizes[d] for d in sorted(filter(is_axis, t.dims))} | named) for key, t in belief.items()
    }


def repeat(network: Network, scope: Scope, mode: str, count: Any) -> tuple[Scope, Any]:
    """Sweep `count` times, and return the scope with what they carry forward and whether all stayed in range."""

    @sharing()
    def again(_: Any, state: Any) -> Any:
        trial = scope.fork(state[0])
        exact = sweep(network, trial, mode).exact
        return carried(network, trial), state[1] & exact

    posterior, exact = lax.fori_loop(0, count, again, (carried(network, scope), True))
    return scope.fork(posterior), exact


class _Descent(NamedTuple):
    """The state of a loop of sweeps. `energy` and `active` have an entry for each sample."""

    sweeps: Any
    posterior: Posterior
    energy: Any
    active: Any
    exact: Any


def _where(samples: Any, chosen: Posterior, other: Posterior) -> Posterior:
    def choose(new: Tensor, old: Tensor) -> Tensor:
        return Tensor(jnp.where(Tensor(samples, (SAMPLE,)).array(new.dims), new.data, old.data), new.dims)

    return jax.tree.map(choose, chosen, other, is_leaf=lambda x: isinstance(x, Tensor))


def converge(
    network: Network, scope: Scope, mode: str, count: Any, tolerance: Any, starts: Any
) -> tuple[Posterior, Any]:
    """What each sample carries into its last sweep, and whether all stayed in range.

    A sample is frozen once a sweep gains less than its `tolerance`, and so depends on no other. From even odds, a
    narrow state can capture the other blocks for good. So there is a second start, which anneals the discrete
    blocks from their priors. A sample goes on with it if it then has a lower free energy than the first ended with.
    """
    start(network, scope)
    samples = scope.sizes[SAMPLE]
    first = _Descent(0, carried(network, scope), jnp.full(samples, np.inf), jnp.ones(samples, bool), True)
    two_starts = any(_from_below(network, block) for block in network.blocks.values())

    def descend(attempt: Any, best: _Descent) -> _Descent:
        def is_better(energy: Any) -> Any:
            return (attempt == 0) | (energy < best.energy - _CLEAR_GAIN * tolerance)

        @sharing()
        def again(state: _Descent) -> _Descent:
            trial = scope.fork(state.posterior)
            annealing = (attempt > 0) & (state.sweeps < len(_ANNEALING))
            heed = jnp.where(annealing, jnp.asarray(_ANNEALING)[state.sweeps], 1) if two_starts else None
            result = sweep(network, trial, mode, heed=heed)
            goes_on = annealing | ((state.energy - result.energy > tolerance) & is_better(result.energy))
            return _Descent(
                sweeps=state.sweeps + 1,
                posterior=_where(state.active, carried(network, trial), state.posterior),
                energy=jnp.where(state.active, result.energy, state.energy),
                active=state.active & goes_on,
                exact=state.exact & result.exact,
            )

        end = lax.while_loop(lambda state: (state.sweeps < count - 1) & state.active.any(), again, first)
        posterior = _where(jnp.broadcast_to(is_better(end.energy), samples), end.posterior, best.posterior)
        return end._replace(posterior=posterior, exact=end.exact & best.exact)

    end = lax.fori_loop(0, starts, descend, first) if two_starts else descend(0, first)
    return end.posterior, end.exact
