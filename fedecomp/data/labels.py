"""Labels: their spelling, their order, and finding them in data."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from fedecomp.data.inputs import Label
from fedecomp.data.tables import Distinct, cells_of, distinct_cells
from fedecomp.errors import DeclarationError

_TRUTH = {"False": 0.0, "True": 1.0}
# A date with a time in ISO 8601, to at most a microsecond but for trailing zeros.
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d(:\d\d(:\d\d(\.\d{1,6}0*)?)?)?(Z|[+-]\d\d:?\d\d)?")


def plain(value: Any) -> Label | None:
    """A cell as a string or number that JSON can hold, or None if it is missing. 2.0 and 2 are one label."""
    if isinstance(value, np.datetime64) and isinstance(value.item(), int):
        return str(value)  # Python's datetime cannot hold nanoseconds.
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
        if math.isnan(number):
            return None
        return int(number) if number.is_integer() else number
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
            if time.tzinfo is not None:
                time = time.astimezone(UTC)
            return str(time).removesuffix(" 00:00:00")
    return text


def is_blank(label: Label) -> bool:
    return isinstance(label, str) and label.isspace()


def keeps_blanks(axes: Sequence[str], columns: Sequence[str] | None) -> bool:
    """Whether white space is a category, as it is in a sequence. In a table's cell it is a missing value."""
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
    shown = [repr(label) for label in labels[:12]]
    if len(labels) > len(shown):
        shown.append("...")
    return f"[{', '.join(shown)}]"


class Coded(NamedTuple):
    """Cells as indices into `labels`, with -1 for a missing one. Without labels, `codes` holds the cells as floats."""

    codes: np.ndarray
    labels: tuple[Label, ...] | None


def factorize(cells: np.ndarray | nw.Series, order: Sequence | None) -> Coded:
    """Code cells that are not stored as numbers. Raises TypeError if a cell is itself a container.

    The labels follow `order`, and any others are sorted after those. Without an `order`, cells that all turn out to be
    numbers or missing get no labels.
    """
    distinct = _distinct(cells)
    found = [*map(plain, distinct.cells), None]  # The index -1 reads the last entry.
    if order is None and not any(isinstance(label, str) for label in found):
        return Coded(np.array(found, dtype=float)[distinct.indices], None)
    stated = [label for label in map(plain, order or ()) if label is not None]
    shown = sorted({label for label in found if label is not None}, key=sort_key)
    labels = tuple(dict.fromkeys([*stated, *shown]))
    code_of: dict[Label | None, int] = {label: code for code, label in enumerate(labels)}
    codes = np.array([code_of.get(label, -1) for label in found], np.int32)
    return Coded(codes[distinct.indices], labels)


def _distinct(cells: np.ndarray | nw.Series) -> Distinct:
    if isinstance(cells, nw.Series):
        return distinct_cells(cells) or _distinct(cells_of(cells))
    if cells.dtype == "U1":
        # Single characters are counted by their code points, which takes no sorting or hashing.
        points = cells.view(np.uint32)
        occurs = np.bincount(points.ravel()) > 0
        index_of_point = np.cumsum(occurs, dtype=np.int32) - 1
        characters = np.flatnonzero(occurs).astype(np.uint32).view("U1")
        return Distinct(index_of_point[points], characters.tolist())
    if cells.dtype.kind == "M":
        times, indices = np.unique(cells, return_inverse=True)
        return Distinct(indices, list(times))
    flat = cells.ravel().tolist()
    index_of = {cell: index for index, cell in enumerate(dict.fromkeys(flat))}
    indices = np.fromiter(map(index_of.__getitem__, flat), np.int32, len(flat))
    return Distinct(indices.reshape(cells.shape), list(index_of))


def number_of(label: Label) -> float:
    """The number that a label spells, NaN for a blank, and otherwise infinity."""
    try:
        return float(label)
    except ValueError:
        if is_blank(label):
            return math.nan
        return _TRUTH.get(str(label).strip(), math.inf)
