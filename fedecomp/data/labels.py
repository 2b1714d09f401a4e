"""Labels: finding them in data, ordering them, and turning them into numbers."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fedecomp.data.inputs import Input, Label
from fedecomp.data.tables import cells_of, distinct_cells
from fedecomp.errors import DeclarationError

_TRUTH = {"False": 0.0, "True": 1.0}
# A date with a time in ISO 8601, to at most a microsecond but for trailing zeros.
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d(:\d\d(:\d\d(\.\d{1,6}0*)?)?)?(Z|[+-]\d\d:?\d\d)?")
_LARGEST_LOOKUP = 1 << 20


def plain(value: Any) -> Label | None:
    """A cell as a string or number that JSON can hold, or None if it is missing. 2.0 and 2 are one label."""
    if isinstance(value, np.datetime64) and isinstance(value.item(), int):
        return str(value)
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


def canonical(label: Label) -> Label:
    """The one spelling of a label: without white space around it, with composed accents, and midnight as its date."""
    if not isinstance(label, str):
        return label
    text = unicodedata.normalize("NFC", label.strip() or label)
    if _TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text)
            return str(time if time.tzinfo is None else time.astimezone(UTC)).removesuffix(" 00:00:00")
    return text


def is_blank(label: Label) -> bool:
    return isinstance(label, str) and label.isspace()


def keeps_blanks(axes: Sequence[str], columns: Sequence[str] | None) -> bool:
    """Whether white space is a symbol, as in a sequence. In a table's cell it is a missing value."""
    return bool(axes) and columns is None


def sort_key(label: Label) -> tuple[bool, Label]:
    """Numbers come before text."""
    return isinstance(label, str), canonical(label)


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
    known = sorted({label for label in found if label is not None}, key=sort_key)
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
    if cells.dtype.kind == "M":
        times, codes = np.unique(cells, return_inverse=True)
        return codes, list(times)
    flat = cells.ravel().tolist()
    index = {cell: code for code, cell in enumerate(dict.fromkeys(flat))}
    return np.fromiter(map(index.__getitem__, flat), np.int32, len(flat)).reshape(cells.shape), list(index)


def translator(spec: Input, found: tuple[Label, ...] | None) -> Callable[[np.ndarray], np.ndarray]:
    """The function from stored cells, which index `found` if it is given, to the numbers that the model reads.

    It gives NaN for a missing cell, `spec.size` for an unknown label and infinity for what cannot be read at all.
    """
    index = None if spec.labels is None else _Index.of(spec.labels)
    if found is not None:
        unknown_blank = spec.size if index and keeps_blanks(spec.axes, spec.columns) else math.nan
        numbers = [
            number_of(label) if index is None else index.code(label, unknown_blank if is_blank(label) else spec.size)
            for label in found
        ]
        return np.array([*numbers, np.nan], dtype=float).take
    if index is not None and index.by_number:
        return partial(index.codes_of_numbers, unknown=spec.size)
    return np.asarray


def refuses_codes(spec: Input) -> bool:
    """Whether numbers cannot stand for this input's labels: they spell none, and nobody chose their order."""
    if spec.labels is None or not spec.inferred:
        return False
    index = _Index.of(spec.labels)
    return not index.by_number and index.is_sorted


def number_of(label: Label) -> float:
    """The number that a label spells, NaN for a blank, and otherwise infinity."""
    try:
        return float(label)
    except ValueError:
        return math.nan if is_blank(label) else _TRUTH.get(str(label).strip(), math.inf)


class _Index:
    """The codes of a fit's labels, also by the number that each spells: read_csv turns "1" into 1 or 1.0."""

    def __init__(self, labels: tuple[Label, ...]) -> None:
        self.labels = labels
        self.exact = {label: code for code, label in enumerate(labels)}
        spelt = {number_of(label): code for label, code in self.exact.items() if isinstance(label, str)}
        self.by_number: dict[Any, int] = {number: code for number, code in spelt.items() if math.isfinite(number)}
        self.by_number.update({label: code for label, code in self.exact.items() if not isinstance(label, str)})

    @staticmethod
    @lru_cache(maxsize=256)
    def of(labels: tuple[Label, ...]) -> "_Index":
        return _Index(labels)

    @cached_property
    def by_spelling(self) -> dict[Label, int]:
        return {canonical(label): code for label, code in self.exact.items()}

    @cached_property
    def is_sorted(self) -> bool:
        return list(self.labels) in (sorted(self.labels, key=sort_key), sorted(self.labels, key=str))

    def code(self, label: Label, unknown: float) -> float:
        """A label as it is spelt comes first, so that labels which were declared apart stay apart."""
        if not isinstance(label, str):
            return math.inf if math.isinf(label) else self.by_number.get(label, unknown)
        if label in self.exact:
            return self.exact[label]
        return self.by_spelling.get(canonical(label), self.exact.get(number_of(label), unknown))

    @cached_property
    def _sorted_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, as integers if they all are, and their codes."""
        numbers = sorted(self.by_number)
        dtype = np.int64 if all(abs(number) < 2**62 and number == int(number) for number in numbers) else float
        return np.array(numbers, dtype), np.array([self.by_number[number] for number in numbers], np.int32)

    def codes_of_numbers(self, cells: np.ndarray, unknown: int) -> np.ndarray:
        numbers, codes = self._sorted_numbers
        whole = cells.dtype.kind in "biu"
        span = numbers[-1].item() - numbers[0].item()
        if whole and numbers.dtype.kind == "i" and span < min(cells.size, _LARGEST_LOOKUP):
            # Both ends of the table take the numbers beyond the labels.
            table = np.full(span + 3, unknown, np.int32)
            table[numbers - numbers[0] + 1] = codes
            return table.take(cells.astype(np.int64, copy=False) - (numbers[0] - 1), mode="clip")
        if cells.dtype.kind == "f":
            # Labels are rounded as the cells were, so that 0.1 in float32 is still the label 0.1.
            numbers = numbers.astype(cells.dtype)
        nearest = np.searchsorted(numbers, cells).clip(max=len(numbers) - 1)
        found = np.where(numbers[nearest] == cells, codes[nearest], unknown)
        return found if whole else np.where(np.isfinite(cells), found, cells)
