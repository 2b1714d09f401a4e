"""The density of a Gaussian whose mean is a sum of selections, as in a factorial HMM.

    mean = offset + W_1[z_1] + ... + W_n[z_n] = offset + W e,

where e holds the one-hot vectors of all n latents end to end. So it is a regression on e, and needs no table over the
latents' joint states. They are independent under Q, so with m = E[e],

    E[e e'] = m m' between two latents, and diag(m) within one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedecomp.density.monomials import Atom, Density, Monomial, collect, constant
from fedecomp.density.quadratic import COLUMN, MeanFunction, Part, Quadratic, Values
from fedecomp.density.scope import Scope
from fedecomp.graph import Factor
from fedecomp.plan import Plan
from fedecomp.tensors import Array, Tensor, add, contract, materialised, sizes_of
from fedecomp.tensors.linear import MATRIX


def additive_density(plan: Plan, factor: Factor, names: Sequence[str]) -> Density:
    """`names` are the selecting latents."""
    additive = _Additive(plan, factor, names)
    quadratic, means = additive.quadratic, (additive.offset.atom, additive.slope)
    terms = collect(factor, quadratic.exponent(additive.precision, additive.second_moment()) + quadratic.normaliser())
    return Density(
        factor,
        terms,
        learning=terms,
        means=means,
        summands={name: functools.partial(additive.potential, name) for name in names},
        prepared=(*means, *additive.precision.atoms),
    )


class _Additive:
    """W is the `slope`. It and e run along `%0`, and `owners` gives the number of the latent of each position there."""

    def __init__(self, plan: Plan, factor: Factor, names: Sequence[str]) -> None:
        self.factor, self.names, self.quadratic = factor, names, Quadratic(plan, factor)
        self.states = [plan.graph[name].states for name in names]
        self.owners = np.repeat(np.arange(len(names)), self.states)
        self.value, self.offset = self.quadratic.value(), self.quadratic.offset(names)
        self.slope = self.quadratic.of_mean(names, self._columns, ("%0",))
        self.precision = self.quadratic.precision()

    def _columns(self, mean: MeanFunction, origins: Values) -> Array:
        """W: what the mean gains when one latent takes one state, while all others stay in their first."""
        state = np.concatenate([np.arange(count, dtype=np.int32) for count in self.states])
        choices = {name: np.where(self.owners == i, state, 0) for i, name in enumerate(self.names)}
        return jax.vmap(mean, out_axes=-1)(choices) - mean(origins)[..., None]

    def _table(self, scope: Scope, name: str) -> Tensor:
        """One latent's columns of W."""
        i = self.names.index(name)
        return self.slope(scope).between("%0", sum(self.states[:i]), sum(self.states[: i + 1]))

    def _probabilities(self, scope: Scope) -> Tensor:
        """m."""
        marginals = [_marginal(scope, name) for name in self.names]
        sizes = {dim: size for dim, size in sizes_of(marginals).items() if dim != "%0"}
        arrays = [marginal.expand({"%0": marginal.sizes["%0"]} | sizes).data for marginal in marginals]
        return Tensor(jnp.concatenate(arrays), ("%0", *sizes))

    def second_moment(self) -> list[Monomial]:
        """E[r r']. The square's last product is W m m' W', which holds only between different latents."""
        probabilities = Atom(self._probabilities, frozenset(self.names), local=True, axes=("%0",))
        *products, last = self.quadratic.square([self.value, self.offset, Part(-1, self.slope, probabilities)])
        different = constant(self.owners[:, None] != self.owners, MATRIX)
        between = Monomial(1, (*last.atoms, different))
        transposed_slope = self.slope.rename(dict.fromkeys(self.quadratic.event, COLUMN))
        within = Monomial(1, (self.slope, transposed_slope, probabilities))
        return [*products, between, within]

    def _plus_expected(self, scope: Scope, total: Tensor, name: str) -> Tensor:
        """total + E[W_name[z_name]]."""
        keep = {*self.factor.variable.dims, *scope.sizes}
        expected = contract([self._table(scope, name), _marginal(scope, name)], keep)
        return add([total, expected]).map(materialised)

    def potential(self, name: str, scope: Scope) -> Tensor:
        """One latent's log potential: for its column w of each state, -w' L excess - w' L w / 2, up to a constant.

        excess = E[mean without this latent] - value. It is summed from both ends towards the latent, so that all
        latents share their running sums.
        """
        position = self.names.index(name)
        before = add([self.offset.atom(scope), self.value.atom(scope).scale(-1)])
        for other in self.names[:position]:
            before = self._plus_expected(scope, before, other)
        after = Tensor(np.zeros((), scope.dtype))
        for other in reversed(self.names[position + 1 :]):
            after = self._plus_expected(scope, after, other)

        column = self._table(scope, name).rename({"%0": name})
        precision = [source(scope) for source in self.precision.atoms]
        left = [column.rename(self.quadratic.transposed_axes), *precision, *scope.masks(self.factor)]
        keep = {name, *scope.sizes}
        linear = contract([*left, add([before, after])], keep).scale(-1)
        return add([linear, contract([*left, column], keep).scale(-0.5)])


def _marginal(scope: Scope, name: str) -> Tensor:
    return scope.joint([name]).rename({name: "%0"})
