"""Checked samples, and the padded blocks that compiled code reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.data.bags import Bags
from fedecomp.data.inputs import PaddedArrays
from fedecomp.data.stores import Length, Rows, pick
from fedecomp.data.values import Values
from fedecomp.errors import DataError


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples that have been checked against a fit's inputs. `Source.encode` makes one.

    Attributes:
        lengths: Each sample's length along each plate. For a bag's plate, the most non-zeros in any of its bags.
        missing: By input, 0 if no value is missing, 1 if only whole elements are, 2 if parts of elements are.
        extent: The least and the greatest value of each "integer" input.
        covariates: The inputs that are given, not observed.
    """

    lengths: dict[str, np.ndarray]
    missing: dict[str, int]
    extent: dict[str, tuple[int, int]]
    _inputs: dict[str, Values | Bags]
    _rows: Rows
    covariates: Collection[str] = ()
    _padded: "Dataset | None" = None
    _trimmed: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self._rows)

    def _stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if isinstance(self._rows, range) else self._rows[indices]

    def _observed(self, sources: Collection[Values | Bags]) -> Collection[Values | Bags]:
        """Those of these inputs that are observations, or all if they are all covariates."""
        skipped = [source for source in sources if source.spec.name in self.covariates and source.spec.skips_gaps]
        return [source for source in sources if source not in skipped] or sources

    def trimmed(self, plates: Collection[str]) -> "Dataset":
        """All samples, each ending at its last observation along these plates.

        Refuses the missing values that are left in an input which must have all of its values.
        """
        ends: dict[str, Length] = {}
        for plate in plates:
            sources = [source for source in self._inputs.values() if plate in source.spec.axes]
            whole = any(source.spec.counts or plate in source.spec.own_axes for source in sources)
            observed = cast(list[Values], self._observed(sources))
            if whole or not observed or not all(source.missing for source in observed):
                continue
            end = np.max([source.coverage.ends[source.spec.plates.index(plate)] for source in observed], axis=0)
            if (end < self.lengths[plate]).any():
                ends[plate] = int(end[0]) if (end == end[0]).all() else end
        inputs = {name: s.trimmed(ends) if isinstance(s, Values) else s for name, s in self._inputs.items()}
        for source in inputs.values():
            if isinstance(source, Values):
                source.check_present()
        if not ends:
            return self
        lengths = self.lengths | {plate: np.full(len(self), end, np.int64) for plate, end in ends.items()}
        missing = {name: source.missing for name, source in inputs.items()}
        return replace(self, lengths=lengths, missing=missing, _inputs=inputs, _padded=self, _trimmed=tuple(ends))

    def untrimmed(self, plates: Collection[str] | None = None) -> "Dataset":
        """All samples, with every step that was passed along `plates`, or along every plate."""
        if self._padded is None:
            return self
        try:
            return self._padded.trimmed(() if plates is None else set(self._trimmed).difference(plates))
        except DataError as error:
            raise DataError(
                f"{error} This result covers every step that is passed, so pass padded sequences as a list, each "
                "without its padding."
            ) from None

    @property
    def passed_lengths(self) -> dict[str, np.ndarray]:
        """`lengths` before the padding was cut off."""
        if self._padded is None:
            return self.lengths
        return {plate: pick(length, self._rows) for plate, length in self._padded.lengths.items()}

    def subset(self, indices: ArrayLike) -> "Dataset":
        """A view of these samples, with the whole's `missing` and `extent`."""
        rows = np.asarray(indices, np.int64)
        lengths = {plate: length[rows] for plate, length in self.lengths.items()}
        return replace(self, lengths=lengths, _rows=self._stored_rows(rows))

    def cut(self, samples: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Dataset":
        """Stretches of these samples, each as a sample of its own. All inputs must stand in the only plate."""
        rows = self._stored_rows(samples)
        inputs = {name: cast(Values, source).cut(rows, starts, lengths) for name, source in self._inputs.items()}
        stretched = dict.fromkeys(self.lengths, lengths)
        return replace(self, lengths=stretched, _inputs=dict(inputs), _rows=range(len(rows)), _padded=None)

    def sample_lengths(self) -> np.ndarray:
        """Each sample's observed elements, counts included: the most in any input with plates, or else 1."""
        plated = [source for source in self._inputs.values() if source.spec.plates]
        lengths = np.full(len(self), 0.0 if plated else 1.0)
        for source in self._observed(plated):
            np.maximum(lengths, pick(source.sample_lengths(), self._rows), out=lengths)
        return lengths

    def partly_missing(self) -> np.ndarray:
        """Whether each sample has, in some input, an element that is partly but not wholly missing."""
        found = np.zeros(len(self), bool)
        for source in self._inputs.values():
            if isinstance(source, Values) and source.missing == 2:
                found |= pick(source.coverage.partly, self._rows)
        return found

    def density(self, name: str) -> float:
        """The share of the cells of a counts input that are not zero."""
        return cast(Bags, self._inputs[name]).density(self._rows)

    def moments(self, name: str, sample_weight: ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weighted count, mean and variance of a real input's values, each in the shape of its own axes.

        `sample_weight` has one entry for each sample of this view. All three are 0 where there is no value.
        """
        values = cast(Values, self._inputs[name])
        if sample_weight is None:
            return values.moments(self._rows, None)
        weights = np.asarray(sample_weight, float)
        used = np.flatnonzero(weights)
        return values.moments(self._stored_rows(used), weights[used])

    def padded(self, indices: ArrayLike, lengths: Mapping[str, int], dense: bool = False) -> PaddedArrays:
        """These samples, which may repeat, with their plates padded to `lengths`.

        With `dense`, counts come as a table over all categories, and the length of their plate is not used.
        """
        block, rows = PaddedArrays({}, {}, {}), self._stored_rows(np.asarray(indices, np.int64))
        consecutive = len(rows) > 1 and bool((np.diff(rows) == 1).all())
        for source in self._inputs.values():
            if consecutive and isinstance(source, Values):
                source.write(block, range(rows[0], rows[-1] + 1), lengths, dense)
            else:
                source.write(block, rows, lengths, dense)
        return block
