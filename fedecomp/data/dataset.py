"""Checked samples, from which the engine takes padded arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.data.bags import Bags
from fedecomp.data.inputs import PARTLY_MISSING, PaddedArrays
from fedecomp.data.moments import Fence, Moments, moments
from fedecomp.data.sketches import Sketch
from fedecomp.data.slabs import Length, Rows, one_if_equal, pick
from fedecomp.data.validation import check_present
from fedecomp.data.values import Values
from fedecomp.errors import DataError

Checked = Values | Bags


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples that have been checked against a fit's inputs. `Source.encode` makes one.

    Attributes:
        lengths: Each sample's length along each plate. For a bag's plate, the most non-zeros in any of its bags.
        missing: By input, NONE_MISSING, ELEMENTS_MISSING or PARTLY_MISSING.
        extent: The least and the greatest value of each "integer" input.
        covariates: The inputs that are given, not observed.
        _rows: Which of the inputs' samples this data set shows.
        _untrimmed: The data set before the padding was cut off, if any was.
        _trimmed_plates: The plates along which it was cut off.
    """

    lengths: dict[str, np.ndarray]
    missing: dict[str, int]
    extent: dict[str, tuple[int, int]]
    _inputs: Mapping[str, Checked]
    _rows: Rows
    covariates: Collection[str] = ()
    _untrimmed: Dataset | None = None
    _trimmed_plates: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self._rows)

    def _stored_rows(self, indices: np.ndarray) -> np.ndarray:
        """Where the inputs keep these samples."""
        return indices if isinstance(self._rows, range) else self._rows[indices]

    def _observations(self, inputs: list[Checked]) -> list[Checked]:
        """Those of these inputs that decide a sample's length: the observed ones, or all if none is observed."""
        observed = [one for one in inputs if not (one.spec.name in self.covariates and one.spec.skips_gaps)]
        return observed or inputs

    def padded(self, indices: ArrayLike, lengths: Mapping[str, int], dense: bool = False) -> PaddedArrays:
        """These samples, which may repeat, with their plates padded to `lengths`.

        With `dense`, counts come as a table over all categories, and the length of their plate is not used.
        """
        rows = self._stored_rows(np.asarray(indices, np.int64))
        is_consecutive = len(rows) > 1 and bool((np.diff(rows) == 1).all())
        as_view = range(rows[0], rows[-1] + 1) if is_consecutive else rows
        arrays = PaddedArrays({}, {}, {})
        for one in self._inputs.values():
            if isinstance(one, Bags):
                one.write(arrays, rows, lengths, dense)
            else:
                one.write(arrays, as_view, lengths)
        return arrays

    def subset(self, indices: ArrayLike) -> Dataset:
        """A view of these samples. It keeps the `missing` and `extent` of the whole."""
        rows = np.asarray(indices, np.int64)
        lengths = {plate: length[rows] for plate, length in self.lengths.items()}
        return replace(self, lengths=lengths, _rows=self._stored_rows(rows))

    def cut(self, samples: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Dataset:
        """Stretches of these samples, each as a sample of its own. All inputs must stand in the only plate."""
        rows = self._stored_rows(samples)
        inputs = {name: cast(Values, one).cut(rows, starts, lengths) for name, one in self._inputs.items()}
        by_plate = dict.fromkeys(self.lengths, lengths)
        return replace(self, lengths=by_plate, _inputs=inputs, _rows=range(len(rows)), _untrimmed=None)

    def trimmed(self, plates: Collection[str]) -> Dataset:
        """All samples, each ending at its last observation along these plates.

        Refuses any missing value that is then left in an input which must have all of its values.
        """
        ends = {plate: end for plate in plates if (end := self._last_observations(plate)) is not None}
        inputs = dict(self._inputs)
        for name, one in self._inputs.items():
            if isinstance(one, Values):
                inputs[name] = shortened = one.trimmed(ends)
                check_present(shortened)
        if not ends:
            return self
        return replace(
            self,
            lengths=self.lengths | {plate: np.full(len(self), end, np.int64) for plate, end in ends.items()},
            missing={name: one.missing for name, one in inputs.items()},
            _inputs=inputs,
            _untrimmed=self,
            _trimmed_plates=tuple(ends),
        )

    def _last_observations(self, plate: str) -> Length | None:
        """Where each sample's observations end along a plate. None if there is no padding that can be cut off."""
        inputs = [one for one in self._inputs.values() if plate in one.spec.axes]
        if not inputs or any(one.spec.counts or plate in one.spec.own_axes for one in inputs):
            return None
        observed = cast(list[Values], self._observations(inputs))
        if not all(values.missing for values in observed):
            return None
        ends = np.max([values.coverage.ends[values.spec.plates.index(plate)] for values in observed], axis=0)
        return one_if_equal(ends) if (ends < self.lengths[plate]).any() else None

    def untrimmed(self, plates: Collection[str] | None = None) -> Dataset:
        """All samples, with every step that the user passed along `plates`, or along every plate."""
        if self._untrimmed is None:
            return self
        still_trimmed = set() if plates is None else set(self._trimmed_plates).difference(plates)
        try:
            return self._untrimmed.trimmed(still_trimmed)
        except DataError as error:
            raise DataError(
                f"{error} This result covers every step that is passed, so pass padded sequences as a list, each "
                "without its padding."
            ) from None

    @property
    def passed_lengths(self) -> dict[str, np.ndarray]:
        """`lengths` before the padding was cut off."""
        if self._untrimmed is None:
            return self.lengths
        return {plate: pick(length, self._rows) for plate, length in self._untrimmed.lengths.items()}

    def sample_lengths(self) -> np.ndarray:
        """Each sample's number of observed elements or counts: the most in any input with plates, or else 1."""
        in_plates = [one for one in self._inputs.values() if one.spec.plates]
        if not in_plates:
            return np.ones(len(self))
        lengths = np.zeros(len(self))
        for one in self._observations(in_plates):
            np.maximum(lengths, pick(one.sample_lengths(), self._rows), out=lengths)
        return lengths

    def partly_missing(self) -> np.ndarray:
        """Whether each sample has, in some input, an element that is partly but not wholly missing."""
        found = np.zeros(len(self), bool)
        for one in self._inputs.values():
            if isinstance(one, Values) and one.missing == PARTLY_MISSING:
                found |= pick(one.coverage.partly, self._rows)
        return found

    def nonzeros(self, name: str) -> np.ndarray:
        """Each sample's number of cells of a counts input that are not zero."""
        return pick(cast(Bags, self._inputs[name]).nonzeros, self._rows)

    def density(self, name: str) -> float:
        """The share of the cells of a counts input that are not zero."""
        return cast(Bags, self._inputs[name]).density(self._rows)

    def moments(
        self,
        name: str,
        sample_weight: ArrayLike | None = None,
        sketch: Sketch | None = None,
        fence: Fence | None = None,
    ) -> Moments:
        """The weighted moments of a real input. `sample_weight` has one entry for each sample of this data set."""
        values = cast(Values, self._inputs[name])
        if sample_weight is None:
            return moments(values, self._rows, None, sketch, fence)
        weights = np.asarray(sample_weight, float)
        used = np.flatnonzero(weights)
        return moments(values, self._stored_rows(used), weights[used], sketch, fence)
