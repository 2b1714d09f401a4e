"""Exact inference over a block's discrete variables, by variable elimination across plates and along chains.

It runs in one of three modes. "fast" multiplies scaled probabilities, so that every step is a contraction, and reports
whether they stayed in range. "safe" adds logarithms. "best" finds the most probable states.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedecomp.density.energy import Potential, plates_of
from fedecomp.density.scope import LogQ, Scope
from fedecomp.density.state import Cliques
from fedecomp.graph import is_lagged, lagged
from fedecomp.inference import recursions
from fedecomp.plan import Step
from fedecomp.tensors import (
    Exponential,
    Tensor,
    add,
    add_nested,
    canonical,
    contract,
    is_state,
    lift,
    log_above,
    materialised,
    multiply,
    plate_dims,
    reciprocal,
    safe_log,
)

# By itemsize, the least scaled normaliser beside which whatever underflowed weighs less than rounding.
_LEAST = {8: 1e-250, 4: 1e-28}
_SOUND = 1e18
# Up to this many probabilities of one variable stay apart. Every statistic would contract each of them again.
_UNBUILT = 4


def log_of(potential: Potential) -> Tensor:
    assert potential.log is not None or potential.scaled is not None
    return potential.log or potential.scaled.map(safe_log)  # type: ignore[union-attr]


def _fewer(bucket: Sequence[Potential], plates: tuple[str, ...]) -> list[Potential]:
    """The same product in fewer probabilities: logarithms where they are known, and the rest multiplied by shape."""
    logs = [replace(potential, scaled=None) for potential in bucket if potential.log is not None]
    alike: dict[frozenset[str], list[Tensor]] = {}
    for potential in bucket:
        if potential.log is None and potential.scaled is not None:
            alike.setdefault(frozenset(potential.scaled.dims), []).append(potential.scaled)
    return [*logs, *(Potential(None, plates, multiply(tensors)) for tensors in alike.values())]


class Elimination:
    """Sums the variables out, then passes back to write their marginals and `log_q` into the scope."""

    def __init__(self, scope: Scope, block: int, potentials: Sequence[Potential], mode: str) -> None:
        self.scope, self.block, self.pool, self.mode = scope, block, list(potentials), mode
        self.cliques: Cliques = {}
        self.checks: list[Any] = []

    def run(self, steps: Sequence[Step]) -> Tensor:
        """Returns each sample's log Z."""
        returns = [(self._chain if step.chain else self._variable)(step) for step in steps]
        self.scope.posterior.discrete[self.block] = self.cliques
        for back in reversed(returns):
            back()
        return add(self._summed(log_of(potential), potential.plates, ()) for potential in self.pool)

    def _take(self, states: set[str]) -> list[Potential]:
        taken = [potential for potential in self.pool if potential.states & states]
        self.pool = [potential for potential in self.pool if not potential.states & states]
        return taken

    def _summed(self, log: Tensor, plates: tuple[str, ...], inside: tuple[str, ...]) -> Tensor:
        keep = {*filter(is_state, log.dims), *plate_dims(inside)}
        return contract([log, *self.scope.outside(plates, inside)], keep)

    def send(self, log: Tensor, plates: tuple[str, ...]) -> None:
        """Pass a log message on, summed over the plates that its variables stand outside of."""
        inside = plates_of(self.scope, filter(is_state, log.dims))
        self.pool.append(Potential(self._summed(log, plates, inside), inside))

    def _scale(
        self, bucket: Sequence[Potential], plates: tuple[str, ...], masks: Sequence[Tensor] = ()
    ) -> list[tuple[Tensor, Potential]]:
        """The bucket as probabilities of at most 1, each with its potential. What was divided out is sent on."""
        if sum(potential.scaled is not None for potential in bucket) > _UNBUILT:
            bucket = _fewer(bucket, plates)
        found = [(potential.scaled, potential) for potential in bucket if potential.scaled is not None]
        for log in (t.map(materialised) for t in add_nested(log_of(p) for p in bucket if p.scaled is None)):
            top = log.max(dim for dim in log.dims if is_state(dim) and self.scope.graph[dim].plates == plates)
            self.send(multiply([top, *masks]), plates)
            shifted = lift(jnp.subtract, log, top)
            found.append((shifted.map(jnp.exp), Potential(shifted, plates)))
        return found

    def _variable(self, step: Step) -> Callable[[], None]:
        scope, (name,) = self.scope, step.names
        plates, bucket = scope.graph[name].plates, self._take({name})
        if self.mode == "fast":
            factors, sources = zip(*self._scale(bucket, plates), strict=True)
            total = contract(factors, {dim for factor in factors for dim in factor.dims} - {name})
            norm = [total.map(reciprocal)]
            scope.log_q[name] = lambda: [(t, "") for t in (*map(log_of, sources), total.map(safe_log).scale(-1))]
            if any(scope.graph[dim].plates == plates for dim in filter(is_state, total.dims)):
                self.pool.append(Potential(None, plates, total))
            else:
                # A normaliser out of range is taken as zero, which shows in the sum over the elements that count.
                self.send(total.map(lambda z: log_above(z, _LEAST[scope.dtype.itemsize])), plates)
                self.checks.append(jnp.abs(log_of(self.pool[-1]).data).sum() < _SOUND)
        else:
            log = add(map(log_of, bucket))
            conditional, log_z = recursions.normalise(log.data, log.dims.index(name), self.mode == "best")
            factors, norm = (Tensor(conditional, log.dims),), []
            scope.log_q[name] = lambda: [(factors[0].map(safe_log), "")]
            self.send(Tensor(log_z, tuple(dim for dim in log.dims if dim != name)), plates)

        def back() -> None:
            # Without a separator the product is left unbuilt: its factors may run along different axes.
            parent = [multiply([*self._parent(step), *norm]).map(materialised)] if step.separator else norm
            self.cliques[name, *step.separator] = (
                (multiply([*factors, *parent]),) if step.separator else (*factors, *parent)
            )

        return back

    def _parent(self, step: Step) -> list[Tensor]:
        """The separator's marginal. The first step has no step before it, so there any marginal of that will do."""
        scope, past = self.scope, [name for name in step.separator if is_lagged(name)]
        if not step.separator:
            return []
        joint = scope.joint(step.separator)
        if not past:
            return [joint]
        present = scope.joint(set(step.separator).difference(past)).scale(
            1 / math.prod(scope.graph[n].states for n in past)
        )
        return [lift(jnp.where, scope.step_mask(scope.graph[past[0]], "first")[0], present.astype(scope.dtype), joint)]

    def _chain(self, step: Step) -> Callable[[], None]:
        chain = _Chain(self.scope, step)
        variable, (first,), (rest,) = (
            chain.variable,
            *(self.scope.step_mask(chain.variable, s) for s in ("first", "rest")),
        )
        unary, pairs = [], []
        for potential in self._take({*chain.past, *step.names}):
            if not potential.states.intersection(chain.past):
                unary.append(potential)
                continue
            pairs.append(potential)
            if not potential.pair:
                log = log_of(potential)
                for name in chain.past:
                    log = log.at(name, 0)
                unary.append(replace(potential, log=multiply([log, first]), scaled=None))
        if self.mode == "fast":
            log_z, good = chain.scaled(self._scale(unary, variable.plates), self._scale(pairs, variable.plates, [rest]))
            self.checks.append(good)
        elif self.mode == "safe":
            log_z = chain.logarithmic(unary, pairs)
        else:
            log_z = chain.viterbi(unary, pairs)
        self.send(log_z, variable.plates)

        def back() -> None:
            parent = self._parent(step)
            self.cliques[*step.names, *step.separator] = (multiply([*chain.single, *parent]),)
            self.cliques[*chain.past, *step.names, *step.separator] = (*chain.double, *parent)

        return back


