"""The table of supports: all that the engine does differently for real numbers, probabilities, variances and so on.

`support_of(constraint)` gives the row of a NumPyro constraint. A constraint that has no row of its own gets the
general one, `Support`, which works through NumPyro's bijection to the real numbers. To treat another constraint
specially, subclass `Support`, override what differs and add an instance to `_ROWS`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.constraints import Constraint

from fedecomp.families.conjugates import BETA, DIRICHLET, Conjugate, Gamma, Wishart
from fedecomp.tensors import Array, few_at_a_time

Shape = tuple[int, ...]

# The share of noise in a start of probabilities, and the relative noise in a start of positive numbers.
_PROBABILITY_NOISE = 0.1
_POSITIVE_NOISE = 0.01


class Penalty(NamedTuple):
    """The settings of the default prior on a parameter that has no closed form.

    Attributes:
        location: The value that the prior pulls toward, in the parameter's shape.
        scale: The size of a large change in a real parameter.
        weight: The strength of the pull.
        pseudo_count: What is added to the count of each outcome of a probability.
        power: How steeply the pull on a positive parameter grows with its ratio to `location`.
        temper: What is applied to the squared distance of a real parameter from `location`.
    """

    location: Array
    scale: Array
    weight: Array
    pseudo_count: Array
    power: int
    temper: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Support:
    """The general row. A `mask` has the value's shape and is False where the value is held at zero, or is None.

    Attributes:
        constraint: The NumPyro constraint; None if it depends on other variables.
        name: What an error message tells the user to declare.
        too_wide: Constraints whose variables must not stand, as they are, in an argument that needs this one.
        is_real: Whether it is the whole real line.
        is_probability: Whether its values are probabilities.
        is_simplex: Whether its values sum to 1 along the last axis.
    """

    constraint: Constraint

    name: ClassVar[str] = ""
    too_wide: ClassVar[tuple[Constraint, ...]] = ()
    is_real: ClassVar[bool] = False
    is_probability: ClassVar[bool] = False
    is_simplex: ClassVar[bool] = False

    @property
    def description(self) -> str:
        """Completes "each value must be ..."."""
        return f"within {self.constraint}"

    @property
    def is_nonnegative(self) -> bool:
        return bool(np.all(getattr(self.constraint, "lower_bound", -1) >= 0))

    @property
    def allows_mask(self) -> bool:
        return not self.constraint.event_dim

    def admits(self, value: Array) -> Array:
        """Whether each draw is valid as the argument of a distribution."""
        return self.constraint(value)

    def conjugate(self, exponent: float) -> Conjugate | None:
        """The posterior family of a variable whose factors read this power of it."""
        return None

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        """A value that assumes nothing."""
        return biject_to(self.constraint)(np.zeros(self.unconstrained_shape(shape)))

    def masked(self, value: Array, mask: np.ndarray | None) -> Array:
        """The value with zeros where the mask asks for them."""
        return value if mask is None else value * mask

    def unconstrained_shape(self, shape: Shape) -> Shape:
        """The shape of a value under the inverse of NumPyro's bijection."""
        return tuple(biject_to(self.constraint).inverse_shape(shape))

    def step_shape(self, shape: Shape) -> Shape:
        """The shape of the `step` that `moved` takes."""
        return self.unconstrained_shape(shape)

    def step_size(self, scale: Array) -> Array | float:
        """The size of a large step, for a variable with this entry in `Parameters.scales`."""
        return 1.0

    def moved(self, value: Array, step: Array, mask: np.ndarray | None) -> Array:
        """The value after a step in unconstrained coordinates, such as logits or logarithms."""
        transform = biject_to(self.constraint)
        result = transform(transform.inv(value) + step)
        return result if mask is None else jnp.where(mask, result, 0)

    def coordinate_shape(self, shape: Shape) -> Shape:
        """The shape of a value's `coordinates`."""
        return self.step_shape(shape)

    def coordinates(self, value: Array) -> Array:
        """Finite, unconstrained numbers in which it is safe to extrapolate the value along a straight line."""
        unconstrained = biject_to(self.constraint).inv(value)
        return jnp.where(jnp.isfinite(unconstrained), unconstrained, 0)

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        """Undo `coordinates`. Where `like` lies on the edge, or is masked, so does the result."""
        transform = biject_to(self.constraint)
        if self.constraint.event_dim:
            return transform(coordinates)
        return jnp.where(jnp.isfinite(transform.inv(like)), transform(coordinates), like)

    def perturbed(self, value: np.ndarray, fallback: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """A start near `value` that is finite and off the edge. `noise` is standard exponential, and 0 if masked."""
        return value if np.isfinite(value).all() else fallback

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        """The default log prior, up to a constant. It falls without bound toward each edge."""
        return 0.0


def _off_edge(value: Array, on_edge: Array, location: Array) -> Array:
    """An entry that starts on the edge stays there. It is replaced by a constant, so that no prior acts on it."""
    return jnp.where(on_edge, jnp.where(location == 0, 1, location), value)


class _Real(Support):
    name = "real"
    is_real = True

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        return np.zeros(shape)

    def step_size(self, scale: Array) -> Array | float:
        return scale

    def coordinates(self, value: Array) -> Array:
        return value

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        return coordinates

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        return -penalty.weight * penalty.temper(((value - penalty.location) / penalty.scale) ** 2).sum()


class _Nonnegative(Support):
    name = "positive"
    too_wide = (constraints.real,)

    def admits(self, value: Array) -> Array:
        return value >= 0

    def conjugate(self, exponent: float) -> Conjugate | None:
        return Gamma(exponent)

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        return np.ones(shape)

    def moved(self, value: Array, step: Array, mask: np.ndarray | None) -> Array:
        return value * jnp.exp(step)

    def coordinates(self, value: Array) -> Array:
        return jnp.log(jnp.where(value > 0, value, 1))

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        return jnp.where(like > 0, jnp.exp(coordinates), 0)

    def perturbed(self, value: np.ndarray, fallback: np.ndarray, noise: np.ndarray) -> np.ndarray:
        is_usable = np.isfinite(value) & (value > 0)
        return np.where(is_usable, value, fallback * (noise > 0)) * np.exp(_POSITIVE_NOISE * (noise - 1))

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        ratio = (_off_edge(value, value == 0, penalty.location) / penalty.location) ** penalty.power
        return -penalty.weight * (ratio + 1 / ratio - 2).sum()


class _Positive(_Nonnegative):
    @property
    def description(self) -> str:
        return "a number above 0"


class _UnitInterval(Support):
    name = "unit_interval"
    too_wide = (constraints.real, constraints.positive)
    is_probability = True

    def conjugate(self, exponent: float) -> Conjugate | None:
        return BETA

    def coordinates(self, value: Array) -> Array:
        """As for a simplex, but as an angle."""
        return jnp.arcsin(jnp.sqrt(value))

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        return jnp.where((like > 0) & (like < 1), jnp.sin(coordinates) ** 2, like)

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        return np.full(shape, 0.5)

    def perturbed(self, value: np.ndarray, fallback: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return (1 - _PROBABILITY_NOISE) * value + _PROBABILITY_NOISE * noise / (1 + noise)

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        value = _off_edge(value, (value == 0) | (value == 1), penalty.location)
        return penalty.pseudo_count * (jnp.log(value).sum() + jnp.log1p(-value).sum())


class _Simplex(Support):
    name = "simplex"
    too_wide = (constraints.real, constraints.positive, constraints.unit_interval)
    is_probability = True
    is_simplex = True
    is_nonnegative = True
    allows_mask = True

    def conjugate(self, exponent: float) -> Conjugate | None:
        return DIRICHLET

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        return _normalised(np.ones(shape) if mask is None else mask)

    def masked(self, value: Array, mask: np.ndarray | None) -> Array:
        return value if mask is None else _normalised(value * mask)

    def step_shape(self, shape: Shape) -> Shape:
        return shape

    def moved(self, value: Array, step: Array, mask: np.ndarray | None) -> Array:
        return _normalised(value * jnp.exp(step))

    def coordinates(self, value: Array) -> Array:
        """Square roots. In logarithms, a small probability that is growing would be carried far too high."""
        return jnp.sqrt(value)

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        return jnp.where(like > 0, _normalised(jnp.where(like > 0, coordinates**2, 0)), 0)

    def perturbed(self, value: np.ndarray, fallback: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return (1 - _PROBABILITY_NOISE) * value + _PROBABILITY_NOISE * noise / noise.sum(-1, keepdims=True)

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        return penalty.pseudo_count * jnp.log(_off_edge(value, value == 0, penalty.location)).sum()


def _normalised(weights: Array) -> Array:
    return weights / weights.sum(-1, keepdims=True)


class _Matrix(Support):
    """A covariance or a precision, or the Cholesky factor of a covariance."""

    def neutral(self, shape: Shape, mask: np.ndarray | None) -> Array:
        return np.broadcast_to(np.eye(shape[-1]), shape)

    def coordinate_shape(self, shape: Shape) -> Shape:
        return shape

    def coordinates(self, value: Array) -> Array:
        """The Cholesky factor, with the logarithm of its diagonal."""
        diagonal = np.eye(value.shape[-1], dtype=bool)
        return jnp.where(diagonal, jnp.log(jnp.where(diagonal, value, 1)), value)

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        diagonal = np.eye(like.shape[-1], dtype=bool)
        return jnp.where(diagonal, jnp.exp(jnp.where(diagonal, coordinates, 0)), jnp.tril(coordinates))

    def log_prior(self, value: Array, penalty: Penalty) -> Array | float:
        ratio = few_at_a_time(jnp.linalg.solve, penalty.location, value)
        inverse_ratio = few_at_a_time(jnp.linalg.solve, value, penalty.location)
        return -penalty.weight * jnp.trace(ratio + inverse_ratio - 2 * np.eye(value.shape[-1]), 0, -2, -1).sum()


class _PositiveDefinite(_Matrix):
    name = "positive_definite"
    too_wide = (constraints.real, constraints.positive)

    def conjugate(self, exponent: float) -> Conjugate | None:
        return None if exponent == -2 else Wishart(exponent)

    def coordinates(self, value: Array) -> Array:
        return super().coordinates(few_at_a_time(jnp.linalg.cholesky, value))

    def at_coordinates(self, coordinates: Array, like: Array) -> Array:
        root = super().at_coordinates(coordinates, like)
        return root @ root.mT


class _LowerCholesky(_Matrix):
    name = "lower_cholesky"
    too_wide = (constraints.real, constraints.positive_definite)

    def conjugate(self, exponent: float) -> Conjugate | None:
        return Wishart(exponent) if exponent == -2 else None


class _Count(Support):
    @property
    def description(self) -> str:
        return "a whole number from 0"


_ROWS = (
    _Real(constraints.real),
    _Positive(constraints.positive),
    _Nonnegative(constraints.nonnegative),
    _UnitInterval(constraints.unit_interval),
    _Simplex(constraints.simplex),
    _PositiveDefinite(constraints.positive_definite),
    _LowerCholesky(constraints.lower_cholesky),
    _Count(constraints.nonnegative_integer),
)


def support_of(constraint: Constraint | None) -> Support:
    """The row of a constraint. Rows are found by identity, because the bounds of a constraint may be traced arrays."""
    for row in _ROWS:
        if row.constraint is constraint:
            return row
    return Support(constraint)
