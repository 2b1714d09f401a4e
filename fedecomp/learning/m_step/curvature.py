"""The curvature of a loss in n coordinates, from changes in its gradient alone.

A step s changes the gradient by y = Hs, where H is the Hessian. A `Survey` takes steps for the sake of their y. It
gives an estimate B of H⁻¹, which the BFGS formula then corrects after each step of the search. No second derivative is
ever traced: that would double the code to compile, and Laplace's density or a ReLU has none that helps.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedecomp.tensors import Array

# B, as arrays whose names and shapes depend on its form.
Inverse = Mapping[str, Array]

# The probes that move all coordinates at once. Each has one bit of a byte for its signs.
RANDOM_PROBES = 8
# The first probe's length in coordinates. Later ones are this share of a standard error, 1 / sqrt(curvature).
_FIRST_PROBE = 1e-4
_PROBE = 0.03
# Where the loss is flat, the curvature is taken as so large that a Newton step has at most this length.
_REACH = 100.0
_LEAST_CURVATURE = 1e-10
# A diagonal entry of B is wrong, beyond the noise of random probes, if its product with H's is below this.
_TOO_SMALL = 0.1
# Up to this many coordinates B is a matrix. For more, it is kept as a diagonal and this many pairs (s, y).
_MAX_DENSE = 256
_PAIRS = 12


class Survey(NamedTuple):
    """Probes around one point: `RANDOM_PROBES` for the scale of each coordinate, and then perhaps one along each axis.

    A random probe moves coordinate i by ±w_i, and |y_i| / w_i estimates its curvature. Stiff coordinates inflate the
    estimates of those that they are coupled to. But the next probe has w = 1 / sqrt(estimate), which halves the
    logarithm of that error. The first half of the probes settle in this way, and the second half are averaged.

    Attributes:
        done, wanted: The numbers of probes.
        diagonal: (n,) the curvature of each coordinate.
        columns: (n, n), or (0, n) if there is no room. Row j is H's column j, from the probe along axis j.
    """

    done: Array
    wanted: Array
    diagonal: Array
    columns: Array

    @property
    def is_running(self) -> Array:
        return self.done < self.wanted

    def _widths(self) -> jax.Array:
        return jnp.where(self.done == 0, _FIRST_PROBE, jnp.minimum(_PROBE * lax.rsqrt(self.diagonal), 1))

    def probe(self) -> jax.Array:
        """The next step."""
        size = len(self.diagonal)
        bits = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
        signs = 1.0 - 2 * ((bits >> self.done.astype(np.uint8)) & 1)
        axis = jnp.arange(size) == self.done - RANDOM_PROBES
        return self._widths() * jnp.where(self.done < RANDOM_PROBES, signs, axis)

    def after(self, change: jax.Array, gradient: Array) -> Survey:
        """With the `change` in the `gradient` that the probe made. One that is not finite tells nothing."""
        widths, is_usable = self._widths(), jnp.isfinite(change).all()
        estimate = jnp.maximum(jnp.abs(change) / widths, jnp.abs(gradient) / _REACH + _LEAST_CURVATURE)
        averaged = jnp.maximum(self.done + 1 - RANDOM_PROBES // 2, 1)
        diagonal = self.diagonal * (1 - 1 / averaged) + estimate / averaged
        diagonal = jnp.where(is_usable & (self.done < RANDOM_PROBES), diagonal, self.diagonal)

        is_axis = jnp.arange(len(diagonal)) == self.done - RANDOM_PROBES
        column = jnp.where(is_usable, change, is_axis * widths * diagonal)
        rows = len(self.columns)
        columns = jnp.where(is_axis[:rows, None], column / widths[:rows, None], self.columns)
        return Survey(self.done + 1, self.wanted, diagonal, columns)


class Dense:
    """B as an (n, n) matrix.

    Args:
        precision: The relative rounding error of a gradient.
    """

    def __init__(self, size: int, precision: float) -> None:
        self.size = self.axis_probes = size
        self.least_singular_value = precision ** (2 / 3)

    def empty(self) -> Inverse:
        return {"matrix": np.zeros((self.size, self.size))}

    def surveyed(self, inverse: Inverse, survey: Survey, gradient: Array) -> Inverse:
        """B from the probes along all axes. Random probes alone only mend it: its diagonal cannot be below 1 / H's."""
        matrix = inverse["matrix"]
        is_too_small = jnp.diagonal(matrix) * survey.diagonal < _TOO_SMALL
        mended = matrix + jnp.diag(is_too_small / survey.diagonal)
        return {"matrix": jnp.where(survey.wanted > RANDOM_PROBES, self._inverted(survey, gradient), mended)}

    def _inverted(self, survey: Survey, gradient: Array) -> jax.Array:
        """|H|⁻¹, which points downhill also where H is indefinite.

        With H scaled to a unit diagonal and decomposed as USV', that is US⁻¹U'. H is not made symmetric first. Its
        columns are exactly orthogonal to a direction that changes nothing, such as a constant added to all logits, so
        no step then drifts along that.
        """
        scale = lax.rsqrt(survey.diagonal)[:, None]
        vectors, values, _ = jnp.linalg.svd(scale * survey.columns.T * scale.T)
        vectors = scale * vectors
        for_reach = jnp.abs(gradient @ vectors) * jnp.abs(vectors).max(0) / _REACH
        values = jnp.maximum(values, for_reach + self.least_singular_value)
        # Rounding must not couple the others to a coordinate that nothing depends on, whose scale is huge.
        is_used = (survey.columns != 0).any(0)
        return jnp.where(is_used & is_used[:, None], vectors / values @ vectors.T, jnp.diag(1 / survey.diagonal))

    def times(self, inverse: Inverse, vector: Array) -> Array:
        return inverse["matrix"] @ vector

    def corrected(self, inverse: Inverse, step: Array, change: Array) -> Inverse:
        """BFGS: (I - sy'/s'y) B (I - ys'/s'y) + ss'/s'y."""
        expected, curvature = self.times(inverse, change), step @ change
        half = ((1 + expected @ change / curvature) / 2 * step - expected) / curvature
        return {"matrix": inverse["matrix"] + half[:, None] * step + step[:, None] * half}


