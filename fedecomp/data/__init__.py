"""From data as users hold it to checked, padded blocks of numbers.

A `Source` wraps the user's `X` and answers questions about it while a model is traced. `Source.settle` records what
a fit expects of each input as an `Input`, and `Source.encode` checks data against those and gives a `Dataset`.
Only `tables` knows pandas, polars and pyarrow, through narwhals.
"""

from fedecomp.data.categories import Categories, Seen
from fedecomp.data.dataset import Dataset
from fedecomp.data.forms import count_samples, is_named, take_samples
from fedecomp.data.inputs import ELEMENTS_MISSING, NONE_MISSING, PARTLY_MISSING, Axes, Input, PaddedArrays, Support
from fedecomp.data.source import Source
from fedecomp.data.streams import Stream, batches
from fedecomp.data.tables import as_table

__all__ = [
    "ELEMENTS_MISSING",
    "NONE_MISSING",
    "PARTLY_MISSING",
    "Axes",
    "Categories",
    "Dataset",
    "Input",
    "PaddedArrays",
    "Seen",
    "Source",
    "Stream",
    "Support",
    "as_table",
    "batches",
    "count_samples",
    "is_named",
    "take_samples",
]
