"""Checked samples, and the padded blocks that compiled code reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fedecomp.data.bags import Bags
from fedecomp.data.inputs import Block
from fedecomp.data.stores import Rows, pick
from fedecomp.data.values import Values


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples that have been checked against a fit's inputs. `Source.encode` makes one.

    Attributes:
        lengths: Each sample's length along each plate. For a bag's plate, the most non-zeros in any of its bags.
        missing: By input, 0 if no value is missing, 1 if only whole elements are, 2 if parts of elements are.
        extent: The least and the greatest value of each "integer" input.
    """

    lengths: dict[str, np.ndarray]
    missing: dict[str, int]
    extent: dict[str, tuple[int, int]]
    _inputs: dict[str, Values | Bags]
    _rows: Rows

    def __len__(self) -> int:
        return len(self._rows)

    def _stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if isinstance(self._rows, range) else self._rows[indices]

    def untrimmed(self) -> "Dataset":
        """The samples with every step that was passed, for results that have an entry for each step."""
        return self

    def subset(self, indices: ArrayLike) -> "Dataset":
        """A view of these samples, with the whole's `missing` and `extent`."""
        rows = np.asarray(indices, np.int64)
        lengths = {plate: length[rows] for plate, length in self.lengths.items()}
        return replace(self, lengths=lengths, _rows=self._stored_rows(rows))

    def cut(self, samples: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Dataset":
        """Stretches of these samples, each as a sample of its own. All inputs must stand in the only plate."""
        rows = self._stored_rows(samples)
        inputs = {name: cast(Values, source).cut(rows, starts, lengths) for name, source in self._inputs.items()}
        return Dataset(dict.fromkeys(self.lengths, lengths), self.missing, self.extent, dict(inputs), range(len(rows)))

    def sample_lengths(self) -> np.ndarray:
        """The elements of each sample's plates, counts included: the most in any input with plates, or else 1."""
        plated = [source for source in self._inputs.values() if source.spec.plates]
        lengths = np.full(len(self), 0.0 if plated else 1.0)
        for source in plated:
            np.maximum(lengths, pick(source.sample_lengths(), self._rows), out=lengths)
        return lengths

    def partly_missing(self) -> np.ndarray:
        """Whether each sample has, in some input, an element that is partly but not wholly missing."""
        found = np.zeros(len(self), bool)
        for source in self._inputs.values():
            if isinstance(source, Values) and source.missing == 2:
                found |= pick(source.partly_missing(), self._rows)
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

    def block(self, indices: ArrayLike, lengths: Mapping[str, int], dense: bool = False) -> Block:
        """These samples, which may repeat, with their plates padded to `lengths`.

        With `dense`, counts come as a table over all categories, and the length of their plate is not used.
        """
        block, rows = Block({}, {}, {}), self._stored_rows(np.asarray(indices, np.int64))
        consecutive = len(rows) > 1 and bool((np.diff(rows) == 1).all())
        for source in self._inputs.values():
            if consecutive and isinstance(source, Values):
                source.write(block, range(rows[0], rows[-1] + 1), lengths, dense)
            else:
                source.write(block, rows, lengths, dense)
        return block
