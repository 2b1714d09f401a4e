"""From the cells of new data to the codes of a fit's labels."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from fedecomp.data.inputs import Input, Label
from fedecomp.data.labels import canonical, is_blank, keeps_blanks, number_of, sort_key

_LARGEST_LOOKUP = 1 << 20


def translator(spec: Input, found: tuple[Label, ...] | None) -> Callable[[np.ndarray], np.ndarray]:
    """The function from stored cells to the numbers that the model reads.

    It gives NaN for a missing cell, `spec.size` for an unknown label and infinity for what cannot be read at all.

    Args:
        found: The labels that the cells index, with -1 for a missing one. None if the cells are numbers.
    """
    if found is not None:
        return np.array([*_numbers_of_labels(spec, found), np.nan], dtype=float).take
    if spec.labels is not None:
        vocabulary = _vocabulary(spec.labels)
        if vocabulary.by_number:
            return partial(vocabulary.codes_of_numbers, unknown=spec.size)
    return np.asarray


def _numbers_of_labels(spec: Input, found: tuple[Label, ...]) -> list[float]:
    if spec.labels is None:
        return [number_of(label) for label in found]
    vocabulary = _vocabulary(spec.labels)
    unknown_blank = spec.size if keeps_blanks(spec.axes, spec.columns) else math.nan
    return [vocabulary.code(label, unknown_blank if is_blank(label) else spec.size) for label in found]


def refuses_codes(spec: Input) -> bool:
    """Whether numbers cannot stand for this input's labels, because no label is a number and nobody chose the order."""
    if spec.labels is None or not spec.inferred:
        return False
    vocabulary = _vocabulary(spec.labels)
    return not vocabulary.by_number and vocabulary.is_sorted


class _SortedNumbers(NamedTuple):
    """The numbers that labels stand for, as integers if they all are whole, and the code of each."""

    numbers: np.ndarray
    codes: np.ndarray


class _Vocabulary:
    """The codes of a fit's labels.

    Attributes:
        exact: The code of each label.
        by_number: The code of each number that is a label or that a label spells. read_csv turns "1" into 1 or 1.0.
    """

    def __init__(self, labels: tuple[Label, ...]) -> None:
        self.labels = labels
        self.exact = {label: code for code, label in enumerate(labels)}
        spelt = {number_of(label): code for label, code in self.exact.items() if isinstance(label, str)}
        self.by_number = {number: code for number, code in spelt.items() if math.isfinite(number)}
        self.by_number.update({label: code for label, code in self.exact.items() if not isinstance(label, str)})

    @cached_property
    def _by_canonical_spelling(self) -> dict[Label, int]:
        return {canonical(label): code for label, code in self.exact.items()}

    @cached_property
    def is_sorted(self) -> bool:
        return list(self.labels) in (sorted(self.labels, key=sort_key), sorted(self.labels, key=str))

    def code(self, label: Label, unknown: float) -> float:
        """The code of one label. The exact spelling is tried first, so labels that were declared apart stay apart."""
        if not isinstance(label, str):
            return math.inf if math.isinf(label) else self.by_number.get(label, unknown)
        if label in self.exact:
            return self.exact[label]
        spelling = canonical(label)
        if spelling in self._by_canonical_spelling:
            return self._by_canonical_spelling[spelling]
        return self.exact.get(number_of(label), unknown)

    @cached_property
    def _sorted(self) -> _SortedNumbers:
        numbers = sorted(self.by_number)
        are_whole = all(abs(number) < 2**62 and number == int(number) for number in numbers)
        codes = [self.by_number[number] for number in numbers]
        return _SortedNumbers(np.array(numbers, np.int64 if are_whole else float), np.array(codes, np.int32))

    def codes_of_numbers(self, cells: np.ndarray, unknown: int) -> np.ndarray:
        """The code of each cell, by a lookup table if that is small and otherwise by bisection."""
        numbers, codes = self._sorted
        cells_are_whole = cells.dtype.kind in "biu"
        span = numbers[-1].item() - numbers[0].item()
        if cells_are_whole and numbers.dtype.kind == "i" and span < min(cells.size, _LARGEST_LOOKUP):
            # The table has one more entry at each end, which takes all numbers beyond the labels.
            table = np.full(span + 3, unknown, np.int32)
            table[numbers - numbers[0] + 1] = codes
            return table.take(cells.astype(np.int64, copy=False) - (numbers[0] - 1), mode="clip")
        if cells.dtype.kind == "f":
            # Labels are rounded as the cells were, so that 0.1 in float32 is still the label 0.1.
            numbers = numbers.astype(cells.dtype)
        nearest = np.searchsorted(numbers, cells).clip(max=len(numbers) - 1)
        found = np.where(numbers[nearest] == cells, codes[nearest], unknown)
        return found if cells_are_whole else np.where(np.isfinite(cells), found, cells)


@lru_cache(maxsize=256)
def _vocabulary(labels: tuple[Label, ...]) -> _Vocabulary:
    return _Vocabulary(labels)