class Limited:
    """B as in L-BFGS: a diagonal, and the last few steps with their changes in the gradient, the oldest first."""

    axis_probes = 0

    def __init__(self, size: int) -> None:
        self.size = size

    def empty(self) -> Inverse:
        no_pairs = np.zeros((_PAIRS, self.size))
        return {"diagonal": np.zeros(self.size), "steps": no_pairs, "changes": no_pairs}

    def surveyed(self, inverse: Inverse, survey: Survey, gradient: Array) -> Inverse:
        no_pairs = jnp.zeros((_PAIRS, self.size))
        return {"diagonal": 1 / survey.diagonal, "steps": no_pairs, "changes": no_pairs}

    def times(self, inverse: Inverse, vector: Array) -> Array:
        """The two-loop recursion. Each pair is stored with s'y = 1, or is zero and does nothing."""

        def backward(vector: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            step, change = pair
            weight = step @ vector
            return vector - weight * change, weight

        def forward(vector: Array, row: tuple[Array, Array, Array]) -> tuple[Array, None]:
            step, change, weight = row
            return vector + (weight - change @ vector) * step, None

        pairs = inverse["steps"], inverse["changes"]
        rest, weights = lax.scan(backward, vector, pairs, reverse=True)
        return lax.scan(forward, inverse["diagonal"] * rest, (*pairs, weights))[0]

    def corrected(self, inverse: Inverse, step: Array, change: Array) -> Inverse:
        """With one more pair, and the diagonal rescaled to the curvature along it."""
        norm = jnp.sqrt(step @ change)
        step, change = step / norm, change / norm
        return {
            "diagonal": inverse["diagonal"] / (inverse["diagonal"] @ change**2),
            "steps": jnp.concatenate([inverse["steps"][1:], step[None]]),
            "changes": jnp.concatenate([inverse["changes"][1:], change[None]]),
        }


def form_for(size: int, precision: float) -> Dense | Limited:
    return Dense(size, precision) if size <= _MAX_DENSE else Limited(size)
