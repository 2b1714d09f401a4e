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
    """Whether the table's columns are the axis of the input `name`.

    Args:
        varies: Tells whether that axis is a plate whose length is free, as a sequence's is.
    """
    if table.is_numeric:
        return True
    if name in table.names and holds_numbers(table.column(name)):
        return not varies()
    heads = [_first_cells(column) for column in table.columns()]
    if any(is_list(cell) or getattr(cell, "shape", ()) for head in heads for cell in head):
        return False
    texts = [[label for label in map(plain, head) if isinstance(label, str)] for head in heads]
    columns_with = Counter(text for column in texts for text in set(column))

    def could_be_sequences(column: list[str]) -> bool:
        return any(len(text) > 1 for text in column) and all(columns_with[text] == 1 for text in column)

    if name not in table.names:
        # The column of sequences has another name, which is a mistake that the caller reports.
        suspects = [column for column in texts if len(texts) == 1 or len(set(column)) > _FEW_ANSWERS]
        return not (any(map(could_be_sequences, suspects)) and varies())
    own = texts[table.names.index(name)]
    if any(columns_with[text] > 1 for text in own):
        return True
    # Along an axis of fixed length, strings stand for their characters if they are equally long and hardly repeat.
    equally_long = len(set(map(len, own))) == 1 and len(own[0]) > 1
    if equally_long and (len(texts) == 1 or len(set(own)) > max(2, len(own) // 2)):
        return False
    return not varies()


def _first_cells(column: nw.Series) -> list:
    return [] if holds_numbers(column) else list(cells_of(column.head(_ROWS)))
