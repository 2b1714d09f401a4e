"""Labels: finding them in data, ordering them, and turning them into numbers."""

import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fedecomp.data.inputs import Input, Label
from fedecomp.data.tables import cells_of, distinct_cells
from fedecomp.errors import DeclarationError

_TRUTH = {"False": 0.0, "True": 1.0}


def plain(value: Any) -> Label | None:
    """A cell as a string or number that JSON can hold, or None if it is missing. 2.0 and 2 are one label."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if type(value) is str:
        return value or None
    if type(value) in (int, bool):
        return value
    if isinstance(value, Real | Decimal):
        number = float(value)
        return None if math.isnan(number) else int(number) if number.is_integer() else number
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return str(value)


def declared_labels(name: str, categories: Iterable) -> tuple[Label, ...]:
    """The labels of `categories={name: ...}`."""
    labels = [plain(label) for label in categories]
    distinct = tuple(dict.fromkeys(label for label in labels if label is not None))
    if not labels or len(distinct) < len(labels):
        raise DeclarationError(
            f"The categories of {name!r} must be distinct labels, none of them empty or NaN, but are "
            f"{show(labels)}. List each category once."
        )
    return distinct


def show(labels: Sequence) -> str:
    """The first few labels, for a message."""
    return "[" + ", ".join(map(repr, labels[:12])) + (", ...]" if len(labels) > 12 else "]")


def factorize(cells: Any, order: Sequence | None) -> tuple[np.ndarray, tuple[Label, ...] | None]:
    """Cells that are not stored as numbers, as codes (-1 if missing) and the labels that these index.

    The labels follow `order`, else they are sorted. Cells that all turn out to be numbers or missing, with no
    `order`, come back as floats without labels. Raises TypeError if a cell is itself a container.
    """
    codes, distinct = _distinct(cells)
    found = [*map(plain, distinct), None]
    if order is None and not any(isinstance(label, str) for label in found):
        return np.array(found, dtype=float)[codes], None
    known = sorted({label for label in found if label is not None}, key=lambda label: (isinstance(label, str), label))
    labels = tuple(dict.fromkeys(label for label in (*map(plain, order or ()), *known) if label is not None))
    index: dict[Label | None, int] = {label: code for code, label in enumerate(labels)}
    return np.array([index.get(label, -1) for label in found], np.int32)[codes], labels


def _distinct(cells: Any) -> tuple[np.ndarray, list]:
    if isinstance(cells, nw.Series):
        return distinct_cells(cells) or _distinct(cells_of(cells))
    if cells.dtype == "U1":
        points = cells.view(np.uint32)
        used = np.bincount(points.ravel()) > 0
        return (np.cumsum(used, dtype=np.int32) - 1)[points], np.flatnonzero(used).astype(np.uint32).view("U1").tolist()
    flat = cells.ravel().tolist()
    index = {cell: code for code, cell in enumerate(dict.fromkeys(flat))}
    return np.fromiter(map(index.__getitem__, flat), np.int32, len(flat)).reshape(cells.shape), list(index)


def translator(spec: Input, found: tuple[Label, ...] | None) -> Callable[[np.ndarray], np.ndarray]:
    """The function from stored cells, which index `found` if it is given, to the numbers that the model reads.

    It gives NaN for a missing cell, `spec.size` for an unknown label and infinity for what cannot be read at all.
    """
    if found is not None:
        convert = _number if spec.labels is None else partial(_code, _Index.of(spec.labels), spec.size)
        return np.array([*map(convert, found), np.nan], dtype=float).take
    if spec.labels is not None and len((index := _Index.of(spec.labels)).numbers):
        return partial(_codes_of_numbers, index, spec.size)
    return np.asarray


class _Index:
    """The codes of a fit's labels, also by the number that each spells: read_csv turns "1" into 1 or 1.0."""

    def __init__(self, labels: tuple[Label, ...]) -> None:
        self.exact = {label: code for code, label in enumerate(labels)}
        spelt = {_number(label): code for label, code in self.exact.items()}
        self.by_number = {number: code for number, code in spelt.items() if math.isfinite(number)}
        self.by_number.update({label: code for label, code in self.exact.items() if not isinstance(label, str)})
        self.numbers = np.array(sorted(self.by_number), dtype=float)
        self.codes = np.array([self.by_number[number] for number in sorted(self.by_number)], dtype=float)

    @staticmethod
    @lru_cache(maxsize=256)
    def of(labels: tuple[Label, ...]) -> "_Index":
        return _Index(labels)


def _number(label: Label) -> float:
    try:
        return float(label)
    except ValueError:
        return _TRUTH.get(str(label), math.inf)


def _code(index: _Index, unknown: int, label: Label) -> float:
    if isinstance(label, str):
        return index.exact[label] if label in index.exact else index.exact.get(_number(label), unknown)
    return math.inf if math.isinf(label) else index.by_number.get(label, unknown)


def _codes_of_numbers(index: _Index, unknown: int, cells: np.ndarray) -> np.ndarray:
    # Labels are rounded as the cells were, so that 0.1 in float32 is still the label 0.1.
    numbers = index.numbers.astype(cells.dtype) if cells.dtype.kind == "f" else index.numbers
    nearest = np.searchsorted(numbers, cells).clip(max=len(numbers) - 1)
    codes = np.where(numbers[nearest] == cells, index.codes[nearest], unknown)
    return np.where(np.isfinite(cells), codes, cells)