class _Chain:
    """Lays a chain's potentials out for the recursions, with its variables as one state, and names the results."""

    def __init__(self, scope: Scope, step: Step) -> None:
        self.scope, self.step, self.variable = scope, step, scope.graph[step.names[0]]
        self.past = tuple(map(lagged, step.names))
        self.time = {self.variable.time: scope.sizes[self.variable.time]}
        self.now, self.before = (
            {name: scope.graph[name].states for name in names} for names in (step.names, self.past)
        )
        self.batch = scope.shape(step.separator, self.variable.plates[:-1])
        valid = scope.valid(self.variable.time)
        self.valid = _flat(valid[0], self.time, self.batch) > 0 if valid else None
        self.single: tuple[Tensor, ...] = ()
        self.double: tuple[Any, ...] = ()  # Tensors, and on logarithms one `Exponential`.

    def _arrays(self, emission: Tensor, transition: Tensor, padding: float) -> tuple[Any, Any, Any]:
        unary = _flat(emission, self.now, self.time, self.batch)
        groups = [self.before, self.now]
        if set(transition.dims) - {*self.before, *self.now}:
            groups = [self.time] * (self.variable.time in transition.dims) + groups + [self.batch]
        unary = unary if self.valid is None else jnp.where(self.valid, unary, padding)
        return unary, _flat(transition, *groups), self.valid

    def scaled(
        self, unary: Sequence[tuple[Tensor, Potential]], pairs: Sequence[tuple[Tensor, Potential]]
    ) -> tuple[Tensor, Any]:
        one = Tensor(np.ones((), self.scope.dtype))
        transition = multiply([one, *(tensor for tensor, _ in pairs)])
        arrays = self._arrays(multiply([one, *(tensor for tensor, _ in unary)]), transition, 1)
        *messages, total, good = recursions.scaled(*arrays)
        alpha, beta, emission = (_named(x, self.now, self.time, self.batch) for x in (*messages, arrays[0]))
        log_z = _named(log_above(total, 0), self.time, self.batch)

        def log_q() -> list[tuple[Tensor, str]]:
            """q(next | previous) = transition * emission * beta(next) / (total * beta(previous))."""
            log_beta = beta.map(safe_log).map(materialised)
            present = add([*(log_of(p) for _, p in unary), log_beta, log_z.scale(-1)])
            past = self._earlier(log_beta).scale(-1)
            return [(present, ""), (past, "rest"), *((log_of(p), "rest") for _, p in pairs)]

        self.scope.messages += [(alpha, alpha), (beta, beta)]
        self.single = (alpha, beta)
        ahead = multiply([emission, beta, _named(1 / total, self.time, self.batch)])
        self.double = (self._earlier(alpha), transition, ahead)
        self._set_log_q(log_q)
        return log_z, good

    def _logs(self, unary: Sequence[Potential], pairs: Sequence[Potential]) -> tuple[Tensor, tuple[Any, Any, Any]]:
        """The log transition, and the arguments of a recursion on logarithms."""
        zero = Tensor(np.zeros((), self.scope.dtype))
        transition = add([zero, *map(log_of, pairs)]).map(materialised)
        return transition, self._arrays(add([zero, *map(log_of, unary)]), transition, 0)

    def logarithmic(self, unary: Sequence[Potential], pairs: Sequence[Potential]) -> Tensor:
        transition, arrays = self._logs(unary, pairs)
        found = recursions.logarithmic(*arrays)
        posterior, ahead = (_named(x, self.now, self.time, self.batch) for x in (found.posterior, found.ahead))
        top, total = (_named(x, self.before, self.time, self.batch) for x in (found.top, found.total))
        weights: Tensor | Exponential = Exponential((transition, ahead, top.scale(-1)), self.variable.time)
        if found.weights is not None:
            weights = _named(found.weights, self.time, self.now, self.before, self.batch)
        self.single = (posterior,)
        self.double = (lift(jnp.divide, self._earlier(posterior), total), weights)

        def log_q() -> list[tuple[Tensor, str]]:
            normaliser = add([top, total.map(jnp.log)]).scale(-1)
            return [(posterior.map(safe_log), "first"), *((log, "rest") for log in (transition, ahead, normaliser))]

        self._set_log_q(log_q)
        return _named(found.log_z, self.time, self.batch)

    def viterbi(self, unary: Sequence[Potential], pairs: Sequence[Potential]) -> Tensor:
        """Q is all on the most probable path."""
        path, log_z = recursions.viterbi(*self._logs(unary, pairs)[1])
        states = np.arange(math.prod(self.now.values()), dtype=np.int32)[:, None, None]
        chosen = _named(states == path, self.now, self.time, self.batch).astype(self.scope.dtype)
        self.single, self.double = (chosen,), (self._earlier(chosen), chosen)
        zero = Tensor(np.zeros((), self.scope.dtype))
        self.scope.log_q.update(dict.fromkeys(self.step.names, lambda: [(zero, "")]))
        return _named(log_z, self.time, self.batch)

    def _earlier(self, tensor: Tensor) -> Tensor:
        return tensor.previous(self.variable.time).rename(dict(zip(self.now, self.past, strict=True)))

    def _set_log_q(self, whole: LogQ) -> None:
        """A single variable has the `whole`. Several split it by the chain rule: q(a | previous) q(b | a, previous)."""
        names = self.step.names

        def log_q(i: int) -> list[tuple[Tensor, str]]:
            keep = {*self.past, *names[: i + 1], *self.time, *self.batch}
            joints = {"first": contract(self.single, keep), "rest": contract(self.double, keep)}
            conditionals = {step: multiply([q, q.sum([names[i]]).map(reciprocal)]) for step, q in joints.items()}
            return [(conditional.map(safe_log), step) for step, conditional in conditionals.items()]

        for i, name in enumerate(names):
            self.scope.log_q[name] = whole if len(names) == 1 else functools.partial(log_q, i)


def _flat(tensor: Tensor, *groups: dict[str, int]) -> Any:
    """An array with one axis for each group of dimensions."""
    sizes = {dim: size for group in groups for dim, size in group.items()}
    return tensor.expand(sizes).data.reshape([math.prod(group.values()) for group in groups])


def _named(array: Any, *groups: dict[str, int]) -> Tensor:
    sizes = {dim: size for group in groups for dim, size in group.items()}
    return Tensor(array.reshape(list(sizes.values())), tuple(sizes)).expand(
        {dim: sizes[dim] for dim in canonical(sizes)}
    )
