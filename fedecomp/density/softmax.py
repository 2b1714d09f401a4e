"""The density of a discrete variable z whose logits depend on the sample, as in a gate or a driven transition.

The states of z lead the layout, so that the sums over them are vectorised along the samples.

Often the logits are a sum a[s, z] + b[z, n], where only a depends on other states s and only b on the element n. Then

    log p(z | s, n) = a[s, z] + b[z, n] - log (exp a @ exp b)[s, n].

None of these three terms runs over all of s, z and n. So a chain keeps one transition matrix for all of its steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.monomials import Atom, Monomial, atom
from fedecomp.density.scope import Scope
from fedecomp.families.builtin import LOG_SOFTMAX, finite_logits
from fedecomp.graph import Factor, Link
from fedecomp.plan import Plan
from fedecomp.tensors import LOG_ZERO, Array, Tensor, add, contract, lift, materialised, safe_log
from fedecomp.tensors.named import either

# Beside a sum of products above this, those that underflowed weigh less than rounding.
_LEAST_TOTAL = 1e-280


class _Summand(NamedTuple):
    sign: int
    node: int


def has_local_logits(plan: Plan, factor: Factor) -> bool:
    if factor.family is None or not factor.variable.states or factor.batch_dims:
        return False
    is_softmax = list(factor.family.products) == [(1, {"logits": LOG_SOFTMAX})]
    return is_softmax and any(map(plan.is_local, factor.arguments["logits"].inputs))


def log_softmax_monomials(plan: Plan, factor: Factor) -> list[Monomial]:
    """For a factor that `has_local_logits`."""
    link, z = factor.arguments["logits"], factor.variable.name
    summands = _summands(link, _Summand(1, link.node))
    of_element = [s for s in summands if any(map(plan.is_local, link.program.names([s.node])))]
    of_states = [s for s in summands if s not in of_element]
    a, b = (_sum_of(plan, factor, part) for part in (of_states, of_element))
    if set(plan.graph.states(a.inputs)) <= set(plan.graph.states(b.inputs)):
        logits = _sum_of(plan, factor, summands)
        return [Monomial(1, (atom(plan, lambda scope: _log_softmax(logits.compute(scope), z), link.inputs),))]

    shifted_a = atom(plan, lambda scope: _shifted(a.compute(scope), z), a.inputs)
    shifted_b = atom(plan, lambda scope: _shifted(b.compute(scope), z), b.inputs)

    def normaliser(scope: Scope) -> Tensor:
        return _log_inner_product(shifted_a.compute(scope), shifted_b.compute(scope), z)

    return [Monomial(1, (shifted_a,)), Monomial(1, (shifted_b,)), Monomial(-1, (atom(plan, normaliser, link.inputs),))]


def _summands(link: Link, whole: _Summand) -> list[_Summand]:
    """The nodes that a node is the sum of."""
    op = link.program.producers.get(whole.node)
    if op is None or op.name not in ("add", "sub") or link.program.is_whole(whole.node):
        return [whole]
    left, right = op.inputs
    right_sign = whole.sign if op.name == "add" else -whole.sign
    return [*_summands(link, _Summand(whole.sign, left)), *_summands(link, _Summand(right_sign, right))]


def _sum_of(plan: Plan, factor: Factor, summands: Sequence[_Summand]) -> Atom:
    """Some summands of the logits. They are added by name: inside the link, the samples would lead the layout."""
    link, z = factor.arguments["logits"], factor.variable.name

    def evaluate(scope: Scope, summand: _Summand) -> Tensor:
        def run(_: int, inputs: Mapping[str, Array], known: Mapping[int, Array]) -> Array:
            return jnp.broadcast_to(link.program.run(summand.node, inputs, known), link.shape)

        unread = dict.fromkeys(link.inputs - link.program.names([summand.node]))
        return scope.evaluate(link, (z,), replace=unread, run=run).astype(np.float64).scale(summand.sign)

    def compute(scope: Scope) -> Tensor:
        return add(evaluate(scope, summand) for summand in summands).map(finite_logits)

    return atom(plan, compute, link.program.names(summand.node for summand in summands) & link.inputs)


def _top(logits: Tensor, z: str) -> Tensor:
    """The maximum over z; but 0 if all states are impossible, so that they stay so when it is subtracted."""
    return logits.map(lax.stop_gradient).max([z]).map(lambda top: jnp.where(top < LOG_ZERO / 2, 0, top))


def _shifted(logits: Tensor, z: str) -> Tensor:
    return lift(jnp.subtract, logits, _top(logits, z))


def _log_total(shifted: Tensor, z: str) -> Tensor:
    """log of the sum over z of exp, where the greatest is 0. If all states are impossible, it is 0."""
    total = shifted.map(jnp.exp).sum([z])
    return total.map(lambda x: materialised(safe_log(jnp.where(x == 0, 1, x))))


def _log_softmax(logits: Tensor, z: str) -> Tensor:
    shifted = _shifted(logits, z)
    return lift(jnp.subtract, shifted, _repeated(_log_total(shifted, z), z, shifted.sizes[z]))


def _repeated(tensor: Tensor, z: str, states: int) -> Tensor:
    """The same for each state. Its gradient is a product with ones: XLA's sum of long rows takes 50 times as long."""

    def by_broadcast(x: Tensor) -> Tensor:
        return x.expand({z: states} | x.sizes)

    def by_product(x: Tensor) -> Tensor:
        rows = lax.dot(np.ones((states, 1)), x.data.reshape(1, -1), precision="highest")
        return Tensor(rows.reshape(states, *x.data.shape), (z, *x.dims))

    return either(by_broadcast, by_product, tensor)


def _log_inner_product(a: Tensor, b: Tensor, z: str) -> Tensor:
    """log of the sum over z of exp(a + b), where both are at most 0.

    That is a matrix product of their exponentials, unless they disagree so much that it underflows.
    """
    total = contract([a.map(jnp.exp), b.map(jnp.exp)], {*a.dims, *b.dims} - {z})
    by_product = safe_log(total.data)

    @jax.checkpoint  # Or a gradient would set aside room for the whole sum, also where it is not needed.
    def by_sum(a: Tensor, b: Tensor) -> Array:
        logits = add([a, b])
        return add([_top(logits, z), _log_total(_shifted(logits, z), z)]).array(total.dims)

    is_in_range = lax.stop_gradient(total.data).min() > _LEAST_TOTAL
    return Tensor(lax.cond(is_in_range, lambda: by_product, lambda: by_sum(a, b)), total.dims)
