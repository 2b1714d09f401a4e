"""From the values that data shows to the categories of a discrete input."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fedecomp.data.inputs import Label
from fedecomp.data.labels import canonical, is_blank, number_of, show, sort_key
from fedecomp.data.slabs import slabs
from fedecomp.data.stores import Store

# Whole numbers from 0 are codes if at least this share of the numbers up to their largest occurs.
_DENSE = 0.75


class Categories(NamedTuple):
    """The categories of an input.

    Attributes:
        labels: The label of each category. Without them, the input's values are codes from 0.
        declared: Whether the model lists them. Otherwise they were found in the data.
    """

    size: int
    labels: tuple[Label, ...] | None = None
    declared: bool = False


class Seen(NamedTuple):
    """The distinct values in some data.

    Attributes:
        kind: "numbers" for whole numbers and "text" for other labels, both sorted; "stated" for the categories that a
            table states, in their order; "fractions" for numbers that can be no categories, which are not listed.
    """

    values: tuple[Label, ...]
    kind: Literal["numbers", "text", "stated", "fractions"]

    @classmethod
    def of(cls, store: Store, keep_blanks: bool) -> Seen:
        """The distinct values of one input. With `keep_blanks`, white space is a label and not a missing value."""
        if store.labels is not None:
            labels = dict.fromkeys(canonical(label) for label in store.labels if keep_blanks or not is_blank(label))
            return cls(tuple(labels), "stated" if store.stated else "text")
        if store.dtype == bool:
            return cls((0, 1), "numbers")
        numbers = _whole_numbers(store)
        if numbers is None:
            return cls((), "fractions")
        return cls(tuple(map(int, numbers.tolist())), "numbers")

    @classmethod
    def merged(cls, parts: Iterable[Seen]) -> Seen:
        """The distinct values of several batches or inputs together."""
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        if any(part.kind == "fractions" for part in parts):
            return cls((), "fractions")
        kinds = {part.kind for part in parts if part.values}
        values = {value for part in parts for value in part.values}
        if "numbers" in kinds and any(isinstance(value, str) for value in values):
            values = _all_as_text(values)
        # A stated order holds if it covers all the values, and no other does.
        orders = {tuple(part.values) for part in parts if part.kind == "stated" and len(part.values) == len(values)}
        if len(orders) == 1:
            return cls(orders.pop(), "stated")
        return cls(tuple(sorted(values, key=sort_key)), "numbers" if kinds <= {"numbers"} else "text")

    @property
    def are_codes(self) -> bool:
        """Whether these numbers look like positions in a table: 0 and 1, or most of 0 to the largest.

        A negative number beside such codes is a slip or a mark for a missing value, which the check of the codes
        reports. The exception is a scale, such as -1, 0, 1 or -2 to 3.
        """
        numbers = np.array(self.values or [0], float)
        negative = numbers[numbers < 0]
        codes = numbers[numbers >= 0]
        if not len(codes):
            return False
        is_binary = codes[-1] <= 1
        is_dense = codes[0] == 0 and len(codes) >= _DENSE * (codes[-1] + 1)
        if not len(negative):
            return bool(is_binary or is_dense)
        runs_up_to_zero = len(negative) == -negative[0]
        is_scale = runs_up_to_zero and (len(negative) > 1 or is_binary)
        return bool(is_dense and not is_scale)

    def as_codes(self) -> Categories:
        """The categories if numbers are taken as codes from 0. Text is always taken as labels."""
        if self.kind in ("text", "stated"):
            return Categories(len(self.values), self.values)
        if not self.values:
            return Categories(0)
        return Categories(max(0, int(self.values[-1])) + 1)

    def as_labels(self, table: int = 0) -> Categories:
        """The categories if numbers are taken as labels too, unless they look like codes.

        Args:
            table: The length of a table that the data does not size. Numbers are then its positions if they can be,
                and labels only if there is exactly one for each position.
        """
        if self.kind != "numbers" or self.are_codes:
            return self.as_codes()
        inside = int(self.values[0]) >= 0 and int(self.values[-1]) < table
        if table and (inside or len(self.values) != table):
            return self.as_codes()
        return Categories(len(self.values), self.values)


def _all_as_text(values: set[Label]) -> set[Label]:
    """Spell numbers as text. A file's reader gives numbers for a batch in which a text column holds only digits."""
    spelling = {number_of(value): value for value in values if isinstance(value, str)}
    return {value if isinstance(value, str) else spelling.get(value, str(value)) for value in values}


def _whole_numbers(store: Store) -> np.ndarray | None:
    """The distinct numbers, sorted; None if one is fractional or infinite."""
    found = np.empty(0, store.dtype if store.dtype.kind in "iu" else float)
    for rows in slabs(range(store.count), store.cells()):
        cells = store.flat(rows, tuple(range(len(store.lengths))))
        if cells.dtype.kind not in "iu":
            cells = cells[~np.isnan(cells)].astype(float, copy=False)
            if np.isinf(cells).any() or (np.floor(cells) < cells).any():
                return None
        if not cells.size:
            continue
        # A slab can add nothing if every number in its range is known already.
        low, high = cells.min(), cells.max()
        known = found.searchsorted(high, "right") - found.searchsorted(low)
        if known <= int(high) - int(low):
            found = _distinct(np.concatenate([found, cells]))
    return found


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """As np.unique, whose hashing of integers is many times slower than sorting them."""
    numbers = np.sort(numbers)
    return numbers[np.append(True, numbers[1:] != numbers[:-1])]


def warn_of_case(name: str, labels: Sequence[Label]) -> None:
    """Warn if some labels differ only in case."""
    spellings = defaultdict(list)
    for label in labels:
        if isinstance(label, str):
            spellings[label.casefold()].append(label)
    alike = [label for group in spellings.values() if len(group) > 1 for label in group]
    if alike:
        warnings.warn(
            f"Input {name!r} has labels that differ only in case, {show(alike)}. Each is a category of its own. Spell "
            "them one way, or list them in categories= if they are meant to differ.",
            stacklevel=2,
        )
