"""Whether a table holds a model's only input in one column, or is that input itself.

For the input "x" with one axis, a table with the columns x, y and z is three numbers or answers for each sample. A
table with the columns x and species, where x holds lists or strings of DNA, is one sequence for each sample.
"""

from collections import Counter
from collections.abc import Callable

import narwhals.stable.v2 as nw

from fedecomp.data.forms import is_list
from fedecomp.data.labels import plain
from fedecomp.data.tables import Table, cells_of, holds_numbers

_ROWS = 200
# More distinct strings than this in a column, none of them found in another, are no answers to one question.
_FEW_ANSWERS = 10


def is_the_input(table: Table, name: str, varies: Callable[[], bool]) -> bool:
    """Whether the table's columns are the one axis of the input `name`.

    Args:
        varies: Tells whether that axis is a plate whose length is free, as a sequence's is. It may trace the model, so
            it is asked last.
    """
    if table.is_numeric:
        return True
    if name in table.names and holds_numbers(table.column(name)):
        return not varies()
    heads = [_first_cells(column) for column in table.columns()]
    if any(is_list(cell) or getattr(cell, "shape", ()) for head in heads for cell in head):
        return False

    texts = [[label for label in map(plain, head) if isinstance(label, str)] for head in heads]
    # The answers to like questions recur in several columns, and sequences do not.
    columns_with = Counter(text for column in texts for text in set(column))
    recurring = {text for text, count in columns_with.items() if count > 1}
    is_only_column = len(texts) == 1

    if name not in table.names:
        # If a column of sequences has another name, that is a mistake which the caller reports.
        has_sequences = any(_could_be_sequences(column, recurring, is_only_column) for column in texts)
        return not (has_sequences and varies())
    own = texts[table.names.index(name)]
    if not recurring.isdisjoint(own):
        return True
    if _are_aligned_sequences(own, is_only_column):
        return False
    return not varies()


def _could_be_sequences(texts: list[str], recurring: set[str], is_only_column: bool) -> bool:
    is_varied = is_only_column or len(set(texts)) > _FEW_ANSWERS
    return is_varied and any(len(text) > 1 for text in texts) and recurring.isdisjoint(texts)


def _are_aligned_sequences(texts: list[str], is_only_column: bool) -> bool:
    """Whether strings stand for their characters along an axis of fixed length: equally long, and hardly repeated."""
    equally_long = len(set(map(len, texts))) == 1 and len(texts[0]) > 1
    hardly_repeat = len(set(texts)) > max(2, len(texts) // 2)
    return equally_long and (is_only_column or hardly_repeat)


def _first_cells(column: nw.Series) -> list:
    return [] if holds_numbers(column) else list(cells_of(column.head(_ROWS)))
