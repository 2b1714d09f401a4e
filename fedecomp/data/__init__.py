"""From data as users hold it to checked, padded arrays.

1. A `Source` wraps the user's `X`. It finds the part that holds each input (`parts`) and reads that into a store
   (`reading`, `stores`), which copies no numbers.
2. While a model is traced, the source answers questions about sizes and categories. `Source.settle` then records what
   the fit expects of each input, as an `Input`.
3. `Source.encode` checks the stores against those (`encoding`, `validation`, `bags`) and gives a `Dataset`.
4. `Dataset.padded` gives some samples as `PaddedArrays`, which the engine reads.

Tables of pandas, polars and pyarrow are read through narwhals, in `tables`.
"""

from fedecomp.data.categories import Categories, Seen
from fedecomp.data.dataset import Dataset
from fedecomp.data.forms import count_samples, is_named, take_samples
from fedecomp.data.inputs import (
    ELEMENTS_MISSING,
    NONE_MISSING,
    PARTLY_MISSING,
    SCALAR,
    Axes,
    Input,
    PaddedArrays,
    ValueCheck,
)
from fedecomp.data.source import Source
from fedecomp.data.streams import Stream, batches
from fedecomp.data.tables import as_table

__all__ = [
    "ELEMENTS_MISSING",
    "NONE_MISSING",
    "PARTLY_MISSING",
    "SCALAR",
    "Axes",
    "Categories",
    "Dataset",
    "Input",
    "PaddedArrays",
    "Seen",
    "Source",
    "Stream",
    "ValueCheck",
    "as_table",
    "batches",
    "count_samples",
    "is_named",
    "take_samples",
]
