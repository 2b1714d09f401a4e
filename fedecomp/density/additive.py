"""The density of a Gaussian whose mean is a sum of selections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.density.expectations import COLUMN
from fedecomp.density.monomials import Atom, Density, collect, constant
from fedecomp.density.quadratic import Quadratic
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Tensor, add, contract, materialised


def additive_density(plan: Plan, factor: Factor, names: Sequence[str]) -> Density:
    """A mean that is a sum of selections: a regression on the latents' indicators, which are independent under Q."""
    quadratic, graph = Quadratic(plan, factor), plan.graph
    owner = np.repeat(np.arange(len(names)), [graph[name].states for name in names])

    # Row u of `choices` puts one latent in one state, and all the others in their first.
    choices = np.concatenate([np.outer(range(graph[n].states), np.eye(len(names))[i]) for i, n in enumerate(names)])

    def rows(mean: Any, origins: dict[str, Any]) -> Any:
        chosen = dict(zip(names, choices.T.astype(np.int32), strict=True))
        return jax.vmap(mean, out_axes=-1)(chosen) - mean(origins)[..., None]

    def table(scope: Scope, name: str) -> Tensor:
        whole, start = slope(scope), int(np.argmax(owner == names.index(name)))
        return whole.map(lambda x: lax.slice_in_dim(x, start, start + graph[name].states, axis=whole.dims.index("%0")))

    def side_by_side(tensors: Sequence[Tensor]) -> Tensor:
        sizes = {dim: size for tensor in tensors for dim, size in tensor.sizes.items() if dim != "%0"}
        return Tensor(jnp.concatenate([t.expand({"%0": t.sizes["%0"]} | sizes).data for t in tensors]), ("%0", *sizes))

    def indicator(scope: Scope, name: str) -> Tensor:
        return scope.joint([name]).rename({name: "%0"})

    slope = quadratic.of_mean(names, rows, ("%0",))
    means = Atom(
        lambda scope: side_by_side([indicator(scope, name) for name in names]), frozenset(names), True, ("%0",)
    )
    value, offset = quadratic.value(), quadratic.offset(names)
    *products, (_, own) = quadratic.square([value, offset, (-1, (slope, means))])
    products.append((1, (*own, constant(owner[:, None] != owner, ("%0", "%1")))))
    products.append((1, (slope, slope.rename(dict.fromkeys(quadratic.event, COLUMN)), means)))
    precision, logs = quadratic.of_spread()
    terms = collect(factor, quadratic.packed(precision, products) + logs)

    def potential(scope: Scope, name: str) -> Tensor:
        """-|rest - table[state]|^2 / 2, up to a constant.

        Running sums from both ends are shared between the latents.
        """

        def explained(total: Tensor, other: str) -> Tensor:
            part = contract([table(scope, other), indicator(scope, other)], {*factor.variable.dims, *scope.sizes})
            return add([total, part]).map(materialised)

        before, after = add([offset[1][0](scope), value[1][0](scope).scale(-1)]), Tensor(np.zeros((), scope.dtype))
        for other in names[: names.index(name)]:
            before = explained(before, other)
        for other in reversed(names[names.index(name) + 1 :]):
            after = explained(after, other)
        row = table(scope, name).rename({"%0": name})
        common = [row.rename(quadratic.second), *(a(scope) for a in precision), *scope.masks(factor)]
        keep = {name, *scope.sizes}
        return add(
            [contract([*common, add([before, after])], keep).scale(-1), contract([*common, row], keep).scale(-0.5)]
        )

    summands = {name: (lambda scope, name=name: potential(scope, name)) for name in names}
    return Density(factor, terms, terms, (offset[1][0], slope), summands, (offset[1][0], slope, *precision))
