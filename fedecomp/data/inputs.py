"""The records that the data layer and the engine exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Label = str | int | float

# How much of an input is missing. Saved fits hold these numbers.
NONE_MISSING = 0
ELEMENTS_MISSING = 1  # Each element is either complete or wholly missing.
PARTLY_MISSING = 2  # Some element has both observed and missing cells.


class ValueCheck(NamedTuple):
    """A test of the values that an input may have.

    Attributes:
        holds: Tests an array of shape (elements, *own axes). The result has that shape, or lacks its last axes.
        description: The same in words, such as "a whole number from 0".
    """

    holds: Callable[[np.ndarray], np.ndarray]
    description: str


@dataclass(frozen=True)
class Axes:
    """The declared axes of an input, without the sample axis.

    With `counts`, the last name is the bag's plate, and the data's last axis runs over the categories.
    """

    names: tuple[str, ...]
    counts: bool = False


SCALAR = Axes(())


@dataclass(frozen=True)
class Input:
    """What a fit expects of one input. `Input(**fields)` restores it from JSON.

    Attributes:
        axes: The data's axes, without the sample axis.
        counts: Whether the data is counts of categories, as `Axes` describes.
        plates: Those of the axes that are plates, in nesting order.
        shape: The lengths of the other axes, its own, in the data's order.
        kind: "real", "integer" or "category".
        size: The number of categories.
        labels: The label of each category, or None where the data holds plain codes.
        inferred: Whether a new category counts as missing. Otherwise it is an error.
        optional: Whether a value may be missing.
        columns: The names along the last axis, where that was a table's columns.
        skips_gaps: Whether a sample's length counts only observed elements, and the missing ones at its end are cut
            off. Fits that release 0.1.0 saved do not.
    """

    name: str
    axes: tuple[str, ...] = ()
    counts: bool = False
    plates: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    kind: str = "real"
    size: int = 0
    labels: tuple[Label, ...] | None = None
    inferred: bool = False
    optional: bool = True
    columns: tuple[str, ...] | None = None
    skips_gaps: bool = False

    def __post_init__(self) -> None:
        for field in ("axes", "plates", "shape", "labels", "columns"):
            if isinstance(value := getattr(self, field), list):
                object.__setattr__(self, field, tuple(value))

    @property
    def own_axes(self) -> tuple[str, ...]:
        """The axes that are not plates."""
        return tuple(axis for axis in self.axes if axis not in self.plates)


class PaddedArrays(NamedTuple):
    """Some samples, padded to common lengths, with the sample axis last. The arrays may be views of the user's.

    Attributes:
        values: By input, (*own axes, *plates, samples). Padding and missing cells hold a valid value.
        present: By input that has missing values, in the values' shape. False in padding.
        counts: By bag's plate, (*plates, samples), or (*outer plates, categories, samples) if dense. 0 in padding.
    """

    values: dict[str, np.ndarray]
    present: dict[str, np.ndarray]
    counts: dict[str, np.ndarray]
